"""The functions of formulas that are more than arithmetic: `C`, `lag`, and those that learn."""

import functools
from typing import Any, NamedTuple

import numpy as np

from regrax.backend.arrays import Array
from regrax.inputs import checks
from regrax.inputs.codes import as_labels, distinct_labels
from regrax.inputs.extras import require
from regrax.inputs.tables.frames import Categories, column_of, is_time
from regrax.inputs.tables.order import require_time_order
from regrax.storage.state import to_text

# What each call of a transform has learnt, in the order of the calls.
State = list[dict[str, Any]]


class Factor(NamedTuple):
    categories: Categories
    contrasts: Any = None
    # Whether the formula, or the column's type, lists the levels.
    is_listed: bool = False


@functools.cache
def vocabulary() -> dict[str, Any]:
    """The names that an expression may use. `syntax` marks those that it calls."""
    known = require("formulaic.transforms", "frames").TRANSFORMS
    known = {name: x for name, x in known.items() if name != "hashed"}
    known |= {"abs": np.abs, "sqrt": np.sqrt, "exp10": lambda x: 10.0**x}
    builtins = require("builtins", "frames")
    return known | {f"_call_{name}": x for name, x in known.items()} | {"__builtins__": builtins}


def nullable(values: Any) -> Any:
    """A series in a type that has a missing value."""
    return values.astype("boolean") if getattr(values, "dtype", None) == np.bool_ else values


def learnt(
    name: str, memory: dict[str, Any], used: Array, is_chunk: bool, x: Any, /, *args: Any, **kw: Any
) -> Any:
    """One of formulaic's transforms, which learns from the `used` rows unless it has a `memory`."""
    transform, pandas = vocabulary()[name], require("pandas", "frames")
    x = pandas.Series(x).to_numpy(np.float64, na_value=np.nan)
    present = x == x
    if memory and is_chunk:
        _require_constants(functools.partial(transform, x[present], *args, **kw), memory)
    if not memory and used is not None and (used & present).any():
        transform(x[used & present], *args, _state=memory, **kw)
        if name == "bs" and "extrapolation" not in kw:
            memory["seen"] = [x[present].min(), x[present].max()]
    if "seen" in memory:
        # A spline refuses values past its bounds, but those of dropped rows are only missing.
        (low, high), inside = (
            memory["seen"],
            (x >= memory["lower_bound"]) & (x <= memory["upper_bound"]),
        )
        present &= inside | (x < low) | (x > high)
    found = transform(x[present], *args, _state=memory, **kw)
    parts = getattr(getattr(found, "__formulaic_metadata__", None), "column_names", None)
    found = getattr(found, "__wrapped__", found)
    if isinstance(found, dict):
        parts, found = list(found), np.column_stack(list(found.values()))
    values = np.full((len(x), *np.shape(found)[1:]), np.nan)
    values[present] = found
    return pandas.Series(values) if values.ndim == 1 else pandas.DataFrame(values, columns=parts)


def _require_constants(transform: Any, memory: dict[str, Any]) -> None:
    own: dict[str, Any] = {}
    try:
        transform(_state=own)
    except ValueError:
        own = {}
    if to_text(own) != to_text({name: x for name, x in memory.items() if name != "seen"}):
        raise ValueError(
            "it learns from all the rows, which a stream never has at once. Give it its constants, "
            "as in I(x - 40), scale(x, center=40, scale=10), poly(x, 2, raw=True) or "
            "bs(x, knots=[40], lower_bound=0, upper_bound=99)."
        )


def factor(values: Any, contrasts: Any = None, *, levels: Any = None) -> Factor:
    column = categories_of(values)
    if levels is not None:
        levels = np.fromiter(levels, object)
        column = Categories(recoded(column, levels.tolist(), "levels= lacks"), levels)
    return Factor(column._replace(declared=True), contrasts, levels is not None or column.declared)


def categories_of(values: Any) -> Categories:
    column = column_of(values)
    if isinstance(column, Categories):
        return column
    if column.dtype.kind in "mM":
        codes, found = require("pandas", "frames").Series(values).factorize(sort=True)
        return Categories(codes, found.to_numpy(object))
    coding = distinct_labels(as_labels(column))
    return Categories(coding.codes, coding.labels)


def _key(level: Any) -> Any:
    """An instant is the same level in any type, unit or time zone: its nanoseconds since 1970."""
    if not (hasattr(level, "toordinal") or isinstance(level, np.datetime64)):
        return level
    instant = require("pandas", "frames").Timestamp(level)
    return 1000 * int(instant.to_datetime64().astype("M8[us]").astype(int)) + instant.nanosecond


def keys_of(labels: Array) -> list[Any]:
    """Labels in a form by which they can be matched with others."""
    return [*map(_key, labels)] if labels.dtype.kind in "OM" else labels.tolist()


