"""What all results share: immutability, being a pytree, and picking from a batch."""

import math
import operator
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from regrax.backend.arrays import Array, Tree, namespace
from regrax.backend.placement import fetched, holds_jax, is_traced, unguarded, unseen
from regrax.inputs import checks
from regrax.inputs.extras import require
from regrax.inputs.precision import computed
from regrax.results import tails
from regrax.runtime.programs import portable
from regrax.storage.files import Stored


class Result(Stored):
    """An immutable pytree of `_arrays`, whose leading axes are the batch, and static `labels`."""

    _arrays: Tree
    labels: Any

    def __init__(self, arrays: Tree, labels: Any) -> None:
        self.__dict__.update(_arrays=arrays, labels=labels)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls,
            lambda result: ((result._arrays,), result.labels),
            lambda labels, children: cls(children[0], labels),
        )

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A {type(self).__name__} is immutable.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    @property
    def status(self) -> Array:
        """(...) `Status` bits; 0 means that nothing is wrong."""
        return read_only(self._arrays.status)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the batch: () for one model."""
        return tuple(self._arrays.status.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"This {type(self).__name__} holds one model, not a batch.")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        """Pick models from a batch, as from an array of `shape`."""
        len(self)
        if not is_traced(index):
            index = jax.tree.map(lambda i: fetched(i) if hasattr(i, "devices") else i, index)
            # NumPy checks the bounds, which JAX would clamp.
            np.broadcast_to(False, self.shape)[index]
        parts = index if isinstance(index, tuple) else (index,)
        parts = tuple(np.asarray(part) if isinstance(part, list) else part for part in parts)
        return type(self)(_picked(self._arrays, parts, len(self.shape)), self.labels)

    def _on_host(self) -> Self:
        if is_traced(self._arrays):
            raise TypeError("A report needs concrete values; return the result from the trace.")
        return type(self)(jax.tree.map(fetched, self._arrays), self.labels)

    def _repr_html_(self) -> str | None:
        return None if is_traced(self._arrays) else self.summary().to_html()  # type: ignore[attr-defined]

    def _describe(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self._arrays)
        concrete = leaves and all(
            isinstance(x, np.ndarray | np.generic | jax.Array) for x in leaves
        )
        if not concrete or is_traced(leaves):
            return f"{type(self).__name__}(traced)"
        with np.printoptions(precision=4, threshold=12, edgeitems=3, linewidth=200):
            described = f"shape={self.shape}" if self.shape else self._describe()
        flagged = np.count_nonzero(fetched(self.status))
        trouble = f", flagged={flagged}" if self.shape else f", status={self.status}"
        return f"{type(self).__name__}({described}{trouble if flagged else ''})"


def _picked(arrays: Tree, parts: tuple[Any, ...], depth: int) -> Tree:
    def pick(leaf: Array) -> Array:
        index = (*map(unseen, parts),) + (slice(None),) * (leaf.ndim - depth)
        if not holds_jax(leaf) and not is_traced(parts):
            return leaf[index]
        # Explicit axes have to be told where the picked models go: to every device.
        layout = jax.typeof(leaf).sharding
        whole = layout.update(spec=jax.P()) if any(layout.spec) else None
        return jax.numpy.asarray(leaf).at[index].get(out_sharding=whole)

    with unguarded():
        return jax.tree.map(pick, arrays)


def read_only(value: Array) -> Array:
    if type(value) is np.ndarray:
        value.setflags(write=False)
    return value


def field(name: str, doc: str) -> Any:
    """A documented, read-only attribute of a result."""
    read = operator.attrgetter(f"_arrays.{name}")
    return property(lambda self: read_only(read(self)), doc=doc)


def around(centre: Array, se: Array, df: Array, level: float) -> Array:
    """t intervals, with a last axis of 2."""
    critical = tails.t_critical(1 - checks.checked_level(level), df, dtype=centre.dtype)
    return computed(_plus_minus, centre, critical, se)


@portable
def _plus_minus(centre: Array, critical: Array, se: Array) -> Array:
    xp = namespace(centre, critical)
    # Keeping NaN out of the product keeps it out of the other terms' gradients.
    margin = xp.where(se == se, critical, 1) * se
    return xp.stack([centre - margin, centre + margin], axis=-1)


def cell_names(name: str, shape: tuple[int, ...]) -> list[str]:
    return [name + (str(list(index)) if index else "") for index in np.ndindex(shape)]


def tidy_frame(
    batch: tuple[int, ...],
    axes: dict[str, Any],
    columns: dict[str, Array],
    models: dict[str, Array] | None = None,
) -> Any:
    """One row for each cell of arrays whose axes are the batch and then the named `axes`.

    `models` holds columns of names, in the shape of the batch.
    """
    pandas = require("pandas", "frames")
    names = ["model"] if len(batch) == 1 else [f"model_{axis}" for axis in range(len(batch))]
    named = [(name, np.arange(size)) for name, size in zip(names, batch, strict=True)]
    named += axes.items()
    shape = tuple(len(values) for _, values in named)

    def spread(values: Array) -> Array:
        return np.broadcast_to(np.asarray(values), shape).flatten()

    def key(values: Any, places: Array) -> Any:
        # Text is slow to convert, so it is converted before it is repeated.
        return pandas.Series(np.ravel(values)).array.take(spread(places))

    places = np.indices(shape, sparse=True)
    keys = [(name, key(values, at)) for (name, values), at in zip(named, places, strict=True)]
    each_model = np.arange(math.prod(batch)).reshape(batch + (1,) * len(axes))
    for name, values in (models or {}).items():
        if not isinstance(values, np.ndarray | np.generic):
            values = np.fromiter([values], object)
        keys.insert(len(batch), (name, key(values, each_model)))
    return pandas.DataFrame(
        dict(keys) | {name: spread(x) for name, x in columns.items()}, copy=False
    )
