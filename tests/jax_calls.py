"""Every call as a function of X, (24, 2), and y, (24,), for tests of how JAX can run them."""

import jax
import numpy as np

import regrax as rx

IDS = np.arange(24) % 4
RESAMPLING = {"key": 0, "n_resamples": 20}


def bootstrapped(**options):
    return lambda X, y: rx.bootstrap(X, y, **RESAMPLING, **options).conf_int()


def inference(X, y):
    fit = rx.ols(X, y, weights=y * y, cov=rx.Cluster(IDS, "CR2"), missing="drop")
    derived = fit.delta(lambda b: b[1] / b[2])
    return fit, fit.cov, fit.vif, fit.prediction(X), fit.wald_test("x1"), fit.anova("II"), derived


def tails(X, y):
    fit = rx.ols(X, y)
    return fit.p, fit.log_p, fit.f_p, fit.conf_int(), fit.f_critical(), rx.diagnose(X, y).white.p


def simulated(X, y):
    return rx.simulate(
        lambda key: rx.ols(X, jax.random.permutation(key, y)).t, key=0, n_replicates=3
    )


KERNELS = {
    "gradient": jax.grad(lambda X, y: rx.ols(X, y, cov=rx.NeweyWest(2)).t[1]),
    "inference": inference,
    "tails": tails,
    "diagnostics": lambda X, y: (rx.influence(X, y), rx.diagnose(X, y)),
    "outcomes": lambda X, y: rx.ols_outcomes(y, X),
    "absorbed": lambda X, y: rx.ols(X, y, absorb=(IDS, np.arange(24) // 5), cov="HC1"),
    "groups": lambda X, y: rx.ols_groups(X, y, IDS).coef,
    "rolling": lambda X, y: rx.ols_rolling(X, y, 8),
    "scan": lambda X, y: rx.ols_scan(X, y, y * y),
    "subsets": lambda X, y: rx.ols_subsets(X, y, np.eye(2, dtype=bool)),
    "pairs": bootstrapped(),
    "bca": bootstrapped(scheme=rx.Pairs(IDS), interval="bca"),
    "blocks": bootstrapped(scheme=rx.Blocks(kind="stationary")),
    "residual": bootstrapped(scheme="residual"),
    "wild": bootstrapped(scheme=rx.Wild(IDS)),
    "wild test": lambda X, y: rx.wild_test(X, y, 1, clusters=IDS, **RESAMPLING).conf_int(),
    "permutation": lambda X, y: rx.permutation_test(X, y, 1, **RESAMPLING),
    "simulate": simulated,
}
