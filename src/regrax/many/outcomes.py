"""Many outcomes on one X.

Outcomes with the same rows and weights share one factorisation. Otherwise each one's Gram matrix
is its row masses times the rows' outer products, so a chunk of them takes one matrix product.
"""

from typing import NamedTuple

import jax

from regrax.backend.arrays import Array, Attempt, Tree, is_fixed, leaves, namespace
from regrax.backend.control import with_derivative
from regrax.fit.geometry import Geometry
from regrax.fit.moments import Tally
from regrax.fit.rows import Data, Model, Origins, Rows
from regrax.fit.statistics import Estimate, statistics
from regrax.fit.summary import geometry_of, summarise
from regrax.fit.whitening import Whitened, Whitening
from regrax.inference.covariance import Method
from regrax.inference.hypotheses import solved_coef
from regrax.linalg.products import gram_of, has_finite_products, outer_products, symmetric
from regrax.many.columns import ColumnSums, Features, Layout, Sheet, as_items, map_columns
from regrax.many.models import ESTIMATE, design_of_rows, exact_fit, map_fits
from regrax.runtime.batching import Batched
from regrax.runtime.fallback import fallback, map_at
from regrax.runtime.programs import driver, portable
from regrax.runtime.work import Schedule, Work, bytes_per_item

_MOST_SHARED_BYTES = 1 << 27
_MOST_PAIRED_PREDICTORS = 60


class _Outcomes(NamedTuple):
    """The data, split into what differs between the outcomes and what they share."""

    own: Data
    common: Data
    layout: Layout

    @property
    def has_gaps(self) -> bool:
        """Whether the outcomes may differ in their rows or weights."""
        return self.layout.skips_nan or len(leaves(self.own.rows)) > 1

    def joined(self) -> Data:
        data = _joined(self.own, self.common)
        return without_nan(data) if self.layout.skips_nan else data


def _joined(own: Tree, common: Tree) -> Tree:
    return jax.tree.map(
        lambda a, b: b if a is None else a, own, common, is_leaf=lambda x: x is None
    )


def without_nan(data: Data) -> Data:
    return data._replace(rows=data.rows._replace(keep=_known(data.rows.y, data.rows.keep)))


@portable
def _known(y: Array, keep: Array) -> Array:
    return y == y if keep is None else keep & (y == y)


def fit_outcomes(
    data: Data, method: Method, schedule: Schedule, skips_nan: bool = False
) -> Estimate:
    """A batch with one axis. With `skips_nan`, y has no mask yet for its own gaps."""
    outcomes = None if method.covariance or method.model.hidden else _split(data, skips_nan)
    if outcomes is None:
        return map_fits(ESTIMATE, without_nan(data) if skips_nan else data, method, schedule)
    return _fit_together(outcomes, method, schedule)


def _split(data: Data, skips_nan: bool) -> _Outcomes | None:
    """None unless the models share X, and what they share is small enough to keep."""
    batch, rows = Batched(data, data.ranks()), data.rows
    if not is_fixed(*rows.y.shape):
        return None
    if (rows.X.ndim, rows.y.ndim) != (2, 2) or batch.shape() != (len(rows.y),) or len(rows.y) == 1:
        return None
    own, common = (jax.tree.unflatten(jax.tree.structure(data), x) for x in batch.split())
    outcomes, (n, k) = _Outcomes(own, common, Layout.of(rows.y, skips_nan)), rows.X.shape
    if outcomes.has_gaps and k > _MOST_PAIRED_PREDICTORS:
        return None
    width = (k + 1) * (k + 2) // 2 if outcomes.has_gaps else k + 1
    return outcomes if 8 * n * width <= _MOST_SHARED_BYTES else None


