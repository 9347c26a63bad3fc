"""The names of the models in a batch, such as group labels."""

import dataclasses
from typing import Any

import numpy as np

from regrax.backend.arrays import Array, static
from regrax.backend.placement import is_traced
from regrax.inputs import checks
from regrax.inputs.labels import Labels


class Names:
    """A static array or pandas index of names. A result holds each model's position in it."""

    def __init__(self, kind: str, values: Any) -> None:
        self.kind = kind
        self.values = np.array(values, object) if isinstance(values, tuple) else values

    def __hash__(self) -> int:
        return hash((self.kind, len(self.values)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Names) or self.kind != other.kind:
            return False
        return self.values is other.values or np.array_equal(self.values, other.values)

    def at(self, positions: Array) -> Array:
        if is_traced(positions):
            raise TypeError(f"The {self.kind}s cannot be read under a trace; return the result.")
        # A pandas index takes only flat positions.
        return np.asarray(self.values[np.ravel(positions)]).reshape(np.shape(positions))[()]

    def find(self, name: Any, positions: Array) -> int:
        """Where the named model lies along the last axis of a batch."""
        present = self.at(positions)
        if np.ndim(positions) == 0:
            raise TypeError("This result holds one model, not a batch.")
        present = present.reshape(-1, present.shape[-1])
        if not isinstance(self.values, np.ndarray):
            # An index knows how its dates may be spelt.
            places = self.values.get_loc(name) if name in self.values else []
            wanted = np.arange(len(self.values))[places]
            matches = np.isin(positions, wanted).reshape(present.shape)
        elif present.dtype.kind in "mM":
            matches = present == np.asarray(name, present.dtype.kind + "8")
        else:
            boxed = np.empty((), object)
            boxed[()] = name
            matches = present.astype(object) == boxed
        found = np.flatnonzero(matches.all(axis=0))
        if len(np.unique(np.asarray(positions)[..., found])) > 1:
            raise KeyError(f"Several models have the {self.kind} {name!r}; pick one by position.")
        if not found.size:
            hint = checks.suggestion(name, (x for x in present[0, :1000] if isinstance(x, str)))
            raise KeyError(f"There is no {self.kind} {name!r}.{hint}")
        return int(found[0])


@static
class BatchLabels(Labels):
    """`Labels` of models that were fitted together."""

    names: Names | None = None
    # What a fit of subsets rebuilds its bases from, if it left them out.
    recipe: Any = None

    @classmethod
    def of(cls, labels: Labels, **more: Any) -> "BatchLabels":
        return cls(**{f.name: getattr(labels, f.name) for f in dataclasses.fields(labels)}, **more)
