"""The summary of a `Scan`."""

from typing import Any

import numpy as np

from regrax.backend.arrays import Array
from regrax.report.common import digest, status_notes
from regrax.report.tables import Report, table

_MOST_LISTED = 10


def scan_report(labels: Any, candidates: Array, columns: dict[str, Array], status: Array) -> Report:
    names, columns = np.ravel(candidates), {title: np.ravel(x) for title, x in columns.items()}
    strongest = np.argsort(columns["log_p"], kind="stable")[:_MOST_LISTED]
    rows = [[str(names[j]), *(x[j] for x in columns.values())] for j in strongest]
    tables = [table(["Strongest candidates", *columns], rows)]
    if len(names) > _MOST_LISTED:
        tables.append(digest("All candidates", columns.items()))
    adjusted = [*labels.terms, *(factor.name for factor in labels.absorbed)]
    notes = [
        f"Adjusted for: {', '.join(adjusted) or 'nothing'}.",
        f"Standard errors: {labels.covariance}.",
        "The p-values are not adjusted for the number of tests; see adjust_p.",
    ]
    title = f"Scan for {labels.response}: {len(names):,} candidate{'s' * (len(names) != 1)}"
    return Report(title, tables, notes + status_notes(status, None, np.asarray(candidates)))
