"""A row-wise covariance for the windows that end in one tile, from the span of rows they cover.

The span's outer products are formed once, so the windows' meats are one matrix product.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, Attempt, Tree, divide, epsilon
from regrax.fit.design import is_moderate
from regrax.fit.rows import Origins, Rows
from regrax.fit.solve import Solution
from regrax.fit.status import Status, has
from regrax.fit.summary import Summary, summarise
from regrax.inference.covariance import Context, Covariance, Method
from regrax.inference.scores import Fitted, Scores
from regrax.linalg.products import has_finite_products
from regrax.many.rebased import Rebased, stored_products
from regrax.many.windows import Windows
from regrax.runtime.reducing import sum_chunks, sum_items
from regrax.runtime.work import Work

_ROWS_AT_ONCE = 512
_TROUBLE = Status.UNDEFINED_SE | Status.UNDEFINED_F | Status.NEGATIVE_VARIANCE


class Span(NamedTuple):
    """What the windows that end in one tile share."""

    rows: Rows
    windows: Windows
    tile: Array
    anchor: tuple[Array, Array]


def robust_attempt(
    span: Span, end: Array, solution: Solution, origins: Origins, method: Method
) -> Attempt:
    """The window that ends at `end`. What raw products cannot hold is not trusted."""
    model, covariance = method.model, method.covariance
    assert covariance is not None
    summary, fitted = summarise(solution, model, origins), Fitted.of(solution, model)
    length = span.windows.length + span.windows.tile
    work = Work(length, 8 * (len(fitted.coef) ** 2 + 128), efficient_step=_ROWS_AT_ONCE)
    offsets = jnp.arange(length, dtype=np.int32)
    sums, overflows = sum_chunks(_sums, work, offsets, span, end, fitted, summary, covariance)
    # Raw products magnify rounding by the square of the condition number.
    rounding = fitted.error**2 / epsilon(fitted.error)
    fit = covariance.estimate(sums, Context(summary, fitted.error, sum_items, rounding))
    sizes = divide(summary.ss_residual, summary.nobs * fitted.scaling.transform.diagonal() ** 2)
    sound = (overflows == 0) & is_moderate(sizes).all() & ~has(fit.status, _TROUBLE)
    return Attempt(fit, solution.converged & (sound | (summary.status != 0) | (summary.nobs == 0)))


def _sums(
    fresh: Array,
    offsets: Array,
    span: Span,
    end: Array,
    fitted: Fitted,
    summary: Summary,
    covariance: Covariance,
) -> tuple[Tree, Array]:
    windows, model = span.windows, fitted.model
    index = span.tile * windows.tile - windows.length + offsets
    rows = windows.rows_at(span.rows, index).keeping(fresh).finite()
    columns = rows.columns(span.anchor[0], model.intercept)
    # A row whose products overflow must not reach the windows that do not hold it.
    safe = has_finite_products(columns).all(axis=0)
    columns = jnp.where(safe, columns, 0)
    inside = (index <= end) & (index > end - windows.length)
    residuals = jnp.where(inside, rows.target(span.anchor[1], model) - fitted.coef @ columns, 0)
    counts = jnp.where(inside, rows.counts(model.real), 0)
    weights = 1.0 if rows.weights is None else jnp.where(inside, rows.kept(rows.weights), 0)
    basis = Rebased(columns, stored_products(columns), fitted.scaling.transform)
    scores = Scores(basis, residuals, weights, counts, fitted.error)
    return covariance.sums(scores, summary), counts @ (~safe).astype(model.real)
