"""Pairs resamples that are exactly singular, as when a rare category is not drawn.

A Gram matrix cannot tell those from resamples that only lack a huge outlier. One product with
the rows can, and it is far cheaper than fitting the resample from its rows.
"""

import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, namespace, split_length, where
from regrax.fit.rows import Rows
from regrax.resampling.sample import Refit, Sample

# In float64, a direction of this squared length in a resample is rounding...
_NULL_ENERGY = 1e-23
# ...unless a column spans more than this many of its own smallest steps.
_WIDEST_RANGE = 1e8
_LEAST_COSINE = 1e-8


def has_no_outliers(rows: Rows, sample: Sample) -> Array:
    xp, present = namespace(rows, sample), sample.counts > 0
    columns = rows.X.T.astype(sample.joint.dtype)
    if rows.weights is not None:
        columns = xp.concatenate([columns, rows.weights[None]])
    low = where(present, columns, np.inf).min(axis=1, keepdims=True)
    high = where(present, columns, -np.inf).max(axis=1, keepdims=True)
    steps = abs(xp.stack([columns - low, columns - high, columns]))
    return ~(present & (steps > 0) & (steps * _WIDEST_RANGE < high - low)).any()


def lost_directions(refit: Refit, sample: Sample, counts: Array) -> tuple[Array, Array]:
    """Which coefficients the resample cannot estimate, and whether all else in it is sound."""
    swept, geometry = refit.swept, sample.summary.geometry
    assert swept is not None
    lost = ~swept.usable[:-1] & ~geometry.aliased
    null = split_length(jnp.where(lost, swept.residualiser[:-1, :-1], 0).T)[0]
    directions = split_length(geometry.coefficient_coordinates())[0]
    unknown = jnp.any(abs(directions @ null.T) > _LEAST_COSINE, axis=1)
    # Unequal shares keep the directions from cancelling.
    blend = (1 + np.arange(len(lost)) * 0.6180339887 % 1) @ null
    energy = counts.astype(blend.dtype) @ (blend @ sample.joint[:-1]) ** 2
    has_residuals = swept.usable[-1] | (sample.residual_length == 0)
    return unknown, has_residuals & (energy <= _NULL_ENERGY * (blend @ blend))