def _together(outcomes: _Outcomes, method: Method, schedule: Schedule) -> Estimate:
    (own, common, layout), model, gaps = outcomes, method.model, outcomes.has_gaps
    features, shared = (_for_own_rows if gaps else _for_common_rows)(common, model)
    q, sheet = len(features.columns), Sheet(features, layout, model)
    size = model.real.itemsize * (24 + 8 * q + 4 * q * q * gaps)
    arguments = own.rows, own.origins, sheet, shared, model
    attempts = map_columns(_from_sums, *arguments, schedule=schedule, finish_bytes=size)
    work = Work(len(own.rows.y), bytes_per_item(own) * (q + 1), efficient_step=32, portable=True)
    refit = own._replace(rows=as_items(own.rows, sheet)), common, layout, shared.geometry, method
    fits = fallback(attempts, lambda positions: map_at(positions, _refit, work, *refit))
    return fits if gaps else fits._replace(geometry=_for_all(shared.geometry, count=work.count))


def _apart(_: Estimate, outcomes: _Outcomes, method: Method, schedule: Schedule) -> Estimate:
    """For derivatives: the solver's own rule keeps one outcome's failure from the others."""
    return map_fits(ESTIMATE, outcomes.joined(), method, schedule)


_fit_together = driver(with_derivative(_together, _apart))


class _Shared(NamedTuple):
    whitening: Whitening
    origins: Origins
    # Where all outcomes have the same rows.
    whitened: Whitened | None = None
    geometry: Geometry | None = None


@portable
def _for_common_rows(common: Data, model: Model) -> tuple[Features, _Shared]:
    rows, origin = common.rows, common.origins.x
    whitening = Whitening.of(design_of_rows(rows, model), model, keeps_ones=False)
    columns = whitening.columns(rows, model)
    whitened = whitening.on_all_rows(gram_of(columns, rows.mass()), model)
    geometry = geometry_of(whitened.design, model, origin)
    return Features.of(rows, columns, None), _Shared(whitening, common.origins, whitened, geometry)


@portable
def _for_own_rows(common: Data, model: Model) -> tuple[Features, _Shared]:
    X = common.rows.X
    safe = Rows(X, keep=has_finite_products(X.astype(model.real, copy=False)).all(axis=1))
    whitening = Whitening.of(design_of_rows(safe, model), model, keeps_ones=True)
    columns = whitening.columns(safe, model)
    # The last is no product. It marks the rows that would overflow, and are now zeros.
    pairs = namespace(X).concatenate([outer_products(columns), ~safe.keep[None]])
    return Features.of(common.rows, columns, pairs), _Shared(whitening, common.origins)


def _from_sums(column: tuple[ColumnSums, Origins], shared: _Shared, model: Model) -> Attempt:
    (sums, origins), whitened, complete = column, shared.whitened, True
    if whitened is None:
        gram, complete = symmetric(sums.pairs[:-1]), sums.pairs[-1] == 0
        tally = sums.tally or Tally.from_floats(gram[model.ones, model.ones])
        whitened = shared.whitening.on_some_rows(gram, tally, model)
    solution = whitened.solution(sums.moments, sums.shift, model)
    fit = statistics(summarise(solution, model, _joined(origins, shared.origins)))
    fit = fit if shared.geometry is None else fit._replace(geometry=None)
    return Attempt(fit, solution.converged & complete)


def _refit(
    own: Data, common: Data, layout: Layout, geometry: Geometry | None, method: Method
) -> Estimate:
    fit: Estimate = exact_fit(_Outcomes(own, common, layout).joined(), method, ESTIMATE)
    if geometry is None:
        return fit
    # The level is the fitted value at the shift, which a refit may have moved.
    slopes = solved_coef(fit)[int(method.model.intercept) :]
    level = fit.level + (geometry.shift - fit.geometry.shift) @ slopes
    return fit._replace(level=level, geometry=None)


@portable
def _for_all(geometry: Tree, *, count: int) -> Tree:
    xp = namespace(geometry)
    return jax.tree.map(lambda leaf: xp.broadcast_to(leaf, (count, *leaf.shape)), geometry)
