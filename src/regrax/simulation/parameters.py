"""The values in a grid, which reach the experiment as the kind of thing that they were."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array)


def detached(value: Any) -> Any:
    """A copy that later changes to the original do not reach. Scalars become Python's own."""
    if type(value) in (list, tuple):
        return type(value)(map(detached, value))
    if type(value) is dict:
        return {key: detached(x) for key, x in value.items()}
    if not hasattr(value, "tolist") or _is_key(value):
        return value
    if np.ndim(value) == 0:
        return value.tolist()
    if not isinstance(value, jax.Array):
        value = np.array(value)
        value.setflags(write=False)
    return value


def identity(value: Any) -> Any:
    """A hashable key that is equal for values that an experiment cannot tell apart."""
    if _is_key(value):
        with jax.core.eval_context():
            return str(value.dtype), identity(jax.random.key_data(value))
    if is_array(value):
        array = np.asarray(value)
        contents = identity(array.tolist()) if array.dtype.hasobject else array.tobytes()
        return type(value), array.dtype, array.shape, contents
    if isinstance(value, list | tuple):
        return type(value), tuple(map(identity, value))
    if isinstance(value, dict):
        return type(value), identity(list(value.items()))
    return type(value), value


def can_be_traced(value: Any) -> bool:
    """Floats and arrays of them seldom set a shape, so they can share compiled code."""
    return type(value) is float or (is_array(value) and jnp.issubdtype(value.dtype, jnp.floating))


def shown(value: Any) -> Any:
    """Arrays and lists as tuples, by which the rows of a frame can be grouped."""
    value = value.tolist() if is_array(value) and not _is_key(value) else value
    return tuple(map(shown, value)) if type(value) in (list, tuple) else value


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
