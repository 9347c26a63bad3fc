"""The one driver that cuts long work into pieces: models, resamples or rows.

Work is cut twice. A *step* is what one vectorised operation handles, and fits the cache of a
CPU or a fraction of an accelerator's memory. A *block* is the steps of one compiled call.
Under a trace all the work is one block; otherwise blocks are fed from the host.
"""

import functools
import itertools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from regrax.core import doubled
from regrax.core.arrays import Array, Tree, is_traced, static
from regrax.core.feeding import (
    Feed,
    Results,
    device_memory,
    in_order,
    is_plain,
    part_of,
    progress_bar,
)
from regrax.core.feeding import bytes_per_item as bytes_per_item
from regrax.core.host import default_platform
from regrax.core.staging import Kernel, attempt

_MOST_WORKERS = 16
_CPU_STEP_BYTES = 1 << 19
_CPU_STEPS_PER_BLOCK = 10
# Longer products of a few columns are handed to XLA's threads, which slows them.
_LONGEST_CPU_SUM = 4096
_CPU_BYTES_IN_FLIGHT = 1 << 27
# A step's temporaries are a few times its items, and must stay within 1 GiB and the device.
_ACCELERATOR_STEP_BYTES = 1 << 27
_ACCELERATOR_STEP_SHARE = 1 / 64


@static
class Schedule:
    """The caller's say in how work is cut."""

    batch_size: int | None = None
    mesh: Mesh | None = None
    progress: bool | None = None
    # The mesh serves the work within each model, which therefore runs one compiled call at a time.
    one_by_one: bool = False


