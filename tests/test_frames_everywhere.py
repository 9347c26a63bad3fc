"""Entry points with inputs of their own give for a formula what they give for arrays."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import regrax as rx

FORMULA = "y ~ g + log(x)"
RNG = np.random.default_rng(5)
FRAME = pd.DataFrame(
    {
        "y": RNG.normal(size=32),
        "z": RNG.normal(size=32),
        "x": RNG.uniform(1, 3, 32),
        "w": RNG.uniform(1, 3, 32),
        "g": np.resize(["a", "b"], 32),
        "firm": np.repeat(list("pqrs"), 8),
    }
)
FRAME.loc[3, "x"] = np.nan
X = np.c_[FRAME.g == "b", np.log(FRAME.x)]
RANDOM = {"key": 0, "n_resamples": 99}

CALLS = {
    "groups": lambda data, column, **kw: rx.ols_groups(*data, column("firm"), **kw).se,
    "scan": lambda data, column, **kw: (
        rx.ols_scan(FRAME[["z"]], *data[:: 1 if isinstance(data[0], str) else -1], **kw).t
    ),
    "bootstrap": lambda data, column, **kw: (
        rx.bootstrap(
            *data, scheme=rx.Pairs(strata=column("firm")), interval="basic", **RANDOM, **kw
        ).samples
    ),
    "permutation": lambda data, column, **kw: (
        rx.permutation_test(*data, 2, blocks=column("firm"), **RANDOM, **kw).p
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_formula_and_column_names_stand_for_arrays(name):
    def values(column):
        return FRAME[column].to_numpy()

    expected = CALLS[name]((X, values("y")), values, weights=values("w"), missing="drop")
    assert np.isfinite(expected).any()
    assert_allclose(CALLS[name]((FORMULA, FRAME), str, weights="w"), expected)


def test_outcomes_keep_their_names_and_find_their_residuals():
    fit = rx.ols_outcomes("y + z ~ g + log(x)", FRAME)
    expected = FRAME[["y", "z"]].to_numpy().T - fit.coef @ np.c_[np.ones(32), X].T
    assert list(fit.outcomes) == ["y", "z"]
    assert_allclose(fit.residuals(FRAME), expected)
    assert_allclose(fit.residuals(FRAME, FRAME[["z", "y"]]), expected)
    assert_allclose(fit[::-1].residuals(FRAME), expected[::-1])
    assert_allclose(fit.named("z").residuals(FRAME), expected[1])
    formula, few = ". - w ~ g + log(x)", FRAME.drop(columns="firm")
    dotted = rx.ols_outcomes(formula, few)
    assert list(dotted.outcomes) == ["y", "z"]
    assert_allclose(dotted.residuals(formula, few), expected)
    chosen = fit.to_frame(terms=["log(x)", "g"])
    assert list(chosen.outcome + chosen.term) == ["ylog(x)", "yg[T.b]", "zlog(x)", "zg[T.b]"]
    assert_allclose(chosen.se, fit.se[:, [2, 1]].ravel())
    columns = FRAME[["y", "g", "z", "x"]].assign(x=X[:, 1])
    assert_allclose(rx.ols_outcomes(columns, ["y", "z"]).coef, fit.coef)
    assert rx.side_by_side(fit).tables[0].rows[0] == ["Response", "y", "z"]


def test_a_stream_keeps_the_first_chunks_encoding():
    formula = "y ~ g + log(w) + x"
    parts = [FRAME[:8], FRAME[8:][FRAME.g[8:] == "b"], FRAME[8:][FRAME.g[8:] == "a"]]
    fit = rx.ols_stream(((formula, part) for part in parts), weights="w")
    assert_allclose(fit.predict(FRAME), rx.ols(formula, FRAME, weights="w").predict(FRAME))


def test_side_by_side_matches_terms_by_name_and_says_how_fits_differ():
    fits = {"<small>": rx.ols("y ~ z", FRAME), "logs": rx.ols("y ~ 0 + log(x) + z", FRAME)}
    report = rx.side_by_side(fits, digits=3)
    header, rows = report.tables[0]
    by_name = {row[0]: row[1:] for row in rows}
    small, logs = fits.values()
    assert header == ["", "<small>", "logs"]
    assert by_name["z"] == [f"{small.coef[1]:.3g}", f"{logs.coef[1]:.3g}"]
    assert rows[6] == ["", "", f"({logs.se[0]:.3g})"]
    assert by_name["Observations"] == ["32", "31"]
    assert report.notes == [
        "logs: There is no constant, so R-squared is uncentred.",
        "logs: Rows dropped for missing values: 1.",
    ]
    assert "&lt;small&gt;" in report.to_html()
    chosen = rx.side_by_side(fits, terms="z", statistics="nobs", rows={"Mine": [0.5, None]})
    rows = chosen.tables[0].rows
    assert [row[0] for row in rows[:5]] == ["Response", "z", "", "log(x)", "Observations"]
    assert (rows[3], rows[-1]) == (["log(x)", "no", "yes"], ["Mine", "0.5", ""])
    with pytest.raises(ValueError, match="one cell for each of the 2 fits"):
        rx.side_by_side(fits, rows={"Mine": [0.5]})
    groups = rx.ols_groups(FORMULA, FRAME, "firm", weights="w")
    assert rx.side_by_side(groups).tables[0].header == ["", *"pqrs"]
    with pytest.raises(TypeError, match=r"\(2\) is a batch of shape \(4,\)"):
        rx.side_by_side([small, groups])
    with pytest.raises(ValueError, match="1 to 100 fits"):
        rx.side_by_side([])
