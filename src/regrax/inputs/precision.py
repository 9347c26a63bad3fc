"""Which precision a call uses, and which kind of array it returns."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, Tree
from regrax.backend.placement import (
    default_platform,
    holds_host,
    holds_jax,
    host_copy,
    host_view,
    is_traced,
    unguarded,
)
from regrax.backend.profile import is_resident
from regrax.runtime.programs import to_device
from regrax.runtime.uploads import one_call

T = TypeVar("T")

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Precision(NamedTuple):
    real: np.dtype[Any]
    # "host" for NumPy results, "device" for concrete JAX arrays, or "traced".
    mode: str
    # Host data meet a default device without float64, so any float64 work is the CPU's.
    on_narrow_device: bool = False

    @classmethod
    def of(cls, arrays: Tree, key: Any = None) -> "Precision":
        traced_key = isinstance(key, jax.core.Tracer)
        if not traced_key and not holds_jax(arrays):
            return _HOST if has_float64() else cls(_leading_real(arrays), "host", True)
        on_device = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
        widths = [x.dtype.itemsize for x in on_device if jnp.issubdtype(x.dtype, jnp.floating)]
        double = max(widths) == 8 if widths else jax.enable_x64.value
        mode = "traced" if traced_key or is_traced(arrays) else "device"
        return cls(FLOAT64 if double else FLOAT32, mode)

    def run(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call `function` in this precision, leaving JAX's settings as they were."""
        if self.mode == "traced":
            return function(*host_copy(args), **kwargs)
        if self.on_narrow_device and self.real == FLOAT64:
            with jax.default_device("cpu"):
                return _HOST.run(function, *args, **kwargs)
        wide = self.real == FLOAT64 or (self.mode == "device" and jax.enable_x64.value)
        # Concrete data are computed at once, even when the caller is inside a `jit`.
        with jax.core.eval_context(), jax.enable_x64(wide), one_call():
            if self.mode == "host":
                return function(*args, **kwargs)
            with unguarded():
                result = function(*(args if is_resident(args) else host_view(args)), **kwargs)
            return to_device(result) if holds_host(result) else result


_HOST = Precision(FLOAT64, "host")


def has_float64() -> bool:
    """Whether the default device computes in float64; a TPU does not."""
    return default_platform() in ("cpu", "gpu")


def _leading_real(arrays: Tree) -> np.dtype[Any]:
    """That of the first floats, which for a method are its result's own."""
    dtypes = (np.result_type(leaf) for leaf in jax.tree.leaves(arrays))
    return FLOAT32 if next((x for x in dtypes if x.kind == "f"), None) == FLOAT32 else FLOAT64


def resolution_of(values: Any, real: Any) -> float:
    """The epsilon of the floats that `values` are stored in, or 0 unless that is coarser."""
    dtype: Any = getattr(values, "dtype", None)
    narrow = isinstance(dtype, np.dtype) and dtype.itemsize < real.itemsize
    return float(jnp.finfo(dtype).eps) if narrow and jnp.issubdtype(dtype, jnp.floating) else 0.0


def computed(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call `function` in the precision of its arguments."""
    return Precision.of(args).run(function, *args, **kwargs)


def as_numbers(name: str, values: Any) -> Array:
    """A JAX array as it is; anything else as a NumPy array of a type that JAX can widen."""
    if type(values) is np.ndarray and values.dtype == FLOAT64:
        return values
    if not isinstance(values, jax.Array):
        values = _as_array(name, values)
    kind = values.dtype.kind
    if kind == "c":
        raise TypeError(f"{name} is complex, but regression needs real numbers.")
    if isinstance(values, jax.Array):
        return values
    if kind in "mM":
        raise TypeError(f"{name} holds dates or durations; convert them to numbers in some unit.")
    if kind in "biuf" and values.dtype.isnative and values.dtype.itemsize <= 8:
        return values
    try:
        if kind in "SUT":
            raise ValueError(f"it holds text such as {values.flat[0]!s}")
        return values.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold numbers ({error}). For categories, use a formula and a frame."
        ) from None


def _as_array(name: str, values: Any) -> Array:
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.result_type(values, float)), np.nan)
    if values is None or hasattr(values, "toarray"):
        what = "missing" if values is None else "sparse; pass it through .toarray()"
        raise TypeError(f"{name} is {what}.")
    try:
        if _holds_masks(values):
            return np.stack([_as_array(name, part) for part in values])
        if isinstance(values, list | tuple) and values and _starts_with_jax(values):
            return jnp.asarray(values)
        return np.asarray(values)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular: {error}") from None


def _holds_masks(values: Any) -> bool:
    """Whether a list holds masked arrays, whose masks NumPy would lose."""
    if not isinstance(values, list | tuple) or not values or np.isscalar(values[0]):
        return False
    return any(isinstance(x, np.ma.MaskedArray) or _holds_masks(x) for x in values)


def _starts_with_jax(values: Any) -> bool:
    while isinstance(values, list | tuple) and values:
        values = values[0]
    return isinstance(values, jax.Array)
