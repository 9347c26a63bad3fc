"""One view of pandas, polars and Arrow tables, whose columns come out as NumPy arrays."""

import datetime
import functools
import numbers
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import jax
import numpy as np

from regrax.backend.arrays import Array
from regrax.inputs import checks
from regrax.inputs.codes import Coding, as_labels, distinct_labels
from regrax.inputs.extras import require
from regrax.inputs.precision import as_numbers

_LIBRARIES = ("pandas", "polars", "pyarrow", "narwhals")
# Python sorts this many labels in less time than a query takes to start.
_FEW_ROWS = 2000
# Copying this many cells takes less time than asking a library for some of them.
_FEW_CELLS = 1 << 16


class Categories(NamedTuple):
    """A column of labels: codes into `levels`, with -1 where the label is missing."""

    codes: Array
    levels: Array
    # Whether the column's type says that it is categorical, rather than just holding text.
    declared: bool = False
    ordered: bool = False

    def labels(self) -> Array:
        if self.levels.dtype.kind != "O" and self.codes.min(initial=0) >= 0:
            return self.levels[self.codes]
        return np.append(self.levels.astype(object), np.array([None]))[self.codes]

    def ranked(self) -> tuple[Array, Array]:
        """Numbers that sort as the labels do, with NaN for a missing one, and the label of each."""
        ranks, _, labels = distinct_labels(self.levels)
        if self.codes.min(initial=0) < 0:
            ranks = np.append(ranks, np.nan)
        return ranks[self.codes], labels


Column = Array | Categories


@functools.lru_cache(256)
def _library(kind: type) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


def _is_tabular(value: Any) -> bool:
    kind: type = type(value)
    return is_pandas(value) if (library := _library(kind)) == "pandas" else library is not None


def is_frame(value: Any) -> bool:
    return isinstance(value, Frame) or (_is_tabular(value) and hasattr(type(value), "columns"))


def is_series(value: Any) -> bool:
    return _is_tabular(value) and not hasattr(type(value), "columns")


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series))


def _is_polars(value: Any) -> bool:
    kind: type = type(value)
    return _library(kind) == "polars"


def name_of(series: Any) -> str | None:
    name = getattr(series, "name", None)
    return None if name is None else str(name) or None


def column_of(values: Any) -> Column:
    """A series or sequence as numbers, with NaN for a missing one, or as `Categories`."""
    if isinstance(values, Categories):
        return values
    if is_pandas(values):
        return _pandas_column(values)
    if _is_polars(values) and values.dtype.is_float():
        return values.to_numpy()
    if is_series(values):
        return _narwhals_column(values)
    values = as_labels(values)
    if values.ndim == 1 and values.dtype.kind in "OSUT":
        return _from_objects(distinct_labels(values))
    return values


def _pandas_column(series: Any) -> Column:
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind != "O":
        return series.to_numpy()
    if dtype.kind in "biu" and series.hasnans:
        filler = False if dtype.kind == "b" else 0
        return _with_gaps(series.fillna(filler).to_numpy(), series.isna().to_numpy())
    if dtype.kind in "biuf":
        return series.to_numpy(np.float64, na_value=np.nan) if series.hasnans else series.to_numpy()
    if dtype.name == "category":
        levels = series.cat.categories
        levels = levels.to_numpy(object if levels.dtype.kind in "mM" else None)
        return Categories(series.cat.codes.to_numpy(), levels, True, dtype.ordered)
    if dtype.name.startswith("dictionary"):
        return _narwhals_column(series)
    if dtype.kind in "mM":
        return series.to_numpy(f"{dtype.kind}8[us]")
    codes, found = series.factorize()
    return _from_objects(_sorted(codes, found.to_numpy(object)))


def _narwhals_column(values: Any) -> Column:
    narwhals = require("narwhals", "frames")
    if not hasattr(values, "chunks") and hasattr(values, "null_count") and hasattr(values, "type"):
        values = require("pyarrow", "frames").chunked_array([values])
    elif is_pandas(values):
        pyarrow = require("pyarrow", "frames")
        values = pyarrow.table({"values": values})["values"]
    series = narwhals.from_native(values, series_only=True)
    dtype = series.dtype
    if (dtype.is_integer() or dtype == narwhals.Boolean) and series.null_count():
        filler = 0 if dtype.is_integer() else False
        return _with_gaps(series.fill_null(filler).to_numpy(), series.is_null().to_numpy())
    if dtype.is_numeric() or dtype == narwhals.Boolean:
        inexact = dtype.is_decimal() or series.null_count()
        return (series.cast(narwhals.Float64) if inexact else series).to_numpy()
    if dtype.is_temporal():
        return series.to_numpy()
    is_text = dtype == narwhals.String
    if len(series) <= _FEW_ROWS if is_text else dtype not in (narwhals.Categorical, narwhals.Enum):
        return column_of(np.fromiter(series.to_list(), object, len(series)))
    text = series.cast(narwhals.String)
    if ordered := dtype == narwhals.Enum:
        levels = list(dtype.categories)
    elif ordered := getattr(getattr(series.to_native(), "type", None), "ordered", False):
        levels = series.to_native().combine_chunks().dictionary.cast("string").to_pylist()
    else:
        levels = text.drop_nulls().unique().sort().to_list()
    if not levels:
        return np.full(len(series), np.nan)
    codes = text.replace_strict(levels, list(range(len(levels))), return_dtype=narwhals.Int32)
    return Categories(
        codes.fill_null(-1).to_numpy(), np.array(levels, object), not is_text, ordered
    )


