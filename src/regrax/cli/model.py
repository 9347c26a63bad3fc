"""The model that the options describe, as the frame and arguments of a library call."""

import argparse
import importlib
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import polars as pl

from regrax.cli import files
from regrax.cli.columns import Columns
from regrax.cli.rows import DataRows
from regrax.inputs.tables.formulas import Formula, absorbed_terms, of_columns, parse
from regrax.inputs.tables.syntax import columns_read

_FEWEST_SUSPECT_LEVELS = 6
_IDENTIFIER = re.compile(
    r"(?i:(^|[\W_])id$|^(id[\W_].*|index|row|case|obs|no\.?|nr\.?|#)$)|[a-z]I[Dd]$"
)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"(\d{{4}}([-/.]\d\d?){{2}}|(\d\d?[-/.]){{2}}(\d\d){{1,2}}"
    rf"|(\d\d?\W+{_MONTH}|{_MONTH} \d\d?)\W+(\d\d){{1,2}})([ T]|$)",
    re.IGNORECASE,
)


class Model(NamedTuple):
    # (formula, frame) or (frame, response), as `ols` takes them.
    data: tuple[Any, Any]
    options: dict[str, Any]
    groups: Any
    rows: DataRows


def load(options: argparse.Namespace) -> Model:
    try:
        return _load(options)
    except pl.exceptions.PolarsError as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"Cannot read {options.file}: {reason}") from None


def _load(options: argparse.Namespace) -> Model:
    absorbed = [*absorbed_terms(options.formula or ""), *(x.split(":") for x in options.absorb)]
    if absorbed and (options.groups or options.plots):
        raise ValueError("Absorbed factors do not go with --groups or --plots.")
    labels = [*options.cluster, *filter(None, [options.groups]), *(x for y in absorbed for x in y)]
    amounts = [*filter(None, [options.weights, options.frequencies])]
    named = [*filter(None, [options.y]), *(options.x or ()), *options.factor, *labels, *amounts]
    reading = files.Reading(
        _mentions(named, options.formula),
        frozenset(name.casefold() for name in options.factor + labels),
        options.encoding,
        options.decimal,
        options.sheet,
        options.header_row,
    )
    # polars reads on threads of its own, which leaves Python free to import what comes next.
    with ThreadPoolExecutor(1) as importer:
        importer.submit(
            importlib.import_module, "formulaic" if options.formula else "scipy.special"
        )
        sheet = files.read(options.file, reading)
    sheet = sheet._replace(names=_as_spelt(sheet.names, named))
    rows = DataRows(sheet, options)
    columns = Columns(sheet, rows, options.na, options.decimal)
    others = tuple(x for x in columns.names if x and x not in (*labels, *amounts, options.y))
    if options.formula:
        formula = parse(options.formula, others)
    else:
        formula = of_columns((options.y,), tuple(options.x or others))
        if not options.x and (unnamed := columns.unnamed()):
            rows.notes.append(f"Left out for lack of a name: column {str(unnamed)[1:-1]}.")

    frame = rows.without_totals(_typed_frame(columns, formula, options.factor, labels, amounts))

    def passed(name: str | None) -> Any:
        return name if options.formula or name is None else frame[name]

    cov, groups = options.cov, passed(options.groups)
    common = {
        "intercept": options.intercept,
        "weights": passed(options.weights),
        "frequencies": passed(options.frequencies),
    }
    if options.absorb:
        common["absorb"] = tuple(tuple(map(passed, x.split(":"))) for x in options.absorb)
    if cov is not None:
        common["cov"] = replace(cov, ids=tuple(map(passed, cov.ids))) if options.cluster else cov
    if options.formula:
        # The rest stay as they are, so that a dot or a mistyped name finds them.
        rest = [x for x in others if x not in frame.columns and columns.names.count(x) == 1]
        frame = frame.with_columns(columns.raw(x).alias(x) for x in rest)
        ordered = [frame[x] for x in dict.fromkeys(columns.names) if x in frame.columns]
        return Model((options.formula, pl.DataFrame(ordered)), common, groups, rows)
    # Labels and weights go as columns, not by name, so that they can be predictors too.
    chosen = options.x or _chosen_predictors(frame, others, rows.notes)
    predictors = [frame[x] for x in (options.y, *chosen)]
    return Model((pl.DataFrame(predictors), options.y), common, groups, rows)


