"""One result for each column of a wide matrix, from its products with what all columns share.

The columns are cut into blocks, a block into strips and a strip into tiles. A tile fits the
cache while it is widened, shifted and multiplied, and is never turned from how it lies in memory.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import (
    Array,
    Constant,
    Tree,
    barrier,
    constant,
    divide,
    finite,
    leaves,
    namespace,
    static,
    where,
)
from regrax.backend.profile import profile_of
from regrax.fit.moments import ResponseMoments, Scaling, Tally
from regrax.fit.rows import Model, Rows
from regrax.linalg.products import products
from regrax.runtime.feeding import along_last_axis
from regrax.runtime.mapping import map_chunks, map_items
from regrax.runtime.programs import portable
from regrax.runtime.reducing import sum_chunks
from regrax.runtime.work import Schedule, Work, bytes_per_item, round_up

# A column is shifted by its mean over this many rows, which are spread evenly.
_ANCHORS = 8
_TILE_ROWS, _STRIP_COLUMNS = 1024, 64
# Fewer columns are too few to share among threads, which take blocks of rows instead.
_WIDEST_UNCUT = 256


@static
class Layout:
    # Whether the columns lie side by side in memory, as those of a C-ordered (n, m) matrix do.
    upright: bool
    # Whether a NaN in a column leaves that row out of it.
    skips_nan: bool = False

    @classmethod
    def of(cls, columns: Array, skips_nan: bool = False) -> "Layout":
        """For (m, n) columns. JAX's are taken to be a transpose, which XLA then cancels."""
        strides = getattr(columns, "strides", (0, 1))
        return cls(strides[0] < strides[1], skips_nan)


