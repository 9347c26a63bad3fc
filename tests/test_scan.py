import jax
import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from reference import assert_matches
from samples import regression, seeds, weighting

import regrax as rx


def genotypes(seed, dtype=np.int8):
    return np.random.default_rng([seed, 4]).integers(-128, 128, (30, 6)).astype(dtype)


def assert_scan_matches(scan, candidates, y, X, which=range(6), rtol=1e-8, **options):
    for j in which:
        x, found = candidates[:, j], scan[j]
        full = reference.fit(np.c_[X, x], y, **options)
        null = reference.fit(X, y + 0 * x, **options | {"cov": "classical"})
        for name in ("coef", "se", "t", "p"):
            np.testing.assert_allclose(getattr(found, name), getattr(full, name)[-1], rtol)
        assert_matches(found, full, rtol, names=("nobs", "df_resid", "sigma", "ss_residual"))
        np.testing.assert_allclose(found.conf_int(), full.conf_int()[-1], rtol)
        share = 1 - full.ss_residual / null.ss_residual
        np.testing.assert_allclose(found.partial_r2, share, rtol, 1e-12)


@given(seeds)
@settings(max_examples=8)
def test_a_scan_of_small_integers_equals_a_loop(seed):
    (X, y), candidates = regression(seed), genotypes(seed)
    assert_scan_matches(rx.ols_scan(candidates, y, X), candidates, y, X)


def test_a_weighted_scan_without_any_other_column():
    (_, y), candidates, options = regression(0), genotypes(0), weighting(0) | {"intercept": False}
    scan = rx.ols_scan(candidates, y, batch_size=2, **options)
    for j in range(6):
        expected = reference.fit(candidates[:, [j]].astype(float), y, **options)
        np.testing.assert_allclose([scan.t[j], scan.partial_r2[j]], [expected.t[0], expected.r2])
    assert "Adjusted for: nothing" in scan.summary()


def test_a_robust_scan_equals_a_loop():
    (X, y), candidates = regression(0), genotypes(0)
    assert_scan_matches(rx.ols_scan(candidates, y, X, cov="HC3"), candidates, y, X, cov="HC3")


def test_hard_candidates_are_refitted_alone():
    (X, y), candidates = regression(1), genotypes(1, float)
    X[:, 2] = 2 * X[:, 0]
    candidates[:, 0], candidates[:, 1], candidates[[0, 7], 2] = 2, X[:, 1] - 1, np.nan
    candidates[:, 3] = y + 1e-7 * candidates[:, 3]
    candidates[:, 4] = X[:, 1] + 1e-6 * candidates[:, 4]
    frame = pd.DataFrame(candidates, columns=list("abcdef"))
    with pytest.warns(rx.RegraxWarning, match="ALIASED in 2 of 6"):
        scan = rx.ols_scan(frame, "y ~ .", pd.DataFrame(X, columns=list("uvw")).assign(y=y))
    assert scan.status.tolist() == [rx.Status.ALIASED] * 2 + [0] * 4
    assert np.isnan(scan.p[:2]).all()
    assert_scan_matches(scan, candidates, y, X, range(2, 6), rtol=1e-6)
    assert scan.named("c").nobs == 28
    assert scan[3:].to_frame()["candidate"].tolist() == ["d", "e", "f"]
    assert scan.summary().tables[0].rows[0][0] == "d"


def test_gaps_and_constant_candidates_need_no_refit(monkeypatch):
    monkeypatch.setattr("regrax.many.scan._exact_with", None)
    (X, y), candidates = regression(3), genotypes(3, float)
    candidates[:, 0] = 7
    candidates[np.random.default_rng(0).random((30, 6)) < 0.15] = np.nan
    with pytest.warns(rx.RegraxWarning, match="ALIASED in 1 of 6"):
        scan = rx.ols_scan(candidates, y, X, missing="drop")
    assert_scan_matches(scan, candidates, y, X, range(1, 6))
    known = ~np.isnan(candidates[:, 0])
    assert_matches(scan[0], reference.fit(X[known], y[known]), names=("df_resid", "sigma"))


def test_a_scan_under_jit():
    (X, y), candidates = regression(2), genotypes(2)
    t = jax.jit(lambda candidates: rx.ols_scan(candidates, y, X).t)(candidates)
    assert t.dtype == np.float32
    np.testing.assert_allclose(t, rx.ols_scan(candidates, y, X).t, atol=1e-4)


def test_a_scan_refuses_bad_shapes_and_a_bad_response():
    (X, y), candidates = regression(0), genotypes(0)
    with pytest.raises(ValueError, match="Pass them transposed"):
        rx.ols_scan(candidates.T, y, X)
    with pytest.raises(ValueError, match=r"batch of shape \(2,\)"):
        rx.ols_scan(candidates, np.stack([y, y]), X)
    y[3] = np.nan
    with pytest.raises(ValueError, match="y has NaN in row 3"):
        rx.ols_scan(candidates, y, X)
