"""Solving for the coefficients, with iterative refinement in doubled precision."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from regrax.core import doubled
from regrax.core.arrays import Array, by_precision, divide, epsilon, root, unit_scale
from regrax.core.design import Design, is_moderate, tolerated_amplification
from regrax.core.doubled import Doubled
from regrax.core.moments import (
    Model,
    ResponseMoments,
    probe_columns,
    response_moments,
    target,
)
from regrax.core.residuals import Line, doubled_sums, split_bits, split_sums
from regrax.core.rows import Rows, sum_rows, with_constant
from regrax.core.staging import Kernel, iterate, when
from regrax.core.status import FATAL, Status, flag, has

_MOST_STEPS = 8


class Response(NamedTuple):
    """The fit of z = (y - shift) * scale on the probe columns; no shift without an intercept."""

    shift: Array
    scale: Array
    coef: Array
    # The fitted value of y at X = 0, apart because working precision would cancel in it.
    intercept: Array
    effects: Array
    ss_residual: Array
    ss_centred: Array
    ss_uncentred: Array
    # Whether shift and scale are good enough, and whether the solution is.
    framed: Array
    settled: Array
    status: Array


@Kernel
def first_response(
    design: Design, moments: ResponseMoments, shift: Array, scale: Array, model: Model
) -> Response:
    total = moments.spread[0] if moments.spread else moments.cross[0]
    status = flag((design.status == 0) & ~jnp.isfinite(total), Status.NONFINITE)
    hopeless = has(status | design.status, FATAL) | (design.tally.nobs == 0)
    # A failed model goes on with zeros, so that its derivatives are not NaN.
    moments, shift = jax.tree.map(lambda x: jnp.where(hopeless, 0, x), (moments, shift))
    basis = design.basis(model)
    effects = moments.cross @ basis
    coef = basis @ effects
    ss_residual = moments.square - effects @ effects
    total, square = moments.spread or (moments.cross[0], moments.square)
    ss_centred = square - total * divide(total, design.total_mass(model))
    limit = tolerated_amplification(coef)
    framed = design.plain & is_moderate(moments.square) & (square <= limit * ss_centred)
    resolved = _ingredients(design, coef, moments.square) <= limit * ss_residual
    # Nothing is left to fit. Values that only underflow when squared still show in `cross`.
    trivial = hopeless | (moments.square == 0) & jnp.all(moments.cross == 0)
    return Response(
        shift=shift,
        scale=jnp.asarray(scale, coef.dtype),
        coef=coef,
        intercept=shift + coef @ _at_origin(design, model) / scale,
        effects=effects,
        ss_residual=ss_residual,
        ss_centred=ss_centred,
        ss_uncentred=moments.square,
        framed=framed | trivial,
        settled=framed & _is_conditioned(design, model) & resolved | trivial,
        status=status,
    )


def _ingredients(design: Design, coef: Array, square: Array) -> Array:
    """The sum of squares of the terms that cancel in the residuals."""
    return square + jnp.sum((coef * design.lengths) ** 2)


def _is_conditioned(design: Design, model: Model) -> Array:
    limit = by_precision(design.lengths, double=16, single=12)
    return design.plain & (design.condition(design.lengths, model) <= limit)


def _at_origin(design: Design, model: Model) -> Array:
    """The probe columns' values at X = 0."""
    return with_constant(-design.shift, 1.0, last=not model.intercept)


def reframed_response(rows: Rows, design: Design, rough: Response, model: Model) -> Response:
    """Start again from a centred and scaled y."""
    shift, scale = _frame(design, rough.shift, sum_rows(_deviations, rows, rough.shift), model)
    moments = sum_rows(response_moments, rows, design.shift, shift, scale, model)
    return first_response(design, moments, shift, scale, model)


def _deviations(rows: Rows, shift: Array) -> Array:
    deviations = rows.weigh(rows.masked(rows.y - shift))
    return jnp.stack([jnp.sum(deviations), jnp.sum(abs(deviations))])


