"""Picking the rows of some models out of longer data, and putting results back in order."""

import itertools
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, Tree, namespace
from regrax.core.chunking import bucket
from regrax.core.rows import Data, Rows
from regrax.core.staging import Kernel, rearrangement
from regrax.core.status import UNFINISHED

T = TypeVar("T")

# How much is gathered from the data at once.
SLAB_BYTES = 1 << 24


@rearrangement
def picked(rows: Rows, index: Array, valid: Array) -> Rows:
    """The rows at `index`, whose axes take the place of the row axis, where they are `valid`."""
    xp = namespace(rows, index)

    def pick(leaf: Array, axis: int = -1) -> Array:
        return xp.take(leaf, index, axis, mode="clip")

    vectors: Rows = jax.tree.map(pick, rows._replace(X=None))
    return vectors._replace(X=pick(rows.X, -2)).keeping(valid)


def without_rows(data: Data) -> Data:
    """The origins alone, which is all that a classical fit needs beside its solution."""
    return data._replace(rows=None)  # type: ignore[arg-type]


def placed(parts: Iterable[tuple[Array, Tree]], count: int, axis: int = 0) -> Tree:
    """Results for `count` models, from pairs of positions and results. The last pair wins.

    The first pair decides which kind of array comes back. If its positions are None it has all
    the models, and is overwritten.
    """
    parts = iter(parts)
    places, first = next(parts)
    if namespace(first) is jnp:
        results, source, filled = [], np.empty(count, np.int32), 0
        for positions, part in [(np.arange(count) if places is None else places, first), *parts]:
            results.append(part)
            source[positions] = filled + np.arange(len(positions))
            filled += len(positions)
        return _interleaved(results, source, axis=axis)
    if places is None:
        joined = jax.tree.map(lambda x: np.require(x, requirements="W"), first)
    else:
        parts = itertools.chain([(places, first)], parts)
        joined = jax.tree.map(
            lambda x: np.empty((*x.shape[:axis], count, *x.shape[axis + 1 :]), x.dtype), first
        )
    for positions, part in parts:
        for whole, leaf in zip(jax.tree.leaves(joined), jax.tree.leaves(part), strict=True):
            whole[(slice(None),) * axis + (positions,)] = leaf
    return joined


def refitted(results: T, refit: Callable[[Array], T], model_bytes: int) -> T:
    """Concrete `results`, with `refit(positions)` in place of those that are UNFINISHED."""
    status = np.asarray(results.status)  # type: ignore[attr-defined]
    chosen = np.flatnonzero(status >= UNFINISHED)
    if not len(chosen):
        return results
    # Repeating some lets different numbers of them share compiled code.
    most = max(SLAB_BYTES // model_bytes, 1)
    slabs = in_slabs(np.resize(chosen, max(len(chosen), min(bucket(len(chosen)), most))), most)
    redone = ((slab, refit(slab)) for slab in slabs)
    return placed(itertools.chain([(None, results)], redone), len(status))


@Kernel
def _interleaved(parts: list[Tree], source: Array, *, axis: int) -> Tree:
    return jax.tree.map(lambda *x: jnp.take(jnp.concatenate(x, axis), source, axis), *parts)


def in_slabs(positions: Array, most: int) -> list[Array]:
    """Pieces of one length, at most `most`, that cover `positions`; the last may overlap."""
    count = len(positions)
    size = -(-count // -(-count // max(most, 1)))
    return [positions[min(start, count - size) :][:size] for start in range(0, count, size)]
