"""Standard errors and intervals from resampled values, with their Monte Carlo errors.

Values are (..., resamples, cells), and NaN ones are left out. The same code runs on NumPy
arrays, where sorting is many times faster than XLA's on the CPU.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import (
    Array,
    Tree,
    blank,
    by_precision,
    divide,
    length_of,
    namespace,
    segment_sum,
    special,
    split_length,
)
from regrax.backend.placement import holds_jax
from regrax.runtime.programs import portable

KINDS = ("percentile", "basic", "normal", "bca", "studentized")

# Host values are worked through in pieces of about this many, which bounds the temporaries.
_PIECE = 1 << 22


class Replicates(NamedTuple):
    estimate: Array
    values: Array
    # For studentized intervals: the standard error of the estimate, and those of the values.
    se: Array = None
    value_ses: Array = None
    # For BCa intervals.
    acceleration: Array = None


class Interval(NamedTuple):
    """(..., cells, 2) each."""

    bounds: Array
    mc_error: Array


def _by_cell(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """Give `function` replicates with the resamples last, a piece at a time on the host."""

    @portable
    def whole(replicates: Replicates, *args: Any, options: tuple[tuple[str, Any], ...]) -> Tree:
        def last(values: Array) -> Array:
            if values is None or holds_jax(values):
                return None if values is None else values.swapaxes(-1, -2)
            return np.ascontiguousarray(values.swapaxes(-1, -2))

        turned = replicates._replace(
            values=last(replicates.values), value_ses=last(replicates.value_ses)
        )
        return function(turned, *args, **dict(options))

    @functools.wraps(function)
    def pieces(replicates: Replicates, *args: Any, **options: Any) -> Tree:
        shape = replicates.estimate.shape
        if holds_jax(replicates) or replicates.values.size <= _PIECE or max(shape) == 1:
            return whole(replicates, *args, options=tuple(options.items()))
        axis = next(axis for axis, size in enumerate(shape) if size > 1)
        cuts = [
            [None] * 2
            if x is None
            else np.array_split(x, 2, -1 if axis == len(shape) - 1 else axis)
            for x in replicates
        ]
        halves = [pieces(Replicates(*half), *args, **options) for half in zip(*cuts, strict=True)]
        return jax.tree.map(lambda *parts: np.concatenate(parts, axis), *halves)

    return pieces


def _count(values: Array) -> Array:
    known = values == values
    if not holds_jax(values) and known.all():
        # NumPy adds up booleans slowly.
        return np.full(values.shape[:-1], values.shape[-1], values.dtype)
    return known.sum(axis=-1).astype(values.dtype)


class Moments(NamedTuple):
    bias: Array
    se: Array


def _moments(replicates: Replicates) -> Moments:
    xp, count = namespace(replicates), _count(replicates.values)
    errors = replicates.values - replicates.estimate[..., None]
    complete = xp is np and bool(np.all(count == errors.shape[-1]))

    def known(values: Array) -> Array:
        return values if complete else xp.where(errors == errors, values, 0)

    bias = divide(known(errors).sum(axis=-1), count)
    se = length_of(known(errors - bias[..., None])) / xp.sqrt(xp.maximum(count - 1, 1))
    unknown = replicates.estimate != replicates.estimate
    return Moments(blank(unknown | (count < 1), bias), blank(unknown | (count < 2), se))


moments = _by_cell(_moments)


@jax.custom_jvp
def _sorted(values: Array) -> Array:
    """`jnp.sort`, by way of integers in the same order, which XLA sorts four times as fast."""
    integer = np.dtype(f"int{8 * values.dtype.itemsize}")

    def mirrored(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ np.iinfo(integer).max, bits)

    keys = mirrored(jax.lax.bitcast_convert_type(values, integer))
    keys = jnp.where(jnp.isnan(values), np.iinfo(integer).max, keys)
    return jax.lax.bitcast_convert_type(mirrored(jax.lax.sort(keys, is_stable=False)), values.dtype)


_sorted.defjvp(lambda primals, tangents: jax.jvp(jnp.sort, primals, tangents))


def _quantiles(values: Array, shares: Array, variances: Array = None) -> Interval:
    """Interpolated quantiles at (..., q) shares, and how far they move between reruns.

    `variances` are those of the shares that the sample quantiles really have, times the count.
    """
    xp, count = namespace(values, shares), _count(values)[..., None]
    variances = shares * (1 - shares) if variances is None else variances
    slip = xp.sqrt(xp.maximum(variances, 0) / xp.maximum(count, 1))
    around = xp.concatenate([shares + 0 * slip, shares - slip, shares + slip], axis=-1)
    places = xp.clip(xp.nan_to_num(around), 0, 1) * xp.maximum(count - 1, 0)
    ordered = _sorted(values) if holds_jax(values) else np.sort(values)
    below = xp.take_along_axis(ordered, xp.floor(places).astype(np.int32), axis=-1)
    above = xp.take_along_axis(ordered, xp.ceil(places).astype(np.int32), axis=-1)
    found = xp.where(above == below, below, below + (places - xp.floor(places)) * (above - below))
    middle, lower, upper = xp.split(found, 3, axis=-1)
    return Interval(middle, abs(upper - lower) / 2)


def _pivots(replicates: Replicates, estimate: Array) -> Array:
    """Studentized values. A resample that fits perfectly has an infinite one."""
    xp, errors = namespace(replicates), replicates.values - estimate
    infinite = xp.where(errors > 0, math.inf, xp.where(errors < 0, -math.inf, errors))
    return xp.where(replicates.value_ses == 0, infinite, divide(errors, replicates.value_ses))


def _share_below(replicates: Replicates) -> Array:
    """Ties count half. A resample that repeats the sample ties with it, but for rounding."""
    errors = replicates.values - replicates.estimate[..., None]
    sizes = namespace(errors).where(abs(errors) < math.inf, abs(errors), 0)
    tie = by_precision(errors, double=1e-10, single=1e-5) * sizes.mean(axis=-1, keepdims=True)
    below = (errors < -tie).sum(axis=-1) + (errors <= tie).sum(axis=-1)
    return divide(below.astype(errors.dtype), 2 * _count(errors))


def _needs_fallback(replicates: Replicates) -> Array:
    """Where the BCa or the studentized interval, whichever was prepared, is undefined."""
    if replicates.acceleration is not None:
        share = _share_below(replicates)
        return ~(abs(replicates.acceleration) < 1) | (share <= 0) | (share >= 1)
    usable = (replicates.value_ses > 0).sum(axis=-1)
    return ~(replicates.se > 0) | (2 * usable <= _count(replicates.values))


needs_fallback = _by_cell(_needs_fallback)


@_by_cell
def interval(replicates: Replicates, level: Array, *, kind: str) -> Interval:
    xp, real = namespace(replicates, level), replicates.values.dtype
    estimate = replicates.estimate[..., None]
    shares = xp.asarray(0.5 + np.array([-0.5, 0.5], real) * level, real)
    if kind == "normal":
        bias, se = _moments(replicates)
        scores = (replicates.values - estimate - bias[..., None]) * divide(1.0, se)[..., None]
        kurtosis = xp.nansum((scores * scores) ** 2, axis=-1) / _count(replicates.values)
        margins = special(xp).ndtri(shares) * se[..., None]
        relative = xp.sqrt(xp.maximum(kurtosis - 1, 0) / (4 * _count(replicates.values)))
        return Interval(estimate + margins, abs(margins) * relative[..., None])
    if kind == "bca":
        return _quantiles(replicates.values, *_corrected_shares(replicates, shares))
    if kind == "studentized":
        # Where it falls back, values that are scaled by -1 give the percentile interval.
        fallback = _needs_fallback(replicates)[..., None]
        pivots = xp.where(fallback, estimate - replicates.values, _pivots(replicates, estimate))
        found, scale = (
            _quantiles(pivots, shares[::-1]),
            xp.where(fallback, 1, replicates.se[..., None]),
        )
        return Interval(estimate - scale * found.bounds, scale * found.mc_error)
    if kind == "basic":
        found = _quantiles(replicates.values, shares[::-1])
        return Interval(2 * estimate - found.bounds, found.mc_error)
    return _quantiles(replicates.values, shares)


def _corrected_shares(replicates: Replicates, shares: Array) -> tuple[Array, Array]:
    """BCa's shares, and their variances, which include that of the bias correction."""
    xp = namespace(replicates, shares)
    normal, fallback = special(xp), _needs_fallback(replicates)[..., None]
    middle = xp.where(fallback, 0.5, _share_below(replicates)[..., None])
    acceleration = xp.where(fallback, 0, replicates.acceleration[..., None])
    bias = normal.ndtri(middle)
    shifted = bias + normal.ndtri(shares)
    # Past this pole the correction has run off the end of the distribution.
    stretch = 1 / xp.maximum(1 - acceleration * shifted, 1e-3)
    corrected = bias + shifted * stretch
    shares = normal.ndtr(corrected)
    slope = xp.where(fallback, 0, xp.exp((bias**2 - corrected**2) / 2) * (1 + stretch**2))
    covariance = xp.minimum(shares, middle) - shares * middle
    variances = shares * (1 - shares) + slope * (slope * middle * (1 - middle) - 2 * covariance)
    return shares, variances


