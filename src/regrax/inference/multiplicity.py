"""p-values adjusted for the number of tests."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array, blank, namespace


def adjusted(p: Array, *, method: str) -> Array:
    """Each family lies along the last axis. A NaN is no test: it stays, and is not counted."""
    xp = namespace(p)
    absent = xp.isnan(p)
    tests = xp.sum(~absent, axis=-1, keepdims=True).astype(p.dtype)
    p = xp.where(absent, 2, p)
    if method == "bonferroni":
        return blank(absent, xp.minimum(p * tests, 1))
    order = xp.argsort(p, axis=-1)
    ordered = xp.take_along_axis(p, order, axis=-1)
    ranks = xp.arange(1, p.shape[-1] + 1).astype(p.dtype)
    if method == "holm":
        ordered = -_running_minimum(-ordered * (tests + 1 - ranks))
    else:
        if method == "by":
            tests = tests * xp.sum(xp.where(ranks <= tests, 1 / ranks, 0), axis=-1, keepdims=True)
        bounds = xp.where(ordered > 1, 1, ordered * tests / ranks)
        ordered = _running_minimum(bounds[..., ::-1])[..., ::-1]
    if xp is np:
        np.put_along_axis(p, order, ordered, axis=-1)
    else:
        p = jnp.put_along_axis(p, order, ordered, axis=-1, inplace=False)
    return blank(absent, xp.minimum(p, 1))


def _running_minimum(values: Array) -> Array:
    if namespace(values) is np:
        return np.minimum.accumulate(values, axis=-1)
    return lax.cummin(values, axis=values.ndim - 1)
