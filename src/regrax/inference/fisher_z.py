"""Tails and quantiles of z = log F in JAX, from which those of t, F and chi-squared follow.

JAX's incomplete beta function is a loop of unknown length, and wrong in float32 at large degrees
of freedom. The density of z is smooth and log-concave for all of them, so one fixed quadrature
from z outward gives the tail on that side. With a = df1/2, b = df2/2 and n = a + b, its logarithm
falls from z to z + s by n log(1 + x (e^s - 1)) - a s, where x = a e^z / (a e^z + b).
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array, by_precision, constant
from regrax.backend.control import repeat

_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188)
# These reach the accuracy of the quadrature for any alpha down to 1e-300.
_HALLEY_STEPS = 3


@functools.cache
def _rule(count: int) -> tuple[Array, Array]:
    """Gauss-Legendre nodes and weights on [0, 1], drawn towards 0, where most of the area is."""
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return np.expm1(nodes + 1) / np.expm1(2), weights * np.exp(nodes + 1) / np.expm1(2)


def _stirling_error(x: Array) -> Array:
    """log Γ(x) less Stirling's formula. A small x is first raised to where the series holds."""
    small = jnp.minimum(x, 8)
    raised = jnp.where(x < 8, small + 8, x)
    series = jnp.polyval(jnp.array(_STIRLING[::-1], x.dtype), (1 / raised) ** 2) / raised
    factors = math.prod((small + j) / (small + 8) for j in range(8))
    return series + jnp.where(x < 8, (small - 0.5) * jnp.log1p(8 / small) - 8 - jnp.log(factors), 0)


def _beta(z: Array, a: Array, b: Array) -> Array:
    """x, the beta variable that corresponds to z."""
    ratio, small = a / b, jnp.exp(jnp.where(z > 0, -z, z))
    own = ratio * jnp.where(z > 0, 1, small)
    return own / (own + jnp.where(z > 0, small, 1))


def _fall(s: Array, x: Array, a: Array, n: Array) -> Array:
    return n * jnp.log1p(x * jnp.expm1(s)) - a * s


def _log_density(z: Array, a: Array, b: Array) -> Array:
    """For a <= b, so that the terms that cancel are the smaller ones."""
    n, limit = a + b, 80
    errors = _stirling_error(jnp.stack([n, a, b]))
    peak = jnp.log(a * (b / n) / (2 * math.pi)) / 2 + errors[0] - errors[1] - errors[2]
    # Past the limit e^z would overflow, and the fall is a straight line.
    near = jnp.minimum(z, limit)
    return peak - _fall(near, a / n, a, n) - b * (z - near)


def _reach(side: Array, x: Array, a: Array, n: Array) -> Array:
    """The step outward past which the density adds nothing to the digits that are wanted."""
    fall, slope = by_precision(x, double=25, single=17), abs(n * x - a)
    reach = side * 2 * fall / (slope + jnp.sqrt(slope**2 + 2 * fall * n * x * (1 - x)))
    for _ in range(2):
        # Newton's method, on the logarithms of the fall and of the step.
        found, grown = _fall(reach, x, a, n), x * jnp.exp(reach)
        reach *= (fall / found) ** (found / (reach * (n * grown / (grown + (1 - x)) - a)))
    return reach


def _log_tail_and_density(z: Array, a: Array, b: Array) -> tuple[Array, Array]:
    # -z has the same distribution, with a and b exchanged.
    upper, swapped = z >= 0, a > b
    z, a, b = jnp.where(swapped, -z, z), jnp.where(swapped, b, a), jnp.where(swapped, a, b)
    n, x = a + b, _beta(z, a, b)
    reach = _reach(jnp.where(upper == swapped, -1, 1).astype(z.dtype), *constant((x, a, n)))
    rule = _rule(int(by_precision(z, double=24, single=14)))
    nodes, weights = (part.astype(z.dtype).reshape(-1, *[1] * z.ndim) for part in rule)
    area = abs(reach) * (weights * jnp.exp(-_fall(nodes * reach, x, a, n))).sum(axis=0)
    density = _log_density(z, a, b)
    outer = density + jnp.log(area)
    return jnp.where(upper, outer, jnp.log1p(-jnp.exp(outer))), density


def log_tail(z: Array, df1: Array, df2: Array) -> Array:
    """log P(log F > z), for a finite z and degrees of freedom of at least 1."""
    return _log_tail_and_density(z, df1 / 2, df2 / 2)[0]


def quantile(alpha: Array, df1: Array, df2: Array) -> Array:
    """The z for which P(log F > z) = alpha, which is strictly between 0 and 1."""
    alpha, df1, df2 = jnp.broadcast_arrays(alpha, df1, df2)
    upper = alpha <= 0.5
    share = jnp.where(upper, alpha, 1 - alpha)
    a, b = jnp.where(upper, df1, df2) / 2, jnp.where(upper, df2, df1) / 2

    def excess(z: Array) -> Array:
        return _log_tail_and_density(z, a, b)[0] - jnp.log(share)

    def halley(_: Array, z: Array) -> Array:
        tail, density = _log_tail_and_density(z, a, b)
        hazard = jnp.exp(density - tail)
        step = (tail - jnp.log(share)) / hazard
        bend = hazard + a - (a + b) * _beta(z, a, b)
        return z + step / jnp.maximum(1 + step * bend / 2, 0.5)

    # Wilson and Hilferty's cube root, which is close wherever the tail is light.
    normal = -jax.scipy.special.ndtri(constant(share)) * jnp.sqrt(constant(1 / a + 1 / b))
    z = lax.custom_root(
        excess,
        3 * jnp.log1p(normal / 3),
        lambda _, start: repeat(halley, start, _HALLEY_STEPS),
        lambda slope, change: change / slope(jnp.ones_like(change)),
    )
    return jnp.where(upper, z, -z)
