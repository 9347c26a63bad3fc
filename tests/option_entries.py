"""Each entry point: the options that it takes or refuses, a call, and what that should give."""

import itertools
import operator
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import reference
from option_cases import N_GROUPS, SWITCHES, N, refit_drawn
from scipy import stats

import regrax as rx

HC, CR = ["HC0", "HC1", "HC2", "HC3"], ["CR0", "CR1", "CR2", "CR3"]
COVARIANCES = ["classical", *HC, *CR, "two-way", "NeweyWest"]
# Kinds that differ only by a factor or a power take turns.
FAMILIES = ["classical", "HC0 HC1", "HC2 HC3", "CR0 CR1", "CR2 CR3", "two-way", "NeweyWest"]
RESAMPLED_FAMILIES = ["classical", " ".join(HC), *FAMILIES[3:]]
CLUSTERED = ["CR0 CR1", "CR2 CR3"]
TIME_ORDER = ({"cov": "NeweyWest", "frequencies": True}, "time order")
ONE_MODEL = ({"batch": True}, "make a batch")
TWO_WAY = ({"cov": "two-way"}, "two-way")

# They have x2 = 2 x1, so that aliased fits can predict them.
POINTS = np.array([[0.5, 1, -2], [-1, -2, 0.25]])
STATISTICS = (*reference.STATISTICS, "df_t", "df_f")
PER_ROW = ("fitted", "residuals", "leverage", "standardized", "studentized", "cooks_d", "dffits")


def read(result, names, prefix=""):
    return {prefix + name: operator.attrgetter(name)(result) for name in names}


def stacked(parts):
    return {name: np.stack([part[name] for part in parts]) for name in parts[0]}


def read_fit(fit):
    points = read(fit.prediction(POINTS), ["mean", "se"], "prediction.")
    return read(fit, STATISTICS) | points | {"conf_int": fit.conf_int(0.9)}


def solved(fit):
    """With zeros for the aliased terms, which leaves all that can be estimated as it is."""
    return SimpleNamespace(**vars(fit) | {"coef": np.nan_to_num(fit.coef), "cov": fit.solved_cov})


def with_ones(fit, points):
    return np.c_[np.ones((len(points), len(fit.coef) - points.shape[1])), points]


def expected_fit(fit, points=POINTS):
    points = read(
        reference.prediction(solved(fit), with_ones(fit, points)), ["mean", "se"], "prediction."
    )
    return read(fit, STATISTICS) | points | {"conf_int": fit.conf_int(0.9)}


class Entry:
    factors = SWITCHES | {"cov": FAMILIES}
    # Pairs of the conditions under which the call raises, and a part of its message.
    refusals = (TIME_ORDER,)

    def tolerance(self, name, choice):
        """The absolute one of a value that the reference can only sample."""

    def visible(self, choice):
        """The options for long work whose effect can be seen."""
        return {"batch_size", "mesh", "progress"}


class Ols(Entry):
    factors = SWITCHES | {"cov": COVARIANCES}

    def call(self, given):
        return read_fit(rx.ols(*given.data(), **given.options))

    def expect(self, model, found):
        return expected_fit(model.fit())

    def visible(self, choice):
        if not choice["batch"]:
            return set()
        # So small a batch on one X is a single compiled call.
        one_call = choice["shared"] or choice["frame"]
        return Entry.visible(self, choice) - ({"progress"} if one_call else set())


