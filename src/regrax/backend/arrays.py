"""The array namespace, and arithmetic that stays finite."""

import functools
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

# Which kind of array a result is depends on the input, which no static type can express.
Array: TypeAlias = Any
Tree: TypeAlias = Any

T = TypeVar("T")


@dataclass_transform(frozen_default=True)
def static(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that passes through `jit` as a compile-time constant."""
    return jax.tree_util.register_static(dataclass(frozen=True)(cls))


@static
class Constant:
    """Carries any hashable value, such as a function, through `jit`."""

    value: Any


class Attempt(NamedTuple):
    """What a quick kernel returns: its result, and whether that has all its digits."""

    result: Tree
    trusted: Array


# No running sum has many more terms than this: in float32 it would lose a digit or two.
LONGEST_RUN = 4096

_FLOATS = frozenset({np.float32, np.float64})
_NUMBERS = frozenset({int, float})
_HOST_TYPES = _FLOATS | _NUMBERS | {np.ndarray, np.bool_, np.int32, np.int64, bool}
_flatten = jax.tree_util.default_registry.flatten


def leaves(tree: Tree) -> list[Array]:
    """`jax.tree.leaves`, without its layers of Python, which add up in a small fit."""
    return list(_flatten(tree)[0])


def namespace(*trees: Tree) -> ModuleType:
    """`jax.numpy` if any leaf is a JAX array or a tracer, else `numpy`."""
    for tree in trees:
        if type(tree) not in _HOST_TYPES:
            for leaf in _flatten(tree)[0]:
                if type(leaf) not in _HOST_TYPES and not isinstance(leaf, np.ndarray | np.generic):
                    return jnp
    return np


def is_fixed(*sizes: Any) -> bool:
    """Whether sizes are numbers, and not the symbols of `jax.export`, which have no order."""
    return all(isinstance(size, int | np.integer) for size in sizes)


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    fixed = all(is_fixed(*shape) for shape in shapes)
    return np.broadcast_shapes(*shapes) if fixed else jnp.broadcast_shapes(*shapes)


def special(xp: ModuleType = np) -> Any:
    """The special functions. scipy's take longer to import than all of regrax, so they wait."""
    if xp is jnp:
        return jax.scipy.special
    import scipy.special

    return scipy.special


def where(condition: Array, chosen: Array, otherwise: Array) -> Array:
    """`where` in either namespace. Most of a fit's are on scalars, at which NumPy is slow."""
    if type(condition) is not np.bool_:
        return namespace(condition, chosen, otherwise).where(condition, chosen, otherwise)
    first, second = type(chosen), type(otherwise)
    if first in _FLOATS and (second is first or second in _NUMBERS):
        return chosen if condition else first(otherwise)
    if second in _FLOATS and first in _NUMBERS:
        return second(chosen) if condition else otherwise
    return namespace(chosen, otherwise).where(condition, chosen, otherwise)[()]


def integer() -> np.dtype[Any]:
    """The type of counts: int64, or int32 where JAX has 64 bits switched off."""
    return np.dtype(np.int64 if jax.enable_x64.value else np.int32)


@functools.cache
def _epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps)


def epsilon(array: Array) -> float:
    return _epsilon(array.dtype)