def band(replicates: Replicates, level: Array, *, studentized: bool) -> Interval:
    """Intervals that hold together: the estimate ± se times a quantile of the largest |t|."""
    own = moments(replicates).se
    fallback = needs_fallback(replicates) if studentized else own == own
    return _band(
        replicates if studentized else replicates._replace(se=None, value_ses=None),
        own,
        fallback,
        level,
    )


@portable
def _band(replicates: Replicates, own: Array, fallback: Array, level: Array) -> Interval:
    xp, count = namespace(replicates, level), replicates.values.shape[-2]
    se = own if replicates.se is None else xp.where(fallback, own, replicates.se)

    def largest(part: slice) -> Array:
        ses = own[..., None, :]
        if replicates.value_ses is not None:
            ses = xp.where(fallback[..., None, :], ses, replicates.value_ses[..., part, :])
        piece = replicates._replace(values=replicates.values[..., part, :], value_ses=ses)
        pivots = abs(_pivots(piece, replicates.estimate[..., None, :]))
        return xp.where(
            se[..., None, :] > 0, xp.nan_to_num(pivots, nan=-1, posinf=math.inf), -1
        ).max(axis=-1)

    step = count if xp is jnp else max(1, _PIECE // replicates.estimate.size)
    maxima = xp.concatenate([largest(slice(i, i + step)) for i in range(0, count, step)], axis=-1)
    found = _quantiles(blank(maxima < 0, maxima), xp.asarray(level, maxima.dtype)[None])
    critical, error = (xp.where(se == 0, 0, se * x)[..., None] for x in found)
    sides = np.array([-1, 1], maxima.dtype)
    return Interval(replicates.estimate[..., None] + sides * critical, abs(sides) * error)


@portable
def acceleration(left_out: Array, counts: Array, strata: Array, *, n_strata: int) -> Array:
    """A sixth of the skewness of the (units, cells) jackknife values, within any strata."""
    xp, counts = namespace(left_out), counts[:, None]
    left_out = xp.where(counts > 0, left_out, 0)

    def within(values: Array) -> Array:
        if strata is None:
            return values.sum(axis=0)
        return segment_sum(values, strata, n_strata)[strata]

    sizes = within(counts)
    influence = (divide(within(counts * left_out), sizes) - left_out) * divide(sizes - 1, sizes)
    directions, length = split_length((xp.sqrt(counts) * influence).T)
    return blank(length == 0, divide(directions**3, xp.sqrt(counts.T)).sum(axis=-1) / 6)
