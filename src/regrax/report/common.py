"""Pieces that every summary shares: notes on status, and the digest of a batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from regrax.backend.arrays import Array
from regrax.fit.status import EXPLANATIONS, Status
from regrax.report.tables import Table, table

_MOST_NAMED = 5


def listed(names: Sequence[Any], most: int = 12) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def status_notes(
    status: Array, subjects: Mapping[Status, str] | None = None, models: Array = None
) -> list[str]:
    """One sentence for each bit that is set, with its `subjects` and, in a batch, its `models`."""
    status, notes = np.asarray(status), []
    for bit, explanation in EXPLANATIONS.items():
        marked = status & int(bit) != 0
        if count := np.count_nonzero(marked):
            scope = f" for {subjects[bit]}" if subjects and subjects.get(bit) else ""
            if status.ndim:
                places = [tuple(x) for x in np.argwhere(marked)[:_MOST_NAMED].tolist()]
                names = [(x if x[1:] else x[0]) if models is None else models[x] for x in places]
                shown = ", ".join(repr(str(x)) if isinstance(x, str) else str(x) for x in names)
                more = ", ..." if count > len(names) else ""
                scope = f" in {count:,} of {status.size:,} models ({shown}{more}){scope}"
            notes.append(f"{bit.name}{scope}: {explanation}.")
    return notes


def digest(heading: str, named_values: Iterable[tuple[str, Array]]) -> Table:
    """The spread of each quantity over a batch, or over rows."""
    rows: list[Sequence[Any]] = []
    for name, values in named_values:
        ordered = np.sort(np.asarray(values, float), axis=None)
        defined = int(np.searchsorted(ordered, np.nan))
        # Interpolating between quantiles would turn an infinity into NaN.
        nearest = np.round(np.linspace(0, defined - 1, 5)).astype(int)
        spread = ordered[nearest] if defined else [np.nan] * 5
        rows.append([name, *spread, ordered.size - defined])
    return table([heading, "min", "25%", "median", "75%", "max", "NaN"], rows)


def columns_table(heading: str, names: Sequence[str], columns: dict[str, Array]) -> Table:
    """One row a name; for a batch, the digest of each cell. Columns are (..., len(names))."""
    arrays = dict(zip(columns, np.broadcast_arrays(*columns.values()), strict=True))
    if next(iter(arrays.values())).ndim == 1:
        return table([heading, *arrays], zip(names, *arrays.values(), strict=True))
    cells = [(j, name, title) for title in arrays for j, name in enumerate(names)]
    return digest(
        heading, ((f"{title}: {name}", arrays[title][..., j]) for j, name, title in cells)
    )


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"


def rows_table(heading: str, columns: dict[str, Array], rows: Array = None) -> Table:
    """One line for each row of the data, or their digest if there are many."""
    shape = np.shape(next(iter(columns.values())))
    if len(shape) > 1 or shape[0] > 30:
        return digest("", columns.items())
    names = range(shape[0]) if rows is None else rows
    return table([heading, *columns], zip(names, *columns.values(), strict=True))


def interval_columns(interval: Array, level: float | None = None) -> dict[str, Array]:
    """The two ends as columns, with the level in their titles if it is given."""
    prefix, interval = "" if level is None else percent(level) + " ", np.asarray(interval)
    return {f"{prefix}low": interval[..., 0], f"{prefix}high": interval[..., 1]}


def batch_title(title: str, shape: tuple[int, ...]) -> str:
    if not shape:
        return title
    return f"{title}: {np.prod(shape):,} models" + (f" of shape {shape}" if shape[1:] else "")
