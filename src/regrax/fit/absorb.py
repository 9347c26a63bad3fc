"""Absorbing factors: the rows of a model without their effects, and what is needed to restore them.

By Frisch, Waugh and Lovell, the slopes and residuals of the demeaned rows are those of the model
with dummies.
"""

import functools
import operator
from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import Array, blank, constant, namespace, static, where
from regrax.fit.levels import Factor, Links, is_nested, without_singletons
from regrax.fit.rows import Absorption, Model, Rows
from regrax.fit.statistics import Estimate
from regrax.fit.status import Status, flag


@static
class Plan:
    """How factors are taken out. They are in order of their `sizes`, the largest first."""

    sizes: tuple[int, ...]
    # Those that get dummies among the columns, where demeaning once would be wrong.
    written_out: tuple[int, ...] = ()
    # How many of the covariance's labellings are clusters.
    ways: int = 0
    # Whether the covariance needs each row's leverage in the one factor that is demeaned.
    needs_leverage: bool = False

    def factors(self, codes: tuple[Array, ...]) -> list[Factor]:
        """A code that is out of range fails the model, or is that of a row that is left out."""
        return [
            Factor(x.clip(0, size - 1), size) for x, size in zip(codes, self.sizes, strict=True)
        ]

    @property
    def demeaned(self) -> list[int]:
        return [j for j in range(len(self.sizes)) if j not in self.written_out]

    @property
    def has_intercept(self) -> bool:
        return len(self.written_out) == len(self.sizes)

    @property
    def dummies(self) -> int:
        return sum(self.sizes[j] - 1 for j in self.written_out)


class Tables(NamedTuple):
    """For each factor: the effects of its levels on X, (levels, k), and on y, (..., levels)."""

    on_x: tuple[Array, ...]
    on_y: tuple[Array, ...]
    # For each later factor, the linked set of each level of the first and of each of its own.
    sets: tuple[tuple[Array, Array], ...]
    n_singletons: Array


class Structure(NamedTuple):
    """What follows from the labels and weights alone."""

    keep: Array
    mass: Array
    masses: list[Array]
    links: Links
    # The position of one row that counts.
    anchor: Array
    absorption: Absorption
    n_singletons: Array


def structure_of(rows: Rows, codes: tuple[Array, ...], plan: Plan, model: Model) -> Structure:
    """`rows` need no columns."""
    xp, counts = namespace(rows, codes), constant(rows.counts(model.real))
    strays = [(x < 0) | (x >= size) for x, size in zip(codes, plan.sizes, strict=True)]
    invalid = (functools.reduce(operator.or_, strays) & (counts > 0)).any()
    factors = plan.factors(codes)
    present = without_singletons(counts, factors)
    rows = rows.keeping(present | ~(counts > 0))
    mass = rows.keep.astype(model.real) if rows.mass() is None else rows.mass()
    masses = [factor.sums(mass) for factor in factors]
    links = Links.of(factors, present, masses)
    clusters = rows.labels[: plan.ways] if plan.ways else ()
    nested = [
        functools.reduce(operator.or_, (is_nested(x, c, present) for c in clusters), False)
        for x in factors
    ]
    df = links.rank([j not in plan.written_out for j in range(len(factors))])
    absorption = Absorption(
        df, xp.maximum(links.rank(nested) - 1, 0), flag(invalid, Status.BAD_WEIGHTS), None, None
    )
    return Structure(
        rows.keep,
        mass,
        masses,
        links,
        present.argmax(),
        absorption,
        ((counts > 0) & ~present).sum(),
    )


class Chunk(NamedTuple):
    """Rows of X, (n, k), and of the responses, (n, m), with their codes."""

    rows: Rows
    codes: tuple[Array, ...]

    def columns(self, anchor: Array, plan: Plan) -> Array:
        """The dummies that are written out, then X and the responses less the anchor."""
        xp, factors = namespace(self, anchor), plan.factors(self.codes)
        joint = xp.concatenate([x.astype(anchor.dtype, copy=False) for x in self.rows[:2]], axis=1)
        dummies = [
            factors[j].codes[:, None] == np.arange(1, plan.sizes[j]) for j in plan.written_out
        ]
        joint = xp.concatenate([*dummies, joint - anchor], axis=1) if dummies else joint - anchor
        return self.rows.masked(joint.T).T


