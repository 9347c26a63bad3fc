"""The one input layer: whatever users pass becomes `Data`, a `Method` and `Labels`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array, Constant, Tree, leaves, namespace
from regrax.backend.placement import fetched, is_traced
from regrax.fit.absorb import Effects, Tables, effects_of
from regrax.fit.rows import Data, Model, Rows
from regrax.fit.statistics import Estimate
from regrax.fit.status import FATAL, Status
from regrax.inference.covariance import Dependence, Method
from regrax.inputs import absorbing, checks, covariances
from regrax.inputs.codes import as_labels, coded, distinct_labels, has_label, refuse_nested
from regrax.inputs.labels import MOST_PREDICTORS, Labels
from regrax.inputs.narrowing import narrowed_data, on_narrow_device
from regrax.inputs.precision import Precision, as_numbers, resolution_of
from regrax.inputs.tables.encoding import Purpose
from regrax.inputs.tables.order import require_time_order
from regrax.inputs.tables.sources import NUMERIC_COLUMNS, Source, index_of, read_source
from regrax.many.absorbed import absorb_batch
from regrax.many.models import map_fits
from regrax.many.stacked import fit_stacked
from regrax.report.common import status_notes
from regrax.report.subjects import term_subjects
from regrax.runtime.batching import Batched
from regrax.runtime.programs import portable
from regrax.runtime.sharding import on_shards
from regrax.runtime.work import Schedule

_ABOUT_TERMS = Status.ALIASED | Status.UNDEFINED_SE | Status.NEGATIVE_VARIANCE


class Problem(NamedTuple):
    data: Data
    method: Method
    schedule: Schedule
    labels: Labels
    precision: Precision
    # The other per-row labels that the call brought, checked for length, by argument name.
    extras: dict[str, Array]
    # Whether rows with missing values are left out.
    drops: bool = False
    # The sorted labels of those `extras` that came as text and are now ranks.
    levels: Mapping[str, Array] = {}
    # The data's pandas index, if they have one.
    index: Any = None  # type: ignore[assignment]
    # With absorbed factors `data` are demeaned. These are the rows as given, and what came out.
    given: Rows | None = None
    tables: Tables | None = None
    # Takes the same effects out of more columns, (n, m).
    demeaned: Callable[[Array], Array] | None = None

    @property
    def given_rows(self) -> Rows:
        return self.data.rows if self.given is None else self.given

    def effects(self, fit: Estimate) -> Effects | None:
        return self.tables and self.precision.run(portable(effects_of), fit, self.tables)

    def n_dropped(self, shape: tuple[int, ...]) -> Array:
        keep = self.given_rows.keep
        return None if keep is None else self.precision.run(_count_dropped, keep, shape=shape)

    def run(self, function: Callable[..., Tree], *args: Any, **constants: Any) -> Tree:
        """In this problem's precision, and wherever the arrays lie."""
        return self.precision.run(on_shards, function, *args, **constants)

    def precision_for(self, arrays: Tree) -> Precision:
        """For work on only some of the arrays, which is done at once if those are concrete."""
        concrete = self.precision.mode == "traced" and not is_traced(arrays)
        return self.precision._replace(mode="device") if concrete else self.precision

    def require_one_model(self, call: str) -> None:
        if shape := Batched(self.data, self.data.ranks()).shape():
            raise ValueError(
                f"{call} takes one X, (n, k), and one y, (n,), but these make a batch of shape "
                f"{shape}. Call it for each, or use jax.vmap."
            )

    def each_model(self, finish: Callable[..., Any], *shared: Any, cost: int = 1) -> Any:
        """`map_fits` over the batch, with trouble reported."""
        arguments = Constant(finish), self.data, self.method, self.schedule, *shared
        result = self.run(map_fits, *arguments, cost=cost)
        self.report(result.status)
        return result

    def report(
        self, status: Array, notes: Callable[[Array], list[str]] | None = None, only: int = -1
    ) -> None:
        """Raise if the one model, or an input that all share, is unusable; else warn.

        A result that can name what its status is about gives its `notes`.
        """
        if is_traced(status) or not np.count_nonzero(status := fetched(status) & only):
            return
        if np.all(status & int(Status.BAD_WEIGHTS)) or (status.ndim == 0 and status & FATAL):
            self._raise_bad_value()
        checks.warn_about(
            status, notes or (lambda status: status_notes(status, self.subjects(status)))
        )

    def subjects(self, status: Array) -> dict[Status, str]:
        """For results that do not hold their fit, which is made again to name the terms."""
        if not np.any(status & int(_ABOUT_TERMS)) or is_traced(self.data):
            return {}
        fit = jax.tree.map(fetched, self.run(fit_stacked, self.data, self.method, Schedule()))
        return term_subjects(self.labels.with_true_columns(fit), self.labels)

    def require_time_order(self, subject: str) -> None:
        if self.index is not None:
            groups = self.extras.get("groups", 0)
            codes = None if np.ndim(groups) != 1 else distinct_labels(groups).codes
            require_time_order(subject, self.index, codes)

    def _raise_bad_value(self) -> None:
        if is_traced(self.given_rows):
            raise ValueError("The data hold NaN or infinity, or a weight or label is invalid.")
        rows = jax.tree.map(fetched, self.given_rows)
        used = True if rows.keep is None else rows.keep
        for name, values in (("weights", rows.weights), ("frequencies", rows.frequencies)):
            if values is not None:
                valid = np.isfinite(values) & (values >= 0)
                if name == "frequencies":
                    valid &= values == np.floor(values)
                rule = "not negative" if name == "weights" else "whole and not negative"
                _refuse_first(name, values, ~valid & used, f"{name} must be finite and {rule}.")
                used = used & (values != 0)
        for j in np.flatnonzero(~np.isfinite(rows.X).all(axis=0)) if rows.X.ndim == 2 else ():
            column = f"column {j} ({self.labels.predictors[j]})"
            _refuse_first("X", rows.X[:, j], ~np.isfinite(rows.X[:, j]) & used, column=column)
        _refuse_first("y", rows.y, ~np.isfinite(rows.y) & used)


