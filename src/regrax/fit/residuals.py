"""Two ways to measure residuals that working precision would lose to cancellation.

Both give A'r for the scaled probe columns A, and r'r.
"""

from typing import NamedTuple

from regrax.backend.arrays import (
    Array,
    barrier,
    by_precision,
    namespace,
    sums_together,
    unit_scale,
    where,
    with_constant,
)
from regrax.backend.control import scan
from regrax.fit.rows import Model, Rows
from regrax.linalg import doubled
from regrax.linalg.doubled import Doubled


class Line(NamedTuple):
    """Coefficients of (y - y_shift) * y_scale on the probe columns."""

    shift: Array
    # Powers of two that bring each probe column's typical entry near 1.
    scales: Array
    coef: Array
    y_shift: Array
    y_scale: Array


def _prepared(rows: Rows, line: Line, model: Model) -> tuple[Rows, Line, Doubled]:
    # XLA reassociates sums that hold constants, which would cancel the error terms.
    rows, line = barrier((rows, line))
    rows = rows._replace(X=rows.X.astype(model.real, copy=False), y=rows.y.astype(model.real))
    if rows.mass() is not None:
        rows = rows.keeping(rows.mass() != 0)
    y = doubled.exact_sum(rows.y, -line.y_shift * float(model.intercept))
    return rows, line, Doubled(*(rows.kept(part) * line.y_scale for part in y))


def _slopes(model: Model) -> slice:
    """Where the columns of X lie among the probe columns."""
    return slice(1, None) if model.intercept else slice(-1)


def split_bits(array: Array) -> float:
    """How many bits `split_sums` gains. Twice this leaves room for large entries and sums."""
    return by_precision(array, double=20, single=8)


def split_sums(rows: Rows, line: Line, model: Model) -> tuple[Doubled, Array]:
    """Cheap: X and the coefficients are each split into a coarse part and a small rest.

    The coarse parts lie on grids, so their products add up exactly in any order, and only the
    rest is rounded. A'r is in working precision, which a well-conditioned design allows.
    """
    rows, line, z = _prepared(rows, line, model)
    xp, ones, slopes = namespace(rows, line), model.ones, _slopes(model)
    fineness = 2.0 ** split_bits(line.coef)
    stretch = line.scales * fineness
    coef = line.coef / stretch
    grid = unit_scale(abs(coef).max()) * fineness
    coarse = xp.floor(coef * grid) / grid

    X = rows.X if rows.keep is None else where(rows.keep[:, None], rows.X, line.shift)
    entries, shift = X * stretch[slopes], line.shift * stretch[slopes]
    floors, fine = xp.floor(entries), coef - coarse
    whole, fraction = floors - xp.floor(shift), (entries - floors) - (shift - xp.floor(shift))
    terms = whole * coarse[slopes], whole * fine[slopes] + fraction * coef[slopes]
    exact, rest = sums_together(*terms, axis=1)
    exact += coarse[ones] * stretch[ones]
    residual = rows.kept((z.high - exact) + (z.low - rest - fine[ones] * stretch[ones]))

    weighted = rows.weigh(residual)
    cross = with_constant(weighted @ (X - line.shift), weighted.sum(), last=not model.intercept)
    return Doubled(cross * line.scales, xp.zeros_like(cross)), weighted @ residual


def doubled_sums(rows: Rows, line: Line, model: Model) -> tuple[Doubled, Array]:
    """Thorough: everything in doubled precision."""
    rows, line, z = _prepared(rows, line, model)
    scales, last = line.scales[_slopes(model)], not model.intercept
    high, low = doubled.exact_sum((rows.X * scales).T, -(line.shift * scales)[:, None])
    columns = Doubled(
        rows.kept(with_constant(high, line.scales[model.ones], last=last)),
        rows.kept(with_constant(low, 0.0, last=last)),
    )

    def subtract(residual: Doubled, term: tuple[Doubled, Array]) -> tuple[Doubled, None]:
        return doubled.add(residual, doubled.scale(*term)), None

    residual = doubled.exact_sum(*scan(subtract, z, (columns, -line.coef / line.scales))[0])
    weighted = residual if rows.mass() is None else doubled.scale(residual, rows.mass())
    cross = doubled.total(doubled.multiply(columns, weighted), axis=1)
    return cross, (weighted.high * residual.high).sum()
