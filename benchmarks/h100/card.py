"""Compiling for an H100 that is only described. This needs the `h100` extra."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

# The limits of compute capability 9.0, and the sizes of the SXM model with 80 GB.
_PROPERTIES = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "shared_memory_per_core": 228 << 10,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}
MEMORY_BYTES = _PROPERTIES["device_memory_size"]


@functools.cache
def _card() -> Any:
    properties = " ".join(f"{name}: {value}" for name, value in _PROPERTIES.items())
    description = (
        f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {properties} }} '
        "dnn_version_info { major: 9 minor: 10 }"
    )
    topology = topologies.get_topology_desc("", "cuda", topology="1x1x1", target_config=description)
    return topology.devices[0]


def compiled(function: Callable[..., Any], shapes: list[jax.ShapeDtypeStruct]) -> Any:
    placement = jax.NamedSharding(jax.sharding.Mesh([_card()], "card"), jax.P())
    placed = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placement) for x in shapes]
    # regrax sizes its steps for the default device.
    with jax.default_device(_card()):
        return jax.jit(function).lower(*placed).compile()
