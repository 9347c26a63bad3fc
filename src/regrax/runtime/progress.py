"""The progress bar of long work."""

import contextlib
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator

_SECONDS_BEFORE_PROGRESS = 1


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of items done."""
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    shown = watched if wanted is None else wanted
    start, bar = time.monotonic(), None

    def advance(done: int) -> None:
        nonlocal bar, shown
        long = done < total and time.monotonic() - start > _SECONDS_BEFORE_PROGRESS
        if shown and bar is None and (wanted or long):
            shown = wanted or importlib.util.find_spec("tqdm") is not None
            if shown:
                tqdm = importlib.import_module("tqdm.auto").tqdm
                bar = tqdm(total=total, initial=done, unit="", unit_scale=True, leave=False)
        if bar is not None:
            bar.update(done - bar.n)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()
