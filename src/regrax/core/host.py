"""What XLA's CPU back end needs to run brief jobs briefly.

Handing a program to XLA's thread and back, or its operations to several threads, takes longer
than a small fit. None of these settings is a stable interface, so each is tried before it is used.
"""

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from regrax.core.arrays import Array, Tree, is_traced, leaves
from regrax.core.packing import Packed

T = TypeVar("T")

_default_backend = functools.cache(jax.default_backend)


def default_platform() -> str:
    device = jax.default_device.value or _default_backend()
    return str(getattr(device, "platform", device))


def lies_on_host(tree: Tree) -> bool:
    """Whether all arrays are concrete, in the host's memory, and tied to no device."""
    arrays = [leaf for leaf in leaves(tree) if not isinstance(leaf, np.ndarray | np.generic)]
    return not is_traced(arrays) and all(
        not x.committed and x.device.platform == "cpu" for x in arrays
    )


@functools.cache
def compiler_options(*, brief: bool) -> dict[str, Any]:
    """XLA's library is quick at matrix products, but slower than compiled loops at short sums."""
    library = "" if brief else "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    options = {"xla_cpu_prefer_vector_width": 512, "xla_cpu_experimental_ynn_fusion_type": library}
    if brief:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    if brief and "xla_backend_optimization_level" not in os.environ.get("XLA_FLAGS", ""):
        # Higher levels take longer to compile, and gain nothing on so few values.
        options["xla_backend_optimization_level"] = 1
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return options


def calling_thread() -> Any:
    """A sharding under which a program runs on the thread that calls it, or None."""
    if default_platform() != "cpu" or not jax.sharding.get_abstract_mesh().empty:
        return None
    return None if jax.config.jax_disable_jit else _synchronous_cpu()  # type: ignore[attr-defined]


@functools.cache
def _synchronous_cpu() -> Any:
    """A CPU client of our own, because JAX's switch for this is global."""
    try:
        client = importlib.import_module("jaxlib.xla_client").make_cpu_client(asynchronous=False)
    except (ImportError, AttributeError, TypeError):
        return None
    with jax.core.eval_context():
        return jax.device_put(0, client.local_devices()[0]).sharding


def as_one_function(compute: Callable[[], T]) -> T:
    """`compute()`, compiled into one machine function, which needs the `brief` compiler options."""
    closed, shapes = jax.make_jaxpr(compute, return_shape=True)()

    @jax.jit
    def function(inputs: Packed) -> list[Array]:
        # The barrier keeps JAX from passing an input straight through, which would mark its source.
        return lax.optimization_barrier(jax.core.eval_jaxpr(closed.jaxpr, inputs.unpacked()))

    # XLA aborts if it simplifies an argument of such a function away. Packed, all stay in use.
    result = jax.tree.unflatten(jax.tree.structure(shapes), function(Packed.of(closed.consts)))
    marks = {"xla_cpu_small_call": "true", "inlineable": "false"}
    return jax.tree.map(lambda leaf: set_xla_metadata(leaf, **marks), result)  # type: ignore[no-untyped-call]
