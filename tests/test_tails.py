"""The tails and critical values that JAX computes, against scipy and mpmath."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import regrax as rx
from regrax.inference import fisher_z
from regrax.results import tails

# scipy's own F tail loses digits beyond a million degrees of freedom.
MODERATE = [1, 1.3, 2, 5, 15.9, 16.1, 60, 1e3, 1e6]
DEVIATES = [-37, -8, -2, -0.5, -1e-3, 0, 0.2, 1, 3, 15, 37]
ALPHAS = [1e-100, 1e-10, 0.01, 0.05, 0.5, 0.51, 0.999]
any_df = st.floats(0, 9).map(lambda power: 10**power)
log_tail, quantile = jax.jit(fisher_z.log_tail), jax.jit(fisher_z.quantile)


def in_jax(tail, *args, real=np.float64):
    with jax.enable_x64(real == np.float64):
        found = jax.jit(lambda *args: tail(*args))(*(np.asarray(x, real) for x in args))
    assert found.dtype == real
    return np.asarray(found)


def grid(*axes):
    return [x.ravel() for x in np.meshgrid(*axes)]


def exact_log_tail(z, df1, df2):
    with mpmath.workdps(26):
        z, a, b = mpmath.mpf(z), mpmath.mpf(df1) / 2, mpmath.mpf(df2) / 2

        def log_density(z):
            odds = a / b * mpmath.exp(z)
            return a * mpmath.log(odds) - (a + b) * mpmath.log1p(odds)

        share = b / (a * mpmath.exp(z) + b)
        step = mpmath.sign(z or 1) / (abs(b - (a + b) * share) + mpmath.sqrt(min(a, b)))
        area = mpmath.quad(
            lambda u: mpmath.exp(log_density(z + u * step) - log_density(z)),
            [0, 4, 16, 128],
            method="gauss-legendre",
            maxdegree=4,
        )
        outer = log_density(z) + mpmath.log(abs(step) * area / mpmath.beta(a, b))
        return float(outer if z >= 0 else mpmath.log1p(-mpmath.exp(outer)))


@given(any_df, any_df, st.floats(-37, 37))
def test_the_tail_equals_mpmath(df1, df2, deviate):
    z = deviate * (2 / df1 + 2 / df2) ** 0.5
    with jax.enable_x64(True):
        # Where p underflows, its logarithm is so large that it is rounded by more than 1e-9.
        assert_allclose(log_tail(z, df1, df2), exact_log_tail(z, df1, df2), 1e-14, 1e-9)


@given(any_df, any_df, st.floats(-300, -1e-3))
def test_the_quantile_inverts_the_tail(df1, df2, power):
    with jax.enable_x64(True):
        z = float(quantile(10**power, df1, df2))
    below, above = (exact_log_tail(z + step, df1, df2) for step in (-1e-9, 1e-9))
    assert below > power * np.log(10) > above


def test_t_equals_scipy():
    t, df = grid([*DEVIATES, 1e4, 1e100], [*MODERATE, 1e9])
    assert_allclose(in_jax(tails.t_two_sided, t, df), 2 * stats.t.sf(abs(t), df), 1e-9, 1e-300)
    # A tail that underflows keeps the digits of its logarithm.
    expected = tails.log_t_two_sided(t, df)
    assert_allclose(in_jax(tails.log_t_two_sided, t, df), expected, 1e-9)
    alpha, df = grid(ALPHAS, [*MODERATE, 1e9])
    assert_allclose(in_jax(tails.t_critical, alpha, df), stats.t.isf(alpha / 2, df), 1e-9)


def test_f_and_chi_squared_equal_scipy():
    deviate, df1, df2 = grid(DEVIATES, MODERATE, MODERATE)
    f = np.exp(deviate * (2 / df1 + 2 / df2) ** 0.5)
    assert_allclose(in_jax(tails.f_tail, f, df1, df2), special.fdtrc(df1, df2, f), 1e-9, 1e-280)
    assert_allclose(
        in_jax(tails.chi2_tail, f * df1, df1), special.chdtrc(df1, f * df1), 1e-9, 1e-280
    )
    alpha, df1, df2 = grid(ALPHAS[1:], MODERATE, MODERATE)
    assert_allclose(
        in_jax(tails.f_critical, alpha, df1, df2), tails.f_critical(alpha, df1, df2), 1e-9
    )


def test_float32_loses_little_more_than_its_input():
    t, df = (x.astype(np.float32).astype(float) for x in grid(DEVIATES, [*MODERATE, 1e9]))
    expected = tails.log_t_two_sided(t, df)
    # What log p moves by when log t and log p are themselves rounded.
    sensitivity = abs(tails.log_t_two_sided(t * (1 + 1e-6), df) - expected) / 1e-6
    rounding = 1 + abs(expected) + sensitivity * (1 + np.log1p(abs(t)))
    error = abs(in_jax(tails.log_t_two_sided, t, df, real=np.float32) - expected)
    assert (error <= 8 * np.finfo(np.float32).eps * rounding).all()
    alpha, df = grid(ALPHAS[1:-1], [*MODERATE, 1e9])
    expected = stats.t.isf(alpha / 2, df)
    found = in_jax(tails.t_critical, alpha, df, real=np.float32)
    assert (
        abs(found / expected - 1) <= 8 * np.finfo(np.float32).eps * (1 + np.log1p(expected))
    ).all()


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_the_ends_and_undefined_values_are_scipys_and_spoil_no_derivative(real):
    t, df = np.array([[0, np.inf, np.nan, 1, 1, 1e30], [3, 3, 3, 0, np.nan, 1e9]])
    assert_array_equal(in_jax(tails.t_two_sided, t, df, real=real), [1, 0, *[np.nan] * 3, 0])
    slopes = jax.grad(lambda t, df: jnp.nansum(tails.t_two_sided(t, df)))
    assert_array_equal(in_jax(slopes, t, df, real=real), 0)
    found = in_jax(tails.t_critical, [0, 1, 2, np.nan, 0.05], [3, 3, 3, 3, 0], real=real)
    assert_array_equal(found, [np.inf, 0, *[np.nan] * 3])


def test_derivatives_are_those_of_scipy():
    df, step = np.array([1.5, 7, 16, 300]), 1e-5
    t, alpha = np.array([-0.3, 1, 4, -2.5]), np.array([0.7, 0.05, 1e-4, 0.5])
    for tail, x in [(tails.t_two_sided, t), (tails.t_critical, alpha)]:
        slopes = jax.grad(lambda x, df, tail=tail: tail(x, df).sum(), (0, 1))
        found = in_jax(lambda x, df, slopes=slopes: jnp.stack(slopes(x, df)), x, df)
        by_x = (tail(x * (1 + step), df) - tail(x * (1 - step), df)) / (2 * step)
        by_df = (tail(x, df * (1 + step)) - tail(x, df * (1 - step))) / (2 * step)
        assert_allclose(found * [x, df], [by_x, by_df], 1e-7, 1e-9)


def test_a_result_on_a_device_keeps_its_p_values_there():
    x, y = jax.device_put((np.arange(6.0), np.array([1.0, 3, 2, 5, 4, 7])), jax.devices()[0])
    fit, on_host = rx.ols(x, y), rx.ols(np.asarray(x), np.asarray(y))
    with jax.transfer_guard_device_to_host("disallow"):
        p, bounds = fit.p, fit.conf_int()
    assert p.committed
    assert_allclose(p, on_host.p, 1e-5)
    assert_allclose(bounds, on_host.conf_int(), 1e-5)
