"""Schemes that keep X and draw new errors: one product a resample, and no refit."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from regrax.backend.arrays import Array, divide, root, segment_sum, static, where
from regrax.inference.clustered import ClusterSums
from regrax.resampling import random
from regrax.resampling.multipliers import leading_multipliers, multipliers
from regrax.resampling.padding import padded
from regrax.resampling.sample import Sample, perturbed
from regrax.resampling.scheme import Groups, Resample, Scheme, cluster_grams
from regrax.resampling.slots import Layout, Slots, slots_of


def _adjusted_residuals(sample: Sample) -> Array:
    """Residuals over √(1 - leverage), which gives them the variance of the errors."""
    slack, informative = sample.slack()
    return where(informative, divide(sample.joint[-1], root(slack)), 0)


def _sums_by_row(slots: Slots, values: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The sum of `values(slots)` over each row's copies, and the sum of their squares."""

    def term(positions: Array, filled: Array) -> tuple[Array, Array]:
        drawn = jnp.where(filled, values(positions), 0)
        if slots.layout.plain:
            return drawn, drawn * drawn
        owners = slots.owner(positions)
        total = random.histogram(owners, len(drawn), drawn.dtype, drawn)
        if slots.layout.is_unrepeated:
            return total, total * total
        return total, random.histogram(owners, len(drawn), drawn.dtype, drawn * drawn)

    return slots.accumulate(term)


def _with_errors(sample: Sample, layout: Layout, sums: tuple[Array, Array]) -> Resample:
    """`sums` are the errors and their squares, each added up over a row's copies."""
    errors, squares = sums
    step = sample.joint[:-1] @ errors
    refit = perturbed(sample, step, jnp.sum(squares))
    fitted = step @ sample.joint[:-1]
    if layout.is_unrepeated:
        residuals = errors - fitted
    else:
        residuals = root(divide(squares - 2 * errors * fitted, sample.counts) + fitted**2)
    return Resample(refit, residuals * sample.residual_length, sample.counts)


def _shown(slots: Slots, values: Callable[[Array], Array], absent: Any) -> Array:
    """Draws by row or, with frequencies, by row of the expanded data."""
    if slots.layout.capacity is None:
        raise ValueError(
            "These draws have one entry a copy, and the frequencies are traced or huge."
        )
    positions = jnp.arange(slots.layout.capacity, dtype=np.uint32)
    drawn = values(positions)
    if slots.layout.plain:
        return drawn
    filled = positions < slots.total
    if not slots.layout.is_unrepeated:
        return jnp.where(filled, drawn, absent)
    places = jnp.where(filled, slots.owner(positions), len(drawn))
    return jnp.full_like(drawn, absent).at[places].set(drawn, mode="drop")


class ResidualPlan(NamedTuple):
    rows: Slots
    pool: Slots


@static
class Residual(Scheme):
    layout: Layout

    def plan(self, sample: Sample, groups: Groups) -> ResidualPlan:
        layout = self.layout
        pool = Layout(layout.size, layout.capacity, False, layout.is_unrepeated)
        informative = where(sample.slack()[1], sample.counts, 0)
        return ResidualPlan(slots_of(layout, sample.counts), slots_of(pool, informative))

    def tables(self, sample: Sample, plan: ResidualPlan) -> Array:
        adjusted, counts = _adjusted_residuals(sample), where(sample.slack()[1], sample.counts, 0)
        centred = adjusted - divide(counts @ adjusted, counts.sum())
        # In slot order, a draw needs one look-up instead of two.
        return centred[plan.pool.owners] if plan.pool.is_single else centred

    def padded(self, plan: ResidualPlan, n: int) -> tuple["Residual", ResidualPlan]:
        plan = ResidualPlan(plan.rows.padded(n), plan.pool.padded(n))
        return Residual(plan.rows.layout), plan

    def draws(self, plan: ResidualPlan, key: Array, index: Array, real: Any) -> Array:
        def sources(slots: Array) -> Array:
            return plan.pool.pick(slots, random.threefry(key, index, slots)).astype(int)

        return _shown(plan.rows, sources, -1)

    def resample(
        self, sample: Sample, plan: ResidualPlan, tables: Array, key: Array, index: Array
    ) -> Resample:
        def errors(slots: Array) -> Array:
            picked = plan.pool.pick_slot(slots, random.threefry(key, index, slots))
            places = picked if plan.pool.is_single else plan.pool.owner(picked)
            return tables.at[places].get(mode="promise_in_bounds")

        sums = _sums_by_row(plan.rows, errors)
        return _with_errors(sample, self.layout, sums)


@static
class Wild(Scheme):
    layout: Layout
    kind: str

    def plan(self, sample: Sample, groups: Groups) -> Slots:
        return slots_of(self.layout, sample.counts)

    def tables(self, sample: Sample, plan: Slots) -> Array:
        return _adjusted_residuals(sample)

    def padded(self, plan: Slots, n: int) -> tuple["Wild", Slots]:
        plan = plan.padded(n)
        return Wild(plan.layout, self.kind), plan

    def draws(self, plan: Slots, key: Array, index: Array, real: Any) -> Array:
        return _shown(plan, lambda slots: multipliers(self.kind, key, index, slots, real), 0)

    def resample(
        self, sample: Sample, plan: Slots, tables: Array, key: Array, index: Array
    ) -> Resample:
        def drawn(slots: Array) -> Array:
            if plan.is_single:
                return leading_multipliers(self.kind, key, index, len(slots), sample.joint.dtype)
            return multipliers(self.kind, key, index, slots, sample.joint.dtype)

        total, square = _sums_by_row(plan, drawn)
        sums = total * tables, square * tables**2
        return _with_errors(sample, self.layout, sums)


class ClusterTables(NamedTuple):
    grams: Array
    nobs: Array


@static
class WildCluster(Scheme):
    size: int
    kind: str

    def plan(self, sample: Sample, groups: Groups) -> Array:
        return groups.clusters

    def tables(self, sample: Sample, plan: Array) -> ClusterTables:
        nobs = segment_sum(sample.counts, plan, self.size)
        return ClusterTables(cluster_grams(sample, plan, self.size), nobs)

    def padded(self, plan: Array, n: int) -> tuple["WildCluster", Array]:
        return self, padded(plan, n)

    def draws(self, plan: Array, key: Array, index: Array, real: Any) -> Array:
        return leading_multipliers(self.kind, key, index, self.size, real)[plan]

    def resample(
        self, sample: Sample, plan: Array, tables: ClusterTables, key: Array, index: Array
    ) -> Resample:
        drawn = leading_multipliers(self.kind, key, index, self.size, sample.joint.dtype)
        scores = tables.grams[:, :-1, -1]
        step = drawn @ scores
        refit = perturbed(sample, step, drawn**2 @ tables.grams[:, -1, -1])
        grams, length = tables.grams[:, :-1, :-1], sample.residual_length
        clusters = ClusterSums(
            (drawn[:, None] * scores - grams @ step) * length, grams, tables.nobs
        )
        residuals = (drawn[plan] * sample.joint[-1] - step @ sample.joint[:-1]) * length
        return Resample(refit, residuals, sample.counts, clusters)

    def width(self, n: int, p: int) -> int:
        return self.size
