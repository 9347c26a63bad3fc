"""Drawing with replacement from units that may be absent, repeated or stratified.

Each observation has a slot, numbered as if the data were expanded and sorted by stratum. Draw j
depends only on slot j, so missing rows and frequencies give the draws of the expanded data.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array, Tree, constant, namespace, segment_sum, static
from regrax.resampling import random
from regrax.resampling.padding import padded
from regrax.runtime.work import bucket

_MOST_SLOTS = 2**31


@static
class Layout:
    """`size` units, which fill at most `capacity` slots; None if that is not known in advance."""

    size: int
    capacity: int | None
    # The units have one slot each, in their own order. Only spare ones at the end have none.
    plain: bool
    # No unit has more than one slot.
    is_unrepeated: bool = True


class Slots(NamedTuple):
    layout: Layout
    total: Array = None
    # The unit in each slot or, without a capacity, the units in order and where their slots end.
    owners: Array = None
    ends: Array = None
    # For each unit, the first slot and the number of slots of its stratum.
    stratum: tuple[Array, Array] | None = None

    @property
    def is_single(self) -> bool:
        """Whether there are no more slots than units."""
        return self.layout.capacity == self.layout.size

    def padded(self, size: int) -> "Slots":
        """With spare units that have no slot."""
        old = self.layout
        capacity = old.capacity and (size if self.is_single else bucket(old.capacity))
        layout = Layout(size, capacity, old.plain, old.is_unrepeated)
        if old.plain:
            return Slots(layout, np.uint32(old.size))
        ends = padded(self.ends, size, value=self.total)
        stratum = self.stratum and (padded(self.stratum[0], size), padded(self.stratum[1], size))
        return Slots(layout, self.total, padded(self.owners, capacity or size), ends, stratum)

    def owner(self, slots: Array) -> Array:
        if self.layout.plain:
            return slots
        if self.ends is not None:
            slots = jnp.searchsorted(self.ends, slots.astype(self.ends.dtype), side="right")
        return self.owners.at[slots].get(mode="clip")

    def pick_slot(self, slots: Array, pair: tuple[Array, Array]) -> Array:
        """For each slot, a random slot of its stratum."""
        largest = self.layout.capacity or _MOST_SLOTS
        first, length = np.uint32(0), largest if self.total is None else self.total
        if self.stratum is not None:
            first, length = (part[self.owner(slots)] for part in self.stratum)
            first, length = lax.optimization_barrier((first, length))
        # Fused with the look-up that follows, the generator would not be vectorised.
        return lax.optimization_barrier(first + random.below(length, largest, pair))

    def pick(self, slots: Array, pair: tuple[Array, Array]) -> Array:
        if self.layout.plain:
            size = self.layout.size
            return random.below(size if self.total is None else self.total, size, pair)
        return self.owner(self.pick_slot(slots, pair))

    def accumulate(self, term: Callable[[Array, Array], Tree]) -> Tree:
        """Add up `term(slots, filled)` over all slots, as many at a time as there are units."""
        size = self.layout.size

        def one_round(index: Array) -> Tree:
            slots = jnp.arange(size, dtype=np.uint32) + jnp.asarray(index * size, np.uint32)
            return term(slots, True if self.total is None else slots < self.total)

        def add(index: Array, total: Tree) -> Tree:
            return jax.tree.map(jnp.add, total, one_round(index))

        if self.is_single:
            return one_round(0)
        rounds = (self.total + np.uint32(size - 1)) // np.uint32(size)
        return lax.fori_loop(np.uint32(1), rounds, add, one_round(0))


def slots_of(layout: Layout, counts: Array, strata: Array = None, n_strata: int = 0) -> Slots:
    if layout.plain:
        return Slots(layout)
    xp = namespace(counts, strata)
    counts = xp.maximum(constant(counts), 0).astype(np.uint32)
    order, stratum = xp.arange(layout.size, dtype=np.int32), None
    if strata is not None:
        order = xp.argsort(strata, stable=True).astype(np.int32)
        lengths = segment_sum(counts, strata, n_strata)
        stratum = ((xp.cumsum(lengths, dtype=np.uint32) - lengths)[strata], lengths[strata])
    ends = xp.cumsum(counts[order], dtype=np.uint32)
    if layout.capacity is None:
        return Slots(layout, ends[-1], order, ends, stratum)
    # Slot j belongs to the unit that comes after all those that have ended by j.
    ended = segment_sum(xp.ones(layout.size, np.int32), ends, layout.capacity)
    return Slots(layout, ends[-1], xp.take(order, xp.cumsum(ended), mode="clip"), None, stratum)
