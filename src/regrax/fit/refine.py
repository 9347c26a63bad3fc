"""The exact route from the rows, for a first pass that has not converged.

Where the columns or y were badly scaled or nearly collinear, they are centred, scaled and
orthonormalised by further passes. Then the coefficients are refined from accurate residuals.
"""

from typing import NamedTuple

import numpy as np

from regrax.backend.arrays import (
    Array,
    as_columns,
    barrier,
    divide,
    epsilon,
    namespace,
    root,
    unit_scale,
    where,
    with_constant,
)
from regrax.backend.control import iterate, scan, when
from regrax.fit.design import Design, is_moderate, orthonormalised, tolerated_amplification
from regrax.fit.moments import Moments, ResponseMoments, Scaling
from regrax.fit.response import Response, response_of
from regrax.fit.rows import Model, Reduce, Rows
from regrax.fit.solve import Solution
from regrax.fit.status import Status, flag
from regrax.linalg import doubled
from regrax.linalg.doubled import Doubled

_MOST_PASSES = 12
_MOST_STEPS = 8


def refined(rows: Rows, first: Solution, model: Model, reduce: Reduce) -> Solution:
    """What still has not converged after this gets the status INACCURATE."""
    (design, response), limit = first, tolerated_amplification(first.design.lengths)
    again = ~(design.converged & response.well_scaled)
    if model.real == np.float32:
        # Unless the fit is close, one more pass will do, at a fifth of the cost of refining.
        again |= response.ss_centred <= limit * response.ss_residual
    design, response = when(again, lambda: _factorised(rows, first, model, reduce), first)
    response = _with_refined_coefficients(rows, design, response, model, reduce)
    status, done = flag(~(design.converged & response.converged), Status.INACCURATE), again | True
    solution = Solution(design._replace(converged=done), response._replace(converged=done))
    return solution.flagged(status)


class _Progress(NamedTuple):
    design: Design
    # What the last pass measured of y, and the change of basis that it led to.
    moments: ResponseMoments
    change: Array
    started: Array


def _factorised(rows: Rows, first: Solution, model: Model, reduce: Reduce) -> Solution:
    """Take as many passes as the columns need.

    They go on from the first if that came near, and else start again, centred and scaled.
    """
    (rough, response), xp = first, namespace(first)
    near = response.well_scaled & is_moderate(rough.lengths**2).all() & ~rough.aliased.any()
    near &= rough.condition(model) < tolerated_amplification(rough.lengths)
    rise = divide(response.coef @ rough.sums, rough.total_mass(model)) / response.scale
    centred = Scaling(rough.shift, response.shift + rise * model.intercept, response.scale)
    as_before = centred, unit_scale(rough.lengths)
    scaling, scales = when(~near, lambda: _rescaled(rows, first, model, reduce), as_before)
    unfitted, no = xp.diag(scales), xp.zeros((), bool)[()]
    position = xp.arange(len(scales))

    def improve(state: _Progress) -> _Progress:
        old = state.design
        _, gram, moments = reduce(
            Moments.of, rows, scaling._replace(transform=old.transform), model
        )
        old = old._replace(
            lengths=where(state.started, old.lengths, root(gram.diagonal()) / scales),
            sums=where(state.started, old.sums, gram[model.ones] / scales[model.ones] / scales),
        )
        new, change = orthonormalised(old, gram, model)
        # A column that leant on one now known to be noise has to start again.
        leans = (new.transform != 0) & (position[:, None] < position)
        tainted = (new.aliased[:, None] & leans).any(axis=0)
        new = new._replace(
            transform=where(tainted, unfitted, new.transform),
            aliased=new.aliased & ~tainted,
            converged=new.converged & ~tainted.any(),
        )
        return _Progress(new, moments, where(tainted, 0, change), ~no)

    design = rough._replace(
        shift=scaling.shift,
        transform=where(near, rough.transform, unfitted),
        aliased=xp.zeros_like(rough.aliased),
        converged=no,
    )
    spread = None if model.intercept else (response.shift, response.shift)
    start = _Progress(design, ResponseMoments(scales, response.shift, spread), unfitted, near)
    design, moments, change, _ = iterate(improve, start, lambda x: x.design.converged, _MOST_PASSES)
    response = response_of(design, change, moments, scaling, model)
    if model.real == np.float32:
        # That pass was on nearly orthonormal columns. float64 goes on for its last digits.
        enough = response_of(design, change, moments, scaling, model, whitened=True).converged
        response = response._replace(converged=response.converged | near & enough)
    status = response.status | first.response.status
    return Solution(design.with_clean_relations(), response._replace(status=status))


