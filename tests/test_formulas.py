import pickle

import formulaic
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import regrax as rx
from regrax.inputs.problem import prepare


@pytest.fixture
def frame():
    rng = np.random.default_rng(3)
    n = 40
    return pd.DataFrame(
        {
            "y": rng.normal(size=n),
            "x": rng.uniform(1, 5, n),
            "net sales": rng.uniform(1, 2, n),
            "g": rng.permutation(np.resize(["b", "c", "a"], n)),
            "h": np.resize([10, 20], n),
            "w": rng.uniform(1, 2, n),
        }
    )


def design(formula, frame, **options):
    problem = prepare(formula, frame, **options)
    return pd.DataFrame(problem.data.rows.X, columns=problem.labels.predictors)


@pytest.mark.parametrize(
    "terms",
    [
        "x + `net sales`",
        "x * g",
        "0 + g + x",
        "g:C(h)",
        "0 + g:C(h) + x:g",
        "g / x",
        "(x + g + C(h)) ** 2",
        "log(`net sales`) + I(x**2) + {x * w} + np.sqrt(x) + Q('net sales')",
        "center(x) + scale(w):g + standardize(`net sales`)",
        "poly(x, 3) + bs(w, df=4) + cr(`net sales`, df=3)",
        "C(g, contr.sum) + C(h, contr.helmert)",
        "C(g, Treatment('c')) * poly(x, 2)",
        "C(g, contr.poly) + C(h, levels=[20, 10])",
        "C(g, [[1, 0], [0, 2], [-1, -1]])",
        ". - w",
    ],
)
def test_columns_and_names_are_formulaics(frame, terms):
    expected = formulaic.model_matrix(f"y ~ {terms}", frame, context={}).rhs
    ours = design(f"y ~ {terms}", frame)
    assert list(ours) == [name for name in expected if name != "Intercept"]
    assert_allclose(ours, expected[list(ours)].to_numpy(float), atol=1e-13)
    assert prepare(f"y ~ {terms}", frame).labels.intercept == ("Intercept" in expected)


def test_anova_tests_whole_factors_and_respects_marginality(frame):
    fit, theirs = rx.ols("y ~ g * x", frame), smf.ols("y ~ g * x", frame).fit()
    for kind, typ in (("sequential", 1), ("II", 2)):
        ours, expected = fit.anova(kind), sm.stats.anova_lm(theirs, typ=typ)
        assert ours.terms == ("g", "x", "g:x")
        assert_allclose(ours.f, expected.F[list(ours.terms)])
    assert fit.wald_test("g").df == 2


def test_intercept_false_codes_a_factor_in_full(frame):
    assert list(design("y ~ g", frame, intercept=False)) == ["g[a]", "g[b]", "g[c]"]


def test_a_dot_leaves_out_columns_that_serve_as_weights_or_clusters(frame):
    found = design("y ~ .", frame, weights="w", cov=rx.Cluster("g"))
    assert list(found) == ["x", "net sales", "h"]


def test_new_rows_reuse_the_fitted_levels_and_transforms(frame):
    fit = rx.ols("log(w) ~ I(center(x) * center(x)) + poly(`net sales`, 2) + g", frame)
    fitted, few = fit.predict(frame), frame.index[frame.g == "c"][:3]
    assert_allclose(fit.predict(frame.loc[few, ["g", "net sales", "x"]]), fitted[few])
    assert_allclose(fit.predict(frame.loc[few[0]]), fitted[few[:1]])
    assert_allclose(fit.predict(frame.loc[few[0]].to_dict()), fitted[few[:1]])
    assert_allclose(fit.residuals(frame), np.log(frame.w) - fitted)
    assert_allclose(np.sum(fit.residuals(frame) ** 2), fit.ss_residual)
    with pytest.raises(ValueError, match="never saw, in 'g', the level 'd', which is in row 1"):
        fit.predict(frame[:2].assign(g=["a", "d"]))
    with pytest.raises(TypeError, match="predicts from a frame"):
        fit.predict(np.ones((2, 5)))
    with pytest.raises(TypeError, match="'x' must hold numbers"):
        rx.ols("y ~ x * g", frame).predict(frame.assign(x="big"))


def test_residuals_take_the_formula_again(frame):
    fit = rx.ols("y ~ g * x", frame)
    assert_allclose(fit.residuals("y ~ g * x", frame), frame.y - fit.predict(frame))
    with pytest.raises(ValueError, match="not the formula of this fit"):
        fit.residuals("w ~ g * x", frame)


def test_a_fit_with_an_encoding_pickles_and_passes_through_jit(frame):
    formula = "y ~ scale(x) * g"
    fit, traces = rx.ols(formula, frame), []
    copy = pickle.loads(pickle.dumps(fit))
    assert_allclose(copy.predict(frame), fit.predict(frame))
    double = jax.jit(lambda fit: traces.append(1) or 2 * fit.coef)
    for each in (fit, copy, rx.ols(formula, frame.assign(y=frame.w))):
        assert_allclose(double(each), 2 * each.coef, rtol=1e-6)
    assert len(traces) == 1
    assert rx.ols(formula, frame.assign(x=frame.w)).labels != fit.labels


