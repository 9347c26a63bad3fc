"""Bad input to `ols` and its companions raises an error that names the cause."""

import jax
import numpy as np
import pytest
from samples import clusters, regression

import regrax as rx

X, y = regression(0)
ones, ids = np.ones(30), clusters(0)


def changed(values, index, value):
    values = np.array(values, object if value is None else float)
    values[index] = value
    return values


def weighted(**options):
    return rx.ols(X, y, **{"weights": ones, "frequencies": ones} | options)


REFUSED = {
    "no rows": lambda: rx.ols(X[:0], y[:0]),
    "30 rows but y has 29": lambda: rx.ols(X, y[1:]),
    "transposed": lambda: rx.ols(X.T, y),
    "ols_outcomes": lambda: rx.ols(X, np.c_[y, y]),
    r"X\[None\]": lambda: rx.ols(X, np.eye(30)),
    "do not broadcast": lambda: rx.ols(np.stack([X] * 2), np.stack([y] * 3)),
    "nothing to fit": lambda: rx.ols(X[:, :0], y, intercept=False),
    "past the limit": lambda: rx.ols(np.ones((2, 5001)), y[:2]),
    "rectangular": lambda: rx.ols([[1, 2], [3]], [1, 2]),
    'NaN in row 4, column 2.*missing="drop"': lambda: rx.ols(changed(X, (4, 2), np.nan), y),
    "y has NaN in row 0": lambda: rx.ols(X, changed(y, 0, np.nan)),
    "y has inf in row 7": lambda: rx.ols(X, changed(y, 7, np.inf), missing="drop"),
    "X has -inf in row 0": lambda: rx.ols(changed(X, (0, 0), -np.inf), y),
    "weights has -1 in row 3": lambda: weighted(weights=changed(ones, 3, -1)),
    "weights has inf": lambda: weighted(weights=changed(ones, 3, np.inf)),
    "weights has NaN": lambda: weighted(weights=changed(ones, 3, np.nan)),
    "frequencies has 1.5.*whole": lambda: weighted(frequencies=changed(ones, 3, 1.5)),
    "frequencies has -2": lambda: weighted(frequencies=changed(ones, 3, -2)),
    "weights has shape": lambda: weighted(weights=ones[1:]),
    "missing must be one of": lambda: rx.ols(X, y, missing="omit"),
    "batch_size": lambda: rx.ols(X, y, batch_size=0),
    "HC3.*rx.Cluster": lambda: rx.ols(X, y, cov="robust"),
    "clusters has shape": lambda: rx.ols(X, y, cov=rx.Cluster(ids[1:])),
    "no label in row 5": lambda: rx.ols(X, y, cov=rx.Cluster(changed(ids, 5, None))),
    "no label in row 6": lambda: rx.ols(X, y, cov=rx.Cluster(changed(ids, 6, np.nan))),
    "a single cluster": lambda: rx.ols(X, y, cov=rx.Cluster(ones)),
    "single cluster": lambda: rx.ols(
        X, changed(y, ids != 1, np.nan), cov=rx.Cluster(ids), missing="drop"
    ),
    "n_clusters": lambda: jax.jit(lambda ids: rx.ols(X, y, cov=rx.Cluster(ids)))(ids),
    "up to four ways": lambda: rx.Cluster((ids,) * 5),
    "several ways": lambda: rx.Cluster((ids, ids), "CR2"),
    "lags": lambda: rx.NeweyWest(-1),
    "time order": lambda: weighted(cov=rx.NeweyWest()),
    "level=0.95": lambda: rx.ols(X, y).conf_int(0.05),
    "below 1": lambda: rx.ols(X, y).conf_int(95),
    "alpha=0.05": lambda: rx.ols(X, y).t_critical(0.95),
    "Did you mean 'x1'": lambda: rx.ols(X, y).wald_test("X1"),
    "each of the 4": lambda: rx.ols(X, y).wald_test([1, 0, 0]),
    "1 restrictions": lambda: rx.ols(X, y).wald_test("x1", [0, 0]),
    "restrictions must be finite": lambda: rx.ols(X, y).wald_test([0, np.nan, 0, 0]),
    "batch of fits": lambda: rx.ols(X, y).wald_test(np.ones((2, 1, 4)), np.ones((3, 1))),
    "comes first": lambda: rx.f_test(rx.ols(X, y), rx.ols(X[:, 0], y)),
    "same rows": lambda: rx.f_test(rx.ols(X[1:, 0], y[1:]), rx.ols(X, y)),
    "not nested": lambda: rx.f_test(rx.ols(X[:, 0], 2 * y), rx.ols(X, y)),
    "without a column for the intercept": lambda: rx.ols(X, y).predict(np.ones((5, 4))),
    "must be positive": lambda: rx.ols(X, y).prediction(X, weights=0),
    "tests must be one of": lambda: rx.diagnose(X, y, tests="shapiro"),
    "durbin_watson needs": lambda: rx.diagnose(X, y, tests="durbin_watson", frequencies=ones),
    "at most 60": lambda: rx.diagnose(np.ones((30, 61)), y, tests="white"),
}

MISTYPED = {
    "complex": lambda: rx.ols(X + 0j, y),
    "text such as a": lambda: rx.ols(["a"] * 30, y),
    "dates": lambda: rx.ols(np.arange(30).astype("M8[D]"), y),
    "intercept must be True or False": lambda: rx.ols(X, y, intercept="no"),
    "whole number": lambda: rx.NeweyWest(1.5),
    "level must be one number": lambda: rx.ols(X, y).conf_int([0.9, 0.95]),
    "two results of ols": lambda: rx.f_test(X, rx.ols(X, y)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_values(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


@pytest.mark.parametrize("message", MISTYPED)
def test_bad_types(message):
    with pytest.raises(TypeError, match=message):
        MISTYPED[message]()


def test_a_batch_gives_one_warning_that_counts_models_and_points_at_the_caller():
    X, y = regression(0, batch=(6,))
    y[:2, 0], X[5, 0, 0] = np.nan, np.inf
    with pytest.warns(rx.RegraxWarning, match="NONFINITE in 3 of 6 models") as caught:
        rx.ols(X, y)
    assert [warning.filename for warning in caught] == [__file__]