def _refuse_first(name: str, values: Array, bad: Array, rule: str = "", column: str = "") -> None:
    if not bad.any():
        return
    index = tuple(np.argwhere(bad)[0])
    value = np.broadcast_to(values, bad.shape)[index]
    place = f"row {index[-1]}" + (f", {column}" if column else "")
    if np.isnan(value):
        raise ValueError(f'{name} has NaN in {place}. Pass missing="drop" to leave such rows out.')
    raise ValueError(f"{name} has {value:g} in {place}, but {rule or 'data must be finite.'}")


@portable
def _count_dropped(keep: Array, *, shape: tuple[int, ...]) -> Array:
    return namespace(keep).broadcast_to((~keep).sum(axis=-1), shape)


def prepare(
    X: Any,
    y: Any,
    *,
    intercept: bool = True,
    weights: Any = None,
    frequencies: Any = None,
    cov: Any = "classical",
    missing: str | None = None,
    schedule: Schedule = Schedule(),
    key: Any = None,
    extras: dict[str, Any] | None = None,
    outcomes: bool = False,
    beside: Array = None,
    like: Precision | None = None,
    mask_y: bool = True,
    purpose: Purpose = Purpose(),
    absorb: absorbing.Absorb | None = None,
) -> Problem:
    """With `outcomes`, y and any weights are (..., n, m), and the outcomes join the batch.

    `beside` is another matrix of the call, which counts only towards the precision. `like` is
    the precision of earlier rows of the same model. Without `mask_y`, dropping the rows where y
    is missing is left to the caller.
    """
    given = {"weights": weights, "frequencies": frequencies}
    cov = covariances.option_of(cov)
    given |= cov.columns() | (extras or {})
    wanted = absorbing.requested(X, absorb and absorb.factors)
    if wanted and absorb is None:
        raise ValueError("This call cannot absorb factors. Write them as terms, such as + C(year).")
    if wanted:
        given |= {name: x for parts in wanted.values() for name, x in parts.items()}
        intercept, mask_y, purpose = True, True, purpose._replace(is_partial=True, absorbs=True)
    columns = {name: values for name, values in given.items() if values is not None}
    for name in columns.keys() - NUMERIC_COLUMNS:
        refuse_nested(name, columns[name])
    source = read_source(X, y, checks.boolean("intercept", intercept), columns, outcomes, purpose)
    index = None if type(X) is type(y) is np.ndarray else index_of(X, y)
    X, y, columns = _shaped(source, outcomes)
    rows = Rows(X, y, columns.pop("weights", None), columns.pop("frequencies", None))
    precision = Precision.of((rows, beside, columns if columns and is_traced(columns) else ()), key)
    if precision.on_narrow_device and like is not None and like.on_narrow_device:
        precision = like
    elif precision.on_narrow_device:
        precision = on_narrow_device(rows, beside, source.intercept, schedule.mesh)

    if missing is None:
        missing = "drop" if source.is_table else "raise"
    drops = missing != "raise" and checks.choice("missing", missing, ("raise", "drop")) == "drop"
    if drops:
        rows = rows._replace(
            keep=_complete_rows(rows if mask_y else rows._replace(y=None), columns)
        )
    data, k = narrowed_data(rows, precision.real, source.intercept), X.shape[-1]
    resolved = cov.resolve(columns, data.rows, k + source.intercept)
    if resolved.codes is not None:
        data = data._replace(rows=data.rows._replace(labels=resolved.codes))
    labels = Labels(
        k,
        source.intercept,
        source.names,
        source.response,
        resolved.description,
        rows.weights is not None,
        source.groups,
        source.encoding,
        source.outcomes,
    )
    stored = resolution_of(source.X, precision.real)
    model = Model(source.intercept, precision.real, (stored,) * k if stored else ())
    method = Method(model, resolved.covariance)
    problem = Problem(
        data, method, schedule, labels, precision, columns, drops, source.levels, index
    )
    if cov.dependence is Dependence.TIME:
        problem.require_time_order("A Newey-West covariance")
    return _absorbed(problem, wanted, absorb) if wanted and absorb else problem


