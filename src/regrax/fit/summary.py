"""What any way of fitting has to produce, and the way to it from a solution."""

from typing import NamedTuple

from regrax.backend.arrays import (
    Array,
    Constant,
    Tree,
    divide,
    epsilon,
    namespace,
    root,
    where,
    with_constant,
)
from regrax.fit.design import Design
from regrax.fit.geometry import Geometry, Robust
from regrax.fit.rows import Model, Origins
from regrax.fit.solve import Solution
from regrax.fit.status import FATAL, Status, flag, has


class Summary(NamedTuple):
    """Sums of squares are of y times `scale`."""

    # A `Geometry`, or any `Coordinates` if only `statistics` will read it.
    geometry: Tree
    coef: Array
    # The fitted value where X equals the geometry's shift.
    level: Array
    # Coordinates, in the orthonormal basis, of y and of the unit constant (0 if not spanned).
    effects: Array
    constant: Array
    scale: Array
    ss_residual: Array
    ss_total: Array
    # The sum of squares that rounding of the data can leave in a perfect fit.
    ss_rounding: Array
    nobs: Array
    log_weights: Array
    status: Array
    # The rank of the columns that were projected out of X and y before the fit.
    df_absorbed: Array = 0
    # With absorbed factors: what they explain, and the part of their rank that CR1 does not count.
    ss_absorbed: Array = None
    df_nested: Array = 0
    # The model's `hidden`, if it is not 0.
    hidden: Constant | None = None

    @property
    def df_resid(self) -> Array:
        return self.nobs - self.df_absorbed - (~self.geometry.aliased).sum(dtype=self.nobs.dtype)


def geometry_of(design: Design, model: Model, origin: Array) -> Geometry:
    p = len(design.shift) + model.intercept
    aliased = design.aliased[:p] & ~has(design.status, FATAL)
    return Geometry(design.shift, design.transform[:p, :p], aliased, origin)


def summarise(solution: Solution, model: Model, origins: Origins) -> Summary:
    (design, response), xp = solution, namespace(solution)
    p, eps = len(design.shift) + model.intercept, epsilon(design.lengths)
    root_mass = root(design.total_mass(model))
    slopes = response.coef[int(model.intercept) : p] / response.scale
    if model.intercept:
        constant, ss_total = xp.eye(1, p, dtype=model.real)[0], response.ss_centred
        intercept, level = response.intercept, response.shift + response.coef[0] / response.scale
        if origins.x is not None:
            intercept -= origins.x @ slopes
        if origins.y is not None:
            intercept, level = intercept + origins.y, level + origins.y
        coef = with_constant(slopes, intercept)
    else:
        has_constant = design.aliased[-1]
        constant = where(has_constant, divide(design.sums @ design.basis(model), root_mass), 0)[:p]
        ss_total = where(has_constant, response.ss_centred, response.ss_uncentred)
        coef, level = slopes, xp.zeros_like(root_mass)[()]
    y_length = root(response.ss_centred) + abs(response.shift) * response.scale * root_mass
    rounding = eps * (y_length + abs(response.coef) @ design.raw_lengths(model))
    inaccurate = flag(1e3 * eps * design.condition(model) > 1, Status.INACCURATE)
    summary = Summary(
        geometry=geometry_of(design, model, origins.x),
        coef=coef,
        level=level,
        effects=response.effects[:p],
        constant=constant,
        scale=response.scale,
        ss_residual=response.ss_residual,
        ss_total=ss_total,
        ss_rounding=rounding**2,
        nobs=design.tally.nobs,
        log_weights=design.tally.log_weights,
        status=design.status | response.status | inaccurate,
        hidden=Constant(model.hidden) if model.hidden else None,
    )
    if (absorbed := origins.absorbed) is None:
        return summary
    return summary._replace(
        ss_rounding=summary.ss_rounding + absorbed.ss_rounding * response.scale * response.scale,
        status=summary.status | absorbed.status,
        df_absorbed=absorbed.df.astype(summary.nobs.dtype),
        ss_absorbed=absorbed.ss * response.scale * response.scale,
        df_nested=absorbed.df_nested,
    )


def without_hidden(summary: Summary, robust: Robust | None) -> tuple[Summary, Robust | None]:
    """With the hidden columns absorbed. They come first, so the later basis is free of them."""
    if summary.hidden is None:
        return summary, robust
    count, old, effects = summary.hidden.value, summary.geometry, summary.effects
    own, shown = effects[count:], (slice(count, None),) * 2
    explained = (effects - summary.constant * (summary.constant @ effects))[:count]
    summary = summary._replace(
        geometry=Geometry(namespace(own).zeros_like(own), old.basis[shown], old.aliased[count:]),
        coef=summary.coef[count:],
        effects=own,
        constant=summary.constant[count:] * 0,
        ss_total=summary.ss_residual + own @ own,
        df_absorbed=summary.df_absorbed + (~old.aliased[:count]).sum(dtype=summary.nobs.dtype),
        ss_absorbed=explained @ explained
        + (0 if summary.ss_absorbed is None else summary.ss_absorbed),
        hidden=None,
    )
    if robust is not None:
        undetermined = None if robust.undetermined is None else robust.undetermined[shown]
        t_df = robust.t_df[-len(own) :]
        robust = robust._replace(ratio=robust.ratio[shown], undetermined=undetermined, t_df=t_df)
    return summary, robust
