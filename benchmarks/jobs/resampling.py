"""Bootstraps, the wild and permutation tests, and simulation.

The two sides draw differently, so they agree only within Monte Carlo error.
"""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import regrax as rx
from benchmarks.harness import Contest, Job, Peer, regression_data
from benchmarks.jobs.fits import INTERFACES, describe, in_float64, through, with_ones

ENDS = (0.025, 0.975)


def normal_equations(design, y):
    return np.linalg.solve(design.mT @ design, design.mT @ y[..., None])[..., 0]


def spread(samples):
    """What each side reports: the standard errors and the widths of percentile intervals."""
    return samples.std(axis=0), np.diff(np.quantile(samples, ENDS, axis=0), axis=0)[0]


def our_bootstrap(X, y, count, interface="numpy", **options):
    def call(X, y):
        boot = rx.bootstrap(X, y, key=0, n_resamples=count, **{"interval": "percentile"} | options)
        bounds = boot.conf_int()
        return boot.se, bounds[:, 1] - bounds[:, 0]

    return through(interface, call, X, y)


def scipy_bootstrap(samples, statistic, count, batch=100):
    """`statistic` maps (batch, size) resamples of each sample to (batch, p) coefficients."""

    def vectorised(*drawn, axis):
        return statistic(*drawn).T

    def call():
        found = stats.bootstrap(
            samples, vectorised, n_resamples=count, batch=batch, method="percentile", rng=0
        )
        return found.standard_error, found.confidence_interval.high - found.confidence_interval.low

    return call


def monte_carlo_contest(size, ours, peers, count):
    fewest = count * min(peer.share for peer in peers)
    return Contest(size, ours, peers, rtol=7 / fewest**0.5)


def pairs(n=1000, k=10, count=10_000, interface="numpy", **options):
    X, y = regression_data(n, k)
    design = with_ones(X)
    # Slow peers make a share of the resamples.
    share = min(1, max(200, int(4e9 / (n * (k + 20) ** 2))) / count) if n * k * count > 2e8 else 1
    few = round(count * share)

    def by_rows(rows):
        return normal_equations(design.take(rows, axis=0), y.take(rows))

    def tuned_numpy():
        rng, joint = np.random.default_rng(0), np.column_stack([design, y])
        left, right = np.triu_indices(k + 2)
        outer, samples = joint[:, left] * joint[:, right], []
        for start in range(0, few, 100):
            size = min(100, few - start)
            cells = rng.integers(0, n, (size, n)) + n * np.arange(size)[:, None]
            counts = np.bincount(cells.ravel(), minlength=size * n).reshape(size, n)
            gram = np.empty((size, k + 2, k + 2))
            gram[:, left, right] = gram[:, right, left] = counts.astype(float) @ outer
            samples.append(np.linalg.solve(gram[:, :-1, :-1], gram[:, :-1, -1:])[..., 0])
        return spread(np.concatenate(samples))

    @jax.jit
    def plain_jax(design, y):
        def one(key):
            rows = jax.random.randint(key, (n,), 0, n)
            return jnp.linalg.lstsq(design[rows], y[rows])[0]

        return jax.lax.map(one, jax.random.split(jax.random.key(0), few), batch_size=100)

    def with_plain_jax():
        call = in_float64(plain_jax, design, y)
        return lambda: spread(np.asarray(call()))

    peers = [
        Peer("scipy", lambda: scipy_bootstrap((np.arange(n),), by_rows, few), 7, share),
        Peer("tuned NumPy", lambda: tuned_numpy, 2, share),
        Peer("plain JAX", with_plain_jax, 10, share),
    ]
    size = f"{describe(n, k, interface=interface)}, {count:,} resamples"
    return monte_carlo_contest(size, our_bootstrap(X, y, count, interface), peers, count)


def hc3(design, y):
    weights = np.linalg.inv(design.mT @ design) @ design.mT
    coef = weights @ y[..., None]
    slack = 1 - np.einsum("...np,...pn->...n", design, weights)
    errors = (y - (design @ coef)[..., 0]) / slack
    return coef[..., 0], np.sqrt((weights**2 @ errors[..., None] ** 2)[..., 0])


def studentized(n=1000, k=10, count=10_000):
    X, y = regression_data(n, k)
    design = with_ones(X)

    def with_scipy():
        estimate, se = hc3(design, y)

        def pivots(rows):
            coef, errors = hc3(design.take(rows, axis=0), y.take(rows))
            return (coef - estimate) / errors * se

        return scipy_bootstrap((np.arange(n),), pivots, count)

    ours = our_bootstrap(X, y, count, interval="studentized")
    size = f"{describe(n, k)}, {count:,} resamples"
    return monte_carlo_contest(size, ours, [Peer("scipy", with_scipy, 8)], count)


