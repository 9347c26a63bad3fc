"""One model from chunks of rows that are each seen once."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from regrax.core.arrays import Array, namespace
from regrax.core.chunking import Work, runs_on_cpu
from regrax.core.rows import Data, Rows
from regrax.core.staging import rearrangement
from regrax.core.statistics import Estimate
from regrax.many.factor import Factor, factor_of, factor_solution, merged
from regrax.many.picking import without_rows
from regrax.many.stacked import Method, conclude

# A pool takes chunks of up to this share of its length, which bounds the part left empty.
_LARGEST_SHARE = 1 / 8


class Pool:
    """Copies of short host chunks, gathered until they repay a compiled call."""

    def __init__(self, like: Rows) -> None:
        k = like.X.shape[1]
        vectors = like._replace(X=None, keep=None)
        row_bytes = 8 * (k + len(jax.tree.leaves(vectors))) + 1
        self.length = 2 * Work(0, row_bytes, efficient_step=8 * k).block(runs_on_cpu())
        self.rows: Rows = jax.tree.map(lambda _: np.empty(self.length), vectors)._replace(
            X=np.empty((self.length, k)), keep=np.empty(self.length, bool)
        )
        self.filled = 0
        self.places: dict[int, slice] = {}

    def takes(self, count: int) -> bool:
        return count <= _LARGEST_SHARE * self.length

    def has_room(self, count: int) -> bool:
        return self.filled + count <= self.length

    def add(self, number: int, chunk: Rows) -> None:
        place = self.places[number] = slice(self.filled, self.filled + len(chunk.X))
        self.filled = place.stop
        for whole, part in zip(self.rows, chunk, strict=True):
            if whole is not None:
                whole[place] = True if part is None else part

    def contents(self) -> Rows:
        """A full pool has one length, so that it needs one compilation."""
        self.rows.keep[self.filled :] = False
        return self._part(slice(self.filled)) if 2 * self.filled < self.length else self.rows

    def chunks(self) -> Iterator[tuple[int, Rows]]:
        return ((number, self._part(place)) for number, place in self.places.items())

    def clear(self) -> None:
        self.filled, self.places = 0, {}

    def _part(self, place: slice) -> Rows:
        return jax.tree.map(lambda leaf: leaf[place], self.rows)  # type: ignore[no-any-return]


class Stream:
    """Merges factors in pairs of equal depth, so rounding grows with log(chunks) alone."""

    def __init__(self, method: Method) -> None:
        self.method = method
        self.pending: list[tuple[int, Factor]] = []
        self.origins: Data | None = None

    def add(self, data: Data) -> Factor:
        """Take in one chunk, and return its own factor."""
        chunk = factor_of(data.rows, self.method.model.real)
        if self.origins is None:
            self.origins = without_rows(data)
        depth, factor = 0, _relative(chunk, without_rows(data), self.origins)
        while self.pending and self.pending[-1][0] == depth:
            depth, factor = depth + 1, merged(self.pending.pop()[1], factor)
        self.pending.append((depth, factor))
        return chunk

    def finish(self) -> Estimate:
        assert self.origins is not None
        factor = functools.reduce(merged, (factor for _, factor in reversed(self.pending)))
        return conclude(self.origins, factor_solution(factor, self.method.model), self.method)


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
