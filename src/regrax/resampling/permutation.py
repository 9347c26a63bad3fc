"""The Freedman-Lane permutation test of one coefficient, for many outcomes at once.

Permuting the basis of the design, rather than the residuals of every outcome, makes a batch of
permutations one matrix product.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.core import random
from regrax.core.arrays import Array, divide, namespace, root, split_length, static
from regrax.core.chunking import Schedule, Work, map_chunks, runs_on_cpu
from regrax.core.design import Design
from regrax.core.rows import Data, products
from regrax.core.solve import solve
from regrax.core.staging import Kernel, attempt, rearrangement
from regrax.core.statistics import geometry_of, statistics, summarise
from regrax.core.status import UNFINISHED, flag
from regrax.inference.scores import fitted_of
from regrax.many.method import Method
from regrax.resampling.multipliers import multipliers
from regrax.resampling.tails import extremity, p_value

REARRANGEMENTS = ("permute", "flip", "both")

# A product is this many permuted columns by this many outcomes.
_CPU_TILE = (256, 512)
_ACCELERATOR_TILE = (2048, 8192)
# Each group of permutations returns a count for every outcome.
_MOST_COUNTS = 1 << 24
_MOST_BASIS_ENTRIES = 1 << 22
_ROWS_FOR_ONE_WORD = 1024


@static
class PermutationJob:
    term: int
    count: int
    draws: str
    alternative: str
    schedule: Schedule = Schedule()


class PermutationOutcome(NamedTuple):
    """(outcomes,) each."""

    estimate: Array
    t: Array
    p: Array
    p_fwer: Array
    status: Array


class _Outcomes(NamedTuple):
    estimate: Array
    t: Array
    # Unit residuals of y on the covariates alone, and their correlation with the tested column.
    residuals: Array
    correlation: Array
    status: Array


class _Columns(NamedTuple):
    design: Design
    # An orthonormal basis: first the tested column less its covariates, then the covariates.
    basis: Array
    blocks: Array
    status: Array


@Kernel
def _design(
    data: Data, blocks: Array, method: Method, job: PermutationJob, *, refine: bool
) -> _Columns:
    rows, model = data.rows, method.model
    design = solve(rows, model, refine=refine).design
    p = rows.X.shape[1] + model.intercept
    transform = design.basis(model)[:p, :p]
    counts = rows.counts(model.real)
    weights = counts if rows.weights is None else jnp.where(counts > 0, rows.weights, 0)
    q = transform.T @ rows.columns(design.shift, model.intercept) * root(weights)

    row = geometry_of(design, model, data.x_origin).coefficient_coordinates()[job.term]
    # A reflection takes the term's direction to its own axis, and leaves earlier axes alone.
    contrast = split_length(row)[0]
    mirror = split_length(contrast.at[job.term].add(jnp.where(contrast[job.term] < 0, -1, 1)))[0]
    reflected = q - 2 * mirror[:, None] * (mirror @ q)
    covariates = [j for j in range(p) if j != job.term]
    if model.intercept and job.draws == "permute" and rows.weights is None:
        # Permuted residuals still sum to 0, so the constant explains none of them.
        covariates.remove(0)
    basis = jnp.concatenate([(contrast @ q)[None], reflected[np.array(covariates, int)]])
    if blocks is not None or rows.keep is not None or rows.weights is not None:
        blocks = jnp.where(counts > 0, 0 if blocks is None else blocks, -1).astype(np.int32)
    return _Columns(design, basis, blocks, flag(~design.settled, UNFINISHED))


def _outcome_chunk(
    _positions: Array,
    responses: tuple[Array, Array],
    data: Data,
    columns: _Columns,
    method: Method,
    job: PermutationJob,
    *,
    refine: bool,
) -> _Outcomes:
    def one(y: Array, origin: Array) -> _Outcomes:
        rows = data.rows._replace(y=y)
        solution = solve(rows, method.model, columns.design, refine=refine)
        fit = statistics(summarise(solution, method.model, data.x_origin, origin))
        fitted = fitted_of(solution, method.model)
        scores, t = fitted.scores(rows), fit.t[job.term]
        errors = divide(
            scores.residuals * root(scores.weights * scores.counts), fit.sigma * fitted.y_scale
        )
        length = jnp.hypot(t, root(fit.df_resid.astype(t.dtype)))
        residuals = jnp.where(jnp.isnan(t), 0, (errors + t * columns.basis[0]) / length)
        return _Outcomes(fit.coef[job.term], t, residuals, t / length, fit.status)

    return jax.vmap(one)(*responses)


def _shuffled(basis: Array, blocks: Array, key: Array, index: Array, draws: str) -> Array:
    """The (columns, n) basis with its rows shuffled within blocks."""
    rows = jnp.arange(basis.shape[1], dtype=np.uint32)
    if draws != "flip":
        # One word would often tie among many rows, and ties keep their order.
        lots = random.threefry(key, index, rows)[: 1 if len(rows) <= _ROWS_FOR_ONE_WORD else 2]
        keys = lots if blocks is None else (blocks, *lots)
        order = lax.sort((*keys, rows), num_keys=len(keys))[-1]
        basis = basis[:, order if blocks is None else order[jnp.argsort(jnp.argsort(blocks))]]
    return basis


@static
class _Tiling:
    permutations: int
    batches: int
    # Whether signs flip by block rather than by row.
    by_block: bool


def _permutation_chunk(
    groups: Array,
    _items: None,
    columns: _Columns,
    outcomes: tuple[Array, Array],
    key: Array,
    job: PermutationJob,
    tiling: _Tiling,
    *,
    refine: bool,
) -> tuple[Array, Array]:
    """For each group of permutations: their largest scores, and each outcome's count."""
    basis, blocks = columns.basis, columns.blocks
    units = blocks if tiling.by_block else jnp.arange(basis.shape[1])

    def drawn(index: Array) -> Array:
        shuffled = _shuffled(basis, blocks, key, index, job.draws)
        if job.draws == "permute":
            return shuffled
        stream = units.astype(np.uint32)
        return shuffled * multipliers("rademacher", ~key, index, stream, basis.dtype)

    def batch(counts: Array, indices: Array) -> tuple[Array, Array]:
        stacked = jax.vmap(drawn, out_axes=1)(indices).reshape(-1, basis.shape[1])
        wanted = (indices < job.count)[:, None]

        def tile(largest: Array, part: tuple[Array, Array]) -> tuple[Array, Array]:
            tested, *explained = products(stacked, part[0]).reshape(len(basis), len(indices), -1)
            left = jnp.maximum(1 - sum(x * x for x in explained), np.finfo(basis.dtype).eps)
            scores, threshold = extremity(tested / jnp.sqrt(left), part[1], job.alternative)
            scores = jnp.where(jnp.isnan(threshold), -1, scores)
            reached = jnp.sum((scores >= threshold) & wanted, axis=0, dtype=np.int32)
            return jnp.maximum(largest, scores.max(axis=1)), reached

        largest, reached = lax.scan(tile, jnp.full(len(indices), -1, basis.dtype), outcomes)
        return counts + reached, largest

    def group(number: Array) -> tuple[Array, Array]:
        span = tiling.batches * tiling.permutations
        indices = number * np.uint32(span) + jnp.arange(span, dtype=np.uint32)
        nothing = jnp.zeros(outcomes[1].shape, np.int32)
        counts, largest = lax.scan(batch, nothing, indices.reshape(tiling.batches, -1))
        return largest.ravel(), counts.ravel()

    return lax.map(group, groups)


