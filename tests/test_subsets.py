import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from reference import assert_matches
from samples import regression, seeds, weighting

import regrax as rx
from regrax.calls import subsets as subsets_api
from regrax.many import sweeping


def assert_subsets_match(fit, X, y, rtol=1e-8, **options):
    first = [True] * options.get("intercept", True)
    for model in fit:
        expected = reference.fit(X[:, model.masks], y, **options)
        terms = np.array([*first, *model.masks])
        assert_matches(model, expected, rtol, names=reference.PER_MODEL)
        for name in reference.PER_TERM:
            np.testing.assert_allclose(getattr(model, name)[terms], getattr(expected, name), rtol)
        np.testing.assert_allclose(model.cov[np.ix_(terms, terms)], expected.cov, rtol)
        assert np.isnan(model.coef[~terms]).all()
        assert not model.aliased[~terms].any()
        fitted = expected.design @ np.nan_to_num(expected.coef)
        np.testing.assert_allclose(model.predict(X)[expected.rows], fitted, rtol)


@given(seeds)
@settings(max_examples=6)
def test_all_subsets_equal_a_loop(seed):
    X, y = regression(seed)
    fit = rx.ols_subsets(X, y, "all")
    assert fit.masks[6].tolist() == [False, True, True]
    assert_subsets_match(fit, X, y)
    assert fit.best("bic").bic == fit.bic.min()
    assert fit.best("adj_r2").adj_r2 == fit.adj_r2.max()


def test_subsets_take_the_options_of_ols():
    (X, y), masks = regression(0), [[1, 0, 1], [0, 1, 0]]
    options = weighting(0) | {"intercept": False, "cov": "HC2"}
    assert_subsets_match(rx.ols_subsets(X, y, masks, **options), X, y, **options)


def test_a_collinear_column_is_aliased_only_beside_its_partner():
    X, y = regression(1)
    X[:, 2] = 5 - X[:, 0]
    y = X[:, 0] + 1e-5 * y
    with pytest.warns(rx.RegraxWarning, match="ALIASED in 2 of 8"):
        fit = rx.ols_subsets(X, y, "all")
    assert np.flatnonzero(fit.status).tolist() == [5, 7]
    assert_subsets_match(fit, X, y, rtol=1e-6)


def test_many_subsets_rebuild_their_bases_on_demand(monkeypatch):
    monkeypatch.setattr(subsets_api, "_MOST_KEPT_BASIS_BYTES", 0)
    monkeypatch.setattr(sweeping, "_FEWEST_SORTED_OPERATIONS", 0)
    X, y = regression(2, k=5)
    masks = np.array([[0, 1, 0, 0, 1], [1, 1, 0, 1, 1], [0, 0, 0, 0, 0], [0, 0, 1, 1, 1]])
    fit = pickle.loads(pickle.dumps(rx.ols_subsets(X, y, masks)))
    assert max(leaf.ndim for leaf in jax.tree.leaves(fit)) == 2
    assert_subsets_match(fit, X, y)
    alone = reference.fit(X[:, 2:], y)
    np.testing.assert_allclose(fit[3].condition_number(), np.linalg.cond(alone.design))
    X[:, 4] = X[:, 1] + 1e-5 * X[:, 4]
    assert_subsets_match(rx.ols_subsets(X, y, masks), X, y, rtol=1e-6)


def test_all_subsets_keep_a_factor_together():
    X, y = regression(0)
    frame = pd.DataFrame({"y": y, "x": X[:, 0], "g": list("abc") * 10})
    masks = rx.ols_subsets("y ~ g + x", frame, "all").masks
    assert masks.astype(int).tolist() == [[0, 0, 0], [1, 1, 0], [0, 0, 1], [1, 1, 1]]


def test_subsets_under_jit_and_grad(monkeypatch):
    monkeypatch.setattr(subsets_api, "_MOST_KEPT_BASIS_BYTES", 0)
    X, y = regression(3)

    def aic(y, masks):
        return rx.ols_subsets(X, y, masks).aic[1]

    slope = jax.jit(jax.grad(aic))(jnp.asarray(y, "float32"), np.array([[1, 1, 1], [1, 0, 1]]))
    e = reference.fit(X[:, ::2], y).e
    np.testing.assert_allclose(slope, 2 * len(y) * e / (e @ e), atol=1e-4)
    fit = jax.jit(lambda y: rx.ols_subsets(X, y, [[1, 1, 1], [1, 0, 1]]))(y)
    np.testing.assert_allclose(fit.ss_residual[1], e @ e, rtol=1e-4)
    np.testing.assert_allclose(fit.cov[0].diagonal(), fit.se[0] ** 2, rtol=1e-4)


@pytest.mark.parametrize(
    ("masks", "message"),
    [([[0, 2, 1]], "not positions"), ([[1, 0, 1, 1]], r"needs \(m, 3\)"), ("best", "one of 'all'")],
)
def test_bad_masks_are_refused(masks, message):
    with pytest.raises(ValueError, match=message):
        rx.ols_subsets(*regression(0), masks)


def test_too_many_subsets_are_refused():
    with pytest.raises(ValueError, match="from 1 to 26 terms"):
        rx.ols_subsets(*regression(0, 50, 40), "all")
