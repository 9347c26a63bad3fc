"""Ordinary frames and formulas that are easy to misread, each with its right value."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from samples import flagged

import regrax as rx
from regrax.inputs.problem import prepare

X, Y, LINE = [0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], [23 / 21, 36 / 35]
BASE = pd.DataFrame({"x": X, "y": Y})
MIXED = pd.DataFrame(
    {"g": list("abababab"), "x": [1, 9, 2, 4, 4, 7, 3, 1], "y": [0, 0, 2, 8, 5, 5, 8, 7]}
).assign(year=np.repeat([2001, 2002, 2003, 2004], 2))
LIBRARIES = {
    "pandas": lambda frame: frame,
    "arrow-backed": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "arrow": pa.table,
}


@pytest.fixture(params=LIBRARIES)
def make(request):
    return LIBRARIES[request.param]


def column(term, frame, **options):
    return prepare(f"y ~ {term}", frame, **options).data.rows.X[:, -1]


@pytest.mark.parametrize(
    "term",
    ["lag(x)", "x.diff()", "I(x - x.mean())", "x.rank()", "np.cumsum(x)", "I(lag(x).cumsum())"],
)
def test_an_expression_that_looks_at_other_rows_stays_within_groups(make, term):
    fits = rx.ols_groups(f"y ~ {term}", make(MIXED), "g")
    for g in "ab":
        alone = rx.ols(f"y ~ {term}", MIXED[MIXED.g == g])
        assert_allclose(fits.named(g).coef, alone.coef)
        assert_allclose(
            fits.named(g).residuals(make(MIXED))[MIXED.g == g], alone.residuals(MIXED[MIXED.g == g])
        )
    with pytest.raises(ValueError, match="within groups, so new rows need the column 'g'"):
        fits.predict(MIXED[["x"]])


@pytest.mark.parametrize(
    "time",
    [
        lambda year: year,
        lambda year: pd.to_datetime(year.astype(str)),
        lambda year: pd.to_datetime(year.astype(str) + "-12") + pd.offsets.MonthEnd(),
        lambda year: pd.Timestamp("2024-01-01") + pd.to_timedelta(7 * (year - 2001), "D"),
    ],
)
def test_a_lag_by_unit_and_time_ignores_the_order_and_leaves_gaps(make, time):
    rows = [7, 0, 5, 3, 6, 1, 2]
    frame = MIXED.assign(t=time(MIXED.year)).iloc[rows].reset_index(drop=True)
    earlier = np.array([np.nan, np.nan, 1, 9, np.nan, 4, np.nan, 7])
    assert_array_equal(column("lag(x, 1, unit=g, time=t)", make(frame)), earlier[rows])
    later = np.array([2, 4, np.nan, 7, np.nan, 1, np.nan, np.nan])
    assert_array_equal(column("lag(x, -1, unit=g, time=t)", make(frame)), later[rows])


def test_a_lag_reads_periods_and_the_index_and_keeps_its_step_for_new_rows():
    expected = [np.nan, np.nan, 1, 9, 2, 4, 4, 7]
    assert_array_equal(
        column("lag(x, unit=g, time=year)", MIXED.set_index(["g", "year"])), expected
    )
    dated = MIXED.assign(t=pd.to_datetime(MIXED.year.astype(str)))
    assert_array_equal(column("lag(x, unit=g, time=t.dt.to_period('Y'))", dated), expected)
    fit = pickle.loads(pickle.dumps(rx.ols("y ~ lag(x, unit=g, time=t)", dated)))
    assert np.isnan(fit.predict(dated.iloc[[0, 4]])).all()
    with pytest.raises(ValueError, match=r"same time twice, again in row 1.*unit="):
        column("lag(x, time=year)", MIXED)
    with pytest.raises(ValueError, match="not evenly spaced"):
        column("lag(x, time=t)", BASE.assign(t=pd.bdate_range("2024-01-01", periods=6)))


ORDERED = {
    "lag": lambda frame: rx.ols("y ~ lag(x)", frame),
    "diff": lambda frame: rx.ols("y.diff() ~ x", frame),
    "rolling": lambda frame: rx.ols_rolling("y ~ x", frame, 4),
    "series": lambda frame: rx.ols_rolling(frame.x, frame.y, 4),
    "Newey-West": lambda frame: rx.ols("y ~ x", frame, cov=rx.NeweyWest(1)),
    "blocks": lambda frame: rx.bootstrap(
        "y ~ x", frame, key=0, scheme=rx.Blocks(), interval="basic"
    ),
    "Durbin-Watson": lambda frame: rx.diagnose("y ~ x", frame, tests="durbin_watson"),
}


@pytest.mark.parametrize("name", ORDERED)
def test_what_depends_on_order_stops_at_an_index_that_shows_another(name):
    days = pd.date_range("2024-01-01", periods=8)
    for index in (days[::-1], days[[0, 2, 1, 3, 4, 5, 6, 7]], days.to_period("D")[::-1]):
        with pytest.raises(ValueError, match="out of time order"):
            ORDERED[name](MIXED.set_axis(index))
    for panel in (MIXED.set_index(["g", "year"]).sort_index(), MIXED.set_axis(days[:4].repeat(2))):
        with pytest.raises(ValueError, match="a panel"):
            ORDERED[name](panel)


def test_an_index_of_years_and_months_is_one_series():
    index = pd.MultiIndex.from_product([[2020, 2021], [3, 6, 9, 12]], names=["year", "month"])
    assert rx.ols("y ~ lag(x)", MIXED.set_axis(index)).nobs == 7
    with pytest.raises(ValueError, match="out of time order"):
        rx.ols("y ~ lag(x)", MIXED.set_axis(index[::-1]))


def test_a_panel_index_is_no_trouble_within_its_units():
    panel, options = MIXED.set_index(["g", "year"]), {"cov": rx.NeweyWest(1)}
    expected = rx.ols_groups("y ~ lag(x)", MIXED, "g", **options)
    assert_allclose(rx.ols_groups("y ~ lag(x)", panel, "g", **options).se, expected.se)
    assert_allclose(rx.ols("y ~ x.rank()", panel).coef, rx.ols("y ~ x.rank()", MIXED).coef)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ lag(x)",
        "y.diff() ~ x",
        "y ~ I(x - x.mean())",
        "y ~ x.rank()",
        "y ~ center(x)",
        "y ~ poly(x, 2)",
    ],
)
def test_a_stream_refuses_what_needs_other_chunks(make, formula):
    with pytest.raises(ValueError, match=r"other rows|all the rows"):
        rx.ols_stream([(formula, make(BASE[:3])), (formula, make(BASE[3:]))])
    assert_allclose(rx.ols_stream([(formula, make(BASE))]).coef, rx.ols(formula, BASE).coef)


@pytest.mark.parametrize(
    "term",
    [
        "scale(x, center=2, scale=3)",
        "poly(x, 2, raw=True)",
        "bs(x, degree=1, knots=[2], lower_bound=0, upper_bound=5)",
        "x.map(lambda v: abs(v - 1))",
    ],
)
def test_a_stream_takes_transforms_that_are_given_their_constants(term):
    chunks = [(f"y ~ {term}", part) for part in (BASE[:4], BASE[4:])]
    assert_allclose(rx.ols_stream(chunks).coef, rx.ols(f"y ~ {term}", BASE).coef)


def test_a_stream_never_loses_a_level(make):
    frame = pd.DataFrame({"g": list("abcabcacb"), "y": [1, 2, None, 2, 4, 7, 0, 9, 3]})
    chunks = make(frame[:5]), make(frame[5:])
    with pytest.raises(ValueError, match="never saw, in 'g', the level 'c'"):
        rx.ols_stream(("y ~ g", chunk) for chunk in chunks)
    fit = rx.ols_stream(("y ~ C(g, levels=['a', 'b', 'c'])", chunk) for chunk in chunks)
    assert_allclose(fit.coef, [1, 2, 7])
    frame = frame.astype({"g": "category"})
    assert_allclose(rx.ols_stream([("y ~ g", frame[:2]), ("y ~ g", frame[2:])]).coef, [1, 2, 7])


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "x.rank()",
        "I(x / np.max(x))",
        "x.clip(upper=x.quantile(0.9))",
        "x.cumsum()",
        "I(x.groupby(x // 2).transform('mean'))",
    ],
)
def test_predict_gives_what_the_whole_data_gave_or_refuses(make, term):
    fit = pickle.loads(pickle.dumps(rx.ols(f"y ~ {term}", make(BASE))))
    assert_allclose(np.sum(fit.residuals(BASE) ** 2), fit.ss_residual)
    for other in (BASE[:1], BASE[2:], BASE.assign(x=BASE.x + 1)):
        with pytest.raises(ValueError, match="depends on all the rows"):
            fit.predict(make(other))


@pytest.mark.parametrize(
    "term", ["lag(x)", "I(x.diff() * x)", "I(x.rolling(2).mean())", "scale(x, center=x.median())"]
)
def test_new_rows_lack_only_what_lies_before_them(term):
    fit = rx.ols(f"y ~ {term}", BASE)
    found, whole = fit.predict(BASE[2:]), fit.predict(BASE)[2:]
    assert_allclose(found[1:], whole[1:])
    assert np.isnan(found[0]) or found[0] == whole[0]


@pytest.mark.parametrize("earlier", ["lag(x)", "x.shift()", "(x - x.diff())"])
def test_a_gap_in_a_comparison_is_missing(make, earlier):
    assert_allclose(rx.ols(f"y ~ I({earlier} > 2)", make(BASE)).coef, [10 / 3, 13 / 6])


def test_only_the_gaps_that_an_expression_deals_with_are_excused():
    frame = BASE.assign(a=[np.nan, 1, 1, 1, 1, 1], b=[0, np.nan, 2, 0, 0, 0])
    assert_array_equal(column("I(a.fillna(5) > b)", frame), [1, np.nan, 0, 1, 1, 1])
    assert_array_equal(column("np.where(a.isna(), b > 1, a)", frame), [0, np.nan, 1, 1, 1, 1])


def test_times_keep_their_zone(make):
    frame = BASE.assign(
        t=pd.date_range("2024-03-01 17:00", periods=6, freq="h", tz="America/New_York")
    )
    assert_allclose(rx.ols("y ~ I(t.dt.hour - 17)", make(frame)).coef, LINE)


def test_dates_of_every_type_are_read_alike(make):
    days = pd.Series(pd.date_range("2024-03-02", periods=3).repeat(2))
    for dates in (days, days.dt.date, days.dt.as_unit("ns"), days.dt.as_unit("s")):
        frame = make(BASE.assign(t=dates))
        with pytest.raises(TypeError, match="'t' holds dates"):
            rx.ols("y ~ t", frame)
        assert_array_equal(column("I(t.dt.day)", frame), days.dt.day)
        fit = pickle.loads(pickle.dumps(rx.ols("y ~ C(t)", frame)))
        assert fit.terms[1:] == ("C(t)[T.2024-03-03]", "C(t)[T.2024-03-04]")
        for new in (
            np.array(["2024-03-03"], "M8[D]"),
            days[2:3].dt.as_unit("ms"),
            [datetime.date(2024, 3, 3)],
        ):
            assert_allclose(fit.predict({"t": new}), [3.5])


def test_periods_are_dates_too():
    frame = BASE.assign(t=pd.period_range("2024Q1", periods=3, freq="Q").repeat(2))
    with pytest.raises(TypeError, match="'t' holds dates"):
        rx.ols("y ~ t", frame)
    assert rx.ols("y ~ C(t)", frame).terms[1] == "C(t)[T.2024Q2]"
    assert_array_equal(column("I(t.dt.quarter)", frame), [1, 1, 2, 2, 3, 3])


def test_masks_in_a_list_are_kept():
    masked = np.ma.masked_array(Y, np.arange(6) == 2)
    expected = rx.ols(np.delete(X, 2), np.delete(Y, 2)).coef
    assert_allclose(rx.ols(X, [masked, masked], missing="drop").coef, [expected] * 2)
    assert_allclose(rx.ols(X, [[Y, masked]], missing="drop").coef[0, 1], expected)


@pytest.mark.parametrize("gap", [False, True])
def test_booleans_add_up_and_are_factors_as_in_r(make, gap):
    frame = BASE.assign(a=[False, True] * 3, b=[False] * 3 + [True] * 3)
    if gap:
        frame = pd.concat([frame, BASE[:1]], ignore_index=True).astype(
            {"a": "boolean", "b": "boolean"}
        )
    both, frame = np.c_[[1, 1, 1, 0, 0, 0], [0, 0, 0, 1, 1, 1]], make(frame)
    assert_allclose(rx.ols("y ~ I(a + b)", frame).coef[1], 2.25)
    assert_array_equal(column("I(a & ~b)", frame)[:6], [0, 1, 0, 0, 0, 0])
    assert rx.ols("y ~ b * x", frame).terms == ("Intercept", "b", "x", "b:x")
    assert rx.ols("y ~ 0 + b", frame).terms == ("b[False]", "b[True]")
    assert_allclose(rx.ols("y ~ 0 + b", frame).predict({"b": [False, True]}), [2, 16 / 3])
    assert_allclose(rx.ols("y ~ b:x", frame).coef, rx.ols(both * np.c_[X], Y).coef)
    assert_allclose(
        rx.ols("y ~ b / x", frame).coef, rx.ols(np.c_[both[:, 1], both * np.c_[X]], Y).coef
    )


def test_without_a_formula_booleans_stay_one_column_each():
    dummies = pd.get_dummies(MIXED[["g", "y"]])
    assert rx.ols(dummies, "y", intercept=False).terms == ("g_a", "g_b")


def test_the_response_is_never_a_predictor(make):
    assert rx.ols("scale(log(y)) ~ .", make(BASE)).terms == ("Intercept", "x")
    with pytest.raises(ValueError, match="'y' is the response"):
        rx.ols("y ~ x * y", make(BASE))


def test_taking_away_a_column_that_is_not_there_is_an_error(make):
    with pytest.raises(ValueError, match=r"no column 'G'\. Did you mean 'g'"):
        rx.ols("y ~ . - G", make(MIXED))


def test_in_adds_no_main_effects(make):
    assert rx.ols("y ~ x %in% g", make(MIXED)).terms == ("Intercept", "x:g[a]", "x:g[b]")


def test_a_declared_order_holds(make):
    order = ["lo", "mid", "hi"]
    frame = BASE.assign(g=pd.Categorical(["hi", "lo", "mid"] * 2, order, ordered=True))
    frame = make(frame) if make is not pl.from_pandas else make(frame).cast({"g": pl.Enum(order)})
    assert rx.ols("y ~ g", frame).terms[1:] == ("g[T.mid]", "g[T.hi]")
    assert_array_equal(column("I(g > 'lo')", frame), [1, 0, 1] * 2)


@pytest.mark.parametrize("terms", ["center(x) * g", "poly(x, 2)", "bs(x, df=4)", "scale(x) + year"])
def test_transforms_learn_from_the_rows_that_are_used(make, terms):
    frame = MIXED.assign(y=MIXED.y.where(MIXED.x < 9))
    fit = rx.ols(f"scale(y) ~ {terms}", make(frame))
    assert_allclose(fit.coef, rx.ols(f"scale(y) ~ {terms}", frame.dropna()).coef, atol=1e-12)
    assert np.flatnonzero(np.isnan(fit.residuals(frame))).tolist() == [1]


@pytest.fixture
def people():
    rng = np.random.default_rng(0)
    person, year = np.repeat(np.arange(6), 4), np.tile(np.arange(4), 6)
    frame = pd.DataFrame({"person": person, "year": year, "educ": rng.integers(8, 18, 6)[person]})
    return frame.assign(age=year + 20.1 * person, x=rng.normal(size=24), y=rng.normal(size=24))


@pytest.mark.parametrize(
    ("term", "factors"),
    [("educ", "C(person)"), ("age", "C(year) + C(person)"), ("C(person // 3)", "C(person)")],
)
def test_what_a_wider_factor_determines_is_the_aliased_term(make, people, term, factors):
    name = term.replace("(", r"\(").replace(")", r"\)")
    with pytest.warns(
        rx.RegraxWarning, match=rf"for '{name}.*', which follows from .*'C\(person\)'"
    ):
        fit = rx.ols(f"y ~ {term} + x + {factors}", make(people))
    without = rx.ols(f"y ~ x + {factors}", people)
    assert np.flatnonzero(fit.aliased).tolist() == [1]
    assert_allclose(np.delete(fit.se, 1), without.se)
    assert_allclose(pickle.loads(pickle.dumps(fit)).predict(people), without.predict(people))
    if term in people:
        with pytest.warns(rx.RegraxWarning, match="NOT_ESTIMABLE for row 0, 1"):
            assert np.isnan(fit.predict(people[:2].assign(**{term: 30}))).all()


def test_subsets_keep_a_column_that_only_some_of_them_absorb(people):
    with flagged():
        fits = rx.ols_subsets("y ~ educ + C(person)", people, "all")
    assert_allclose(fits[1].coef[:2], rx.ols("y ~ educ", people).coef)


@pytest.mark.parametrize("formula", ["y ~ g + s", "y ~ s + g"])
@pytest.mark.parametrize("labels", ["ppqqrrss", "ssppqqrr", "rrppssqq"])
def test_type_two_tests_give_a_nested_factor_only_its_own_degrees_of_freedom(formula, labels):
    frame = {"g": list("aaaabbbb"), "s": list(labels), "y": [1, 2, 8, 9, 2, 3, 9, 10]}
    with flagged():
        found = rx.ols(formula, frame).anova("II").to_frame().set_index("term")
    assert found.df.to_dict() == {"g": 0, "s": 2}
    assert_allclose(found.ss[["g", "s"]], [0, 98], atol=1e-9)


def test_warnings_name_the_terms_and_the_models():
    frame = MIXED.assign(z=2 * MIXED.x, last=np.arange(8) == 7)
    for call in (rx.ols, rx.influence, rx.jackknife, lambda *a: rx.ols_stream([a])):
        with pytest.warns(rx.RegraxWarning, match="ALIASED for 'z', which follows from 'x'"):
            call("y ~ x + year + z", frame)
    with pytest.warns(rx.RegraxWarning, match="UNDEFINED_SE for 'last'"):
        rx.ols("y ~ x + last", frame, cov="HC3")
    with pytest.warns(rx.RegraxWarning, match=r"ALIASED in 1 of 2 models \('a'\) for 'last'"):
        rx.ols_groups("y ~ last", frame, "g")
    with pytest.warns(rx.RegraxWarning, match=r"ALIASED in 1 of 2 models \('z'\)"):
        rx.ols_scan(frame[["year", "z"]], frame.y, frame.x)
    with pytest.warns(rx.RegraxWarning, match="FAILED_RESAMPLES for 'last'"):
        rx.jackknife("y ~ x + last", frame)


@pytest.mark.parametrize(
    "term",
    [
        "np.where(x > 2, np.sqrt(x - 2), 0)",
        "np.select([x > 2], [sqrt(x - 2)], 0)",
        "I(sqrt(x - 2).where(x > 2, 0))",
    ],
)
def test_what_is_undefined_does_no_harm_in_the_branch_not_taken(term):
    assert_allclose(column(term, BASE), np.sqrt([0, 0, 0, 1, 2, 3]))


@pytest.mark.parametrize("term", ["log(x - x.mean())", "log(x.round() - 1.5)", "sqrt(y.diff())"])
def test_what_is_undefined_is_an_error_in_any_expression(term):
    with pytest.raises(ValueError, match="is undefined in"):
        column(term, BASE)


def test_gaps_move_with_their_values_and_booleans_may_have_them():
    frame = BASE.assign(x=[0, 1, 3, np.nan, 4, 5], b=[True, None, False] * 2)
    assert_array_equal(column("I((x > 2).shift())", frame), [np.nan, 0, 0, 1, np.nan, 1])
    assert_array_equal(column("I(lag(x > 2).fillna(0))", frame), [0, 0, 0, 1, 0, 1])
    assert_array_equal(column("np.where(b, 7, x)", frame), [7, np.nan, 3, np.nan, np.nan, 5])
    assert_array_equal(column("I(b.fillna(False) * 2)", frame), [2, 0, 0] * 2)


@pytest.mark.parametrize("term", ["I(lag(x).fillna(0))", "I((x == 4).shift(fill_value=False))"])
def test_filling_in_for_earlier_rows_needs_them_all(term):
    with pytest.raises(ValueError, match="depends on all the rows"):
        rx.ols(f"y ~ {term}", BASE).predict(BASE[4:])


def test_new_rows_get_the_fits_order_knots_and_groups():
    order = ["lo", "mid", "hi"]
    frame = BASE.assign(g=pd.Categorical(np.repeat(order, 2), order, ordered=True))
    assert_allclose(rx.ols("y ~ I(g > 'lo')", frame).predict({"g": order}), [2, 4.5, 4.5])
    fit = rx.ols("y ~ bs(x, degree=1, knots=np.quantile(x, [0.3, 0.6]))", BASE)
    assert_allclose(fit.predict(BASE[2:4]), fit.predict(BASE)[2:4])
    frame = MIXED.assign(g=pd.Categorical(MIXED.g, ["b", "a"]))
    assert np.isfinite(rx.ols_groups("y ~ x.rank()", frame, frame.g).predict(frame)).all()
    with pytest.raises(ValueError, match="groups name a column"):
        rx.ols_groups("y ~ lag(x)", MIXED, MIXED.year > 2002).predict(MIXED)


@pytest.mark.parametrize("step", ["h", "100ms", "BME", "D"])
def test_evenly_spaced_times_are_periods_across_a_change_of_clocks(step):
    times = pd.date_range("2024-03-09 23:00", periods=6, freq=step, tz="America/New_York")
    assert_array_equal(column("lag(x, time=t)", BASE.assign(t=times)), [np.nan, *X[:-1]])


def test_a_groups_mean_does_not_depend_on_order_but_a_dict_of_series_has_one():
    index = pd.MultiIndex.from_product([range(100), range(5)], names=["id", "year"])
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(500, 2)).round(1), index, ["x", "y"])
    assert rx.ols("y ~ I(x - x.groupby(id).transform('mean'))", frame).nobs == 500
    with pytest.raises(ValueError, match="a panel"):
        rx.ols("y ~ lag(x)", {"x": frame.x, "y": frame.y})
