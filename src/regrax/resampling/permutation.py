"""The Freedman-Lane permutation test of one coefficient, for many outcomes at once.

Permuting the basis of the design, rather than the residuals of every outcome, makes a batch of
permutations one matrix product.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import (
    Array,
    Constant,
    divide,
    namespace,
    root,
    split_length,
    static,
    where,
)
from regrax.backend.control import scan
from regrax.backend.profile import profile_of
from regrax.fit.rows import Data, Model
from regrax.fit.solve import Solution
from regrax.fit.summary import geometry_of
from regrax.inference.covariance import Method
from regrax.inference.scores import Fitted
from regrax.linalg.products import products
from regrax.many.models import conclude, design_of_rows, map_fits
from regrax.resampling import random
from regrax.resampling.multipliers import multipliers
from regrax.resampling.p_values import extremity, p_value
from regrax.resampling.padding import padded, padded_shape
from regrax.runtime.mapping import map_chunks
from regrax.runtime.programs import portable
from regrax.runtime.work import Schedule, Work, bucket

REARRANGEMENTS = ("permute", "flip", "both")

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
    # An orthonormal basis: first the tested column less its covariates, then the covariates.
    basis: Array
    blocks: Array


@portable
def _columns(data: Data, blocks: Array, model: Model, job: PermutationJob) -> _Columns:
    xp, rows = namespace(data), data.rows
    design, p = design_of_rows(rows, model), rows.X.shape[1] + model.intercept
    transform = design.basis(model)[:p, :p]
    counts = rows.counts(model.real)
    weights = counts if rows.weights is None else where(counts > 0, rows.weights, 0)
    q = transform.T @ rows.columns(design.shift, model.intercept) * root(weights)

    row = geometry_of(design, model, data.origins.x).coefficient_coordinates()[job.term]
    # A reflection takes the term's direction to its own axis, and leaves earlier axes alone.
    contrast = split_length(row)[0]
    axis = xp.eye(p, dtype=model.real)[job.term]
    mirror = split_length(contrast + where(contrast[job.term] < 0, -axis, axis))[0]
    reflected = q - 2 * mirror[:, None] * (mirror @ q)
    covariates = [j for j in range(p) if j != job.term % p]
    if model.intercept and job.draws == "permute" and rows.weights is None:
        # Permuted residuals still sum to 0, so the constant explains none of them.
        covariates.remove(0)
    basis = xp.concatenate([(contrast @ q)[None], reflected[np.array(covariates, int)]])
    if blocks is not None or rows.keep is not None or rows.weights is not None:
        blocks = where(counts > 0, 0 if blocks is None else blocks, -1).astype(np.int32)
    return _Columns(basis, blocks)


def _outcome(
    data: Data, solution: Solution, method: Method, tested: Array, term: Constant
) -> _Outcomes:
    fit, fitted = conclude(data, solution, method), Fitted.of(solution, method.model)
    scores, t = fitted.scores(data.rows), fit.t[term.value]
    weighted = scores.residuals * root(scores.weights * scores.counts)
    errors = divide(weighted, fit.sigma * fitted.scaling.y_scale)
    length = namespace(t).hypot(t, root(fit.df_resid.astype(t.dtype)))
    residuals = where(t != t, 0, (errors + t * tested) / length)
    return _Outcomes(fit.coef[term.value], t, residuals, t / length, fit.status)


def _shuffled(basis: Array, blocks: Array, key: Array, index: Array, words: int) -> Array:
    """The (columns, n) basis with its rows shuffled within blocks."""
    rows = jnp.arange(basis.shape[1], dtype=np.uint32)
    lots = random.threefry(key, index, rows)[:words]
    keys = lots if blocks is None else (blocks, *lots)
    order = lax.sort((*keys, rows), num_keys=len(keys))[-1]
    return basis[:, order if blocks is None else order[jnp.argsort(jnp.argsort(blocks))]]


@static
class _Tiling:
    permutations: int
    batches: int
    # Whether signs flip by block rather than by row.
    by_block: bool
    # Random words that rows are sorted by. One would often tie among many rows.
    words: int


def _permutation_chunk(
    groups: Array,
    _items: None,
    columns: _Columns,
    outcomes: tuple[Array, Array],
    key: Array,
    count: Array,
    job: PermutationJob,
    tiling: _Tiling,
) -> tuple[Array, Array]:
    """For each group of permutations: their largest scores, and each outcome's count."""
    basis, blocks = columns.basis, columns.blocks
    units = blocks if tiling.by_block else jnp.arange(basis.shape[1])

    def drawn(index: Array) -> Array:
        shuffled = (
            basis if job.draws == "flip" else _shuffled(basis, blocks, key, index, tiling.words)
        )
        if job.draws == "permute":
            return shuffled
        stream = units.astype(np.uint32)
        return shuffled * multipliers("rademacher", ~key, index, stream, basis.dtype)

    def batch(counts: Array, indices: Array) -> tuple[Array, Array]:
        stacked = jax.vmap(drawn, out_axes=1)(indices).reshape(-1, basis.shape[1])
        wanted = (indices < count)[:, None]

        def tile(largest: Array, part: tuple[Array, Array]) -> tuple[Array, Array]:
            tested, *explained = products(stacked, part[0]).reshape(len(basis), len(indices), -1)
            left = jnp.maximum(1 - sum(x * x for x in explained), np.finfo(basis.dtype).eps)
            scores, threshold = extremity(tested / jnp.sqrt(left), part[1], job.alternative)
            scores = jnp.where(jnp.isnan(threshold), -1, scores)
            reached = jnp.sum((scores >= threshold) & wanted, axis=0, dtype=np.int32)
            return jnp.maximum(largest, scores.max(axis=1)), reached

        largest, reached = scan(tile, jnp.full(len(indices), -1, basis.dtype), outcomes)
        return counts + reached, largest

    def group(number: Array) -> tuple[Array, Array]:
        span = tiling.batches * tiling.permutations
        indices = number * np.uint32(span) + jnp.arange(span, dtype=np.uint32)
        nothing = jnp.zeros(outcomes[1].shape, np.int32)
        counts, largest = scan(batch, nothing, indices.reshape(tiling.batches, -1))
        return largest.ravel(), counts.ravel()

    return lax.map(group, groups)