def wide(n=2000, k=300, count=99):
    """Both sides give the mean width of their studentized intervals."""
    X, y = regression_data(n, k)
    design = with_ones(X)

    def ours():
        return (np.diff(rx.bootstrap(X, y, key=0, n_resamples=count).conf_int()).mean(),)

    def loop():
        rng, (estimate, se) = np.random.default_rng(0), hc3(design, y)
        refits = (hc3(design[rows], y[rows]) for rows in rng.integers(0, n, (count, n)))
        pivots = [(coef - estimate) / errors * se for coef, errors in refits]
        return (spread(np.array(pivots))[1].mean(),)

    size = f"{describe(n, k)}, {count:,} resamples"
    return Contest(size, ours, [Peer("NumPy loop", lambda: loop, 1)], rtol=0.05)


def other_scheme(name):
    def build(n=1000, k=10, count=10_000):
        X, y = regression_data(n, k)
        design, labels, rng = with_ones(X), np.arange(n) % 50, np.random.default_rng(0)
        inverse = np.linalg.pinv(design)
        coef = inverse @ y
        residuals = y - design @ coef
        members = np.arange(n).reshape(-1, 50).T

        def by_rows(rows):
            return normal_equations(design.take(rows, axis=0), y.take(rows))

        def looped(one):
            return lambda: spread(np.array([one() for _ in range(count)]))

        def bayesian():
            weighted = design.T * rng.standard_exponential(n)
            return np.linalg.solve(weighted @ design, weighted @ y)

        def signs(size):
            return rng.integers(0, 2, size) * 2 - 1

        def by_cluster(drawn):
            return by_rows(members[drawn].reshape(*drawn.shape[:-1], n))

        halves = (np.flatnonzero(labels % 2), np.flatnonzero(labels % 2 == 0))
        scheme, peer, call = {
            "residual": (
                "residual",
                "scipy",
                scipy_bootstrap((residuals,), lambda e: coef + e @ inverse.T, count),
            ),
            "stratified": (
                rx.Pairs(strata=labels % 2),
                "scipy",
                scipy_bootstrap(halves, lambda *rows: by_rows(np.concatenate(rows, -1)), count),
            ),
            "cluster pairs": (
                rx.Pairs(labels),
                "scipy",
                scipy_bootstrap((np.arange(50),), by_cluster, count),
            ),
            "wild": ("wild", "NumPy loop", looped(lambda: coef + inverse @ (signs(n) * residuals))),
            "wild cluster": (
                rx.Wild(labels),
                "NumPy loop",
                looped(lambda: coef + inverse @ (signs(50)[labels] * residuals)),
            ),
            "Bayesian": ("bayesian", "NumPy loop", looped(bayesian)),
        }[name]
        ours, size = (
            our_bootstrap(X, y, count, scheme=scheme),
            f"{describe(n, k)}, {count:,} resamples",
        )
        return monte_carlo_contest(size, ours, [Peer(peer, lambda: call, 8)], count)

    return Job(f"{name} bootstrap", build, [{"n": 100, "k": 1}, {"n": 10_000, "count": 2000}])


def blocks(n=2000, k=5, length=20, count=10_000):
    X, y = regression_data(n, k)

    def with_arch():
        from arch.bootstrap import StationaryBootstrap

        resampler = StationaryBootstrap(length, with_ones(X), y, seed=0)
        return lambda: spread(resampler.apply(normal_equations, count))

    ours = our_bootstrap(X, y, count, scheme=rx.Blocks(length, "stationary"))
    size = f"{describe(n, k)}, length {length}, {count:,} resamples"
    return monte_carlo_contest(size, ours, [Peer("arch", with_arch, 12)], count)


def wild_test(n=20_000, k=10, clusters=50, count=99_999):
    X, y = regression_data(n, k)
    y, labels = (
        y - X[:, 0] * (np.linalg.lstsq(with_ones(X), y)[0][1] - n**-0.5),
        np.arange(n) % clusters,
    )

    def ours():
        return (rx.wild_test(X, y, 1, key=0, clusters=labels, n_resamples=count).p,)

    def with_wildboottest():
        from wildboottest.wildboottest import WildboottestCL

        np.row_stack = np.vstack  # It uses this alias, which NumPy has removed.

        def call():
            test = WildboottestCL(with_ones(X), y, labels, np.eye(k + 1)[1], count, seed=1)
            test.get_scores("11", impose_null=True)
            test.get_weights("rademacher")
            for step in ("numer", "denom", "tboot", "vcov", "tstat", "pvalue"):
                getattr(test, f"get_{step}")()
            return (test.pvalue,)

        return call

    size = f"{describe(n, k)}, {clusters} clusters, {count:,} draws"
    return Contest(size, ours, [Peer("wildboottest", with_wildboottest, 65)], atol=3 / count**0.5)


