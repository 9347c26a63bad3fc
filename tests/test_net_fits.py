"""Every fitting call against the reference, model by model, over the problems of one strategy."""

import itertools

import numpy as np
import pytest
import reference
from hypothesis import assume
from problems import assert_within, at, net, read

import regrax as rx
from regrax import Status

OF_SCAN = ("coef", "se", "t", "nobs", "df_resid", "ss_residual", "sigma", "status")
OF_FIT = (*OF_SCAN, "rank", "r2")
# The reference forms n x n matrices for the others.
BY_ROW = ("classical", "classical", "classical", "HC1", "HC3")


def check_each(problem, found, models):
    assert found["coef"].dtype == problem.structure.dtype
    assert len(found["coef"]) == len(models)
    for i, model in enumerate(models):
        model.check(at(found, i), where=i)


def ols(s, X, y, **weighting):
    return read(rx.ols(X, y, **weighting, **s.options()), OF_FIT)


@net(count=4, examples=40)
def test_one_model(problem):
    data = problem.data()
    problem.model(**data).check(problem.run(ols, data))


@net(count=1, n=(1025, 4099), k=(2, 9), cov=BY_ROW)
def test_one_long_model(problem):
    data = problem.data()
    problem.model(**data).check(problem.run(ols, data))


@net(count=1)
def test_stacked_models(problem):
    data = problem.data(problem.structure.m)
    models = [problem.model(**at(data, i)) for i in range(problem.structure.m)]
    check_each(problem, problem.run(ols, data), models)


@net(count=1)
def test_models_on_one_X(problem):
    data = problem.data(problem.structure.m, shared=True)
    models = [problem.model(**data | {"y": y}) for y in data["y"]]
    check_each(problem, problem.run(ols, data), models)


def outcomes(s, X, y, **weighting):
    weighting = {name: x.T for name, x in weighting.items()}
    return read(rx.ols_outcomes(X, y.T, **weighting, **s.options()), OF_FIT)


@net(own_weights=(False, False, True))
def test_outcomes(problem):
    s = problem.structure
    data = problem.data(s.m, shared=True)
    own = {name: x for name, x in data.items() if name != "X"}
    if s.own_weights:
        own = problem.data(s.m) | {"y": data["y"]}
        del own["X"]
    each = {name: np.broadcast_to(x, (s.m, s.n)) for name, x in own.items()}
    models = [problem.model(data["X"], **at(each, i)) for i in range(s.m)]
    check_each(problem, problem.run(outcomes, data | own), models)


def group_labels(s):
    """Groups of 1, 2 and k + 2 rows, and m ragged ones."""
    labels = s.labels(s.m, 2) + 3
    tiny = np.random.default_rng(s.number).permutation(s.n)[: s.k + 5]
    labels[tiny] = np.repeat([0, 1, 2], [1, 2, s.k + 2])
    return 7 - 3 * labels


def groups(s, X, y, **weighting):
    return read(rx.ols_groups(X, y, group_labels(s), **weighting, **s.options()), OF_FIT)


@net(n=(47, 65, 129, 300), m=(1, 3, 7))
def test_groups(problem):
    s, data = problem.structure, problem.data()
    members = group_labels(s) == np.unique(group_labels(s))[:, None]
    models = [problem.model(**at(data, rows), cov=s.covariance(rows)) for rows in members]
    check_each(problem, problem.run(groups, data), models)


def rolling(s, X, y, **weighting):
    fit = rx.ols_rolling(X, y, s.window, min_nobs=s.min_nobs, **weighting, **s.options())
    return read(fit, OF_FIT)


def check_windows(problem):
    s, data = problem.structure, problem.data()
    found, cov = problem.run(rolling, data), s.covariance()
    assert found["coef"].shape == (s.n, s.k + s.intercept)
    for end in range(s.n):
        rows = slice(max(end + 1 - (s.window or s.n), 0), end + 1)
        own = s.covariance(rows) if isinstance(cov, rx.Cluster) else cov
        model, window = problem.model(**at(data, rows), cov=own), at(found, end)
        if s.min_nobs:
            fitted = model.nobs >= s.min_nobs
        else:
            fitted = end + 1 >= s.window if s.window else model.nobs > len(model.coef)
        if fitted:
            model.check(window, where=end)
        else:
            assert (window["nobs"], window["status"]) == (model.nobs, Status.NO_RESIDUAL_DF), end
            assert np.isnan(window["coef"]).all(), end


@net(examples=15, n=(33, 47, 65), window=(7, 15, 16, 17, 33, None), min_nobs=(None, None, 7))
def test_short_windows(problem):
    check_windows(problem)


LONG = {"k": (2, 3), "batch_size": (None, 37, 100), "min_nobs": (None, 400)}


@net(count=1, examples=8, n=(531, 600), window=(513, 520, 528), cov=BY_ROW, **LONG)
def test_long_windows(problem):
    check_windows(problem)


@net(count=1, examples=8, n=(531, 600), window=(None,), cov=("classical",), **LONG)
def test_expanding_windows(problem):
    check_windows(problem)


