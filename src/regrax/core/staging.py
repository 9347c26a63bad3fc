"""Compiling kernels, and control flow that works both eagerly and under a trace."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core import host
from regrax.core.arrays import Array, Tree, holds_jax, is_traced
from regrax.core.packing import Packed
from regrax.core.status import UNFINISHED

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

_REVISITED_AT_ONCE = 4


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


class Kernel:
    """A jit-compiled function: NumPy in gives NumPy out, and JAX in gives JAX out.

    Keyword-only parameters are compile-time constants.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        constants = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        precise = precisely(function)

        @functools.wraps(function)
        def packed(*args: Any, **kwargs: Any) -> Packed:
            return Packed.of(precise(*args, **kwargs))

        @functools.cache
        def for_host(place: Any) -> Any:
            placement = {} if place is None else {"out_shardings": place}
            options = host.compiler_options(brief=False)
            return jax.jit(packed, static_argnames=constants, compiler_options=options, **placement)

        self.on_device = jax.jit(precise, static_argnames=constants)
        self._for_host = for_host

    def to_host(self, place: Any, /, *args: Any, **kwargs: Any) -> Any:
        """NumPy out, from running under the sharding `place`, or where the arguments lie."""
        return self._for_host(place)(*args, **kwargs).fetch()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if holds_jax(args):
            return self.on_device(*args, **kwargs)
        return self.to_host(host.calling_thread(), *args, **kwargs)


class BriefKernel:
    """A `Kernel` for a few NumPy values on the CPU. Its function returns its last part, undone."""

    def __init__(self, function: Callable[..., Callable[[], Tree]]) -> None:
        @functools.wraps(function)
        def packed(*args: Any) -> Packed:
            epilogue = function(*args)
            return host.as_one_function(lambda: Packed.of(epilogue()).joined())

        @functools.cache
        def compiled(place: Any) -> Any:
            options = host.compiler_options(brief=True)
            return jax.jit(precisely(packed), compiler_options=options, out_shardings=place)

        self._compiled = compiled
        self._works = True

    def __call__(self, *args: Any) -> Packed | None:
        """None where this cannot be run, and an ordinary `Kernel` has to do the job."""
        place = host.calling_thread()
        if self._works and place is not None and host.compiler_options(brief=True):
            try:
                return cast(Packed, self._compiled(place)(*args))
            except jax.errors.JaxRuntimeError:
                self._works = False
        return None


def rearrangement(function: F) -> F:
    """Run a cheap array function directly on NumPy arrays, and as one kernel on JAX arrays."""
    kernel = Kernel(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if holds_jax(args):
            return kernel.on_device(*args, **kwargs)
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return cast(F, call)


def attempt(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call `function(..., refine=)`, compiling its refinement passes only if they are needed.

    They take several times longer to compile than all the rest, and most data never run
    them. Under a trace there is no second chance, so they are always included.
    """
    if not is_traced(args):
        result: Any = function(*args, **kwargs, refine=False)
        status = np.asarray(result.status)
        if (status.max(initial=0) if status.ndim else status) < UNFINISHED:
            return cast(T, result)
    return function(*args, **kwargs, refine=True)


@jax.custom_batching.custom_vmap
def _anywhere(condition: Array) -> Array:
    """`any`, taken over every enclosing `vmap` too."""
    return jnp.any(condition)


@_anywhere.def_vmap
def _anywhere_in_batch(_size: int, _batched: Any, condition: Array) -> tuple[Array, bool]:
    return _anywhere(jnp.any(condition)), False


def when(needed: Array, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if needed. Unlike `lax.cond`, a `vmap` skips it when no member needs it."""
    if not is_traced(needed):
        return compute() if needed else otherwise

    def choose() -> T:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), compute(), otherwise)

    return lax.cond(_anywhere(needed), choose, lambda: otherwise)


def revisit(flags: Array, function: Callable[[Tree], T], items: Tree, results: T) -> T:
    """`results`, with `function(item)` wherever flagged along the first axis.

    Flagged items are gathered into small groups, so that the cost follows their number.
    """
    count, size = len(flags), min(len(flags), _REVISITED_AT_ONCE)

    def redo(results: T, group: Array) -> tuple[T, None]:
        def replaced() -> T:
            new = jax.vmap(function)(jax.tree.map(lambda leaf: leaf[group], items))
            places = jnp.where(flags[group], group, count)
            return jax.tree.map(lambda a, b: a.at[places].set(b, mode="drop"), results, new)

        return lax.cond(_anywhere(flags[group]), replaced, lambda: results), None

    def redone() -> T:
        flagged_first = jnp.pad(jnp.argsort(~flags), (0, -count % size), "edge")
        return lax.scan(redo, results, flagged_first.reshape(-1, size))[0]

    return lax.cond(_anywhere(flags), redone, lambda: results)


def iterate(step: Callable[[T], T], state: T, done: Callable[[T], Array], limit: int) -> T:
    """Apply `step` until `done`, at most `limit` times."""

    def unfinished(carry: tuple[Array, T]) -> Array:
        return (carry[0] < limit) & ~done(carry[1])

    def advance(carry: tuple[Array, T]) -> tuple[Array, T]:
        return carry[0] + 1, step(carry[1])

    carry = (0, state)
    if is_traced(state):
        return lax.while_loop(unfinished, advance, carry)[1]
    while unfinished(carry):
        carry = advance(carry)
    return carry[1]