def recoded(
    column: Categories, levels: list[Any], problem: str, idle: tuple[Any, ...] = ()
) -> Array:
    """Codes into `levels`, with -1 for missing labels and for `idle` ones."""
    position = dict.fromkeys(map(_key, idle), -1) | {_key(x): j for j, x in enumerate(levels)}
    found = column.levels.tolist()
    codes = np.array([*(position.get(_key(level), -2) for level in found), -1])[column.codes]
    if codes.min(initial=0) == -2:
        row = int(codes.argmin())
        level = found[column.codes[row]]
        hint = checks.suggestion(level, map(str, levels)) if isinstance(level, str) else ""
        shown = str(level) if is_time(level) else repr(level)
        raise ValueError(f"{problem} the level {shown}, which is in row {row}.{hint}")
    return codes


def lag(
    memory: dict[str, Any],
    index: Any,
    groups: Array,
    x: Any,
    /,
    offset: int = 1,
    *,
    unit: Any = None,
    time: Any = None,
) -> Any:
    """The value `offset` rows earlier in a group and unit or, with a `time`, periods earlier."""
    pandas, offset = require("pandas", "frames"), checks.whole("The lag", offset, -(2**31))
    units, x = groups, nullable(x)
    if unit is not None:
        own = categories_of(_column("unit", unit)).codes.astype(np.int64)
        units = (
            own if groups is None else np.where(own < 0, -1, own * (groups.max() + 2) + groups + 1)
        )
    if time is None:
        remedy = "Write lag(x, unit=..., time=...)"
        require_time_order("it", index, units, remedy)
        return (
            x.shift(offset)
            if units is None
            else x.groupby(np.where(units < 0, np.nan, units)).shift(offset)
        )
    periods = _periods(_column("time", time), memory)
    units = np.zeros(len(x), int) if units is None else units
    rows = np.flatnonzero((units >= 0) & (periods == periods))
    places = pandas.MultiIndex.from_arrays([units[rows], periods[rows]])
    if not places.is_unique:
        raise ValueError(
            f"a unit has the same time twice, again in row {rows[places.duplicated()][0]}."
            + " Name the units with unit=." * (unit is None)
        )
    found = places.get_indexer(pandas.MultiIndex.from_arrays([units[rows], periods[rows] - offset]))
    sources = np.full(len(x), -1)
    sources[rows] = np.where(found < 0, -1, rows[found])
    return x.reindex(sources).set_axis(x.index)


def _column(name: str, values: Any) -> Any:
    if np.ndim(values) != 1:
        raise ValueError(f"{name}= takes one column, written without quotes, not {values!r}.")
    return values


def _periods(time: Any, memory: dict[str, Any]) -> Array:
    """Whole numbers that go up by 1 from each period to the next, with NaN for a missing one."""
    if time.dtype.name.startswith("period"):
        return np.where(time.isna(), np.nan, time.array.asi8 // time.dtype.freq.n)
    if time.dtype.kind == "M":
        return _calendar_periods(time, memory)
    periods = time.to_numpy(np.float64, na_value=np.nan) if time.dtype.kind in "iuf" else None
    if periods is None or np.nansum(periods % 1):
        raise ValueError("time= needs whole numbers, dates or pandas periods.")
    return periods


def _calendar_periods(dates: Any, memory: dict[str, Any]) -> Array:
    """The first frame sets the step, in the longest of months, days and microseconds that fits."""
    known = dates.dropna().drop_duplicates().dt
    by_day = known.time.nunique() == 1
    to_month_end = known.days_in_month - known.day
    by_month = by_day and min(np.ptp(known.day), np.ptp(to_month_end)) <= 4
    by_month = by_month and (12 * known.year + known.month).is_unique
    unit = memory.setdefault("unit", "M" if by_month else "D" if by_day else "us")
    # Days go by the clock on the wall, and shorter steps by the time that passes.
    dates = dates.dt.tz_convert(None) if unit == "us" and known.tz else dates.dt.tz_localize(None)
    ticks = dates.to_numpy("M8[us]").astype(f"M8[{unit}]").astype(np.int64)
    gaps = np.diff(np.unique(ticks[dates.notna()]))
    if "step" not in memory:
        memory["step"] = int(np.gcd.reduce(gaps)) or 1
        if unit != "M" and (gaps != memory["step"]).any():
            raise ValueError(
                "its dates are not evenly spaced, so a period is ambiguous. Write, say, "
                "time=date.dt.to_period('D') for calendar days, or time=date.rank(method='dense') "
                "for the dates that occur."
            )
    if (gaps % memory["step"]).any():
        raise ValueError("its dates are closer together than those of the fit.")
    return np.where(dates.isna(), np.nan, ticks // memory["step"])
