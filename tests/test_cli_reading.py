"""Files as spreadsheets and people save them, read up to the frame that would be fitted."""

import unicodedata

import numpy as np
import openpyxl
import pytest

from regrax.cli import totals
from regrax.cli.arguments import parse_arguments
from regrax.cli.model import load

PLAIN = "y,größe,city\n1.5,1200,Köln\n-2.25,950,Zürich\n3,15300,Köln\n4.5,70,Zürich\n"
GERMAN = "y;größe;city\n1,5;1.200;Köln\n-2,25;950;Zürich\n3;15.300;Köln\n4,5;70;Zürich\n"
EXPECTED = {
    "y": [1.5, -2.25, 3, 4.5],
    "größe": [1200, 950, 15300, 70],
    "city": ["Köln", "Zürich"] * 2,
}


@pytest.fixture
def model(tmp_path):
    def model(content, *arguments):
        path = tmp_path / "table"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load(parse_arguments(["fit", str(path), "--y", "y", *arguments]))

    return model


@pytest.fixture
def read(model):
    return lambda *arguments: model(*arguments).data[0].to_dict(as_series=False)


def column(*cells, separator=","):
    rows = [("y", "x"), *enumerate(f'"{cell}"' for cell in cells)]
    return "".join(f"{y}{separator}{x}\n" for y, x in rows)


SAVED = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "padded": PLAIN.replace(",", " , "),
    "windows": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": PLAIN.replace("\n", "\r"),
    "bom": PLAIN.replace("y", '"y"', 1).encode("utf-8-sig"),
    "utf-16": PLAIN.replace(",", "\t").encode("utf-16"),
    "decomposed": unicodedata.normalize("NFD", PLAIN).replace("Ko\u0308ln", "Köln", 1),
    "capitals": PLAIN.replace("y,", "Y,", 1),
    "decimal commas": GERMAN,
    "separator hint": "sep=;\n" + GERMAN,
    "title and footnote": f"Sales, by y\n\n{GERMAN}\nSource: our books, 2024\n",
    "title of two lines": '"Sales\nreport",,\nby,me,today\n,,\n' + PLAIN,
    "empty rows": PLAIN.replace("Köln\n", "Köln\n\n,,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in PLAIN.splitlines()),
    "trailing separators": PLAIN.replace("ln\n", "ln,\n"),
    "row numbers": "".join(f"{i or ''},{x}\n" for i, x in enumerate(PLAIN.splitlines())),
    "split footnote": PLAIN + "Source: our books, 2024\n",
    "comments": "# y, as measured\n" * 55 + "# columns: a, y, b\n" + PLAIN,
    "total": PLAIN + "6.75,17520,Total\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_table_however_it_was_saved(read, name):
    assert read(SAVED[name]) == EXPECTED


def test_other_encodings_can_be_named(read):
    assert read(PLAIN.encode("mac_roman"), "--encoding", "mac_roman") == EXPECTED


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(model, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About", "this book"])
    sheet = book.create_sheet("Data")
    for row in (["Title"], [], ["y", "x", "z"], [1.234, "1,5", True], [], [2.345, "2,5", False]):
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    found = model(content := (tmp_path / "book.xlsx").read_bytes())
    assert found.data[0].rows() == [(1.234, 1.5, 1), (2.345, 2.5, 0)]
    assert found.rows.numbers.tolist() == [4, 6]
    assert found.rows.notes == ["Read the sheet 'Data'."]
    with pytest.raises(ValueError, match="no sheet 'Other'"):
        model(content, "--sheet", "Other")
    with pytest.raises(ValueError, match="Cannot read the workbook"):
        model(content[:300])


def test_a_merged_label_stands_for_each_of_its_rows(read, tmp_path):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("After an empty one")
    for row in (["Title"], ["g", "y"], ["a", 1], [None, 2], ["b", 3]):
        sheet.append(row)
    sheet.merge_cells("A1:B1")
    sheet.merge_cells("A3:A4")
    book.save(tmp_path / "book.xlsx")
    assert read((tmp_path / "book.xlsx").read_bytes()) == {"y": [1, 2, 3], "g": ["a", "a", "b"]}


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,200", "1,234,567.5"], [1200, 1234567.5]),
        (["1,200", "0,5"], [1.2, 0.5]),
        (["1.200", "2.500"], [1.2, 2.5]),
        (["1.200,5", "1\u00a0200"], [1200.5, 1200]),
        (["1'200.5", "12,34,567"], [1200.5, 1234567]),
        (["$1,200.50", "($3.00)", "-$4"], [1200.5, -3, -4]),
        (["12.5%", "0", "\u22123 %"], [0.125, 0, -0.03]),
        (["1e3", "+.5", "7-", "\uff11.\uff15"], [1000, 0.5, -7, 1.5]),
        (["1", "NA", "", "#N/A"], [1, None, None, None]),
        (["TRUE", "false"], [1, 0]),
    ],
)
def test_numbers_as_people_write_them(read, cells, expected):
    assert read(column(*cells))["x"] == expected


