import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from resampling_cases import CLUSTERS, STRATA, WEIGHTS, N, X, Y, refit
from scipy import stats

import regrax as rx
from regrax.many import rebased
from regrax.resampling import intervals

B = 400


def pairs(X=X, y=Y, **options):
    return rx.bootstrap(X, y, **{"key": 0, "n_resamples": B, "interval": "percentile"} | options)


def coefficients(rows):
    return np.linalg.lstsq(np.c_[np.ones(len(rows)), X[rows]], Y[rows])[0]


@pytest.mark.parametrize("kind", ["percentile", "basic", "bca"])
def test_intervals_equal_scipys_on_the_same_resamples(kind):
    boot = pairs(interval=kind)
    drawn = type("Drawn", (), {"bootstrap_distribution": boot.samples.T})
    options = {"n_resamples": 0, "bootstrap_result": drawn, "vectorized": False}
    theirs = stats.bootstrap(
        (np.arange(N),), coefficients, method=kind, confidence_level=0.9, **options
    )
    assert_allclose(boot.conf_int(0.9).T, theirs.confidence_interval, 1e-8)
    assert_allclose(boot.se, theirs.standard_error, 1e-10)
    assert_allclose(boot.bias, boot.samples.mean(0) - boot.estimate, 1e-8)
    normal = boot.estimate[:, None] + stats.norm.ppf([0.05, 0.95]) * boot.se[:, None]
    assert_allclose(boot.conf_int(0.9, interval="normal"), normal)


def test_the_default_interval_and_its_band_are_studentized_by_hc3():
    boot, fit = pairs(interval=None), reference.fit(X, Y, cov="HC3")
    refits = [refit("pairs", drawn, X, Y) for drawn in boot.draws(np.arange(B))]
    t = np.array([(each.coef - fit.coef) / each.se for each in refits])
    assert_allclose(boot.conf_int().T, fit.coef - np.quantile(t, [0.975, 0.025], 0) * fit.se, 1e-8)
    margin = np.quantile(abs(t).max(axis=1), 0.95) * fit.se
    assert_allclose(
        boot.conf_int(simultaneous=True).T, [fit.coef - margin, fit.coef + margin], 1e-8
    )
    assert "studentized (HC3)" in boot.summary()
    assert_array_equal(pickle.loads(pickle.dumps(boot)).conf_int(), boot.conf_int())
    assert_allclose(boot.to_frame()["low"], boot.conf_int()[:, 0])


@pytest.mark.parametrize("kind", intervals.KINDS)
def test_monte_carlo_errors_match_the_spread_between_keys(kind):
    runs = [pairs(key=key, interval=kind) for key in range(120)]
    spread = np.std([run.conf_int(0.8) for run in runs], axis=0)
    assert_allclose(np.mean([run.mc_error(0.8) for run in runs], axis=0), spread, rtol=0.25)


def test_intervals_are_the_same_in_pieces_and_in_jax(monkeypatch):
    boot = pairs(y=np.stack([Y, Y**2, -Y]), interval="bca")
    whole = boot.conf_int(), boot.se, boot.conf_int(simultaneous=True)
    with jax.enable_x64(True):
        traced = jax.jit(lambda b: (b.conf_int(), b.se, b.conf_int(simultaneous=True)))(boot)
    monkeypatch.setattr(intervals, "_PIECE", 100)
    pieces = boot.conf_int(), boot.se, boot.conf_int(simultaneous=True)
    for expected, in_pieces, in_jax in zip(whole, pieces, traced, strict=True):
        assert_allclose(in_pieces, expected, 1e-12)
        assert_allclose(in_jax, expected, 1e-9)
    assert_allclose(boot[0].conf_int(), pairs(interval="bca").conf_int(), 1e-9)


@given(st.integers(0, 2**64 - 1), st.floats(-1e6, 1e6), st.integers(-100, 100))
def test_resamples_follow_shifts_and_units(key, shift, exponent):
    base, moved = pairs(key=key), pairs(X + shift, Y * 10.0**exponent, key=key)
    assert_allclose(moved.samples[:, 1:] / 10.0**exponent, base.samples[:, 1:], atol=1e-8)


@pytest.mark.parametrize("widest", [64, 0])
def test_threads_blocks_and_tiles_change_nothing(monkeypatch, widest):
    expected = pairs().samples
    assert_allclose(pairs(n_resamples=60_001).samples[:B], expected, 1e-10)
    monkeypatch.setattr(rebased, "_MOST_STORED_BYTES", 0)
    monkeypatch.setattr(rebased, "_MOST_PAIRED_COLUMNS", widest)
    rows = np.arange(20_011 + widest) % N
    boot = pairs(X[rows], Y[rows], n_resamples=3, interval="studentized")
    assert_allclose(boot.samples[2], coefficients(np.repeat(rows, boot.draws(2))), 1e-9)
    se = rx.ols(X[rows], Y[rows], frequencies=boot.draws(2), cov="HC3").se
    assert_allclose(boot._arrays.replicates.value_ses[2], se, 1e-9)


