"""The rows of [1 X y] reduced to a triangular factor, from which any of its models follows.

Factors merge, and they are as accurate as a QR of the shifted rows.
"""

from typing import NamedTuple

import jax

from regrax.backend.arrays import (
    Array,
    Attempt,
    by_precision,
    constant,
    divide,
    epsilon,
    length_of,
    namespace,
    root,
    split_length,
    unit_scale,
    updated,
    where,
)
from regrax.backend.control import scan
from regrax.fit.design import Design, design_of, rounding_level
from regrax.fit.moments import Tally, joint_columns
from regrax.fit.response import Response
from regrax.fit.rows import Model, Reduce, Rows
from regrax.fit.solve import Solution
from regrax.fit.status import Status, flag
from regrax.linalg.products import gram_of
from regrax.linalg.qr import triangle_of


class Factor(NamedTuple):
    """R'R = J'WJ for the columns J = [1, X - shift[:-1], y - shift[-1]]."""

    shift: Array
    # (k + 2, k + 2), upper triangular.
    triangle: Array
    tally: Tally
    status: Array


def _shifted(rows: Rows, shift: Array) -> Array:
    return joint_columns(rows, shift[:-1], shift[-1], Model(True, shift.dtype))


def gram_factor(rows: Rows, model: Model, reduce: Reduce) -> Attempt:
    """The factor from one pass. If it is not trusted, only its triangle has too few digits."""
    xp, model = namespace(rows), Model(True, model.real)
    shift = xp.append(*rows.anchor(model.real))
    gram, tally = reduce(_gram, rows, shift, model)
    # A column that is constant in these rows is zeros once shifted, and costs no digits.
    design = design_of(shift, gram + xp.diag((gram == 0).all(axis=0)), tally, model)
    usable = design.converged & (design.status == 0)
    triangle = where(usable, xp.triu(design.transform.T @ gram), 0)
    factor = Factor(where(tally.nobs > 0, shift, 0), triangle, tally, design.status)
    return Attempt(factor, design.converged)


def _gram(rows: Rows, shift: Array, model: Model) -> tuple[Array, Tally]:
    return gram_of(_shifted(rows, shift), rows.mass()), Tally.of(rows, model)


def row_triangle(rows: Rows, shift: Array) -> Array:
    """The triangle of a few rows, by Gram-Schmidt."""
    columns = _shifted(rows, shift)
    return triangle_of(columns if rows.mass() is None else columns * root(rows.mass()))


def small_factor(rows: Rows, model: Model) -> Factor:
    """By Gram-Schmidt alone, for a few rows whose values have been checked."""
    xp, tally = namespace(rows), Tally.of(rows, model)
    shift = constant(where(tally.nobs > 0, xp.append(*rows.anchor(model.real)), 0))
    return Factor(shift, row_triangle(rows, shift), tally, flag(tally.nobs < 0, 0))


def merged(first: Factor, second: Factor) -> Factor:
    """The factor of both sets of rows, shifted to their mean."""
    xp, parts = namespace(first, second), (first, second)
    roots = xp.stack([part.triangle[0, 0] for part in parts])
    means = xp.stack([p.shift + divide(p.triangle[0, 1:], p.triangle[0, 0]) for p in parts])
    heavier = means[roots.argmax()]
    shift = constant(heavier + split_length(roots)[0] ** 2 @ (means - heavier))

    def moved(part: Factor) -> Array:
        top = part.triangle[0, 1:] + part.triangle[0, 0] * (part.shift - shift)
        return updated(part.triangle, (0, slice(1, None)), top)

    triangle = triangle_of(xp.concatenate([moved(first), moved(second)]).T)
    tally = jax.tree.map(xp.add, first.tally, second.tally)
    return Factor(shift, triangle, tally, first.status | second.status)


def factor_columns(factor: Factor, model: Model) -> Array:
    """Short columns with the Gram matrix of `joint_columns`."""
    columns = factor.triangle.T
    if model.intercept:
        return columns
    raw = columns[1:] + factor.shift[:, None] * columns[0]
    return namespace(factor).concatenate([raw[:-1], columns[:1], raw[-1:], columns[-1:]])


def factor_solution(factor: Factor, model: Model, mask: Array = None) -> Solution:
    """Least squares by Gram-Schmidt, on the columns of X in `mask`; the others are aliased."""
    xp, columns = namespace(factor, mask), factor_columns(factor, model)
    shift, q = factor.shift[:-1] * model.intercept, len(factor.shift)
    probes, position, yes = columns[:q], xp.arange(q), xp.ones((), bool)[()]
    if mask is not None:
        used = xp.pad(mask, (1, 0) if model.intercept else (0, 1), constant_values=True)
        shift, probes = where(mask, shift, 0), where(used[:, None], probes, 0)
    lengths, sums = length_of(probes), probes[:, 0] * factor.triangle[0, 0]
    identity = xp.eye(q, dtype=model.real)
    design = Design(shift, identity, ~yes, lengths, sums, factor.tally, yes, factor.status)
    raw_lengths = design.raw_lengths(model)
    scale = unit_scale(length_of(columns[q]))
    z = columns[q] * scale

    def step(state: tuple[Array, ...], j: Array) -> tuple[tuple[Array, ...], tuple[Array, Array]]:
        rest, transform, residual = state
        direction, length = split_length(rest[j])
        usable = length > rounding_level(transform[:, j, None], raw_lengths, model)[0]
        direction = where(usable, direction, 0)
        combination = transform[:, j] / where(usable, length, 1)
        shares = where(position > j, (rest * direction).sum(axis=1), 0)
        transform = transform - combination[:, None] * shares
        transform = where(position == j, combination[:, None], transform)
        effect = where((j < q - 1) | model.intercept, (residual * direction).sum(), 0)
        state = rest - shares[:, None] * direction, transform, residual - effect * direction
        return state, (~usable, effect)

    (_, transform, residual), (aliased, effects) = scan(step, (probes, identity, z), position)
    design = design._replace(transform=transform, aliased=aliased)
    coef, ss_residual = design.basis(model) @ effects, residual @ residual
    # Unlike a refined solution, this one leaves several roundings in a perfect fit.
    ingredients = root(z @ z) + (abs(coef) * lengths).sum()
    noise = by_precision(z, double=8, single=2) * epsilon(z) * ingredients
    response = Response(
        shift=factor.shift[-1],
        scale=scale,
        coef=coef,
        intercept=factor.shift[-1] + coef @ design.at_origin(model) / scale,
        effects=effects,
        ss_residual=where(ss_residual <= noise**2, 0, ss_residual),
        ss_centred=((columns[-1, 1:] * scale) ** 2).sum(),
        ss_uncentred=z @ z,
        well_scaled=yes,
        converged=yes,
        status=factor.status,
    )
    # Wedin's bound on a QR solution: without the rows, there is no refining it.
    condition = design.condition(model)
    error = epsilon(z) * condition * (ingredients + condition * root(ss_residual))
    lost = error > by_precision(z, double=1e-6, single=1e-3) * ingredients
    return Solution(design.with_clean_relations(), response).flagged(flag(lost, Status.INACCURATE))
