"""The coefficients, from a factorised design and the response's sums."""

from typing import NamedTuple

import jax

from regrax.backend.arrays import Array, by_precision, divide, namespace, where
from regrax.fit.design import Design, is_moderate, tolerated_amplification
from regrax.fit.moments import ResponseMoments, Scaling
from regrax.fit.rows import Model
from regrax.fit.status import Status, flag


class Response(NamedTuple):
    """The fit of z = (y - shift) * scale on the probe columns; no shift without an intercept."""

    shift: Array
    scale: Array
    coef: Array
    # The fitted value of y at X = 0, apart because working precision would cancel in it.
    intercept: Array
    effects: Array
    ss_residual: Array
    ss_centred: Array
    ss_uncentred: Array
    # Whether shift and scale are good enough, and whether the solution is.
    well_scaled: Array
    converged: Array
    status: Array

    def ingredients(self, design: Design) -> Array:
        """The sum of squares of the terms that cancel in the residuals."""
        terms = self.coef * design.lengths
        return self.ss_uncentred + terms @ terms


def response_of(
    design: Design,
    change: Array,
    moments: ResponseMoments,
    scaling: Scaling,
    model: Model,
    *,
    whitened: bool = False,
) -> Response:
    """`change` makes orthonormal the columns on which the moments were summed.

    If those were `whitened`, rounding is magnified by the condition number, not by its square.
    """
    xp = namespace(design, moments)
    total = moments.cross[0] if moments.spread is None else moments.spread[0]
    status = flag((design.status == 0) & ~xp.isfinite(total), Status.NONFINITE)
    failed = ((status | design.status) != 0) | (design.tally.nobs == 0)
    # A failed model goes on with zeros, so that its derivatives are not NaN.
    (cross, square, spread), shift = jax.tree.map(
        lambda x: where(failed, 0, x), (moments, scaling.y_shift)
    )
    effects = where(design.fitted(model), cross @ change, 0)
    coef = design.basis(model) @ effects
    if spread is None:
        about_shift, ss_centred = square, square - effects[0] * effects[0]
    else:
        total, about_shift = spread
        ss_centred = about_shift - total * divide(total, design.total_mass(model))
    limit, scale = tolerated_amplification(coef), xp.asarray(scaling.y_scale, coef.dtype)[()]
    # Nothing is left to fit. Values that only underflow when squared still show in `cross`.
    trivial = failed | (square == 0) & (cross == 0).all()
    well_scaled = is_moderate(square) & (about_shift <= limit * ss_centred)
    response = Response(
        shift=shift,
        scale=scale,
        coef=coef,
        intercept=shift + coef @ design.at_origin(model) / scale,
        effects=effects,
        ss_residual=square - effects @ effects,
        ss_centred=ss_centred,
        ss_uncentred=square,
        well_scaled=well_scaled | trivial,
        converged=None,
        status=status,
    )
    allowed = limit * response.ss_residual
    if whitened:
        resolved = (square <= allowed) & (response.ingredients(design) <= limit * allowed)
        resolved &= design.condition(model) < limit
    else:
        resolved = response.ingredients(design) <= allowed
        resolved &= design.condition(model) <= by_precision(coef, double=16, single=12)
    return response._replace(converged=well_scaled & resolved | trivial)
