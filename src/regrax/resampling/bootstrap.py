"""Running a scheme for one model: the statistic of every resample, and the jackknife."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, Tree, blank, namespace, static
from regrax.core.chunking import Work, map_chunks
from regrax.core.rows import Data
from regrax.core.solve import solve
from regrax.core.staging import Kernel, attempt, rearrangement, revisit, when
from regrax.core.statistics import Estimate, statistics, summarise
from regrax.core.status import UNFINISHED, Status, flag
from regrax.inference.clustered import Clustered
from regrax.inference.scores import fitted_of
from regrax.many.method import Method
from regrax.resampling import intervals
from regrax.resampling.pairs import LeaveOneOut, Pairs
from regrax.resampling.sample import Sample, fit_and_sample
from regrax.resampling.scheme import Groups, Resampled, Scheme
from regrax.resampling.singular import has_tame_columns, lost_directions

# The product with the rows' outer products runs at full speed from about this many resamples.
_EFFICIENT_STEP = 192


@static
class Job:
    method: Method
    scheme: Scheme
    count: int
    # A function of the fit, or None for the coefficients.
    statistic: Callable[[Estimate], Array] | None = None
    studentized: bool = False
    accelerated: bool = False

    def work(self, n: int, k: int) -> Work:
        m, covariance = k + 2, self.method.covariance
        width = self.scheme.width(n)
        if isinstance(covariance, Clustered):
            width = covariance.sizes[0] * (m * m if covariance.needs_grams else m)
        elif covariance is not None:
            width = 5 * n // 2
        size = (width + 3 * m * m) * self.method.model.real.itemsize
        return Work(self.count, size, self.method.schedule, _EFFICIENT_STEP)

    def for_kernels(self) -> "Job":
        """Without what compiled code does not depend on."""
        return replace(self, method=Method(self.method.model, self.method.covariance), count=0)


class Value(NamedTuple):
    """The statistic of one fit, flattened; `se` only if the interval is studentized."""

    value: Array
    se: Array
    status: Array


class Prepared(NamedTuple):
    sample: Sample
    plan: Tree
    tables: Tree
    original: Value
    estimate: Array

    @property
    def status(self) -> Array:
        return self.original.status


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
    value = fit.coef if job.statistic is None else job.statistic(fit)
    return jnp.asarray(value).astype(fit.coef.dtype)


def _value(fit: Estimate, job: Job, status: Array) -> Value:
    return Value(_evaluate(fit, job).ravel(), fit.se if job.studentized else None, status)


@Kernel
def _prepare(data: Data, groups: Groups, job: Job, *, refine: bool) -> Prepared:
    fit, sample = fit_and_sample(data, job.method, refine)
    plan = job.scheme.plan(sample, groups)
    tables = job.scheme.tables(sample, plan, job.method.covariance)
    # The overall F is no concern of a bootstrap.
    status = fit.status & ~int(Status.UNDEFINED_F)
    return Prepared(sample, plan, tables, _value(fit, job, status), _evaluate(fit, job))


def _resample_chunk(
    indices: Array,
    _items: None,
    data: Data,
    prepared: Prepared,
    key: Array,
    job: Job,
    *,
    refine: bool,
) -> Value:
    sample, plan, tables, original, _ = prepared
    scheme, covariance, real = job.scheme, job.method.covariance, job.method.model.real

    def quick(index: Array) -> Value:
        refit, robust = scheme.resample(sample, plan, tables, key, index, covariance)
        return _value(statistics(refit.summary, robust), job, flag(refit.doubtful, UNFINISHED))

    def exactly_singular(index: Array) -> Value:
        refit, robust = scheme.resample(sample, plan, tables, key, index, covariance)
        unknown, sound = lost_directions(refit, sample, scheme.draws(plan, key, index, real))
        status = flag(sound, Status.FAILED_RESAMPLES) | flag(~sound, UNFINISHED)
        return _value(_without(unknown, statistics(refit.summary, robust)), job, status)

    def from_rows(index: Array) -> Value:
        resampled = scheme.written_out(data.rows, plan, key, index, covariance, real)
        assert resampled is not None
        return _fit_written_out(data, resampled, sample, job)

    values = jax.vmap(quick)(indices)
    if refine and type(scheme) is Pairs and job.statistic is None and real == np.float64:
        doubtful, no = values.status != 0, jnp.zeros((), bool)
        tame = when(doubtful.any(), lambda: has_tame_columns(data.rows, sample), no)
        values = revisit(doubtful & tame, exactly_singular, indices, values)
    if refine and scheme.can_lose_rank:
        values = revisit(values.status >= UNFINISHED, from_rows, indices, values)
    lost = jnp.any(jnp.isnan(values.value) & ~jnp.isnan(original.value), axis=1)
    return values._replace(status=values.status | flag(lost, Status.FAILED_RESAMPLES))


def _fit_written_out(data: Data, resampled: Resampled, sample: Sample, job: Job) -> Value:
    model, aliased = job.method.model, sample.summary.geometry.aliased
    rows, covariance, copies, fractional = resampled
    # A column that the full fit dropped must not stand in for one that the resample lacks.
    rows = rows._replace(X=jnp.where(aliased[int(model.intercept) :], 0, rows.X))
    solved = rows._replace(weights=rows.mass(), frequencies=None) if fractional else rows
    solution = solve(solved, model, refine=True)
    summary = summarise(solution, model, data.x_origin, data.y_origin)
    if fractional:
        log_weights = rows.frequencies @ sample.log_weights
        summary = summary._replace(nobs=sample.summary.nobs, log_weights=log_weights)
    robust = None
    if covariance is not None:
        options = {} if copies is None else {"copies": copies}
        robust, _ = covariance.robust(rows, fitted_of(solution, model), summary, **options)
    fit = statistics(summary, robust)
    each = fit.geometry.shifted(jnp.eye(len(aliased), dtype=model.real))
    unknown = ~fit.geometry.estimable(each, among=~aliased)
    lost_rank = jnp.any(fit.geometry.aliased & ~aliased)
    return _value(_without(unknown, fit), job, flag(lost_rank, Status.FAILED_RESAMPLES))


def _without(unknown: Array, fit: Estimate) -> Estimate:
    return fit._replace(
        **{name: blank(unknown, getattr(fit, name)) for name in ("coef", "se", "t")}
    )


def _prepared(data: Data, groups: Groups, job: Job, refine: bool | None) -> Prepared:
    if refine is None:
        return attempt(_prepare, data, groups, job.for_kernels())
    return _prepare(data, groups, job.for_kernels(), refine=refine)


def _resample(data: Data, prepared: Prepared, key: Array, job: Job, refine: bool | None) -> Value:
    work = job.work(*data.rows.X.shape)
    shared = (data, prepared, key, job.for_kernels())
    return map_chunks(_resample_chunk, work, None, *shared, refine=refine)


def _leave_one_out(
    data: Data, prepared: Prepared, job: Job, count: int, refine: bool | None
) -> Value:
    assert isinstance(job.scheme, Pairs)
    scheme = LeaveOneOut(job.scheme.layout)
    job = replace(job, scheme=scheme, count=count, studentized=False)
    return _resample(data, prepared, None, job, refine)


def bootstrap_one(
    model: tuple[Data, Groups], key: Array, job: Job, *, refine: bool | None
) -> Outcome:
    data, groups = model
    prepared = _prepared(data, groups, job, refine)
    values = _resample(data, prepared, key, job, refine)
    n_failed, status = _tally(values.status, prepared.status)
    acceleration = None
    if job.accelerated:
        units = prepared.plan
        left_out = _leave_one_out(data, prepared, job, len(units.counts), refine)
        n_strata = getattr(job.scheme, "n_strata", 0)
        acceleration = intervals.acceleration(
            left_out.value, units.counts, units.strata, n_strata=n_strata
        )
        status = status | _tally(left_out.status, status)[1] & UNFINISHED
    original = prepared.original
    replicates = intervals.Replicates(
        original.value, values.value, original.se, values.se, acceleration
    )
    if job.studentized or job.accelerated:
        fallback = intervals.needs_fallback(replicates) & (original.value == original.value)
        status = status | flag(fallback.any(), Status.INTERVAL_FALLBACK)
    return Outcome(prepared.estimate, replicates, n_failed, key, prepared.plan, status)


@rearrangement
def _tally(statuses: Array, status: Array) -> tuple[Array, Array]:
    n_failed = namespace(statuses).count_nonzero(statuses & int(Status.FAILED_RESAMPLES))
    unfinished = flag(statuses.max() >= UNFINISHED, UNFINISHED)
    failed = flag(n_failed > 0, Status.FAILED_RESAMPLES)
    return namespace(statuses).asarray(n_failed)[()], status | unfinished | failed


def jackknife_one(model: tuple[Data, Groups], job: Job, *, refine: bool | None) -> Jackknifed:
    data, groups = model
    prepared = _prepared(data, groups, job, refine)
    left_out = _leave_one_out(data, prepared, job, job.count, refine)
    counts = prepared.plan.counts[: job.count]
    _, status = _tally(left_out.status * (counts > 0), prepared.status)
    values = blank((counts == 0)[:, None], left_out.value)
    return Jackknifed(prepared.estimate, values, counts, status)
