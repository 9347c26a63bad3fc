"""Schemes that reweight whole rows or clusters: pairs and Bayesian, and leaving one out."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.core import random
from regrax.core.arrays import Array, divide, static
from regrax.core.contrasts import Robust
from regrax.core.rows import Rows
from regrax.inference.clustered import Clustered
from regrax.inference.heteroskedastic import Heteroskedastic
from regrax.inference.scores import Covariance
from regrax.many.paired import stored_products, weighted_gram
from regrax.resampling.sample import Refit, Sample, Totals, reweighted
from regrax.resampling.scheme import (
    Groups,
    Resampled,
    cluster_grams,
    cluster_robust,
    row_robust,
)
from regrax.resampling.slots import Layout, Slots, slots_of


class Units(NamedTuple):
    """The rows or clusters that are drawn."""

    slots: Slots
    # How often each unit occurs in the sample.
    counts: Array
    clusters: Array
    strata: Array

    def by_row(self, values: Array) -> Array:
        return values if self.clusters is None else values[self.clusters]


class UnitTables(NamedTuple):
    """For one copy of each unit. Rows have `stored` outer products, and clusters `grams`."""

    stored: Array
    grams: Array
    nobs: Array
    log_weights: Array
    stored_basis: Array
    whole: Totals

    def totals(self, sample: Sample, counts: Array) -> Totals:
        weights = counts.astype(sample.joint.dtype)
        log_weights = weights @ self.log_weights
        if self.grams is None:
            gram = weighted_gram(sample.joint, self.stored, counts)
            return Totals(gram, self.whole.nobs, log_weights)
        return Totals(jnp.tensordot(weights, self.grams, 1), weights @ self.nobs, log_weights)


@static
class Pairs:
    layout: Layout
    n_strata: int = 0
    can_lose_rank = True

    def plan(self, sample: Sample, groups: Groups) -> Units:
        counts, strata = jax.lax.stop_gradient(sample.counts), groups.strata
        if groups.clusters is not None:
            size = self.layout.size
            if strata is not None:
                strata = (
                    jnp.zeros(size, strata.dtype).at[groups.clusters].max(strata * (counts > 0))
                )
            counts = jnp.minimum(jax.ops.segment_sum(counts, groups.clusters, size), 1)
        slots = slots_of(self.layout, counts, strata, self.n_strata)
        return Units(slots, counts, groups.clusters, strata)

    def tables(self, sample: Sample, plan: Units, covariance: Covariance | None) -> UnitTables:
        by_row = isinstance(covariance, Heteroskedastic)
        basis = stored_products(sample.joint[:-1]) if by_row else None
        gram = (sample.joint * sample.counts) @ sample.joint.T
        whole = Totals(gram, sample.summary.nobs, sample.summary.log_weights)
        if plan.clusters is None:
            ones = jnp.ones_like(sample.counts)
            stored = stored_products(sample.joint)
            return UnitTables(stored, None, ones, sample.log_weights, basis, whole)
        size = self.layout.size
        nobs = jax.ops.segment_sum(sample.counts, plan.clusters, size)
        log_weights = jax.ops.segment_sum(sample.counts * sample.log_weights, plan.clusters, size)
        grams = cluster_grams(sample, plan.clusters, size)
        return UnitTables(None, grams, nobs, log_weights, basis, whole)

    def counts(self, plan: Units, key: Array, index: Array, real: Any) -> Array:
        # Where no unit is repeated, the chance that one is drawn 256 times is below 1e-500.
        dtype = np.uint8 if self.layout.is_unrepeated else np.uint32

        def histogram(slots: Array, filled: Array) -> Array:
            picked = plan.slots.pick(slots, random.threefry(key, index, slots))
            return random.histogram(picked, self.layout.size, dtype, filled)

        return plan.slots.accumulate(histogram)

    def totals(self, sample: Sample, tables: UnitTables, counts: Array, index: Array) -> Totals:
        return tables.totals(sample, counts)

    def draws(self, plan: Units, key: Array, index: Array, real: Any) -> Array:
        counts = plan.by_row(self.counts(plan, key, index, real))
        return counts.astype(int) if jnp.issubdtype(counts.dtype, jnp.integer) else counts

    def resample(
        self,
        sample: Sample,
        plan: Units,
        tables: UnitTables,
        key: Array,
        index: Array,
        covariance: Covariance | None,
    ) -> tuple[Refit, Robust | None]:
        counts = self.counts(plan, key, index, sample.joint.dtype)
        refit = reweighted(sample, self.totals(sample, tables, counts, index))
        if isinstance(covariance, Clustered):
            scores = tables.grams[:, :-1] @ refit.residualiser
            return refit, cluster_robust(covariance, refit, sample, scores, tables.grams, counts)
        if plan.clusters is not None:
            counts = plan.by_row(counts) * sample.counts
        residuals = refit.residualiser @ sample.joint
        return refit, row_robust(covariance, refit, sample, tables.stored_basis, residuals, counts)

    def written_out(
        self,
        rows: Rows,
        plan: Units,
        key: Array,
        index: Array,
        covariance: Covariance | None,
        real: Any,
    ) -> Resampled:
        counts = self.counts(plan, key, index, real).astype(real)
        if plan.clusters is None:
            return Resampled(rows._replace(frequencies=counts), covariance)
        rows = rows._replace(frequencies=plan.by_row(counts) * rows.counts(real))
        return Resampled(rows, covariance, counts if isinstance(covariance, Clustered) else None)

    def width(self, n: int) -> int:
        return self.layout.size


@static
class Bayesian(Pairs):
    """Dirichlet weights, which sum to the number of observations."""

    def counts(self, plan: Units, key: Array, index: Array, real: Any) -> Array:
        def exponentials(slots: Array, filled: Array) -> Array:
            uniform = random.uniform(random.threefry(key, index, slots)[0], np.float32)
            values = -jnp.log(uniform).astype(real)
            if self.layout.plain:
                return values
            return random.histogram(
                plan.slots.owner(slots), self.layout.size, real, values * filled
            )

        weights = plan.slots.accumulate(exponentials)
        return weights * divide(jnp.sum(plan.counts), jnp.sum(weights))

    def written_out(
        self,
        rows: Rows,
        plan: Units,
        key: Array,
        index: Array,
        covariance: Covariance | None,
        real: Any,
    ) -> Resampled:
        counts = self.counts(plan, key, index, real)
        return Resampled(rows._replace(frequencies=counts), covariance, fractional=True)


@static
class LeaveOneOut(Pairs):
    """Resample i lacks one copy of unit i. Its totals are a subtraction, with no pass over rows."""

    def counts(self, plan: Units, key: Array, index: Array, real: Any) -> Array:
        left_out = jnp.arange(self.layout.size, dtype=index.dtype) == index
        return jnp.maximum(plan.counts - left_out, 0)

    def totals(self, sample: Sample, tables: UnitTables, counts: Array, index: Array) -> Totals:
        if tables.grams is None:
            gram = jnp.outer(sample.joint.T[index], sample.joint.T[index])
        else:
            gram = tables.grams[index]
        nobs = tables.nobs[index].astype(tables.whole.nobs.dtype)
        return jax.tree.map(
            jnp.subtract, tables.whole, Totals(gram, nobs, tables.log_weights[index])
        )

    def width(self, n: int) -> int:
        return 0
