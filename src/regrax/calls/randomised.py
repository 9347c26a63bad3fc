"""`wild_test` and `permutation_test`."""

from typing import Any

import jax

from regrax.backend.arrays import Array
from regrax.fit.rows import Data, Origins
from regrax.inputs import checks, schemes
from regrax.inputs.absorbing import Absorb
from regrax.inputs.codes import coded
from regrax.inputs.covariances import Cluster, option_of
from regrax.inputs.keys import key_words
from regrax.inputs.precision import as_numbers
from regrax.inputs.problem import Problem, prepare, schedule_of
from regrax.inputs.tables.sources import has_outcomes
from regrax.resampling.p_values import ALTERNATIVES
from regrax.resampling.permutation import REARRANGEMENTS, PermutationJob, permute_one
from regrax.resampling.wild_test import WildJob, wild_one
from regrax.results.randomised import Described, PermutationTest, WildTest
from regrax.runtime.batching import Batched, map_long_models
from regrax.runtime.programs import portable


def wild_test(
    X: Any,
    y: Any,
    term: int | str,
    *,
    key: Any,
    clusters: Any = None,
    null: Any = 0,
    alternative: str = "two-sided",
    draws: str | None = None,
    kind: str = "CR1",
    n_resamples: int = 9999,
    n_clusters: int | None = None,
    absorb: Any = None,
    n_levels: Any = None,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> WildTest:
    """Test coef[term] = null by the wild bootstrap, with the null imposed.

    Each resample is y* = X b₀ + v · e₀, for the fit b₀ and residuals e₀ under the null, and one
    random v for each cluster. X is (..., n, k) and y (..., n). Options not listed here are those
    of `bootstrap`.

    Args:
        term: A position in `coef`, or a name.
        clusters: Labels, (..., n), or a column name. By default each row is its own cluster.
        null: The coefficient under the null; it broadcasts with the batch.
        alternative: "two-sided", which compares |t|, "greater" or "less".
        draws: "rademacher", "mammen", "webb" or "normal". The default is Webb's for 12 clusters
            or fewer, and otherwise Rademacher's. Rademacher's run through all the sign patterns
            if there are no more than `n_resamples`.
        kind: The standard error in t: "CR1" or "CR3", which without clusters are HC1 and HC3.
        n_clusters: The number of clusters. Needed only for traced labels.

    >>> import regrax as rx
    >>> x, y, ids = range(8), [1, 3, 2, 5, 4, 7, 9, 8], [0, 0, 1, 1, 2, 2, 3, 3]
    >>> rx.wild_test(x, y, 1, key=0, clusters=ids, draws="rademacher")
    WildTest(term='x1', t=13.38, p=0.125)
    """
    count, words = checks.whole("n_resamples", n_resamples), key_words(key)
    kind = checks.choice("kind", kind, ("CR1", "CR3"))
    alternative = checks.choice("alternative", alternative, ALTERNATIVES)
    if clusters is None and frequencies is not None:
        raise ValueError("frequencies need clusters here. To test by row, expand with np.repeat.")
    cov = option_of("HC" + kind[-1] if clusters is None else Cluster(clusters, kind, n_clusters))
    if len(cov.columns()) > 1:
        raise ValueError("The wild test takes one labelling of clusters, not two.")
    null = as_numbers("null", null)
    problem = prepare(
        X,
        y,
        intercept=intercept,
        weights=weights,
        frequencies=frequencies,
        cov=cov,
        missing=missing,
        schedule=schedule_of(batch_size, mesh, progress),
        key=null if isinstance(null, jax.core.Tracer) else key,
        absorb=Absorb(absorb, n_levels, True, "clusters"),
    )
    position = checks.term_position(term, problem.labels.terms)
    size = units = problem.data.rows.X.shape[-2]
    if clusters is not None:
        _, size, units = schemes.resolve_clusters(problem, n_clusters)
    draws = schemes.chosen_draws(draws, units)
    enumerated = units if draws == "rademacher" and units < count.bit_length() else 0
    job = WildJob(
        _column(position, problem),
        kind == "CR3",
        draws,
        2**units if enumerated else count,
        enumerated,
        alternative,
    )

    batch = Batched((problem.data, null), [*problem.data.ranks(), 0])
    cost = (
        batch.model_bytes()
        + job.count * job.work(size, problem.data.rows.X.shape[-1] + 1, 8).item_bytes
    )
    outcome = _run(wild_one, problem, batch, cost, words, job)
    patterns = (
        f"all {job.count:,} sign patterns"
        if enumerated
        else f"{count:,} {draws.capitalize()} draws"
    )
    description = f"Null imposed; {alternative}; {patterns}; {problem.labels.covariance}."
    problem.report(outcome.status)
    return WildTest(outcome, Described(problem.labels.terms[position], description, job))


def permutation_test(
    X: Any,
    Y: Any,
    term: int | str,
    *,
    key: Any,
    n_resamples: int = 9999,
    blocks: Any = None,
    draws: str = "permute",
    alternative: str = "two-sided",
    absorb: Any = None,
    n_levels: Any = None,
    intercept: bool = True,
    weights: Any = None,
    missing: str | None = None,
    batch_size: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> PermutationTest:
    """Test coef[term] = 0 by Freedman and Lane's permutations, the other columns as covariates.

    The weighted residuals of Y on the covariates are rearranged and refitted. Options not listed
    here are those of `bootstrap`.

    Args:
        X: (..., n, k).
        Y: (..., n, m) for m outcomes; with one axis fewer than X, a single outcome. All outcomes
            are rearranged together, so a row dropped for one is dropped for all.
        term: A position in `coef`, or a name.
        blocks: Labels, (..., n), or a column name. Rows are permuted only within a block, and the
            signs of a block flip together.
        draws: "permute" for exchangeable errors, "flip" for symmetric ones, or "both".
        alternative: "two-sided", "greater" or "less".

    >>> import numpy as np, regrax as rx
    >>> x = np.arange(20)
    >>> test = rx.permutation_test(x, np.c_[x + np.sin(x), np.sin(x)], 1, key=0, n_resamples=999)
    >>> test.p_fwer < 0.05
    array([ True, False])
    """
    count, words = checks.whole("n_resamples", n_resamples), key_words(key)
    draws = checks.choice("draws", draws, REARRANGEMENTS)
    alternative = checks.choice("alternative", alternative, ALTERNATIVES)
    several = has_outcomes(X, Y) and not 2 < getattr(X, "ndim", 2) == getattr(Y, "ndim", 2) + 1
    problem = prepare(
        X,
        Y,
        intercept=intercept,
        weights=weights,
        missing=missing,
        schedule=schedule_of(batch_size, mesh, progress),
        key=key,
        extras={"blocks": blocks},
        outcomes=several,
        absorb=Absorb(absorb, n_levels, True),
    )
    position = checks.term_position(term, problem.labels.terms)
    if problem.labels.intercept and position == 0 and draws == "permute":
        raise ValueError('Permuting rows cannot move the intercept. Test it with draws="flip".')
    codes = None
    if blocks is not None:
        n = problem.data.rows.X.shape[-2]
        codes = coded("blocks", problem.extras["blocks"], n, problem.data.rows.keep).codes
    batch = _outcomes_apart(problem.data, codes, several)
    job = PermutationJob(_column(position, problem), count, draws, alternative)
    m, n = batch.tree[1][0].shape[-2:]
    outcome = _run(
        permute_one, problem, batch, 8 * count * (m + n) * len(problem.labels.terms), words, job
    )
    outcome = outcome if several else problem.precision.run(_only_outcome, outcome)
    problem.report(outcome.status)
    kind = {"permute": "permutations", "flip": "sign flips", "both": "permutations with sign flips"}
    description = f"Freedman-Lane; {alternative}; {count:,} {kind[draws]}."
    name = problem.labels.terms[position]
    return PermutationTest(outcome, Described(name, description, job, problem.labels.outcomes))


def _column(position: int, problem: Problem) -> int:
    """Counted from the end, a term has the same place with hidden columns and without."""
    return position - len(problem.labels.terms) * bool(problem.method.model.hidden)


@portable
def _only_outcome(outcome: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[..., 0][()], outcome)


def _outcomes_apart(data: Data, codes: Array, several: bool) -> Batched:
    """The design, then the responses with the outcomes as an axis of each model, then blocks."""
    rows, y, y_origin = data.rows._replace(y=None), data.rows.y, data.origins.y
    if several:
        for name, values in (("weights", rows.weights), ("blocks", codes)):
            if values is not None and values.shape[-2:-1] not in ((), (1,)):
                raise ValueError(
                    f"All outcomes are rearranged together, so they share their {name}."
                )
        keep = rows.keep if rows.keep is None or rows.keep.ndim == 1 else rows.keep.all(axis=-2)
        weights, codes = (
            x if x is None or x.ndim == 1 else x[..., 0, :] for x in (rows.weights, codes)
        )
        X = rows.X if rows.X.ndim == 2 else rows.X[..., 0, :, :]
        x_origin = (
            data.origins.x
            if data.origins.x is None or rows.X.ndim == 2
            else data.origins.x[..., 0, :]
        )
        design = Data(rows._replace(X=X, weights=weights, keep=keep), Origins(x_origin))
    else:
        y, y_origin = y[..., None, :], None if y_origin is None else y_origin[..., None]
        design = Data(rows, Origins(data.origins.x))
    ranks = [*design.ranks(), 2] + [1] * ((y_origin is not None) + (codes is not None))
    return Batched((design, (y, y_origin), codes), ranks)


def _run(function: Any, problem: Problem, batch: Batched, size: int, words: Array, job: Any) -> Any:
    arguments = function, batch, words, problem.method, job
    return problem.run(map_long_models, *arguments, model_bytes=size, schedule=problem.schedule)
