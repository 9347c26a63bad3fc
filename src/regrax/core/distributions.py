"""Tails and critical values of t, F and chi-squared, always computed by scipy in float64.

JAX's own incomplete beta function is slow, and wrong in float32 at large degrees of freedom.
Under a trace scipy is called back, and derivatives come from the densities.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core.arrays import Array, holds_jax, is_traced
from regrax.core.packing import to_device
from regrax.core.staging import precisely


@functools.cache
def special() -> Any:
    """`scipy.special`, imported on first use: it takes longer to load than all of regrax."""
    import scipy.special

    return scipy.special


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


def _once_each(function: Callable[..., Array]) -> Callable[..., Array]:
    """Quantiles are slow to find, and the models of a batch mostly share their arguments."""

    def cached(*args: Array) -> Array:
        if max(map(np.size, args)) < 64:
            return function(*args)
        columns = np.broadcast_arrays(*args)
        if all(np.min(arg) == np.max(arg) for arg in args):
            return np.full(columns[0].shape, function(*(column.flat[0] for column in columns)))
        code = np.zeros(columns[0].size, np.int64)
        for column in columns:
            if column.min() != column.max():
                values, inverse = np.unique(column.ravel(), return_inverse=True)
                code = code * len(values) + inverse
        _, first, inverse = np.unique(code, return_index=True, return_inverse=True)
        return function(*(column.flat[first] for column in columns))[inverse].reshape(column.shape)

    return cached


def _f_quantile(alpha: Array, df1: Array, df2: Array) -> Array:
    # A beta quantile and its complement are found apart: either may be too near 1 to subtract.
    share = special().betainccinv(df1 / 2, df2 / 2, alpha)
    rest = special().betaincinv(df2 / 2, df1 / 2, alpha)
    with np.errstate(all="ignore"):
        return share * df2 / (rest * df1)


def _f_log_constant(df1: Array, df2: Array) -> Array:
    with np.errstate(all="ignore"):
        return df1 / 2 * np.log(df1 / df2) - special().betaln(df1 / 2, df2 / 2)


_log_constant = HostFunction(_f_log_constant)


def _t_density(t: Array, df: Array) -> Array:
    return jnp.exp(_log_constant(jnp.ones_like(df), df) - (df + 1) / 2 * jnp.log1p(t * t / df))


def _f_density(f: Array, df1: Array, df2: Array) -> Array:
    f = jnp.maximum(f, float(np.finfo(f.dtype).tiny))
    kernel = (df1 / 2 - 1) * jnp.log(f) - (df1 + df2) / 2 * jnp.log1p(df1 * f / df2)
    return jnp.exp(_log_constant(df1, df2) + kernel)


def _chi2_density(x: Array, df: Array) -> Array:
    return jax.scipy.stats.chi2.pdf(jnp.maximum(x, float(np.finfo(x.dtype).tiny)), df)


t_two_sided = HostFunction(
    lambda t, df: 2 * special().stdtr(df, -abs(t)),
    lambda _, t, df: -2 * jnp.sign(t) * _t_density(t, df),
)
t_critical = HostFunction(
    _once_each(lambda alpha, df: -special().stdtrit(df, alpha / 2)),
    lambda t, _, df: -0.5 / _t_density(t, df),
)
f_tail = HostFunction(
    lambda f, df1, df2: special().fdtrc(df1, df2, f),
    lambda _, f, df1, df2: -_f_density(f, df1, df2),
)
f_critical = HostFunction(
    _once_each(_f_quantile),
    lambda f, _, df1, df2: -1 / _f_density(f, df1, df2),
)
chi2_tail = HostFunction(
    lambda x, df: special().chdtrc(df, x),
    lambda _, x, df: -_chi2_density(x, df),
)
