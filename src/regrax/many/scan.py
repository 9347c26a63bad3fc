"""The test of each candidate column, with the shared covariates projected out once.

By Frisch, Waugh and Lovell, a candidate's test is that of y's residual on the candidate's
residual, with the covariates' degrees of freedom taken away.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, Constant, blank, divide, epsilon, is_traced, root
from regrax.core.chunking import Schedule, Work, bytes_per_item, fits_one_block, map_chunks
from regrax.core.contrasts import Geometry
from regrax.core.design import is_moderate, tolerated_amplification
from regrax.core.elimination import Elimination, eliminate
from regrax.core.moments import Model
from regrax.core.rows import Data, Rows, products, row_work, sum_rows, with_constant
from regrax.core.solve import Solution, solve
from regrax.core.staging import Kernel, revisit, when
from regrax.core.statistics import Estimate, Summary, statistics, summarise
from regrax.core.status import FATAL, UNFINISHED, Status, flag, has
from regrax.inference.scores import Fitted, fitted_of
from regrax.many.columns import map_columns
from regrax.many.method import Method, fit_one
from regrax.many.paired import outer_products
from regrax.many.picking import refitted
from regrax.many.sheets import ColumnSums, Features, Layout, Sheet
from regrax.many.sums import symmetric, tally_of

_MOST_PAIR_BYTES = 1 << 27


class Findings(NamedTuple):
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

    # Of y's residual on nothing.
    summary: Summary
    nobs: Array
    mass: Array
    # Which of the basis vectors are not zero.
    spanned: Array
    # Whether working precision is enough for the residual and the basis.
    reliable: Array


class Projection(NamedTuple):
    # An orthonormal basis of the covariates, and last the residual of y.
    features: Features
    null: Null


def project(rows: Rows, model: Model, refine: bool = True) -> Projection:
    rows = rows._replace(labels=None)
    solution = solve(rows, model, refine=refine)
    fitted = fitted_of(solution, model)
    change, null = _null(sum_rows(_gram, rows, fitted), solution, model)
    directions = map_chunks(_directions, row_work(rows), rows, fitted, change, refine=False)
    return Projection(Features.of(rows, directions.T, None), null)


def _basis_and_residual(rows: Rows, fitted: Fitted) -> Array:
    scores = fitted.scores(rows)
    return jnp.concatenate([scores.basis.values, scores.residuals[None]])


def _gram(rows: Rows, fitted: Fitted) -> Array:
    columns = _basis_and_residual(rows, fitted)
    return products(rows.weigh(columns), columns)


def _directions(_: Array, rows: Rows, fitted: Fitted, change: Array, *, refine: bool) -> Array:
    return _basis_and_residual(rows, fitted).T @ change


def _straightened(gram: Array, floor: float) -> tuple[Elimination, Array]:
    """With what makes the basis orthonormal, and the residual orthogonal to it."""
    swept = eliminate(gram, jnp.full(len(gram), floor, gram.dtype).at[-1].set(np.inf))
    return swept, swept.residualiser * swept.inverse_lengths.at[-1].set(1)


@Kernel
def _null(gram: Array, solution: Solution, model: Model) -> tuple[Array, Null]:
    # Rounding has left the basis slightly oblique, which a candidate's length would magnify.
    swept, change = _straightened(gram, 0.5)
    (design, response), square = solution, swept.pivots[-1]
    summary = summarise(solution, model, None, None)
    of_residual = summary._replace(
        constant=jnp.zeros(1, model.real),
        ss_total=square,
        nobs=summary.nobs - jnp.sum(~summary.geometry.aliased),
    )
    limit = tolerated_amplification(square)
    ingredients = response.ss_uncentred + jnp.sum((response.coef * design.lengths) ** 2)
    reliable = (ingredients < limit**2 * square) & (design.condition(design.lengths, model) < limit)
    spanned = swept.usable[:-1]
    return change, Null(of_residual, summary.nobs, design.total_mass(model), spanned, reliable)


def scan_at_once(candidates: Array, rows: Rows, method: Method) -> Findings | None:
    """A small scan in one compiled call, or None if it is large or meets any trouble."""
    size = candidates.nbytes + len(rows.X) * bytes_per_item(rows)
    plain = method.covariance is None and method.schedule == Schedule()
    if not plain or is_traced((candidates, rows)) or not fits_one_block(None, size):
        return None
    tests: Findings = _at_once(_sheet(candidates), rows, method)
    return None if has(np.asarray(tests.status), FATAL | UNFINISHED).any() else tests


@Kernel
def _at_once(sheet: Sheet, rows: Rows, method: Method) -> Findings:
    return _quick_tests(sheet, project(rows, method.model, refine=False), method)


def _sheet(candidates: Array) -> Sheet:
    if isinstance(candidates, np.ndarray):
        return Sheet.of(Rows(None, candidates.T))
    return Sheet(Rows(None, candidates), Layout(0))


def fit_scan(
    candidates: Array, rows: Rows, projection: Projection, method: Method, drop: bool
) -> Findings:
    """`candidates` are (n, m), in any real type. With `drop`, each leaves out its own NaNs."""
    (n, m), shared = candidates.shape, (rows, method, Constant(drop))
    fit_bytes = 2 * n * bytes_per_item(rows)

    def directly(chosen: Array) -> Findings:
        work = Work(chosen.shape[1], fit_bytes, method.schedule)
        return map_chunks(_direct_tests, work, chosen.T, *shared, refine=None)

    if method.covariance is not None:
        return directly(candidates)
    sheet = _sheet(candidates)
    tests = _quick_tests(sheet, projection, method)
    q = len(projection.features.columns)
    if drop and candidates.dtype.kind == "f" and 4 * n * q * q <= _MOST_PAIR_BYTES:
        common = (tests.status >= UNFINISHED).sum() > m // 16
        tests = when(common, lambda: _tests_with_gaps(sheet, projection, method), tests)
    if is_traced(tests):
        return _revisited(tests, candidates, *shared)
    return refitted(tests, lambda chosen: directly(candidates[:, chosen]), n * 8)


@Kernel
def _revisited(tests: Findings, candidates: Array, *shared: Any) -> Findings:
    def accurately(position: Array) -> Findings:
        return _direct_test(candidates[:, position], *shared, refine=True)

    return revisit(tests.status >= UNFINISHED, accurately, jnp.arange(len(tests.status)), tests)


def _direct_tests(_: Array, candidates: Array, *shared: Any, refine: bool) -> Findings:
    return jax.vmap(lambda x: _direct_test(x, *shared, refine=refine))(candidates)


def _direct_test(x: Array, rows: Rows, method: Method, drop: Constant, *, refine: bool) -> Findings:
    real = method.model.real
    X = jnp.concatenate([rows.X.astype(real), x.astype(real)[:, None]], axis=1)
    own = rows._replace(X=X).keeping(x == x if drop.value else None)
    return _last_term(fit_one(Data(own), method, refine=refine))


def _quick_tests(sheet: Sheet, projection: Projection, method: Method) -> Findings:
    (features, null), model = projection, method.model
    q = len(features.columns)
    return map_columns(
        _from_sums,
        sheet,
        None,
        features,
        null,
        model,
        model=model,
        schedule=method.schedule,
        finish_bytes=8 * (q + 16 if features.pairs is None else 4 * (q + 1) ** 2),
    )


def _tests_with_gaps(sheet: Sheet, projection: Projection, method: Method) -> Findings:
    sheet = sheet._replace(layout=Layout(sheet.layout.row_axis, skips_nan=True))
    return _quick_tests(sheet, projection._replace(features=_paired(projection.features)), method)


@Kernel
def _paired(features: Features) -> Features:
    """The last of the pairs counts the rows."""
    pairs = with_constant(outer_products(features.columns), 1.0, last=True)
    return Features.of(features.common, features.columns, pairs)


def _on_own_rows(sums: ColumnSums, null: Null) -> tuple[Array, Null]:
    """The candidate's products and the null model, once the basis is orthonormal on its rows."""
    gram, cross = symmetric(sums.pairs[:-1]), sums.moments.cross
    limit = tolerated_amplification(gram)
    swept, change = _straightened(gram, 0)
    ss_total = swept.pivots[-1]
    # The products that follow lose digits with the square of what the basis is stretched by.
    sound = (jnp.sum(change**2, axis=0)[:-1] < 16) & (swept.usable[:-1] == null.spanned)
    nobs = (sums.tally or tally_of(sums.pairs[-1])).nobs
    exact = nobs.astype(gram.dtype) * epsilon(gram) < 1
    summary = null.summary._replace(ss_total=ss_total, nobs=null.summary.nobs - null.nobs + nobs)
    reliable = null.reliable & sound.all() & exact & (gram[-1, -1] < limit**0.5 * ss_total)
    return cross @ change, null._replace(summary=summary, nobs=nobs, reliable=reliable)


