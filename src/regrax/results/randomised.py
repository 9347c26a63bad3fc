"""`WildTest` and `PermutationTest`."""

from dataclasses import replace
from typing import Any

import numpy as np

from regrax.backend.arrays import Array, static
from regrax.inputs import checks
from regrax.inputs.precision import Precision
from regrax.report.common import (
    batch_title,
    columns_table,
    interval_columns,
    rows_table,
    status_notes,
)
from regrax.report.tables import Report
from regrax.resampling.wild_test import invert
from regrax.results.base import Result, field, tidy_frame
from regrax.runtime.batching import Batched, map_models
from regrax.runtime.sharding import on_shards


@static
class Described:
    term: str
    description: str
    job: Any
    outcomes: tuple[str, ...] | None = None


class WildTest(Result):
    """The result of `wild_test`."""

    estimate = field("estimate", "(...) The coefficient.")
    se = field("se", "(...) Its robust standard error.")
    t = field("t", "(...) (estimate - null) / se.")
    p = field("p", "(...) The share of bootstrap t values that are at least as extreme.")

    @property
    def n_resamples(self) -> int:
        """How many draws were made, or sign patterns run through."""
        return int(self.labels.job.count)

    @property
    def enumerated(self) -> bool:
        """Whether every sign pattern was used, so that `p` has no Monte Carlo error."""
        return bool(self.labels.job.enumerated)

    def conf_int(self, level: float = 0.95) -> Array:
        """(..., 2) The outermost nulls that the same draws do not reject; infinite if none is."""
        level, job = checks.checked_level(level), self.labels.job
        batch = Batched.of(self._arrays, len(self.shape))
        clusters, p = self._arrays.forms.response.shape[-2:]
        size = job.count * job.work(clusters, p, 8).item_bytes
        precision = Precision.of((self._arrays, level))
        return precision.run(on_shards, map_models, invert, batch, level, job, model_bytes=size)

    def _columns(self, level: float, shown: float | None) -> dict[str, Array]:
        host = self._on_host()
        columns = {"estimate": host.estimate, "se": host.se, "t": host.t, "p": host.p}
        columns |= interval_columns(self.conf_int(level), shown)
        return {name: np.asarray(values)[..., None] for name, values in columns.items()}

    def summary(self, level: float = 0.95) -> Report:
        """The test and its interval as a readable report."""
        block = columns_table("", [self.labels.term], self._columns(level, level))
        notes = [self.labels.description, *status_notes(self.status)]
        return Report(batch_title("Wild bootstrap test", self.shape), [block], notes)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame with one row for each model."""
        return tidy_frame(self.shape, {"term": [self.labels.term]}, self._columns(level, None))

    def _describe(self) -> str:
        return f"term={self.labels.term!r}, t={self.t:.4g}, p={self.p:.4g}"


class PermutationTest(Result):
    """The result of `permutation_test`. Several outcomes are the last axis of its shape."""

    estimate = field("estimate", "(...) The coefficient.")
    t = field("t", "(...) Its classical t.")
    p = field("p", "(...) (1 + rearrangements with as extreme a t) / (1 + n_resamples).")
    p_fwer = field("p_fwer", "(...) The same, against each rearrangement's most extreme outcome.")

    def _columns(self) -> dict[str, Array]:
        host = self._on_host()
        return {name: getattr(host, name) for name in ("estimate", "t", "p", "p_fwer")}

    @property
    def _outcomes(self) -> Any:
        names = self.labels.outcomes
        return names if names and self.shape[-1:] == (len(names),) else None

    def __getitem__(self, index: Any) -> "PermutationTest":
        picked = super().__getitem__(index)
        return PermutationTest(picked._arrays, replace(self.labels, outcomes=None))

    def summary(self) -> Report:
        """The tests as a readable report, or their spread if there are many."""
        columns = {name: np.atleast_1d(values) for name, values in self._columns().items()}
        block = rows_table("Outcome", columns, self._outcomes)
        notes = [self.labels.description, *status_notes(self.status)]
        return Report(f"Permutation test of {self.labels.term}", [block], notes)

    def to_frame(self) -> Any:
        """A pandas frame with one row for each model and outcome."""
        axes = {"outcome": self._outcomes or range(self.shape[-1])} if self.shape else {}
        return tidy_frame(self.shape[:-1], axes, self._columns())

    def _describe(self) -> str:
        return f"term={self.labels.term!r}, t={self.t:.4g}, p={self.p:.4g}"