@pytest.mark.parametrize(
    "term",
    ["center(x)", "scale(x)", "poly(x, 2)", "bs(x, df=4)", "cr(x, df=3)", "I(x > 3)", "C(x > 3)"],
)
def test_one_missing_value_spoils_only_its_own_row(frame, term):
    expected = design(f"y ~ {term}", frame.drop(index=5))
    frame.loc[5, "x"] = np.nan
    found = design(f"y ~ {term}", frame)
    assert found.loc[5].isna().all()
    assert_allclose(found.drop(index=5), expected, atol=1e-13)


def test_lags_and_fills_see_the_rows_in_place(frame):
    frame.loc[5, "x"] = np.nan
    found = design("y ~ lag(x) + x.fillna(0)", frame)
    assert_allclose(found, np.c_[frame.x.shift(), frame.x.fillna(0)])


@pytest.mark.parametrize("gap", ["y", "x", "w", "h"])
def test_a_level_seen_only_in_dropped_rows_gets_no_column(frame, gap):
    expected = prepare("y ~ g * x", frame.drop(index=[0, 1])).labels
    frame = frame.astype({"h": float})
    frame.loc[0, ["g", gap]] = "_first", np.nan
    frame.loc[1, "g"] = None
    problem = prepare("y ~ g * x", frame, weights="w", cov=rx.Cluster("h"))
    assert problem.labels.terms == expected.terms
    assert np.flatnonzero(~problem.data.rows.keep).tolist() == [0, 1]


def test_dropped_rows_have_no_residual(frame):
    frame.loc[0, ["g", "y"]] = "only", np.nan
    fit = rx.ols("y ~ g * x", frame)
    assert np.flatnonzero(np.isnan(fit.residuals(frame))).tolist() == [0]
    assert_allclose(fit.coef, smf.ols("y ~ g * x", frame[1:]).fit().params[list(fit.terms)])


def test_small_integers_do_not_overflow(frame):
    assert design("y ~ I(h**3) + h:k", frame.assign(k=np.int8(99)).astype({"h": "int8"})).loc[
        1
    ].tolist() == [8000, 1980]


def test_a_column_may_be_named_like_a_function_or_a_keyword(frame):
    named = frame.rename(columns={"x": "scale", "h": "C", "w": "class"})
    expected = design("y ~ scale(x) + C(h) + log(w)", frame)
    assert_allclose(design("y ~ scale(scale) + C(C) + log(`class`)", named), expected)


def test_names_and_cells_never_run(frame, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    names = [code, f"` + {code} + `", f"{{{code}}}"]
    hostile = frame[["y"]].assign(**dict.fromkeys(names, np.resize([code, "{0.real}"], 40)))
    for arguments in (("y ~ .", hostile), (hostile, "y")):
        assert prepare(*arguments).labels.predictors == tuple(f"{x}[T.{{0.real}}]" for x in names)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ xx", "no column 'xx'. Did you mean 'x'"),
        ("y ~ log(`net sale`)", "'net sale', which is no column.*Did you mean 'net sales'"),
        ("y ~ centre(x)", "Did you mean 'center'"),
        ("y ~ x +", "Cannot read the formula"),
        ("y ~ log(x +)", "Cannot read the formula"),
        ("x + w", "needs a response"),
        ("y ~ x + x^2", r"write I\(x\*\*2\)"),
        ("y ~ x | log(w)", "may have only columns"),
        ("y ~ 2:x", "wrap the term"),
        ("y + w ~ x", "call ols_outcomes"),
        ("y ~ log(x - 2)", r"log\(x - 2\) is undefined in \d+ of the rows"),
        ("y ~ x.mean()", "not one value for each"),
        ("y ~ C(x > 0)", "needs two levels"),
        ("y ~ C(g, levels=['a', 'b'])", "lacks the level 'c'"),
        ("y ~ C(x):C(w):C(`net sales`)", "past the limit of 5,000"),
        ("g ~ x", "response 'g' must hold numbers"),
    ],
)
def test_mistakes_are_named(frame, formula, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rx.ols(formula, frame)


def test_a_column_named_1_is_not_taken_for_the_intercept(frame):
    frame = frame[["y", "x"]].rename(columns={"x": 1})
    for arguments in (("y ~ .", frame), ("y ~ `1`", frame), (frame, "y")):
        assert prepare(*arguments).labels.terms == ("Intercept", "1")


def test_one_quoted_name_may_begin_with_another(frame):
    frame["net sales 2"] = frame.x
    found = design("y ~ . - `net sales` - g + I(`net sales 2` / `net sales`)", frame)
    assert list(found) == ["x", "h", "w", "net sales 2", "I(`net sales 2` / `net sales`)"]
    assert_allclose(found.iloc[:, -1], frame.x / frame["net sales"])
