"""Calls on arrays that are cut over a mesh.

A batch that is cut goes through `shard_map`, so each device fits its own models. Any other cut is
left to XLA's partitioner, for which `reducing` keeps each step within one device's rows.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from regrax.backend.arrays import Array, Tree, is_fixed, leaves
from regrax.backend.placement import free_axes
from regrax.backend.varying import program_of
from regrax.fit.rows import Data
from regrax.runtime.batching import Batched, Shape
from regrax.runtime.feeding import Transposed
from regrax.runtime.programs import launch

Axes = tuple[str, ...]


def on_shards(
    function: Callable[..., Tree], *args: Any, rows_may_be_cut: bool = False, **constants: Any
) -> Tree:
    """`function(*args, **constants)`, whose results start with the axes of its batch.

    That is the batch of an argument that is `Data` or `Batched`, or the items of one `Transposed`.
    Under a trace, Auto axes do not say what they cut. They are taken to cut the batch unless
    `rows_may_be_cut`, which leaves the question to XLA at the price of sharing a few flags.
    """
    sharded = [x for x in leaves(args) if isinstance(x, jax.Array) and _may_be_cut(x)]
    if not sharded:
        return function(*args, **constants)
    flat, structure = jax.tree.flatten(args)
    spans, shape = _batch_axes(args)
    cuts = _cuts(flat, spans, shape)
    pieces = 1
    if not any(cuts) and isinstance(sharded[0], jax.core.Tracer):
        cuts = _presumed_cuts(sharded[0], shape)
        if rows_may_be_cut and cuts:
            pieces, cuts = math.prod(free_axes(sharded[0])[x] for x in cuts[0]), ((),) * len(shape)
    moves = [isinstance(x, jax.Array | np.ndarray | np.generic | float) for x in flat]
    call = _Call(
        function,
        tuple(
            (name, _Array.of(x) if isinstance(x, np.ndarray) else x)
            for name, x in constants.items()
        ),
        structure,
        tuple(_ARRAY if is_array else x for x, is_array in zip(flat, moves, strict=True)),
    )
    arrays = [x for x, is_array in zip(flat, moves, strict=True) if is_array]
    spans = [span for span, is_array in zip(spans, moves, strict=True) if is_array]
    plan: dict[str, Any] = {"call": call, "spans": tuple(spans), "cuts": cuts, "pieces": pieces}
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return _on_mesh(arrays, **plan)
    return launch(_on_mesh, (arrays,), plan, False)


def keeping_shards(function: Callable[..., Array], *arrays: Array, **constants: Any) -> Array:
    """For a result in the arrays' shape, from operations that Explicit axes do not allow."""
    explicit = _explicit_axes(arrays)
    if not explicit:
        return function(*arrays, **constants)
    layout = jax.typeof(functools.reduce(operator.add, arrays)).sharding
    with jax.sharding.use_abstract_mesh(layout.mesh):
        return jax.sharding.auto_axes(
            lambda *x: function(*x, **constants), axes=explicit, out_sharding=layout
        )(*arrays)


def _spec(array: Any) -> list[Axes]:
    """For each axis, the axes of the mesh that are known to cut it."""
    if not (free := free_axes(array)):
        return [()] * np.ndim(array)
    traced = isinstance(array, jax.core.Tracer)
    spec = (jax.typeof(array) if traced else array).sharding.spec
    entries = (x if isinstance(x, tuple) else (x,) for x in spec)
    return [tuple(x for x in names if x in free) for names in entries] + [()] * (
        array.ndim - len(spec)
    )


def _auto_axes(array: Array) -> Axes:
    return tuple(x for x in free_axes(array) if x in jax.typeof(array).sharding.mesh.auto_axes)


def _explicit_axes(arrays: Any) -> Axes:
    named = (x for array in arrays for x in free_axes(array) if x not in _auto_axes(array))
    return tuple(dict.fromkeys(named))


def _may_be_cut(array: Array) -> bool:
    """A tracer's type hides both Auto axes and those that a `vmap` has taken."""
    return bool(free_axes(array)) if isinstance(array, jax.core.Tracer) else any(_spec(array))


def _batch_axes(args: Any) -> tuple[list[range], Shape]:
    """Which axes of each leaf are the last of the batch's, and the batch's shape."""
    spans: list[range] = []
    shape: Shape = ()
    for arg in args:
        own: list[range] = []
        if isinstance(arg, Data | Batched):
            batch = Batched(arg, arg.ranks()) if isinstance(arg, Data) else arg
            own, shape = [range(len(x)) for x in batch.shapes()], batch.shape() or shape
        elif isinstance(arg, Transposed):
            own, shape = [range(1, 2)], arg.array.shape[1:]
        spans += own + [range(0)] * (len(leaves(arg)) - len(own))
    return spans, shape


