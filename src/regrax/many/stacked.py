"""Fits of models stacked along leading axes, sharing a factorisation wherever they share X."""

import math
from dataclasses import replace

import jax

from regrax.core.arrays import Array, Tree, leaves, namespace
from regrax.core.batching import Batched, Shape, over_long_models, over_models
from regrax.core.chunking import Work, bytes_per_item, map_chunks
from regrax.core.design import Design
from regrax.core.rows import Data
from regrax.core.solve import solve
from regrax.core.staging import rearrangement
from regrax.core.statistics import Estimate, geometry_of
from regrax.many.method import Method, fit_one
from regrax.many.single import fit_single


def fit_stacked(data: Data, method: Method) -> Estimate:
    X, *vectors = leaves(data.rows)
    if X.ndim == 2 and all(vector.ndim == 1 for vector in vectors):
        return fit_single(data, method)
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
