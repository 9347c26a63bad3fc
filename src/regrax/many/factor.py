"""The rows of [1 X y] reduced to a triangular factor, from which any of its models follows.

Factors merge, and they are as accurate as a QR of the shifted rows: modified Gram-Schmidt gives
a backward stable triangle with no call to LAPACK.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import (
    Array,
    by_precision,
    divide,
    epsilon,
    holds_jax,
    root,
    split_length,
    unit_scale,
)
from regrax.core.chunking import Work, bytes_per_item, fits_one_block, map_chunks
from regrax.core.design import Design, first_design, rounding_level
from regrax.core.moments import Model, Tally, tally
from regrax.core.response import Response
from regrax.core.rows import Rows, products, sum_rows, with_constant
from regrax.core.solve import Solution
from regrax.core.staging import Kernel, rearrangement, when
from regrax.many.single import padded
from regrax.many.sums import joint_columns

_ROWS_PER_PIECE = 512


class Factor(NamedTuple):
    """R'R = J'WJ for the columns J = [1, X - shift[:-1], y - shift[-1]]."""

    shift: Array
    # (k + 2, k + 2), upper triangular.
    triangle: Array
    tally: Tally
    status: Array


def factor_of(rows: Rows, real: np.dtype[np.floating]) -> Factor:
    """By one Gram pass if that is accurate enough, and else by Gram-Schmidt."""
    model, rows = Model(True, real), rows._replace(labels=None)
    small = fits_one_block(rows, len(rows.X) * bytes_per_item(rows))
    if small and not holds_jax(rows):
        rows = padded(rows)
    return settled_factor(rows, (gram_factor if small else _gram_factor)(rows, model), model)


def settled_factor(rows: Rows, quick: tuple[Factor, Array], model: Model) -> Factor:
    factor, doubtful = quick
    triangle = when(
        doubtful, lambda: _orthogonalised(rows, rows.anchor(model.real), model), factor.triangle
    )
    return factor._replace(triangle=triangle)


def _gram_factor(rows: Rows, model: Model) -> tuple[Factor, Array]:
    """The factor from one pass, and whether its triangle has too few digits."""
    anchor = rows.anchor(model.real)
    return _from_gram(*sum_rows(_gram, rows, *anchor, model), anchor, model)


gram_factor = Kernel(_gram_factor)


def _gram(rows: Rows, shift: Array, y_shift: Array, model: Model) -> tuple[Array, Tally]:
    columns = joint_columns(rows, shift, y_shift, model)
    return products(rows.weigh(columns), columns), tally(rows, model)


@Kernel
def _from_gram(
    gram: Array, counts: Tally, anchor: tuple[Array, Array], model: Model
) -> tuple[Factor, Array]:
    shift = jnp.append(*anchor)
    # A column that is constant in these rows is zeros once shifted, and costs no digits.
    design = first_design(shift, gram + jnp.diag(jnp.all(gram == 0, axis=0)), counts, model)
    triangle = jnp.where(design.plain, jnp.triu(design.transform.T @ gram), 0)
    shift = jnp.where(counts.nobs > 0, shift, 0)
    return Factor(shift, triangle, counts, design.status), ~design.settled


def _orthogonalised(rows: Rows, anchor: tuple[Array, Array], model: Model) -> Array:
    width = rows.X.shape[1] + 2
    length = max(_ROWS_PER_PIECE, 4 * width)
    pieces = _in_pieces(rows.keeping(np.ones(len(rows.X), bool)), length=length)
    work = Work(len(pieces.X), 2 * bytes_per_item(pieces))
    triangles = map_chunks(_row_triangles, work, pieces, anchor, model, refine=False)
    while len(triangles) > 1:
        stacks = _in_pieces(triangles, length=16)
        work = Work(len(stacks), 2 * bytes_per_item(stacks))
        triangles = map_chunks(_stack_triangles, work, stacks, refine=False)
    return triangles[0]


@rearrangement
def _in_pieces(items: Rows, *, length: int) -> Rows:
    def cut(leaf: Array) -> Array:
        pad = jnp.pad if holds_jax(items) else np.pad
        if spare := -len(leaf) % length:
            leaf = pad(leaf, [(0, spare)] + [(0, 0)] * (leaf.ndim - 1))
        return leaf.reshape(len(leaf) // length, length, *leaf.shape[1:])

    return jax.tree.map(cut, items)


def _row_triangles(
    _positions: Array, pieces: Rows, anchor: tuple[Array, Array], model: Model, *, refine: bool
) -> Array:
    return jax.vmap(lambda rows: _row_triangle(rows, anchor, model))(pieces)


def _row_triangle(rows: Rows, anchor: tuple[Array, Array], model: Model) -> Array:
    columns = joint_columns(rows, *anchor, Model(True, model.real))
    return triangle_of(columns if rows.mass() is None else columns * root(rows.mass()))


def small_factor(rows: Rows, model: Model) -> Factor:
    """By Gram-Schmidt alone, for a few traced rows whose values have been checked."""
    counts = tally(rows, model)
    anchor = jax.tree.map(lambda x: jnp.where(counts.nobs > 0, x, 0), rows.anchor(model.real))
    anchor = lax.stop_gradient(anchor)
    triangle = _row_triangle(rows, anchor, model)
    return Factor(jnp.append(*anchor), triangle, counts, jnp.zeros((), np.int32))


def _stack_triangles(_positions: Array, stacks: Array, *, refine: bool) -> Array:
    return jax.vmap(lambda stack: triangle_of(stack.reshape(-1, stack.shape[-1]).T))(stacks)


def triangle_of(columns: Array) -> Array:
    """R of the QR factorisation, for columns that lie along the last axis."""
    position = jnp.arange(len(columns))

    def step(rest: Array, j: Array) -> tuple[Array, Array]:
        direction, length = split_length(rest[j])
        # XLA would divide again for every entry of the rest.
        direction = lax.optimization_barrier(direction)
        shares = jnp.where(position > j, jnp.sum(rest * direction, axis=1), 0)
        return rest - shares[:, None] * direction, jnp.where(position == j, length, shares)

    return lax.scan(step, columns, position)[1]


@Kernel
def merged(first: Factor, second: Factor) -> Factor:
    """The factor of both sets of rows, shifted to their mean."""
    parts = (first, second)
    roots = jnp.stack([part.triangle[0, 0] for part in parts])
    means = jnp.stack([p.shift + divide(p.triangle[0, 1:], p.triangle[0, 0]) for p in parts])
    heavier = means[jnp.argmax(roots)]
    shift = lax.stop_gradient(heavier + split_length(roots)[0] ** 2 @ (means - heavier))
    moved = [p.triangle.at[0, 1:].add(p.triangle[0, 0] * (p.shift - shift)) for p in parts]
    counts = jax.tree.map(jnp.add, first.tally, second.tally)
    triangle = triangle_of(jnp.concatenate(moved).T)
    return Factor(shift, triangle, counts, first.status | second.status)


def factor_columns(factor: Factor, model: Model) -> Array:
    """Short columns with the Gram matrix of `joint_columns`."""
    columns = factor.triangle.T
    if model.intercept:
        return columns
    raw = columns[1:] + factor.shift[:, None] * columns[0]
    return jnp.concatenate([raw[:-1], columns[:1], raw[-1:], columns[-1:]])


@Kernel
def factor_solution(factor: Factor, model: Model) -> Solution:
    shift = factor.shift[:-1] * model.intercept
    return orthogonal_solution(factor_columns(factor, model), shift, factor, model)


def orthogonal_solution(columns: Array, shift: Array, factor: Factor, model: Model) -> Solution:
    """Least squares on some or all of `factor_columns`, by Gram-Schmidt."""
    q = len(shift) + 1
    probes, position, yes = columns[:q], jnp.arange(q), jnp.ones((), bool)
    lengths, sums = split_length(probes)[1], probes[:, 0] * factor.triangle[0, 0]
    identity = jnp.eye(q, dtype=model.real)
    design = Design(shift, identity, ~yes, lengths, sums, factor.tally, yes, ~yes, factor.status)
    raw_lengths = design.raw_lengths(model)
    scale = unit_scale(split_length(columns[q])[1])
    z = columns[q] * scale

    def step(state: tuple[Array, ...], j: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        rest, transform, residual = state
        direction, length = split_length(rest[j])
        usable = length > rounding_level(transform[:, j, None], raw_lengths)[0]
        direction = jnp.where(usable, direction, 0)
        combination = transform[:, j] / jnp.where(usable, length, 1)
        shares = jnp.where(position > j, jnp.sum(rest * direction, axis=1), 0)
        transform = transform - combination[:, None] * shares
        transform = jnp.where(position == j, combination[:, None], transform)
        effect = jnp.where(model.intercept | (j < q - 1), jnp.sum(residual * direction), 0)
        state = rest - shares[:, None] * direction, transform, residual - effect * direction
        return state, (~usable, effect)

    (_, transform, residual), (aliased, effects) = lax.scan(step, (probes, identity, z), position)
    design = design._replace(transform=transform, aliased=aliased)
    coef = design.basis(model) @ effects
    # Unlike a refined solution, this one leaves several roundings in a perfect fit.
    ingredients = root(z @ z) + jnp.sum(abs(coef) * lengths)
    noise = by_precision(z, double=8, single=2) * epsilon(z) * ingredients
    ss_residual = residual @ residual
    origin = with_constant(-shift, 1.0, last=not model.intercept)
    ss_centred = jnp.sum((columns[-1, 1:] * scale) ** 2)
    response = Response(
        shift=factor.shift[-1],
        scale=scale,
        coef=coef,
        intercept=factor.shift[-1] + coef @ origin / scale,
        effects=effects,
        ss_residual=jnp.where(ss_residual <= noise**2, 0, ss_residual),
        ss_centred=ss_centred,
        ss_uncentred=z @ z,
        framed=yes,
        settled=yes,
        status=factor.status,
    )
    return Solution(design, response)
