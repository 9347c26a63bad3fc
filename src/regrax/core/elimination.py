"""Gram-Schmidt on a Gram matrix, by Gauss-Jordan elimination.

This stands in for LAPACK, whose batched calls can deadlock JAX 0.10 on the CPU.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from regrax.core.arrays import Array, divide, root
from regrax.core.staging import precisely

_LARGEST_UNSPLIT = 36


class Elimination(NamedTuple):
    """For G = A'A: each column of A regressed on the usable columns before it."""

    # Column j holds the regression's coefficients above the diagonal, its residual sum of
    # squares on it, and the residual's products with the later columns below it.
    tableau: Array
    usable: Array

    @property
    def pivots(self) -> Array:
        return jnp.diagonal(self.tableau)

    @property
    def residualiser(self) -> Array:
        """The unit upper triangle U for which the columns of A U are those residuals."""
        return jnp.eye(len(self.usable), dtype=self.tableau.dtype) - jnp.triu(self.tableau, 1)

    @property
    def inverse_lengths(self) -> Array:
        return jnp.where(self.usable, divide(1.0, root(self.pivots)), 0)

    @property
    def whitener(self) -> Array:
        """T for which A T has orthonormal columns, and zeros for those that are not usable."""
        return self.residualiser * self.inverse_lengths

    @property
    def triangle(self) -> Array:
        """R of A = Q R."""
        return (jnp.tril(self.tableau) * self.inverse_lengths).T


def eliminate(gram: Array, floors: Array) -> Elimination:
    """Eliminate in order, passing over each column whose pivot is not above its floor."""
    sweep = _sweep if len(gram) <= _LARGEST_UNSPLIT else _sweep_halves
    tableau = sweep(gram, floors) if len(gram) > 1 else gram
    return Elimination(tableau, jnp.diagonal(tableau) > floors)


def _sweep_lanes(grams: Array, floors: Array) -> Array:
    """Tableaus side by side along the last axis, so that each step is on whole vectors."""
    position = jnp.arange(len(grams))[:, None]

    def step(tableau: Array, column: tuple[Array, Array]) -> tuple[Array, None]:
        j, floor = column
        row = _at(tableau, j, 0)
        pivot = _at(row, j, 0)
        usable, later = pivot > floor, position > j
        ratios = row * jnp.where(usable, 1 / jnp.where(usable, pivot, 1), 0)
        factors = _at(tableau, j, 1)
        if grams.shape[-1] > 1:
            # XLA would work these out again for every entry of the tableau.
            ratios, factors = lax.optimization_barrier((ratios, factors))
        reduced = jnp.where((position == j)[:, None], ratios, tableau - factors[:, None] * ratios)
        return jnp.where(later, reduced, tableau), None

    return lax.scan(step, grams, (position[:-1, 0], floors[:-1]))[0]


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

    def plainly(gram: Array) -> Array:
        return _sweep_lanes(gram[..., None], primals[1][:, None])[..., 0]

    return jax.jvp(plainly, primals[:1], tangents[:1])


def _at(array: Array, index: Array, axis: int) -> Array:
    return lax.dynamic_index_in_dim(
        array, index, axis, keepdims=False, allow_negative_indices=False
    )


@jax.jit
def _sweep_halves(gram: Array, floors: Array) -> Array:
    """The same tableau, with nearly all the work in matrix products. Equal halves share code."""
    size = len(gram)
    half = -(-size // 2)
    gram, floors = jnp.pad(gram, (0, size % 2)), jnp.pad(floors, (0, size % 2))
    first = eliminate(gram[:half, :half], floors[:half])
    lower = gram[half:, :half] @ first.residualiser
    explained = lower * first.inverse_lengths
    second = eliminate(gram[half:, half:] - explained @ explained.T, floors[half:])
    upper = first.whitener @ explained.T @ second.residualiser
    return jnp.block([[first.tableau, upper], [lower, second.tableau]])[:size, :size]
