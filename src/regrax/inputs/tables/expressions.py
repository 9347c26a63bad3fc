"""The Python inside a formula, evaluated on a frame with formulaic's transforms.

As in R, a result is missing wherever an input is, and a transform such as `center` learns from
the values that are present.
"""

import ast
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.inputs import checks
from regrax.inputs.codes import as_labels, distinct_labels
from regrax.inputs.extras import require
from regrax.inputs.precision import as_numbers
from regrax.inputs.tables.formulas import Variable, unquoted
from regrax.inputs.tables.frames import Categories, Column, Frame, column_of

# What each call of a transform has learnt, in the order of the calls.
State = list[dict[str, Any]]

_LEARNING = ("center", "scale", "standardize", "poly", "bs", "cr", "cs", "cc")
# An expression that uses one of these decides for itself what a missing input gives.
_HANDLES_MISSING = {"lag", "shift", "diff", "fillna", "ffill", "bfill", "interpolate"}
_HANDLES_MISSING |= {"isna", "isnull", "notna", "notnull", "isnan", "nan_to_num"}


class Numbers(NamedTuple):
    """`values` is (n,), or (n, len(parts)) for a transform that gives several columns."""

    values: Array
    parts: tuple[str, ...] | None = None


class Factor(NamedTuple):
    categories: Categories
    contrasts: Any = None


class _Program(NamedTuple):
    code: CodeType
    # The names that are read as values, and the column that each would stand for.
    values: dict[str, str]
    functions: frozenset[str]
    handles_missing: bool
    # The arguments of Q("a name").
    quoted: tuple[str, ...]


@functools.lru_cache(1024)
def _compiled(text: str) -> _Program:
    plain, quoted = unquoted(text)
    tree = ast.parse(plain, mode="eval")
    nodes = list(ast.walk(tree))
    called = {n.func for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)}
    read = [n for n in nodes if isinstance(n, ast.Name) and n not in called]
    functions = frozenset(n.id for n in called)
    # A column may share its name with a function, as in scale(scale).
    for node in called:
        node.id = f"_call_{node.id}"
    values = {n.id: n.id for n in read} | quoted
    words = functions | {n.attr for n in nodes if isinstance(n, ast.Attribute)}
    code = compile(tree, "<formula>", "eval")
    calls = (n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func) == "_call_Q")
    arguments = tuple(str(x.value) for n in calls for x in n.args if isinstance(x, ast.Constant))
    return _Program(code, values, functions, bool(words & _HANDLES_MISSING), arguments)


def columns_read(variables: Iterable[Variable]) -> Iterator[str]:
    """The names in some variables that stand for columns, if the frame has them."""
    for text, computed in variables:
        yield from (
            (*_compiled(text).values.values(), *_compiled(text).quoted) if computed else [text]
        )


def evaluate(text: str, frame: Frame, state: State) -> Numbers | Factor:
    """The value of an expression. An empty `state` is filled, and a filled one is reused."""
    program, inputs = _compiled(text), []

    def read(name: str) -> Any:
        inputs.append(frame.column(name))
        return _series(inputs[-1])

    known = _vocabulary(state) | {"Q": read}
    scope = {f"_call_{name}": known[name] for name in program.functions if name in known}
    scope |= {x: read(name) for x, name in program.values.items() if name in frame}
    invalid: list[str] = []
    try:
        with np.errstate(all="ignore", invalid="call", call=lambda kind, _: invalid.append(kind)):
            result = _as_variable(eval(program.code, known | scope), frame.n_rows)
    except NameError as error:
        name = program.values.get(error.name or "") or (error.name or "").removeprefix("_call_")
        raise ValueError(
            f"{text} uses {name!r}, which is no column of the frame and no function of "
            f"formulas.{checks.suggestion(name, [*frame.names, *known])}"
        ) from None
    except Exception as error:
        raise ValueError(f"Cannot compute {text}: {error}") from error
    if program.handles_missing:
        return result
    present = functools.reduce(np.logical_and, map(is_present, inputs), np.ones(frame.n_rows, bool))
    if invalid and (undefined := present & ~is_present(result[0])).any():
        raise ValueError(
            f"{text} is undefined in {undefined.sum():,} of the rows, first in row "
            f"{undefined.argmax()}. Leave them out."
        )
    return result if present.all() else _blanked(result, present)


def is_present(column: Column) -> Array:
    if isinstance(column, Categories):
        return column.codes >= 0
    known = np.ma.filled(column == column, False)
    return known if known.ndim == 1 else known.all(axis=1)


