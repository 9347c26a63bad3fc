"""Which rows of a sheet are data, and not blanks, footnotes or totals."""

import argparse
import re

import numpy as np
import polars as pl

from regrax.backend.arrays import Array
from regrax.cli import numerals, totals
from regrax.cli.files import Sheet
from regrax.inputs.checks import listed

_FOOTNOTE = re.compile(r"(sources?|notes?)\s*:", re.IGNORECASE)
_MOST_FOOTER_ROWS = 20


class DataRows:
    """`cells` has the column "row", then the sheet's by position. `notes` says what is left out."""

    def __init__(self, sheet: Sheet, options: argparse.Namespace) -> None:
        self.notes = list(sheet.notes)
        self._last_row, self._keeps_totals = options.last_row, options.keep_totals
        cells = sheet.cells.rename({name: str(j) for j, name in enumerate(sheet.cells.columns)})
        cells = cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
        self.cells = cells.with_row_index("row", sheet.first_row)
        if all(column.has_nulls() for column in cells):
            self.cells = self.cells.filter(pl.any_horizontal(pl.exclude("row").is_not_null()))
        text = () if options.keep_totals else cells.select(pl.col(pl.String))
        # The columns in which a row may be labelled as a total.
        self._suspects = [x.name for x in text if x.str.contains(totals.WORDS).any()]
        if options.last_row is None:
            self._leave_out_footer()
        else:
            self.cells = self.cells.filter(pl.col("row") <= options.last_row)
        self._leave_out_totals_among_numbers()
        if self.cells.is_empty():
            raise ValueError("The file has no rows of data.")
        if sheet.short_rows and not options.pad_rows:
            self._refuse_any(sheet.short_rows)

    @property
    def numbers(self) -> Array:
        """The file's number for each row."""
        return self.cells["row"].to_numpy()

    def _leave_out(self, positions: Array, what: str, remedy: str) -> None:
        rows = self.numbers[positions].tolist()
        subject, them = ("Row {} was", "it") if len(rows) == 1 else ("Rows {} were", "them")
        self.notes.append(
            f"{subject.format(listed(rows))} left out as {what}; {remedy} keeps {them}."
        )
        self.cells = self.cells.filter(~pl.col("row").is_in(rows))

    def _refuse_any(self, short_rows: tuple[int, ...]) -> None:
        if len(short := np.intersect1d(short_rows, self.numbers)):
            raise ValueError(
                f"Row {short[0]} has fewer cells than the header, so they may stand in the wrong "
                "columns. Correct it or, if only its last cells are left off, pass --pad-rows."
            )

    def _leave_out_footer(self) -> None:
        for _ in range(min(_MOST_FOOTER_ROWS, len(self.cells) - 1)):
            row, *last = self.cells.row(-1)
            if _is_footnote(last):
                self._leave_out([-1], "a footnote", f"--last-row {row}")
            elif any(_ends_in_summary(self.cells[name]) for name in self._suspects):
                self._leave_out([-1], "a summary of the others", f"--last-row {row}")
            else:
                break

    def _leave_out_totals_among_numbers(self) -> None:
        """In a column of numbers, such as years, the word cannot be data."""
        for name in self._suspects:
            column = self.cells[name]
            if numerals.holds_numbers(column.head(numerals.SAMPLE_ROWS).drop_nulls().to_list()):
                labelled = totals.matching([column], totals.BARE_TOTAL)
                if labelled.any():
                    self._leave_out(labelled, "summing up other rows", "--keep-totals")

    def without_totals(self, frame: pl.DataFrame) -> pl.DataFrame:
        """The model's typed columns, response first, less the rows that sum up others."""
        numeric = [column for column in frame if column.dtype.is_numeric()]
        if self._keeps_totals or not numeric:
            return frame
        found = self._labelled_totals(numeric) if self._suspects else np.zeros(len(frame), bool)
        if not found.any():
            found[totals.unlabelled(numeric)] = True
        if self.numbers[found].tolist() in ([], [self._last_row]):
            return frame
        self._leave_out(found, "summing up other rows", "--keep-totals")
        return frame.filter(~found)

    def _labelled_totals(self, numeric: list[pl.Series]) -> Array:
        text = [self.cells[name] for name in self._suspects]
        named = totals.matching(text, totals.TOTAL)
        any_summary = named | totals.matching(text, totals.OTHER_SUMMARY, in_runs=False)
        if not any_summary.any():
            return any_summary
        values = np.column_stack([column.cast(pl.Float64).to_numpy() for column in numeric])
        # Rows with a gap are dropped whatever they are.
        complete = ~np.isnan(values).any(axis=1)
        for labelled in (any_summary, named):
            confirmed = totals.summarises(values, labelled)
            doubtful = labelled & complete & ~confirmed
            if confirmed.any() and not doubtful.any():
                return labelled
        doubtful &= self.numbers != self._last_row
        # A film called Total Recall is data, but not a wrong subtotal among right ones.
        if confirmed.sum() < doubtful.sum():
            refused = doubtful & totals.matching(text, totals.BARE_TOTAL)
        else:
            refused = doubtful
        if refused.any():
            raise ValueError(
                f"Row {self.numbers[refused][0]} is labelled as a total, but is not the sum or "
                "mean of the rows beside it. Remove it or, if it is data, pass --keep-totals."
            )
        if kept := self.numbers[named & complete].tolist():
            self.notes.append(f"Kept as data, though a cell says total: row {listed(kept)}.")
        return np.zeros(len(named), bool)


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


def _ends_in_summary(column: pl.Series) -> bool:
    """Whether the last cell calls its row a summary, by a word that no other cell has."""
    return column[-1:].str.contains(totals.BARE_SUMMARY).any() and (column == column[-1]).sum() == 1
