"""Host data in a float32 call: whether float32 can hold them, and keeping their digits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, namespace, where
from regrax.fit.rows import Data, Origins, Rows
from regrax.inputs.precision import FLOAT32, FLOAT64, Precision
from regrax.runtime.programs import portable

_LIMITS = np.finfo(np.float32)
# A size within 2^±48 can be squared and summed over 2^31 observations.
_SQUARABLE_EXPONENT = 48
# How many times its spread a column may lie from 0. X's origin is itself a float32, and y's
# is added back to intercepts and fitted values.
_MOST_X_OFFSET, _MOST_Y_OFFSET = 2.0**32, 2.0**12
_ROWS_FOR_ORIGIN = 1024


def on_narrow_device(rows: Rows, candidates: Array, centre: bool, mesh: Any) -> Precision:
    """For host data on a device without float64: float32 if that will do, and else the CPU."""
    suits = _suits_float32(rows, candidates, centre)
    if not suits and mesh is not None:
        raise ValueError(
            "These data need float64, which the devices of the mesh lack. Change their units or "
            "offsets, or leave mesh out, so that the CPU fits them."
        )
    return Precision(FLOAT32 if suits else FLOAT64, "host", on_narrow_device=True)


def _suits_float32(rows: Rows, candidates: Array, centre: bool) -> bool:
    """Whether host data keep their digits in float32, and their statistics stay in its range."""
    matrices = [rows.X] if candidates is None else [rows.X, candidates]
    x = np.append([_exponents(matrix, -2, centre, _MOST_X_OFFSET) for matrix in matrices], 0)
    y = _exponents(rows.y, -1, centre, _MOST_Y_OFFSET)
    w = np.zeros(1) if rows.weights is None else np.log2(_positive_range(rows.weights))
    if not np.isfinite(np.concatenate([x, y, w])).all():
        return False
    # Coefficients go as y / x, and sums of squares as w x² and w y².
    sizes = [np.subtract.outer(y, x), np.add.outer(np.append(x, y), np.append(w / 2, 0)), w]
    if max(abs(exponents).max() for exponents in sizes) > _SQUARABLE_EXPONENT:
        return False
    if rows.frequencies is None:
        return True
    total = np.nansum(rows.frequencies, axis=-1, dtype=np.float64).max()
    return bool(total < 2**30 and not _changed_counts(rows.frequencies).size)


def _exponents(values: Array, axis: int, centre: bool, most_offset: float) -> Array:
    """The least and greatest log2 of a column's spread; infinite if an offset would hide one."""
    low, high = (f.reduce(values, axis).astype(np.float64) for f in (np.fmin, np.fmax))
    sizes = np.maximum(abs(low), abs(high))
    if centre:
        with np.errstate(all="ignore"):
            spreads = np.where(high > low, high - low, sizes)
            sizes = np.where(sizes / most_offset > spreads, np.inf, spreads)
    return np.log2(_positive_range(sizes))


def _positive_range(values: Array) -> Array:
    positive = values[values > 0]
    return np.array([positive.min(), positive.max()] if positive.size else [1, 1], np.float64)


def _changed_counts(frequencies: Array) -> Array:
    """Those that float32 would round to another whole number."""
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = frequencies.astype(np.float32)
        return frequencies[(narrow != frequencies) & (narrow == np.floor(narrow))]


def narrowed_data(rows: Rows, real: Any, centre: bool) -> Data:
    """X and y in a type that widens to `real`, and any weights and frequencies in `real` itself."""
    X, y, weights, frequencies, keep, _ = rows
    x_origin = y_origin = None
    if real != FLOAT64:
        _check_masses(rows)
        X, x_origin = narrowed("X", X, -2, real, centre)
        y, y_origin = narrowed("y", y, -1, real, centre)
    rows = Rows(X, y, _as_real(weights, real), _as_real(frequencies, real), keep)
    return Data(rows, Origins(x_origin, y_origin))


def narrowed(name: str, values: Array, axis: int, real: Any, centre: bool) -> tuple[Array, Array]:
    """`values` fit for `real`, and the origin taken out along `axis` to keep its digits."""
    if real == FLOAT64 or np.can_cast(values.dtype, np.float32):
        return values, None
    if isinstance(values, jax.Array):
        if centre and jnp.issubdtype(values.dtype, jnp.integer):
            return _centred_integers(values, axis=axis)
        return values.astype(np.float32), None
    known = np.isfinite(values)
    _check_range(f"{name} has a column", np.max(abs(values), axis, initial=0, where=known))
    if not centre:
        return values.astype(np.float32), None
    origin = _typical(np.moveaxis(values, axis, -1), np.moveaxis(known, axis, -1))
    return (values - np.expand_dims(origin, axis).astype(np.float64)).astype(np.float32), origin


def _typical(values: Array, known: Array) -> Array:
    """A median along the last axis. An outlier would drag a mean away from all the other rows."""
    first = np.take_along_axis(values, known.argmax(axis=-1, keepdims=True), -1)
    stride = -(-values.shape[-1] // _ROWS_FOR_ORIGIN)
    sample = np.where(known[..., ::stride], values[..., ::stride], first)
    middle = sample.shape[-1] // 2
    origin = np.nan_to_num(np.partition(sample, middle)[..., middle], posinf=0, neginf=0)
    return np.asarray(origin, np.float32)


def _check_masses(rows: Rows) -> None:
    if isinstance(rows.weights, np.ndarray):
        sizes = abs(rows.weights[np.isfinite(rows.weights)])
        _check_range("weights has a value", _positive_range(sizes))
    if isinstance(rows.frequencies, np.ndarray) and len(
        changed := _changed_counts(rows.frequencies)
    ):
        raise ValueError(
            f"frequencies has {changed[0]}, which would be rounded in float32, in which this call "
            f"is computed. It holds whole numbers up to {2**24:,}. Use float64."
        )


def _as_real(values: Array, real: Any) -> Array:
    return values if values is None or values.dtype == real else values.astype(real)


def _check_range(subject: str, sizes: Array) -> None:
    # Half the largest number leaves room for centring.
    outside = (sizes > float(_LIMITS.max) / 2) | ((sizes > 0) & (sizes < float(_LIMITS.tiny)))
    if outside.any():
        raise ValueError(
            f"{subject} of size {np.asarray(sizes)[outside][0]:g}, outside the range of float32, "
            "in which this call is computed. Change its units."
        )


@portable
def _centred_integers(values: Array, *, axis: int) -> tuple[Array, Array]:
    high = values.astype(np.float32)
    low = (values - high.astype(values.dtype)).astype(np.int32).astype(np.float32)
    # The first row, by a sum, which rows that are cut over a mesh allow.
    first = namespace(high).arange(high.shape[axis]).reshape(-1, *[1] * (~axis % high.ndim)) == 0
    origin = where(first, high, 0).sum(axis, keepdims=True)
    return (high - origin) + low, origin.squeeze(axis)
