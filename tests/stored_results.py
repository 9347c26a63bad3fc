"""One result of each kind. `python tests/stored_results.py` stores them for this version."""

import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import regrax as rx

FOLDER = Path(__file__).with_name("stored")
FORMULA = "y ~ center(x) + g"
FRAME = pd.DataFrame({"x": np.arange(24.0), "y": np.sin(np.arange(24)), "g": list("abc") * 8})


def results():
    X, y, drawn = FRAME[["x"]], FRAME["y"], {"key": 0, "n_resamples": 19}
    fit = rx.ols(FORMULA, FRAME, cov="HC3")
    return {
        "fit": fit,
        "prediction": fit.prediction(FRAME[:2]),
        "test": fit.wald_test("center(x)"),
        "anova": fit.anova(),
        "derived": fit.delta(jax.numpy.sum),
        "groups": rx.ols_groups("y ~ x", FRAME, "g"),
        "scan": rx.ols_scan(X, y),
        "subsets": rx.ols_subsets(FORMULA, FRAME, "all"),
        "influence": rx.influence(X, y),
        "diagnostics": rx.diagnose(X, y),
        "bootstrap": rx.bootstrap(X, y, **drawn),
        "blocks": rx.bootstrap(X, y, scheme=rx.Blocks(3), interval="basic", **drawn),
        "wild": rx.bootstrap(X, y, scheme="wild", interval="basic", **drawn),
        "jackknife": rx.jackknife(X, y),
        "wild test": rx.wild_test(X, y, 1, **drawn),
        "permutation test": rx.permutation_test(X, y, 1, **drawn),
        "simulation": rx.simulate(jax.random.normal, key=0, n_replicates=5),
    }


def table_of(result):
    """Everything in a result's frame, as plain lists."""
    return (
        (result.mean() if isinstance(result, rx.Simulation) else result).to_frame().to_dict("list")
    )


if __name__ == "__main__":
    stored = {name: (result, table_of(result)) for name, result in results().items()}
    FOLDER.mkdir(exist_ok=True)
    with (FOLDER / f"{rx.__version__}.pickle").open("xb") as file:
        pickle.dump(stored, file)
