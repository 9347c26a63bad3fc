"""Cluster-robust covariances, from p x p sums per cluster: never a matrix of rows by rows."""

import dataclasses
import functools
import itertools
import operator
from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import (
    Array,
    divide,
    epsilon,
    is_fixed,
    namespace,
    segment_sum,
    split_length,
    static,
    where,
)
from regrax.backend.control import converge
from regrax.fit.status import Status, flag
from regrax.fit.summary import Summary
from regrax.inference.covariance import Context, Covariance, Dependence, Meat
from regrax.inference.scores import Scores, leverage_margin
from regrax.linalg.elimination import eliminate

# Enough for the smallest eigenvalue that `leverage_margin` lets through.
_MOST_ROOT_STEPS = 40
# From this many columns, and rows a cluster, sorting rows for matrix products pays.
_FEWEST_TILED_COLUMNS, _FEWEST_TILED_ROWS = 16, 4


class ClusterSums(NamedTuple):
    """For each cluster: its score, its block Q'Q of the Gram matrix, and its observations."""

    scores: Array
    grams: Array
    nobs: Array
    # How often the cluster occurs in a resample. Otherwise one with observations occurs once.
    copies: Array = None

    def counted(self) -> "ClusterSums":
        copies = self.nobs > 0 if self.copies is None else self.copies
        return self._replace(copies=copies.astype(self.scores.dtype))

    def rebased(self, change: Array) -> "ClusterSums":
        """In the basis that `change`, if there is one, makes of the present one."""
        if change is None:
            return self
        grams = None if self.grams is None else change.T @ self.grams @ change
        return self._replace(scores=self.scores @ change, grams=grams)

    def per_copy(self, copies: Array) -> "ClusterSums":
        """For rows that hold so many separate copies of each cluster, laid together."""
        grams = None if self.grams is None else divide(self.grams, copies[:, None, None])
        return ClusterSums(
            divide(self.scores, copies[:, None]), grams, None, copies * (self.nobs > 0)
        )


class ClusterTotals(NamedTuple):
    """What every covariance that allows for clusters makes its meat from."""

    ways: list[ClusterSums]
    # Observations whose code is out of range.
    strays: Array = 0


def crossings(ways: int) -> list[tuple[int, ...]]:
    """Each way, then each pair of them and so on. Those of even length are taken away."""
    return [x for size in range(ways) for x in itertools.combinations(range(ways), size + 1)]


@static
class Clustered(Covariance):
    """`sizes` bounds the codes of each labelling: those of the ways, then of their `crossings`."""

    kind: str
    sizes: tuple[int, ...]
    dependence = Dependence.CLUSTERS

    @property
    def needs_grams(self) -> bool:
        return self.kind in ("CR2", "CR3")

    @property
    def ways(self) -> int:
        return len(self.sizes).bit_length()

    def units(self) -> int:
        return max(self.sizes)

    def resample_width(self, n: int, p: int) -> int:
        return self.sizes[0] * (p + 1) ** (2 if self.needs_grams else 1)

    def within(self, n: int) -> "Clustered":
        return dataclasses.replace(self, sizes=tuple(min(size, n) for size in self.sizes))

    def sums(self, scores: Scores, summary: Summary) -> ClusterTotals:
        totals = namespace(scores).concatenate([scores.row_totals(), scores.counts[None]]).T
        ways, strays = [], 0
        for codes, size in zip(scores.labels, self.sizes, strict=True):
            sums, grams = segment_sum(totals, codes, size), None
            if self.needs_grams:
                mass = scores.counts * scores.weights
                grams = grams_by_cluster(scores.basis.values.T, mass, codes, size)
            ways.append(ClusterSums(sums[:, :-1], grams, sums[:, -1]))
            strays += (((codes < 0) | (codes >= size)) * scores.counts).sum()
        return ClusterTotals(ways, strays)

    def meat(self, sums: ClusterTotals, context: Context) -> Meat:
        ways = [way.counted() for way in sums.ways]
        xp, counts = namespace(ways), [way.copies.sum() for way in ways]
        df = functools.reduce(xp.minimum, counts[: self.ways]) - 1
        status = flag(xp.asarray(sums.strays > 0), Status.BAD_WEIGHTS)
        if self.needs_grams:
            return self._adjusted_meat(ways[0], df, context)._replace(status=status)
        meats = [(way.scores.T * way.copies) @ way.scores for way in ways]
        if self.kind == "CR1":
            summary = context.summary
            left = (summary.df_resid + summary.df_nested).astype(df.dtype)
            factor = divide((summary.nobs - 1).astype(df.dtype), left)
            meats = [m * divide(g, g - 1) * factor for m, g in zip(meats, counts, strict=True)]
        matrix = functools.reduce(
            operator.add,
            (m if len(x) % 2 else -m for m, x in zip(meats, crossings(self.ways), strict=True)),
        )
        return Meat(where(df > 0, matrix, 0), df, df, None, status)

    def _adjusted_meat(self, sums: ClusterSums, df: Array, context: Context) -> Meat:
        contrasts = None
        if self.kind == "CR2":
            contrasts = split_length(context.summary.geometry.coefficient_coordinates())[0]
        matrix, undetermined, moments = context.reduce(_adjusted, sums, contrasts, context.error)
        if self.kind == "CR3":
            return Meat(matrix * divide(df, df + 1), df, df, undetermined)
        mean, diagonal, off_diagonal = moments
        satterthwaite = divide(mean * mean, diagonal + (off_diagonal**2).sum(axis=(1, 2)))
        return Meat(matrix, where(satterthwaite > 0, satterthwaite, df), df, undetermined)


