"""The `cov` option: what users write, and what it resolves to."""

import abc
import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.backend.placement import fetched, is_traced
from regrax.fit.rows import Rows
from regrax.inference.autocorrelated import Autocorrelated
from regrax.inference.clustered import Clustered, crossings
from regrax.inference.covariance import Covariance, Dependence
from regrax.inference.heteroskedastic import Heteroskedastic
from regrax.inference.panel import Panel
from regrax.inputs import checks
from regrax.inputs.codes import Coding, coded, intersection

# The covariances that users ask for by name.
NAMED: dict[str, Covariance | None] = {
    "classical": None,
    "HC0": Heteroskedastic("HC0"),
    "HC1": Heteroskedastic("HC1"),
    "HC2": Heteroskedastic("HC2"),
    "HC3": Heteroskedastic("HC3"),
}
_MOST_ADJUSTMENT_ENTRIES, _MOST_PANEL_ENTRIES = 1 << 26, 1 << 27
_WAYS = ("clusters", "second clusters", "third clusters", "fourth clusters")


class Resolved(NamedTuple):
    covariance: Covariance | None
    codes: tuple[Array, ...] | None
    description: str


class CovarianceOption(abc.ABC):
    """What users pass as `cov`, if it is more than a name."""

    @property
    def dependence(self) -> Dependence:
        return Dependence.NONE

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
        raise ValueError(
            f"{error} It can also be rx.Cluster(ids), rx.NeweyWest() or rx.DriscollKraay()."
        ) from None


@dataclass(frozen=True, eq=False)
class Cluster(CovarianceOption):
    """Errors may be correlated within clusters: V = B (Σ s_g s_g') B, with cluster scores s_g.

    Args:
        ids: Labels of any type and order, of shape (..., n), or a column name. A tuple of two
            gives two-way clusters, V = V_a + V_b - V_ab, and one of three or four goes on so.
        kind: "CR0" has no correction. "CR1" multiplies by G/(G - 1) · (n - 1)/(n - rank). "CR2"
            is Bell and McCaffrey's, with Satterthwaite degrees of freedom. "CR3" is the
            leave-one-cluster-out jackknife. Several ways take "CR0" or "CR1".
        n_clusters: The number of clusters, or one for each way. Needed only for traced `ids`.

    >>> import regrax as rx
    >>> cov = rx.Cluster(["a", "a", "b", "b", "c", "c"])
    >>> rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], cov=cov).se.round(3)
    array([0.488, 0.114])
    """

    ids: Any
    kind: str = "CR1"
    n_clusters: int | tuple[int, ...] | None = None

    @property
    def dependence(self) -> Dependence:
        return Dependence.CLUSTERS

    def __post_init__(self) -> None:
        kind = checks.choice("kind", self.kind, ("CR0", "CR1", "CR2", "CR3"))
        object.__setattr__(self, "kind", kind)
        if len(self.ways) > len(_WAYS):
            raise ValueError(f"Clusters can go up to four ways, not {len(self.ways)}.")
        if len(self.ways) > 1 and kind in ("CR2", "CR3"):
            raise ValueError(f'Clusters of several ways take kind="CR0" or "CR1", not {kind!r}.')

    @property
    def ways(self) -> tuple[Any, ...]:
        ids = self.ids
        if isinstance(ids, tuple) and ids:
            are_names = len(ids) <= len(_WAYS) and all(isinstance(x, str) for x in ids)
            if (
                len(ids) <= 2
                or (are_names and len(set(ids)) == len(ids))
                or any(map(np.ndim, ids[:4]))
            ):
                return ids
        return (ids,)

    def columns(self) -> dict[str, Any]:
        return dict(zip(_WAYS, self.ways, strict=False))

    def resolve(self, columns: dict[str, Any], rows: Rows, p: int) -> Resolved:
        return _clustered(self, columns, rows, p)