def _rescaled(rows: Rows, first: Solution, model: Model, reduce: Reduce) -> tuple[Scaling, Array]:
    """Shifts to the means, and powers of two that bring y and each probe column near length 1."""
    design, response = first
    mass = design.total_mass(model)
    sizes, y_size, y_sum = reduce(_absolute_sums, rows, design.shift, response.shift, model)
    shift = design.shift + design.sums[1:] / mass if model.intercept else design.shift
    spread = y_size / mass
    spread = where((spread > 0) & model.intercept, spread, spread + abs(response.shift))
    scaling = Scaling(shift, response.shift + y_sum / mass, unit_scale(spread * root(mass)))
    return scaling, unit_scale(sizes / root(mass))


def _absolute_sums(rows: Rows, shift: Array, y_shift: Array, model: Model) -> tuple[Array, ...]:
    deviations = rows.weigh(rows.deviations(y_shift))
    sizes = rows.weigh(abs(rows.probe_columns(shift, model))).sum(axis=1)
    return sizes, abs(deviations).sum(), deviations.sum()


def _with_refined_coefficients(
    rows: Rows, design: Design, rough: Response, model: Model, reduce: Reduce
) -> Response:
    # Powers of two that bring each probe column's typical entry near 1.
    scales = unit_scale(divide(design.lengths, root(design.total_mass(model))))
    scaling = Scaling(design.shift, rough.shift, rough.scale)

    def improve(response: Response) -> Response:
        cross, square = reduce(_residual_sums, rows, scaling, scales, response.coef, model)
        return _corrected(design, response, scales, cross, square, model)

    return iterate(improve, rough, lambda response: response.converged, _MOST_STEPS)


def _residual_sums(
    rows: Rows, scaling: Scaling, scales: Array, coef: Array, model: Model
) -> tuple[Doubled, Array]:
    """A'r for the scaled probe columns A, in doubled precision, and r'r."""
    # XLA reassociates sums that hold constants, which would cancel the error terms.
    rows, (shift, y_shift, y_scale, _), scales, coef = barrier((rows, scaling, scales, coef))
    if rows.mass() is not None:
        rows = rows.keeping(rows.mass() != 0)
    y = doubled.exact_sum(rows.y.astype(model.real), -y_shift * float(model.intercept))
    z = Doubled(*(rows.kept(part) * y_scale for part in y))
    last = not model.intercept
    own = (scales[:-1] if last else scales[1:])[:, None]
    high, low = doubled.exact_sum(as_columns(rows.X, model.real) * own, -shift[:, None] * own)
    columns = Doubled(
        rows.kept(with_constant(high, scales[model.ones], last=last)),
        rows.kept(with_constant(low, 0.0, last=last)),
    )

    def subtract(residual: Doubled, term: tuple[Doubled, Array]) -> tuple[Doubled, None]:
        return doubled.add(residual, doubled.scale(*term)), None

    residual = doubled.exact_sum(*scan(subtract, z, (columns, -coef / scales))[0])
    weighted = residual if rows.mass() is None else doubled.scale(residual, rows.mass())
    cross = doubled.total(doubled.multiply(columns, weighted), axis=1)
    return cross, (weighted.high * residual.high).sum()


def _corrected(
    design: Design,
    response: Response,
    scales: Array,
    cross: Doubled,
    square: Array,
    model: Model,
) -> Response:
    """One step of iterative refinement, from A'r and r'r."""
    basis, origin, coef = design.basis(model), design.at_origin(model), response.coef
    effects = cross.rounded() / scales @ basis
    change, moved = basis @ effects, effects @ effects
    ss_residual = square - moved
    factors, y_shift = barrier(((origin * scales, coef / scales), response.shift * response.scale))
    level = doubled.total(doubled.exact_product(*factors), axis=0)
    intercept = doubled.add(level, Doubled(y_shift, change @ origin)).rounded() / response.scale
    at_rounding = root(moved) <= 4 * epsilon(coef) * (abs(coef) * design.lengths).sum()
    # The next step would be about eps * condition² times this one.
    remainder = design.condition(model) ** 2 * root(moved)
    converged = (remainder <= 1e-4 * root(response.ss_uncentred)) & (moved <= ss_residual)
    return response._replace(
        coef=coef + change,
        intercept=intercept,
        ss_residual=ss_residual,
        converged=at_rounding | converged,
    )
