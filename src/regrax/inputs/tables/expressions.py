"""The value of an expression of a formula, on the columns of a frame.

As in R, a result is missing wherever an input is. An expression that looks at other rows is found
by trying it on some of them. It then stays within groups, and is refused where it would go wrong.
"""

import hashlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.inputs import checks
from regrax.inputs.extras import require
from regrax.inputs.precision import as_numbers
from regrax.inputs.tables import transforms
from regrax.inputs.tables.frames import Categories, Frame, column_of
from regrax.inputs.tables.order import require_time_order
from regrax.inputs.tables.syntax import EVERYWHERE, NEARBY, OWN_ROW, Piece, Transform, compiled
from regrax.inputs.tables.transforms import Factor, State


class Numbers(NamedTuple):
    """`values` is (n,), or (n, len(parts)) for a transform that gives several columns."""

    values: Array
    parts: tuple[str, ...] | None = None
    is_logical: bool = False


class Setting(NamedTuple):
    # Each row's group, as a code.
    groups: Array = None
    # The rows that the fit uses, from which transforms learn.
    used: Array = None
    # Whether the frame is one of a stream's chunks.
    is_chunk: bool = False


class Evaluation:
    """An empty `state` is filled, and a filled one is reused."""

    def __init__(self, text: str, frame: Frame, state: State, setting: Setting) -> None:
        self.text, self.frame, self.state, self.setting = text, frame, state, setting
        self.reach = OWN_ROW
        self._calls = itertools.count()
        self._pandas = require("pandas", "frames")
        try:
            with np.errstate(all="ignore"):
                self.value = _as_variable(self._value(compiled(text)), frame.n_rows)
        except NameError as error:
            raise ValueError(self._unknown(error.name or "")) from None
        except Exception as error:
            raise ValueError(f"Cannot compute {text}: {error}") from error

    def fingerprint(self) -> str:
        """Of all that the value was computed from."""
        groups = self.setting.groups
        names = sorted({x for x in compiled(self.text).all_names() if x in self.frame})
        hashes = [self._pandas.util.hash_pandas_object(self.frame.as_pandas(x)) for x in names]
        parts: list[Any] = [*hashes, [] if groups is None else self._pandas.factorize(groups)[0]]
        return hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in parts)).hexdigest()[:16]

    def _unknown(self, name: str) -> str:
        known = [*self.frame.names, *transforms.vocabulary()]
        names = [x for x in compiled(self.text).all_names() if x not in (*known, "np")]
        name = name.removeprefix("_call_") if name.startswith("_call_") or not names else names[0]
        return (
            f"{self.text} uses {name!r}, which is no column of the frame and no function of "
            f"formulas.{checks.suggestion(name, known)}"
        )

    def _value(self, piece: Piece, is_remembered: bool = False) -> Any:
        """What is `is_remembered` by a transform may be a summary of the rows."""
        inputs = {
            x: self.frame.as_pandas(name) for x, name in piece.names.items() if name in self.frame
        }
        inputs |= {x: self._transformed(call) for x, call in piece.transforms.items()}
        n, groups = self.frame.n_rows, self.setting.groups
        value, summarises, undefined = _run(piece, inputs, -1 if is_remembered else n)
        if is_remembered or not _has_rows(value, n):
            self.reach = EVERYWHERE if summarises and not is_remembered else self.reach
            return value
        reach, is_ordered = piece.reach, piece.is_ordered
        if not piece.is_row_wise:
            tried = _probed(piece, inputs, value)
            reach, is_ordered = max(reach, tried[0]), is_ordered or tried[1]
        self.reach = max(self.reach, reach := EVERYWHERE if summarises else reach)
        if is_ordered:
            require_time_order("it", self.frame.index, groups)
        if reach != OWN_ROW and groups is not None:
            parts = []
            for rows in self._pandas.Series(groups).groupby(groups).indices.values():
                part, _, undefined[rows] = _on_rows(piece, inputs, rows)
                parts.append(part.set_axis(rows))
            value = self._pandas.concat(parts).sort_index()
        if undefined.any():
            raise ValueError(
                f"{self.text} is undefined in {undefined.sum():,} of the rows, first in row "
                f"{undefined.argmax()}. Leave them out."
            )
        return value

    def _transformed(self, call: Transform) -> Any:
        learns = call.name not in ("C", "lag")
        args = [self._value(x, learns and j > 0) for j, x in enumerate(call.args)]
        keywords = {
            name: self._value(x, learns or name == "levels") for name, x in call.keywords.items()
        }
        if call.name == "C":
            return transforms.factor(*args, **keywords)
        memory = {}
        if learns or "time" in keywords:
            number = next(self._calls)
            self.state += [{}] * (number == len(self.state))
            memory = self.state[number]
        if learns:
            used, is_chunk = self.setting.used, self.setting.is_chunk
            return transforms.learnt(call.name, memory, used, is_chunk, *args, **keywords)
        self.reach = max(self.reach, NEARBY)
        return transforms.lag(memory, self.frame.index, self.setting.groups, *args, **keywords)


