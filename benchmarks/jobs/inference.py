"""Weights, robust errors, tests and diagnostics, each from the raw data, beside statsmodels.

statsmodels has no frequencies or CR2 for least squares, and gets externally studentised
residuals, DFFITS and DFBETAS only by n refits. In the influence job both sides compute only the
measures that are read; in the DFBETAS job regrax computes all of them. The delta method's function
is jitted, which lets regrax keep its compiled gradient.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import regrax as rx
from benchmarks.harness import Contest, Job, Peer, regression_data
from benchmarks.jobs.fits import fereg_fit

LOOPED_MODELS = 50


class Sample(NamedTuple):
    X: Any
    y: Any
    holes: Any
    weights: Any
    firms: Any
    years: Any


def sample(*shape: int, clusters: int, order: str = "C") -> Sample:
    (X, y), rng, n = regression_data(*shape, order=order), np.random.default_rng(1), shape[-2]
    holes = np.where(rng.random(y.shape) < 0.05, np.nan, y)
    firms, years = (rng.permutation(n) % count for count in (clusters, 20))
    return Sample(X, y, holes, rng.uniform(0.5, 2, y.shape), firms, years)


@functools.cache
def sm(module: str) -> Any:
    return importlib.import_module(f"statsmodels.{module}")


def with_ones(X: Any) -> Any:
    return np.column_stack([np.ones(len(X)), X])


def their_fit(X: Any, y: Any, weights: Any = None, missing: str = "none", **options: Any) -> Any:
    linear, known = sm("regression.linear_model"), {"hasconst": True, "missing": missing}
    if weights is None:
        return linear.OLS(y, with_ones(X), **known).fit(**options)
    return linear.WLS(y, with_ones(X), weights, **known).fit(**options)


def ours(fit: Any) -> tuple[Any, ...]:
    return fit.coef, fit.se**2, fit.r2


def theirs(fit: Any) -> tuple[Any, ...]:
    return fit.params, fit.bse**2, fit.rsquared


def robust(cov: Callable[[Sample], Any], name: str, options: Callable[[Sample], Any]) -> Any:
    return (
        lambda s: ours(rx.ols(s.X, s.y, cov=cov(s))),
        lambda s: theirs(their_fit(s.X, s.y, cov_type=name, cov_kwds=options(s))),
    )


def residual_test(name: str, peer: Callable[[Any], Any]) -> Any:
    return (
        lambda s: outcome(getattr(rx.diagnose(s.X, s.y, tests=name), name)),
        lambda s: tuple(peer(their_fit(s.X, s.y))[:2]),
    )


def outcome(test: Any) -> tuple[Any, ...]:
    return (test.statistic, test.p) if isinstance(test, rx.Test) else (test,)


def their_outcome(test: Any) -> tuple[Any, ...]:
    return test.statistic, test.pvalue


def last_two(s: Sample) -> Any:
    return np.eye(s.X.shape[-1] + 1)[-2:]


def our_anova(s: Sample, kind: str) -> tuple[Any, ...]:
    table = rx.ols(s.X, s.y).anova(kind)
    return table.ss, table.p


def their_anova(s: Sample, kind: int) -> tuple[Any, ...]:
    columns = {f"x{j}": column for j, column in enumerate(s.X.T)}
    frame = importlib.import_module("pandas").DataFrame(columns | {"y": s.y})
    model = sm("regression.linear_model").OLS.from_formula("y ~ " + "+".join(columns), frame)
    table = sm("stats.anova").anova_lm(model.fit(), typ=kind)[:-1]
    return table["sum_sq"].to_numpy(), table["PR(>F)"].to_numpy()


def product(coef: Any) -> Any:
    return coef[1:2] * coef[2:3]


jitted_product = jax.jit(product)


def our_delta(s: Sample) -> tuple[Any, ...]:
    derived = rx.ols(s.X, s.y).delta(jitted_product)
    return derived.estimate, derived.se


def their_delta(s: Sample) -> tuple[Any, ...]:
    fit = their_fit(s.X, s.y)
    derived = sm("stats._delta_method").NonlinearDeltaCov(product, fit.params, fit.cov_params())
    return derived.predicted(), np.ravel(derived.se_vectorized())


def our_prediction(s: Sample) -> tuple[Any, ...]:
    points = rx.ols(s.X, s.y).prediction(s.X)
    return points.conf_int(), points.pred_int()


def their_prediction(s: Sample) -> tuple[Any, ...]:
    points = their_fit(s.X, s.y).get_prediction()
    return points.conf_int(), points.conf_int(obs=True)


def our_influence(s: Sample) -> tuple[Any, ...]:
    rows = rx.influence(s.X, s.y, measures=["leverage", "standardized", "press"])
    return rows.leverage, rows.standardized, rows.press


def their_influence(s: Sample) -> tuple[Any, ...]:
    rows = their_fit(s.X, s.y).get_influence()
    return rows.hat_matrix_diag, rows.resid_studentized_internal, rows.ess_press


def our_refits(s: Sample) -> tuple[Any, ...]:
    rows = rx.influence(s.X, s.y)
    return rows.studentized, rows.dffits, rows.dfbetas


def their_refits(s: Sample) -> tuple[Any, ...]:
    rows = their_fit(s.X, s.y).get_influence()
    return rows.resid_studentized_external, rows.dffits[0], rows.dfbetas


def their_vif(s: Sample) -> tuple[Any, ...]:
    vif, design = sm("stats.outliers_influence").variance_inflation_factor, with_ones(s.X)
    return (np.array([vif(design, j) for j in range(1, design.shape[1])]),)


FEATURES: dict[str, Any] = {
    "weights": (
        lambda s: ours(rx.ols(s.X, s.y, weights=s.weights)),
        lambda s: theirs(their_fit(s.X, s.y, s.weights)),
    ),
    "missing rows": (
        lambda s: ours(rx.ols(s.X, s.holes, missing="drop")),
        lambda s: theirs(their_fit(s.X, s.holes, missing="drop")),
    ),
    "HC1": robust(lambda s: "HC1", "HC1", lambda s: None),
    "HC3": robust(lambda s: "HC3", "HC3", lambda s: None),
    "CR1": robust(lambda s: rx.Cluster(s.firms), "cluster", lambda s: {"groups": s.firms}),
    "CR3": robust(
        lambda s: rx.Cluster(s.years, "CR3"), "cluster-crv3", lambda s: {"groups": s.years}
    ),
    "two-way clusters": robust(
        lambda s: rx.Cluster((s.firms, s.years)),
        "cluster",
        lambda s: {"groups": np.column_stack([s.firms, s.years])},
    ),
    "Newey-West": robust(lambda s: rx.NeweyWest(4), "HAC", lambda s: {"maxlags": 4}),
    "Wald test": (
        lambda s: outcome(rx.ols(s.X, s.y).wald_test(last_two(s))),
        lambda s: their_outcome(their_fit(s.X, s.y).f_test(last_two(s))),
    ),
    "nested F test": (
        lambda s: outcome(rx.f_test(rx.ols(s.X[..., :2], s.y), rx.ols(s.X, s.y))),
        lambda s: their_fit(s.X, s.y).compare_f_test(their_fit(s.X[:, :2], s.y))[:2],
    ),
    "sequential ANOVA": (lambda s: our_anova(s, "I"), lambda s: their_anova(s, 1)),
    "type II ANOVA": (lambda s: our_anova(s, "II"), lambda s: their_anova(s, 2)),
    "delta method": (our_delta, their_delta),
    "residuals": (
        lambda s: (rx.ols(s.X, s.y).residuals(s.X, s.y),),
        lambda s: (their_fit(s.X, s.y).resid,),
    ),
    "prediction intervals": (our_prediction, their_prediction),
    "influence": (our_influence, their_influence),
    "VIF": (lambda s: (rx.ols(s.X, s.y).vif[..., 1:],), their_vif),
    "condition number": (
        lambda s: (rx.ols(s.X, s.y).condition_number(),),
        lambda s: (their_fit(s.X, s.y).condition_number,),
    ),
    "Durbin-Watson": residual_test(
        "durbin_watson", lambda fit: [sm("stats.stattools").durbin_watson(fit.resid)]
    ),
    "Breusch-Godfrey": residual_test(
        "breusch_godfrey", lambda fit: sm("stats.diagnostic").acorr_breusch_godfrey(fit, 1)
    ),
    "Breusch-Pagan": residual_test(
        "breusch_pagan",
        lambda fit: sm("stats.diagnostic").het_breuschpagan(fit.resid, fit.model.exog),
    ),
    "White": residual_test(
        "white", lambda fit: sm("stats.diagnostic").het_white(fit.resid, fit.model.exog)
    ),
    "Jarque-Bera": residual_test(
        "jarque_bera", lambda fit: sm("stats.stattools").jarque_bera(fit.resid)
    ),
    "RESET": residual_test(
        "reset", lambda fit: their_outcome(sm("stats.diagnostic").linear_reset(fit, use_f=True))
    ),
}


# For small models only, since statsmodels refits once for each row.
SMALL_FEATURES = FEATURES | {"DFBETAS": (our_refits, their_refits)}


def quietly(call: Callable[[], Any]) -> Callable[[], Any]:
    """Among thousands of small models, a few have a negative two-way variance."""

    def quiet() -> Any:
        with warnings.catch_warnings(action="ignore"):
            return call()

    return quiet


def one_model(feature: str, n: int = 100_000, k: int = 10) -> Contest:
    data, (regrax, peer) = sample(n, k, clusters=1000), FEATURES[feature]
    peers = [Peer("statsmodels", lambda: quietly(lambda: peer(data)))]
    return Contest(f"n={n:,}, k={k}", lambda: regrax(data), peers)


def clustered(n: int = 1_000_000, k: int = 10, order: str = "C") -> Contest:
    X, y = regression_data(n, k, order=order)
    ids = np.random.default_rng(1).integers(0, 1000, n)

    def call() -> tuple[Any, ...]:
        fit = rx.ols(X, y, cov=rx.Cluster(ids))
        return fit.coef, fit.se, fit.r2

    peers = [Peer("fereg", lambda: fereg_fit(X, y, ids), 1.9)]
    return Contest(f"n={n:,}, k={k}" + ", Fortran" * (order == "F"), call, peers)


def many_models(feature: str, models: int = 10_000, n: int = 100, k: int = 5) -> Contest:
    data, (regrax, peer) = sample(models, n, k, clusters=25), SMALL_FEATURES[feature]

    def loop() -> list[Any]:
        each = [Sample(*(x[i] for x in data[:4]), *data[4:]) for i in range(LOOPED_MODELS)]
        return [np.array(values) for values in zip(*map(peer, each), strict=True)]

    peers = [Peer("a loop over statsmodels", lambda: quietly(loop), 30, LOOPED_MODELS / models)]
    return Contest(f"{models:,} of n={n}, k={k}", quietly(lambda: regrax(data)), peers)


JOBS = [
    Job(
        "clustered errors, 1000 clusters",
        clustered,
        [{"n": 100_003}, {"n": 5_000_000}, {"k": 1}, {"n": 200_000, "k": 50}, {"order": "F"}],
    ),
    *(Job(f"inference: {name}", functools.partial(one_model, name)) for name in FEATURES),
    *(
        Job(f"batched inference: {name}", functools.partial(many_models, name))
        for name in SMALL_FEATURES
    ),
]