@portable
def _tiled(residuals: Array, correlation: Array, *, width: int) -> tuple[Array, Array]:
    xp, (m, n) = namespace(residuals), residuals.shape
    residuals = xp.pad(residuals, ((0, -m % width), (0, 0))).reshape(-1, width, n)
    correlation = xp.pad(correlation, (0, -m % width), constant_values=math.nan)
    return residuals, correlation.reshape(-1, width)


def permute_one(
    model: tuple[Data, tuple[Array, Array], Array],
    key: Array,
    method: Method,
    job: PermutationJob,
    schedule: Schedule,
) -> PermutationOutcome:
    data, (y, y_origin), blocks = model
    columns = _columns(data, blocks, method.model, replace(job, count=0))
    (m, n), itemsize = y.shape, method.model.real.itemsize
    each = Data(data.rows._replace(y=y), data.origins._replace(y=y_origin))
    shared: Any = columns.basis[0], Constant(job.term)
    outcomes = map_fits(Constant(_outcome), each, method, Schedule(), *shared)

    # A product is this many permuted columns by this many outcomes.
    height, width = profile_of(y).product_tile
    width, residuals = -(-m // -(-m // width)), outcomes.residuals
    if shape := padded_shape(n, len(columns.basis), job.count * n * m, (columns, outcomes)):
        (n, q), width = shape, min(1 << (width - 1).bit_length(), bucket(width))
        present = np.zeros(y.shape[1], np.int32) if columns.blocks is None else columns.blocks
        columns = _Columns(padded(columns.basis, q, n), padded(present, n, value=-1))
        residuals = padded(residuals, n)
    affordable = _MOST_BASIS_ENTRIES // columns.basis.size
    together = schedule.batch_size or max(1, min(height // len(columns.basis), affordable))
    together = min(together, bucket(job.count))
    batches = -(-job.count * m // (together * _MOST_COUNTS))
    groups = -(-job.count // (together * batches))
    size = together * len(columns.basis) * (n + width) * itemsize
    work = Work(groups, size, replace(schedule, batch_size=None), open_ended=shape is not None)
    tiles = _tiled(residuals, outcomes.correlation, width=width)
    words = 1 if y.shape[1] <= _ROWS_FOR_ONE_WORD else 2
    drawing = replace(job, term=0, count=0), _Tiling(together, batches, blocks is not None, words)
    shared = columns, tiles, key, np.uint32(job.count), *drawing
    largest, counts = map_chunks(_permutation_chunk, work, None, *shared)
    return _conclude(outcomes._replace(residuals=None), largest, counts, job)


@portable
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