def _cuts(flat: list[Any], spans: list[range], shape: Shape) -> tuple[Axes, ...]:
    """For each axis of the batch, the axes of the mesh that cut it."""
    cuts: list[Axes] = [()] * len(shape)
    for leaf, span in zip(flat, spans, strict=True):
        for axis, names in enumerate((_spec(leaf)[j] for j in span), len(shape) - len(span)):
            if not cuts[axis] and not any(set(names) & set(taken) for taken in cuts):
                cuts[axis] = names
    return tuple(cuts)


def _presumed_cuts(array: Array, shape: Shape) -> tuple[Axes, ...]:
    """Each Auto axis cuts the first axis of the batch that it divides."""
    cuts: list[Axes] = [()] * len(shape)
    left, sizes = list(shape), free_axes(array)
    for name in _auto_axes(array):
        for axis, length in enumerate(left):
            if is_fixed(length) and length % sizes[name] == 0:
                cuts[axis], left[axis] = (*cuts[axis], name), length // sizes[name]
                break
    return tuple(cuts)


_ARRAY = object()


class _Array(NamedTuple):
    """A host array that sets shapes, in a form that can be hashed."""

    contents: bytes
    dtype: Any

    @classmethod
    def of(cls, array: Array) -> "_Array":
        return cls(array.tobytes(), array.dtype)


class _Call(NamedTuple):
    """All of a call but its arrays."""

    function: Callable[..., Tree]
    constants: tuple[tuple[str, Any], ...]
    structure: Any
    others: tuple[Any, ...]

    def __call__(self, arrays: list[Array]) -> Tree:
        rest = iter(arrays)
        args = self.structure.unflatten([next(rest) if x is _ARRAY else x for x in self.others])
        constants = {
            name: np.frombuffer(*x) if isinstance(x, _Array) else x for name, x in self.constants
        }
        with program_of(arrays):
            return self.function(*args, **constants)


def _on_mesh(
    arrays: list[Array],
    *,
    call: _Call,
    spans: tuple[range, ...],
    cuts: tuple[Axes, ...],
    pieces: int,
) -> Tree:
    def spec(array: Array, span: range) -> PartitionSpec:
        own = dict(zip(span, cuts[len(cuts) - len(span) :], strict=True))
        lengths = enumerate(np.shape(array))
        return PartitionSpec(
            *(own.get(j) or None if length != 1 else None for j, length in lengths)
        )

    # Host arrays that are not cut stay concrete, since a kernel may set shapes by them.
    specs = list(map(spec, arrays, spans))
    sent = [j for j, x in enumerate(arrays) if isinstance(x, jax.Array) or any(specs[j])]

    def with_all(*some: Array) -> Tree:
        given = dict(zip(sent, some, strict=True))
        own = [given.get(j, x) for j, x in enumerate(arrays)]
        return call(own) if pieces == 1 else _in_pieces(call, own, [*map(len, spans)], pieces)

    def by_shard(*some: Array) -> Tree:
        if not any(cuts):
            return with_all(*some)
        return jax.shard_map(
            with_all,
            in_specs=tuple(specs[j] for j in sent),
            out_specs=PartitionSpec(*(names or None for names in cuts)),
            axis_names={x for names in cuts for x in names},
        )(*some)

    mesh = next(jax.typeof(x).sharding.mesh for x in arrays if free_axes(x))
    run = by_shard
    if explicit := _explicit_axes(arrays):
        kept = (tuple(x for x in names if x in explicit) or None for names in cuts)
        layout = NamedSharding(mesh, PartitionSpec(*kept))
        run = jax.sharding.auto_axes(by_shard, axes=explicit, out_sharding=layout)
    with jax.sharding.use_abstract_mesh(mesh):
        return run(*(arrays[j] for j in sent))


def _in_pieces(call: _Call, arrays: list[Array], depths: list[int], count: int) -> Tree:
    """Equal pieces of the batch side by side, which XLA can share out whatever is cut."""
    axes = [
        0 if depth == max(depths) and len(x) > 1 else None
        for x, depth in zip(arrays, depths, strict=True)
    ]
    pieces = [
        x if axis is None else x.reshape(count, len(x) // count, *x.shape[1:])
        for x, axis in zip(arrays, axes, strict=True)
    ]
    results = jax.vmap(call.__call__, (axes,))(pieces)
    return jax.tree.map(lambda x: x.reshape(count * x.shape[1], *x.shape[2:]), results)