class FitMethods(Ols):
    factors = Entry.factors | {"scheduled": [False]}
    RESTRICTIONS = np.array([[0, 1, 2, 0], [0, 0, 0, 1]])

    def call(self, given):
        fit = rx.ols(*given.data(), **given.options)

        def square(coef):
            return coef[-1] ** 2

        points = fit.prediction(POINTS, weights=[0.5, 2])
        return (
            read(fit, ["vif", "standardized_coef", "log_p"])
            | read(fit.wald_test(self.RESTRICTIONS[:, -len(fit.terms) :], 0.25), ["statistic", "p"])
            | read(fit.anova("II"), ["ss", "f"], "anova.")
            | read(
                fit.delta(jax.jit(square) if given.choice["weights"] else square),
                ["estimate", "se", "p"],
                "delta.",
            )
            | {"conf_int": points.conf_int(), "pred_int": points.pred_int()}
            | {"residuals": fit.residuals(POINTS, [1, 2]), "condition": fit.condition_number()}
            | {"t_critical": fit.t_critical(0.1), "f_critical": fit.f_critical(0.1)}
        )

    def expect(self, model, found):
        fit, first = model.fit(), int(not model.choice["no_intercept"])
        points = reference.prediction(solved(fit), with_ones(fit, POINTS), np.array([0.5, 2]))
        wald = reference.wald(solved(fit), self.RESTRICTIONS[:, 1 - first :], 0.25)
        ss = np.zeros(3)
        ss[~fit.aliased[first:]] = reference.anova(fit, sequential=False, first=first).ss
        f = fit.t[first:] ** 2
        if model.choice["aliased"]:
            # x1 adds nothing to x2, which is twice it.
            ss[0], f[0] = 0, np.nan
        return (
            read(reference.collinearity(fit), ["vif", "standardized_coef", "condition"])
            | read(wald, ["statistic", "p"])
            | read(points, ["conf_int", "pred_int"])
            | {"log_p": np.log(fit.p), "anova.ss": ss, "anova.f": f}
            | {"delta.estimate": fit.coef[-1] ** 2, "delta.se": abs(2 * fit.coef * fit.se)[-1]}
            | {"delta.p": 2 * stats.t.sf(abs(fit.t) / 2, fit.df_t)[-1]}
            | {"residuals": [1, 2] - points.mean}
            | {"t_critical": fit.t_critical(0.1), "f_critical": fit.f_critical(0.1)}
        )


class Outcomes(Entry):
    def visible(self, choice):
        # So small a batch on one X is a single compiled call.
        return super().visible(choice) - ({"progress"} if choice["batch"] else set())

    def call(self, given):
        return read_fit(rx.ols_outcomes(*given.data("Y"), **given.options))

    def expect(self, model, found):
        return stacked([expected_fit(model.fit(y=y)) for y in model["Y"].T])


class Groups(Entry):
    def call(self, given):
        return read_fit(rx.ols_groups(*given.data(), given["groups"], **given.options))

    def expect(self, model, found):
        groups = [model.rows(model["groups"] == g) for g in range(N_GROUPS)]
        return stacked([expected_fit(group.fit()) for group in groups])


class Rolling(Entry):
    factors = Entry.factors | {"expanding": [False, True]}
    WINDOW, ENDS = 32, np.array([31, 32, 47, N - 1])

    def call(self, given):
        window = None if given.choice["expanding"] else self.WINDOW
        return read_fit(rx.ols_rolling(*given.data(), window, **given.options)[..., self.ENDS])

    def expect(self, model, found):
        ages = self.ENDS[:, None] - np.arange(N)
        windows = (ages >= 0) & (model.choice["expanding"] | (ages < self.WINDOW))
        return stacked([expected_fit(model.fit(only=window)) for window in windows])


class Scan(Entry):
    refusals = (TIME_ORDER, ONE_MODEL)
    OF_MODEL = ("nobs", "df_resid", "ss_residual", "sigma")

    def call(self, given):
        data, candidates = given.data(), given.columns["candidates"]
        if given.is_formula:
            scan = rx.ols_scan(
                pd.DataFrame(candidates, columns=list("abc")), *data, **given.options
            )
        else:
            scan = rx.ols_scan(candidates, *data[::-1], **given.options)
        return read(scan, ("coef", "se", "t", "p", *self.OF_MODEL))

    def expect(self, model, found):
        fits = [model.fit(X=np.c_[model["X"], column]) for column in model["candidates"].T]
        own = stacked([read(fit, ["coef", "se", "t", "p"]) for fit in fits])
        return {name: x[:, -1] for name, x in own.items()} | stacked(
            [read(fit, self.OF_MODEL) for fit in fits]
        )


class Subsets(Entry):
    refusals = (TIME_ORDER, ONE_MODEL)
    MASKS = np.array([[1, 1, 1], [0, 1, 1], [1, 1, 0], [0, 0, 1]], bool)

    def call(self, given):
        return read_fit(rx.ols_subsets(*given.data(), self.MASKS, **given.options))

    def expect(self, model, found):
        # A column of zeros is aliased, but keeps its place and its missing rows.
        fits = [expected_fit(model.fit(X=model["X"] * mask), POINTS * mask) for mask in self.MASKS]
        expected = stacked(fits) | {"n_predictors": self.MASKS.sum(axis=1)}
        expected["aliased"][:, -3:] &= self.MASKS
        return expected


