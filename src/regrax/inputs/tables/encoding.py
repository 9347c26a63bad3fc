"""From a formula's terms to the columns of X, and again in the same way for a new frame."""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.fit.statistics import Estimate
from regrax.inputs.extras import require
from regrax.inputs.labels import MOST_PREDICTORS, TermGroup
from regrax.inputs.precision import computed
from regrax.inputs.tables.expressions import Evaluation, Numbers, Setting
from regrax.inputs.tables.formulas import Formula, Variable, blocks_of
from regrax.inputs.tables.frames import Categories, Column, Frame, is_numeral, is_time, numbers_of
from regrax.inputs.tables.spanning import Relation, relations, with_relations
from regrax.inputs.tables.syntax import EVERYWHERE, columns_read
from regrax.inputs.tables.transforms import Factor, State, categories_of, recoded
from regrax.runtime.programs import portable
from regrax.storage.state import from_text, to_text

MOST_CELLS = 1 << 30
_LIST_THEM = " In a stream, list all the levels, as in C(g, levels=[...])."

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

    # Booleans, which are factors with the levels False and True wherever that differs from 0 and 1.
    logical: tuple[Variable, ...] = ()
    # Expressions that look at other rows. One that needs them all has a fingerprint of its inputs.
    reaching: tuple[tuple[Variable, str], ...] = ()
    # The column of groups within which those were computed: "" if it had no name, or None.
    within: str | None = None
    relations: tuple[Relation, ...] = ()
    # The categories of each ordered column that an expression reads.
    orders: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    @property
    def is_plain(self) -> bool:
        return not (self.levels or self.logical) and self.formula.plain_columns is not None

    def restored(self, fit: Estimate) -> Estimate:
        return fit._replace(
            geometry=computed(portable(with_relations), fit.geometry, found=self.relations)
        )


class Encoded(NamedTuple):
    X: Array
    y: Array
    names: tuple[str, ...]
    groups: tuple[TermGroup, ...] | None
    encoding: Encoding


class Evaluator:
    """A frame's variables. With an `encoding`, it holds new rows for the fit that learnt that."""

    def __init__(self, frame: Frame, setting: Setting, encoding: Encoding | None = None) -> None:
        self.frame, self.setting, self.encoding = frame, setting, encoding
        given = encoding.states if encoding else ()
        self.states: dict[Variable, State] = {x: from_text(state) for x, state in given}
        self.reaching: dict[Variable, str] = {}
        for name, order in encoding.orders if encoding else ():
            if name in frame:
                problem = f"The order of {name!r} lacks"
                codes = recoded(categories_of(frame.column(name)), list(order), problem)
                frame.replace(name, Categories(codes, np.fromiter(order, object), True, True))

    def value(self, variable: Variable) -> Numbers | Factor:
        if variable.computed:
            return self._computed(variable)
        column = self.frame.column(variable.text)
        if isinstance(column, Categories):
            return Factor(column, None, column.declared)
        return Numbers(numbers_of(f"Column {variable.text!r}", column), None, column.dtype == bool)

    def _computed(self, variable: Variable) -> Numbers | Factor:
        text, setting = variable.text, self.setting
        before = dict(self.encoding.reaching).get(variable) if self.encoding else None
        if before is not None and self.encoding and (within := self.encoding.within) is not None:
            if within not in self.frame:
                column = f"the column {within!r}" if within else "a fit whose groups name a column"
                raise ValueError(f"{text} is computed within groups, so new rows need {column}.")
            setting = setting._replace(groups=categories_of(self.frame.as_pandas(within)).codes)
        found = Evaluation(text, self.frame, self.states.setdefault(variable, []), setting)
        if found.reach or before is not None:
            own = found.fingerprint() if found.reach == EVERYWHERE or before else ""
            self.reaching[variable] = own
            if self.encoding and setting.is_chunk:
                raise ValueError(
                    f"{text} looks at other rows, which may lie in another chunk. Compute it as a "
                    "column before the data are cut."
                )
            if self.encoding and own != (before or ""):
                raise ValueError(
                    f"{text} depends on all the rows, so it can be computed only on those that "
                    "were fitted. Use a transform that remembers, such as center, or make it "
                    "a column."
                )
        return found.value

    def responses(self, variables: tuple[Variable, ...]) -> Array:
        """(n,) for one response, else (n, m)."""
        if len(variables) > 1 and not any(x.computed for x in variables):
            return self.frame.matrix([x.text for x in variables])
        found = [numbers_of(f"The response {x.text!r}", self.value(x)[0]) for x in variables]
        if any(values.ndim > 1 for values in found):
            raise ValueError("Each response of a formula must be one column.")
        return found[0] if len(found) == 1 else np.column_stack(found)

    def variables(self, formula: Formula) -> tuple[Array, Values]:
        y = self.responses(formula.responses) if formula.responses else None
        return y, {variable: self.value(variable) for variable in formula.variables}


