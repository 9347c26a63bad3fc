"""Names and row labels, taken from inputs that have them."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.backend.placement import is_traced
from regrax.inputs.checks import listed
from regrax.inputs.codes import as_labels, distinct_labels, has_label
from regrax.inputs.labels import INTERCEPT, Labels, TermGroup
from regrax.inputs.precision import as_numbers
from regrax.inputs.tables.encoding import Encoding, Evaluator, Purpose, encode, learn
from regrax.inputs.tables.expressions import Setting
from regrax.inputs.tables.formulas import Formula, Variable, bare_names, of_columns, parse
from regrax.inputs.tables.frames import (
    Categories,
    Frame,
    column_of,
    is_frame,
    is_pandas,
    is_series,
    name_of,
    numbers_of,
)
from regrax.inputs.tables.syntax import columns_read

NUMERIC_COLUMNS = ("weights", "frequencies")


class Source(NamedTuple):
    """The inputs as array-likes. `columns` holds the other per-row inputs, by argument name."""

    X: Any
    y: Any
    intercept: bool
    columns: dict[str, Any]
    names: tuple[str, ...] | None = None
    response: str = "y"
    is_table: bool = False
    groups: tuple[TermGroup, ...] | None = None
    encoding: Any = None
    outcomes: tuple[str, ...] | None = None
    # A column of labels is passed on as their ranks. This holds the labels, by argument name.
    levels: Mapping[str, Array] = {}


def read_source(
    X: Any, y: Any, intercept: bool, columns: dict[str, Any], outcomes: bool, purpose: Purpose
) -> Source:
    if type(X) is type(y) is np.ndarray and not columns:
        return Source(X, y, intercept, columns)
    text = None
    if isinstance(X, str):
        text, X, y = X, y, None
        if not _is_table(X):
            raise TypeError(f"A formula needs a frame after it, not {type(X).__name__}.")
    check_indexes({"X" if text is None else "frame": X, "y": y} | columns)
    if _is_table(X):
        return _from_frame(_frame(X), y, text, intercept, columns, outcomes, purpose)
    y, responses = named_matrix("y", y)
    columns, levels = _per_row(columns, None)
    source = Source(X, y, intercept, columns, is_table=responses is not None, levels=levels)
    if is_series(X):
        name = name_of(X)
        X = numbers_of("X", column_of(X))
        source = source._replace(X=X, names=(name,) if name else None, is_table=True)
    return _with_responses(source, responses, outcomes)


def _is_table(value: Any) -> bool:
    return is_frame(value) or isinstance(value, Mapping)


def _frame(table: Any) -> Frame:
    if isinstance(table, Mapping):
        check_indexes(dict(table))
    return table if isinstance(table, Frame) else Frame(table)


def _from_frame(
    frame: Frame,
    y: Any,
    text: str | None,
    intercept: bool,
    given: dict[str, Any],
    outcomes: bool,
    purpose: Purpose,
) -> Source:
    # A column that serves as weights or labels is a predictor only if the formula names it.
    taken = {values for values in given.values() if isinstance(values, str)}
    if text is None:
        named = _column_names(y)
        taken.update(named)
        formula = of_columns(named, tuple(x for x in frame.names if x not in taken))
    else:
        formula = _parsed(text, tuple(x for x in frame.names if x not in taken) * ("." in text))
        # A misspelt name after a minus would leave its column in.
        frame.require(bare_names(text))
    if purpose.absorbs or not intercept:
        formula = formula._replace(intercept=purpose.absorbs)
    columns, levels = _per_row(given, frame)
    responses: tuple[str, ...] | None = tuple(x.text for x in formula.responses)
    y, responses = (None, responses) if responses else named_matrix("y", y)
    n = frame.n_rows

    def usable(own: Array) -> Array:
        masks = [_present(x, n, outcomes) for x in (y if own is None else own, *columns.values())]
        return functools.reduce(np.logical_and, masks)

    purpose = purpose._replace(is_written=text is not None)
    computes = any(x.computed for x in (*formula.responses, *formula.variables))
    if computes and np.shape(columns.get("groups", ())) == (n,):
        setting = Setting(_group_codes(columns["groups"]))
        within = (
            given["groups"] if isinstance(given["groups"], str) else name_of(given["groups"]) or ""
        )
        # A series such as `age > 40` keeps the name of the column that it was made from.
        is_column = within in frame and np.array_equal(
            _group_codes(frame.column(within)), setting.groups
        )
        purpose = purpose._replace(setting=setting, within=within if is_column else "")
    X, own, names, groups, encoding = learn(formula, frame, purpose, usable)
    y = y if own is None else own
    _check_distinct((INTERCEPT,) * formula.intercept + names)
    source = Source(
        X, y, formula.intercept, columns, names, "y", True, groups, encoding, levels=levels
    )
    return _with_responses(source, responses, outcomes)


def _group_codes(column: Any) -> Array:
    labels = column.ranked()[0] if isinstance(column, Categories) else as_labels(column)
    return distinct_labels(labels).codes


def _starts_with_dot(text: str) -> bool:
    return text.lstrip().startswith(".")


def _parsed(text: str, available: tuple[str, ...]) -> Formula:
    """A dot stands for the columns that the other side does not use."""
    formula = parse(text, available)
    if not _starts_with_dot(text):
        used = set(columns_read(formula.responses))
        formula = parse(text, tuple(x for x in available if x not in used))
        for variable in set(formula.responses) & set(formula.variables):
            raise ValueError(f"{variable.text!r} is the response, so it cannot be a predictor too.")
        return formula
    used = set(columns_read(formula.variables))
    if not (responses := tuple(x for x in formula.responses if x.text not in used)):
        raise ValueError(f"The right side of {text!r} leaves no column to be a response.")
    return formula._replace(responses=responses)


def _check_distinct(terms: tuple[str, ...]) -> None:
    if len(set(terms)) < len(terms):
        ((name, _),) = collections.Counter(terms).most_common(1)
        raise ValueError(f"Two terms are named {name!r}. Rename or remove the column.")


def _column_names(y: Any) -> tuple[str, ...]:
    if isinstance(y, list | tuple) and y and all(isinstance(name, str) for name in y):
        return tuple(y)
    return (y,) if isinstance(y, str) else ()


def _with_responses(source: Source, responses: tuple[str, ...] | None, outcomes: bool) -> Source:
    if not responses:
        return source
    if outcomes:
        y = source.y.reshape(len(source.y), -1)
        return source._replace(y=y, response=_title(responses), outcomes=responses)
    if len(responses) > 1:
        raise ValueError(f"There are several responses, {listed(responses)}: call ols_outcomes.")
    return source._replace(response=responses[0])


def _title(responses: tuple[str, ...]) -> str:
    return ", ".join(responses) if len(responses) <= 4 else f"{responses[0]} to {responses[-1]}"


def _per_row(given: dict[str, Any], frame: Frame | None) -> tuple[dict[str, Any], dict[str, Array]]:
    columns, levels = {}, {}
    for name, values in given.items():
        if isinstance(values, str):
            if frame is None:
                raise TypeError(f"{name}={values!r} names a column, but X is not a frame.")
            values = frame.column(values)
        elif is_series(values):
            values = column_of(values)
        elif is_frame(values) and name in NUMERIC_COLUMNS:
            values = named_matrix(name, values)[0]
        if isinstance(values, Categories):
            if name in NUMERIC_COLUMNS:
                values = numbers_of(name, values)
            else:
                values, levels[name] = values.ranked()
        columns[name] = values
    return columns, levels


def _present(values: Any, n: int, outcomes: bool) -> Array:
    """Which rows have a value in at least one model. Shapes are checked later."""
    known = None if is_traced(values) else has_label(as_labels(values))
    if known is not None and known.ndim > 1 and (outcomes or known.shape[-2:] == (n, 1)):
        known = known.swapaxes(-1, -2)
    return True if known is None or known.shape[-1:] != (n,) else known.reshape(-1, n).any(axis=0)


def named_matrix(name: str, values: Any) -> tuple[Array, tuple[str, ...] | None]:
    """Numbers, with their columns' names if they came as a frame or a series."""
    if is_frame(values):
        frame = _frame(values)
        return frame.matrix(frame.names), frame.names
    if is_series(values):
        label = name_of(values)
        return numbers_of(name, column_of(values)), (label,) if label else ()
    if isinstance(values, str):
        raise TypeError(f"{name}={values!r} names a column, but X is not a frame.")
    return as_numbers(name, values), None


