"""Faults of 0.1.0, each with its right value, through every entry point that could share it."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from samples import clusters, flagged, regression

import regrax as rx
from regrax import Status


def correlated(n, distinct, noise=1.0, seed=0):
    """Two columns with a condition number of about 2 / distinct."""
    rng = np.random.default_rng(seed)
    first, own, errors = rng.normal(size=(3, n))
    X = np.c_[first, first + distinct * own]
    return X, 1 + X @ [1, 2] + noise * errors


def exact_coef(X, y):
    with mpmath.workdps(60):
        A = mpmath.matrix(np.c_[np.ones(len(y)), X].tolist())
        coef = mpmath.lu_solve(A.T * A, A.T * mpmath.matrix(y.tolist()))
        return np.array(coef.tolist(), float)[:, 0]


def in_chunks(X, y, size=200):
    return rx.ols_stream((X[i : i + size], y[i : i + size]) for i in range(0, len(y), size))


# Each gives the fit of all the rows and columns.
WHOLE = {
    "ols": rx.ols,
    "outcomes": lambda X, y: rx.ols_outcomes(X, y[:, None])[0],
    "groups": lambda X, y: rx.ols_groups(X, y, np.zeros(len(y), int))[0],
    "window": lambda X, y: rx.ols_rolling(X, y, len(y))[-1],
    "expanding": lambda X, y: rx.ols_rolling(X, y, None)[-1],
    "subsets": lambda X, y: rx.ols_subsets(X, y, np.ones((1, X.shape[1]), bool))[0],
    "stream": in_chunks,
}


@pytest.mark.parametrize("window", [None, 600, 700])
@pytest.mark.parametrize("kind", ["single", "weighted", "batch"])
def test_windows_from_the_first_row_count_each_row_once(window, kind):
    X, y = correlated(600, 0.014)
    weights = np.random.default_rng(1).uniform(0.5, 2, 600) if kind == "weighted" else None
    response = np.stack([-y, y]) if kind == "batch" else y
    fits = rx.ols_rolling(X, response, window, min_nobs=500, weights=weights)
    fits = fits[1] if kind == "batch" else fits
    assert_array_equal(fits.nobs, np.arange(1, 601))
    for n in range(584, 601):
        expected = reference.fit(X[:n], y[:n], weights=None if weights is None else weights[:n])
        reference.assert_matches(fits[n - 1], expected, names=["coef", "se", "ss_residual"])


@pytest.mark.parametrize("column", ["normal", "two values"])
def test_long_expanding_windows_in_float32_have_the_digits_of_ols(column):
    # Little noise calls for more than sums, and repeated values round the same way every time.
    n, rng = 125_000, np.random.default_rng(0)
    x = rng.normal(size=n) if column == "normal" else 1.1 * rng.integers(0, 2, n)
    x = x.astype(np.float32)
    y = (1 + 2 * x + 0.3 * rng.normal(size=n)).astype(np.float32)
    fits = rx.ols_rolling(jnp.asarray(x), jnp.asarray(y), None, min_nobs=100)
    for end in (n // 2, n):
        expected, fit = reference.least_squares(x[:end], y[:end]), fits[end - 1]
        assert (fit.nobs, fit.status) == (end, Status.OK)
        # The manual's limit for one pass in float32.
        assert_allclose(fit.coef, expected.coef, 3e-5)
        assert_allclose(fit.se, np.sqrt(expected.variance), 3e-5)


@pytest.mark.parametrize("call", ["subsets", "stream", "window", "expanding", "rolling"])
def test_condition_1e8_gives_six_digits_or_a_status(call):
    def last_window(X, y):
        return rx.ols_rolling(np.r_[X[:50], X], np.r_[y[:50], y], len(y))[-1]

    fit_whole = WHOLE.get(call, last_window)
    ordinary = correlated(608, 0.1)
    assert fit_whole(*ordinary).status == Status.OK
    for noise in (1e-6, 1, 100):
        X, y = correlated(608, 2e-8, 0)
        # Residuals that leave the coefficients near 1, so that errors of ε κ² |e| show.
        errors = np.random.default_rng(1).normal(size=608)
        y = y + noise * reference.least_squares(X, errors).e
        with flagged():
            fit = fit_whole(X, y)
        if fit.status != Status.INACCURATE:
            assert fit.status == Status.OK
            assert_allclose(fit.coef, exact_coef(X, y), 1e-6)


def years():
    """The squares are exact in float32."""
    year = np.repeat(np.arange(1990.0, 2021), 2)
    noise = np.random.default_rng(0).normal(size=len(year))
    y = 3 + 0.5 * (year - 2005) + 0.1 * (year - 2005) ** 2 + noise
    return np.c_[year, year**2].astype(np.float32), y.astype(np.float32)


@pytest.mark.parametrize("call", ["ols", "jit", "outcomes", "groups", "window", "scan"])
def test_float32_year_and_its_square_have_their_digits_and_no_flag(call):
    X, y = years()
    others = {"jit": jax.jit(rx.ols), "scan": lambda X, y: rx.ols_scan(X[:, 1:], y, X[:, :1])}
    with flagged():
        fit = (WHOLE | others)[call](jnp.asarray(X), jnp.asarray(y))
    assert fit.coef.dtype == np.float32
    assert_allclose(fit.coef, exact_coef(X, y)[-len(fit.coef) :], 1e-6)
    assert fit.status == Status.OK


def test_whites_test_without_an_intercept_keeps_the_square_of_an_offset_column():
    rng = np.random.default_rng(0)
    X = np.c_[1000 + rng.normal(size=40), np.arange(40) >= 10]
    y = X @ [1, 2] + rng.normal(size=40)
    # With the constant, centred columns and their products span the same space.
    x, dummy = X[:, 0] - 1000, X[:, 1]
    squares = reference.fit(X, y, intercept=False).e ** 2
    expected = reference.fit(np.c_[x, dummy, x * x, x * dummy], squares)
    white = rx.diagnose(X, y, intercept=False, tests="white").white
    assert white.df == 4
    assert_allclose(white.statistic, 40 * expected.r2, 1e-6)


def aligned(values):
    """A copy at a multiple of 64 bytes, which JAX's CPU client reads in place."""
    space = np.empty(values.nbytes + 64, np.uint8)
    start = -space.ctypes.data % 64
    copy = space[start : start + values.nbytes].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@jax.jit