class Purpose(NamedTuple):
    """What a call asks of the encoding, beyond its formula."""

    setting: Setting = Setting()
    # The name of the groups in `setting`.
    within: str | None = None
    # Without a written formula, each column of booleans stays one column.
    is_written: bool = True
    # Whether the columns must stay as they are, since not all models have all columns or rows.
    is_partial: bool = False
    # Whether absorbed factors stand in for the intercept, whatever the formula says of it.
    absorbs: bool = False


def learn(
    formula: Formula, frame: Frame, purpose: Purpose, usable: Callable[[Array], Array]
) -> Encoded:
    """Only rows that are complete count. `usable(y)` marks those that lack nothing outside X."""
    evaluator, names = Evaluator(frame, purpose.setting), formula.plain_columns
    are_numbers = not purpose.is_written or (
        formula.intercept and all(len(x) == 1 for x in formula.terms)
    )
    is_plain = names is not None and not any(x.computed for x in formula.responses)
    if is_plain and are_numbers and (X := frame.matrix_unless_labels(names or ())) is not None:
        y = evaluator.responses(formula.responses) if formula.responses else None
        return Encoded(X, y, names or (), None, Encoding(formula))
    y, values = evaluator.variables(formula)
    complete = np.ones(frame.n_rows, bool) & usable(y)
    for value in values.values():
        complete &= _is_present(value[0])
    if any(evaluator.states.values()) and not complete.all():
        evaluator = Evaluator(frame, purpose.setting._replace(used=complete))
        y, values = evaluator.variables(formula)
    factors = {x: value for x, value in values.items() if isinstance(value, Factor)}
    logical = (x for x, value in values.items() if isinstance(value, Numbers) and value.is_logical)
    encoding = Encoding(
        formula,
        tuple(
            _levels(x, factor, complete, purpose.setting.is_chunk) for x, factor in factors.items()
        ),
        tuple((x, to_text(state)) for x, state in evaluator.states.items() if state),
        () if are_numbers else tuple(logical),
        tuple(evaluator.reaching.items()),
        purpose.within if evaluator.reaching else None,
        orders=_orders(formula, frame),
    )
    X, names, groups = _assemble(encoding, values, frame.n_rows)
    if factors and not purpose.is_partial:
        codes = {x.text: factor.categories.codes for x, factor in factors.items()}
        found = relations(X, complete, groups, codes, formula.intercept)
        for relation in found:
            column = X[:, relation.position - formula.intercept]
            column[np.isfinite(column)] = 0
        encoding = encoding._replace(relations=tuple(found))
    return Encoded(X, y, names, tuple(groups), encoding)


def _orders(formula: Formula, frame: Frame) -> tuple[tuple[str, tuple[Any, ...]], ...]:
    read = columns_read(x for x in (*formula.responses, *formula.variables) if x.computed)
    columns = ((name, frame.column(name)) for name in dict.fromkeys(read) if name in frame)
    return tuple(
        (name, tuple(x.levels.tolist())) for name, x in columns if getattr(x, "ordered", False)
    )


