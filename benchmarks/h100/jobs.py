"""Every call, at a size that is worth a card. Data are float64 and on the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import regrax as rx

MILLION = 1_000_000


class Budget(NamedTuple):
    milliseconds: float
    launches: int
    waits: int


class Job(NamedTuple):
    name: str
    function: Callable[..., Any]
    shapes: list[jax.ShapeDtypeStruct]
    budget: Budget | None = None


def array(*shape, dtype=np.float64):
    return jax.ShapeDtypeStruct(shape, dtype)


def data(*shape):
    return [array(*shape), array(*shape[:-1])]


def labelled(n, k):
    return [*data(n, k), array(n, dtype=np.int32)]


def read(fit):
    return fit.coef, fit.se, fit.r2


def fitted(call, *args, **options):
    return lambda X, y: read(call(X, y, *args, **options))


def clustered(kind, count):
    return lambda X, y, ids: read(rx.ols(X, y, cov=rx.Cluster(ids, kind, count)))


def bootstrapped(count, **options):
    return lambda X, y: rx.bootstrap(X, y, key=0, n_resamples=count, **options).conf_int()


def tails(X, y):
    fit = rx.ols(X, y)
    return fit.p, fit.conf_int()


def simulated(seed):
    def experiment(key):
        drawing, resampling = jax.random.split(key)
        rows = jax.random.normal(drawing, (50, 4))
        options = {"key": resampling, "n_resamples": 999, "interval": "percentile"}
        return rx.bootstrap(rows[:, 1:], rows[:, 0], **options).conf_int()

    return rx.simulate(experiment, key=seed, n_replicates=10_000).values


def methods(X, y):
    fit = rx.ols(X, y)
    tests = fit.wald_test("x1").p, fit.anova("II").p, fit.delta(lambda b: b[1] / b[2]).se
    return tests, fit.vif, fit.condition_number(), fit.prediction(X).pred_int()


def wild_interval(X, y):
    test = rx.wild_test(X, y, 1, key=0, clusters=np.arange(len(y)) % 50, n_resamples=999_999)
    return test.p, test.conf_int()


_SAMPLE, _IDS = data(10_000, 10), np.arange(10_000) % 100
_GROUPS = np.random.default_rng(0).integers(0, 20_000, 2 * MILLION)
_SCHEMES = {
    "residual resamples": "residual",
    "wild resamples": "wild",
    "Bayesian resamples": "bayesian",
    "resamples within strata": rx.Pairs(strata=_IDS),
    "resamples of 100 clusters": rx.Pairs(_IDS),
    "wild resamples of 100 clusters": rx.Wild(_IDS),
    "resamples of circular blocks": rx.Blocks(),
    "resamples of stationary blocks": rx.Blocks(kind="stationary"),
}

JOBS = [
    Job("one fit, n=1,000, k=10", fitted(rx.ols), data(1000, 10), Budget(0.1, 25, 1)),
    Job("its p-values and intervals", tails, data(1000, 10), Budget(0.3, 80, 1)),
    Job("its tests, VIFs and predictions", methods, data(1000, 10)),
    Job("its gradient, HC3", jax.grad(lambda X, y: rx.ols(X, y, cov="HC3").p[1]), data(1000, 10)),
    Job(
        "1,000,000 stacked fits, n=100, k=5",
        fitted(rx.ols),
        data(MILLION, 100, 5),
        Budget(10, 300, 10),
    ),
    Job(
        "1,000,000 outcomes, n=1,000, k=10",
        fitted(rx.ols_outcomes),
        [array(1000, 10), array(1000, MILLION)],
        Budget(8, 300, 10),
    ),
    Job("one fit, n=100,000,000, k=20", fitted(rx.ols), data(10**8, 20), Budget(14, 300, 10)),
    Job("HC3, n=10,000,000, k=10", fitted(rx.ols, cov="HC3"), data(10**7, 10)),
    Job("Newey-West, likewise", fitted(rx.ols, cov=rx.NeweyWest()), data(10**7, 10)),
    Job("CR1, likewise, 1,000 clusters", clustered("CR1", 1000), labelled(10**7, 10)),
    Job("CR2, likewise, 1,000 clusters", clustered("CR2", 1000), labelled(10**7, 10)),
    Job(
        "two absorbed factors of 100,000 and 10 levels, likewise",
        lambda X, y, ids: read(rx.ols(X, y, absorb=(ids // 10, ids % 10), n_levels=(100_000, 10))),
        labelled(10**7, 10),
    ),
    Job("influence, likewise", lambda X, y: rx.influence(X, y).cooks_d, data(10**7, 10)),
    Job("residual tests, likewise", rx.diagnose, data(10**7, 10)),
    Job(
        "1,000,000 windows of 250, k=5",
        fitted(rx.ols_rolling, 250),
        data(MILLION, 5),
        Budget(8, 300, 10),
    ),
    Job("the same, HC3", fitted(rx.ols_rolling, 250, cov="HC3"), data(MILLION, 5)),
    Job(
        "1,000,000 expanding windows",
        fitted(rx.ols_rolling, None),
        data(MILLION, 5),
        Budget(8, 300, 10),
    ),
    Job("20,000 groups, n=2,000,000, k=5", fitted(rx.ols_groups, _GROUPS), data(2 * MILLION, 5)),
    Job(
        "scan of 1,000,000 int8 candidates, n=5,000, k=10",
        lambda candidates, X, y: rx.ols_scan(candidates, y, X).t,
        [array(5000, MILLION, dtype=np.int8), *data(5000, 10)],
    ),
    Job("all subsets of k=20", lambda X, y: rx.ols_subsets(X, y, "all").bic, data(10_000, 20)),
    Job(
        "1,000,000 pairs resamples, n=10,000, k=10, normal interval",
        bootstrapped(MILLION, interval="normal"),
        _SAMPLE,
        Budget(250, 3000, 10),
    ),
    Job("the same, by default", bootstrapped(MILLION), _SAMPLE, Budget(500, 6000, 10)),
    Job("the same, BCa", bootstrapped(MILLION, interval="bca"), _SAMPLE),
    *(Job(f"1,000,000 {x}", bootstrapped(MILLION, scheme=_SCHEMES[x]), _SAMPLE) for x in _SCHEMES),
    Job("jackknife, n=1,000,000, k=10", lambda X, y: rx.jackknife(X, y).se, data(MILLION, 10)),
    Job("wild test and interval, 50 clusters, 999,999 draws", wild_interval, data(20_000, 10)),
    Job(
        "10,000 permutations of 100,000 outcomes, n=100, k=4",
        lambda X, Y: rx.permutation_test(X, Y, 1, key=0, n_resamples=10_000).p_fwer,
        [array(100, 4), array(100, 100_000)],
    ),
    Job(
        "10,000 replicates of 999 resamples, n=50, k=3",
        simulated,
        [array(dtype=np.uint32)],
        Budget(35, 1000, 20),
    ),
]
