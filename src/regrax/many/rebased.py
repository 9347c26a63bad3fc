"""Many models' bases on one set of rows, whose sums over the rows are then one matrix product."""

from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import Array, where
from regrax.linalg.products import gram_of, outer_products, pairs_of, products, symmetric
from regrax.runtime.feeding import along_last_axis
from regrax.runtime.mapping import map_chunks
from regrax.runtime.reducing import sum_chunks
from regrax.runtime.work import Work

# Outer products are kept for all rows up to this size, and formed a chunk at a time beyond it.
_MOST_STORED_BYTES = 1 << 26
# Past this width each model's own product runs at full speed, and needs far less memory.
_MOST_PAIRED_COLUMNS = 64


def stored_products(columns: Array) -> Array:
    """The `outer_products`, or None if they are not worth keeping."""
    size = columns.size * (len(columns) + 1) // 2 * columns.dtype.itemsize
    small = size <= _MOST_STORED_BYTES and len(columns) <= _MOST_PAIRED_COLUMNS
    return outer_products(columns) if small else None


class Rebased(NamedTuple):
    """One model's `Basis`, `change.T @ columns`, which is formed only if it must be."""

    columns: Array
    stored: Array
    # None where `columns` are orthonormal for this model too.
    change: Array

    @property
    def values(self) -> Array:
        return self.columns if self.change is None else self.change.T @ self.columns

    def squared_lengths(self) -> Array:
        if self.change is None or len(self.columns) > _MOST_PAIRED_COLUMNS:
            return (self.values**2).sum(axis=0)
        left, right = pairs_of(len(self.change))
        form = products(self.change, self.change)[left, right]
        form = form * np.where(left == right, 1, 2).astype(form.dtype)
        if self.stored is not None:
            return form @ self.stored
        rows = along_last_axis(self.columns)
        return map_chunks(_chunk_forms, _row_work(self.columns), rows, form)

    def gram(self, weights: Array) -> Array:
        if len(self.columns) > _MOST_PAIRED_COLUMNS:
            return gram_of(self.values, weights)
        gram = weighted_gram(self.columns, self.stored, weights)
        return gram if self.change is None else self.change.T @ gram @ self.change


def weighted_gram(columns: Array, stored: Array, weights: Array) -> Array:
    """Under `vmap` over `weights`, this is one large product instead of many small ones."""
    if stored is not None:
        return symmetric(stored @ weights.astype(columns.dtype))
    if len(columns) > _MOST_PAIRED_COLUMNS:
        return gram_of(columns, weights.astype(columns.dtype))
    items = along_last_axis(columns), weights
    return symmetric(sum_chunks(_chunk_gram, _row_work(columns), items))


def _row_work(columns: Array) -> Work:
    m, n = columns.shape
    return Work(n, m * m * columns.dtype.itemsize // 2, efficient_step=256)


def temporary_width(m: int, n: int) -> int:
    """How many numbers `weighted_gram` holds for each model, beside the weights."""
    return m * n if m > _MOST_PAIRED_COLUMNS else 0


def _chunk_forms(_positions: Array, rows: Array, form: Array) -> Array:
    return form @ outer_products(rows.T)


def _chunk_gram(fresh: Array, chunk: tuple[Array, Array]) -> Array:
    rows, weights = chunk
    weights = weights if fresh is None else where(fresh, weights, 0)
    return outer_products(rows.T) @ weights.astype(rows.dtype)
