"""One result for each item."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from regrax.backend.arrays import Array, Constant, Tree, is_fixed, leaves
from regrax.backend.control import each
from regrax.backend.placement import device_of, holds_jax, is_traced, require_memory
from regrax.backend.profile import is_resident, profile_of
from regrax.runtime.feeding import Feed, part_of
from regrax.runtime.programs import compiled, portable
from regrax.runtime.progress import progress_bar
from regrax.runtime.threads import in_order
from regrax.runtime.work import Cover, Work, bucket, bytes_per_item, round_up


def map_items(function: Callable[..., Tree], work: Work, items: Tree, *shared: Tree) -> Tree:
    """`function(item, *shared)` along the first axis of `items`; with None, for each position."""
    if work.suits_a_loop((items, shared)):
        with np.errstate(all="ignore"):
            items = np.arange(work.count, dtype=np.uint32) if items is None else items
            return each(lambda item: function(item, *shared), items)
    return map_chunks(_each_item, work._replace(portable=False), items, Constant(function), shared)


def _each_item(positions: Array, chunk: Tree, function: Constant, shared: Tree) -> Tree:
    return jax.vmap(lambda item: function.value(item, *shared))(
        positions if chunk is None else chunk
    )


def map_chunks(function: Callable[..., Tree], work: Work, items: Tree, *shared: Tree) -> Tree:
    """Join `function(positions, chunk, *shared)` over chunks of `items`' first axis."""
    if work.suits_numpy((items, shared)):
        return _map_in_numpy(function, work, items, shared)
    # Inside a `shard_map` the work has been shared out already.
    mesh = None if jax.sharding.get_abstract_mesh().manual_axes else work.schedule.mesh
    devices, profile = 1 if mesh is None else mesh.size, profile_of((items, shared), mesh)
    step = work.step(profile)
    step = min(step, -(-work.count // devices)) if is_fixed(work.count) else step
    constants: dict[str, Any] = {"function": function, "step": step, "mesh": mesh}
    if is_traced(shared) or is_resident(items):
        return compiled(_map_block)(np.uint32(0), items, shared, size=work.count, **constants)

    # Every host must launch the calls of a mesh in one order.
    threads = work.threads(profile) if mesh is None and not is_resident(shared) else 1
    blocks = round_up(-(-work.count // (work.block(profile) * devices)), threads)
    is_open = work.open_ended and mesh is None and not holds_jax(shared)
    step = min(work.step(profile), bucket(work.count)) if is_open else step
    size = min(round_up(-(-work.count // blocks), step * devices), work.count)
    feed = Feed(_map_steps if is_open else _map_block, items, shared, profile, mesh is not None)

    def run(start: int) -> Tree:
        if not is_open:
            return feed.run(np.uint32(start), start, size, size=size, **constants)
        length = min(size, work.count - start)
        span = np.array([start, -(-length // step)], np.uint32)
        most = work.block(profile) // work.step(profile)
        block = feed.run(span, start, size, function=function, step=step, most=most)
        return jax.tree.map(lambda leaf: leaf[:length], block)

    starts = list(range(0, work.count, size)) if is_open else Cover(work.count, size).starts
    results = Results(work.count)
    with progress_bar(work.count, work.schedule.progress) as advance:
        for start, block in zip(starts, in_order(run, starts, threads), strict=True):
            results.store(start, block)
            advance(results.filled)
    return results.joined()


def _map_in_numpy(function: Callable[..., Tree], work: Work, items: Tree, shared: Tree) -> Tree:
    step, results = work.step(profile_of()), Results(work.count)
    positions = np.arange(work.count, dtype=np.uint32)
    with np.errstate(all="ignore"):
        for start in range(0, work.count, step):
            chunk = jax.tree.map(itemgetter(slice(start, start + step)), (positions, items))
            results.store(start, function(*chunk, *shared))
    return results.joined()


def _map_block(
    first: Array,
    items: Tree,
    shared: Tree,
    *,
    function: Callable[..., Tree],
    size: int,
    step: int,
    mesh: Mesh | None,
) -> Tree:
    def run(size: int, first: Array, items: Tree, shared: Tree) -> Tree:
        def one_step(start: Array, chunk: Tree, length: int) -> Tree:
            return function(jnp.arange(length, dtype=np.uint32) + start + first, chunk, *shared)

        if size == step or (is_fixed(size) and size < step):
            return one_step(0, part_of(items, 0, size), size)
        steps = Cover.evenly(size, step)
        _, stacked = steps.scan(
            lambda _, at, x: (None, one_step(at[0], x, steps.length)), None, items
        )
        return jax.tree.map(steps.join, stacked)

    if mesh is None:
        return run(size, first, items, shared)
    return _across_devices(mesh, run, size, first, part_of(items, 0, size), shared)


def _map_steps(
    span: Array, _items: None, shared: Tree, *, function: Callable[..., Tree], step: int, most: int
) -> Tree:
    """`span` holds the first position and the number of steps, which is at most `most`."""

    @jax.jit
    def one_step(number: Array) -> Tree:
        return function(span[0] + number * step + jnp.arange(step, dtype=np.uint32), None, *shared)

    def store(number: Array, results: Tree) -> Tree:
        return jax.tree.map(lambda whole, x: whole.at[number].set(x), results, one_step(number))

    shapes = jax.eval_shape(one_step, span[0])
    empty = jax.tree.map(lambda x: jnp.zeros((most, *x.shape), x.dtype), shapes)
    results = lax.fori_loop(np.uint32(0), span[1], store, empty)
    return jax.tree.map(lambda x: x.reshape(most * step, *x.shape[2:]), results)


def _across_devices(
    mesh: Any, run: Callable[..., Tree], size: int, first: Array, items: Tree, shared: Tree
) -> Tree:
    """Give each device an equal share, and every device all the results."""
    share, around = -(-size // mesh.size), jax.sharding.get_abstract_mesh()
    # For sharded arguments, the same mesh may be in force with its axes made Auto.
    mesh = around if around.shape_tuple == mesh.abstract_mesh.shape_tuple else mesh

    def pad(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, share * mesh.size - size)] + [(0, 0)] * (leaf.ndim - 1), "edge")

    def on_device(first: Array, items: Tree, shared: Tree) -> Tree:
        start = first + lax.axis_index(mesh.axis_names).astype(np.uint32) * np.uint32(share)
        return lax.all_gather(run(share, start, items, shared), mesh.axis_names, tiled=True)

    whole, cut = PartitionSpec(), PartitionSpec(mesh.axis_names)
    spread = jax.shard_map(
        on_device, mesh=mesh, in_specs=(whole, cut, whole), out_specs=whole, check_vma=False
    )
    items = jax.tree.map(pad, items)
    if explicit := mesh.explicit_axes:
        items = jax.sharding.reshard(items, NamedSharding(mesh, PartitionSpec(explicit)))
    return jax.tree.map(lambda leaf: leaf[:size], spread(first, items, shared))


class Results:
    """Blocks of results, joined in place on the host or at the end on a device."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.filled = 0
        self.host: Tree = None
        self.parts: list[Tree] = []

    def store(self, start: int, block: Tree) -> None:
        """A block may start before the last one ended."""
        arrays = leaves(block)
        repeated, self.filled = self.filled - start, start + len(arrays[0])
        if not start and self.filled < self.count:
            size = self.count * bytes_per_item(block)
            require_memory(size, "Ask for fewer at a time.", device_of(block))
            if not holds_jax(block):
                self.host = jax.tree.map(
                    lambda x: np.empty((self.count, *x.shape[1:]), x.dtype), block
                )
        if self.host is None:
            self.parts.append(_trailing(block, start=repeated) if repeated else block)
        else:
            for target, array in zip(leaves(self.host), arrays, strict=True):
                target[start : self.filled] = array

    def joined(self) -> Tree:
        if self.host is not None:
            return self.host
        return self.parts[0] if len(self.parts) == 1 else _concatenated(self.parts)


@portable
def _trailing(items: Tree, *, start: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[start:], items)


@compiled
def _concatenated(parts: list[Tree]) -> Tree:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
