"""The stored state of a value: JSON, and the arrays that it refers to by name.

A JSON object is a tag with its parts, as in {"tuple": [1, 2]}, or a record with its fields.
"""

import collections
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from regrax.storage import labels, records

# Raise it whenever an older regrax would misread a state, and convert older states in `restore`.
VERSION = 1

_AS_THEY_ARE = frozenset([type(None), bool, int, str])


class NewerFormatError(ValueError):
    """The state is of a later version, rather than damaged."""


def state_of(value: Any, *, keep_objects: bool = False) -> tuple[str, dict[str, Any]]:
    """With `keep_objects`, what is not data goes among the arrays, for pickle to deal with."""
    writer = _Writer({}, keep_objects)
    whole = {"format": "regrax", "version": VERSION, "value": writer.write(value, "")}
    return json.dumps(whole, separators=(",", ":")), writer.arrays or {}


def restore(text: str | bytes, arrays: Mapping[str, Any]) -> Any:
    whole = json.loads(text)
    if whole["version"] > VERSION:
        raise NewerFormatError(
            f"This result is stored in format {whole['version']}, by a newer regrax; this one "
            f"reads up to format {VERSION}. Upgrade regrax."
        )
    return _read(whole["value"], arrays)


# Pickles call it as `regrax._restore`, so that they name no module that could move.
restore.__module__, restore.__qualname__ = "regrax", "_restore"


def reduced(value: Any) -> tuple[Any, ...]:
    """A `__reduce__` for any class that has a record."""
    return restore, state_of(value, keep_objects=True)


def to_text(value: Any) -> str:
    """A small value as JSON alone, which is hashable and equal for equal values."""
    return json.dumps(_Writer(None, False).write(value, "a formula's transform"))


def from_text(text: str) -> Any:
    return _read(json.loads(text), {})


class _Writer:
    def __init__(self, arrays: dict[str, Any] | None, keep_objects: bool) -> None:
        self.arrays, self.keep_objects = arrays, keep_objects

    def write(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _AS_THEY_ARE or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [self.write(x, path) for x in value]
        if record := records.record_of(value):
            fields = record.fields.items()
            written = {name: self.write(x, f"{path}.{name}".lstrip(".")) for name, x in fields}
            return {"record": record.name, "fields": written}
        if isinstance(value, jax.Array) and _is_plain(value):
            return {"jax": [self.write(np.asarray(value), path)]}
        if isinstance(value, np.ndarray) and _is_plain(value):
            return self._array(np.asarray(value), path)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            names = (kind.__name__, value._fields)
            # A pickle can bring back the user's own class, and a file only its names.
            if not self.keep_objects or kind is _namedtuple(*names):
                return {"namedtuple": self.write([*names, *value], path)}
            return {"own_tuple": self.write([kind, *value], path)}
        if parts := labels.parts_of(value):
            return {parts[0]: self.write(parts[1], path)}
        if self.keep_objects:
            return self._kept(value, path)
        if isinstance(value, jax.core.Tracer):
            raise TypeError("Saving needs concrete values; return the result from the trace.")
        shown = text if len(text := repr(value)) <= 200 else "an object"
        raise TypeError(
            f"Cannot save {shown}, of type {kind.__name__}, in {path}: a file holds only data. "
            "Use numbers, text or a dict in its place, or pickle the result."
        )

    def _array(self, array: Any, path: str) -> Any:
        repeated = [n > 1 and not step for n, step in zip(array.shape, array.strides, strict=True)]
        if any(repeated):
            once = array[tuple(slice(1 if x else None) for x in repeated)]
            return {"broadcast": [self._array(once, path), list(array.shape)]}
        if array.dtype.kind in "OT" or self.arrays is None:
            dtype = "T" if array.dtype.kind == "T" else str(array.dtype)
            return {"listed": [self.write(array.ravel().tolist(), path), dtype, list(array.shape)]}
        if array.dtype.type.__module__ == "ml_dtypes":
            # NumPy's files have no bfloat16.
            return {"bits": [self._kept(array.view(f"u{array.itemsize}"), path), array.dtype.name]}
        return self._kept(array, path)

    def _kept(self, value: Any, path: str) -> Any:
        assert self.arrays is not None
        name = f"{path}.{len(self.arrays)}" if path in self.arrays else path
        self.arrays[name] = value
        return {"array": name}


def _is_plain(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer | np.ma.MaskedArray):
        return False
    return isinstance(array.dtype, np.dtype) and not (array.dtype.names and array.dtype.hasobject)


def _read(node: Any, arrays: Mapping[str, Any]) -> Any:
    if isinstance(node, list):
        return [_read(x, arrays) for x in node]
    if not isinstance(node, dict):
        return node
    if "record" in node:
        fields = {name: _read(x, arrays) for name, x in node["fields"].items()}
        return records.built(records.Record(node["record"], fields))
    ((tag, parts),) = node.items()
    if tag == "array":
        return arrays[parts]
    parts = _read(parts, arrays)
    return _BUILDERS[tag](*parts) if tag in _BUILDERS else labels.from_parts(tag, parts)


def on_device(array: Any) -> Any:
    """The array keeps its width, whether or not x64 is on."""
    with jax.core.eval_context(), jax.enable_x64(True):
        return jax.device_put(array)


def _listed(items: list[Any], dtype: str, shape: list[int]) -> Any:
    return np.fromiter(items, object, len(items)).astype(dtype, copy=False).reshape(shape)


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


_BUILDERS: dict[str, Any] = {
    "jax": on_device,
    "broadcast": np.broadcast_to,
    "listed": _listed,
    "bits": lambda array, dtype: array.view(dtype),
    "namedtuple": lambda name, fields, *items: _namedtuple(name, fields)._make(items),
    "own_tuple": lambda cls, *items: cls._make(items),
}
