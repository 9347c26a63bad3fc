import weakref

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_matches
from samples import regression, seeds, weighting

import regrax as rx


@pytest.fixture(autouse=True)
def short_pools(monkeypatch):
    """So that a pool holds two short chunks, and the pools' factors are merged."""
    monkeypatch.setattr("regrax.calls.stream._POOL_BYTES", 2000)


def chunks(cuts, *arrays):
    return zip(*(np.split(values, cuts) for values in arrays), strict=True)


@given(seeds, st.lists(st.integers(0, 30), max_size=8))
def test_any_cutting_gives_the_fit_of_the_whole(seed, cuts):
    X, y = regression(seed)
    assert_matches(rx.ols_stream(chunks(sorted(cuts), X, y)), reference.fit(X, y))


def test_weights_gaps_and_no_intercept():
    (X, y), options = regression(0), weighting(0)
    X[:2, 1] = y[20] = np.nan
    stream = (
        (X, y, {"weights": w, "frequencies": f})
        for X, y, w, f in chunks([2, 15], X, y, *options.values())
    )
    fit = rx.ols_stream(stream, intercept=False, missing="drop")
    assert_matches(fit, reference.fit(X, y, intercept=False, **options))
    assert fit.n_dropped == 3


def test_offsets_and_a_rank_deficient_first_chunk_cost_no_digits():
    X, y = regression(1)
    X = np.c_[np.round(64 * X[:, :2]), np.arange(30) > 20]
    y = np.round(1e6 * X @ [1, 2, 3] + 10 * y)
    expected = rx.ols(X, y)
    fit = rx.ols_stream(chunks([2, 11, 19], X + np.array([1.7e9, 0, 0]), y + 1e12))
    np.testing.assert_allclose(fit.coef[1:], expected.coef[1:], rtol=1e-12)
    np.testing.assert_allclose(fit.se[1:], expected.se[1:], rtol=1e-7)


@pytest.mark.parametrize("unit", [1e-150, 1e150])
def test_extreme_units_change_no_test(unit):
    X, y = regression(2)
    fit = rx.ols_stream(chunks([7, 19], X * unit, y * unit))
    assert_matches(fit, reference.fit(X, y), names=("t", "r2", "f"))


def test_collinearity_and_a_perfect_fit_are_found_after_many_chunks():
    X, y = regression(3, 20_000)
    X[:, 0] = 1.7e9 + np.arange(20_000)
    X[:, 2] = X[:, 0] / 60
    with pytest.warns(rx.RegraxWarning, match="ALIASED"):
        fit = rx.ols_stream(chunks(1000, X, y))
    assert fit.aliased.tolist() == [False, False, False, True]
    np.testing.assert_allclose(fit.t[1:3], reference.fit(X[:, :2] - [1.7e9, 0], y).t[1:], 1e-9)
    X, _ = regression(3, 20_000)
    with pytest.warns(rx.RegraxWarning, match="PERFECT_FIT"):
        fit = rx.ols_stream(chunks(2, X, X @ [1, 2, 3]))
    np.testing.assert_allclose(fit.coef, [0, 1, 2, 3], atol=1e-13)


def test_no_chunk_is_kept():
    seen = []

    def stream():
        for seed in range(6):
            X, y = regression(seed)
            assert all(chunk() is None for chunk in seen[:-1])
            seen.append(weakref.ref(X))
            yield X, y

    assert rx.ols_stream(stream()).nobs == 180


def test_a_chunk_may_be_overwritten_once_the_next_is_asked_for():
    X, y = regression(0)

    def stream():
        buffer = np.empty((5, 4))
        for rows in np.split(np.c_[X, y], 6):
            buffer[:] = rows
            yield buffer[:, :3], buffer[:, 3]

    assert_matches(rx.ols_stream(stream()), reference.fit(X, y))


def test_the_first_frame_fixes_the_levels():
    X, y = regression(4)
    frame = pd.DataFrame({"y": y, "x": X[:, 0], "g": list("abc") * 8 + ["c"] * 6, "w": 1 + y**2})
    formula = "y ~ x + g"
    fit = rx.ols_stream([(formula, frame[:24]), (formula, frame[24:])], weights="w")
    design = np.c_[X[:, 0], frame["g"] == "b", frame["g"] == "c"]
    assert_matches(fit, reference.fit(design, y, weights=1 + y**2))
    with pytest.raises(ValueError, match="'c'"):
        rx.ols_stream([(formula, frame[:5].query("g != 'c'")), (formula, frame[5:])])


def test_jax_chunks_give_a_jax_fit():
    X, y = regression(5)
    stream = ((X + 1e6, jnp.asarray(y, "float32")) for X, y in chunks(2, X, y))
    fit = rx.ols_stream(stream)
    assert fit.coef.dtype == jnp.float32
    np.testing.assert_allclose(fit.t[1:], reference.fit(X, y).t[1:], rtol=1e-4)


def test_what_one_pass_cannot_do_is_refused_before_reading():
    stream = chunks(2, *regression(0))
    with pytest.raises(ValueError, match="second pass"):
        rx.ols_stream(stream, cov="HC1")
    assert rx.ols_stream(stream).nobs == 30
    with pytest.raises(ValueError, match="used up"):
        rx.ols_stream(stream)


def test_a_bad_chunk_is_named():
    X, y = regression(0)
    for second, message in [
        ((X[:, :2], y), "X has 2 columns, but had 3"),
        ((X, y, {"weights": y**2}), "every chunk has weights"),
        ((X, np.where(np.arange(30) == 4, np.nan, y)), "y has NaN in row 4"),
        ((X, np.where(np.arange(30) == 25, np.inf, y)), "y has inf in row 25"),
    ]:
        with pytest.raises(ValueError, match=f"{message}(.|\n)*chunk 1"):
            rx.ols_stream([(X, y), second])
    with pytest.raises(TypeError, match=r"must be \(X, y\)"):
        rx.ols_stream((X, y))
