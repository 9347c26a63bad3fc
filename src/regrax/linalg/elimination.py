"""Gram-Schmidt on a Gram matrix, by Gauss-Jordan elimination.

This stands in for LAPACK, whose batched calls can deadlock JAX 0.10 on the CPU.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import (
    Array,
    barrier,
    divide,
    entry_at,
    is_fixed,
    namespace,
    root,
    sliced,
    where,
    with_slice,
)
from regrax.backend.control import precisely, repeat
from regrax.backend.placement import free_axes
from regrax.backend.profile import profile_of
from regrax.backend.varying import varying

_WIDEST_UNCUT = 36
# Each panel takes a pass over the whole matrix, so a very wide one has wider panels, cut in turn.
_MOST_PANELS = 12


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

    `gram` is (..., q, q) and symmetric, and `floors` is (q,).
    """
    on_host = namespace(gram, floors) is np
    tableau = _tableau(gram, floors) if on_host else _differentiable(*varying((gram, floors)))
    return Elimination(tableau, tableau.diagonal(0, -2, -1) > floors)


def _tableau(gram: Array, floors: Array) -> Array:
    size = gram.shape[-1]
    if size <= 1:
        return gram
    if size > _WIDEST_UNCUT:
        return _sweep_panels(gram, floors)
    if namespace(gram, floors) is np:
        # Reversing the axes puts any batch last, and the matrices are symmetric.
        return _sweep_lanes(gram.T, floors).T.mT
    sweep: Any = _sweep
    for _ in gram.shape[:-2]:
        sweep = jax.vmap(sweep, (0, None))
    return sweep(gram, floors)


_differentiable = jax.custom_jvp(_tableau)


@_differentiable.defjvp
@precisely
def _tableau_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """U'GU is diagonal, so dU = -US, where S is the part of U' dG U above it, over the pivots."""
    swept = eliminate(*primals)
    above, residualiser = _patterns(swept.tableau)[0], swept.residualiser
    moved = tangents[0] @ residualiser
    inverses = divide(1.0, where(swept.usable, swept.pivots, 0))[..., None]
    slopes = where(above, inverses * (residualiser.mT @ moved), 0)
    below = moved - where(above, 0, swept.tableau) @ slopes
    return swept.tableau, where(above, residualiser @ slopes, below)


def _sweep_lanes(grams: Array, floors: Array) -> Array:
    """Tableaus side by side along any last axes, so that each step is on whole vectors."""
    xp = namespace(grams, floors)
    position = np.arange(len(grams), dtype=np.int32).reshape(-1, *[1] * (grams.ndim - 2))

    def step(j: Array, tableau: Array) -> Array:
        row, factors = entry_at(tableau, j), entry_at(tableau, j, 1)
        pivot = entry_at(row, j)
        usable = pivot > entry_at(floors, j)
        ratios = row * where(usable, 1 / where(usable, pivot, 1), 0)
        if pivot.size != 1:
            # XLA would work these out again for every entry of the tableau.
            ratios, factors = barrier((ratios, factors))
        reduced = where((position == j)[:, None], ratios, tableau - factors[:, None] * ratios)
        return where(position > j, reduced, tableau)

    return repeat(step, xp.asarray(grams), len(grams) - 1, short=True)


@jax.custom_batching.custom_vmap
def _sweep_batches(grams: Array, floors: Array) -> Array:
    lanes = grams.shape[-1]
    if is_fixed(lanes) and 1 < lanes < len(grams) // 2:
        singly = jax.vmap(_sweep_lanes, -2, -2)
        return singly(grams[..., None], floors[..., None])[..., 0]
    if not is_fixed(lanes) or lanes % 128 or profile_of().launches_kernels:
        return _sweep_lanes(grams, floors)
    # Entries this far apart would compete for the same few lines of the cache.
    longer = (jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 8)]) for x in (grams, floors))
    return _sweep_lanes(*longer)[..., :lanes]


@_sweep_batches.def_vmap
@precisely
def _more_lanes(size: int, batched: list[bool], *arrays: Array) -> tuple[Array, bool]:
    if any(map(free_axes, arrays)):
        # The batch may be sharded, and joining it to the lanes would move it.
        return jax.vmap(_sweep_lanes, [0 if x else None for x in batched])(*arrays), True

    def joined(array: Array, is_batched: bool) -> Array:
        array = jnp.moveaxis(array if is_batched else lax.broadcast(array, (size,)), 0, -2)
        return array.reshape(*array.shape[:-2], -1)

    tableaus = _sweep_batches(*map(joined, arrays, batched))
    return jnp.moveaxis(tableaus.reshape(*tableaus.shape[:2], size, -1), 2, 0), True


def _sweep(gram: Array, floors: Array) -> Array:
    return _sweep_batches(gram[..., None], floors[:, None])[..., 0]


def _sweep_panels(gram: Array, floors: Array) -> Array:
    """The same tableau, a panel of columns at a time, with nearly all the work in products."""
    xp, size = namespace(gram, floors), gram.shape[-1]
    count = min(-(-size // _WIDEST_UNCUT), _MOST_PANELS)
    width = -(-size // count)
    spare = (0, count * width - size)
    gram, floors = xp.pad(gram, [(0, 0)] * (gram.ndim - 2) + [spare] * 2), xp.pad(floors, spare)
    panel_of = np.arange(count * width, dtype=np.int32) // width

    def step(j: Array, tableau: Array) -> Array:
        start, rows, columns = j * width, gram.ndim - 2, gram.ndim - 1
        panel = sliced(tableau, start, width, columns)
        own = eliminate(sliced(panel, start, width, rows), sliced(floors, start, width))
        panel = panel @ own.residualiser
        explained = with_slice(panel * own.inverse_lengths, start, -own.whitener, rows)
        later = where((panel_of > j)[:, None], explained, 0)
        kept = where((panel_of == j)[:, None] & (panel_of > j), 0, tableau)
        panel = with_slice(panel, start, own.tableau, rows)
        return with_slice(kept - explained @ later.mT, start, panel, columns)

    return repeat(step, gram, count)[..., :size, :size]
