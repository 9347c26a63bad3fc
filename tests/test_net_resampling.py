"""Every resampling call against reference refits, over the problems of one strategy."""

import itertools

import jax.numpy as jnp
import numpy as np
from problems import N_CLUSTERS, assert_within, at, net, read
from scipy import stats

import regrax as rx

SCHEMES = ("pairs", "stratified", "cluster pairs", "bayesian", "residual", "wild", "cluster wild")
SCHEMES += ("blocks",)
SMALL = {"n": (31, 33, 47, 65), "k": (1, 2, 3), "batch_size": (None, 1, 5, 8)}
N_RESAMPLES = 19


def summarised(fit):
    """One flat array, so that each resample's `nobs` is seen too."""
    rest = jnp.stack([fit.ss_residual, jnp.asarray(fit.nobs, fit.coef.dtype)])
    return jnp.concatenate([fit.coef, fit.se, rest])


def named(values, p):
    if len(values) == p:
        return {"coef": values}
    return {"coef": values[:p], "se": values[p:-2], "ss_residual": values[-2], "nobs": values[-1]}


def check_resample(whole, model, found, where):
    if model.rank == whole.rank:
        return model.check(found, where=where)
    # A resample that lost rank has NaN also for the terms that its aliased ones are made of.
    known = ~np.isnan(found["coef"])
    if model.determined:
        assert not (known & model.aliased).any(), where
        model.check({"coef": found["coef"][known]}, known, where)


def by_row(s):
    return s.scheme in ("pairs", "stratified", "residual", "wild")


def bootstrap(s, X, y, **weighting):
    scheme = {
        "stratified": rx.Pairs(strata=s.labels(3, 1)),
        "cluster pairs": rx.Pairs(s.labels(N_CLUSTERS)),
        "cluster wild": rx.Wild(s.labels(N_CLUSTERS)),
        "blocks": rx.Blocks(4, s.blocks),
    }.get(s.scheme, s.scheme)
    options = s.options() if by_row(s) else s.options("cov")
    if s.summarised:
        options |= {"statistic": summarised, "interval": "percentile"}
    boot = rx.bootstrap(X, y, key=3, n_resamples=N_RESAMPLES, scheme=scheme, **weighting, **options)
    return read(boot, ["estimate", "samples"]) | {"draws": boot.draws(np.arange(N_RESAMPLES))}


def refit(problem, data, whole, drawn):
    """The reference fit of the resample that `drawn` describes."""
    s, present = problem.structure, np.bincount(whole.rows, minlength=problem.structure.n)
    if s.scheme in ("pairs", "stratified"):
        strata = s.labels(3, 1) * (s.scheme == "stratified")
        assert np.array_equal(np.bincount(strata, drawn), np.bincount(strata, present))
        return problem.model(**data | {"frequencies": drawn})
    if s.scheme == "cluster pairs":
        return problem.model(**data | {"frequencies": drawn * present})
    if s.scheme == "bayesian":
        weights = data.get("weights", 1) * drawn.astype(float) / np.maximum(present, 1)
        return problem.model(**data | {"weights": weights})
    if s.scheme == "blocks":
        return problem.model(**at(data, drawn))

    # The rest give each row a new error, which carries the rounding of the first fit's residuals.
    slack, drawn = 1 - whole.leverage * (s.scheme != "cluster wild"), drawn[whole.rows]
    errors = whole.e / np.sqrt(slack)
    if s.scheme == "residual":
        errors = (errors - errors.mean())[np.searchsorted(whole.rows, drawn)]
        gain = np.sqrt(np.bincount(drawn).max())
    else:
        errors, gain = drawn * errors, abs(drawn).max()
    carried = (whole.move + whole.reach_error * whole.length / slack.min()) / np.sqrt(slack.min())
    y = whole.y + (errors - whole.e) / np.sqrt(whole.w)
    return problem.model(data["X"][whole.rows], y, whole.move + gain * carried, weights=whole.w)


