"""`Subsets`: fits that each use some of the columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from regrax.backend.arrays import Array, namespace
from regrax.backend.placement import is_traced
from regrax.fit.rows import Model
from regrax.fit.statistics import Estimate
from regrax.inference.covariance import Method
from regrax.inputs import checks
from regrax.inputs.precision import Precision
from regrax.many.subsets import Source, fit_subsets, included_terms
from regrax.results.base import field
from regrax.results.fit import Fit
from regrax.runtime.batching import unflatten_batch
from regrax.runtime.work import Schedule


@dataclass(frozen=True, eq=False)
class Recipe:
    """The shared factor, as a static label."""

    source: Source
    resolution: tuple[float, ...] = ()


class Subsets(Fit):
    """A `Fit` of models that each use some of the columns.

    Every model has all p coefficients; one that it leaves out is NaN, and counts as 0 in
    `predict`.
    """

    masks = field("member", "(..., k) Which columns of X each model uses.")

    @property
    def aliased(self) -> Array:
        """(..., p) Is the column in the model, and collinear with earlier ones?"""
        included = included_terms(self.masks, self.labels.intercept)
        return self._arrays.estimate.geometry.aliased & included

    def best(self, criterion: str = "aic") -> Self:
        """The model with the least "aic" or "bic", or the greatest "adj_r2"; the first of ties."""
        criterion = checks.choice("criterion", criterion, ("aic", "bic", "adj_r2"))
        len(self)
        loss = getattr(self, criterion) * (-1 if criterion == "adj_r2" else 1)
        xp = namespace(loss)
        if not is_traced(loss) and xp.isnan(loss).all():
            raise ValueError(f"No model has a defined {criterion}; see their status.")
        position = xp.argmin(xp.where(xp.isnan(loss), np.inf, loss))
        return self[xp.unravel_index(position, self.shape)]

    @property
    def _estimate(self) -> Estimate:
        recipe = getattr(self.labels, "recipe", None)
        if recipe is None:
            return self._arrays.estimate
        return self._remembered("estimate", lambda: self._rebuilt(recipe))

    def _rebuilt(self, recipe: Recipe) -> Estimate:
        masks = self.masks.reshape(np.prod(self.shape, dtype=int), self.labels.n_columns)
        precision = Precision.of(self.coef)
        method = Method(Model(self.labels.intercept, precision.real, recipe.resolution))

        def rebuild() -> Estimate:
            flat = fit_subsets(masks, recipe.source, method, Schedule())
            return unflatten_batch(flat, shape=self.shape)

        return precision.run(rebuild)
