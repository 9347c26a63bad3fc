import jax
import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from reference import assert_matches
from samples import regression, seeds, weighting

import regrax as rx


def outcomes(seed, n=30, m=7):
    X, y = regression(seed, n)
    rng = np.random.default_rng([seed, 3])
    Y = y[:, None] * rng.normal(size=m) + rng.normal(size=(n, m))
    return X, Y, np.where(rng.random(Y.shape) < 0.15, np.nan, Y)


@given(seeds)
@settings(max_examples=8)
def test_outcomes_equal_a_loop_with_and_without_gaps(seed):
    X, Y, gappy = outcomes(seed)
    for values in (Y, gappy):
        fit = rx.ols_outcomes(X, values, missing="drop")
        for j, y in enumerate(values.T):
            assert_matches(fit[j], reference.fit(X, y))
        assert fit.n_dropped.tolist() == np.isnan(values).sum(axis=0).tolist()


def test_very_many_outcomes_are_cut_into_blocks_and_strips():
    X, _, Y = outcomes(0, 1000, 601)
    Y[:20, 600] = np.nan
    fit = rx.ols_outcomes(X, Y, missing="drop")
    np.testing.assert_array_equal(fit.nobs, (Y == Y).sum(axis=0))
    for j in (0, 63, 64, 333, 599, 600):
        assert_matches(fit[j], reference.fit(X, Y[:, j]), rtol=1e-8)


@pytest.fixture
def no_refits(monkeypatch):
    for name in ("_refit", "map_fits"):
        monkeypatch.setattr(f"regrax.many.outcomes.{name}", None)


def test_correlated_columns_and_flat_outcomes_need_no_refit(no_refits):
    X, Y, gappy = outcomes(2)
    X[:, 1] = X[:, 0] + X[:, 1] / 25
    gappy[:, 5], gappy[:, 6] = Y[0, 5] + 0 * gappy[:, 5], np.nan
    with pytest.warns(rx.RegraxWarning, match="CONSTANT_Y in 1 of 7"):
        fit = rx.ols_outcomes(X, gappy, missing="drop")
    assert fit.status[5:].tolist() == [rx.Status.CONSTANT_Y, rx.Status.NO_RESIDUAL_DF]
    for j in range(5):
        assert_matches(fit[j], reference.fit(X, gappy[:, j]))
        assert_matches(rx.ols_outcomes(X, Y)[j], reference.fit(X, Y[:, j]))


def test_tall_outcomes_in_fortran_order_with_a_hidden_constant(no_refits):
    X, Y, _ = outcomes(3, 100_003)
    X[:, 2] = 1
    fit = rx.ols_outcomes(X, np.asfortranarray(Y), intercept=False)
    expected = np.linalg.lstsq(X, Y)
    np.testing.assert_allclose(fit.coef, expected[0].T, rtol=1e-9)
    np.testing.assert_allclose(fit.r2, 1 - expected[1] / (len(Y) * Y.var(axis=0)), rtol=1e-9)


def test_each_outcome_may_have_its_own_weights_also_where_tiles_overlap():
    X, _, Y = outcomes(0, 2003)
    X[4, 1] = np.nan
    weights = np.column_stack([weighting(j, 2003)["weights"] for j in range(7)])
    weights[7, 3] = np.nan
    options = {"frequencies": weighting(9, 2003)["frequencies"], "intercept": False}
    fit = rx.ols_outcomes(X, Y, weights=weights, missing="drop", batch_size=2, **options)
    lost = np.isnan(Y + weights + X[:, 1:2])
    assert fit.n_dropped.tolist() == lost.sum(axis=0).tolist()
    for j in (0, 3, 6):
        y = np.where(lost[:, j], np.nan, Y[:, j])
        assert_matches(fit[j], reference.fit(X, y, weights=weights[:, j], **options))


def test_hard_outcomes_are_refitted_and_leave_the_others_alone():
    X, _, Y = outcomes(1)
    X[:, 2] = np.arange(30) < 5
    Y[:5, 0], Y[:, 1], Y[3, 2] = np.nan, np.nan, np.inf
    Y[:, 3] = X @ [1, 2, 3] + 1e-7 * Y[:, 3]
    with pytest.warns(rx.RegraxWarning, match="ALIASED in 1 of 7"):
        fit = rx.ols_outcomes(X, Y, missing="drop")
    trouble = [rx.Status.ALIASED, rx.Status.NO_RESIDUAL_DF, rx.Status.NONFINITE]
    assert fit.status.tolist() == [*trouble, 0, 0, 0, 0]
    for j in (0, 3, 4):
        assert_matches(fit[j], reference.fit(X, Y[:, j]), rtol=1e-6)


def test_outcomes_with_gaps_under_jit_and_strict_promotion():
    X, _, Y = outcomes(0)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        t = jax.jit(lambda X, Y: rx.ols_outcomes(X, Y, missing="drop").t)(X, Y)
    np.testing.assert_allclose(t, rx.ols_outcomes(X, Y, missing="drop").t, 1e-4, 1e-4)


def test_outcomes_of_a_frame_keep_their_names():
    X, Y, _ = outcomes(0)
    fit = rx.ols_outcomes(X, pd.DataFrame(Y, columns=list("abcdefg")))
    assert fit[[4, 1]].outcomes.tolist() == ["e", "b"]
    assert fit.named("c").coef.tolist() == fit.coef[2].tolist()
    assert fit[2].summary().title.endswith(" of c")
    assert fit.to_frame()["outcome"].tolist()[3:5] == ["a", "b"]
