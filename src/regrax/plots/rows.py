"""The four residual diagnostics, from the result of `influence`."""

from typing import Any

import numpy as np

from regrax.backend.arrays import Array
from regrax.inputs.extras import require
from regrax.plots.canvas import GUIDE, Axes, axes_for, one_model, plain
from regrax.results.diagnostics import Influence

_LABELLED_ROWS = 3
_MOST_VECTOR_POINTS = 5000


def residuals(influence: Influence, *, ax: Axes = None, row_labels: Any = None) -> Axes:
    """Residuals against fitted values, with their trend: a curve shows a missing term.

    The three most extreme rows are marked with their positions, or their `row_labels`, (n,).
    """
    rows = _checked(influence)
    ax = axes_for(ax, "Residuals against fitted values", "Fitted value", "Residual")
    ax.axhline(0, **GUIDE)
    _scatter(ax, rows.fitted, rows.residuals, abs(rows.residuals), row_labels)
    _trend(ax, rows.fitted, rows.residuals)
    return ax


def qq(influence: Influence, *, ax: Axes = None, row_labels: Any = None) -> Axes:
    """Standardised residuals against normal quantiles: normal errors follow the line."""
    from scipy.special import ndtri

    values = _checked(influence).standardized
    ax = axes_for(ax, "Normal quantiles", "Normal quantile", "Standardised residual")
    n = int(np.count_nonzero(values == values))
    quantiles = np.full(len(values), np.nan)
    quantiles[np.argsort(values)[:n]] = ndtri((np.arange(n) + 0.5) / max(n, 1))
    _scatter(ax, quantiles, values, abs(values), row_labels)
    ax.axline((0, 0), slope=1, **GUIDE)
    return ax


def scale_location(influence: Influence, *, ax: Axes = None, row_labels: Any = None) -> Axes:
    """√|standardised residual| against fitted values: a slope shows unequal variance."""
    rows = _checked(influence)
    ax = axes_for(ax, "Scale and location", "Fitted value", "√|Standardised residual|")
    size = np.sqrt(abs(rows.standardized))
    _scatter(ax, rows.fitted, size, size, row_labels)
    _trend(ax, rows.fitted, size)
    ax.set_ylim(bottom=0)
    return ax


def leverage(influence: Influence, *, ax: Axes = None, row_labels: Any = None) -> Axes:
    """Standardised residuals against leverage, with contours of Cook's distance at 0.5 and 1."""
    rows = _checked(influence)
    ax = axes_for(ax, "Residuals against leverage", "Leverage", "Standardised residual")
    ax.axhline(0, **GUIDE)
    _scatter(ax, rows.leverage, rows.standardized, rows.cooks_d, row_labels)
    ax.set(xlim=(0, ax.get_xlim()[1]), ylim=ax.get_ylim())
    rank = max(int(np.isfinite(rows.dfbetas).any(axis=0).sum()), 1)
    h = np.linspace(0, min(ax.get_xlim()[1], 1), 200)[1:]
    contours = []
    for distance, style in ((0.5, ":"), (1, "-.")):
        bound = np.sqrt(distance * rank * (1 - h) / h)
        x, y = np.r_[h, np.nan, h], np.r_[bound, np.nan, -bound]
        if bound.min() < np.abs(ax.get_ylim()).max():
            contours += ax.plot(x, y, style, color="C3", lw=1, label=f"Cook's distance {distance}")
    if contours:
        ax.legend(handles=contours, loc="lower left", fontsize="small")
    return ax


def diagnostics(influence: Influence, *, axes: Any = None, row_labels: Any = None) -> Any:
    """`residuals`, `qq`, `scale_location` and `leverage` on four axes, (2, 2) by default.

    >>> import regrax as rx
    >>> from regrax import plots
    >>> plots.diagnostics(rx.influence([0, 1, 2, 3, 4, 5], [1, 3, 2, 5, 4, 7])).shape
    (2, 2)
    """
    _checked(influence)
    if axes is None:
        pyplot = require("matplotlib.pyplot", "plots")
        axes = pyplot.subplots(2, 2, figsize=(9, 7), layout="constrained")[1]
    if np.size(axes) != 4:
        raise ValueError(f"axes must hold four axes, not {np.size(axes)}.")
    for draw, ax in zip((residuals, qq, scale_location, leverage), np.ravel(axes), strict=True):
        draw(influence, ax=ax, row_labels=row_labels)
    return axes


def _checked(influence: Any) -> Any:
    return one_model(influence, "cooks_d", "rx.influence(X, y)")


def _scatter(ax: Axes, x: Array, y: Array, extremity: Array, row_labels: Any) -> None:
    labels = np.arange(len(x)) if row_labels is None else np.asarray(row_labels)
    if labels.shape != x.shape:
        raise ValueError(f"row_labels has shape {labels.shape}, but there are {len(x)} rows.")
    many = len(x) > _MOST_VECTOR_POINTS
    ax.plot(x, y, "o", ms=1.5 if many else 4.5, alpha=0.3 if many else 0.7, mew=0, rasterized=many)
    ax.margins(0.08)
    for row in np.argsort(-extremity)[:_LABELLED_ROWS]:
        if np.isfinite(extremity[row]):
            text, point = plain(labels[row]), (x[row], y[row])
            ax.annotate(text, point, (4, 2), textcoords="offset points", fontsize="small")


def _trend(ax: Axes, x: Array, y: Array) -> None:
    """Means of y in bins of x that hold equally many rows."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if (count := min(int(len(rows) ** 0.5), len(rows) // 5, 20)) >= 3:
        bins = np.array_split(rows[np.argsort(x[rows])], count)
        ax.plot([x[b].mean() for b in bins], [y[b].mean() for b in bins], color="C1", lw=1.5)
