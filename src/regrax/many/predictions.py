"""Predictions of a batch of fits at many points."""

import math

import jax

from regrax.backend.arrays import Array, Constant, namespace
from regrax.fit.statistics import Estimate
from regrax.inference.hypotheses import Combination
from regrax.inference.prediction import at_points
from regrax.runtime.batching import Batched, map_models
from regrax.runtime.mapping import map_chunks
from regrax.runtime.programs import portable
from regrax.runtime.work import Work, bytes_per_item, fits_one_block


def predictions(batch: Batched, *, errors: bool) -> Combination:
    """`at_points` for fits and points, in pieces if there are many."""
    fit, X = batch.tree
    (m, k), shape = X.shape[-2:], batch.shape()
    if fits_one_block((fit, X), 8 * math.prod(shape) * m * k):
        return portable(at_points)(fit, X, errors=errors)
    return map_models(_of_model, batch, Constant(errors), model_bytes=8 * m * (k + 1))


def _of_model(problem: tuple[Estimate, Array], errors: Constant) -> Combination:
    fit, X = problem
    joined = map_chunks(_of_rows, Work(len(X), bytes_per_item(X), portable=True), X, fit, errors)
    # The rows of a model differ in one bit at most.
    return joined._replace(status=joined.status.max())


def _of_rows(_positions: Array, X: Array, fit: Estimate, errors: Constant) -> Combination:
    xp = namespace(fit, X)
    return jax.tree.map(
        lambda leaf: xp.broadcast_to(leaf, (len(X),)), at_points(fit, X, errors=errors.value)
    )
