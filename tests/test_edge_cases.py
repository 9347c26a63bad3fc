"""Inputs that trip regression libraries, alone, inside a batch and under `jit`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from samples import flagged
from scipy import stats

import regrax as rx
from regrax import Status
from regrax.inputs.precision import Precision

x, y = np.arange(6.0), np.array([1.0, 3, 2, 5, 4, 7])
d, z = np.array([0.0, 0, 0, 1, 1, 1]), np.array([1.0, 0, 0, 1, 1, 0])
COEF, SE = np.array([23 / 21, 36 / 35]), np.array([0.794396475091, 0.262380520266])
nan = np.nan

_jitted = jax.jit(rx.ols)


def alone(X, y):
    with flagged():
        return rx.ols(X, y)


def in_a_traced_batch(X, response):
    """Beside a sound model, which must come out untouched."""
    X = np.reshape(X, (6, -1))
    sound = np.c_[x, z][:, : X.shape[1]]
    with jax.enable_x64(True):
        fits = jax.tree.map(np.asarray, _jitted(np.stack([sound, X]), np.stack([y, response])))
    assert fits.status[0] == 0
    assert_allclose(fits.t[0], rx.ols(sound, y).t, 1e-12)
    return fits[1]


@pytest.fixture(params=[alone, in_a_traced_batch])
def ols(request):
    return request.param


def test_large_offset(ols):
    fit = ols(1.7e9 + x, y)
    assert fit.status == 0
    assert_allclose(fit.coef, [-1748571427.4761906, 36 / 35], 1e-14)
    assert_allclose(fit.se[1], SE[1], 1e-11)


def test_exact_collinearity(ols):
    fit = ols(np.c_[d, 1 - d], y)
    assert (fit.status, fit.df_resid, fit.rank) == (Status.ALIASED, 4, 2)
    assert_allclose(fit.coef, [2, 10 / 3, nan], 1e-14)
    assert_allclose(fit.se, [0.7453559925, 1.054092553389, nan], 1e-10)
    assert np.isnan([fit.t[2], fit.p[2], *fit.conf_int()[2]]).all()


def test_collinear_with_an_offset(ols):
    fit = ols(np.c_[1.7e9 + x, (1.7e9 + x) / 60], y)
    assert_array_equal(fit.aliased, [False, False, True])
    assert_allclose(fit.coef[1], 36 / 35, 1e-14)


@pytest.mark.parametrize(
    ("x_unit", "y_unit"),
    [*itertools.product([1e-150, 1, 1e150], repeat=2), (1e300, 1), (1e-300, 1), (1, 1e300)],
)
def test_extreme_units(ols, x_unit, y_unit):
    fit, base = ols(x * x_unit, y * y_unit), rx.ols(x, y)
    assert fit.status == 0
    for name in ("t", "p", "r2", "f"):
        assert_allclose(getattr(fit, name), getattr(base, name), 1e-12)


@pytest.mark.parametrize("value", [0, 5, 0.1, 1.7e9])
def test_constant_y(ols, value):
    fit = ols(x, np.full(6, value, float))
    assert fit.status == Status.CONSTANT_Y
    assert_allclose(fit.coef, [value, 0], 1e-15)
    assert np.isnan([*fit.t, *fit.p, fit.r2, fit.adj_r2, fit.multiple_r, fit.f, fit.f_p]).all()
    assert fit.sigma == 0


def test_perfect_fit(ols):
    fit = ols(x / 10, 0.3 + 0.7 * x)
    assert fit.status == Status.PERFECT_FIT
    assert_allclose(fit.coef, [0.3, 7], 1e-14)
    assert (fit.sigma, *fit.se, fit.r2) == (0, 0, 0, 1)
    assert np.isnan([*fit.t, *fit.p, fit.f, fit.f_p]).all()


@pytest.mark.parametrize("value", [nan, np.inf, -np.inf])
@pytest.mark.parametrize("row", [0, 3])
def test_a_value_that_is_not_finite_spoils_only_its_model(value, row):
    bad = np.where(x == row, value, x)
    for fit in (in_a_traced_batch(bad, y), in_a_traced_batch(x, bad)):
        assert fit.status == Status.NONFINITE
        assert np.isnan([*fit.coef, *fit.se, *fit.p, fit.r2, fit.f, fit.loglik, fit.sigma]).all()


@pytest.mark.parametrize("n", [1, 2])
def test_no_more_rows_than_coefficients(n):
    fit = alone(x[:n], y[:n])
    assert fit.status & Status.NO_RESIDUAL_DF
    assert_allclose(fit.coef, [1, 2 if n == 2 else nan])
    assert np.isnan([*fit.se, *fit.p, fit.sigma, fit.r2, fit.f, fit.aic, fit.t_critical()]).all()


def test_no_row_left():
    with pytest.warns(rx.RegraxWarning, match="too few rows"):
        fit = rx.ols(x, y, weights=0 * x)
    assert (fit.nobs, fit.rank, fit.df_resid) == (0, 0, 0)
    assert np.isnan([*fit.coef, fit.ss_total, fit.r2]).all()


@pytest.mark.parametrize("offset", [2015, 4096])
def test_float32_with_an_offset(offset):
    fit = rx.ols(jnp.asarray(offset + x, np.float32), jnp.asarray(y, np.float32))
    assert_allclose([fit.coef[1], fit.se[1]], [36 / 35, SE[1]], 1e-5)


def test_host_data_are_centred_before_they_are_narrowed():
    fit = rx.ols(1.7e9 + x, jnp.asarray(y, np.float32))
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.coef, [-1748571427.4761906, 36 / 35], 1e-5)
    assert_allclose(fit.se, rx.ols(1.7e9 + x, y).se, 1e-5)
    assert_allclose(fit.predict(1.7e9 + x), COEF[0] + COEF[1] * x, 1e-5)


@pytest.fixture
def no_float64(monkeypatch):
    monkeypatch.setattr("regrax.inputs.precision.has_float64", lambda: False)


@pytest.mark.parametrize("x64", [False, True])
def test_a_device_without_float64_gives_centred_float32_numpy_results(no_float64, x64):
    with jax.enable_x64(x64):
        fit = rx.ols(1.7e9 + x, y + 1000, cov="HC1")
    assert (type(fit.coef), fit.coef.dtype) == (np.ndarray, np.float32)
    assert "Computed in float32" in fit.summary()
    expected = reference.fit(x, y, cov="HC1")
    assert_allclose([fit.coef[1], fit.se[1]], [expected.coef[1], expected.se[1]], 1e-5)
    assert_allclose(fit.p[1], expected.p[1], 1e-4)


def test_a_stream_keeps_the_precision_of_its_first_chunk(no_float64):
    fit = rx.ols_stream([(x[1:], y[1:]), (x[:1] + 1e-20, y[:1])])
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.t, COEF / SE, 1e-5)
    with pytest.raises(ValueError, match="outside the range of float32"):
        rx.ols_stream([(x[1:], y[1:]), (x[:1] + 1e50, y[:1])])


def test_an_outlier_does_not_move_the_origin(no_float64):
    fit = rx.ols(np.r_[x / 7, 1e9], np.r_[y, 0], weights=np.arange(7) < 6)
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.t, COEF / SE, 1e-5)


@pytest.mark.parametrize(
    ("x_unit", "y_unit", "weight"),
    [
        *[(*units, 1) for units in itertools.product([1e-150, 1e150], [1e-150, 1, 1e150])],
        *[(1, unit, 1) for unit in (1e-150, 1e-25, 1e25, 1e150)],
        (1e14, 1e-14, 1),
        *[(1, 1, weight) for weight in (1e-50, 1e50)],
        (1, 1e14, 1e14),
    ],
)
def test_what_float32_cannot_hold_is_fitted_on_the_cpu(no_float64, x_unit, y_unit, weight):
    fit = rx.ols(x * x_unit, y * y_unit, weights=np.full(6, weight))
    assert (fit.status, fit.coef.dtype) == (0, np.float64)
    assert_allclose(fit.coef, COEF * [y_unit, y_unit / x_unit], 1e-12)
    assert_allclose([*fit.t, fit.r2], [*COEF / SE, reference.fit(x, y).r2], 1e-11)
    assert_allclose(fit.wald_test("x1").p, fit.p[1], 1e-11)
    assert Precision.of(fit).run(lambda: jax.default_device.value) == "cpu"


def test_offsets_and_counts_that_float32_would_round_go_to_the_cpu(no_float64):
    assert_allclose(rx.ols(x, y + 1e9).residuals(x, y + 1e9), y - COEF[0] - COEF[1] * x, 1e-5)
    assert_allclose(rx.ols(1.7e18 + 2**24 * x, y).t[1], COEF[1] / SE[1], 1e-11)
    for count in (2**24 + 1, 2**31):
        assert rx.ols(x, y, frequencies=np.full(6, count)).nobs == 6 * count
    assert_allclose(rx.adjust_p([1e-50, 0.5], "bonferroni"), [2e-50, 1], 1e-15)
    with pytest.raises(ValueError, match="leave mesh out"):
        rx.ols(x, y * 1e150, mesh=jax.sharding.Mesh(jax.devices(), ("models",)))


@pytest.mark.parametrize("unit", [1e39, 1e-40])
def test_host_data_outside_the_range_of_a_float32_call_are_refused(unit):
    narrow = jnp.asarray(y, np.float32)
    with pytest.raises(ValueError, match=r"X has a column .* float32"):
        rx.ols(np.c_[z, x * unit], narrow, intercept=False)
    with pytest.raises(ValueError, match=r"y has a column .* float32"):
        rx.ols(narrow, x * unit)
    with pytest.raises(ValueError, match=r"weights has a value .* float32"):
        rx.ols(x, narrow, weights=np.where(z, unit, 1))


@pytest.mark.parametrize("count", [2**24 + 1, 1 + 1e-9, 1e-50])
def test_host_counts_that_a_float32_call_would_round_are_refused(count):
    with pytest.raises(ValueError, match=r"frequencies has .* rounded in float32"):
        rx.ols(x, jnp.asarray(y, np.float32), frequencies=np.where(z, count, 1))


def test_the_rank_cut_off_does_not_grow_with_n():
    X, response = np.tile(np.c_[1000 * x, z], (2000, 1)), np.tile(3 + 2 * x + 5 * z, 2000)
    fit = alone(jnp.asarray(X, np.float32), jnp.asarray(response, np.float32))
    assert fit.status == Status.PERFECT_FIT
    assert_allclose(fit.coef, [3, 0.002, 5], 1e-6)


def test_no_intercept():
    fit = rx.ols(x, y + 100, intercept=False)
    assert_allclose(fit.r2, 0.6974420191, 1e-10)
    assert "R-squared (uncentred)" in fit.summary()


@pytest.mark.parametrize("X", [np.c_[d, 1 - d], np.c_[np.ones(6), d], np.c_[d, np.full(6, 0.1)]])
def test_a_constant_hidden_in_x(X):
    fit = rx.ols(X, y, intercept=False)
    assert_allclose([fit.r2, fit.f, fit.df_model], [5 / 7, 10, 1], 1e-13)
    assert "uncentred" not in fit.summary()


def test_column_shaped_integer_and_read_only_input():
    X, response = x.astype(np.int64), y.astype(np.int64)[:, None]
    X.setflags(write=False)
    fit = rx.ols(X, response)
    assert fit.shape == ()
    assert_allclose([*fit.coef, *fit.se, fit.ss_residual], [*COEF, *SE, 4.819047619048], 1e-11)
    assert_array_equal(response[:, 0], y)
    assert_allclose(rx.ols(d > 0, y).coef, [2, 10 / 3])


def test_tiny_p_value():
    steps = np.arange(20)
    fit = rx.ols(steps, steps + 0.25 * (-1) ** steps)
    assert_allclose([fit.t[1], fit.p[1]], [97.85773532857, 5.34615530661e-26], 1e-11)


def test_huge_df_in_float32():
    # Four rows with counts of m have t = slope * sqrt(4 m - 2).
    slope, m = 2**-12, 2**24 + 2
    X, response = jnp.array([-1.0, -1, 1, 1]), jnp.array([-1.0, 1, -1, 1])
    fit = rx.ols(X, response + slope * X, frequencies=np.full(4, m))
    assert (fit.df_resid, fit.p.dtype) == (4 * m - 2, np.float32)
    # t has about a dozen roundings of eps / 2 behind it, and p magnifies t's error by
    # 2 t pdf(t) / p = 4.75. That comes to 3.5e-6, within the 5 digits that are required.
    eps, t = float(np.finfo(np.float32).eps), float(fit.t[1])
    assert_allclose(t, 2, 6 * eps)
    assert_allclose(float(fit.p[1]), 0.0455002666, (4.75 * 6 + 1) * eps)
    # The tail is computed in float64, so at the t that was found it is rounded only once.
    assert_allclose(float(fit.p[1]), 2 * stats.t.sf(t, 4 * m - 2), eps)


def test_zero_weights():
    for tail in ([4, 7], [nan, np.inf], [1e300, -1e300]):
        fit = rx.ols(x, np.r_[y[:4], tail], weights=[1, 1, 1, 1, 0, 0])
        assert (fit.nobs, fit.df_resid) == (4, 2)
        assert_allclose(fit.coef, [1.1, 1.1], 1e-14)
        assert_allclose(
            [*fit.se, fit.loglik], [0.972111104761, 0.519615242271, -4.889668956599], 1e-11
        )


def test_counts_are_not_precisions():
    counts = [1, 2, 3, 1, 2, 3]
    fit = rx.ols(x, y, frequencies=counts, cov="HC1")
    assert_allclose([*fit.se, fit.df_resid], [0.523360864416, 0.150525719263, 10], 1e-11)
    fit = rx.ols(x, y, weights=counts, cov="HC1")
    assert_allclose([*fit.se, fit.df_resid], [0.896191073267, 0.261753022986, 4], 1e-11)


def test_leverage_one():
    hidden = [np.c_[x / 7, x / 7 + 2.0**-power * (x == 5)] for power in range(10, 34, 2)]
    with pytest.warns(rx.RegraxWarning, match="one row or one cluster"):
        fits = rx.ols(np.stack([np.c_[x, z], np.c_[x, x == 5], *hidden]), y, cov="HC3")
    assert_allclose(fits.se[1], [0.84939954782, 0.41526976725, nan], 1e-10)
    assert_array_equal(fits.status, [0] + [Status.UNDEFINED_SE | Status.UNDEFINED_F] * 13)
    assert np.isnan(fits.se[2:, 2]).all()


def test_negative_two_way_variance():
    with pytest.warns(rx.RegraxWarning, match="not repaired"):
        fit = rx.ols(np.empty((4, 0)), [1, -1, -1, 1], cov=rx.Cluster(([0, 0, 1, 1], [0, 1, 0, 1])))
    assert fit.status == Status.NEGATIVE_VARIANCE
    assert np.isnan([fit.se[0], fit.p[0], fit.cov[0, 0]]).all()


def test_too_few_clusters():
    with flagged():
        fit = rx.ols(np.c_[x, z], y, cov=rx.Cluster(d))
        test = fit.wald_test(["x1", "x2"])
    assert fit.status == test.status == Status.UNDEFINED_F
    assert np.isnan([fit.f, fit.f_p, test.statistic, test.p]).all()
    assert np.isfinite(fit.se).all()


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_single_cluster_is_refused_however_the_others_are_left_out(convert):
    gaps = convert(np.where(d, 1, nan))
    for options in ({"weights": convert(d)}, {"frequencies": convert(d)}, {"weights": gaps}):
        with pytest.raises(ValueError, match="single cluster"):
            rx.ols(x, y, cov=rx.Cluster(d), missing="drop", **options)


@pytest.mark.parametrize("kind", ["CR1", "CR2", "CR3"])
def test_clusters_absorbed_by_the_model(kind):
    for response in (y, y / 7 + 1e6, 1e6 * d + y / 7):
        with flagged():
            fit = rx.ols(d, response, cov=rx.Cluster(d, kind))
        assert fit.status & Status.UNDEFINED_SE
        assert np.isnan([*fit.se, *fit.p, fit.f]).all()


def test_vif_with_large_means():
    assert_allclose(rx.ols(np.c_[100 + x, 100 + z], y).vif, [nan, 105 / 104, 105 / 104], 1e-13)
    hidden = rx.ols(np.c_[100 + x, np.ones(6), 100 + z], y, intercept=False)
    assert_allclose(hidden.vif, [105 / 104, nan, 105 / 104], 1e-11)


def test_labels_that_disagree():
    with pytest.raises(ValueError, match="index"):
        rx.ols(pd.Series(x), pd.Series(y), weights=pd.Series(x + 1)[::-1])
