"""Running a function of one model over leading axes that broadcast."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from regrax.core.arrays import Array, Constant, Tree, is_traced, namespace
from regrax.core.chunking import Schedule, Work, fits_one_block, map_chunks
from regrax.core.feeding import progress_bar
from regrax.core.staging import Kernel, attempt, rearrangement

Shape = tuple[int, ...]


class Batched(NamedTuple):
    """A pytree, and for each of its leaves the number of axes that it has in one model."""

    tree: Tree
    ranks: list[int]

    @classmethod
    def of(cls, tree: Tree, depth: int) -> "Batched":
        """For a pytree whose leaves all start with the same `depth` batch axes."""
        return cls(tree, [leaf.ndim - depth for leaf in jax.tree.leaves(tree)])

    def shapes(self) -> list[Shape]:
        leaves = zip(jax.tree.leaves(self.tree), self.ranks, strict=True)
        return [leaf.shape[: leaf.ndim - rank] for leaf, rank in leaves]

    def shape(self) -> Shape:
        shapes = self.shapes()
        return np.broadcast_shapes(*shapes) if any(shapes) else ()

    def model_bytes(self) -> int:
        leaves = zip(jax.tree.leaves(self.tree), self.ranks, strict=True)
        return sum(math.prod(x.shape[x.ndim - rank :]) * x.dtype.itemsize for x, rank in leaves)

    def split(self) -> tuple[list[Array], list[Array]]:
        """Leaves that differ between models, on one flat axis, and leaves that all share."""
        shape, own, common = self.shape(), [], []
        for leaf, leading in zip(jax.tree.leaves(self.tree), self.shapes(), strict=True):
            core, differs = leaf.shape[len(leading) :], math.prod(leading) != 1
            if differs and leading != shape:
                leaf = namespace(leaf).broadcast_to(leaf, shape + core)
            own.append(_reshaped(leaf, (math.prod(shape), *core)) if differs else None)
            common.append(None if differs else _reshaped(leaf, core))
        return own, common


def _reshaped(array: Array, shape: Shape) -> Array:
    return array if array.shape == shape else array.reshape(shape)


def over_models(
    function: Callable[..., Tree],
    data: Batched,
    *shared: Tree,
    model_bytes: int | None = None,
    compiled: bool = False,
    schedule: Schedule = Schedule(),
) -> Tree:
    """`function(model, *shared, refine=)` for each model; the results have a `status`.

    A small model is traced, with `refine` true or false; see `attempt`. One too large for a
    single compiled call is run eagerly, with `refine=None`, and cuts up its own work,
    unless it must be `compiled`.
    """
    shape = data.shape()
    size = data.model_bytes() if model_bytes is None else model_bytes
    small = compiled or fits_one_block((data.tree, shared), size)
    if schedule.one_by_one:
        small = is_traced((data.tree, shared))
    small |= schedule.mesh is not None and math.prod(shape) > 1

    def alone(model: Tree) -> Tree:
        if small:
            return in_one_call(function, model, *shared)
        return function(model, *shared, refine=None)

    if not shape:
        return alone(data.tree)
    count, structure = math.prod(shape), jax.tree.structure(data.tree)
    own, common = data.split()
    if small and count > 1:
        work = Work(count, size, schedule)
        job = Constant((function, structure))
        flat = map_chunks(_many_models, work, own, common, job, shared, refine=None)
        return unflatten_batch(flat, shape=shape)
    results = []
    with progress_bar(count, schedule.progress) as advance:
        for i in range(count):
            results.append(alone(_assemble(structure, jax.tree.map(itemgetter(i), own), common)))
            advance(i + 1)
    return unflatten_batch(_stack(results), shape=shape)


def over_long_models(
    function: Callable[..., Tree],
    data: Batched,
    shared: Callable[[Schedule], tuple[Tree, ...]],
    model_bytes: int,
    schedule: Schedule,
) -> Tree:
    """`over_models` for models with long work of their own, whose schedule `shared` is given.

    The mesh serves either the batch or the work within each model.
    """
    outer, inner = Schedule(one_by_one=schedule.mesh is not None), schedule
    if math.prod(data.shape()) > 1 and fits_one_block((data.tree, shared(inner)), model_bytes):
        outer, inner = (
            Schedule(None, schedule.mesh, schedule.progress),
            Schedule(schedule.batch_size),
        )
    return over_models(function, data, *shared(inner), model_bytes=model_bytes, schedule=outer)


def in_one_call(function: Callable[..., Tree], model: Tree, *shared: Tree) -> Tree:
    return attempt(_one_model, model, shared, function=function)


def _assemble(structure: Any, own: list[Array], common: list[Array]) -> Tree:
    return structure.unflatten([b if a is None else a for a, b in zip(own, common, strict=True)])


@Kernel
def _one_model(model: Tree, shared: Tree, *, function: Callable[..., Tree], refine: bool) -> Tree:
    return function(model, *shared, refine=refine)


def _many_models(
    _positions: Array,
    own: list[Array],
    common: list[Array],
    job: Constant,
    shared: Tree,
    *,
    refine: bool,
) -> Tree:
    function, structure = job.value
    return jax.vmap(lambda x: function(_assemble(structure, x, common), *shared, refine=refine))(
        own
    )


@rearrangement
def _stack(results: list[Tree]) -> Tree:
    xp = namespace(results)
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *results)


def unflatten_batch(flat: Tree, *, shape: Shape) -> Tree:
    return flat if len(shape) == 1 else _unflatten(flat, shape=shape)


@rearrangement
def _unflatten(flat: Tree, *, shape: Shape) -> Tree:
    return jax.tree.map(lambda leaf: leaf.reshape(shape + leaf.shape[1:]), flat)
