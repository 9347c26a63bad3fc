"""Results of every kind, and all that they say.

`python tests/stored_results.py` stores them in the current format. With regrax 0.1.0, which has no
`save`, it pickles them.
"""

import datetime
import gzip
import json
import pickle
import sys
import warnings
from collections import namedtuple
from decimal import Decimal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import regrax as rx

FOLDER = Path(__file__).with_name("stored")
FORMULA = "y ~ center(x) + g"
FRAME = pd.DataFrame({"x": np.arange(24.0), "y": np.sin(np.arange(24)), "g": list("abc") * 8})
FRAME = FRAME.assign(
    z=np.cos(FRAME.x**2),
    u=np.sin(FRAME.x**3),
    day=[datetime.date(2020, 1, 1 + i // 12) for i in range(24)],
    price=[Decimal(i % 7 < 3) / 4 for i in range(24)],
)
WIDE = np.cos(np.arange(24 * 10).reshape(24, 10) ** 2)

_DAYS = pd.date_range("2021-03-20", periods=24, tz="Europe/Paris", name="day")
INDEXES = {
    "zoned": _DAYS,
    "periods": pd.period_range("2020Q1", periods=24, freq="Q"),
    "levels": pd.MultiIndex.from_arrays([FRAME.g.astype(object), _DAYS]),
}

Outcome = namedtuple("Outcome", ["mean", "positive"])


def as_namedtuple(key):
    return Outcome(jax.random.normal(key), jax.random.normal(key) > 0)


def as_dict(key, shift):
    return {"pair": (jax.random.normal(key) + shift, jax.random.uniform(key, (2,)))}


def as_fit(key):
    return rx.ols(np.arange(6.0), jax.random.normal(key, (6,)))


def results():
    X, y, ids = FRAME[["x"]], FRAME["y"], np.arange(24) // 4
    drawn = {"key": 0, "n_resamples": 19}
    basic, study = {"interval": "basic", **drawn}, {"key": 0, "n_replicates": 5}
    fit, narrow = rx.ols(FORMULA, FRAME, cov="HC3"), jnp.asarray(WIDE, "float32")
    running = rx.simulate(as_dict, grid={"shift": [0, 0.5]}, keep_values=False, **study)
    return {
        "fit": fit,
        "splines": rx.ols(
            "y ~ poly(x, 2) + bs(z, df=4) + cr(u, df=3, constraints='center')", FRAME
        ),
        "factors": rx.ols(
            "y ~ scale(x) + C(g, contr.sum) + C(day) + C(price)", FRAME, weights=2 + FRAME.u
        ),
        "jax": rx.ols(narrow[:, :2], narrow[:, 2], cov=rx.Cluster(ids, "CR2")),
        "prediction": fit.prediction(FRAME[:2]),
        "test": fit.wald_test("center(x)"),
        "anova": fit.anova(),
        "derived": fit.delta(jnp.sum),
        "groups": rx.ols_groups("y ~ x", FRAME, "day"),
        "outcomes": rx.ols_outcomes(X, FRAME[["y", "z"]]),
        **{
            f"rolling-{name}": rx.ols_rolling("y ~ x", FRAME.set_index(index), 22)[-3:]
            for name, index in INDEXES.items()
        },
        "scan": rx.ols_scan(FRAME[["x", "z"]], y),
        "subsets": rx.ols_subsets(FORMULA, FRAME, "all"),
        "subsets-recipe": rx.ols_subsets(WIDE[:, :9], y, "all")[-2:],
        "influence": rx.influence(X, y),
        "diagnostics": rx.diagnose(X, y),
        "pairs": rx.bootstrap(X, y, **drawn),
        "strata": rx.bootstrap(X, y, scheme=rx.Pairs(ids, strata=ids // 3), **basic),
        "blocks": rx.bootstrap(X, y, scheme=rx.Blocks(3), **basic),
        "wild": rx.bootstrap(X, y, scheme="wild", **basic),
        "wild-cluster": rx.bootstrap(X, y, scheme=rx.Wild(clusters=ids), **basic),
        "residual": rx.bootstrap(X, y, scheme="residual", **basic),
        "bayesian": rx.bootstrap(X, y, scheme="bayesian", interval="percentile", **drawn),
        "jackknife": rx.jackknife(X, y),
        "wild-test": rx.wild_test(X, y, 1, key=0, n_resamples=99),
        "permutation-test": rx.permutation_test(X, FRAME[["y", "z"]], 1, **drawn),
        "simulation-running": running,
        "simulation-fits": rx.simulate(as_fit, **study),
        "simulation-namedtuple": rx.simulate(as_namedtuple, **study),
        "measure": rx.simulate(jax.random.normal, **study).sd(),
    }


def table_of(result):
    """Everything in a result's frame, as plain lists."""
    return (
        (result.mean() if isinstance(result, rx.Simulation) else result).to_frame().to_dict("list")
    )


def answers_of(result):
    """Its frame and what needs its hidden parts, as lists of numbers and of text."""
    if isinstance(result, rx.Simulation) and isinstance(result.values, rx.Fit):
        result = result.values
    answers = result.to_frame().to_dict("list")
    if isinstance(result, rx.Bootstrap):
        answers["draws"] = result.draws(3)
    if isinstance(result, rx.Fit):
        points = FRAME[5:8] if result.labels.encoding else WIDE[:3, : result.labels.n_columns]
        answers |= {"cov": result.cov, "prediction": result.prediction(points).pred_int()}
    columns = {name: np.ravel(values) for name, values in answers.items() if name != "end"}
    if "end" in answers:
        columns["end"] = result.ends
    return {
        name: x.tolist() if x.dtype.kind in "biuf" else list(map(str, x))
        for name, x in columns.items()
    }


if __name__ == "__main__":
    from stored_results import results as imported  # so that pickles name this module

    warnings.simplefilter("error", rx.RegraxWarning)
    made = imported()
    if hasattr(rx, "load"):
        from regrax.storage.state import VERSION

        (folder := FOLDER / f"format-{VERSION}").mkdir()
        for name, result in made.items():
            result.save(folder / f"{name}.npz")
        sys.exit()
    (folder := FOLDER / "0.1.0").mkdir()
    for protocol in range(2, 6):
        packed = gzip.compress(pickle.dumps(made, protocol), mtime=0)
        (folder / f"protocol-{protocol}.pickle.gz").write_bytes(packed)
    (folder / "report.pickle").write_bytes(pickle.dumps([made["test"].summary()]))
    answers = {name: answers_of(result) for name, result in made.items()}
    (folder / "answers.json").write_text(json.dumps(answers) + "\n")
