import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from hypothesis import given, settings
from reference import assert_matches
from samples import regression, seeds, weighting

import regrax as rx

N, WINDOW = 101, 37


def assert_windows_match(fit, X, y, window, ends, rtol=1e-8, columns=None, **options):
    for end in ends:
        own = slice(max(end + 1 - window, 0), end + 1)
        given = {name: values[own] for name, values in (columns or {}).items()}
        assert_matches(fit[end], reference.fit(X[own], y[own], **given, **options), rtol)


@given(seeds)
@settings(max_examples=4)
def test_windows_equal_a_loop(seed):
    X, y = regression(seed, N)
    fit = rx.ols_rolling(X, y, WINDOW)
    assert_windows_match(fit, X, y, WINDOW, range(WINDOW - 1, N))
    assert np.isnan(fit.coef[: WINDOW - 1]).all()
    assert (fit.status[: WINDOW - 1] == rx.Status.NO_RESIDUAL_DF).all()
    assert fit.nobs.tolist() == np.minimum(np.arange(N) + 1, WINDOW).tolist()


def test_expanding_windows_start_at_the_minimum_count():
    X, y = regression(0, N)
    fit = rx.ols_rolling(X, y, None, min_nobs=12)
    assert_windows_match(fit, X, y, N, range(11, N))
    assert np.isnan(fit.r2[:11]).all()


def test_dropped_rows_keep_their_places():
    X, y = regression(1, N)
    columns = weighting(1, N)
    X[[0, 26, 39], 1], y[58:70] = np.nan, np.nan
    fit = rx.ols_rolling(X, y, 13, min_nobs=16, missing="drop", intercept=False, **columns)
    counts = np.where(np.isnan(X[:, 1] + y) | (columns["weights"] == 0), 0, columns["frequencies"])
    nobs = np.convolve(counts, np.ones(13))[:N]
    assert fit.nobs.tolist() == nobs.tolist()
    assert np.isnan(fit.sigma).tolist() == (nobs < 16).tolist()
    assert fit.n_dropped[[12, 13, 70, 71]].tolist() == [1, 0, 12, 11]
    assert_windows_match(fit, X, y, 13, np.flatnonzero(nobs >= 16), 1e-7, columns, intercept=False)


@pytest.mark.parametrize("row", [31, 32, 40])
@pytest.mark.parametrize("value", [1e8, 1e200, np.nan])
def test_an_outlier_that_has_left_leaves_no_trace(row, value):
    X, y = regression(2, N)
    X[row, 0] = y[row - 1] = value
    with pytest.warns(rx.RegraxWarning) if np.isnan(value) else contextlib.nullcontext():
        fit = rx.ols_rolling(X, y, WINDOW)
    assert_windows_match(fit, X, y, WINDOW, range(row + WINDOW, N, 3), rtol=1e-10)
    if np.isnan(value):
        assert np.flatnonzero(fit.status == rx.Status.NONFINITE)[-1] == row + WINDOW - 1


def test_hard_windows_are_refitted():
    X, y = regression(3, N)
    X[:, 2] = np.arange(N) % 50 == 10
    y = X @ [1, 2, 3] + 1e-5 * y
    with pytest.warns(rx.RegraxWarning, match="ALIASED in 17 of 101"):
        fit = rx.ols_rolling(X, y, WINDOW)
    assert_windows_match(fit, X, y, WINDOW, range(WINDOW - 1, N, 2), rtol=1e-6)


def test_hard_long_windows_come_from_merged_factors():
    X, y = regression(4, 1300)
    X[:, 2] = np.arange(1300) == 100
    y = X @ [1, 2, 3] + 1e-5 * y
    y[200], X[900, 0] = 1e8, np.nan
    with pytest.warns(rx.RegraxWarning, match="ALIASED in 670 of"):
        fit = rx.ols_rolling(X, y, 530, missing="drop")
    assert_windows_match(fit, X, y, 530, [730, 731, 900, 1055, 1056, 1299], rtol=1e-6)
    assert_windows_match(fit, X, y, 530, [629, 630], rtol=1e-5)


def test_a_robust_covariance_sees_each_window_alone():
    X, y = regression(5, N)
    fit = rx.ols_rolling(X, y, WINDOW, cov=rx.NeweyWest(2), min_nobs=20, batch_size=20)
    assert_windows_match(fit, X, y, WINDOW, [19, 36, 37, 100], cov=rx.NeweyWest(2))
    assert np.isnan(fit.se[18]).all()


def test_windows_that_share_a_span_keep_its_trouble_apart():
    X, y = regression(7, N)
    X[:60, 2], X[20, 0] = np.arange(60) == 50, 1e200
    with pytest.warns(rx.RegraxWarning, match="UNDEFINED_SE in 24 of"):
        fit = rx.ols_rolling(X, y, WINDOW, cov="HC3")
    assert np.isnan(fit.se[57:60]).tolist() == [[False, False, False, True]] * 3
    assert_windows_match(fit, X, y, WINDOW, range(62, N, 2), cov="HC3")


def test_a_batch_of_series_under_jit():
    X, y = regression(6, 50, 1, batch=(2,))
    fit = jax.jit(lambda y: rx.ols_rolling(X[0] + 2015, y, 20))(jnp.asarray(y, "float32"))
    assert fit.coef.shape == (2, 50, 2)
    assert fit.coef.dtype == np.float32
    expected = reference.fit(X[0, 21:41] + 2015, y[1, 21:41])
    assert_matches(fit[1, 40], expected, 1e-4, names=("coef", "se", "r2"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be between"),
        ({"window": 102}, "longer than the 101 rows"),
        ({"window": 10, "min_nobs": 11}, "none would be fitted"),
    ],
)
def test_windows_that_cannot_be_fitted_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rx.ols_rolling(*regression(0, N), **options)