def _has_rows(value: Any, n: int) -> bool:
    shape = getattr(value, "shape", None)
    return isinstance(shape, tuple) and shape[:1] == (n,) and len(shape) <= 2


def _is_known(values: Any) -> Array:
    missing = np.asarray(require("pandas", "frames").isna(values))
    return ~missing if missing.ndim == 1 else ~missing.any(axis=1)


def _number(value: Any) -> Any:
    if getattr(getattr(value, "dtype", None), "kind", "") != "b":
        return value
    return value.astype(np.float64)


def _for_numpy(value: Any) -> Any:
    """NumPy has no missing boolean."""
    return _number(value) if getattr(value, "hasnans", False) else value


def _compared(result: Any, operands: tuple[Any, ...]) -> Any:
    if not hasattr(result, "hasnans"):
        return result
    known = [_is_known(x) for x in operands if _has_rows(x, len(result))]
    return transforms.nullable(result).where(np.logical_and.reduce(known))


def _run(piece: Piece, inputs: dict[str, Any], n: int) -> tuple[Any, bool, Array]:
    """The value, whether it summarised the rows on the way, and the rows where it is undefined."""
    present, summaries, invalid = np.ones(max(n, 0), bool), [], []

    def seen(value: Any) -> Any:
        if _has_rows(value, n):
            np.logical_and(present, _is_known(value), out=present)
        return value

    def made(value: Any, names: tuple[str, ...]) -> Any:
        is_data = np.isscalar(value) or hasattr(value, "shape") or hasattr(value, "isoformat")
        is_data = is_data and getattr(value, "shape", ())[-1:] != (n,)
        summaries.append(
            is_data and not _has_rows(value, n) and not inputs.keys().isdisjoint(names)
        )
        return value

    hooks: dict[str, Any] = {"_seen": seen, "_made": made, "_number": _number}
    hooks |= {"_for_numpy": _for_numpy, "_compared": _compared}
    with np.errstate(invalid="call", call=lambda kind, _: invalid.append(kind)):
        value = eval(piece.code, transforms.vocabulary() | hooks | inputs)
    if (
        isinstance(value, list | tuple)
        and len(value) == n
        and not inputs.keys().isdisjoint(piece.names)
    ):
        value = np.asarray(value)
    if _has_rows(value, n):
        pandas = require("pandas", "frames")
        value = (pandas.Series if np.ndim(value) == 1 else pandas.DataFrame)(value)
        # Rows are matched by position, whatever became of their labels.
        value = value.set_axis(pandas.RangeIndex(n))
        if not present.all():
            value = transforms.nullable(value).where(pandas.Series(present), axis=0)
    undefined = present & (~_is_known(value) if invalid and _has_rows(value, n) else False)
    return value, any(summaries), undefined


def _on_rows(piece: Piece, inputs: dict[str, Any], rows: Array) -> tuple[Any, bool, Array]:
    some = {name: x.iloc[rows].reset_index(drop=True) for name, x in inputs.items()}
    return _run(piece, some, len(rows))


def _probed(piece: Piece, inputs: dict[str, Any], value: Any) -> tuple[int, bool]:
    """How far a piece looks and whether the order of the rows matters to it, by trying it."""
    n = len(value)

    def disagreement(rows: Array) -> int:
        try:
            found, whole = _on_rows(piece, inputs, rows)[0], value.iloc[rows]
            known = _is_known(found)
            both = known & _is_known(whole)
            first, second = np.asarray(found[both]), np.asarray(whole[both])
        except Exception:
            return EVERYWHERE
        if first.dtype.kind == second.dtype.kind == "f":
            size = np.max(abs(second), initial=0, where=np.isfinite(second))
            same = np.allclose(first, second, 1e-9, 1e-9 * size)
        else:
            same = np.array_equal(first, second)
        if (known != both).any() or not same:
            return EVERYWHERE
        return NEARBY if (_is_known(whole) != known).any() else OWN_ROW

    if n < 2 or not inputs:
        return OWN_ROW, False
    is_ordered = bool(disagreement(np.arange(n)[::-1]))
    stretches = np.arange(n // 2, n), np.arange(n // 2), np.array([n // 2])
    trials = stretches if is_ordered else (*stretches, np.arange(0, n, 2))
    return max(NEARBY * is_ordered, *map(disagreement, trials)), is_ordered


def _as_variable(value: Any, n: int) -> Numbers | Factor:
    if isinstance(value, Factor):
        return value
    if not _has_rows(value, n):
        raise ValueError(
            f"it gives shape {np.shape(value)}, not one value for each of the {n} rows"
        )
    if value.ndim == 2:
        return Numbers(value.to_numpy(np.float64), tuple(map(str, value.columns)))
    column = column_of(value)
    if isinstance(column, Categories):
        return Factor(column)
    return Numbers(np.asarray(as_numbers("it", column), np.float64), None, column.dtype == bool)