def late(values, matrix):
    """The same values, but only after a long computation, so that what uses them has to queue."""
    product = jax.lax.fori_loop(0, 8, lambda _, x: jnp.tanh(x @ matrix), matrix)
    return jax.tree.map(lambda x: jnp.where(product[0, 0] < 2, x, jnp.zeros_like(x)), values)


N = 4096
GROUPS = np.arange(N) % 4
RESAMPLED = {"key": 0, "n_resamples": 19}
# The argument that is NumPy, and a call with it as `a` beside JAX's X, y and fit.
MIXED = {
    "residuals y": ("y", lambda a, X, y, fit: fit.residuals(X, a)),
    "residuals X": ("X", lambda a, X, y, fit: fit.residuals(a, y)),
    "predict": ("X", lambda a, X, y, fit: fit.predict(a)),
    "prediction": ("X", lambda a, X, y, fit: fit.prediction(a).se),
    "prediction weights": ("w", lambda a, X, y, fit: fit.prediction(X, weights=a).pred_int()),
    "wald_test R": ("R", lambda a, X, y, fit: fit.wald_test(a).statistic),
    "wald_test values": ("v", lambda a, X, y, fit: fit.wald_test(np.eye(3)[1:], a).statistic),
    "ols X": ("X", lambda a, X, y, fit: rx.ols(a, y).coef),
    "ols y": ("y", lambda a, X, y, fit: rx.ols(X, a).coef),
    "ols weights": ("w", lambda a, X, y, fit: rx.ols(X, y, weights=a).coef),
    "ols frequencies": ("f", lambda a, X, y, fit: rx.ols(X, y, frequencies=a).coef),
    "ols clusters": ("f", lambda a, X, y, fit: rx.ols(X, y, cov=rx.Cluster(a)).se),
    "outcomes": ("X", lambda a, X, y, fit: rx.ols_outcomes(X[:, 0] * y, a).coef),
    "groups": ("y", lambda a, X, y, fit: rx.ols_groups(X, a, GROUPS).coef),
    "rolling": ("y", lambda a, X, y, fit: rx.ols_rolling(X, a, 50).coef),
    "scan": ("X", lambda a, X, y, fit: rx.ols_scan(a, y).coef),
    "subsets": ("y", lambda a, X, y, fit: rx.ols_subsets(X, a, "all").coef),
    "stream": ("y", lambda a, X, y, fit: rx.ols_stream([(X, a)]).coef),
    "influence": ("y", lambda a, X, y, fit: rx.influence(X, a, measures="residuals").residuals),
    "diagnose": ("y", lambda a, X, y, fit: rx.diagnose(X, a).durbin_watson),
    "bootstrap": ("y", lambda a, X, y, fit: rx.bootstrap(X, a, **RESAMPLED).samples),
    "jackknife": ("y", lambda a, X, y, fit: rx.jackknife(X, a).se),
    "wild_test": ("y", lambda a, X, y, fit: rx.wild_test(X, a, 1, **RESAMPLED).t),
    "permutation_test": ("y", lambda a, X, y, fit: rx.permutation_test(X, a, 1, **RESAMPLED).t),
}


