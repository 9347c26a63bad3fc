"""Linear combinations of the coefficients: whether they can be estimated, and how well.

Everything is held in an orthonormal basis of the shifted columns. A covariance matrix of the
raw coefficients would cancel away its digits for a column such as a timestamp.
"""

from typing import NamedTuple, Protocol

import numpy as np

from regrax.backend.arrays import (
    Array,
    blank,
    by_precision,
    epsilon,
    length_of,
    namespace,
    root,
    split_length,
    where,
    with_constant,
)
from regrax.linalg.elimination import eliminate


class Coordinates(Protocol):
    """The least that `statistics` needs to know of X."""

    @property
    def shift(self) -> Array: ...

    @property
    def aliased(self) -> Array: ...

    @property
    def has_intercept(self) -> bool: ...

    def coefficient_coordinates(self) -> Array:
        """Row j times sigma has the length of coefficient j's classical standard error."""


class Geometry(NamedTuple):
    """What a fit keeps of X."""

    shift: Array
    # (p, p). Maps the shifted columns to orthonormal ones, or to zero where aliased.
    basis: Array
    aliased: Array
    # What was subtracted from host data before it was narrowed to float32, or None.
    origin: Array = None

    @property
    def has_intercept(self) -> bool:
        return bool(self.aliased.shape[-1] > self.shift.shape[-1])

    def shifted(self, contrasts: Array) -> Array:
        """(..., m, p) combinations of the coefficients, in terms of the shifted columns."""
        if not self.has_intercept:
            return contrasts
        xp = namespace(self, contrasts)
        level, slopes = contrasts[..., :1], contrasts[..., 1:]
        if self.origin is not None:
            slopes = slopes - level * self.origin[..., None, :]
        slopes = slopes - level * self.shift[..., None, :]
        return xp.concatenate([xp.broadcast_to(level, (*slopes.shape[:-1], 1)), slopes], axis=-1)

    def coordinates(self, shifted: Array) -> Array:
        return where(self.aliased[..., None, :], 0, shifted @ self.basis)

    def coefficient_coordinates(self) -> Array:
        """`coordinates` of each coefficient by itself."""
        basis = where(self.aliased[..., None, :], 0, self.basis)
        if not self.has_intercept:
            return basis
        centre = self.shift if self.origin is None else self.shift + self.origin
        level = basis[..., :1, :] - centre[..., None, :] @ basis[..., 1:, :]
        return where(np.arange(basis.shape[-1])[:, None] == 0, level, basis)

    def estimable(self, shifted: Array, among: Array = True) -> Array:
        """Whether each combination is the same for all solutions; `among` picks the relations."""
        xp = namespace(self, shifted)
        sizes = abs(shifted) * by_precision(self.basis, double=1e-6, single=1e-3)
        if self.has_intercept:
            offsets = xp.concatenate([xp.zeros_like(self.basis[..., 0, :1]), self.shift], axis=-1)
            sizes = sizes + 32 * epsilon(self.basis) * abs(shifted[..., :1] * offsets[..., None, :])
        broken = abs(shifted @ self.basis) > sizes @ abs(self.basis)
        return ~xp.any(broken & (self.aliased & among)[..., None, :], axis=-1)


class Robust(NamedTuple):
    """A covariance of the orthonormal coefficients, as a multiple of the classical one."""

    ratio: Array
    # A variance ratio at or below this is rounding.
    floor: Array
    # Spans the directions that one row or cluster determines alone, or None.
    undetermined: Array
    # Degrees of freedom of the t tests, (1,) or (p,), and the denominator's for F tests.
    t_df: Array
    f_df: Array


def _quadratic(directions: Array, matrix: Array) -> Array:
    return ((directions @ matrix) * directions).sum(axis=-1)


def variance_ratios(directions: Array, robust: Robust) -> tuple[Array, Array, Array]:
    """For unit directions: robust over classical variance, is it undefined, is it negative."""
    ratios = _quadratic(directions, robust.ratio)
    cancelled = 64 * epsilon(ratios) * _quadratic(abs(directions), abs(robust.ratio))
    floor = cancelled + robust.floor[..., None]
    undefined = (ratios <= floor) & (directions != 0).any(axis=-1)
    if robust.undetermined is not None:
        undefined |= _quadratic(directions, robust.undetermined) > 64 * epsilon(ratios)
    return ratios, undefined, ratios < -floor


def standard_errors(coordinates: Array, sigma: Array, robust: Robust | None) -> Array:
    if robust is None:
        return length_of(coordinates) * sigma[..., None]
    directions, lengths = split_length(coordinates)
    classical = lengths * sigma[..., None]
    ratios, undefined, _ = variance_ratios(directions, robust)
    return blank(undefined & (classical != 0), classical * root(ratios))


def covariance_matrix(coordinates: Array, sigma: Array, robust: Robust | None) -> Array:
    scaled = coordinates * sigma[..., None, None]
    return (scaled if robust is None else scaled @ robust.ratio) @ scaled.swapaxes(-1, -2)


def wald_form(values: Array, directions: Array, unused: Array, robust: Robust) -> Array:
    """v' (D V D')⁻¹ v, or NaN if D V D' is singular. `unused` fills directions not under test."""
    variance = directions @ robust.ratio @ directions.T + unused
    xp, largest = namespace(variance, values), robust.ratio.diagonal().max()
    beside = xp.concatenate([variance, values[:, None]], axis=1)
    bordered = xp.concatenate([beside, with_constant(values, 0, last=True)[None]])
    floor = robust.floor + by_precision(values, double=1e-12, single=1e-5) * largest
    swept = eliminate(bordered, xp.full(len(bordered), floor))
    singular = ~swept.usable[:-1].all()
    if robust.undetermined is not None:
        singular |= xp.sum(_quadratic(directions, robust.undetermined)) > 64 * epsilon(values)
    return blank(singular, -swept.pivots[-1])
