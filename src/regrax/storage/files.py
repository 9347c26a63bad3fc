"""The file that holds a state: an .npz of its arrays, with its JSON as one more."""

import copy
import os
import shutil
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from regrax.storage import state

FilePath = str | os.PathLike[str]

_JSON = "regrax.json"


class Stored:
    """What lets a result be saved, pickled and copied."""

    def save(self, path: FilePath) -> None:
        """Write the result to exactly `path`, as arrays and JSON, for `regrax.load` to read.

        An existing file is replaced only once the new one is whole.

        >>> import tempfile, regrax as rx
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).save(folder + "/line.npz")
        ...     rx.load(folder + "/line.npz").coef.round(4)
        array([1.0952, 1.0286])
        """
        text, arrays = state.state_of(self)
        _write(path, {_JSON: np.frombuffer(text.encode(), np.uint8)} | arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return state.reduced(self)

    # Copies bypass the state, so that arrays stay on their devices.
    def __copy__(self) -> Self:
        return self._holding(vars(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._holding(copy.deepcopy(vars(self), memo))

    def _holding(self, attributes: dict[str, Any]) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(attributes)
        return twin


def _write(path: FilePath, members: dict[str, Any]) -> None:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot save to {os.fspath(path)}, which is not a regular file.")
    temporary = target.with_name(f".regrax-{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            np.savez(file, **members)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        error.filename = os.fspath(path)
        raise
    finally:
        if temporary.exists():
            temporary.unlink()


def read(file: BinaryIO) -> Any:
    with np.load(file, allow_pickle=False) as archive:
        if _JSON not in archive.files:
            raise ValueError(f"it lacks {_JSON}")
        # NumPy alone would skip the checksum of an array whose damaged header makes it shorter.
        if damaged := archive.zip.testzip():
            raise ValueError(f"{damaged} fails its checksum")
        value = state.restore(archive[_JSON].tobytes(), archive)
    if not isinstance(value, Stored):
        raise ValueError("it holds no result")
    return value