def level_sums(
    fresh: Array, chunk: Chunk, anchor: Array, plan: Plan
) -> tuple[list[Array], Array, Array]:
    """Weighted sums of the columns: by level of each demeaned factor, whole, and squared."""
    chunk = chunk._replace(rows=chunk.rows.keeping(fresh))
    z, factors = chunk.columns(anchor, plan), plan.factors(chunk.codes)
    weighted = chunk.rows.weigh(z.T).T
    return (
        [factors[j].sums(weighted) for j in plan.demeaned],
        weighted.sum(axis=0),
        (weighted * z).sum(axis=0),
    )


def residual_columns(
    _: Array, chunk: Chunk, anchor: Array, effects: list[Array], plan: Plan
) -> tuple[Array, Array]:
    z, factors = chunk.columns(anchor, plan), plan.factors(chunk.codes)
    for j, table in zip(plan.demeaned, effects, strict=True):
        z = z - factors[j].by_row(table)
    width = plan.dummies + chunk.rows.X.shape[1]
    return z[:, :width], z[:, width:]


class Effects(NamedTuple):
    """What a fit keeps of its absorbed factors. Each array starts with the axes of the batch."""

    values: tuple[Array, ...]
    # The effects on `X @ blend`, which is a sum of effects on every row that can be predicted.
    blend: Array
    of_blend: tuple[Array, ...]
    sets: tuple[tuple[Array, Array], ...]
    n_singletons: Array


def effects_of(fit: Estimate, tables: Tables) -> Effects:
    """For a batch that broadcasts with its tables."""
    xp, aliased, shape = namespace(fit, tables), fit.geometry.aliased, fit.status.shape
    coef = where(aliased, 0, fit.coef)
    # Unequal shares keep the relations between aliased columns from cancelling.
    shares = (1 + np.arange(aliased.shape[-1]) * 0.6180339887 % 1).astype(coef.dtype)
    blend = constant((where(aliased[..., None, :], fit.geometry.basis, 0) * shares).sum(axis=-1))

    def times(table: Array, vector: Array) -> Array:
        return (where(table == table, table, 0) @ vector[..., None])[..., 0]

    return Effects(
        tuple(y - times(x, coef) for x, y in zip(tables.on_x, tables.on_y, strict=True)),
        blend,
        tuple(times(x, blend) for x in tables.on_x),
        tuple(
            (*(xp.broadcast_to(x, (*shape, x.shape[-1])) for x in pair),) for pair in tables.sets
        ),
        xp.broadcast_to(tables.n_singletons, shape)[()],
    )


def predicted(
    fit: Estimate, effects: Effects, X: Array, codes: tuple[Array, ...]
) -> tuple[Array, Array]:
    """At (..., m, k) points with (m,) codes, of which -1 is missing; and which are left open."""
    X = X.astype(fit.coef.dtype, copy=False)

    def times(points: Array, vector: Array) -> Array:
        return (points @ vector[..., None])[..., 0]

    def parts(tables: tuple[Array, ...]) -> list[Array]:
        return [blank(x < 0, table[..., x]) for table, x in zip(tables, codes, strict=True)]

    mean = times(X, where(fit.geometry.aliased, 0, fit.coef)) + sum(parts(effects.values))
    explained = parts(effects.of_blend)
    size = times(abs(X), abs(effects.blend)) + sum(
        abs(x).max(axis=-1, keepdims=True) for x in effects.of_blend
    )
    tolerance = 1e-6 if X.dtype.itemsize == 8 else 1e-3
    is_open = abs(times(X, effects.blend) - sum(explained)) > tolerance * size
    for (first, own), later in zip(effects.sets, codes[1:], strict=True):
        is_open = is_open | (first[..., codes[0]] != own[..., later])
    is_open = is_open & (mean == mean)
    return blank(is_open, mean), is_open
