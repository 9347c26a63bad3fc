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
from regrax.fit.rows import Data, Model, Rows
from regrax.inference.covariance import Method
from regrax.inference.heteroskedastic import Heteroskedastic
from regrax.many import groups
from regrax.runtime.work import Schedule


def grouped(seed, sizes=(9, 14, 30, 67)):
    X, y = regression(seed, sum(sizes))
    labels = np.repeat(["north", "east", "west", "south"], sizes)
    return X, y, np.random.default_rng(seed).permutation(labels)


def assert_groups_match(fit, X, y, labels, cov=lambda _: "classical", intercept=True, **columns):
    assert fit.groups.tolist() == sorted(set(labels))
    for model in fit:
        own = labels == model.groups
        options = {name: values[own] for name, values in columns.items()}
        expected = reference.fit(X[own], y[own], cov=cov(own), intercept=intercept, **options)
        assert_matches(model, expected, rtol=1e-8)


@given(seeds)
@settings(max_examples=10)
def test_groups_equal_a_loop(seed):
    X, y, labels = grouped(seed)
    assert_groups_match(rx.ols_groups(X, y, labels), X, y, labels)


def test_groups_with_weights_gaps_and_no_intercept():
    X, y, labels = grouped(0, (30, 30, 30, 1003))
    columns = weighting(0, len(y))
    gaps = np.flatnonzero(labels == "east")[-2:]
    X[gaps[0], 1] = y[gaps[1]] = np.nan
    fit = rx.ols_groups(X, y, labels, intercept=False, missing="drop", **columns)
    assert_groups_match(fit, X, y, labels, intercept=False, **columns)
    assert fit.n_dropped.tolist() == [2, 0, 0, 0]


def test_clusters_apply_within_each_group():
    X, y, labels = grouped(0, (28, 29, 30, 31))
    ids = np.arange(len(y)) // 3
    fit = rx.ols_groups(X, y, labels, cov=rx.Cluster(ids))
    assert_groups_match(fit, X, y, labels, cov=lambda own: rx.Cluster(ids[own]))


def test_trouble_stays_in_its_group():
    X, y, labels = grouped(2, (2, 14, 30, 74))
    y[np.flatnonzero(labels == "west")[-1]] = np.nan
    X[labels == "east", 2] = 3
    with pytest.warns(rx.RegraxWarning, match="NO_RESIDUAL_DF in 1 of 4") as caught:
        fit = rx.ols_groups(X, y, labels)
    tiny = rx.Status.NO_RESIDUAL_DF | rx.Status.ALIASED
    assert fit.status.tolist() == [rx.Status.ALIASED, tiny, 0, rx.Status.NONFINITE]
    assert len(caught) == 1
    for name in ("east", "south"):
        assert_matches(fit.named(name), reference.fit(X[labels == name], y[labels == name]))


def test_each_group_is_shifted_to_its_own_offset():
    X, y, labels = grouped(3)
    X = np.round(X * 64)
    moved = rx.ols_groups(X + 1.7e9 * (labels == "west")[:, None], y, labels)
    np.testing.assert_allclose(moved.t[:, 1:], rx.ols_groups(X, y, labels).t[:, 1:], rtol=1e-10)


def test_small_groups_are_not_padded_to_the_largest(monkeypatch):
    shapes = []

    def spy(data, _method, _schedule):
        shapes.append(data.rows.y.shape)
        return data.rows.keep.sum(axis=1)

    monkeypatch.setattr(groups, "fit_stacked", spy)
    sizes = np.r_[1_000_000, 10 + np.arange(50_000) % 20]
    codes = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    data = Data(Rows(np.zeros((len(codes), 1)), np.zeros(len(codes))))
    method = Method(Model(True, np.dtype(float)), Heteroskedastic("HC0"))
    np.testing.assert_array_equal(
        groups.fit_groups(data, method, Schedule(), codes=codes, count=len(sizes)), sizes
    )
    assert sum(map(np.prod, shapes)) < 1.5 * len(codes)


def test_labels_survive_picking_pickling_and_reports():
    X, y, labels = grouped(0)
    fit = pickle.loads(pickle.dumps(rx.ols_groups(X, y, labels)[::-1]))
    assert fit.groups.tolist() == ["west", "south", "north", "east"]
    assert fit[1].groups == fit.named("south").groups == "south"
    assert fit.to_frame()["group"].tolist() == np.repeat(fit.groups, 4).tolist()
    assert fit[0].to_frame()["group"].tolist() == ["west"] * 4
    assert "north" in fit.summary()
    assert "group=east" in repr(fit[3])
    with pytest.raises(KeyError, match="Did you mean 'south'"):
        fit.named("souht")


def test_groups_of_a_frame_with_dates_and_a_missing_label():
    X, y, labels = grouped(0)
    day = pd.to_datetime("2024-01-01") + pd.to_timedelta(pd.factorize(labels, True)[0], "D")
    frame = pd.DataFrame(X, columns=list("abc")).assign(y=y, day=day)
    frame.loc[0, "day"] = pd.NaT
    fit = rx.ols_groups("y ~ a + b + c", frame, "day")
    own = (frame["day"] == "2024-01-03").to_numpy()
    assert_matches(fit.named("2024-01-03"), reference.fit(X[own], y[own]))
    assert fit.nobs.sum() == len(y) - 1
    with pytest.raises(ValueError, match="groups has no label in row 0"):
        rx.ols_groups("y ~ a + b + c", frame, "day", missing="raise")


def test_groups_of_a_batch_under_jit():
    X, y, labels = grouped(0, (28, 29, 30, 31))
    Y = np.stack([y, y**2])
    fit = jax.jit(lambda Y: rx.ols_groups(X, Y, labels))(jnp.asarray(Y, "float32"))
    assert fit.shape == fit.groups.shape == (2, 4)
    assert fit.coef.dtype == np.float32
    own = labels == "west"
    expected = reference.fit(X[own], Y[1, own])
    assert_matches(fit.named("west")[1], expected, 1e-3, names=("coef", "se", "r2"))


def test_groups_refuse_what_they_cannot_use():
    X, y, labels = grouped(0)
    with pytest.raises(ValueError, match="one value for each of the 120 rows"):
        rx.ols_groups(X, y, labels[1:])
    with pytest.raises(ValueError, match=r"shape \(n,\)"):
        rx.ols_groups(X, y, np.stack([labels, labels]))
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda codes: rx.ols_groups(X, y, codes))(np.arange(120) % 2)
