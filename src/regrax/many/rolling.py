"""One model for the window that ends at each row; `windows` explains the layout."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, Attempt, Tree, namespace
from regrax.backend.control import scan
from regrax.backend.profile import profile_of
from regrax.fit.factor import Factor, factor_solution, merged, small_factor
from regrax.fit.moments import JointSums, Scaling, Tally, joint_columns, row_tallies
from regrax.fit.rows import Data, Model, Rows
from regrax.fit.solve import summed_solution
from regrax.fit.statistics import Estimate
from regrax.inference.covariance import Dependence, Method
from regrax.linalg.products import gram_of
from regrax.many.models import ESTIMATE, attempt_fit, conclude, exact_fit
from regrax.many.spans import Span, robust_attempt
from regrax.many.windows import Windows, added
from regrax.runtime.batching import Batched, map_long_models
from regrax.runtime.fallback import fallback, map_at, map_attempts
from regrax.runtime.mapping import map_items
from regrax.runtime.programs import compiled, portable
from regrax.runtime.work import Schedule, Work, bytes_per_item

# A window whose sums are not trusted is fitted from its rows if it has at most this many, and
# else from merged factors, whose cost does not grow with the window.
_LONGEST_REFITTED = 512
_WIDEST_SPANNED = 20


def fit_rolling(data: Data, windows: Windows, method: Method, schedule: Schedule) -> Estimate:
    """The windows become a new last axis of the batch."""
    batch = Batched(data, data.ranks())
    size = windows.n * _window_bytes(data.rows)
    if method.covariance is not None:
        size += windows.length * batch.model_bytes()
    return map_long_models(_fit_series, batch, windows, method, model_bytes=size, schedule=schedule)


def _window_bytes(rows: Rows) -> int:
    return 16 * (rows.X.shape[-1] + 3) ** 2


def _fit_series(data: Data, windows: Windows, method: Method, schedule: Schedule) -> Estimate:
    rows, model, covariance = data.rows, method.model, method.covariance
    if covariance is not None and covariance.dependence is Dependence.TIME:
        method = method.within(windows.length)
    from_rows = Work(windows.n, 2 * windows.length * bytes_per_item(rows), schedule)
    shared = None, data, windows, method
    if covariance is not None and (
        covariance.dependence is not Dependence.NONE or rows.X.shape[1] > _WIDEST_SPANNED
    ):
        return map_attempts(_attempt_from_rows, _from_rows, from_rows, *shared)

    attempts = _from_sums(data, windows, method, schedule)
    if windows.length <= _LONGEST_REFITTED or covariance is not None:
        return fallback(attempts, lambda ends: map_at(ends, _from_rows, from_rows, *shared))

    def factors() -> tuple[Factor]:
        parts = map_items(_tile_factors, _all_tiles(rows, windows), None, rows, windows, model)
        return (_merged_bases(parts, windows),)

    work = Work(windows.n, 2 * _window_bytes(rows))
    return fallback(
        attempts, lambda ends, bases: map_at(ends, _from_factors, work, *shared, bases), factors
    )


def _all_tiles(rows: Rows, windows: Windows) -> Work:
    return Work(windows.blocks * windows.tiles_per_block, windows.tile * _window_bytes(rows) // 4)


def _from_sums(data: Data, windows: Windows, method: Method, schedule: Schedule) -> Attempt:
    rows, model = data.rows, method.model
    anchors = compiled(Windows.anchors)(windows, rows, model)
    parts = map_items(_tile_sums, _all_tiles(rows, windows), None, rows, anchors, windows, model)
    if schedule.batch_size is not None:
        schedule = dataclasses.replace(schedule, batch_size=-(-schedule.batch_size // windows.tile))
    size = windows.tile * _window_bytes(rows) * (1 if method.covariance is None else 4)
    work = Work(windows.tiles, size, schedule)
    # With a power of two of windows in a step, their entries would share the cache's sets.
    work = work._replace(efficient_step=work.step(profile_of(rows)) | 1)
    tiles = np.arange(windows.tiles, dtype=np.int32), _summed_bases(parts, windows)
    attempts = map_items(_tile_attempts, work, tiles, data, anchors, windows, method)
    return _by_row(attempts, n=windows.n)


def _anchor_of(tile: Array, anchors: tuple[Array, Array], windows: Windows) -> tuple[Array, Array]:
    block = tile // windows.tiles_per_block
    return anchors[0][block], anchors[1][block]


def _tile_sums(
    tile: Array, rows: Rows, anchors: Tree, windows: Windows, model: Model
) -> list[JointSums]:
    def total(part: Rows) -> JointSums:
        columns = joint_columns(part, *_anchor_of(tile, anchors, windows), model)
        tallies = row_tallies(part, model)
        return JointSums(
            gram_of(columns, part.mass()), None if tallies is None else tallies.sum(axis=0)
        )

    return [total(part) for part in windows.parts(rows, tile.astype(np.int32))]


def _tile_factors(tile: Array, rows: Rows, windows: Windows, model: Model) -> list[Factor]:
    return [small_factor(part, model) for part in windows.parts(rows, tile.astype(np.int32))]


@compiled
def _summed_bases(parts: list[JointSums], windows: Windows) -> JointSums:
    return windows.bases(parts)


@compiled
def _merged_bases(parts: list[Factor], windows: Windows) -> Factor:
    return windows.bases(parts, merged)


def _window_sums(span: Span, base: JointSums, model: Model) -> JointSums:
    """The sums of the windows that end in one tile."""
    rows, windows, tile, anchor = span

    def by_row(part: Rows) -> tuple[Array, Array, Array]:
        columns = joint_columns(part, *anchor, model)
        return part.weigh(columns).T, columns.T, row_tallies(part, model)

    def grown(total: JointSums, row: tuple[Array, Array, Array]) -> JointSums:
        return added(total, JointSums(row[0][:, None] * row[1], row[2]))

    entering = by_row(windows.entering(rows, tile))
    sums = scan(lambda total, row: (grown(total, row),) * 2, base, entering)[1]
    if windows.expands:
        return sums
    empty, leaving = jax.tree.map(jnp.zeros_like, base), by_row(windows.leaving(rows, tile))
    later = scan(lambda total, row: (grown(total, row), total), empty, leaving, reverse=True)[1]
    return added(sums, later)


def _tile_attempts(
    item: tuple[Array, JointSums], data: Data, anchors: Tree, windows: Windows, method: Method
) -> Attempt:
    (tile, base), model = item, method.model
    span = Span(data.rows, windows, tile, _anchor_of(tile, anchors, windows))

    def attempt(end: Array, sums: JointSums) -> Attempt:
        nobs = sums.moments(model).tally.nobs
        sums = jax.tree.map(lambda x: jnp.where(_is_wanted(end, nobs, windows), x, 0), sums)
        solution = summed_solution(sums, Scaling(*span.anchor), model)
        if method.covariance is None:
            fit, trusted = solution.attempt(conclude(data, solution, method))
        else:
            fit, trusted = robust_attempt(span, end, solution, data.origins, method)
        return Attempt(fit._replace(nobs=nobs), trusted)

    ends = tile * windows.tile + jnp.arange(windows.tile, dtype=np.int32)
    return jax.vmap(attempt)(ends, _window_sums(span, base, model))


def _is_wanted(end: Array, nobs: Array, windows: Windows) -> Array:
    return (nobs >= windows.least) & (end >= windows.first) & (end < windows.n)


def _window(end: Array, data: Data, windows: Windows, model: Model) -> tuple[Data, Array]:
    """One window's rows, or none if it is not fitted, and its observations."""
    end = end.astype(np.int32)
    rows = windows.whole(data.rows, end)
    nobs = Tally.of(rows, model).nobs
    return data._replace(rows=rows.keeping(_is_wanted(end, nobs, windows))), nobs


