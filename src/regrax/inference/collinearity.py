"""Variance inflation, standardised coefficients and condition numbers, from a fit alone."""

from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import (
    Array,
    Constant,
    blank,
    divide,
    epsilon,
    length_of,
    namespace,
    root,
    split_length,
    updated,
    where,
)
from regrax.backend.control import converge, scan
from regrax.fit.geometry import Geometry
from regrax.fit.statistics import Estimate
from regrax.fit.status import FATAL, Status, has

# Squaring k times separates eigenvalues that differ by more than 2^-k.
_ROUNDS, _SQUARINGS_PER_ROUND = 12, 3


class Collinearity(NamedTuple):
    vif: Array
    standardized: Array
    status: Array


class Condition(NamedTuple):
    value: Array
    status: Array


def collinearity(fit: Estimate) -> Collinearity:
    xp, p, real = namespace(fit), len(fit.coef), fit.coef.dtype
    constant = xp.eye(1, p, dtype=real)[0] if fit.constant is None else fit.constant

    def centred(vectors: Array) -> Array:
        return vectors - (vectors @ constant)[..., None] * constant

    spread = length_of(centred(_shifted_columns(fit.geometry)))
    y_spread = length_of(xp.append(centred(fit.effects), root(fit.ss_residual)))
    inverse, inverse_lengths = split_length(fit.geometry.coefficient_coordinates())
    # The intercept, or the columns that together make up a hidden constant.
    in_constant = abs(inverse @ constant) > epsilon(constant) ** 0.5
    if fit.constant is None:
        in_constant = xp.arange(p) == 0
    undefined = xp.isnan(fit.coef) | in_constant
    return Collinearity(
        vif=blank(undefined, (inverse_lengths * spread) ** 2),
        standardized=blank(
            undefined | xp.isnan(fit.r2),
            divide(where(undefined, 0, fit.coef) * spread, y_spread),
        ),
        status=fit.status,
    )


def condition_number(fit: Estimate, scaled: Constant) -> Condition:
    xp, geometry = namespace(fit), fit.geometry
    columns, inverse = _shifted_columns(geometry), geometry.coefficient_coordinates()
    if geometry.has_intercept:
        centre = geometry.shift if geometry.origin is None else geometry.shift + geometry.origin
        columns = updated(columns, slice(1, None), columns[1:] + centre[:, None] * columns[0])
    if scaled.value:
        columns, lengths = split_length(columns)
        inverse = inverse * lengths[:, None]
    value = _spectral_norms(xp.stack([columns, inverse])).prod()
    value = where(has(fit.status, Status.ALIASED), np.inf, value)
    return Condition(blank(has(fit.status, FATAL) | (fit.nobs == 0), value), fit.status)


def _shifted_columns(geometry: Geometry) -> Array:
    """Row j: shifted column j in the orthonormal basis, whose first vector is any intercept."""
    return where(geometry.aliased, 0, _upper_inverse(geometry.basis).T)


def _upper_inverse(upper: Array) -> Array:
    xp = namespace(upper)
    identity = xp.eye(len(upper), dtype=upper.dtype)

    def substitute(inverse: Array, j: Array) -> tuple[Array, None]:
        return updated(inverse, j, divide(identity[j] - upper[j] @ inverse, upper[j, j])), None

    return scan(substitute, xp.zeros_like(upper), np.arange(len(upper))[::-1])[0]


def _spectral_norms(matrices: Array) -> Array:
    """Largest singular values, by squaring until only the leading eigenspace is left."""
    xp = namespace(matrices)
    flat, sizes = split_length(matrices.reshape(len(matrices), -1))
    unit = flat.reshape(matrices.shape)
    gram = unit @ unit.swapaxes(1, 2)

    def squared(power: Array) -> tuple[Array, Array]:
        for _ in range(_SQUARINGS_PER_ROUND):
            power = power @ power
        # The trace was 1. If it is still 0.9, the other eigenvalues are now below 1e-15.
        traces = xp.trace(power, axis1=1, axis2=2)
        return power * divide(1.0, traces)[:, None, None], xp.any(traces < 0.9)

    projector = converge(squared, gram, _ROUNDS)
    return sizes * root(xp.sum(gram * projector, axis=(1, 2)))
