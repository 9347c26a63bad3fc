"""`regrax fit`: read, fit, resample, write."""

import argparse
import io
import math
import re
import sys
import time
import warnings
from typing import Any

import numpy as np

import regrax
from regrax import plots
from regrax.cli.model import Model, load
from regrax.cli.output import Findings, Resampled, rendered
from regrax.inputs.extras import require

_MOST_HISTOGRAMS = 9


def run(options: argparse.Namespace) -> None:
    if options.plots:
        require("matplotlib", "plots")
    model = load(options)
    # Whatever a warning would say is among the notes.
    with warnings.catch_warnings(action="ignore", category=regrax.RegraxWarning):
        try:
            findings = _findings(model, options)
        except (ValueError, TypeError) as error:
            raise ValueError(_with_file_rows(str(error), model)) from None
        picture = _picture(model, findings, options.plots.suffix) if options.plots else None
    text = rendered(findings, options.format)
    if picture is not None:
        with options.plots.open("xb") as file:
            file.write(picture)
    if options.output:
        with options.output.open("xb") as file:
            file.write(text.encode())
    else:
        # A console that cannot show a column's name must not cost the user the results.
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    if options.format == "csv":
        for note in findings.all_notes():
            print(f"regrax: note: {note}", file=sys.stderr)


def _with_file_rows(message: str, model: Model) -> str:
    """The library counts the frame's rows from 0; users count the file's from 1."""
    return re.sub(
        r"""("[^"]*"|'[^']*')|in row (\d+)(?:, column \d+)?""",
        lambda found: found[1] or f"in row {model.columns.rows[int(found[2])]}",
        message,
    )


def _findings(model: Model, options: argparse.Namespace) -> Findings:
    if model.groups is None:
        fit = regrax.ols(*model.data, **model.options)
    else:
        fit = regrax.ols_groups(*model.data, model.groups, **model.options)
    if not np.any(fit.nobs):
        raise ValueError("No row has a value in every column of the model.")
    resampled = _resampled(model, options) if options.bootstrap else None
    return Findings(fit, options.level, resampled, model.columns.notes)


def _resampled(model: Model, options: argparse.Namespace) -> Resampled:
    chosen: dict[str, Any] = {
        x: getattr(options, x) for x in ("scheme", "interval") if getattr(options, x)
    }
    seed, start = options.seed or 0, time.perf_counter()
    X, y = model.data
    result = regrax.bootstrap(
        X, y, key=seed, n_resamples=options.bootstrap, **chosen, **model.options
    )
    return Resampled(result, seed, time.perf_counter() - start)


def _picture(model: Model, findings: Findings, suffix: str) -> bytes:
    options = {name: value for name, value in model.options.items() if name != "cov"}
    fit, level, resampled, _ = findings
    shown = range(min(len(fit.terms), _MOST_HISTOGRAMS) if resampled else 0)
    n_rows = 2 + math.ceil(len(shown) / 3)
    figure = require("matplotlib.figure", "plots").Figure((13, 3.6 * n_rows), layout="constrained")
    grid = figure.add_gridspec(n_rows, 3)
    axes = [figure.add_subplot(grid[i, j]) for i in range(2) for j in range(2)]
    influence = regrax.influence(*model.data, **options)
    plots.diagnostics(influence, axes=axes, row_labels=model.columns.rows)
    results: Any = {"t": fit, "bootstrap": resampled.result} if resampled else fit
    plots.coefficients(results, level=level, ax=figure.add_subplot(grid[:2, 2]))
    for j in shown:
        ax = figure.add_subplot(grid[2 + j // 3, j % 3])
        plots.bootstrap(results["bootstrap"], j, level=level, ax=ax)
    picture = io.BytesIO()
    figure.savefig(picture, format=suffix[1:].lower())
    return picture.getvalue()
