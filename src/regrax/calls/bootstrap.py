"""`bootstrap` and `jackknife`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np

from regrax.backend.arrays import Array, Constant, Tree
from regrax.backend.placement import require_memory
from regrax.fit.statistics import Estimate
from regrax.inference.covariance import Dependence
from regrax.inputs import checks, schemes
from regrax.inputs.absorbing import Absorb
from regrax.inputs.covariances import option_of
from regrax.inputs.keys import key_words
from regrax.inputs.labels import Labels
from regrax.inputs.problem import Problem, prepare, schedule_of
from regrax.resampling.bootstrap import Job, bootstrap_one, jackknife_one
from regrax.resampling.scheme import Groups
from regrax.results.fit import Fit, FitArrays
from regrax.results.resampled import Bootstrap, Jackknife, Resampling
from regrax.runtime.batching import Batched, map_long_models

R = TypeVar("R", Bootstrap, Jackknife)


@dataclass(frozen=True)
class _OfFit:
    """A user's statistic as a function of the bare arrays; equal ones share compiled code."""

    function: Callable[[Fit], Any]
    labels: Labels

    def __call__(self, estimate: Estimate) -> Array:
        try:
            value = self.function(Fit(FitArrays(estimate), self.labels))
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                "statistic is compiled by JAX, so it must use jax.numpy, and not NumPy, float() "
                "or `if`, on the fit's values."
            ) from error
        if value is None or isinstance(value, dict | Fit):
            raise TypeError(f"statistic must return an array, not {type(value).__name__}.")
        return value


