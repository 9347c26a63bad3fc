"""Several fits in one table."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np

from regrax.fit.status import Status
from regrax.inputs import checks
from regrax.report.tables import Report, number, table
from regrax.results.fit import Fit

MOST_FITS = 100
_STATISTICS = {
    "nobs": "Observations",
    "r2": "R-squared",
    "adj_r2": "Adjusted R-squared",
    "sigma": "Standard error of the estimate",
    "f": "F",
    "f_p": "p of F",
    "aic": "AIC",
    "bic": "BIC",
}
_TITLES = _STATISTICS | {"r2_within": "R-squared within"}


def side_by_side(
    fits: Sequence[Fit] | Mapping[Any, Fit] | Fit,
    *,
    terms: str | Sequence[str] | None = None,
    statistics: str | Sequence[str] = tuple(_STATISTICS),
    rows: Mapping[str, Sequence[Any]] | None = None,
    digits: int = 4,
) -> Report:
    """One column a fit: coefficients matched by name, with standard errors in parentheses.

    Args:
        fits: Single fits in a list, or in a dict whose keys head the columns; or one batch of
            shape (m,), such as that of `ols_groups`. At most 100.
        terms: The coefficients or factors to show, in order. Each other term but the intercept
            gets one row, which says whether a fit has it.
        statistics: Those to show, of "nobs", "r2", "adj_r2", "sigma", "f", "f_p", "aic" and "bic".
            "r2_within" can be asked for too.
        rows: More rows, by title, each with one number, text or None for each fit.
        digits: Significant digits.

    >>> import regrax as rx
    >>> data = {"x": [0, 1, 2, 3, 4, 5], "z": [1, 0, 0, 1, 1, 0], "y": [1, 3, 2, 5, 4, 7]}
    >>> report = rx.side_by_side([rx.ols("y ~ x", data), rx.ols("y ~ x + z", data)])
    >>> print(*report.splitlines()[7:11], sep="\\n")
    x                                   1.029      1.019
                                     (0.2624)   (0.2994)
    z                                            -0.3269
                                                 (1.023)
    """
    digits = checks.whole("digits", digits, 1, 17)
    named = _named(fits)
    hosts = list(named.values())
    shown = _shown_terms(hosts, terms)
    statistics = [checks.choice("statistics", x, [*_TITLES]) for x in _listed(statistics)]
    lines = [["Response", *(fit.outcomes or fit.labels.response for fit in hosts)]]
    lines += _term_rows(hosts, shown, digits)
    absorbed = [
        [x.name for x in sorted(fit.labels.absorbed, key=lambda x: x.position)] for fit in hosts
    ]
    for name in dict.fromkeys(x for own in absorbed for x in own):
        lines.append([f"{name} effects", *("yes" if name in own else "no" for own in absorbed)])
    for name in statistics:
        lines.append([_TITLES[name], *(_statistic(fit, name, digits) for fit in hosts)])
    lines.append(["Standard errors", *(fit.labels.covariance for fit in hosts)])
    for title, cells in (rows or {}).items():
        if isinstance(cells, str) or not isinstance(cells, Sized) or len(cells) != len(hosts):
            raise ValueError(f"rows[{title!r}] needs one cell for each of the {len(hosts)} fits.")
        lines.append([str(title), *(number(cell, digits) for cell in cells)])
    notes = [f"{x}: {note}" for x, fit in named.items() for note in _notes(fit, shown, statistics)]
    title = "Least squares, with standard errors in parentheses"
    return Report(title, [table(["", *named], lines)], notes)


def _listed(names: str | Sequence[str]) -> Sequence[str]:
    return [names] if isinstance(names, str) else names


def _members(fit: Fit) -> dict[str, list[str]]:
    """The coefficients of each term."""
    names = fit.terms
    return {group.name: [names[j] for j in group.positions] for group in fit.labels.term_groups}


def _shown_terms(fits: list[Fit], chosen: str | Sequence[str] | None) -> list[str]:
    known = list(dict.fromkeys(term for fit in fits for term in fit.terms))
    if chosen is None:
        return known
    groups, shown = [*map(_members, fits)], []
    for name in _listed(chosen):
        members = [term for own in groups for term in own.get(name, ())]
        shown += members or [known[checks.term_position(name, known)]]
    return list(dict.fromkeys(shown))


def _term_rows(fits: list[Fit], shown: list[str], digits: int) -> Iterator[list[Any]]:
    coefficients = [dict(zip(f.terms, zip(f.coef, f.se, strict=True), strict=True)) for f in fits]
    for term in shown:
        found = [by_term.get(term) for by_term in coefficients]
        yield [term, *(pair and number(pair[0], digits) for pair in found)]
        yield ["", *(pair and f"({number(pair[1], digits)})" for pair in found)]
    groups, visible = [*map(_members, fits)], set(shown)
    hidden = (name for own in groups for name, terms in own.items() if not visible >= set(terms))
    for name in dict.fromkeys(hidden):
        yield [name, *("yes" if name in own else "no" for own in groups)]


def _statistic(fit: Fit, name: str, digits: int) -> str:
    value = getattr(fit, name)
    # Only differences in these matter, which significant digits would hide in large samples.
    return f"{value:.2f}" if name in ("aic", "bic") else number(value, digits)


def _named(fits: Any) -> dict[str, Fit]:
    if isinstance(fits, Fit) and not fits.shape:
        fits = [fits]
    if not 0 < len(fits) <= MOST_FITS:
        raise ValueError(f"side_by_side takes 1 to {MOST_FITS} fits, not {len(fits):,}.")
    if not isinstance(fits, Mapping):
        groups = fits.groups if isinstance(fits, Fit) and len(fits.shape) == 1 else None
        numbered = (f"({j + 1})" for j in range(len(fits)))
        fits = dict(zip(numbered if groups is None else groups, fits, strict=True))
    for name, fit in fits.items():
        if not isinstance(fit, Fit) or fit.shape:
            what = f"a batch of shape {fit.shape}" if isinstance(fit, Fit) else type(fit).__name__
            raise TypeError(f"Each column needs one Fit, but {name} is {what}.")
    return {str(name): fit._on_host() for name, fit in fits.items()}


def _notes(fit: Fit, shown: list[str], statistics: Sequence[str]) -> list[str]:
    notes = ["Weighted."] * fit.labels.weighted
    if fit.df_model == fit.rank > 0:
        notes.append("There is no constant, so R-squared is uncentred.")
    if fit.n_dropped:
        notes.append(f"Rows dropped for missing values: {int(fit.n_dropped):,}.")
    # These two explain a NaN, so they are left out with it.
    status = int(fit.status)
    if not {"f", "f_p"} & set(statistics):
        status &= ~int(Status.UNDEFINED_F)
    if not np.isnan(fit.se[np.isin(fit.terms, shown)]).any():
        status &= ~int(Status.UNDEFINED_SE)
    return notes + fit._notes(status)
