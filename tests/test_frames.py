import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import regrax as rx
from regrax.inputs.problem import prepare

DATA = {
    "x": [0, 1, 2, 3, 4, 5, None, 7, 8, 9],
    "z": [True, False, False, True, True, False, True, False, True, True],
    "y": [1.0, 3, 2, 5, 4, 7, 6, 9, 7, 12],
    "w": [1.0, 2, 3, 1, 2, 3, 1, None, 2, 1],
    "firm": ["b", "a", "c", "b", "a", "c", "a", "b", None, "d"],
}
COMPLETE = [0, 1, 2, 3, 4, 5, 9]
LIBRARIES = {
    "pandas": pd.DataFrame,
    "nullable": lambda data: pd.DataFrame(data).convert_dtypes(),
    "arrow-backed": lambda data: pd.DataFrame(data).convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda data: pd.DataFrame(data, dtype=object),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "dict": dict,
}


@pytest.fixture(params=LIBRARIES)
def make(request):
    return LIBRARIES[request.param]


def some(*names):
    return {name: DATA[name] for name in names}


def test_every_way_of_passing_a_table_drops_the_same_rows(make):
    x, z, y, w, firm = (np.array([DATA[name][i] for i in COMPLETE]) for name in DATA)
    expected = rx.ols(np.c_[x, z], y, weights=w, cov=rx.Cluster(firm))
    frame, by_name = make(DATA), {"weights": "w", "cov": rx.Cluster("firm")}
    for fit in (
        rx.ols("y ~ x + z", frame, **by_name),
        rx.ols(frame, "y", **by_name),
        rx.ols(make(some("x", "z")), frame["y"], weights=frame["w"], cov=rx.Cluster(frame["firm"])),
    ):
        assert fit.terms == ("Intercept", "x", "z")
        assert (fit.nobs, fit.n_dropped) == (7, 3)
        assert_allclose([fit.coef, fit.se], [expected.coef, expected.se])
    assert "Rows dropped for missing values: 3." in fit.summary()


def test_text_columns_are_factors(make):
    problem = prepare(make(some("y", "firm")), "y")
    assert problem.labels.predictors == ("firm[T.b]", "firm[T.c]", "firm[T.d]")
    assert_allclose(problem.data.rows.X[:, 0], [1, 0, 0, 1, 0, 0, 0, 1, np.nan, 0])


def test_prediction_matches_columns_by_name(make):
    fit = rx.ols(pd.DataFrame(DATA)[["x", "z"]], DATA["y"])
    new = make({"other": ["p", "q"], "z": [False, True], "x": [2, None], "w": [4.0, 1]})
    assert_allclose(fit.predict(new), [fit.coef @ [1, 2, 0], np.nan])
    with pytest.raises(ValueError, match="no column 'z'"):
        fit.predict(make(some("x")))


def test_prediction_weights_can_be_a_column():
    frame = pd.DataFrame(DATA).loc[COMPLETE]
    fit = rx.ols("y ~ x + z", frame)
    by_name, by_value = (fit.prediction(frame, weights=w) for w in ("w", frame.w.to_numpy()))
    assert_allclose(by_name.pred_int(), by_value.pred_int())


def test_declared_order_of_levels_is_kept_and_unused_levels_go():
    order = ["d", "unused", "c", "b", "a"]
    for frame in (
        pd.DataFrame(DATA).astype({"firm": pd.CategoricalDtype(order)}),
        pl.DataFrame(DATA).cast({"firm": pl.Enum(order)}),
    ):
        for term in ("firm", "C(firm)"):
            names = prepare(f"y ~ {term}", frame).labels.predictors
            assert names == tuple(f"{term}[T.{level}]" for level in "cba")


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_long_frames_are_read_as_short_ones_are(make):
    short = some("x", "w", "y", "firm") | {"x": np.arange(10.0)}
    long = make({name: list(values) * 4000 for name, values in short.items()})
    for formula in ("x ~ w + y", "w ~ y + x", "y ~ x + firm"):
        few, many = (prepare(formula, frame).data.rows.X for frame in (make(short), long))
        assert_allclose(many[-10:], few)


def test_series_lend_their_names():
    frame = pl.DataFrame(DATA).rename({"y": "sales"})
    problem = prepare(frame["x"], frame["sales"])
    assert (problem.labels.predictors, problem.labels.response) == (("x",), "sales")
    assert problem.data.rows.keep.sum() == 9


