"""Models on subsets of the columns, all from one factor of the data."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, Constant, Tree, is_traced, namespace
from regrax.core.chunking import Work, bytes_per_item, map_chunks
from regrax.core.contrasts import Geometry
from regrax.core.moments import Model
from regrax.core.rows import Data, products, with_constant
from regrax.core.solve import Solution
from regrax.core.staging import Kernel, revisit
from regrax.core.statistics import Estimate, Summary, statistics
from regrax.core.status import UNFINISHED, Status, flag
from regrax.many.factor import Factor, factor_columns, orthogonal_solution
from regrax.many.method import Method, conclude
from regrax.many.picking import refitted
from regrax.many.sums import solution_of
from regrax.many.sweeping import Bordered, bordered, swept

# Subsets are solved in classes of similar size once the arithmetic saved repays compiling each.
_FEWEST_SORTED_OPERATIONS = 1 << 27
_WIDTH_QUANTILES = (0.5, 0.9, 1)
_SORTED_AT_ONCE = 2048
_FEWEST_AT_ONCE = 64
_LEFT_OUT_OF_BRIEF = ("level", "effects", "constant", "geometry")


class Source(NamedTuple):
    """All that the subsets share. `data` has rows only where a covariance needs them."""

    factor: Factor
    data: Data


def fit_subsets(masks: Array, source: Source, method: Method) -> Estimate:
    """Whole estimates, for (m, k) masks."""
    rows, k = source.data.rows, masks.shape[1]
    second_pass = 0 if rows is None else min(len(rows.X), 4096) * bytes_per_item(rows)
    work = Work(len(masks), 24 * (k + 2) ** 2 + second_pass, method.schedule)
    return map_chunks(_fit_chunk, work, masks, source, method, refine=None)


def fit_subsets_briefly(masks: Array, source: Source, method: Method) -> Estimate:
    """Classical estimates without the p x p basis, which would dwarf all the rest."""
    m, k = masks.shape
    widths = _widths(masks)
    step = _SORTED_AT_ONCE if len(widths) > 1 else _FEWEST_AT_ONCE
    work = Work(m, 25 * k + 200, method.schedule, efficient_step=step)
    shared = bordered(source.factor, source.data, method.model), Constant(widths), source.factor
    fits: Estimate = map_chunks(_sweep_chunk, work, masks, *shared, method.model, refine=False)
    if is_traced(fits):
        return _revisited(fits, masks, source, method)

    def accurately(chosen: Array) -> Any:
        work = Work(len(chosen), 24 * (k + 2) ** 2, method.schedule)
        return map_chunks(_brief_fits, work, masks[chosen], source, method, refine=False)

    return refitted(fits, accurately, 25 * k + 200)


def fit_traced_subsets(masks: Array, source: Source, method: Method) -> Estimate:
    """Brief estimates with the bases of whole ones, which XLA drops unless they are read."""

    @jax.custom_jvp
    def fit(source: Source, traced: Array) -> Estimate:
        chosen = masks if traced is None else traced
        whole, brief = (f(chosen, source, method) for f in (fit_subsets, fit_subsets_briefly))
        return brief._replace(**{name: getattr(whole, name) for name in _LEFT_OUT_OF_BRIEF})

    @fit.defjvp
    def through_whole_fits(primals: Tree, tangents: Tree) -> Tree:
        chosen = masks if primals[1] is None else primals[1]
        return jax.jvp(lambda x: fit_subsets(chosen, x, method), primals[:1], tangents[:1])

    return fit(source, masks if is_traced(masks) else None)


def _widths(masks: Array) -> tuple[int, ...]:
    """The sizes of model to compile for. The last holds them all."""
    if is_traced(masks):
        return (masks.shape[1],)
    ranks = np.bincount(np.count_nonzero(masks, axis=1)).cumsum()
    sorts = len(masks) * len(ranks) ** 3 >= _FEWEST_SORTED_OPERATIONS
    wanted = np.multiply(_WIDTH_QUANTILES if sorts else [1], len(masks))
    return tuple(np.unique(np.maximum(np.searchsorted(ranks, wanted), 1)).tolist())


def _real_columns(mask: Array, model: Model) -> Array:
    """Which of the joint columns a model has."""
    return jnp.pad(mask, (1, 1) if model.intercept else (0, 3), constant_values=True)


def _shift(mask: Array, factor: Factor, model: Model) -> Array:
    return jnp.where(mask & model.intercept, factor.shift[:-1], 0)


def _by_elimination(mask: Array, factor: Factor, model: Model) -> Solution:
    columns, real = factor_columns(factor, model), _real_columns(mask, model)
    # A left-out column stands in as a unit vector that is orthogonal to all the rest.
    gram = jnp.where(real[:, None] & real, products(columns, columns), jnp.diag(~real))
    shift = _shift(mask, factor, model)
    design, response = solution_of(gram, factor.tally, shift, factor.shift[-1], model)
    aliased = design.aliased | ~real[: len(design.aliased)]
    design = design._replace(aliased=aliased, status=design.status | factor.status)
    return Solution(design, response)


def _by_orthogonalising(mask: Array, factor: Factor, model: Model) -> Solution:
    columns = jnp.where(_real_columns(mask, model)[:, None], factor_columns(factor, model), 0)
    return orthogonal_solution(columns, _shift(mask, factor, model), factor, model)


def _concluded(mask: Array, solution: Solution, data: Data, method: Method) -> Estimate:
    if data.x_origin is not None:
        data = data._replace(x_origin=jnp.where(mask, data.x_origin, 0))
    fit = _without_left_out(conclude(data, solution, method), mask, method.model)
    basis = jnp.where(included_terms(mask, method.model.intercept), fit.geometry.basis, 0)
    return fit._replace(geometry=fit.geometry._replace(basis=basis))


def _without_left_out(fit: Estimate, mask: Array, model: Model) -> Estimate:
    """A left-out column is aliased with nothing: it raises no status and blocks no prediction."""
    collinear = jnp.any(fit.geometry.aliased & included_terms(mask, model.intercept))
    return fit._replace(
        n_predictors=jnp.sum(mask, dtype=fit.nobs.dtype),
        status=fit.status & ~flag(~collinear, Status.ALIASED),
    )


def _fit_chunk(_: Array, masks: Array, source: Source, method: Method, *, refine: bool) -> Estimate:
    shared: dict[str, Any] = {"factor": source.factor, "model": method.model}
    solutions = jax.vmap(lambda mask: _by_elimination(mask, **shared))(masks)
    if refine:
        again = ~(solutions.design.settled & solutions.response.settled)
        solutions = revisit(
            again, functools.partial(_by_orthogonalising, **shared), masks, solutions
        )
    return jax.vmap(_concluded, (0, 0, None, None))(masks, solutions, source.data, method)


def _brief(fit: Estimate) -> Estimate:
    geometry = Geometry(None, None, fit.geometry.aliased)
    return fit._replace(**dict.fromkeys(_LEFT_OUT_OF_BRIEF))._replace(geometry=geometry)


def _sweep_chunk(
    _: Array,
    masks: Array,
    shared: Bordered,
    widths: Constant,
    factor: Factor,
    model: Model,
    *,
    refine: bool,
) -> Estimate:
    def fit(summary: Summary, mask: Array) -> Estimate:
        return _brief(_without_left_out(statistics(summary), mask, model))

    return jax.vmap(fit)(swept(masks, shared, factor, model, widths.value), masks)


@Kernel
def _revisited(fits: Estimate, masks: Array, source: Source, method: Method) -> Estimate:
    return revisit(fits.status >= UNFINISHED, lambda x: _brief_fit(x, source, method), masks, fits)


def _brief_fits(_: Array, masks: Array, *shared: Any, refine: bool) -> Estimate:
    return jax.vmap(lambda mask: _brief_fit(mask, *shared))(masks)


def _brief_fit(mask: Array, source: Source, method: Method) -> Estimate:
    solution = _by_orthogonalising(mask, source.factor, method.model)
    return _brief(_concluded(mask, solution, source.data, method))


def included_terms(masks: Array, intercept: bool) -> Array:
    xp = namespace(masks)
    return (
        xp.moveaxis(with_constant(xp.moveaxis(masks, -1, 0), True), 0, -1) if intercept else masks
    )
