"""The host's side of chunking: slicing inputs, threads, progress and collecting results."""

import contextlib
import functools
import importlib.util
import itertools
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, Constant, Tree, holds_jax, namespace
from regrax.core.host import calling_thread
from regrax.core.staging import Kernel

_SECONDS_BEFORE_PROGRESS = 1
_STAGING_BYTES = 1 << 24
_ALIGNMENT = 64
# A shared array of this size is quicker to send with every block than to place once.
_MOST_RESENT_BYTES = 1 << 16
_EMBEDDED_BYTES = range(1 << 18, 1 << 31)


class Transposed(NamedTuple):
    """Items along the last axis, which are turned a step at a time, to spare a whole copy."""

    array: Array

    def part(self, start: Array, length: int) -> Array:
        return lax.dynamic_slice_in_dim(self.array, start, length, -1).T


class _Embedded(NamedTuple):
    """A chunk within the aligned stretch of memory around it, which XLA reads in place."""

    stretch: Array
    offset: Array
    item_shape: Constant

    def part(self, start: Array, length: int) -> Array:
        shape = self.item_shape.value
        first = self.offset + jnp.asarray(start, np.uint32) * np.uint32(math.prod(shape))
        flat = lax.dynamic_slice_in_dim(self.stretch, first, length * math.prod(shape))
        return flat.reshape(length, *shape)


def _is_wrapped(node: Tree) -> bool:
    return isinstance(node, Transposed | _Embedded)


def is_plain(items: Tree) -> bool:
    """Whether the items of a block are ordinary arrays."""
    return not any(map(_is_wrapped, jax.tree.leaves(items, is_leaf=_is_wrapped)))


def part_of(items: Tree, start: Array, length: int) -> Tree:
    """Some items of a block, however they were sent."""

    def part(node: Tree) -> Array:
        if _is_wrapped(node):
            return node.part(start, length)
        return node if len(node) == length else lax.dynamic_slice_in_dim(node, start, length)

    return jax.tree.map(part, items, is_leaf=_is_wrapped)


def _embedded(array: Array, start: int, length: int, stage: Callable[..., Array]) -> _Embedded:
    flat, width = array.reshape(-1), array[0].size
    spare = _ALIGNMENT // array.itemsize
    first, size = start * width, length * width
    offset = (flat.ctypes.data // array.itemsize + first) % spare
    stretch = flat[max(first - offset, 0) : first - offset + size + spare]
    if len(stretch) < size + spare:
        # At either end of the array the stretch would reach outside it.
        stretch, offset = stage(flat[first : first + size], spare), 0
    return _Embedded(stretch, np.uint32(offset), Constant(array.shape[1:]))


class Feed:
    """Runs a kernel on slices of the items, on whichever thread asks."""

    def __init__(
        self, kernel: Kernel, items: Tree, shared: Tree, on_cpu: bool, spread: bool = False
    ) -> None:
        self.on_cpu, self.in_place = on_cpu, on_cpu and not spread
        place = calling_thread() if self.in_place and not holds_jax(shared) else None
        self.kernel: Callable[..., Tree] = functools.partial(kernel.to_host, place)
        if not on_cpu and holds_jax((items, shared)):
            self.kernel = kernel.on_device
        # On the CPU a JAX array is host memory, and NumPy slices it without a copy.
        self.items = jax.tree.map(np.asarray, items) if on_cpu else items

        def placed(leaf: Array) -> Array:
            resent = spread or (on_cpu and getattr(leaf, "nbytes", 0) <= _MOST_RESENT_BYTES)
            return leaf if resent else jax.device_put(leaf, place)

        self.shared = jax.tree.map(placed, shared)

    def run(self, first: Array, start: int, length: int, /, **options: Any) -> Tree:
        def cut(leaf: Array) -> Tree:
            if not isinstance(leaf, np.ndarray):
                return lax.dynamic_slice_in_dim(leaf, start, length)
            chunk = leaf[start : start + length]
            if chunk.ndim > 1 and 0 < chunk.strides[0] < chunk.strides[-1]:
                return Transposed(stage(chunk.T))
            if self.in_place and leaf.flags.c_contiguous and chunk.nbytes in _EMBEDDED_BYTES:
                return _embedded(leaf, start, length, stage)
            return stage(chunk)

        # Memory can be used again only once the kernel has finished, as it has after a fetch.
        with _staging(_STAGING_BYTES if self.on_cpu else 0) as stage:
            return self.kernel(first, jax.tree.map(cut, self.items), self.shared, **options)


_thread = threading.local()


def aligned(count: int, dtype: Any = np.uint8) -> Array:
    """Empty memory that XLA reads in place."""
    size = count * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype)


