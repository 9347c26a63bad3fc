"""Absorbed factors, against the model with dummies and against R."""

import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from samples import flagged

import regrax as rx
from regrax.cli import main
from regrax.fit import demeaning

OVERALL = (
    *("nobs", "rank", "df_model", "df_resid", "ss_total", "ss_regression", "ss_residual"),
    *("ms_regression", "r2", "adj_r2", "sigma", "loglik", "aic", "bic"),
)


def panel(seed=0, n=90, sizes=(12, 4)):
    rng = np.random.default_rng(seed)
    factors = tuple(rng.integers(0, size, n) for size in sizes)
    effects = sum(rng.normal(size=(size, 3))[x] for size, x in zip(sizes, factors, strict=True))
    columns = rng.normal(size=(n, 3)) + 3 * effects
    return columns[:, :2], columns[:, 2] + columns[:, 0], factors


def with_dummies(X, factors, used=slice(None)):
    """The slopes come last."""
    return np.column_stack([*(x[:, None] == np.unique(x[used])[1:] for x in factors), X])


def without_singletons(factors, counts):
    while True:
        alone = [np.bincount(x, counts)[x] == 1 for x in factors]
        if not (lone := np.any(alone, axis=0) & (counts > 0)).any():
            return counts > 0
        counts = np.where(lone, 0, counts)


@pytest.mark.parametrize("name", ["produc", "produc_weighted", "empluk", "empluk_sector"])
def test_against_r_in_any_row_order(reference_dir, name):
    known = json.loads((reference_dir / "panel" / f"{name}.json").read_text())
    frame = pd.read_csv(reference_dir / "panel" / f"{name}.csv").sample(frac=1, random_state=0)

    def fitted(cov="classical"):
        return rx.ols(known["formula"], frame, weights=known["weights"], cov=cov)

    for field in ("nobs", "df_resid", "coef", "se", "sigma", "r2", "adj_r2", "r2_within", "loglik"):
        assert_allclose(getattr(fitted(), field), known[field], 1e-8, err_msg=field)
    covariances = {
        "HC1": "HC1",
        "HC3": "HC3",
        "CR1": rx.Cluster(known["cluster"]),
        "driscoll_kraay_2": rx.DriscollKraay(2, time=known["time"]),
        "newey_west_2": rx.NeweyWest(2, unit=known["unit"], time=known["time"]),
    }
    for field in covariances.keys() & known.keys():
        assert_allclose(fitted(covariances[field]).se, known[field], 1e-8, err_msg=field)
    if "CR2" in known:
        fit = fitted(rx.Cluster(known["cluster"], "CR2"))
        # R's values for these data are up to 7e-7 from those of a QR of the model with dummies.
        tolerance = 1e-6 if name == "produc" else 1e-8
        assert_allclose([fit.se, fit.df_t], [known["CR2"], known["CR2_df"]], tolerance)
    if name == "produc":
        state, year = (frame[x].factorize()[0] for x in ("state", "year"))
        design = with_dummies(frame[known["terms"]], (state, year)).astype(float)
        exact = reference.fit(design, frame.gsp, cov=rx.Cluster(state, "CR2"))
        assert_allclose([fit.se, fit.df_t], [exact.se[-3:], exact.df_t[-3:]], 1e-8)


