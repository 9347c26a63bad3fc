"""The two signs of a row that sums up others: its label, and its numbers."""

import warnings

import numpy as np
import polars as pl

from regrax.backend.arrays import Array

_WORDS = r"(grand |sub[- ]?)?totals?|sum|average|avg|mean|gesamt|summe|zwischensumme|totale"
_LABEL = rf"(?i)^\W*({_WORDS})\b|\b({_WORDS})\W*$"
# These are also names and codes, so they count only in the rows that end the table.
_FOOTER_LABEL = (
    r"(?i)^\W*(sd|se|st(an)?d(ard)?\W*(dev\w*)?|variance|median|m(in|ax)(imum)?|count)\W*$"
)
# Cells are often rounded after they were added up.
_LABELLED_TOLERANCE, _UNLABELLED_TOLERANCE = 2e-3, 1e-4
_LONGEST_RUN, _MOST_FOOTER_ROWS, _FEWEST_ROWS = 10_000, 20, 6
# Small whole numbers add up by chance: singly, and as the product of a row's cells.
_SMALLEST_SUM, _SMALLEST_PRODUCT = 5, 2000


def label_cells(column: pl.Series) -> pl.Series:
    """Whether each cell calls its row a summary. In a column where most do, none counts."""
    matches = column.str.contains(_LABEL).fill_null(False)
    return matches & (2 * matches.sum() <= len(column))


def with_footer(labelled: Array, text: list[pl.Series]) -> Array:
    """Adds the rows of other statistics that follow a labelled row, or end the table."""
    tails = [x.tail(_MOST_FOOTER_ROWS).str.contains(_FOOTER_LABEL).fill_null(False) for x in text]
    footer = np.logical_or.reduce([labelled[-_MOST_FOOTER_ROWS:], *(x.to_numpy() for x in tails)])
    unbroken = np.logical_and.accumulate(footer[::-1])[::-1]
    return labelled | np.pad(unbroken, (len(labelled) - len(unbroken), 0))


def _close(cells: Array, expected: Array, tolerance: float) -> Array:
    return abs(cells - expected) <= tolerance * abs(cells)


def _sizes(cells: Array) -> Array:
    """About how many values each cell could have had instead."""
    return np.where(cells % 1 > 0, 1000, np.maximum(abs(cells), 1))


def confirmed(numbers: Array, labelled: Array) -> Array:
    """(n,) Whether a labelled row is the sum or mean of the run above or below it, or of all rows.

    That must hold in the response, which is first in `numbers`, (n, k), and in most other cells.
    """
    edges = np.flatnonzero(np.diff(np.r_[True, labelled, True])).reshape(-1, 2)
    runs = [numbers[start:stop] for start, stop in edges] + [numbers[~labelled]]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        summaries = np.array([(np.nansum(run, 0), np.nanmean(run, 0)) for run in runs])
    found = np.zeros(len(numbers), bool)
    for row in np.flatnonzero(labelled):
        below, cells = int(np.searchsorted(edges[:, 0], row)), numbers[row]
        agrees = _close(cells, summaries[[below - 1, below, -1]], _LABELLED_TOLERANCE).any(axis=1)
        most = agrees[:, 0] & (2 * agrees.sum(axis=1) > np.count_nonzero(cells == cells))
        found[row] = (agrees[most] & (_sizes(cells) >= _SMALLEST_SUM)).any()
    return found


def unlabelled(numbers: Array) -> list[int]:
    """Rows that are sums of others in every column, sought inward from each end of the table."""
    if numbers.shape[1] < 2 or len(numbers) < _FEWEST_ROWS:
        return []
    numbers = np.nan_to_num(numbers)
    if found := _from_the_top(numbers):
        return found
    return sorted(len(numbers) - 1 - row for row in _from_the_top(numbers[::-1]))


def _from_the_top(numbers: Array) -> list[int]:
    def is_sum(row: Array, sums: Array, least: float) -> Array:
        telling = (_sizes(row).prod(axis=-1) >= least) & (np.count_nonzero(row, axis=-1) > 1)
        return _close(row, sums, _UNLABELLED_TOLERANCE).all(axis=-1) & telling

    # A total is all the other rows, or half of them if they hold subtotals.
    rest = numbers[1:].sum(axis=0)
    first = int(is_sum(numbers[0], np.array([rest, rest / 2]), _SMALLEST_SUM**2).any())
    # Several rows, such as regions, may make up that total together.
    leading = numbers[first : min(len(numbers) // 3, _LONGEST_RUN)].cumsum(axis=0)
    together = is_sum(leading, numbers[first:].sum(axis=0) - leading, _SMALLEST_PRODUCT)
    if together.any():
        return list(range(first + 1 + int(together.argmax())))
    found, row = [0] * first, first
    while row < len(numbers) - 2:
        sums = numbers[row + 1 : row + _LONGEST_RUN].cumsum(axis=0)
        # A run of one row is only a repeated row, unless longer runs have come before it.
        shortest = int(len(found) == first)
        matches = is_sum(numbers[row], sums[shortest:], _SMALLEST_PRODUCT * shortest)
        if not matches.any():
            break
        found.append(row)
        row += int(matches.argmax()) + shortest + 2
    return found
