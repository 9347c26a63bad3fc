"""From a file's bytes to columns of cells, named by the row that is found to be the header."""

import csv
import io
import itertools
import math
import re
import sys
import unicodedata
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer
import polars as pl

from regrax.cli.numerals import holds_numbers, plain_type
from regrax.inputs.extras import require

SEPARATORS = ",;\t|"
# The header is looked for among this many rows, and as many more suggest the columns' types.
HEAD_ROWS = 50
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_COMMENTS = re.compile(rb'(?:\xef\xbb\xbf)?(?:[ \t"]*#.*\n|[ \t\r]*\n)*')
# A character of private use, which stands in for a quote while the cells are split.
_STRAY_QUOTE = "\ue000"
# A sheet is read as a whole grid, so one that is this large must be a fiftieth full.
_MOST_SPARSE_CELLS = 5_000_000
_SPARE = ("spare", "second spare")


class Reading(NamedTuple):
    """What the user has said about the file. `mentions` tells if a cell is a name in the model."""

    mentions: Callable[[str], bool]
    # The columns of labels, in folded case. They stay text: 01 is not 1.
    labels: frozenset[str] = frozenset()
    encoding: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    header_row: int | None = None


class Sheet(NamedTuple):
    """Column j of `cells` is named `names[j]`, and holds text unless it is surely numbers."""

    names: list[str]
    cells: pl.DataFrame
    # The number that a spreadsheet shows beside the first row of `cells`.
    first_row: int
    # Whether the format itself suggests that a point is the decimal mark.
    uses_point: bool
    notes: tuple[str, ...] = ()
    # The numbers of the rows that have fewer cells than the header has names.
    short_rows: tuple[int, ...] = ()


def read(path: str, reading: Reading) -> Sheet:
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    if data.startswith(_WORKBOOK_STARTS):
        return _workbook(data, reading)
    if reading.sheet is not None:
        raise ValueError(f"--sheet is for workbooks, which {path} is not.")
    if data.startswith(b"PAR1") and b"\0" in data:
        table = pl.read_parquet(io.BytesIO(data))
        return Sheet([*map(tidy_name, table.columns)], table, 1, True)
    return _delimited(_as_utf8(data, reading.encoding), reading)


def tidy_name(cell: str) -> str:
    return unicodedata.normalize("NFC", " ".join(cell.replace("\ufeff", "").split()))


def _as_utf8(data: bytes, encoding: str | None) -> bytes:
    if encoding is not None:
        try:
            return data.decode(encoding).encode()
        except (LookupError, UnicodeError) as error:
            raise ValueError(f"Cannot read the file with --encoding {encoding}: {error}.") from None
    # Tables are no prose: the library's measure of mess rejects or misranks cells such as €6.
    matches = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not matches:
        raise ValueError("The file is not UTF-8, UTF-16 or Windows-1252 text. Give its --encoding.")
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding))
    return data if match.encoding == "utf_8" else str(match).encode()


class _Header(NamedTuple):
    """Ordered by how likely the row is to name the columns."""

    mentioned: int
    is_text: bool
    filled: int
    # Negative, so that the first of equals wins.
    position: int


def _header(rows: Sequence[Sequence[str]], reading: Reading, comments: int = 0) -> _Header:
    found = [_Header(0, False, 0, 0)]
    for position, row in enumerate(rows[: reading.header_row or comments + HEAD_ROWS]):
        if reading.header_row in (None, position + 1):
            cells = [*filter(None, map(tidy_name, row))]
            mentioned = sum(map(reading.mentions, set(cells)))
            is_text = len(cells) > 1 and not holds_numbers(cells)
            is_text = is_text and not (comments and cells[0].startswith("#"))
            found.append(_Header(mentioned, is_text, len(cells), -position))
    return max(found)


def _names(rows: Sequence[Sequence[str]], header: _Header, reading: Reading) -> list[str]:
    if not header.filled:
        raise ValueError(f"{f'Row {n}' if (n := reading.header_row) else 'The file'} is empty.")
    if not (header.mentioned or header.is_text or reading.header_row):
        raise ValueError(
            "No row names the columns. Commas, semicolons, tabs or | must separate them, and "
            "--header-row can say which row it is."
        )
    return [*map(tidy_name, rows[-header.position])]