def _absorbed(
    problem: Problem, wanted: dict[str, dict[str, Any]], asked: absorbing.Absorb
) -> Problem:
    (data, labels), rows = (problem.data, problem.labels), problem.data.rows
    if not (labels.n_columns or asked.adds_columns):
        raise ValueError("The model has no predictor beside its absorbed factors.")
    factors, codes = absorbing.factors_of(
        wanted, asked.n_levels, problem.extras, problem.levels, rows
    )
    drawn = problem.extras.get(asked.clusters or "")
    drawn = (
        None
        if drawn is None or is_traced(drawn)
        else coded("clusters", drawn, keep=rows.keep).codes
    )
    plan, method = absorbing.planned(factors, codes, rows, problem.method, asked, drawn)

    def absorb(data: Data) -> tuple[Data, Tables]:
        batch = Batched((data, codes), data.ranks() + [1] * len(codes))
        return problem.run(absorb_batch, batch, plan, method.model)

    def demeaned(columns: Array) -> Array:
        return absorb(Data(rows._replace(X=rows.X[:, :0], y=columns.T)))[0].rows.y.T

    within, tables = absorb(data)
    groups = labels.groups and tuple(
        x._replace(positions=tuple(j - 1 for j in x.positions)) for x in labels.groups
    )
    labels = dataclasses.replace(labels, intercept=False, groups=groups, absorbed=factors)
    return problem._replace(
        data=within, method=method, labels=labels, given=rows, tables=tables, demeaned=demeaned
    )


def _shaped(source: Source, outcomes: bool) -> tuple[Array, Array, dict[str, Array]]:
    X, y = as_numbers("X", source.X), as_numbers("y", source.y)
    if X.ndim == 0 or y.ndim == 0:
        raise ValueError("X must have shape (..., n, k) and y (..., n), but one is a scalar.")
    X = X[:, None] if X.ndim == 1 else X
    n, k = X.shape[-2:]
    if n == 0:
        raise ValueError("X has no rows (n = 0), so there is nothing to fit.")
    if k == 0 and not source.intercept:
        raise ValueError("X has no columns and intercept=False, so there is nothing to fit.")
    if k > MOST_PREDICTORS:
        raise ValueError(
            f"X has {k:,} columns, past the limit of {MOST_PREDICTORS:,}. Is it transposed? "
            "To test many columns one at a time, use ols_scan."
        )
    columns = {
        name: as_numbers(name, v) if name in NUMERIC_COLUMNS else as_labels(v)
        for name, v in source.columns.items()
    }
    if outcomes:
        X, y, columns = _outcomes_first(X, y, columns)
    else:
        y = _response(y, X)
    if columns or X.ndim > 2 or y.ndim > 1:
        _check_batch(X, {"y": y} | columns)
    return X, y, columns