@pytest.mark.parametrize("name", MIXED)
def test_a_numpy_argument_may_be_overwritten_once_the_call_returns(name):
    (which, call), (X, y) = MIXED[name], regression(0, N, 2)
    values = {"X": X, "y": y, "w": 1 + y**2, "f": 1 + GROUPS, "R": np.eye(3)[1:], "v": np.ones(2)}
    values = values[which].astype(np.int32 if which == "f" else np.float32)
    X, y, matrix = jnp.asarray(X), jnp.asarray(y), jnp.eye(512)
    others = X, y, rx.ols(X, y)
    expected = np.array(call(aligned(values), *others))
    for _ in range(3):
        argument = aligned(values)
        found = call(argument, *late(others, matrix))
        argument[...] = 7
        assert isinstance(found, jax.Array)
        assert_array_equal(found, expected)


A, B = clusters(0), clusters(1)
TAKES_LABELS = {
    "ols": lambda X, y, ids: rx.ols(X, y, cov=rx.Cluster(ids)),
    "outcomes": lambda X, y, ids: rx.ols_outcomes(X, y[:, None], cov=rx.Cluster(ids)),
    "bootstrap": lambda X, y, ids: rx.bootstrap(X, y, cov=rx.Cluster(ids), **RESAMPLED),
    "Pairs": lambda X, y, ids: rx.bootstrap(X, y, scheme=rx.Pairs(ids), **RESAMPLED),
    "Wild": lambda X, y, ids: rx.bootstrap(X, y, scheme=rx.Wild(ids), **RESAMPLED),
    "jackknife": lambda X, y, ids: rx.jackknife(X, y, clusters=ids),
    "wild_test": lambda X, y, ids: rx.wild_test(X, y, 1, clusters=ids, **RESAMPLED),
}
NESTED = {
    "five lists": (A.tolist(), B.tolist(), *[(A % 3).tolist()] * 3),
    "list of arrays": [A, B],
    "list of lists": [A.tolist(), B.tolist()],
}


@pytest.mark.parametrize("ids", NESTED)
@pytest.mark.parametrize("call", TAKES_LABELS)
def test_a_sequence_of_label_sequences_is_not_taken_for_a_batch(call, ids):
    with pytest.raises(ValueError, match=r"tuple|two|four"):
        TAKES_LABELS[call](*regression(0), NESTED[ids])


def test_a_tuple_of_three_lists_is_three_ways():
    ways = (A, B, A % 3)
    as_lists = rx.ols(*regression(0), cov=rx.Cluster(tuple(x.tolist() for x in ways)))
    assert_allclose(as_lists.se, rx.ols(*regression(0), cov=rx.Cluster(ways)).se)


def test_flat_labels_two_ways_and_an_array_of_labels_keep_their_meanings():
    X, y = regression(0)
    first, second, both = (reference.fit(X, y, cov=rx.Cluster(x)).se for x in (A, B, (A, B)))
    cases = [(A.tolist(), first), (tuple(A.tolist()), first), (np.stack([A, B]), [first, second])]
    for ids, expected in [*cases, ((A.tolist(), B.tolist()), both)]:
        assert_allclose(rx.ols(X, y, cov=rx.Cluster(ids)).se, expected, 1e-9)


