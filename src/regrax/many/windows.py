"""How rolling windows are made of pieces that many of them share, with no subtraction.

Rows are cut into tiles, and tiles into blocks just short of a window. The windows that end in
one tile share a *base*: the block's earlier tiles, the later tiles of the stretch one window
back, and the few rows between the two. Each adds the start of its own tile, the *entering* rows,
and the end of the tile one window back, the *leaving* rows. So a window's sums hold its own rows
and nothing else, at a cost that is the same for every length.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from regrax.backend.arrays import Array, Tree, static
from regrax.backend.control import scan
from regrax.fit.rows import Model, Rows

_TILE = 16
# Running totals go through at most this many terms in turn, which keeps their rounding small.
_RADIX = 64


@static
class Windows:
    """Windows of `length` rows, one ending at each of `n`.

    One is fitted if it has `least` observations and ends at row `first` or later.
    """

    n: int
    length: int
    least: int
    first: int

    @property
    def expands(self) -> bool:
        return self.length >= self.n

    @property
    def tile(self) -> int:
        return min(_TILE, self.length)

    @property
    def tiles(self) -> int:
        return -(-self.n // self.tile)

    @property
    def tiles_per_block(self) -> int:
        return self.tiles if self.expands else self.length // self.tile

    @property
    def block(self) -> int:
        return self.tiles_per_block * self.tile

    @property
    def blocks(self) -> int:
        return -(-self.n // self.block)

    def rows_at(self, rows: Rows, index: Array, wanted: Array = True) -> Rows:
        return rows.picked(index, wanted & (index >= 0) & (index < self.n))

    def whole(self, rows: Rows, end: Array) -> Rows:
        return self.rows_at(rows, end + 1 - self.length + jnp.arange(self.length))

    def entering(self, rows: Rows, tile: Array) -> Rows:
        return self.rows_at(rows, tile * self.tile + jnp.arange(self.tile))

    def leaving(self, rows: Rows, tile: Array) -> Rows:
        return self.rows_at(rows, tile * self.tile - self.length + jnp.arange(self.tile))

    def between(self, rows: Rows, tile: Array) -> Rows:
        """The rows between the stretches, which count with the first tile of a block."""
        offsets = jnp.arange(-self.tile, 0)
        wanted = (offsets >= self.block - self.length) & (tile % self.tiles_per_block == 0)
        return self.rows_at(rows, tile * self.tile + offsets, wanted)

    def beyond_base(self, rows: Rows, end: Array) -> Rows:
        """The rows of the window that its base lacks. One that expands has no leaving rows."""
        index = end // self.tile * self.tile + jnp.arange(self.tile)
        entered = index <= end
        wanted = entered if self.expands else True
        return self.rows_at(rows, jnp.where(entered, index, index - self.length), wanted)

    def parts(self, rows: Rows, tile: Array) -> list[Rows]:
        """A tile's contributions to `bases`."""
        sides = [self.entering] if self.expands else [self.entering, self.leaving, self.between]
        return [side(rows, tile) for side in sides]

    def bases(self, parts: list[Tree], join: Callable[[Tree, Tree], Tree] | None = None) -> Tree:
        """Each tile's base, from summaries of all `parts`, which add up unless `join` merges them.

        Zeros are empty.
        """
        before = _sums_before if join is None else functools.partial(_totals_before, join)

        def by_place(leaf: Array) -> Array:
            return leaf.reshape(self.blocks, self.tiles_per_block, *leaf.shape[1:]).swapaxes(0, 1)

        entering, *others = jax.tree.map(by_place, parts)
        empty = jax.tree.map(lambda x: jnp.zeros_like(x[0]), entering)
        start = jax.tree.map(lambda x: x[0], others[1]) if others else empty
        bases = before(start, entering)
        if others:
            later = _reversed(before(empty, _reversed(others[0])))
            bases = jax.vmap(jax.vmap(join or added))(later, bases)
        return jax.tree.map(
            lambda x: x.swapaxes(0, 1).reshape(x.shape[0] * x.shape[1], *x.shape[2:])[: self.tiles],
            bases,
        )

    def anchors(self, rows: Rows, model: Model) -> tuple[Array, Array]:
        """A shift for each block: its first row, which all its windows hold, or a row near it."""
        finite = jnp.all(jnp.isfinite(rows.X), axis=1) & jnp.isfinite(rows.y)
        usable = finite & (rows.counts(model.real) > 0)
        grid = jnp.pad(usable, (self.block, -self.n % self.block)).reshape(-1, self.block)
        before, own = grid[:-1, ::-1], grid[1:]
        backwards = ~own[:, 0] & before.any(axis=1)
        offsets = jnp.where(backwards, -1 - before.argmax(axis=1), own.argmax(axis=1))
        index = jnp.arange(self.blocks) * self.block + offsets
        X = jnp.where(usable[index, None] & model.intercept, rows.X[index], 0)
        y = jnp.where(usable[index], rows.y[index], 0)
        return lax.stop_gradient((X.astype(model.real), y.astype(model.real)))


def _reversed(items: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf[::-1], items)


def added(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.add, first, second)


def _sums_before(start: Tree, items: Tree) -> Tree:
    """XLA makes a prefix sum a tree of short ones, which keeps its rounding small."""
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b[:-1]]).cumsum(0), start, items)


def _totals_before(join: Callable[[Tree, Tree], Tree], start: Tree, items: Tree) -> Tree:
    """For each place along the first axis, `start` joined with all earlier items.

    `join` is for single summaries, and is vectorised over the second axis.
    """

    def running(start: Tree, items: Tree) -> tuple[Tree, Tree]:
        return scan(lambda total, x: (jax.vmap(join)(total, x), total), start, items)

    count = len(jax.tree.leaves(items)[0])
    if count <= _RADIX:
        return running(start, items)[1]

    def in_runs(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -count % _RADIX)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(-1, _RADIX, *leaf.shape[1:])

    empty = jax.tree.map(jnp.zeros_like, start)
    totals, within = jax.vmap(running, (None, 0))(empty, jax.tree.map(in_runs, items))
    before = _totals_before(join, start, totals)
    joined = jax.vmap(jax.vmap(jax.vmap(join), (None, 0)))(before, within)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:count], joined)
