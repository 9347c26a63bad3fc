"""The `cov` option: what users write, and what it resolves to."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.backend.placement import fetched, is_traced
from regrax.fit.rows import Rows
from regrax.inference.autocorrelated import Autocorrelated
from regrax.inference.clustered import Clustered
from regrax.inference.covariance import Covariance, Dependence
from regrax.inference.heteroskedastic import Heteroskedastic
from regrax.inputs import checks
from regrax.inputs.codes import Coding, coded, intersection, is_nested

# The covariances that users ask for by name.
NAMED: dict[str, Covariance | None] = {
    "classical": None,
    "HC0": Heteroskedastic("HC0"),
    "HC1": Heteroskedastic("HC1"),
    "HC2": Heteroskedastic("HC2"),
    "HC3": Heteroskedastic("HC3"),
}
_MOST_ADJUSTMENT_ENTRIES = 1 << 26


class Resolved(NamedTuple):
    covariance: Covariance | None
    codes: tuple[Array, ...] | None
    description: str


class CovarianceOption(abc.ABC):
    """What users pass as `cov`, if it is more than a name."""

    dependence: ClassVar[Dependence] = Dependence.NONE

    def columns(self) -> dict[str, Any]:
        """The per-row labels that it brings, under the names that messages use."""
        return {}

    @abc.abstractmethod
    def resolve(self, columns: dict[str, Any], rows: Rows, p: int) -> Resolved:
        """`columns` holds those labels as arrays, and p counts the coefficients."""


@dataclass(frozen=True)
class _Named(CovarianceOption):
    name: str

    def resolve(self, columns: dict[str, Any], rows: Rows, p: int) -> Resolved:
        return Resolved(NAMED[self.name], None, self.name)


def option_of(cov: Any) -> CovarianceOption:
    if isinstance(cov, CovarianceOption):
        return cov
    try:
        return _Named(checks.choice("cov", cov, tuple(NAMED)))
    except ValueError as error:
        raise ValueError(f"{error} It can also be rx.Cluster(ids) or rx.NeweyWest(lags).") from None


@dataclass(frozen=True, eq=False)
class Cluster(CovarianceOption):
    """Errors may be correlated within clusters: V = B (Σ s_g s_g') B, with cluster scores s_g.

    Args:
        ids: Labels of any type and order, of shape (..., n), or a column name. A tuple of two
            gives two-way clusters, V = V_a + V_b - V_ab.
        kind: "CR0" has no correction. "CR1" multiplies by G/(G - 1) · (n - 1)/(n - rank). "CR2"
            is Bell and McCaffrey's, with Satterthwaite degrees of freedom. "CR3" is the
            leave-one-cluster-out jackknife. Two-way clusters take "CR0" or "CR1".
        n_clusters: The number of clusters, or a pair of them. Needed only for traced `ids`.

    >>> import regrax as rx
    >>> cov = rx.Cluster(["a", "a", "b", "b", "c", "c"])
    >>> rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], cov=cov).se.round(3)
    array([0.488, 0.114])
    """

    ids: Any
    kind: str = "CR1"
    n_clusters: int | tuple[int, int] | None = None
    dependence = Dependence.CLUSTERS

    def __post_init__(self) -> None:
        kind = checks.choice("kind", self.kind, ("CR0", "CR1", "CR2", "CR3"))
        object.__setattr__(self, "kind", kind)
        if len(self.ways) > 2:
            raise ValueError(f"Clusters can go one or two ways, not {len(self.ways)}.")
        if len(self.ways) == 2 and kind in ("CR2", "CR3"):
            raise ValueError(f'Two-way clusters take kind="CR0" or "CR1", not {kind!r}.')

    @property
    def ways(self) -> tuple[Any, ...]:
        ids = self.ids
        if isinstance(ids, tuple) and ids and (len(ids) <= 2 or is_nested(ids)):
            return ids
        return (ids,)

    def columns(self) -> dict[str, Any]:
        return dict(zip(("clusters", "second clusters"), self.ways, strict=False))

    def resolve(self, columns: dict[str, Any], rows: Rows, p: int) -> Resolved:
        return _clustered(self, columns, rows, p)


@dataclass(frozen=True)
class NeweyWest(CovarianceOption):
    """Errors may be autocorrelated: V = B (Σ_l (1 - |l|/(lags + 1)) Σ_t s_t s_{t-l}') B.

    Args:
        lags: The longest lag that counts. The default is floor(4 (n/100)^(2/9)).

    >>> import regrax as rx
    >>> rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], cov=rx.NeweyWest(1)).se.round(3)
    array([0.294, 0.117])
    """

    lags: int | None = None
    dependence = Dependence.TIME

    def __post_init__(self) -> None:
        if self.lags is not None:
            object.__setattr__(self, "lags", checks.whole("lags", self.lags, 0))

    def resolve(self, columns: dict[str, Any], rows: Rows, p: int) -> Resolved:
        if rows.frequencies is not None:
            raise ValueError("NeweyWest needs rows in time order, which frequencies do not have.")
        lags = "automatic" if self.lags is None else self.lags
        return Resolved(
            Autocorrelated(self.lags, rows.X.shape[-2]), None, f"Newey-West, {lags} lags"
        )


def _clustered(cov: Cluster, columns: dict[str, Any], rows: Rows, p: int) -> Resolved:
    names = list(cov.columns())
    bounds = cov.n_clusters if isinstance(cov.n_clusters, tuple) else (cov.n_clusters,) * len(names)
    if len(bounds) != len(names):
        raise ValueError(
            f"n_clusters needs one number for each of {len(names)} ways of clustering."
        )
    ways = [_counted_coding(n, columns[n], b, rows) for n, b in zip(names, bounds, strict=True)]
    codings, counts = [way[0] for way in ways], " and ".join(f"{way[1]:,}" for way in ways)
    if len(codings) == 2:
        codings.append(intersection(*codings))
    # A traced code past the declared number has to show as out of range.
    sizes = tuple(x.count if is_traced(x.codes) else room_for(x.count) for x in codings)
    covariance = Clustered(cov.kind, sizes)
    if covariance.needs_grams and codings[0].count * p * p > _MOST_ADJUSTMENT_ENTRIES:
        raise ValueError(
            f"{cov.kind} keeps a {p} x {p} matrix for each of {counts} clusters, past the limit "
            f'of {_MOST_ADJUSTMENT_ENTRIES:,} entries. Use kind="CR1".'
        )
    return Resolved(covariance, tuple(c.codes for c in codings), f"{cov.kind}, {counts} clusters")


def room_for(count: int) -> int:
    """Spare clusters are empty, and let similar counts share compiled code."""
    grain = 1 << max(count.bit_length() - 3, 3)
    return -(-count // grain) * grain


def cluster_coding(name: str, ids: Any, bound: int | None, rows: Rows) -> Coding:
    return _counted_coding(name, ids, bound, rows)[0]


def _counted_coding(name: str, ids: Any, bound: int | None, rows: Rows) -> tuple[Coding, int]:
    """Also the clusters that have rows left, where that is known and the same for all models."""
    if is_traced(ids) and bound is None:
        raise ValueError(f"Traced {name} need their number: pass n_clusters as well.")
    bound = None if bound is None else checks.whole("n_clusters", bound)
    coding = coded(name, ids, bound, rows.keep)
    count = coding.count
    masks = [x for x in (rows.keep, rows.weights, rows.frequencies) if x is not None]
    if masks and not is_traced((ids, masks)) and all(x.ndim == 1 for x in (ids, *masks)):
        used = np.logical_and.reduce([fetched(mask) != 0 for mask in masks])
        if used.any() and not used.all():
            count = int(np.count_nonzero(np.bincount(coding.codes[used])))
    if count < 2:
        raise ValueError(f"{name} has a single cluster with rows that count, but 2 are needed.")
    return coding, count
