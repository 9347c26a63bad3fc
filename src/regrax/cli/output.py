"""What was found, in each output format."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from regrax.cli.resampling import Resampled
from regrax.report.common import interval_columns, status_notes
from regrax.report.tables import Report, one_line, table
from regrax.results.fit import Fit

FIELDS = (
    *("coef", "se", "t", "p", "aliased", "cov", "nobs", "n_dropped", "n_predictors", "rank"),
    *("df_model", "df_resid", "df_t", "df_f", "ss_total", "ss_regression", "ss_residual"),
    *("ms_regression", "ms_residual", "r2", "adj_r2", "multiple_r", "sigma", "f", "f_p"),
    *("loglik", "aic", "bic", "status"),
)
MOST_LISTED_GROUPS = 100


class Findings(NamedTuple):
    fit: Fit
    level: float
    resampled: Resampled | None
    # What was assumed or left out in reading the file.
    notes: list[str]

    def all_notes(self) -> list[str]:
        dropped = int(np.sum(self.fit.n_dropped))
        status = self.fit.status | (self.resampled.values["status"] if self.resampled else 0)
        notes = [f"Rows dropped for missing values: {dropped:,}."] * bool(dropped)
        return self.notes + notes + self.fit._notes(status)


def rendered(findings: Findings, format: str) -> str:
    if format == "json":
        return json.dumps(_record(findings), indent=2, allow_nan=False) + "\n"
    if format == "csv":
        return _csv(findings)
    render = str if format == "text" else getattr(Report, f"to_{format}")
    body = "\n\n".join(map(render, _reports(findings))) + "\n"
    if format == "html":
        style = "body {font-family: sans-serif} table {margin: 1em 0} td, th {padding: 0 .6em}"
        head = f'<meta charset="utf-8">\n<title>regrax</title>\n<style>{style}</style>'
        return f"<!DOCTYPE html>\n{head}\n{body}"
    return body


def _reports(findings: Findings) -> Iterator[Report]:
    fit, level, resampled, notes = findings
    report = fit.summary(level)
    tables, notes = list(report.tables), [*report.notes, *notes]
    if fit.shape and len(fit) <= MOST_LISTED_GROUPS:
        tables.append(table(*_coefficients(findings._replace(resampled=None))))
    elif fit.shape:
        notes.append("For the coefficients of each group, pass --format csv or json.")
    yield Report(report.title, tables, notes)
    if resampled:
        yield _bootstrap_report(findings, resampled)


def _bootstrap_report(findings: Findings, resampled: Resampled) -> Report:
    fit, (result, values, schemes, _, seed, seconds) = findings.fit, resampled
    schemes = [*filter(None, schemes)] if fit.shape else [schemes]
    count = result.n_resamples * len(schemes)
    speed = (
        f"{count:,} resamples with seed {seed} took {seconds:.2f} s, compilation "
        f"included: {count / seconds:,.0f} resamples per second."
    )
    if not fit.shape:
        report = result.summary(findings.level)
        return Report(report.title, report.tables, [*report.notes, speed])
    method = f"Resamples: {result.n_resamples:,} in each group. Interval: {result.interval}."
    notes = [f"Scheme: {'; '.join(dict.fromkeys(schemes))}. {method}"]
    if failed := int(values["n_failed"].sum()):
        notes.append(f"Failed resamples: {failed:,}.")
    tables = [table(*_by_term(fit, _spread(resampled)))] * (len(fit) <= MOST_LISTED_GROUPS)
    notes += [*status_notes(values["status"], None, fit.groups), speed]
    return Report("Bootstrap within each group", tables, notes)


def _group_labels(fit: Fit) -> list[Any]:
    return list(map(str, fit.groups))


def _spread(resampled: Resampled) -> dict[str, Any]:
    return {"se": resampled.values["se"]} | interval_columns(resampled.values["conf_int"])


def _coefficients(findings: Findings) -> tuple[list[str], Iterator[list[Any]]]:
    fit, level, resampled, _ = findings
    columns = {name: getattr(fit, name) for name in FIELDS[:4]}
    columns |= interval_columns(fit.conf_int(level))
    if resampled:
        columns |= {f"bootstrap_{name}": values for name, values in _spread(resampled).items()}
    columns |= {name: np.asarray(getattr(fit, name))[..., None] for name in ("nobs", "r2")}
    return _by_term(fit, columns)


def _by_term(fit: Fit, columns: dict[str, Any]) -> tuple[list[str], Iterator[list[Any]]]:
    """A header, and one row for each group and term."""
    cells = [np.broadcast_to(x, fit.coef.shape).ravel().tolist() for x in columns.values()]
    groups = [[label] for label in _group_labels(fit)] if fit.shape else [[]]
    keys = ([*group, term] for group in groups for term in fit.terms)
    header = ["group"] * bool(fit.shape) + ["term", *columns]
    return header, ([*key, *row] for key, *row in zip(keys, *cells, strict=True))


def _csv(findings: Findings) -> str:
    header, rows = _coefficients(findings)
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([header, *([*map(_inert, row)] for row in rows)])
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A cell that no spreadsheet takes for a formula, even one that splits at semicolons."""
    if not isinstance(cell, str):
        return "" if math.isnan(cell) else cell
    if re.fullmatch(r"-\d+(\.\d+)?", cell):
        return cell
    return re.sub(r"""(^|;)(?=[\s"]*[-+=@\uff0b\uff0d\uff1d\uff20])""", r"\1'", one_line(cell))


def _plain(values: Any) -> Any:
    """Nested lists, with null for what JSON has no number for."""
    values = np.asarray(values)
    cells = values.astype(object)
    cells[~np.isfinite(values)] = None
    return cells.tolist()


def _record(findings: Findings) -> dict[str, Any]:
    fit, level, resampled, _ = findings
    record: dict[str, Any] = {"response": fit.labels.response, "terms": fit.terms}
    if fit.shape:
        record["groups"] = _group_labels(fit)
    record |= {name: _plain(getattr(fit, name)) for name in FIELDS}
    record |= {
        "covariance": fit.labels.covariance,
        "level": level,
        "conf_int": _plain(fit.conf_int(level)),
        "t_critical": _plain(fit.t_critical(1 - level)),
        "f_critical": _plain(fit.f_critical(1 - level)),
    }
    if fit.labels.absorbed:
        record["absorbed"] = {factor.name: factor.size for factor in fit.labels.absorbed}
        record |= {x: _plain(getattr(fit, x)) for x in ("r2_within", "df_absorbed", "n_singletons")}
    if resampled:
        result = resampled.result
        record["bootstrap"] = {
            "n_resamples": result.n_resamples,
            "seed": resampled.seed,
            "scheme": resampled.scheme,
            "interval": result.interval,
            **{name: _plain(values) for name, values in resampled.values.items()},
        }
    return record | {"notes": findings.all_notes()}
