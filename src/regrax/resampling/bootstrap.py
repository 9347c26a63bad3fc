"""Running a scheme for one model: the statistic of every resample, and the jackknife."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, Attempt, Constant, Tree, blank, namespace, static
from regrax.fit.rows import Data
from regrax.fit.statistics import Estimate, statistics
from regrax.fit.status import Status, flag
from regrax.fit.summary import summarise
from regrax.inference.clustered import ClusterTotals
from regrax.inference.covariance import Context, Covariance, Dependence, Method
from regrax.inference.scores import Fitted, Scores
from regrax.many.models import score_sums, solve
from regrax.many.rebased import Rebased, stored_products, temporary_width
from regrax.resampling import intervals
from regrax.resampling.padding import padded, padded_data, padded_sample, padded_shape
from regrax.resampling.pairs import LeaveOneOut, Pairs
from regrax.resampling.sample import Sample, fit_and_sample
from regrax.resampling.scheme import Groups, Resample, Scheme
from regrax.resampling.singular import has_no_outliers, lost_directions
from regrax.runtime.fallback import fallback, map_at
from regrax.runtime.mapping import map_items
from regrax.runtime.programs import compiled, portable
from regrax.runtime.reducing import sum_items
from regrax.runtime.work import Schedule, Work

# The product with the rows' outer products runs at full speed from about this many resamples.
_EFFICIENT_STEP = 192


@static
class Job:
    method: Method
    scheme: Scheme
    # A function of the fit, or None for the coefficients.
    statistic: Callable[[Estimate], Array] | None = None
    studentized: bool = False
    accelerated: bool = False

    @property
    def covariance(self) -> Covariance | None:
        """That of each resample."""
        return self.method.covariance and self.scheme.covariance_within(self.method.covariance)

    @property
    def reads_rows(self) -> bool:
        """Whether that covariance is made of the rows' own scores."""
        return self.covariance is not None and self.covariance.dependence is Dependence.NONE

    def work(self, count: int, n: int, k: int, schedule: Schedule) -> Work:
        p, covariance = k + 1, self.covariance
        width = max(self.scheme.width(n, p), covariance.resample_width(n, p) if covariance else 0)
        if covariance is not None and not self.reads_rows:
            width = max(width, self.scheme.scores_width(n, p))
        own_products = temporary_width(p + 1, n) * self.reads_rows
        size = (width + own_products + 3 * (p + 1) ** 2) * self.method.model.real.itemsize
        step = 1 if temporary_width(p + 1, n) else _EFFICIENT_STEP
        return Work(count, size, schedule, step, open_ended=True)


class Value(NamedTuple):
    """The statistic of one fit, flattened; `se` only if the interval is studentized."""

    value: Array
    se: Array
    status: Array


class Prepared(NamedTuple):
    sample: Sample
    plan: Tree
    tables: Tree
    # The outer products of the basis rows, if the covariance reads the rows.
    stored: Array
    # The sample's own statistic, flattened.
    original: Array


class Outcome(NamedTuple):
    estimate: Array
    replicates: intervals.Replicates
    n_failed: Array
    key: Array
    plan: Tree
    status: Array


class Jackknifed(NamedTuple):
    estimate: Array
    values: Array
    counts: Array
    status: Array


def _evaluate(fit: Estimate, job: Job) -> Array:
    if job.statistic is None:
        return fit.coef
    return jnp.asarray(job.statistic(fit)).astype(fit.coef.dtype)


class _Original(NamedTuple):
    """The sample's own fit, and all that the resampling kernels take."""

    estimate: Array
    value: Value
    plan: Tree
    # These may be padded.
    prepared: Prepared
    job: Job


