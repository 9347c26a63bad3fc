"""From a formula's terms to the columns of X, and again in the same way for a new frame."""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.inputs.extras import require
from regrax.inputs.labels import MOST_PREDICTORS, TermGroup
from regrax.inputs.tables.expressions import Factor, Numbers, State, evaluate, is_present, recoded
from regrax.inputs.tables.formulas import Formula, Variable, blocks_of
from regrax.inputs.tables.frames import Categories, Frame, is_numeral, numbers_of
from regrax.storage.state import from_text, to_text

MOST_CELLS = 1 << 30

Values = dict[Variable, Numbers | Factor]


class Levels(NamedTuple):
    variable: Variable
    used: tuple[Any, ...]
    # Levels that occurred only in dropped rows. They have no column, and predict NaN.
    idle: tuple[Any, ...]


class Encoding(NamedTuple):
    """All that was learnt from the first frame. It is hashable, so it can pass through `jit`."""

    formula: Formula
    levels: tuple[Levels, ...] = ()
    # Each expression's `State`, as JSON, which is hashable.
    states: tuple[tuple[Variable, str], ...] = ()

    @property
    def is_plain(self) -> bool:
        return not self.levels and self.formula.plain_columns is not None


class Encoded(NamedTuple):
    X: Array
    names: tuple[str, ...]
    groups: tuple[TermGroup, ...] | None
    encoding: Encoding


class Evaluator:
    """A frame's variables, with the states that their transforms learn or were given."""

    def __init__(self, frame: Frame, encoding: Encoding | None = None) -> None:
        self.frame = frame
        given = encoding.states if encoding else ()
        self.states: dict[Variable, State] = {x: from_text(state) for x, state in given}

    def value(self, variable: Variable) -> Numbers | Factor:
        if variable.computed:
            return evaluate(variable.text, self.frame, self.states.setdefault(variable, []))
        column = self.frame.column(variable.text)
        if isinstance(column, Categories):
            return Factor(column)
        return Numbers(numbers_of(f"Column {variable.text!r}", column))

    def responses(self, variables: tuple[Variable, ...]) -> Array:
        """(n,) for one response, else (n, m)."""
        if len(variables) > 1 and not any(x.computed for x in variables):
            return self.frame.matrix([x.text for x in variables])
        found = [numbers_of(f"The response {x.text!r}", self.value(x)[0]) for x in variables]
        if any(values.ndim > 1 for values in found):
            raise ValueError("Each response of a formula must be one column.")
        return found[0] if len(found) == 1 else np.column_stack(found)

    def frozen_states(self) -> tuple[tuple[Variable, str], ...]:
        return tuple((x, to_text(state)) for x, state in self.states.items() if state)


def learn(formula: Formula, evaluator: Evaluator, others: Iterable[Array]) -> Encoded:
    """Levels count only in rows that are complete, here and by each mask in `others`."""
    names, frame = formula.plain_columns, evaluator.frame
    if names is not None and (X := frame.matrix_unless_labels(names)) is not None:
        return Encoded(X, names, None, Encoding(formula, (), evaluator.frozen_states()))
    values = {variable: evaluator.value(variable) for variable in formula.variables}
    factors = {x: value for x, value in values.items() if isinstance(value, Factor)}
    levels = []
    if factors:
        complete = np.logical_and.reduce([is_present(value[0]) for value in values.values()])
        for other in others:
            complete &= other
        levels = [_levels(x, factor.categories, complete) for x, factor in factors.items()]
    encoding = Encoding(formula, tuple(levels), evaluator.frozen_states())
    return _assemble(encoding, values, frame.n_rows)


def encode(encoding: Encoding, frame: Frame) -> Array:
    if encoding.is_plain:
        return frame.matrix(encoding.formula.plain_columns or ())
    evaluator, factors = Evaluator(frame, encoding), {x.variable for x in encoding.levels}
    values = {variable: evaluator.value(variable) for variable in encoding.formula.variables}
    for variable, value in values.items():
        if variable not in factors:
            numbers_of(f"Column {variable.text!r}", value[0])
        elif isinstance(value, Numbers):
            found, codes = np.unique(value.values, return_inverse=True)
            values[variable] = Factor(Categories(np.where(is_present(value[0]), codes, -1), found))
    return _assemble(encoding, values, frame.n_rows).X