@Kernel
def _frame(design: Design, shift: Array, deviations: Array, model: Model) -> tuple[Array, Array]:
    mass = design.total_mass(model)
    mean, spread = deviations / mass
    size = jnp.where(model.intercept & (spread > 0), spread, spread + abs(shift))
    return shift + mean, unit_scale(size * root(mass))


def refined_response(rows: Rows, design: Design, rough: Response, model: Model) -> Response:
    """A well-conditioned design first gets one cheap step, which nearly always settles it."""
    scales, conditioned = _plan(design, model)

    def improve(state: tuple[Response, Array]) -> tuple[Response, Array]:
        response, cheap = state
        line = Line(design.shift, scales, response.coef, response.shift, response.scale)
        sums = Doubled(response.coef, response.coef), response.ss_residual
        for wanted, function in ((cheap, split_sums), (~cheap, doubled_sums)):
            measure = functools.partial(sum_rows, function, rows, line, model)
            sums = when(wanted & ~response.settled, measure, sums)
        return _corrected(design, response, scales, *sums, cheap, model), cheap & False

    end, _ = iterate(improve, (rough, conditioned), lambda state: state[0].settled, _MOST_STEPS)
    return _concluded(end)


@Kernel
def _plan(design: Design, model: Model) -> tuple[Array, Array]:
    typical = divide(design.lengths, root(design.total_mass(model)))
    return unit_scale(typical), _is_conditioned(design, model)


def _step(design: Design, cross: Array, square: Array, model: Model) -> tuple[Array, Array, Array]:
    """From A'r and r'r: the change of coefficients, its squared length, and the new r'r."""
    basis = design.basis(model)
    effects = cross @ basis
    moved = effects @ effects
    return basis @ effects, moved, square - moved


@Kernel
def _corrected(
    design: Design,
    response: Response,
    scales: Array,
    cross: Doubled,
    square: Array,
    cheap: Array,
    model: Model,
) -> Response:
    change, moved, ss_residual = _step(design, cross.rounded() / scales, square, model)
    origin, coef = _at_origin(design, model), response.coef
    factors, y_shift = lax.optimization_barrier(
        ((origin * scales, coef / scales), response.shift * response.scale)
    )
    level = doubled.total(doubled.exact_product(*factors), axis=0)
    intercept = doubled.add(level, Doubled(y_shift, change @ origin)).rounded() / response.scale
    at_rounding = root(moved) <= 4 * epsilon(coef) * jnp.sum(abs(coef) * design.lengths)
    # The next step would be about eps * condition² times this one.
    remainder = design.condition(design.lengths, model) ** 2 * root(moved)
    converged = (remainder <= 1e-4 * root(response.ss_uncentred)) & (moved <= ss_residual)
    reach = tolerated_amplification(coef) * 2.0 ** split_bits(coef)
    resolved = _ingredients(design, coef, response.ss_uncentred) / reach**2 <= ss_residual
    return response._replace(
        coef=coef + change,
        intercept=intercept,
        ss_residual=ss_residual,
        settled=jnp.where(cheap, converged & resolved, at_rounding | converged),
    )


@Kernel
def _concluded(response: Response) -> Response:
    status = response.status | flag(~response.settled, Status.INACCURATE)
    return response._replace(status=status, settled=jnp.ones((), bool))


def replayed_response(rows: Rows, design: Design, known: Response, model: Model) -> Response:
    """`known` as a smooth function of the rows and the design, for derivatives."""
    moments = sum_rows(response_moments, rows, design.shift, known.shift, known.scale, model)
    smooth = first_response(design, moments, known.shift, known.scale, model)
    sums = sum_rows(_residual_sums, rows, design.shift, known, model)
    change, _, ss_residual = _step(design, sums[0], sums[1], model)
    return smooth._replace(
        coef=known.coef + change,
        intercept=known.intercept + change @ _at_origin(design, model) / known.scale,
        ss_residual=ss_residual,
    )


def _residual_sums(rows: Rows, shift: Array, known: Response, model: Model) -> tuple[Array, Array]:
    columns = probe_columns(rows, shift, model)
    residual = target(rows, known.shift, known.scale, model) - known.coef @ columns
    return columns @ rows.weigh(residual), rows.weigh(residual) @ residual
