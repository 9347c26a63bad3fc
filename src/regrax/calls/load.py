"""`load`."""

import os
from collections.abc import Iterable
from typing import Any

import regrax.results.records  # noqa: F401  (names the classes that storage builds)
from regrax.storage import files, migration, state


def load(path: files.FilePath, *, allow: Iterable[Any] = ()) -> Any:
    """Read a result that `save` wrote, or a pickle of results, even one made by regrax 0.1.0.

    Loading a saved result runs no code from the file. A formula is stored as text, though, and
    predicting from it evaluates that text as Python.

    Args:
        allow: Your own classes and functions that a pickle may name, such as the namedtuple that
            an experiment returned. Without them, it may name only results, arrays and labels.

    >>> import tempfile, regrax as rx
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).save(folder + "/line.npz")
    ...     fit = rx.load(folder + "/line.npz")
    >>> fit.predict([6, 7]).round(3)
    array([7.267, 8.295])
    """
    name, own = os.fspath(path), list(allow) if isinstance(allow, Iterable) else [allow]
    if not all(hasattr(x, "__qualname__") for x in own):
        raise TypeError(f"allow must list classes or functions, not {allow!r}.")
    with open(name, "rb") as file:
        start = file.peek(2)[:2]
        try:
            if start == b"PK":
                return files.read(file)
            if start[:1] == b"\x80":
                return migration.read(file, own)
            raise ValueError("it is neither an .npz file nor a pickle of protocol 2 or later")
        except (state.NewerFormatError, migration.RefusedError) as error:
            raise ValueError(f"Cannot load {name}. {error}") from None
        except ModuleNotFoundError as error:
            message = f"The labels in {name} need {error.name}. Install it to load them."
            raise ModuleNotFoundError(message, name=error.name) from None
        except MemoryError:
            raise
        except Exception as error:
            # zipfile, NumPy, json and pickle each have many ways to say so.
            raise ValueError(f"{name} is damaged, or is not a stored result: {error}") from error
