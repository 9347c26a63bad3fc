"""The rows of a fitted model in its orthonormal basis: the start of every second pass."""

from typing import NamedTuple, Protocol

from regrax.backend.arrays import Array, Tree, by_precision, constant, epsilon, namespace, where
from regrax.fit.moments import Scaling
from regrax.fit.rows import Model, Rows
from regrax.fit.solve import Solution
from regrax.linalg.products import gram_of, transformed


class Fitted(NamedTuple):
    """What turns raw rows into basis rows and residuals."""

    model: Model
    # Its `transform` gives the p columns of the orthonormal basis.
    scaling: Scaling
    coef: Array
    mass: Array
    # About how far from orthonormal the basis rows come out, through rounding.
    error: Array

    @classmethod
    def of(cls, solution: Solution, model: Model) -> "Fitted":
        design, response = solution
        p = len(design.shift) + model.intercept
        basis = design.basis(model)[:p, :p]
        scaling = Scaling(design.shift, response.shift, response.scale, basis)
        error = 8 * epsilon(basis) * constant(design.condition(model))
        return cls(model, scaling, response.coef[:p], design.total_mass(model), error)

    def scores(self, rows: Rows, fresh: Array = None) -> "Scores":
        """Rows that are not `fresh` keep their values, but count for nothing."""
        rows, model = rows.finite(), self.model
        columns = rows.columns(self.scaling.shift, model.intercept)
        residuals = self.scaling.target(rows, model) - self.coef @ columns
        weights = model.real.type(1) if rows.weights is None else rows.kept(rows.weights)
        counts = rows.counts(model.real)
        counts = counts if fresh is None else where(fresh, counts, 0)
        basis = Columns(transformed(columns, self.scaling.transform))
        return Scores(basis, residuals, weights, counts, self.error, rows.labels)


class Basis(Protocol):
    """Orthonormal columns q, of shape (p, n)."""

    @property
    def values(self) -> Array: ...

    def squared_lengths(self) -> Array:
        """q'q for each row."""

    def gram(self, weights: Array) -> Array:
        """The weighted sum of q q' over rows."""


class Columns(NamedTuple):
    values: Array

    def squared_lengths(self) -> Array:
        return (self.values * self.values).sum(axis=0)

    def gram(self, weights: Array) -> Array:
        return gram_of(self.values, weights)


class Scores(NamedTuple):
    """One observation's score is weight * residual * q, and a row stands for `counts` of them."""

    basis: Basis
    residuals: Array
    weights: Array
    counts: Array
    error: Array
    labels: Tree = None

    def leverage(self) -> Array:
        return self.weights * self.basis.squared_lengths()

    def row_totals(self) -> Array:
        return self.basis.values * (self.counts * self.weights * self.residuals)


def leverage_margin(error: Array) -> Array:
    """A leverage within this of 1 is taken to be 1; `error` is that of the basis rows."""
    return namespace(error).maximum(by_precision(error, double=1e-11, single=1e-4), error)
