"""`Bootstrap` and `Jackknife`: the results of resampling a fit."""

import functools
from typing import Any

import jax
import numpy as np

from regrax.backend.arrays import Array, blank, divide, namespace, split_length, static
from regrax.backend.placement import fetched
from regrax.fit.status import Status
from regrax.inputs import checks
from regrax.inputs.labels import Labels
from regrax.inputs.precision import computed
from regrax.report.common import batch_title, columns_table, interval_columns, status_notes
from regrax.report.subjects import named
from regrax.report.tables import Report
from regrax.resampling import intervals
from regrax.resampling.scheme import Scheme
from regrax.results.base import Result, cell_names, field, read_only, tidy_frame
from regrax.runtime.programs import compiled, portable


@static
class Resampling:
    fit: Labels
    scheme: Scheme
    description: str
    interval: str | None
    # The statistic's name, or None for the coefficients.
    statistic: str | None


class _Resampled(Result):
    labels: Resampling

    estimate = field("estimate", "(..., *s) The statistic of the whole sample.")

    @property
    def names(self) -> tuple[str, ...]:
        """One name for each value of the statistic."""
        if self.labels.statistic is None:
            return self.labels.fit.terms
        return tuple(cell_names(self.labels.statistic, self.estimate.shape[len(self.shape) :]))

    def _by_value(self, cells: Array, *trailing: int) -> Array:
        return cells.reshape((*self.estimate.shape, *trailing))[()]

    def _by_resample(self, values: Array) -> Array:
        shape = (*values.shape[:-1], *self.estimate.shape[len(self.shape) :])
        return read_only(values.reshape(shape))

    def _notes(self, status: Array, subjects: dict[Status, str] | None = None) -> list[str]:
        return status_notes(status, (subjects or {}) | self._on_host()._subjects())

    def _subjects(self) -> dict[Status, str]:
        raise NotImplementedError

    def _lost(self, values: Array, counted: Array = True) -> dict[Status, str]:
        lost = (np.isnan(values) & counted).any(axis=-2)
        known = ~np.isnan(self.estimate).reshape(lost.shape)
        return {Status.FAILED_RESAMPLES: named(self.names, lost & known)}

    def _flat(self, columns: dict[str, Array]) -> dict[str, Array]:
        return {name: np.reshape(x, (*self.shape, -1)) for name, x in columns.items()}

    def _describe(self) -> str:
        return f"estimate={self.estimate}, se={self.se}"  # type: ignore[attr-defined]


