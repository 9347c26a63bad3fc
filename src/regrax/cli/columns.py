"""From cells to typed columns: numbers, or labels."""

from collections.abc import Sequence

import polars as pl

from regrax.cli import numerals
from regrax.cli.files import Sheet
from regrax.cli.rows import DataRows
from regrax.inputs import checks
from regrax.inputs.checks import listed

_ISO_DATE = r"^\d{4}-\d\d-\d\d([ T]\d\d:\d\d:\d\d(\.\d+)?)?$"
_TRUTHS = {"true": True, "false": False}


class Columns:
    """A sheet's columns, at its rows of data. Whatever is assumed joins the notes of `rows`."""

    def __init__(
        self, sheet: Sheet, rows: DataRows, missing: Sequence[str], decimal: str | None
    ) -> None:
        self.names, self._uses_point = sheet.names, sheet.uses_point
        self._rows, self._missing, self._decimal = rows, list(missing), decimal

    @property
    def _cells(self) -> pl.DataFrame:
        return self._rows.cells

    def unnamed(self) -> list[int]:
        """The columns, from 1, that hold something but have no name."""
        return [j + 1 for j, x in enumerate(self.names) if not x and self._cells[str(j)].count()]

    def raw(self, name: str) -> pl.Series:
        if name not in self.names:
            known = [x for x in self.names if x]
            hint = checks.suggestion(name, known) or f" The columns are {listed(known)}."
            raise ValueError(f"There is no column {name!r}.{hint}")
        if self.names.count(name) > 1:
            raise ValueError(f"Several columns are named {name!r}. Rename all but one.")
        return self._cells[str(self.names.index(name))]

    def _without_missing(self, text: pl.Series) -> pl.Series:
        return text.replace(self._missing, None) if self._missing else text

    def _present(self, name: str) -> pl.Series:
        cells = self.raw(name)
        cells = self._without_missing(cells) if cells.dtype == pl.String else cells
        if cells.dtype.is_nested():
            raise ValueError(f"Column {name!r} holds {cells.dtype}, not numbers or labels.")
        if not cells.count():
            raise ValueError(f"Column {name!r} has no values. Leave it out of the model.")
        return cells

    def labels(self, name: str) -> pl.Series:
        """A column as categories, in numerical order if they are numbers."""
        raw, cells = self.raw(name), self._present(name)
        if cells.dtype == pl.Enum:
            return cells
        if lost := cells.null_count() - raw.null_count():
            marks = listed(raw.filter(cells.is_null()).drop_nulls().unique().sort().to_list())
            self._rows.notes.append(
                f"In {name!r}, {marks} was read as missing in {lost:,} of the rows; an empty "
                "--na keeps it as a label."
            )
        text = (cells.fill_nan(None) if cells.dtype.is_float() else cells).cast(pl.String)
        # Labels that look alike are one level.
        spellings = text.drop_nulls().unique()
        tidy = spellings.str.replace_all(r"[\s\x00]+", " ").str.strip_chars().str.normalize("NFC")
        if (tidy != spellings).any():
            text = text.replace(spellings, tidy)
        levels = tidy.unique().sort()
        if (alike := levels.filter(levels.str.to_lowercase().is_duplicated())).len():
            self._rows.notes.append(
                f"In {name!r}, {listed(alike.to_list())} are separate labels, though some differ "
                "only in letter case."
            )
        order = levels.cast(pl.Float64, strict=False)
        return text.cast(pl.Enum(levels if order.has_nulls() else levels[order.arg_sort()]))

    def typed(self, name: str, must_be_numbers: bool) -> pl.Series:
        """A column as numbers or, if few of its cells are numbers, as labels."""
        cells = self._present(name)
        column = self._parsed(name, cells, must_be_numbers) if cells.dtype == pl.String else cells
        if column.dtype.is_float() and (infinite := column.is_infinite()).any():
            raise ValueError(f"{self._place(name, cells, infinite)} is not a finite number.")
        return column

    def _parsed(self, name: str, text: pl.Series, must_be_numbers: bool) -> pl.Series:
        if text.drop_nulls()[0].lower() in _TRUTHS:
            truths = text.str.to_lowercase().replace_strict(_TRUTHS, default=None)
            readings = {".": truths.cast(pl.Boolean)}
        else:
            marks = self._decimal or numerals.possible_marks(text) or numerals.MARKS
            readings = {mark: numerals.values(text, mark) for mark in marks}
        best = max(readings.values(), key=pl.Series.count)
        if best.count() < text.count():
            numbers, words = best.drop_nulls(), text.filter(best.is_null()).drop_nulls()
            few = len(numbers) < len(words) and numbers.n_unique() <= words.n_unique()
            if few and not must_be_numbers:
                return self.labels(name)
            remedy = "" if must_be_numbers else " If the column holds labels, pass --factor."
            raise ValueError(
                f"{self._place(name, text, best.is_null())} is not a number. Correct it, list it "
                f"in --na, or leave its row out with --skip-rows.{remedy}"
            )
        complete = {mark: x for mark, x in readings.items() if x.count() == text.count()}
        if len(complete) == 2 and (differ := complete["."] != complete[","]).any():
            best = complete[self._mark_of_file(self._place(name, text, differ), text)]
        self._check_one_unit(name, text)
        return best

    def dates(self, name: str) -> pl.Series:
        """Only dates that put the year first, as a workbook's do here, leave no doubt."""
        text = self._present(name)
        if text.dtype == pl.String and text.str.contains(_ISO_DATE).all():
            dates = text.str.replace("T", " ").str.replace(r"^(.{10})$", "${1} 00:00:00")
            dates = dates.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", strict=False)
            if dates.count() == text.count():
                return dates
        return self.typed(name, must_be_numbers=False)

    def _place(self, name: str, text: pl.Series, wrong: pl.Series) -> str:
        position = (wrong & text.is_not_null()).arg_true()[0]
        return (
            f"In row {self._rows.numbers[position]}, column {name!r}, {str(text[position])[:60]!r}"
        )

    def _mark_of_file(self, place: str, text: pl.Series) -> str:
        """The decimal mark for a column such as 1,200 or 1.200, which fits either."""
        votes = {"."} if self._uses_point and text.str.contains(r"\.").any() else set()
        for cells in self._cells.drop("row").head(numerals.SAMPLE_ROWS):
            if cells.dtype == pl.String:
                fit = numerals.possible_marks(self._without_missing(cells))
                votes.update(fit if len(fit) == 1 else ())
            elif cells.dtype.is_float():
                votes.add(".")
        if len(votes) != 1:
            raise ValueError(
                f"{place} is ambiguous: its mark may set off decimals or thousands. Pass "
                "--decimal . or --decimal , to say which is the decimal mark."
            )
        return votes.pop()

    def _check_one_unit(self, name: str, text: pl.Series) -> None:
        if (units := numerals.units(text)) is not None:
            first = units.drop_nulls()[0]
            # A bare 5 among percentages could be 5% or 500%.
            other = units.ne_missing(first) & (text != "0") if first == "%" else units != first
            if (other & text.is_not_null()).any():
                place = self._place(name, text, other)
                raise ValueError(f"{place} is not in {first}, as other cells of the column are.")
