"""Loops, branches and derivative rules that mean the same in NumPy and under JAX's transforms."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array, Tree, leaves, namespace
from regrax.backend.placement import free_axes
from regrax.backend.profile import profile_of
from regrax.backend.varying import varying, varying_like

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_STEPS_PER_WAIT = 8


def precisely(function: F) -> F:
    """Trace `function` with full-precision products, whatever the caller's settings."""

    @functools.wraps(function)
    def traced(*args: Any, **kwargs: Any) -> Any:
        with (
            jax.default_matmul_precision("highest"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return function(*args, **kwargs)

    return cast(F, traced)


def scan(step: Callable[[T, Any], tuple[T, Tree]], carry: T, items: Tree, **options: Any) -> Any:
    """`lax.scan`. NumPy ignores its `options`, so `reverse` is for JAX arrays alone."""
    if namespace(carry, items) is jnp:

        def turn(carry: T, item: Tree) -> tuple[T, Tree]:
            new, output = step(carry, item)
            return varying_like(new, carry), output

        return lax.scan(turn, varying(carry, items), items, **options)
    structure: Any = jax.tree.structure(items)
    outputs = []
    for item in zip(*leaves(items), strict=True):
        carry, output = step(carry, structure.unflatten(item))
        outputs.append(output)
    return carry, stacked(outputs) if leaves(outputs) else None


def repeat(step: Callable[[Array, T], T], state: T, count: Array, *, short: bool = False) -> T:
    """Apply `step(turn, state)` for each of `count` turns.

    `short` steps are written out for an accelerator, where each turn of a loop is a launch.
    """
    if namespace(state, count) is jnp:
        first = 0 if isinstance(count, int) else count.dtype.type(0)
        unroll = True if short and profile_of().launches_kernels else None
        return lax.fori_loop(
            first, count, lambda j, x: varying_like(step(j, x), x), varying(state), unroll=unroll
        )
    for turn in range(count):
        state = step(turn, state)
    return state


def stacked(trees: list[Tree]) -> Tree:
    xp = namespace(trees)
    return jax.tree.map(lambda *parts: xp.stack(parts), *trees)


def each(function: Callable[[Tree], Tree], items: Tree, together: int | None = None) -> Tree:
    """`function` of each item along the first axis, compiled for so many `together`."""
    if namespace(items) is jnp:
        return lax.map(function, items, batch_size=together)
    return scan(lambda _, item: (None, function(item)), None, items)[1]


@jax.custom_batching.custom_vmap
def anywhere(condition: Array) -> Array:
    """`any`, taken over every enclosing `vmap` too."""
    return jnp.any(condition)


@anywhere.def_vmap
def _anywhere_in_batch(_size: int, _batched: Any, condition: Array) -> tuple[Array, bool]:
    return anywhere(jnp.any(condition)), False


@jax.custom_batching.custom_vmap
def _own(needed: Array) -> Array:
    """In a branch that runs only if needed, this is a constant, unless a `vmap` shares it."""
    return varying_like(jnp.ones((), bool), needed)


@_own.def_vmap
def _own_in_batch(_size: int, batched: list[bool], needed: Array) -> tuple[Array, bool]:
    return (needed, True) if batched[0] else (_own(needed), False)


def _chosen(needed: Array, new: T, old: T) -> T:
    own = _own(needed)
    return jax.tree.map(lambda first, second: jnp.where(own, first, second), new, old)


def when(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if needed. Unlike `lax.cond`, a `vmap` skips it when no member needs it."""
    if namespace(needed) is np:
        return compute() if needed else otherwise
    otherwise = varying(otherwise, needed)
    return lax.cond(
        anywhere(needed), lambda: _chosen(needed, compute(), otherwise), lambda: otherwise
    )


def unless_needless(needed: Array, compute: Callable[[], T], same: T) -> T:
    """`compute()`, which equals `same` unless needed.

    To skip it, an accelerator would wait for the host, and a mesh for all its devices.
    """
    if namespace(needed) is jnp and (profile_of().launches_kernels or free_axes(needed)):
        return varying(compute(), needed)
    return when(needed, compute, same)


def converge(step: Callable[[T], tuple[T, Array]], state: T, limit: int) -> T:
    """Apply `step` while it says to go on, up to `limit` times. Further steps must do no harm.

    Unlike `iterate`, it has derivatives. An accelerator is asked only after several steps.
    """
    xp = namespace(state)
    together = _STEPS_PER_WAIT if xp is jnp and profile_of().launches_kernels else 1

    def several(carry: tuple[T, Array]) -> tuple[T, Array]:
        if together == 1:
            return step(carry[0])
        return repeat(lambda _, x: step(x[0]), carry, together)

    def turn(carry: tuple[T, Array], _: Array) -> tuple[tuple[T, Array], None]:
        return when(carry[1], lambda: several(carry), carry), None

    return scan(turn, (state, xp.ones((), bool)), np.arange(-(-limit // together)))[0][0]


def iterate(step: Callable[[T], T], state: T, done: Callable[[T], Array], limit: int) -> T:
    """Apply `step` until `done`, at most `limit` times. It has no reverse-mode derivative."""

    def unfinished(carry: tuple[Array, T]) -> Array:
        return (carry[0] < limit) & ~done(carry[1])

    def advance(carry: tuple[Array, T]) -> tuple[Array, T]:
        return carry[0] + 1, step(carry[1])

    def turn(carry: tuple[Array, T]) -> tuple[Array, T]:
        # JAX would choose like this by itself in a `vmap`, but not over an Explicit axis.
        turns, new = advance(carry)
        return varying_like((turns, _chosen(unfinished(carry), new, carry[1])), carry)

    carry = (0, state)
    if namespace(state) is jnp:
        return lax.while_loop(lambda x: anywhere(unfinished(x)), turn, varying(carry))[1]
    while unfinished(carry):
        carry = advance(carry)
    return carry[1]


def with_derivative(function: F, smooth: Callable[..., Tree]) -> F:
    """`function(*args)`, with the derivatives of `smooth(its value, *args)`."""
    ruled = jax.custom_jvp(lambda *args: varying(precisely(function)(*args), args))

    @ruled.defjvp
    def rule(primals: Tree, tangents: Tree) -> Tree:
        value = ruled(*primals)
        known = lax.stop_gradient(value)

        def nearby(*args: Any) -> Tree:
            return varying_like(precisely(smooth)(known, *args), known)

        return value, jax.jvp(nearby, primals, tangents)[1]

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return function(*args) if namespace(args) is np else ruled(*args)

    return cast(F, call)