class Stream(Entry):
    factors = Entry.factors | {"scheduled": [False]}
    refusals = (({"cov": FAMILIES[1:]}, "second pass"), ONE_MODEL)

    def call(self, given):
        options, (X, y) = given.options, given.data()
        names = [] if given.is_formula else sorted({"weights", "frequencies"} & set(options))
        own = {name: options.pop(name) for name in names}

        def chunk(rows):
            def cut(values, *after):
                return values[rows] if hasattr(values, "iloc") else values[..., rows, *after]

            columns = {name: cut(values) for name, values in own.items()}
            return X if given.is_formula else cut(X, slice(None)), cut(y), columns

        chunks = (chunk(slice(start, start + 20)) for start in range(0, N, 20))
        return read_fit(rx.ols_stream(chunks, **options))

    expect = Ols.expect


def _summarised(fit):
    xp = np if isinstance(fit.coef, np.ndarray) else jnp
    return xp.concatenate([fit.coef, fit.se, xp.stack([fit.r2, fit.loglik, fit.sigma])])


def _left_out(model, by_cluster):
    """The fit without each cluster, or one copy of each row, and how often that unit occurs."""
    rows = model.fit(cov="classical").rows
    if by_cluster:
        firms = np.unique(model["firms"][rows])
        return [model.fit(only=model["firms"] != g) for g in firms], np.ones(len(firms), int)
    counts = np.bincount(rows, minlength=N)
    return [
        model.fit(frequencies=counts - (np.arange(N) == i)) if counts[i] else None for i in range(N)
    ], counts


class Bootstrap(Entry):
    SCHEMES = (
        "pairs",
        "stratified",
        "cluster pairs",
        "bayesian",
        "residual",
        "wild",
        "cluster wild",
        "blocks",
    )
    factors = SWITCHES | {
        "cov": RESAMPLED_FAMILIES,
        "scheme": SCHEMES,
        "interval": ["studentized", "bca", "percentile"],
    }
    refusals = (
        TWO_WAY,
        (
            {"cov": CLUSTERED, "scheme": [x for x in SCHEMES if "cluster" not in x]},
            "ignores the clusters",
        ),
        ({"cov": "NeweyWest", "scheme": list(SCHEMES[:-1])}, "ignores the autocorrelation"),
        ({"scheme": "bayesian", "interval": ["studentized", "bca"]}, "posterior"),
        ({"scheme": list(SCHEMES[4:]), "interval": "bca"}, "pairs scheme"),
        ({"scheme": "blocks", "frequencies": True}, "time order"),
    )
    COUNT = 21

    def visible(self, choice):
        # So few resamples of one model are a single compiled call.
        return Entry.visible(self, choice) - (set() if choice["batch"] else {"progress"})

    def call(self, given):
        choice, options = given.choice, given.options
        scheme = {
            "stratified": rx.Pairs(strata=given["strata"]),
            "cluster pairs": rx.Pairs(given["firms"], n_clusters=given.n_clusters),
            "cluster wild": rx.Wild(given["firms"], n_clusters=given.n_clusters),
            "blocks": rx.Blocks(4, "moving" if choice["weights"] else "circular"),
        }.get(choice["scheme"], choice["scheme"])
        if choice["frequencies"] and choice["scheme"] in ("wild", "residual"):
            # They fix the shape of `draws`.
            options["frequencies"] = given.concrete["frequencies"]
        statistic = None if choice["interval"] == "studentized" else _summarised
        boot = rx.bootstrap(
            *given.data(),
            key=1,
            n_resamples=self.COUNT,
            scheme=scheme,
            interval=choice["interval"],
            statistic=statistic,
            **options,
        )
        draws = boot.draws(np.arange(self.COUNT))
        return read(boot, ["estimate", "samples", "se"]) | {
            "conf_int": boot.conf_int(0.6),
            "draws": draws,
        }

    def expect(self, model, found):
        choice, whole, shares = model.choice, model.fit(), np.array([0.2, 0.8])
        refits = [refit_drawn(model, choice["scheme"], drawn) for drawn in found.pop("draws")]
        value = operator.attrgetter("coef") if choice["interval"] == "studentized" else _summarised
        estimate, samples = value(whole), np.array([value(fit) for fit in refits])
        if choice["interval"] == "studentized":
            pivots = (samples - estimate) / [fit.se for fit in refits]
            bounds = (estimate - np.quantile(pivots, 1 - shares, axis=0) * whole.se).T
        elif choice["interval"] == "bca":
            fits, counts = _left_out(model, choice["scheme"] == "cluster pairs")
            units = np.repeat(np.arange(len(counts)), counts)
            strata = model["strata"][units] * (choice["scheme"] == "stratified")
            bounds = reference.bca(
                estimate, samples, np.array([value(fits[i]) for i in units]), strata, shares
            )
        else:
            bounds = np.quantile(samples, shares, axis=0).T
        return {
            "estimate": estimate,
            "samples": samples,
            "se": samples.std(axis=0, ddof=1),
            "conf_int": bounds,
        }


