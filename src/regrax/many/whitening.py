"""Solving on columns that are nearly orthonormal, and carrying the solution back to X.

Sums of raw products lose digits with the square of X's condition number. When many models share
X, it pays to whiten it once: the loss then follows the condition number itself.
"""

from typing import NamedTuple

import jax.numpy as jnp

from regrax.core.arrays import Array, divide, root
from regrax.core.design import Design, tolerated_amplification
from regrax.core.moments import Model, probe_columns
from regrax.core.response import Response
from regrax.core.rows import Rows, with_constant


class Whitening(NamedTuple):
    """`design` is of all the rows. An *inner* fit is one to `columns`."""

    design: Design
    # Which probe columns have a whitened one; the others are zeros.
    used: Array

    @classmethod
    def of(cls, design: Design, model: Model, *, keeps_ones: bool) -> "Whitening":
        """The column of ones stays as it is if it is the intercept, or else is kept or dropped."""
        ones, used = 0 if model.intercept else -1, ~design.aliased
        if not (model.intercept or keeps_ones):
            return cls(design, used.at[ones].set(False))
        transform = jnp.asarray(design.transform).at[:, ones].set(0).at[ones, ones].set(1)
        return cls(design._replace(transform=transform), used.at[ones].set(True))

    def columns(self, rows: Rows, model: Model) -> Array:
        transform = jnp.where(self.used, self.design.transform, 0)
        return transform.T @ probe_columns(rows, self.design.shift, model)

    def outer_design(self, inner: Design, model: Model) -> Design:
        design = self.design
        share = divide(inner.total_mass(model), design.total_mass(model))
        limit = tolerated_amplification(design.lengths)
        reliable = design.settled & (design.condition(design.lengths, model) < limit)
        return design._replace(
            transform=design.transform @ inner.transform,
            aliased=design.aliased | inner.aliased,
            lengths=design.lengths * root(share),
            sums=inner.sums,
            tally=inner.tally,
            settled=inner.settled & reliable,
            status=design.status | inner.status,
        )

    def outer_response(self, inner: Response, design: Design, model: Model) -> Response:
        """`design` is the outer one."""
        coef = self.design.transform @ inner.coef
        origin = with_constant(-design.shift, 1.0, last=not model.intercept)
        ingredients = jnp.sum((coef * design.lengths) ** 2)
        resolved = ingredients <= tolerated_amplification(coef) ** 2 * inner.ss_residual
        return inner._replace(
            coef=coef, intercept=inner.shift + coef @ origin, settled=inner.settled & resolved
        )