def has_outcomes(X: Any, y: Any) -> bool:
    """Whether y, or the formula's left side, is a table of outcomes rather than one response."""
    if isinstance(X, str):
        return _starts_with_dot(X) or len(parse(X, ("",)).responses) > 1
    if names := _column_names(y):
        return len(names) > 1
    return is_frame(y) or (not is_series(y) and as_numbers("y", y).ndim > 1)


def new_points(X: Any, labels: Labels, setting: Setting = Setting()) -> Any:
    """Points to predict at, with the columns that the fit expects."""
    encoding: Encoding | None = labels.encoding
    if is_series(X) and encoding is not None:
        if is_pandas(X) and any(x in X.index for x in columns_read(encoding.formula.variables)):
            # One row of a frame, whose index holds the columns' names.
            X = X.to_dict()
        elif not (encoding.is_plain and labels.n_columns == 1):
            X = {name_of(X): X}
    if _is_table(X):
        frame = _frame(X)
        if encoding is None:
            return frame.matrix(labels.columns or frame.names)
        return encode(encoding, frame, setting)
    if encoding is not None and not encoding.is_plain:
        raise TypeError(
            "This fit has factors or transforms, so it predicts from a frame, or from a dict of "
            f"columns, not from {type(X).__name__}."
        )
    return numbers_of("X", column_of(X)) if is_series(X) else X


