"""One result for each column of a wide matrix, from sums down that column.

The driver cuts the columns into blocks, a block into strips and a strip into tiles. A tile fits
the cache while it is widened, shifted and multiplied by what all columns share.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, Constant, Tree, is_traced
from regrax.core.chunking import Schedule, Work, map_chunks, runs_on_cpu, sum_chunks
from regrax.core.moments import Model
from regrax.core.rows import Rows
from regrax.many.sheets import (
    ColumnSums,
    Features,
    Layout,
    Sheet,
    column_shifts,
    tile_sums,
    transposed,
)

_TILE_ROWS = 1024
_STRIP_COLUMNS = 64
_WIDEST_TALL = 256


class _Job(NamedTuple):
    finish: Constant
    finish_bytes: Constant
    features: Features
    model: Model
    shared: Tree


def map_columns(
    finish: Callable[..., Tree],
    sheet: Sheet,
    extras: Tree,
    features: Features,
    *shared: Tree,
    model: Model,
    schedule: Schedule,
    finish_bytes: int,
) -> Tree:
    """`finish(sums, extra, *shared)` for each column, which takes about `finish_bytes`."""
    n, m = sheet.shape
    job = _Job(Constant(finish), Constant(finish_bytes), features, model, shared)
    traced = is_traced((sheet, job, extras))
    if m <= _WIDEST_TALL and n > _TILE_ROWS and schedule == Schedule() and not traced:
        return _finish_all(_tall_sums(sheet, features, model), extras, job)
    size = finish_bytes + sum(n * leaf.dtype.itemsize for leaf in jax.tree.leaves(sheet))
    work = Work(m, size, schedule, _strip_width(features), steps_per_block=1)
    if schedule.batch_size is None:
        block = _block_width(work, runs_on_cpu((sheet, features)))
        work = work._replace(schedule=dataclasses.replace(schedule, batch_size=block))
    if schedule.mesh is None and traced:
        return map_chunks(_part_of_sheet, work, extras, sheet, job, refine=False)
    return map_chunks(_own_sheet, work, (sheet.by_column, extras), sheet.layout, job, refine=False)


def _block_width(work: Work, on_cpu: bool) -> int:
    """Whole strips, as far as memory allows, in blocks that share out evenly over threads."""
    strip, workers = work.step(on_cpu), work.workers(on_cpu)
    widest = max(Work(work.count, work.item_bytes).block(on_cpu), strip)
    if widest <= _STRIP_COLUMNS or work.count <= widest:
        return widest
    blocks = math.ceil(work.count / widest / workers) * workers
    return math.ceil(work.count / blocks / _STRIP_COLUMNS) * _STRIP_COLUMNS


def _strip_width(features: Features) -> int:
    """Wide enough to repay reading the features again."""
    count = sum(len(x) for x in (features.columns, features.pairs) if x is not None)
    return _STRIP_COLUMNS * min(1 + count // 128, 4)


def _own_sheet(positions: Array, items: Tree, layout: Layout, job: _Job, *, refine: bool) -> Tree:
    rows, extras = items
    sheet = Sheet(rows if layout.row_axis else transposed(rows), layout)
    return _part_of_sheet(positions - positions[0], extras, sheet, job, refine=refine)


def _part_of_sheet(
    positions: Array, extras: Tree, sheet: Sheet, job: _Job, *, refine: bool
) -> Tree:
    tile_bytes = min(sheet.shape[0], _TILE_ROWS) * job.model.real.itemsize
    width = Work(0, tile_bytes, efficient_step=_strip_width(job.features)).step(runs_on_cpu())
    work = Work(len(positions), tile_bytes, Schedule(width // _STRIP_COLUMNS * _STRIP_COLUMNS))
    shared = positions[0], sheet, job.features, job.model
    sums = map_chunks(_strip_sums, work, None, *shared, refine=False)
    return _finish_all(sums, extras, job)


def _finish_all(sums: ColumnSums, extras: Tree, job: _Job) -> Tree:
    work = Work(len(sums.shift), job.finish_bytes.value // 4, efficient_step=16)
    return map_chunks(_finished, work, (sums, extras), job.finish, job.shared, refine=False)


def _finished(_: Array, items: Tree, finish: Constant, shared: Tree, *, refine: bool) -> Tree:
    return jax.vmap(lambda *column: finish.value(*column, *shared))(*items)


def _tall_sums(sheet: Sheet, features: Features, model: Model) -> ColumnSums:
    """Too few columns to share among threads, which take blocks of rows instead."""
    (n, m), layout = sheet.shape, Layout(0, sheet.layout.skips_nan)
    rows = transposed(sheet.by_column), features.common
    own, common = jax.tree.map(lambda x: x[features.anchors], rows)
    shift = column_shifts(Sheet(own, layout).beside(lambda x: x, common), model, axis=0)
    work = Work(n, m * model.real.itemsize, efficient_step=_TILE_ROWS // 4)
    items = *rows, transposed((features.columns, features.pairs))
    return ColumnSums(shift, *sum_chunks(_whole_row_sums, work, items, shift, layout, model))


def _whole_row_sums(fresh: Array, items: Tree, shift: Array, layout: Layout, model: Model) -> Tree:
    own, common, shared = items
    rows = Sheet(own, layout).beside(lambda x: x, common.keeping(fresh))
    return tile_sums(rows, transposed(shared), shift, model, 0)


def _strip_sums(
    positions: Array,
    _: None,
    first: Array,
    sheet: Sheet,
    features: Features,
    model: Model,
    *,
    refine: bool,
) -> ColumnSums:
    start, width = (first + positions[0]).astype(np.int32), len(positions)
    n, axis, anchors = sheet.shape[0], sheet.layout.row_axis, features.anchors

    def at_anchors(leaf: Array) -> Array:
        corners = (sheet.ordered(row, start) for row in jnp.unstack(anchors.astype(np.int32)))
        rows = [lax.dynamic_slice(leaf, at, sheet.ordered(1, width)) for at in corners]
        return jnp.concatenate(rows, axis)

    sample = sheet.beside(at_anchors, jax.tree.map(lambda x: x[anchors], features.common))
    # Fused with the subtraction, the shift keeps XLA from vectorising it.
    shift = lax.optimization_barrier(column_shifts(sample, model, axis=axis))
    work = Work(n, width * model.real.itemsize, efficient_step=_TILE_ROWS)
    rows = jnp.arange(n, dtype=np.int32), features.common
    sums = sum_chunks(_sliced_sums, work, rows, start, shift, sheet, features, model)
    return ColumnSums(shift, *sums)


def _sliced_sums(
    fresh: Array,
    items: tuple[Array, Rows],
    start: Array,
    shift: Array,
    sheet: Sheet,
    features: Features,
    model: Model,
) -> Tree:
    index, common = items

    def own(leaf: Array) -> Array:
        corner, sizes = sheet.ordered(index[0], start), sheet.ordered(len(index), len(shift))
        return lax.dynamic_slice(leaf, corner, sizes, allow_negative_indices=False)

    def shared(leaf: Array) -> Array:
        return lax.dynamic_slice_in_dim(leaf, index[0], len(index), 1, allow_negative_indices=False)

    rows = sheet.beside(own, common.keeping(fresh))
    parts = jax.tree.map(shared, (features.columns, features.pairs))
    return tile_sums(rows, parts, shift, model, sheet.layout.row_axis)
