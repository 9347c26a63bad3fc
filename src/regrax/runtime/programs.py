"""Running a kernel: in NumPy, or as a compiled program of which only so many are kept.

NumPy in gives NumPy out, and JAX in gives JAX out. Keyword arguments are compile-time constants.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, Tree
from regrax.backend.control import precisely
from regrax.backend.placement import (
    fetched,
    holds_jax,
    host_copy,
    is_traced,
    refuse_forked_child,
    unguarded,
    unseen,
)
from regrax.backend.profile import cpu_compiler_options, is_resident, profile_of
from regrax.backend.varying import program_of
from regrax.runtime.uploads import uploaded

F = TypeVar("F", bound=Callable[..., Any])

# A program holds a few hundred memory maps, and Linux allows a process 65,530 by default.
MOST_PROGRAMS = 128
# Copying so many bytes is quicker than waiting for the device to finish with them.
_MOST_COPIED = 1 << 16


class _Program:
    """JAX keeps a function's code while the function lives, so each signature gets its own."""

    def __init__(
        self, function: Any, constants: Any, structure: Any, _context: Any, on_cpu: bool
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
    signature: Any = function, tuple(constants.items()), structure, (types, profile_of())
    with unguarded():
        if is_traced(arrays):
            return _program(*signature, False).jitted(*arrays)
        refuse_forked_child()
        # JAX reads NumPy arguments after it returns, when their owner may have changed them.
        lent = not fetch and any(
            isinstance(x, np.ndarray) and x.nbytes > _MOST_COPIED for x in arrays
        )
        arrays = list(map(unseen, arrays)) if fetch or lent else host_copy(arrays)
        with jax.core.eval_context():
            result = _program(*signature, profile_of(arrays).shares_memory)(arrays)
    if fetch:
        return jax.tree.map(fetched, result)
    return jax.block_until_ready(result) if lent else result


def compiled(function: F) -> F:
    """For a kernel that only JAX can run."""

    @functools.wraps(function)
    def call(*args: Any, **constants: Any) -> Any:
        on_host = not holds_jax(args)
        return launch(function, uploaded(args) if on_host else args, constants, on_host)

    return cast(F, call)


@functools.cache
def portable(function: F) -> F:
    """For a kernel in the array namespace. NumPy runs it on host arrays, with no compilation."""
    return _either(function, holds_jax)


def driver(function: F) -> F:
    """For a function that runs kernels in turn. They are one program unless the host feeds them."""
    return _either(function, is_resident)


def long_driver(function: F) -> F:
    """For one that may run for minutes, and so is one program only under a trace."""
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


def placed_like(results: Tree, array: Array) -> Array:
    """`array`, made a JAX array if the results are."""
    if not holds_jax(results) or holds_jax(array):
        return array
    return jnp.asarray(array) if is_traced(results) else jax.device_put(array)
