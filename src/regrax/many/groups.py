"""One model for each group of rows, whatever the groups' sizes and order.

Narrow classical models add each row's products to its group's sums, with no sorting. The others,
and those that one pass does not settle, are gathered into stacks of similar length.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, is_traced
from regrax.core.batching import Batched
from regrax.core.chunking import Work, bytes_per_item, map_chunks, sum_chunks
from regrax.core.moments import Model
from regrax.core.rows import Data, Rows
from regrax.core.staging import Kernel
from regrax.core.statistics import Estimate
from regrax.core.status import UNFINISHED
from regrax.inference.clustered import Clustered
from regrax.many.method import Method, conclude
from regrax.many.paired import outer_products
from regrax.many.picking import SLAB_BYTES, in_slabs, picked, placed, without_rows
from regrax.many.stacked import fit_stacked
from regrax.many.sums import joint_columns, row_tallies, summed_solution, symmetric

# Past this width, matrix products on gathered rows beat adding products row by row.
_MOST_SUMMED_PREDICTORS = 12
_MOST_TABLE_BYTES = 1 << 25
# A running float32 sum of more rows than this has too few digits.
_MOST_SUMMED_ROWS_IN_FLOAT32 = 512
_ROWS_AT_ONCE = 1024
_FREE_PADDING_BYTES = 1 << 20


def fit_groups(data: Data, codes: Array, count: int, method: Method) -> Estimate:
    """`codes`, on the host, give each row's group; every group has a row."""
    depth = len(Batched(data, data.ranks()).shape())
    if depth or not _is_summed(data, count, method):
        return placed(_gathered(data, codes, np.arange(count), method), count, depth)
    quick = _summed(data, codes, count, method)
    again = np.asarray(quick.status) >= UNFINISHED
    if method.model.real != np.float64:
        again |= np.bincount(codes) > _MOST_SUMMED_ROWS_IN_FLOAT32
    if not again.any():
        return quick
    redone = _gathered(data, codes, np.flatnonzero(again), method)
    return placed(itertools.chain([(None, quick)], redone), count)


def _is_summed(data: Data, count: int, method: Method) -> bool:
    k = data.rows.X.shape[-1]
    small = k <= _MOST_SUMMED_PREDICTORS and _table_bytes(count, k) <= _MOST_TABLE_BYTES
    return small and method.covariance is None and not is_traced(data)


def _table_bytes(count: int, k: int) -> int:
    return count * (k + 2) * (k + 3) * 4


