"""One model for each group of rows, whatever the groups' sizes and order.

Groups that cannot be fitted from their sums are gathered into stacks of similar length.
"""

import math
from collections.abc import Iterator

import jax
import numpy as np

from regrax.backend.arrays import Array, Tree, namespace, segment_sum, updated
from regrax.backend.control import with_derivative
from regrax.backend.placement import is_traced
from regrax.fit.rows import Data, Origins, Rows
from regrax.fit.statistics import Estimate
from regrax.inference.covariance import Method
from regrax.many.group_sums import can_be_summed, summed_attempts
from regrax.many.stacked import fit_stacked
from regrax.runtime.batching import Batched
from regrax.runtime.fallback import fallback
from regrax.runtime.programs import portable
from regrax.runtime.work import Cover, Schedule, round_up

_FREE_PADDING_BYTES = 1 << 20
_SLAB_BYTES = 1 << 24


def fit_groups(
    data: Data, method: Method, schedule: Schedule, *, codes: Array, count: int
) -> Estimate:
    """`codes`, on the host, give each row's group; every group has a row."""

    def gathered(data: Data, chosen: Array) -> Estimate:
        return _gathered(data, codes, chosen, method, schedule)

    def summed(data: Data) -> Estimate:
        attempts = summed_attempts(data, codes, count, method.model, schedule)
        return fallback(attempts, lambda chosen: gathered(data, chosen), concrete=True)

    if not can_be_summed(data, codes, count, method):
        return gathered(data, np.arange(count))
    # The solver's own derivative rule keeps one group's failure from the others.
    return with_derivative(summed, lambda _, data: gathered(data, np.arange(count)))(data)


def _gathered(
    data: Data, codes: Array, chosen: Array, method: Method, schedule: Schedule
) -> Estimate:
    """Fits of the chosen groups, which are in order."""
    wanted = updated(np.zeros(codes.max() + 1, bool), chosen, True)
    order = _sorted_rows(codes, np.flatnonzero(wanted[codes]))
    sizes = np.bincount(codes)[chosen]
    starts = np.cumsum(sizes) - sizes
    batch, (x_origin, y_origin, _) = Batched(data, data.ranks()), data.origins
    row_bytes = max(1, batch.model_bytes() // len(codes)) * math.prod(batch.shape())
    # Traced labels cannot be numbered afresh, so each group keeps room for all of them.
    renumbered = not is_traced(data.rows.labels)
    rows = _own_clusters(data.rows, codes, len(wanted)) if renumbered else data.rows
    origins = Origins(
        None if x_origin is None else x_origin[..., None, :],
        None if y_origin is None else y_origin[..., None],
    )

    parts, places, filled = [], np.empty(len(sizes), np.int32), 0
    for groups, length in _slabs(sizes, row_bytes):
        offsets, last = np.arange(length), sizes[groups, None] - 1
        index = order[starts[groups, None] + np.minimum(offsets, last)]
        stack = Data(portable(Rows.picked)(rows, index, offsets <= last), origins)
        parts.append(fit_stacked(stack, method.within(length) if renumbered else method, schedule))
        places[groups], filled = filled + np.arange(len(groups)), filled + len(groups)
    return _interleaved(parts, places, axis=len(batch.shape()))


def _sorted_rows(codes: Array, members: Array) -> Array:
    """Sorting each code and row as one integer is several times faster than a stable argsort."""
    bits = len(codes).bit_length()
    order = codes[members].astype(np.int64)
    order <<= bits
    order |= members
    order.sort()
    order &= (1 << bits) - 1
    return order


@portable
def _interleaved(parts: list[Tree], places: Array, *, axis: int) -> Tree:
    xp = namespace(parts, places)
    return jax.tree.map(lambda *x: xp.take(xp.concatenate(x, axis), places, axis), *parts)


def _slabs(sizes: Array, row_bytes: int) -> Iterator[tuple[Array, int]]:
    """The groups that are gathered at once, and the length to which they are padded.

    There are few lengths, since each is compiled apart, and most groups fill a third or more.
    """
    rest = np.argsort(-sizes, kind="stable")
    while len(rest):
        excess = np.cumsum(np.maximum(sizes[rest[0]] - 3 * sizes[rest], 0))
        count = int(np.count_nonzero(excess <= _FREE_PADDING_BYTES // row_bytes))
        alike, length, rest = np.sort(rest[:count]), round_up(int(sizes[rest[0]]), 8), rest[count:]
        cover = Cover.evenly(count, max(_SLAB_BYTES // (length * row_bytes), 1))
        yield from ((alike[start : start + cover.length], length) for start in cover.starts)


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
