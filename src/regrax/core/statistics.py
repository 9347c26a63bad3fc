"""Every statistic of one model, from a small summary of its rows."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from regrax.core.arrays import (
    Array,
    Tree,
    blank,
    divide,
    epsilon,
    root,
    split_length,
)
from regrax.core.contrasts import (
    Geometry,
    Robust,
    standard_errors,
    variance_ratios,
    wald_form,
)
from regrax.core.design import Design, null_vectors
from regrax.core.moments import Model
from regrax.core.solve import Solution
from regrax.core.staging import Kernel, when
from regrax.core.status import FATAL, UNFINISHED, Status, flag, has


class Summary(NamedTuple):
    """What any way of fitting has to produce. Sums of squares are of y times `scale`."""

    geometry: Geometry
    coef: Array
    # The fitted value where X equals the geometry's shift.
    level: Array
    # Coordinates, in the orthonormal basis, of y and of the unit constant (0 if not spanned).
    effects: Array
    constant: Array
    scale: Array
    ss_residual: Array
    ss_total: Array
    # The sum of squares that rounding of the data can leave in a perfect fit.
    ss_rounding: Array
    nobs: Array
    log_weights: Array
    status: Array


class Estimate(NamedTuple):
    """The arrays behind a `Fit`, which documents them."""

    coef: Array
    se: Array
    t: Array
    nobs: Array
    n_predictors: Array
    rank: Array
    df_model: Array
    df_resid: Array
    ss_total: Array
    ss_regression: Array
    ss_residual: Array
    ms_regression: Array
    ms_residual: Array
    r2: Array
    adj_r2: Array
    multiple_r: Array
    sigma: Array
    f: Array
    loglik: Array
    aic: Array
    bic: Array
    status: Array
    level: Array
    effects: Array
    # A `Geometry`; None only while models that share one are on their way through a batch.
    geometry: Tree
    robust: Robust | None
    # The summary's `constant`; None where the intercept makes it the first basis vector.
    constant: Array = None


@Kernel
def geometry_of(design: Design, model: Model, origin: Array) -> Geometry:
    p = len(design.shift) + model.intercept
    basis = when(
        jnp.any(design.aliased),
        lambda: jnp.where(design.aliased, null_vectors(design), design.transform),
        design.transform,
    )[:p, :p]
    return Geometry(design.shift, basis, design.aliased[:p] & ~has(design.status, FATAL), origin)


@Kernel
def summarise(solution: Solution, model: Model, x_origin: Array, y_origin: Array) -> Summary:
    """The origins are what was subtracted from X and y before the fit, or None."""
    design, response = solution
    p = len(design.shift) + model.intercept
    basis = design.basis(model)
    raw_lengths = design.raw_lengths(model)
    root_mass = root(design.total_mass(model))
    has_constant = model.intercept | design.aliased[-1]
    if model.intercept:
        constant = jnp.eye(1, p, dtype=basis.dtype)[0]
    else:
        constant = jnp.where(has_constant, divide(design.sums @ basis, root_mass), 0)[:p]

    slopes = response.coef[int(model.intercept) : p] / response.scale
    intercept, level = response.intercept, response.shift + response.coef[0] / response.scale
    if x_origin is not None:
        intercept -= x_origin @ slopes
    if y_origin is not None:
        intercept, level = intercept + y_origin, level + y_origin
    y_length = root(response.ss_centred) + abs(response.shift) * response.scale * root_mass
    rounding = epsilon(basis) * (y_length + jnp.sum(abs(response.coef) * raw_lengths))

    error = epsilon(basis) * jnp.maximum(
        1e3 * design.condition(design.lengths, model), 1e2 * design.condition(raw_lengths, model)
    )
    status = design.status | response.status | flag(error > 1, Status.INACCURATE)
    status |= flag(~(design.settled & response.settled), UNFINISHED)
    return Summary(
        geometry=geometry_of(design, model, x_origin),
        coef=jnp.concatenate([intercept[None], slopes]) if model.intercept else slopes,
        level=level if model.intercept else jnp.zeros_like(level),
        effects=response.effects[:p],
        constant=constant,
        scale=response.scale,
        ss_residual=response.ss_residual,
        ss_total=jnp.where(has_constant, response.ss_centred, response.ss_uncentred),
        ss_rounding=rounding**2,
        nobs=design.tally.nobs,
        log_weights=design.tally.log_weights,
        status=status,
    )


@Kernel
def statistics(summary: Summary, robust: Robust | None = None) -> Estimate:
    geometry, scale, nobs = summary.geometry, summary.scale, summary.nobs
    real = scale.dtype
    broken = has(summary.status, FATAL)
    empty = broken | (nobs == 0)
    aliased = geometry.aliased
    rank = jnp.sum(~aliased).astype(nobs.dtype)
    centred = (jnp.any(summary.constant != 0) & (rank > 0)).astype(nobs.dtype)
    df_model, df_resid = rank - centred, nobs - rank

    saturated = df_resid <= 0
    constant_y = summary.ss_total <= summary.ss_rounding
    perfect = constant_y | (summary.ss_residual <= summary.ss_rounding)
    no_error = empty | saturated
    no_test = no_error | perfect

    ss_total = jnp.where(constant_y, 0, summary.ss_total)
    ss_residual = jnp.where(perfect | saturated, 0, summary.ss_residual)
    explained = summary.effects - summary.constant * (summary.constant @ summary.effects)
    # Of two sums that make up the total, only the larger is safe to get by subtraction.
    ss_regression = jnp.where(
        2 * ss_residual <= ss_total, ss_total - ss_residual, explained @ explained
    )
    ms_regression = divide(ss_regression, df_model.astype(real))
    ms_residual = divide(ss_residual, df_resid.astype(real))
    r2 = divide(ss_regression, ss_total)
    adj_r2 = 1 - divide(ms_residual * (nobs - centred).astype(real), ss_total)
    sigma = root(ms_residual) / scale

    coordinates = geometry.coefficient_coordinates()
    se = standard_errors(coordinates, sigma, robust)
    f = divide(ms_regression, ms_residual)
    status = (
        flag(jnp.any(aliased) & ~empty, Status.ALIASED)
        | flag(saturated, Status.NO_RESIDUAL_DF)
        | flag(constant_y & ~no_error, Status.CONSTANT_Y)
        | flag(perfect & ~constant_y & ~no_error, Status.PERFECT_FIT)
    )
    # In opposite extreme units a coefficient and its error leave the range of the floats.
    out_of_range = ((se == 0) | jnp.isinf(se)) & ~no_test & ~aliased
    status |= flag(jnp.any(out_of_range), Status.INACCURATE)
    if robust is not None:
        untested = jnp.outer(summary.constant, summary.constant) + jnp.diag(aliased.astype(real))
        tested = jnp.eye(len(aliased), dtype=real) - untested
        wald = wald_form(explained, tested, untested, robust)
        f = blank(jnp.isnan(wald), divide(_or_zero(wald), ms_residual * df_model.astype(real)))
        _, undefined, negative = variance_ratios(split_length(coordinates)[0], robust)
        trouble = (
            flag(jnp.any(undefined & ~negative & ~aliased), Status.UNDEFINED_SE)
            | flag(jnp.any(negative & ~aliased), Status.NEGATIVE_VARIANCE)
            | flag(jnp.isnan(f) & (df_model > 0), Status.UNDEFINED_F)
        )
        status |= jnp.where(no_test, 0, trouble)

    n = nobs.astype(real)
    log_variance = jnp.log(jnp.where(no_test, 1, divide(ss_residual, n))) - 2 * jnp.log(scale)
    loglik = (summary.log_weights - n * (math.log(2 * math.pi) + 1 + log_variance)) / 2
    loglik = blank(no_error, jnp.where(perfect, jnp.inf, loglik))

    def unscaled(undefined: Array, square: Array) -> Array:
        return blank(undefined, square / scale / scale)

    return Estimate(
        coef=blank(empty | aliased, summary.coef),
        se=blank(no_error | aliased, se),
        t=blank(
            no_test | aliased | jnp.isnan(se) | out_of_range, divide(summary.coef, _or_zero(se))
        ),
        nobs=nobs,
        n_predictors=jnp.asarray(len(geometry.shift), nobs.dtype),
        rank=rank,
        df_model=df_model,
        df_resid=df_resid,
        ss_total=unscaled(empty, ss_total),
        ss_regression=unscaled(empty, ss_regression),
        ss_residual=unscaled(empty, ss_residual),
        ms_regression=unscaled(empty | (df_model == 0), ms_regression),
        ms_residual=unscaled(no_error, ms_residual),
        r2=blank(no_error | constant_y, r2),
        adj_r2=blank(no_error | constant_y, adj_r2),
        multiple_r=blank(no_error | constant_y, root(r2)),
        sigma=blank(no_error, sigma),
        f=blank(no_test | (df_model == 0), f),
        loglik=loglik,
        aic=2 * rank.astype(real) - 2 * loglik,
        bic=jnp.log(jnp.maximum(n, 1)) * rank.astype(real) - 2 * loglik,
        status=jnp.where(broken, summary.status & FATAL, summary.status | status),
        level=blank(empty, summary.level),
        effects=summary.effects / scale,
        geometry=geometry,
        robust=robust,
        constant=None if geometry.has_intercept else summary.constant,
    )


def _or_zero(value: Array) -> Array:
    return jnp.where(jnp.isnan(value), 0, value)
