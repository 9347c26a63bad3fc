"""Inside a `shard_map`, an array's type says over which axes of the mesh it may differ.

A loop's state and a condition's branches must agree in that, though they often start as
constants. So they are marked as varying wherever any input of their program does.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import jax

from regrax.backend.arrays import Array, Tree, leaves

T = TypeVar("T")

_program_axes: ContextVar[frozenset[Any]] = ContextVar("program_axes", default=frozenset())


def _axes(tree: Tree) -> frozenset[Any]:
    types = (jax.typeof(leaf) for leaf in leaves(tree) if isinstance(leaf, jax.core.Tracer))
    return frozenset().union(*(kind.manual_axis_type.varying for kind in types))


@contextlib.contextmanager
def program_of(inputs: Tree) -> Iterator[None]:
    """Encloses the tracing of a program."""
    token = _program_axes.set(_axes(inputs))
    try:
        yield
    finally:
        _program_axes.reset(token)


def varying(tree: T, *others: Tree) -> T:
    """`others` are further inputs, for derivative rules, which are traced after their program."""
    return _cast(tree, _program_axes.get() | _axes((tree, others)))


def varying_like(tree: T, others: Tree) -> T:
    """Where `others` do, whatever the program."""
    return _cast(tree, _axes(others))


def _cast(tree: T, axes: frozenset[Any]) -> T:
    def cast(array: Array) -> Array:
        return jax.lax.pcast(array, tuple(sorted(axes - _axes(array), key=str)), to="varying")

    return jax.tree.map(cast, tree) if axes else tree