def later_source(
    X: Any, y: Any, labels: Labels, setting: Setting = Setting()
) -> tuple[Array, Array]:
    """More rows for a fit, encoded as its own were. Without y, X must hold the response."""
    if isinstance(X, str):
        _check_same_formula(X, y, labels.encoding)
        X, y = y, None
    check_indexes({"X": X, "y": y})
    if y is None or _column_names(y):
        if not _is_table(X):
            raise TypeError("y is missing. Only a frame can hold the response as well.")
        X = _frame(X)
        y = Evaluator(X, setting, labels.encoding).responses(_responses(labels, _column_names(y)))
    elif labels.outcomes and is_frame(y) and len(y.columns) > 1:
        y = _frame(y).matrix(labels.outcomes)
    return new_points(X, labels, setting), named_matrix("y", y)[0]


def _check_same_formula(text: str, table: Any, encoding: Encoding | None) -> None:
    if encoding is not None and _is_table(table):
        # A dot stands for the fit's own columns, whatever else this frame has.
        own = encoding.formula
        variables = (*own.responses, *own.variables)
        again = _parsed(text, tuple(x.text for x in variables if not x.computed))
        if (again.responses, set(again.terms)) == (own.responses, set(own.terms)):
            return
    raise ValueError(f"{text!r} is not the formula of this fit, or no frame follows it.")


def _responses(labels: Labels, named: tuple[str, ...]) -> tuple[Variable, ...]:
    if not named and labels.encoding is not None and labels.encoding.formula.responses:
        return tuple(labels.encoding.formula.responses)
    # An unnamed response is called y, which may well be the name of another column.
    if not (named or labels.outcomes) and labels.response == "y":
        raise TypeError("This fit's response was not a column of its frame, so pass y as well.")
    return tuple(map(Variable, named or labels.outcomes or (labels.response,)))


def index_of(*inputs: Any) -> Any:
    """The pandas index of the first input that has one, or None."""
    columns = (x for given in inputs for x in (given.values() if type(given) is dict else [given]))
    return next((values.index for values in columns if is_pandas(values)), None)


def row_names(index: Any) -> Any:
    """The index, unless it only counts the rows from 0; else None."""
    if index is None or (index.dtype.kind in "iu" and (index == np.arange(len(index))).all()):
        return None
    return index


def check_indexes(inputs: dict[str, Any]) -> None:
    """Rows are matched by position, so pandas objects must agree on what the positions mean."""
    indexed = [(name, v.index) for name, v in inputs.items() if is_pandas(v)]
    for name, index in indexed[1:]:
        first, reference = indexed[0]
        if len(index) == len(reference) and not index.equals(reference):
            raise ValueError(
                f"{name} and {first} have different pandas indexes. Align them, with "
                f".reindex({first}.index), or pass .to_numpy() to match rows by position."
            )
