"""One model for the window that ends at each row; `windows` explains the layout."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, Tree, namespace
from regrax.core.batching import Batched, over_long_models
from regrax.core.chunking import Schedule, Work, bytes_per_item, map_chunks
from regrax.core.moments import Model, tally
from regrax.core.rows import Data, Rows, products
from regrax.core.staging import Kernel, rearrangement, revisit, when
from regrax.core.statistics import Estimate
from regrax.core.status import UNFINISHED, Status, flag, has
from regrax.inference.heteroskedastic import Heteroskedastic
from regrax.many.factor import Factor, factor_solution, merged, small_factor
from regrax.many.method import Method, conclude, fit_one
from regrax.many.spans import OverSpan, Span
from regrax.many.sums import joint_columns, joint_tally, row_tallies, summed_solution
from regrax.many.windows import Windows

# A window that one pass does not settle is fitted from its rows if it has at most this many,
# and else from merged factors, whose cost does not grow with the window.
_LONGEST_REFITTED = 512
_WIDEST_SPANNED = 20
_ROBUST_TROUBLE = Status.UNDEFINED_SE | Status.UNDEFINED_F | Status.NEGATIVE_VARIANCE


class Sums(NamedTuple):
    gram: Array
    tallies: Array


def fit_rolling(data: Data, windows: Windows, method: Method) -> Estimate:
    """The windows become a new last axis of the batch."""
    batch = Batched(data, data.ranks())
    if not batch.shape():
        return _fit_series(data, windows, method, refine=None)
    size = windows.n * _window_bytes(data.rows)
    if method.covariance is not None:
        size += windows.length * batch.model_bytes()

    def arguments(schedule: Schedule) -> tuple[Windows, Method]:
        return windows, dataclasses.replace(method, schedule=schedule)

    return over_long_models(_fit_series, batch, arguments, size, method.schedule)


def _window_bytes(rows: Rows) -> int:
    return 16 * (rows.X.shape[-1] + 3) ** 2


def _fit_series(data: Data, windows: Windows, method: Method, *, refine: bool | None) -> Estimate:
    rows, model, schedule = data.rows, method.model, method.schedule
    spanned = isinstance(method.covariance, Heteroskedastic) and rows.X.shape[1] <= _WIDEST_SPANNED
    if method.covariance is not None and not spanned:
        work = Work(windows.n, 2 * windows.length * bytes_per_item(rows), schedule)
        return map_chunks(_direct_fits, work, None, data, windows, method, refine=refine)

    if schedule.batch_size is not None:
        schedule = dataclasses.replace(schedule, batch_size=-(-schedule.batch_size // windows.tile))
    tile_bytes = windows.tile * _window_bytes(rows)
    work = Work(windows.tiles, tile_bytes * (4 if spanned else 1), schedule)
    # With a power of two of windows in a step, their entries would share the cache's sets.
    work = work._replace(efficient_step=work.step(True) | 1)
    all_tiles = Work(windows.blocks * windows.tiles_per_block, tile_bytes // 4)
    anchors = _anchors(rows, windows, model)
    parts = map_chunks(_tile_sums, all_tiles, None, rows, anchors, windows, model, refine=False)
    bases = _summed_bases(parts, windows)

    def fit_tiles(factors: Factor | None, refine: bool | None) -> Estimate:
        shared = data, anchors, windows, method
        return map_chunks(_tile_fits, work, (bases, factors), *shared, refine=refine)

    def with_factors() -> Estimate:
        parts = map_chunks(_tile_factors, all_tiles, None, rows, windows, model, refine=False)
        return fit_tiles(_merged_bases(parts, windows), True)

    if windows.length <= _LONGEST_REFITTED or spanned or refine is False:
        return _by_row(fit_tiles(None, refine), n=windows.n)
    fits = fit_tiles(None, False)
    return _by_row(when((fits.status >= UNFINISHED).any(), with_factors, fits), n=windows.n)


@Kernel
def _anchors(rows: Rows, windows: Windows, model: Model) -> tuple[Array, Array]:
    return windows.anchors(rows, model)


def _anchor_of(tile: Array, anchors: tuple[Array, Array], windows: Windows) -> tuple[Array, Array]:
    block = tile // windows.tiles_per_block
    return anchors[0][block], anchors[1][block]


def _tile_sums(
    tiles: Array,
    _: None,
    rows: Rows,
    anchors: Tree,
    windows: Windows,
    model: Model,
    *,
    refine: bool,
) -> list[Sums]:
    def total(part: Rows, tile: Array) -> Sums:
        columns = joint_columns(part, *_anchor_of(tile, anchors, windows), model)
        tallies = row_tallies(part, model)
        gram = products(part.weigh(columns), columns)
        return Sums(gram, None if tallies is None else tallies.sum(axis=0))

    each = jax.vmap(lambda tile: [total(part, tile) for part in windows.parts(rows, tile)])
    return each(tiles.astype(np.int32))


def _tile_factors(
    tiles: Array, _: None, rows: Rows, windows: Windows, model: Model, *, refine: bool
) -> list[Factor]:
    each = jax.vmap(lambda tile: [small_factor(x, model) for x in windows.parts(rows, tile)])
    return each(tiles.astype(np.int32))


def _add(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.add, first, second)


@Kernel
def _summed_bases(parts: list[Sums], windows: Windows) -> Sums:
    return windows.bases(parts, _add)


@Kernel
def _merged_bases(parts: list[Factor], windows: Windows) -> Factor:
    return windows.bases(parts, merged)


def _window_sums(
    tile: Array, base: Sums, rows: Rows, anchor: tuple[Array, Array], windows: Windows, model: Model
) -> Sums:
    """The sums of the windows that end in one tile."""

    def by_row(part: Rows) -> tuple[Array, Array, Array]:
        columns = joint_columns(part, *anchor, model)
        return part.weigh(columns).T, columns.T, row_tallies(part, model)

    def grown(total: Sums, row: tuple[Array, Array, Array]) -> Sums:
        return _add(total, Sums(row[0][:, None] * row[1], row[2]))

    entering = by_row(windows.entering(rows, tile))
    sums = lax.scan(lambda total, row: (grown(total, row),) * 2, base, entering)[1]
    if windows.expands:
        return sums
    empty, leaving = jax.tree.map(jnp.zeros_like, base), by_row(windows.leaving(rows, tile))
    later = lax.scan(lambda total, row: (grown(total, row), total), empty, leaving, reverse=True)[1]
    return _add(sums, later)


def _tile_fits(
    tiles: Array,
    bases: tuple[Sums, Factor | None],
    data: Data,
    anchors: Tree,
    windows: Windows,
    method: Method,
    *,
    refine: bool,
) -> Estimate:
    model, tiles, factors = method.model, tiles.astype(np.int32), bases[1]
    ends = (tiles[:, None] * windows.tile + jnp.arange(windows.tile, dtype=np.int32)).ravel()

    def quickly(span: Span, sums: Sums) -> Estimate:
        nobs = joint_tally(*sums, model).nobs
        sums = jax.tree.map(lambda x: jnp.where(_is_wanted(span.end, nobs, windows), x, 0), sums)
        solution = summed_solution(sums.gram, sums.tallies, span.anchor, model)
        if not isinstance(method.covariance, Heteroskedastic):
            return conclude(data, solution, method)._replace(nobs=nobs)
        over_span = dataclasses.replace(method, covariance=OverSpan(method.covariance))
        fit = conclude(data._replace(rows=span), solution, over_span)  # type: ignore[arg-type]
        status = fit.status | flag(has(fit.status, _ROBUST_TROUBLE), UNFINISHED)
        return fit._replace(nobs=nobs, status=status)

    def tile_fits(tile: Array, base: Sums, ends: Array) -> Estimate:
        anchor = _anchor_of(tile, anchors, windows)
        sums = _window_sums(tile, base, data.rows, anchor, windows, model)
        return jax.vmap(lambda end, x: quickly(Span(data.rows, windows, tile, anchor, end), x))(
            ends, sums
        )

    def accurately(end: Array) -> Estimate:
        if factors is None:
            rows = windows.whole(data.rows, end)
            return fit_one(data._replace(rows=rows), method, refine=True)
        base = jax.tree.map(lambda x: x[end // windows.tile - tiles[0]], factors)
        factor = merged(base, small_factor(windows.beyond_base(data.rows, end), model))
        return conclude(data, factor_solution(factor, model), method)

    fits = jax.vmap(tile_fits)(tiles, bases[0], ends.reshape(len(tiles), windows.tile))
    fits = jax.tree.map(lambda x: x.reshape(len(ends), *x.shape[2:]), fits)
    if refine:
        fits = revisit(fits.status >= UNFINISHED, accurately, ends, fits)
    return jax.tree.map(lambda x: x.reshape(len(tiles), windows.tile, *x.shape[1:]), fits)


def _is_wanted(end: Array, nobs: Array, windows: Windows) -> Array:
    return (nobs >= windows.least) & (end >= windows.first) & (end < windows.n)


def _direct_fits(
    ends: Array, _: None, data: Data, windows: Windows, method: Method, *, refine: bool
) -> Estimate:
    def fit(end: Array) -> Estimate:
        rows = windows.whole(data.rows, end)
        nobs = tally(rows, method.model).nobs
        rows = rows.keeping(_is_wanted(end, nobs, windows))
        return fit_one(data._replace(rows=rows), method, refine=refine)._replace(nobs=nobs)

    return jax.vmap(fit)(ends.astype(np.int32))


@rearrangement
def _by_row(fits: Estimate, *, n: int) -> Estimate:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:n], fits)


@rearrangement
def dropped_by_window(keep: Array, *, length: int, shape: tuple[int, ...]) -> Array:
    xp = namespace(keep)
    totals = xp.cumsum(~keep, axis=-1)
    earlier = xp.pad(totals, [(0, 0)] * (keep.ndim - 1) + [(length, 0)])[..., : keep.shape[-1]]
    return xp.broadcast_to(totals - earlier, shape)
