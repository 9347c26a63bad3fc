"""Predictions of a fit at new points."""

import functools
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array, blank, namespace, root
from regrax.backend.placement import fetched, is_traced
from regrax.fit.statistics import Estimate
from regrax.fit.status import Status
from regrax.inference.hypotheses import Combination
from regrax.inputs import checks
from regrax.inputs.labels import Labels
from regrax.inputs.precision import Precision, as_numbers
from regrax.inputs.tables.frames import Frame, is_frame
from regrax.inputs.tables.sources import check_indexes, named_matrix, new_points
from regrax.many.predictions import predictions
from regrax.report.common import batch_title, interval_columns, rows_table, status_notes
from regrax.report.subjects import named
from regrax.report.tables import Report
from regrax.results.base import Result, around, field, tidy_frame
from regrax.runtime.batching import Batched
from regrax.runtime.programs import portable
from regrax.runtime.sharding import on_shards


class PredictionArrays(NamedTuple):
    mean: Array
    se: Array
    df: Array
    # The standard deviation of a new observation about the line: (..., 1) or (..., m).
    noise: Array
    status: Array


class Prediction(Result):
    """Fitted values at m points, with their uncertainty.

    >>> import regrax as rx
    >>> at_six = rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).prediction([6])
    >>> at_six.conf_int().round(2), at_six.pred_int().round(2)
    (array([[ 4.43, 10.1 ]]), array([[ 3.1 , 11.43]]))
    """

    mean = field("mean", "(..., m) x'b.")
    se = field("se", "(..., m) The standard error of the mean, √(x' cov x).")

    @property
    def estimable(self) -> Array:
        """(..., m) False, with a NaN `mean`, where the fit cannot predict the point."""
        return self.mean == self.mean

    def conf_int(self, level: float = 0.95) -> Array:
        """(..., m, 2) Intervals for the mean: mean ± critical t · se."""
        return around(self.mean, self.se, self._arrays.df, level)

    def pred_int(self, level: float = 0.95) -> Array:
        """(..., m, 2) Intervals for a new observation: mean ± critical t · √(se² + sigma²/w)."""
        spread = namespace(self._arrays).hypot(self.se, self._arrays.noise)
        return around(self.mean, spread, self._arrays.df, level)

    def _columns(self, level: float) -> dict[str, Array]:
        columns = {"mean": self.mean, "se": self.se}
        for name, bounds in (("conf", self.conf_int(level)), ("pred", self.pred_int(level))):
            columns |= {f"{name}_{side}": x for side, x in interval_columns(bounds).items()}
        return columns

    def summary(self, level: float = 0.95) -> Report:
        """The predictions as a readable report, or their spread if there are many."""
        title = batch_title(f"Predictions with {100 * level:g}% intervals", self.shape)
        block = rows_table("Point", self._on_host()._columns(level))
        return Report(title, [block], status_notes(self.status))

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame with one row for each model and point."""
        return tidy_frame(self.shape, {"row": range(self.mean.shape[-1])}, self._columns(level))

    def _describe(self) -> str:
        return f"mean={self.mean}, se={self.se}"


def points(labels: Labels, X: Any) -> Array:
    X, k = as_numbers("X", X), labels.n_columns
    if X.ndim < 2 and (k == 1 or X.shape == (k,)):
        X = X.reshape(-1, k)
    if X.ndim < 2 or X.shape[-1] != k:
        raise ValueError(
            f"X has shape {X.shape}, but the fit needs (..., m, {k}): its predictors, without "
            "a column for the intercept."
        )
    return X


def _predict(fit: Estimate, labels: Labels, X: Any, errors: bool) -> Combination:
    X, origin = points(labels, X), fit.geometry.origin
    checks.broadcasts("X", fit.status.shape, X.shape[:-2])
    if origin is not None and isinstance(X, np.ndarray) and not is_traced(origin):
        X = X - np.asarray(origin, np.float64)[..., None, :]
        fit = fit._replace(geometry=fit.geometry._replace(origin=None))
    batch = Batched((fit, X), [*Batched.of(fit, fit.status.ndim).ranks, 2])
    # One fit's predictions stay with their points.
    way = functools.partial(on_shards, predictions) if fit.status.ndim else predictions
    result: Combination = Precision.of((fit, X)).run(way, batch, errors=errors)

    def notes(status: Array) -> list[str]:
        lacking = np.isnan(fetched(result.estimate)) & ~np.isnan(fetched(X)).any(axis=-1)
        rows = f"row {named(range(X.shape[-2]), lacking)}"
        return status_notes(status, {Status.NOT_ESTIMABLE: rows})

    checks.warn_about(result.status, notes)
    return result


def means(fit: Estimate, labels: Labels, X: Any) -> Array:
    return _predict(fit, labels, X, errors=False).estimate


def residuals(fitted: Array, labels: Labels, y: Array, member: Array = None) -> Array:
    """`member` is each model's position among the outcomes of `labels`, if it has any."""
    if member is not None and y.shape == (fitted.shape[-1], len(labels.outcomes or ())):
        y = namespace(y, member).take(y.T, member, axis=0)
    y = _per_point("y", y, fitted.shape[-1])
    precision = Precision.of((fitted, y))
    return precision.run(_difference, y, fitted, real=precision.real)


@portable
def _difference(y: Array, fitted: Array, *, real: Any) -> Array:
    return (y - fitted).astype(real, copy=False)


def _per_point(name: str, values: Any, m: int) -> Array:
    values = named_matrix(name, values)[0]
    values = values[..., 0] if values.shape[-2:] == (m, 1) and m > 1 else values
    if values.shape[-1:] not in ((), (m,)):
        raise ValueError(f"{name} has shape {values.shape}, but X has {m} rows.")
    return values


def with_errors(fit: Estimate, labels: Labels, X: Any, weights: Any) -> Prediction:
    check_indexes({"X": X, "weights": weights})
    if isinstance(weights, str) and is_frame(X):
        weights = Frame(X).series(weights)
    mean, se, df, status = _predict(fit, labels, new_points(X, labels), errors=True)
    noise = fit.sigma[..., None]
    if weights is not None:
        weights = _per_point("weights", weights, mean.shape[-1])
        if not is_traced(weights) and not np.all(np.asarray(weights) > 0):
            raise ValueError("The weights of new observations must be positive.")
        precision = Precision.of((noise, weights))
        noise = precision.run(_weighted_noise, noise, weights, real=precision.real)
    noise = namespace(noise, mean).broadcast_to(noise, mean.shape)
    return Prediction(PredictionArrays(mean, se, df, noise, status), None)


@portable
def _weighted_noise(sigma: Array, weights: Array, *, real: Any) -> Array:
    return (sigma / blank(weights <= 0, root(weights * 1.0))).astype(real)
