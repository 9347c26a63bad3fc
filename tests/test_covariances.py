"""Robust covariances against the reference's n x n sandwiches and refits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import statsmodels.api as sm
from hypothesis import given, settings
from numpy.testing import assert_allclose
from reference import assert_matches
from samples import clusters, flagged, lengths, regression, seeds, weighting

import regrax as rx
from regrax.inference.clustered import grams_by_cluster

COVARIANCES = {
    **{kind: lambda seed, n, kind=kind: kind for kind in ("HC0", "HC1", "HC2", "HC3")},
    **{
        kind: lambda seed, n, kind=kind: rx.Cluster(clusters(seed, n), kind)
        for kind in ("CR0", "CR1", "CR2", "CR3")
    },
    "Newey-West": lambda seed, n: rx.NeweyWest(3),
    "automatic": lambda seed, n: rx.NeweyWest(),
}


@pytest.mark.parametrize("kind", COVARIANCES)
@settings(max_examples=12)
@given(seeds, lengths)
def test_every_statistic_matches_the_reference(kind, seed, n):
    (X, y), cov, options = regression(seed, n), COVARIANCES[kind](seed, n), weighting(seed, n)
    if isinstance(cov, rx.NeweyWest):
        del options["frequencies"]
    y[4] = np.nan
    fit = rx.ols(X, y, cov=cov, missing="drop", **options)
    expected = reference.fit(X, y, cov=cov, **options)
    assert_matches(fit, expected, names=(*reference.STATISTICS, "df_t", "df_f"))
    assert_allclose(fit.conf_int(), expected.conf_int(), 1e-9, 1e-12)
    assert_allclose(fit.f_critical(), expected.f_critical(), 1e-9)


@given(seeds)
def test_two_way_clusters_match_the_reference(seed):
    X, y = regression(seed)
    cov = rx.Cluster((np.arange(30) % 7, np.arange(30) // 3 % 8))
    with flagged():
        fit, expected = rx.ols(X, y, cov=cov), reference.fit(X, y, cov=cov)
    assert_matches(fit, expected, names=("coef", "se", "p", "df_t"))
    assert bool(fit.status & rx.Status.NEGATIVE_VARIANCE) == np.isnan(expected.se).any()
    assert_allclose(fit.f, expected.f, 1e-8)


def test_an_aliased_column_leaves_the_reduced_models_errors():
    (X, y), options = regression(0), weighting(0) | {"cov": rx.Cluster(clusters(0), "CR2")}
    X[:, 1] = 2 * X[:, 0] - 1
    with flagged():
        fit = rx.ols(X, y, **options)
    assert fit.status == rx.Status.ALIASED
    assert_matches(fit, reference.fit(X, y, **options))


@pytest.mark.parametrize("kind", ["CR1", "CR2", "CR3"])
def test_a_dummy_for_one_cluster_leaves_the_other_errors(kind):
    (X, y), options = regression(0), weighting(0) | {"cov": rx.Cluster(clusters(0), kind)}
    X[:, 2] = clusters(0) == 3
    with flagged():
        fit = rx.ols(X, y, **options)
    expected = reference.fit(X, y, **options)
    assert_allclose(fit.se[:3], expected.se[:3], 1e-9)
    assert_allclose(fit.p[:3], expected.p[:3], 1e-9)


def test_labels_of_any_type_give_the_same_clusters():
    (X, y), options, ids = regression(0), weighting(0), clusters(0)
    expected = reference.fit(X, y, cov=rx.Cluster(ids), **options)
    words = [f"firm {9 - i}" for i in ids]
    for labels in (
        words,
        tuple(words),
        np.array(words),
        ids / 3,
        -ids * 10**15,
        ids.astype("M8[D]"),
    ):
        assert_matches(rx.ols(X, y, cov=rx.Cluster(labels), **options), expected)


def test_a_cluster_without_rows_does_not_count():
    (X, y), ids = regression(0), clusters(0)
    y[ids == 2] = np.nan
    fit = rx.ols(X, y, cov=rx.Cluster(ids), missing="drop", **weighting(0))
    assert_matches(fit, reference.fit(X, y, cov=rx.Cluster(ids), **weighting(0)))
    assert "CR1, 6 clusters" in fit.summary()


def test_traced_labels_need_only_their_number():
    (X, y), ids = regression(0, batch=(2,)), np.stack([clusters(0), clusters(1, count=9)]) * 5 - 8
    fit = jax.jit(lambda X, y, ids: rx.ols(X, y, cov=rx.Cluster(ids, n_clusters=8)))
    fits = fit(jnp.asarray(X, np.float32), jnp.asarray(y, np.float32), ids)
    expected = reference.fit(X[0], y[0], cov=rx.Cluster(ids[0]))
    assert_matches(fits[0], expected, 1e-4, 1e-5, names=("se", "p", "f", "df_t"))
    assert fits.status.tolist() == [0, rx.Status.BAD_WEIGHTS]


def test_without_an_intercept_f_leaves_out_a_hidden_constant():
    X, y = regression(0)
    for column in (X[:, 1], 0.5):
        X[:, 1] = column
        fit = rx.ols(X, y, intercept=False, cov="HC1")
        assert_matches(fit, reference.fit(X, y, intercept=False, cov="HC1"))


@pytest.mark.parametrize("empty", [0, 3, 6])
def test_wide_rows_are_summed_by_cluster_in_tiles(empty):
    rng, ids = np.random.default_rng(empty), clusters(empty, 61)
    ids[ids == empty] = 1
    rows, weights = rng.normal(size=(61, 16)), rng.uniform(size=61)
    with jax.enable_x64(True):
        found = np.asarray(jax.jit(grams_by_cluster, static_argnums=3)(rows, weights, ids, 7))
    assert_allclose(found, [rows.T * (weights * (ids == g)) @ rows for g in range(7)], 1e-10)


def test_more_lags_than_rows():
    X, y = regression(0)
    cov = rx.NeweyWest(1000)
    assert_matches(rx.ols(X, y, cov=cov), reference.fit(X, y, cov=cov))


def test_tall_data_agree_with_statsmodels():
    """Lags and clusters reach across the blocks and steps that the rows are cut into."""
    X, y = regression(0, n=400_009)
    ids, model = clusters(0, len(y), 300), sm.OLS(y, sm.add_constant(X))
    for cov, name, options in [
        ("HC3", "HC3", None),
        (rx.Cluster(ids), "cluster", {"groups": ids}),
        (rx.NeweyWest(9), "HAC", {"maxlags": 9}),
    ]:
        fit, theirs = rx.ols(X, y, cov=cov), model.fit(cov_type=name, cov_kwds=options, use_t=True)
        assert_allclose(fit.cov, theirs.cov_params(), 1e-9)
        assert_allclose(fit.conf_int(), theirs.conf_int(), 1e-9)
        assert_allclose(fit.f, theirs.fvalue, 1e-9)