class Jackknife(Entry):
    factors = SWITCHES | {"cov": RESAMPLED_FAMILIES, "clusters": [False, True]}
    refusals = (TWO_WAY, ({"cov": "NeweyWest"}, "autocorrelation"))
    visible = Bootstrap.visible

    def call(self, given):
        options = given.options
        if given.choice["clusters"]:
            options |= {"clusters": given["firms"], "n_clusters": given.n_clusters}
        return read(
            rx.jackknife(*given.data(), statistic=_summarised, **options),
            ["estimate", "samples", "se"],
        )

    def expect(self, model, found):
        estimate = _summarised(model.fit())
        fits, counts = _left_out(model, model.choice["clusters"] or model.choice["cov"] in CR)
        samples = np.array([estimate * np.nan if fit is None else _summarised(fit) for fit in fits])
        se = np.repeat(samples, counts, axis=0).std(axis=0) * np.sqrt(counts.sum() - 1)
        return {"estimate": estimate, "samples": samples, "se": se}


class _Sampled(Entry):
    """A test whose p-value the reference finds from as many draws of its own."""

    COUNT = 20_000

    def tolerance(self, name, choice):
        # Four standard errors of the difference.
        return (
            4 * np.sqrt(0.5 / self.COUNT)
            if name.startswith("p") and not choice.get("clusters")
            else None
        )

    @staticmethod
    def under_null(fit, null=0):
        """Weighted residuals under the last coefficient's null, and the map to that one."""
        others, target = fit.A[:, :-1], fit.b - null * fit.A[:, -1]
        return target - others @ np.linalg.lstsq(others, target)[0], np.linalg.pinv(fit.A)[-1]


class WildTest(_Sampled):
    factors = SWITCHES | {"kind": ["CR1", "CR3"], "clusters": [False, True]}
    refusals = (({"clusters": False, "frequencies": True}, "frequencies need clusters"),)
    NULL = 0.25

    def call(self, given):
        options = given.options | {"kind": given.choice["kind"], "draws": "rademacher"}
        if given.choice["clusters"]:
            options |= {"clusters": given["firms"], "n_clusters": given.n_clusters}
        test = rx.wild_test(
            *given.data(), -1, key=1, null=self.NULL, n_resamples=self.COUNT, **options
        )
        return read(test, ["estimate", "se", "t", "p"])

    def expect(self, model, found):
        kind, by_cluster = model.choice["kind"], model.choice["clusters"]
        cov = rx.Cluster(model["firms"], kind) if by_cluster else "HC" + kind[-1]
        fit = model.fit(cov=cov)
        units = np.unique(
            (model["firms"] if by_cluster else np.arange(N))[fit.rows], return_inverse=True
        )[1]
        members = units == np.arange(units.max() + 1)[:, None]
        signs = np.random.default_rng(0).choice([1, -1], (self.COUNT, len(members)))
        if by_cluster:
            signs = np.array(list(itertools.product([1, -1], repeat=len(members))))
        residuals, influence = self.under_null(fit, self.NULL)
        annihilator = np.eye(fit.nobs) - fit.A @ np.linalg.pinv(fit.A)
        if kind == "CR3":
            scores = members * np.linalg.solve(annihilator * (units[:, None] == units), influence)
        else:
            scores = members * influence
        errors = np.vstack([residuals, signs[:, units] * residuals])
        t = abs(errors @ influence) / np.linalg.norm(errors @ annihilator @ scores.T, axis=1)
        t_found = (fit.coef[-1] - self.NULL) / fit.se[-1]
        return {
            "estimate": fit.coef[-1],
            "se": fit.se[-1],
            "t": t_found,
            "p": np.mean(t[1:] >= t[0] - 1e-9),
        }


