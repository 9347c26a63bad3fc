"""The effects of factors on columns, from the columns' sums by level. No dummies are formed.

The first factor, which has the most levels, is removed exactly by its means. The effects of the
others solve a system in the space of their levels, by conjugate gradients.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array, by_precision, constant, divide, epsilon, namespace, where
from regrax.backend.control import iterate
from regrax.fit.levels import Factor

_MOST_STEPS = 10_000
# On the host, a sparse system is multiplied out once it has taken this many steps.
_STEPS_BEFORE_FORMING = 16
# Cross-tabulations are dense up to this many later levels, and this many cells for each row.
_MOST_DENSE_LEVELS, _MOST_CELLS_PER_ROW = 1024, 4


def resolution(array: Array) -> float:
    """The share of a column's length that may be error once it is demeaned."""
    return by_precision(array, double=1e-10, single=1e-4)


def level_effects(
    sums: list[Array],
    squares: Array,
    mass: Array,
    factors: list[Factor],
    masses: list[Array],
    references: list[Array],
) -> tuple[list[Array], Array]:
    """For each factor, (levels, m); and whether they have converged.

    `sums` are weighted, as are the columns' `squares`. Each level of a later factor has a reference
    level, the lowest that it is linked to, whose effect is made 0.
    """
    xp, (first, *others), inverse = namespace(sums, mass), factors, divide(1.0, masses[0])[:, None]
    if not others:
        return [sums[0] * inverse], xp.ones((), bool)
    later = sum(factor.size for factor in others)
    is_dense = later <= min(_MOST_DENSE_LEVELS, _MOST_CELLS_PER_ROW * len(mass) // first.size)
    tabulated: Any = _dense if is_dense else _sparse if xp is np else _ByRows
    across, among = tabulated([first], others, mass), tabulated(others, others, mass)
    right = _split(xp.concatenate(sums[1:]) - across.T @ (sums[0] * inverse), others)
    # The right side adds up to 0 over each linked set, but for rounding that no effects fit.
    for j, (own, sets) in enumerate(zip(masses[1:], references, strict=True)):
        linked = Factor(sets, len(sets))
        right[j] -= own[:, None] * linked.by_row(
            divide(linked.sums(right[j]), linked.sums(own)[:, None])
        )
    problem = (
        xp.concatenate(right),
        constant(xp.concatenate(masses[1:]))[:, None],
        constant(squares),
    )

    def unformed(effects: Array) -> Array:
        return among @ effects - across.T @ (across @ effects * inverse)

    converged = False
    if xp is np and not is_dense:
        solved, converged = _conjugate_gradients(unformed, *problem, _STEPS_BEFORE_FORMING)
    if xp is not np and not is_dense:
        solved, converged = _solved(unformed, *problem)
    elif not converged:
        system = among - across.T @ (across * inverse)
        solved, converged = _solved(lambda effects: system @ effects, *problem)
    effects = [x - x[own] for x, own in zip(_split(solved, others), references, strict=True)]
    return [(sums[0] - across @ xp.concatenate(effects)) * inverse, *effects], converged


def _split(table: Array, factors: list[Factor]) -> list[Array]:
    edges = itertools.accumulate((factor.size for factor in factors), initial=0)
    return [table[start:stop] for start, stop in itertools.pairwise(edges)]


def _dense(left: list[Factor], right: list[Factor], mass: Array) -> Array:
    """The mass of the rows that each level on the left shares with each on the right."""

    def block(a: Factor, b: Factor) -> Array:
        return Factor(a.codes * b.size + b.codes, a.size * b.size).sums(mass).reshape(a.size, -1)

    return namespace(mass).block([[block(a, b) for b in right] for a in left])


def _sparse(left: list[Factor], right: list[Factor], mass: Array) -> Any:
    # Imported here because most fits never need it.
    from scipy import sparse

    def block(a: Factor, b: Factor) -> Any:
        if a is b:
            return sparse.diags_array(a.sums(mass), format="csr")
        if a.size * b.size <= len(mass):
            return sparse.csr_array(_dense([a], [b], mass))
        return sparse.csr_array((mass, (a.codes, b.codes)), (a.size, b.size))

    return sparse.block_array([[block(a, b) for b in right] for a in left], format="csr")


class _ByRows(NamedTuple):
    """That table as a matrix of fixed shape, for JAX, which multiplies by a pass over the rows."""

    left: list[Factor]
    right: list[Factor]
    mass: Array

    @property
    def T(self) -> "_ByRows":
        return _ByRows(self.right, self.left, self.mass)

    def __matmul__(self, table: Array) -> Array:
        parts = zip(self.right, _split(table, self.right), strict=True)
        values = sum(factor.by_row(part) for factor, part in parts) * self.mass[:, None]
        return jax.numpy.concatenate([factor.sums(values) for factor in self.left])


def _solved(
    operator: Callable[[Array], Array], right: Array, diagonal: Array, energy: Array
) -> tuple[Array, Array]:
    """The system is singular but consistent. Derivatives solve it for another right side."""
    if namespace(right) is np:
        return _conjugate_gradients(operator, right, diagonal, energy)

    def solve(*_: object) -> tuple[Array, Array]:
        solution, converged = _conjugate_gradients(operator, right, diagonal, energy)
        return solution, converged.astype(right.dtype)

    def for_tangents(linear: Callable[[Array], Array], given: Array) -> Array:
        def own(product: Callable[[Array], Array], side: Array) -> Array:
            size = divide(side * side, diagonal).sum(axis=0) * by_precision(
                side, double=1e6, single=16
            )
            return _conjugate_gradients(product, side, diagonal, size)[0]

        return jax.lax.custom_linear_solve(linear, given, own, symmetric=True)

    solution, converged = jax.lax.custom_root(
        lambda x: operator(x) - right,
        jax.numpy.zeros_like(right),
        solve,
        for_tangents,
        has_aux=True,
    )
    return solution, converged > 0


class _Search(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    # The residual's squared length under the preconditioner, or 0 for a column that is finished.
    size: Array


def _conjugate_gradients(
    operator: Callable[[Array], Array], right: Array, diagonal: Array, energy: Array, limit: int = 0
) -> tuple[Array, Array]:
    """A column stops when its residual is rounding beside a sum of squares of `energy`."""
    enough, inverse = (
        by_precision(right, double=1e-14, single=1e-6) ** 2 * energy,
        divide(1.0, diagonal),
    )

    def measured(residual: Array) -> Array:
        size = (residual * residual * inverse).sum(axis=0)
        return where(size > enough, size, 0)

    def step(search: _Search) -> _Search:
        direction = search.direction
        product = operator(direction)
        curvature = (direction * product).sum(axis=0)
        # Only rounding is left once the direction lies where the system is singular.
        flat = curvature <= 8 * epsilon(right) * (direction * direction * diagonal).sum(axis=0)
        length = where(flat, 0, divide(search.size, curvature))
        residual = search.residual - length * product
        size = where(length > 0, measured(residual), 0)
        onward = residual * inverse + divide(size, search.size) * direction
        return _Search(search.solution + length * direction, residual, onward, size)

    start = _Search(namespace(right).zeros_like(right), right, right * inverse, measured(right))
    found = iterate(step, start, lambda search: (search.size == 0).all(), limit or _MOST_STEPS)
    return found.solution, (found.size == 0).all()
