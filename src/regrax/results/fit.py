"""`Fit`: the statistics of one model or a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from regrax.backend.arrays import Array, Constant, blank
from regrax.backend.placement import is_traced
from regrax.fit.absorb import Effects
from regrax.fit.geometry import covariance_matrix
from regrax.fit.statistics import Estimate
from regrax.inference.collinearity import collinearity, condition_number
from regrax.inputs import checks
from regrax.inputs.labels import Labels
from regrax.inputs.precision import computed
from regrax.inputs.tables.sources import later_source, new_points
from regrax.report.common import interval_columns, status_notes
from regrax.report.fit import fit_report
from regrax.report.subjects import term_subjects
from regrax.report.tables import Report
from regrax.results import effects, hypotheses, prediction, tails
from regrax.results.base import Result, around, field, read_only, tidy_frame
from regrax.results.names import Names
from regrax.runtime.batching import Batched
from regrax.runtime.programs import portable


class FitArrays(NamedTuple):
    estimate: Estimate
    n_dropped: Array = None
    # Each model's position among the `Names` of its labels, or its mask in a fit of subsets.
    member: Array = None
    effects: Effects | None = None

    @property
    def status(self) -> Array:
        return self.estimate.status


def _statistic(name: str, doc: str) -> Any:
    return field(f"estimate.{name}", doc)


class Fit(Result):
    """The result of least squares: an immutable pytree that can be saved or pickled.

    Shapes start with the batch, written `...`; p counts the coefficients, intercept first.
    `fit[i]` picks models from a batch.

    >>> import regrax as rx
    >>> fit = rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7])
    >>> fit.coef.round(4), fit.p.round(4)
    (array([1.0952, 1.0286]), array([0.2401, 0.0172]))
    """

    _arrays: FitArrays
    labels: Labels

    coef = _statistic("coef", "(..., p) Coefficients b = (X'WX)⁻¹ X'Wy; NaN where aliased.")
    se = _statistic("se", "(..., p) Standard errors: the roots of the diagonal of `cov`.")
    t = _statistic("t", "(..., p) coef / se.")
    aliased = _statistic("geometry.aliased", "(..., p) Is the column collinear with earlier ones?")
    nobs = _statistic("nobs", "(...) Observations n: rows of positive weight, with frequencies.")
    n_predictors = _statistic("n_predictors", "(...) Columns of X, without the intercept.")
    rank = _statistic("rank", "(...) Coefficients that are not aliased.")
    df_model = _statistic("df_model", "(...) rank, less 1 if the columns span a constant.")
    df_resid = _statistic("df_resid", "(...) nobs - rank.")
    ss_total = _statistic("ss_total", "(...) Σ w (y - ȳ)², or Σ w y² if there is no constant.")
    ss_regression = _statistic("ss_regression", "(...) ss_total - ss_residual.")
    ss_residual = _statistic("ss_residual", "(...) Σ w (y - Xb)².")
    ms_regression = _statistic("ms_regression", "(...) ss_regression / df_model.")
    ms_residual = _statistic("ms_residual", "(...) ss_residual / df_resid.")
    r2 = _statistic("r2", "(...) ss_regression / ss_total.")
    adj_r2 = _statistic("adj_r2", "(...) 1 - (1 - r2) (df_model + df_resid) / df_resid.")
    multiple_r = _statistic("multiple_r", "(...) √r2.")
    sigma = _statistic("sigma", "(...) The standard error of the estimate, √ms_residual.")
    f = _statistic("f", "(...) F for all slopes; a Wald test under a robust covariance.")
    loglik = _statistic("loglik", "(...) -n/2 (log(2π ss_residual / n) + 1) + Σ log(w) / 2.")
    aic = _statistic("aic", "(...) 2 rank - 2 loglik.")
    bic = _statistic("bic", "(...) log(n) rank - 2 loglik.")

    @property
    def terms(self) -> tuple[str, ...]:
        """The names of the p coefficients."""
        return self.labels.terms

    @property
    def groups(self) -> Array:
        """(...) Each model's label, in a fit from `ols_groups`; else None."""
        return self._model_names().get("group")

    @property
    def outcomes(self) -> Array:
        """(...) Each model's response, in a fit of a frame from `ols_outcomes`; else None."""
        return self._model_names().get("outcome")

    @property
    def ends(self) -> Array:
        """(...) The pandas index of each window's last row, from `ols_rolling`; else None."""
        return self._model_names().get("end")

    def named(self, name: Any) -> Self:
        """The model of one group, named outcome, or window's end.

        >>> import regrax as rx
        >>> fit = rx.ols_groups([0, 1, 2, 0, 1, 2], [1, 3, 2, 5, 4, 9], list("bbbaaa"))
        >>> fit.named("b").coef
        array([1.5, 0.5])
        """
        if self._names is None:
            raise TypeError("These models have no names; pick one by position, as in fit[0].")
        return self[..., self._names.find(name, self._arrays.member)]

    @property
    def _names(self) -> Names | None:
        return getattr(self.labels, "names", None)

    def _model_names(self) -> dict[str, Array]:
        names = self._names
        return {} if names is None else {names.kind: names.at(self._arrays.member)}

    @property
    def _estimate(self) -> Estimate:
        """The estimate with its whole geometry."""
        return self._arrays.estimate

    @property
    def _testable(self) -> Estimate:
        """That estimate, for questions about combinations of the coefficients."""
        return self.labels.with_true_columns(self._estimate)

    def _notes(self, status: Array) -> list[str]:
        host = self._on_host()
        estimate = self.labels.with_true_columns(host._arrays.estimate)
        models = next(iter(host._model_names().values()), None)
        return status_notes(status, term_subjects(estimate, self.labels, host.aliased), models)

    @property
    def n_dropped(self) -> Array:
        """(...) Rows left out for missing values."""
        return self.nobs * 0 if self._arrays.n_dropped is None else self._arrays.n_dropped

    @property
    def r2_within(self) -> Array:
        """(...) R² once the absorbed effects are taken out of X and y; `r2` if there are none."""
        within = self._arrays.estimate.r2_within
        return self.r2 if within is None else read_only(within)

    @property
    def df_absorbed(self) -> Array:
        """(...) The rank of the absorbed factors' dummies, which `rank` includes."""
        absorbed = self._arrays.estimate.df_absorbed
        return self.nobs * 0 if absorbed is None else read_only(absorbed)

    @property
    def n_singletons(self) -> Array:
        """(...) Rows left out for being alone in a level of an absorbed factor."""
        return self.nobs * 0 if self._arrays.effects is None else self._arrays.effects.n_singletons

    @property
    def _df_tested(self) -> Array:
        """The numerator's degrees of freedom in the F test."""
        return self.rank - self.df_absorbed if self.labels.absorbed else self.df_model

    def fixed_effects(self) -> dict[str, dict[Any, Array]]:
        """For each absorbed factor, the effect of each label, (...); NaN if it has no rows left.

        The factor with the most levels holds the constant. In the others the first level is 0, as
        is the first of any set of levels that no rows link to the rest.

        >>> import regrax as rx
        >>> fit = rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7], absorb=list("aaabbb"))
        >>> {label: round(float(x), 3) for label, x in fit.fixed_effects()["factor1"].items()}
        {'a': 1.25, 'b': 2.333}
        """
        found = self._on_host()._effects
        return {} if found is None else effects.by_label(found, self.labels.absorbed)

    @property
    def _effects(self) -> Effects | None:
        if self.labels.absorbed and self._arrays.effects is None:
            raise TypeError("The fit of a resample does not keep its absorbed effects.")
        return self._arrays.effects

    @property
    def df_t(self) -> Array:
        """(...) Degrees of freedom of the t tests; (..., p) for CR2."""
        if (robust := self._arrays.estimate.robust) is None:
            return self.df_resid
        return _without_last_axis(robust.t_df) if robust.t_df.shape[-1] == 1 else robust.t_df

    @property
    def _df_by_term(self) -> Array:
        robust = self._arrays.estimate.robust
        return _with_last_axis(self.df_resid) if robust is None else robust.t_df

    @property
    def df_f(self) -> Array:
        """(...) The denominator's degrees of freedom in the F test."""
        robust = self._arrays.estimate.robust
        return self.df_resid if robust is None else robust.f_df

    @property
    def p(self) -> Array:
        """(..., p) Two-sided p-values of `t`, computed when read."""
        return self._remembered("p", lambda: tails.t_two_sided(self.t, self._df_by_term))

    @property
    def log_p(self) -> Array:
        """(..., p) The natural logarithm of `p`, accurate also where `p` underflows to 0."""
        return self._remembered("log_p", lambda: tails.log_t_two_sided(self.t, self._df_by_term))

    @property
    def f_p(self) -> Array:
        """(...) The p-value of `f`, computed when read."""
        return self._remembered("f_p", lambda: tails.f_tail(self.f, self._df_tested, self.df_f))

    @property
    def cov(self) -> Array:
        """(..., p, p) The covariance of `coef`: sigma² (X'WX)⁻¹, or the chosen robust one."""
        return computed(_covariance, self._estimate)

    def t_critical(self, alpha: float = 0.05) -> Array:
        """The two-sided critical t, P(|T| > t) = alpha, in the shape of `df_t`."""
        alpha = checks.checked_alpha(alpha)
        return tails.t_critical(alpha, self.df_t, dtype=self.coef.dtype)

    def f_critical(self, alpha: float = 0.05) -> Array:
        """(...) The critical F, P(F > f) = alpha."""
        alpha = checks.checked_alpha(alpha)
        return tails.f_critical(alpha, self._df_tested, self.df_f, dtype=self.coef.dtype)

    def conf_int(self, level: float = 0.95) -> Array:
        """(..., p, 2) Confidence intervals, coef ± t_critical(1 - level) · se.

        >>> import regrax as rx
        >>> rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).conf_int(0.9)[1].round(3)
        array([0.469, 1.588])
        """
        return around(self.coef, self.se, self._df_by_term, level)

    def predict(self, X: Any, *, absorb: Any = None) -> Array:
        """(..., m) Fitted values at points X, (..., m, k); NaN where aliasing leaves them open.

        With absorbed factors, their labels are columns of X or are given in `absorb`, as in `ols`.

        >>> import regrax as rx
        >>> rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).predict([6, 7]).round(3)
        array([7.267, 8.295])
        """
        points = prediction.points(self.labels, new_points(X, self.labels))
        return self._means(points, X, absorb)

    def _means(self, points: Array, table: Any, absorb: Any) -> Array:
        if (found := self._effects) is not None:
            return effects.means(self._estimate, found, self.labels, points, table, absorb)
        if absorb is not None:
            raise TypeError("This fit has absorbed no factors, so it takes no absorb=.")
        return prediction.means(self._testable, self.labels, points)

    def residuals(self, X: Any, y: Any = None, *, absorb: Any = None) -> Array:
        """(..., m) y - predict(X). A fit keeps no copy of its data, so pass them again.

        A frame that holds the response is enough.
        """
        member = None if self.labels.outcomes is None else self._arrays.member
        table, (points, y) = y if isinstance(X, str) else X, later_source(X, y, self.labels)
        fitted = self._means(prediction.points(self.labels, points), table, absorb)
        return prediction.residuals(fitted, self.labels, y, member)

    def prediction(self, X: Any, *, weights: Any = None) -> "prediction.Prediction":
        """Fitted values at X with their standard errors and intervals.

        `weights`, (..., m), are the precisions of the new observations; the default is 1.
        """
        if self.labels.absorbed:
            raise TypeError(
                "Absorbed effects have no standard errors, so neither have predictions. Use "
                "predict, or write the factors as terms."
            )
        return prediction.with_errors(self._testable, self.labels, X, weights)

    def wald_test(self, restrictions: Any, values: Any = 0) -> hypotheses.Test:
        """Test R coef = values by F = (Rb - v)' (R cov R')⁻¹ (Rb - v) / q.

        `restrictions` is R, (..., q, p), or one row of it, or the names of coefficients.

        >>> import regrax as rx
        >>> fit = rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7])
        >>> print(fit.wald_test("x1", 1).p.round(3), fit.wald_test([[1, -1]]).p.round(3))
        0.919 0.951
        """
        return hypotheses.wald_test(self._testable, self.labels, restrictions, values)

    def anova(self, kind: str = "sequential") -> hypotheses.Anova:
        """Test each term after those before it or, with kind="II", after all that lack it."""
        return hypotheses.anova(self._testable, self.labels, kind)

    def delta(self, function: Callable[[Array], Array]) -> hypotheses.Derived:
        """g(coef) with the standard error √(∇g' cov ∇g), for a JAX function of one (p,) vector.

        >>> import regrax as rx
        >>> ratio = rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).delta(lambda b: b[0] / b[1])
        >>> print(ratio.estimate.round(3), ratio.se.round(3))
        1.065 1.008
        """
        return hypotheses.delta(self._testable, function)

    @property
    def vif(self) -> Array:
        """(..., p) 1 / (1 - R²) of each column on the others; NaN for the intercept."""
        return read_only(self._collinearity.vif)

    @property
    def standardized_coef(self) -> Array:
        """(..., p) coef · sd(x) / sd(y); NaN for the intercept."""
        return read_only(self._collinearity.standardized)

    def condition_number(self, *, scaled: bool = False) -> Array:
        """(...) The design's largest singular value over its smallest; infinite if aliased.

        With `scaled`, each column is first given unit length, so that units do not matter.
        """
        return self._of_each(condition_number, Constant(scaled)).value

    @property
    def _collinearity(self) -> Any:
        return self._remembered("collinearity", lambda: self._of_each(collinearity))

    def _of_each(self, kernel: Callable[..., Any], *shared: Any) -> Any:
        return hypotheses.of_each(kernel, Batched.of(self._estimate, len(self.shape)), *shared)

    def _remembered(self, name: str, compute: Callable[[], Any]) -> Any:
        if (value := self.__dict__.get("_" + name + "_value")) is None:
            value = read_only(compute())
            # A tracer must not outlive the trace in which it was read.
            if isinstance(value, np.ndarray | np.generic) or not is_traced(value):
                self.__dict__["_" + name + "_value"] = value
        return value

    def summary(self, level: float = 0.95) -> Report:
        """Every statistic as a readable report; for a batch, their spread over the models."""
        return fit_report(self._on_host(), checks.checked_level(level), self._model_names())

    def to_frame(self, level: float = 0.95, *, terms: Any = None) -> Any:
        """A pandas frame with one row for each model and coefficient, or each of `terms`.

        >>> import regrax as rx
        >>> rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7]).to_frame(terms="x1").round(2)
          term  coef    se     t     p  low  high
        0   x1  1.03  0.26  3.92  0.02  0.3  1.76
        """
        chosen = slice(None) if terms is None else np.array(self.labels.positions(terms), int)
        columns = {"coef": self.coef, "se": self.se, "t": self.t, "p": self.p}
        columns |= interval_columns(self.conf_int(level))
        columns = {name: np.asarray(values)[..., chosen] for name, values in columns.items()}
        names = {"term": np.array(self.terms)[chosen]}
        return tidy_frame(self.shape, names, columns, self._model_names())

    def _describe(self) -> str:
        names = "".join(f"{kind}={name}, " for kind, name in self._model_names().items())
        return f"{names}coef={self.coef}, se={self.se}, r2={self.r2:.4g}, nobs={self.nobs}"


# Indexing a JAX array outside a kernel takes as long as a small fit.
@portable
def _with_last_axis(values: Array) -> Array:
    return values[..., None]


@portable
def _without_last_axis(values: Array) -> Array:
    return values[..., 0][()]


@portable
def _covariance(fit: Estimate) -> Array:
    matrix = covariance_matrix(fit.geometry.coefficient_coordinates(), fit.sigma, fit.robust)
    unknown = fit.se != fit.se
    return blank(unknown[..., :, None] | unknown[..., None, :], matrix)
