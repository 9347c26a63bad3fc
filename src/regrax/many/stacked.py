"""Fits of models stacked along leading axes, sharing a factorisation wherever they share X."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from regrax.core.arrays import Array, Tree, holds_jax, leaves, namespace, static
from regrax.core.batching import Batched, Shape, over_long_models, over_models
from regrax.core.chunking import Schedule, Work, bucket, bytes_per_item, map_chunks
from regrax.core.contrasts import Robust
from regrax.core.design import Design
from regrax.core.host import as_one_function, lies_on_host
from regrax.core.moments import Model
from regrax.core.rows import Data, Rows
from regrax.core.solve import Solution, quick_pass, solve
from regrax.core.staging import BriefKernel, Kernel, rearrangement
from regrax.core.statistics import Estimate, Summary, geometry_of, statistics, summarise
from regrax.core.status import UNFINISHED
from regrax.inference.scores import Covariance, Fitted, fitted_of

_MOST_BRIEF_PREDICTORS = 32
_MOST_BRIEF_ENTRIES = 1 << 14
_MOST_PADDED_BYTES = 1 << 21


@static
class Method:
    """How to fit. A `covariance` of None is the classical one."""

    model: Model
    covariance: Covariance | None = None
    schedule: Schedule = Schedule()


def fit_one(
    data: Data, method: Method, design: Design | None = None, *, refine: bool | None
) -> Estimate:
    solution = solve(data.rows, method.model, design, refine=refine is not False)
    return conclude(data, solution, method)


def conclude(data: Data, solution: Solution, method: Method) -> Estimate:
    return statistics(*_second_pass(data.rows, *_first_pass(data, solution, method), method))


def _first_pass(data: Data, solution: Solution, method: Method) -> tuple[Summary, Fitted | None]:
    summary = summarise(solution, method.model, data.x_origin, data.y_origin)
    return summary, None if method.covariance is None else fitted_of(solution, method.model)


def _second_pass(
    rows: Rows, summary: Summary, fitted: Fitted | None, method: Method
) -> tuple[Summary, Robust | None]:
    if method.covariance is None or fitted is None:
        return summary, None
    robust, status = method.covariance.robust(rows, fitted, summary)
    robust = robust._replace(floor=robust.floor + fitted.error**2)
    return summary._replace(status=summary.status | status), robust


@BriefKernel
def _fit_briefly(data: Data, method: Method) -> Callable[[], Estimate]:
    solution = quick_pass(data.rows, method.model)
    if method.covariance is None:
        return lambda: conclude(data, solution(), method)
    first = as_one_function(lambda: _first_pass(data, solution(), method))
    return functools.partial(statistics, *_second_pass(data.rows, *first, method))


_compiled_fit = Kernel(fit_one)
_compiled_solve = Kernel(solve)
_compiled_conclusion = Kernel(conclude)


def _fit_small(data: Data, method: Method) -> Estimate:
    """One model of NumPy data, padded so that data of other lengths share its compiled code."""
    data = Data(padded(data.rows), data.x_origin, data.y_origin)
    packed = _fit_briefly(data, method) if _is_brief(data) else None
    fit = _compiled_fit(data, method, refine=False) if packed is None else packed.fetch()
    if fit.status < UNFINISHED:
        return fit
    if method.covariance is None:
        return _compiled_fit(data, method, refine=True)
    # Apart, so that all covariances share the refinement, which is slow to compile.
    solution = _compiled_solve(data.rows._replace(labels=None), method.model, refine=True)
    return _compiled_conclusion(data, solution, method)


def _is_brief(data: Data) -> bool:
    n, k = data.rows.X.shape
    return k <= _MOST_BRIEF_PREDICTORS and n * (k + 1) <= _MOST_BRIEF_ENTRIES


def _fit_single(data: Data, method: Method) -> Estimate:
    if not holds_jax(data):
        if 8 * (data.rows.X.size + len(data.rows.X)) <= _MOST_PADDED_BYTES:
            return _fit_small(data, method)
        return fit_one(data, method, refine=None)
    if lies_on_host(data) and _is_brief(data):
        rows, *origins = jax.tree.map(np.asarray, data)
        if packed := _fit_briefly(Data(padded(rows, method.model.real), *origins), method):
            fit = packed.to_device()
            finished = np.asarray(fit.status) < UNFINISHED
            return fit if finished else _compiled_fit(data, method, refine=True)
    return over_models(fit_one, Batched(data, data.ranks()), method)


def fit_stacked(data: Data, method: Method) -> Estimate:
    X, *vectors = leaves(data.rows)
    if X.ndim == 2 and all(vector.ndim == 1 for vector in vectors):
        return _fit_single(data, method)
    batch = Batched(data, data.ranks())
    shape = batch.shape()
    designs = data._replace(rows=data.rows._replace(y=None), y_origin=None)
    design_shape = Batched(designs, designs.ranks()).shape()
    design_shape = (1,) * (len(shape) - len(design_shape)) + design_shape
    if math.prod(design_shape) == math.prod(shape):
        return over_models(fit_one, batch, method, schedule=method.schedule)

    # Axes along which only y varies are moved last and flattened.
    own = tuple(axis for axis, size in enumerate(shape) if design_shape[axis] != size)
    responses = _gather_responses((data.rows.y, data.y_origin), shape=shape, axes=own)
    ranks = designs.ranks() + [2] + [1] * (data.y_origin is not None)
    groups = Batched((designs, responses), ranks)
    grouped = over_long_models(
        _fit_responses,
        groups,
        lambda inner: (replace(method, schedule=inner),),
        groups.model_bytes(),
        method.schedule,
    )
    return _scatter_responses(grouped, shape=shape, axes=own)


def padded(rows: Rows, real: Any = float) -> Rows:
    """Host rows padded to a length that other data sets share, so that they share code too."""
    n = len(rows.X)
    length = bucket(n)

    def pad(leaf: Array, dtype: Any = real) -> Array:
        if leaf is None:
            return None
        longer: Array = np.zeros((length, *leaf.shape[1:]), dtype)
        longer[:n] = leaf
        return longer

    return Rows(
        X=pad(rows.X),
        y=pad(rows.y),
        weights=pad(rows.weights),
        frequencies=pad(rows.frequencies),
        keep=_first(n, length) if rows.keep is None else pad(rows.keep, bool),
        labels=rows.labels and tuple(pad(codes, np.int32) for codes in rows.labels),
    )


@functools.lru_cache(16)
def _first(count: int, length: int) -> Array:
    return np.arange(length) < count


def _fit_responses(
    group: tuple[Data, tuple[Array, Array]], method: Method, *, refine: bool | None
) -> Estimate:
    data, responses = group
    design = solve(data.rows, method.model, refine=refine is not False).design
    k = data.rows.X.shape[1]
    size = bytes_per_item(responses) * (1 if method.covariance is None else k + 2)
    work = Work(len(responses[0]), size, method.schedule, efficient_step=4 * (k + 1))
    estimates = map_chunks(
        _fit_response_chunk, work, responses, data, design, method, refine=refine
    )
    return estimates._replace(geometry=geometry_of(design, method.model, data.x_origin))


def _fit_response_chunk(
    _positions: Array, responses: Tree, data: Data, design: Design, method: Method, *, refine: bool
) -> Estimate:
    def fit(y: Array, y_origin: Array) -> Estimate:
        model = data._replace(rows=data.rows._replace(y=y), y_origin=y_origin)
        return fit_one(model, method, design, refine=refine)._replace(geometry=None)

    return jax.vmap(fit)(*responses)


def _gather_responses(responses: Tree, *, shape: Shape, axes: Shape) -> Tree:
    def gather(leaf: Array, rank: int) -> Array:
        xp, core = namespace(leaf), leaf.shape[leaf.ndim - rank :]
        if leaf.ndim - rank == len(shape) == 1:
            return leaf
        leading = (1,) * (len(shape) + rank - leaf.ndim) + leaf.shape[: leaf.ndim - rank]
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(leading))
        last = range(len(shape) - len(axes), len(shape))
        moved = xp.moveaxis(leaf.reshape(leading + core), axes, tuple(last))
        return moved.reshape(*kept, -1, *core)

    y, origin = responses
    return gather(y, 1), None if origin is None else gather(origin, 0)


@rearrangement
def _scatter_responses(grouped: Estimate, *, shape: Shape, axes: Shape) -> Estimate:
    xp, depth = namespace(grouped), grouped.status.ndim
    others = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    moved = others + tuple(shape[axis] for axis in axes)

    def scatter(leaf: Array) -> Array:
        last = tuple(range(len(others), len(shape)))
        return xp.moveaxis(leaf.reshape(moved + leaf.shape[depth:]), last, axes)

    geometry = jax.tree.map(
        lambda leaf: xp.broadcast_to(leaf, shape + leaf.shape[depth - 1 :]), grouped.geometry
    )
    return jax.tree.map(scatter, grouped._replace(geometry=None))._replace(geometry=geometry)
