"""Absorbed effects in a panel of workers, from a frame, with errors clustered by worker."""

import numpy as np
import pandas as pd

import regrax as rx
from benchmarks.harness import Contest, Job, Peer

YEARS = 10


def wage_panel(workers, firms, k, m, moving):
    """5% of the rows are absent. With `moving`, that share go to a nearby firm each year."""
    rng = np.random.default_rng(0)
    firm = rng.integers(0, firms, (workers, YEARS))
    if moving:
        steps = rng.integers(1, 31, firm.shape) * rng.choice([-1, 1], firm.shape)
        firm = (firm[:, :1] + (steps * (rng.random(firm.shape) < moving)).cumsum(axis=1)) % firms
    kept = rng.random(firm.shape) > 0.05
    (worker, year), firm = np.nonzero(kept), firm[kept]
    effects = sum(rng.normal(size=x.max() + 1)[x] for x in (worker, year, firm))[:, None]
    X = rng.normal(size=(len(firm), k)) + effects / 2
    Y = X @ rng.normal(size=(k, m)) + effects + rng.normal(size=(len(firm), m))
    names = [f"x{j}" for j in range(k)], [f"y{j}" for j in range(m)]
    frame = pd.DataFrame(np.c_[X, Y], columns=names[0] + names[1])
    return frame.assign(worker=worker, year=year, firm=firm), *names


def absorbed(factors, target, workers=100_000, k=5, m=1, moving=0):
    frame, predictors, responses = wage_panel(workers, workers // 25, k, m, moving)
    formula = f"{' + '.join(responses)} ~ {' + '.join(predictors)} | {factors}"

    def ours():
        fit = (rx.ols if m == 1 else rx.ols_outcomes)(formula, frame, cov=rx.Cluster("worker"))
        return fit.coef.reshape(m, k), fit.se.reshape(m, k)

    def fereg():
        import fereg

        def call():
            fit = fereg.feols(formula, frame, {"CRV1": "worker"}, lean=True, copy_data=False)
            fits = [fit] if m == 1 else fit.to_list()
            return np.array([x.coef() for x in fits]), np.array([x.se() for x in fits])

        return call

    size = f"{workers:,} workers, k={k}" + f", {m} outcomes" * (m > 1)
    return Contest(size, ours, [Peer("fereg", fereg, target)], rtol=1e-5, atol=1e-7)


def job(name, factors, target, variants, **fixed):
    return Job(
        f"absorbed {name}", lambda **sizes: absorbed(factors, target, **fixed | sizes), variants
    )


_SMALLER, _THREE = {"workers": 9_700}, "worker + year + firm"
JOBS = [
    job(
        "workers and years", "worker + year", 2, [_SMALLER, {"k": 1}, {"workers": 20_000, "k": 50}]
    ),
    job("firms too, at random", _THREE, 2, [_SMALLER]),
    job("firms too, few movers", _THREE, 1, [_SMALLER], moving=0.1),
    job("effects of many outcomes", "worker + year", 8, [{"m": 20}], workers=10_000, m=200),
]
