"""Sums down each column of a wide matrix, read in the order in which it lies in memory.

The driver cuts the columns into blocks, a block into strips and a strip into tiles. A tile fits
the cache while it is widened, shifted and multiplied by what all columns share.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, Constant, Tree, is_traced, static
from regrax.core.chunking import Schedule, Work, fits_one_block, map_chunks, runs_on_cpu, sum_chunks
from regrax.core.moments import Model, ResponseMoments, Tally, tally, target
from regrax.core.rows import Rows, finite
from regrax.core.staging import Kernel

_TILE_ROWS = 1024
_STRIP_COLUMNS = 64
_WIDEST_TALL = 256
# A column is shifted by its mean over this many rows, which are spread evenly.
_ANCHORS = 8
# The sum of this many squared differences of bytes fits an int32.
_MOST_BYTE_ROWS = 1 << 15


@static
class Layout:
    # Which axis of the stored arrays runs over the rows.
    row_axis: int
    # Whether a NaN in a column leaves that row out of it.
    skips_nan: bool = False


class Sheet(NamedTuple):
    """m columns, as the `y` of `Rows`, with whichever weights and masks differ between them."""

    stored: Rows
    layout: Layout

    @classmethod
    def of(cls, rows: Rows, skips_nan: bool = False) -> "Sheet":
        """From (m, n) arrays. Traced ones are taken to be transposes, which XLA then cancels."""
        y = rows.y
        upright = y.strides[0] < y.strides[1] if isinstance(y, np.ndarray) else is_traced(y)
        return cls(_transposed(rows) if upright else rows, Layout(int(not upright), skips_nan))

    @property
    def by_column(self) -> Rows:
        return self.stored if self.layout.row_axis else _transposed(self.stored)

    @property
    def has_gaps(self) -> bool:
        """Whether the columns may differ in their rows or weights."""
        return self.layout.skips_nan or len(jax.tree.leaves(self.stored)) > 1

    @property
    def shape(self) -> tuple[int, int]:
        """(n, m)."""
        return self.stored.y.shape[:: -1 if self.layout.row_axis else 1]

    def ordered(self, of_rows: Any, of_columns: Any) -> tuple[Any, Any]:
        return (of_columns, of_rows) if self.layout.row_axis else (of_rows, of_columns)

    def beside(self, part: Callable[[Array], Array], common: Rows) -> Rows:
        """`part` of each stored array, and the `common` vectors shaped to broadcast with them."""
        own = jax.tree.map(part, self.stored)
        common = jax.tree.map(lambda x: jnp.expand_dims(x, 1 - self.layout.row_axis), common)
        rows = Rows(*(b if a is None else a for a, b in zip(own, common, strict=True)))
        return rows.keeping(rows.y == rows.y if self.layout.skips_nan else None)


def host_view(values: Any) -> Any:
    """A large JAX array on the CPU as a NumPy array, whose transpose is no copy."""
    on_cpu = isinstance(values, jax.Array) and not is_traced(values) and runs_on_cpu(values)
    return np.asarray(values) if on_cpu and not fits_one_block(None, values.nbytes) else values


def _transposed(arrays: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.T, arrays)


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
        n = columns.shape[1]
        count = min(_ANCHORS, n if pairs is not None else 1 + n // 32)
        if not jax.tree.leaves(common):
            return cls(common, columns, pairs, np.arange(count) * (n // count))
        return cls(common, columns, pairs, _counted_rows(common, count=count))


@Kernel
def _counted_rows(rows: Rows, *, count: int) -> Array:
    mass = rows.mass()
    ranks = jnp.cumsum(rows.keep if mass is None else mass > 0, dtype=np.int32)
    wanted = jnp.arange(count, dtype=np.int32) * (ranks[-1] // count)
    return jnp.argmax(ranks > wanted[:, None], axis=1)


class ColumnSums(NamedTuple):
    shift: Array
    moments: ResponseMoments
    pairs: Array
    # Only beside `pairs`, and only if there are weights or frequencies.
    tally: Tally | None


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
    (n, m), job = (
        sheet.shape,
        _Job(Constant(finish), Constant(finish_bytes), features, model, shared),
    )
    on_cpu = runs_on_cpu((sheet, features))
    traced = is_traced((sheet, job, extras))
    if m <= _WIDEST_TALL and n > _TILE_ROWS and schedule == Schedule() and not traced:
        return _finish_all(_tall_sums(sheet, features, model), extras, job)
    size = finish_bytes + sum(n * leaf.dtype.itemsize for leaf in jax.tree.leaves(sheet))
    strip = Work(m, size, efficient_step=_strip_width(features)).step(on_cpu)
    block = max(Work(m, size).block(on_cpu) // _STRIP_COLUMNS * _STRIP_COLUMNS, strip)
    schedule = dataclasses.replace(schedule, batch_size=schedule.batch_size or block)
    work = Work(m, size, schedule, steps_per_block=1)
    if schedule.mesh is None and traced:
        return map_chunks(_part_of_sheet, work, extras, sheet, job, refine=False)
    return map_chunks(_own_sheet, work, (sheet.by_column, extras), sheet.layout, job, refine=False)


def _strip_width(features: Features) -> int:
    """Wide enough to repay reading the features again."""
    count = sum(len(x) for x in (features.columns, features.pairs) if x is not None)
    return _STRIP_COLUMNS * min(1 + count // 128, 4)


def _own_sheet(positions: Array, items: Tree, layout: Layout, job: _Job, *, refine: bool) -> Tree:
    rows, extras = items
    sheet = Sheet(rows if layout.row_axis else _transposed(rows), layout)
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
    rows = _transposed(sheet.by_column), features.common
    own, common = jax.tree.map(lambda x: x[features.anchors], rows)
    shift = _shifts(Sheet(own, layout).beside(lambda x: x, common), model, axis=0)
    work = Work(n, m * model.real.itemsize, efficient_step=_TILE_ROWS // 4)
    items = *rows, _transposed((features.columns, features.pairs))
    return ColumnSums(shift, *sum_chunks(_whole_row_sums, work, items, shift, layout, model))


def _whole_row_sums(fresh: Array, items: Tree, shift: Array, layout: Layout, model: Model) -> Tree:
    own, common, shared = items
    rows = Sheet(own, layout).beside(lambda x: x, common.keeping(fresh))
    return _sums(rows, _transposed(shared), shift, model, 0)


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
    columns = start + jnp.arange(width, dtype=np.int32)
    cells = sheet.ordered(jnp.expand_dims(anchors, 1 - axis), jnp.expand_dims(columns, axis))
    sample = sheet.beside(
        lambda x: x.at[cells].get(mode="promise_in_bounds", wrap_negative_indices=False),
        jax.tree.map(lambda x: x[anchors], features.common),
    )
    # Fused with the subtraction, the shift keeps XLA from vectorising it.
    shift = lax.optimization_barrier(_shifts(sample, model, axis=axis))
    work = Work(n, width * model.real.itemsize, efficient_step=_TILE_ROWS)
    rows = jnp.arange(n, dtype=np.int32), features.common
    sums = sum_chunks(_tile_sums, work, rows, start, shift, sheet, features, model)
    return ColumnSums(shift, *sums)


@Kernel
def _shifts(sample: Rows, model: Model, *, axis: int) -> Array:
    """The mean of the values that count, or else 0, which can only cost a refit.

    It is exact for a constant column, and whole for integers.
    """
    values = sample.y.astype(model.real)
    counted = sample.weigh(sample.kept(jnp.ones_like(values))) > 0
    some = jnp.max(values, axis, keepdims=True, where=counted, initial=-np.inf)
    shift = some.squeeze(axis) + jnp.mean(values - some, axis, where=counted)
    shift = shift if jnp.issubdtype(sample.y.dtype, jnp.floating) else jnp.floor(shift)
    return lax.stop_gradient(finite(shift))


def _tile_sums(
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
    return _sums(rows, parts, shift, model, sheet.layout.row_axis)


def _sums(
    rows: Rows, features: tuple[Array, Array], shift: Array, model: Model, axis: int
) -> tuple[ResponseMoments, Array, Tally | None]:
    """The rows of a tile lie along `axis`."""

    def times(shared: Array, values: Array) -> Array:
        product = lax.dot_general(shared, values, (((1,), (axis,)), ((), ())))
        # Left to itself, XLA would swap the factors to save the transpose, and take twice as long.
        return lax.optimization_barrier(product).T

    (columns, pairs), shift = features, jnp.expand_dims(shift, axis)
    z, spread = target(rows, shift, 1.0, model), None
    if rows.y.dtype.itemsize == 1 and rows.mass() is None and z.shape[axis] <= _MOST_BYTE_ROWS:
        whole = rows.kept(rows.y.astype(np.int32) - shift.astype(np.int32) * model.intercept)
        square = jnp.sum(whole * whole, axis, np.int32).astype(model.real)
    else:
        square = jnp.sum(rows.weigh(z) * z, axis)
    if not model.intercept:
        deviations = rows.masked(rows.y - shift)
        weighted = rows.weigh(deviations)
        spread = weighted.sum(axis), (weighted * deviations).sum(axis)
    moments = ResponseMoments(times(columns, rows.weigh(z)), square, spread)
    if pairs is None:
        return moments, None, None
    pairs = times(pairs, rows.weigh(rows.kept(jnp.ones_like(z))))
    if rows.mass() is None:
        return moments, pairs, None
    each = jax.tree.map(lambda x: jnp.broadcast_to(x, z.shape), rows._replace(X=z))
    return moments, pairs, jax.vmap(tally, (1 - axis, None))(each, model)
