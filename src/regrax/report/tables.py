"""A report is a title, some tables and some notes; this renders one in each format."""

import html
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from regrax.storage import state

_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


class Table(NamedTuple):
    """The first column is text; `header` is empty for a list of names and values."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def number(value: Any, digits: int = 6) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    value = float(value)
    if math.isnan(value):
        return "NaN"
    return str(int(value)) if value.is_integer() and abs(value) < 1e9 else f"{value:.{digits}g}"


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Table:
    """A table of numbers and text, each cell on one line and as wide as the widest row."""
    cells = [[one_line(number(cell)) for cell in row] for row in rows]
    width = max([len(header), *map(len, cells)])
    return Table([*map(one_line, header)], [row + [""] * (width - len(row)) for row in cells])


def one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


class Report(str):
    """A summary. It is its own plain text, and converts to other formats.

    >>> import regrax as rx
    >>> report = rx.ols([0, 1, 2, 3], [1, 3, 2, 5]).summary()
    >>> "Analysis of variance" in report, report.to_html()[:4]
    (True, '<div')
    """

    title: str  # type: ignore[assignment]
    tables: Sequence[Table]
    notes: Sequence[str]

    def __new__(cls, title: str, tables: Sequence[Table], notes: Sequence[str] = ()) -> "Report":
        title, notes = one_line(title), [one_line(note) for note in notes]
        parts = [title, *map(_text, tables), "\n".join(notes)]
        report = super().__new__(cls, "\n\n".join(filter(None, parts)))
        report.title, report.tables, report.notes = title, tables, notes
        return report

    def __reduce__(self) -> tuple[Any, ...]:
        return state.reduced(self)

    def __repr__(self) -> str:
        return str(self)

    def to_markdown(self) -> str:
        """GitHub-flavoured Markdown."""
        parts = [f"**{_markdown(self.title)}**"]
        for header, rows in self.tables:
            header = header or [""] * len(rows[0])
            lines = ["| " + " | ".join(map(_markdown, row)) + " |" for row in [header, *rows]]
            lines.insert(1, "|:-|" + "-:|" * (len(header) - 1))
            parts.append("\n".join(lines))
        return "\n\n".join(parts + [_markdown(note) for note in self.notes])

    def to_html(self) -> str:
        """An HTML fragment, which notebooks show by themselves."""
        parts = [f"<p><strong>{html.escape(self.title)}</strong></p>"]
        for header, rows in self.tables:
            head = f"<thead>{_html_row(header, 'th')}</thead>" if header else ""
            body = "\n".join(_html_row(row, "td") for row in rows)
            parts.append(f"<table>{head}<tbody>\n{body}\n</tbody></table>")
        parts += [f"<p>{html.escape(note)}</p>" for note in self.notes]
        return '<div class="regrax">\n' + "\n".join(parts) + "\n</div>"

    _repr_html_ = to_html

    def to_latex(self) -> str:
        """LaTeX `tabular` environments, which need no package."""
        parts = [rf"\textbf{{{_latex(self.title)}}}"]
        for header, rows in self.tables:
            lines = [rf"\begin{{tabular}}{{l{'r' * (len(header or rows[0]) - 1)}}}", r"\hline"]
            lines += [_latex_row(header), r"\hline"] if header else []
            parts.append("\n".join([*lines, *map(_latex_row, rows), r"\hline", r"\end{tabular}"]))
        return "\n\n".join(parts + [_latex(note) for note in self.notes])


def _text(block: Table) -> str:
    rows = [block.header, *block.rows] if block.header else list(block.rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]
    if block.header:
        lines.insert(1, "-" * (sum(widths) + 2 * len(widths) - 2))
    return "\n".join(lines)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|~$])", r"\\\1", html.escape(text, quote=False))


def _html_row(cells: Sequence[str], tag: str) -> str:
    sides = ["left"] + ["right"] * (len(cells) - 1)
    parts = (
        f'<{tag} style="text-align: {side}">{html.escape(cell)}</{tag}>'
        for side, cell in zip(sides, cells, strict=True)
    )
    return f"<tr>{''.join(parts)}</tr>"


def _latex(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in text)


def _latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_latex, cells)) + r" \\"
