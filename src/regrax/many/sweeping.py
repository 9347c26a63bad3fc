"""Very many subsets at once by the sweep operator, with the models along the last axis.

Unlike `linalg.elimination`, this keeps only the diagonal of a model's inverse, and works on the
model's own columns alone. So neither time nor memory follows the number of columns left out.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import (
    Array,
    Attempt,
    Constant,
    entry_at,
    epsilon,
    looked_up,
    namespace,
    root,
    where,
)
from regrax.backend.control import repeat
from regrax.backend.placement import is_traced
from regrax.fit.design import is_moderate, tolerated_amplification
from regrax.fit.factor import Factor, factor_columns
from regrax.fit.rows import Model, Origins
from regrax.fit.summary import Summary
from regrax.linalg.products import gram_of
from regrax.runtime.mapping import map_chunks
from regrax.runtime.work import Work

_FEWEST_LANES = 16
# Subsets are solved in classes of similar size once the arithmetic saved repays compiling each.
_FEWEST_SORTED_OPERATIONS = 1 << 27
_WIDTH_QUANTILES = (0.5, 0.9, 1)


def sweep_widths(masks: Array) -> tuple[int, ...]:
    """The sizes of model to compile for. The last holds them all."""
    if is_traced(masks):
        return (masks.shape[1],)
    ranks = np.bincount(np.count_nonzero(masks, axis=1)).cumsum()
    sorts = len(masks) * len(ranks) ** 3 >= _FEWEST_SORTED_OPERATIONS
    wanted = np.multiply(_WIDTH_QUANTILES if sorts else [1], len(masks))
    return tuple(np.unique(np.maximum(np.searchsorted(ranks, wanted), 1)).tolist())


class Spreads(NamedTuple):
    """The `Coordinates` of classical fits that keep no basis: only their lengths matter."""

    # Each coefficient's standard error over sigma.
    lengths: Array
    aliased: Array
    shift: Array

    @property
    def has_intercept(self) -> bool:
        return False

    def coefficient_coordinates(self) -> Array:
        return self.lengths[:, None]


class Bordered(NamedTuple):
    """The Gram matrix of [X y], centred if there is an intercept, with one more row and column.

    Sweeping turns that border into the intercept and minus its variance or, where there is none,
    into the residual of a constant.
    """

    matrix: Array
    # For each column of [X y], a sum of squares that rounding of the data cannot come near.
    floors: Array


def bordered(factor: Factor, origins: Origins, model: Model) -> Bordered:
    xp, first = namespace(factor, origins), factor.triangle[0]
    mass, means = first[0] ** 2, factor.shift + first[1:] / first[0]
    if model.intercept:
        columns = factor.triangle[1:, 1:].T
        x_origin, y_origin = (0 if x is None else x for x in origins[:2])
        border = xp.concatenate([means[:-1] + x_origin, means[-1:] + y_origin, -1 / mass[None]])
    else:
        columns = xp.delete(factor_columns(factor, model), np.array([-3, -1]), axis=0)
        border = xp.append(means * mass, mass)
    gram = gram_of(columns)
    matrix = xp.block([[gram, border[:-1, None]], [border[None]]])
    limit, squares = tolerated_amplification(matrix), gram.diagonal()
    floors = (limit * epsilon(matrix) * means) ** 2 * mass
    if model.resolution:
        stored = 16 * np.array([*model.resolution, 0], model.real)
        floors = xp.maximum(floors, stored**2 * (squares + means**2 * mass))
    return Bordered(matrix, where(is_moderate(squares), floors, np.inf))


class _Swept(NamedTuple):
    """Models along the first axis, each with its own columns packed into the first slots."""

    slopes: Array
    variances: Array
    # The border's coefficient and its diagonal entry.
    level: Array
    corner: Array
    ss_residual: Array
    explained: Array
    trusted: Array


def swept(
    masks: Array, shared: Bordered, factor: Factor, model: Model, widths: tuple[int, ...]
) -> Attempt:
    """Summaries for (m, k) masks.

    Models of similar size are swept together, in the narrowest of `widths` that holds them.
    """
    (m, k), real = masks.shape, model.real
    counts = (masks.astype(np.float32) @ np.tri(k, dtype=np.float32).T).astype(np.int32)
    order = back = jnp.arange(m, dtype=np.int32)
    if len(widths) > 1:
        order = jnp.argsort(counts[:, -1]).astype(np.int32)
        back = back.at[order].set(back, mode="promise_in_bounds", unique_indices=True)
    # An empty slot takes a column of zeros, beyond the border.
    slots = jnp.where(masks, counts - 1, widths[-1])
    cells = jnp.full((m, widths[-1] + 1), k + 2, np.int32).at[back[:, None], slots]
    index = cells.set(jnp.arange(k, dtype=np.int32), mode="promise_in_bounds")[:, :-1]
    work = Work(m, real.itemsize * (widths[-1] + 2) ** 2, efficient_step=_FEWEST_LANES)
    found = map_chunks(_sweep_alike, work, index, shared, Constant(widths))

    def by_column(values: Array) -> Array:
        return looked_up(values.ravel(), back[:, None] * widths[-1] + jnp.maximum(counts - 1, 0))

    coef, variances, aliased = by_column(found.slopes), by_column(found.variances), ~masks
    found = jax.tree.map(lambda x: looked_up(x, back), found._replace(slopes=None, variances=None))
    trusted = found.trusted
    if model.intercept:
        coef = jnp.concatenate([found.level[:, None], coef], axis=1)
        variances = jnp.concatenate([-found.corner[:, None], variances], axis=1)
        aliased = jnp.pad(aliased, ((0, 0), (1, 0)))
    else:
        trusted &= tolerated_amplification(coef) * found.corner > shared.matrix[-1, -1]
    zero = jnp.zeros(m, real)
    summaries = Summary(
        geometry=Spreads(root(variances), aliased, jnp.zeros((m, 0), real)),
        coef=coef,
        level=zero,
        effects=jnp.stack([zero, root(found.explained)], axis=1),
        constant=jnp.stack([zero + model.intercept, zero], axis=1),
        scale=zero + 1,
        ss_residual=found.ss_residual,
        ss_total=zero + shared.matrix[k, k],
        ss_rounding=zero,
        nobs=jnp.full(m, factor.tally.nobs),
        log_weights=zero + factor.tally.log_weights,
        status=jnp.full(m, factor.status),
        df_absorbed=jnp.zeros(m, factor.tally.nobs.dtype),
        df_nested=jnp.zeros(m, np.int32),
    )
    return Attempt(summaries, trusted | (factor.status != 0))


def _sweep_alike(_: Array, index: Array, shared: Bordered, widths: Constant) -> _Swept:
    """`index` has each model's columns, (m, slots)."""
    k, index = len(shared.floors) - 1, index.T
    used = index < k
    longest = jnp.sum(used.any(axis=1), dtype=np.int32)
    table = jnp.pad(shared.matrix, (0, 1))
    branches = [functools.partial(_sweep, index, longest, table, x) for x in widths.value]
    branch = jnp.sum(longest > np.array(widths.value[:-1], np.int32))
    slopes, variances, border, explained = lax.switch(branch, branches)

    limit, ss_residual = tolerated_amplification(table), border[0, 0]
    squares = looked_up(jnp.diagonal(table), index)
    floors = looked_up(
        jnp.maximum(jnp.diagonal(table) / limit, jnp.pad(shared.floors, (0, 2))), index
    )
    sound = (variances > 0) & (variances * floors < 1)
    ingredients = table[k, k] + jnp.sum(slopes * slopes * squares, axis=0)
    trusted = jnp.all(sound | ~used, axis=0) & (ingredients <= limit * ss_residual)
    trusted &= ss_residual > shared.floors[-1]
    return _Swept(
        slopes.T, variances.T, border[1, 0], border[1, 1], ss_residual, explained, trusted
    )