@net(
    count=8,
    examples=10,
    scheme=SCHEMES,
    blocks=("circular", "moving", "stationary"),
    summarised=(False, True),
    cov=("classical", "HC1", "HC3"),
    **SMALL,
)
def test_bootstrap(problem):
    s, data = problem.structure, problem.data()
    if s.scheme not in SCHEMES[:4]:
        # Blocks refuse frequencies, and under the others they change the shape of the draws.
        data.pop("frequencies", None)
    whole, found = problem.model(**data), problem.run(bootstrap, data)

    def compared(values):
        values = named(values, len(whole.coef))
        if s.scheme == "bayesian":
            return {"coef": values["coef"]}
        return {name: x for name, x in values.items() if name != "se" or by_row(s)}

    whole.check(compared(found["estimate"]))
    assert len(found["samples"]) == N_RESAMPLES
    if whole.determined and whole.slack > 1e-9:
        for i, (values, drawn) in enumerate(zip(found["samples"], found["draws"], strict=True)):
            check_resample(whole, refit(problem, data, whole, drawn), compared(values), i)


def jackknife(s, X, y, **weighting):
    options = s.options() | {"clusters": s.labels(N_CLUSTERS) if s.clustered else None}
    statistic = summarised if s.summarised else None
    found = rx.jackknife(X, y, statistic=statistic, **weighting, **options)
    return read(found, ["estimate", "samples"])


@net(
    examples=12,
    clustered=(False, True),
    summarised=(False, True),
    cov=("classical",),
    **SMALL,
)
def test_jackknife(problem):
    s, data = problem.structure, problem.data()
    whole, found = problem.model(**data), problem.run(jackknife, data)
    p, present = len(whole.coef), np.bincount(whole.rows, minlength=s.n)
    whole.check(named(found["estimate"], p))
    units = s.labels(N_CLUSTERS) if s.clustered else np.arange(s.n)
    assert len(found["samples"]) == units.max() + 1
    for unit, values in enumerate(found["samples"]):
        gone = (units == unit) * (present if s.clustered else present > 0)
        if not gone.any():
            assert np.isnan(values).all()
        elif whole.determined:
            # Each is a step from the whole fit.
            model = problem.model(**data | {"frequencies": present - gone}, inherited=whole.move)
            check_resample(whole, model, named(values, p), unit)


def last_term(s):
    return s.k + s.intercept - 1


def under_null(model, null):
    """The residuals with the last coefficient held at `null`."""
    target, others = model.b - null * model.A[:, -1], model.Q[:, :-1]
    return target - others @ (others.T @ target)


def shares_as_extreme(model, t, errors):
    """The least and the greatest share of `t[1:]` that rounding lets reach `t[0]`."""
    ties = 1e-4 if model.dtype == np.float32 else 1e-9
    margin = errors[1:] + errors[0] + ties * max(t[0], 1)
    # The data as they are, and their mirror image, always count.
    same = abs(t[1:] - t[0]) <= 1e-13 * t[0]
    return np.mean((t[1:] > t[0] + margin) | same), np.mean(t[1:] >= t[0] - margin)


def resampled_t(model, errors, scores):
    """|t| up to a factor, for each row of `errors`, with bounds on its rounding.

    Its numerator and denominator are maps of the errors with norms of 1 and |scores|.
    """
    residuals = errors - errors @ model.Q @ model.Q.T
    se = np.linalg.norm(residuals @ scores.T, axis=1)
    t = abs(errors @ model.Q[:, -1]) / se
    shift = model.length_error + 2 * model.reach_error * np.linalg.norm(errors[0])
    return t, 2 * shift * (1 + t * np.linalg.norm(scores, 2)) / se


