"""`Scan`: the test of each candidate column."""

from typing import Any, NamedTuple, Self

import numpy as np

from regrax.backend.arrays import Array
from regrax.many.scan import CandidateTests
from regrax.report.common import interval_columns
from regrax.report.scan import scan_report
from regrax.report.tables import Report
from regrax.results import tails
from regrax.results.base import Result, around, field, tidy_frame
from regrax.results.names import BatchLabels


class ScanArrays(NamedTuple):
    tests: CandidateTests
    member: Array

    @property
    def status(self) -> Array:
        return self.tests.status


class Scan(Result):
    """The test of each candidate's coefficient in its own model. Shapes are the batch, (m,)."""

    _arrays: ScanArrays
    labels: BatchLabels

    coef = field("tests.coef", "(m,) The candidate's coefficient; NaN if the covariates span it.")
    se = field("tests.se", "(m,) Its standard error.")
    t = field("tests.t", "(m,) coef / se.")
    df_t = field("tests.df_t", "(m,) Degrees of freedom of the t test.")
    nobs = field("tests.nobs", "(m,) Observations in the candidate's model.")
    df_resid = field("tests.df_resid", "(m,) nobs less the rank of that model.")
    ss_residual = field("tests.ss_residual", "(m,) Its residual sum of squares.")
    sigma = field("tests.sigma", "(m,) Its standard error of the estimate.")
    partial_r2 = field("tests.partial_r2", "(m,) The share it explains of what covariates leave.")

    @property
    def p(self) -> Array:
        """(m,) Two-sided p-values of `t`, computed when read."""
        return tails.t_two_sided(self.t, self.df_t)

    @property
    def log_p(self) -> Array:
        """(m,) The natural logarithm of `p`, accurate also where `p` underflows to 0."""
        return tails.log_t_two_sided(self.t, self.df_t)

    @property
    def candidates(self) -> Array:
        """(m,) The candidates' names if they came as a frame, and else their positions."""
        names, positions = self.labels.names, self._arrays.member
        return positions if names is None else names.at(positions)

    def named(self, name: str) -> Self:
        """The test of one named candidate."""
        if self.labels.names is None:
            raise TypeError("These candidates have no names; pick one by position, as in scan[0].")
        return self[..., self.labels.names.find(name, self._arrays.member)]

    def conf_int(self, level: float = 0.95) -> Array:
        """(m, 2) Confidence intervals, coef ± critical t · se."""
        return around(self.coef, self.se, self.df_t, level)

    def _columns(self) -> dict[str, Array]:
        names = ("coef", "se", "t", "p", "log_p", "partial_r2", "nobs")
        return {name: getattr(self, name) for name in names}

    def summary(self) -> Report:
        """The strongest candidates, and the spread over all, as a readable report."""
        host = self._on_host()
        return scan_report(self.labels, host.candidates, host._columns(), host.status)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame with one row for each candidate."""
        columns = self._columns() | interval_columns(self.conf_int(level))
        return tidy_frame(self.shape, {}, columns, {"candidate": np.asarray(self.candidates)})

    def _describe(self) -> str:
        return f"candidate={self.candidates}, coef={self.coef:.4g}, se={self.se:.4g}"
