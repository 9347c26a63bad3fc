"""The one figure that `--plots` writes."""

import io
import math
from typing import Any

import numpy as np

import regrax
from regrax import plots
from regrax.cli.model import Model
from regrax.cli.output import Findings
from regrax.inputs.extras import require
from regrax.plots.canvas import axes_for
from regrax.plots.estimates import draw_intervals
from regrax.report.common import percent

_MOST_PANELS = 9
_ACROSS = 3


def picture(model: Model, findings: Findings, suffix: str) -> bytes:
    figure = require("matplotlib.figure", "plots").Figure(layout="constrained")
    if findings.fit.shape:
        _draw_groups(figure, findings)
    else:
        _draw_model(figure, model, findings)
    file = io.BytesIO()
    figure.savefig(file, format=suffix[1:].lower())
    return file.getvalue()


def _grid(figure: Any, panels: int, height: float) -> Any:
    rows = math.ceil(panels / _ACROSS)
    figure.set_size_inches(13, height * rows)
    return figure.add_gridspec(rows, min(panels, _ACROSS))


def _draw_model(figure: Any, model: Model, findings: Findings) -> None:
    fit, level, resampled, _ = findings
    histograms = min(len(fit.terms), _MOST_PANELS) if resampled else 0
    grid = _grid(figure, 2 * _ACROSS + histograms, 3.6)
    axes = [figure.add_subplot(grid[i, j]) for i in range(2) for j in range(2)]
    options = {name: value for name, value in model.options.items() if name != "cov"}
    influence = regrax.influence(*model.data, **options)
    plots.diagnostics(influence, axes=axes, row_labels=model.rows.numbers)
    results: Any = {"t": fit, "bootstrap": resampled.result} if resampled else fit
    plots.coefficients(results, level=level, ax=figure.add_subplot(grid[:2, 2]))
    for j in range(histograms):
        ax = figure.add_subplot(grid[2 * _ACROSS + j])
        plots.bootstrap(results["bootstrap"], j, level=level, ax=ax)


def _draw_groups(figure: Any, findings: Findings) -> None:
    """A panel for each term, with a line for each group."""
    fit, level, resampled, _ = findings
    terms = fit.terms[:_MOST_PANELS]
    grid = _grid(figure, len(terms), np.clip(1.5 + 0.2 * len(fit), 3.6, 11))
    intervals = {"t": fit.conf_int(level)}
    if resampled:
        intervals["bootstrap"] = resampled.values["conf_int"]
    for j, term in enumerate(terms):
        label = f"Coefficient with its {percent(level)} interval"
        ax = axes_for(figure.add_subplot(grid[j]), term, label)
        series = {name: np.c_[fit.coef[:, j], ends[:, j]] for name, ends in intervals.items()}
        draw_intervals(ax, fit.groups, series, legend=len(series) > 1 and j == 0)
