"""The random draws have the distributions that they claim."""

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

import regrax as rx
from regrax.resampling import blocks, multipliers, random

KEY = jnp.array([1, 2], "uint32")
FLOAT32 = np.dtype("float32")


def test_threefry_is_the_published_generator():
    counters = jnp.arange(8, dtype="uint32") * 500_000_003
    ours = jax.jit(random.threefry)(KEY, counters[:4], counters[4:])
    assert_array_equal(np.concatenate(ours), jax.extend.random.threefry_2x32(KEY, counters))


@pytest.mark.parametrize("bound", [7, 2**20 + 1, 2**31 - 5])
def test_bounded_draws_are_the_whole_part_of_a_fraction(bound):
    high, low = (
        x.tolist() for x in jax.jit(random.words, static_argnums=2)(KEY, np.uint32(0), 200)
    )
    drawn = random.below(bound, 2**31, (jnp.array(high, "uint32"), jnp.array(low, "uint32")))
    fractions = [(a << 32) + b * (bound > 2**20) for a, b in zip(high, low, strict=True)]
    assert drawn.tolist() == [fraction * bound >> 64 for fraction in fractions]


@pytest.mark.parametrize(
    ("kind", "third", "fourth"),
    [("rademacher", 0, 1), ("mammen", 1, 2), ("webb", 0, 7 / 6), ("normal", 0, 3)],
)
def test_multipliers_have_their_moments(kind, third, fourth):
    draw = jax.jit(
        lambda: multipliers.leading_multipliers(kind, KEY, np.uint32(3), 400_000, FLOAT32)
    )
    v = np.asarray(draw(), float)
    moments = [v.mean(), (v[1:] * v[:-1]).mean(), *((v**k).mean() for k in (2, 3))]
    assert_allclose(moments, [0, 0, 1, third], atol=0.02)
    assert_allclose((v**4).mean(), fourth, rtol=0.02)


def series(n, count=2):
    rng = np.random.default_rng(0)
    return signal.lfilter([1], [1, -0.7], rng.normal(size=(count, n)))


def drawn(scheme, n=200, count=500):
    boot = rx.bootstrap(*series(n), key=1, n_resamples=count, scheme=scheme, interval="basic")
    return boot, boot.draws(np.arange(count))


def test_pairs_counts_are_multinomial():
    counts = drawn("pairs")[1]
    assert_array_equal(counts.sum(axis=1), 200)
    assert stats.chisquare(counts.sum(axis=0)).pvalue > 0.01
    assert_allclose(counts.var(), 199 / 200, rtol=0.02)


def test_stationary_blocks_are_geometric_and_moving_ones_do_not_wrap():
    breaks = np.diff(drawn(rx.Blocks(8, "stationary"))[1]) % 200 != 1
    assert_allclose([breaks.mean(), breaks[:, 1:][breaks[:, :-1]].mean()], 1 / 8, rtol=0.06)
    rows = drawn(rx.Blocks(8, "moving"))[1]
    assert_array_equal(np.diff(rows.reshape(-1, 8)), 1)
    assert (rows.min(), rows.max()) == (0, 199)


def test_the_automatic_length_nears_the_optimum_for_an_autoregression():
    optimum = (2 * 0.7 / (1 - 0.7**2)) ** (2 / 3) * 20_000 ** (1 / 3)
    length = jax.jit(blocks.automatic_length, static_argnums=1)
    found = [length(one[None], True) for one in series(20_000, 20)]
    assert_allclose(np.mean(found), optimum, rtol=0.15)


def test_stationary_blocks_agree_with_arch():
    arch = pytest.importorskip("arch.bootstrap")
    theirs = arch.StationaryBootstrap(8, *series(200), seed=0).apply(
        lambda x, y: np.polyfit(x, y, 1)[::-1], 1500
    )
    assert_allclose(drawn(rx.Blocks(8, "stationary"))[0].se, theirs.std(axis=0), rtol=0.1)


def test_pairs_agree_with_scipy():
    def slope(x, y, axis):
        return stats.pearsonr(x, y, axis=axis).statistic * y.std(axis) / x.std(axis)

    theirs = stats.bootstrap(tuple(series(200)), slope, paired=True, method="basic", rng=0)
    boot = drawn("pairs")[0]
    assert np.all(abs(boot.conf_int()[1] - theirs.confidence_interval) < 4 * boot.mc_error()[1])


@pytest.mark.parametrize("x64", [False, True])
def test_a_seed_is_the_jax_key_that_has_all_its_bits(x64):
    def draws(key):
        boot = rx.bootstrap(*series(20), key=key, n_resamples=5, interval="basic")
        study = rx.simulate(jax.random.key_data, key=key, n_replicates=2)
        return boot.draws(0).tolist(), study.values.tolist()

    with jax.enable_x64(x64):
        assert draws(2**32 - 1) == draws(jax.random.key(2**32 - 1))
        assert draws(2**32 + 5) == draws(np.array([1, 5], "uint32")) != draws(5)
        assert draws(jax.random.key(2**32 + 5)) == draws(2**32 + 5 if x64 else 5)
        assert draws(2**64 - 1) == draws(np.full(2, 2**32 - 1, "uint32"))