@pytest.mark.parametrize("scheme", [rx.Pairs, rx.Wild])
@pytest.mark.parametrize("traced", ["both", "scheme", "cov"])
def test_traced_clusters_of_scheme_and_cov_must_be_one_partition(scheme, traced):
    X, y = map(jnp.asarray, regression(0))

    @jax.jit
    def status(labels):
        a = {"both": jnp.asarray(A), "scheme": A, "cov": labels}[traced]
        options = {"cov": rx.Cluster(a, n_clusters=8)}
        options["scheme"] = scheme(A if traced == "cov" else labels, n_clusters=8)
        return rx.bootstrap(X, y, **options, **RESAMPLED).status

    for same in (A, 6 - A):
        assert status(same) == Status.OK
    finer = np.where(np.arange(len(A)) == 0, 7, A)
    for other in (B, A // 2, finer):
        assert status(other) & Status.BAD_WEIGHTS


STORED = {
    "jax bfloat16": functools.partial(jnp.asarray, dtype=jnp.bfloat16),
    "jax float16": functools.partial(jnp.asarray, dtype=jnp.float16),
    "numpy bfloat16": functools.partial(np.asarray, dtype=jnp.bfloat16),
    "numpy float16": functools.partial(np.asarray, dtype=np.float16),
    "numpy float32": functools.partial(np.asarray, dtype=np.float32),
}


@pytest.mark.parametrize(
    ("call", "stored"),
    [("ols", stored) for stored in STORED]
    + [
        (call, stored)
        for call in ("outcomes", "groups", "window", "subsets", "stream", "scan")
        for stored in ("jax bfloat16", "numpy float32")
    ],
)
def test_a_sum_rounded_in_its_own_type_is_aliased(call, stored):
    store, (X, y) = STORED[stored], regression(0, 60)
    ordinary = np.asarray(store(X)).astype(float)
    summed = np.c_[ordinary[:, :2], ordinary[:, 0] + ordinary[:, 1]]
    assert (np.asarray(store(summed)).astype(float) != summed).any()
    fit_whole = WHOLE.get(call, lambda X, y: rx.ols_scan(X[:, 2:], y, X[:, :2]))
    assert fit_whole(store(ordinary), store(y)).status == Status.OK
    with flagged():
        fit = fit_whole(store(summed), store(y))
    assert fit.status == Status.ALIASED
    assert np.isnan(fit.coef[-1])
    expected = reference.fit(ordinary[:, :2], np.asarray(store(y)).astype(float))
    assert_allclose(fit.ss_residual, expected.ss_residual, 1e-4)


FORKING = """
import os, signal, sys, warnings
import numpy as np, regrax as rx

warnings.simplefilter("ignore")
rng = np.random.default_rng(0)
X, y = rng.normal(size=(200, 2)), rng.normal(size=200)
rx.ols(X, y), rx.bootstrap(X[:50], y[:50], key=0, n_resamples=19)
calls = {
    "bootstrap": lambda: rx.bootstrap(X, y, key=0, scheme="wild").se,
    "jackknife": lambda: rx.jackknife(X, y).se,
    "permutation_test": lambda: rx.permutation_test(X, y, 1, key=0).p,
    "rolling": lambda: rx.ols_rolling(X, y, 20, cov="HC3").se,
}
children = []
for name, call in calls.items():
    children.append(os.fork())
    if not children[-1]:
        # A child that hangs ends itself.
        signal.alarm(20)
        try:
            call()
            outcome = "returned"
        except Exception as error:
            outcome = type(error).__name__ + " spawn" * ("spawn" in str(error))
        os.write(1, f"{name}: {outcome}\\n".encode())
        os._exit(0)
for child in children:
    os.waitpid(child, 0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_is_told_to_use_spawn():
    done = subprocess.run(
        [sys.executable, "-c", FORKING], capture_output=True, text=True, timeout=180, check=True
    )
    names = ["bootstrap", "jackknife", "permutation_test", "rolling"]
    assert sorted(done.stdout.splitlines()) == [f"{name}: RuntimeError spawn" for name in names]
