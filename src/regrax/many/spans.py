"""HC0 to HC3 for all the windows that end in one tile, from the span of rows that they cover.

The span's outer products are formed once, so the windows' meats are one matrix product.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from regrax.core.arrays import Array, Tree, divide, epsilon, static
from regrax.core.chunking import Work, sum_chunks
from regrax.core.contrasts import Robust
from regrax.core.design import is_moderate
from regrax.core.moments import target
from regrax.core.rows import Rows
from regrax.core.statistics import Summary
from regrax.core.status import UNFINISHED, flag
from regrax.inference.heteroskedastic import Heteroskedastic
from regrax.inference.scores import Fitted, Scores
from regrax.many.paired import Rebased, stored_products
from regrax.many.sums import is_tame
from regrax.many.windows import Windows

_ROWS_AT_ONCE = 512


class Span(NamedTuple):
    """Takes the place of one window's rows. Only `end` differs within a tile."""

    rows: Rows
    windows: Windows
    tile: Array
    anchor: tuple[Array, Array]
    end: Array


@static
class OverSpan:
    """The `Covariance` for a `Span`. It leaves UNFINISHED what raw products cannot hold."""

    kind: Heteroskedastic

    def robust(self, span: Tree, fitted: Fitted, summary: Summary) -> tuple[Robust, Array]:
        length = span.windows.length + span.windows.tile
        work = Work(length, 8 * (len(fitted.coef) ** 2 + 128), efficient_step=_ROWS_AT_ONCE)
        offsets = jnp.arange(length, dtype=np.int32)
        sums, wild = sum_chunks(_span_sums, work, offsets, span, fitted, self.kind)
        robust = self.kind.finish(sums, summary)
        # Raw products magnify rounding by the square of the condition number.
        eps = epsilon(robust.ratio)
        noise = fitted.error**2 / eps * jnp.max(jnp.diagonal(robust.ratio))
        sizes = divide(summary.ss_residual, summary.nobs * jnp.diagonal(fitted.basis) ** 2)
        doubtful = (wild > 0) | ~jnp.all(is_moderate(sizes))
        fitted_at_all = (summary.status == 0) & (summary.nobs > 0)
        return robust._replace(floor=robust.floor + noise), flag(
            doubtful & fitted_at_all, UNFINISHED
        )


def _span_sums(
    fresh: Array, offsets: Array, span: Span, fitted: Fitted, kind: Heteroskedastic
) -> tuple[tuple[Array, Array], Array]:
    windows, model = span.windows, fitted.model
    index = span.tile * windows.tile - windows.length + offsets
    rows = windows.rows_at(span.rows, index).keeping(fresh).finite()
    columns = rows.columns(span.anchor[0], model.intercept)
    z = target(rows, span.anchor[1], 1.0, model)
    # A row whose products overflow must not reach the windows that do not hold it.
    tame = is_tame(columns).all(axis=0)
    columns = jnp.where(tame, columns, 0)
    inside = (index <= span.end) & (index > span.end - windows.length)
    residuals = jnp.where(inside, z - fitted.coef @ columns, 0)
    counts = jnp.where(inside, rows.counts(model.real), 0)
    weights = 1.0 if rows.weights is None else jnp.where(inside, rows.kept(rows.weights), 0)
    basis = Rebased(columns, stored_products(columns), fitted.basis)
    scores = Scores(basis, residuals, weights, counts, fitted.error)
    return kind.sums(scores), counts @ (~tame).astype(model.real)
