"""What a pass over the rows adds up: counts and shifted cross-products."""

from typing import NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array, epsilon, integer, namespace, where
from regrax.fit.rows import Model, Rows
from regrax.linalg.products import bordered_gram, transformed


class Tally(NamedTuple):
    nobs: Array
    log_weights: Array
    invalid_weights: Array

    @classmethod
    def of(cls, rows: Rows, model: Model, axis: int = 0) -> "Tally":
        xp, whole = namespace(rows), integer()
        if rows.weights is None and rows.frequencies is None:
            nothing = xp.zeros((), whole)[()]
            nobs = nothing + rows.X.shape[0] if rows.keep is None else rows.keep.sum(dtype=whole)
            return cls(nobs, nothing.astype(model.real), nothing)
        counts = rows.counts(model.real)
        invalid, logs = xp.zeros(counts.shape, bool), xp.zeros_like(counts)
        if rows.weights is not None:
            weights = rows.kept(rows.weights)
            invalid |= ~(weights >= 0) | xp.isinf(weights)
            logs = counts * xp.log(where(weights > 0, weights, 1))
        if rows.frequencies is not None:
            frequencies = rows.kept(rows.frequencies)
            invalid |= ~(frequencies >= 0) | (frequencies % 1 != 0)
            invalid |= counts.sum(axis, keepdims=True) > 0.99 * np.iinfo(whole).max
        return cls(counts.astype(whole).sum(axis, whole), logs.sum(axis), invalid.sum(axis, whole))

    @classmethod
    def from_floats(cls, count: Array, tallies: Array = None) -> "Tally":
        """From sums of `row_tallies` or, where there are none, from a Gram matrix's `count`."""
        nobs, log_weights, invalid = (count, count * 0, count * 0) if tallies is None else tallies
        return cls(nobs.astype(integer()), log_weights, invalid.astype(integer()))

    def is_exact(self) -> Array:
        """Whether a sum of floats could have counted the observations."""
        return self.nobs < min(1 / epsilon(self.log_weights), np.iinfo(self.nobs.dtype).max)


def row_tallies(rows: Rows, model: Model) -> Array:
    """Each row's `Tally` as (n, 3) floats, or None where the Gram matrix tells it all."""
    if rows.mass() is None:
        return None
    singly = jax.tree.map(lambda leaf: leaf[:, None], rows._replace(labels=None))
    counts = Tally.of(singly, model, axis=1)
    return namespace(counts).stack([part.astype(model.real) for part in counts], axis=1)


class Scaling(NamedTuple):
    """A pass sees the columns (X - shift) @ transform, and z = (y - y_shift) * y_scale."""

    shift: Array
    y_shift: Array
    y_scale: Array = 1.0
    transform: Array = None

    def columns(self, rows: Rows, model: Model) -> Array:
        columns = rows.probe_columns(self.shift, model)
        return columns if self.transform is None else transformed(columns, self.transform)

    def target(self, rows: Rows, model: Model) -> Array:
        return rows.target(self.y_shift, model) * self.y_scale

    def spread(self, rows: Rows, model: Model, axis: int = 0) -> tuple[Array, Array] | None:
        if model.intercept:
            return None
        deviations = rows.deviations(self.y_shift) * self.y_scale
        weighted = rows.weigh(deviations)
        return weighted.sum(axis), (weighted * deviations).sum(axis)


class ResponseMoments(NamedTuple):
    """Weighted sums of z: its products with the columns, and z'z."""

    cross: Array
    square: Array
    # Without an intercept y is fitted unshifted, but its spread still needs a shift.
    spread: tuple[Array, Array] | None


class Moments(NamedTuple):
    tally: Tally
    gram: Array
    response: ResponseMoments

    @classmethod
    def of(cls, rows: Rows, scaling: Scaling, model: Model) -> "Moments":
        columns, z = scaling.columns(rows, model), scaling.target(rows, model)
        gram, cross, square = bordered_gram(columns, z, rows.mass())
        response = ResponseMoments(cross, square, scaling.spread(rows, model))
        return cls(Tally.of(rows, model), gram, response)

    @classmethod
    def from_joint(cls, gram: Array, tally: Tally, model: Model) -> "Moments":
        """From the Gram matrix of `joint_columns`."""
        q = len(gram) - (1 if model.intercept else 2)
        spread = None if model.intercept else (gram[q - 1, -1], gram[-1, -1])
        return cls(tally, gram[:q, :q], ResponseMoments(gram[q, :q], gram[q, q], spread))


def joint_columns(rows: Rows, shift: Array, y_shift: Array, model: Model) -> Array:
    """The probe columns, y as it is fitted and, without an intercept, y about its shift."""
    parts = [rows.probe_columns(shift, model), rows.target(y_shift, model)[None]]
    if not model.intercept:
        parts.append(rows.deviations(y_shift)[None])
    return namespace(parts).concatenate(parts)


class JointSums(NamedTuple):
    """Sums of the products of `joint_columns`, and of `row_tallies`. All are floats."""

    gram: Array
    tallies: Array

    def moments(self, model: Model) -> Moments:
        ones = 0 if model.intercept else -3
        tally = Tally.from_floats(self.gram[ones, ones], self.tallies)
        return Moments.from_joint(self.gram, tally, model)