class Work(NamedTuple):
    """`count` items, of which each occupies about `item_bytes` while it is worked on."""

    count: int  # type: ignore[assignment]
    item_bytes: int
    schedule: Schedule = Schedule()
    # Items per step that repay a step's fixed cost, if memory allows.
    efficient_step: int = 1
    steps_per_block: int | None = None

    def step(self, on_cpu: bool) -> int:
        if self.schedule.batch_size is not None:
            return self.schedule.batch_size
        item_bytes = max(self.item_bytes, 1)
        if not on_cpu:
            return max(1, _accelerator_step_bytes() // item_bytes)
        affordable = min(self.efficient_step, _CPU_BYTES_IN_FLIGHT // 2 // item_bytes)
        return max(1, _CPU_STEP_BYTES // item_bytes, affordable)

    def block(self, on_cpu: bool) -> int:
        return self.step(on_cpu) * ((self.steps_per_block or _CPU_STEPS_PER_BLOCK) if on_cpu else 1)

    def summed_block(self, on_cpu: bool) -> int:
        """One size for all long sums, so that they share code. Short ones are shared out evenly."""
        step, block, workers = self.step(on_cpu), self.block(on_cpu), self.workers(on_cpu)
        if not on_cpu or self.steps_per_block or self.count <= step:
            return block
        block = max(step, _CPU_STEP_BYTES * _CPU_STEPS_PER_BLOCK // max(1, self.item_bytes))
        if self.count > 8 * workers * block:
            return block // step * step
        return _rounded_size(-(-self.count // _round_up(-(-self.count // block), workers)))

    def workers(self, on_cpu: bool) -> int:
        """How many threads feed blocks."""
        if not on_cpu:
            return 1
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        affordable = _CPU_BYTES_IN_FLIGHT // max(1, self.step(on_cpu) * self.item_bytes)
        return max(1, min(cores or 1, affordable, _MOST_WORKERS))


@functools.cache
def _accelerator_step_bytes() -> int:
    share = _ACCELERATOR_STEP_SHARE * device_memory(jax.local_devices()[0])
    return int(min(share, _ACCELERATOR_STEP_BYTES))


def runs_on_cpu(tree: Tree = None) -> bool:
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            return next(iter(leaf.devices())).platform == "cpu"
    return default_platform() == "cpu"


def map_chunks(
    function: Callable[..., Tree], work: Work, items: Tree, *shared: Tree, refine: bool | None
) -> Tree:
    """Join `function(positions, chunk, *shared, refine=)` over chunks of `items`' first axis.

    The result of `function` has a first axis as long as its chunk, and a `status`. With
    `refine=None` each block is refined if it needs it; see `attempt`.
    """
    mesh = work.schedule.mesh
    devices = 1 if mesh is None else mesh.size
    on_cpu = (
        runs_on_cpu((items, shared)) if mesh is None else mesh.devices.flat[0].platform == "cpu"
    )
    step = min(work.step(on_cpu), -(-work.count // devices))
    options = {"function": function, "step": step, "mesh": mesh}
    if is_traced((items, shared)) or (work.count <= step and mesh is None):
        whole = functools.partial(_map_block, 0, size=work.count, **options)
        if refine is None:
            return attempt(whole, items, shared)
        return whole(items, shared, refine=refine)

    # Every host must launch the calls of a mesh in one order.
    workers = work.workers(on_cpu) if mesh is None else 1
    blocks = _round_up(-(-work.count // (work.block(on_cpu) * devices)), workers)
    size = min(_round_up(-(-work.count // blocks), step * devices), work.count)
    feed = Feed(_map_block, items, shared, on_cpu, spread=mesh is not None)
    results = Results(work.count)

    def run(refine: bool | None, start: int) -> "_Block":
        def block(*, refine: bool) -> _Block:
            result = feed.run(np.uint32(start), start, size, size=size, refine=refine, **options)
            return _Block(result, refine)

        return attempt(block) if refine is None else block(refine=refine)

    starts = _Cover(work.count, size).starts
    # If all the first blocks need refining, the rest are refined at once.
    trials = workers if refine is None and len(starts) >= 4 * workers else len(starts)
    with progress_bar(work.count, work.schedule.progress) as advance:
        for wave in (starts[:trials], starts[trials:]):
            done = in_order(functools.partial(run, refine), wave, min(workers, len(starts)))
            all_refined = True
            for start, (result, refined) in zip(wave, done, strict=True):
                results.store(start, result)
                advance(start + size)
                all_refined &= refined
            refine = all_refined or refine
    return results.joined()


class _Block(NamedTuple):
    result: Tree
    refined: bool

    @property
    def status(self) -> Array:
        return self.result.status


def sum_chunks(
    function: Callable[..., Tree], work: Work, items: Tree, *shared: Tree, halo: int = 0
) -> Tree:
    """Add up `function(fresh, chunk, *shared)`, with compensation for rounding.

    Chunks may overlap, so that all have one shape, and always do by `halo` items. `fresh` is
    None or marks the items that no earlier chunk has counted.
    """
    on_cpu = runs_on_cpu((items, shared))
    step, workers = work.step(on_cpu), work.workers(on_cpu)
    if on_cpu and work.schedule.batch_size is None:
        step = min(step, max(work.efficient_step, _LONGEST_CPU_SUM))
    step = max(step, 4 * halo)
    options = {"function": function, "step": step, "halo": halo}
    size = max(work.summed_block(on_cpu), 4 * halo)
    if is_traced((items, shared)) or work.count <= size:
        return _rounded(_sum_block(None, items, shared, size=work.count, **options))

    feed = Feed(_sum_block, items, shared, on_cpu)
    blocks = _Cover(work.count, size, halo)
    starts, repeats = blocks.starts, blocks.repeats

    def run(index: int) -> Tree:
        return feed.run(np.int32(repeats[index]), starts[index], size, size=size, **options)

    totals = in_order(run, range(len(starts)), workers)
    with np.errstate(all="ignore"):
        return _rounded(functools.reduce(_add, totals))


@Kernel
def _map_block(
    first: Array,
    items: Tree,
    shared: Tree,
    *,
    function: Callable[..., Tree],
    size: int,
    step: int,
    mesh: Mesh | None,
    refine: bool,
) -> Tree:
    def run(size: int, first: Array, items: Tree, shared: Tree) -> Tree:
        def one_step(start: Array, chunk: Tree, length: int) -> Tree:
            positions = jnp.arange(length, dtype=np.uint32) + start + first
            return function(positions, chunk, *shared, refine=refine)

        if size <= step:
            return one_step(0, part_of(items, 0, size), size)
        steps = _Cover.evenly(size, step)
        _, stacked = steps.scan(
            lambda _, at, x: (None, one_step(at[0], x, steps.length)), None, items
        )
        return jax.tree.map(steps.join, stacked)

    first = jnp.asarray(first, np.uint32)
    if mesh is None:
        return run(size, first, items, shared)
    return _across_devices(mesh, run, size, first, part_of(items, 0, size), shared)


def _across_devices(
    mesh: Mesh, run: Callable[..., Tree], size: int, first: Array, items: Tree, shared: Tree
) -> Tree:
    """Give each device an equal share, and every device all the results."""
    share = -(-size // mesh.size)

    def pad(leaf: Array) -> Array:
        return jnp.pad(leaf, [(0, share * mesh.size - size)] + [(0, 0)] * (leaf.ndim - 1), "edge")

    def on_device(first: Array, items: Tree, shared: Tree) -> Tree:
        start = first + lax.axis_index("work").astype(np.uint32) * np.uint32(share)
        return lax.all_gather(run(share, start, items, shared), "work", tiled=True)

    whole, cut = PartitionSpec(), PartitionSpec("work")
    line = Mesh(mesh.devices.ravel(), ("work",))
    spread = jax.shard_map(
        on_device, mesh=line, in_specs=(whole, cut, whole), out_specs=whole, check_vma=False
    )
    return jax.tree.map(lambda leaf: leaf[:size], spread(first, jax.tree.map(pad, items), shared))


@Kernel
def _sum_block(
    repeated: Array,
    items: Tree,
    shared: Tree,
    *,
    function: Callable[..., Tree],
    size: int,
    step: int,
    halo: int,
) -> Tree:
    if size <= step:
        fresh = None if repeated is None else jnp.arange(size) >= repeated
        return _widened(function(fresh, part_of(items, 0, size), *shared))
    steps = _Cover.evenly(size, step, halo)

    def term(at: tuple[Array, Array], chunk: Tree) -> Tree:
        if repeated is None and not any(steps.repeats):
            return _widened(function(None, chunk, *shared))
        start, stale = (x.astype(np.int32) for x in at)
        stale = stale if repeated is None else jnp.maximum(stale, repeated - start)
        return _widened(function(jnp.arange(steps.length) >= stale, chunk, *shared))

    start = jnp.zeros((), np.uint32)
    shapes = jax.eval_shape(term, (start, start), part_of(items, 0, steps.length))
    zero = jax.tree.map(lambda shape: jnp.zeros(shape.shape, shape.dtype), shapes)
    return steps.scan(lambda total, *args: (_add(total, term(*args)), None), zero, items)[0]


class _Cover(NamedTuple):
    """Pieces of one length that cover `size` items; the last steps back to end with them."""

    size: int
    length: int
    halo: int = 0

    @classmethod
    def evenly(cls, size: int, longest: int, halo: int = 0) -> "_Cover":
        span = size - halo
        fewest = -(-span // (longest - halo))
        even = (count for count in range(fewest, 2 * fewest) if span % count == 0)
        return cls(size, -(-span // next(even, fewest)) + halo, halo)

    @property
    def starts(self) -> list[int]:
        strides = range(0, self.size - self.halo, self.length - self.halo)
        return [min(start, self.size - self.length) for start in strides]

    @property
    def repeats(self) -> list[int]:
        """How many leading items each piece shares with the piece before."""
        return [0] + [a + self.length - b for a, b in itertools.pairwise(self.starts)]

    def scan(self, function: Callable[..., tuple[Tree, Tree]], carry: Tree, items: Tree) -> Tree:
        """`lax.scan` of `function(carry, (start, repeats), chunk)`."""
        places = (np.array(self.starts, np.uint32), np.array(self.repeats, np.uint32))
        if is_plain(items) and not places[1].any():
            # Unlike slices, these are cheap to differentiate in reverse.
            shape = (len(places[0]), self.length)
            chunks = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), items)
            return lax.scan(lambda carry, args: function(carry, *args), carry, (places, chunks))

        def sliced(carry: Tree, at: tuple[Array, Array]) -> tuple[Tree, Tree]:
            return function(carry, at, part_of(items, at[0], self.length))

        return lax.scan(sliced, carry, places)

    def join(self, stacked: Array) -> Array:
        flat = stacked.reshape(len(stacked) * self.length, *stacked.shape[2:])
        if len(flat) == self.size:
            return flat
        return jnp.concatenate([flat[: -self.length], stacked[-1, len(flat) - self.size :]])


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class _Sum(doubled.Doubled):
    """A running total, as opposed to a `Doubled` that is part of a term."""


def _widened(terms: Tree) -> Tree:
    return jax.tree.map(lambda term: _Sum(term, jnp.zeros_like(term)), terms)


def _is_sum(node: Any) -> bool:
    return isinstance(node, _Sum)


def _add(totals: Tree, terms: Tree) -> Tree:
    return jax.tree.map(lambda a, b: _Sum(*doubled.add(a, b)), totals, terms, is_leaf=_is_sum)


def _rounded(totals: Tree) -> Tree:
    return jax.tree.map(_Sum.rounded, totals, is_leaf=_is_sum)


def fits_one_block(tree: Tree, size_in_bytes: int) -> bool:
    """Whether work of this size is best done by one compiled call."""
    return is_traced(tree) or size_in_bytes <= Work(0, 1).block(runs_on_cpu(tree))


def bucket(count: int) -> int:
    """A size just above `count` that many counts share, and with it their compiled code."""
    return 1 << max(count - 1, 31).bit_length() if count <= 8192 else _rounded_size(count)


def _rounded_size(count: int) -> int:
    return _round_up(count, 1 << max((count - 1).bit_length() - 3, 0))
