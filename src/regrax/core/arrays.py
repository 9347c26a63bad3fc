"""Small helpers for code that runs on NumPy arrays, JAX arrays and tracers alike."""

import functools
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias, TypeVar, dataclass_transform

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


def leaves(tree: Tree) -> list[Array]:
    """`jax.tree.leaves`, without its layers of Python, which add up in a small fit."""
    return list(_flatten(tree)[0])


def is_traced(tree: Tree) -> bool:
    return any(map(_is_tracer_type, map(type, leaves(tree))))


def holds_jax(tree: Tree) -> bool:
    return not all(map(_is_host_type, map(type, leaves(tree))))


def holds_host(tree: Tree) -> bool:
    return any(map(_is_host_type, map(type, leaves(tree))))


_flatten = jax.tree_util.default_registry.flatten
_is_tracer_type = functools.cache(lambda kind: issubclass(kind, jax.core.Tracer))
_is_host_type = functools.cache(
    lambda kind: issubclass(kind, np.ndarray | np.generic | int | float)
)


def namespace(*trees: Tree) -> ModuleType:
    """`jax.numpy` if any leaf is a JAX array or a tracer, else `numpy`."""
    return jnp if holds_jax(trees) else np


def epsilon(array: Array) -> float:
    return float(np.finfo(array.dtype).eps)


def by_precision(array: Array, *, double: float, single: float) -> float:
    return double if array.dtype == np.float64 else single


def divide(numerator: Array, denominator: Array) -> Array:
    """The quotient, or 0 for a denominator of 0, with finite derivatives in both cases."""
    xp = namespace(numerator, denominator)
    usable = denominator != 0
    return xp.where(usable, numerator / xp.where(usable, denominator, 1), 0)


def root(square: Array) -> Array:
    """The square root, or 0 at and below 0, with finite derivatives in both cases."""
    xp = namespace(square)
    usable = ~(square <= 0)
    return xp.where(usable, xp.sqrt(xp.where(usable, square, 1)), 0)


def blank(undefined: Array, value: Array) -> Array:
    """`value`, with NaN where it is undefined."""
    return namespace(undefined, value).where(undefined, np.nan, value)


def unit_scale(size: Array) -> Array:
    """The power of two that brings `size` near 1. Multiplying by it never rounds."""
    limit = np.finfo(size.dtype).maxexp - 4
    _, exponent = jnp.frexp(jax.lax.stop_gradient(size))
    return jnp.ldexp(jnp.ones_like(size), jnp.clip(-exponent, -limit, limit))


def _moderated(vectors: Array) -> tuple[Array, Array, Array]:
    """The vectors over their largest entries, their lengths then, and those entries."""
    xp = namespace(vectors)
    largest = xp.max(abs(vectors), axis=-1, keepdims=True, initial=0)
    if xp is jnp:
        largest = jax.lax.stop_gradient(largest)
    moderate = vectors * divide(1.0, largest)
    square = xp.sum(moderate * moderate, axis=-1)
    return moderate, root(square), largest[..., 0]


def length_of(vectors: Array) -> Array:
    """Lengths along the last axis, without squaring anything huge or tiny."""
    _, length, largest = _moderated(vectors)
    return length * largest


def split_length(vectors: Array) -> tuple[Array, Array]:
    """Directions and lengths along the last axis."""
    moderate, length, largest = _moderated(vectors)
    return moderate * divide(1.0, length)[..., None], length * largest