def scan(s, X, y, candidates, **weighting):
    return read(rx.ols_scan(candidates, y, X, **weighting, **s.options()), OF_SCAN)


@net()
def test_scan(problem):
    s, data, rng = problem.structure, problem.data(), np.random.default_rng([problem.seed, 1])
    first, fresh = np.nan_to_num(data["X"][:, 0]), rng.normal(size=(s.m, s.n))
    kinds = [
        fresh + problem.offset,
        first + problem.distinct * first.std() * fresh,
        rng.integers(0, 3, fresh.shape),
        np.broadcast_to(2 * first, fresh.shape),
        np.nan_to_num(data["y"]) + 0.1 * np.nanstd(data["y"]) * fresh,
    ]
    candidates = np.array([kinds[(i + problem.seed) % 5][i] for i in range(s.m)], s.dtype)
    for column in candidates[::2]:
        column[problem.holes(rng) & s.gaps] = np.nan
    found = problem.run(scan, data | {"candidates": candidates.T})
    assert found["coef"].shape == (s.m,)
    for i, column in enumerate(candidates):
        problem.model(**data | {"X": np.c_[data["X"], column]}).check(at(found, i), -1, i)


def subset_masks(s):
    every = np.array(list(itertools.product([False, True], repeat=s.k)))[1:]
    return np.random.default_rng(s.number).choice(every, s.m)


def subsets(s, X, y, **weighting):
    masks = "all" if s.every else subset_masks(s)
    return read(rx.ols_subsets(X, y, masks, **weighting, **s.options()), (*OF_FIT, "masks"))


@net(k=(2, 3, 5), every=(False, True))
def test_subsets(problem):
    s, data = problem.structure, problem.data()
    found = problem.run(subsets, data)
    masks = found.pop("masks")
    assert len(np.unique(masks, axis=0)) >= 2**s.k - 1 if s.every else len(masks) == s.m
    y = np.where(np.isnan(data["X"]).any(axis=1), np.nan, data["y"])
    for i, mask in enumerate(masks if s.every else subset_masks(s)):
        one, inside = at(found, i), np.r_[np.ones(int(s.intercept), bool), mask]
        assert np.isnan(one["coef"][~inside]).all()
        one |= {name: one[name][inside] for name in ("coef", "se", "t")}
        problem.model(**data | {"X": data["X"][:, mask], "y": y}).check(one, where=i)