def _sweep(index: Array, longest: Array, table: Array, width: int) -> tuple[Array, ...]:
    """Slopes, variances, the 2 x 2 corner of y and the border, and the explained squares."""
    (slots, m), k = index.shape, len(table) - 3
    index = jnp.concatenate([index[:width], jnp.full((2, m), np.array([[k], [k + 1]]), np.int32)])

    def pivot_row(tableau: Array, j: Array) -> tuple[Array, Array]:
        row = entry_at(tableau, j)
        inverse = jnp.where(entry_at(index, j) < k, 1 / entry_at(row, j), 0)
        row = jnp.where(position == j, -1, row)
        return row, row * inverse

    # The pivot's row is carried, or XLA would read it out of the tableau for every entry.
    def step(j: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        tableau, explained, row, ratios = state
        here = position == j
        tableau = jnp.where(here[:, None] | here, 0, tableau) - row[:, None] * ratios
        return tableau, explained + row[width] * ratios[width], *pivot_row(tableau, j + 1)

    position, zero = jnp.arange(width + 2)[:, None], np.int32(0)
    tableau = looked_up(table.ravel(), index[:, None] * len(table) + index)
    start = tableau, jnp.zeros(m, table.dtype), *pivot_row(tableau, zero)
    tableau, explained, *_ = repeat(step, start, longest)
    variances = -looked_up(tableau.reshape(-1, m), np.arange(width) * (width + 3))
    padding = (0, slots - width), (0, 0)
    slopes, variances = jnp.pad(tableau[width, :width], padding), jnp.pad(variances, padding)
    return slopes, variances, tableau[width:, width:], explained
