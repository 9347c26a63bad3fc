"""Warm calls inside a user's `jit`, in float32, beside the same fit written by hand."""

import jax
import jax.numpy as jnp
import numpy as np

import regrax as rx
from benchmarks.harness import Contest, Job, Peer, regression_data


def by_cholesky(X, y, robust=False):
    """The t statistics, with no checks."""
    design = jnp.column_stack([jnp.ones_like(y), X])
    n, p = design.shape
    factor = jax.scipy.linalg.cho_factor(design.T @ design)
    coef = jax.scipy.linalg.cho_solve(factor, design.T @ y)
    residuals = y - design @ coef
    inverse = jax.scipy.linalg.cho_solve(factor, jnp.eye(p))
    variances = residuals @ residuals / (n - p) * jnp.diagonal(inverse)
    if robust:
        pulls = design @ inverse
        scaled = residuals / (1 - (pulls * design).sum(axis=1))
        variances = scaled**2 @ pulls**2
    return coef / jnp.sqrt(variances)


def by_hand(X, y, robust=False):
    """t, and p by JAX's incomplete beta function."""
    t = by_cholesky(X, y, robust)
    df = len(y) - len(t)
    return t, jax.scipy.special.betainc(df / 2, 0.5, df / (df + t * t))


def by_regrax(X, y, robust=False):
    fit = rx.ols(X, y, cov="HC3" if robust else "classical")
    return fit.t, fit.p


def contest(size, program, data, target, **tolerances):
    data = [jnp.asarray(x, np.float32) for x in data]

    def prepared(fit):
        compiled = jax.jit(lambda *data: program(fit, *data))
        return lambda: (compiled(*data),)

    peer = Peer("a Cholesky fit in JAX", lambda: prepared(by_hand), target)
    return Contest(size, prepared(by_regrax), [peer], **tolerances)


def scanned(steps=1000, n=100, k=4):
    def program(fit, X, y):
        return jax.lax.map(lambda step: fit(*step)[1], (X, y))

    data = regression_data(steps, n, k, noise=5)
    return contest(f"{steps:,} steps, n={n:,}, k={k}", program, data, 1 / 2, rtol=1e-2, atol=5e-3)


def correlated(n=50_000, k=8, correlation=0.99):
    """The hand-written fit keeps about two digits here."""
    X, _ = regression_data(n, k + 2)
    shared, noise = X[:, -2:-1], X[:, -1]
    X = correlation**0.5 * shared + (1 - correlation) ** 0.5 * X[:, :k]
    size, data = f"n={n:,}, k={k}, r={correlation}", (X, 1 + X.sum(axis=1) + noise)
    return contest(size, lambda fit, X, y: fit(X, y)[0], data, 1 / 3, rtol=0.1)


def training(n=2000, k=8):
    """The gradient, in a layer that makes the predictors, of a loss that reads t and p."""

    def program(fit, layer, inputs, y):
        def loss(layer):
            t, p = fit(jnp.tanh(inputs @ layer), y, robust=True)
            return (t[1:] ** 2).mean() + p[1:].mean()

        return jax.grad(loss)(layer)

    inputs, y = regression_data(n, 2 * k, noise=40)
    layer = np.random.default_rng(1).normal(size=(2 * k, k)) / (2 * k) ** 0.5
    return contest(f"n={n:,}, k={k}", program, (layer, inputs, y), 1 / 1.5, rtol=0.05, atol=0.02)


JOBS = [
    Job("inside jit, a scan that reads p", scanned, [{"k": 1}, {"n": 1000, "k": 20}]),
    Job("inside jit, correlated columns", correlated, [{"correlation": 0.999}, {"n": 500_000}]),
    Job("inside jit, a training step through HC3", training, [{"n": 20_000}]),
    Job("inside jit, a wide training step", lambda: training(k=128)),
]