def _with_gaps(integers: Array, missing: Array) -> Array:
    """Floats with NaN, unless they would hide booleans, or round long identifiers together."""
    if integers.dtype != bool and _is_short(integers):
        return np.where(missing, np.nan, integers)
    return np.ma.MaskedArray(integers, missing)


def _sorted(codes: Array, found: Array) -> Coding:
    order = distinct_labels(found)
    return order._replace(codes=np.append(order.codes, np.int32(-1))[codes])


def _from_objects(coding: Coding) -> Column:
    """Objects that are all numbers are a column of numbers."""
    if coding.count and all(type(x) is int and abs(x) < 2**63 for x in coding.labels):
        return _with_gaps(coding.labels.astype(np.int64)[coding.codes], coding.codes < 0)
    if coding.count and all(isinstance(x, bool | np.bool_) for x in coding.labels):
        truths = coding.labels.astype(bool)[coding.codes]
        return _with_gaps(truths, coding.codes < 0) if coding.codes.min() < 0 else truths
    if all(isinstance(x, numbers.Real | Decimal | np.bool_) for x in coding.labels):
        return np.append(coding.labels.astype(np.float64), np.nan)[coding.codes]
    return Categories(coding.codes, coding.labels)


def numbers_of(name: str, column: Column) -> Array:
    if not isinstance(column, Categories):
        return as_numbers(name, column)
    words = np.append([not is_numeral(level) for level in column.levels], False)[column.codes]
    row = int(np.argmax(words if words.any() else column.codes >= 0))
    raise TypeError(
        f"{name} must hold numbers, but holds labels, such as {column.labels()[row]!r} in row "
        f"{row}."
    )


def is_time(label: Any) -> bool:
    """Whether this is a date, a time, a duration or a pandas period."""
    times = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
    return isinstance(label, times) or hasattr(label, "start_time")


def is_numeral(label: Any) -> bool:
    try:
        float(label)
    except (TypeError, ValueError):
        return False
    return True