def _records(data: bytes, separator: str, count: int) -> Iterator[tuple[list[str], int]]:
    """The first rows, each with the number of lines up to its end."""
    reader = csv.reader(
        io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline=""), delimiter=separator
    )
    return ((row, reader.line_num) for row in itertools.islice(reader, count))


def _delimited(data: bytes, reading: Reading) -> Sheet:
    if b"\r" in data[:65536].replace(b"\r\n", b""):
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    # The separator is the one that makes a row name the columns. Counting fields, as sniffers
    # do, goes wrong where decimal commas meet a title or a footnote.
    comments = _COMMENTS.match(data)[0].count(b"\n")  # type: ignore[index]
    count = HEAD_ROWS + (reading.header_row or comments + HEAD_ROWS)
    csv.field_size_limit(2**31 - 1)
    heads = {mark: list(_records(data, mark, count)) for mark in SEPARATORS}
    headers = {
        mark: _header([row for row, _ in head], reading, comments) for mark, head in heads.items()
    }
    separator = max(headers, key=headers.__getitem__)
    rows, position = [row for row, _ in heads[separator]], -headers[separator].position
    names = _names(rows, headers[separator], reading)
    sample = rows[position + 1 :]
    if not any(map(any, sample)):
        raise ValueError(f"There are no data below the header in row {position + 1}.")
    # R's write.table leaves the column of row names out of the header.
    if all(len(row) == len(names) + 1 and row[-1].strip() for row in sample if row):
        raise ValueError(
            f"The header in row {position + 1} has {len(names)} cells, but the rows below have "
            f"{len(names) + 1}. Name every column, and quote numbers that hold {separator!r}."
        )

    below = b"".join(data.split(b"\n", lines := heads[separator][position][1])[lines:])
    body = _Body(_without_stray_quotes(below, separator, len(names)), separator, position + 2)
    cells = body.cells(names, sample, reading)
    short_rows = body.short_rows(cells, names)
    if len(body.data) > len(below):
        cells = cells.with_columns(pl.col(pl.String).str.replace_all(_STRAY_QUOTE, '"'))
    return Sheet(names, cells, body.first_row, separator == ",", short_rows=short_rows)


def _without_stray_quotes(data: bytes, separator: str, width: int) -> bytes:
    """A quote that encloses no cell, as an inch sign or a ditto mark does not, is only text."""
    if b'"' not in data:
        return data
    mark = re.escape(separator)
    # A quote alone in its cell opens nothing if a whole row would lie inside.
    ditto = rf'"(?=[{mark}\r\n])(?=[^"\n]*\n)(?:[^"{mark}]*+{mark}){{{width - 1}}}'
    cell = rf'(?<![^{mark}\n])(?!{ditto})"(?:[^"]++|"")*+"(?=[{mark}\r\n]|\Z)'
    # Pairs of quotes within a quoted cell need not be doubled.
    loose = rf'(?<![^{mark}\n])"[^"\n]*+(?:"[^"\n]*+"[^"\n]*+)+?"(?=[{mark}\r\n]|\Z)'
    pattern = rf'((?:[^"]++|{cell}|(?!"[{mark}]){loose})*+)("?)'.encode()
    return re.sub(pattern, lambda found: found[1] + _STRAY_QUOTE.encode() * len(found[2]), data)


