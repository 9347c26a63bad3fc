"""Outcomes, groups, rolling windows, scans, subsets and streams."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import regrax as rx
from benchmarks.harness import Call, Contest, Job, Peer, regression_data


def with_ones(X: Any) -> Any:
    return np.column_stack([np.ones(len(X)), X])


def read(fit: Any) -> tuple[Any, Any, Any]:
    return fit.coef, fit.se, fit.r2


def contest(
    size: str, via: str, fit: Callable[..., Any], arrays: tuple[Any, ...], *peers: Peer
) -> Contest:
    """`fit(*arrays)` by way of NumPy, "JAX arrays", "jit" or "JAX float32". Peers use float64."""
    if via == "NumPy":
        return Contest(size, lambda: fit(*arrays), list(peers), rtol=1e-6)
    wide = via != "JAX float32"
    compiled = jax.jit(fit) if via == "jit" else fit
    with jax.enable_x64(wide):
        on_device = jax.device_put(arrays)

    def call() -> Any:
        with jax.enable_x64(wide):
            return tuple(map(np.asarray, compiled(*on_device)))

    return Contest(f"{size}, {via}", call, list(peers), *((1e-6, 1e-10) if wide else (1e-3, 1e-4)))


def from_normal_equations(gram: Any, cross: Any, square: Any) -> tuple[Any, Any, Any]:
    """Batched, with the intercept first."""
    inverse, n = np.linalg.inv(gram), gram[:, 0, 0]
    coef = np.einsum("mij,mj->mi", inverse, cross)
    residual = square - np.einsum("mi,mi->m", coef, cross)
    variance = np.einsum("mii->mi", inverse) * (residual / (n - gram.shape[1]))[:, None]
    return coef, np.sqrt(variance), 1 - residual / (square - cross[:, 0] ** 2 / n)


def outcome_data(n: int, k: int, m: int, order: str, correlation: float = 0) -> tuple[Any, Any]:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, k))
    X[:, 1:2] = correlation * X[:, :1] + (1 - correlation**2) ** 0.5 * X[:, 1:2]
    return X, np.asarray(X @ rng.normal(size=(k, m)) + rng.normal(size=(n, m)), order=order)  # type: ignore[call-overload]


def outcomes(
    n: int = 1000,
    k: int = 10,
    m: int = 20_000,
    order: str = "C",
    via: str = "NumPy",
    correlation: float = 0,
) -> Contest:
    X, Y = outcome_data(n, k, m, order, correlation)

    def nilearn() -> Call:
        from nilearn.glm import OLSModel

        def call() -> Any:
            fit = OLSModel(with_ones(X)).fit(Y)
            se = np.sqrt(np.outer(fit.dispersion, np.diag(fit.cov)))
            # Its own r_square takes two more passes over Y.
            total = np.einsum("nm,nm->m", Y, Y) - Y.sum(axis=0) ** 2 / n
            return fit.theta.T, se, 1 - fit.dispersion * (n - k - 1) / total

        return call

    size = f"n={n:,}, k={k}, {m:,} outcomes" + ", Fortran order" * (order == "F")
    size += f", two columns correlated {correlation}" * (correlation > 0)
    return contest(
        size, via, lambda *data: read(rx.ols_outcomes(*data)), (X, Y), Peer("nilearn", nilearn, 3)
    )


def gaps(
    n: int = 1000, k: int = 10, m: int = 20_000, order: str = "C", via: str = "NumPy"
) -> Contest:
    X, Y = outcome_data(n, k, m, order)
    Y[np.random.default_rng(1).random(Y.shape) < 0.05] = np.nan

    def tuned() -> Any:
        A, (i, j) = with_ones(X), np.triu_indices(k + 1)
        pairs, parts = A[:, i] * A[:, j], []
        for start in range(0, m, 500):
            chunk = Y[:, start : start + 500]
            known = chunk == chunk
            filled = np.where(known, chunk, 0)
            gram = np.empty((chunk.shape[1], k + 1, k + 1))
            gram[:, i, j] = gram[:, j, i] = known.astype(float).T @ pairs
            square = np.einsum("nm,nm->m", filled, filled)
            parts.append(from_normal_equations(gram, filled.T @ A, square))
        return tuple(map(np.concatenate, zip(*parts, strict=True)))

    return contest(
        f"n={n:,}, k={k}, {m:,} outcomes, 5% missing" + ", Fortran order" * (order == "F"),
        via,
        lambda *data: read(rx.ols_outcomes(*data, missing="drop")),
        (X, Y),
        Peer("tuned NumPy", lambda: tuned),
    )


def groups(
    n: int = 2_000_000, k: int = 5, count: int = 20_000, giant: int = 0, via: str = "NumPy"
) -> Contest:
    X, y = regression_data(n, k)
    rng = np.random.default_rng(1)
    shares = rng.uniform(0.2, 1.8, count)
    labels = rng.choice(count, n, p=shares / shares.sum())
    labels[:giant] = 0
    labels[n - count * (k + 3) :] = np.arange(count * (k + 3)) % count
    labels = rng.permutation(labels)

    def polars_ds() -> Call:
        import polars as pl
        import polars_ds

        names = [f"x{j}" for j in range(k)]
        frame = pl.DataFrame({"g": labels, "y": y} | dict(zip(names, X.T, strict=True)))
        sizes = np.bincount(labels)
        report = polars_ds.lin_reg_report(*names, target="y", add_bias=True).alias("report")

        def call() -> Any:
            table = frame.group_by("g").agg(report).sort("g").explode("report").unnest("report")
            coef, se, r2 = (
                table[x].to_numpy().reshape(count, -1) for x in ("beta", "std_err", "r2")
            )
            # Its total sum of squares is n times the variance with n - 1 in the denominator.
            r2 = 1 - (1 - r2[:, 0]) * sizes / (sizes - 1)
            return np.roll(coef, 1, axis=1), np.roll(se, 1, axis=1), r2

        return call

    size = f"{n:,} rows, k={k}, {count:,} groups" + f", one of {giant:,}" * (giant > 0)
    peer = Peer("polars-ds", polars_ds, 12)
    return contest(size, via, lambda *data: read(rx.ols_groups(*data, labels)), (X, y), peer)


def rolling(
    n: int = 100_000,
    k: int = 5,
    window: int = 250,
    cov: str = "classical",
    via: str = "NumPy",
    share: float = 1,
) -> Contest:
    """The peer fits the first `share` of the whole windows."""
    X, y = regression_data(n, k)
    rows = window - 1 + round(share * (n - window + 1))

    def statsmodels() -> Call:
        from statsmodels.regression.rolling import RollingOLS

        def call() -> Any:
            with warnings.catch_warnings(action="ignore"):
                model = RollingOLS(y[:rows], with_ones(X[:rows]), window, missing="skip")
                fit = model.fit(cov_type=cov.replace("classical", "nonrobust"))
                return fit.params, fit.bse, fit.rsquared

        return call

    return contest(
        f"n={n:,}, k={k}, window {window:,}" + f", {cov}" * (cov != "classical"),
        via,
        lambda *data: read(rx.ols_rolling(*data, window, cov=cov)),
        (X, y),
        Peer("statsmodels", statsmodels, 50, share),
    )


def rolling_coefficients(n: int = 100_000, k: int = 5, window: int = 250) -> Contest:
    """regrax computes every statistic here too; the peers give the coefficients alone."""
    X, y = regression_data(n, k)
    names = [f"x{j}" for j in range(k)]

    def frame() -> Any:
        import polars as pl

        return pl.DataFrame({"y": y} | dict(zip(names, X.T, strict=True)))

    def polars_ols() -> Call:
        import polars as pl
        import polars_ols

        options = polars_ols.RollingKwargs(window_size=window, min_periods=window)
        expression = polars_ols.compute_rolling_least_squares(
            pl.col("y"), *names, add_intercept=True, mode="coefficients", rolling_kwargs=options
        )
        data = frame()
        return lambda: (
            np.roll(data.select(expression).to_series().struct.unnest().to_numpy(), 1, axis=1)[
                window - 1 :
            ],
        )

    return Contest(
        f"n={n:,}, k={k}, window {window:,}",
        lambda: (rx.ols_rolling(X, y, window).coef[window - 1 :],),
        [Peer("polars-ols, coefficients only", polars_ols, 0)],
    )


def scan(
    n: int = 1000, k: int = 10, m: int = 100_000, order: str = "C", via: str = "NumPy"
) -> Contest:
    covariates, y = regression_data(n, k)
    genotypes = np.random.default_rng(1).integers(0, 3, (n, m), np.int8)
    genotypes = np.asarray(genotypes, order=order)  # type: ignore[call-overload]

    def ours(*data: Any) -> Any:
        found = rx.ols_scan(*data)
        return found.coef, found.se, found.partial_r2

    def tuned() -> Any:
        basis = np.linalg.qr(with_ones(covariates))[0]
        residual = y - basis @ (basis.T @ y)
        directions = np.vstack([basis.T, residual])
        cross, square = np.empty((k + 2, m)), np.empty(m)
        for start in range(0, m, 512):
            chunk = genotypes[:, start : start + 512].astype(float)
            cross[:, start : start + 512] = directions @ chunk
            square[start : start + 512] = np.einsum("nm,nm->m", chunk, chunk)
        square -= np.einsum("km,km->m", cross[:-1], cross[:-1])
        coef, total = cross[-1] / square, residual @ residual
        explained = coef * cross[-1]
        return coef, np.sqrt((total - explained) / (n - k - 2) / square), explained / total

    size = f"n={n:,}, {k} covariates, {m:,} int8 candidates" + ", Fortran order" * (order == "F")
    return contest(size, via, ours, (genotypes, y, covariates), Peer("tuned NumPy", lambda: tuned))


def subsets(
    n: int = 1000, k: int = 20, m: int = 0, density: float = 0.5, via: str = "NumPy"
) -> Contest:
    """All subsets, or m random ones that have each column with probability `density`."""
    X, y = regression_data(n, k)
    if m:
        masks = np.random.default_rng(1).random((m, k)) < density
    else:
        masks = (np.arange(1 << k)[:, None] >> np.arange(k) & 1).astype(bool)

    def tuned() -> Any:
        A = with_ones(X)
        gram, cross = A.T @ A, A.T @ y
        coef, se = np.full((2, len(masks), k + 1), np.nan)
        r2, sizes = np.empty(len(masks)), masks.sum(axis=1)
        for size in np.flatnonzero(np.bincount(sizes)):
            alike = np.flatnonzero(sizes == size)
            for chosen in np.array_split(alike, -(-len(alike) // 2000)):
                terms = np.zeros((len(chosen), size + 1), np.intp)
                terms[:, 1:] = masks[chosen].nonzero()[1].reshape(len(chosen), size) + 1
                own = gram[terms[:, :, None], terms[:, None, :]]
                cells = chosen[:, None], terms
                coef[cells], se[cells], r2[chosen] = from_normal_equations(own, cross[terms], y @ y)
        return coef, se, r2

    return contest(
        f"n={n:,}, {'' if m else 'all '}{len(masks):,} subsets of {k} columns",
        via,
        lambda *data: read(rx.ols_subsets(*data, masks)),
        (X, y),
        Peer("tuned NumPy", lambda: tuned),
    )


def stream(n: int = 2_000_000, k: int = 20, chunk: int = 50_000, via: str = "NumPy") -> Contest:
    X, y = regression_data(n, k)
    chunks = tuple((X[i : i + chunk], y[i : i + chunk]) for i in range(0, n, chunk))

    def finish(gram: Any) -> Any:
        found = from_normal_equations(gram[None, :-1, :-1], gram[None, -1, :-1], gram[-1, -1])
        return tuple(part[0] for part in found)

    def by_qr() -> Any:
        triangle = np.zeros((0, k + 2))
        for X, y in chunks:
            for start in range(0, len(y), 2000):
                rows = np.column_stack([with_ones(X[start:][:2000]), y[start:][:2000]])
                triangle = np.linalg.qr(np.vstack([triangle, rows]), "r")
        return finish(triangle.T @ triangle)

    def tuned() -> Any:
        gram = np.zeros((k + 2, k + 2))
        for X, y in chunks:
            sides = np.stack([np.ones(len(y)), y])
            gram[1:-1, 1:-1] += X.T @ X
            gram[:: k + 1, 1:-1] += sides @ X
            gram[:: k + 1, :: k + 1] += sides @ sides.T
        gram[1:-1, 0] = gram[0, 1:-1]
        return finish(gram)

    return contest(
        f"n={n:,}, k={k}, chunks of {chunk:,}",
        via,
        lambda *chunks: read(rx.ols_stream(chunks)),
        chunks,
        Peer("updated QR in NumPy", lambda: by_qr),
        Peer("tuned NumPy", lambda: tuned),
    )


JOBS = [
    Job(
        "many outcomes",
        outcomes,
        [
            {"n": 100, "k": 3, "m": 200},
            {"n": 300, "m": 200_000},
            {"n": 200_003, "k": 1, "m": 50},
            {"k": 200, "m": 5000},
            {"n": 997, "m": 1999, "correlation": 0.9999},
            {"via": "jit"},
            {"via": "JAX float32"},
        ],
    ),
    Job(
        "outcomes with gaps",
        gaps,
        [{"n": 50, "k": 1, "m": 200_000}, {"k": 50, "m": 1000}, {"m": 1999, "order": "F"}],
    ),
    Job(
        "ragged groups",
        groups,
        [
            {"n": 1000, "k": 1, "count": 20},
            {"n": 100_000, "k": 50, "count": 200},
            {"count": 5000, "giant": 1_000_000},
            {"n": 200_000, "count": 2000, "via": "jit"},
        ],
    ),
    Job(
        "rolling windows",
        rolling,
        [
            {"n": 200, "k": 1, "window": 20},
            {"n": 1_000_000, "share": 0.005},
            {"window": 25_000, "share": 0.1},
            {"n": 3001, "k": 50},
            {"n": 20_000, "cov": "HC0", "share": 0.25},
            {"n": 12_000, "window": 2500, "cov": "HC0", "share": 0.25},
        ],
    ),
    Job("coefficients of rolling fits", rolling_coefficients),
    Job(
        "scan of candidates",
        scan,
        [
            {"n": 100, "k": 1, "m": 200},
            {"n": 20_011, "m": 20_000, "order": "F"},
            {"k": 200, "m": 10_000},
            {"order": "F"},
            {"via": "jit"},
        ],
    ),
    Job(
        "column subsets",
        subsets,
        [{"k": 10}, {"n": 1_000_000, "k": 16}, {"k": 200, "m": 2000, "density": 0.05}],
    ),
    Job("stream", stream, [{"n": 1_000_000, "k": 5, "chunk": 1000}, {"n": 50_000, "k": 200}]),
]
