"""Solutions from sums of products that were not added up by one pass over a model's rows."""

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, epsilon
from regrax.core.design import Design, first_design
from regrax.core.moments import Model, ResponseMoments, Tally, probe_columns, tally, target
from regrax.core.response import first_response
from regrax.core.rows import Rows
from regrax.core.solve import Solution


def joint_columns(rows: Rows, shift: Array, y_shift: Array, model: Model) -> Array:
    """The probe columns, y as it is fitted and, without an intercept, y about its shift."""
    parts = [probe_columns(rows, shift, model), target(rows, y_shift, 1.0, model)[None]]
    if not model.intercept:
        parts.append(rows.masked(rows.y - y_shift)[None])
    return jnp.concatenate(parts)


def symmetric(pairs: Array) -> Array:
    """Gram matrices, from sums of `paired.outer_products` along the last axis."""
    size = int((2 * pairs.shape[-1]) ** 0.5)
    place = np.zeros((size, size), np.int32)
    place[np.triu_indices(size)] = np.arange(pairs.shape[-1])
    return pairs[..., np.maximum(place, place.T)]


def is_tame(values: Array) -> Array:
    """Whether products of such values are safe from NaN and overflow."""
    return abs(values) < float(np.finfo(values.dtype).max) ** 0.45


def row_tallies(rows: Rows, model: Model) -> Array:
    """Each row's `Tally` as (n, 3) floats, or None where the Gram matrix tells it all."""
    if rows.mass() is None:
        return None
    singly = jax.tree.map(lambda leaf: leaf[:, None], rows._replace(labels=None))
    counts = jax.vmap(tally, (0, None))(singly, model)
    return jnp.stack([part.astype(model.real) for part in counts], axis=1)


def tally_of(count: Array, tallies: Array = None) -> Tally:
    """From sums of `row_tallies` or, where there are none, from the Gram matrix's `count`."""
    if tallies is None:
        return Tally(count.astype(int), jnp.zeros_like(count), jnp.zeros((), int))
    return Tally(tallies[0].astype(int), tallies[1], tallies[2].astype(int))


def joint_tally(gram: Array, tallies: Array, model: Model) -> Tally:
    """For the Gram matrix of `joint_columns`."""
    ones = 0 if model.intercept else -3
    return tally_of(gram[ones, ones], tallies)


def summed_solution(
    gram: Array, tallies: Array, anchor: tuple[Array, Array], model: Model
) -> Solution:
    """From sums of `joint_columns`' products and of `row_tallies`."""
    design, response = solution_of(gram, joint_tally(gram, tallies, model), *anchor, model)
    return Solution(counted_exactly(design), response)


def solution_of(gram: Array, counts: Tally, shift: Array, y_shift: Array, model: Model) -> Solution:
    """From the Gram matrix of `joint_columns`; it is unsettled where that is not enough."""
    q = len(shift) + 1
    design = first_design(shift, gram[:q, :q], counts, model)
    spread = None if model.intercept else (gram[q - 1, -1], gram[-1, -1])
    moments = ResponseMoments(gram[q, :q], gram[q, q], spread)
    return Solution(design, first_response(design, moments, y_shift, 1.0, model))


def counted_exactly(design: Design) -> Design:
    """Unsettled too if the count of rows is past what a sum of floats can hold."""
    exact = design.tally.nobs.astype(design.sums.dtype) * epsilon(design.sums) < 1
    return design._replace(settled=design.settled & exact)
