"""Zeros that bring a small problem to one of a few shapes, which then share compiled code.

Spare rows are absent and spare columns aliased, so neither changes a draw or a result.
"""

import itertools

import jax
import numpy as np

from regrax.backend.arrays import Array, Tree, where
from regrax.backend.placement import holds_jax
from regrax.fit.rows import Data
from regrax.resampling.sample import Sample
from regrax.runtime.work import round_up

# More draws than this take long enough for the waste to matter beside the compilation.
_MOST_DRAWS = 1 << 26
_WIDEST = 32


def padded_shape(n: int, p: int, draws: int, arrays: Tree) -> tuple[int, int] | None:
    """Room for n rows and p columns, or None unless this is a small job on the host."""
    if draws > _MOST_DRAWS or holds_jax(arrays):
        return None
    # Each size is about 1.6 times the last: spare rows cost milliseconds, and compiling a second.
    sizes = (size << shift for shift in itertools.count(0, 2) for size in (40, 64, 100))
    rows = next(size for size in sizes if size >= n)
    # With exactly 1,024 rows, JAX 0.10 counts draws at half the speed.
    rows += 8 * (rows % 256 == 0)
    return rows, p if p > _WIDEST else max(round_up(p + 1, 3), 6) - 1


def padded(array: Array, *shape: int, value: float = 0) -> Array:
    """With its last axes lengthened to `shape`."""
    if array is None:
        return None
    longer = np.full(array.shape[: array.ndim - len(shape)] + shape, value, array.dtype)
    longer[tuple(map(slice, array.shape))] = array
    return longer


def padded_sample(sample: Sample, n: int, p: int) -> Sample:
    summary, old = sample.summary, sample.summary.geometry
    k = len(old.shift) + p - len(old.aliased)
    spare = np.arange(p) >= len(old.aliased)
    geometry = old._replace(
        shift=padded(old.shift, k),
        basis=where(np.diag(spare), 1, padded(old.basis, p, p)),
        aliased=padded(old.aliased, p, value=True),
        origin=padded(old.origin, k),
    )
    vectors = {name: padded(getattr(summary, name), p) for name in ("coef", "effects", "constant")}
    joint = padded(sample.joint[:-1], p + 1, n)
    joint[-1] = padded(sample.joint[-1], n)
    return sample._replace(
        summary=summary._replace(geometry=geometry, **vectors),
        joint=joint,
        counts=padded(sample.counts, n),
        log_weights=padded(sample.log_weights, n),
    )


def padded_data(data: Data, n: int, k: int) -> Data:
    rows, origins = data.rows.keeping(np.ones(len(data.rows.X), bool)), data.origins
    vectors = jax.tree.map(lambda leaf: padded(leaf, n), rows._replace(X=None))
    return Data(vectors._replace(X=padded(rows.X, n, k)), origins._replace(x=padded(origins.x, k)))
