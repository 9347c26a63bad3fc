"""Textbook least squares in plain NumPy, for one model. It shares no code with regrax.

Everything takes the naive route: rows are repeated for frequencies, hat matrices are n x n,
and whatever leaves something out is a refit.
"""

from types import SimpleNamespace

import numpy as np
from scipy import stats

PER_TERM = ("coef", "se", "t", "p", "aliased")
PER_MODEL = (
    *("nobs", "n_predictors", "rank", "df_model", "df_resid", "ss_total", "ss_regression"),
    *("ss_residual", "ms_regression", "ms_residual", "r2", "adj_r2", "multiple_r", "sigma"),
    *("f", "f_p", "loglik", "aic", "bic"),
)
STATISTICS = (*PER_TERM, "cov", *PER_MODEL)


def assert_matches(found, expected, rtol=1e-9, atol=1e-12, names=STATISTICS):
    for name in names:
        np.testing.assert_allclose(
            getattr(found, name), getattr(expected, name), rtol, atol, err_msg=name
        )


def _unit(A):
    lengths = np.linalg.norm(A, axis=0)
    return np.where(lengths > 0, lengths, 1)


def _rank(A):
    return np.linalg.matrix_rank(A / _unit(A), tol=1e-10) if A.size else 0


def _pinv(A):
    return np.linalg.pinv(A / _unit(A), rcond=1e-11) / _unit(A)[:, None]


def _ss_residual(A, b):
    return np.sum((b - A @ (_pinv(A) @ b)) ** 2)


def _wald_form(distance, variance):
    """NaN unless the variance is positive definite, which a two-way one need not be."""
    definite = np.isfinite(variance).all() and np.linalg.eigvalsh(variance)[0] > 0
    return distance @ np.linalg.solve(variance, distance) if definite else np.nan


def _observations(X, y, intercept, weights, frequencies):
    """Rows with NaN or no weight are removed. `rows` holds each observation's position."""
    X, y = np.asarray(X, float), np.asarray(y, float)
    X = X[:, None] if X.ndim == 1 else X
    w, f = (np.ones(len(y)) if v is None else np.asarray(v, float) for v in (weights, frequencies))
    used = ~np.isnan(X).any(axis=1) & ~np.isnan(y) & (w > 0) & (f > 0)
    rows = np.repeat(np.flatnonzero(used), f[used].astype(int))
    design = np.column_stack([np.ones(len(y)), X]) if intercept else X
    return design[rows], y[rows], w[rows], rows


def fit(X, y, *, intercept=True, weights=None, frequencies=None, cov="classical", shares=None):
    """Every statistic of a `Fit`, under its name. `cov` is as in `rx.ols`; NaN rows are dropped.

    Each copy of a row counts as `shares` observations, as in a Bayesian resample.
    """
    design, y, w, rows = _observations(X, y, intercept, weights, frequencies)
    n, p = design.shape
    shares = 1 if shares is None else shares[rows]
    w = w * shares
    root_w = np.sqrt(w)
    whole = design * root_w[:, None]
    aliased = np.diff([_rank(whole[:, :j]) for j in range(p + 1)]) == 0
    A, b = whole[:, ~aliased], y * root_w
    rank = A.shape[1]
    centred = _rank(np.column_stack([A, root_w])) == rank
    df_model, df_resid = rank - centred, n - rank

    pseudo = _pinv(A)
    beta = pseudo @ b
    e = b - A @ beta
    ss_residual = e @ e
    ss_total = w @ (y - centred * np.average(y, weights=w)) ** 2
    ss_regression = ss_total - ss_residual
    ms_regression = ss_regression / df_model if df_model else np.nan
    ms_residual = ss_residual / df_resid
    V, df_t, df_f = _covariance(cov, A, b, e, rows, shares)

    f = ms_regression / ms_residual
    if df_model and cov != "classical":
        # The null hypothesis: beta is a multiple of the coefficients that give a constant.
        R = np.linalg.svd((pseudo @ root_w)[None])[2][1:] if centred else np.eye(rank)
        f = _wald_form(R @ beta, R @ V @ R.T) / df_model

    coef, solved_cov = np.full(p, np.nan), np.zeros((p, p))
    coef[~aliased], solved_cov[np.ix_(~aliased, ~aliased)] = beta, V
    unknown = aliased | (np.diag(solved_cov) < 0)
    full = np.where(unknown[:, None] | unknown, np.nan, solved_cov)
    if np.ndim(df_t):
        df_t = np.insert(df_t, np.flatnonzero(aliased) - np.arange(aliased.sum()), df_f)
    se = np.sqrt(np.diag(full))
    r2 = ss_regression / ss_total
    spreads = np.sqrt(ss_residual / n / w * shares)
    loglik = np.sum(shares * stats.norm.logpdf(e / root_w, scale=spreads))

    def t_critical(alpha=0.05):
        return stats.t.isf(alpha / 2, df_t)

    return SimpleNamespace(
        coef=coef,
        se=se,
        t=coef / se,
        p=2 * stats.t.sf(abs(coef / se), df_t),
        aliased=aliased,
        cov=full,
        solved_cov=solved_cov,
        nobs=n,
        n_predictors=p - intercept,
        rank=rank,
        df_model=df_model,
        df_resid=df_resid,
        df_t=df_t,
        df_f=df_f,
        ss_total=ss_total,
        ss_regression=ss_regression,
        ss_residual=ss_residual,
        ms_regression=ms_regression,
        ms_residual=ms_residual,
        r2=r2,
        adj_r2=1 - (1 - r2) * (n - centred) / df_resid,
        multiple_r=np.sqrt(max(r2, 0)),
        sigma=np.sqrt(ms_residual),
        f=f,
        f_p=stats.f.sf(f, df_model, df_f),
        loglik=loglik,
        aic=2 * rank - 2 * loglik,
        bic=np.log(n) * rank - 2 * loglik,
        t_critical=t_critical,
        f_critical=lambda alpha=0.05: stats.f.isf(alpha, df_model, df_f),
        conf_int=lambda level=0.95: (
            coef[:, None] + np.outer(t_critical(1 - level) * se, np.array([-1, 1]))
        ),
        # For the functions below: the observations, and the same times root weights.
        **{"design": design, "y": y, "w": w, "rows": rows, "A": A, "b": b, "e": e},
    )


