"""The triangular factor of many rows, and of a stream of chunks that are each seen once."""

import functools

import jax
import numpy as np

from regrax.backend.arrays import Array, leaves, namespace
from regrax.fit.factor import Factor, factor_solution, gram_factor, merged, row_triangle
from regrax.fit.rows import Model, Origins, Rows
from regrax.fit.statistics import Estimate, statistics
from regrax.fit.summary import summarise
from regrax.linalg.qr import triangle_of
from regrax.runtime.fallback import fallback, map_at
from regrax.runtime.programs import portable
from regrax.runtime.reducing import sum_rows
from regrax.runtime.work import Work, bytes_per_item

_ROWS_PER_PIECE = 512
_TRIANGLES_AT_ONCE = 16


@portable
def factor_of(rows: Rows, model: Model) -> Factor:
    """By one Gram pass if that is accurate enough, and else by Gram-Schmidt."""
    rows = rows._replace(labels=None)
    attempt = gram_factor(rows, model, sum_rows)
    factor = attempt.result
    return fallback(attempt, lambda: factor._replace(triangle=_triangle(rows, factor.shift)))


def _triangle(rows: Rows, shift: Array) -> Array:
    """A tree of small QR factorisations."""
    rows = rows.keeping(np.ones(len(rows.X), bool))
    pieces = _in_pieces(rows, max(_ROWS_PER_PIECE, 4 * (len(shift) + 1)))
    function, shared = row_triangle, (shift,)
    while True:
        count = len(leaves(pieces)[0])
        work = Work(count, 2 * bytes_per_item(pieces), portable=True)
        triangles = map_at(np.arange(count), function, work, pieces, *shared)
        if count == 1:
            return triangles[0]
        pieces, function, shared = _in_pieces(triangles, _TRIANGLES_AT_ONCE), _joined, ()  # type: ignore[assignment]


def _joined(triangles: Array) -> Array:
    return triangle_of(triangles.reshape(-1, triangles.shape[-1]).T)


def _in_pieces(items: Array, longest: int) -> Array:
    def cut(leaf: Array) -> Array:
        length = min(longest, len(leaf))
        if spare := -len(leaf) % length:
            leaf = namespace(leaf).pad(leaf, [(0, spare)] + [(0, 0)] * (leaf.ndim - 1))
        return leaf.reshape(len(leaf) // length, length, *leaf.shape[1:])

    return jax.tree.map(cut, items)


class Stream:
    """Merges factors in pairs of equal depth, so rounding grows with log(chunks) alone."""

    def __init__(self, model: Model, origins: Origins) -> None:
        self.model, self.origins = model, origins
        self.pending: list[tuple[int, Factor]] = []

    def add(self, factor: Factor, origins: Origins) -> None:
        depth = 0
        if leaves((origins, self.origins)):
            factor = _moved(factor, origins, self.origins)
        while self.pending and self.pending[-1][0] == depth:
            depth, factor = depth + 1, _merged(self.pending.pop()[1], factor)
        self.pending.append((depth, factor))

    def finish(self) -> Estimate:
        factor = functools.reduce(_merged, (factor for _, factor in reversed(self.pending)))
        return _concluded(factor, self.origins, self.model)


_merged = portable(merged)


@portable
def _concluded(factor: Factor, origins: Origins, model: Model) -> Estimate:
    return statistics(summarise(factor_solution(factor, model), model, origins))


@portable
def _moved(factor: Factor, own: Origins, first: Origins) -> Factor:
    """`factor` about the first chunk's origins in place of its own."""

    def gap(mine: Array, theirs: Array) -> Array:
        return (0 if mine is None else mine) - (0 if theirs is None else theirs)

    shifts = factor.shift[:-1] + gap(own.x, first.x), factor.shift[-1:] + gap(own.y, first.y)
    return factor._replace(shift=namespace(factor).concatenate(shifts))