def by_precision(array: Array, *, double: float, single: float) -> float:
    return double if array.dtype.itemsize == 8 else single


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 for a denominator of 0, with finite derivatives in both cases."""
    usable = denominator != 0
    if usable is np.True_:
        return numerator / denominator
    return where(usable, numerator / where(usable, denominator, 1), 0)


def root(square: Array) -> Array:
    """The square root, or 0 at and below 0, with finite derivatives in both cases."""
    if namespace(square) is np:
        return np.sqrt(np.maximum(square, 0))
    empty = square <= 0
    return jnp.where(empty, 0, jnp.sqrt(jnp.where(empty, 1, square)))


def blank(undefined: Array, value: Array) -> Array:
    """`value`, with NaN where it is undefined."""
    return where(undefined, np.nan, value)


def finite(values: Array) -> Array:
    """`values`, with zeros for NaN and infinity."""
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return values
    usable = namespace(values).isfinite(values)
    if type(values) is np.ndarray and usable.all():
        return values
    return where(usable, values, values.dtype.type(0))


def constant(tree: T) -> T:
    """The same values, through which no derivative goes."""
    return tree if namespace(tree) is np else jax.lax.stop_gradient(tree)


def barrier(tree: T) -> T:
    """The same values, which XLA then works out once and does not rearrange."""
    return tree if namespace(tree) is np else jax.lax.optimization_barrier(tree)


def unit_scale(size: Array) -> Array:
    """The power of two that brings `size` near 1. Multiplying by it never rounds."""
    xp, info, size = namespace(size), np.finfo(size.dtype), abs(constant(size))
    bias, limit = info.maxexp - 1, info.maxexp - 4
    bits = size.view(f"i{size.dtype.itemsize}")
    power = xp.minimum(xp.maximum(bias - 1 - (bits >> info.nmant), -limit), limit)
    return where((size > 0) & (size < np.inf), ((power + bias) << info.nmant).view(size.dtype), 1)


def split_length(vectors: Array) -> tuple[Array, Array]:
    """Directions and lengths along the last axis, without squaring anything huge or tiny."""
    moderate, length, largest = _moderated(vectors)
    return moderate * divide(1.0, length)[..., None], length * largest


def length_of(vectors: Array) -> Array:
    """The lengths alone."""
    _, length, largest = _moderated(vectors)
    return length * largest


def _moderated(vectors: Array) -> tuple[Array, Array, Array]:
    """The vectors over their largest entries, their lengths then, and those entries."""
    largest = constant(abs(vectors).max(axis=-1, initial=0))
    moderate = vectors * divide(1.0, largest)[..., None]
    return moderate, root((moderate * moderate).sum(axis=-1)), largest


def as_columns(X: Array, dtype: Any) -> Array:
    """The transpose in another type. NumPy is several times faster along rows that are long."""
    return X.T.astype(dtype, order="C", copy=False) if type(X) is np.ndarray else X.T.astype(dtype)


def shifted_columns(X: Array, shift: Array, ones: bool) -> Array:
    """`X.T - shift`, after a row of ones if wanted. NumPy makes it in one piece of memory."""
    if namespace(X, shift) is jnp:
        columns = as_columns(X, shift.dtype) - shift
        return with_constant(columns, 1.0) if ones else columns
    columns = np.empty((ones + X.shape[1], len(X)), shift.dtype)
    columns[: int(ones)], columns[int(ones) :] = 1, X.T
    columns[int(ones) :] -= shift
    return columns


def with_constant(columns: Array, value: Array, *, last: bool = False) -> Array:
    """`columns` with one more entry along the first axis."""
    xp = namespace(columns, value)
    entry = xp.full((1, *columns.shape[1:]), value, columns.dtype)
    return xp.concatenate([columns, entry] if last else [entry, columns])


def updated(array: Array, index: Any, values: Array) -> Array:
    """A copy of `array` with `values` at `index`."""
    if namespace(array, values) is jnp:
        return jnp.asarray(array).at[index].set(values)
    array = array.copy()
    array[index] = values
    return array


def entry_at(array: Array, index: Array, axis: int = 0) -> Array:
    """The part of `array` at one index, which is in range, along one axis."""
    if namespace(array, index) is np:
        return array[:, index] if axis else array[index]
    return jax.lax.dynamic_index_in_dim(
        array, index, axis, keepdims=False, allow_negative_indices=False
    )


def looked_up(array: Array, indices: Array) -> Array:
    """`array[indices]`, without the checks that XLA would make of each index."""
    if namespace(array, indices) is np:
        return array[indices]
    entries = jnp.asarray(array).at[indices]
    return entries.get(mode="promise_in_bounds", wrap_negative_indices=False)


def sliced(array: Array, start: Array, length: int, axis: int = 0) -> Array:
    """`length` entries from `start`, all in range, along one axis."""
    if namespace(array, start) is np:
        return array[(slice(None),) * axis + (slice(start, start + length),)]
    return jax.lax.dynamic_slice_in_dim(array, start, length, axis, allow_negative_indices=False)


def with_slice(array: Array, start: Array, values: Array, axis: int) -> Array:
    """A copy of `array` with `values` from `start`, all in range, along one axis."""
    if namespace(array, start, values) is np:
        index = (slice(None),) * axis + (slice(start, start + values.shape[axis]),)
        return updated(array, index, values)
    return jax.lax.dynamic_update_slice_in_dim(
        array, values, start, axis, allow_negative_indices=False
    )


def segment_min(values: Array, codes: Array, start: Array) -> Array:
    """For each code, all of which are in range, the least of `start` and its values."""
    if namespace(values, codes, start) is jnp:
        places = jnp.asarray(start).at[codes]
        return places.min(values, mode="promise_in_bounds", wrap_negative_indices=False)
    least = start.copy()
    np.minimum.at(least, codes, values)
    return least


def segment_sum(values: Array, codes: Array, size: int) -> Array:
    """Sums along the first axis for each code below `size`. Other codes are left out."""
    if namespace(values, codes) is jnp:
        return _segment_sum_in_runs(values, codes, size)
    codes = codes.astype(np.intp)
    codes[(codes < 0) | (codes >= size)] = size
    columns = values.reshape(len(values), -1).T
    sums = np.array([np.bincount(codes, column, size + 1)[:size] for column in columns])
    return sums.T.reshape(size, *values.shape[1:]).astype(values.dtype, copy=False)


def _segment_sum_in_runs(values: Array, codes: Array, size: int) -> Array:
    """Each run of rows has sums of its own, for which fewer atomic adds compete."""
    n = codes.shape[0]
    runs = n // max(LONGEST_RUN, 16 * size) if is_fixed(n, size) else 1
    if runs < 4:
        return jax.ops.segment_sum(values, codes, size)
    run = jnp.arange(n, dtype=np.int32) // -(-n // runs)
    places = jnp.where((codes >= 0) & (codes < size), codes.astype(np.int32) + run * size, -1)
    sums = jax.ops.segment_sum(values, places, runs * size)
    return sums.reshape(runs, size, *values.shape[1:]).sum(axis=0, dtype=values.dtype)
