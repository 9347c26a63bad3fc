"""Turning labels of any type into integer codes, in sorted label order."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array, is_fixed, namespace, updated
from regrax.backend.placement import auto_shards, fetched, is_traced
from regrax.runtime.sharding import keeping_shards


class Coding(NamedTuple):
    codes: Array
    count: int  # type: ignore[assignment]
    # The distinct labels, unless they are traced.
    labels: Array = None


def is_nested(labels: Any) -> bool:
    """Whether this is a list or tuple of whole labellings."""
    return isinstance(labels, list | tuple) and len(labels) > 0 and np.ndim(labels[0]) > 0


def refuse_nested(name: str, labels: Any) -> None:
    if is_nested(labels):
        raise ValueError(
            f"{name} is a {type(labels).__name__} of {len(labels):,} labellings. For several "
            "ways of clustering or absorbed factors, give a tuple. For one labelling for each "
            "model of a batch, stack them into an array."
        )


def as_labels(labels: Any) -> Array:
    if isinstance(labels, jax.Array):
        return labels if is_traced(labels) else np.asarray(fetched(labels))
    if isinstance(labels, np.ma.MaskedArray):
        return np.ma.filled(labels.astype(object), np.nan)
    array = np.asarray(labels)
    # NumPy would spell a NaN among strings as "nan".
    listed_text = isinstance(labels, list | tuple) and array.dtype.kind in "SU"
    return np.array(labels, object) if listed_text else array


def coded(name: str, labels: Array, bound: int | None = None, keep: Array = None) -> Coding:
    """Codes of the shape of `labels`. A `keep` has left out any rows that lack a label."""
    if isinstance(labels, jax.Array):
        assert bound is not None
        codes = keeping_shards(_ranks_by_shard, labels, bound=bound)
        return Coding(jnp.where(labels != labels, -1, codes), bound)
    distinct, codes = _distinct(labels.ravel())
    codes = codes.reshape(labels.shape)
    if codes.size and codes.min() < 0:
        if keep is None:
            raise ValueError(
                f"{name} has no label in row {np.argwhere(codes < 0)[0, -1]}. Give it one, or pass "
                'missing="drop".'
            )
        codes = np.maximum(codes, 0)
    return Coding(codes, len(distinct), distinct)


def distinct_labels(labels: Array) -> Coding:
    """Codes of 1-D labels, with -1 for a missing one."""
    distinct, codes = _distinct(labels)
    return Coding(codes, len(distinct), distinct)


def has_label(labels: Array) -> Array:
    """Where a label is present, or None if all are."""
    if labels.dtype.kind in "fmM":
        known = labels == labels
        return None if not is_traced(known) and known.all() else known
    if labels.dtype.kind == "O" and any(map(_is_missing, set(labels.ravel().tolist()))):
        return _distinct(labels.ravel())[1].reshape(labels.shape) >= 0
    return None


def _distinct(labels: Array) -> tuple[Array, Array]:
    """Sorted distinct labels and int32 codes, with -1 for a missing label."""
    if labels.dtype.kind in "iu" and labels.size:
        low = labels.min()
        if int(labels.max()) - int(low) <= 4 * labels.size:
            # Counting is several times faster than sorting.
            wide = labels if labels.dtype.itemsize == 8 else labels.astype(np.int64)
            offsets = (wide - low if low else wide).astype(np.intp, copy=False)
            present = np.bincount(offsets) > 0
            distinct = np.flatnonzero(present).astype(wide.dtype) + low
            dense = offsets if present.all() else (np.cumsum(present) - 1)[offsets]
            return distinct, dense.astype(np.int32)
    if labels.dtype.kind in "OSUT":
        return _distinct_objects(labels.tolist())
    distinct, codes = np.unique(labels, return_inverse=True)
    known = distinct == distinct
    return distinct[known], np.where(known[codes], codes, -1).astype(np.int32)


def _distinct_objects(labels: list[Any]) -> tuple[Array, Array]:
    code = dict.fromkeys(labels, -1)
    known = [label for label in code if not _is_missing(label)]
    try:
        known.sort()
    except TypeError:
        known.sort(key=lambda label: (type(label).__name__, str(label)))
    code.update(zip(known, range(len(known)), strict=True))
    codes = np.fromiter(map(code.__getitem__, labels), np.int32, len(labels))
    return np.fromiter(known, object, len(known)), codes


def _is_missing(label: Any) -> bool:
    # NaN and NaT differ from themselves, and pandas' NA answers with itself.
    same = label == label
    return label is None or not isinstance(same, bool | np.bool_) or not same


@jax.jit
def _ranks(*labels: Array) -> Array:
    """Dense ranks along the last axis, of one labelling or of several together."""
    labels = tuple(jnp.broadcast_arrays(*labels))
    axis = labels[0].ndim - 1
    positions = lax.broadcasted_iota(np.int32, labels[0].shape, axis)
    *ordered, origins = lax.sort((*labels, positions), num_keys=len(labels))
    changes = jnp.stack([x[..., 1:] != x[..., :-1] for x in ordered]).any(axis=0)
    ranks = jnp.pad(changes, [(0, 0)] * axis + [(1, 0)]).cumsum(axis, dtype=np.int32)
    return _put(ranks, origins, ranks)


def _put(target: Array, places: Array, values: Array) -> Array:
    """Along the last axis. Unlike `put_along_axis`, this leaves the other axes sharded."""
    put = jnp.vectorize(lambda x, at, new: x.at[at].set(new), signature="(m),(n),(n)->(m)")
    return put(target, places, values)


def _ranks_by_shard(*labels: Array, bound: int) -> Array:
    """`_ranks`, right up to `bound`. Of rows cut over a mesh, only the distinct labels travel."""
    labels = tuple(jnp.broadcast_arrays(*labels))
    *batch, n = labels[0].shape
    if (shards := auto_shards(labels, n)) == 1:
        return _ranks(*labels)
    pieces = [x.reshape(*batch, shards, n // shards) for x in labels]
    own, room = _ranks(*pieces), min(bound + 1, n // shards)
    distinct = (_put(x[..., :1].repeat(room, -1), own, x) for x in pieces)
    overall = _ranks(*(x.reshape(*batch, -1) for x in distinct)).reshape(*batch, shards, room)
    return jnp.take_along_axis(overall, own, -1, mode="clip").reshape(*batch, n)


def determines(codes: Array, size: int, others: Array, used: Array) -> Array:
    """For each model, whether used rows with one code below `size` have one other code too."""
    xp = namespace(codes, others, used)
    codes, others, used = xp.broadcast_arrays(codes, others, used)
    models = xp.arange(codes.size // codes.shape[-1]).reshape(*codes.shape[:-1], 1)
    cells = models * (size + 1) + xp.where(used, codes, size)
    seen = updated(xp.zeros(models.size * (size + 1), others.dtype), cells, others)
    return ((seen[cells] == others) | ~used).all(axis=-1)


def intersection(first: Coding, second: Coding) -> Coding:
    if is_traced((first.codes, second.codes)):
        cells, n = first.count * second.count, first.codes.shape[-1]
        if not is_fixed(n) or cells <= n:
            return Coding(first.codes * second.count + second.codes, cells)
        return Coding(keeping_shards(_ranks_by_shard, first.codes, second.codes, bound=n), n)
    return coded("clusters", first.codes.astype(np.int64) * second.count + second.codes)
