"""Random draws that depend on nothing but the key, the resample and the position in it.

Threefry-2x32 (Salmon, Moraes, Dror and Shaw, 2011) is spelt out here, because JAX's generators
take twice as long on the CPU and their bits differ between its releases.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array
from regrax.backend.profile import profile_of

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
# Up to here one word favours no value by more than 1 part in 4096.
_ONE_WORD_RANGE = 1 << 20


def threefry(key: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Two random uint32 words for each pair of uint32 counters. `key` is two such words."""
    keys = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    x, y = first + keys[0], second + keys[1]
    for injection in range(1, 6):
        for turn in range(4 * injection - 4, 4 * injection):
            rotation = _ROTATIONS[turn % 8]
            x = x + y
            y = ((y << np.uint32(rotation)) | (y >> np.uint32(32 - rotation))) ^ x
        x, y = x + keys[injection % 3], y + (keys[(injection + 1) % 3] + np.uint32(injection))
    return x, y


def words(key: Array, resample: Array, count: int) -> tuple[Array, Array]:
    return threefry(key, resample, jnp.arange(count, dtype=np.uint32))


def high_word(a: Array, b: Array) -> Array:
    """The upper half of a product of uint32s. `lax.mulhi` fails on a mesh in JAX 0.10."""
    if jax.enable_x64.value:
        return ((a.astype(np.uint64) * b.astype(np.uint64)) >> 32).astype(np.uint32)
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + ((a_low * b_high + (middle & 0xFFFF)) >> 16)


def below(bound: Array, largest_bound: int, pair: tuple[Array, Array]) -> Array:
    """Uniform integers in [0, bound): the whole part of bound times a random fraction."""
    bound = jnp.broadcast_to(jnp.asarray(bound).astype(np.uint32), pair[0].shape)
    whole = high_word(pair[0], bound)
    if largest_bound <= _ONE_WORD_RANGE:
        return whole
    fraction = pair[0] * bound
    carries = fraction + high_word(pair[1], bound) < fraction
    return whole + (carries & (bound > _ONE_WORD_RANGE)).astype(np.uint32)


def uniform(word: Array, real: Any) -> Array:
    """Strictly between 0 and 1, from 23 bits, so that every precision holds the same value."""
    return ((word >> np.uint32(9)).astype(np.int32).astype(real) + 0.5) / 2**23


def histogram(draws: Array, size: int, dtype: Any, amounts: Array = 1) -> Array:
    """How often each of `size` values occurs among the draws, all of which are in range.

    The counts are at least as wide as `dtype`.
    """
    amounts = jnp.broadcast_to(jnp.asarray(amounts, dtype), draws.shape)
    if not jnp.issubdtype(dtype, jnp.integer):
        # A custom batching rule would rule out reverse-mode derivatives.
        return _add_at(draws, amounts, size)
    if profile_of().counts_atomically:
        return _add_at(draws, amounts.astype(f"{amounts.dtype.kind}4"), size)
    count = jax.custom_batching.custom_vmap(functools.partial(_add_at, size=size))

    @count.def_vmap
    def side_by_side(members: int, batched: list[bool], draws: Array, amounts: Array) -> Any:
        """One long histogram needs one index a draw instead of two, and takes half the time."""
        if members * size >= 2**31:
            axes = [0 if is_batched else None for is_batched in batched]
            return jax.vmap(functools.partial(_add_at, size=size), axes)(draws, amounts), True
        offsets = jnp.arange(members, dtype=np.int32)[:, None] * np.int32(size)
        places, amounts = jnp.broadcast_arrays(draws.astype(np.int32) + offsets, amounts)
        if places.shape[1] < members:
            # The longer axis goes last, where the generator that feeds this is vectorised.
            # Without the reshape, XLA would generate in the old order and then copy.
            places, amounts = places.T.reshape(-1, 1, members), amounts.T
        places = jax.lax.optimization_barrier(places)
        joined = histogram(places.ravel(), members * size, dtype, amounts.ravel())
        return joined.reshape(members, size), True

    return count(draws, amounts)


def _add_at(draws: Array, amounts: Array, size: int) -> Array:
    totals = jnp.zeros(size, amounts.dtype).at[draws]
    return totals.add(amounts, mode="promise_in_bounds", wrap_negative_indices=False)
