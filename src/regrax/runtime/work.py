"""How long work is cut into pieces: models, resamples or rows.

Work is cut twice. A *step* is what one vectorised operation handles, and fits the cache of a
CPU or a fraction of an accelerator's memory. A *block* is the steps of one compiled call.
Under a trace all the work is one block; otherwise blocks are fed from the host.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from regrax.backend.arrays import Array, Tree, is_fixed, leaves, static
from regrax.backend.control import scan
from regrax.backend.placement import free_axes, holds_jax, is_traced
from regrax.backend.profile import Profile, profile_of
from regrax.runtime.feeding import is_plain, part_of

# NumPy gets through this much in about 10 ms, where compiling would take a hundred times as long.
_MOST_NUMPY_BYTES = 1 << 24
# It fits this many small models one by one in a hundredth of that time, too.
_MOST_NUMPY_ITEMS = 12


@static
class Schedule:
    """The caller's say in how work is cut."""

    batch_size: int | None = None
    mesh: Mesh | None = None
    progress: bool | None = None


class Work(NamedTuple):
    """`count` items, of which each occupies about `item_bytes` while it is worked on."""

    count: int  # type: ignore[assignment]
    item_bytes: int
    schedule: Schedule = Schedule()
    # Items per step that repay a step's fixed cost, if memory allows.
    efficient_step: int = 1
    steps_per_block: int | None = None
    # Whether the kernel is written in the array namespace, so that NumPy can run it.
    portable: bool = False
    # Whether positions past `count` do no harm, so that any count can share one program.
    open_ended: bool = False

    def step(self, profile: Profile) -> int:
        if self.schedule.batch_size is None and not is_fixed(self.item_bytes):
            return self.count
        if self.schedule.batch_size is not None:
            return self.schedule.batch_size
        item_bytes = max(self.item_bytes, 1)
        affordable = min(self.efficient_step, profile.bytes_in_flight // 2 // item_bytes)
        return max(1, profile.step_bytes // item_bytes, affordable)

    def block(self, profile: Profile) -> int:
        """Steps that are longer than usual make a block of fewer."""
        step, most = self.step(profile), self.steps_per_block or profile.steps_per_block
        affordable = profile.steps_per_block * profile.step_bytes // max(1, step * self.item_bytes)
        return step * max(1, min(most, affordable))

    def threads(self, profile: Profile) -> int:
        affordable = profile.bytes_in_flight // max(1, self.step(profile) * self.item_bytes)
        return max(1, min(profile.threads, affordable))

    def suits_numpy(self, arrays: Tree) -> bool:
        on_host = self.portable and self.schedule.mesh is None and not holds_jax(arrays)
        return on_host and self.count * self.item_bytes <= _MOST_NUMPY_BYTES

    def suits_a_loop(self, arrays: Tree) -> bool:
        on_host = self.portable and self.schedule == Schedule() and not holds_jax(arrays)
        return on_host and self.count <= _MOST_NUMPY_ITEMS


def bytes_per_item(items: Tree) -> int:
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in leaves(items))


def fits_one_block(tree: Tree, size_in_bytes: int) -> bool:
    """Whether work of this size is best done by one compiled call."""
    whole = is_traced(tree) or any(map(free_axes, leaves(tree)))
    return whole or size_in_bytes <= Work(0, 1).block(profile_of(tree))


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def bucket(count: int) -> int:
    """A size that many counts share, and with it their compiled code.

    It is at most a quarter above `count`, or 32 above a small one.
    """
    return round_up(count, 1 << max((count - 1).bit_length() - 3, 5))


class Cover(NamedTuple):
    """Pieces of one length that cover `size` items; the last steps back to end with them."""

    size: int
    length: int
    halo: int = 0
    # For a symbolic size: the distance between pieces, if there turn out to be several.
    stride: int | None = None

    @classmethod
    def evenly(cls, size: int, longest: int, halo: int = 0) -> "Cover":
        if not is_fixed(size):
            return cls(size, jax.core.min_dim(size, longest), halo, longest - halo)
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

    @property
    def overlaps(self) -> bool:
        return self.stride is not None or any(self.repeats)

    def _places(self) -> tuple[Array, Array]:
        if self.stride is None:
            # A JAX array among the items makes them one loop, even if the others are on the host.
            return jnp.asarray(np.array(self.starts, np.uint32)), np.array(self.repeats, np.uint32)
        strides = jnp.arange(-(-self.size // self.stride)) * self.stride
        starts = jnp.minimum(strides, self.size - self.length)
        repeats = jnp.where(strides == 0, 0, jnp.roll(starts, 1) + self.length - starts)
        return starts.astype(np.uint32), repeats.astype(np.uint32)

    def scan(self, function: Callable[..., tuple[Tree, Tree]], carry: Tree, items: Tree) -> Tree:
        """`lax.scan` of `function(carry, (start, repeats), chunk)`."""
        places = self._places()
        if is_plain(items) and not self.overlaps:
            # Unlike slices, these are cheap to differentiate in reverse.
            shape = (len(places[0]), self.length)
            chunks = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), items)
            return scan(lambda carry, args: function(carry, *args), carry, (places, chunks))

        def sliced(carry: Tree, at: tuple[Array, Array]) -> tuple[Tree, Tree]:
            return function(carry, at, part_of(items, at[0], self.length))

        return scan(sliced, carry, places)

    def join(self, stacked: Array) -> Array:
        flat = stacked.reshape(stacked.shape[0] * self.length, *stacked.shape[2:])
        if self.stride is not None:
            index, total = jnp.arange(self.size), flat.shape[0]
            return flat[jnp.where(index < total - self.length, index, index + total - self.size)]
        if len(flat) == self.size:
            return flat
        return jnp.concatenate([flat[: -self.length], stacked[-1, len(flat) - self.size :]])
