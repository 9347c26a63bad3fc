"""Factorising the design by repeated Cholesky QR.

Each pass measures the Gram matrix of the current basis and orthonormalises the basis against
it. One pass settles a well-conditioned design; each further pass gains several digits.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import (
    Array,
    by_precision,
    divide,
    epsilon,
    root,
    split_length,
    unit_scale,
)
from regrax.core.elimination import eliminate
from regrax.core.moments import Model, Tally, probe_columns
from regrax.core.rows import Rows, finite, products, sum_rows, with_constant
from regrax.core.staging import Kernel, iterate
from regrax.core.status import Status, flag

_MOST_PASSES = 12


def tolerated_amplification(array: Array) -> float:
    """By how much one pass may magnify rounding: to about 1e-12 or, in float32, 3e-5."""
    return by_precision(array, double=4096, single=256)


def is_moderate(square: Array) -> Array:
    """Whether a sum of squares is far from overflow and underflow."""
    info = np.finfo(square.dtype)
    return (square > float(info.tiny / info.eps**2)) & (square < float(info.max * info.eps**2))


class Design(NamedTuple):
    """The factorisation of the q = k + 1 probe columns A; see `probe_columns`."""

    shift: Array
    # Upper triangular. A @ transform has orthonormal columns, and zero ones where aliased.
    transform: Array
    aliased: Array
    lengths: Array
    sums: Array
    tally: Tally
    settled: Array
    # Settled by the first pass, so that sums of raw products are good enough for y too.
    plain: Array
    status: Array

    def fitted(self, model: Model) -> Array:
        """Which columns take part in the fit."""
        position = jnp.arange(len(self.aliased))
        return ~self.aliased & (model.intercept | (position < len(position) - 1))

    def basis(self, model: Model) -> Array:
        """`transform`, with zeros for the other columns."""
        return jnp.where(self.fitted(model), self.transform, 0)

    def total_mass(self, model: Model) -> Array:
        return self.sums[0 if model.intercept else -1]

    def raw_lengths(self, model: Model) -> Array:
        """Lengths of the unshifted columns, within a small factor: what rounding scales with."""
        if not model.intercept:
            return self.lengths
        return self.lengths + with_constant(abs(self.shift), 0.0) * self.lengths[0]

    def condition(self, lengths: Array, model: Model) -> Array:
        """The largest ratio of a basis vector's ingredients to the vector."""
        return jnp.sqrt(jnp.max(jnp.where(self.fitted(model), _spread(self.transform, lengths), 0)))


def _spread(transform: Array, lengths: Array) -> Array:
    """The sum of squares of each new column's ingredients."""
    return jnp.sum((transform * lengths[:, None]) ** 2, axis=0)


def rounding_level(transform: Array, raw_lengths: Array) -> Array:
    """How long each column of A @ transform could be from rounding in the data alone."""
    multiple = by_precision(transform, double=32, single=4)
    return multiple * epsilon(transform) * jnp.sum(abs(transform) * raw_lengths[:, None], axis=0)


def _orthonormalise(design: Design, gram: Array, model: Model, *, first: bool = False) -> Design:
    """Improve `design.transform`, given the Gram matrix of A @ transform."""
    squares = jnp.diagonal(gram)
    raw_lengths = design.raw_lengths(model)
    noise = rounding_level(design.transform, raw_lengths) ** 2
    aliased = design.aliased | (squares <= noise)
    # A pivot below this has too few digits to use. The next pass measures it directly.
    resolution = epsilon(gram) ** 0.5 * squares
    swept = eliminate(gram, jnp.where(aliased, jnp.inf, jnp.maximum(resolution, noise)))
    stretch = jnp.where(aliased, 1, divide(1.0, root(jnp.maximum(swept.pivots, resolution))))
    change = swept.residualiser * stretch
    transform = change if first else design.transform @ change
    amplification = _spread(change, design.lengths if first else root(squares))
    good = swept.usable & (amplification <= tolerated_amplification(gram))
    good &= rounding_level(transform, raw_lengths) < 1
    settled = jnp.all(good if first else good | aliased)
    return design._replace(transform=transform, aliased=aliased, settled=settled)


