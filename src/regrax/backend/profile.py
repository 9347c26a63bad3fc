"""The one place for what differs between a CPU and an accelerator."""

import functools
import os
from typing import Any, NamedTuple

import jax

from regrax.backend.arrays import Tree
from regrax.backend.placement import (
    default_platform,
    device_memory,
    device_of,
    holds_jax,
    is_traced,
)

_MOST_THREADS = 16
# What JAX takes of a card of 80 GB.
_LARGE_CARD_BYTES = 60 << 30


class Profile(NamedTuple):
    # Items in one vectorised operation take about this much: a cache, or a share of memory.
    step_bytes: int
    # The most that all threads' steps may take when a kernel asks for longer ones.
    bytes_in_flight: int
    steps_per_block: int
    # The most rows in one product, unless a kernel asks for more.
    longest_sum: int
    threads: int
    # The rows and columns of a matrix product that runs at full speed.
    product_tile: tuple[int, int]
    # Whether the device reads the host's memory in place.
    shares_memory: bool
    # Whether histograms are made by atomic adds, which need 32 bits, as the values are drawn.
    counts_atomically: bool
    # Whether each turn of a loop launches its kernels again, and each branch waits for the host.
    launches_kernels: bool
    # How much of a call's NumPy input may stay on the device for later passes.
    uploaded_bytes: int


def profile_of(tree: Tree = None, mesh: Any = None) -> Profile:
    """For the mesh's devices, or else where the arrays lie, or else the default device."""
    device = device_of(tree) if mesh is None else mesh.devices.flat[0]
    platform = default_platform() if device is None else device.platform
    return _cpu() if platform == "cpu" else _accelerator()


def is_resident(tree: Tree) -> bool:
    """Whether some arrays are traced or on an accelerator, so that the host has none to feed."""
    return is_traced(tree) or (holds_jax(tree) and not profile_of(tree).shares_memory)


@functools.cache
def _cpu() -> Profile:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Profile(
        step_bytes=1 << 19,
        bytes_in_flight=1 << 27,
        steps_per_block=24,
        # Longer products of a few columns are handed to XLA's threads, which slows them.
        # With exactly 4,096 rows, the columns would compete for the same lines of the cache.
        longest_sum=4072,
        threads=min(cores or 1, _MOST_THREADS),
        product_tile=(256, 512),
        shares_memory=True,
        counts_atomically=False,
        launches_kernels=False,
        uploaded_bytes=0,
    )


@functools.cache
def _accelerator() -> Profile:
    # A step's temporaries are a few times its items, and must stay within an eighth of the device.
    # With no card attached, as when compiling ahead of time, a large one is assumed.
    device = jax.local_devices()[0]
    memory = _LARGE_CARD_BYTES if device.platform == "cpu" else int(device_memory(device))
    size = min(memory, _LARGE_CARD_BYTES) // 24
    return Profile(
        step_bytes=size,
        bytes_in_flight=2 * size,
        steps_per_block=1,
        longest_sum=1 << 22,
        # One uploads a block while the other's is worked on.
        threads=2,
        product_tile=(2048, 8192),
        shares_memory=False,
        counts_atomically=True,
        launches_kernels=True,
        uploaded_bytes=memory // 2,
    )


@functools.cache
def cpu_compiler_options() -> dict[str, Any]:
    """Wide vectors, and XLA's library for matrix products alone: it is slow at short sums.

    A release of XLA that refuses them compiles the same program without them.
    """
    options = {
        "xla_cpu_prefer_vector_width": 512,
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    }
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options
