"""The wait in a new process, imports included, with no compiled code on disk."""

import json
import os
import subprocess
import sys

import jax
import numpy as np

import regrax as rx
from benchmarks.harness import Contest, Job, Peer, regression_data
from benchmarks.jobs.inside_jit import by_cholesky

FRAME = """
import json, numpy as np, pandas as pd
rng = np.random.default_rng(0)
frame = pd.DataFrame(rng.normal(size=(600, 5)), columns=["y", "a", "b", "c", "d"])
frame["region"] = rng.choice(["north", "east", "south", "west"], 600)
frame["state"] = rng.integers(0, 30, 600)
frame["income"] = np.exp(rng.normal(size=600))
terms = ["a", "b", "np.log(income)", "C(region)", "c:d", "I(a**2)"]
formulas = ["y ~ " + " + ".join(terms[: j + 1]) for j in range(6)]
found = []
"""
OUR_FITS = """
import regrax as rx
for j, formula in enumerate(formulas):
    some = frame[frame.state > j]
    for rows, cov in [(frame, "classical"), (frame, "HC3"), (some, rx.Cluster("state"))]:
        fit = rx.ols(formula, rows, cov=cov)
        str(fit.summary())
        found += [*np.sort(fit.conf_int().ravel()), *fit.predict(rows[:5])]
"""
THEIR_FITS = """
import statsmodels.formula.api as smf
for j, formula in enumerate(formulas):
    some = frame[frame.state > j]
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": some.state}}
    for rows, cov in [(frame, {}), (frame, {"cov_type": "HC3"}), (some, clustered)]:
        fit = smf.ols(formula, rows).fit(use_t=True, **cov)
        str(fit.summary())
        found += [*np.sort(fit.conf_int().to_numpy().ravel()), *fit.predict(rows[:5])]
"""

SAMPLES = """
import json, numpy as np
rng = np.random.default_rng(0)
shapes = [(600, 1), (600, 2), (571, 2), (534, 3), (500, 4), (588, 4)]
samples = [(rng.normal(size=shape), rng.normal(size=shape[0])) for shape in shapes]
found = []
"""
OUR_BOOTSTRAPS = """
import regrax as rx
for X, y in samples:
    found += [*np.diff(rx.bootstrap(X, y, key=0).conf_int())[:, 0]]
"""
THEIR_BOOTSTRAPS = """
from scipy import stats
for X, y in samples:
    design = np.c_[np.ones(len(y)), X]
    def coef(rows, axis):
        A = design.take(rows, axis=0)
        return np.linalg.solve(A.mT @ A, A.mT @ y.take(rows)[..., None])[..., 0].T
    low, high = stats.bootstrap((np.arange(len(y)),), coef, batch=100, rng=0).confidence_interval
    found += [*(high - low)]
"""


def in_new_process(*parts):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": ""}
    # An installed package has its bytecode cached.
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-c", "".join([*parts, "print(json.dumps(found))"])]
    return lambda: (np.array(json.loads(subprocess.check_output(command, env=environment))),)


def fits():
    peer = Peer("statsmodels", lambda: in_new_process(FRAME, THEIR_FITS), 1)
    return Contest("600 rows, 6 formulas, 3 covariances", in_new_process(FRAME, OUR_FITS), [peer])


def bootstraps():
    """Each side gives its default interval from 9,999 resamples, so the widths agree roughly."""
    peer = Peer("scipy", lambda: in_new_process(SAMPLES, THEIR_BOOTSTRAPS), 1)
    ours = in_new_process(SAMPLES, OUR_BOOTSTRAPS)
    return Contest("500 to 600 rows, 1 to 4 columns", ours, [peer], rtol=0.07)


def compiling(gradient, n=1000, k=8):
    """Tracing, compiling and running once, in float32. Each call has a new number of rows."""
    X, y = (x.astype(np.float32) for x in regression_data(n + 1000, k))

    def first_call(t):
        lengths = iter(range(n, len(y)))

        def call():
            rows = next(lengths)

            def function(X, y):
                return t(X, y).sum()

            found = jax.jit(jax.grad(function, 1) if gradient else t)(X[:rows], y[:rows])
            return (np.asarray(found)[:9],)

        return call

    peer = Peer("a Cholesky fit in JAX", lambda: first_call(by_cholesky), 0.25)
    ours = first_call(lambda X, y: rx.ols(X, y).t)
    return Contest(f"n={n:,}, k={k}", ours, [peer], rtol=1e-3, atol=1e-3)


JOBS = [
    Job("first answers, 18 fits with reports", fits),
    Job("first answers, 6 default bootstraps", bootstraps),
    Job("compiling a fit", lambda **sizes: compiling(False, **sizes), [{"k": 1}, {"k": 300}]),
    Job("compiling its gradient", lambda **sizes: compiling(True, **sizes), [{"k": 300}]),
]
