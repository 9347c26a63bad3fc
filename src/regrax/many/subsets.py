"""Models on subsets of the columns, all from one factor of the data."""

from typing import NamedTuple

import jax

from regrax.backend.arrays import Array, Attempt, Constant, Tree, namespace, where, with_constant
from regrax.backend.control import with_derivative
from regrax.fit.factor import Factor, factor_columns, factor_solution
from regrax.fit.geometry import Geometry
from regrax.fit.moments import Moments, Scaling
from regrax.fit.rows import Data, Model
from regrax.fit.solve import Solution, gram_solution
from regrax.fit.statistics import Estimate, statistics
from regrax.fit.status import Status, flag
from regrax.inference.covariance import Method
from regrax.linalg.products import gram_of
from regrax.many.models import conclude
from regrax.many.sweeping import Bordered, bordered, sweep_widths, swept
from regrax.runtime.fallback import fallback, map_at, map_attempts
from regrax.runtime.mapping import map_chunks
from regrax.runtime.programs import driver, portable
from regrax.runtime.work import Schedule, Work, bytes_per_item

_SORTED_AT_ONCE = 2048
_FEWEST_AT_ONCE = 64
_LEFT_OUT_OF_BRIEF = ("level", "effects", "constant", "geometry")


class Source(NamedTuple):
    """All that the subsets share. `data` has rows only where a covariance needs them."""

    factor: Factor
    data: Data


@driver
def fit_subsets(masks: Array, source: Source, method: Method, schedule: Schedule) -> Estimate:
    """Whole estimates, for (m, k) masks."""
    return map_attempts(_attempt, _exact, _work(masks, source, schedule), masks, source, method)


def _work(masks: Array, source: Source, schedule: Schedule) -> Work:
    rows, (m, k) = source.data.rows, masks.shape
    second_pass = 0 if rows is None else min(len(rows.X), 4096) * bytes_per_item(rows)
    return Work(m, 24 * (k + 2) ** 2 + second_pass, schedule, portable=True)


def fit_subsets_briefly(
    masks: Array, source: Source, method: Method, schedule: Schedule
) -> Estimate:
    """Classical estimates without the p x p basis, which would dwarf all the rest."""
    return _briefly(masks, source, method, schedule, Constant(sweep_widths(masks)))


@driver
def _briefly(
    masks: Array, source: Source, method: Method, schedule: Schedule, widths: Constant
) -> Estimate:
    (m, k), (factor, data), model = masks.shape, source, method.model
    step = _SORTED_AT_ONCE if len(widths.value) > 1 else _FEWEST_AT_ONCE
    work = Work(m, 25 * k + 200, schedule, efficient_step=step)
    table = portable(bordered)(factor, data.origins, model)
    attempts = map_chunks(_sweep_chunk, work, masks, table, widths, factor, model)
    arguments = _work(masks, source, schedule), masks, source, method
    return fallback(attempts, lambda positions: map_at(positions, _exact_briefly, *arguments))


def fit_traced_subsets(
    masks: Array, source: Source, method: Method, schedule: Schedule
) -> Estimate:
    """Brief estimates with the bases of whole ones, which XLA drops unless they are read."""
    widths = Constant(sweep_widths(masks))

    def whole(_: Estimate | None, masks: Array, source: Source) -> Estimate:
        return fit_subsets(masks, source, method, schedule)

    def both(masks: Array, source: Source) -> Estimate:
        bases, brief = whole(None, masks, source), _briefly(masks, source, method, schedule, widths)
        return brief._replace(**{name: getattr(bases, name) for name in _LEFT_OUT_OF_BRIEF})

    return with_derivative(both, whole)(masks, source)


def _attempt(mask: Array, source: Source, method: Method) -> Attempt:
    xp, factor, model = namespace(mask, source), source.factor, method.model
    used = xp.pad(mask, (1, 1) if model.intercept else (0, 3), constant_values=True)
    # A left-out column stands in as a unit vector that is orthogonal to all the rest.
    gram = where(used[:, None] & used, gram_of(factor_columns(factor, model)), xp.diag(~used))
    scaling = Scaling(where(mask & model.intercept, factor.shift[:-1], 0), factor.shift[-1])
    design, response = gram_solution(Moments.from_joint(gram, factor.tally, model), scaling, model)
    design = design._replace(aliased=design.aliased | ~used[: len(design.aliased)])
    solution = Solution(design, response).flagged(factor.status)
    return solution.attempt(_concluded(mask, solution, source.data, method))


def _exact(mask: Array, source: Source, method: Method) -> Estimate:
    return _concluded(mask, factor_solution(source.factor, method.model, mask), source.data, method)


def _exact_briefly(mask: Array, source: Source, method: Method) -> Estimate:
    return _brief(_exact(mask, source, method))


def _concluded(mask: Array, solution: Solution, data: Data, method: Method) -> Estimate:
    if data.origins.x is not None:
        data = data._replace(origins=data.origins._replace(x=where(mask, data.origins.x, 0)))
    fit, model = conclude(data, solution, method), method.model
    if model.hidden:
        mask, model = mask[-len(fit.coef) :], Model(False, model.real)
    fit = _without_left_out(fit, mask, model)
    basis = where(included_terms(mask, model.intercept), fit.geometry.basis, 0)
    return fit._replace(geometry=fit.geometry._replace(basis=basis))


def _without_left_out(fit: Estimate, mask: Array, model: Model) -> Estimate:
    """A left-out column is aliased with nothing: it raises no status and blocks no prediction."""
    collinear = (fit.geometry.aliased & included_terms(mask, model.intercept)).any()
    return fit._replace(
        n_predictors=mask.sum(dtype=fit.nobs.dtype),
        status=fit.status & ~flag(~collinear, Status.ALIASED),
    )


def _brief(fit: Estimate) -> Estimate:
    geometry = Geometry(None, None, fit.geometry.aliased)
    return fit._replace(**dict.fromkeys(_LEFT_OUT_OF_BRIEF))._replace(geometry=geometry)


def _sweep_chunk(
    _: Array, masks: Array, table: Bordered, widths: Constant, factor: Factor, model: Model
) -> Attempt:
    def fit(summary: Tree, mask: Array) -> Estimate:
        return _brief(_without_left_out(statistics(summary), mask, model))

    summaries, trusted = swept(masks, table, factor, model, widths.value)
    return Attempt(jax.vmap(fit)(summaries, masks), trusted)


def included_terms(masks: Array, intercept: bool) -> Array:
    xp = namespace(masks)
    return (
        xp.moveaxis(with_constant(xp.moveaxis(masks, -1, 0), True), 0, -1) if intercept else masks
    )