def _from_sums(sums: ColumnSums, _: None, null: Null, model: Model) -> Findings:
    cross, square = sums.moments.cross, sums.moments.square
    if sums.pairs is not None:
        cross, null = _on_own_rows(sums, null)
    base, limit = null.summary, tolerated_amplification(square)
    own_square = square - jnp.sum(cross[:-1] ** 2)
    inverse_length = divide(1.0, root(own_square))
    effect = cross[-1] * inverse_length
    slope = effect * inverse_length
    ss_residual = base.ss_total - effect * effect
    # Values whose squares only underflow would still leave products.
    constant = (square == 0) & jnp.all(cross == 0)
    resolved = (
        is_moderate(square)
        & (square <= limit * own_square)
        & (base.ss_total + slope * slope * square <= limit * ss_residual)
        & ((limit * epsilon(square) * sums.shift * model.intercept) ** 2 * null.mass < own_square)
    )
    settled = null.reliable & (constant | resolved)
    summary = base._replace(
        geometry=Geometry(base.constant, inverse_length[None, None], constant[None]),
        coef=slope[None] / base.scale,
        level=jnp.zeros_like(slope),
        effects=effect[None],
        ss_residual=ss_residual,
        status=base.status | flag(~settled & ~has(base.status, FATAL), UNFINISHED),
    )
    return _last_term(statistics(summary))._replace(nobs=null.nobs)


def _last_term(fit: Estimate) -> Findings:
    """Trouble with the covariates' own coefficients does not concern the candidate."""
    aliased, effect = fit.geometry.aliased[-1], fit.effects[-1]
    df = fit.df_resid.astype(effect.dtype)
    others = (
        flag(~aliased, Status.ALIASED)
        | flag(fit.se[-1] == fit.se[-1], Status.UNDEFINED_SE | Status.NEGATIVE_VARIANCE)
        | int(Status.UNDEFINED_F)
    )
    undefined = aliased | jnp.isnan(fit.r2) | ((fit.sigma == 0) & (effect == 0))
    left = jnp.where(undefined, 1, fit.sigma) * root(df)
    return Findings(
        coef=fit.coef[-1],
        se=fit.se[-1],
        t=fit.t[-1],
        df_t=fit.df_resid if fit.robust is None else fit.robust.t_df[-1],
        nobs=fit.nobs,
        df_resid=fit.df_resid,
        ss_residual=fit.ss_residual,
        sigma=fit.sigma,
        partial_r2=blank(undefined, divide(effect, jnp.hypot(effect, left)) ** 2),
        status=fit.status & ~others,
    )
