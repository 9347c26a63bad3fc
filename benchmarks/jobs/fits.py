"""One small fit, one tall fit, and stacked fits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import regrax as rx
from benchmarks.harness import Contest, Job, Peer, regression_data


def with_ones(X):
    return np.concatenate([np.ones((*X.shape[:-1], 1)), X], axis=-1)


def through(interface, call, *arrays):
    """`call` on NumPy arrays, on JAX arrays of either precision, or inside `jit`."""
    if interface == "numpy":
        return lambda: call(*arrays)
    if interface == "float32":
        return functools.partial(call, *(jnp.asarray(array, np.float32) for array in arrays))
    return in_float64(jax.jit(call) if interface == "jit" else call, *arrays)


def tolerances(interface):
    return {"rtol": 1e-3, "atol": 1e-4} if interface == "float32" else {"rtol": 1e-6}


def ours(X, y, interface="numpy"):
    def call(X, y):
        fit = rx.ols(X, y)
        return fit.coef, fit.se, fit.r2

    return through(interface, call, X, y)


def in_float64(function, *arrays):
    with jax.enable_x64(True):
        arrays = [jnp.asarray(array) for array in arrays]

    def call():
        with jax.enable_x64(True):
            return function(*arrays)

    return call


def describe(n, k, **others):
    shown = {name: v for name, v in others.items() if v not in (1, "C", "numpy", "classical")}
    return ", ".join([f"n={n:,}", f"k={k}", *(f"{name}={v}" for name, v in shown.items())])


def polars_ds_report(X, y):
    import polars as pl
    import polars_ds as pds

    n, k = X.shape[-2:]
    names = [f"x{j}" for j in range(k)]
    frame = pl.DataFrame(dict(zip(names, X.reshape(-1, k).T, strict=True)) | {"y": y.ravel()})
    frame = frame.with_columns(model=np.arange(y.size) // n)
    report = pds.lin_reg_report(*names, target="y", add_bias=True).alias("report")

    def call():
        if X.ndim == 2:
            table = frame.select(report)
        else:
            table = frame.group_by("model", maintain_order=True).agg(report).explode("report")
        table = table.unnest("report")
        coef, se, r2 = (
            table[c].to_numpy().reshape(*y.shape[:-1], -1) for c in ("beta", "std_err", "r2")
        )
        # Its R² takes the total sum of squares to be n times the sample variance.
        return np.roll(coef, 1, -1), np.roll(se, 1, -1), 1 - (1 - r2[..., 0]) * n / (n - 1)

    return call


def fereg_fit(X, y, clusters=None):
    import fereg
    import pandas as pd

    frame = pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])])
    formula, frame = "y ~ " + " + ".join(frame.columns), frame.assign(y=y, cluster=clusters)
    options = {"vcov": "iid" if clusters is None else {"CRV1": "cluster"}}

    def call():
        fit = fereg.feols(formula, frame, lean=True, copy_data=False, **options)
        return fit.coef().to_numpy(), fit.se().to_numpy(), fit._r2

    return call


def from_normal_equations(xp, design, y, solve):
    coef, inverse = solve(design, y)
    residuals = y - (design @ coef[..., None])[..., 0]
    ss = xp.einsum("...n,...n->...", residuals, residuals)
    n, p = design.shape[-2:]
    se = xp.sqrt(xp.einsum("...ii->...i", inverse) * ss[..., None] / (n - p))
    return coef, se, 1 - ss / (n * y.var(axis=-1))


def tuned_numpy(X, y):
    def solve(design, y):
        inverse = np.linalg.inv(design.mT @ design)
        return (inverse @ (design.mT @ y[..., None]))[..., 0], inverse

    return lambda: from_normal_equations(np, with_ones(X), y, solve)


def plain_jax(X, y):
    def solve(design, y):
        return jnp.linalg.lstsq(design, y)[0], jnp.linalg.inv(design.T @ design)

    @jax.jit
    @jax.vmap
    def fit(X, y):
        return from_normal_equations(jnp, jnp.column_stack([jnp.ones_like(y), X]), y, solve)

    def call():
        with jax.enable_x64(True):
            return jax.device_get(fit(X, y))

    return call


def stacked(models=20_000, n=100, k=5, noise=1, order="C", interface="numpy"):
    X, y = regression_data(models, n, k, noise=noise, order=order)
    # The slower peers fit only some of a large batch.
    few = min(models, 20_000, max(1, int(2e9 / (n * (k + 20) ** 2))))
    peers = [
        Peer("polars-ds", lambda: polars_ds_report(X[:few], y[:few]), 35, few / models),
        Peer("tuned NumPy", lambda: tuned_numpy(X, y), 2),
        Peer("plain JAX", lambda: plain_jax(X[:few], y[:few]), 10, few / models),
    ]
    size = f"{models:,} of {describe(n, k, noise=noise, order=order, interface=interface)}"
    return Contest(size, ours(X, y, interface), peers, **tolerances(interface))


def tall(n=2_000_000, k=20, noise=1, order="C", interface="numpy"):
    X, y = regression_data(n, k, noise=noise, order=order)
    size = describe(n, k, noise=noise, order=order, interface=interface)
    peers = [Peer("fereg", lambda: fereg_fit(X, y), 3)]
    return Contest(size, ours(X, y, interface), peers, **tolerances(interface))


def small(n=100, k=4, cov="classical", condition=1, interface="numpy"):
    X, y = regression_data(n, k)
    X += (condition - 1) * X[:, :1]

    def call(X, y):
        fit = rx.ols(X, y, cov=cov)
        return fit.coef, fit.se, fit.r2, fit.p

    def statsmodels():
        from statsmodels.regression.linear_model import OLS

        kind = "nonrobust" if cov == "classical" else cov

        def call():
            fit = OLS(y, with_ones(X), hasconst=True).fit(cov_type=kind, use_t=True)
            return fit.params, fit.bse, fit.rsquared, fit.pvalues

        return call

    size = describe(n, k, cov=cov, condition=condition, interface=interface)
    peers = [Peer("statsmodels", statsmodels, 0.33)]
    return Contest(size, through(interface, call, X, y), peers, **tolerances(interface))


INTERFACES = [{"interface": name} for name in ("jax", "jit", "float32")]
OTHER_INPUTS = [{"order": "F"}, {"noise": 0.001}, *INTERFACES]

JOBS = [
    Job(
        "one small fit",
        small,
        [
            {"n": 20},
            {"n": 1000},
            {"k": 1},
            {"k": 50},
            {"n": 1000, "k": 200},
            {"n": 2000, "k": 500},
            {"cov": "HC3"},
            {"condition": 100},
            *INTERFACES,
        ],
    ),
    Job(
        "one tall fit",
        tall,
        [
            {"n": 20_011},
            {"n": 200_000},
            {"n": 10_000_000},
            {"k": 1},
            {"n": 999_983, "k": 50},
            {"n": 100_003, "k": 200},
            {"n": 50_021, "k": 500},
            *OTHER_INPUTS,
        ],
    ),
    Job(
        "stacked fits",
        stacked,
        [
            {"models": 10},
            {"models": 2000},
            {"models": 200_000},
            {"models": 1_000_000, "n": 20, "k": 2},
            {"models": 19_997, "n": 97, "k": 1},
            {"models": 997, "n": 300, "k": 50},
            {"models": 53, "n": 1000, "k": 200},
            *OTHER_INPUTS,
        ],
    ),
]
