"""The rows of one model, and the columns that are made of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import (
    Array,
    Tree,
    as_columns,
    entry_at,
    finite,
    leaves,
    namespace,
    shifted_columns,
    static,
    where,
    with_constant,
)
from regrax.backend.placement import auto_shards

# `reduce(function, rows, *shared)` adds up `function(chunk, *shared)` over chunks of the rows.
# The runtime supplies it, so that a kernel never knows how its rows are cut or where they lie.
Reduce = Callable[..., Tree]


@static
class Model:
    """X and y may be stored in a narrower type than `real`; they are widened chunk by chunk."""

    intercept: bool
    real: np.dtype[Any]
    # For each column of X, the epsilon of the type that it came in; () if none is coarser.
    resolution: tuple[float, ...] = ()
    # How many leading coefficients are those of absorbed factors, which results do not show.
    hidden: int = 0

    @property
    def ones(self) -> int:
        """Where the column of ones lies among the probe columns."""
        return 0 if self.intercept else -1


class Rows(NamedTuple):
    """X is (n, k); the rest are (n,) or None. A row that `keep` leaves out may hold anything."""

    X: Array
    y: Array = None
    weights: Array = None
    frequencies: Array = None
    keep: Array = None
    # Integer codes, such as clusters: a pytree of (n,) arrays.
    labels: Tree = None

    def keeping(self, keep: Array) -> "Rows":
        if keep is None:
            return self
        return self._replace(keep=keep if self.keep is None else self.keep & keep)

    def kept(self, values: Array) -> Array:
        return values if self.keep is None else where(self.keep, values, 0)

    def mass(self) -> Array:
        """Weight times frequency, or None where all kept rows count alike."""
        if self.weights is None or self.frequencies is None:
            single = self.frequencies if self.weights is None else self.weights
            return None if single is None else self.kept(single)
        return self.kept(self.weights) * self.kept(self.frequencies)

    def weigh(self, values: Array) -> Array:
        mass = self.mass()
        return values if mass is None else values * mass

    def counts(self, real: Any) -> Array:
        """How many observations each row stands for."""
        if self.weights is None:
            ones = self.frequencies is None
            xp, n = namespace(self), self.X.shape[0]
            return self.kept(xp.ones(n, real) if ones else self.frequencies)
        positive = self.weights > 0
        if self.frequencies is None:
            return self.kept(positive.astype(real))
        return self.kept(where(positive, self.frequencies, 0))

    def masked(self, values: Array) -> Array:
        """Zeros for left-out rows, which lie along the last axis.

        Rows of weight 0 keep ordinary values, so that derivatives in their weights are right.
        """
        mass = self.mass()
        if mass is not None:
            ordinary = abs(values) < float(np.finfo(values.dtype).max) ** 0.25
            values = where((mass != 0) | ordinary, values, 0)
        return self.kept(values)

    def columns(self, shift: Array, intercept: bool) -> Array:
        """The design, transposed to (p, n): a row of ones if any, then X - shift."""
        # A shift may also be (n, k), one for each row.
        shift = shift[:, None] if shift.ndim == 1 else shift.T
        return self.masked(shifted_columns(self.X, shift, intercept))

    def probe_columns(self, shift: Array, model: Model) -> Array:
        """The design with a column of ones: first as the intercept, or else last.

        Placed last, it turns out to be aliased exactly when X hides a constant.
        """
        if model.intercept:
            return self.columns(shift, True)
        return self.masked(with_constant(as_columns(self.X, model.real), 1.0, last=True))

    def deviations(self, y_shift: Array) -> Array:
        return self.masked(self.y.astype(y_shift.dtype, copy=False) - y_shift)

    def target(self, y_shift: Array, model: Model) -> Array:
        """The response as it is fitted: shifted only if an intercept takes up the shift."""
        if model.intercept:
            return self.deviations(y_shift)
        return self.masked(self.y.astype(model.real))

    def finite(self) -> "Rows":
        """Zeros for NaN and infinity, for later passes over a model that has already failed.

        Its derivatives are then zeros, which can be added to those of the other models.
        """
        return jax.tree.map(finite, self)

    def anchor(self, real: Any) -> tuple[Array, Array]:
        """One row of X and y that counts: a shift that needs no pass and keeps integers exact."""
        importance = self.mass()
        importance = self.keep if importance is None else importance
        index = 0 if importance is None else importance.argmax()
        return _row_at(self.X, index).astype(real), _row_at(self.y, index).astype(real)

    def picked(self, index: Array, valid: Array) -> "Rows":
        """The rows at `index`, whose axes take the place of the row axis, where `valid`."""
        xp = namespace(self, index)

        def pick(leaf: Array, axis: int = -1) -> Array:
            return xp.take(leaf, index, axis, mode="clip")

        vectors: Rows = jax.tree.map(pick, self._replace(X=None))
        return vectors._replace(X=pick(self.X, -2)).keeping(valid)


def _row_at(array: Array, index: Array) -> Array:
    """For a slice of rows that a mesh has cut, XLA would gather them all."""
    if (shards := auto_shards(array, array.shape[0])) == 1:
        return entry_at(array, index)
    length = len(array) // shards
    offers = entry_at(array.reshape(shards, length, *array.shape[1:]), index % length, 1)
    return where(np.arange(shards) == index // length, offers.T, 0).sum(axis=-1)


class Absorption(NamedTuple):
    """What demeaning by some factors has taken out of the rows."""

    df: Array
    # The rank of the factors that are nested in clusters, less one for the constant.
    df_nested: Array
    status: Array
    # The sum of squares of y about its mean that they explain, and what may be only rounding.
    ss: Array
    ss_rounding: Array


class Origins(NamedTuple):
    """What has been taken out of X and y, or None."""

    # These were subtracted from host data before they were narrowed to float32.
    x: Array = None
    y: Array = None
    absorbed: Absorption | None = None


class Data(NamedTuple):
    """In a batch every leaf may have leading axes, which broadcast."""

    rows: Rows
    origins: Origins = Origins()

    def ranks(self) -> list[int]:
        """For each leaf, the number of axes that it has in one model."""
        rows, (x, *scalars) = [2] + [1] * (len(leaves(self.rows)) - 1), self.origins
        return rows + [1] * (x is not None) + [0] * len(leaves(scalars))

    def is_one_model(self) -> bool:
        X, *vectors = leaves(self.rows)
        return X.ndim == 2 and all(vector.ndim == 1 for vector in vectors)
