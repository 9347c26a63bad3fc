"""One model for each group of rows, whatever the groups' sizes and order.

Narrow classical models add each row's products to its group's sums, with no sorting. The others,
and those whose sums are not trusted, are gathered into stacks of similar length.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array, Attempt, Tree, namespace, segment_sum, updated, where
from regrax.backend.control import with_derivative
from regrax.fit.moments import JointSums, Scaling, joint_columns, row_tallies
from regrax.fit.rows import Data, Model, Origins, Rows
from regrax.fit.solve import summed_solution
from regrax.fit.statistics import Estimate, statistics
from regrax.fit.summary import summarise
from regrax.inference.covariance import Method
from regrax.linalg.products import outer_products, symmetric
from regrax.many.stacked import fit_stacked
from regrax.runtime.batching import Batched
from regrax.runtime.fallback import SLAB_BYTES, fallback
from regrax.runtime.mapping import map_items
from regrax.runtime.placement import is_traced
from regrax.runtime.programs import portable
from regrax.runtime.reducing import sum_chunks
from regrax.runtime.work import Cover, Schedule, Work, bytes_per_item, round_up

# Past this width, matrix products on gathered rows beat adding products row by row.
_MOST_SUMMED_PREDICTORS = 12
_MOST_TABLE_BYTES = 1 << 25
# A running float32 sum of more rows than this has too few digits.
_MOST_SUMMED_ROWS_IN_FLOAT32 = 512
_ROWS_AT_ONCE = 1024
_FREE_PADDING_BYTES = 1 << 20


def fit_groups(
    data: Data, codes: Array, count: int, method: Method, schedule: Schedule
) -> Estimate:
    """`codes`, on the host, give each row's group; every group has a row."""

    def gathered(data: Data, chosen: Array) -> Estimate:
        return _gathered(data, codes, chosen, method, schedule)

    def summed(data: Data) -> Estimate:
        attempts = _summed(data, codes, count, method.model, schedule)
        return fallback(attempts, lambda chosen: gathered(data, chosen), concrete=True)

    if not _can_be_summed(data, codes, count, method):
        return gathered(data, np.arange(count))
    # The solver's own derivative rule keeps one group's failure from the others.
    return with_derivative(summed, lambda _, data: gathered(data, np.arange(count)))(data)


def _can_be_summed(data: Data, codes: Array, count: int, method: Method) -> bool:
    k = data.rows.X.shape[-1]
    small = k <= _MOST_SUMMED_PREDICTORS and _table_bytes(count, k) <= _MOST_TABLE_BYTES
    if not (small and method.covariance is None and data.is_one_model()):
        return False
    wide = method.model.real == np.float64
    return bool(wide or np.bincount(codes).max() <= _MOST_SUMMED_ROWS_IN_FLOAT32)


def _table_bytes(count: int, k: int) -> int:
    return count * (k + 2) * (k + 3) * 4


def _summed(data: Data, codes: Array, count: int, model: Model, schedule: Schedule) -> Attempt:
    rows, row_bytes = data.rows, bytes_per_item(data.rows)
    anchors = _anchors(rows, codes, model, count=count)
    # Each step starts a table of its own, which its rows have to repay.
    step = max(1 << 15, _table_bytes(count, rows.X.shape[1]) // row_bytes)
    work = Work(len(codes), row_bytes, efficient_step=step)
    sums = sum_chunks(_group_sums, work, (rows, codes), anchors, model)
    work = Work(count, 3 * bytes_per_item(sums), schedule, portable=True)
    return map_items(_from_sums, work, (sums, anchors), data.origins, model)


@portable
def _anchors(rows: Rows, codes: Array, model: Model, *, count: int) -> tuple[Array, Array]:
    """A row that counts from each group, as its shift."""
    xp, counted = namespace(rows), rows.keep if rows.mass() is None else rows.mass() != 0
    places = codes if counted is None else where(counted, codes, count)
    index = updated(xp.zeros(count + 1, np.int32), places, xp.arange(len(codes), dtype=np.int32))
    X, y = (values[index[:-1]].astype(model.real) for values in (rows.X, rows.y))
    return X if model.intercept else xp.zeros_like(X), y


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


def _from_sums(group: tuple[Tree, Tree], origins: Origins, model: Model) -> Attempt:
    (pairs, tallies), anchor = group
    solution = summed_solution(JointSums(symmetric(pairs), tallies), Scaling(*anchor), model)
    return solution.attempt(statistics(summarise(solution, model, origins)))


def _gathered(
    data: Data, codes: Array, chosen: Array, method: Method, schedule: Schedule
) -> Estimate:
    """Fits of the chosen groups, which are sorted, from stacks of similar length."""
    sizes = np.bincount(codes)
    wanted = updated(np.zeros(len(sizes), bool), chosen, True)
    members = np.flatnonzero(wanted[codes])
    # Sorting each code and row as one integer is several times faster than a stable argsort.
    bits = len(codes).bit_length()
    order = codes[members].astype(np.int64) << bits
    order |= members
    order.sort()
    order &= (1 << bits) - 1
    starts = np.cumsum(sizes * wanted) - sizes
    batch, (x_origin, y_origin) = Batched(data, data.ranks()), data.origins
    row_bytes = max(1, batch.model_bytes() // len(codes)) * math.prod(batch.shape())
    # Traced labels cannot be numbered afresh, so each group keeps room for all of them.
    renumbered = not is_traced(data.rows.labels)
    rows = _own_clusters(data.rows, codes, len(sizes)) if renumbered else data.rows
    origins = Origins(
        None if x_origin is None else x_origin[..., None, :],
        None if y_origin is None else y_origin[..., None],
    )

    parts, places, filled = [], np.empty(len(sizes), np.int32), 0
    for alike in _size_classes(chosen, sizes, _FREE_PADDING_BYTES // row_bytes):
        length = round_up(int(sizes[alike].max()), 8)
        within = method.within(length) if renumbered else method
        slabs = Cover.evenly(len(alike), max(SLAB_BYTES // (length * row_bytes), 1))
        for groups in (alike[start : start + slabs.length] for start in slabs.starts):
            offsets, last = np.arange(length), sizes[groups, None] - 1
            index = order[starts[groups, None] + np.minimum(offsets, last)]
            stack = Data(portable(Rows.picked)(rows, index, offsets <= last), origins)
            parts.append(fit_stacked(stack, within, schedule))
            places[groups], filled = filled + np.arange(len(groups)), filled + len(groups)
    return _interleaved(parts, places[chosen], axis=len(batch.shape()))


@portable
def _interleaved(parts: list[Tree], places: Array, *, axis: int) -> Tree:
    xp = namespace(parts, places)
    return jax.tree.map(lambda *x: xp.take(xp.concatenate(x, axis), places, axis), *parts)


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

    def renumbered(clusters: Array) -> Array:
        span = int(clusters.max()) + 1
        distinct, pairs = np.unique(codes.astype(np.int64) * span + clusters, return_inverse=True)
        firsts = np.searchsorted(distinct, np.arange(count) * span)
        return (pairs - firsts[codes]).astype(np.int32)

    labels = jax.tree.map(lambda x: np.apply_along_axis(renumbered, -1, np.asarray(x)), rows.labels)
    return rows._replace(labels=labels)


@portable
def dropped_by_group(keep: Array, codes: Array, *, shape: tuple[int, ...]) -> Array:
    counts = segment_sum((~keep).T.astype(int), codes, shape[-1]).T
    return namespace(counts).broadcast_to(counts, shape)