def _levels(variable: Variable, column: Categories, complete: Array) -> Levels:
    def occurring(codes: Array) -> Array:
        return np.bincount(codes.astype(np.intp) + 1, minlength=len(column.levels) + 1)[1:] > 0

    name, seen, used = variable.text, occurring(column.codes), occurring(column.codes[complete])
    if not column.declared:
        numerals = np.array([*map(is_numeral, column.levels), False])
        strays = (column.codes >= 0) & ~numerals[column.codes]
        if 0 < strays.sum() <= numerals[column.codes].sum():
            row = int(strays.argmax())
            raise ValueError(
                f"Column {name!r} holds numbers, but has {column.labels()[row]!r} in row {row}. "
                f"Correct it or, if the values are labels, make the column categorical."
            )
    if used.sum() < 2:
        raise ValueError(
            f"The factor {name!r} needs two levels or more, but has {used.sum()} in the rows that "
            "are complete."
        )
    return Levels(variable, *(tuple(column.levels[x].tolist()) for x in (used, seen & ~used)))


class _Columns(NamedTuple):
    """One variable's columns: those of `table`, at the rows `codes` if it is a factor."""

    names: list[str]
    table: Array
    codes: Array = None

    def column(self, j: int) -> Array:
        return self.table[:, j] if self.codes is None else self.table[:, j].take(self.codes)


def _numeric_columns(name: str, value: Numbers) -> _Columns:
    if value.parts is None:
        return _Columns([name], value.values[:, None])
    return _Columns([f"{name}[{part}]" for part in value.parts], value.values)


def _factor_columns(value: Factor, levels: Levels, reduced: bool) -> _Columns:
    name = levels.variable.text
    used = [int(x) if isinstance(x, float) and x.is_integer() else x for x in levels.used]
    codes = recoded(value.categories, used, f"The fit never saw, in {name!r},", levels.idle)
    names, coding = _contrast_coding(name, value.contrasts, used, reduced)
    # The extra row is the one that the code -1 of a missing label picks.
    return _Columns(names, np.vstack([coding, np.full(len(names), np.nan)]), codes)


def _contrast_coding(
    name: str, contrasts: Any, levels: list[Any], reduced: bool
) -> tuple[list[str], Array]:
    """The columns' names, and their values at each level."""
    if contrasts is None:
        # Plain indicators are not worth importing formulaic and pandas for.
        names = [f"{name}[{'T.' * reduced}{level}]" for level in levels[reduced:]]
        return names, np.eye(len(levels), len(names), -reduced)
    module = require("formulaic.transforms.contrasts", "frames")
    contrasts = contrasts() if isinstance(contrasts, type) else contrasts
    if not isinstance(contrasts, module.Contrasts):
        contrasts = module.CustomContrasts(contrasts)
    coding = contrasts.get_coding_matrix(levels, reduced)
    template = contrasts.get_factor_format(levels, reduced)
    names = [template.format(name=name, field=x) for x in coding.columns]
    return names, coding.to_numpy(np.float64)


def _assemble(encoding: Encoding, values: Values, n: int) -> Encoded:
    formula, levels = encoding.formula, {x.variable: x for x in encoding.levels}
    blocks = blocks_of(formula, frozenset(levels))

    def width(variable: Variable, reduced: bool) -> int:
        value = values[variable]
        if isinstance(value, Factor):
            return len(levels[variable].used) - reduced
        return len(value.parts or "1")

    def columns(variable: Variable, reduced: bool) -> _Columns:
        value = values[variable]
        if isinstance(value, Factor):
            return _factor_columns(value, levels[variable], reduced)
        return _numeric_columns(variable.text, value)

    widths = [sum(math.prod(width(*part) for part in block) for block in term) for term in blocks]
    _check_size(formula, widths, n)
    coded = {part: columns(*part) for part in {p for term in blocks for b in term for p in b}}
    names: list[str] = []
    products, groups = [], []
    for term, term_blocks in zip(formula.terms, blocks, strict=True):
        start = len(names) + formula.intercept
        for block in term_blocks:
            # The first variable's columns change fastest, as in R.
            choices = [[(coded[p], j) for j in range(len(coded[p].names))] for p in block[::-1]]
            for product in itertools.product(*choices):
                names.append(":".join(part.names[j] for part, j in product[::-1]))
                products.append(product)
        positions = tuple(range(start, len(names) + formula.intercept))
        texts = [variable.text for variable in term]
        groups += [TermGroup(":".join(texts), positions, frozenset(texts))] * bool(positions)

    X = np.empty((n, len(names)), order="F")
    with np.errstate(all="ignore"):
        for out, ((first, j), *others) in zip(X.T, products, strict=True):
            out[:] = first.column(j)
            for part, j in others:
                out *= part.column(j)
    return Encoded(X, tuple(names), tuple(groups), encoding)


def _check_size(formula: Formula, widths: list[int], n: int) -> None:
    k = sum(widths)
    if k > MOST_PREDICTORS or n * k > MOST_CELLS:
        widest = ":".join(x.text for x in formula.terms[widths.index(max(widths))])
        raise ValueError(
            f"The model has {k:,} columns of {n:,} rows, past the limit of {MOST_PREDICTORS:,} "
            f"columns or {MOST_CELLS:,} cells. The term {widest!r} alone has {max(widths):,}."
        )
