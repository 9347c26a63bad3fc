"""The columns of a wide matrix as they lie in memory, and the sums down one tile of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, Tree, is_traced, static
from regrax.core.chunking import fits_one_block, runs_on_cpu
from regrax.core.moments import Model, ResponseMoments, Tally, tally, target
from regrax.core.rows import Rows, finite
from regrax.core.staging import Kernel

# A column is shifted by its mean over this many rows, which are spread evenly.
_ANCHORS = 8
# The sum of this many squared differences of bytes fits an int32.
_MOST_BYTE_ROWS = 1 << 15


@static
class Layout:
    # Which axis of the stored arrays runs over the rows.
    row_axis: int
    # Whether a NaN in a column leaves that row out of it.
    skips_nan: bool = False


class Sheet(NamedTuple):
    """m columns, as the `y` of `Rows`, with whichever weights and masks differ between them."""

    stored: Rows
    layout: Layout

    @classmethod
    def of(cls, rows: Rows, skips_nan: bool = False) -> "Sheet":
        """From (m, n) arrays. Traced ones are taken to be transposes, which XLA then cancels."""
        y = rows.y
        upright = y.strides[0] < y.strides[1] if isinstance(y, np.ndarray) else is_traced(y)
        return cls(transposed(rows) if upright else rows, Layout(int(not upright), skips_nan))

    @property
    def by_column(self) -> Rows:
        return self.stored if self.layout.row_axis else transposed(self.stored)

    @property
    def has_gaps(self) -> bool:
        """Whether the columns may differ in their rows or weights."""
        return self.layout.skips_nan or len(jax.tree.leaves(self.stored)) > 1

    @property
    def shape(self) -> tuple[int, int]:
        """(n, m)."""
        return self.stored.y.shape[:: -1 if self.layout.row_axis else 1]

    def ordered(self, of_rows: Any, of_columns: Any) -> tuple[Any, Any]:
        return (of_columns, of_rows) if self.layout.row_axis else (of_rows, of_columns)

    def beside(self, part: Callable[[Array], Array], common: Rows) -> Rows:
        """`part` of each stored array, and the `common` vectors shaped to broadcast with them."""
        own = jax.tree.map(part, self.stored)
        common = jax.tree.map(lambda x: jnp.expand_dims(x, 1 - self.layout.row_axis), common)
        rows = Rows(*(b if a is None else a for a, b in zip(own, common, strict=True)))
        rows = rows.keeping(None if own.keep is None else common.keep)
        return rows.keeping(rows.y == rows.y if self.layout.skips_nan else None)


def host_view(values: Any) -> Any:
    """A large JAX array on the CPU as a NumPy array, whose transpose is no copy."""
    on_cpu = isinstance(values, jax.Array) and not is_traced(values) and runs_on_cpu(values)
    return np.asarray(values) if on_cpu and not fits_one_block(None, values.nbytes) else values


def transposed(arrays: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.T, arrays)


class Features(NamedTuple):
    """What all columns share."""

    # The weights, frequencies and mask alone.
    common: Rows
    # (q, n). Their weighted products with each column are summed.
    columns: Array
    # (r, n), or None. These are summed with each column's own weights and mask.
    pairs: Array
    anchors: Array

    @classmethod
    def of(cls, rows: Rows, columns: Array, pairs: Array) -> "Features":
        common = Rows(None, None, rows.weights, rows.frequencies, rows.keep)
        n = columns.shape[1]
        count = min(_ANCHORS, n if pairs is not None else 1 + n // 32)
        if not jax.tree.leaves(common):
            return cls(common, columns, pairs, np.arange(count) * (n // count))
        return cls(common, columns, pairs, _counted_rows(common, count=count))


@Kernel
def _counted_rows(rows: Rows, *, count: int) -> Array:
    mass = rows.mass()
    ranks = jnp.cumsum(rows.keep if mass is None else mass > 0, dtype=np.int32)
    wanted = jnp.arange(count, dtype=np.int32) * (ranks[-1] // count)
    return jnp.argmax(ranks > wanted[:, None], axis=1)


class ColumnSums(NamedTuple):
    shift: Array
    moments: ResponseMoments
    pairs: Array
    # Only beside `pairs`, and only if there are weights or frequencies.
    tally: Tally | None


@Kernel
def column_shifts(sample: Rows, model: Model, *, axis: int) -> Array:
    """The mean of the values that count, or else 0, which can only cost a refit.

    It is exact for a constant column, and whole for integers.
    """
    values = sample.y.astype(model.real)
    counted = sample.weigh(sample.kept(jnp.ones_like(values))) > 0
    some = jnp.max(values, axis, keepdims=True, where=counted, initial=-np.inf)
    shift = some.squeeze(axis) + jnp.mean(values - some, axis, where=counted)
    shift = shift if jnp.issubdtype(sample.y.dtype, jnp.floating) else jnp.floor(shift)
    return lax.stop_gradient(finite(shift))


def tile_sums(
    rows: Rows, features: tuple[Array, Array], shift: Array, model: Model, axis: int
) -> tuple[ResponseMoments, Array, Tally | None]:
    """The rows of a tile lie along `axis`."""

    def times(shared: Array, values: Array) -> Array:
        product = lax.dot_general(shared, values, (((1,), (axis,)), ((), ())))
        # Left to itself, XLA would swap the factors to save the transpose, and take twice as long.
        return lax.optimization_barrier(product).T

    (columns, pairs), shift = features, jnp.expand_dims(shift, axis)
    z, spread = target(rows, shift, 1.0, model), None
    in_bytes = rows.y.dtype in (np.bool_, np.int8, np.uint8)
    if in_bytes and rows.mass() is None and z.shape[axis] <= _MOST_BYTE_ROWS:
        whole = rows.kept(rows.y.astype(np.int32) - shift.astype(np.int32) * model.intercept)
        square = jnp.sum(whole * whole, axis, np.int32).astype(model.real)
    else:
        square = jnp.sum(rows.weigh(z) * z, axis)
    if not model.intercept:
        deviations = rows.masked(rows.y - shift)
        weighted = rows.weigh(deviations)
        spread = weighted.sum(axis), (weighted * deviations).sum(axis)
    moments = ResponseMoments(times(columns, rows.weigh(z)), square, spread)
    if pairs is None:
        return moments, None, None
    pairs = times(pairs, rows.weigh(rows.kept(jnp.ones_like(z))))
    if rows.mass() is None:
        return moments, pairs, None
    each = jax.tree.map(lambda x: jnp.broadcast_to(x, z.shape), rows._replace(X=z))
    return moments, pairs, jax.vmap(tally, (1 - axis, None))(each, model)