def grams_by_cluster(values: Array, weights: Array, codes: Array, size: int) -> Array:
    """(size, p, p): each cluster's weighted sum of the outer products of (n, p) rows."""
    xp, (n, p) = namespace(values, weights, codes), values.shape
    if p < _FEWEST_TILED_COLUMNS or not is_fixed(n) or n < _FEWEST_TILED_ROWS * size:
        outer = (values * weights[:, None])[:, :, None] * values[:, None, :]
        return segment_sum(outer, codes, size)
    owners, members, filled = _tiles(xp.clip(codes, 0, size - 1), size, n // size)
    tiles, weights = values[members], where(filled, weights[members], 0)
    return segment_sum((tiles * weights[..., None]).mT @ tiles, owners, size)


def _tiles(codes: Array, size: int, height: int) -> tuple[Array, Array, Array]:
    """Rows dealt into tiles of one cluster each: its code, its rows, and the filled places."""
    xp = namespace(codes)
    lengths = segment_sum(xp.ones_like(codes), codes, size)
    counts = -(-lengths // height)
    tiles = xp.arange(len(codes) // height + size)
    owners = xp.minimum(xp.searchsorted(xp.cumsum(counts), tiles, side="right"), size - 1)
    first_tiles, first_rows = ((xp.cumsum(x) - x)[owners, None] for x in (counts, lengths))
    places = (tiles[:, None] - first_tiles) * height + xp.arange(height)
    members = xp.take(xp.argsort(codes), first_rows + places, mode="clip")
    return owners, members, places < lengths[owners, None]


def _adjusted(fresh: Array, sums: ClusterSums, contrasts: Array, error: Array) -> tuple[Array, ...]:
    """Sums over clusters for CR2, which has `contrasts` for its degrees of freedom, or CR3."""
    copies = sums.copies if fresh is None else where(fresh, sums.copies, 0)
    xp, grams = namespace(sums), where((copies > 0)[:, None, None], sums.grams, 0)
    adjustments, undetermined = cluster_adjustments(grams, error, half=contrasts is not None)
    adjusted = xp.einsum("gij,gj->gi", adjustments, sums.scores)
    meat, undetermined = (adjusted.T * copies) @ adjusted, undetermined.sum(axis=0)
    if contrasts is None:
        return meat, undetermined, None
    # Bell and McCaffrey: the variance estimate is a quadratic form in the errors. Its matrix has
    # the diagonal `own` and, off it, the products of two clusters' `loadings`.
    spread = grams @ contrasts.T
    own = xp.einsum("ci,gic->gc", contrasts, spread)
    loadings = (adjustments @ spread).transpose(2, 0, 1)
    diagonal = own * own - (loadings * loadings).sum(axis=2).T ** 2
    off_diagonal = (loadings * copies[:, None]).mT @ loadings
    return meat, undetermined, (copies @ own, copies @ diagonal, off_diagonal)


def cluster_adjustments(grams: Array, error: Array, *, half: bool) -> tuple[Array, Array]:
    """Each (I - Q'Q) to the power -1 or -1/2 where it is regular, and what spans the rest."""
    xp, p = namespace(grams), grams.shape[-1]
    rest = xp.eye(p, dtype=grams.dtype) - grams
    swept = eliminate(rest, xp.full(p, leverage_margin(error), grams.dtype))
    null = split_length(where(swept.usable[:, None, :], 0, swept.residualiser).mT)[0]
    undetermined = null.mT @ null
    if not half:
        return swept.whitener @ swept.whitener.mT, undetermined
    traces = xp.trace(undetermined, axis1=1, axis2=2)[:, None, None]
    return _inverse_roots(rest + divide(undetermined, traces)), undetermined


def _inverse_roots(matrices: Array) -> Array:
    """The coupled Newton-Schulz iteration, for eigenvalues in (0, 2]."""
    xp = namespace(matrices)
    identity = xp.broadcast_to(np.eye(matrices.shape[-1], dtype=matrices.dtype), matrices.shape)

    def improve(state: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        root, inverse = state
        error = identity - inverse @ root
        factor = identity + error / 2
        return (root @ factor, factor @ inverse), (abs(error) > epsilon(matrices) ** 0.6).any()

    return converge(improve, improve((matrices, identity))[0], _MOST_ROOT_STEPS)[1]