class PermutationTest(_Sampled):
    factors = SWITCHES | {"blocks": [False, True], "flip": [False, True]}
    refusals = (({"frequencies": True}, "frequencies"),)

    def visible(self, choice):
        # `batch_size` shapes each product, and never reaches the driver.
        return {"mesh", "progress"}

    def call(self, given):
        options = given.options | {"draws": "both" if given.choice["flip"] else "permute"}
        if given.choice["blocks"]:
            options["blocks"] = given["years"]
        test = rx.permutation_test(*given.data("Y"), -1, key=1, n_resamples=self.COUNT, **options)
        return read(test, ["estimate", "t", "p", "p_fwer"])

    def expect(self, model, found):
        complete = ~np.isnan(model["Y"]).any(axis=1)
        fits = [model.fit(y=y, only=complete) for y in model["Y"].T]
        first, rng = fits[0], np.random.default_rng(0)
        blocks = model["years"][first.rows] * model.choice["blocks"]
        lots = rng.random((self.COUNT, first.nobs))
        orders = np.argsort(blocks + lots)[:, np.argsort(np.argsort(blocks))]
        signs = rng.choice([1, -1], lots.shape) if model.choice["flip"] else np.ones(lots.shape)
        signs = signs[:, blocks] if model.choice["blocks"] else signs
        basis, resampled = np.linalg.qr(first.A)[0], []
        for fit in fits:
            errors = self.under_null(fit)[0][orders] * signs
            effects = errors @ basis
            ss_residual = np.sum(errors**2, axis=1) - np.sum(effects**2, axis=1)
            resampled.append(abs(effects[:, -1]) / np.sqrt(ss_residual / fit.df_resid))
        t = np.array([fit.t[-1] for fit in fits])
        return {
            "estimate": [fit.coef[-1] for fit in fits],
            "t": t,
            "p": np.mean(resampled >= abs(t)[:, None], axis=1),
            "p_fwer": np.mean(np.max(resampled, axis=0) >= abs(t)[:, None], axis=1),
        }


class Influence(Entry):
    factors, refusals, visible = SWITCHES, (), Ols.visible

    def call(self, given):
        return read(rx.influence(*given.data(), **given.options), [*PER_ROW, "dfbetas", "press"])

    def expect(self, model, found):
        fit = model.fit()
        assert np.isnan(np.delete(found["cooks_d"], fit.rows)).all()
        found |= {name: found[name][fit.rows] for name in (*PER_ROW, "dfbetas")}
        return vars(reference.influence(fit))


class Diagnose(Influence):
    def names(self, choice):
        tests = ["breusch_pagan", "breusch_pagan_original", "white", "jarque_bera", "reset"]
        tests += ["breusch_godfrey"] * (not choice["frequencies"])
        names = [f"{test}.{part}" for test in tests for part in ("statistic", "df", "p")]
        return [*names, "skewness", "kurtosis"] + ["durbin_watson"] * (not choice["frequencies"])

    def call(self, given):
        return read(rx.diagnose(*given.data(), lags=2, **given.options), self.names(given.choice))

    def expect(self, model, found):
        return read(reference.residual_tests(model.fit(), lags=2), self.names(model.choice))


ENTRIES = {
    "ols": Ols(),
    "methods": FitMethods(),
    "outcomes": Outcomes(),
    "groups": Groups(),
    "rolling": Rolling(),
    "scan": Scan(),
    "subsets": Subsets(),
    "stream": Stream(),
    "bootstrap": Bootstrap(),
    "jackknife": Jackknife(),
    "wild_test": WildTest(),
    "permutation_test": PermutationTest(),
    "influence": Influence(),
    "diagnose": Diagnose(),
}