@dataclass(frozen=True)
class NeweyWest(CovarianceOption):
    """Errors may be autocorrelated: V = B (Σ_l (1 - |l|/(lags + 1)) Σ_t s_t s_{t-l}') B.

    Args:
        lags: The longest lag that counts. The default is floor(4 (n/100)^(2/9)), where
            with a `time` n counts the periods.
        unit: For a panel: labels, (n,), or a column name. Only a unit's own rows are correlated.
        time: Likewise, each row's period, so that the rows may be in any order. Periods are
            neighbours if no other lies between them.

    >>> import regrax as rx
    >>> rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], cov=rx.NeweyWest(1)).se.round(3)
    array([0.294, 0.117])
    """

    lags: int | None = None
    _: KW_ONLY
    unit: Any = None
    time: Any = None

    @property
    def dependence(self) -> Dependence:
        return Dependence.TIME if self.time is None else Dependence.PANEL

    def columns(self) -> dict[str, Any]:
        return {name: x for name, x in (("unit", self.unit), ("time", self.time)) if x is not None}

    def __post_init__(self) -> None:
        if self.unit is not None and self.time is None:
            raise TypeError("With unit=, NeweyWest needs time= too.")
        if self.lags is not None:
            object.__setattr__(self, "lags", checks.whole("lags", self.lags, 0))

    def resolve(self, columns: dict[str, Any], rows: Rows, p: int) -> Resolved:
        if rows.frequencies is not None:
            raise ValueError("NeweyWest needs rows in time order, which frequencies do not have.")
        lags = "automatic" if self.lags is None else self.lags
        if self.time is not None:
            return _panel(self.lags, columns, rows, p, "Panel Newey-West", False)
        return Resolved(
            Autocorrelated(self.lags, rows.X.shape[-2]), None, f"Newey-West, {lags} lags"
        )


@dataclass(frozen=True, eq=False)
class DriscollKraay(CovarianceOption):
    """Errors may be correlated across units and over time: Newey-West on each period's total score.

    Tests have T - 1 degrees of freedom, for T periods.

    Args:
        lags: The longest lag that counts. The default is floor(4 (T/100)^(2/9)).
        time: Each row's period, (n,), or a column name. The rows may be in any order.

    >>> import regrax as rx
    >>> cov = rx.DriscollKraay(1, time=[1, 2, 3, 1, 2, 3])
    >>> print(rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], cov=cov).df_t)
    2.0
    """

    lags: int | None = None
    _: KW_ONLY
    time: Any

    def __post_init__(self) -> None:
        if self.time is None:
            raise TypeError("DriscollKraay needs time=, each row's period.")
        if self.lags is not None:
            object.__setattr__(self, "lags", checks.whole("lags", self.lags, 0))

    @property
    def dependence(self) -> Dependence:
        return Dependence.PANEL

    def columns(self) -> dict[str, Any]:
        return {"time": self.time}

    def resolve(self, columns: dict[str, Any], rows: Rows, p: int) -> Resolved:
        return _panel(self.lags, columns, rows, p, "Driscoll-Kraay", True)


def _panel(
    lags: int | None, columns: dict[str, Any], rows: Rows, p: int, title: str, counts_periods: bool
) -> Resolved:
    times = columns["time"]
    if is_traced((times, columns.get("unit"))):
        raise TypeError("unit and time fix shapes, so they cannot be traced. Close over them.")
    time = coded("time", times, keep=rows.keep)
    unit = coded("unit", columns.get("unit", np.zeros(times.shape[-1], int)), keep=rows.keep)
    if time.count < 2:
        raise ValueError("time has a single period, but 2 are needed.")
    if unit.count * time.count * p > _MOST_PANEL_ENTRIES:
        raise ValueError(
            f"{title} keeps {p} sums for each of {unit.count:,} units in each of {time.count:,} "
            f"periods, past the limit of {_MOST_PANEL_ENTRIES:,}. Cluster by unit instead."
        )
    description = f"{title}, {'automatic' if lags is None else lags} lags"
    return Resolved(
        Panel(lags, unit.count, time.count, counts_periods), (unit.codes, time.codes), description
    )


def require_room(covariance: Clustered, p: int) -> None:
    # The sizes have up to a quarter to spare.
    if covariance.needs_grams and covariance.sizes[0] * p * p > _MOST_ADJUSTMENT_ENTRIES * 1.25:
        raise ValueError(
            f"{covariance.kind} keeps a {p} x {p} matrix for each of about {covariance.sizes[0]:,} "
            f'clusters, past the limit of {_MOST_ADJUSTMENT_ENTRIES:,} entries. Use kind="CR1".'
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
    codings = [
        functools.reduce(intersection, (codings[j] for j in x)) for x in crossings(len(ways))
    ]
    # A traced code past the declared number has to show as out of range.
    sizes = tuple(x.count if is_traced(x.codes) else room_for(x.count) for x in codings)
    covariance = Clustered(cov.kind, sizes)
    require_room(covariance, p)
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