@settings(max_examples=80)
@given(
    st.integers(0, 1000),
    st.sampled_from([(9,), (30, 4), (5, 20), (25, 22), (14, 5, 3)]),
    st.sampled_from(["classical", "HC1", "HC2", "HC3", "CR0", "CR2", "CR3", "Newey-West"]),
    st.sets(st.sampled_from(["weights", "frequencies", "gaps", "nested", "apart"])),
)
def test_every_statistic_is_that_of_the_model_with_dummies(seed, sizes, kind, features):
    (X, y, factors), rng = panel(seed, 130, sizes), np.random.default_rng(seed)
    if "apart" in features and len(sizes) == 2:
        factors = factors[0], 2 * (factors[1] // 2) + factors[0] % 2
    options = (
        {"weights": rng.uniform(0.5, 3, 130) * (rng.random(130) > 0.05)}
        if "weights" in features
        else {}
    )
    if "frequencies" in features and kind != "Newey-West":
        options["frequencies"] = rng.integers(0, 4, 130)
    if "gaps" in features:
        y[:3], X[5, 1] = np.nan, np.nan
    ids = factors[0] if "nested" in features else rng.integers(0, 11, 130)
    cov = (
        rx.Cluster(ids, kind)
        if kind[:2] == "CR"
        else {"Newey-West": rx.NeweyWest(2)}.get(kind, kind)
    )
    counts = (
        options.get("frequencies", 1) * (options.get("weights", 1) > 0) * ~np.isnan(y + X[:, 1])
    )
    used = without_singletons(factors, counts)
    fit = rx.ols(X, y, absorb=factors, cov=cov, missing="drop", **options)
    with flagged():
        design = with_dummies(X, factors, used)
        expected = rx.ols(design, np.where(used, y, np.nan), cov=cov, missing="drop", **options)
        assert_allclose(
            fit.predict(X, absorb=factors)[used], expected.predict(design)[used], atol=1e-9
        )
    reference.assert_matches(fit, expected, names=OVERALL)
    assert fit.n_singletons == np.count_nonzero(counts) - used.sum()
    assert fit.df_absorbed == expected.rank - 2
    assert_allclose(
        [fit.coef, fit.se, fit.p], [expected.coef[-2:], expected.se[-2:], expected.p[-2:]], 1e-7
    )
    slopes = expected.wald_test(np.eye(len(expected.coef))[-2:])
    assert_allclose([fit.f, fit.f_p], [slopes.statistic, slopes.p], 1e-7)


def test_the_plain_reference_agrees_and_effects_are_its_dummies():
    X, y, factors = panel()
    fit, expected = rx.ols(X, y, absorb=factors), reference.fit(with_dummies(X, factors), y)
    reference.assert_matches(fit, expected, names=OVERALL)
    first, second = (list(x.values()) for x in fit.fixed_effects().values())
    assert_allclose(
        [first[0], *np.subtract(first[1:], first[0]), *second[1:], *fit.coef], expected.coef
    )
    within = reference.fit(with_dummies(X[:, :0], factors), y).ss_residual
    assert_allclose(fit.r2_within, 1 - expected.ss_residual / within)


@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_what_the_effects_absorb_is_aliased_named_and_not_predicted(cov):
    X, y, (person, year) = panel()
    frame = pd.DataFrame({"x": X[:, 0], "y": y, "person": person, "year": year})
    frame = frame.assign(age=1e3 * np.sin(person) + year, z=X[:, 0] + 50 * np.cos(person))
    with pytest.warns(
        rx.RegraxWarning,
        match="'age', which follows from the absorbed.*'z', which follows from 'x' and",
    ):
        fit = rx.ols("y ~ age + x + z | person + year", frame, cov=cov)
    without = rx.ols("y ~ x | person + year", frame, cov=cov)
    assert_allclose(fit.se, [np.nan, without.se[0], np.nan])
    assert_allclose(fit.predict(frame), without.predict(frame))
    with pytest.warns(rx.RegraxWarning, match="NOT_ESTIMABLE for row 0"):
        assert np.isnan(fit.predict(frame[:1].assign(age=0))).all()


def test_labels_of_new_rows_must_be_known_and_linked():
    frame = pd.DataFrame(
        {"a": list("ppppqqqq"), "b": list("uuvvwwzz"), "x": np.sin(range(8)), "y": np.cos(range(8))}
    )
    fit = pickle.loads(pickle.dumps(rx.ols("y ~ x | a + b", frame)))
    assert fit.df_absorbed == 4
    assert_allclose(np.sum(fit.residuals(frame) ** 2), fit.ss_residual)
    with pytest.raises(ValueError, match="never saw, in 'b', the level 'k', which is in row 1"):
        fit.predict({"x": 0, "a": "p", "b": ["u", "k"]})
    with pytest.warns(rx.RegraxWarning, match="NOT_ESTIMABLE for row 1"):
        assert np.isnan(fit.predict({"x": 0, "a": "p", "b": ["u", "w", None]})).tolist() == [
            0,
            1,
            1,
        ]


def test_combinations_formulas_and_perfect_fits():
    X, y, (a, b) = panel(n=200)
    frame = pd.DataFrame({"x": X[:, 0], "g": X[:, 1] > 0, "y": y, "a": a, "b b": b.astype(str)})
    expected = rx.ols(np.c_[X[:, 0], X[:, 1] > 0], y, absorb=4 * a + b)
    for fit in (
        rx.ols("y ~ . | a:`b b`", frame),
        rx.ols("y ~ 0 + x + C(g) | a^`b b`", frame),
        rx.ols(frame, "y", absorb="a:b b"),
    ):
        assert_allclose(fit.se, expected.se)
        assert_allclose(
            fit.predict(frame), expected.predict(np.c_[X[:, 0], X[:, 1] > 0], absorb=4 * a + b)
        )
    assert (1, "2") in fit.fixed_effects()["a:b b"]
    assert fit.anova("II").df.tolist() == [1, 1]
    for exact in (1e3 * np.sin(a) + b, 1e3 * np.sin(a) + b + X[:, 0]):
        with pytest.warns(rx.RegraxWarning, match="PERFECT_FIT"):
            assert rx.ols(X, exact, absorb=(a, b)).r2 == 1
    with pytest.raises(ValueError, match="cannot absorb"):
        rx.ols_rolling("y ~ x | a", frame, 50)


def test_a_long_chain_of_levels_converges_or_says_so(monkeypatch):
    rng = np.random.default_rng(0)
    worker = np.repeat(np.arange(150), 4)
    firm = rng.permutation(151)[worker + np.tile([0, 0, 1, 1], 150)]
    X, y = rng.normal(size=(600, 1)) + np.sin(firm)[:, None], rng.normal(size=600) + worker
    assert_allclose(
        rx.ols(X, y, absorb=(worker, firm)).t,
        rx.ols(with_dummies(X, (worker, firm)), y).t[-1],
        1e-9,
    )
    monkeypatch.setattr(demeaning, "_MOST_STEPS", 5)
    with pytest.warns(rx.RegraxWarning, match="NOT_CONVERGED"):
        rx.ols(X, y, absorb=(worker, firm))


@pytest.mark.parametrize("gaps", [False, True])
def test_outcomes_and_batches_equal_single_fits(gaps):
    X, y, factors = panel()
    Y = np.c_[y, y**2, np.sin(y)]
    Y[: 4 * gaps, 1] = np.nan
    fits = rx.ols_outcomes(X, Y, absorb=factors, missing="drop")
    stacked = rx.ols(np.stack([X] * 3), Y.T, absorb=factors, missing="drop")
    for j, own in enumerate(Y.T):
        alone = rx.ols(X, own, absorb=factors, missing="drop")
        for fit in (fits[j], stacked[j]):
            reference.assert_matches(fit, alone, names=(*OVERALL, "se", "r2_within", "n_dropped"))
            assert_allclose(fit.predict(X, absorb=factors), alone.predict(X, absorb=factors))


@pytest.mark.parametrize("sizes", [(12, 4), (25, 22)])
def test_jit_vmap_and_grad_with_traced_labels(sizes):
    X, y, factors = panel(n=150, sizes=sizes)
    weights, steps = 1 + y**2 / 50, np.random.default_rng(1).normal(size=(3, 150))

    def read(step, factors):
        moved = X + step * steps[0, :, None], y + step * steps[1]
        options = {
            "weights": weights + step * steps[2],
            "cov": rx.Cluster(factors[0], n_clusters=sizes[0]),
        }
        fit = rx.ols(*moved, absorb=factors, n_levels=sizes, **options)
        return fit.t[0] + fit.r2 + fit.r2_within

    with jax.enable_x64(True):
        both = jax.jit(jax.vmap(jax.value_and_grad(read), (0, None)))
        values, slopes = both(jnp.array([0, 0.01]), factors)
    assert_allclose(values, [read(0, factors), read(0.01, factors)], 1e-10)
    assert_allclose(slopes[0], (read(1e-5, factors) - read(-1e-5, factors)) / 2e-5, 1e-6)


def test_float32_keeps_its_digits_beside_large_effects():
    X, y, factors = panel(n=3000, sizes=(300, 100))
    X, y = (X + 2000).astype(np.float32), (y + 100 * np.sin(factors[0])).astype(np.float32)
    fit = jax.jit(lambda X, y: rx.ols(X, y, absorb=factors))(X, y)
    expected = rx.ols(X, y, absorb=factors)
    assert fit.status == 0
    assert_allclose(fit.se, expected.se, 3e-5)
    assert_allclose(fit.coef, expected.coef, atol=3e-5)


DRAWN = {"key": 0, "n_resamples": 49}
SCHEMES = {
    "pairs": lambda _: "pairs",
    "residual": lambda _: "residual",
    "blocks": lambda _: rx.Blocks(5),
    "clusters": rx.Pairs,
    "wild clusters": rx.Wild,
}


@pytest.mark.parametrize("name", SCHEMES)
def test_resamples_are_those_of_the_model_with_dummies(name):
    X, y, factors = panel(sizes=(9, 3))
    options = DRAWN | {"scheme": SCHEMES[name](factors[0]), "interval": "percentile"}
    found = rx.bootstrap(X, y, absorb=factors, **options)
    with flagged():
        expected = rx.bootstrap(with_dummies(X, factors), y, **options)
    assert found.n_failed == 0
    assert_allclose(found.samples, expected.samples[:, -2:], 1e-8)


def test_tests_and_studentized_intervals_are_those_of_the_model_with_dummies():
    X, y, factors = panel(sizes=(9, 3))
    design, wild = with_dummies(X, factors), DRAWN | {"clusters": factors[0], "kind": "CR3"}
    found, expected = (
        rx.wild_test(X, y, 1, absorb=factors, **wild),
        rx.wild_test(design, y, -1, **wild),
    )
    assert_allclose(
        [found.t, found.p, *found.conf_int()], [expected.t, expected.p, *expected.conf_int()]
    )
    found, expected = (
        rx.permutation_test(X, y, 1, absorb=factors, **DRAWN),
        rx.permutation_test(design, y, -1, **DRAWN),
    )
    assert_allclose([found.t, found.p], [expected.t, expected.p])
    options = DRAWN | {"scheme": rx.Wild(factors[0])}
    with flagged():
        expected = rx.bootstrap(design, y, **options).conf_int()[-2:]
    assert_allclose(rx.bootstrap(X, y, absorb=factors, **options).conf_int(), expected)


def test_what_would_need_too_many_dummies_is_refused():
    X, y, factors = panel(n=20_000, sizes=(3000, 4))
    with pytest.raises(
        ValueError, match="not nested in its clusters: 'factor1', 'factor2' would need"
    ):
        rx.bootstrap(X, y, absorb=factors, key=0)
    assert np.isfinite(rx.ols(X, y, absorb=factors, cov=rx.Cluster(factors[0], "CR2")).se).all()


@pytest.mark.parametrize("ways", [3, 4])
def test_clusters_of_many_ways_count_each_pair_of_rows_that_share_one(ways):
    X, y, labels = panel(n=300, sizes=(40, 35, 30, 45)[:ways])
    design = np.c_[np.ones(300), X]
    pulls = np.linalg.pinv(design) * rx.ols(X, y).residuals(X, y)
    shared = np.any([x[:, None] == x for x in labels], axis=0)
    fit = rx.ols(X, y, cov=rx.Cluster(labels, "CR0"))
    assert_allclose(fit.cov, pulls @ shared @ pulls.T)
    assert fit.df_t == 29


def test_panel_errors_of_one_series_are_newey_wests_in_any_order():
    (X, y, _), order = panel(), np.random.default_rng(0).permutation(90)
    expected = rx.ols(X, y, cov=rx.NeweyWest()).se
    for cov in (rx.NeweyWest(time=order), rx.DriscollKraay(time=order)):
        assert_allclose(rx.ols(X[order], y[order], cov=cov).se, expected)
    with pytest.raises(ValueError, match="No resampling scheme respects a panel"):
        rx.bootstrap(X, y, key=0, cov=cov)


def test_reports_and_the_command_give_each_factor_one_line(tmp_path, capsys):
    X, y, (a, b) = panel()
    frame = pd.DataFrame({"x": X[:, 0], "y": y, "a": a, "b": b})
    fit = rx.ols("y ~ x | b + a", frame)
    assert "Absorbed: b, with 4 levels.\nAbsorbed: a, with 12 levels." in fit.summary()
    assert "a effects" in rx.side_by_side([fit, rx.ols("y ~ x", frame)])
    frame.to_csv(tmp_path / "panel.csv", index=False)
    for model in (["--y", "y", "--absorb", "b", "a"], ["--formula", "y ~ x | b + a"]):
        assert main(["fit", str(tmp_path / "panel.csv"), *model, "--format", "json"]) == 0
        found = json.loads(capsys.readouterr().out)
        assert_allclose([*found["se"], found["r2_within"]], [*fit.se, fit.r2_within])


@pytest.mark.parametrize("kind", ["classical", "HC3", "CR1"])
def test_scans_and_subsets_equal_single_fits(kind):
    X, y, factors = panel()
    options = {"absorb": factors, "cov": rx.Cluster(factors[0]) if kind == "CR1" else kind}
    candidates = np.c_[X[:, 1], X[:, 1] ** 2, np.sin(factors[0])]
    for covariates in (X[:, :1], X[:, :0]):
        with pytest.warns(rx.RegraxWarning, match=r"ALIASED in 1 of 3 models \(2\)"):
            scan = rx.ols_scan(candidates, y, covariates if covariates.size else None, **options)
        for j in range(2):
            alone = rx.ols(np.c_[covariates, candidates[:, j]], y, **options)
            assert_allclose([scan.p[j], scan.df_resid[j]], [alone.p[-1], alone.df_resid])
    fits = rx.ols_subsets(X, y, [[False, True], [True, True]], **options)
    for fit, columns in zip(fits, (X[:, 1:], X), strict=True):
        alone = rx.ols(columns, y, **options)
        reference.assert_matches(fit, alone, names=(*OVERALL, "f_p", "r2_within"))
        assert_allclose(fit.predict(X, absorb=factors), alone.predict(columns, absorb=factors))


def test_inside_a_simulation_and_on_a_batch_of_labels():
    X, y, (a, b) = panel()

    def experiment(key):
        return rx.ols(X, y + jax.random.normal(key, y.shape), absorb=(a, b), cov="HC2").t

    found = rx.simulate(experiment, key=0, n_replicates=3).values
    assert_allclose(found[2], experiment(jax.random.fold_in(jax.random.key(0), 2)), 1e-4)
    fits = rx.ols(X, y, absorb=(np.stack([a, a // 2]), b))
    assert_allclose(fits.t, [rx.ols(X, y, absorb=(x, b)).t for x in (a, a // 2)])
