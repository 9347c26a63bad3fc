"""Tails and critical values of t, F and chi-squared, always computed by scipy in float64.

JAX's own incomplete beta function is slow, and wrong in float32 at large degrees of freedom.
Under a trace scipy is called back, and derivatives come from the densities.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, special
from regrax.runtime.callbacks import HostFunction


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
