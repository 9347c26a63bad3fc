"""What every resampling scheme provides, and the parts that several share."""

import abc
from typing import Any, ClassVar, NamedTuple

from regrax.backend.arrays import Array, Constant, Tree, where
from regrax.fit.rows import Rows
from regrax.inference.clustered import ClusterSums, grams_by_cluster
from regrax.inference.covariance import Covariance
from regrax.resampling.sample import Refit, Sample
from regrax.runtime.reducing import sum_chunks
from regrax.runtime.work import Work


class Groups(NamedTuple):
    """The codes that a scheme resamples by: (n,) or None. A negative cluster is invalid."""

    clusters: Array = None
    strata: Array = None


class Resample(NamedTuple):
    """A resample's fit, and its scores by unit. The compiler drops those that are not read."""

    refit: Refit
    # For each row of the sample: √w times its residual here, and how often it occurs.
    residuals: Array
    counts: Array
    # In the sample's basis, if the scheme draws clusters or blocks.
    clusters: ClusterSums | None = None


class WrittenOut(NamedTuple):
    """A resample as rows, for the rare one that has to be fitted from them."""

    rows: Rows
    # How many separate copies of each cluster the rows hold, or None.
    copies: Array = None
    # Whether the frequencies are fractions, which add up to the observations of the sample.
    fractional: bool = False


class Scheme(abc.ABC):
    """A compile-time constant. A `plan` is all that its draws depend on, apart from the key."""

    # A scheme that can lose rank also says how a resample is `written_out`.
    can_lose_rank: ClassVar[bool] = False
    # Whether its `draws` are whole numbers of copies of the rows.
    draws_counts: ClassVar[bool] = False

    @abc.abstractmethod
    def plan(self, sample: Sample, groups: Groups) -> Tree: ...

    @abc.abstractmethod
    def tables(self, sample: Sample, plan: Tree) -> Tree:
        """What is worked out once for all resamples."""

    @abc.abstractmethod
    def draws(self, plan: Tree, key: Array, index: Array, real: Any) -> Array:
        """The random draws of one resample, row by row, as users are shown them."""

    @abc.abstractmethod
    def resample(
        self, sample: Sample, plan: Tree, tables: Tree, key: Array, index: Array
    ) -> Resample: ...

    def written_out(
        self, rows: Rows, plan: Tree, key: Array, index: Array, real: Any
    ) -> WrittenOut:
        raise TypeError(f"{type(self).__name__} keeps X as it is, so it needs no refit.")

    def padded(self, plan: Tree, n: int) -> tuple["Scheme", Tree] | None:
        """A scheme and plan that draw the same on n rows, of which the spare ones are absent.

        Without them, each number of rows is compiled apart.
        """
        return None

    def covariance_within(self, covariance: Covariance) -> Covariance:
        """The covariance that is to a resample what `covariance` is to the sample."""
        return covariance

    def width(self, n: int, p: int) -> int:
        """How many numbers one resample holds at a time."""
        return n

    def scores_width(self, n: int, p: int) -> int:
        """The same, while it finds the scores of its clusters."""
        return 0


def cluster_grams(sample: Sample, codes: Array, size: int) -> Array:
    """(size, p + 1, p + 1): each cluster's share of the Gram matrix of `sample.joint`."""
    m, n = sample.joint.shape
    work = Work(n, m * m * sample.joint.dtype.itemsize, efficient_step=size, portable=True)
    return sum_chunks(_chunk_grams, work, (sample.joint.T, sample.counts, codes), Constant(size))


def _chunk_grams(fresh: Array, chunk: tuple[Array, Array, Array], size: Constant) -> Array:
    rows, counts, codes = chunk
    counts = counts if fresh is None else where(fresh, counts, 0)
    return grams_by_cluster(rows, counts, codes, size.value)
