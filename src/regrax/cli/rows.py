"""Which rows of a sheet are data, and not blanks, footnotes or summaries of the others."""

import argparse
import re

import numpy as np
import polars as pl

from regrax.backend.arrays import Array
from regrax.cli import numerals, totals
from regrax.cli.files import Sheet
from regrax.inputs.checks import listed

_FOOTNOTE = re.compile(r"(sources?|notes?)\s*:", re.IGNORECASE)
_MOST_FOOTNOTES = 20


class DataRows:
    """`cells` has the column "row", then the sheet's by position. `notes` says what is left out."""

    def __init__(self, sheet: Sheet, options: argparse.Namespace) -> None:
        self.notes, self._keeps_totals = list(sheet.notes), options.keep_totals
        # The user has said that this row is data.
        self._last_row = options.last_row
        cells = sheet.cells.rename({name: str(j) for j, name in enumerate(sheet.cells.columns)})
        cells = cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
        self.cells = cells.with_row_index("row", sheet.first_row)
        if all(column.has_nulls() for column in cells):
            self.cells = self.cells.filter(pl.any_horizontal(pl.exclude("row").is_not_null()))
        for row in set(options.skip_rows) - set(self.numbers) if options.skip_rows else ():
            raise ValueError(f"--skip-rows names row {row}, which is not a row of data.")
        if options.skip_rows:
            self.cells = self.cells.filter(~pl.col("row").is_in(options.skip_rows))
        if options.last_row is not None:
            self.cells = self.cells.filter(pl.col("row") <= options.last_row)
        for _ in range(min(_MOST_FOOTNOTES, len(self.cells) - 1) * (options.last_row is None)):
            row, *last = self.cells.row(-1)
            if not _is_footnote(last):
                break
            self._leave_out([row], "a footnote", f"--last-row {row}")
        if self.cells.is_empty():
            raise ValueError("The file has no rows of data.")
        self._labelled = np.zeros(len(self.cells), bool) if options.keep_totals else self._labels()
        if not options.pad_rows:
            self._refuse_any(sheet.short_rows)

    @property
    def numbers(self) -> Array:
        """The file's number for each row."""
        return self.cells["row"].to_numpy()

    def _leave_out(self, rows: list[int], what: str, remedy: str) -> None:
        subject, them = ("Row {} was", "it") if len(rows) == 1 else ("Rows {} were", "them")
        self.notes.append(
            f"{subject.format(listed(rows))} left out as {what}; {remedy} keeps {them}."
        )
        self.cells = self.cells.filter(~pl.col("row").is_in(rows))

    def _refuse_any(self, short_rows: tuple[int, ...]) -> None:
        if short_rows and len(short := np.intersect1d(short_rows, self.numbers[~self._labelled])):
            raise ValueError(
                f"Row {short[0]} has fewer cells than the header, so they may stand in the wrong "
                "columns. Correct it or, if only its last cells are left off, pass --pad-rows."
            )

    def _labels(self) -> Array:
        """The rows that are labelled as summaries. None will be fitted, so their labels can go."""
        text = [column for column in self.cells if column.dtype == pl.String]
        marks = [totals.label_cells(column) for column in text]
        found = np.logical_or.reduce(
            [np.zeros(len(self.cells), bool), *(x.to_numpy() for x in marks)]
        )
        found = totals.with_footer(found, text) & (self.numbers != (self._last_row or 0))
        if found.any():
            # A word in a column of numbers, such as years, would stop that column being read.
            is_word = pl.lit(pl.Series(found)) & pl.col(pl.String).str.contains(r"\p{L}{2}")
            self.cells = self.cells.with_columns(pl.when(~is_word).then(pl.col(pl.String)))
        return found

    def without_totals(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The model's typed columns, response first, less the rows that sum up others.

        A row goes only if its label and its numbers agree. If just one speaks, the user must say.
        """
        numeric, labelled = frame.select(pl.selectors.numeric()), self._labelled
        if self._keeps_totals:
            return frame
        numbers = (
            numeric.cast(pl.Float64).to_numpy() if numeric.width else np.zeros((len(frame), 1))
        )
        if labelled.any():
            doubtful = labelled & ~totals.confirmed(numbers, labelled) & ~np.isnan(numbers[:, 0])
            _refuse(
                self.numbers[doubtful],
                "labelled as a total, but not the sum or mean of the rows nearby",
            )
            self._leave_out(
                self.numbers[labelled].tolist(), "summing up other rows", "--keep-totals"
            )
            frame, numbers = frame.filter(~labelled), numbers[~labelled]
        _refuse(
            np.setdiff1d(self.numbers[totals.unlabelled(numbers)], self._last_row or 0),
            "the sum of other rows, but not labelled as a total",
        )
        return frame


def _refuse(rows: Array, problem: str) -> None:
    if len(rows):
        subject = (
            f"Row {rows[0]} is" if len(rows) == 1 else f"Rows {listed(rows.tolist())} are each"
        )
        numbers = " ".join(map(str, rows[:50]))
        raise ValueError(
            f"{subject} {problem}. Pass --skip-rows {numbers} to leave that out, or --keep-totals "
            "to take as data every row that is not skipped."
        )


def renumbered(message: str, numbers: Array) -> str:
    """The library counts its rows from 0; users count the file's from 1."""
    return re.sub(
        r"""("[^"]*"|'[^']*')|in row (\d+)(?:, column \d+)?""",
        lambda found: found[1] or f"in row {numbers[int(found[2])]}",
        message,
    )


def _is_footnote(cells: list[object]) -> bool:
    first, *others = (cell for cell in cells if cell is not None)
    if not isinstance(first, str) or 1 + len(others) == len(cells):
        return False
    # Separators in its text split a footnote into cells.
    return bool(_FOOTNOTE.match(first)) or not (others or numerals.holds_numbers([first]))
