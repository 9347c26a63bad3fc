"""A fitted model made ready for resampling, and the fit of a resample from its Gram matrix.

The rows are orthonormalised once and joined by their residuals. A resample is then a weighted
sum of the rows' outer products, which is near the identity and so is solved accurately.
"""

from typing import NamedTuple

import jax.numpy as jnp

from regrax.backend.arrays import (
    Array,
    by_precision,
    divide,
    epsilon,
    namespace,
    root,
    split_length,
    where,
)
from regrax.fit.rows import Data
from regrax.fit.statistics import Estimate
from regrax.fit.status import FATAL, Status, flag, has
from regrax.fit.summary import Summary, summarise
from regrax.inference.covariance import Method
from regrax.inference.scores import Fitted, Scores, leverage_margin
from regrax.linalg.elimination import Elimination, eliminate
from regrax.many.models import conclude, solve


class Sample(NamedTuple):
    summary: Summary
    # (p + 1, n): √w times the basis and the residuals, each of unit length over all observations.
    joint: Array
    residual_length: Array
    counts: Array
    log_weights: Array
    # About how far from orthonormal `joint` is, through rounding.
    error: Array

    def slack(self) -> tuple[Array, Array]:
        """1 - leverage, and whether the row's residual says anything about its error."""
        slack = 1 - (self.joint[:-1] ** 2).sum(axis=0)
        return slack, (slack > leverage_margin(self.error)) & (self.counts > 0)


def fit_and_sample(data: Data, method: Method, clusters: Array = None) -> tuple[Estimate, Sample]:
    """A row that counts, but whose code among the resampled `clusters` is negative, is fatal."""
    rows, model = data.rows, method.model
    solution = solve(rows, model)
    if clusters is not None:
        strays = ((clusters < 0) & (rows.counts(model.real) > 0)).any()
        solution = solution.flagged(flag(strays, Status.BAD_WEIGHTS))
    summary, scores = (
        summarise(solution, model, data.origins),
        Fitted.of(solution, model).scores(rows),
    )
    return conclude(data, solution, method), _sample_of(scores, summary, rows.mass() is not None)


def _sample_of(scores: Scores, summary: Summary, weighted: bool) -> Sample:
    xp, perfect = namespace(scores), summary.ss_residual <= summary.ss_rounding
    length = where(perfect, 0, root(summary.ss_residual))
    joint = xp.concatenate([scores.basis.values, divide(scores.residuals, length)[None]])
    log_weights = xp.zeros_like(scores.counts)
    # Rows that are left out are zeros already, but not those of weight 0.
    if weighted:
        present = scores.counts > 0
        weights = where(present, scores.weights, 1)
        joint, log_weights = where(present, joint * xp.sqrt(weights), 0), xp.log(weights)
    # The counts may be the caller's own frequencies, and end up in the result.
    return Sample(summary, joint, length, scores.counts.copy(), log_weights, scores.error)


class Totals(NamedTuple):
    """Sums over the observations of a resample; `gram` is that of `Sample.joint`."""

    gram: Array
    nobs: Array
    log_weights: Array


class Refit(NamedTuple):
    """A resample's fit, in the sample's orthonormal basis."""

    summary: Summary
    # (p + 1,): turns a row of `Sample.joint` into the resample's residual.
    residualiser: Array
    # (p, p): turns the sample's basis into the resample's; None if they are the same.
    change: Array
    # One that is too near singular has to be fitted from its rows.
    trusted: Array
    swept: Elimination | None = None


def reweighted(sample: Sample, totals: Totals) -> Refit:
    original = sample.summary
    squares = totals.gram.diagonal()
    floors = by_precision(squares, double=1e-6, single=2e-3) * jnp.maximum(squares, 1)
    swept = eliminate(totals.gram, floors)
    expected = jnp.append(~original.geometry.aliased, sample.residual_length > 0)
    trusted = jnp.all(swept.usable | ~expected) | (original.nobs == 0) | has(original.status, FATAL)

    step = swept.tableau[:-1, -1]
    change, triangle = swept.whitener[:-1, :-1], swept.triangle[:-1, :-1]
    geometry = original.geometry
    basis = jnp.where(geometry.aliased, geometry.basis, geometry.basis @ change)
    summary = _moved(sample, step, swept.pivots[-1], triangle)._replace(
        geometry=geometry._replace(basis=basis, aliased=~swept.usable[:-1]),
        nobs=totals.nobs.astype(original.nobs.dtype),
        log_weights=totals.log_weights,
    )
    return Refit(summary, jnp.append(-step, 1) * sample.residual_length, change, trusted, swept)


def perturbed(sample: Sample, step: Array, square: Array) -> Refit:
    """The fit when new errors e replace the residuals: `step` is Q'e and `square` is e'e."""
    left = square - step @ step
    left = jnp.where(left > 16 * epsilon(left) * square, left, 0)
    residualiser = jnp.append(-step, 1) * sample.residual_length
    return Refit(_moved(sample, step, left, None), residualiser, None, jnp.ones((), bool))


def _moved(sample: Sample, step: Array, square: Array, triangle: Array) -> Summary:
    """`step` and `square` are in units of the sample's residual length."""
    original, geometry = sample.summary, sample.summary.geometry
    step = step * sample.residual_length
    ss_residual = square * sample.residual_length**2
    effects, constant = original.effects + step, original.constant
    if triangle is not None:
        effects, constant = triangle @ effects, split_length(triangle @ constant)[0]
    explained = effects - constant * (constant @ effects)
    lift = geometry.basis[0] @ step if geometry.has_intercept else 0
    return original._replace(
        coef=original.coef + geometry.coefficient_coordinates() @ (step / original.scale),
        level=original.level + lift / original.scale,
        effects=effects,
        constant=constant,
        ss_residual=ss_residual,
        ss_total=ss_residual + explained @ explained,
    )
