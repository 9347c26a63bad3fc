"""Many outcomes on one X.

Outcomes with the same rows and weights share one factorisation. Otherwise each one's Gram matrix
is its row masses times the rows' outer products, so a chunk of them takes one matrix product.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, Tree, is_traced, namespace
from regrax.core.batching import Batched
from regrax.core.chunking import Schedule, Work, bytes_per_item, fits_one_block, map_chunks
from regrax.core.design import Design, first_design
from regrax.core.moments import Model
from regrax.core.response import first_response
from regrax.core.rows import Data, Rows, products
from regrax.core.solve import Solution, solve
from regrax.core.staging import Kernel, rearrangement, when
from regrax.core.statistics import Estimate, geometry_of
from regrax.core.status import UNFINISHED
from regrax.many.columns import ColumnSums, Features, Sheet, map_columns
from regrax.many.paired import outer_products
from regrax.many.picking import refitted
from regrax.many.stacked import Method, conclude, fit_one, fit_stacked
from regrax.many.sums import counted_exactly, symmetric, tally_of
from regrax.many.whitening import Whitening

_MOST_SHARED_BYTES = 1 << 27
_MOST_PAIRED_PREDICTORS = 60


def fit_outcomes(data: Data, method: Method) -> Estimate:
    """The outcomes lie along the last axis of the batch."""
    if not _is_summed(data, method):
        return fit_stacked(data, method)
    if is_traced(data):
        return _traced_fits(data, method)
    own, common = _split(data)
    sheet = Sheet.of(own.rows)
    small = fits_one_block(None, len(own.rows.y) * bytes_per_item(own))
    arguments = sheet, own.y_origin, common, method
    fits = None
    if small and method.schedule == Schedule():
        fits = _quick_fits_at_once(*arguments, refine=False)
    if fits is None or (fits.status >= UNFINISHED).all():
        fits = _quick_fits(*arguments, refine=True)
    if (fits.status >= UNFINISHED).all():
        return fit_stacked(data, method)
    shared = None if _has_gaps(own.rows) else fits.geometry

    def refit(chosen: Array) -> Any:
        size = bytes_per_item(own) * (1 if shared else common.rows.X.shape[1] + 2)
        work = Work(len(chosen), size, method.schedule, efficient_step=32 if shared else 1)
        part = jax.tree.map(lambda x: x[chosen], own)
        return map_chunks(_refits, work, part, common, method, refine=True)

    if shared is None:
        return refitted(fits, refit, bytes_per_item(own))
    fits = refitted(fits._replace(geometry=None), refit, bytes_per_item(own))
    return fits._replace(geometry=_for_all(shared, count=len(own.rows.y)))


def _refits(_: Array, own: Data, common: Data, method: Method, *, refine: bool) -> Estimate:
    fits = jax.vmap(lambda part: fit_one(_whole(part, common), method, refine=refine))(own)
    return fits if _differ(own.rows) else fits._replace(geometry=None)


def _differ(own: Rows) -> bool:
    """Whether the outcomes differ in their rows or weights."""
    return len(jax.tree.leaves(own)) > 1


def _has_gaps(rows: Rows) -> bool:
    """Whether the outcomes differ in their rows or weights."""
    vectors = jax.tree.leaves((rows.weights, rows.frequencies, rows.keep))
    return any(vector.size > vector.shape[-1] for vector in vectors)


def _is_summed(data: Data, method: Method) -> bool:
    rows = data.rows
    if method.covariance is not None or rows.X.ndim != 2 or len(rows.y) == 1:
        return False
    if Batched(data, data.ranks()).shape() != rows.y.shape[:1] or rows.y.ndim != 2:
        return False
    (n, k), gaps = rows.X.shape, _has_gaps(rows)
    width = (k + 1) * (k + 2) // 2 if gaps else k + 1
    return 8 * n * width <= _MOST_SHARED_BYTES and (k <= _MOST_PAIRED_PREDICTORS or not gaps)


def _split(data: Data) -> tuple[Data, Data]:
    """What differs between outcomes, and what they share."""
    structure = jax.tree.structure(data)
    own, common = Batched(data, data.ranks()).split()
    return jax.tree.unflatten(structure, own), jax.tree.unflatten(structure, common)


def _whole(own: Data, common: Data) -> Data:
    def either(mine: Array, shared: Array) -> Array:
        return shared if mine is None else mine

    return jax.tree.map(either, own, common, is_leaf=lambda x: x is None)  # type: ignore[no-any-return]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _traced_fits(data: Data, method: Method) -> Estimate:
    own, common = _split(data)
    sheet = Sheet.of(own.rows)
    fits = _quick_fits(sheet, own.y_origin, common, method, refine=True)
    if not _has_gaps(own.rows):
        fits = fits._replace(geometry=_for_all(fits.geometry, count=len(own.rows.y)))

    def again() -> Estimate:
        return fit_stacked(_whole(own._replace(rows=sheet.by_column), common), method)

    return when((fits.status >= UNFINISHED).any(), again, fits)


@_traced_fits.defjvp
def _traced_fits_jvp(method: Method, primals: Tree, tangents: Tree) -> Tree:
    """A stacked fit has the solver's own derivative rule, which keeps failures apart."""
    return jax.jvp(lambda data: fit_stacked(data, method), primals, tangents)


