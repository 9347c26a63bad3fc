"""The options of `regrax fit`, and the checks that need no data."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import regrax
from regrax.inputs import checks

MISSING_MARKS = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", ".")
COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "CR0", "CR1", "CR2", "CR3", "newey-west")
FORMATS = {
    "text": (),
    "json": (".json",),
    "csv": (".csv",),
    "html": (".html", ".htm"),
    "markdown": (".md",),
    "latex": (".tex",),
}
_OTHER_PROGRAMS = (".xlsx", ".xlsm", ".xls", ".ods", ".docx", ".doc", ".parquet")
PICTURES = (".png", ".svg", ".pdf")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See: {self.prog} --help")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="regrax", description="Multiple linear regression of a table.")
    parser.add_argument("--version", action="version", version=f"regrax {regrax.__version__}")
    fit = parser.add_subparsers(dest="command", required=True).add_parser(
        "fit",
        help="fit a model to a file",
        description="Fit a linear model to a table and report its statistics.",
        usage="%(prog)s FILE (--y COLUMN [--x COLUMN ...] | --formula FORMULA) [options]",
        allow_abbrev=False,
    )
    fit.prog = "regrax fit"
    fit.add_argument("file", metavar="FILE", help="CSV, TSV, xlsx or Parquet; - for standard input")
    column: dict[str, Any] = {"metavar": "COLUMN"}
    columns: dict[str, Any] = column | {"nargs": "+", "action": "extend"}

    add = fit.add_argument_group("model").add_argument
    add("--y", **column, help="the response")
    add("--x", **columns, help="the predictors (default: all other columns)")
    add("--formula", help="such as 'y ~ log(x) + region'. It runs as Python: use one you trust")
    add("--factor", **columns, default=[], help="columns whose values are labels, not numbers")
    add(
        "--absorb",
        **columns,
        default=[],
        help="factors with effects that are not shown; a:b combines",
    )
    add("--no-intercept", dest="intercept", action="store_false", help="fit no constant")
    add("--weights", **column, help="precisions: a row's error variance is sigma^2 / w")
    add("--frequencies", **column, help="how many times each row was observed")
    add("--groups", **column, help="fit one model for each label")

    add = fit.add_argument_group("inference").add_argument
    add("--cov", help=f"one of {', '.join(COVARIANCES)} (default: classical; CR1 with --cluster)")
    add("--cluster", **columns, default=[], help="up to four columns of cluster labels")
    add("--lags", type=int, metavar="N", help="Newey-West errors with this longest lag")
    add("--level", type=float, default=0.95, help="of the intervals (default: 0.95)")
    add("--bootstrap", type=int, metavar="N", help="add intervals from N resamples")
    add("--scheme", help="pairs, residual, wild or bayesian (default: pairs, following --cov)")
    add("--interval", help="studentized (the default), percentile, basic, normal or bca")
    add("--seed", type=int, metavar="N", help="of the bootstrap (default: 0)")

    add = fit.add_argument_group("reading").add_argument
    add("--encoding", help="needed unless the file is UTF-8, UTF-16 or Windows-1252")
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, . or ,")
    add("--sheet", metavar="NAME", help="of a workbook (default: the first that has the columns)")
    add("--header-row", type=int, metavar="N", help="the row that names the columns, from 1")
    add("--last-row", type=int, metavar="N", help="the last row of data")
    rows: dict[str, Any] = columns | {"metavar": "N", "type": int, "default": []}
    add("--skip-rows", **rows, help="rows to leave out, such as one of units")
    add("--keep-totals", action="store_true", help="take rows that look like totals as data")
    add("--pad-rows", action="store_true", help="take the last cells of a short row as missing")
    marks = f"more that means missing, beside {' '.join(MISSING_MARKS)}; alone, only empty cells do"
    add("--na", nargs="*", action="extend", metavar="TEXT", help=marks)

    add = fit.add_argument_group("output").add_argument
    add("--format", choices=[*FORMATS], help="(default: by the ending of --output, or text)")
    add("--output", type=Path, metavar="FILE", help="a new file (default: standard output)")
    add("--plots", type=Path, metavar="FILE", help="a new .png, .svg or .pdf file of diagnostics")
    return parser


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    options = _parser().parse_args(argv)
    if (options.y is None) == (options.formula is None) or (options.x and options.formula):
        raise ValueError("Give the model either as --y, with or without --x, or as --formula.")
    if options.x and len({options.y, *options.x}) <= len(options.x):
        raise ValueError("A column is named twice among --y and --x.")
    checks.checked_level(options.level)
    for name in ("bootstrap", "header_row", "last_row"):
        if getattr(options, name) is not None:
            checks.whole("--" + name.replace("_", "-"), getattr(options, name))
    for name in ("scheme", "interval", "seed"):
        if getattr(options, name) is not None and not options.bootstrap:
            raise ValueError(f"--{name} belongs to the bootstrap: add --bootstrap N.")
    options.cov = _covariance(options)
    options.na = [] if options.na == [] else [*MISSING_MARKS, *(options.na or ())]
    options.format = _format(options.format, options.output)
    _check_targets(options.output, options.plots)
    return options


def _covariance(options: argparse.Namespace) -> Any:
    """None leaves each call its own default."""
    if not (options.cov or options.cluster) and options.lags is None:
        return None
    implied = "CR1" if options.cluster else "newey-west"
    name = checks.choice("--cov", options.cov or implied, COVARIANCES)
    if name.startswith("CR") != bool(options.cluster):
        raise ValueError("--cluster and --cov CR0 to CR3 go together.")
    if options.lags is not None and name != "newey-west":
        raise ValueError("--lags goes with --cov newey-west.")
    if len(options.cluster) > 4:
        raise ValueError(f"--cluster takes up to four columns, not {len(options.cluster)}.")
    if options.cluster:
        return regrax.Cluster(tuple(options.cluster), name)
    return regrax.NeweyWest(options.lags) if name == "newey-west" else name


def _format(chosen: str | None, output: Path | None) -> str:
    ending = output.suffix.lower() if output else ""
    if ending in (*_OTHER_PROGRAMS, *PICTURES):
        raise ValueError(
            f"--output cannot write a {ending} file. A spreadsheet opens .csv, a word processor "
            ".html, and --plots makes pictures."
        )
    return chosen or next((name for name, endings in FORMATS.items() if ending in endings), "text")


def _check_targets(output: Path | None, plots: Path | None) -> None:
    """Refuse before the work what would be refused after it."""
    if plots and plots.suffix.lower() not in PICTURES:
        raise ValueError(f"--plots needs a file that ends in {', '.join(PICTURES)}.")
    if plots and output and plots.resolve() == output.resolve():
        raise ValueError("--output and --plots need different files.")
    for path in filter(None, (output, plots)):
        if os.path.lexists(path):
            raise ValueError(f"{path} exists, and regrax overwrites nothing. Choose another name.")
        if not path.parent.is_dir():
            raise ValueError(f"There is no folder {path.parent} to write {path.name} in.")