def _attempt_from_rows(end: Array, data: Data, windows: Windows, method: Method) -> Attempt:
    data, nobs = _window(end, data, windows, method.model)
    fit, trusted = attempt_fit(data, method, ESTIMATE)
    return Attempt(fit._replace(nobs=nobs), trusted)


def _from_rows(end: Array, data: Data, windows: Windows, method: Method) -> Estimate:
    data, nobs = _window(end, data, windows, method.model)
    return exact_fit(data, method, ESTIMATE)._replace(nobs=nobs)


def _from_factors(
    end: Array, data: Data, windows: Windows, method: Method, bases: Factor
) -> Estimate:
    end, model = end.astype(np.int32), method.model
    base = jax.tree.map(lambda leaf: leaf[end // windows.tile], bases)
    factor = merged(base, small_factor(windows.beyond_base(data.rows, end), model))
    return conclude(data, factor_solution(factor, model), method)


@portable
def _by_row(attempts: Attempt, *, n: int) -> Attempt:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])[:n], attempts)


@portable
def dropped_by_window(keep: Array, *, length: int, shape: tuple[int, ...]) -> Array:
    xp = namespace(keep)
    totals = xp.cumsum(~keep, axis=-1)
    earlier = xp.pad(totals, [(0, 0)] * (keep.ndim - 1) + [(length, 0)])[..., : keep.shape[-1]]
    return xp.broadcast_to(totals - earlier, shape)
