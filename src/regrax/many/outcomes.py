"""Many outcomes on one X.

Outcomes with the same rows and weights share one factorisation. Otherwise each one's Gram matrix
is its row masses times the rows' outer products, so a chunk of them takes one matrix product.
"""

import functools

import jax
import jax.numpy as jnp

from regrax.core.arrays import Array, Tree, is_traced, namespace
from regrax.core.batching import Batched
from regrax.core.chunking import bytes_per_item, fits_one_block
from regrax.core.design import Design, first_design
from regrax.core.moments import Model, probe_columns
from regrax.core.response import first_response
from regrax.core.rows import Data, Rows
from regrax.core.solve import Solution, solve
from regrax.core.staging import Kernel, rearrangement, when
from regrax.core.statistics import Estimate, geometry_of
from regrax.core.status import UNFINISHED
from regrax.many.columns import ColumnSums, Features, Sheet, map_columns
from regrax.many.picking import refitted
from regrax.many.stacked import Method, conclude, fit_stacked
from regrax.many.sums import counted_exactly, pair_products, symmetric, tally_of

_MOST_SHARED_BYTES = 1 << 27
_MOST_PAIRED_PREDICTORS = 30


def fit_outcomes(data: Data, method: Method) -> Estimate:
    """The outcomes lie along the last axis of the batch."""
    if not _is_summed(data, method):
        return fit_stacked(data, method)
    if is_traced(data):
        return _traced_fits(data, method)
    own, common = _split(data)
    sheet = Sheet.of(own.rows)
    small = fits_one_block(None, len(own.rows.y) * bytes_per_item(own))
    at_once = small and method.schedule.mesh is None and not method.schedule.progress
    fits = (_quick_fits_at_once if at_once else _quick_fits)(sheet, own.y_origin, common, method)
    if (fits.status >= UNFINISHED).all():
        return fit_stacked(data, method)
    shared = None if _has_gaps(own.rows) else fits.geometry

    def refit(chosen: Array) -> Estimate:
        found = fit_stacked(_whole(jax.tree.map(lambda x: x[chosen], own), common), method)
        return found if shared is None else found._replace(geometry=None)

    if shared is None:
        return refitted(fits, refit, bytes_per_item(own))
    fits = refitted(fits._replace(geometry=None), refit, bytes_per_item(own))
    return fits._replace(geometry=_for_all(shared, count=len(own.rows.y)))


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
    fits = _quick_fits(sheet, own.y_origin, common, method)
    if not _has_gaps(own.rows):
        fits = fits._replace(geometry=_for_all(fits.geometry, count=len(own.rows.y)))

    def again() -> Estimate:
        return fit_stacked(_whole(own._replace(rows=sheet.by_column), common), method)

    return when((fits.status >= UNFINISHED).any(), again, fits)


@_traced_fits.defjvp
def _traced_fits_jvp(method: Method, primals: Tree, tangents: Tree) -> Tree:
    """A stacked fit has the solver's own derivative rule, which keeps failures apart."""
    return jax.jvp(lambda data: fit_stacked(data, method), primals, tangents)


def _quick_fits(sheet: Sheet, y_origin: Array, common: Data, method: Method) -> Estimate:
    """From one pass. Outcomes without gaps get one geometry for all."""
    model, gaps = method.model, _has_gaps(sheet.stored)
    design = None if gaps else solve(common.rows, model, refine=False).design
    features, shift = _features(common.rows, design, model)
    q = len(shift) + 1
    fits: Estimate = map_columns(
        _from_sums,
        sheet,
        y_origin,
        features,
        shift,
        design,
        common.x_origin,
        method,
        model=model,
        schedule=method.schedule,
        finish_bytes=model.real.itemsize * (24 + 8 * q + 4 * q * q * gaps),
    )
    return fits if gaps else fits._replace(geometry=geometry_of(design, model, common.x_origin))


_quick_fits_at_once = Kernel(_quick_fits)


@Kernel
def _features(rows: Rows, design: Design | None, model: Model) -> tuple[Features, Array]:
    if design is not None:
        return Features.of(rows, probe_columns(rows, design.shift, model), None), design.shift
    X = rows.X.astype(model.real)
    tame = Rows(X, keep=jnp.all(abs(X) < float(jnp.finfo(X.dtype).max) ** 0.45, axis=1))
    shift = jnp.where(model.intercept & tame.keep.any(), tame.anchor(model.real)[0], 0)
    columns = probe_columns(tame, shift, model)
    # The last is no product. It marks the rows that would give NaN or overflow, now zeros.
    pairs = jnp.concatenate([pair_products(columns.T, columns.T).T, ~tame.keep[None]])
    return Features.of(rows, columns, pairs), shift


def _from_sums(
    sums: ColumnSums,
    y_origin: Array,
    shift: Array,
    shared: Design | None,
    x_origin: Array,
    method: Method,
) -> Estimate:
    model, design = method.model, shared
    if design is None:
        gram = symmetric(sums.pairs[:-1])
        ones = 0 if model.intercept else -1
        design = first_design(shift, gram, sums.tally or tally_of(gram[ones, ones]), model)
        design = design._replace(settled=design.settled & (sums.pairs[-1] == 0))
    solution = Solution(design, first_response(design, sums.moments, sums.shift, 1.0, model))
    origins = Data(None, x_origin, y_origin)  # type: ignore[arg-type]
    if shared is None:
        return conclude(origins, counted_exactly(solution), method)
    return conclude(origins, solution, method)._replace(geometry=None)


@rearrangement
def _for_all(geometry: Tree, *, count: int) -> Tree:
    xp = namespace(geometry)
    return jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (count, *leaf.shape)), geometry)
