"""The random multipliers of the wild bootstrap: each has mean 0 and variance 1."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array
from regrax.resampling import random

KINDS = ("rademacher", "mammen", "webb", "normal")

_ROOT_5 = 5**0.5


def multipliers(kind: str, key: Array, resample: Array, positions: Array, real: Any) -> Array:
    """The multipliers at any positions. `leading_multipliers` is quicker for the first few."""
    if kind == "rademacher":
        return signs(random.threefry(key, resample, positions >> 5)[0], positions & 31, real)
    pair = random.threefry(key, resample, positions)
    if kind == "mammen":
        low = pair[0] < np.uint32((_ROOT_5 + 1) / (2 * _ROOT_5) * 2**32)
        return jnp.where(low, real.type((1 - _ROOT_5) / 2), real.type((1 + _ROOT_5) / 2))
    if kind == "webb":
        face = random.below(np.uint32(6), 6, pair)
        size = jnp.where(face < 2, real.type(0.5**0.5), jnp.where(face < 4, 1, real.type(1.5**0.5)))
        return signs(face, 0, real) * size
    return jax.lax.erf_inv(2 * random.uniform(pair[0], real) - 1) * 2**0.5


def leading_multipliers(kind: str, key: Array, resample: Array, count: int, real: Any) -> Array:
    if kind != "rademacher":
        return multipliers(kind, key, resample, jnp.arange(count, dtype=np.uint32), real)
    # The barrier keeps XLA from working each word out again for every one of its 32 signs.
    words = jax.lax.optimization_barrier(random.words(key, resample, -(-count // 32))[0])
    return signs(words[:, None], np.arange(32, dtype=np.uint32), real).ravel()[:count]


def signs(words: Array, bits: Array, real: Any) -> Array:
    return jnp.where((words >> bits) & 1 == 0, real.type(1), real.type(-1))
