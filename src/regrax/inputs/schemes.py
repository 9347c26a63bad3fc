"""The `scheme` and `interval` options: what users write, and what it resolves to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from regrax.core.arrays import Array, is_traced
from regrax.core.rows import Rows
from regrax.inference.clustered import Clustered
from regrax.inputs import checks
from regrax.inputs.codes import coded
from regrax.inputs.covariances import Cluster, NeweyWest, cluster_coding
from regrax.inputs.problem import Problem
from regrax.resampling import blocks, fixed_design, intervals, multipliers, pairs
from regrax.resampling.scheme import Groups, Scheme
from regrax.resampling.slots import Layout

# Clusters and blocks keep a table of sums, with (k + 2)² entries for each cluster or row.
MOST_TABLE_ENTRIES = 1 << 28
# Up to here the copies that frequencies stand for are listed; beyond it they are searched for.
_MOST_LISTED_COPIES = 1 << 24
FEWEST_CLUSTERS_FOR_RADEMACHER = 13


@dataclass(frozen=True, eq=False)
class Pairs:
    """Draw whole rows, or whole clusters, with replacement.

    Args:
        clusters: Labels, (..., n), or a column name: draw clusters instead of rows.
        strata: Likewise: draw within each stratum, so that its size stays as it is.
        n_clusters: The number of clusters. Needed only for traced labels.

    >>> import regrax as rx
    >>> scheme = rx.Pairs(strata=list("aaaabbbb"))
    >>> x, y = [0, 1, 2, 3, 4, 5, 6, 7], [1, 3, 2, 5, 4, 7, 9, 8]
    >>> print(rx.bootstrap(x, y, key=0, n_resamples=9, scheme=scheme).draws(0)[:4].sum())
    4
    """

    clusters: Any = None
    strata: Any = None
    n_clusters: int | None = None


@dataclass(frozen=True, eq=False)
class Wild:
    """Keep X, and multiply each residual, or all those of a cluster, by a random number.

    By row the residuals are first divided by √(1 - leverage).

    Args:
        clusters: Labels, (..., n), or a column name.
        draws: "rademacher", "mammen", "webb" or "normal". The default is Webb's for 12 clusters
            or fewer, and otherwise Rademacher's.
        n_clusters: The number of clusters. Needed only for traced labels.

    >>> import regrax as rx
    >>> x, y = [0, 1, 2, 3, 4, 5, 6, 7], [1, 3, 2, 5, 4, 7, 9, 8]
    >>> abs(rx.bootstrap(x, y, key=0, scheme=rx.Wild(draws="rademacher")).draws(0))
    array([1., 1., 1., 1., 1., 1., 1., 1.])
    """

    clusters: Any = None
    draws: str | None = None
    n_clusters: int | None = None


@dataclass(frozen=True)
class Blocks:
    """Draw runs of consecutive rows.

    Args:
        length: The length of a block, or their mean length. The default follows Politis and
            White's rule, applied to the scores.
        kind: "circular" blocks wrap from the last row to the first, "moving" ones do not, and
            "stationary" ones wrap and have geometric lengths.

    >>> import numpy as np, regrax as rx
    >>> x = np.arange(40)
    >>> rows = rx.bootstrap(x, np.sin(x), key=0, scheme=rx.Blocks(4, "moving")).draws(0)
    >>> np.diff(rows[:4])
    array([1, 1, 1])
    """

    length: int | None = None
    kind: str = "circular"

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", checks.choice("kind", self.kind, blocks.KINDS))
        if self.length is not None:
            object.__setattr__(self, "length", checks.whole("length", self.length))


Choice = Pairs | Wild | Blocks | str


def chosen_scheme(scheme: Any, cov: Any) -> Choice:
    """The scheme, which follows `cov` by default and must respect the dependence it declares."""
    if isinstance(cov, Cluster) and len(cov.ways) > 1:
        raise ValueError("No resampling scheme respects two-way clusters. Cluster one way.")
    if scheme is None:
        if isinstance(cov, Cluster):
            bound = cov.n_clusters[0] if isinstance(cov.n_clusters, tuple) else cov.n_clusters
            return Pairs(cov.ways[0], n_clusters=bound)
        return Blocks() if isinstance(cov, NeweyWest) else Pairs()
    if not isinstance(scheme, Pairs | Wild | Blocks):
        try:
            name = checks.choice("scheme", scheme, ("pairs", "residual", "wild", "bayesian"))
        except ValueError as error:
            raise ValueError(f"{error} It can also be rx.Pairs, rx.Wild or rx.Blocks.") from None
        scheme = {"pairs": Pairs(), "wild": Wild()}.get(name, name)
    if isinstance(cov, Cluster) and getattr(scheme, "clusters", None) is None:
        raise ValueError(
            "This scheme ignores the clusters that cov declares. Leave scheme out, or pass "
            "rx.Pairs(clusters) or rx.Wild(clusters)."
        )
    if isinstance(cov, NeweyWest) and not isinstance(scheme, Blocks):
        raise ValueError(
            "This scheme ignores the autocorrelation that cov declares. Leave scheme out, or "
            "pass rx.Blocks()."
        )
    return scheme


def chosen_interval(interval: Any, scheme: Choice, has_statistic: bool) -> str:
    """The defaults are those with the best coverage in the study that the manual reports."""
    if interval is None:
        if scheme == "bayesian":
            return "percentile"
        if not has_statistic:
            return "studentized"
        return "bca" if isinstance(scheme, Pairs) else "percentile"
    interval = checks.choice("interval", interval, intervals.KINDS)
    if scheme == "bayesian" and interval not in ("percentile", "normal"):
        raise ValueError(
            f"Bayesian resamples are a posterior, for which a {interval} interval has no meaning. "
            'Use "percentile" or "normal".'
        )
    if interval == "bca" and not isinstance(scheme, Pairs):
        raise ValueError(
            "BCa's jackknife assumes that rows or clusters are drawn independently, so it needs "
            'a pairs scheme. Use interval="studentized" or "percentile".'
        )
    if interval == "studentized" and has_statistic:
        raise ValueError(
            'A statistic has no standard error to be studentized by. Use interval="bca" or '
            '"percentile", or leave statistic out.'
        )
    return interval


def studentizing_cov(scheme: Choice) -> Any:
    """The covariance that allows for what the scheme allows for."""
    if isinstance(scheme, Blocks):
        return NeweyWest(None if scheme.length is None else scheme.length - 1)
    if isinstance(scheme, str):
        return "classical"
    return "HC3" if scheme.clusters is None else Cluster(scheme.clusters, "CR1", scheme.n_clusters)


def scheme_columns(scheme: Choice, cov: Any) -> dict[str, Any]:
    """The per-row labels that the scheme adds to those of `cov`."""
    clusters = getattr(scheme, "clusters", None)
    if isinstance(cov, Cluster) and cov.ways[0] is clusters:
        clusters = None
    return {"the scheme's clusters": clusters, "strata": getattr(scheme, "strata", None)}


def chosen_draws(draws: Any, n_clusters: int | None) -> str:
    if draws is not None:
        return checks.choice("draws", draws, multipliers.KINDS)
    few = n_clusters is not None and n_clusters < FEWEST_CLUSTERS_FOR_RADEMACHER
    return "webb" if few else "rademacher"


def resolve(scheme: Choice, problem: Problem) -> tuple[Scheme, Groups, str]:
    """The scheme as the kernels take it, its labels, and its description."""
    rows = problem.data.rows
    n, k = rows.X.shape[-2:]
    if isinstance(scheme, Blocks):
        if rows.frequencies is not None:
            raise ValueError("Blocks need rows in time order, which frequencies do not have.")
        if scheme.length is not None and scheme.length >= n:
            raise ValueError(f"The block length, {scheme.length}, must be below the {n} rows.")
        _check_table(n, k, "rows")
        length = "automatic length" if scheme.length is None else f"length {scheme.length}"
        return (
            blocks.Blocks(n, scheme.length, scheme.kind),
            Groups(),
            f"{scheme.kind} blocks of {length}",
        )
    if isinstance(scheme, str):
        kind = fixed_design.Residual if scheme == "residual" else pairs.Bayesian
        return kind(_row_layout(rows)), Groups(), scheme

    codes, size, count = None, 0, None
    if scheme.clusters is not None:
        codes, size, count = resolve_clusters(problem, scheme.n_clusters)
        _check_table(size, k, "clusters")
    units = "row" if count is None else f"cluster ({count:,})"
    if isinstance(scheme, Wild):
        draws = chosen_draws(scheme.draws, count)
        wild: Scheme = fixed_design.WildCluster(size, draws)
        if codes is None:
            wild = fixed_design.Wild(_row_layout(rows), draws)
        return wild, Groups(codes), f"wild by {units}, {draws.capitalize()} draws"

    layout = (
        _row_layout(rows, scheme.strata is None) if codes is None else Layout(size, size, False)
    )
    if scheme.strata is None:
        return pairs.Pairs(layout), Groups(codes), f"pairs by {units}"
    strata = coded("strata", problem.extras["strata"], n, rows.keep)
    if codes is not None and not _determines(codes, strata.codes, rows.keep):
        raise ValueError("A cluster spans several strata, but each must lie within one.")
    return (
        pairs.Pairs(layout, strata.count),
        Groups(codes, strata.codes),
        f"stratified pairs by {units}",
    )


def resolve_clusters(problem: Problem, bound: int | None) -> tuple[Array, int, int]:
    """The codes of the clusters that are resampled, a bound on them, and their number."""
    rows, covariance = problem.data.rows, problem.method.covariance
    own = problem.extras.get("the scheme's clusters")
    if not isinstance(covariance, Clustered):
        coding = cluster_coding("clusters", own, bound, rows)
        return coding.codes, coding.count, coding.count
    codes, size = rows.labels[0], covariance.sizes[0]
    if own is not None and not is_traced((own, codes)):
        others = cluster_coding("clusters", own, bound, rows).codes
        if not (_determines(codes, others, rows.keep) and _determines(others, codes, rows.keep)):
            raise ValueError("The scheme's clusters and those of cov must be the same.")
    return codes, size, (bound or size) if is_traced(codes) else int(codes.max()) + 1


def _determines(codes: Array, others: Array, keep: Array) -> bool:
    """Whether, within each model, rows with one code have one other code too."""
    if is_traced((codes, others, keep)):
        return True
    codes, others, used = np.broadcast_arrays(codes, others, True if keep is None else keep)
    models = np.arange(codes.size // codes.shape[-1]).reshape(*codes.shape[:-1], 1)
    cells, others = (models * (int(codes.max()) + 1) + codes)[used], others[used]
    seen = np.zeros(cells.max(initial=0) + 1, others.dtype)
    seen[cells] = others
    return bool(np.all(seen[cells] == others))


def _row_layout(rows: Rows, in_order: bool = True) -> Layout:
    n = rows.X.shape[-2]
    if rows.frequencies is None:
        weights = rows.weights
        positive = weights is None or (not is_traced(weights) and np.asarray(weights).min() > 0)
        return Layout(n, n, bool(in_order and positive and rows.keep is None))
    if is_traced(rows.frequencies):
        return Layout(n, None, False, False)
    frequencies = np.nan_to_num(np.asarray(rows.frequencies), posinf=0).clip(0)
    total = int(frequencies.sum(axis=-1, dtype=np.float64).max())
    if total >= 2**31:
        raise ValueError(f"frequencies add up to {total:,}, but at most 2**31 rows can be drawn.")
    return Layout(n, max(total, 1) if total <= _MOST_LISTED_COPIES else None, False, False)


def _check_table(count: int, k: int, units: str) -> None:
    if count * (k + 2) ** 2 > MOST_TABLE_ENTRIES:
        raise ValueError(
            f"This scheme keeps {(k + 2) ** 2:,} sums for each of {count:,} {units}, past the "
            f"limit of {MOST_TABLE_ENTRIES:,} in all."
        )
