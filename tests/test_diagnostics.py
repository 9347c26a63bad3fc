"""Influence, collinearity and tests on residuals, against refits and statsmodels."""

import numpy as np
import pytest
import reference
import statsmodels.api as sm
from hypothesis import given, settings
from numpy.testing import assert_allclose
from reference import assert_matches
from samples import flagged, regression, seeds, weighting
from statsmodels.stats import diagnostic, stattools

import regrax as rx

PER_ROW = ("fitted", "residuals", "leverage", "standardized", "studentized", "cooks_d", "dffits")
UNORDERED = ("breusch_pagan", "breusch_pagan_original", "white", "jarque_bera", "reset")


def assert_same_influence(found, model):
    expected = reference.influence(model)
    for name in (*PER_ROW, "dfbetas"):
        values = getattr(found, name)[model.rows]
        assert_allclose(values, getattr(expected, name), 1e-8, 1e-11, err_msg=name)
    assert_allclose(found.press, expected.press, 1e-10)


def assert_same_tests(found, expected, serial=True):
    for name in UNORDERED + ("breusch_godfrey",) * serial:
        pair = getattr(found, name), getattr(expected, name)
        assert_matches(*pair, 1e-8, 1e-11, names=("statistic", "df", "p"))
    assert_matches(found, expected, names=("skewness", "kurtosis") + ("durbin_watson",) * serial)


@settings(max_examples=8)
@given(seeds)
def test_influence_matches_refits(seed):
    (X, y), options = regression(seed), weighting(seed)
    y[3] = np.nan
    found, model = rx.influence(X, y, missing="drop", **options), reference.fit(X, y, **options)
    assert_same_influence(found, model)
    assert np.isnan(np.delete(found.cooks_d, model.rows)).all()


def test_only_the_chosen_measures_are_computed():
    X, y = regression(0)
    found = rx.influence(X, y, measures=["dffits", "press"])
    assert_matches(found, reference.influence(reference.fit(X, y)), names=("dffits", "press"))
    assert list(found.to_frame()) == ["row", "dffits"]
    assert "PRESS" in found.summary()
    assert "dffits" in repr(found)
    with pytest.raises(AttributeError, match="measures="):
        _ = found.dfbetas
    with pytest.raises(ValueError, match="measures must be one of"):
        rx.influence(X, y, measures="cook")


def test_a_row_of_leverage_one_has_no_influence_measures():
    (X, y), options = regression(0), {"weights": np.ones(30), "frequencies": np.ones(30)}
    X[:, 2], y[3] = np.arange(30) == 8, np.nan
    found = rx.influence(X, y, missing="drop", **options)
    assert_allclose(found.leverage[8], 1)
    assert np.isnan([found.studentized[8], found.cooks_d[8], *found.dfbetas[8], found.press]).all()
    assert np.isfinite(np.delete(found.studentized, [3, 8])).all()


@settings(max_examples=12)
@given(seeds)
def test_residual_tests_match_auxiliary_regressions(seed):
    (X, y), options = regression(seed), {"weights": weighting(seed)["weights"]}
    y[3] = np.nan
    found = rx.diagnose(X, y, lags=3, missing="drop", **options)
    assert_same_tests(found, reference.residual_tests(reference.fit(X, y, **options), lags=3))


def test_frequencies_are_repeated_rows():
    (X, y), counts = regression(0), weighting(0)["frequencies"]
    found = rx.diagnose(X, y, frequencies=counts, power=4)
    expected = reference.residual_tests(reference.fit(X, y, frequencies=counts), power=4)
    assert_same_tests(found, expected, serial=False)
    with pytest.raises(AttributeError, match="not computed"):
        _ = found.durbin_watson


def test_a_batch_with_dummies_aliasing_and_failures():
    X, y = regression(0, batch=(6,))
    X[1, :, 0] = X[1, :, 0] > np.median(X[1, :, 0])
    X[2, :, 1] = 3 * X[2, :, 0]
    X[3, 0, 0], y[4] = np.nan, X[4].sum(axis=1)
    with flagged():
        found, rows = rx.diagnose(X, y), rx.influence(X, y)
    for i in (0, 1, 2, 5):
        assert_same_tests(found[i], reference.residual_tests(reference.fit(X[i], y[i])))
        assert_same_influence(rows[i], reference.fit(X[i], y[i]))
    assert np.isnan(found[3:5].to_frame()["statistic"]).all()
    assert np.isnan(rows.studentized[3:5]).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_tall_data_agree_with_statsmodels():
    X, y = regression(0, n=400_009)
    theirs = sm.OLS(y, sm.add_constant(X)).fit()
    e, design, found = theirs.resid, theirs.model.exog, rx.diagnose(X, y, lags=4)
    assert_allclose(found.durbin_watson, stattools.durbin_watson(e), 1e-10)
    for ours, (statistic, p, *_) in [
        (found.breusch_godfrey, diagnostic.acorr_breusch_godfrey(theirs, 4)),
        (found.breusch_pagan, diagnostic.het_breuschpagan(e, design)),
        (found.white, diagnostic.het_white(e, design)),
        (found.jarque_bera, stattools.jarque_bera(e)),
    ]:
        assert_allclose([ours.statistic, ours.p], [statistic, p], 1e-8)
    assert_allclose(found.reset.p, diagnostic.linear_reset(theirs, 3, use_f=True).pvalue, 1e-8)
    rows, expected = rx.influence(X, y), theirs.get_influence()
    assert_allclose(rows.cooks_d, expected.cooks_distance[0], 1e-8, 1e-18)
    assert_allclose(rows.press, expected.ess_press, 1e-11)


@given(seeds)
def test_collinearity_matches_auxiliary_regressions(seed):
    (X, y), options = regression(seed), weighting(seed)
    fit = rx.ols(X, y, **options)
    expected = reference.collinearity(reference.fit(X, y, **options))
    assert_matches(fit, expected, names=("vif", "standardized_coef"))
    assert_allclose(fit.condition_number(), expected.condition, 1e-9)
    assert_allclose(fit.condition_number(scaled=True), expected.scaled_condition, 1e-9)


def test_collinearity_of_an_aliased_fit_is_that_of_the_reduced_model():
    X, y = regression(0)
    X[:, 1] = 1 - X[:, 0]
    with flagged():
        fit = rx.ols(X, y)
    expected = reference.collinearity(reference.fit(X[:, [0, 2]], y))
    assert_allclose(fit.vif, np.insert(expected.vif, 2, np.nan))
    assert_allclose(fit.standardized_coef, np.insert(expected.standardized_coef, 2, np.nan))
    assert fit.condition_number() == np.inf