def permutation(n=100, k=4, outcomes=5000, count=1000):
    rng = np.random.default_rng(0)
    X, Y = rng.normal(size=(n, k)), rng.normal(size=(n, outcomes))
    Y[:, :10] += X[:, :1] * np.linspace(2, 6, 10) / n**0.5

    def ours():
        return (rx.permutation_test(X, Y, 1, key=0, n_resamples=count).p_fwer,)

    def with_nilearn():
        from nilearn.mass_univariate import permuted_ols

        options = {"n_perm": count, "random_state": 0, "verbose": 0}
        return lambda: (10 ** -permuted_ols(X[:, :1], Y, X[:, 1:], **options)["logp_max_t"][0],)

    size = f"{describe(n, k)}, {outcomes:,} outcomes, {count:,} permutations"
    return Contest(size, ours, [Peer("nilearn", with_nilearn, 4.3)], atol=3 / count**0.5)


def in_float64_study(experiment, replicates):
    def call():
        with jax.enable_x64(True):
            return (rx.simulate(experiment, key=0, n_replicates=replicates).mean().value,)

    return call


def nested(replicates=200, n=50, k=3, count=999):
    def experiment(key):
        data_key, key = jax.random.split(key)
        data = jax.random.normal(data_key, (n, k + 1))
        boot = rx.bootstrap(
            data[:, 1:], data[:, 0], key=key, n_resamples=count, interval="percentile"
        )
        return jnp.diff(boot.conf_int())[:, 0]

    def looped():
        rng, widths = np.random.default_rng(0), []
        for _ in range(replicates):
            design, y = with_ones(rng.normal(size=(n, k))), rng.normal(size=n)

            def by_rows(rows, design=design, y=y):
                return normal_equations(design.take(rows, axis=0), y.take(rows))

            widths.append(scipy_bootstrap((np.arange(n),), by_rows, count, None)()[1])
        return (np.mean(widths, axis=0),)

    size = f"{replicates:,} of {describe(n, k)}, {count} resamples"
    peers = [Peer("scipy loop", lambda: looped, 8)]
    return Contest(size, in_float64_study(experiment, replicates), peers, rtol=replicates**-0.5)


def power(replicates=100_000, n=50, k=3):
    def experiment(key):
        data = jax.random.normal(key, (n, k + 1))
        return rx.ols(data[:, 1:], data[:, 0] + 0.3 * data[:, 1]).p[1] < 0.05

    def with_statsmodels():
        from statsmodels.regression.linear_model import OLS

        def call():
            rng, rejections = np.random.default_rng(0), 0
            for _ in range(2000):
                data = rng.normal(size=(n, k + 1))
                model = OLS(data[:, 0] + 0.3 * data[:, 1], with_ones(data[:, 1:]), hasconst=True)
                rejections += model.fit().pvalues[1] < 0.05
            return (rejections / 2000,)

        return call

    peers = [Peer("statsmodels loop", with_statsmodels, 100, 2000 / replicates)]
    size = f"{replicates:,} of {describe(n, k)}"
    return Contest(size, in_float64_study(experiment, replicates), peers, atol=0.04)


SCHEMES = ("residual", "stratified", "cluster pairs", "wild", "wild cluster", "Bayesian")

JOBS = [
    Job(
        "pairs bootstrap, percentile",
        pairs,
        [
            {"count": 1000},
            {"count": 100_000},
            {"n": 100},
            {"n": 10_007},
            {"k": 1},
            {"k": 50},
            {"k": 200, "count": 1000},
            {"n": 20, "k": 1, "count": 999},
            {"n": 200_003, "count": 500},
            *INTERFACES,
        ],
    ),
    Job(
        "pairs bootstrap, studentized", studentized, [{"n": 100, "k": 3}, {"k": 50, "count": 1000}]
    ),
    *map(other_scheme, SCHEMES),
    Job(
        "stationary block bootstrap",
        blocks,
        [{"n": 200, "length": 5}, {"n": 20_011, "length": 50, "count": 2000}],
    ),
    Job(
        "wild cluster test",
        wild_test,
        [{"n": 2000, "count": 9999}, {"n": 200_000}, {"k": 1}, {"k": 50}],
    ),
    Job("wide default bootstrap", wide, [{"k": 50}]),
    Job("max-T permutation", permutation, [{"outcomes": 500}, {"outcomes": 50_021}, {"n": 1000}]),
    Job("bootstrap inside a simulation", nested, [{"replicates": 2000}]),
    Job("power study", power, [{"replicates": 10_000}, {"replicates": 1_000_000}]),
]