def wild_test(s, X, y, null, **weighting):
    options = s.options("cov") | {"kind": "CR" + s.cov[-1], "draws": "rademacher", "null": null}
    options["clusters"] = s.labels(N_CLUSTERS) if s.cov.startswith("CR") else None
    test = rx.wild_test(X, y, last_term(s), key=3, n_resamples=199, **weighting, **options)
    return read(test, ["estimate", "se", "t", "p"])


@net(cov=("CR1", "CR3", "CR1", "HC1", "CR3", "HC3"), **SMALL)
def test_wild_test(problem):
    s, data = problem.structure, problem.data()
    if s.cov.startswith("HC"):
        data.pop("frequencies", None)
    model = problem.model(**data)
    # Near the estimate, so that p is not always the smallest possible.
    null = np.asarray(np.nan_to_num(model.coef - np.sqrt(abs(model.variance)))[-1], s.dtype)
    found = problem.run(wild_test, data | {"null": null})
    model.check({"coef": found["estimate"], "se": found["se"], "t": found["t"]}, -1, null=null)
    if not (model.determined and np.isfinite(model.ratio_error()[1][-1]) and s.cov[0] == "C"):
        return
    members = s.labels(N_CLUSTERS)[model.rows] == np.arange(N_CLUSTERS)[:, None]
    residuals, scores = under_null(model, null), model.Q[:, -1]
    if s.cov == "CR3":
        within = (np.eye(model.nobs) - model.Q @ model.Q.T) * (members.T @ members)
        scores = np.linalg.solve(within, scores)
    signs = np.array([[1] * N_CLUSTERS, *itertools.product([1, -1], repeat=N_CLUSTERS)])
    t, errors = resampled_t(model, signs @ members * residuals, members * scores)
    least, most = shares_as_extreme(model, t, errors / (model.slack if s.cov == "CR3" else 1))
    assert least <= found["p"] <= most


N_PERMUTATIONS = 1999


def permutation_test(s, X, y, **weighting):
    options = s.options("cov") | {
        "draws": "flip" if s.flip else s.draws,
        "n_resamples": N_PERMUTATIONS,
    }
    options["blocks"] = s.labels(5) if s.flip else None
    test = rx.permutation_test(X, y.T, last_term(s), key=3, **weighting, **options)
    return read(test, ["estimate", "t", "p"])


@net(
    flip=(False, True),
    draws=("permute", "both"),
    cov=("classical",),
    frequencies=(False,),
    m=(1, 3, 5),
    **SMALL | {"batch_size": (None, 37, 500)},
)
def test_permutation_test(problem):
    s = problem.structure
    data = problem.data(s.m, shared=True)
    # A row that one outcome lacks is dropped for all, so only two have gaps.
    data["y"][2:] = np.where(np.isnan(data["y"][2:]), data["y"][0], data["y"][2:])
    found, lacking = problem.run(permutation_test, data), np.isnan(data["y"]).any(axis=0)
    for i, y in enumerate(data["y"]):
        model = problem.model(**data | {"y": np.where(lacking, np.nan, y)})
        model.check({"coef": found["estimate"][i], "t": found["t"][i]}, -1, i)
        if not (model.determined and np.isfinite(model.ratio_error()[1][-1])):
            continue
        count = float(found["p"][i]) * (1 + N_PERMUTATIONS) - 1
        assert_within(count, round(count), N_PERMUTATIONS * np.finfo(s.dtype).eps * 2, "count")
        if s.flip:
            # Five blocks have 32 patterns, so the count is binomial with a known chance.
            signs = np.array([[1] * 5, *itertools.product([1, -1], repeat=5)])
            errors = signs[:, s.labels(5)[model.rows]] * under_null(model, 0)
            least, most = shares_as_extreme(model, *resampled_t(model, errors, np.eye(model.nobs)))
            assert stats.binom.ppf(1e-7, N_PERMUTATIONS, least) <= round(count)
            assert round(count) <= stats.binom.isf(1e-7, N_PERMUTATIONS, most)