def _covariance(cov, A, b, e, rows, shares):
    """The covariance, and the degrees of freedom of the t tests and of F's denominator."""
    (n, rank), pseudo = A.shape, _pinv(A)
    df = n - rank
    if hasattr(cov, "ids"):
        return _clustered(cov, A, b, e, rows)
    if hasattr(cov, "lags"):
        lags = int(4 * (n / 100) ** (2 / 9) + 1e-9) if cov.lags is None else cov.lags
        bartlett = np.maximum(1 - abs(rows[:, None] - rows) / (lags + 1), 0)
        return pseudo @ (np.outer(e, e) * bartlett) @ pseudo.T, df, df
    if cov == "classical":
        return pseudo @ pseudo.T * (e @ e) / df, df, df
    slack = 1 - np.sum(A * pseudo.T, axis=1) / shares
    divisor = {"HC0": 1, "HC1": df / n, "HC2": slack, "HC3": slack**2}[cov]
    return (pseudo * e**2 / shares / divisor) @ pseudo.T, df, df


def _clustered(cov, A, b, e, rows):
    (n, rank), pseudo = A.shape, _pinv(A)
    ways = [np.asarray(ids)[rows] for ids in (cov.ids if type(cov.ids) is tuple else [cov.ids])]
    df = min(len(set(ids)) for ids in ways) - 1
    if cov.kind in ("CR0", "CR1"):

        def sandwich(together):
            count = len(np.unique(together, axis=0))
            factor = count / (count - 1) * (n - 1) / (n - rank) if cov.kind == "CR1" else 1
            return factor * pseudo @ (np.outer(e, e) * together) @ pseudo.T

        same = [ids[:, None] == ids for ids in ways]
        if len(same) == 1:
            return sandwich(same[0]), df, df
        return sandwich(same[0]) + sandwich(same[1]) - sandwich(same[0] & same[1]), df, df

    members = [ways[0] == label for label in set(ways[0])]
    if cov.kind == "CR3":
        moves = np.array([_pinv(A[~g]) @ b[~g] - pseudo @ b for g in members])
        return df / (df + 1) * moves.T @ moves, df, df

    # Each cluster's adjusted score is a linear map of the errors, of shape (rank, n).
    annihilator, maps = np.eye(n) - A @ pseudo, []
    for g in members:
        values, vectors = np.linalg.eigh(annihilator[np.ix_(g, g)])
        vectors, values = vectors[:, values > 1e-10], values[values > 1e-10]
        maps.append(pseudo[:, g] @ (vectors / np.sqrt(values)) @ vectors.T @ annihilator[g])
    maps = np.array(maps)
    forms = np.einsum("gjn,hjn->jgh", maps, maps)
    satterthwaite = np.trace(forms, axis1=1, axis2=2) ** 2 / np.sum(forms**2, axis=(1, 2))
    return (maps @ b).T @ (maps @ b), satterthwaite, df


