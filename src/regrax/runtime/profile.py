"""The one place for what differs between a CPU and an accelerator."""

import functools
import os
from typing import Any, NamedTuple

import jax

from regrax.backend.arrays import Tree
from regrax.runtime.placement import default_platform, device_memory, device_of

_MOST_THREADS = 16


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


def profile_of(tree: Tree = None, mesh: Any = None) -> Profile:
    """For the mesh's devices, or else where the arrays lie, or else the default device."""
    device = device_of(tree) if mesh is None else mesh.devices.flat[0]
    platform = default_platform() if device is None else device.platform
    return _cpu() if platform == "cpu" else _accelerator()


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
    )


@functools.cache
def _accelerator() -> Profile:
    # A step's temporaries are a few times its items, and must stay within an eighth of the device.
    # With no card attached, as when compiling ahead of time, a large one is assumed.
    device = jax.local_devices()[0]
    size = 1 << 31 if device.platform == "cpu" else int(min(device_memory(device) / 32, 1 << 31))
    return Profile(
        step_bytes=size,
        bytes_in_flight=size,
        steps_per_block=1,
        # Rounding is compensated only between products, which matters in float32.
        longest_sum=1 << 20,
        threads=1,
        product_tile=(2048, 8192),
        shares_memory=False,
        counts_atomically=True,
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
