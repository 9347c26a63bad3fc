"""The summary of a `Fit`."""

from typing import Any

import numpy as np

from regrax.report.common import (
    batch_title,
    columns_table,
    digest,
    interval_columns,
    percent,
)
from regrax.report.tables import Report, Table, number, table

_MOST_LISTED_MODELS = 20


def fit_report(fit: Any, level: float, names: dict[str, Any]) -> Report:
    """`names` holds the models' groups, outcomes or windows' ends, if they have any."""
    labels = fit.labels
    response = labels.response if fit.shape else names.get("outcome", labels.response)
    title = f"{'Weighted' if labels.weighted else 'Ordinary'} least squares of {response}"
    if "group" in names:
        title += " by group" if fit.shape else f" in group {names['group']}"
    if "end" in names and not fit.shape:
        title += f" in the window that ends at {names['end']}"
    uncentred = np.any((np.asarray(fit.df_model) == np.asarray(fit.rank)) & (fit.rank > 0))
    kind = " (uncentred)" if uncentred else ""
    overall = [
        ("Observations", fit.nobs),
        ("Predictors", fit.n_predictors),
        ("Rank", fit.rank),
        (f"R-squared{kind}", fit.r2),
        (f"Adjusted R-squared{kind}", fit.adj_r2),
        (f"Multiple R{kind}", fit.multiple_r),
        ("Standard error of the estimate", fit.sigma),
        ("Log-likelihood", fit.loglik),
        ("AIC", fit.aic),
        ("BIC", fit.bic),
    ]
    if labels.absorbed:
        overall.insert(5, ("R-squared within", fit.r2_within))
    columns = {"coef": fit.coef, "se": fit.se, "t": fit.t, "p": fit.p}
    notes = [f"Standard errors: {labels.covariance}."]
    for factor in sorted(labels.absorbed, key=lambda x: x.position):
        notes.append(f"Absorbed: {factor.name}, with {factor.size:,} levels.")
    if singletons := int(np.sum(fit.n_singletons)):
        notes.append(f"Rows dropped for being alone in a level: {singletons:,}.")
    if fit.shape:
        tables = [columns_table("Coefficients", fit.terms, columns), _batch_table(fit, overall)]
        if len(fit.shape) == 1 and "end" not in names:
            tables += [_named_table(fit, kind, values) for kind, values in names.items()]
    else:
        columns |= interval_columns(fit.conf_int(level), level)
        critical, alpha = fit.t_critical(1 - level), percent(1 - level)
        if np.ndim(critical):
            columns |= {"df": fit.df_t, "critical t": critical}
        else:
            notes.append(f"Critical t at {alpha} with {number(fit.df_t)} df: {number(critical)}.")
        coefficients = columns_table("Coefficients", fit.terms, columns)
        overall.append(("Condition number", fit.condition_number()))
        tables = [table([], overall), _anova_table(fit, level), coefficients]
        if fit.n_predictors > 1:
            spread = zip(fit.terms, fit.standardized_coef, fit.vif, strict=True)
            rows = list(spread)[int(labels.intercept) :]
            tables.append(table(["Predictors", "standardised coef", "VIF"], rows))
    if labels.covariance != "classical":
        notes.append("F is a Wald test with that covariance.")
    if dropped := int(np.sum(fit.n_dropped)):
        scope = " over all models" if fit.shape else ""
        notes.append(f"Rows dropped for missing values{scope}: {dropped:,}.")
    if fit.coef.dtype != np.float64:
        notes.append(f"Computed in {fit.coef.dtype}.")
    return Report(batch_title(title, fit.shape), tables, notes + fit._notes(fit.status))


def _anova_table(fit: Any, level: float) -> Table:
    test = [fit.f, fit.f_p, fit.f_critical(1 - level)]
    explained = [["Regression", fit.df_model, fit.ss_regression, fit.ms_regression, *test]]
    if fit.labels.absorbed:
        slopes = float(np.sum(fit._estimate.effects**2))
        rows = (
            ("Absorbed effects", fit.df_absorbed - 1, fit.ss_regression - slopes),
            ("Slopes", fit._df_tested, slopes),
        )
        explained = [[name, df, ss, ss / df if df > 0 else np.nan] for name, df, ss in rows]
        explained[1] += test
    return table(
        ["Analysis of variance", "df", "SS", "MS", "F", "p", f"critical F, {percent(1 - level)}"],
        [
            *explained,
            ["Residual", fit.df_resid, fit.ss_residual, fit.ms_residual],
            ["Total", fit.df_model + fit.df_resid, fit.ss_total],
        ],
    )


def _batch_table(fit: Any, overall: list[tuple[str, Any]]) -> Table:
    anova = [
        ("Regression df", fit.df_model),
        ("Residual df", fit.df_resid),
        ("Regression SS", fit.ss_regression),
        ("Residual SS", fit.ss_residual),
        ("Total SS", fit.ss_total),
        ("F", fit.f),
        ("p of F", fit.f_p),
    ]
    return digest("Fit and analysis of variance", overall + anova)


def _named_table(fit: Any, kind: str, names: Any) -> Table:
    shown = range(min(len(names), _MOST_LISTED_MODELS))
    rows = [[str(names[i]), fit.nobs[i], fit.r2[i], *fit.coef[i]] for i in shown]
    if rest := len(names) - len(rows):
        rows.append([f"and {rest:,} more"])
    return table([f"Coefficients by {kind}", "n", "R-squared", *fit.terms], rows)