class Features(NamedTuple):
    """What all columns share."""

    # The weights, frequencies and mask alone.
    common: Rows
    # (q, n). Their weighted products with each column are summed.
    columns: Array
    # (r, n), or None. These are summed with each column's own weights and mask.
    pairs: Array
    anchors: Array

    @classmethod
    def of(cls, rows: Rows, columns: Array, pairs: Array) -> "Features":
        common = Rows(None, None, rows.weights, rows.frequencies, rows.keep)
        xp, n = namespace(columns), columns.shape[1]
        count = min(_ANCHORS, n if pairs is not None else 1 + n // 32)
        anchors = xp.arange(count) * (n // count)
        if leaves(common):
            counted = common.keep if common.mass() is None else common.mass() > 0
            anchors = (counted & (xp.arange(n) >= anchors[:, None])).argmax(axis=1)
        return cls(common, columns, pairs, anchors)


class ColumnSums(NamedTuple):
    shift: Array
    moments: ResponseMoments
    pairs: Array
    # Only beside `pairs`, and only if there are weights or frequencies.
    tally: Tally | None


class Sheet(NamedTuple):
    """How columns are summed. They come as the `y` of `Rows`, (m, n), with any own weights."""

    features: Features
    layout: Layout
    model: Model


def map_columns(
    finish: Callable[..., Tree],
    columns: Rows,
    extras: Tree,
    sheet: Sheet,
    *shared: Tree,
    schedule: Schedule,
    finish_bytes: int,
) -> Tree:
    """`finish((sums, extra), *shared)` for each column, which takes about `finish_bytes`."""
    m, job = len(columns.y), Constant((finish, finish_bytes))
    if m <= _WIDEST_UNCUT and schedule == Schedule():
        return _finished(_strip_sums(None, columns, sheet), extras, job, shared)
    if schedule.batch_size is None:
        work = Work(m, bytes_per_item(columns) + finish_bytes)
        profile, strip = profile_of((columns, sheet)), _strip_width(sheet.features)
        widest = max(work.block(profile), work._replace(efficient_step=strip).step(profile))
        width = -(-m // round_up(-(-m // widest), work.threads(profile)))
        width = round_up(width, _STRIP_COLUMNS) if widest > _STRIP_COLUMNS else width
        schedule = dataclasses.replace(schedule, batch_size=width)
    work = Work(m, bytes_per_item(columns) + finish_bytes, schedule, steps_per_block=1)
    return map_chunks(_block, work, (as_items(columns, sheet), extras), sheet, job, shared)


def _transposed(arrays: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.T, arrays)


def as_items(columns: Rows, sheet: Sheet) -> Tree:
    """For the runtime, which then never turns the whole matrix."""
    return along_last_axis(_transposed(columns)) if sheet.layout.upright else columns


def _strip_width(features: Features) -> int:
    """Wide enough to repay reading the features again."""
    count = sum(len(x) for x in (features.columns, features.pairs) if x is not None)
    return _STRIP_COLUMNS * min(1 + count // 128, 4)


def _block(_: Array, items: tuple[Rows, Tree], sheet: Sheet, job: Constant, shared: Tree) -> Tree:
    (columns, extras), (m, n) = items, items[0].y.shape
    size = min(n, _TILE_ROWS) * sheet.model.real.itemsize
    width = Work(m, size, efficient_step=_strip_width(sheet.features)).step(profile_of())
    work = Work(m, size, Schedule(width // _STRIP_COLUMNS * _STRIP_COLUMNS))
    sums = map_chunks(_strip_sums, work, as_items(columns, sheet), sheet)
    return _finished(sums, extras, job, shared)


def _finished(sums: ColumnSums, extras: Tree, job: Constant, shared: Tree) -> Tree:
    finish, size = job.value
    work = Work(len(sums.shift), size // 4, efficient_step=16, portable=True)
    return map_items(finish, work, (sums, extras), *shared)


def _strip_sums(_positions: Array, columns: Rows, sheet: Sheet) -> ColumnSums:
    (m, n), (features, layout, model) = columns.y.shape, sheet
    own = _transposed(columns) if layout.upright else along_last_axis(columns)
    items = own, features.common, along_last_axis((features.columns, features.pairs))
    shift = _shifts(columns, features.common, features.anchors, layout, model)
    work = Work(n, m * model.real.itemsize, efficient_step=_TILE_ROWS, portable=True)
    return ColumnSums(shift, *sum_chunks(_tile_sums, work, items, shift, layout, model))


def _beside(own: Rows, common: Rows, layout: Layout, axis: int) -> Rows:
    """The columns' own arrays, whose rows lie along `axis`, with the common ones to broadcast."""
    common = jax.tree.map(lambda x: x[None] if axis else x[:, None], common)
    rows = Rows(*(b if a is None else a for a, b in zip(own, common, strict=True)))
    rows = rows.keeping(None if own.keep is None else common.keep)
    return rows.keeping(rows.y == rows.y if layout.skips_nan else None)


@portable
def _shifts(columns: Rows, common: Rows, anchors: Array, layout: Layout, model: Model) -> Array:
    """The mean of the anchors that count, or else 0, which can only cost a refit.

    It is exact for a constant column, and whole for integers.
    """
    own = jax.tree.map(lambda x: x.T[anchors] if layout.upright else x[:, anchors].T, columns)
    sample = _beside(own, jax.tree.map(lambda x: x[anchors], common), layout, 0)
    xp, values = namespace(own), sample.y.astype(model.real)
    counted = sample.weigh(sample.kept(xp.ones_like(values))) > 0
    some = where(counted, values, -np.inf).max(axis=0)
    rest = where(counted, values - some, 0).sum(axis=0)
    shift = some + divide(rest, counted.sum(axis=0).astype(model.real))
    shift = xp.floor(shift) if sample.y.dtype.kind in "biu" else shift
    # Fused with the subtraction, the shift keeps XLA from vectorising it.
    return barrier(constant(finite(shift)))


def _tile_sums(fresh: Array, tile: Tree, shift: Array, layout: Layout, model: Model) -> Tree:
    own, common, features = tile
    xp, axis, (columns, pairs) = namespace(own), int(not layout.upright), _transposed(features)
    rows = _beside(_transposed(own) if axis else own, common.keeping(fresh), layout, axis)

    def times(shared: Array, values: Array) -> Array:
        # Left to itself, XLA would swap the factors to save the transpose, and take twice as long.
        return barrier(products(shared, values, axis)).T

    scaling = Scaling(None, xp.expand_dims(shift, axis))
    z = rows.target(scaling.y_shift, model)
    weighted, spread = rows.weigh(z), scaling.spread(rows, model, axis)
    moments = ResponseMoments(times(columns, weighted), (weighted * z).sum(axis), spread)
    if pairs is None:
        return moments, None, None
    pairs = times(pairs, rows.weigh(rows.kept(xp.ones_like(z))))
    if rows.mass() is None:
        return moments, pairs, None
    each = jax.tree.map(lambda x: xp.broadcast_to(x, z.shape), rows)
    return moments, pairs, Tally.of(each, model, axis)
