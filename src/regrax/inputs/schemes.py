"""The `scheme` and `interval` options: what users write, and what it resolves to."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from regrax.backend.arrays import Array, where
from regrax.backend.placement import fetched, is_traced
from regrax.fit.rows import Rows
from regrax.inference.covariance import Dependence
from regrax.inputs import checks
from regrax.inputs.codes import coded, determines
from regrax.inputs.covariances import Cluster, NeweyWest, cluster_coding, option_of, room_for
from regrax.inputs.problem import Problem
from regrax.resampling import blocks, fixed_design, intervals, multipliers, pairs
from regrax.resampling.scheme import Groups, Scheme
from regrax.resampling.slots import Layout
from regrax.runtime.sharding import on_shards

# Clusters and blocks keep a table of sums, with (k + 2)² entries for each cluster or row.
MOST_TABLE_ENTRIES = 1 << 28
# Up to here the copies that frequencies stand for are listed; beyond it they are searched for.
_MOST_LISTED_COPIES = 1 << 24
FEWEST_CLUSTERS_FOR_RADEMACHER = 13
OWN_CLUSTERS = "the scheme's clusters"


class Resolved(NamedTuple):
    scheme: Scheme
    groups: Groups
    description: str


class SchemeOption(abc.ABC):
    """What users pass as `scheme`, or what its name stands for."""

    # Whether rows or clusters are drawn independently, as BCa's jackknife assumes.
    has_jackknife: ClassVar[bool] = False

    @property
    def dependence(self) -> Dependence:
        """What it respects, which must cover what `cov` declares."""
        return Dependence.NONE

    @property
    def is_posterior(self) -> bool:
        return False

    def columns(self) -> dict[str, Any]:
        """The per-row labels that it brings, under the names that messages use."""
        return {}

    def studentizing_cov(self) -> Any:
        """The covariance that allows for what the scheme allows for."""
        return "classical"

    @abc.abstractmethod
    def resolve(self, problem: Problem) -> Resolved: ...


@dataclass(frozen=True)
class ByRow(SchemeOption):
    """A scheme that has no options, and is made from the layout of the rows alone."""

    description: str
    scheme: type[Any]
    posterior: bool = False

    @property
    def is_posterior(self) -> bool:
        return self.posterior

    def resolve(self, problem: Problem) -> Resolved:
        return Resolved(self.scheme(_row_layout(problem.data.rows)), Groups(), self.description)


class _ByRowOrCluster(SchemeOption):
    clusters: Any
    n_clusters: int | None

    @property
    def dependence(self) -> Dependence:
        return Dependence.NONE if self.clusters is None else Dependence.CLUSTERS

    def columns(self) -> dict[str, Any]:
        return {OWN_CLUSTERS: self.clusters}

    def studentizing_cov(self) -> Any:
        return "HC3" if self.clusters is None else Cluster(self.clusters, "CR1", self.n_clusters)

    def _units(self, problem: Problem) -> tuple["Clusters | None", str]:
        if self.clusters is None:
            return None, "row"
        found = resolve_clusters(problem, self.n_clusters)
        _check_table(found.size, problem.data.rows.X.shape[-1], "clusters")
        return found, f"cluster ({found.number:,})"


@dataclass(frozen=True, eq=False)
class Pairs(_ByRowOrCluster):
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
    has_jackknife = True

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"strata": self.strata}

    def resolve(self, problem: Problem) -> Resolved:
        rows, (clusters, units) = problem.data.rows, self._units(problem)
        if clusters is None:
            codes, layout = None, _row_layout(rows, self.strata is None)
        else:
            codes, layout = clusters.codes, Layout(clusters.size, clusters.size, False)
        if self.strata is None:
            return Resolved(pairs.Pairs(layout), Groups(codes), f"pairs by {units}")
        strata = coded("strata", problem.extras["strata"], rows.X.shape[-2], rows.keep)
        if codes is not None:
            nested = on_shards(determines, codes, layout.size, strata.codes, _used(rows))
            codes = _only_if(
                nested, codes, "A cluster spans several strata, but each must lie within one."
            )
        scheme = pairs.Pairs(layout, strata.count)
        return Resolved(scheme, Groups(codes, strata.codes), f"stratified pairs by {units}")


@dataclass(frozen=True, eq=False)
class Wild(_ByRowOrCluster):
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

    def resolve(self, problem: Problem) -> Resolved:
        clusters, units = self._units(problem)
        draws = chosen_draws(self.draws, None if clusters is None else clusters.number)
        description = f"wild by {units}, {draws.capitalize()} draws"
        if clusters is None:
            return Resolved(
                fixed_design.Wild(_row_layout(problem.data.rows), draws), Groups(), description
            )
        return Resolved(
            fixed_design.WildCluster(clusters.size, draws), Groups(clusters.codes), description
        )


@dataclass(frozen=True)
class Blocks(SchemeOption):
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

    @property
    def dependence(self) -> Dependence:
        return Dependence.TIME

    def studentizing_cov(self) -> Any:
        return NeweyWest(None if self.length is None else self.length - 1)

    def resolve(self, problem: Problem) -> Resolved:
        n, k = problem.data.rows.X.shape[-2:]
        if problem.data.rows.frequencies is not None:
            raise ValueError("Blocks need rows in time order, which frequencies do not have.")
        problem.require_time_order("A block bootstrap")
        if self.length is not None and self.length >= n:
            raise ValueError(f"The block length, {self.length}, must be below the {n} rows.")
        _check_table(n, k, "rows")
        length = "automatic length" if self.length is None else f"length {self.length}"
        scheme = blocks.Blocks(n, self.length, self.kind)
        return Resolved(scheme, Groups(), f"{self.kind} blocks of {length}")


# The schemes that users ask for by name.
NAMED: dict[str, SchemeOption] = {
    "pairs": Pairs(),
    "residual": ByRow("residual", fixed_design.Residual),
    "wild": Wild(),
    "bayesian": ByRow("bayesian", pairs.Bayesian, posterior=True),
}
_REMEDIES = {
    Dependence.CLUSTERS: "rx.Pairs(clusters) or rx.Wild(clusters)",
    Dependence.TIME: "rx.Blocks()",
}


def chosen_scheme(scheme: Any, cov: Any) -> SchemeOption:
    """The scheme, which follows `cov` by default and must respect the dependence it declares."""
    cov = option_of("classical" if cov is None else cov)
    labellings = list(cov.columns().values())
    if cov.dependence is Dependence.PANEL:
        raise ValueError(
            "No resampling scheme respects a panel's periods. Cluster by unit instead."
        )
    if len(labellings) > 1:
        raise ValueError("No resampling scheme respects two-way clusters. Cluster one way.")
    if scheme is None:
        if cov.dependence is Dependence.TIME:
            return Blocks()
        bound = getattr(cov, "n_clusters", None)
        bound = bound[0] if isinstance(bound, tuple) else bound
        return Pairs(labellings[0], n_clusters=bound) if labellings else Pairs()
    if not isinstance(scheme, SchemeOption):
        try:
            scheme = NAMED[checks.choice("scheme", scheme, tuple(NAMED))]
        except ValueError as error:
            raise ValueError(f"{error} It can also be rx.Pairs, rx.Wild or rx.Blocks.") from None
    if cov.dependence not in (Dependence.NONE, scheme.dependence):
        raise ValueError(
            f"This scheme ignores the {cov.dependence.value} that cov declares. Leave scheme "
            f"out, or pass {_REMEDIES[cov.dependence]}."
        )
    return scheme


def chosen_interval(interval: Any, scheme: SchemeOption, has_statistic: bool) -> str:
    """The defaults are those with the best coverage in the study that the manual reports."""
    if interval is None:
        if scheme.is_posterior:
            return "percentile"
        if not has_statistic:
            return "studentized"
        return "bca" if scheme.has_jackknife else "percentile"
    interval = checks.choice("interval", interval, intervals.KINDS)
    if scheme.is_posterior and interval not in ("percentile", "normal"):
        raise ValueError(
            f"Bayesian resamples are a posterior, for which a {interval} interval has no meaning. "
            'Use "percentile" or "normal".'
        )
    if interval == "bca" and not scheme.has_jackknife:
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


def scheme_columns(scheme: SchemeOption, cov: Any) -> dict[str, Any]:
    """The per-row labels that the scheme adds to those of `cov`."""
    columns = scheme.columns()
    if any(labels is columns.get(OWN_CLUSTERS) for labels in option_of(cov).columns().values()):
        del columns[OWN_CLUSTERS]
    return columns


def chosen_draws(draws: Any, n_clusters: int | None) -> str:
    if draws is not None:
        return checks.choice("draws", draws, multipliers.KINDS)
    few = n_clusters is not None and n_clusters < FEWEST_CLUSTERS_FOR_RADEMACHER
    return "webb" if few else "rademacher"


class Clusters(NamedTuple):
    """The clusters that are resampled."""

    codes: Array
    # A bound on the codes, and the number of clusters or, if they are traced, its bound.
    size: int
    number: int


def resolve_clusters(problem: Problem, bound: int | None) -> Clusters:
    rows, covariance = problem.data.rows, problem.method.covariance
    own = problem.extras.get(OWN_CLUSTERS)
    if covariance is None or covariance.dependence is not Dependence.CLUSTERS:
        codes, number, _ = cluster_coding("clusters", own, bound, rows)
        size = number if is_traced(codes) else room_for(number)
        return Clusters(where(codes < size, codes, -1), size, number)
    codes, size = rows.labels[0], covariance.units()
    number = (bound or size) if is_traced(codes) else int(codes.max()) + 1
    if own is not None:
        others, count, _ = cluster_coding("clusters", own, bound or number, rows)
        same = on_shards(determines, codes, size, others, _used(rows))
        same = same & on_shards(determines, others, max(count, size), codes, _used(rows))
        codes = _only_if(same, codes, "The scheme's clusters and those of cov must be the same.")
    return Clusters(where(codes < size, codes, -1), size, number)


def _used(rows: Rows) -> Array:
    return np.True_ if rows.keep is None else rows.keep


def _only_if(valid: Array, codes: Array, message: str) -> Array:
    """Under a trace there is no raising, so a model that is not `valid` gets invalid codes."""
    if is_traced(valid):
        return where(valid[..., None], codes, -1)
    if not fetched(valid).all():
        raise ValueError(message)
    return codes


def _row_layout(rows: Rows, in_order: bool = True) -> Layout:
    n = rows.X.shape[-2]
    if rows.frequencies is None:
        weights = rows.weights
        positive = weights is None or (not is_traced(weights) and fetched(weights).min() > 0)
        return Layout(n, n, bool(in_order and positive and rows.keep is None))
    if is_traced(rows.frequencies):
        return Layout(n, None, False, False)
    frequencies = np.nan_to_num(fetched(rows.frequencies), posinf=0).clip(0)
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
