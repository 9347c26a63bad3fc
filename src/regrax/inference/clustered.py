"""Cluster-robust covariances, from p x p sums per cluster: never a matrix of rows by rows."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from regrax.core.arrays import Array, divide, epsilon, split_length, static
from regrax.core.chunking import Work, sum_chunks
from regrax.core.contrasts import Robust
from regrax.core.elimination import eliminate
from regrax.core.rows import Rows, sum_rows
from regrax.core.staging import Kernel, when
from regrax.core.statistics import Summary
from regrax.core.status import Status, flag
from regrax.inference.scores import Fitted, as_robust, leverage_margin, residual_df

# Enough for the smallest eigenvalue that `leverage_margin` lets through.
_MOST_ROOT_STEPS = 40
# From this many columns, and rows a cluster, sorting rows for matrix products pays.
_FEWEST_TILED_COLUMNS, _FEWEST_TILED_ROWS = 16, 4


class ClusterSums(NamedTuple):
    """For each cluster: its score, its block Q'Q of the Gram matrix, and how often it occurs."""

    scores: Array
    grams: Array
    copies: Array


@static
class Clustered:
    """`sizes` bounds the codes of each labelling: one, or two and then their intersection."""

    kind: str
    sizes: tuple[int, ...]

    @property
    def needs_grams(self) -> bool:
        return self.kind in ("CR2", "CR3")

    def robust(
        self, rows: Rows, fitted: Fitted, summary: Summary, copies: Array = None
    ) -> tuple[Robust, Array]:
        """With `copies`, each cluster's rows are that many separate clusters laid together."""
        sums, strays = sum_rows(_cluster_sums, rows, fitted, self, min_step=2 * max(self.sizes))
        return _from_totals(self, sums, strays, copies, summary, fitted.error)

    def from_sums(self, ways: list[ClusterSums], summary: Summary, error: Array = None) -> Robust:
        counts = [jnp.sum(way.copies) for way in ways]
        df = jnp.min(jnp.stack(counts[:2])) - 1
        if not self.needs_grams:
            meats = [(way.scores.T * way.copies) @ way.scores for way in ways]
            if self.kind == "CR1":
                factor = divide((summary.nobs - 1).astype(df.dtype), residual_df(summary))
                meats = [m * divide(g, g - 1) * factor for m, g in zip(meats, counts, strict=True)]
            meat = meats[0] if len(ways) == 1 else meats[0] + meats[1] - meats[2]
            return as_robust(jnp.where(df > 0, meat, 0), None, df, df, summary)

        size, p = ways[0].scores.shape
        contrasts = None
        if self.kind == "CR2":
            contrasts = split_length(summary.geometry.coefficient_coordinates())[0]
        work = Work(size, 4 * p * p * df.dtype.itemsize)
        meat, blind, moments = sum_chunks(_adjusted_sums, work, ways[0], contrasts, error)
        if self.kind == "CR3":
            return as_robust(meat * divide(df, df + 1), blind, df, df, summary)
        mean, diagonal, spillover = moments
        satterthwaite = divide(mean * mean, diagonal + jnp.sum(spillover**2, axis=(1, 2)))
        return as_robust(meat, blind, jnp.where(satterthwaite > 0, satterthwaite, df), df, summary)


def _cluster_sums(rows: Rows, fitted: Fitted, covariance: Clustered) -> tuple[list[Array], Array]:
    scores = fitted.scores(rows)
    totals = jnp.concatenate([scores.row_totals(), scores.counts[None]]).T
    ways = list(zip(rows.labels, covariance.sizes, strict=True))
    sums = [[jax.ops.segment_sum(totals, codes, size)] for codes, size in ways]
    if covariance.needs_grams:
        mass = scores.counts * scores.weights
        sums[0].append(grams_by_cluster(scores.basis.values.T, mass, *ways[0]))
    strays = sum(jnp.sum(((codes < 0) | (codes >= size)) * scores.counts) for codes, size in ways)
    return sums, strays


