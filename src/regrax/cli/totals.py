"""Rows that sum up other rows, known by their label or by their numbers."""

import numpy as np
import polars as pl

from regrax.backend.arrays import Array

# Patterns of whole cells. A bare total is seldom anything else, but "Total Recall" may be a film,
# and "average" a rating.
WORDS = r"(?i)total|sum|average|mean"
BARE_TOTAL = r"(?i)^\W*(grand |sub[- ]?)?totals?\W*$"
TOTAL = r"(?i)^\W*(grand |sub[- ]?)?totals?\b|\b(sub-?)?totals?\W*$"
OTHER_SUMMARY = r"(?i)^\W*(sum|average|mean)\b|\b(sum|average|mean)\W*$"
BARE_SUMMARY = BARE_TOTAL + r"|^\W*(sum|average|mean)\W*$"

# Cells are often rounded after they were added up.
_LABELLED_TOLERANCE = 2e-3
_UNLABELLED_TOLERANCE = 1e-4
_LONGEST_BLOCK = 10_000
_FEWEST_ROWS = 6
# Smaller whole numbers add up by chance.
_SMALLEST_WHOLE_SUM = 5


def matching(text: list[pl.Series], pattern: str, *, in_runs: bool = True) -> Array:
    """(n,) Whether a row has such a cell, in a column in which most cells are not.

    Without `in_runs`, a column does not count if such a cell is repeated in the next row.
    """
    found = np.zeros(len(text[0]), bool)
    for column in text:
        cells = column.unique()
        matches = column.is_in(cells.filter(cells.str.contains(pattern)).implode()).fill_null(False)
        repeated = not in_runs and (matches & (column == column.shift())).any()
        if 2 * matches.sum() <= len(column) and not repeated:
            found |= matches.to_numpy()
    return found


def _close(cells: Array, expected: Array, tolerance: float) -> Array:
    return abs(cells - expected) <= tolerance * abs(cells)


def _telling(cells: Array) -> Array:
    return (abs(cells) >= _SMALLEST_WHOLE_SUM) | (cells % 1 > 0)


def summarises(numbers: Array, labelled: Array) -> Array:
    """(n,) Whether a labelled row is the sum or mean of the run above or below it, or of all runs.

    That must hold in most columns of `numbers`, (n, k), and in the first, which is the response.
    """
    known = ~np.isnan(numbers) & ~labelled[:, None]
    sums, counts = (
        np.cumulative_sum(x, axis=0, include_initial=True)
        for x in (np.where(known, numbers, 0), known)
    )
    rows = np.flatnonzero(labelled)
    # Labelled rows that follow one another speak of the same run.
    runs = np.flatnonzero(np.diff(np.r_[True, labelled, True])).reshape(-1, 2)
    runs = np.vstack([[0, 0], runs, [0, 0]])
    above = np.searchsorted(runs[1:-1, 0], rows)
    found = np.zeros(len(numbers), bool)
    cells = numbers[rows]
    for start, stop in (runs[above].T, runs[above + 1].T, (0, len(numbers))):
        total, count = sums[stop] - sums[start], counts[stop] - counts[start]
        either = np.reshape([total, total / np.maximum(count, 1)], (2, -1, numbers.shape[1]))
        agrees = _close(cells, either, _LABELLED_TOLERANCE).any(axis=0) & (count > 0)
        most = 2 * agrees.sum(axis=1) > numbers.shape[1]
        found[rows] |= agrees[:, 0] & most & (agrees & _telling(cells)).any(axis=1)
    return found


def unlabelled(numeric: list[pl.Series]) -> Array:
    """The positions of rows of sums, whatever they are called."""
    n = len(numeric[0])
    if len(numeric) < 2 or n < _FEWEST_ROWS:
        return np.zeros(0, int)
    columns = [x.cast(pl.Float64).fill_null(0) if x.has_nulls() else x for x in numeric]
    whole = np.array([column.mean() for column in columns], float) * n
    # Sums may stand under their rows or over them, so look from both ends.
    for step, edge in ((1, -1), (-1, 0)):
        last = np.array([column[edge] for column in columns], float)
        if _is_sum(last, whole - last):
            found = [n - 1]
        # A grand total is half of the other rows, if they hold subtotals.
        elif _is_sum(last, (whole - last) / 2):
            found = _subtotals(columns, step, n - 1)
            found += [n - 1] * bool(found)
        else:
            found = _subtotals(columns, step, n)
        if found:
            return np.array(found) if step == 1 else n - 1 - np.array(found)
    return np.zeros(0, int)


def _is_sum(row: Array, sums: Array) -> Array:
    telling = _telling(row).any() and np.count_nonzero(row) > 1
    return _close(row, sums, _UNLABELLED_TOLERANCE).all(axis=-1) & telling


def _subtotals(columns: list[pl.Series], step: int, end: int) -> list[int]:
    """The last rows of blocks, if all rows before `end` fall into blocks that end in their sums."""
    n, found, informative = len(columns[0]), [], 0

    def upwards(column: pl.Series, length: int) -> Array:
        first = end - length if step == 1 else n - end
        return column.slice(first, length).to_numpy().astype(float)[::-step]

    while end > 0:
        # One column rules out nearly every length of block.
        cells = upwards(columns[0], min(end, _LONGEST_BLOCK))
        possible = np.flatnonzero(_close(cells[0], cells[1:].cumsum(), _UNLABELLED_TOLERANCE))
        if not possible.size:
            return []
        window = np.column_stack([upwards(column, int(possible[-1]) + 2) for column in columns])
        if not (matches := _is_sum(window[0], window[1:].cumsum(axis=0))).any():
            return []
        found.append(end - 1)
        informative += not matches[0]
        end -= int(matches.argmax()) + 2
    # Blocks of one row each are only repeated rows.
    return found if 2 * informative > len(found) else []
