"""The `key` option: an integer seed or any JAX key becomes two uint32 words."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array
from regrax.backend.placement import fetched, unguarded
from regrax.resampling import random


def key_words(key: Any) -> Array:
    """A seed s gives its two halves, which are the words of `jax.random.key(s)` with x64 on.

    With x64 off JAX keeps only the lower half, so the two then agree only for s < 2**32.
    """
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        if not 0 <= int(key) < 2**64:
            raise ValueError(f"key must be between 0 and 2**64 - 1, not {key}.")
        return np.array(divmod(int(key), 2**32), np.uint32)
    if isinstance(key, jax.Array | np.ndarray):
        if isinstance(key, jax.core.Tracer):
            return _array_words(key)
        with jax.core.eval_context(), unguarded():
            return np.array(fetched(_array_words(key)))
    raise TypeError(f"key must be an integer seed or a JAX key, not {key!r}.")


def _array_words(key: Array) -> Array:
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed and key.ndim == 0 and jnp.issubdtype(key.dtype, jnp.integer):
        high = key >> 32 if key.dtype.itemsize == 8 else key * 0
        return jnp.stack([high.astype(np.uint32), key.astype(np.uint32)])
    words = jax.random.key_data(key) if typed else key
    if words.dtype != np.uint32 or words.shape not in ((1,), (2,), (4,)):
        raise ValueError(
            f"key must be one seed or one JAX key, not an array of {key.dtype} with shape "
            f"{key.shape}. For several keys, vmap over them."
        )
    if len(words) == 4:
        return jnp.stack(random.threefry(jnp.asarray(words[:2]), words[2], words[3]))
    return words if len(words) == 2 else jnp.pad(words, (1, 0))