def stream(s, X, y, **weighting):
    # Among them a single row and an empty chunk.
    cuts = itertools.pairwise([0, *np.cumsum(np.roll([1, s.n // 3, 0, s.n // 3], s.number)), s.n])
    chunks = ((X[a:b], y[a:b], at(weighting, slice(a, b))) for a, b in cuts)
    return read(rx.ols_stream(chunks, **s.options("batch_size")), OF_FIT)


@net(n=(17, 65, 1025), cov=("classical",))
def test_stream(problem):
    data = problem.data()
    problem.model(**data).check(problem.run(stream, data))


def influence(s, X, y, **weighting):
    names = ("fitted", "residuals", "leverage", "standardized", "studentized", "cooks_d", "dffits")
    return read(rx.influence(X, y, **weighting, **s.options("cov")), (*names, "dfbetas", "press"))


@net(n=(17, 33, 47), m=(1, 3), cov=("classical",))
def test_influence(problem):
    s = problem.structure
    data = problem.data(s.m)
    results = problem.run(influence, data)
    for i in range(s.m):
        model, found = problem.model(**at(data, i)), at(results, i)
        assert np.isnan(np.delete(found["cooks_d"], model.rows)).all()
        if not model.determined:
            continue
        found = {name: x[model.rows] if x.ndim else x for name, x in found.items()}
        root_w, h = np.sqrt(model.w), model.leverage
        assert_within(found["fitted"] * root_w, model.b - model.e, model.move, "fitted")
        assert_within(found["residuals"] * root_w, model.e, model.move, "residuals")
        assert_within(found["leverage"], h, 2 * model.reach_error, "leverage")
        if model.length <= 100 * model.move or model.slack < 0.01 or model.df_resid < 2:
            continue
        # The rest are products of powers of e / |e|, h, 1 - h, and the share of |e|² that is
        # left without the row. Each is off by `error` at most. The refits use a pseudoinverse,
        # whose residuals are off by ε κ size.
        error = model.length_error + np.finfo(float).eps * model.nobs * model.kappa * model.size
        error = 2 * (error / model.length + model.reach_error)
        left = np.maximum(1 - model.e**2 / (1 - h) / model.ss_residual, 1e-9)
        fit = reference.fit(**at(data, i), intercept=s.intercept)
        with np.errstate(invalid="ignore"):
            expected, root_df = reference.influence(fit), np.sqrt(model.df_resid)
        # The refits give 0 / 0 for a row of zeros, which moves nothing.
        expected.dffits[~model.A.any(axis=1)] = 0
        bounds = {
            "standardized": error * root_df / (1 - h),
            "studentized": 2 * error * root_df / ((1 - h) * left) ** 1.5,
            "dffits": 3 * error * root_df / ((1 - h) * left) ** 2,
            "dfbetas": (3 * error * root_df / ((1 - h) * left) ** 2)[:, None],
            "cooks_d": 3 * error * model.df_resid / model.rank / (1 - h) ** 2,
            "press": 2 * error * model.ss_residual / model.slack**3,
        }
        for name, bound in bounds.items():
            assert_within(found[name], getattr(expected, name), bound, name)


def diagnose(s, X, y, **weighting):
    found = rx.diagnose(X, y, lags=2, **weighting, **s.options("cov"))
    tests = ["breusch_pagan", "white", "jarque_bera", "reset"]
    tests += ["breusch_godfrey"] * (not s.frequencies)
    names = ["skewness", "kurtosis"] + ["durbin_watson"] * (not s.frequencies)
    return read(found, names) | {name: getattr(found, name).statistic for name in tests}


@net(n=(33, 47, 65, 129), k=(1, 2, 3), cov=("classical",))
def test_diagnose(problem):
    data = problem.data()
    model, found = problem.model(**data), problem.run(diagnose, data)
    if not model.determined or model.length <= 100 * model.move:
        return
    # Each statistic is a function of the unit vector e, which is off by a length of `error`.
    n, e, error = model.nobs, model.e / model.length, 2 * model.length_error / model.length
    z, top = e - e.mean(), abs(e).max() + abs(e.mean())
    z, shift, top = (x / np.linalg.norm(z) for x in (z, 2 * error, top))
    skewness, kurtosis = n**0.5 * np.sum(z**3), n * np.sum(z**4)
    d3, d4 = 3 * n**0.5 * top * shift, 4 * n * top**2 * shift
    assert_within(found["skewness"], skewness, d3, "skewness")
    assert_within(found["kurtosis"], kurtosis, d4, "kurtosis")
    normality = n / 6 * (skewness**2 + (kurtosis - 3) ** 2 / 4)
    bound = n / 3 * ((abs(skewness) + d3) * d3 + (abs(kurtosis - 3) + d4) * d4 / 4)
    assert_within(found["jarque_bera"], normality, bound, "jarque_bera")

    def unexplained(columns, target, target_error, column_error=0):
        """The share of an auxiliary regression, and its bound."""
        aux = problem.model(columns, target, target_error, intercept=False)
        total, tilt = np.linalg.norm(target), (column_error + aux.u) * aux.kappa
        bound = 4 * (aux.length_error / total + column_error * aux.kappa)
        return aux, aux.ss_residual / total**2, bound if tilt < 0.01 and aux.df_resid else np.inf

    Z, squares = np.c_[np.ones(n), model.design], e**2 - 1 / n
    left, right = np.triu_indices(Z.shape[1])
    designs = {"breusch_pagan": Z}
    # Products square the condition number, and with it the doubt about their rank.
    if model.u * model.kappa**2 < 0.01:
        designs["white"] = Z[:, left] * Z[:, right]
    for name, columns in designs.items():
        aux, share, bound = unexplained(columns, squares, 2 * abs(e).max() * error)
        assert_within(found[name], n * (1 - share) if aux.rank > 1 else np.nan, n * bound, name)

    fitted = (model.b - model.e) / np.sqrt(model.w)
    powers = fitted[:, None] ** [2, 3] * np.sqrt(model.w)[:, None]
    # With weights, an error in the fitted values can gather in the lightest row.
    power_error = 3 * model.move / np.sqrt(model.w.min()) / max(abs(fitted).max(), model.move)
    aux, share, bound = unexplained(np.c_[model.A, powers], e, error, power_error)
    if aux.rank == model.rank + 2 and share > 2 * bound:
        factor = aux.df_resid / 2
        bound = 2 * factor * bound / share**2
        assert_within(found["reset"], factor * (1 / share - 1), bound, "reset")

    if not problem.structure.frequencies:
        placed = np.full(problem.structure.n + 2, np.nan)
        placed[model.rows + 2] = e
        steps = np.diff(placed)[~np.isnan(np.diff(placed))]
        factor = (n - 1) / len(steps)
        assert_within(found["durbin_watson"], factor * steps @ steps, 8 * factor * error, "DW")
        lagged = np.nan_to_num(placed[model.rows[:, None] + [1, 0]])
        _, share, bound = unexplained(np.c_[model.A, lagged], e, error, error)
        assert_within(found["breusch_godfrey"], n * (1 - share), n * bound, "breusch_godfrey")


@net(count=10, n=(17, 65, 129), k=(2, 3), cov=("classical",), frequencies=(False,))
def test_the_bounds_catch_a_row_counted_twice(problem):
    """Even if `nobs` hides it, and the row's residual is only the upper quartile."""
    data = problem.data()
    model = problem.model(**data)
    # Where the data's own rounding is near one row's share of the residuals, nothing could.
    assume(model.length > model.size * (0.03 if model.dtype == np.float32 else 1e-8))
    row = model.rows[np.argsort(abs(model.e))[model.nobs * 3 // 4]]
    twice = problem.model(**data, frequencies=1 + (np.arange(problem.structure.n) == row))
    with pytest.raises(AssertionError):
        model.check(read(twice, ["coef", "ss_residual"]))
