"""The test of each candidate column, with the shared covariates projected out once.

By Frisch, Waugh and Lovell, a candidate's test is that of y's residual on the candidate's
residual, with the covariates' rank absorbed.
"""

from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import (
    Array,
    Attempt,
    Constant,
    blank,
    divide,
    epsilon,
    namespace,
    root,
    updated,
    where,
    with_constant,
)
from regrax.fit.design import is_moderate, tolerated_amplification
from regrax.fit.geometry import Geometry
from regrax.fit.moments import Tally
from regrax.fit.rows import Data, Model, Rows
from regrax.fit.solve import Solution
from regrax.fit.statistics import Estimate, statistics
from regrax.fit.status import FATAL, Status, flag, has
from regrax.fit.summary import Summary, summarise
from regrax.inference.covariance import Method
from regrax.inference.scores import Fitted
from regrax.linalg.elimination import Elimination, eliminate
from regrax.linalg.products import gram_of, outer_products, symmetric
from regrax.many.columns import ColumnSums, Features, Layout, Sheet, map_columns
from regrax.many.models import attempt_fit, conclude, exact_fit, solve
from regrax.runtime.fallback import fallback, map_at, map_attempts
from regrax.runtime.feeding import Transposed, along_last_axis
from regrax.runtime.mapping import map_chunks
from regrax.runtime.programs import driver, portable
from regrax.runtime.reducing import row_work, sum_rows
from regrax.runtime.work import Schedule, Work, bytes_per_item

_MOST_PAIR_BYTES = 1 << 27


class CandidateTests(NamedTuple):
    """The arrays behind a `Scan`, which documents them."""

    coef: Array
    se: Array
    t: Array
    df_t: Array
    nobs: Array
    df_resid: Array
    ss_residual: Array
    sigma: Array
    partial_r2: Array
    status: Array


class Null(NamedTuple):
    """The model without any candidate."""

    # Its `ss_total` is what the covariates leave of y.
    summary: Summary
    mass: Array
    # Which of the basis vectors are not zero.
    spanned: Array
    # Whether working precision is enough for the residual and the basis.
    trusted: Array


class Projection(NamedTuple):
    # An orthonormal basis of the covariates, and last the residual of y.
    features: Features
    null: Null


@portable
def project(data: Data, model: Model) -> Projection:
    rows = data.rows._replace(labels=None)
    solution = solve(rows, model)
    (design, response), fitted = solution, Fitted.of(solution, model)
    # Rounding has left the basis slightly oblique, which a candidate's length would magnify.
    swept, change = _straightened(sum_rows(_gram, rows, fitted), 0.5)
    square, summary = swept.pivots[-1], summarise(solution, model, data.origins)
    summary = summary._replace(
        ss_total=square, ss_absorbed=None, df_absorbed=summary.nobs - summary.df_resid
    )
    limit = tolerated_amplification(square)
    trusted = (response.ingredients(design) < limit**2 * square) & (design.condition(model) < limit)
    directions = map_chunks(_directions, row_work(rows), rows, fitted, change)
    null = Null(summary, design.total_mass(model), swept.usable[:-1], trusted)
    return Projection(Features.of(rows, directions.T, None), null)


def _basis_and_residual(rows: Rows, fitted: Fitted) -> Array:
    scores = fitted.scores(rows)
    return namespace(scores).concatenate([scores.basis.values, scores.residuals[None]])


def _gram(rows: Rows, fitted: Fitted) -> Array:
    return gram_of(_basis_and_residual(rows, fitted), rows.mass())


def _directions(_positions: Array, rows: Rows, fitted: Fitted, change: Array) -> Array:
    return _basis_and_residual(rows, fitted).T @ change


def _straightened(gram: Array, floor: float) -> tuple[Elimination, Array]:
    """With what makes the basis orthonormal, and the residual orthogonal to it."""
    floors = np.append(np.full(len(gram) - 1, floor), np.inf).astype(gram.dtype)
    swept = eliminate(gram, floors)
    return swept, swept.residualiser * updated(swept.inverse_lengths, (0, -1), 1)


@driver
def fit_scan(
    columns: Transposed,
    data: Data,
    projection: Projection,
    method: Method,
    schedule: Schedule,
    *,
    gaps: bool,
) -> CandidateTests:
    """The candidates are (n, m), in any real type. With `gaps`, each leaves out its own NaNs.

    `method` is for the covariates followed by one candidate.
    """
    candidates = columns.array
    (n, m), (features, null) = candidates.shape, projection
    work = Work(m, 2 * n * bytes_per_item(data.rows), schedule, portable=True)
    arguments = along_last_axis(candidates), data, method, Constant(gaps)
    if method.covariance is not None:
        return map_attempts(_attempt_with, _exact_with, work, *arguments)
    q = len(features.columns)
    paired = gaps and 4 * n * q * q <= _MOST_PAIR_BYTES
    features = _paired(features) if paired else features
    sheet = Sheet(features, Layout.of(candidates.T, paired), method.model)
    size = 8 * (4 * (q + 1) ** 2 if paired else q + 16)
    own, shared = Rows(None, candidates.T), (null, method.model)
    attempts = map_columns(
        _from_sums, own, None, sheet, *shared, schedule=schedule, finish_bytes=size
    )
    return fallback(attempts, lambda at: map_at(at, _exact_with, work, *arguments))


