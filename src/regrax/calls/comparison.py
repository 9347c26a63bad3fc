"""Several fits in one table."""

from collections.abc import Mapping, Sequence
from typing import Any

from regrax.inputs import checks
from regrax.report.common import status_notes
from regrax.report.tables import Report, number, table
from regrax.results.fit import Fit

MOST_FITS = 100


def side_by_side(fits: Sequence[Fit] | Mapping[Any, Fit] | Fit, *, digits: int = 4) -> Report:
    """One column a fit: coefficients matched by name, with standard errors in parentheses.

    Args:
        fits: Single fits in a list, or in a dict whose keys head the columns; or one batch of
            shape (m,), such as that of `ols_groups`. At most 100.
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
    rows: list[list[Any]] = [["Response", *(fit.outcomes or fit.labels.response for fit in hosts)]]
    coefficients = [dict(zip(f.terms, zip(f.coef, f.se, strict=True), strict=True)) for f in hosts]
    for term in dict.fromkeys(term for fit in hosts for term in fit.terms):
        found = [by_term.get(term) for by_term in coefficients]
        rows.append([term, *(pair and number(pair[0], digits) for pair in found)])
        rows.append(["", *(pair and f"({number(pair[1], digits)})" for pair in found)])
    for title, name in (
        ("Observations", "nobs"),
        ("R-squared", "r2"),
        ("Adjusted R-squared", "adj_r2"),
        ("Standard error of the estimate", "sigma"),
        ("F", "f"),
        ("p of F", "f_p"),
    ):
        rows.append([title, *(number(getattr(fit, name), digits) for fit in hosts)])
    # Only their differences matter, which significant digits would hide in large samples.
    rows += [[x.upper(), *(f"{getattr(fit, x):.2f}" for fit in hosts)] for x in ("aic", "bic")]
    rows.append(["Standard errors", *(fit.labels.covariance for fit in hosts)])
    notes = [f"{name}: {note}" for name, fit in named.items() for note in _notes(fit)]
    title = "Least squares, with standard errors in parentheses"
    return Report(title, [table(["", *named], rows)], notes)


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


def _notes(fit: Fit) -> list[str]:
    notes = ["Weighted."] * fit.labels.weighted
    if fit.df_model == fit.rank > 0:
        notes.append("There is no constant, so R-squared is uncentred.")
    if fit.n_dropped:
        notes.append(f"Rows dropped for missing values: {int(fit.n_dropped):,}.")
    return notes + status_notes(fit.status)
