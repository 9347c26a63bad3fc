"""What every robust covariance provides.

A sandwich is bread, meat and bread. In the orthonormal basis the bread is the identity, so a
covariance is only its meat.
"""

import abc
import enum
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from regrax.backend.arrays import Array, Tree, divide, epsilon, namespace, static
from regrax.fit.geometry import Robust
from regrax.fit.rows import Model
from regrax.fit.statistics import Estimate, statistics
from regrax.fit.summary import Summary
from regrax.inference.scores import Scores


class Dependence(enum.Enum):
    """Between which errors a covariance, or a resampling scheme, allows for correlation."""

    NONE = "none"
    CLUSTERS = "clusters"
    TIME = "autocorrelation"
    PANEL = "units and periods"


class Meat(NamedTuple):
    """The variance of the sum of the scores, (p, p)."""

    matrix: Array
    # Degrees of freedom of the t tests, a scalar or (p,), and the denominator's for F tests.
    t_df: Array
    f_df: Array
    # Spans the directions that one row or cluster determines alone, or None.
    undetermined: Array = None
    status: Array = 0


class Context(NamedTuple):
    """The fit whose scores were summed."""

    summary: Summary
    # About how far from orthonormal its basis rows are, through rounding.
    error: Array
    # `reduce(function, items, *shared)` adds up `function(fresh, chunk, *shared)` over chunks.
    reduce: Callable[..., Tree]
    # The share of the largest variance that may be rounding, if the sums were of raw products.
    rounding: Array = None

    @property
    def df_resid(self) -> Array:
        return self.summary.df_resid.astype(self.error.dtype)


class Covariance(abc.ABC):
    """A compile-time constant. Any labels that it needs ride in the rows."""

    dependence: ClassVar[Dependence] = Dependence.NONE

    @abc.abstractmethod
    def sums(self, scores: Scores, summary: Summary) -> Tree:
        """Whatever `meat` needs of some rows, as arrays that add up over chunks of them."""

    @abc.abstractmethod
    def meat(self, sums: Tree, context: Context) -> Meat:
        """From the sums over all rows."""

    def reach(self) -> int:
        """How many earlier rows a row's terms depend on."""
        return 0

    def units(self) -> int:
        """How many clusters have sums of their own."""
        return 0

    def resample_width(self, n: int, p: int) -> int:
        """How many numbers it holds at a time for one resample."""
        return 5 * n // 2

    def within(self, n: int) -> "Covariance":
        """The same covariance for models of at most n rows, whose labels are numbered afresh."""
        return self

    def estimate(self, sums: Tree, context: Context) -> Estimate:
        """Every statistic of the fit, under this covariance."""
        summary, meat = context.summary, self.meat(sums, context)
        xp, eps = namespace(summary, meat.matrix), epsilon(context.error)
        variance = divide(summary.ss_residual, context.df_resid)
        rounding = divide((64 * eps) ** 2 * summary.ss_total, variance)
        floor = xp.minimum(xp.maximum(rounding, eps), 1e-4) + context.error**2
        ratio = divide(meat.matrix, variance)
        if context.rounding is not None:
            floor += context.rounding * ratio.diagonal().max()
        robust = Robust(ratio, floor, meat.undetermined, meat.t_df.reshape(-1), meat.f_df)
        return statistics(summary._replace(status=summary.status | meat.status), robust)


@static
class Method:
    """How to fit. A `covariance` of None is the classical one."""

    model: Model
    covariance: Covariance | None = None

    def within(self, n: int) -> "Method":
        return Method(self.model, self.covariance and self.covariance.within(n))
