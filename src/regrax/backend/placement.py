"""Where arrays lie: on the host, on a device, or in a trace."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from regrax.backend.arrays import Array, Tree, is_fixed, leaves, namespace

_is_tracer_type = functools.cache(lambda kind: issubclass(kind, jax.core.Tracer))
_is_concrete_jax_type: Any = functools.cache(
    lambda kind: issubclass(kind, jax.Array) and not _is_tracer_type(kind)
)


def is_traced(tree: Tree) -> bool:
    """Whether some values cannot be read. That is also so of those that other processes hold."""
    for leaf in leaves(tree):
        kind: type = type(leaf)
        if _is_tracer_type(kind) or (_is_concrete_jax_type(kind) and not _is_at_hand(leaf)):
            return True
    return False


def _is_at_hand(array: Array) -> bool:
    return bool(array.is_fully_addressable or array.is_fully_replicated)


def free_axes(array: Array) -> dict[str, int]:
    """The sizes of the axes of an array's mesh, but for those that a `shard_map` has taken."""
    if type(array) is np.ndarray or not isinstance(array, jax.Array):
        return {}
    mesh = jax.typeof(array).sharding.mesh
    # An Explicit axis of one device cuts nothing, but it is part of the array's type.
    return {
        x: size
        for x, size in mesh.shape.items()
        if (size > 1 or x in mesh.explicit_axes) and x not in mesh.manual_axes
    }


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """A NaN in a result is meant, and has a status. So is sending what the host has prepared."""
    with (
        jax.debug_nans(False),
        jax.transfer_guard_host_to_device("allow"),
        jax.transfer_guard_device_to_device("allow"),
    ):
        yield


def auto_shards(tree: Tree, length: int) -> int:
    """Into how many equal pieces Auto axes, which do not show in a trace, may cut a length."""
    for leaf in leaves(tree):
        if (axes := free_axes(leaf)) and is_fixed(length):
            auto = jax.typeof(leaf).sharding.mesh.auto_axes
            return math.gcd(length, math.prod(size for x, size in axes.items() if x in auto))
    return 1


def holds_jax(tree: Tree) -> bool:
    return namespace(tree) is not np


def holds_host(tree: Tree) -> bool:
    return any(namespace(leaf) is np for leaf in leaves(tree))


@functools.cache
def _started() -> tuple[str, int]:
    """The default back end, and the process in which its threads run."""
    return jax.default_backend(), os.getpid()


def default_platform() -> str:
    device = jax.default_device.value or _started()[0]
    return str(getattr(device, "platform", device))


def refuse_forked_child() -> None:
    if _started()[1] != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had started JAX, whose threads do not survive "
            'a fork. Start workers with multiprocessing.get_context("spawn").'
        )


def device_of(tree: Tree) -> Any:
    """That of the first concrete JAX array, or None."""
    arrays = (x for x in leaves(tree) if _is_concrete_jax_type(type(x)))
    return next((next(iter(x.devices())) for x in arrays), None)


def host_view(tree: Tree) -> Tree:
    """NumPy views of the JAX arrays, if all lie in the host's memory and are tied to no device."""
    arrays: list[Array] = [leaf for leaf in leaves(tree) if isinstance(leaf, jax.Array)]
    if is_traced(arrays) or any(x.committed or x.device.platform != "cpu" for x in arrays):
        return tree
    return jax.tree.map(lambda x: fetched(x) if isinstance(x, jax.Array) else x, tree)


def host_copy(tree: Tree) -> Tree:
    """With its NumPy arrays copied. JAX may read them long after their owner has moved on."""
    return jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, tree)


def unseen(array: Array) -> Array:
    """A NumPy array as a new object, for JAX to convert afresh.

    JAX remembers how it converted an object that some `jit` closed over, and would reuse the
    float32 digits even with x64 on.
    """
    return array.view() if isinstance(array, np.ndarray) else array


def fetched(array: Array) -> Array:
    """As a NumPy array, or a NumPy scalar, by a transfer that JAX's guard knows to be meant."""
    if _is_concrete_jax_type(type(array)) and (default_platform() != "cpu" or free_axes(array)):
        array = jax.device_get(array)
    return np.asarray(array)[()]


def device_memory(device: Any = None) -> float:
    """Bytes of an accelerator's memory, or of the host's; infinite where it cannot be asked."""
    if device is not None and (limit := (device.memory_stats() or {}).get("bytes_limit")):
        return limit
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return math.inf


def require_memory(size: int, remedy: str, device: Any = None) -> None:
    available = device_memory(device)
    if size > available:
        raise MemoryError(
            f"The results would take {size / 2**30:,.1f} GiB, but there are only "
            f"{available / 2**30:,.1f} GiB of memory. {remedy}"
        )
