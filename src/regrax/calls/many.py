"""`ols_outcomes`, `ols_groups` and `ols_rolling`."""

import operator
from typing import Any

import jax
import numpy as np

from regrax.backend.arrays import Array, is_fixed, namespace
from regrax.backend.placement import host_view
from regrax.fit.statistics import Estimate
from regrax.fit.status import Status, flag
from regrax.inputs import checks
from regrax.inputs.absorbing import Absorb
from regrax.inputs.codes import coded, has_label
from regrax.inputs.problem import Problem, may_hold_nan, prepare, schedule_of
from regrax.inputs.tables.sources import row_names
from regrax.many.groups import dropped_by_group, fit_groups
from regrax.many.outcomes import without_nan
from regrax.many.rolling import dropped_by_window, fit_rolling
from regrax.many.stacked import fit_stacked
from regrax.many.windows import Windows
from regrax.results.fit import Fit, FitArrays
from regrax.results.names import BatchLabels, Names
from regrax.runtime.programs import placed_like, portable
from regrax.runtime.sharding import on_shards


def ols_outcomes(
    X: Any,
    Y: Any,
    *,
    absorb: Any = None,
    n_levels: Any = None,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    cov: Any = "classical",
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit each column of Y on one X: Y[:, j] = X b_j + e_j. The result has shape (..., m).

    The options that are not listed are those of `ols`.

    Args:
        X: Predictors, (..., n, k), or a formula such as "a + b ~ x".
        Y: Outcomes in columns, (..., n, m), or the formula's frame.
        weights: Precisions, (n,) for all outcomes or (n, m) for each.
        frequencies: Whole numbers, (n,) or (n, m).
        missing: With "drop", each outcome leaves out its own incomplete rows, and so has its own
            degrees of freedom. With "raise", an outcome that meets NaN gets a `status`.

    >>> import numpy as np, regrax as rx
    >>> Y = np.array([[1, 3, 2, 5, 4, 7], [2, np.nan, 1, 0, 1, -2]]).T
    >>> fit = rx.ols_outcomes(np.arange(6), Y, missing="drop")
    >>> fit.coef[:, 1].round(3), fit.df_resid
    (array([ 1.029, -0.649]), array([4, 3]))
    """
    # Classical fits find the gaps in Y as they read it.
    classical = isinstance(cov, str) and cov.lower() == "classical"
    # Outside a trace, the transpose of a JAX array would be a copy, and that of a view is not.
    on_device = Y if isinstance(Y, jax.Array) else None
    problem = prepare(
        X,
        Y if on_device is None else host_view(Y),
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        cov=cov,
        missing=missing,
        schedule=schedule_of(batch_size, mesh, progress),
        outcomes=True,
        mask_y=not classical,
        beside=on_device,
        absorb=Absorb(absorb, n_levels),
    )
    rows, run = problem.data.rows, problem.precision.run
    classical = classical and not problem.labels.absorbed
    gaps = classical and problem.drops and rows.y.dtype.kind not in "biu" and may_hold_nan(rows.y)
    # An Auto axis is taken to cut the outcomes only if they are more than the rows.
    tall = is_fixed(*rows.y.shape) and rows.y.shape[-2] < rows.y.shape[-1]
    arguments = problem.data, problem.method, problem.schedule, gaps
    estimate = problem.run(fit_stacked, *arguments, rows_may_be_cut=tall)
    counts_rows = rows.weights is None and rows.frequencies is None and not problem.labels.absorbed
    if (gaps or rows.keep is not None) and counts_rows:
        dropped = run(portable(operator.sub), rows.X.shape[-2], estimate.nobs)
    else:
        problem = problem._replace(data=run(without_nan, problem.data)) if gaps else problem
        dropped = problem.n_dropped(estimate.status.shape)
    return _reported(problem, estimate, dropped, "outcome", problem.labels.outcomes)


def ols_groups(
    X: Any,
    y: Any,
    groups: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    cov: Any = "classical",
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit y = X b_g + e within each group g. The result has shape (..., groups).

    The models are in sorted label order. `fit.groups` holds their labels, and `fit.named(label)`
    picks one. The options are those of `ols`, and apply within each group.

    Args:
        X: Predictors, (..., n, k), or a formula.
        y: The response, (..., n), or the formula's frame.
        groups: (n,) labels of any type and in any order, or a column name. They fix the shape of
            the result, so under `jit` they must be concrete.

    >>> import regrax as rx
    >>> fit = rx.ols_groups([0, 0, 1, 1, 2, 2, 3], [1, 5, 3, 4, 2, 9, 6], list("bababab"))
    >>> fit.groups, fit.nobs, fit.coef[:, 1].round(3)
    (array(['a', 'b'], dtype=object), array([3, 4]), array([2. , 1.4]))
    """
    if groups is None:
        raise TypeError("groups is missing: pass one label for each row, or a column name.")
    if isinstance(groups, jax.core.Tracer):
        raise TypeError(
            "groups fixes the shape of the result, so it cannot be traced. Close over the labels, "
            "or pass ols one row of 0/1 weights for each group."
        )
    problem = prepare(
        X,
        y,
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        cov=cov,
        missing=missing,
        schedule=schedule_of(batch_size, mesh, progress),
        extras={"groups": groups},
    )
    labels, keep = problem.extras["groups"], problem.data.rows.keep
    if labels.ndim != 1:
        raise ValueError(f"groups must have shape (n,), one label for each row: {labels.shape}.")
    # Rows without a label can only be among those left out.
    labelled = None if keep is None else has_label(labels)
    codes, count, distinct = coded("groups", labels, keep=keep)
    if count == 0:
        raise ValueError("groups has no label in any row, so there is nothing to fit.")
    if (levels := problem.levels.get("groups")) is not None:
        distinct = levels[distinct.astype(int)]
    estimate = problem.run(
        fit_groups, problem.data, problem.method, problem.schedule, codes=codes, count=count
    )
    dropped = None
    if keep is not None:
        lost = keep if labelled is None else keep | ~labelled
        shape = estimate.status.shape
        dropped = problem.precision_for(lost).run(
            on_shards, dropped_by_group, lost, codes, shape=shape
        )
    return _reported(problem, estimate, dropped, "group", distinct)


def _reported(
    problem: Problem,
    estimate: Estimate,
    dropped: Array,
    kind: str,
    names: Any,
    trouble: Array = None,
) -> Fit:
    """`names`, if any, are those of the last axis. `trouble` is the status to warn about."""
    arrays = FitArrays(estimate, dropped, None, problem.effects(estimate))
    fit = Fit(arrays, problem.labels)
    if names is not None:
        positions = np.broadcast_to(np.arange(len(names), dtype=np.int32), estimate.status.shape)
        arrays = arrays._replace(member=placed_like(estimate, positions))
        fit = Fit(arrays, BatchLabels.of(problem.labels, names=Names(kind, names)))
    problem.report(estimate.status if trouble is None else trouble, fit._notes)
    return fit


def ols_rolling(
    X: Any,
    y: Any,
    window: int | None,
    *,
    min_nobs: int | None = None,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    cov: Any = "classical",
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Fit:
    """Fit model i to rows i - window + 1 to i. The result has shape (..., n).

    The options that are not listed are those of `ols`. Dropped rows keep their places. With the
    classical `cov` the cost does not depend on the window; a robust one revisits every window.

    Args:
        X: Predictors, (..., n, k), or a formula.
        y: The response, (..., n), or the formula's frame.
        window: Rows in a window, or None for windows that expand from row 0.
        min_nobs: The fewest observations to fit. By default rolling fits start with the first
            whole window, and expanding ones with one more observation than coefficients. A window
            that is not fitted is NaN and has the status NO_RESIDUAL_DF, without a warning.

    >>> import regrax as rx
    >>> rx.ols_rolling([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], 4).coef[:, 1].round(3)
    array([nan, nan, nan, 1.1, 0.6, 1.4])
    """
    problem = prepare(
        X,
        y,
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        cov=cov,
        missing=missing,
        schedule=schedule_of(batch_size, mesh, progress),
    )
    problem.require_time_order("ols_rolling")
    windows = _windows(problem, window, min_nobs)
    run, keep = problem.run, problem.data.rows.keep
    estimate = run(fit_rolling, problem.data, windows, problem.method, problem.schedule)
    trouble = problem.precision.run(_trouble, estimate.status, estimate.nobs, windows)
    dropped = None
    if keep is not None:
        dropped = run(dropped_by_window, keep, length=windows.length, shape=estimate.status.shape)
    return _reported(problem, estimate, dropped, "end", row_names(problem.index), trouble)


@portable
def _trouble(status: Array, nobs: Array, windows: Windows) -> Array:
    skipped = (nobs < windows.least) | (namespace(nobs).arange(windows.n) < windows.first)
    return status & ~flag(skipped, Status.NO_RESIDUAL_DF)


def _windows(problem: Problem, window: Any, min_nobs: Any) -> Windows:
    rows = problem.data.rows
    n = rows.X.shape[-2]
    length = n if window is None else checks.whole("window", window)
    if min_nobs is None:
        if length > n:
            raise ValueError(
                f"window={length:,} is longer than the {n:,} rows, so no window is whole. Shorten "
                "it, or pass min_nobs."
            )
        if window is not None:
            return Windows(n, length, 0, length - 1)
        least = len(problem.labels.terms) + 1
    else:
        least = checks.whole("min_nobs", min_nobs)
    length = min(length, n)
    if least > length and rows.frequencies is None:
        raise ValueError(
            f"min_nobs is {least:,}, but no window has more than {length:,} rows, so none would "
            "be fitted."
        )
    return Windows(n, length, least, 0)
