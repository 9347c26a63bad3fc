"""`ols`, and the comparison of two fits."""

from typing import Any

from regrax.inputs.absorbing import Absorb
from regrax.inputs.problem import prepare, schedule_of
from regrax.many.stacked import fit_stacked
from regrax.results import hypotheses
from regrax.results.fit import Fit, FitArrays


def ols(
    X: Any,
    y: Any,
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
    """Fit y = Xb + e by least squares, minimising Σ w (y - Xb)², for one model or a batch.

    NumPy arrays and lists are computed in float64 and give NumPy results. JAX arrays keep their
    precision and device, and the call works under `jit`, `vmap`, `scan` and `grad`.

    Args:
        X: Predictors, (..., n, k), without a column of ones; (n,) for a single one.
        y: The response, (..., n). Leading axes broadcast, and a shared X is factorised once.
        absorb: Factors whose effects are fitted but not shown: labels, (..., n), or a column name,
            or a tuple of those. An inner tuple, or "a:b", combines them. They replace the
            intercept.
        n_levels: The number of levels, or one for each factor. Needed only for traced labels.
        intercept: Whether to add a constant, as the first coefficient.
        weights: Precisions, (..., n): a row's error variance is sigma² / w. 0 leaves a row out.
        frequencies: Whole numbers, (..., n): how many times each row was observed.
        cov: "classical", "HC0" to "HC3", a `Cluster`, a `NeweyWest` or a `DriscollKraay`.
        missing: "drop" leaves out rows with NaN. With "raise", the default for arrays, NaN is an
            error in one model and a `status` in a batch.
        batch_size: Models worked on at once. The default suits the device.
        mesh: A `jax.sharding.Mesh` over whose devices a batch is spread.
        progress: Whether to show a progress bar. By default long work does, on a terminal or in
            a notebook.

    >>> import numpy as np, regrax as rx
    >>> x, y = np.arange(6), np.array([1, 3, 2, 5, 4, 7])
    >>> rx.ols(x, y).coef.round(4)
    array([1.0952, 1.0286])
    >>> rx.ols(x, np.stack([y, -y, y**2])).r2.round(3)
    array([0.793, 0.793, 0.72 ])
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
        absorb=Absorb(absorb, n_levels),
    )
    estimate = problem.run(fit_stacked, problem.data, problem.method, problem.schedule)
    dropped = problem.n_dropped(estimate.status.shape)
    fit = Fit(FitArrays(estimate, dropped, None, problem.effects(estimate)), problem.labels)
    problem.report(estimate.status, fit._notes)
    return fit


def f_test(restricted: Fit, full: Fit) -> hypotheses.Test:
    """Compare nested fits of the same rows: F = (ΔSS_residual / Δdf) / full.ms_residual.

    The two batches broadcast. That one model's columns lie within the other's is for the caller
    to ensure: only what the statistics reveal is checked.

    >>> import numpy as np, regrax as rx
    >>> x, y = np.arange(6), [1, 3, 2, 5, 4, 7]
    >>> print(rx.f_test(rx.ols(x, y), rx.ols(np.c_[x, x**2], y)).p.round(3))
    0.687
    """
    if not (isinstance(restricted, Fit) and isinstance(full, Fit)):
        raise TypeError(
            "f_test compares two results of ols: the restricted fit, then the full one."
        )
    return hypotheses.nested_test(restricted._estimate, full._estimate)
