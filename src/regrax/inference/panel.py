"""Newey-West within the units of a panel, and Driscoll-Kraay, whatever the order of the rows."""

import numpy as np

from regrax.backend.arrays import Array, namespace, segment_sum, sliced, static
from regrax.backend.control import scan
from regrax.fit.summary import Summary
from regrax.inference.autocorrelated import automatic_lags, bartlett
from regrax.inference.covariance import Context, Covariance, Dependence, Meat
from regrax.inference.scores import Scores


@static
class Panel(Covariance):
    """The rows' labels are their unit and period. Driscoll-Kraay puts all rows in one unit."""

    lags: int | None
    n_units: int
    n_periods: int
    # Whether tests have the periods less one as their degrees of freedom.
    counts_periods: bool

    dependence = Dependence.PANEL

    def units(self) -> int:
        return self.n_units * self.n_periods

    def sums(self, scores: Scores, summary: Summary) -> tuple[Array, Array]:
        """The scores of each period and unit, and each period's observations."""
        unit, period = scores.labels
        cells = segment_sum(scores.row_totals().T, period * self.n_units + unit, self.units())
        return cells, segment_sum(scores.counts, period, self.n_periods)

    def meat(self, sums: tuple[Array, Array], context: Context) -> Meat:
        (cells, counts), xp = sums, namespace(sums)
        periods = (counts > 0).sum().astype(cells.dtype)
        longest = int(automatic_lags(self.n_periods)) if self.lags is None else self.lags
        reach = min(longest, self.n_periods - 1)
        weights = bartlett(
            reach, automatic_lags(periods) if self.lags is None else self.lags, cells
        )
        history = xp.pad(cells, ((reach * self.n_units, 0), (0, 0)))

        def add_lag(total: Array, lag: tuple[Array, Array]) -> tuple[Array, None]:
            return total + lag[1] * sliced(history, lag[0], len(cells)), None

        starts = (reach - np.arange(reach + 1)) * self.n_units
        half = cells.T @ scan(add_lag, xp.zeros_like(cells), (starts, weights))[0]
        df = periods - 1 if self.counts_periods else context.df_resid
        return Meat(half + half.T, df, df)