@rearrangement
def _tiled(outcomes: _Outcomes, *, width: int) -> tuple[Array, Array]:
    xp, (m, n) = namespace(outcomes), outcomes.residuals.shape
    residuals = xp.pad(outcomes.residuals, ((0, -m % width), (0, 0))).reshape(-1, width, n)
    correlation = xp.pad(outcomes.correlation, (0, -m % width), constant_values=math.nan)
    return residuals, correlation.reshape(-1, width)


def permute_one(
    model: tuple[Data, tuple[Array, Array], Array],
    key: Array,
    method: Method,
    job: PermutationJob,
    *,
    refine: bool | None,
) -> PermutationOutcome:
    data, responses, blocks = model
    arguments = (data, blocks, method, replace(job, count=0, schedule=Schedule()))
    columns = attempt(_design, *arguments) if refine is None else _design(*arguments, refine=refine)
    (m, n), itemsize = responses[0].shape, method.model.real.itemsize
    work = Work(m, n * itemsize, efficient_step=4 * len(columns.basis))
    outcomes = map_chunks(
        _outcome_chunk, work, responses, data, columns, *arguments[2:], refine=refine
    )

    height, width = _CPU_TILE if runs_on_cpu(responses) else _ACCELERATOR_TILE
    width = -(-m // -(-m // width))
    affordable = _MOST_BASIS_ENTRIES // columns.basis.size
    together = job.schedule.batch_size or max(1, min(height // len(columns.basis), affordable))
    together = min(together, job.count)
    batches = -(-job.count * m // (together * _MOST_COUNTS))
    tiling = _Tiling(together, batches, blocks is not None)
    groups = -(-job.count // (together * batches))
    size = together * len(columns.basis) * (n + width) * itemsize
    work = Work(groups, size, replace(job.schedule, batch_size=None))
    shared = (
        columns,
        _tiled(outcomes, width=width),
        key,
        replace(job, schedule=Schedule()),
        tiling,
    )
    largest, counts = map_chunks(_permutation_chunk, work, None, *shared, refine=False)
    return _conclude(outcomes._replace(residuals=None), largest, counts, job)


@rearrangement
def _conclude(
    outcomes: _Outcomes, largest: Array, counts: Array, job: PermutationJob
) -> PermutationOutcome:
    xp, t = namespace(outcomes, largest), outcomes.t
    threshold = extremity(t, outcomes.correlation, job.alternative)[1]
    below = xp.searchsorted(xp.sort(largest.ravel()[: job.count]), threshold)
    p = p_value(counts.sum(axis=0)[: len(t)], t, job.count)
    return PermutationOutcome(
        outcomes.estimate, t, p, p_value(job.count - below, t, job.count), outcomes.status
    )
