"""Sending blocks of items from the host to a compiled kernel."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array, Tree, sliced
from regrax.backend.placement import holds_host, holds_jax, is_traced, unseen
from regrax.backend.profile import Profile
from regrax.runtime.programs import launch, portable
from regrax.runtime.uploads import uploaded

_STAGING_BYTES = 1 << 24
_ALIGNMENT = 64
# A shared array of this size is quicker to send with every block than to place once.
_MOST_RESENT_BYTES = 1 << 16


class Transposed(NamedTuple):
    """Items along the last axis, which are turned a step at a time, to spare a whole copy."""

    array: Array

    def part(self, start: Array, length: int) -> Array:
        return sliced(self.array, start, length, self.array.ndim - 1).T

    def in_pieces(self, count: int) -> "Transposed":
        pieces = self.array.reshape(*self.array.shape[:-1], count, -1)
        return Transposed(pieces.transpose(-2, *range(pieces.ndim - 2), -1))


def along_last_axis(arrays: Tree) -> Tree:
    """As items. The transpose of a NumPy array is no copy, and `Feed` knows it by its strides."""
    return jax.tree.map(lambda x: Transposed(x) if is_traced(x) else x.T, arrays)


def _is_wrapped(node: Tree) -> bool:
    return isinstance(node, Transposed)


def is_plain(items: Tree) -> bool:
    """Whether the items of a block are ordinary arrays."""
    return not any(map(_is_wrapped, jax.tree.leaves(items, is_leaf=_is_wrapped)))


def part_of(items: Tree, start: Array, length: int) -> Tree:
    """Some items of a block, however they were sent."""

    def part(node: Tree) -> Array:
        if _is_wrapped(node):
            return node.part(start, length)
        return node if node.shape[0] == length else sliced(node, start, length)

    return jax.tree.map(part, items, is_leaf=_is_wrapped)


def in_pieces(items: Tree, count: int) -> Tree:
    """Equal runs of items, along a new first axis."""

    def cut(node: Tree) -> Tree:
        return (
            node.in_pieces(count)
            if _is_wrapped(node)
            else node.reshape(count, len(node) // count, *node.shape[1:])
        )

    return jax.tree.map(cut, items, is_leaf=_is_wrapped)


@portable
def taken(items: Tree, positions: Array) -> Tree:
    """The items at some positions."""

    def take(node: Tree) -> Array:
        return node.array[..., positions].T if _is_wrapped(node) else node[positions]

    return jax.tree.map(take, items, is_leaf=_is_wrapped)


def _as_it_lies(array: Array) -> Tree:
    turned = isinstance(array, np.ndarray) and 0 < array.strides[0] < array.strides[-1]
    return Transposed(array.T) if turned else array


def _unwrapped(node: Tree) -> Array:
    return node.array.T if _is_wrapped(node) else node


def _slice(array: Array, start: Array, *, length: int) -> Array:
    return sliced(array, start, length)


class Feed:
    """Runs `kernel(first, block, shared)` on slices of the items, on whichever thread asks."""

    def __init__(
        self, kernel: Any, items: Tree, shared: Tree, profile: Profile, spread: bool = False
    ) -> None:
        self.kernel, self.items, self.in_place = kernel, items, profile.shares_memory
        self.to_host = spread or not holds_jax((items, shared))

        def placed(leaf: Array) -> Array:
            resent = spread or (self.in_place and getattr(leaf, "nbytes", 0) <= _MOST_RESENT_BYTES)
            return leaf if resent else jax.device_put(unseen(leaf))

        self.shared = jax.tree.map(placed, shared if spread else uploaded(shared))

    def upload(self) -> bool:
        """Send the items whole if there is room, for this pass and any later ones."""
        if self.in_place:
            return False
        self.items = uploaded(jax.tree.map(_as_it_lies, self.items))
        if holds_host(self.items):
            self.items = jax.tree.map(_unwrapped, self.items, is_leaf=_is_wrapped)
        return not holds_host(self.items)

    def run(self, first: Array, start: int, length: int, /, **constants: Any) -> Tree:
        def cut(node: Tree) -> Tree:
            if isinstance(node, np.ndarray):
                chunk = _as_it_lies(node[start : start + length])
                return jax.tree.map(stage, chunk) if self.in_place else chunk
            if _is_wrapped(node) or len(node) == length:
                return node
            return portable(_slice)(node, start, length=length)

        with _staging() as stage:
            block = jax.tree.map(cut, self.items, is_leaf=_is_wrapped)
            return launch(self.kernel, (first, block, self.shared), constants, self.to_host)


_thread = threading.local()


def _aligned(size: int) -> Array:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


@contextlib.contextmanager
def _staging() -> Iterator[Callable[[Array], Array]]:
    """Copies chunks to aligned memory that this thread keeps, which XLA then reads in place.

    JAX's own copy of an unaligned array takes two to four times as long.
    """
    memory = vars(_thread).pop("memory", None)
    memory, used = _aligned(_STAGING_BYTES) if memory is None else memory, 0

    def stage(chunk: Array) -> Array:
        nonlocal used
        if chunk.flags.c_contiguous and chunk.ctypes.data % _ALIGNMENT == 0:
            return chunk
        if used + chunk.nbytes <= _STAGING_BYTES:
            staged = np.ndarray(chunk.shape, chunk.dtype, memory, used)
            used += chunk.nbytes + -chunk.nbytes % _ALIGNMENT
        else:
            staged = np.ndarray(chunk.shape, chunk.dtype, _aligned(chunk.nbytes))
        np.copyto(staged, chunk)
        return staged

    yield stage
    _thread.memory = memory