def grams_by_cluster(values: Array, weights: Array, codes: Array, size: int) -> Array:
    """(size, p, p): each cluster's weighted sum of the outer products of (n, p) rows."""
    n, p = values.shape
    if p < _FEWEST_TILED_COLUMNS or n < _FEWEST_TILED_ROWS * size:
        outer = (values * weights[:, None])[:, :, None] * values[:, None, :]
        return jax.ops.segment_sum(outer, codes, size)
    owners, members, filled = _tiles(jnp.clip(codes, 0, size - 1), size, n // size)
    tiles, weights = values[members], jnp.where(filled, weights[members], 0)
    grams = jnp.einsum("tri,trj->tij", tiles * weights[..., None], tiles)
    return jax.ops.segment_sum(grams, owners, size)


def _tiles(codes: Array, size: int, height: int) -> tuple[Array, Array, Array]:
    """Rows dealt into tiles of one cluster each: its code, its rows, and the filled places."""
    lengths = jnp.bincount(codes, length=size)
    counts = -(-lengths // height)
    tiles = jnp.arange(len(codes) // height + size)
    owners = jnp.repeat(jnp.arange(size), counts, total_repeat_length=len(tiles))
    first_tiles, first_rows = ((jnp.cumsum(x) - x)[owners, None] for x in (counts, lengths))
    places = (tiles[:, None] - first_tiles) * height + jnp.arange(height)
    members = jnp.argsort(codes).at[first_rows + places].get(mode="clip")
    return owners, members, places < lengths[owners, None]


@Kernel
def _from_totals(
    covariance: Clustered,
    totals: list[list[Array]],
    strays: Array,
    copies: Array,
    summary: Summary,
    error: Array,
) -> tuple[Robust, Array]:
    def one_way(sums: Array, grams: Array = None) -> ClusterSums:
        present = (sums[:, -1] > 0).astype(sums.dtype)
        if copies is None:
            return ClusterSums(sums[:, :-1], grams, present)
        grams = None if grams is None else divide(grams, copies[:, None, None])
        return ClusterSums(divide(sums[:, :-1], copies[:, None]), grams, copies * present)

    robust = covariance.from_sums([one_way(*way) for way in totals], summary, error)
    return robust, flag(strays > 0, Status.BAD_WEIGHTS)


def _adjusted_sums(
    fresh: Array, sums: ClusterSums, contrasts: Array, error: Array
) -> tuple[Array, ...]:
    """Sums over clusters for CR2, which has `contrasts` for its degrees of freedom, or CR3."""
    copies = sums.copies if fresh is None else jnp.where(fresh, sums.copies, 0)
    grams = jnp.where((copies > 0)[:, None, None], sums.grams, 0)
    adjustment = functools.partial(cluster_adjustment, half=contrasts is not None, error=error)
    adjustments, blind = jax.vmap(adjustment)(grams)
    adjusted = jnp.einsum("gij,gj->gi", adjustments, sums.scores)
    meat, blind = (adjusted.T * copies) @ adjusted, jnp.sum(blind, axis=0)
    if contrasts is None:
        return meat, blind, None
    # Bell and McCaffrey: the variance estimate is a quadratic form in the errors, whose matrix
    # has the diagonal `own` and, off it, the products of `leaks`.
    spread = grams @ contrasts.T
    own = jnp.einsum("ci,gic->gc", contrasts, spread)
    leaks = adjustments @ spread
    leaked = jnp.sum(leaks * leaks, axis=1)
    spillover = jnp.einsum("gic,gjc->cij", leaks * copies[:, None, None], leaks)
    return meat, blind, (copies @ own, copies @ (own * own - leaked * leaked), spillover)


def cluster_adjustment(gram: Array, *, half: bool, error: Array = None) -> tuple[Array, Array]:
    """(I - Q'Q) to the power -1 or -1/2 where it is regular, and a matrix spanning the rest."""
    rest = jnp.eye(len(gram), dtype=gram.dtype) - gram
    swept = eliminate(rest, jnp.full(len(gram), leverage_margin(gram, error), gram.dtype))
    null = split_length(jnp.where(swept.usable, 0, swept.residualiser).T)[0]
    blind = null.T @ null
    if not half:
        return swept.whitener @ swept.whitener.T, blind
    return _inverse_root(rest + divide(blind, jnp.trace(blind))), blind


def _inverse_root(matrix: Array) -> Array:
    """The coupled Newton-Schulz iteration, for eigenvalues in (0, 2]."""
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)

    def improve(root: Array, inverse: Array) -> tuple[Array, Array, Array]:
        error = identity - inverse @ root
        factor = identity + error / 2
        return root @ factor, factor @ inverse, jnp.max(abs(error)) > epsilon(matrix) ** 0.6

    def step(state: tuple[Array, Array, Array], _: None) -> tuple[tuple[Array, Array, Array], None]:
        return when(state[2], lambda: improve(*state[:2]), state), None

    return lax.scan(step, improve(matrix, identity), length=_MOST_ROOT_STEPS)[0][1]