def test_decimals_are_numbers(make):
    frame = make({"x": [Decimal("1.5"), None, Decimal("2.5")], "y": [1.0, 2, 3]})
    assert_allclose(prepare(frame, "y").data.rows.X[:, 0], [1.5, np.nan, 2.5])


@pytest.mark.parametrize(
    "make", [pl.DataFrame, pa.table, dict, lambda x: pd.DataFrame(x, dtype="Int64")]
)
def test_long_identifiers_stay_distinct_beside_a_missing_one(make):
    frame = make({"id": [2**60, 2**60 + 1, None, 2**60 + 2], "y": [1, 2, 3, 5]})
    problem = prepare("y ~ C(id) + id + I(id % 2)", frame, cov=rx.Cluster("id"))
    assert problem.labels.covariance == "CR1, 3 clusters"
    assert_allclose(problem.data.rows.X[1:3], [[1, 0, 2**60, 1], [np.nan] * 4])


def test_missing_raise_names_the_column():
    with pytest.raises(ValueError, match=r"NaN in row 6, column 0 \(x\)"):
        rx.ols("y ~ x + z", pd.DataFrame(DATA), missing="raise")


def test_indexes_that_disagree_are_never_matched_by_position():
    frame = pd.DataFrame(DATA)
    backwards = frame[::-1]
    fit = rx.ols("y ~ x + z", frame)
    for call in (
        lambda: rx.ols(frame[["x"]], backwards.y),
        lambda: rx.ols("y ~ x", frame, weights=backwards.w),
        lambda: rx.ols("y ~ x", frame, cov=rx.Cluster(backwards.firm)),
        lambda: rx.ols("y ~ x", {"x": frame.x, "y": backwards.y}),
        lambda: fit.residuals(frame, backwards.y),
    ):
        with pytest.raises(ValueError, match="different pandas indexes"):
            call()


def test_a_stray_word_does_not_turn_numbers_into_a_factor(make):
    frame = make({"x": ["1.5", "2", "n.a.", "4"], "y": [1.0, 2, 3, 5]})
    with pytest.raises(ValueError, match=r"'x' holds numbers, but has 'n\.a\.' in row 2"):
        rx.ols("y ~ x", frame)
    assert len(prepare("y ~ C(x)", frame).labels.predictors) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: rx.ols(f, "Y"), "Did you mean 'y'"),
        (lambda f: rx.ols("y ~ x", f, weights="firm"), "weights must hold numbers"),
        (lambda f: rx.ols(f.x.to_numpy(), f.y, weights="w"), "X is not a frame"),
        (lambda f: rx.ols("y ~ x", f.to_numpy()), "needs a frame"),
        (lambda f: rx.ols(f[["x", "x", "y"]], "y"), "several columns named 'x'"),
        (lambda f: rx.ols(f.rename(columns={"x": "Intercept"}), "y"), "Two terms are named"),
        (lambda f: rx.ols(f.assign(x=pd.Timestamp(0, tz="UTC")), "y"), "holds dates"),
        (lambda f: rx.ols("y ~ x", pl.LazyFrame(DATA)), "collect"),
        (lambda f: rx.ols("y ~ x", {"x": [1, 2], "y": [1]}), "different lengths"),
        (lambda f: rx.ols(f[["x", "z"]], DATA["y"]).residuals(f), "pass y as well"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(pd.DataFrame(DATA))


def test_airquality_matches_r(reference_dir):
    answers = json.loads((reference_dir / "r" / "airquality.json").read_text())
    frame = pl.read_csv(reference_dir / "r" / answers["data"])
    fit = rx.ols(answers["formula"], frame)
    assert fit.nobs == answers["nobs"]
    assert_allclose([fit.coef, fit.se], [answers["coef"], answers["se"]], rtol=1e-10)


def test_import_loads_no_extra_and_a_missing_one_names_its_install_command():
    script = """
import sys, regrax, regrax.plots, regrax.cli
extras = {"pandas", "polars", "pyarrow", "narwhals", "formulaic", "matplotlib"}
assert not extras & set(sys.modules), extras & set(sys.modules)
sys.modules["formulaic"] = None
regrax.ols("y ~ x", {"x": [1], "y": [1]})
"""
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert errors.rstrip().endswith('pip install ".[frames]"')
