"""Sums of products of columns, which lie along the last axis."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import LONGEST_RUN, Array, barrier, is_fixed, looked_up, namespace
from regrax.backend.control import precisely
from regrax.backend.profile import profile_of
from regrax.backend.varying import varying_like

# Past this many multiplications BLAS wakes its threads. They gain nothing on a few columns, and
# then spin on the cores that the compiled code needs.
_MOST_UNTHREADED = 200_000
_SHORTEST_SLAB = 256


def _slabs(n: int, per_row: int) -> list[slice]:
    step = _MOST_UNTHREADED // max(per_row, 1)
    if step < _SHORTEST_SLAB or step >= n:
        return [slice(None)]
    return [slice(start, start + step) for start in range(0, n, step)]


def transformed(columns: Array, transform: Array) -> Array:
    """New columns from old: (a, n) and (a, b) give (b, n)."""
    if namespace(columns, transform) is not np:
        return transform.T @ columns
    result = np.empty((transform.shape[1], columns.shape[1]), np.result_type(columns, transform))
    for rows in _slabs(columns.shape[1], transform.size):
        np.matmul(transform.T, columns[:, rows], out=result[:, rows])
    return result


def products(left: Array, right: Array, axis: int = 1) -> Array:
    """Sums over rows of products of columns: (a, n) and (b, n) give (a, b).

    With `axis` 0 the second is (n, b).
    """
    n = left.shape[1]
    if namespace(left, right) is np:
        right = right if axis else right.T
        slabs = _slabs(n, len(left) * len(right))
        return functools.reduce(np.add, [left[:, rows] @ right[:, rows].T for rows in slabs])
    if axis and _is_tiny(left) and _is_tiny(right):
        # XLA would read the columns again for each part of the result that is used.
        return barrier((left[:, None] * right).sum(axis=-1))
    if left.dtype.itemsize == 8 or not is_fixed(n) or n < 4 * LONGEST_RUN:
        return jax.lax.dot_general(left, right, (((1,), (axis,)), ((), ())))
    # A library's product may be one running sum, so this is one for each run of rows.
    left, right = (
        jnp.pad(x, [(0, 0), (0, -n % LONGEST_RUN)]).reshape(x.shape[0], -1, LONGEST_RUN)
        for x in (left, right if axis else right.T)
    )
    return jax.lax.dot_general(left, right, (((2,), (2,)), ((1,), (1,)))).sum(axis=0)


def _is_tiny(columns: Array) -> bool:
    """Whether an accelerator's library would spend most of a product on padding its tiles."""
    (count, n), fixed = columns.shape, is_fixed(*columns.shape)
    return fixed and count <= 8 and n <= 512 and profile_of().launches_kernels


def gram_of(columns: Array, weights: Array = None) -> Array:
    if namespace(columns, weights) is np:
        return _gram(columns, weights)
    return _differentiable_gram(columns, weights)


def _gram(columns: Array, weights: Array) -> Array:
    return products(columns if weights is None else columns * weights, columns)


_differentiable_gram = jax.custom_jvp(_gram)


@_differentiable_gram.defjvp
@precisely
def _gram_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """By symmetry, one product does for both factors and the weights."""
    (columns, weights), (moved, reweighted) = primals, tangents
    if weights is not None:
        moved = moved * weights + columns * (reweighted / 2)
    half = products(moved, columns)
    return _differentiable_gram(*primals), half + half.T


def bordered_gram(columns: Array, z: Array, weights: Array) -> tuple[Array, Array, Array]:
    """A'WA, A'Wz and z'Wz. In a `vmap` over z alone, the first is formed once."""
    return (_in_one_product if namespace(columns, z) is np else _bordered)(columns, z, weights)


def _in_one_product(columns: Array, z: Array, weights: Array) -> tuple[Array, Array, Array]:
    xp, q = namespace(columns, z), len(columns)
    # On the CPU a width just short of a multiple of 4 is slower than that multiple.
    padding = [xp.zeros_like(z[None])] if q % 4 == 2 and not _is_tiny(columns) else []
    sums = gram_of(xp.concatenate([columns, z[None], *padding]), weights)
    return sums[:q, :q], sums[:q, q], sums[q, q]


_bordered = jax.custom_batching.custom_vmap(_in_one_product)


@_bordered.def_vmap
@precisely
def _bordered_in_batch(
    _size: int, batched: list[Any], columns: Array, z: Array, weights: Array
) -> tuple[Any, Any]:
    if batched[0] or batched[2]:
        axes = [0 if is_batched else None for is_batched in batched]
        return jax.vmap(_in_one_product, axes)(columns, z, weights), (True, True, True)
    weighted = columns if weights is None else columns * weights
    square = (z * z if weights is None else z * z * weights).sum(axis=1)
    sums = products(weighted, columns), products(z, weighted), square
    return varying_like(sums, sums), (False, True, True)


def pairs_of(size: int) -> tuple[Array, Array]:
    left, right = np.triu_indices(size)
    return left.astype(np.int32), right.astype(np.int32)


def outer_products(columns: Array) -> Array:
    """(m, n) columns give the m (m + 1) / 2 distinct products in each row.

    Many weighted Gram matrices of the same rows are then one large matrix product.
    """
    left, right = (looked_up(columns, x) for x in pairs_of(len(columns)))
    return left * right


def symmetric(pairs: Array) -> Array:
    """Gram matrices, from sums of `outer_products` along the last axis."""
    size = int((2 * pairs.shape[-1]) ** 0.5)
    place = np.zeros((size, size), np.int32)
    place[pairs_of(size)] = np.arange(pairs.shape[-1])
    return pairs[..., np.maximum(place, place.T)]


def has_finite_products(values: Array) -> Array:
    """Whether products of such values are safe from NaN and overflow."""
    return abs(values) < float(np.finfo(values.dtype).max) ** 0.45