def _prepare(data: Data, groups: Groups, job: Job, count: int) -> _Original:
    fit, sample, plan = _fit_and_plan(data, groups, replace(job, statistic=None))
    estimate = fit.coef if job.statistic is None else compiled(_evaluate)(fit, job)
    # The overall F is no concern of a bootstrap.
    status = fit.status & ~int(Status.UNDEFINED_F)
    value = Value(estimate.ravel(), fit.se if job.studentized else None, status)
    prepared, (p, n) = Prepared(sample, plan, None, None, value.value), sample.joint[:-1].shape
    # In a wide model, a row's products cost as much as many draws.
    shape = padded_shape(n, p, n * count * max(1, p * p // 128), prepared)
    if shape and (longer := job.scheme.padded(plan, shape[0])):
        # A statistic sees the fit, and so must see its own number of columns.
        spare = shape[1] - p if job.statistic is None else 0
        original = padded(value.value, len(value.value) + spare, value=np.nan)
        prepared = Prepared(
            padded_sample(sample, shape[0], p + spare), longer[1], None, None, original
        )
        model, job = job.method.model, replace(job, scheme=longer[0])
        resolution = model.resolution and model.resolution + (0.0,) * spare
        job = replace(job, method=Method(replace(model, resolution=resolution), job.covariance))
    job = replace(job, accelerated=False)
    return _Original(
        estimate, value, plan, _with_tables(prepared, replace(job, statistic=None)), job
    )


@portable
def _fit_and_plan(data: Data, groups: Groups, job: Job) -> tuple[Estimate, Sample, Tree]:
    fit, sample = fit_and_sample(data, job.method, groups.clusters)
    return fit, sample, job.scheme.plan(sample, groups)


@portable
def _with_tables(prepared: Prepared, job: Job) -> Prepared:
    sample = prepared.sample
    stored = stored_products(sample.joint[:-1]) if job.reads_rows else None
    return prepared._replace(tables=job.scheme.tables(sample, prepared.plan), stored=stored)


def _estimate(resample: Resample, prepared: Prepared, job: Job) -> Estimate:
    (summary, change), covariance = (resample.refit.summary, resample.refit.change), job.covariance
    if covariance is None:
        return statistics(summary)
    joint, error = prepared.sample.joint, prepared.sample.error
    if job.reads_rows:
        basis, counts = Rebased(joint[:-1], prepared.stored, change), resample.counts
        scores = Scores(basis, resample.residuals, 1.0, counts.astype(joint.dtype), error)
        sums = covariance.sums(scores, summary)
    else:
        assert resample.clusters is not None
        sums = ClusterTotals([resample.clusters.rebased(change)])
    return covariance.estimate(sums, Context(summary, error, sum_items))


def _value(fit: Estimate, prepared: Prepared, job: Job, lost_rank: Array = False) -> Value:
    value = _evaluate(fit, job).ravel()
    # A resample may well lack a level of an absorbed factor.
    failed = (not job.method.model.hidden and lost_rank) | (
        jnp.isnan(value) & ~jnp.isnan(prepared.original)
    ).any()
    return Value(value, fit.se if job.studentized else None, flag(failed, Status.FAILED_RESAMPLES))


def _resample(index: Array, prepared: Prepared, key: Array, job: Job) -> Resample:
    return job.scheme.resample(prepared.sample, prepared.plan, prepared.tables, key, index)


def _attempt(index: Array, prepared: Prepared, key: Array, job: Job) -> Attempt:
    resample = _resample(index, prepared, key, job)
    return Attempt(
        _value(_estimate(resample, prepared, job), prepared, job), resample.refit.trusted
    )


def _singular_attempt(index: Array, prepared: Prepared, key: Array, job: Job) -> Attempt:
    """Trusted if the resample is exactly singular, as when a rare category is not drawn."""
    resample = _resample(index, prepared, key, job)
    unknown, sound = lost_directions(resample.refit, prepared.sample, resample.counts)
    fit = _without(unknown, _estimate(resample, prepared, job))
    return Attempt(_value(fit, prepared, job, True), sound)


def _from_rows(index: Array, data: Data, prepared: Prepared, key: Array, job: Job) -> Value:
    sample, model, covariance = prepared.sample, job.method.model, job.covariance
    rows, copies, fractional = job.scheme.written_out(
        data.rows, prepared.plan, key, index, model.real
    )
    # A column that the full fit dropped must not stand in for one that the resample lacks.
    aliased = sample.summary.geometry.aliased
    rows = rows._replace(X=jnp.where(aliased[int(model.intercept) :], 0, rows.X))
    solved = rows._replace(weights=rows.mass(), frequencies=None) if fractional else rows
    solution = solve(solved, model)
    summary = summarise(solution, model, data.origins)
    if fractional:
        log_weights = rows.frequencies @ sample.log_weights
        summary = summary._replace(nobs=sample.summary.nobs, log_weights=log_weights)
    if covariance is None:
        fit = statistics(summary)
    else:
        fitted = Fitted.of(solution, model)
        sums = score_sums(rows, fitted, summary, covariance)
        if copies is not None and not job.reads_rows:
            sums = ClusterTotals([sums.ways[0].per_copy(copies)])
        fit = covariance.estimate(sums, Context(summary, fitted.error, sum_items))
    geometry = summary.geometry
    each = geometry.shifted(jnp.eye(len(aliased), dtype=model.real))
    unknown = ~geometry.estimable(each, among=~aliased)
    return _value(_without(unknown, fit), prepared, job, (geometry.aliased & ~aliased).any())


def _without(unknown: Array, fit: Estimate) -> Estimate:
    unknown = unknown[-len(fit.coef) :]
    return fit._replace(
        **{name: blank(unknown, getattr(fit, name)) for name in ("coef", "se", "t")}
    )


def _values(data: Data, original: _Original, key: Array, count: int, schedule: Schedule) -> Value:
    values = _padded_values(data, original.prepared, key, original.job, count, schedule)
    cells = len(original.value.value)
    if values.value.shape[1] == cells:
        return values
    ses = None if values.se is None else values.se[:, :cells].copy()
    return Value(values.value[:, :cells].copy(), ses, values.status)


def _padded_values(
    data: Data, prepared: Prepared, key: Array, job: Job, count: int, schedule: Schedule
) -> Value:
    sample, shared = prepared.sample, (prepared, key, job)
    n, k = len(sample.counts), len(sample.summary.geometry.shift)

    def like_sample() -> Data:
        return data if data.rows.X.shape == (n, k) else padded_data(data, n, k)

    work = job.work(count, n, k, schedule)
    attempts = map_items(_attempt, work, None, *shared)
    if not job.scheme.can_lose_rank:
        return attempts.result

    row_bytes = n * sample.joint.dtype.itemsize

    def from_rows(indices: Array, data: Data) -> Value:
        refits = Work(count, 2 * (k + 1) * row_bytes, open_ended=True)
        return map_at(indices, _from_rows, refits, None, data, *shared)

    def as_singular(indices: Array, data: Data, no_outliers: Array) -> Value:
        # This looks at every row, as the jackknife's first attempt does not.
        checks = work._replace(item_bytes=max(work.item_bytes, row_bytes))
        values, sound = map_at(indices, _singular_attempt, checks, None, *shared)
        attempt = Attempt(values, sound & no_outliers)
        return fallback(attempt, lambda at: from_rows(indices[at], data))

    def with_outliers() -> tuple[Data, Array]:
        data = like_sample()
        return data, portable(has_no_outliers)(data.rows, sample)

    if job.scheme.draws_counts and job.statistic is None and job.method.model.real == np.float64:
        return fallback(attempts, as_singular, with_outliers)
    return fallback(attempts, from_rows, lambda: (like_sample(),))


def _leave_one_out(data: Data, original: _Original, count: int, schedule: Schedule) -> Value:
    job = original.job
    assert isinstance(job.scheme, Pairs)
    job = replace(job, scheme=LeaveOneOut(job.scheme.layout), studentized=False)
    return _values(data, original._replace(job=job), None, count, schedule)


def bootstrap_one(
    model: tuple[Data, Groups], key: Array, job: Job, count: Constant, schedule: Schedule
) -> Outcome:
    data, groups = model
    found = _prepare(data, groups, job, count.value)
    original, acceleration = found.value, None
    values = _values(data, found, key, count.value, schedule)
    n_failed, status = _tally(values.status, original.status)
    if job.accelerated:
        units = found.plan
        left_out = _leave_one_out(data, found, len(units.counts), schedule)
        n_strata = getattr(job.scheme, "n_strata", 0)
        acceleration = intervals.acceleration(
            left_out.value, units.counts, units.strata, n_strata=n_strata
        )
    replicates = intervals.Replicates(
        original.value, values.value, original.se, values.se, acceleration
    )
    if job.studentized or job.accelerated:
        undefined = intervals.needs_fallback(replicates) & (original.value == original.value)
        status = status | flag(undefined.any(), Status.INTERVAL_FALLBACK)
    return Outcome(found.estimate, replicates, n_failed, key, found.plan, status)


@portable
def _tally(statuses: Array, status: Array) -> tuple[Array, Array]:
    xp = namespace(statuses)
    n_failed = xp.asarray(xp.count_nonzero(statuses))[()]
    return n_failed, status | flag(n_failed > 0, Status.FAILED_RESAMPLES)


def jackknife_one(
    model: tuple[Data, Groups], job: Job, count: Constant, schedule: Schedule
) -> Jackknifed:
    data, groups = model
    found = _prepare(data, groups, job, count.value)
    left_out = _leave_one_out(data, found, count.value, schedule)
    counts = found.plan.counts[: count.value]
    _, status = _tally(left_out.status * (counts > 0), found.value.status)
    values = blank((counts == 0)[:, None], left_out.value)
    return Jackknifed(found.estimate, values, counts, status)