def wald(model, R, values=0):
    distance = R @ model.coef - values
    f = _wald_form(distance, R @ model.cov @ R.T) / len(R)
    return SimpleNamespace(statistic=f, df=len(R), p=stats.f.sf(f, len(R), model.df_f))


def anova(model, *, sequential, first=1):
    """Each column from `first` on, after the earlier columns or after all others."""
    A, b, columns = model.A, model.b, range(first, model.rank)
    if sequential:
        ss = [_ss_residual(A[:, :j], b) - _ss_residual(A[:, : j + 1], b) for j in columns]
    else:
        ss = [_ss_residual(np.delete(A, j, 1), b) - model.ss_residual for j in columns]
    f = np.array(ss) / model.ms_residual
    return SimpleNamespace(ss=np.array(ss), f=f, p=stats.f.sf(f, 1, model.df_resid))


def prediction(model, points, weights=1.0, level=0.95):
    """`points` include the column of ones, if the model has one."""
    mean, variance = points @ model.coef, np.diag(points @ model.cov @ points.T)
    variance = np.where(variance < 0, np.nan, variance)
    sides = np.max(model.t_critical(1 - level)) * np.array([-1, 1])
    return SimpleNamespace(
        mean=mean,
        se=np.sqrt(variance),
        conf_int=mean[:, None] + np.outer(np.sqrt(variance), sides),
        pred_int=mean[:, None] + np.outer(np.sqrt(variance + model.sigma**2 / weights), sides),
    )


def leverage(model):
    return np.diag(model.A @ _pinv(model.A))


def influence(model):
    """One entry for each observation, of which `model.rows` gives the row."""
    A, b, e, n = model.A, model.b, model.e, model.nobs
    pseudo, h = _pinv(A), leverage(model)
    without = [(np.delete(A, i, 0), np.delete(b, i)) for i in range(n)]
    moves = np.array([pseudo @ b - _pinv(Ai) @ bi for Ai, bi in without])
    sigmas = np.sqrt([_ss_residual(Ai, bi) / (model.df_resid - 1) for Ai, bi in without])
    own_move = np.sum(A * moves, axis=1)
    dfbetas = np.full((n, len(model.coef)), np.nan)
    dfbetas[:, ~model.aliased] = moves / np.outer(sigmas, np.linalg.norm(pseudo, axis=1))
    return SimpleNamespace(
        fitted=(b - e) / np.sqrt(model.w),
        residuals=e / np.sqrt(model.w),
        leverage=h,
        standardized=e / (model.sigma * np.sqrt(1 - h)),
        studentized=e / (sigmas * np.sqrt(1 - h)),
        cooks_d=np.sum((moves @ A.T) ** 2, axis=1) / (model.rank * model.ms_residual),
        dffits=own_move / (sigmas * np.sqrt(h)),
        dfbetas=dfbetas,
        press=np.sum((e + own_move) ** 2),
    )


def collinearity(model):
    """For a model whose only constant, if any, is its intercept."""
    first = len(model.coef) - model.n_predictors
    columns = np.flatnonzero(~model.aliased)[first:]
    X, options = model.design[:, columns], {"weights": model.w, "intercept": bool(first)}
    others = [fit(np.delete(X, j, 1), X[:, j], **options) for j in range(len(columns))]
    vif, spreads = np.full((2, len(model.coef)), np.nan)
    vif[columns] = [other.ss_total / other.ss_residual for other in others]
    spreads[columns] = np.sqrt([other.ss_total for other in others])
    penalty = np.inf if model.aliased.any() else 1
    return SimpleNamespace(
        vif=vif,
        standardized_coef=model.coef * spreads / np.sqrt(model.ss_total),
        condition=penalty * np.linalg.cond(model.A),
        scaled_condition=penalty * np.linalg.cond(model.A / _unit(model.A)),
    )


def bca(estimate, samples, left_out, strata, shares):
    """Efron's interval for each value, from its jackknife values within each stratum."""
    pulls = np.zeros_like(left_out)
    for members in strata == np.unique(strata)[:, None]:
        pulls[members] = (left_out[members].mean(axis=0) - left_out[members]) * (
            1 - 1 / members.sum()
        )
    acceleration = np.sum(pulls**3, axis=0) / 6 / np.sum(pulls**2, axis=0) ** 1.5
    bias = stats.norm.ppf(np.mean(samples < estimate, axis=0))
    z = bias + stats.norm.ppf(shares)[:, None]
    with np.errstate(invalid="ignore"):
        moved = stats.norm.cdf(bias + z / (1 - acceleration * z)).T
    moved = np.where(np.isnan(moved), shares, moved)
    return np.array([np.quantile(*pair) for pair in zip(samples.T, moved, strict=True)])


