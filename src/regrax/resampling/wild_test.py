"""The wild bootstrap test of one coefficient, with the null imposed.

Every bootstrap t is a ratio of forms in the multipliers, so a draw costs one product with a few
sums per cluster (Roodman, MacKinnon, Nielsen and Webb, 2019). Those sums are linear in the
distance from the estimate to the null, so the test can be inverted without drawing again.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import (
    Array,
    barrier,
    blank,
    by_precision,
    divide,
    length_of,
    namespace,
    root,
    segment_sum,
    split_length,
    static,
    where,
)
from regrax.backend.control import each, scan
from regrax.fit.rows import Data
from regrax.fit.status import Status, flag
from regrax.inference.clustered import cluster_adjustments
from regrax.inference.covariance import Method
from regrax.linalg.products import products
from regrax.resampling.multipliers import leading_multipliers, signs
from regrax.resampling.p_values import extremity, p_value
from regrax.resampling.padding import padded, padded_shape
from regrax.resampling.sample import Sample, fit_and_sample
from regrax.resampling.scheme import cluster_grams
from regrax.runtime.mapping import map_chunks
from regrax.runtime.programs import compiled, portable
from regrax.runtime.work import Schedule, Work

# The interval's ends are sought from 1/8 to 2^20 standard errors out, then narrowed by halving.
_REACHES = 2.0 ** np.concatenate([np.arange(-3, 4, 0.5), np.arange(4, 21)])
_HALVINGS = 40
_MOST_SEARCHED_IN_NUMPY = 20_000


@static
class WildJob:
    term: int
    jackknife: bool
    draws: str
    count: int
    # The number of clusters whose sign patterns are all run through, or 0 for random draws.
    enumerated: int
    alternative: str

    def work(self, size: int, p: int, itemsize: int, schedule: Schedule = Schedule()) -> Work:
        return Work(self.count, (size + 4 * p) * itemsize, schedule, 64, open_ended=True)

    @property
    def drawing(self) -> "WildJob":
        """Without what compiled code does not depend on."""
        return WildJob(0, False, self.draws, 0, min(self.enumerated, 1), "")


class Forms(NamedTuple):
    """Sums per cluster. A first axis of 2 is their value at the estimate, and their slope.

    The distance to the null is in standard errors, and so equals the observed t.
    """

    numerators: Array
    scores: Array
    own: Array
    # (clusters, p): how each cluster's share of the variance responds to the coefficients.
    response: Array
    present: Array
    # Gives a bootstrap t the small-sample factor of the observed one.
    factor: Array


class WildOutcome(NamedTuple):
    estimate: Array
    se: Array
    t: Array
    p: Array
    forms: Forms
    key: Array
    status: Array


def _forms(sample: Sample, codes: Array, size: int, job: WildJob) -> Forms:
    xp, q, residuals = namespace(sample), sample.joint[:-1], sample.joint[-1]
    contrast = split_length(sample.summary.geometry.coefficient_coordinates()[job.term])[0]
    parts = [(q * (values * sample.counts)).T for values in (residuals, contrast @ q)]
    present = sample.counts
    if codes is not None:
        *parts, present = (segment_sum(part, codes, size) for part in (*parts, present))
    scores, directions, response = xp.stack(parts), contrast, parts[1]
    if job.jackknife and codes is None:
        slack, informative = sample.slack()
        response = response * where(informative, divide(1, slack), 0)[:, None]
        directions = contrast + response
    elif job.jackknife:
        grams = cluster_grams(sample, codes, size)[:, :-1, :-1]
        directions = cluster_adjustments(grams, sample.error, half=False)[0] @ contrast
        response = xp.einsum("gij,gj->gi", grams, directions)
    own = (scores * directions).sum(axis=-1)
    return Forms(scores @ contrast, scores, own, response, (present > 0).astype(q.dtype), None)


@portable
def _prepare(data: Data, null: Array, method: Method, job: WildJob) -> WildOutcome:
    fit, sample = fit_and_sample(data, method)
    xp, summary = namespace(sample), sample.summary
    codes = data.rows.labels and data.rows.labels[0]
    forms = _forms(sample, codes, method.covariance.units() if method.covariance else 0, job)

    estimate, se = fit.coef[job.term], fit.se[job.term]
    length = length_of(summary.geometry.coefficient_coordinates()[job.term])
    # One standard error, in the units of `Sample.joint`'s residuals.
    unit = divide(se * summary.scale, length * sample.residual_length)
    slopes = xp.stack([1 / unit, xp.ones_like(unit)])
    forms = forms._replace(
        numerators=forms.numerators * slopes[:, None],
        scores=forms.scores * slopes[:, None, None],
        own=forms.own * slopes[:, None],
        factor=root((forms.own[0] ** 2).sum()) / unit,
    )
    # Trouble with the other coefficients' errors is no concern of this test.
    status = fit.status & ~int(Status.UNDEFINED_F | Status.UNDEFINED_SE)
    status |= fit.status & flag(se != se, Status.UNDEFINED_SE)
    t = blank(~(se > 0), divide(estimate - null.astype(se.dtype), se))
    return WildOutcome(estimate, se, t, None, forms, None, status)


class _Draws(NamedTuple):
    """The numerator and the squared denominator of each t, as polynomials in the distance."""

    numerator: list[Array]
    variance: list[Array]
    # +1 or -1 where all multipliers are equal, so that t is that times the observed one; else 0.
    common_sign: Array

    def t(self, distance: Array, observed: Array, factor: Array) -> Array:
        numerator, variance = (
            functools.reduce(lambda total, term: total * distance + term, reversed(polynomial))
            for polynomial in (self.numerator, self.variance)
        )
        xp = namespace(variance)
        ratio = factor * numerator / xp.sqrt(xp.maximum(variance, np.finfo(variance.dtype).tiny))
        return where(self.common_sign == 0, ratio, self.common_sign * observed)


class _Columns(NamedTuple):
    """What the multipliers and their squares are multiplied by, with clusters last."""

    linear: Array
    quadratic: Array
    factor: Array


@portable
def _columns(forms: Forms, distance: Array) -> _Columns:
    """For the forms at one distance or, with None, for both of their parts."""
    xp, (numerators, scores, own, response, present, factor) = namespace(forms), forms
    if distance is not None:
        numerators, scores, own = (x[:1] + distance * x[1:] for x in (numerators, scores, own))
    feedback = scores @ (response.T @ response) - 2 * own[..., None] * response
    blocks = xp.concatenate([scores, feedback]).swapaxes(1, 2).reshape(-1, len(present))
    squares = (own[:, None] * own).reshape(-1, len(present))
    return _Columns(
        xp.concatenate([present[None], numerators, blocks]),
        xp.concatenate([present[None] * present.sum(), squares]),
        factor,
    )


def drawn_multipliers(key: Array, index: Array, job: WildJob, size: int, real: Any) -> Array:
    if job.enumerated:
        return signs(index, np.minimum(np.arange(size, dtype=np.uint32), 31), real)
    return leading_multipliers(job.draws, key, index, size, real)


def _draw(indices: Array, columns: _Columns, key: Array, job: WildJob) -> _Draws:
    linear, quadratic, _ = columns
    draw = functools.partial(drawn_multipliers, job=job, size=linear.shape[1], real=linear.dtype)
    drawn = jax.vmap(draw, (None, 0))(key, indices)
    # This product is quicker with the draws first; the barrier keeps it that way round.
    sums = barrier(drawn @ linear.T).T
    if job.draws == "rademacher":
        squares = quadratic.sum(axis=1)[:, None]
    else:
        squares = products(quadratic, drawn**2)
    parts = round((len(quadratic) - 1) ** 0.5)
    steps, feedback = sums[1 + parts :].reshape(2, parts, -1, len(indices))
    variance = [
        sum(
            squares[1 + a * parts + degree - a] + jnp.sum(steps[a] * feedback[degree - a], axis=0)
            for a in range(parts)
            if 0 <= degree - a < parts
        )
        for degree in range(2 * parts - 1)
    ]
    equal = sums[0] ** 2 >= squares[0] * (1 - by_precision(sums, double=1e-12, single=1e-6))
    return _Draws(list(sums[1 : 1 + parts]), variance, jnp.where(equal, jnp.sign(sums[0]), 0))


def _test_chunk(
    indices: Array,
    _items: None,
    columns: _Columns,
    t: Array,
    key: Array,
    job: WildJob,
) -> Array:
    return _draw(indices, columns, key, job).t(0, t, columns.factor)


def _inversion_chunk(
    indices: Array, _items: None, columns: _Columns, key: Array, job: WildJob
) -> _Draws:
    return _draw(indices, columns, key, job)


def _padded(forms: Forms, job: WildJob) -> Forms:
    size, p = forms.response.shape
    if not (shape := padded_shape(size, p, size * job.count, forms)):
        return forms
    rows = {
        name: padded(getattr(forms, name), shape[0]) for name in ("numerators", "own", "present")
    }
    tables = {name: padded(getattr(forms, name), *shape) for name in ("scores", "response")}
    return forms._replace(**rows, **tables)


def _work(forms: Forms, job: WildJob, schedule: Schedule = Schedule()) -> Work:
    size, p = forms.response.shape
    return job.work(size, p, forms.response.dtype.itemsize, schedule)


def wild_one(
    model: tuple[Data, Array], key: Array, method: Method, job: WildJob, schedule: Schedule
) -> WildOutcome:
    found = _prepare(*model, method, WildJob(job.term, job.jackknife, "", 0, 0, ""))
    forms = _padded(found.forms, job)
    shared = (_columns(forms, found.t), found.t, key, job.drawing)
    ts = map_chunks(_test_chunk, _work(forms, job, schedule), None, *shared)
    return found._replace(p=_p(ts, found.t, job), key=key)


@portable
def _p(ts: Array, t: Array, job: WildJob) -> Array:
    scores, threshold = extremity(ts, t, job.alternative)
    return p_value((scores >= threshold).sum(), t, job.count, bool(job.enumerated))


def invert(found: WildOutcome, level: Array, job: WildJob) -> Array:
    """The outermost nulls that the test does not reject."""
    forms = _padded(found.forms, job)
    shared = (_columns(forms, None), found.key, job.drawing)
    draws = map_chunks(_inversion_chunk, _work(forms, job), None, *shared)
    # NumPy searches so few draws in about 20 ms.
    search = (portable if job.count <= _MOST_SEARCHED_IN_NUMPY else compiled)(_search)
    return search(draws, found, level, job)


def _search(draws: _Draws, found: WildOutcome, level: Array, job: WildJob) -> Array:
    xp, real = namespace(draws, found, level), found.se.dtype
    # 1 - level is rounded, and must not decide a p-value that equals it.
    alpha = (1 - level) * (1 + by_precision(found.se, double=1e-12, single=1e-5))

    def accepts(distance: Array) -> Array:
        return _p(draws.t(distance, distance, found.forms.factor), distance, job) > alpha

    def reach(side: Array) -> Array:
        grid = xp.asarray(np.concatenate([-_REACHES[::-1], [0], _REACHES]), real) * side
        accepted = each(accepts, grid)
        last = len(grid) - 1 - accepted[::-1].argmax()

        def halve(ends: tuple[Array, Array], _: Array) -> tuple[tuple[Array, Array], None]:
            middle = (ends[0] + ends[1]) / 2
            inside = accepts(middle)
            return (where(inside, middle, ends[0]), where(inside, ends[1], middle)), None

        ends = (grid[last], grid[xp.minimum(last + 1, len(grid) - 1)])
        edge = scan(halve, ends, np.arange(_HALVINGS))[0][0]
        return blank(~accepted.any(), where(accepted[-1], side * np.inf, edge))

    return found.estimate - found.se * each(reach, xp.array([1, -1], real))