@pytest.mark.parametrize(("cell", "separator"), [("1,200", ","), ("1,200", ";"), ("1.200", ";")])
def test_a_mark_that_nothing_in_the_file_settles_is_refused(read, cell, separator):
    content = column("35", cell, separator=separator)
    with pytest.raises(ValueError, match=f"row 3, column 'x', '{cell}' is ambiguous"):
        read(content)
    assert read(content, "--decimal", cell[1])["x"] == [35, 1.2]
    assert read(content, "--decimal", ".,".replace(cell[1], ""))["x"] == [35, 1200]


def test_cells_far_down_get_the_same_care_as_the_first(read):
    head = "y;x\n" + "0,5;7\n" * 300
    assert read(head + "1;1.200\n")["x"][-1] == 1200
    with pytest.raises(ValueError, match="row 302, column 'x', 'seven' is not a number"):
        read(head + "1;seven\n")


def test_labels_keep_their_spelling_and_sort_as_numbers(model):
    found = model(column("10", "9", "09", "9007199254740993", "9007199254740992"), "--groups", "x")
    assert found.groups.n_unique() == 5
    levels = model(column("10", "9", "3+", "9"), "--factor", "x").data[0]["x"]
    assert levels.to_list() == ["10", "9", "3+", "9"]
    assert model(column("10", "9"), "--factor", "x").data[0]["x"].sort().to_list() == ["9", "10"]


def test_a_label_read_as_missing_is_reported_and_can_be_kept(model, read):
    content = column("EU", "NA", "EU")
    assert "'NA' was read as missing in 1 of the rows" in model(content).rows.notes[0]
    assert read(content, "--na")["x"] == ["EU", "NA", "EU"]


def test_labels_that_differ_only_in_case_are_reported(model):
    assert "'North', 'north' are separate" in model(column("North", "north", "East")).rows.notes[0]


def test_a_row_of_sums_is_reported_and_can_be_kept(model, read):
    content = "name,y,x\n" + "a,1,2\n" * 6 + "Gesamt,6,12\n"
    found = model(content, "--x", "x")
    assert found.data[0]["y"].to_list() == [1] * 6
    assert found.rows.notes == [
        "Row 8 was left out as summing up other rows; --keep-totals keeps it."
    ]
    assert read(content, "--x", "x", "--last-row", "8")["y"][-1] == 6


BLOCKS = [[(1.5, 20), (2, 31), (4, 17)], [(7, 12), (3.25, 40)], [(9, 11)], [(6, 25), (8, 13)]]
ROWS = [row for block in BLOCKS for row in block]


def summed(label, rows, scale=1):
    return [(label, *(round(sum(cells) / scale, 2) for cells in zip(*rows, strict=True)))]


def blocks(above=None, below=None, means=False):
    lines = []
    for j, block in enumerate(BLOCKS):
        lines += summed(above.format(j), block) if above is not None else []
        lines += [(2001 + j, *row) for row in block]
        lines += summed(below.format(j), block) if below is not None else []
        lines += summed("Mean", block, len(block)) if means else []
    return lines


def named(lines):
    return "name,y,x\n" + "".join(",".join(map(str, line)) + "\n" for line in lines)


TOTALLED = {
    "subtotals": blocks(below="Subtotal"),
    "as Excel adds them": blocks(below="Area {} Total") + summed("Grand Total", ROWS),
    "with means": blocks(below="Total for {}", means=True),
    "over their rows": summed("Total of all", ROWS) + blocks(above="Total {}"),
    "in another language": blocks(below="Zwischensumme") + summed("Gesamt", ROWS),
}


@pytest.mark.parametrize("name", TOTALLED)
def test_totals_are_left_out_wherever_they_stand(model, name):
    content = named(TOTALLED[name])
    found = model(content, "--x", "x")
    assert found.data[0].rows() == ROWS
    assert "left out as" in found.rows.notes[-1]
    assert len(model(content, "--x", "x", "--keep-totals").data[0]) == len(TOTALLED[name])


