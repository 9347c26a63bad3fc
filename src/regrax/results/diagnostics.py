"""`Influence` and `Diagnostics`."""

import functools
from typing import Any

import numpy as np

from regrax.backend.arrays import Array
from regrax.inference.influence import ROW_MEASURES
from regrax.report.common import batch_title, digest, rows_table, status_notes
from regrax.report.tables import Report, number, table
from regrax.results.base import Result, read_only, tidy_frame
from regrax.results.hypotheses import Test


def _finding(option: str, name: str, doc: str) -> Any:
    """An attribute that is there only if the call's `option` included it."""

    def read(self: Result) -> Any:
        if name not in self._arrays.results:
            raise AttributeError(f"{name} was not computed; ask for it with {option}=.")
        value = self._arrays.results[name]
        return Test(value, name) if isinstance(value, tuple) else read_only(value)

    return property(read, doc=doc)


_measure = functools.partial(_finding, "measures")
_test = functools.partial(_finding, "tests")


class Influence(Result):
    """Each row's influence on the fit; NaN for a row that was left out or has leverage 1.

    With e = √w · residual, h the leverage, and s(i) the sigma of a fit without the row. Under
    `frequencies` the values are those of one of the row's copies.
    """

    fitted = _measure("fitted", "(..., n) x'b.")
    residuals = _measure("residuals", "(..., n) y - x'b.")
    leverage = _measure("leverage", "(..., n) h = w x' (X'WX)⁻¹ x.")
    standardized = _measure(
        "standardized", "(..., n) Internally studentised, e / (sigma √(1 - h))."
    )
    studentized = _measure("studentized", "(..., n) Externally studentised, e / (s(i) √(1 - h)).")
    cooks_d = _measure("cooks_d", "(..., n) standardized² h / (rank (1 - h)).")
    dffits = _measure("dffits", "(..., n) studentized √(h / (1 - h)).")
    dfbetas = _measure("dfbetas", "(..., n, p) (b - b(i)) / (s(i) √diag (X'WX)⁻¹).")
    press = _measure("press", "(...) The sum of squared leave-one-out errors, Σ (e / (1 - h))².")

    def _columns(self) -> dict[str, Array]:
        found = self._arrays.results
        return {name: found[name] for name in ROW_MEASURES if name in found}

    def summary(self) -> Report:
        """The spread of each measure and, for one model, the rows of largest Cook's distance."""
        host = self._on_host()
        columns, press = host._columns(), host._arrays.results.get("press")
        spread, notes = list(columns.items()), status_notes(host.status)
        if press is not None and self.shape:
            spread.append(("press", press))
        elif press is not None:
            notes.insert(0, f"PRESS: {number(press)}.")
        tables = [digest("Over rows", spread)] if spread else []
        if not self.shape and "cooks_d" in columns:
            worst = np.argsort(-host.cooks_d)[:5]
            tables.append(rows_table("Row", {n: x[worst] for n, x in columns.items()}, worst))
        return Report(batch_title("Influence", self.shape), tables, notes)

    def to_frame(self) -> Any:
        """A pandas frame with one row for each model and row of the data."""
        columns = self._columns()
        if "dfbetas" in self._arrays.results:
            terms = enumerate(self.labels.terms)
            columns |= {f"dfbetas_{term}": self.dfbetas[..., j] for j, term in terms}
        if not columns:
            raise ValueError("No measure of the rows was computed; ask for some with measures=.")
        n = next(iter(columns.values())).shape[-1]
        return tidy_frame(self.shape, {"row": range(n)}, columns)

    def _describe(self) -> str:
        columns = self._columns()
        shown = [f"{name}={columns[name]}" for name in ("leverage", "cooks_d") if name in columns]
        return ", ".join(shown or self._arrays.results)


class Diagnostics(Result):
    """Tests on the weighted residuals e = √w · (y - Xb)."""

    durbin_watson = _test("durbin_watson", "(...) Σ (e_t - e_{t-1})² / Σ e².")
    breusch_godfrey = _test("breusch_godfrey", "`Test`: n R² of e on X and its own lags.")
    breusch_pagan = _test("breusch_pagan", "`Test`: Koenker's n R² of e² on X.")
    breusch_pagan_original = _test(
        "breusch_pagan_original", "`Test`: half the explained SS of e² / mean(e²) on X."
    )
    white = _test("white", "`Test`: n R² of e² on X, its squares and its products.")
    jarque_bera = _test("jarque_bera", "`Test`: n/6 (skewness² + (kurtosis - 3)² / 4).")
    skewness = _test("skewness", "(...) The third standardised moment of e.")
    kurtosis = _test("kurtosis", "(...) The fourth standardised moment of e; 3 if normal.")
    reset = _test("reset", "`Test`: F for adding powers of the fitted values to X.")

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
