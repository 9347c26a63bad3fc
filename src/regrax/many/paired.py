"""Weighted Gram matrices of one set of rows, from the products of each pair of columns."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, Tree
from regrax.core.chunking import Work, map_chunks, sum_chunks
from regrax.core.feeding import Transposed
from regrax.core.rows import products
from regrax.many.sums import symmetric

# Outer products are kept for all rows up to this size, and formed a tile at a time beyond it.
_MOST_STORED_BYTES = 1 << 26
_ROWS_PER_TILE = 1024
_PAIRS_PER_TILE = 128


def outer_products(columns: Array, pairs: tuple[Array, Array] | None = None) -> Array:
    """(m, n) columns give the m (m + 1) / 2 distinct products in each row, or some of them."""
    left, right = (
        columns.at[x].get(mode="promise_in_bounds", wrap_negative_indices=False)
        for x in pairs or _pairs(columns)
    )
    return left * right


def _pairs(columns: Array) -> tuple[Array, Array]:
    left, right = np.triu_indices(len(columns))
    return left.astype(np.int32), right.astype(np.int32)


def stored_products(columns: Array) -> Array:
    size = columns.size * (len(columns) + 1) // 2 * columns.dtype.itemsize
    return outer_products(columns) if size <= _MOST_STORED_BYTES else None


def weighted_gram(columns: Array, stored: Array, weights: Array) -> Array:
    """Under `vmap` over `weights`, this is one large product instead of many small ones."""
    if stored is not None:
        return symmetric(stored @ weights.astype(columns.dtype))
    return symmetric(sum_chunks(_tile_gram, _row_tiles(columns), (Transposed(columns), weights)))


def _row_tiles(columns: Array) -> Work:
    m, n = columns.shape
    return Work(
        n, min(m * m // 2, _PAIRS_PER_TILE) * columns.dtype.itemsize, efficient_step=_ROWS_PER_TILE
    )


def _pair_tiles(rows: Array) -> Work:
    n, m = rows.shape
    return Work(m * (m + 1) // 2, n * rows.dtype.itemsize, efficient_step=_PAIRS_PER_TILE)


def _tile_gram(fresh: Array, tile: tuple[Array, Array]) -> Array:
    rows, weights = tile
    weights = weights if fresh is None else jnp.where(fresh, weights, 0)
    shared = lax.optimization_barrier((rows.T, weights.astype(rows.dtype)))
    return map_chunks(_pair_sums, _pair_tiles(rows), _pairs(rows.T), *shared, refine=False)


def _pair_sums(_: Array, pairs: Tree, columns: Array, weights: Array, *, refine: bool) -> Array:
    return outer_products(columns, pairs) @ weights


def _tile_forms(_: Array, rows: Array, form: Array, *, refine: bool) -> Array:
    columns = lax.optimization_barrier(rows.T)
    return sum_chunks(_pair_forms, _pair_tiles(rows), (_pairs(columns), form), columns)


def _pair_forms(fresh: Array, tile: tuple[Tree, Array], columns: Array) -> Array:
    pairs, form = tile
    return (form if fresh is None else jnp.where(fresh, form, 0)) @ outer_products(columns, pairs)


class Rebased(NamedTuple):
    """One model's own orthonormal basis, `change.T @ columns`, formed only if it must be."""

    columns: Array
    stored: Array
    # None where `columns` are orthonormal for this model too.
    change: Array

    @property
    def values(self) -> Array:
        return self.columns if self.change is None else self.change.T @ self.columns

    def squared_lengths(self) -> Array:
        if self.change is None:
            return jnp.sum(self.values**2, axis=0)
        left, right = _pairs(self.change)
        form = products(self.change, self.change)[left, right]
        form *= np.where(left == right, 1, 2).astype(form.dtype)
        if self.stored is not None:
            return form @ self.stored
        return map_chunks(
            _tile_forms, _row_tiles(self.columns), Transposed(self.columns), form, refine=False
        )

    def gram(self, weights: Array) -> Array:
        gram = weighted_gram(self.columns, self.stored, weights)
        return gram if self.change is None else self.change.T @ gram @ self.change
