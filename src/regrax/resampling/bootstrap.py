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
from regrax.resampling.pairs import LeaveOneOut, Pairs
from regrax.resampling.sample import Sample, fit_and_sample
from regrax.resampling.scheme import Groups, Resample, Scheme
from regrax.resampling.singular import has_no_outliers, lost_directions
from regrax.runtime.fallback import fallback, map_at
from regrax.runtime.mapping import map_items
from regrax.runtime.programs import compiled, portable
from regrax.runtime.reducing import sum_items
from regrax.runtime.work import Schedule, Work, bytes_per_item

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
        own_products = temporary_width(p + 1, n) * self.reads_rows
        size = (width + own_products + 3 * (p + 1) ** 2) * self.method.model.real.itemsize
        return Work(count, size, schedule, 1 if temporary_width(p + 1, n) else _EFFICIENT_STEP)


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
    original: Value
    estimate: Array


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


def _prepare(data: Data, groups: Groups, job: Job) -> Prepared:
    fit, sample, plan, tables, stored = _fit_and_tables(data, groups, replace(job, statistic=None))
    estimate = fit.coef if job.statistic is None else compiled(_evaluate)(fit, job)
    # The overall F is no concern of a bootstrap.
    status = fit.status & ~int(Status.UNDEFINED_F)
    original = Value(estimate.ravel(), fit.se if job.studentized else None, status)
    return Prepared(sample, plan, tables, stored, original, estimate)


@portable
def _fit_and_tables(data: Data, groups: Groups, job: Job) -> tuple[Tree, ...]:
    fit, sample = fit_and_sample(data, job.method, groups.clusters)
    plan = job.scheme.plan(sample, groups)
    stored = stored_products(sample.joint[:-1]) if job.reads_rows else None
    return fit, sample, plan, job.scheme.tables(sample, plan), stored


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
    failed = lost_rank | (jnp.isnan(value) & ~jnp.isnan(prepared.original.value)).any()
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
    each = fit.geometry.shifted(jnp.eye(len(aliased), dtype=model.real))
    unknown = ~fit.geometry.estimable(each, among=~aliased)
    return _value(_without(unknown, fit), prepared, job, (fit.geometry.aliased & ~aliased).any())


def _without(unknown: Array, fit: Estimate) -> Estimate:
    return fit._replace(
        **{name: blank(unknown, getattr(fit, name)) for name in ("coef", "se", "t")}
    )


def _values(
    data: Data, prepared: Prepared, key: Array, job: Job, count: int, schedule: Schedule
) -> Value:
    (n, k), shared = data.rows.X.shape, (prepared, key, job)
    work = job.work(count, n, k, schedule)
    attempts = map_items(_attempt, work, None, *shared)
    if not job.scheme.can_lose_rank:
        return attempts.result

    def as_singular(indices: Array, no_outliers: Array) -> Attempt:
        values, sound = map_at(indices, _singular_attempt, work, None, *shared)
        return Attempt(values, sound & no_outliers)

    if job.scheme.draws_counts and job.statistic is None and job.method.model.real == np.float64:
        attempts = fallback(
            Attempt(attempts, attempts.trusted),
            as_singular,
            lambda: (portable(has_no_outliers)(data.rows, prepared.sample),),
        )
    refits = Work(count, 2 * n * bytes_per_item(data.rows))
    return fallback(attempts, lambda at: map_at(at, _from_rows, refits, None, data, *shared))


def _leave_one_out(
    data: Data, prepared: Prepared, job: Job, count: int, schedule: Schedule
) -> Value:
    assert isinstance(job.scheme, Pairs)
    job = replace(job, scheme=LeaveOneOut(job.scheme.layout), studentized=False)
    return _values(data, prepared, None, job, count, schedule)


def bootstrap_one(
    model: tuple[Data, Groups], key: Array, job: Job, count: Constant, schedule: Schedule
) -> Outcome:
    data, groups = model
    prepared = _prepare(data, groups, job)
    original, acceleration = prepared.original, None
    values = _values(data, prepared, key, job, count.value, schedule)
    n_failed, status = _tally(values.status, original.status)
    if job.accelerated:
        units = prepared.plan
        left_out = _leave_one_out(data, prepared, job, len(units.counts), schedule)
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
    return Outcome(prepared.estimate, replicates, n_failed, key, prepared.plan, status)


@portable
def _tally(statuses: Array, status: Array) -> tuple[Array, Array]:
    xp = namespace(statuses)
    n_failed = xp.asarray(xp.count_nonzero(statuses))[()]
    return n_failed, status | flag(n_failed > 0, Status.FAILED_RESAMPLES)


def jackknife_one(
    model: tuple[Data, Groups], job: Job, count: Constant, schedule: Schedule
) -> Jackknifed:
    data, groups = model
    prepared = _prepare(data, groups, job)
    left_out = _leave_one_out(data, prepared, job, count.value, schedule)
    counts = prepared.plan.counts[: count.value]
    _, status = _tally(left_out.status * (counts > 0), prepared.original.status)
    values = blank((counts == 0)[:, None], left_out.value)
    return Jackknifed(prepared.estimate, values, counts, status)
