"""Gram-Schmidt on a Gram matrix, by Gauss-Jordan elimination.

This stands in for LAPACK, whose batched calls can deadlock JAX 0.10 on the CPU.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import Array, barrier, divide, entry_at, namespace, root, where
from regrax.backend.control import precisely, scan

_LARGEST_UNSPLIT = 36


class Elimination(NamedTuple):
    """For G = A'A: each column of A regressed on the usable columns before it."""

    # Column j holds the regression's coefficients above the diagonal, its residual sum of
    # squares on it, and the residual's products with the later columns below it.
    tableau: Array
    usable: Array

    @property
    def pivots(self) -> Array:
        return self.tableau.diagonal(0, -2, -1)

    @property
    def residualiser(self) -> Array:
        """The unit upper triangle U for which the columns of A U are those residuals."""
        above, identity = _patterns(self.tableau)
        return where(above, -self.tableau, identity)

    @property
    def inverse_lengths(self) -> Array:
        """A row that scales each residual to unit length, or to zero if it is not usable."""
        return where(self.usable, divide(1.0, root(self.pivots)), 0)[..., None, :]

    @property
    def whitener(self) -> Array:
        """T for which A T has orthonormal columns, and zeros for those that are not usable."""
        return self.residualiser * self.inverse_lengths

    @property
    def triangle(self) -> Array:
        """R of A = Q R."""
        return (where(_patterns(self.tableau)[0], 0, self.tableau) * self.inverse_lengths).mT


def _patterns(tableau: Array) -> tuple[Array, Array]:
    """Which entries lie above the diagonal, and the identity."""
    position = namespace(tableau).arange(tableau.shape[-1])
    return position[:, None] < position, (position[:, None] == position).astype(tableau.dtype)


def eliminate(gram: Array, floors: Array) -> Elimination:
    """Eliminate in order, passing over each column whose pivot is not above its floor.

    `gram` is (..., q, q), and `floors` is (q,).
    """
    tableau, size, on_host = gram, gram.shape[-1], namespace(gram, floors) is np
    if size > _LARGEST_UNSPLIT:
        tableau = (_sweep_halves if on_host else _shared_halves)(gram, floors)
    elif size > 1 and on_host:
        # Reversing the axes puts any batch last, and the matrices are symmetric.
        tableau = _sweep_lanes(gram.T, floors).T.mT
    elif size > 1:
        sweep: Any = _sweep
        for _ in gram.shape[:-2]:
            sweep = jax.vmap(sweep, (0, None))
        tableau = sweep(gram, floors)
    return Elimination(tableau, tableau.diagonal(0, -2, -1) > floors)


def _sweep_lanes(grams: Array, floors: Array) -> Array:
    """Tableaus side by side along any last axes, so that each step is on whole vectors."""
    columns = namespace(grams, floors).arange(len(grams))
    position = columns.reshape(-1, *[1] * (grams.ndim - 2))

    def step(tableau: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        j, floor = column
        row, factors = entry_at(tableau, j), entry_at(tableau, j, 1)
        pivot = entry_at(row, j)
        usable = pivot > floor
        ratios = row * where(usable, 1 / where(usable, pivot, 1), 0)
        if pivot.size > 1:
            # XLA would work these out again for every entry of the tableau.
            ratios, factors = barrier((ratios, factors))
        reduced = where((position == j)[:, None], ratios, tableau - factors[:, None] * ratios)
        return where(position > j, reduced, tableau), None

    return scan(step, grams, (columns[:-1], floors[:-1]))[0]


@jax.custom_batching.custom_vmap
def _sweep_batches(grams: Array, floors: Array) -> Array:
    if 1 < grams.shape[-1] < len(grams) // 2:
        singly = jax.vmap(_sweep_lanes, -2, -2)
        return singly(grams[..., None], floors[..., None])[..., 0]
    lanes = grams.shape[-1]
    if lanes % 128:
        return _sweep_lanes(grams, floors)
    # Entries this far apart would compete for the same few lines of the cache.
    longer = (jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 8)]) for x in (grams, floors))
    return _sweep_lanes(*longer)[..., :lanes]


@_sweep_batches.def_vmap
@precisely
def _more_lanes(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    def joined(array: Array, is_batched: bool) -> Array:
        array = jnp.moveaxis(array if is_batched else lax.broadcast(array, (size,)), 0, -2)
        return array.reshape(*array.shape[:-2], -1)

    tableaus = _sweep_batches(*map(joined, arrays, batched))
    return jnp.moveaxis(tableaus.reshape(*tableaus.shape[:2], size, -1), 2, 0), True


@jax.custom_jvp
def _sweep(gram: Array, floors: Array) -> Array:
    return _sweep_batches(gram[..., None], floors[:, None])[..., 0]


@_sweep.defjvp
@precisely
def _sweep_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """A custom batching rule has no reverse mode, so derivatives go around it."""
    return jax.jvp(functools.partial(_sweep_lanes, floors=primals[1]), primals[:1], tangents[:1])


def _sweep_halves(gram: Array, floors: Array) -> Array:
    """The same tableau, with nearly all the work in matrix products."""
    xp, size = namespace(gram, floors), gram.shape[-1]
    half = -(-size // 2)
    if size % 2:
        gram = xp.pad(gram, [(0, 0)] * (gram.ndim - 2) + [(0, 1)] * 2)
        floors = xp.pad(floors, (0, 1))
    first = eliminate(gram[..., :half, :half], floors[:half])
    lower = gram[..., half:, :half] @ first.residualiser
    explained = lower * first.inverse_lengths
    second = eliminate(gram[..., half:, half:] - explained @ explained.mT, floors[half:])
    upper = first.whitener @ explained.mT @ second.residualiser
    return xp.block([[first.tableau, upper], [lower, second.tableau]])[..., :size, :size]


# Equal halves are then traced once.
_shared_halves = jax.jit(_sweep_halves)
