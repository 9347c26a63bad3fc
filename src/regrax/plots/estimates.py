"""Estimates with their uncertainty."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from regrax.inputs import checks
from regrax.plots.canvas import GUIDE, Axes, axes_for, one_model, plain
from regrax.report.common import percent
from regrax.results.fit import Fit

_MOST_NAMED_LINES = 60


def coefficients(
    results: Any, *, terms: Sequence[str] | None = None, level: float = 0.95, ax: Axes = None
) -> Axes:
    """Coefficients with their intervals, one line a term.

    Args:
        results: A `Fit` or a `Bootstrap`, or a dict of them, whose keys make the legend.
        terms: The names to show. The default leaves out the intercept, unless it is alone.

    >>> import regrax as rx
    >>> from regrax import plots
    >>> plots.coefficients(rx.ols([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7])).get_title()
    'Coefficients with 95% intervals'
    """
    named = results if isinstance(results, Mapping) else {None: results}
    found = {label: _estimates(result, level) for label, result in named.items()}
    known = list(dict.fromkeys(term for by_term in found.values() for term in by_term))
    if terms is None:
        terms = [term for term in known if term != "Intercept"] or known
    chosen = [terms] if isinstance(terms, str) else terms
    terms = [known[checks.term_position(term, known)] for term in chosen]
    ax = axes_for(ax, f"Coefficients with {percent(level)} intervals", "Coefficient")
    series = {
        label: [by_term.get(term, [np.nan] * 3) for term in terms]
        for label, by_term in found.items()
    }
    draw_intervals(ax, terms, series, legend=isinstance(results, Mapping))
    return ax


def draw_intervals(ax: Axes, names: Any, series: Mapping[Any, Any], *, legend: bool) -> None:
    """One line for each name. Each series is (len(names), 3): the estimate and its two ends."""
    ax.axvline(0, **GUIDE)
    dots = []
    for j, values in enumerate(series.values()):
        centre, low, high = np.transpose(values)
        height = np.arange(len(names)) + (j - (len(series) - 1) / 2) * 0.4 / len(series)
        # A bootstrap interval need not contain its estimate, which error bars would require.
        ax.hlines(height, low, high, color=f"C{j}")
        dots += ax.plot(centre, height, "o", color=f"C{j}", ms=5)
    step = -(-len(names) // _MOST_NAMED_LINES)
    ax.set_yticks(range(0, len(names), step), [plain(name) for name in names[::step]])
    ax.set_ylim(len(names) - 0.5, -0.5)
    if legend:
        ax.legend(dots, [plain(label) for label in series])


def _estimates(result: Any, level: float) -> dict[str, Any]:
    """Each term's estimate and the two ends of its interval."""
    result = one_model(result, "conf_int", "rx.ols or rx.bootstrap")
    names, centre = (
        (result.terms, result.coef) if isinstance(result, Fit) else (result.names, result.estimate)
    )
    rows = np.c_[np.ravel(centre), np.reshape(result.conf_int(level), (-1, 2))]
    return dict(zip(names, rows, strict=True))


def bootstrap(result: Any, term: int | str = -1, *, level: float = 0.95, ax: Axes = None) -> Axes:
    """The histogram of one term's resamples, with its estimate and interval.

    The outer 0.1% on each side is left off, so that a few wild resamples do not hide the rest.
    """
    result = one_model(result, "samples", "rx.bootstrap")
    j = checks.term_position(term, result.names)
    estimate, low, high = _estimates(result, level)[result.names[j]]
    samples = result.samples.reshape(len(result.samples), -1)[:, j]
    samples = samples[np.isfinite(samples)]
    ax = axes_for(ax, f"Bootstrap of {result.names[j]}", result.names[j], "Resamples")
    if samples.size:
        ends = np.quantile(samples, [0.001, 0.999], method="nearest")
        flat = np.ptp(ends) <= 1e3 * np.finfo(samples.dtype).eps * abs(ends[0])
        ends = ends + flat * np.array([-0.5, 0.5]) * max(1, abs(ends[0]))
        ax.hist(samples, min(60, int(samples.size**0.5) + 1), range=tuple(ends), alpha=0.6)
    ax.axvline(estimate, color="C1", label="Estimate")
    ax.axvline(low, **GUIDE | {"color": "0.15"}, label=f"{percent(level)} interval")
    ax.axvline(high, **GUIDE | {"color": "0.15"})
    ax.legend(fontsize="small")
    return ax


def rolling(
    fit: Fit, term: int | str = -1, *, times: Any = None, level: float = 0.95, ax: Axes = None
) -> Axes:
    """One coefficient of `ols_rolling` with its band.

    `times`, (n,), places the windows. The default is `fit.ends` if those are dates or numbers, and
    otherwise the position of each window's last row.
    """
    if not isinstance(fit, Fit) or len(fit.shape) != 1:
        raise TypeError("This plot takes a Fit of shape (n,), as rx.ols_rolling returns.")
    fit, j = fit._on_host(), checks.term_position(term, fit.terms)
    times = _placeable(fit.ends) if times is None else times
    x = np.arange(len(fit)) if times is None else np.asarray(times)
    if x.shape != fit.shape:
        raise ValueError(f"times has shape {x.shape}, but there are {len(fit)} windows.")
    title = f"Rolling coefficient with its {percent(level)} band"
    ax = axes_for(ax, title, "Last row of the window" if times is None else "", fit.terms[j])
    ax.axhline(0, **GUIDE)
    (line,) = ax.plot(x, fit.coef[:, j])
    ax.fill_between(x, *fit.conf_int(level)[:, j].T, color=line.get_color(), alpha=0.25, lw=0)
    if x.dtype.kind not in "iuf":
        ax.tick_params("x", labelrotation=30)
    return ax


def _placeable(ends: Any) -> Any:
    if ends is None or ends.dtype.kind in "iufM" or isinstance(ends[0], datetime.date):
        return ends
    return [end.end_time for end in ends] if hasattr(ends[0], "end_time") else None
