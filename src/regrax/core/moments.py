"""The first pass over the rows: counts and shifted cross-products."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, static
from regrax.core.rows import Rows, products, with_constant
from regrax.core.staging import precisely


@static
class Model:
    """X and y may be stored in a narrower type than `real`; they are widened chunk by chunk."""

    intercept: bool
    real: np.dtype[Any]


class Tally(NamedTuple):
    nobs: Array
    log_weights: Array
    invalid_weights: Array


class ResponseMoments(NamedTuple):
    """Weighted sums of z = (y - shift) * scale: A'z for the probe columns A, and z'z."""

    cross: Array
    square: Array
    # Without an intercept y is fitted unshifted, but its spread still needs a shift.
    spread: tuple[Array, Array] | None


class Moments(NamedTuple):
    tally: Tally | None
    gram: Array
    response: ResponseMoments | None


def probe_columns(rows: Rows, shift: Array, model: Model) -> Array:
    """The design with a column of ones: first as the intercept, or else last.

    Placed last, it turns out to be aliased exactly when X hides a constant.
    """
    if model.intercept:
        return rows.columns(shift, True)
    return rows.masked(with_constant(rows.X.T.astype(model.real), 1.0, last=True))


def tally(rows: Rows, model: Model) -> Tally:
    counts = rows.counts(model.real)
    invalid = jnp.zeros(len(counts), bool)
    log_weights = jnp.zeros((), counts.dtype)
    if rows.weights is not None:
        weights = rows.kept(rows.weights)
        invalid |= ~(weights >= 0) | jnp.isinf(weights)
        log_weights = jnp.sum(counts * jnp.log(jnp.where(weights > 0, weights, 1)))
    if rows.frequencies is not None:
        frequencies = rows.kept(rows.frequencies)
        invalid |= ~(frequencies >= 0) | (frequencies % 1 != 0)
        invalid |= counts.sum() > 0.99 * jnp.iinfo(jnp.result_type(int)).max
    return Tally(jnp.sum(counts.astype(int)), log_weights, jnp.sum(invalid))


def target(rows: Rows, y_shift: Array, y_scale: Array, model: Model) -> Array:
    """The response as it is fitted."""
    return rows.masked(rows.y - y_shift if model.intercept else rows.y.astype(model.real)) * y_scale


def _spread(rows: Rows, y_shift: Array, y_scale: Array, model: Model) -> Any:
    if model.intercept:
        return None
    deviations = rows.masked(rows.y - y_shift) * y_scale
    return jnp.sum(rows.weigh(deviations)), rows.weigh(deviations) @ deviations


def response_moments(
    rows: Rows, shift: Array, y_shift: Array, y_scale: Array, model: Model
) -> ResponseMoments:
    z = target(rows, y_shift, y_scale, model)
    cross = rows.weigh(probe_columns(rows, shift, model)) @ z
    return ResponseMoments(
        cross, jnp.sum(rows.weigh(z) * z), _spread(rows, y_shift, y_scale, model)
    )


def first_moments(rows: Rows, shift: Array, y_shift: Array, model: Model) -> Moments:
    columns = probe_columns(rows, shift, model)
    if rows.y is None:
        return Moments(tally(rows, model), products(rows.weigh(columns), columns), None)
    gram, cross, square = _joint_products(columns, target(rows, y_shift, 1.0, model), rows.mass())
    spread = _spread(rows, y_shift, 1.0, model)
    return Moments(tally(rows, model), gram, ResponseMoments(cross, square, spread))


def _in_one_product(columns: Array, z: Array, mass: Array) -> tuple[Array, Array, Array]:
    q = len(columns)
    # On the CPU a width just short of a multiple of 4 is slower than that multiple.
    joint = jnp.concatenate([columns, z[None], jnp.zeros((int(q % 4 == 2), len(z)), z.dtype)])
    sums = products(joint if mass is None else joint * mass, joint)
    return sums[:q, :q], sums[:q, q], sums[q, q]


_joint_products = jax.custom_batching.custom_vmap(_in_one_product)


@_joint_products.def_vmap
@precisely
def _joint_products_in_batch(
    _size: int, batched: list[Any], columns: Array, z: Array, mass: Array
) -> tuple[Any, Any]:
    """Keep the Gram matrix out of a `vmap` over y alone, so that X is factorised once."""
    if batched[0] or batched[2]:
        axes = [0 if is_batched else None for is_batched in batched]
        return jax.vmap(_in_one_product, axes)(columns, z, mass), (True, True, True)
    weighted = columns if mass is None else columns * mass
    square = jnp.sum(z * z if mass is None else z * z * mass, axis=1)
    return (products(weighted, columns), products(z, weighted), square), (False, True, True)
