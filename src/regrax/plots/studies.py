"""Rates from a simulation, along one parameter of its grid."""

import numbers
from typing import Any

import numpy as np

from regrax.inputs import checks
from regrax.plots.canvas import GUIDE, Axes, axes_for, plain
from regrax.report.common import percent
from regrax.results.simulation import Measure, Simulation, output_names

MOST_CURVES = 20


def power(
    study: Simulation,
    output: Any = None,
    *,
    x: str | None = None,
    alpha: float = 0.05,
    ax: Axes = None,
) -> Axes:
    """`study.rejection_rate(output, alpha=alpha)`, with bars of two Monte Carlo errors.

    `x` names the parameter on the horizontal axis; the default is the one with the most values.
    The other parameters, and the cells of the output, each get a curve.
    """
    alpha = checks.checked_alpha(alpha)
    rate = _checked(study).rejection_rate(output, alpha=alpha)
    ax = _curves(rate, x, ax, f"Power at the {percent(alpha)} level", "Rejection rate")
    ax.axhline(alpha, **GUIDE)
    ax.set_ylim(-0.02, 1.02)
    return ax


def coverage(
    study: Simulation,
    output: Any = None,
    *,
    truth: Any = None,
    x: str | None = None,
    level: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """`study.coverage(output, truth=truth)` as in `power`, with a line at the nominal `level`."""
    level = checks.checked_level(level)
    rate = _checked(study).coverage(output, truth=truth)
    ax = _curves(rate, x, ax, f"Coverage of {percent(level)} intervals", "Coverage")
    ax.axhline(level, **GUIDE)
    return ax


def _checked(study: Any) -> Simulation:
    if not isinstance(study, Simulation):
        raise TypeError(f"This plot takes the result of rx.simulate, not {type(study).__name__}.")
    if not study.grid:
        raise ValueError("A curve needs a parameter to run along: pass simulate a grid.")
    return study


def _curves(rate: Measure, x: str | None, ax: Axes, title: str, y: str) -> Axes:
    grid = rate.grid
    x = max(grid, key=lambda name: len(grid[name])) if x is None else checks.choice("x", x, [*grid])
    axis, points = list(grid).index(x), grid.pop(x)
    values, errors = (np.moveaxis(np.asarray(a), axis, -1) for a in (rate.value, rate.mc_error))
    if (count := values.size // len(points)) > MOST_CURVES:
        raise ValueError(f"That would be {count:,} curves, past the limit of {MOST_CURVES}.")
    outputs = output_names(rate.output, values.shape[len(grid) : -1])
    names = [
        [f"{name} = {grid[name][i]}" for name, i in zip(grid, cell, strict=True)]
        + [output] * (len(outputs) > 1)
        for cell in np.ndindex(values.shape[: len(grid)])
        for output in outputs
    ]
    ax = axes_for(ax, title, x, y)
    numeric = all(isinstance(point, numbers.Real) for point in points)
    places = np.array(points if numeric else range(len(points)), float)
    if not numeric:
        ax.set_xticks(places, [plain(point) for point in points])
    order = np.argsort(places)
    values, errors = (a.reshape(count, -1)[:, order] for a in (values, errors))
    for name, value, error in zip(names, values, errors, strict=True):
        style = {"fmt": "o-" if numeric else "o", "ms": 4, "capsize": 2}
        ax.errorbar(places[order], value, 2 * error, label=plain(", ".join(name)), **style)
    if count > 1:
        ax.legend(fontsize="small")
    return ax