class _Frame(NamedTuple):
    whitening: Whitening
    x_origin: Array
    # The factorisation of the whitened columns, and of X, if all outcomes share them.
    inner: Design | None = None
    outer: Design | None = None


def _quick_fits(
    sheet: Sheet, y_origin: Array, common: Data, method: Method, *, refine: bool
) -> Estimate:
    """From one pass over Y. Outcomes without gaps get one geometry for all."""
    model, gaps = method.model, _has_gaps(sheet.stored)
    rows = _tame(common.rows.X, model) if gaps else common.rows
    design = solve(rows, model, refine=refine).design
    features, frame = (_own_frames if gaps else _shared_frame)(common, rows, design, model)
    q = len(features.columns)
    size = model.real.itemsize * (24 + 8 * q + 4 * q * q * gaps)
    options: dict[str, Any] = {"model": model, "schedule": method.schedule, "finish_bytes": size}
    fits: Estimate = map_columns(_from_sums, sheet, y_origin, features, frame, method, **options)
    return fits if gaps else fits._replace(geometry=geometry_of(frame.outer, model, frame.x_origin))


_quick_fits_at_once = Kernel(_quick_fits)


@rearrangement
def _tame(X: Array, model: Model) -> Rows:
    """Without the rows whose products would be NaN or overflow."""
    return Rows(X, keep=(abs(X.astype(model.real)) < np.finfo(model.real).max ** 0.45).all(axis=1))


@Kernel
def _shared_frame(
    common: Data, rows: Rows, design: Design, model: Model
) -> tuple[Features, _Frame]:
    whitening = Whitening.of(design, model, keeps_ones=False)
    columns = whitening.columns(rows, model)
    gram = products(rows.weigh(columns), columns) + jnp.diag(~whitening.used)
    inner = first_design(jnp.zeros_like(design.shift), gram, design.tally, model)
    inner = inner._replace(sums=design.sums)
    frame = _Frame(whitening, common.x_origin, inner, whitening.outer_design(inner, model))
    return Features.of(rows, columns, None), frame


@Kernel
def _own_frames(common: Data, tame: Rows, design: Design, model: Model) -> tuple[Features, _Frame]:
    whitening = Whitening.of(design, model, keeps_ones=True)
    columns = whitening.columns(tame, model)
    # The last is no product. It marks the rows that are not tame, and now zeros.
    pairs = jnp.concatenate([outer_products(columns), ~tame.keep[None]])
    return Features.of(common.rows, columns, pairs), _Frame(whitening, common.x_origin)


def _from_sums(sums: ColumnSums, y_origin: Array, frame: _Frame, method: Method) -> Estimate:
    model, (whitening, x_origin, inner, outer) = method.model, frame
    if inner is None or outer is None:
        gram, ones = symmetric(sums.pairs[:-1]), 0 if model.intercept else -1
        counts = sums.tally or tally_of(gram[ones, ones])
        inner = first_design(jnp.zeros_like(gram[0, 1:]), gram, counts, model)
        outer = whitening.outer_design(inner, model)
        outer = counted_exactly(outer._replace(settled=outer.settled & (sums.pairs[-1] == 0)))
    response = first_response(inner, sums.moments, sums.shift, 1.0, model)
    solution = Solution(outer, whitening.outer_response(response, outer, model))
    fit = conclude(Data(None, x_origin, y_origin), solution, method)  # type: ignore[arg-type]
    return fit if frame.inner is None else fit._replace(geometry=None)


@rearrangement
def _for_all(geometry: Tree, *, count: int) -> Tree:
    xp = namespace(geometry)
    return jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (count, *leaf.shape)), geometry)