@Kernel
def first_design(shift: Array, gram: Array, tally: Tally, model: Model) -> Design:
    ones = 0 if model.intercept else -1
    status = flag(tally.invalid_weights > 0, Status.BAD_WEIGHTS)
    status |= flag((status == 0) & ~jnp.all(jnp.isfinite(gram[ones])), Status.NONFINITE)
    # A failed model goes on with zeros, so that its derivatives are not NaN.
    shift, gram = finite(shift), jnp.where(status == 0, gram, 0)
    squares, sums = jnp.diagonal(gram), gram[ones]
    identity, nothing = jnp.eye(len(gram), dtype=gram.dtype), jnp.zeros(len(gram), bool)
    start = Design(shift, identity, nothing, root(squares), sums, tally, False, False, status)
    design = _orthonormalise(start, gram, model, first=True)
    plain = design.settled & jnp.all(is_moderate(squares))
    return design._replace(plain=plain, settled=plain | (status != 0) | (tally.nobs == 0))


def refined_design(rows: Rows, rough: Design, model: Model) -> Design:
    """Start again from centred and scaled columns, and take as many passes as they need."""
    rows = rows._replace(y=None, labels=None)
    start = _centred(rough, sum_rows(_absolute_sums, rows, rough.shift, model), model)

    def improve(state: _Progress) -> _Progress:
        gram = sum_rows(_basis_gram, rows, state.design.shift, state.design.transform, model)
        return _absorb(state, gram, model)

    end = iterate(improve, start, lambda state: state.design.settled, _MOST_PASSES)
    return _concluded(end.design, model)


class _Progress(NamedTuple):
    design: Design
    scales: Array
    measured: Array


def _absolute_sums(rows: Rows, shift: Array, model: Model) -> Array:
    return jnp.sum(rows.weigh(abs(probe_columns(rows, shift, model))), axis=1)


def _basis_gram(rows: Rows, shift: Array, transform: Array, model: Model) -> Array:
    basis = transform.T @ probe_columns(rows, shift, model)
    return products(rows.weigh(basis), basis)


@Kernel
def _centred(rough: Design, absolute_sums: Array, model: Model) -> _Progress:
    mass = rough.total_mass(model)
    shift = rough.shift + rough.sums[1:] / mass if model.intercept else rough.shift
    scales = unit_scale(absolute_sums / root(mass))
    no = jnp.zeros((), bool)
    aliased = jnp.zeros_like(rough.aliased)
    design = rough._replace(shift=shift, transform=jnp.diag(scales), aliased=aliased, settled=no)
    return _Progress(design, scales, no)


@Kernel
def _absorb(state: _Progress, gram: Array, model: Model) -> _Progress:
    old, scales, measured = state
    ones = 0 if model.intercept else -1
    old = old._replace(
        lengths=jnp.where(measured, old.lengths, root(jnp.diagonal(gram)) / scales),
        sums=jnp.where(measured, old.sums, gram[ones] / scales[ones] / scales),
    )
    new = _orthonormalise(old, gram, model)
    # A column that leant on one now known to be noise has to start again.
    tainted = jnp.any(new.aliased[:, None] & (jnp.triu(new.transform, 1) != 0), axis=0)
    new = new._replace(
        transform=jnp.where(tainted, jnp.diag(scales), new.transform),
        aliased=new.aliased & ~tainted,
        settled=new.settled & ~jnp.any(tainted),
    )
    return _Progress(new, scales, jnp.ones((), bool))


@Kernel
def _concluded(design: Design, model: Model) -> Design:
    status = design.status | flag(~design.settled, Status.INACCURATE)
    return design._replace(status=status, settled=jnp.ones((), bool))


def replayed_design(rows: Rows, known: Design, tally: Tally, model: Model) -> Design:
    """`known` as a smooth function of the rows: one more pass, which derivatives go through."""
    gram = sum_rows(_basis_gram, rows._replace(y=None), known.shift, known.transform, model)
    swept = eliminate(gram, jnp.where(known.aliased, jnp.inf, 0).astype(gram.dtype))
    change = jnp.where(known.aliased, swept.residualiser, swept.whitener)
    sums = sum_rows(_sums, rows._replace(y=None), known.shift, model)
    return known._replace(transform=known.transform @ change, sums=sums, tally=tally)


def _sums(rows: Rows, shift: Array, model: Model) -> Array:
    return jnp.sum(rows.weigh(probe_columns(rows, shift, model)), axis=1)


def null_vectors(design: Design) -> Array:
    """The relations that make columns aliased, without the terms that are only rounding."""
    terms, _ = split_length((design.transform * design.lengths[:, None]).T)
    real = abs(terms.T) > by_precision(terms, double=1e-9, single=1e-4)
    real |= jnp.eye(len(terms), dtype=bool)
    return jax.lax.stop_gradient(jnp.where(real, design.transform, 0))