def encode(encoding: Encoding, frame: Frame, setting: Setting) -> Array:
    if encoding.is_plain:
        return frame.matrix(encoding.formula.plain_columns or ())
    evaluator, values = Evaluator(frame, setting, encoding), {}
    for variable in encoding.formula.variables:
        value = evaluator.value(variable)
        if all(variable != x.variable for x in encoding.levels):
            numbers_of(f"Column {variable.text!r}", value[0])
        elif isinstance(value, Numbers):
            value = Factor(categories_of(value.values))
        values[variable] = value
    return _assemble(encoding, values, frame.n_rows)[0]


def _is_present(column: Column) -> Array:
    if isinstance(column, Categories):
        return column.codes >= 0
    return column == column if column.ndim == 1 else (column == column).all(axis=1)


def _levels(variable: Variable, factor: Factor, complete: Array, is_chunk: bool) -> Levels:
    def occurring(codes: Array) -> Array:
        return np.bincount(codes.astype(np.intp) + 1, minlength=len(column.levels) + 1)[1:] > 0

    name, column = variable.text, factor.categories
    seen, used = occurring(column.codes), occurring(column.codes[complete])
    if not column.declared:
        _require_labels(name, column)
    if is_chunk:
        # Later chunks may need any level, so none is idle, and all that are listed have a column.
        seen = used = used | factor.is_listed
    if used.sum() < 2:
        raise ValueError(
            f"The factor {name!r} needs two levels or more, but has {used.sum()} in the rows that "
            f"are complete.{_LIST_THEM * is_chunk}"
        )
    return Levels(variable, *(tuple(column.levels[x].tolist()) for x in (used, seen & ~used)))


def _require_labels(name: str, column: Categories) -> None:
    if any(map(is_time, column.levels[:1])):
        raise TypeError(
            f"Column {name!r} holds dates or durations; convert them to numbers in some unit or, "
            "for a level each, wrap them in C()."
        )
    numerals = np.array([*map(is_numeral, column.levels), False])
    strays = (column.codes >= 0) & ~numerals[column.codes]
    mostly = strays.sum() <= numerals[column.codes].sum() or 2 * numerals.sum() > len(column.levels)
    if strays.any() and mostly:
        row = int(strays.argmax())
        raise ValueError(
            f"Column {name!r} holds numbers, but has {column.labels()[row]!r} in row {row}. "
            f"Correct it or, if the values are labels, make the column categorical."
        )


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
    if value.contrasts is None and all(
        is_time(x) and re.match(r"[-\d]{10} 00:00:00(?!\.)", str(x)) for x in used
    ):
        used = [str(x)[:10] for x in used]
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


def _assemble(
    encoding: Encoding, values: Values, n: int
) -> tuple[Array, tuple[str, ...], list[TermGroup]]:
    formula, levels = encoding.formula, {x.variable: x for x in encoding.levels}
    blocks = blocks_of(formula, frozenset([*levels, *encoding.logical]))

    def width(variable: Variable, reduced: bool) -> int:
        value = values[variable]
        if isinstance(value, Factor):
            return len(levels[variable].used) - reduced
        return 2 - reduced if variable in encoding.logical else len(value.parts or "1")

    def columns(variable: Variable, reduced: bool) -> _Columns:
        value = values[variable]
        if isinstance(value, Factor):
            return _factor_columns(value, levels[variable], reduced)
        if variable in encoding.logical and not reduced:
            value = Numbers(np.c_[1 - value.values * 1.0, value.values], ("False", "True"))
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
    return X, tuple(names), groups


def _check_size(formula: Formula, widths: list[int], n: int) -> None:
    k = sum(widths)
    if k > MOST_PREDICTORS or n * k > MOST_CELLS:
        widest = ":".join(x.text for x in formula.terms[widths.index(max(widths))])
        raise ValueError(
            f"The model has {k:,} columns of {n:,} rows, past the limit of {MOST_PREDICTORS:,} "
            f"columns or {MOST_CELLS:,} cells. The term {widest!r} alone has {max(widths):,}."
        )
