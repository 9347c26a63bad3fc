"""Running a function of one model over leading axes that broadcast."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax

from regrax.backend.arrays import (
    Array,
    Attempt,
    Constant,
    Tree,
    broadcast_shape,
    leaves,
    namespace,
)
from regrax.backend.control import stacked
from regrax.backend.placement import is_traced
from regrax.runtime.fallback import map_attempts
from regrax.runtime.mapping import map_items
from regrax.runtime.programs import long_driver, portable
from regrax.runtime.progress import progress_bar
from regrax.runtime.work import Schedule, Work, fits_one_block

Shape = tuple[int, ...]

# So few long models share the code of a single one, at a millisecond or two each. Vectorised,
# they would take seconds to compile, since their fallbacks could not wait until they are needed.
_MOST_ONE_BY_ONE = 64


class Batched(NamedTuple):
    """A pytree, and for each of its leaves the number of axes that it has in one model."""

    tree: Tree
    ranks: list[int]

    @classmethod
    def of(cls, tree: Tree, depth: int) -> "Batched":
        """For a pytree whose leaves all start with the same `depth` batch axes."""
        return cls(tree, [leaf.ndim - depth for leaf in leaves(tree)])

    def shapes(self) -> list[Shape]:
        pairs = zip(leaves(self.tree), self.ranks, strict=True)
        return [leaf.shape[: leaf.ndim - rank] for leaf, rank in pairs]

    def shape(self) -> Shape:
        shapes = self.shapes()
        return broadcast_shape(*shapes) if any(shapes) else ()

    def model_bytes(self) -> int:
        pairs = zip(leaves(self.tree), self.ranks, strict=True)
        return sum(math.prod(x.shape[x.ndim - rank :]) * x.dtype.itemsize for x, rank in pairs)

    def split(self) -> tuple[list[Array], list[Array]]:
        """Leaves that differ between models, on one flat axis, and leaves that all share."""
        shape, own, common = self.shape(), [], []
        for leaf, leading in zip(leaves(self.tree), self.shapes(), strict=True):
            core, differs = leaf.shape[len(leading) :], math.prod(leading) != 1
            if differs and leading != shape:
                leaf = namespace(leaf).broadcast_to(leaf, shape + core)
            own.append(_reshaped(leaf, (math.prod(shape), *core)) if differs else None)
            common.append(None if differs else _reshaped(leaf, core))
        return own, common


def _reshaped(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else array.reshape(shape)


def map_models(
    function: Callable[..., Tree],
    batch: Batched,
    *shared: Tree,
    quick: Callable[..., Attempt] | None = None,
    model_bytes: int | None = None,
    schedule: Schedule = Schedule(),
) -> Tree:
    """`function(model, *shared)` for each model.

    Small models are vectorised. If there is a `quick` kernel they try that first, and `function`
    must be in the array namespace. A large model runs by itself, and cuts up its own work.
    """
    shape, size = batch.shape(), batch.model_bytes() if model_bytes is None else model_bytes
    small = schedule.mesh is not None or fits_one_block((batch.tree, shared), size)
    if math.prod(shape) == 1 or not small:
        return _one_by_one(function, batch, shared, schedule.progress)
    work = Work(math.prod(shape), size, schedule, portable=quick is not None)
    job = Constant((jax.tree.structure(batch.tree), quick, function))
    if quick is None:
        flat = map_items(_one_model, work, *batch.split(), job, shared)
    else:
        flat = map_attempts(_one_attempt, _one_model, work, *batch.split(), job, shared)
    return unflatten_batch(flat, shape=shape)


def _one_by_one(
    function: Callable[..., Tree], batch: Batched, shared: Tree, progress: bool | None
) -> Tree:
    if not (shape := batch.shape()):
        return _alone(batch.tree, shared, function=function)
    (own, common), structure, results = batch.split(), jax.tree.structure(batch.tree), []
    with progress_bar(math.prod(shape), progress) as advance:
        for i in range(math.prod(shape)):
            model = _assembled(structure, jax.tree.map(itemgetter(i), own), common)
            results.append(_alone(model, shared, function=function))
            advance(i + 1)
    return unflatten_batch(_stacked(results), shape=shape)


def map_long_models(
    function: Callable[..., Tree],
    batch: Batched,
    *shared: Tree,
    model_bytes: int,
    schedule: Schedule,
) -> Tree:
    """`function(model, *shared, schedule)`, for models with long work of their own.

    The mesh and the progress bar serve either the batch or the work within each model.
    """
    count, arrays = math.prod(batch.shape()), (batch.tree, shared)
    worth_compiling = is_traced(arrays) or count > _MOST_ONE_BY_ONE or schedule.mesh is not None
    if count != 1 and worth_compiling and fits_one_block(arrays, model_bytes):
        outer = Schedule(None, schedule.mesh, schedule.progress)
        return map_models(
            function,
            batch,
            *shared,
            Schedule(schedule.batch_size),
            schedule=outer,
            model_bytes=model_bytes,
        )
    return _one_by_one(function, batch, (*shared, schedule), None)


@long_driver
def _alone(model: Tree, shared: Tree, *, function: Callable[..., Tree]) -> Tree:
    return function(model, *shared)


def _assembled(structure: Any, own: list[Array], common: list[Array]) -> Tree:
    return structure.unflatten([b if a is None else a for a, b in zip(own, common, strict=True)])


def _one_model(own: list[Array], common: list[Array], job: Constant, shared: Tree) -> Tree:
    structure, _, function = job.value
    return function(_assembled(structure, own, common), *shared)


def _one_attempt(own: list[Array], common: list[Array], job: Constant, shared: Tree) -> Attempt:
    structure, quick, _ = job.value
    return quick(_assembled(structure, own, common), *shared)


_stacked = portable(stacked)


def unflatten_batch(flat: Tree, *, shape: Shape) -> Tree:
    return flat if len(shape) == 1 else _unflattened(flat, shape=shape)


@portable
def _unflattened(flat: Tree, *, shape: Shape) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:])[()], flat)
