"""Fits that start from a frame, a formula or a file."""

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import regrax as rx
from benchmarks.harness import Call, Contest, Job, Peer, regression_data
from benchmarks.jobs.fits import polars_ds_report
from regrax.cli import main

# pandas' fastest reader for a large file is pyarrow's; a small one is not worth its import.
PEER_SCRIPT = """
import json, sys
import pandas as pd
from statsmodels.regression.linear_model import OLS
path, engine, y, *x = sys.argv[1:]
frame = pd.read_csv(path, engine=engine)
fit = OLS(frame[y], frame.assign(const=1.0)[["const", *x]], hasconst=True).fit(method="qr")
print(json.dumps({"coef": list(fit.params), "se": list(fit.bse), "r2": fit.rsquared}))
"""


def columns(n: int, k: int) -> dict[str, np.ndarray]:
    X, y = regression_data(n, k)
    return {"y": y} | {f"x{j}": X[:, j] for j in range(k)}


def statistics(fit: rx.Fit) -> tuple:
    return fit.coef, fit.se, fit.r2


def statsmodels_peers(fit_with) -> list[Peer]:
    """Which of its two solvers is the faster depends on the size."""

    def prepare(method: str) -> Call:
        import statsmodels.api as sm

        def call() -> tuple:
            fit = fit_with(sm).fit(method=method)
            return np.asarray(fit.params), np.asarray(fit.bse), fit.rsquared

        return call

    return [Peer(f"statsmodels, {m}", lambda m=m: prepare(m)) for m in ("pinv", "qr")]


def frame_fit(library: str, n: int = 100_000, k: int = 10) -> Contest:
    frame = __import__(library).DataFrame(columns(n, k))
    X, y = frame[list(frame.columns[1:])], frame["y"]

    def model(sm):
        return sm.OLS(y.to_numpy(), np.column_stack([np.ones(n), X.to_numpy()]), hasconst=True)

    peers = statsmodels_peers(model)
    if library == "polars":
        peers.append(Peer("polars-ds", lambda: polars_ds_report(X.to_numpy(), y.to_numpy())))
    return Contest(f"n={n:,}, k={k}", lambda: statistics(rx.ols(X, y)), peers)


def formula_fit(n: int = 100_000, levels: int = 8) -> Contest:
    import pandas as pd

    labels = np.random.default_rng(1).choice([f"region {j:03}" for j in range(levels)], n)
    frame = pd.DataFrame(columns(n, 4) | {"g": labels})
    formula = "y ~ g + x0 + I(x1**2) + x2 * x3"
    return Contest(
        f"n={n:,}, a factor of {levels} levels, 5 other terms",
        lambda: statistics(rx.ols(formula, frame)),
        statsmodels_peers(lambda sm: sm.formula.ols(formula, frame)),
    )


def from_json(text: str) -> tuple:
    found = json.loads(text)
    return tuple(np.array(found[name]) for name in ("coef", "se", "r2"))


def in_new_process(*arguments: str) -> tuple:
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": ""}
    # An installed package has its bytecode cached.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, check=True, text=True
    )
    return from_json(done.stdout)


def command(path: Path, y: str, x: list[str]) -> list[str]:
    return ["fit", str(path), "--format", "json", "--y", y, "--x", *x]


def csv_file(n: int, k: int) -> tuple[tempfile.TemporaryDirectory, Path, list[str]]:
    """The file lasts as long as the folder's object does."""
    import polars as pl

    folder, frame = tempfile.TemporaryDirectory(), pl.DataFrame(columns(n, k))
    frame.write_csv(path := Path(folder.name, "table.csv"), float_precision=6)
    return folder, path, frame.columns[1:]


def warm_csv(n: int = 1_000_000, k: int = 10) -> Contest:
    folder, path, x = csv_file(n, k)

    def ours(_keep=folder) -> tuple:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main(command(path, "y", x))
        return from_json(output.getvalue())

    def model(sm):
        import pandas as pd

        values = pd.read_csv(path, engine="pyarrow").to_numpy(copy=True)
        y, values[:, 0] = values[:, 0].copy(), 1
        return sm.OLS(y, values, hasconst=True)

    return Contest(f"n={n:,}, k={k}", ours, statsmodels_peers(model))


def whole_command(n: int = 1_000_000, k: int = 10) -> Contest:
    folder, path, x = csv_file(n, k)
    engine = "pyarrow" if n * k > 100_000 else "c"

    def peer() -> Call:
        import statsmodels  # noqa: F401

        return lambda: in_new_process("-c", PEER_SCRIPT, str(path), engine, "y", *x)

    def ours(_keep=folder) -> tuple:
        return in_new_process("-m", "regrax", *command(path, "y", x))

    return Contest(f"n={n:,}, k={k}", ours, [Peer("pandas and statsmodels", peer)])


JOBS = [
    Job(
        "pandas frame",
        functools.partial(frame_fit, "pandas"),
        [{"n": 100, "k": 4}, {"n": 10_000}, {"n": 5_000_000, "k": 1}, {"n": 2000, "k": 500}],
    ),
    Job(
        "polars frame",
        functools.partial(frame_fit, "polars"),
        [{"n": 100, "k": 4}, {"n": 10_000}, {"n": 1_000_000}],
    ),
    Job("formula", formula_fit, [{"n": 20, "levels": 3}, {"n": 10_000, "levels": 300}]),
    Job("CSV file, in a warm process", warm_csv, [{"n": 10_000}, {"k": 1}]),
    Job("CSV file, with start-up", whole_command, [{"n": 100}]),
]
