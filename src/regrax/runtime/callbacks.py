"""Elementwise scipy functions on any kind of array. Under a trace the host is called back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array
from regrax.backend.control import precisely
from regrax.runtime.placement import holds_jax, is_traced
from regrax.runtime.programs import to_device


class HostFunction:
    """An elementwise scipy function that also takes JAX arrays and tracers.

    `slope(value, *args)` is its derivative in the first argument. The other arguments, such as
    estimated degrees of freedom, are differentiated numerically on the host.
    """

    def __init__(
        self, function: Callable[..., Array], slope: Callable[..., Array] | None = None
    ) -> None:
        self._function = function
        self._slope = slope
        self._traced = jax.custom_jvp(self._call_back)
        self._traced.defjvp(self._jvp, symbolic_zeros=True)

    def __call__(self, *args: Array, dtype: Any = None) -> Array:
        dtype = dtype or args[0].dtype
        if not holds_jax(args):
            if dtype == np.float64:
                return self._function(*args)
            return self._in_float64(*args).astype(dtype)[()]
        if is_traced(args):
            return self._traced(*(jnp.asarray(arg, dtype) for arg in args))
        like = next(arg for arg in args if isinstance(arg, jax.Array))
        value = self._in_float64(*args).astype(dtype)
        placed = like.committed and like.shape == value.shape
        with jax.core.eval_context(), jax.enable_x64(True):
            return jax.device_put(value, like.sharding) if placed else to_device(value)

    def _in_float64(self, *args: Array) -> Array:
        return np.asarray(self._function(*(np.asarray(arg, np.float64) for arg in args)))

    def _call_back(self, *args: Array) -> Array:
        dtype = args[0].dtype
        shape = jnp.broadcast_shapes(*(arg.shape for arg in args))

        # Floats travel as words: the callback's thread may not share this one's x64 flag.
        def words(arg: Array) -> Array:
            return lax.bitcast_convert_type(arg, np.uint32).reshape(*arg.shape, dtype.itemsize // 4)

        def on_host(*packed: Array) -> Array:
            floats = [np.ascontiguousarray(x).view(dtype)[..., 0] for x in packed]
            return np.ascontiguousarray(self._in_float64(*floats)[..., None], dtype).view(np.uint32)

        packed = jax.pure_callback(
            on_host,
            jax.ShapeDtypeStruct((*shape, dtype.itemsize // 4), np.uint32),
            *(words(jnp.broadcast_to(arg, shape)) for arg in args),
            vmap_method="broadcast_all",
        )
        return lax.bitcast_convert_type(packed, dtype).reshape(shape)

    @precisely
    def _jvp(self, args: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        value = self._traced(*args)
        # An undefined value must not spread NaN to the gradients of its neighbours.
        defined = jnp.isfinite(value)
        safe = [jnp.where(defined, arg, 0.5) for arg in (value, *args)]
        change = jnp.zeros_like(value)
        for position, tangent in enumerate(tangents):
            if isinstance(tangent, jax.custom_derivatives.SymbolicZero):
                continue
            if position == 0 and self._slope is not None:
                slope = self._slope(*safe)
            else:
                slope = self._difference(position)(*safe[1:])
            change += jnp.where(defined, slope, 0) * tangent
        return value, change

    def _difference(self, position: int) -> "HostFunction":
        def central(*args: Array) -> Array:
            step = 1e-4 * args[position]
            above, below = (
                self._function(*args[:position], args[position] + move, *args[position + 1 :])
                for move in (step, -step)
            )
            return (above - below) / (2 * step)

        return HostFunction(central)
