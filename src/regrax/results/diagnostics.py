"""`Influence` and `Diagnostics`."""

from typing import Any

import numpy as np

from regrax.core.arrays import Array
from regrax.report.common import batch_title, digest, rows_table, status_notes
from regrax.report.tables import Report, number, table
from regrax.results.base import Result, field, tidy_frame
from regrax.results.hypotheses import Test


class Influence(Result):
    """Each row's influence on the fit; NaN for a row that was left out or has leverage 1.

    With e = √w · residual, h the leverage, and s(i) the sigma of a fit without the row. Under
    `frequencies` the values are those of one of the row's copies.
    """

    fitted = field("fitted", "(..., n) x'b.")
    residuals = field("residuals", "(..., n) y - x'b.")
    leverage = field("leverage", "(..., n) h = w x' (X'WX)⁻¹ x.")
    standardized = field("standardized", "(..., n) Internally studentised, e / (sigma √(1 - h)).")
    studentized = field("studentized", "(..., n) Externally studentised, e / (s(i) √(1 - h)).")
    cooks_d = field("cooks_d", "(..., n) standardized² h / (rank (1 - h)).")
    dffits = field("dffits", "(..., n) studentized √(h / (1 - h)).")
    dfbetas = field("dfbetas", "(..., n, p) (b - b(i)) / (s(i) √diag (X'WX)⁻¹).")
    press = field("press", "(...) The sum of squared leave-one-out errors, Σ (e / (1 - h))².")

    def _columns(self) -> dict[str, Array]:
        return {name: getattr(self, name) for name in self._arrays._fields[:7]}

    def summary(self) -> Report:
        """The spread of each measure and, for one model, the rows of largest Cook's distance."""
        host = self._on_host()
        columns = host._columns()
        spread = list(columns.items()) + ([("press", host.press)] if self.shape else [])
        tables, notes = [digest("Over rows", spread)], status_notes(host.status)
        if not self.shape:
            worst = np.argsort(-host.cooks_d)[:5]
            tables.append(rows_table("Row", {n: x[worst] for n, x in columns.items()}, worst))
            notes.insert(0, f"PRESS: {number(host.press)}.")
        return Report(batch_title("Influence", self.shape), tables, notes)

    def to_frame(self) -> Any:
        """A pandas frame with one row for each model and row of the data."""
        betas = {f"dfbetas_{t}": self.dfbetas[..., j] for j, t in enumerate(self.labels.terms)}
        rows = {"row": range(self.leverage.shape[-1])}
        return tidy_frame(self.shape, rows, self._columns() | betas)

    def _describe(self) -> str:
        return f"leverage={self.leverage}, cooks_d={self.cooks_d}"


def _finding(name: str, doc: str) -> Any:
    def read(self: "Diagnostics") -> Any:
        if name not in self._arrays.results:
            raise AttributeError(f"{name} was not computed; ask for it with tests=.")
        value = self._arrays.results[name]
        return Test(value, name) if isinstance(value, tuple) else value

    return property(read, doc=doc)


class Diagnostics(Result):
    """Tests on the weighted residuals e = √w · (y - Xb)."""

    durbin_watson = _finding("durbin_watson", "(...) Σ (e_t - e_{t-1})² / Σ e².")
    breusch_godfrey = _finding("breusch_godfrey", "`Test`: n R² of e on X and its own lags.")
    breusch_pagan = _finding("breusch_pagan", "`Test`: Koenker's n R² of e² on X.")
    breusch_pagan_original = _finding(
        "breusch_pagan_original", "`Test`: half the explained SS of e² / mean(e²) on X."
    )
    white = _finding("white", "`Test`: n R² of e² on X, its squares and its products.")
    jarque_bera = _finding("jarque_bera", "`Test`: n/6 (skewness² + (kurtosis - 3)² / 4).")
    skewness = _finding("skewness", "(...) The third standardised moment of e.")
    kurtosis = _finding("kurtosis", "(...) The fourth standardised moment of e; 3 if normal.")
    reset = _finding("reset", "`Test`: F for adding powers of the fitted values to X.")

    def _columns(self) -> dict[str, Array]:
        found = [getattr(self._on_host(), name) for name in self._arrays.results]
        nothing = np.full(self.shape, np.nan)
        rows = [x._columns() if isinstance(x, Test) else {"statistic": x} for x in found]
        titles = ("statistic", "df", "df_denominator", "p")
        return {title: np.stack([row.get(title, nothing) for row in rows], -1) for title in titles}

    def summary(self) -> Report:
        """The tests as a readable report."""
        host, names = self._on_host(), list(self._arrays.results)
        found = {name: getattr(host, name) for name in names}
        if self.shape:
            spread = [(f"p: {n}", x.p) if isinstance(x, Test) else (n, x) for n, x in found.items()]
            block = digest("", spread)
        else:
            rows = [
                [n, x.statistic, x.df, x.df_denominator, x.p] if isinstance(x, Test) else [n, x]
                for n, x in found.items()
            ]
            block = table(["", "statistic", "df", "denominator df", "p"], rows)
        return Report(batch_title("Residual tests", self.shape), [block], status_notes(self.status))

    def to_frame(self) -> Any:
        """A pandas frame with one row for each model and test."""
        return tidy_frame(self.shape, {"test": list(self._arrays.results)}, self._columns())

    def _describe(self) -> str:
        return ", ".join(self._arrays.results)
