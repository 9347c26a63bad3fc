"""Wald tests and analysis of variance for one fitted model."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import (
    Array,
    Constant,
    blank,
    by_precision,
    divide,
    length_of,
    namespace,
    split_length,
    updated,
    where,
)
from regrax.backend.control import each, scan, unless_needless, when
from regrax.backend.varying import varying_like
from regrax.fit.geometry import Geometry, standard_errors, wald_form
from regrax.fit.statistics import Estimate
from regrax.fit.status import FATAL, Status, flag, has
from regrax.linalg.elimination import eliminate


class Statistic(NamedTuple):
    """An F statistic or, if `df_denominator` is None, a chi-squared one."""

    statistic: Array
    df: Array
    df_denominator: Array
    status: Array


class TermTests(NamedTuple):
    ss: Array
    df: Array
    f: Array
    df_denominator: Array
    ss_residual: Array
    df_resid: Array
    status: Array


class Combination(NamedTuple):
    """Estimates that are linear, or nearly linear, in the coefficients."""

    estimate: Array
    se: Array
    df: Array
    status: Array


def _orthonormal_rows(rows: Array, values: Array) -> tuple[Array, Array, Array]:
    """Gram-Schmidt, twice over, applied to `values` too; a dependent row becomes zero.

    Also says whether the values of the dependent rows follow from the others.
    """
    xp, (directions, lengths) = namespace(rows, values), split_length(rows)
    tolerance = by_precision(rows, double=1e-13, single=1e-5)

    def step(done: Array, entry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, row = entry
        for _ in range(2):
            row = row - (done[:, :-1] @ row[:-1]) @ done
        length = length_of(row[:-1])
        new = length > tolerance
        consistent = new | (abs(row[-1]) <= tolerance**0.5 * abs(done[:, -1]).sum())
        return updated(done, index, where(new, divide(row, length), 0)), consistent

    joint = xp.concatenate([directions, divide(values, lengths)[:, None]], axis=1)
    done, consistent = scan(step, xp.zeros_like(joint), (xp.arange(len(rows)), joint))
    return done[:, :-1], done[:, -1], consistent.all() & ((lengths > 0) | (values == 0)).all()


def _f_statistic(fit: Estimate, directions: Array, values: Array) -> tuple[Array, Array]:
    """F for orthonormal directions, of which zero ones do not count, and its numerator df."""
    tested = (directions != 0).any(axis=1)
    df = tested.sum(dtype=fit.df_resid.dtype)
    scores = divide(values, fit.sigma)
    if fit.robust is None:
        form = scores @ scores
    else:
        unused = namespace(tested).diag(~tested).astype(scores.dtype)
        form = wald_form(scores, directions, unused, fit.robust)
    return blank((df == 0) | ~(fit.sigma > 0), divide(form, df.astype(form.dtype))), df


def combination_df(fit: Estimate, weights: Array) -> Array:
    """The t degrees of freedom of (..., m, p) combinations: the least among their terms."""
    if fit.robust is None:
        return fit.df_resid[..., None]
    if fit.robust.t_df.shape[-1] == 1:
        return fit.robust.t_df
    return where(weights != 0, fit.robust.t_df[..., None, :], np.inf).min(axis=-1)


def _denominator_df(fit: Estimate, weights: Array, df: Array) -> Array:
    if fit.robust is None:
        return fit.df_resid
    return where(df == 1, combination_df(fit, weights).min(), fit.robust.f_df)


def solved_coef(fit: Estimate) -> Array:
    """The coefficients, with 0 for the aliased ones: one of the solutions."""
    return where(fit.geometry.aliased, 0, fit.coef)


def wald(problem: tuple[Estimate, Array, Array]) -> Statistic:
    """The F test of restrictions @ coef = values."""
    fit, restrictions, values = problem
    restrictions, values = restrictions.astype(fit.coef.dtype), values.astype(fit.coef.dtype)
    shifted = fit.geometry.shifted(restrictions)
    directions, distances, consistent = _orthonormal_rows(
        fit.geometry.coordinates(shifted), restrictions @ solved_coef(fit) - values
    )
    f, df = _f_statistic(fit, directions, distances)
    f = blank(~consistent | ~fit.geometry.estimable(shifted).all(), f)
    status = fit.status & FATAL | flag(f != f, Status.UNDEFINED_F)
    return Statistic(f, df, _denominator_df(fit, restrictions, df), status)


def term_tests(fit: Estimate, members: Array, relatives: Array) -> TermTests:
    """Test each term after the earlier ones or, with `relatives`, after all that lack it.

    Both are (terms, width) positions in `coef`, padded with -1.
    """
    xp, p = namespace(fit, members), len(fit.coef)
    live = xp.diag(~fit.geometry.aliased).astype(fit.coef.dtype)

    def picked(positions: Array) -> Array:
        return (positions[:, None] == xp.arange(p)).astype(live.dtype)

    def test(term: tuple[Array, Array]) -> tuple[Array, ...]:
        own = directions = picked(term[0]) @ live
        if term[1] is not None:
            both = _testable(picked(xp.concatenate(term[::-1])), fit.geometry)
            both = both @ fit.geometry.coefficient_coordinates()
            directions = _orthonormal_rows(both, both[:, 0] * 0)[0][len(term[1]) :]
        values = directions @ fit.effects
        f, df = _f_statistic(fit, directions, values)
        return blank(has(fit.status, FATAL), values @ values), df, f, _denominator_df(fit, own, df)

    together = None if p > 32 else len(members)
    ss, df, f, df_denominator = each(test, (members, relatives), together)
    return TermTests(ss, df, f, df_denominator, fit.ss_residual, fit.df_resid, fit.status)


def _testable(chosen: Array, geometry: Geometry) -> Array:
    """Rows that span the estimable combinations of the coefficients that rows of `chosen` pick.

    Each combines its own coefficient with earlier ones only, and is 0 if none is estimable.
    """
    outside = geometry.aliased & ~chosen.any(axis=0)
    chosen = where(geometry.aliased, 0, chosen)

    def unconfounded() -> Array:
        relations = split_length(where(outside, chosen @ geometry.basis, 0).T)[0]
        gram = relations.T @ relations
        swept = eliminate(gram, by_precision(gram, double=1e-12, single=1e-5) * gram.diagonal())
        return where(swept.usable[:, None], 0, swept.residualiser.T) @ chosen

    return when(outside.any(), unconfounded, chosen)


def nested(restricted: Estimate, full: Estimate) -> Statistic:
    xp = namespace(restricted, full)
    df = restricted.df_resid - full.df_resid
    gain = restricted.ss_residual - full.ss_residual
    slack = by_precision(gain, double=1e-9, single=1e-3)
    same_centring = restricted.rank - restricted.df_model == full.rank - full.df_model
    same_y = abs(restricted.ss_total - full.ss_total) <= slack * full.ss_total
    comparable = (restricted.nobs == full.nobs) & (same_y | ~same_centring)
    valid = comparable & (df > 0) & (gain >= -slack * full.ss_residual) & (full.sigma > 0)
    f = blank(~valid, divide(xp.maximum(gain, 0), df.astype(gain.dtype) * full.ms_residual))
    status = (restricted.status | full.status) & FATAL | flag(~valid, Status.UNDEFINED_F)
    return Statistic(f, df, xp.broadcast_to(full.df_resid, f.shape), status)


def inestimable(geometry: Geometry, shifted: Callable[[], Array], like: Array) -> Array:
    """Which combinations aliasing leaves open. Most fits have none, and skip the work."""
    none = namespace(like).zeros(like.shape, bool)
    needed = geometry.aliased.any()
    return unless_needless(needed, lambda: none | ~geometry.estimable(shifted()), none)


def combine(fit: Estimate, estimate: Array, weights: Array, shifted: Array) -> Combination:
    """Standard errors for (..., m) estimates whose gradients in `coef` are (..., m, p).

    `df` is (..., 1) where all share it.
    """
    undefined = inestimable(fit.geometry, lambda: shifted, estimate)
    se = standard_errors(fit.geometry.coordinates(shifted), fit.sigma, fit.robust)
    df = combination_df(fit, weights)
    df = namespace(df, se).broadcast_to(df, (*se.shape[:-1], df.shape[-1]))
    status = fit.status & FATAL | flag(undefined.any(axis=-1), Status.NOT_ESTIMABLE)
    return Combination(blank(undefined, estimate), blank(undefined, se), df, status)


def delta(fit: Estimate, function: Constant) -> Combination:
    """The value of a function of one model's coefficients, with its first-order standard error."""
    batch, aliased, xp = fit.status.shape, fit.geometry.aliased, namespace(fit)

    def with_gradient(coef: Array) -> tuple[Array, Array]:
        value, pull_back = jax.vjp(lambda b: jnp.asarray(function.value(b)), coef)
        seeds = jnp.eye(value.size, dtype=value.dtype).reshape(value.size, *value.shape)
        return value, jax.vmap(pull_back)(varying_like(seeds, value))[0]

    of_batch = with_gradient
    for _ in batch:
        of_batch = jax.vmap(of_batch)

    def at(filler: float) -> list[Array]:
        return [xp.asarray(x) for x in of_batch(jnp.asarray(where(aliased, filler, fit.coef)))]

    value, gradients = at(0.0)
    # At 0 alone, the square of an aliased coefficient would seem not to depend on it.
    elsewhere = unless_needless(aliased.any(), lambda: at(0.618)[1], gradients)
    *cells, status = _linearised(fit, value.reshape(*batch, -1), gradients, elsewhere)
    estimate, se, df = (x.reshape(value.shape)[()] for x in cells)
    return Combination(estimate, se, df, status)


def _linearised(fit: Estimate, estimate: Array, gradients: Array, elsewhere: Array) -> Combination:
    """`elsewhere` holds the gradients for other values of the aliased coefficients."""
    geometry = fit.geometry
    result = combine(fit, estimate, gradients, geometry.shifted(gradients))
    undefined = inestimable(geometry, lambda: geometry.shifted(elsewhere), estimate)
    return Combination(
        blank(undefined, result.estimate),
        blank(undefined, result.se),
        namespace(result).broadcast_to(result.df, estimate.shape),
        result.status | flag(undefined.any(axis=-1), Status.NOT_ESTIMABLE),
    )
