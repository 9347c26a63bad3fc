"""Many outcomes on one X.

Outcomes with the same rows and weights share one factorisation. Otherwise each one's Gram matrix
is its row masses times the rows' outer products, so a chunk of them takes one matrix product.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from regrax.core.arrays import Array, Constant, Tree, is_traced, namespace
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
from regrax.many.columns import map_columns
from regrax.many.method import Method, conclude, fit_one
from regrax.many.paired import outer_products
from regrax.many.picking import refitted
from regrax.many.sheets import ColumnSums, Features, Sheet
from regrax.many.stacked import fit_stacked
from regrax.many.sums import counted_exactly, is_tame, symmetric, tally_of
from regrax.many.whitening import Whitening

_MOST_SHARED_BYTES = 1 << 27
_MOST_PAIRED_PREDICTORS = 60


class _Outcomes(NamedTuple):
    """The data, split into what differs between the outcomes and what they share."""

    sheet: Sheet
    y_origin: Array
    common: Data

    @property
    def own(self) -> Data:
        return Data(self.sheet.by_column, None, self.y_origin)

    def joined(self, own: Data) -> Data:
        """The data of some or all outcomes, or of one."""
        data = jax.tree.map(
            lambda a, b: b if a is None else a, own, self.common, is_leaf=lambda x: x is None
        )
        return without_nan(data) if self.sheet.layout.skips_nan else data


def without_nan(data: Data) -> Data:
    return data._replace(rows=data.rows._replace(keep=_known(data.rows.y, data.rows.keep)))


@rearrangement
def _known(y: Array, keep: Array) -> Array:
    return y == y if keep is None else keep & (y == y)


def fit_outcomes(data: Data, method: Method, skips_nan: bool) -> Estimate:
    """The outcomes lie along the last axis of the batch. With `skips_nan`, y has no mask yet."""
    outcomes = None if method.covariance else _split(data, skips_nan)
    if outcomes is None:
        return fit_stacked(without_nan(data) if skips_nan else data, method)
    if is_traced(data):
        return _traced_fits(outcomes, method)
    (m, _), k, size = data.rows.y.shape, data.rows.X.shape[1], bytes_per_item(outcomes.own)
    fits = None
    if method.schedule == Schedule() and fits_one_block(None, m * size + data.rows.X.nbytes):
        fits = _quick_fits_at_once(outcomes, method, refine=False)
    if fits is None or (fits.status >= UNFINISHED).all():
        fits = _quick_fits(outcomes, method, refine=True)
    if (fits.status >= UNFINISHED).all():
        return _stacked_fits(outcomes, method)
    gaps = outcomes.sheet.has_gaps

    def refit(chosen: Array) -> Any:
        work = Work(len(chosen), size * (k + 2 if gaps else 1), method.schedule, 1 if gaps else 32)
        own = jax.tree.map(lambda x: x[chosen], outcomes.own)
        return map_chunks(
            _refits, work, own, outcomes.common, Constant(skips_nan), method, refine=True
        )

    if gaps:
        return refitted(fits, refit, size)
    shared = _for_all(fits.geometry, count=m)
    return refitted(fits._replace(geometry=None), refit, size)._replace(geometry=shared)


def _split(data: Data, skips_nan: bool) -> _Outcomes | None:
    """None for a batch of another shape, or if what the outcomes share would be too large."""
    batch, rows = Batched(data, data.ranks()), data.rows
    if (rows.X.ndim, rows.y.ndim) != (2, 2) or batch.shape() != (len(rows.y),) or len(rows.y) == 1:
        return None
    own, common = (jax.tree.unflatten(jax.tree.structure(data), x) for x in batch.split())
    sheet, (n, k) = Sheet.of(own.rows, skips_nan), rows.X.shape
    if sheet.has_gaps and k > _MOST_PAIRED_PREDICTORS:
        return None
    width = (k + 1) * (k + 2) // 2 if sheet.has_gaps else k + 1
    return _Outcomes(sheet, own.y_origin, common) if 8 * n * width <= _MOST_SHARED_BYTES else None


def _refits(
    _: Array, own: Data, common: Data, skips_nan: Constant, method: Method, *, refine: bool
) -> Estimate:
    chunk = _Outcomes(Sheet.of(own.rows, skips_nan.value), own.y_origin, common)
    fits = jax.vmap(lambda one: fit_one(chunk.joined(one), method, refine=refine))(own)
    return fits if chunk.sheet.has_gaps else fits._replace(geometry=None)


def _stacked_fits(outcomes: _Outcomes, method: Method) -> Estimate:
    return fit_stacked(outcomes.joined(outcomes.own), method)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _traced_fits(outcomes: _Outcomes, method: Method) -> Estimate:
    fits = _quick_fits(outcomes, method, refine=True)
    if not outcomes.sheet.has_gaps:
        fits = fits._replace(geometry=_for_all(fits.geometry, count=len(fits.status)))
    return when((fits.status >= UNFINISHED).any(), lambda: _stacked_fits(outcomes, method), fits)


@_traced_fits.defjvp
def _traced_fits_jvp(method: Method, primals: Tree, tangents: Tree) -> Tree:
    """A stacked fit has the solver's own derivative rule, which keeps failures apart."""
    return jax.jvp(lambda outcomes: _stacked_fits(outcomes, method), primals, tangents)


class _Frame(NamedTuple):
    whitening: Whitening
    x_origin: Array
    # The factorisation of the whitened columns, and of X, if all outcomes share them.
    inner: Design | None = None
    outer: Design | None = None


def _quick_fits(outcomes: _Outcomes, method: Method, *, refine: bool) -> Estimate:
    """From one pass over Y. Outcomes without gaps get one geometry for all."""
    (sheet, y_origin, common), model, gaps = outcomes, method.model, outcomes.sheet.has_gaps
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
    return Rows(X, keep=is_tame(X.astype(model.real, copy=False)).all(axis=1))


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
