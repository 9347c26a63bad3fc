"""`regrax fit`: read, fit, resample, write."""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np

import regrax
from regrax.cli.model import Model, load
from regrax.cli.output import Findings, rendered
from regrax.cli.picture import picture
from regrax.cli.resampling import resample
from regrax.cli.rows import renumbered
from regrax.inputs.extras import require


def run(options: argparse.Namespace) -> None:
    if options.plots:
        require("matplotlib", "plots")
    model = load(options)
    # Whatever a warning would say is among the notes.
    with warnings.catch_warnings(action="ignore", category=regrax.RegraxWarning):
        try:
            findings = _findings(model, options)
        except (ValueError, TypeError) as error:
            raise ValueError(renumbered(str(error), model.rows.numbers)) from None
        drawn = picture(model, findings, options.plots.suffix) if options.plots else None
    text = rendered(findings, options.format)
    files = {options.plots: drawn, options.output: text.encode()}
    _write_all({path: content for path, content in files.items() if path and content})
    if not options.output:
        # A console that cannot show a column's name must not cost the user the results.
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    if options.format == "csv":
        for note in findings.all_notes():
            print(f"regrax: note: {note}", file=sys.stderr)


def _write_all(files: dict[Path, bytes]) -> None:
    """All or none, so that nothing is left to block another try."""
    made = []
    try:
        for path, content in files.items():
            with path.open("xb") as file:
                made.append(path)
                file.write(content)
    except BaseException as error:
        for each in made:
            each.unlink()
        if isinstance(error, OSError):
            error.filename = str(path)
        raise


def _findings(model: Model, options: argparse.Namespace) -> Findings:
    if model.groups is None:
        fit = regrax.ols(*model.data, **model.options)
    else:
        fit = regrax.ols_groups(*model.data, model.groups, **model.options)
    if not np.any(fit.nobs):
        raise ValueError("No row has a value in every column of the model.")
    if not options.bootstrap:
        return Findings(fit, options.level, None, model.rows.notes)
    resampled = resample(model, fit, options)
    return Findings(fit, options.level, resampled, model.rows.notes + resampled.notes)
