"""Sending blocks of items from the host to a compiled kernel."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array, Constant, Tree, sliced
from regrax.runtime.placement import holds_jax, is_traced
from regrax.runtime.profile import Profile
from regrax.runtime.programs import launch

_STAGING_BYTES = 1 << 24
_ALIGNMENT = 64
# A shared array of this size is quicker to send with every block than to place once.
_MOST_RESENT_BYTES = 1 << 16
_EMBEDDED_BYTES = range(1 << 18, 1 << 31)


class Transposed(NamedTuple):
    """Items along the last axis, which are turned a step at a time, to spare a whole copy."""

    array: Array

    def part(self, start: Array, length: int) -> Array:
        return sliced(self.array, start, length, self.array.ndim - 1).T


class _Embedded(NamedTuple):
    """A chunk within the aligned stretch of memory around it, which XLA reads in place."""

    stretch: Array
    offset: Array
    item_shape: Constant

    @classmethod
    def of(cls, array: Array, start: int, length: int, stage: Callable[..., Array]) -> "_Embedded":
        flat, width = array.reshape(-1), array[0].size
        spare = _ALIGNMENT // array.itemsize
        first, size = start * width, length * width
        offset = (flat.ctypes.data // array.itemsize + first) % spare
        stretch = flat[max(first - offset, 0) : first - offset + size + spare]
        if first < offset or len(stretch) < size + spare:
            # At either end of the array the stretch would reach outside it.
            stretch, offset = stage(flat[first : first + size], spare), 0
        return cls(stretch, np.uint32(offset), Constant(array.shape[1:]))

    def part(self, start: Array, length: int) -> Array:
        shape = self.item_shape.value
        first = self.offset + jax.numpy.asarray(start, np.uint32) * np.uint32(math.prod(shape))
        return sliced(self.stretch, first, length * math.prod(shape)).reshape(length, *shape)


def along_last_axis(arrays: Tree) -> Tree:
    """As items. The transpose of a NumPy array is no copy, and `Feed` knows it by its strides."""
    return jax.tree.map(lambda x: Transposed(x) if is_traced(x) else x.T, arrays)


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
        return node if len(node) == length else sliced(node, start, length)

    return jax.tree.map(part, items, is_leaf=_is_wrapped)


class Feed:
    """Runs `kernel(first, block, shared)` on slices of the items, on whichever thread asks."""

    def __init__(
        self, kernel: Any, items: Tree, shared: Tree, profile: Profile, spread: bool = False
    ) -> None:
        self.kernel, self.items, self.in_place = kernel, items, profile.shares_memory
        self.embeds = self.in_place and not spread
        self.to_host = spread or not holds_jax((items, shared))

        def placed(leaf: Array) -> Array:
            resent = spread or (self.in_place and getattr(leaf, "nbytes", 0) <= _MOST_RESENT_BYTES)
            return leaf if resent else jax.device_put(leaf)

        self.shared = jax.tree.map(placed, shared)

    def run(self, first: Array, start: int, length: int, /, **constants: Any) -> Tree:
        def cut(leaf: Array) -> Tree:
            chunk = sliced(leaf, start, length)
            if not isinstance(leaf, np.ndarray):
                return chunk
            if chunk.ndim > 1 and 0 < chunk.strides[0] < chunk.strides[-1]:
                return Transposed(stage(chunk.T))
            if self.embeds and leaf.flags.c_contiguous and chunk.nbytes in _EMBEDDED_BYTES:
                return _Embedded.of(leaf, start, length, stage)
            return stage(chunk)

        with _staging(_STAGING_BYTES if self.in_place else 0) as stage:
            block = jax.tree.map(cut, self.items)
            return launch(self.kernel, (first, block, self.shared), constants, self.to_host)


_thread = threading.local()


def _aligned(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


@contextlib.contextmanager
def _staging(capacity: int) -> Iterator[Callable[..., Array]]:
    """Copies chunks to aligned memory that this thread keeps, which XLA then reads in place.

    JAX's own copy of an unaligned array takes two to four times as long.
    """
    memory = vars(_thread).pop("memory", None)
    memory, used = _aligned(_STAGING_BYTES) if memory is None else memory, 0

    def stage(chunk: Array, spare: int = 0) -> Array:
        """A flat chunk may be given `spare` entries at its end, which hold anything."""
        nonlocal used
        if not spare and chunk.flags.c_contiguous and chunk.ctypes.data % _ALIGNMENT == 0:
            return chunk
        shape, size = (len(chunk) + spare, *chunk.shape[1:]), chunk.nbytes + spare * chunk.itemsize
        if used + size <= capacity:
            staged = np.ndarray(shape, chunk.dtype, memory, used)
            used += size + -size % _ALIGNMENT
        else:
            staged = np.ndarray(shape, chunk.dtype, _aligned(size))
        np.copyto(staged[: len(chunk)], chunk)
        return staged

    yield stage
    _thread.memory = memory
