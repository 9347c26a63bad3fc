"""Predictions at new points, for a batch of fits that broadcasts against the points."""

from regrax.backend.arrays import Array, blank, namespace
from regrax.fit.statistics import Estimate
from regrax.fit.status import FATAL, Status, flag
from regrax.inference.hypotheses import Combination, combine, inestimable, solved_coef


def at_points(fit: Estimate, X: Array, *, errors: bool) -> Combination:
    """At (..., m, k) points; without `errors` only `estimate` and `status` are filled."""
    xp, geometry = namespace(fit, X), fit.geometry
    X = X.astype(fit.coef.dtype, copy=False)
    offsets = X if geometry.origin is None else X - geometry.origin[..., None, :]
    offsets = offsets - geometry.shift[..., None, :]
    slopes = solved_coef(fit)[..., int(geometry.has_intercept) :]
    mean = fit.level[..., None] + (offsets @ slopes[..., None])[..., 0]

    def with_intercept(columns: Array) -> Array:
        widths = [(0, 0)] * (columns.ndim - 1) + [(int(geometry.has_intercept), 0)]
        return xp.pad(columns, widths, constant_values=1)

    if errors:
        return combine(fit, mean, with_intercept(X), with_intercept(offsets))
    undefined = inestimable(geometry, lambda: with_intercept(offsets), mean)
    status = fit.status & FATAL | flag(undefined.any(axis=-1), Status.NOT_ESTIMABLE)
    return Combination(blank(undefined, mean), None, None, status)