class Bootstrap(_Resampled):
    """The result of `bootstrap`. The statistic has shape s, which is (p,) for the coefficients.

    A value that a resample could not estimate is NaN in `samples`, and is left out of the rest.
    """

    n_failed = field("n_failed", "(...) Resamples that lost rank, or whose statistic is NaN.")

    @property
    def samples(self) -> Array:
        """(..., n_resamples, *s) The statistic of each resample."""
        return self._by_resample(self._arrays.replicates.values)

    @property
    def n_resamples(self) -> int:
        """How many resamples were drawn."""
        return int(self._arrays.replicates.values.shape[-2])

    @property
    def interval(self) -> str:
        """The kind of interval that `conf_int` gives by default."""
        return str(self.labels.interval)

    @property
    def se(self) -> Array:
        """(..., *s) The standard deviation of the samples."""
        return self._by_value(computed(intervals.moments, self._arrays.replicates).se)

    @property
    def bias(self) -> Array:
        """(..., *s) The mean of the samples, less the estimate."""
        return self._by_value(computed(intervals.moments, self._arrays.replicates).bias)

    @property
    def block_length(self) -> Array:
        """(...) The (mean) length of the blocks, or None for other schemes."""
        return self._arrays.plan if hasattr(self.labels.scheme, "length") else None

    def conf_int(
        self, level: float = 0.95, *, interval: str | None = None, simultaneous: bool = False
    ) -> Array:
        """(..., *s, 2) Confidence intervals.

        Args:
            level: The chance that an interval covers.
            interval: "percentile", "basic" or "normal", in place of the call's own kind.
            simultaneous: Give a sup-t band, in which all the intervals cover together:
                estimate ± se times the `level` quantile of each resample's largest |t|.
        """
        return self._by_value(self._interval(level, interval, simultaneous).bounds, 2)

    def mc_error(
        self, level: float = 0.95, *, interval: str | None = None, simultaneous: bool = False
    ) -> Array:
        """(..., *s, 2) By how much each end of `conf_int` varies between keys: one deviation."""
        return self._by_value(self._interval(level, interval, simultaneous).mc_error, 2)

    def _subjects(self) -> dict[Status, str]:
        replicates = self._arrays.replicates
        found = self._lost(replicates.values)
        if self.interval in ("bca", "studentized"):
            undefined = intervals.needs_fallback(replicates) & ~np.isnan(replicates.estimate)
            found[Status.INTERVAL_FALLBACK] = named(self.names, undefined)
        return found

    def _notes(self, status: Array, subjects: dict[Status, str] | None = None) -> list[str]:
        failed, total = int(np.sum(fetched(self.n_failed))), self.n_resamples * np.size(status)
        count = [f"{failed:,} of {total:,} resamples failed."] * bool(failed)
        return super()._notes(status, subjects) + count

    def _interval(self, level: float, interval: str | None, band: bool) -> intervals.Interval:
        level, kind = checks.checked_level(level), self.interval
        if interval is not None and checks.choice("interval", interval, intervals.KINDS) != kind:
            kind = interval.lower()
            posterior = self.labels.description == "bayesian"
            if kind in ("bca", "studentized") or (posterior and kind == "basic"):
                raise ValueError(f"A {kind} interval has to be asked for in the call to bootstrap.")
        if checks.boolean("simultaneous", band):
            studentized = kind == "studentized"
            return computed(intervals.band, self._arrays.replicates, level, studentized=studentized)
        return computed(intervals.interval, self._arrays.replicates, level, kind=kind)

    def draws(self, index: Any) -> Array:
        """(..., *index.shape, n) The random draws behind resamples, made again from the key.

        Pairs give the times that each row was drawn, and Bayesian resamples each row's weight.
        Wild ones give each row's multiplier, residual ones the row whose residual it received,
        and blocks the rows in the order drawn. With `frequencies`, wild and residual draws are
        those of the expanded rows.
        """
        if not isinstance(index, jax.core.Tracer):
            index = np.asarray(index)
            if index.dtype.kind not in "iu" or np.any((index < 0) | (index >= self.n_resamples)):
                raise IndexError(f"index must hold whole numbers from 0 to {self.n_resamples - 1}.")
        arrays, depth = self._arrays, len(self.shape)
        arguments = (arrays.plan, arrays.key, index.astype(np.uint32), arrays.estimate)
        return computed(_draws, *arguments, scheme=self.labels.scheme, depth=depth)

    def _columns(self, level: float, shown: float | None) -> dict[str, Array]:
        host = self._on_host()
        found = host._interval(level, None, False)
        columns = {"estimate": host.estimate, "bias": host.bias, "se": host.se}
        errors = interval_columns(found.mc_error)
        columns |= interval_columns(found.bounds, shown)
        return self._flat(columns | {f"mc_error_{side}": x for side, x in errors.items()})

    def summary(self, level: float = 0.95) -> Report:
        """The estimates and their intervals as a readable report."""
        labels = self.labels
        interval = "BCa" if self.interval == "bca" else self.interval
        if interval == "studentized":
            interval += f" ({labels.fit.covariance})"
        notes = [
            f"Scheme: {labels.description}. Resamples: {self.n_resamples:,}. Interval: {interval}."
        ]
        columns = self._columns(level, level)
        errors = np.maximum(columns.pop("mc_error_low"), columns.pop("mc_error_high"))
        block = columns_table("", self.names, columns | {"MC error": errors})
        title = batch_title(f"Bootstrap of the fit of {labels.fit.response}", self.shape)
        return Report(title, [block], notes + self._notes(self.status))

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame with one row for each model and value."""
        return tidy_frame(self.shape, {"term": self.names}, self._columns(level, None))


@compiled
def _draws(
    plan: Any, key: Array, index: Array, like: Array, *, scheme: Scheme, depth: int
) -> Array:
    def one_model(plan: Any, key: Array) -> Array:
        drawn = jax.vmap(functools.partial(scheme.draws, plan, key, real=like.dtype))(index.ravel())
        return drawn.reshape(*index.shape, drawn.shape[-1])

    each = one_model
    for _ in range(depth):
        each = jax.vmap(each)
    return each(plan, key)


class Jackknife(_Resampled):
    """The result of `jackknife`, over G rows or clusters. The statistic has shape s."""

    @property
    def samples(self) -> Array:
        """(..., G, *s) The statistic without each row, or each cluster in sorted label order."""
        return self._by_resample(self._arrays.values)

    @property
    def se(self) -> Array:
        """(..., *s) √((G - 1)/G Σ (sample - mean of the samples)²)."""
        return self._by_value(self._moments[1])

    @property
    def bias(self) -> Array:
        """(..., *s) (G - 1) (mean of the samples - estimate)."""
        return self._by_value(self._moments[0])

    def _subjects(self) -> dict[Status, str]:
        return self._lost(self._arrays.values, self._arrays.counts[..., None] > 0)

    @property
    def _moments(self) -> tuple[Array, Array]:
        return computed(_jackknife_moments, self.estimate, self._arrays.values, self._arrays.counts)

    def _columns(self) -> dict[str, Array]:
        return self._flat({"estimate": self.estimate, "bias": self.bias, "se": self.se})

    def summary(self) -> Report:
        """The estimates, their bias and their standard errors as a readable report."""
        block = columns_table("", self.names, self._on_host()._columns())
        title = batch_title(f"Jackknife of the fit of {self.labels.fit.response}", self.shape)
        return Report(title, [block], self._notes(self.status))

    def to_frame(self) -> Any:
        """A pandas frame with one row for each model and value."""
        return tidy_frame(self.shape, {"term": self.names}, self._columns())


@portable
def _jackknife_moments(estimate: Array, values: Array, counts: Array) -> tuple[Array, Array]:
    xp, counts = namespace(values), counts[..., None, :]
    errors = values.swapaxes(-1, -2) - estimate.reshape(*values.shape[:-2], -1, 1)
    errors, total = xp.where(counts > 0, errors, 0), counts.sum(axis=-1)
    mean = divide((counts * errors).sum(axis=-1), total)
    spread = split_length(xp.sqrt(counts) * (errors - mean[..., None]))[1]
    few = total < 2
    return blank(few, (total - 1) * mean), blank(few, spread * xp.sqrt(divide(total - 1, total)))
