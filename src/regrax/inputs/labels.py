"""The names and descriptions that a result carries beside its numbers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array, static
from regrax.fit.statistics import Estimate
from regrax.inputs import checks

INTERCEPT = "Intercept"
MOST_PREDICTORS = 5000


class TermGroup(NamedTuple):
    """Coefficients that are tested together. A term contains those whose factors it has."""

    name: str
    positions: tuple[int, ...]
    factors: frozenset[str]


@dataclass(frozen=True, eq=False)
class AbsorbedFactor:
    name: str
    # Its place among the factors as they were given.
    position: int
    size: int
    # For each labelling that it combines: its column, if known, and its label at each level.
    sources: tuple[str | None, ...]
    labels: tuple[Array, ...] | None

    def __hash__(self) -> int:
        return hash((self.name, self.position, self.size, self.sources))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, AbsorbedFactor) or hash(self) != hash(other):
            return False
        pairs = itertools.zip_longest(self.labels or (), other.labels or ())
        return all(first is second or np.array_equal(first, second) for first, second in pairs)


@static
class Labels:
    n_columns: int
    intercept: bool
    # The predictors' names, or None for x1, x2, ...
    columns: tuple[str, ...] | None = None
    response: str = "y"
    covariance: str = "classical"
    weighted: bool = False
    groups: tuple[TermGroup, ...] | None = None
    # What turns a new frame into the same columns, if they came from a frame.
    encoding: Any = None
    # The names along the batch's last axis, if it holds the columns of a frame of outcomes.
    outcomes: tuple[str, ...] | None = None
    # Those with the most levels come first.
    absorbed: tuple[AbsorbedFactor, ...] = ()

    @property
    def predictors(self) -> tuple[str, ...]:
        return self.columns or tuple(f"x{j + 1}" for j in range(self.n_columns))

    @property
    def terms(self) -> tuple[str, ...]:
        return (INTERCEPT,) * self.intercept + self.predictors

    @property
    def term_groups(self) -> tuple[TermGroup, ...]:
        """The model's terms apart from the intercept; without a formula, one for each column."""
        if self.groups is not None:
            return self.groups
        numbered = enumerate(self.predictors, int(self.intercept))
        return tuple(TermGroup(name, (j,), frozenset([name])) for j, name in numbered)

    def with_true_columns(self, fit: Estimate) -> Estimate:
        """A fit that knows how the columns that were fitted as zeros follow from the others."""
        found = self.encoding and self.encoding.relations
        return self.encoding.restored(fit) if found else fit

    def positions(self, terms: str | int | Sequence[str | int]) -> list[int]:
        """Where some coefficients lie. The name of a factor stands for all of its columns."""
        chosen: Any = terms if np.ndim(terms) else [terms]
        groups, names = {group.name: group.positions for group in self.term_groups}, self.terms
        return [j for x in chosen for j in groups.get(x) or [checks.term_position(x, names)]]
