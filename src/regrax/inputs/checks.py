"""Checks of scalar options, and the one warning that a call may give."""

import difflib
import numbers
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from regrax.backend.arrays import Array, broadcast_shape
from regrax.backend.placement import fetched, is_traced
from regrax.report.common import listed as listed
from regrax.report.common import status_notes


class RegraxWarning(UserWarning):
    """Some models have a nonzero `status`."""


def warn_about(status: Array, notes: Callable[[Array], list[str]] = status_notes) -> None:
    """`notes` are made of the status only if it is not 0."""
    if is_traced(status) or not np.count_nonzero(status := fetched(status)):
        return
    frame: Any = sys._getframe()
    depth = 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("regrax."):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(" ".join(notes(status)), RegraxWarning, depth)


def suggestion(word: Any, known: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(str(word).lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""


def choice(name: str, value: Any, allowed: Sequence[str]) -> str:
    """The allowed spelling of `value`, in whatever letter case it came."""
    for option in allowed:
        if isinstance(value, str) and value.lower() == option.lower():
            return option
    raise ValueError(f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")


def whole(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    if is_traced(value):
        raise TypeError(f"{name} fixes a shape, so it cannot be traced; make it a static argument.")
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = fetched(value).item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0:
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if not least <= float(value) <= most:
        raise ValueError(f"{name} must be between {least:,} and {most:,}, not {value}.")
    return int(float(value))


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def broadcasts(name: str, batch: tuple[int, ...], *shapes: tuple[int, ...]) -> tuple[int, ...]:
    """The batch that an argument's leading axes make with those that came before."""
    if not any(shapes):
        return batch
    try:
        return broadcast_shape(batch, *shapes)
    except ValueError:
        raise ValueError(
            f"The leading axes of {name}, {' and '.join(map(str, shapes))}, do not broadcast "
            f"with the batch of fits, {batch}."
        ) from None


def _one_number(name: str, value: Any) -> Any:
    number = fetched(value).item() if getattr(value, "ndim", None) == 0 else value
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be one number, not {value!r}.")
    return number


def checked_level(level: Any) -> Any:
    if is_traced(level):
        return level
    level = _one_number("level", level)
    if 0 < level < 0.5:
        raise ValueError(f"level={level} looks like an alpha. Did you mean level={1 - level:g}?")
    if not 0.5 <= level < 1:
        raise ValueError(f"level must be at least 0.5 and below 1, such as 0.95, not {level}.")
    return float(level)


def checked_alpha(alpha: Any) -> Any:
    if is_traced(alpha):
        return alpha
    alpha = _one_number("alpha", alpha)
    if 0.5 < alpha < 1:
        raise ValueError(f"alpha={alpha} looks like a level. Did you mean alpha={1 - alpha:g}?")
    if not 0 < alpha <= 0.5:
        raise ValueError(f"alpha must be above 0 and at most 0.5, such as 0.05, not {alpha}.")
    return float(alpha)


def term_position(term: Any, terms: Sequence[str]) -> int:
    if isinstance(term, str):
        if term not in terms:
            raise ValueError(
                f"There is no term {term!r} among {listed(terms)}.{suggestion(term, terms)}"
            )
        return terms.index(term)
    return whole("term", term, -len(terms), len(terms) - 1) % len(terms)
