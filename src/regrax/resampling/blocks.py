"""Block bootstraps. A block's sums are a difference of two prefix sums."""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from regrax.backend.arrays import (
    Array,
    barrier,
    constant,
    divide,
    looked_up,
    namespace,
    static,
    where,
)
from regrax.backend.control import scan
from regrax.backend.profile import profile_of
from regrax.fit.rows import Rows
from regrax.inference.clustered import Clustered, ClusterSums
from regrax.inference.covariance import Covariance, Dependence
from regrax.linalg.products import outer_products, symmetric
from regrax.resampling import random
from regrax.resampling.padding import padded
from regrax.resampling.sample import Sample, Totals, reweighted
from regrax.resampling.scheme import Groups, Resample, Scheme, WrittenOut
from regrax.runtime.programs import compiled
from regrax.runtime.work import round_up

KINDS = ("circular", "moving", "stationary")


class BlockTables(NamedTuple):
    # Sums over the first 0, 1, ..., n rows.
    products: Array
    nobs: Array
    log_weights: Array


class Cuts(NamedTuple):
    """What the blocks depend on, as values, so that other rows and lengths can share code."""

    n: Array
    length: Array
    # The chance that a stationary block runs on for 1, 2, 4, ... rows, times 2^32.
    survival: Array


@static
class Blocks(Scheme):
    """The plan is the block length, given here or chosen from the data; if padded, `Cuts`."""

    n: int
    length: int | None
    kind: str
    can_lose_rank = True

    @property
    def _length_range(self) -> tuple[int, int]:
        if self.length is not None:
            return self.length, self.length
        shortest = math.ceil(self.n ** (1 / 3) / 2)
        return shortest, max(shortest, math.ceil(min(3 * self.n**0.5, self.n / 3)))

    @property
    def _most_blocks(self) -> int:
        expected = self.n / self._length_range[0]
        # Random lengths exceed this about once in 10^9 resamples; the last block then runs on.
        spare = 6 * expected**0.5 + 8 if self.kind == "stationary" else 0
        return min(math.ceil(expected + spare), self.n)

    def plan(self, sample: Sample, groups: Groups) -> Array:
        xp = namespace(sample)
        if self.length is not None:
            return xp.asarray(self.length, np.int32)[()]
        scores = sample.joint[:-1] * sample.joint[-1]
        best = automatic_length(constant(scores), self.kind == "stationary")
        return xp.clip(xp.ceil(xp.nan_to_num(best)), *self._length_range).astype(np.int32)

    def tables(self, sample: Sample, plan: Array) -> BlockTables:
        return _prefix_sums(sample)

    def _cuts(self, plan: Array) -> Cuts:
        if isinstance(plan, Cuts):
            return plan
        shortest, longest = self._length_range
        doublings = 2.0 ** np.arange(min((24 * longest).bit_length(), 30))
        survival = (1 - 1 / np.arange(shortest, longest + 1))[:, None] ** doublings * 2.0**32
        table = namespace(plan).asarray(survival.astype(np.uint32))
        return Cuts(np.int32(self.n), plan, table[plan - shortest])

    def padded(self, plan: Array, n: int) -> tuple["Blocks", Cuts]:
        cuts, shortest = self._cuts(plan), self._length_range[0]
        # The new scheme's length only bounds the number of blocks, so it is rounded down.
        grain = 1 << max(shortest.bit_length() - 2, 0)
        survival = padded(cuts.survival, min(round_up(len(cuts.survival), 3), 30))
        return Blocks(n, shortest // grain * grain, self.kind), cuts._replace(survival=survival)

    def _blocks(self, cuts: Cuts, key: Array, index: Array) -> tuple[Array, Array]:
        """Where each block starts in the data, and where it ends in the resample."""
        count, (n, length, survival) = self._most_blocks, cuts
        choices = n - length + 1 if self.kind == "moving" else n
        starts = random.below(choices, self.n, random.words(key, index, count)).astype(np.int32)
        if self.kind == "stationary":
            lengths = _geometric(survival, key, index, count)
            ends = lax.associative_scan(lambda a, b: jnp.minimum(a + b, n), lengths)
        else:
            ends = (jnp.arange(count, dtype=np.int32) + 1) * length
        return starts, jnp.minimum(ends, n).at[-1].set(n)

    def _positions(self, cuts: Cuts, key: Array, index: Array) -> tuple[Array, Array]:
        """For each place in the resample, its row of the data and its block."""
        starts, ends = self._blocks(cuts, key, index)
        places = jnp.arange(self.n, dtype=np.int32)
        block = jnp.searchsorted(ends, places, side="right").astype(np.int32)
        return (starts[block] + places - jnp.pad(ends, (1, 0))[block]) % cuts.n, block

    def draws(self, plan: Array, key: Array, index: Array, real: Any) -> Array:
        return self._positions(self._cuts(plan), key, index)[0].astype(int)

    def resample(
        self, sample: Sample, plan: Array, tables: BlockTables, key: Array, index: Array
    ) -> Resample:
        real, cuts = sample.joint.dtype, self._cuts(plan)
        n, (starts, ends) = cuts.n, self._blocks(cuts, key, index)
        stops = starts + jnp.diff(ends, prepend=np.int32(0))
        wraps = stops > n
        # Fused with the look-ups that follow, the generator would not be vectorised.
        starts, stops = barrier((starts, jnp.where(wraps, stops - n, stops)))

        def by_block(prefixes: Array) -> Array:
            whole = wraps.reshape(-1, *[1] * (prefixes.ndim - 1)) * prefixes[-1]
            return looked_up(prefixes, stops) - looked_up(prefixes, starts) + whole

        whole = wraps.sum().astype(real) * tables.products[-1]
        gram = symmetric(_sum_between(tables.products, starts, stops) + whole)
        nobs = by_block(tables.nobs)
        refit = reweighted(sample, Totals(gram, nobs.sum(), by_block(tables.log_weights).sum()))
        scores = by_block(symmetric(tables.products)[:, :-1] @ refit.residualiser)
        edges = jnp.concatenate([stops, starts])
        steps = random.histogram(edges, self.n + 1, np.int8, np.repeat([1, -1], len(starts)))
        counts = (wraps.sum() - jnp.cumsum(steps[:-1], dtype=np.int32)) * sample.counts
        residuals = refit.residualiser @ sample.joint
        return Resample(refit, residuals, counts, ClusterSums(scores, None, nobs))

    def covariance_within(self, covariance: Covariance) -> Covariance:
        """Blocks are independent in a resample, so they act as its clusters."""
        by_block = Clustered("CR0", (self._most_blocks,))
        return by_block if covariance.dependence is Dependence.TIME else covariance

    def scores_width(self, n: int, p: int) -> int:
        return n * p // 2

    def written_out(
        self, rows: Rows, plan: Array, key: Array, index: Array, real: Any
    ) -> WrittenOut:
        cuts = self._cuts(plan)
        positions, block = self._positions(cuts, key, index)
        return WrittenOut(
            rows.picked(positions, jnp.arange(self.n) < cuts.n)._replace(labels=(block,))
        )


@compiled
def _prefix_sums(sample: Sample) -> BlockTables:
    """By XLA's tree of sums, which keeps more digits than NumPy's running total."""
    counts = sample.counts
    terms = outer_products(sample.joint).T, counts.astype(np.int32), counts * sample.log_weights
    return BlockTables(*(jnp.cumulative_sum(x, axis=0, include_initial=True) for x in terms))


def _sum_between(prefixes: Array, starts: Array, stops: Array) -> Array:
    """XLA vectorises the look-ups if four blocks are added at a time, apart from the reduction."""
    ends = barrier([jnp.pad(x, (0, -len(x) % 4)).reshape(4, -1) for x in (starts, stops)])
    terms = (looked_up(prefixes, b) - looked_up(prefixes, a) for a, b in zip(*ends, strict=True))
    return barrier(barrier(functools.reduce(jnp.add, terms)).sum(axis=0))


def _geometric(survival: Array, key: Array, index: Array, count: int) -> Array:
    """Lengths 1, 2, ... from `Cuts.survival`, in integers so that every device agrees.

    A length is the largest l whose chance of being reached exceeds a random fraction, and it is
    found one binary digit at a time.
    """
    fractions = random.words(~key, index, count)[0]

    def try_digit(state: tuple[Array, Array], digit: tuple[Array, Array]) -> tuple[Any, None]:
        (lengths, chances), (factor, worth) = state, digit
        further = random.high_word(chances, factor)
        reached = fractions < further
        return (lengths + reached * worth, jnp.where(reached, further, chances)), None

    start = jnp.ones(count, np.int32), jnp.full(count, 2**32 - 1, np.uint32)
    unroll = profile_of().launches_kernels
    worths = 2 ** np.arange(len(survival), dtype=np.int32)
    return scan(try_digit, start, (survival, worths), reverse=True, unroll=unroll)[0][0]


def automatic_length(series: Array, stationary: bool) -> Array:
    """Politis and White's block length, as Patton corrected it: the longest over (m, n) series."""
    xp, n = namespace(series), series.shape[1]
    run = max(5, int(math.log10(n)))
    reach = math.ceil(n**0.5) + run
    spectrum = xp.fft.rfft(series, n + reach + run)
    covariances = xp.fft.irfft(abs(spectrum) ** 2, n + reach + run)[:, : reach + run]
    correlations = divide(covariances, covariances[:, :1])
    small = abs(correlations) < 2 * (math.log10(n) / n) ** 0.5
    # The last lag before a run of insignificant ones sets the width of a flat-top window.
    quiet = xp.stack([small[:, lag + 1 : lag + 1 + reach] for lag in range(run)]).all(axis=0)
    last = where(quiet.any(axis=1), xp.argmax(quiet, axis=1), reach)
    width = xp.clip(2 * last, 2, reach).astype(series.dtype)
    lags = xp.arange(1, reach + 1, dtype=series.dtype)
    windowed = xp.clip(2 - 2 * lags / width[:, None], 0, 1) * correlations[:, 1 : reach + 1]
    ratio = divide(2 * windowed @ lags, 1 + 2 * windowed.sum(axis=1))
    return xp.max((ratio**2 * n * (1 if stationary else 1.5)) ** (1 / 3))