REGIONS = summed("North", ROWS[:4]) + summed("South", ROWS[4:])
DOUBTFUL = {
    "sums without labels": (blocks(above=""), "2 6 9 11"),
    "a sum in the first row": (summed("World", ROWS) + blocks(), "2"),
    "a sum in the last row": (blocks() + summed("World", ROWS), "10"),
    "a nation, then regions": (summed("Nation", ROWS) + REGIONS + blocks(), "2 3 4"),
    "regions over their rows": (summed("Nation", ROWS) + blocks(above="Region {}"), "2 3 7 10 12"),
    "a firm": ([*blocks(), ("Total", 5, 19)], "10"),
    "a grade": ([*blocks(), ("Average", 2, 90)], "10"),
    "a film": ([*blocks()[:2], ("Total Recall", 5, 19), *blocks()[2:]], "4"),
    "mean and SD": ([*blocks(), *summed("Mean", ROWS, 8), ("SD", 2.8, 10.3)], "11"),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_row_of_which_only_the_label_or_the_numbers_speak_stops_the_command(model, name):
    lines, rows = DOUBTFUL[name]
    with pytest.raises(ValueError, match=f"--skip-rows {rows} to .* --keep-totals"):
        model(named(lines), "--x", "x")
    assert model(named(lines), "--x", "x", "--skip-rows", *rows.split()).data[0].rows() == ROWS
    assert len(model(named(lines), "--x", "x", "--keep-totals").data[0]) == len(lines)


@pytest.mark.parametrize("label", ["Totally", "SD", "Max"])
def test_names_that_only_sound_like_summaries_are_data(model, label):
    lines = [(label if j in (2, 5) else "other", *row) for j, row in enumerate(ROWS)]
    assert model(named(lines), "--x", "x").data[0].rows() == ROWS


def test_ordinary_data_are_seldom_taken_for_sums():
    rng = np.random.default_rng(0)
    draws = (lambda s: rng.integers(0, 6, s), lambda s: rng.poisson(40, s), rng.standard_cauchy)
    shapes = [(n, k) for n in (8, 30, 2000) for k in (2, 4)] * 50
    stops = [bool(totals.unlabelled(1.0 * draw(shape))) for draw in draws for shape in shapes]
    assert np.mean(stops) < 0.005


def test_small_counts_and_repeated_rows_are_not_taken_for_sums(model):
    for rows in ([(1, 0), (0, 1), (1, 1)] * 2, [row for row in ROWS for _ in range(2)]):
        assert model(named(("a", *row) for row in rows), "--x", "x").data[0].rows() == rows


@pytest.mark.parametrize(
    "lines",
    [
        [("Total" if j == 3 else "Shell", *row) for j, row in enumerate(ROWS)],
        [*blocks(below="Total {}")[:3], ("Total 0", 9, 68), *blocks(below="Total {}")[4:]],
    ],
)
def test_a_total_that_does_not_add_up_is_refused(model, lines):
    with pytest.raises(ValueError, match=r"Row 5 is labelled as a total.*--keep-totals"):
        model(named(lines), "--x", "x")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_short_row_is_refused_but_an_empty_last_cell_is_not(read, ending):
    content = 'y,x,note,\n1,2,"two\nlines"\n\n3,4,\n5,6,0\n7,8,""\n'.replace("\n", ending)
    assert read(content, "--x", "x") == {"y": [1, 3, 5, 7], "x": [2, 4, 6, 8]}
    with pytest.raises(ValueError, match=r"Row 7 has fewer cells.*--pad-rows"):
        read(content + "9,10", "--x", "x")
    assert read(content + "9,10", "--x", "x", "--pad-rows")["x"][-1] == 10


def test_the_header_row_can_be_given(read):
    assert read("y,x,made by\ny,x\n1,2\n", "--header-row", "2") == {"y": [1], "x": [2]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\ny,x\n1,2\n\n2,about 3\n3,4\n", "row 6, column 'x', 'about 3' is not a number"),
        (column("1.5", "2,5", "3.5"), "row 3, column 'x', '2,5' is not a number"),
        (column("1", "-", "3"), "'-' is not a number"),
        (column("1", "inf"), "row 3, column 'x', 'inf' is not a finite number"),
        (column("$5", "€6"), r"'€6' is not in \$"),
        (column("5%", "6"), "'6' is not in %"),
        (column(*(f"{i} kg" for i in range(8))), "holds text, such as '0 kg'"),
        (column("", ""), "'x' has no values"),
        ("y,x\n1,2\n2,1,200\n", "Row 3 has more cells than the header's 2"),
        ("y,x\nr1,1,2\nr2,2,3\n", "has 2 cells, but the rows below have 3"),
        ("y,x,x\n1,2,3\n", "Several columns are named 'x'"),
        ("1,2\n3,4\n", "No row names the columns"),
        ("y x\n1 2\n", "must separate them"),
        ("y,x\n", "no data below the header"),
        ("", "The file is empty"),
        ('y,x\n1,"2\n3,4\n', """'"2' is not a number"""),
        (b"PAR1\0\0 cut short", "Cannot read"),
    ],
)
def test_what_cannot_be_read_is_named(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


@pytest.mark.parametrize(
    "notes",
    [
        ['pipe 3"', "a", "b", "c"],
        ["a", '"', "b", '"'],
        ['"the "big", one"', "a", "b", "c"],
        ['"', '5" and 6"', '"a ""b"", c"', '"'],
        ['"\nfirst line empty"', '"big" pipe', '3"', '"two\nlines"'],
    ],
)
@pytest.mark.parametrize("layout", ["{y},{x},{note}", "{note},{y},{x}"])
def test_a_quote_that_encloses_no_cell_is_text(read, notes, layout):
    rows = zip(("y", 1, 3, 2, 5), ("x", 0, 1, 2, 3), ("note", *notes), strict=True)
    content = "".join(layout.format(y=y, x=x, note=note) + "\n" for y, x, note in rows)
    assert read(content, "--x", "x") == {"y": [1, 3, 2, 5], "x": [0, 1, 2, 3]}
    assert any('"' in note or "big" in note for note in read(content, "--factor", "note")["note"])


def test_a_row_of_units_is_named_and_can_be_skipped(read):
    content = "y,x\nkg,cm\n1,0\n3,1\n2,2\n"
    with pytest.raises(ValueError, match=r"row 2, column 'y', 'kg' .* --skip-rows"):
        read(content)
    assert read(content, "--skip-rows", "2") == {"y": [1, 3, 2], "x": [0, 1, 2]}
    with pytest.raises(ValueError, match="row 9, which is not a row of data"):
        read(content, "--skip-rows", "9")


def test_an_unknown_code_is_named_however_common_and_adds_to_the_usual_ones(read):
    content = column("1.5", "2.5", "4.5", *[".."] * 4, "NA")
    with pytest.raises(ValueError, match=r"'\.\.' is not a number"):
        read(content)
    assert read(content, "--na", "..")["x"] == [1.5, 2.5, 4.5] + [None] * 5


def test_columns_that_are_no_predictors_are_named_when_none_were_chosen(model):
    rows = [f"{j + 1},{y},{x}\n" for j, (y, x) in enumerate(ROWS)]
    with pytest.raises(ValueError, match=r"'patient_id' seems to identify.*--x"):
        model("patient_id,y,x\n" + "".join(rows))
    found = model("site,branch,y,x\n" + "".join("Oslo," + row for row in rows))
    assert found.data[0].columns == ["y", "branch", "x"]
    assert [(note.split("'")[1], "--x" in note) for note in found.rows.notes] == [
        ("site", True),
        ("branch", True),
    ]


@pytest.mark.parametrize(
    "spelling", ["2024-03-0{}", "0{}/03/2024", "{} Mar 2024", "March {}, 2024"]
)
def test_dates_are_no_predictor_unless_they_are_called_a_factor(read, spelling):
    content = column(*(spelling.format(1 + j % 2) for j in range(8)))
    with pytest.raises(ValueError, match=r"'x' holds dates.*--factor"):
        read(content)
    assert len(set(read(content, "--factor", "x")["x"])) == 2


def test_hidden_sheets_and_stray_cells(read, tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for sheet, y in ((book.active, 9), (book.create_sheet("Shown"), 1)):
        for row in (["y", "x"], [y, 2]):
            sheet.append(row)
    book.active.sheet_state, book.active = "hidden", 1
    book.save(path)
    assert read(path.read_bytes()) == {"y": [1], "x": [2]}
    assert read(path.read_bytes(), "--sheet", "Sheet")["y"] == [9]
    book["Shown"]["XFD1048576"] = "oops"
    book.save(path)
    with pytest.raises(ValueError, match="stray cell at XFD1048576"):
        read(path.read_bytes())