def _response(y: Array, X: Array) -> Array:
    n = X.shape[-2]
    if y.ndim > 1 and y.shape[-2] == n != 1:
        if y.shape[-1] == 1:
            return y[..., 0]
        if y.shape[-1] != n:
            raise ValueError(
                f"y has shape {y.shape}, but its last axis must be the {n} rows of X. For "
                f"outcomes in columns, call ols_outcomes(X, Y), or pass y with its axes swapped."
            )
        if X.ndim == y.ndim == 2:
            raise ValueError(
                f"y is square, {y.shape}, so its outcomes could be rows or columns. For rows, "
                "pass X[None]; for columns, call ols_outcomes(X, Y)."
            )
    if y.shape[-1] != n:
        hint = " X looks transposed: pass it as (n, k)." if X.shape[-1] == y.shape[-1] else ""
        raise ValueError(f"X has {n} rows but y has {y.shape[-1]}: they must match.{hint}")
    return y


def _outcomes_first(X: Array, Y: Array, columns: dict[str, Array]) -> tuple[Array, Array, Any]:
    n = X.shape[-2]
    if Y.ndim < 2 or Y.shape[-2] != n:
        raise ValueError(f"Y must have shape (n, m) with n = {n}, one outcome a column: {Y.shape}.")

    def by_outcome(values: Array) -> Array:
        if values.ndim == Y.ndim and values.shape[-2] == n:
            return values.swapaxes(-1, -2)
        return values[..., None, :] if values.ndim > 1 else values

    X = X if X.ndim == 2 else X[..., None, :, :]
    return X, Y.swapaxes(-1, -2), {name: by_outcome(values) for name, values in columns.items()}


def _check_batch(X: Array, vectors: dict[str, Array]) -> None:
    n, batch = X.shape[-2], X.shape[:-2]
    for name, values in vectors.items():
        if values.shape[-1:] != (n,):
            raise ValueError(
                f"{name} has shape {values.shape}, but needs one value for each of the {n} rows "
                "along its last axis."
            )
        batch = checks.broadcasts(name, batch, values.shape[:-1])
    if 0 in batch:
        raise ValueError(f"The batch has shape {batch}, so there is no model to fit.")


def _complete_rows(rows: Rows, labels: dict[str, Array]) -> Array:
    """Which rows lack nothing, or None if all. Complete arrays add no batch axes to the mask."""
    keep = None
    for values in labels.values():
        if (known := has_label(values)) is not None:
            keep = known if keep is None else _both(keep, known)
    for position, values in enumerate(leaves(rows)):
        if values.dtype.kind in "biu" or not may_hold_nan(values):
            continue
        known = _known(values, by_row=position == 0)
        keep = known if keep is None else _both(keep, known)
    return keep


def may_hold_nan(values: Array) -> bool:
    with jax.core.eval_context():
        return is_traced(values) or bool(fetched(_has_nan(values)))


@portable
def _has_nan(values: Array) -> Array:
    if namespace(values) is np:
        # Data with gaps mostly show one at once.
        return values.size > 0 and (np.isnan(values[:1].max()) or np.isnan(values.max()))
    return namespace(values).isnan(values).any()


@portable
def _known(values: Array, *, by_row: bool) -> Array:
    return (values == values).all(axis=-1) if by_row else values == values


@portable
def _both(first: Array, second: Array) -> Array:
    return first & second


def schedule_of(batch_size: Any = None, mesh: Any = None, progress: Any = None) -> Schedule:
    if mesh is not None and not isinstance(mesh, jax.sharding.Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh or None, not {type(mesh).__name__}.")
    return Schedule(
        None if batch_size is None else checks.whole("batch_size", batch_size),
        mesh,
        None if progress is None else checks.boolean("progress", progress),
    )
