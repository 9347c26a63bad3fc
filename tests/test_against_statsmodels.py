"""Generated formulas on generated column types give the model that statsmodels gives."""

import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import statsmodels.formula.api as smf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from samples import flagged

import regrax as rx

N = 150
NUMBERS = [
    "x",
    "count",
    "np.log(x)",
    "I(count**2)",
    "center(x)",
    "I(x / (1 + count))",
    "I(t.dt.hour)",
]
FACTORS = ["g", "b", "C(code)", "C(g, Sum)", "I(x > 2)", "grade", "I(grade > 'lo')", "C(day)"]
TYPES = {
    "count": ["int8", "uint16", "int64", "Int32", "float32"],
    "x": ["float64", "Float64"],
    "b": ["bool", "boolean", "object"],
    "g": ["object", "string", "category"],
    "code": ["int64", "Int64", "float64", "category"],
}
LIBRARIES = [
    lambda frame: frame.set_axis(frame.index[::-1]),
    lambda frame: pl.from_pandas(frame).cast({"grade": pl.Enum(["lo", "mid", "hi"])}),
    pa.table,
    lambda frame: {name: frame[name] for name in frame},
]


def plain_frame(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "y": rng.normal(size=N),
            "x": rng.uniform(1, 4, N),
            "count": rng.integers(0, 100, N),
            "b": rng.random(N) < 0.5,
            "g": rng.choice(["b", "a", "c"], N).astype(object),
            "code": rng.choice([10, 9], N),
            "grade": pd.Categorical.from_codes(rng.integers(0, 3, N), ["lo", "mid", "hi"], True),
            "day": pd.to_datetime(rng.choice(["2024-03-01", "2024-03-02"], N)),
            "t": pd.date_range("2024-03-09", periods=N, freq="h", tz="America/New_York"),
        }
    )


@st.composite
def formulas(draw):
    variables = draw(
        st.lists(st.sampled_from(NUMBERS + FACTORS), min_size=1, max_size=4, unique=True)
    )
    terms = []
    while variables:
        size = draw(st.integers(1, 2))
        terms.append(draw(st.sampled_from([":", " * ", " / "])).join(variables[:size]))
        variables = variables[size:]
    return "y ~ " + " + ".join(["0"] * draw(st.booleans()) + terms)


@settings(max_examples=150)
@given(
    formulas(),
    st.fixed_dictionaries({name: st.sampled_from(kinds) for name, kinds in TYPES.items()}),
    st.sampled_from(LIBRARIES),
    st.sampled_from([None, "y", "x", "g", "grade"]),
)
def test_the_model_is_that_of_statsmodels(formula, types, library, gap):
    """Codings differ between the two, so they are compared by what they span."""
    frame = plain_frame(len(formula))
    if gap in re.findall(r"\w+", formula):
        frame.loc[[3, 8], gap] = None
    complete = frame.dropna()
    theirs = smf.ols(formula, complete).fit()
    with flagged():
        fit = rx.ols(formula, library(frame.astype(types)))
        later = fit.predict(library(complete[20:30].astype(types).reset_index(drop=True)))
    assert (fit.nobs, fit.df_resid) == (theirs.nobs, theirs.df_resid)
    assert_allclose(fit.ss_residual, theirs.ssr, 1e-8)
    assert_allclose(later, theirs.fittedvalues[20:30], atol=1e-7)
