"""What the labels of absorbed factors say by themselves: singletons, linked sets and rank."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array, looked_up, namespace, segment_min, segment_sum, where
from regrax.backend.control import iterate

_MOST_ROUNDS = 1 << 20


@functools.partial(jax.tree_util.register_dataclass, data_fields=["codes"], meta_fields=["size"])
@dataclass(frozen=True, eq=False)
class Factor:
    """Each row's level, in range, of `size` levels."""

    codes: Array
    size: int

    def sums(self, values: Array) -> Array:
        return segment_sum(values, self.codes, self.size)

    def by_row(self, table: Array) -> Array:
        return looked_up(table, self.codes)


def without_singletons(counts: Array, factors: list[Factor]) -> Array:
    """The rows that count, less those alone in a level. Dropping one may leave another alone."""

    def drop(state: tuple[Array, Array]) -> tuple[Array, Array]:
        present, own = state[0], where(state[0], counts, 0)
        for factor in factors:
            present = present & factor.by_row(factor.sums(own) != 1)
        return present, (present == state[0]).all()

    start = counts > 0, namespace(counts, factors[0].codes).zeros((), bool)
    return iterate(drop, start, lambda state: state[1], _MOST_ROUNDS)[0]


def linked_sets(
    first: Factor, second: Factor, present: Array, occurs: Array
) -> tuple[Array, Array]:
    """For the levels of each factor, the lowest level of the second that rows link them to.

    `occurs` marks the second's levels that have rows.
    """
    xp, none = namespace(first.codes, second.codes, present), second.size
    codes = where(present, second.codes, none)

    def spread(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old = state[1]
        across = segment_min(
            looked_up(old, codes), first.codes, xp.full(first.size, none, np.int32)
        )
        new = segment_min(where(present, first.by_row(across), none), codes, old)
        # Each set's own label follows its members', and chains of labels are then cut short.
        new = segment_min(new, old, new)
        for _ in range(4):
            new = new[new]
        is_one_set = where(occurs, new[:-1], -1).max() == where(occurs, new[:-1], none).min()
        return new[across], new, is_one_set | (new == old).all()

    start = xp.zeros(first.size, np.int32), xp.arange(none + 1, dtype=np.int32), xp.zeros((), bool)
    across, labels, _ = iterate(spread, start, lambda state: state[2], _MOST_ROUNDS)
    return across, labels[:-1]


def is_nested(factor: Factor, clusters: Array, present: Array) -> Array:
    """Whether each level lies within one cluster."""
    most = np.iinfo(np.int32).max
    empty = namespace(factor.codes, clusters, present).full(factor.size, most, np.int32)
    lowest = segment_min(where(present, clusters, most).astype(np.int32), factor.codes, empty)
    return ((factor.by_row(lowest) == clusters) | ~present).all()


class Links(NamedTuple):
    """`sets` are the `linked_sets` of each pair of factors, and `occurs` their levels with rows."""

    occurs: list[Array]
    sets: dict[tuple[int, int], tuple[Array, Array]]

    @classmethod
    def of(cls, factors: list[Factor], present: Array, masses: list[Array]) -> "Links":
        occurs = [mass != 0 for mass in masses]
        pairs = itertools.combinations(range(len(factors)), 2)
        return cls(
            occurs,
            {(i, j): linked_sets(factors[i], factors[j], present, occurs[j]) for i, j in pairs},
        )

    def rank(self, chosen: list[Array]) -> Array:
        """Of the chosen factors' dummies: exact for two, and for more an upper bound.

        A factor loses one level for each linked set that it forms with an earlier one.
        """
        xp, total = namespace(self, chosen), 0
        for j, occurs in enumerate(self.occurs):
            lost = 0
            for i in range(j):
                count = (occurs & (self.sets[i, j][1] == xp.arange(len(occurs)))).sum()
                lost = xp.maximum(lost, count * chosen[i])
            total = total + (occurs.sum() - lost) * chosen[j]
        return total
