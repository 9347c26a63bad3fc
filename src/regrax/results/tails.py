"""Tails and critical values of t, F and chi-squared: by scipy on the host, and else in JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, blank, by_precision, special
from regrax.backend.placement import holds_jax, is_traced
from regrax.inference import fisher_z
from regrax.inputs.precision import Precision
from regrax.results.log_tail import log_two_sided
from regrax.runtime.programs import portable


class Tail(NamedTuple):
    """An elementwise function of a statistic, or of a probability, and of degrees of freedom."""

    on_host: Callable[..., Array]
    in_jax: Callable[..., Array]

    def __call__(self, *args: Array, dtype: Any = None) -> Array:
        real = np.dtype(dtype or args[0].dtype)
        if not holds_jax(args):
            return _evaluate(*args, tail=self, real=real)
        precision = Precision(real, "traced" if is_traced(args) else "device")
        return precision.run(portable(_evaluate), *args, tail=self, real=real)


def _evaluate(*args: Array, tail: Tail, real: Any) -> Array:
    if holds_jax(args):
        return tail.in_jax(*(jnp.asarray(arg).astype(real) for arg in args))
    if real == np.float64:
        return tail.on_host(*args)
    return np.asarray(tail.on_host(*(np.asarray(arg, np.float64) for arg in args)), real)[()]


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


def _usable(*dfs: Array) -> tuple[Array, list[Array]]:
    """Where all are positive; and 1 for the others, which keeps NaN out of the derivatives."""
    positive = functools.reduce(jnp.logical_and, (df > 0 for df in dfs))
    return positive, [jnp.where(df > 0, df, 1) for df in dfs]


def _log_f_tail(size: Array, df1: Array, df2: Array, power: int = 1) -> Array:
    """log P(F > size ** power)."""
    (positive, dfs), inside = _usable(df1, df2), (size > 0) & (size < np.inf)
    found = fisher_z.log_tail(power * jnp.log(jnp.where(inside, size, 1)), *dfs)
    found = jnp.where(inside, found, jnp.where(size > 0, -np.inf, 0))
    # XLA takes `abs(t) >= 0` to be true even of NaN.
    return blank(~positive | jnp.isnan(size) | (size < 0), found)


def _log_t_tail(t: Array, df: Array) -> Array:
    return _log_f_tail(abs(t), jnp.ones((), t.dtype), df, 2)


def _log_chi2_tail(x: Array, df: Array) -> Array:
    # With this many degrees of freedom below, F is chi-squared over df to the last digit.
    endless = jnp.asarray(by_precision(x, double=1e30, single=1e15), x.dtype)
    return _log_f_tail(x / _usable(df)[1][0], df, endless)


def _exponential(log_tail: Callable[..., Array]) -> Callable[..., Array]:
    def tail(*args: Array) -> Array:
        found = log_tail(*args)
        return blank(found != found, jnp.exp(jnp.where(found == found, found, 0)))

    return tail


def _critical(alpha: Array, df1: Array, df2: Array, power: int = 1) -> Array:
    """The value whose `power` F exceeds with probability alpha."""
    (positive, dfs), inside = _usable(df1, df2), (alpha > 0) & (alpha < 1)
    found = jnp.exp(fisher_z.quantile(jnp.where(inside, alpha, 0.5), *dfs) / power)
    found = jnp.where(inside, found, jnp.where(alpha > 0, 0, np.inf))
    return blank(~(positive & (alpha >= 0) & (alpha <= 1)), found)


t_two_sided = Tail(lambda t, df: 2 * special().stdtr(df, -abs(t)), _exponential(_log_t_tail))
log_t_two_sided = Tail(log_two_sided, _log_t_tail)
t_critical = Tail(
    _once_each(lambda alpha, df: -special().stdtrit(df, alpha / 2)),
    lambda alpha, df: _critical(alpha, jnp.ones((), df.dtype), df, 2),
)
f_tail = Tail(lambda f, df1, df2: special().fdtrc(df1, df2, f), _exponential(_log_f_tail))
f_critical = Tail(_once_each(_f_quantile), _critical)
chi2_tail = Tail(lambda x, df: special().chdtrc(df, x), _exponential(_log_chi2_tail))
