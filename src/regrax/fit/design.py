"""Factorising the design by Cholesky QR.

A pass measures the Gram matrix of the current basis, and the basis is orthonormalised against
it. One pass is enough for a well-conditioned design; each further pass gains several digits.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import (
    Array,
    barrier,
    by_precision,
    divide,
    epsilon,
    finite,
    namespace,
    root,
    split_length,
    where,
    with_constant,
)
from regrax.fit.moments import Tally
from regrax.fit.rows import Model
from regrax.fit.status import Status, flag
from regrax.linalg.elimination import eliminate


def tolerated_amplification(array: Array) -> float:
    """By how much one pass may magnify rounding: to about 1e-12 or, in float32, 3e-5."""
    return by_precision(array, double=4096, single=256)


def is_moderate(square: Array) -> Array:
    """Whether a sum of squares is far from overflow and underflow."""
    least, most = _moderate_range(square.dtype)
    return (square > least) & (square < most)


@functools.cache
def _moderate_range(real: Any) -> tuple[float, float]:
    info = np.finfo(real)
    return float(info.tiny / info.eps**2), float(info.max * info.eps**2)


class Design(NamedTuple):
    """The factorisation of the q = k + 1 probe columns A; see `Rows.probe_columns`."""

    shift: Array
    # Upper triangular. A @ transform has orthonormal columns, and zero ones where aliased.
    transform: Array
    aliased: Array
    lengths: Array
    sums: Array
    tally: Tally
    converged: Array
    status: Array

    def fitted(self, model: Model) -> Array:
        """Which columns take part in the fit."""
        if model.intercept:
            return ~self.aliased
        return ~self.aliased & (np.arange(len(self.aliased)) < len(self.shift))

    def basis(self, model: Model) -> Array:
        """`transform`, with zeros for the other columns."""
        return where(self.fitted(model), self.transform, 0)

    def total_mass(self, model: Model) -> Array:
        return self.sums[model.ones]

    def at_origin(self, model: Model) -> Array:
        """The probe columns' values at X = 0."""
        return with_constant(-self.shift, 1.0, last=not model.intercept)

    def raw_lengths(self, model: Model) -> Array:
        """Lengths of the unshifted columns, within a small factor: what rounding scales with."""
        if not model.intercept:
            return self.lengths
        return self.lengths + with_constant(abs(self.shift), 0.0) * self.lengths[0]

    def condition(self, model: Model) -> Array:
        """The largest ratio of a basis vector's ingredients to the vector."""
        return root(where(self.fitted(model), _spread(self.transform, self.lengths), 0).max())

    def with_clean_relations(self) -> "Design":
        """The relations that make columns aliased, without the terms that are only rounding."""
        terms = split_length((self.transform * self.lengths[:, None]).T)[0].T
        real = abs(terms) > by_precision(terms, double=1e-9, single=1e-4)
        real |= namespace(terms).eye(len(terms), dtype=bool) | ~self.aliased
        return self._replace(transform=where(real, self.transform, 0))


def _spread(transform: Array, lengths: Array) -> Array:
    """The sum of squares of each new column's ingredients."""
    return ((transform * lengths[:, None]) ** 2).sum(axis=0)


def rounding_level(transform: Array, raw_lengths: Array, model: Model) -> Array:
    """How long each column of A @ transform could be from rounding in the data alone."""
    share = by_precision(transform, double=32, single=4) * epsilon(transform)
    if model.resolution:
        # Storing a value in a narrow type moved it by half a step at most.
        stored = np.array(model.resolution, transform.dtype) / 2
        share = np.maximum(with_constant(stored, 0, last=not model.intercept), share)
    return (abs(transform) * (share * raw_lengths)[:, None]).sum(axis=0)


def orthonormalised(design: Design, gram: Array, model: Model) -> tuple[Design, Array]:
    """The design improved by the Gram matrix of A @ transform, and the change of basis.

    A `transform` of None is the identity.
    """
    xp, squares, raw_lengths = namespace(gram), gram.diagonal(), design.raw_lengths(model)
    first = design.transform is None
    start = xp.eye(len(gram), dtype=gram.dtype) if first else design.transform
    noise = rounding_level(start, raw_lengths, model) ** 2
    aliased = design.aliased | (squares <= noise)
    # A pivot below this has too few digits to use. The next pass measures it directly.
    resolution = epsilon(gram) ** 0.5 * squares
    swept = eliminate(gram, where(aliased, np.inf, xp.maximum(resolution, noise)))
    stretch = where(aliased, 1, divide(1.0, root(xp.maximum(swept.pivots, resolution))))
    # XLA would work this out again inside each of its many uses.
    change = barrier(swept.residualiser * stretch)
    transform = change if first else start @ change
    amplification = _spread(change, design.lengths if first else root(squares))
    good = swept.usable & (amplification <= tolerated_amplification(gram))
    good &= rounding_level(transform, raw_lengths, model) < 1
    # In the first pass a column may seem aliased only because its squares underflow.
    converged = (good & is_moderate(squares) if first else good | aliased).all()
    return design._replace(transform=transform, aliased=aliased, converged=converged), change


def design_of(shift: Array, gram: Array, tally: Tally, model: Model) -> Design:
    """From the Gram matrix of the probe columns. It has converged if one pass was enough."""
    xp = namespace(gram)
    status = flag(tally.invalid_weights > 0, Status.BAD_WEIGHTS)
    status |= flag((status == 0) & ~xp.isfinite(gram[model.ones]).all(), Status.NONFINITE)
    # A failed model goes on with zeros, so that its derivatives are not NaN.
    shift, gram = finite(shift), where(status == 0, gram, 0)
    lengths, nothing = root(gram.diagonal()), xp.zeros(len(gram), bool)
    start = Design(shift, None, nothing, lengths, gram[model.ones], tally, None, status)
    design, _ = orthonormalised(start, gram, model)
    return design._replace(converged=design.converged | (status != 0) | (tally.nobs == 0))
