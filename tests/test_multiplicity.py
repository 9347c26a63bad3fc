import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import false_discovery_control

import regrax as rx
from regrax.results.tails import log_t_two_sided

p_values = st.floats(0, 1) | st.sampled_from([np.nan, 0.01, 0.002])


def by_definition(p, method):
    if method == "bonferroni":
        return np.minimum(len(p) * p, 1)
    if method == "holm":
        return [min(1, max(q * np.sum(p >= q) for q in p[p <= own])) for own in p]
    return false_discovery_control(p, method=method)


@pytest.mark.parametrize("method", ["bonferroni", "holm", "bh", "by"])
@given(st.lists(p_values, min_size=1, max_size=20))
def test_adjustments_equal_their_definitions_and_leave_nan_in_place(method, values):
    p = np.array([*values, 0.03])
    known, expected = ~np.isnan(p), p.copy()
    expected[known] = by_definition(p[known], method)
    p.setflags(write=False)
    np.testing.assert_allclose(rx.adjust_p(p, method), expected, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize("method", ["holm", "by"])
def test_families_lie_along_an_axis_also_under_jit(method):
    p = np.random.default_rng(0).random((6, 3)) ** 4
    p[2, 1], p[:, 2] = np.nan, np.nan
    expected = np.column_stack([rx.adjust_p(column, method) for column in p.T])
    np.testing.assert_allclose(rx.adjust_p(p, method, axis=0), expected)
    np.testing.assert_allclose(jax.jit(lambda p: rx.adjust_p(p, method, axis=0))(p), expected, 1e-5)
    np.testing.assert_array_equal(rx.adjust_p(p, method).ravel(), rx.adjust_p(p.ravel(), method))


def test_what_is_no_p_value_or_method_is_refused():
    with pytest.raises(ValueError, match=r"holds -3\.2"):
        rx.adjust_p([0.1, -3.2], "bh")
    with pytest.raises(ValueError, match="method must be one of"):
        rx.adjust_p([0.1], "fdr")
    assert rx.adjust_p([], "bh").shape == (0,)


def exact_log_p(t, df):
    """By integrating the density, scaled by its value at t so that the tail is of order 1."""
    with mpmath.workdps(40):
        t, df = mpmath.mpf(t), mpmath.mpf(df)
        width = (df + t * t) / ((df + 1) * t) if t > 1 else 1

        def log_kernel(x):
            return -(df + 1) / 2 * mpmath.log1p(x * x / df)

        def scaled(u):
            return mpmath.exp(log_kernel(t + u * width) - log_kernel(t))

        area = 2 * width * mpmath.quad(scaled, [0, 8, mpmath.inf])
        return float(log_kernel(t) + mpmath.log(area / mpmath.sqrt(df) / mpmath.beta(df / 2, 0.5)))


@pytest.mark.parametrize("df", [1, 4.5, 201, 5000, 1e8])
def test_log_p_equals_mpmath(df):
    t = np.array([1e-9, 0.5, 29.9, 30.1, 60, 1e4, 1e200])
    expected = [exact_log_p(value, df) for value in t]
    np.testing.assert_allclose(log_t_two_sided(-t, df), expected, rtol=1e-12)


def test_log_p_of_a_fit_goes_on_where_p_underflows():
    x = np.arange(5002)
    fit = rx.ols(x, x + 1000 * (-1) ** x)
    assert fit.p[1] == 0
    np.testing.assert_allclose(fit.log_p, [np.log(fit.p[0]), exact_log_p(fit.t[1], 5000)], 1e-12)
    assert np.isnan(log_t_two_sided(np.array([np.nan, 50]), np.array([3, 0]))).all()


def test_log_p_has_a_derivative_in_the_far_tail():
    slope = jax.jit(jax.grad(lambda t: log_t_two_sided(t, 5000)))(60.0)
    expected = (exact_log_p(60.001, 5000) - exact_log_p(59.999, 5000)) / 0.002
    np.testing.assert_allclose(slope, expected, rtol=1e-5)
