"""A result as few buffers: fetching one costs as much as a small fit."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, Tree

_LARGEST_PACKED = 1 << 16


@jax.tree_util.register_static
class _Layout:
    """Where each leaf of a result lies in its packed buffers."""

    def __init__(self, tree: Tree) -> None:
        leaves = jax.tree.leaves(tree)
        self.structure: Any = jax.tree.structure(tree)
        # A large leaf has a buffer to itself, which spares it a copy.
        kinds = [(x.dtype, i if x.size > _LARGEST_PACKED else None) for i, x in enumerate(leaves)]
        buffers = list(dict.fromkeys(kinds))
        self.places: list[tuple[int, int | slice, tuple[int, ...] | None]] = []
        ends = [0] * len(buffers)
        # The type and the bytes of each buffer, once all are joined.
        self.spans: list[tuple[np.dtype[Any], slice]] = []
        for leaf, buffer in zip(leaves, map(buffers.index, kinds), strict=True):
            start, ends[buffer] = ends[buffer], ends[buffer] + leaf.size
            place = slice(start, ends[buffer]) if leaf.ndim else start
            self.places.append((buffer, place, leaf.shape if leaf.ndim > 1 else None))


class Packed(NamedTuple):
    """One buffer for each dtype."""

    buffers: list[Array]
    layout: _Layout

    @classmethod
    def of(cls, tree: Tree) -> "Packed":
        tree = jax.tree.map(jnp.asarray, tree)
        layout, leaves = _Layout(tree), jax.tree.leaves(tree)
        groups: dict[int, list[Array]] = {}
        for leaf, (buffer, *_) in zip(leaves, layout.places, strict=True):
            groups.setdefault(buffer, []).append(leaf.ravel())
        return cls([jnp.concatenate(group) for group in groups.values()], layout)

    def joined(self) -> "Packed":
        """As one buffer of bytes, which pays for a few values only."""
        parts, end = [], 0
        for buffer in self.buffers:
            numbers = buffer.astype(np.uint8) if buffer.dtype == bool else buffer
            part = lax.bitcast_convert_type(numbers, np.uint8).ravel()
            self.layout.spans.append((buffer.dtype, slice(end, end + part.size)))
            parts.append(jnp.pad(part, (0, -part.size % 8)))
            end += parts[-1].size
        return Packed([jnp.concatenate(parts)], self.layout)

    def unpacked(self) -> Tree:
        return _unpacked(self.buffers, self.layout)

    def on_host(self) -> list[Array]:
        buffers = [np.asarray(buffer) for buffer in self.buffers]
        return [buffers[0][span].view(dtype) for dtype, span in self.layout.spans] or buffers

    def fetch(self) -> Tree:
        """The result as NumPy arrays."""
        return _unpacked(self.on_host(), self.layout)

    def to_device(self) -> Tree:
        """The result as JAX arrays on the default device."""
        return _unpacked_on_device(self.on_host(), self.layout)


def _unpacked(buffers: list[Array], layout: _Layout) -> Tree:
    return layout.structure.unflatten(
        [
            buffers[buffer][place] if shape is None else buffers[buffer][place].reshape(shape)
            for buffer, place, shape in layout.places
        ]
    )


_unpacked_on_device = jax.jit(_unpacked)
# `jax.device_put` to the default device, at a fifth of the cost for each array.
to_device = jax.jit(lambda tree: tree)
