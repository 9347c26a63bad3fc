"""Derivatives of a solution: through one more pass from it, in place of the loops that found it.

That pass gives the exact solution for any nearby data, so higher derivatives hold too.
"""

from typing import NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array, finite, where
from regrax.fit.moments import ResponseMoments, Scaling, Tally
from regrax.fit.response import response_of
from regrax.fit.rows import Model, Reduce, Rows
from regrax.fit.solve import Solution
from regrax.linalg.elimination import eliminate
from regrax.linalg.products import gram_of


class _Sums(NamedTuple):
    tally: Tally
    # Of the known basis, then z, then the known residual.
    gram: Array
    columns: Array
    spread: tuple[Array, Array] | None


def replayed(known: Solution, rows: Rows, model: Model, reduce: Reduce) -> Solution:
    """`known` as a smooth function of the rows."""
    design, response = jax.tree.map(finite, known)
    # A solution that is about to be replaced may overflow, and 0 times that would be NaN.
    rows = rows.finite().keeping(jax.numpy.full(rows.X.shape[0], known.converged))
    scaling = Scaling(design.shift, response.shift, response.scale, design.transform)
    tally, gram, sums, spread = reduce(_sums, rows, scaling, response.coef, model)
    q = len(sums)
    swept = eliminate(gram[:q, :q], where(design.aliased, np.inf, 0).astype(gram.dtype))
    change = where(design.aliased, swept.residualiser, swept.whitener)
    design = design._replace(transform=design.transform @ change, sums=sums, tally=tally)
    moments = ResponseMoments(gram[q, :q], gram[q, q], spread)
    effects = where(design.fitted(model), gram[-1, :q] @ change, 0)
    step = design.basis(model) @ effects
    smooth = response_of(design, change, moments, scaling, model)._replace(
        coef=response.coef + step,
        intercept=response.intercept + step @ design.at_origin(model) / response.scale,
        ss_residual=gram[-1, -1] - effects @ effects,
    )
    return Solution(design, smooth)


def _sums(rows: Rows, scaling: Scaling, coef: Array, model: Model) -> _Sums:
    columns, z = rows.probe_columns(scaling.shift, model), scaling.target(rows, model)
    joint = jax.numpy.vstack([scaling.transform.T @ columns, z, z - coef @ columns])
    sums = rows.weigh(columns).sum(axis=1)
    return _Sums(
        Tally.of(rows, model), gram_of(joint, rows.mass()), sums, scaling.spread(rows, model)
    )
