"""Fits of models stacked along leading axes, sharing a factorisation wherever they share X."""

import math

import jax

from regrax.backend.arrays import Array, Tree, namespace
from regrax.fit.rows import Data, Origins
from regrax.fit.statistics import Estimate
from regrax.inference.covariance import Method
from regrax.many.models import ESTIMATE, map_fits
from regrax.many.outcomes import fit_outcomes, without_nan
from regrax.runtime.batching import Batched, Shape, map_long_models
from regrax.runtime.programs import portable
from regrax.runtime.work import Schedule


def fit_stacked(
    data: Data, method: Method, schedule: Schedule, skips_nan: bool = False
) -> Estimate:
    """With `skips_nan`, a batch whose y has no mask yet for its own gaps."""
    if data.is_one_model():
        return map_fits(ESTIMATE, data, method, schedule)
    shape = Batched(data, data.ranks()).shape()
    if len(shape) == 1:
        return fit_outcomes(data, method, schedule, skips_nan)
    data = without_nan(data) if skips_nan else data
    if data.origins.absorbed is not None:
        return map_fits(ESTIMATE, data, method, schedule)
    designs = Data(data.rows._replace(y=None), Origins(data.origins.x))
    design_shape = Batched(designs, designs.ranks()).shape()
    design_shape = (1,) * (len(shape) - len(design_shape)) + design_shape
    if math.prod(design_shape) == math.prod(shape):
        return map_fits(ESTIMATE, data, method, schedule)

    # Axes along which only y varies are moved last and flattened.
    own = tuple(axis for axis, size in enumerate(shape) if design_shape[axis] != size)
    responses = _gather_responses((data.rows.y, data.origins.y), shape=shape, axes=own)
    ranks = designs.ranks() + [2] + [1] * (data.origins.y is not None)
    groups = Batched((designs, responses), ranks)
    grouped = map_long_models(
        _fit_responses, groups, method, model_bytes=groups.model_bytes(), schedule=schedule
    )
    return _scatter_responses(grouped, shape=shape, axes=own)


def _fit_responses(
    group: tuple[Data, tuple[Array, Array]], method: Method, schedule: Schedule
) -> Estimate:
    (rows, origins), (y, y_origin) = group
    return fit_outcomes(Data(rows._replace(y=y), origins._replace(y=y_origin)), method, schedule)


def _gather_responses(responses: Tree, *, shape: Shape, axes: Shape) -> Tree:
    def gather(leaf: Array, rank: int) -> Array:
        xp, core = namespace(leaf), leaf.shape[leaf.ndim - rank :]
        leading = (1,) * (len(shape) + rank - leaf.ndim) + leaf.shape[: leaf.ndim - rank]
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(leading))
        last = range(len(shape) - len(axes), len(shape))
        moved = xp.moveaxis(leaf.reshape(leading + core), axes, tuple(last))
        return moved.reshape(*kept, -1, *core)

    y, origin = responses
    return gather(y, 1), None if origin is None else gather(origin, 0)


@portable
def _scatter_responses(grouped: Estimate, *, shape: Shape, axes: Shape) -> Estimate:
    xp, depth = namespace(grouped), grouped.status.ndim
    others = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    moved = others + tuple(shape[axis] for axis in axes)
    last = tuple(range(len(others), len(shape)))
    return jax.tree.map(
        lambda leaf: xp.moveaxis(leaf.reshape(moved + leaf.shape[depth:]), last, axes), grouped
    )
