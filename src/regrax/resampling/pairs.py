"""Schemes that reweight whole rows or clusters: pairs and Bayesian, and leaving one out."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import (
    Array,
    constant,
    divide,
    namespace,
    segment_sum,
    static,
    updated,
    where,
)
from regrax.fit.rows import Rows
from regrax.inference.clustered import ClusterSums
from regrax.linalg.products import gram_of
from regrax.many.rebased import stored_products, temporary_width, weighted_gram
from regrax.resampling import random
from regrax.resampling.padding import padded
from regrax.resampling.sample import Sample, Totals, reweighted
from regrax.resampling.scheme import Groups, Resample, Scheme, WrittenOut, cluster_grams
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
    whole: Totals

    def totals(self, sample: Sample, counts: Array) -> Totals:
        weights = counts.astype(sample.joint.dtype)
        log_weights = weights @ self.log_weights
        if self.grams is None:
            gram = weighted_gram(sample.joint, self.stored, counts)
            return Totals(gram, self.whole.nobs, log_weights)
        return Totals(jnp.tensordot(weights, self.grams, 1), weights @ self.nobs, log_weights)


@static
class Pairs(Scheme):
    layout: Layout
    n_strata: int = 0
    can_lose_rank = True
    draws_counts: ClassVar[bool] = True
    is_fractional: ClassVar[bool] = False

    def plan(self, sample: Sample, groups: Groups) -> Units:
        xp, counts, (clusters, strata) = namespace(sample, groups), constant(sample.counts), groups
        if clusters is not None:
            size = self.layout.size
            if strata is not None:
                places = where(counts > 0, clusters, size)
                strata = updated(xp.zeros(size + 1, strata.dtype), places, strata)[:size]
            counts = xp.minimum(segment_sum(counts, clusters, size), 1)
        return Units(slots_of(self.layout, counts, strata, self.n_strata), counts, clusters, strata)

    def tables(self, sample: Sample, plan: Units) -> UnitTables:
        summary, size = sample.summary, self.layout.size
        whole = Totals(gram_of(sample.joint, sample.counts), summary.nobs, summary.log_weights)
        if plan.clusters is None:
            ones = namespace(sample).ones_like(sample.counts)
            return UnitTables(stored_products(sample.joint), None, ones, sample.log_weights, whole)
        nobs = segment_sum(sample.counts, plan.clusters, size)
        log_weights = segment_sum(sample.counts * sample.log_weights, plan.clusters, size)
        return UnitTables(
            None, cluster_grams(sample, plan.clusters, size), nobs, log_weights, whole
        )

    def padded(self, plan: Units, n: int) -> tuple["Pairs", Units]:
        if plan.clusters is None:
            plan = Units(plan.slots.padded(n), padded(plan.counts, n), None, None)
        return type(self)(plan.slots.layout), plan._replace(clusters=padded(plan.clusters, n))

    def counts(self, plan: Units, key: Array, index: Array, real: Any) -> Array:
        # Where no unit is repeated, the chance that one is drawn 256 times is below 1e-500.
        dtype = np.uint8 if self.layout.is_unrepeated else np.uint32

        def histogram(slots: Array, filled: Array) -> Array:
            picked = plan.slots.pick(slots, random.threefry(key, index, slots))
            if self.layout.plain:
                # A spare slot counts for its own row, which is zeros.
                picked, filled = jnp.where(filled, picked, slots), True
            return random.histogram(picked, self.layout.size, dtype, filled)

        return plan.slots.accumulate(histogram)

    def totals(self, sample: Sample, tables: UnitTables, counts: Array, index: Array) -> Totals:
        return tables.totals(sample, counts)

    def draws(self, plan: Units, key: Array, index: Array, real: Any) -> Array:
        counts = plan.by_row(self.counts(plan, key, index, real))
        return counts.astype(int) if jnp.issubdtype(counts.dtype, jnp.integer) else counts

    def resample(
        self, sample: Sample, plan: Units, tables: UnitTables, key: Array, index: Array
    ) -> Resample:
        counts = self.counts(plan, key, index, sample.joint.dtype)
        refit = reweighted(sample, self.totals(sample, tables, counts, index))
        residuals = refit.residualiser @ sample.joint
        if plan.clusters is None:
            return Resample(refit, residuals, counts)
        grams = tables.grams[:, :-1]
        clusters = ClusterSums(grams @ refit.residualiser, grams[..., :-1], None, counts)
        return Resample(refit, residuals, plan.by_row(counts) * sample.counts, clusters)

    def written_out(
        self, rows: Rows, plan: Units, key: Array, index: Array, real: Any
    ) -> WrittenOut:
        counts = self.counts(plan, key, index, real).astype(real)
        if plan.clusters is None:
            return WrittenOut(rows._replace(frequencies=counts), fractional=self.is_fractional)
        return WrittenOut(
            rows._replace(frequencies=plan.by_row(counts) * rows.counts(real)), counts
        )

    def width(self, n: int, p: int) -> int:
        return self.layout.size + temporary_width(p + 1, n) * (self.layout.size == n)


@static
class Bayesian(Pairs):
    """Dirichlet weights, which sum to the number of observations."""

    draws_counts = False
    is_fractional = True

    def weights(self, uniform: Array) -> Array:
        """Each observation's, before they are scaled."""
        return -jnp.log(uniform)

    def counts(self, plan: Units, key: Array, index: Array, real: Any) -> Array:
        def drawn(slots: Array, filled: Array) -> Array:
            uniform = random.uniform(random.threefry(key, index, slots)[0], np.float32)
            values = self.weights(uniform).astype(real)
            if self.layout.plain:
                return values * filled
            return random.histogram(
                plan.slots.owner(slots), self.layout.size, real, values * filled
            )

        weights = plan.slots.accumulate(drawn)
        return weights * divide(jnp.sum(plan.counts), jnp.sum(weights))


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

    def width(self, n: int, p: int) -> int:
        return 0