def residual_tests(model, lags=1, power=3):
    """Rows keep their positions: a lag that falls on a row left out is 0."""
    A, b, e, n = model.A, model.b, model.e, model.nobs

    def chi2(statistic, df):
        return SimpleNamespace(statistic=statistic, df=df, p=stats.chi2.sf(statistic, df))

    at = dict(zip(model.rows, e, strict=True))
    steps = [at[row] - at[row - 1] for row in at if row - 1 in at]
    history = np.array([[at.get(row - j - 1, 0) for j in range(lags)] for row in model.rows])
    serial = n * (1 - _ss_residual(np.column_stack([A, history]), e) / (e @ e))

    Z = np.column_stack([np.ones(n), model.design])
    pairs = np.triu_indices(Z.shape[1])
    squares = e**2 / np.mean(e**2)
    linear, quadratic = fit(Z, squares), fit(Z[:, pairs[0]] * Z[:, pairs[1]], squares)

    root_w = np.sqrt(model.w)
    powers = ((b - e) / root_w)[:, None] ** np.arange(2, power + 1) * root_w[:, None]
    rest, left = _ss_residual(np.column_stack([A, powers]), b), model.df_resid - (power - 1)
    reset = (e @ e - rest) / (power - 1) / (rest / left)
    return SimpleNamespace(
        durbin_watson=np.mean(np.square(steps)) * (n - 1) / (e @ e) if steps else np.nan,
        breusch_godfrey=chi2(serial, lags),
        breusch_pagan=chi2(n * linear.r2, linear.df_model),
        breusch_pagan_original=chi2(linear.ss_regression / 2, linear.df_model),
        white=chi2(n * quadratic.r2, quadratic.df_model),
        jarque_bera=chi2(stats.jarque_bera(e).statistic, 2),
        skewness=stats.skew(e),
        kurtosis=stats.kurtosis(e, fisher=False),
        reset=SimpleNamespace(statistic=reset, df=power - 1, p=stats.f.sf(reset, power - 1, left)),
    )


def least_squares(X, y, *, intercept=True, weights=None, frequencies=None, cov="classical"):
    """The core of `fit` by Householder QR: quick, backward stable, and for any number of rows.

    `variance` is NaN without residual df, and a robust one also if a unit has a leverage of 1.
    `slack` is 1 less the largest leverage of a row or, for CR2 and CR3, of a cluster.
    """
    design, y, w, rows = _observations(X, y, intercept, weights, frequencies)
    (n, p), root_w = design.shape, np.sqrt(w)
    whole, b, kept = design * root_w[:, None], y * root_w, list(range(p))
    while True:
        Q, R = np.linalg.qr(whole[:, kept[:n]])
        lost = abs(np.diag(R)) <= 1e-13 * _unit(R)
        if not lost.any():
            break
        del kept[lost.argmax()]
    kept = kept[:n]
    A, df_resid = whole[:, kept], n - len(kept)
    coef, reach, variance = np.full((3, p), np.nan)
    coef[kept], reach[kept] = np.linalg.solve(R, Q.T @ b), np.linalg.norm(np.linalg.inv(R), axis=1)
    e, h = b - A @ coef[kept], np.sum(Q**2, axis=1)
    kind, slack = getattr(cov, "kind", cov), 1 - h.max(initial=0)
    if kind in ("CR2", "CR3") and Q.size:
        ids = cov.ids[rows]
        slack = 1 - max(np.linalg.norm(Q[ids == g], 2) for g in set(ids)) ** 2
    ways = getattr(cov, "ids", ())
    lone = any(len(set(ids[rows])) < 2 for ids in (ways if type(ways) is tuple else [ways]))
    undefined = lone or (kind in ("HC2", "HC3", "CR2", "CR3") and slack < 1e-9)
    if df_resid and cov == "classical":
        variance = reach**2 * (e @ e) / df_resid
    elif df_resid and kept and not undefined:
        variance[kept] = np.diag(_covariance(cov, A, b, e, rows, 1)[0])
    return SimpleNamespace(
        **{"coef": coef, "variance": variance, "aliased": np.isnan(coef), "ss_residual": e @ e},
        **{"nobs": n, "rank": len(kept), "df_resid": df_resid, "slack": slack, "leverage": h},
        # How far each coefficient can move when the fitted values move by a length of 1.
        reach=reach,
        **{"design": design, "y": y, "w": w, "rows": rows, "A": A, "b": b, "e": e, "Q": Q},
    )