def _summed(data: Data, codes: Array, count: int, method: Method) -> Estimate:
    rows, model = data.rows, method.model
    anchors = _anchors(rows, codes, count, model)
    row_bytes = bytes_per_item(rows)
    # Each step starts a table of its own, which its rows have to repay.
    step = max(1 << 15, _table_bytes(count, rows.X.shape[1]) // row_bytes)
    # Twenty steps, or a multiple, share out evenly over threads.
    steps = max(20, len(codes) // step // 20 * 20)
    step = max(step // 2, -(-len(codes) // steps))
    work = Work(len(codes), row_bytes, efficient_step=step, steps_per_block=10)
    sums = sum_chunks(_group_sums, work, (rows, codes), anchors, model)
    work = Work(count, 3 * bytes_per_item(sums), method.schedule)
    origins = without_rows(data)
    return map_chunks(_from_sums, work, (sums, anchors), origins, method, refine=False)


def _anchors(rows: Rows, codes: Array, count: int, model: Model) -> tuple[Array, Array]:
    """A row that counts from each group, as its shift."""
    weighing = jax.tree.map(np.asarray, rows._replace(X=None, y=None))
    with np.errstate(all="ignore"):
        mass = weighing.mass()
    counted = weighing.keep if mass is None else mass != 0
    index = np.zeros(count, np.int32)
    if counted is None:
        index[codes] = np.arange(len(codes), dtype=np.int32)
    else:
        index[codes[counted]] = np.flatnonzero(counted)
    X, y = rows.X[index].astype(model.real), rows.y[index].astype(model.real)
    return X if model.intercept else np.zeros(X.shape, model.real), y


def _group_sums(
    fresh: Array, items: tuple[Rows, Array], anchors: tuple[Array, Array], model: Model
) -> tuple[Array, Array]:
    items = (items[0].keeping(fresh), items[1])
    n = len(items[1])
    size = min(n, _ROWS_AT_ONCE)

    def terms(start: Array) -> tuple[Array, tuple[Array, Array]]:
        first = jnp.minimum(start, n - size)
        rows, codes = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, size), items)
        rows = rows.keeping(jnp.arange(size) >= start - first if n % size else None)
        shift, y_shift = (x.at[codes].get(mode="promise_in_bounds") for x in anchors)
        columns = joint_columns(rows, shift, y_shift, model)
        return codes, (rows.weigh(outer_products(columns)).T, row_tallies(rows, model))

    def add(tables: tuple[Array, Array], start: Array) -> tuple[tuple[Array, Array], None]:
        codes, new = terms(start)
        return jax.tree.map(
            lambda table, x: table.at[codes].add(x, mode="promise_in_bounds"), tables, new
        ), None

    empty = jax.tree.map(
        lambda x: jnp.zeros((len(anchors[1]), x.shape[1]), x.dtype), jax.eval_shape(terms, 0)[1]
    )
    return lax.scan(add, empty, jnp.arange(0, n, size))[0]


def _from_sums(
    _positions: Array, items: tuple[Array, ...], origins: Data, method: Method, *, refine: bool
) -> Estimate:
    model = method.model

    def fit(sums: tuple[Array, Array], anchor: tuple[Array, Array]) -> Estimate:
        return conclude(
            origins, summed_solution(symmetric(sums[0]), sums[1], anchor, model), method
        )

    return jax.vmap(fit)(*items)


def _gathered(
    data: Data, codes: Array, chosen: Array, method: Method
) -> Iterator[tuple[Array, Estimate]]:
    """Fits of the chosen groups, in stacks of similar length."""
    sizes = np.bincount(codes)
    wanted = np.zeros(len(sizes), bool)
    wanted[chosen] = True
    members = np.flatnonzero(wanted[codes])
    # Sorting each code and row as one integer is several times faster than a stable argsort.
    bits = len(codes).bit_length()
    order = codes[members].astype(np.int64) << bits
    order |= members
    order.sort()
    order &= (1 << bits) - 1
    starts = np.cumsum(sizes * wanted) - sizes
    data = data._replace(rows=_own_clusters(data.rows, codes, len(sizes)))
    batch = Batched(data, data.ranks())
    row_bytes = max(1, batch.model_bytes() // len(codes)) * int(np.prod(batch.shape()))

    for alike in _size_classes(chosen, sizes, _FREE_PADDING_BYTES // row_bytes):
        length = -(-int(sizes[alike].max()) // 8) * 8
        for groups in in_slabs(alike, SLAB_BYTES // (length * row_bytes)):
            offsets = np.arange(length)
            last = sizes[groups, None] - 1
            index = order[starts[groups, None] + np.minimum(offsets, last)]
            stack = Data(
                picked(data.rows, index, offsets <= last),
                None if data.x_origin is None else data.x_origin[..., None, :],
                None if data.y_origin is None else data.y_origin[..., None],
            )
            yield groups, fit_stacked(stack, _within(method, data.rows, length))


def _size_classes(chosen: Array, sizes: Array, free_rows: int) -> Iterator[Array]:
    """Few classes, since each is compiled apart, in which most groups fill a third or more."""
    rest = chosen[np.argsort(-sizes[chosen], kind="stable")]
    while len(rest):
        excess = np.cumsum(np.maximum(sizes[rest[0]] - 3 * sizes[rest], 0))
        count = np.count_nonzero(excess <= free_rows)
        yield np.sort(rest[:count])
        rest = rest[count:]


def _own_clusters(rows: Rows, codes: Array, count: int) -> Rows:
    """Clusters numbered afresh in each group, so that no group keeps room for the others'."""
    if rows.labels is None or is_traced(rows.labels):
        return rows

    def renumbered(clusters: Array) -> Array:
        span = int(clusters.max()) + 1
        distinct, pairs = np.unique(codes.astype(np.int64) * span + clusters, return_inverse=True)
        firsts = np.searchsorted(distinct, np.arange(count) * span)
        return (pairs - firsts[codes]).astype(np.int32)

    return rows._replace(labels=tuple(np.apply_along_axis(renumbered, -1, x) for x in rows.labels))


def _within(method: Method, rows: Rows, length: int) -> Method:
    covariance = method.covariance
    if not isinstance(covariance, Clustered) or is_traced(rows.labels):
        return method
    sizes = tuple(min(size, length) for size in covariance.sizes)
    return dataclasses.replace(method, covariance=dataclasses.replace(covariance, sizes=sizes))


@Kernel
def dropped_by_group(keep: Array, codes: Array, *, shape: tuple[int, ...]) -> Array:
    counts = jnp.zeros((*keep.shape[:-1], shape[-1]), int).at[..., codes].add((~keep).astype(int))
    return jnp.broadcast_to(counts, shape)
