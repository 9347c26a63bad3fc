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

from regrax.backend.arrays import Array, Tree, leaves, static
from regrax.backend.control import scan
from regrax.runtime.feeding import is_plain, part_of
from regrax.runtime.placement import holds_jax, is_traced
from regrax.runtime.profile import Profile, profile_of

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
        small = self.count * self.item_bytes <= _MOST_NUMPY_BYTES
        return self.portable and small and self.schedule.mesh is None and not holds_jax(arrays)

    def suits_a_loop(self, arrays: Tree) -> bool:
        few = self.count <= _MOST_NUMPY_ITEMS and self.schedule == Schedule()
        return self.portable and few and not holds_jax(arrays)


def bytes_per_item(items: Tree) -> int:
    return sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in leaves(items))


def fits_one_block(tree: Tree, size_in_bytes: int) -> bool:
    """Whether work of this size is best done by one compiled call."""
    return is_traced(tree) or size_in_bytes <= Work(0, 1).block(profile_of(tree))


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

    @classmethod
    def evenly(cls, size: int, longest: int, halo: int = 0) -> "Cover":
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
        # A JAX array among the items makes this one loop, even if the others are on the host.
        places = (jnp.asarray(np.array(self.starts, np.uint32)), np.array(self.repeats, np.uint32))
        if is_plain(items) and not any(self.repeats):
            # Unlike slices, these are cheap to differentiate in reverse.
            shape = (len(places[0]), self.length)
            chunks = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), items)
            return scan(lambda carry, args: function(carry, *args), carry, (places, chunks))

        def sliced(carry: Tree, at: tuple[Array, Array]) -> tuple[Tree, Tree]:
            return function(carry, at, part_of(items, at[0], self.length))

        return scan(sliced, carry, places)

    def join(self, stacked: Array) -> Array:
        flat = stacked.reshape(len(stacked) * self.length, *stacked.shape[2:])
        if len(flat) == self.size:
            return flat
        return jnp.concatenate([flat[: -self.length], stacked[-1, len(flat) - self.size :]])