class Frame:
    """A table, or a mapping of names to columns. A column is converted when first read."""

    def __init__(self, table: Any) -> None:
        self.native = table
        self._columns: dict[str, Column] = {}
        if isinstance(table, Mapping):
            if any(
                isinstance(x, jax.core.Tracer) or getattr(x, "ndim", 1) > 1 for x in table.values()
            ):
                raise TypeError(
                    "Columns must be 1-D and not traced. Otherwise pass arrays X and y."
                )
            lengths = {len(x) for x in table.values() if _is_sequence(x)} or {1}
            if len(lengths) > 1:
                raise ValueError(f"The columns have different lengths: {sorted(lengths)}.")
            keys, self.n_rows = list(table), lengths.pop()
        elif hasattr(type(table), "collect"):
            raise TypeError("The frame is lazy. Pass it through .collect() first.")
        elif is_pandas(table):
            keys, self.n_rows = table.columns.tolist(), len(table)
        else:
            if not _is_polars(table):
                table = require("narwhals", "frames").from_native(table, eager_only=True)
            keys, self.n_rows = table.columns, len(table)
        self._table, self._keys = table, keys
        parts = table.values() if isinstance(table, Mapping) else [table]
        self.index: Any = next((x.index for x in parts if is_pandas(x)), None)
        self.names = tuple(map(str, keys))
        self._positions = dict(zip(self.names, range(len(keys)), strict=True))

    def __contains__(self, name: str) -> bool:
        """The named levels of a pandas index count too, though `names` leaves them out."""
        return name in self._positions or (self.index is not None and name in self.index.names)

    def require(self, names: Sequence[str]) -> None:
        for name in names:
            if name not in self:
                self._position(name)

    def _position(self, name: str) -> int:
        if name not in self._positions:
            if "." in name and name.partition(".")[0] in self._positions:
                raise ValueError(f"The frame has no column {name!r}. For Python, write I({name}).")
            hint = checks.suggestion(name, self.names) or f" It has {checks.listed(self.names)}."
            raise ValueError(f"The frame has no column {name!r}.{hint}")
        if len(self._positions) < len(self.names) and self.names.count(name) > 1:
            raise ValueError(f"The frame has several columns named {name!r}. Rename them.")
        return self._positions[name]

    def series(self, name: str) -> Any:
        if name not in self._positions and name in self:
            return self.index.get_level_values(name).to_series()
        table, key = self._table, self._keys[self._position(name)]
        if _is_polars(table):
            return table.get_column(key)
        values = table[key]
        return values if _is_sequence(values) else np.full(self.n_rows, values)

    def column(self, name: str) -> Column:
        if name not in self._columns:
            self._columns[name] = column_of(self.series(name))
        return self._columns[name]

    def replace(self, name: str, column: Column) -> None:
        self._columns[name] = column

    def as_pandas(self, name: str) -> Any:
        """For expressions: the column in its own type, with rows numbered from 0.

        Numbers are float64, in which powers do not overflow, unless they are long identifiers.
        """
        pandas, column, own = require("pandas", "frames"), self.column(name), self.series(name)
        if isinstance(column, Categories):
            if column.declared:
                return pandas.Series(pandas.Categorical.from_codes(*column[:2], column.ordered))
            labels = pandas.Series(column.labels(), dtype=object)
            are_dates = all(isinstance(x, datetime.date) for x in column.levels)
            return pandas.to_datetime(labels) if are_dates else pandas.Series(labels.tolist())
        if isinstance(column, np.ma.MaskedArray):
            kind = (
                pandas.arrays.BooleanArray if column.dtype == bool else pandas.arrays.IntegerArray
            )
            return pandas.Series(kind(column.data, np.ma.getmaskarray(column), copy=True))
        if column.dtype.kind == "f" or (column.dtype.kind in "iu" and _is_short(column)):
            column = column.astype(np.float64, copy=False)
        series = pandas.Series(column, copy=True)
        if column.dtype.kind == "M" and (zone := _time_zone(own)) is not None:
            return series.dt.tz_localize("UTC").dt.tz_convert(zone)
        return series

    def matrix(self, names: Sequence[str]) -> Array:
        """(n, len(names)) The named columns, which must hold numbers."""
        block = self._block(names)
        return self._stacked(names) if block is None else block

    def matrix_unless_labels(self, names: Sequence[str]) -> Array:
        """`matrix`, or None if a column holds labels."""
        block = self._block(names)
        if block is not None or any(isinstance(self.column(x), Categories) for x in names):
            return block
        return self._stacked(names)

    def _stacked(self, names: Sequence[str]) -> Array:
        matrix = np.empty((self.n_rows, len(names)), order="F")
        for j, name in enumerate(names):
            matrix[:, j] = numbers_of(f"Column {name!r}", self.column(name))
        return matrix

    def _block(self, names: Sequence[str]) -> Array:
        """Plain numbers in one piece, if the frame's library is quick at that; else None."""
        if names and is_pandas(self._table) and all(x in self._positions for x in names):
            return _pandas_block(self._table, [*map(self._position, names)])
        if _is_polars(self._table) and self.n_rows * len(names) > _FEW_CELLS:
            columns = [*map(self.series, names)]
            if len(set(names)) == len(names) and all(x.dtype.is_float() for x in columns):
                part = self._table if names == self.names else type(self._table)(columns)
                return part.to_numpy().astype(np.float64, copy=False)
        return None


def _is_short(integers: Array) -> bool:
    """Whether a float holds each exactly."""
    return int(integers.min(initial=0)) > -(2**53) and int(integers.max(initial=0)) < 2**53


def _time_zone(dates: Any) -> Any:
    """That of a pandas, polars or Arrow series, whose values `column_of` gives in UTC."""
    kind = getattr(dates, "dtype", getattr(dates, "type", None))
    kind = getattr(kind, "pyarrow_dtype", kind)
    return getattr(kind, "tz", getattr(kind, "time_zone", None))


def _pandas_block(table: Any, positions: list[int]) -> Array:
    kinds = table.dtypes.tolist()
    others = {x for x in set(kinds) if not (isinstance(x, np.dtype) and x.kind in "biuf")}
    if others and any(kinds[j] in others for j in positions):
        return None
    # A run of columns often needs no copy.
    start, stop = positions[0], positions[0] + len(positions)
    chosen = slice(start, stop) if positions == [*range(start, stop)] else positions
    if not others and (len(positions) == len(kinds) or len(table) * len(kinds) <= _FEW_CELLS):
        return table.to_numpy(np.float64)[:, chosen]
    return table.iloc[:, chosen].to_numpy(np.float64)


def _is_sequence(values: Any) -> bool:
    return (
        hasattr(values, "__len__")
        and not isinstance(values, str)
        and getattr(values, "ndim", 1) > 0
    )
