"""The rows of one model, and passes over them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, Constant, Tree, is_traced, namespace
from regrax.core.chunking import Work, bytes_per_item, sum_chunks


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
        return values if self.keep is None else namespace(self, values).where(self.keep, values, 0)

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
        xp = namespace(self)
        counts = xp.ones(len(self.X), real)
        counts = counts if self.frequencies is None else self.frequencies
        return self.kept(counts if self.weights is None else xp.where(self.weights > 0, counts, 0))

    def masked(self, values: Array) -> Array:
        """Zeros for left-out rows, which lie along the last axis.

        Rows of weight 0 keep ordinary values, so that derivatives in their weights are right.
        """
        mass = self.mass()
        if mass is not None:
            ordinary = abs(values) < float(np.finfo(values.dtype).max) ** 0.25
            values = jnp.where((mass != 0) | ordinary, values, 0)
        return self.kept(values)

    def columns(self, shift: Array, intercept: bool) -> Array:
        """The design, transposed to (p, n): a row of ones if any, then X - shift."""
        columns = (self.X - shift).T
        return self.masked(with_constant(columns, 1.0) if intercept else columns)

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

        def at_index(values: Array) -> Array:
            return (jnp.asarray(values) if is_traced(index) else values)[index].astype(real)

        return at_index(self.X), None if self.y is None else at_index(self.y)


def finite(values: Array) -> Array:
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    return jnp.where(jnp.isfinite(values), values, 0)


def with_constant(columns: Array, value: Array, *, last: bool = False) -> Array:
    """`columns` with one more entry along the first axis."""
    xp = namespace(columns)
    constant = xp.full((1, *columns.shape[1:]), value, columns.dtype)
    return xp.concatenate([columns, constant] if last else [constant, columns])


class Data(NamedTuple):
    """Rows, and what was subtracted from host X and y before they were narrowed to float32.

    In a batch every leaf may have leading axes, which broadcast.
    """

    rows: Rows
    x_origin: Array = None
    y_origin: Array = None

    def ranks(self) -> list[int]:
        """For each leaf, the number of axes that it has in one model."""
        rows = [2] + [1] * (len(jax.tree.leaves(self.rows)) - 1)
        return rows + [1] * (self.x_origin is not None) + [0] * (self.y_origin is not None)


def row_work(rows: Rows, min_step: int = 0) -> Work:
    n, k = rows.X.shape
    return Work(n, bytes_per_item(rows), efficient_step=max(min_step, 1024, 8 * k))


def sum_rows(function: Callable[..., Tree], rows: Rows, *shared: Tree, min_step: int = 0) -> Tree:
    """Add up `function(chunk, *shared)` over chunks of the rows."""
    return sum_chunks(_sum_fresh_rows, row_work(rows, min_step), rows, Constant(function), *shared)


def _sum_fresh_rows(fresh: Array, rows: Rows, function: Constant, *shared: Tree) -> Tree:
    return function.value(rows.keeping(fresh), *shared)


def products(left: Array, right: Array) -> Array:
    """Sums over rows of products of columns: (a, n) and (b, n) give (a, b)."""
    return jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())))