class _Body(NamedTuple):
    """What follows the header of a delimited file."""

    data: bytes
    separator: str
    first_row: int

    def _scan(self, types: dict[str, Any]) -> pl.LazyFrame:
        return pl.scan_csv(
            self.data,
            separator=self.separator,
            has_header=False,
            schema=types,
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
        )

    def cells(self, names: list[str], sample: list[list[str]], reading: Reading) -> pl.DataFrame:
        # Parsing numbers while reading is twice as fast, and works until a cell is anything else.
        text = dict.fromkeys([*map(str, range(len(names))), *_SPARE], pl.String)
        plain = {
            str(j): plain_type([row[j] for row in sample if j < len(row)])
            for j, name in enumerate(names)
            if name.casefold() not in reading.labels and reading.decimal != ","
        }
        try:
            cells = self._scan(text | plain).collect()
        except pl.exceptions.ComputeError:
            cells = self._scan(text).collect()
        for spare in (cells[name] for name in _SPARE if cells[name].count()):
            if len(beyond := (spare.str.strip_chars() != "").arg_true()):
                raise ValueError(
                    f"Row {self.first_row + beyond[0]} has more cells than the header's "
                    f"{len(names)}. A cell that holds {self.separator!r} must be in quotes."
                )
        return cells.drop(_SPARE)

    def short_rows(self, cells: pl.DataFrame, names: list[str]) -> tuple[int, ...]:
        width = max(j for j, name in enumerate(names) if name) + 1
        last = cells[str(width - 1)]
        if not last.has_nulls():
            return ()
        # polars reads an absent cell as an empty one, so lengthen every line with cells that show.
        ending = (self.separator + "0").encode() * width + b"\n"
        lines = self.data.replace(b"\r\n", b"\n").removesuffix(b"\n")
        longer = self._replace(data=lines.replace(b"\n", ending) + ending)
        text = dict.fromkeys(map(str, range(width)), pl.String)
        shown = longer._scan(text).select(last.name).collect().to_series()
        return tuple((last.is_null() & (shown == "0")).arg_true() + self.first_row)


def _workbook(data: bytes, reading: Reading) -> Sheet:
    calamine = require("python_calamine", "cli")
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(data))
        if reading.sheet is not None and reading.sheet not in book.sheet_names:
            raise ValueError(f"There is no sheet {reading.sheet!r} among {book.sheet_names}.")
        visible = calamine.SheetVisibleEnum.Visible
        titles = [reading.sheet or ""]
        if reading.sheet is None:
            titles = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            _refuse_stray_cells(data)
        sheets = {title: book.get_sheet_by_name(title, load_merged_cells=True) for title in titles}
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise ValueError(f"Cannot read the workbook: {error}") from None

    def rows(title: str, count: int | None = None) -> list[list[str]]:
        found = sheets[title].to_python(skip_empty_area=False, nrows=count)
        return [[*map(_cell_text, row)] for row in found]

    count = reading.header_row or HEAD_ROWS
    headers = {title: _header(rows(title, count), reading) for title in titles}
    title = max(titles, key=lambda title: headers[title][:2])
    grid, position = rows(title), -headers[title].position
    names = _names(grid, headers[title], reading)
    # A cell that is merged down a column stands for each of its rows.
    for (top, left), (bottom, right) in sheets[title].merged_cell_ranges or ():
        if position < top < len(grid) and left == right < len(names):
            for row in grid[top + 1 : bottom + 1]:
                row[left] = grid[top][left]
    schema = dict.fromkeys(map(str, range(len(names))), pl.String)
    cells = pl.DataFrame(grid[position + 1 :], schema=schema, orient="row")
    notes = (f"Read the sheet {title!r}.",) * (len(titles) > 1)
    return Sheet(names, cells, position + 2, True, notes)


def _refuse_stray_cells(data: bytes) -> None:
    archive = zipfile.ZipFile(io.BytesIO(data)) if data.startswith(b"PK") else None
    for part in archive.infolist() if archive else ():
        # A larger part holds so many cells that its grid cannot be nearly empty.
        if archive and "worksheets/sheet" in part.filename and part.file_size < 1 << 24:
            cells = re.findall(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>', archive.read(part))
            places = [
                (int(row), sum(26**j * (x - 64) for j, x in enumerate(at[::-1])))
                for at, row in cells
            ]
            size = math.prod(map(max, zip(*places, strict=True)))
            if size > max(_MOST_SPARSE_CELLS, 50 * len(cells)):
                far = b"".join(cells[places.index(max(places, key=math.prod))]).decode()
                raise ValueError(
                    f"A sheet has a stray cell at {far}, far from the rest. Delete it, or name the "
                    "sheet to read with --sheet."
                )


def _cell_text(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    # A fourth decimal tells 1.234 from one thousand two hundred and thirty-four.
    return repr(value) + "0" * (repr(value)[-4:-3] == ".")
