"""What every resampling scheme provides, and the parts that several share."""

from typing import NamedTuple, Protocol

import jax.numpy as jnp

from regrax.core.arrays import Array, Tree
from regrax.core.chunking import Work, sum_chunks
from regrax.core.contrasts import Robust
from regrax.core.rows import Rows
from regrax.inference.clustered import Clustered, ClusterSums, grams_by_cluster
from regrax.inference.heteroskedastic import Heteroskedastic
from regrax.inference.scores import Covariance, Scores
from regrax.many.paired import Rebased
from regrax.resampling.sample import Refit, Sample


class Groups(NamedTuple):
    """The codes that a scheme resamples by: (n,) or None."""

    clusters: Array = None
    strata: Array = None


class Resampled(NamedTuple):
    """A resample written out as rows, for the rare one that has to be fitted from them."""

    rows: Rows
    covariance: Covariance | None
    # How many separate copies of each cluster the rows hold, or None.
    copies: Array = None
    # Whether the frequencies are fractions, which add up to the observations of the sample.
    fractional: bool = False


class Scheme(Protocol):
    """A compile-time constant. A `plan` is all that its draws depend on, apart from the key."""

    @property
    def can_lose_rank(self) -> bool: ...

    def plan(self, sample: Sample, groups: Groups) -> Tree: ...

    def tables(self, sample: Sample, plan: Tree, covariance: Covariance | None) -> Tree:
        """What is worked out once for all resamples."""

    def draws(self, plan: Tree, key: Array, index: Array, real: Tree) -> Array:
        """The random draws of one resample, row by row, as users are shown them."""

    def resample(
        self,
        sample: Sample,
        plan: Tree,
        tables: Tree,
        key: Array,
        index: Array,
        covariance: Covariance | None,
    ) -> tuple[Refit, Robust | None]: ...

    def written_out(
        self,
        rows: Rows,
        plan: Tree,
        key: Array,
        index: Array,
        covariance: Covariance | None,
        real: Tree,
    ) -> Resampled | None:
        """None for a scheme that keeps X fixed, and so cannot lose rank."""

    def width(self, n: int) -> int:
        """How many numbers one resample holds at a time."""


def row_robust(
    covariance: Covariance | None,
    refit: Refit,
    sample: Sample,
    stored: Array,
    residuals: Array,
    counts: Array,
) -> Robust | None:
    """A resample's heteroskedastic covariance. `stored` are the outer products of the basis."""
    if covariance is None:
        return None
    assert isinstance(covariance, Heteroskedastic)
    basis = Rebased(sample.joint[:-1], stored, refit.change)
    scores = Scores(basis, residuals, 1.0, counts.astype(residuals.dtype), sample.error)
    return covariance.finish(covariance.sums(scores), refit.summary)


def cluster_robust(
    covariance: Clustered, refit: Refit, sample: Sample, scores: Array, grams: Array, copies: Array
) -> Robust:
    """A resample's clustered covariance, from sums per cluster in the sample's basis."""
    grams = grams[:, :-1, :-1] if covariance.needs_grams else None
    if refit.change is not None:
        scores = scores @ refit.change
        grams = None if grams is None else refit.change.T @ grams @ refit.change
    sums = ClusterSums(scores, grams, copies.astype(scores.dtype))
    return covariance.from_sums([sums], refit.summary, sample.error)


def cluster_grams(sample: Sample, codes: Array, size: int) -> Array:
    """(size, p + 1, p + 1): each cluster's share of the Gram matrix of `sample.joint`."""
    m, n = sample.joint.shape
    work = Work(n, m * m * sample.joint.dtype.itemsize, efficient_step=size)
    return sum_chunks(
        _tile_grams, work, (sample.joint.T, sample.counts, codes), jnp.zeros((size, 0))
    )


def _tile_grams(fresh: Array, tile: tuple[Array, Array, Array], clusters: Array) -> Array:
    rows, counts, codes = tile
    counts = counts if fresh is None else jnp.where(fresh, counts, 0)
    return grams_by_cluster(rows, counts, codes, len(clusters))