def _blanked(result: Numbers | Factor, present: Array) -> Numbers | Factor:
    if isinstance(result, Numbers):
        return result._replace(values=np.where(present, result.values.T, np.nan).T)
    codes = np.where(present, result.categories.codes, -1)
    return result._replace(categories=result.categories._replace(codes=codes))


def _series(column: Column) -> Any:
    pandas = require("pandas", "frames")
    if isinstance(column, Categories):
        if column.declared:
            return pandas.Series(pandas.Categorical.from_codes(column.codes, column.levels))
        return pandas.Series(column.labels(), dtype=object)
    if isinstance(column, np.ma.MaskedArray):
        return pandas.Series(
            pandas.arrays.IntegerArray(column.data, np.ma.getmaskarray(column), copy=True)
        )
    kind = column.dtype.kind
    # Powers of integers would overflow. Only identifiers too long for a float stay as they are.
    if kind == "f" or (kind in "iu" and np.all(abs(column.astype(np.float64)) < 2**53)):
        column = column.astype(np.float64, copy=False)
    return pandas.Series(column, copy=True)


def _vocabulary(state: State) -> dict[str, Any]:
    transforms = require("formulaic.transforms", "frames").TRANSFORMS
    calls = itertools.count()
    learning = {
        name: functools.partial(_learn, transforms[name], state, calls) for name in _LEARNING
    }
    common = {"abs": np.abs, "sqrt": np.sqrt, "exp10": lambda x: 10.0**x, "C": _factor}
    return {name: x for name, x in transforms.items() if name != "hashed"} | learning | common


def _learn(
    transform: Callable[..., Any], state: State, calls: Iterator[int], x: Any, *args: Any, **kw: Any
) -> Any:
    call = next(calls)
    state += [{}] * (call == len(state))
    x = np.asarray(x, np.float64)
    present = x == x
    found = _as_numbers(transform(x[present], *args, _state=state[call], **kw))
    values = np.full((len(x), *found.values.shape[1:]), np.nan)
    values[present] = found.values
    if found.parts is None:
        return require("pandas", "frames").Series(values)
    return found._replace(values=values)


def _factor(values: Any, contrasts: Any = None, *, levels: Any = None) -> Factor:
    column = column_of(values)
    if not isinstance(column, Categories):
        coding = distinct_labels(as_labels(column))
        column = Categories(coding.codes, coding.labels)
    if levels is not None:
        levels = np.fromiter(levels, object)
        column = Categories(recoded(column, levels.tolist(), "levels= lacks"), levels)
    return Factor(column._replace(declared=True), contrasts)


def recoded(
    column: Categories, levels: list[Any], problem: str, idle: tuple[Any, ...] = ()
) -> Array:
    """Codes into `levels`, with -1 for missing labels and for `idle` ones."""
    position = dict.fromkeys(idle, -1) | {level: j for j, level in enumerate(levels)}
    found = column.levels.tolist()
    codes = np.array([*(position.get(level, -2) for level in found), -1])[column.codes]
    if codes.min(initial=0) == -2:
        row = int(codes.argmin())
        level = found[column.codes[row]]
        hint = checks.suggestion(level, map(str, levels)) if isinstance(level, str) else ""
        raise ValueError(f"{problem} the level {level!r}, which is in row {row}.{hint}")
    return codes


def _as_numbers(value: Any) -> Numbers:
    parts = getattr(getattr(value, "__formulaic_metadata__", None), "column_names", None)
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, dict) or hasattr(type(value), "columns"):
        parts, value = list(value), np.column_stack([value[part] for part in value])
    values = np.asarray(as_numbers("it", value), np.float64)
    if values.ndim < 2:
        return Numbers(values)
    return Numbers(values, tuple(map(str, parts or range(values.shape[1]))))


def _as_variable(value: Any, n: int) -> Numbers | Factor:
    if not isinstance(value, Numbers | Factor):
        if np.ndim(value) == 1:
            pandas = require("pandas", "frames")
            value = column_of(value if isinstance(value, np.ndarray) else pandas.Series(value))
        value = Factor(value) if isinstance(value, Categories) else _as_numbers(value)
    values = value.values if isinstance(value, Numbers) else value.categories.codes
    if values.shape[:1] != (n,) or values.ndim > 2:
        raise ValueError(f"it gives shape {values.shape}, not one value for each of the {n} rows")
    return value