def _as_spelt(names: list[str], named: list[str]) -> list[str]:
    """The file's names, in the user's spelling where only letter case or spacing differs."""
    spelt = {files.tidy_name(name).casefold(): name for name in named if name not in names}
    return [name if name in named else spelt.get(name.casefold(), name) for name in names]


def _mentions(names: list[str], formula: str | None) -> Callable[[str], bool]:
    words = re.findall(r"""`([^`]+)`|Q\(["'](.+?)["']\)|([^\W\d][\w.]*)""", formula or "")
    wanted = {files.tidy_name(name).casefold() for name in (*names, *map("".join, words)) if name}
    return lambda cell: cell.casefold() in wanted


def _typed_frame(
    columns: Columns, formula: Formula, factors: list[str], labels: list[str], amounts: list[str]
) -> pl.DataFrame:
    variables = (*formula.responses, *formula.variables)
    named = [x.text for x in variables if not x.computed]
    read = set(columns_read(variables))
    numbers = [x.text for x in formula.responses if not x.computed] + amounts
    for name in (*named, *factors, *labels, *amounts):
        columns.raw(name)
    typed = {}
    for name in dict.fromkeys([*named, *amounts, *(x for x in columns.names if x in read)]):
        if name in factors:
            typed[name] = columns.labels(name)
        elif name not in named and _is_used_as_time(name, variables):
            typed[name] = columns.dates(name)
        else:
            typed[name] = columns.typed(name, must_be_numbers=name in numbers)
            if name in named:
                _refuse_identifier(name, typed[name])
    return pl.DataFrame(typed | {x: columns.labels(x) for x in labels if x not in typed})


def _is_used_as_time(name: str, variables: tuple[Any, ...]) -> bool:
    word = rf"(?<!\w)`?{re.escape(name)}`?(?!\w)"
    return any(re.search(rf"{word}\)?\.dt\b|time={word}|{word} - ", x.text) for x in variables)


def _refuse_identifier(name: str, column: pl.Series) -> None:
    """Names and dates, which would each get a coefficient."""
    first = str(column.drop_nulls()[0])[:60]
    if column.dtype.is_temporal() or (column.dtype == pl.Enum and _DATE.match(first)):
        raise ValueError(
            f"Column {name!r} holds dates, such as {first!r}. Choose the predictors with --x, or "
            "pass --factor for a level for each date."
        )
    if column.dtype == pl.Enum:
        levels = column.drop_nulls().n_unique()
        if levels >= _FEWEST_SUSPECT_LEVELS and 2 * levels > column.count():
            raise ValueError(
                f"Column {name!r} holds text, such as {first!r}, with {levels:,} different values "
                f"in {column.count():,} rows. Choose the predictors with --x, or pass --factor if "
                "these are levels."
            )


def _chosen_predictors(frame: pl.DataFrame, names: tuple[str, ...], notes: list[str]) -> list[str]:
    """Of all the other columns, those that can be meant as predictors."""
    chosen, choose = [], "Choose the predictors with --x."
    for name in names:
        column = frame[name].drop_nulls()
        if column.dtype == pl.Enum and column.n_unique() == 1:
            notes.append(
                f"Column {name!r} was left out, since all its cells are the same. {choose}"
            )
            continue
        chosen.append(name)
        if not column.dtype.is_numeric() or (column.head(1000) % 1 != 0).any():
            continue
        if _IDENTIFIER.search(name) and 2 * column.n_unique() > len(column):
            raise ValueError(f"Column {name!r} seems to identify the rows. {choose}")
        if len(names) > 1 and (column.diff() == 1).all():
            notes.append(f"Column {name!r} counts the rows, and was fitted as a trend. {choose}")
    return chosen