@contextlib.contextmanager
def _staging(capacity: int) -> Iterator[Callable[..., Array]]:
    """Copies chunks to aligned memory that this thread keeps, which XLA then reads in place.

    JAX's own copy of an unaligned array takes two to four times as long.
    """
    memory = vars(_thread).pop("memory", None)
    memory, used = aligned(_STAGING_BYTES) if memory is None else memory, 0

    def stage(chunk: Array, spare: int = 0) -> Array:
        """A flat chunk may be given `spare` entries at its end, which hold anything."""
        nonlocal used
        shape, size = (len(chunk) + spare, *chunk.shape[1:]), chunk.nbytes + spare * chunk.itemsize
        if not spare and chunk.flags.c_contiguous and chunk.ctypes.data % _ALIGNMENT == 0:
            return chunk
        if used + size <= capacity:
            staged = np.ndarray(shape, chunk.dtype, memory, used)
            used += size + -size % _ALIGNMENT
        else:
            staged = np.ndarray(shape, chunk.dtype, aligned(size))
        np.copyto(staged[: len(chunk)], chunk)
        return staged

    yield stage
    _thread.memory = memory


class Results:
    """Blocks of results, joined in place on the host or at the end on a device."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.filled = 0
        self.host: Tree = None
        self.parts: list[Tree] = []

    def store(self, start: int, block: Tree) -> None:
        leaves = jax.tree.leaves(block)
        if not self.filled:
            device = next(iter(leaves[0].devices())) if namespace(block) is jnp else None
            require_memory(self.count * bytes_per_item(block), "Ask for fewer at a time.", device)
        repeated, self.filled = self.filled - start, start + len(leaves[0])
        if namespace(block) is jnp:
            self.parts.append(jax.tree.map(lambda x: x[repeated:], block) if repeated else block)
            return
        if self.host is None:
            self.host = jax.tree.map(lambda x: np.empty((self.count, *x.shape[1:]), x.dtype), block)
        for target, leaf in zip(jax.tree.leaves(self.host), leaves, strict=True):
            target[start : self.filled] = leaf

    def joined(self) -> Tree:
        return _concatenate(self.parts) if self.parts else self.host


@jax.jit
def _concatenate(parts: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *parts)


@functools.cache
def _pool(workers: int, _process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, thread_name_prefix="regrax")


def in_order(run: Callable[[Any], Tree], blocks: Iterable[Any], workers: int) -> Iterator[Tree]:
    """Results in order, with only a few blocks under way, so memory is flat and Ctrl-C quick."""
    if workers == 1:
        yield from map(run, blocks)
        return
    x64, device = jax.enable_x64.value, jax.default_device.value

    def run_as_caller(block: Any) -> Tree:
        with jax.enable_x64(x64), jax.default_device(device):
            return run(block)

    pending: deque[Future[Tree]] = deque()
    try:
        blocks = iter(blocks)
        first = deque(itertools.islice(blocks, workers + 1))
        # With a block for each thread at most, this one takes its share: waking it would be slow.
        own = [first.popleft()] if 0 < len(first) <= workers else []
        for block in itertools.chain((first.popleft() for _ in range(len(first))), blocks):
            pending.append(_pool(workers, os.getpid()).submit(run_as_caller, block))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from map(run, own)
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool | None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the number of items done."""
    watched = (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
    shown = watched if wanted is None else wanted
    start, bar = time.monotonic(), None

    def advance(done: int) -> None:
        nonlocal bar, shown
        long = done < total and time.monotonic() - start > _SECONDS_BEFORE_PROGRESS
        if shown and bar is None and (wanted or long):
            shown = wanted or importlib.util.find_spec("tqdm") is not None
            if shown:
                tqdm = importlib.import_module("tqdm.auto").tqdm
                bar = tqdm(total=total, initial=done, unit="", unit_scale=True, leave=False)
        if bar is not None:
            bar.update(done - bar.n)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def device_memory(device: Any) -> float:
    """Bytes of an accelerator's memory, or of the host's; infinite where it cannot be asked."""
    if device is not None and (limit := (device.memory_stats() or {}).get("bytes_limit")):
        return limit
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def require_memory(size: int, remedy: str, device: Any = None) -> None:
    available = device_memory(device)
    if size > available:
        raise MemoryError(
            f"The results would take {size / 2**30:,.1f} GiB, but there are only "
            f"{available / 2**30:,.1f} GiB of memory. {remedy}"
        )


def bytes_per_item(items: Tree) -> int:
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in jax.tree.leaves(items))
