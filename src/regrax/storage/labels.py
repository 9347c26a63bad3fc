"""The types that labels come in, each as a tag and some simpler parts."""

import datetime
import decimal
import fractions
import sys
import uuid
import zoneinfo
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

Parts = tuple[str, list[Any]]

# Each type's tag, its parts, and how they make it again.
_PYTHON: dict[type, tuple[str, Callable[[Any], Any], Callable[..., Any]]] = {
    tuple: ("tuple", list, lambda *items: items),
    frozenset: ("frozenset", list, lambda *items: frozenset(items)),
    dict: ("dict", lambda x: map(list, x.items()), lambda *pairs: dict(pairs)),
    OrderedDict: ("ordered_dict", lambda x: map(list, x.items()), lambda *x: OrderedDict(x)),
    range: ("range", lambda x: [x.start, x.stop, x.step], range),
    float: ("float", lambda x: [str(x)], float),
    complex: ("complex", lambda x: [x.real, x.imag], complex),
    bytes: ("bytes", lambda x: [x.hex()], bytes.fromhex),
    decimal.Decimal: ("decimal", lambda x: [str(x)], decimal.Decimal),
    fractions.Fraction: ("fraction", lambda x: x.as_integer_ratio(), fractions.Fraction),
    uuid.UUID: ("uuid", lambda x: [str(x)], uuid.UUID),
    datetime.date: ("date", lambda x: [x.isoformat()], datetime.date.fromisoformat),
    datetime.time: ("time", lambda x: [x.isoformat()], datetime.time.fromisoformat),
    datetime.timedelta: (
        "timedelta",
        lambda x: [x.days, x.seconds, x.microseconds],
        datetime.timedelta,
    ),
    datetime.datetime: (
        "datetime",
        lambda x: [x.isoformat(), x.tzinfo],
        lambda text, zone: _zoned(datetime.datetime.fromisoformat(text), zone),
    ),
}

_BUILDERS: dict[str, Callable[..., Any]] = {tag: build for tag, _, build in _PYTHON.values()} | {
    "scalar": lambda dtype, item: np.array(item, dtype)[()],
    "time_zone": zoneinfo.ZoneInfo,
    "utc_offset": datetime.timezone,
}

_PANDAS_BUILDERS: dict[str, Callable[..., Any]] = {
    "missing": lambda pd, is_time: pd.NaT if is_time else pd.NA,
    "timestamp": lambda pd, utc, zone: _from_utc(pd.Timestamp(utc), zone),
    "duration": lambda pd, length: pd.Timedelta(length),
    "period": lambda pd, ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    "interval": lambda pd, *parts: pd.Interval(*parts),
    "index": lambda pd, name, x, dtype: pd.Index(x, dtype, name=name, tupleize_cols=False),
    "range_index": lambda pd, name, *bounds: pd.RangeIndex(*bounds, name=name),
    "datetime_index": lambda pd, name, utc, zone: _from_utc(pd.DatetimeIndex(utc, name=name), zone),
    "period_index": lambda pd, name, x, freq: pd.PeriodIndex.from_ordinals(x, freq=freq, name=name),
    "interval_index": lambda pd, name, *parts: pd.IntervalIndex.from_arrays(*parts, name=name),
    "categorical_index": lambda pd, name, *x: pd.Index(pd.Categorical.from_codes(*x), name=name),
    "multi_index": lambda pd, names, levels, codes: pd.MultiIndex(levels, codes, names=names),
}


def parts_of(value: Any) -> Parts | None:
    if type(value) in _PYTHON:
        tag, split, _ = _PYTHON[type(value)]
        return tag, list(split(value))
    if isinstance(value, np.generic) and not value.dtype.names:
        item = value.astype(np.int64).item() if value.dtype.kind in "mM" else value.item()
        # A long double has no Python type.
        item = str(item) if isinstance(item, np.generic) else item
        return "scalar", [str(value.dtype), item]
    if isinstance(value, datetime.tzinfo):
        return _zone_parts(value)
    if (pandas := sys.modules.get("pandas")) is None:
        return None
    return _index_parts(pandas, value) or _pandas_parts(pandas, value)


def from_parts(tag: str, parts: list[Any]) -> Any:
    if tag in _PANDAS_BUILDERS:
        import pandas

        return _PANDAS_BUILDERS[tag](pandas, *parts)
    if tag not in _BUILDERS:
        raise ValueError(f"it holds a value of the unknown type {tag!r}")
    return _BUILDERS[tag](*parts)


def _zone_parts(zone: datetime.tzinfo) -> Parts | None:
    # zoneinfo, pytz and dateutil each keep the zone's name in their own way.
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    if name := name or getattr(zone, "_filename", "").partition("zoneinfo/")[2]:
        return "time_zone", [name]
    offset = zone.utcoffset(None)
    return None if offset is None else ("utc_offset", [offset])


def _zoned(time: datetime.datetime, zone: Any) -> datetime.datetime:
    return time if zone is None else time.astimezone(zone)


def _from_utc(times: Any, zone: Any) -> Any:
    return times if zone is None else times.tz_localize("UTC").tz_convert(zone)


def _pandas_parts(pd: Any, x: Any) -> Parts | None:
    if x is pd.NA or x is pd.NaT:
        return "missing", [x is pd.NaT]
    if isinstance(x, pd.Timestamp):
        return "timestamp", [x.to_datetime64(), x.tz]
    if isinstance(x, pd.Timedelta):
        return "duration", [x.to_timedelta64()]
    if isinstance(x, pd.Period):
        return "period", [x.ordinal, x.freqstr]
    return ("interval", [x.left, x.right, x.closed]) if isinstance(x, pd.Interval) else None


def _index_parts(pd: Any, x: Any) -> Parts | None:
    if not isinstance(x, pd.Index):
        return None
    if isinstance(x, pd.MultiIndex):
        return "multi_index", [list(x.names), list(x.levels), list(x.codes)]
    if isinstance(x, pd.RangeIndex):
        return "range_index", [x.name, x.start, x.stop, x.step]
    if isinstance(x, pd.DatetimeIndex):
        utc = x if x.tz is None else x.tz_convert(None)
        return "datetime_index", [x.name, utc.to_numpy(), x.tz]
    if isinstance(x, pd.PeriodIndex):
        return "period_index", [x.name, x.asi8, x.freqstr]
    if isinstance(x, pd.IntervalIndex):
        return "interval_index", [x.name, x.left, x.right, x.closed]
    if isinstance(x, pd.CategoricalIndex):
        return "categorical_index", [x.name, x.codes, x.categories, x.ordered]
    if isinstance(x.dtype, np.dtype):
        return "index", [x.name, x.to_numpy(), str(x.dtype)]
    # pandas cannot read back the name of a type with parameters, such as decimal128(5, 2).
    return "index", [x.name, x.to_numpy(object), "object" if "(" in str(x.dtype) else str(x.dtype)]
