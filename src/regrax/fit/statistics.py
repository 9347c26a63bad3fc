"""Every statistic of one model, from a small summary of its rows."""

import math
from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import Array, Tree, blank, divide, namespace, root, split_length, where
from regrax.fit.geometry import Coordinates, Robust, standard_errors, variance_ratios, wald_form
from regrax.fit.status import FATAL, Status, flag, has
from regrax.fit.summary import Summary, without_hidden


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
    # Only with absorbed factors.
    r2_within: Array = None
    df_absorbed: Array = None


def statistics(summary: Summary, robust: Robust | None = None) -> Estimate:
    summary, robust = without_hidden(summary, robust)
    fit = _of_columns(summary, robust)
    return fit if summary.ss_absorbed is None else _with_absorbed(fit, summary)


def _with_absorbed(within: Estimate, summary: Summary) -> Estimate:
    """The sums of squares of the model with dummies. F remains the test of the slopes."""
    real, df_model = within.sigma.dtype, within.rank - (within.rank > 0)
    between = where(summary.ss_absorbed > summary.ss_rounding, summary.ss_absorbed, 0)
    between = between / summary.scale / summary.scale
    total, regression = within.ss_total + between, within.ss_regression + between
    undefined, r2 = (
        (within.sigma != within.sigma) | (total == 0),
        divide(_or_zero(regression), _or_zero(total)),
    )
    unexplained = divide(
        _or_zero(within.ms_residual) * (within.nobs - 1).astype(real), _or_zero(total)
    )
    # What the effects alone fit is no constant.
    fitted = has(within.status, Status.CONSTANT_Y) & (between > 0)
    return within._replace(
        df_model=df_model,
        ss_total=total,
        ss_regression=regression,
        ms_regression=blank(df_model == 0, divide(regression, df_model.astype(real))),
        r2=blank(undefined, r2),
        adj_r2=blank(undefined, 1 - unexplained),
        multiple_r=blank(undefined, root(r2)),
        status=within.status ^ flag(fitted, Status.CONSTANT_Y | Status.PERFECT_FIT),
        r2_within=within.r2,
        df_absorbed=summary.df_absorbed,
    )


def _of_columns(summary: Summary, robust: Robust | None) -> Estimate:
    geometry: Coordinates = summary.geometry
    scale, nobs = summary.scale, summary.nobs
    xp, real = namespace(summary), scale.dtype
    broken = has(summary.status, FATAL)
    empty = broken | (nobs == 0)
    aliased = geometry.aliased
    df_resid = summary.df_resid
    rank = nobs - df_resid
    centred = ((summary.constant != 0).any() & (rank > 0)).astype(nobs.dtype)
    df_model = rank - summary.df_absorbed - centred

    saturated = df_resid <= 0
    constant_y = summary.ss_total <= summary.ss_rounding
    perfect = constant_y | (summary.ss_residual <= summary.ss_rounding)
    no_error = empty | saturated
    no_test = no_error | perfect

    ss_total = where(constant_y, 0, summary.ss_total)
    ss_residual = where(perfect | saturated, 0, summary.ss_residual)
    explained = summary.effects - summary.constant * (summary.constant @ summary.effects)
    # Of two sums that make up the total, only the larger is safe to get by subtraction.
    ss_regression = where(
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
        flag(aliased.any() & ~empty, Status.ALIASED)
        | flag(saturated, Status.NO_RESIDUAL_DF)
        | flag(constant_y & ~no_error, Status.CONSTANT_Y)
        | flag(perfect & ~constant_y & ~no_error, Status.PERFECT_FIT)
    )
    # In opposite extreme units a coefficient and its error leave the range of the floats.
    out_of_range = ((se == 0) | xp.isinf(se)) & ~no_test & ~aliased
    status |= flag(out_of_range.any(), Status.INACCURATE)
    if robust is not None:
        untested = xp.outer(summary.constant, summary.constant) + xp.diag(aliased.astype(real))
        tested = xp.eye(len(aliased), dtype=real) - untested
        wald = wald_form(explained, tested, untested, robust)
        f = blank(xp.isnan(wald), divide(_or_zero(wald), ms_residual * df_model.astype(real)))
        _, undefined, negative = variance_ratios(split_length(coordinates)[0], robust)
        trouble = (
            flag(xp.any(undefined & ~negative & ~aliased), Status.UNDEFINED_SE)
            | flag(xp.any(negative & ~aliased), Status.NEGATIVE_VARIANCE)
            | flag(xp.isnan(f) & (df_model > 0), Status.UNDEFINED_F)
        )
        status |= trouble * ~no_test

    n = nobs.astype(real)
    log_variance = xp.log(where(no_test, 1, divide(ss_residual, n))) - 2 * xp.log(scale)
    loglik = (summary.log_weights - n * (math.log(2 * math.pi) + 1 + log_variance)) / 2
    loglik = blank(no_error, where(perfect, np.inf, loglik))

    def unscaled(undefined: Array, square: Array) -> Array:
        return blank(undefined, square / scale / scale)

    return Estimate(
        coef=blank(empty | aliased, summary.coef),
        se=blank(no_error | aliased, se),
        t=blank(
            no_test | aliased | xp.isnan(se) | out_of_range, divide(summary.coef, _or_zero(se))
        ),
        nobs=nobs,
        n_predictors=xp.asarray(len(geometry.shift), nobs.dtype)[()],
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
        bic=xp.log(xp.maximum(n, 1)) * rank.astype(real) - 2 * loglik,
        status=where(broken, summary.status & FATAL, summary.status | status),
        level=blank(empty, summary.level),
        effects=summary.effects / scale,
        geometry=geometry,
        robust=robust,
        constant=None if geometry.has_intercept else summary.constant,
    )


def _or_zero(value: Array) -> Array:
    return where(value != value, 0, value)
