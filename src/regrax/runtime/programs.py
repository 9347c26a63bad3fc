"""Running a kernel: in NumPy, or as a compiled program of which only so many are kept.

NumPy in gives NumPy out, and JAX in gives JAX out. Keyword arguments are compile-time constants.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from regrax.backend.arrays import Tree
from regrax.backend.control import precisely
from regrax.backend.varying import program_of
from regrax.runtime.placement import (
    fetched,
    holds_host,
    holds_jax,
    is_traced,
    refuse_forked_child,
)
from regrax.runtime.profile import cpu_compiler_options, profile_of

F = TypeVar("F", bound=Callable[..., Any])

# A program holds a few hundred memory maps, and Linux allows a process 65,530 by default.
MOST_PROGRAMS = 128


class _Program:
    """JAX keeps a function's code while the function lives, so each signature gets its own."""

    def __init__(
        self, function: Any, constants: Any, structure: Any, _types: Any, on_cpu: bool
    ) -> None:
        def flat(*arrays: Any) -> Any:
            with program_of(arrays):
                return precisely(function)(*structure.unflatten(arrays), **dict(constants))

        flat.__name__ = getattr(function, "__name__", "kernel")
        self.jitted = jax.jit(flat, compiler_options=cpu_compiler_options() if on_cpu else None)
        self.first_call, self.has_run = threading.RLock(), False

    def __call__(self, arrays: list[Any]) -> Tree:
        if self.has_run:
            return self.jitted(*arrays)
        # Threads that start together would otherwise each compile it.
        with self.first_call:
            result, self.has_run = self.jitted(*arrays), True
        return result


_kept = functools.lru_cache(MOST_PROGRAMS)(_Program)
_finding = threading.Lock()


def _program(*signature: Any) -> _Program:
    with _finding:
        return _kept(*signature)


def launch(
    function: Callable[..., Tree], args: Tree, constants: dict[str, Any], fetch: bool
) -> Tree:
    """`function(*args, **constants)` through XLA. Concrete results may be fetched to the host."""
    arrays, structure = jax.tree.flatten(args)
    types = tuple((getattr(x, "shape", ()), getattr(x, "dtype", type(x))) for x in arrays)
    signature: Any = function, tuple(constants.items()), structure, types
    if is_traced(arrays):
        return _program(*signature, False).jitted(*arrays)
    refuse_forked_child()
    with jax.core.eval_context():
        result = _program(*signature, profile_of(arrays).shares_memory)(arrays)
    if fetch:
        return jax.tree.map(fetched, result)
    # JAX reads NumPy arguments after it returns, when their owner may already have changed them.
    return jax.block_until_ready(result) if holds_host(arrays) else result


def compiled(function: F) -> F:
    """For a kernel that only JAX can run."""

    @functools.wraps(function)
    def call(*args: Any, **constants: Any) -> Any:
        return launch(function, args, constants, not holds_jax(args))

    return cast(F, call)


@functools.cache
def portable(function: F) -> F:
    """For a kernel in the array namespace. NumPy runs it on host arrays, with no compilation."""
    return _either(function, holds_jax)


def driver(function: F) -> F:
    """For a function that runs kernels in turn. Under a trace they become one program."""
    return _either(function, is_traced)


def _either(function: F, is_compiled: Callable[[Tree], bool]) -> F:
    @functools.wraps(function)
    def call(*args: Any, **constants: Any) -> Any:
        if is_compiled(args):
            return launch(function, args, constants, False)
        with np.errstate(all="ignore"):
            return function(*args, **constants)

    return cast(F, call)


def _same(tree: Tree) -> Tree:
    return tree


def to_device(tree: Tree) -> Tree:
    """`jax.device_put` to the default device, at a fifth of the cost for each array."""
    return launch(_same, (tree,), {}, False)