def _with(x: Array, data: Data, method: Method, gaps: Constant) -> Data:
    rows, real = data.rows, method.model.real
    X = namespace(x, rows).concatenate([rows.X.astype(real), x.astype(real)[:, None]], axis=1)
    return data._replace(rows=rows._replace(X=X).keeping(x == x if gaps.value else None))


def _attempt_with(x: Array, data: Data, method: Method, gaps: Constant) -> Attempt:
    return attempt_fit(_with(x, data, method, gaps), method, Constant(_test_of_last))


def _exact_with(x: Array, data: Data, method: Method, gaps: Constant) -> CandidateTests:
    return exact_fit(_with(x, data, method, gaps), method, Constant(_test_of_last))


def _test_of_last(data: Data, solution: Solution, method: Method) -> CandidateTests:
    return _last_term(conclude(data, solution, method))


@portable
def _paired(features: Features) -> Features:
    """The last of the pairs counts the rows."""
    pairs = with_constant(outer_products(features.columns), 1.0, last=True)
    return Features.of(features.common, features.columns, pairs)


def _on_own_rows(sums: ColumnSums, null: Null) -> tuple[Array, Null]:
    """The candidate's products and the null model, once the basis is orthonormal on its rows."""
    gram = symmetric(sums.pairs[:-1])
    swept, change = _straightened(gram, 0)
    ss_total, tally = swept.pivots[-1], sums.tally or Tally.from_floats(sums.pairs[-1])
    # The products that follow lose digits with the square of what the basis is stretched by.
    sound = ((change**2).sum(axis=0)[:-1] < 16) & (swept.usable[:-1] == null.spanned)
    resolved = gram[-1, -1] < tolerated_amplification(gram) ** 0.5 * ss_total
    summary = null.summary._replace(ss_total=ss_total, nobs=tally.nobs)
    trusted = null.trusted & sound.all() & tally.is_exact() & resolved
    return sums.moments.cross @ change, null._replace(summary=summary, trusted=trusted)


def _from_sums(column: tuple[ColumnSums, None], null: Null, model: Model) -> Attempt:
    sums = column[0]
    cross, square, _ = sums.moments
    if sums.pairs is not None:
        cross, null = _on_own_rows(sums, null)
    base, limit = null.summary, tolerated_amplification(square)
    own_square = square - (cross[:-1] ** 2).sum()
    inverse_length = divide(1.0, root(own_square))
    effect = cross[-1] * inverse_length
    slope = effect * inverse_length
    ss_residual = base.ss_total - effect * effect
    # Values whose squares only underflow would still leave products.
    constant = (square == 0) & (cross == 0).all()
    # What is left of a candidate must be far more than rounding in its uncentred values.
    rounding = max(limit * epsilon(square), 16 * max(model.resolution, default=0))
    uncentred = square + sums.shift**2 * null.mass * model.intercept
    resolved = (
        is_moderate(square)
        & (square <= limit * own_square)
        & (base.ss_total + slope * slope * square <= limit * ss_residual)
        & (rounding**2 * uncentred < own_square)
    )
    zero = namespace(slope).zeros(1, model.real)
    summary = base._replace(
        geometry=Geometry(zero, inverse_length[None, None], constant[None]),
        coef=slope[None] / base.scale,
        level=zero[0],
        effects=effect[None],
        constant=zero,
        ss_residual=ss_residual,
    )
    trusted = null.trusted & (constant | resolved) | has(base.status, FATAL)
    return Attempt(_last_term(statistics(summary)), trusted)


def _last_term(fit: Estimate) -> CandidateTests:
    """Trouble with the covariates' own coefficients does not concern the candidate."""
    xp, aliased, effect = namespace(fit), fit.geometry.aliased[-1], fit.effects[-1]
    others = (
        flag(~aliased, Status.ALIASED)
        | flag(fit.se[-1] == fit.se[-1], Status.UNDEFINED_SE | Status.NEGATIVE_VARIANCE)
        | int(Status.UNDEFINED_F)
    )
    undefined = aliased | xp.isnan(fit.r2) | ((fit.sigma == 0) & (effect == 0))
    left = where(undefined, 1, fit.sigma) * root(fit.df_resid.astype(effect.dtype))
    return CandidateTests(
        coef=fit.coef[-1],
        se=fit.se[-1],
        t=fit.t[-1],
        df_t=fit.df_resid if fit.robust is None else fit.robust.t_df[-1],
        nobs=fit.nobs,
        df_resid=fit.df_resid,
        ss_residual=fit.ss_residual,
        sigma=fit.sigma,
        partial_r2=blank(undefined, divide(effect, xp.hypot(effect, left)) ** 2),
        status=fit.status & ~others,
    )
