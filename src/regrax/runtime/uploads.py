"""NumPy input goes to an accelerator once in a call, however many passes read it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from regrax.backend.arrays import Array, Tree, leaves
from regrax.backend.placement import unseen
from regrax.backend.profile import profile_of

# Smaller arrays travel with the launch that needs them.
_LEAST_BYTES = 1 << 16
# Each host array is kept beside its copy, so that no other can take its address.
_copies: ContextVar[dict[Any, tuple[Array, Array]]] = ContextVar("copies")


@contextlib.contextmanager
def one_call() -> Iterator[None]:
    """Encloses work during which the host arrays do not change."""
    token = _copies.set({})
    try:
        yield
    finally:
        _copies.reset(token)


def uploaded(tree: Tree) -> Tree:
    """With copies on the device for its NumPy arrays, if all of them fit. It does not wait."""
    room = profile_of().uploaded_bytes
    if not room:
        return tree
    arrays = {_identity(x): x for x in leaves(tree) if isinstance(x, np.ndarray)}
    copies = _copies.get({})
    new = {key: x for key, x in arrays.items() if key not in copies}
    held = sum(x.nbytes for x, _ in copies.values())
    if not sum(x.nbytes for x in arrays.values()) >= _LEAST_BYTES or (
        held + sum(x.nbytes for x in new.values()) > room
    ):
        return tree
    copies.update({key: (x, jax.device_put(unseen(x))) for key, x in new.items()})
    return jax.tree.map(lambda x: copies[_identity(x)][1] if isinstance(x, np.ndarray) else x, tree)


def _identity(array: Array) -> Any:
    return array.ctypes.data, array.shape, array.strides, array.dtype
