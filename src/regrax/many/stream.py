"""One model from chunks of rows that are each seen once."""

import functools

import jax
import numpy as np

from regrax.core.arrays import Array, namespace
from regrax.core.chunking import Work, runs_on_cpu
from regrax.core.feeding import aligned
from regrax.core.rows import Data, Rows
from regrax.core.staging import Kernel, rearrangement
from regrax.core.statistics import Estimate
from regrax.many.factor import Factor, factor_solution, merged
from regrax.many.method import Method, conclude


class Pool:
    """Copies of host rows, gathered into one block whatever chunks they came in.

    Blocks share compiled code, and can be fitted while the next chunks are being read.
    """

    def __init__(self, like: Rows) -> None:
        k, vectors = like.X.shape[1], like._replace(X=None, keep=None)
        work, on_cpu = _pool_work(8 * (k + len(jax.tree.leaves(vectors))) + 1), runs_on_cpu()
        self.length, self.workers = work.step(on_cpu), work.workers(on_cpu)
        self.rows: Rows = jax.tree.map(lambda _: aligned(self.length, float), vectors)._replace(
            X=aligned(self.length * k, float).reshape(self.length, k),
            keep=np.zeros(self.length, bool),
        )
        self.filled = 0
        # Each chunk's number, the first of its rows that are here, and where they are.
        self.places: list[tuple[int, int, slice]] = []

    def add(self, number: int, chunk: Rows, start: int) -> int:
        """Copy the rows from `start` on, as far as there is room, and return where they end."""
        stop = min(len(chunk.X), start + self.length - self.filled)
        place = slice(self.filled, self.filled + stop - start)
        for whole, part in zip(self.rows, chunk, strict=True):
            if whole is not None:
                whole[place] = True if part is None else part[start:stop]
        self.places.append((number, start, place))
        self.filled = place.stop
        return stop

    def emptied(self) -> "Pool":
        """Ready for more rows. Its memory is mapped already, and so quicker to fill than new."""
        self.rows.keep[:], self.filled, self.places = False, 0, []
        return self

    def part(self, place: slice, offset: int = 0) -> Rows:
        """The rows at `place`, after `offset` rows that are left out."""

        def cut(leaf: Array) -> Array:
            return np.pad(leaf[place], [(offset, 0)] + [(0, 0)] * (leaf.ndim - 1))

        return jax.tree.map(cut if offset else lambda leaf: leaf[place], self.rows)


def _pool_work(row_bytes: int) -> Work:
    """A step is one pool: a block of narrow rows, or enough wide ones to repay their triangle."""
    return Work(0, row_bytes, efficient_step=max(Work(0, row_bytes).block(True), row_bytes))


class Stream:
    """Merges factors in pairs of equal depth, so rounding grows with log(chunks) alone."""

    def __init__(self, method: Method, origins: Data) -> None:
        self.method, self.origins = method, origins
        self.pending: list[tuple[int, Factor]] = []

    def add(self, factor: Factor, origins: Data) -> None:
        depth, factor = 0, _relative(factor, origins, self.origins)
        while self.pending and self.pending[-1][0] == depth:
            depth, factor = depth + 1, merged(self.pending.pop()[1], factor)
        self.pending.append((depth, factor))

    def finish(self) -> Estimate:
        factor = functools.reduce(merged, (factor for _, factor in reversed(self.pending)))
        return _concluded(factor, self.origins, self.method)


@Kernel
def _concluded(factor: Factor, origins: Data, method: Method) -> Estimate:
    return conclude(origins, factor_solution(factor, method.model), method)


def _relative(factor: Factor, own: Data, first: Data) -> Factor:
    """`factor` about the first chunk's origins in place of its own."""
    if all(origin is None for origin in (*own, *first)):
        return factor
    return _moved(factor, own, first)


@rearrangement
def _moved(factor: Factor, own: Data, first: Data) -> Factor:
    def gap(mine: Array, theirs: Array) -> Array:
        return (0 if mine is None else mine) - (0 if theirs is None else theirs)

    x_shift = factor.shift[:-1] + gap(own.x_origin, first.x_origin)
    y_shift = factor.shift[-1:] + gap(own.y_origin, first.y_origin)
    return factor._replace(shift=namespace(factor).concatenate([x_shift, y_shift]))