def bootstrap(
    X: Any,
    y: Any,
    *,
    key: Any,
    n_resamples: int = 9999,
    scheme: Any = None,
    interval: str | None = None,
    statistic: Callable[[Fit], Any] | None = None,
    absorb: Any = None,
    n_levels: Any = None,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    cov: Any = None,
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Bootstrap:
    """Bootstrap the coefficients of `ols(X, y)`, or any statistic of that fit.

    X is (..., n, k) and y (..., n). The models of a batch all get the same draws, as if each were
    bootstrapped alone with this key. Options not listed here are those of `ols`.

    Args:
        key: An integer seed or a JAX key. It fixes resample i whatever the batch size, device or
            number of resamples.
        scheme: "pairs", "residual", "wild", "bayesian", or a `Pairs`, `Wild` or `Blocks`. The
            default draws rows, or the clusters of a `Cluster` cov, or blocks for a `NeweyWest`.
        interval: "percentile", "basic", "normal", "bca" or "studentized". The default is
            "studentized" for the coefficients, "bca" for a statistic under a pairs scheme, and
            otherwise "percentile".
        statistic: A JAX function of one `Fit` that returns an array. As with `jit`, it is
            compiled once, with the values that it then closes over.
        cov: The covariance in each resample's fit. By default a studentized interval uses the
            one that suits the scheme, and a statistic sees the classical one.
        batch_size: Resamples worked on at once. The default suits the device.
        mesh: A `jax.sharding.Mesh` whose devices share the work.
        progress: Whether to show a progress bar. By default long work does, on a terminal or in
            a notebook.

    >>> import numpy as np, regrax as rx
    >>> x = np.arange(30)
    >>> y = 2 + x / 2 + np.sin(x)
    >>> rx.bootstrap(x, y, key=0).conf_int(0.95).round(1)
    array([[1.5, 2.6],
           [0.5, 0.5]])
    >>> rx.bootstrap(x, y, key=0, statistic=lambda fit: fit.r2).conf_int(0.95).round(2)
    array([0.96, 0.98])
    """
    count, words = checks.whole("n_resamples", n_resamples), key_words(key)
    scheme = schemes.chosen_scheme(scheme, cov)
    interval = schemes.chosen_interval(interval, scheme, statistic is not None)
    if cov is None:
        cov = scheme.studentizing_cov() if interval == "studentized" else "classical"
    problem = prepare(
        X,
        y,
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        cov=cov,
        missing=missing,
        schedule=schedule_of(batch_size, mesh, progress),
        key=key,
        extras=schemes.scheme_columns(scheme, cov),
        absorb=_absorbing(absorb, n_levels, scheme, cov, statistic),
    )
    resolved, groups, description = scheme.resolve(problem)
    method = problem.method
    if statistic is None and interval != "studentized":
        method = replace(method, covariance=None)
    job = Job(
        method,
        resolved,
        _of_fit(statistic, problem),
        interval == "studentized",
        interval == "bca",
    )
    outcome = _run(bootstrap_one, problem, groups, job, count, words)
    labels = Resampling(problem.labels, resolved, description, interval, _name(statistic))
    return _reported(Bootstrap(outcome, labels), problem)


def _reported(result: R, problem: Problem) -> R:
    problem.report(result.status, lambda status: result._notes(status, problem.subjects(status)))
    return result


def jackknife(
    X: Any,
    y: Any,
    *,
    clusters: Any = None,
    statistic: Callable[[Fit], Any] | None = None,
    n_clusters: int | None = None,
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
) -> Jackknife:
    """Leave out each row or each cluster in turn, by subtracting its share of X'X: no refit.

    The arguments are those of `bootstrap`. `clusters` are labels, (..., n), and default to those
    of a `Cluster` cov; `n_clusters` is their number, needed only if they are traced.

    >>> import regrax as rx
    >>> rx.jackknife([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).samples[-1].round(3)
    array([1.4, 0.8])
    """
    given = None if clusters is None else schemes.Pairs(clusters, n_clusters=n_clusters)
    if option_of(cov).dependence is Dependence.TIME:
        raise ValueError("The jackknife ignores autocorrelation. Use bootstrap with rx.Blocks().")
    scheme = schemes.chosen_scheme(given, cov)
    problem = prepare(
        X,
        y,
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        cov=cov,
        missing=missing,
        schedule=schedule_of(batch_size, mesh, progress),
        extras=schemes.scheme_columns(scheme, cov),
        absorb=_absorbing(absorb, n_levels, scheme, cov, statistic),
    )
    resolved, groups, description = scheme.resolve(problem)
    method = replace(problem.method, covariance=None) if statistic is None else problem.method
    count = problem.data.rows.X.shape[-2]
    if scheme.dependence is Dependence.CLUSTERS:
        count = schemes.resolve_clusters(problem, getattr(scheme, "n_clusters", None)).number
    job = Job(method, resolved, _of_fit(statistic, problem))
    outcome = _run(jackknife_one, problem, groups, job, count)
    labels = Resampling(problem.labels, resolved, description, None, _name(statistic))
    return _reported(Jackknife(outcome, labels), problem)


def _absorbing(absorb: Any, n_levels: Any, scheme: Any, cov: Any, statistic: Any) -> Absorb:
    """A statistic may read R² or the like, which in a resample only dummies would give."""
    if scheme.dependence is not Dependence.CLUSTERS or statistic is not None:
        return Absorb(absorb, n_levels, True)
    own = schemes.OWN_CLUSTERS in schemes.scheme_columns(scheme, cov)
    return Absorb(absorb, n_levels, True, schemes.OWN_CLUSTERS if own else "clusters")


def _of_fit(statistic: Any, problem: Problem) -> _OfFit | None:
    if statistic is not None and not callable(statistic):
        raise TypeError("statistic must be a function of a Fit, such as lambda fit: fit.r2.")
    return None if statistic is None else _OfFit(statistic, problem.labels)


def _name(statistic: Any) -> str | None:
    name = getattr(statistic, "__name__", "")
    return None if statistic is None else name if name.isidentifier() else "statistic"


def _run(
    function: Callable[..., Tree],
    problem: Problem,
    groups: Groups,
    job: Job,
    count: int,
    *shared: Tree,
) -> Tree:
    data = problem.data
    batch = Batched((data, groups), data.ranks() + [1] * len(jax.tree.leaves(groups)))
    n, k = data.rows.X.shape[-2:]
    work = job.work(count, n, k, problem.schedule)
    if job.statistic is None and problem.precision.mode == "host":
        cells = np.prod(batch.shape(), dtype=float) * count * len(problem.labels.terms)
        require_memory(int(cells) * 8 * (1 + job.studentized), "Ask for fewer resamples or models.")
    size = batch.model_bytes() + work.count * work.item_bytes
    arguments = function, batch, *shared, job, Constant(count)
    return problem.run(map_long_models, *arguments, model_bytes=size, schedule=problem.schedule)