def test_frequencies_give_the_resamples_of_the_expanded_data():
    counts = np.arange(N) % 4
    rows = np.repeat(np.arange(N), counts)
    for scheme in ("pairs", "wild"):
        options = {"scheme": scheme, "interval": "studentized"}
        expanded, counted = pairs(X[rows], Y[rows], **options), pairs(frequencies=counts, **options)
        assert_allclose(counted.conf_int(), expanded.conf_int(), 1e-8)
    traced = jax.jit(lambda f: pairs(frequencies=f, scheme="wild").samples)(counts)
    assert_allclose(traced, counted.samples, atol=2e-3)


def test_strata_keep_their_sizes_and_clusters_stay_whole():
    drawn = pairs(scheme=rx.Pairs(CLUSTERS, STRATA), n_resamples=50).draws(np.arange(50))
    assert_array_equal(drawn[:, STRATA == 1].sum(axis=1), (STRATA == 1).sum())
    assert all(np.ptp(drawn[:, g == CLUSTERS], axis=1).max() == 0 for g in CLUSTERS)
    assert drawn.max() > 1


def test_the_jackknife_equals_refits():
    by_row, by_cluster = rx.jackknife(X, Y), rx.jackknife(X, Y, clusters=CLUSTERS, weights=WEIGHTS)
    left_out = np.array([coefficients(np.delete(np.arange(N), i)) for i in range(N)])
    assert_allclose(by_row.samples, left_out, 1e-9)
    assert_allclose(by_row.se, np.sqrt(N - 1) * left_out.std(axis=0), 1e-9)
    assert_allclose(by_row.bias, (N - 1) * (left_out.mean(axis=0) - by_row.estimate), 1e-7)
    refits = [reference.fit(X, Y, weights=WEIGHTS * (g != CLUSTERS)) for g in np.unique(CLUSTERS)]
    assert_allclose(by_cluster.samples, [fit.coef for fit in refits], 1e-9)
    assert "Intercept" in by_cluster.summary()


def test_gradients_of_a_bootstrap_match_finite_differences():
    def width(y):
        return jnp.diff(pairs(y=y, n_resamples=20).conf_int(0.8)[1])[0]

    direction = np.cos(np.arange(N))
    with jax.enable_x64(True):
        slope = np.asarray(jax.jit(jax.grad(width))(Y)) @ direction
    ends = [
        np.diff(pairs(y=Y + h * direction, n_resamples=20).conf_int(0.8)[1]) for h in (-1e-6, 1e-6)
    ]
    assert_allclose(slope, (ends[1] - ends[0]) / 2e-6, 1e-5)


def test_a_second_call_traces_nothing():
    traces = []

    def ratio(fit):
        traces.append(1)
        return fit.coef[1] / fit.coef[2]

    boot = pairs(statistic=ratio)
    count = len(traces)
    pairs(y=-Y, key=1, statistic=ratio)
    assert len(traces) == count
    assert_allclose(boot.samples, pairs().samples[:, 1] / pairs().samples[:, 2], 1e-9)
    assert boot.conf_int().shape == (2,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "pairs", "cov": rx.Cluster(CLUSTERS)}, "ignores the clusters"),
        ({"scheme": "wild", "cov": rx.NeweyWest()}, "ignores the autocorrelation"),
        ({"scheme": rx.Pairs(STRATA), "cov": rx.Cluster(CLUSTERS)}, "must be the same"),
        ({"cov": rx.Cluster((CLUSTERS, STRATA))}, "two-way"),
        ({"scheme": rx.Pairs(CLUSTERS, np.arange(N) % 2)}, "several strata"),
        ({"scheme": rx.Pairs(np.zeros(N))}, "single cluster"),
        ({"scheme": rx.Pairs(CLUSTERS[1:])}, "each of the 36 rows"),
        ({"scheme": "wild", "interval": "bca"}, "pairs scheme"),
        ({"scheme": "bayesian", "interval": "studentized"}, "posterior"),
        ({"interval": "studentized", "statistic": abs}, "no standard error"),
        ({"scheme": rx.Blocks(N)}, "below the 36 rows"),
        ({"scheme": rx.Blocks(), "frequencies": np.ones(N)}, "time order"),
        ({"scheme": "parametric"}, "scheme must be one of"),
        ({"n_resamples": 0}, "n_resamples"),
        ({"key": -1}, "key must be"),
        ({"key": jax.random.split(jax.random.key(0))}, "vmap"),
        ({"y": np.where(np.arange(N) == 3, np.nan, Y)}, "row 3"),
    ],
)
def test_unsound_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        pairs(**options)


def test_results_that_cannot_fit_are_refused_at_once():
    with pytest.raises(MemoryError, match="GiB"):
        pairs(y=np.broadcast_to(Y, (10_000, N)), n_resamples=2 * 10**9)
