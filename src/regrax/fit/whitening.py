"""The Gram solve on columns that are nearly orthonormal, for models that share X.

Sums of raw products lose digits with the square of X's condition number. When many models share
X, it pays to whiten it once: the loss then follows the condition number itself.
"""

from typing import NamedTuple

from regrax.backend.arrays import Array, divide, namespace, root, updated, where
from regrax.fit.design import Design, design_of
from regrax.fit.moments import ResponseMoments, Scaling, Tally
from regrax.fit.response import response_of
from regrax.fit.rows import Model, Rows
from regrax.fit.solve import Solution


class Whitened(NamedTuple):
    """One model's design, and what makes the whitened columns orthonormal on its rows."""

    design: Design
    change: Array

    def solution(self, moments: ResponseMoments, y_shift: Array, model: Model) -> Solution:
        design, scaling = self.design, Scaling(self.design.shift, y_shift)
        response = response_of(design, self.change, moments, scaling, model, whitened=True)
        return Solution(design, response)


class Whitening(NamedTuple):
    """`design` is of all the rows."""

    design: Design
    # Which probe columns have a whitened one; the others are zeros.
    used: Array

    @classmethod
    def of(cls, design: Design, model: Model, *, keeps_ones: bool) -> "Whitening":
        """The column of ones stays as it is if it is the intercept, or else is kept or dropped."""
        ones, used = model.ones, ~design.aliased
        if not (model.intercept or keeps_ones):
            return cls(design, updated(used, ones, False))
        transform = updated(updated(design.transform, (..., ones), 0), (ones, ones), 1)
        return cls(design._replace(transform=transform), updated(used, ones, True))

    def columns(self, rows: Rows, model: Model) -> Array:
        transform = where(self.used, self.design.transform, 0)
        return transform.T @ rows.probe_columns(self.design.shift, model)

    def on_all_rows(self, gram: Array, model: Model) -> Whitened:
        """From the Gram matrix of `columns`, which rounding has left slightly oblique."""
        gram = gram + namespace(gram).diag(~self.used)
        return self._whitened(gram, self.design.tally, model, self.design.sums)

    def on_some_rows(self, gram: Array, tally: Tally, model: Model) -> Whitened:
        """From the Gram matrix of `columns` over one model's own rows and weights."""
        design, change = self._whitened(gram, tally, model, gram[model.ones])
        return Whitened(design._replace(converged=design.converged & tally.is_exact()), change)

    def _whitened(self, gram: Array, tally: Tally, model: Model, sums: Array) -> Whitened:
        design, shift = self.design, namespace(gram).zeros_like(gram[0, 1:])
        inner = design_of(shift, gram, tally, Model(model.intercept, model.real))
        share = divide(sums[model.ones], design.total_mass(model))
        outer = design._replace(
            transform=design.transform @ inner.transform,
            aliased=design.aliased | inner.aliased,
            lengths=design.lengths * root(share),
            sums=sums,
            tally=tally,
            converged=design.converged & inner.converged,
            status=design.status | inner.status,
        )
        return Whitened(outer, inner.transform)
