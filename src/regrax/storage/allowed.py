"""What a pickle may name besides the classes of regrax: the makers of arrays and of labels."""

import functools
import importlib
import zoneinfo
from typing import Any

import numpy as np

from regrax.storage import state

_BY_MODULE = {
    "builtins": "bytearray bytes complex frozenset range set slice",
    "collections": "OrderedDict",
    "datetime": "date datetime time timedelta timezone",
    "dateutil.tz._tzfile": "_unpickle tzfile",
    "dateutil.tz.tz": "_ttinfo tzfile tzoffset tzutc",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "ml_dtypes": "bfloat16",
    "numpy": "dtype",
    "numpy._core._internal": "_convert_to_stringdtype_kwargs",
    "numpy._core.multiarray": "scalar",
    "numpy._core.numeric": "_frombuffer",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.interval": "__pyx_unpickle_IntervalMixin",
    "pandas._libs.tslibs.nattype": "__nat_unpickle _nat_unpickle",
    "pandas._libs.tslibs.timedeltas": "_timedelta_unpickle",
    "pandas._libs.tslibs.timestamps": "_unpickle_timestamp",
    "pandas.core.indexes.base": "_new_Index",
    "pandas.core.indexes.datetimes": "_new_DatetimeIndex",
    "pandas.core.indexes.interval": "_new_IntervalIndex",
    "pandas.core.indexes.timedeltas": "_new_TimedeltaIndex",
    "pyarrow.lib": "_restore_array decimal128 py_buffer timestamp type_for_alias",
    "pytz": "FixedOffset _UTC _p",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
}

# pandas moves these between its modules, so they are found by their public names.
_PANDAS = """
    Index RangeIndex MultiIndex DatetimeIndex TimedeltaIndex PeriodIndex IntervalIndex
    CategoricalIndex Categorical Interval Period NA ArrowDtype BooleanDtype CategoricalDtype
    DatetimeTZDtype IntervalDtype PeriodDtype StringDtype Float32Dtype Float64Dtype Int8Dtype
    Int16Dtype Int32Dtype Int64Dtype UInt8Dtype UInt16Dtype UInt32Dtype UInt64Dtype
    ArrowExtensionArray ArrowStringArray BooleanArray DatetimeArray FloatingArray IntegerArray
    IntervalArray PeriodArray StringArray TimedeltaArray
"""


def _jax_array(make: Any, arguments: Any, contents: Any, _type: Any) -> Any:
    array = make(*arguments)
    array.__setstate__(contents)
    return state.on_device(array)


def _zone_method(owner: Any, name: str) -> Any:
    if owner is not zoneinfo.ZoneInfo or name != "_unpickle":
        raise ValueError(f"it names the attribute {name!r}, which is not allowed")
    return lambda key, _cached: zoneinfo.ZoneInfo(key)


# Narrow stand-ins for what is private or could do more than a result needs.
_STAND_INS: dict[str, Any] = {
    "_codecs.encode": lambda text, _latin1: text.encode("latin1"),
    "builtins.getattr": _zone_method,
    "jax._src.array._reconstruct_array": _jax_array,
    "numpy._core.multiarray._reconstruct": lambda _, shape, dtype: np.empty(shape, dtype),
    "numpy.ndarray": "ndarray",
    "regrax._restore": functools.partial(state.restore),
}


def find(module: str, name: str) -> Any:
    """The named object, or None if it is not allowed. No other module is imported."""
    if module == "__builtin__":
        module, name = "builtins", "range" if name == "xrange" else name
    if f"{module}.{name}" in _STAND_INS:
        return _STAND_INS[f"{module}.{name}"]
    if name in _BY_MODULE.get(module, "").split():
        return getattr(importlib.import_module(module), name)
    if module.partition(".")[0] != "pandas":
        return None
    import pandas

    if name in _PANDAS.split():
        return getattr(pandas if hasattr(pandas, name) else pandas.arrays, name)
    is_offset = module == "pandas._libs.tslibs.offsets" and name in pandas.offsets.__all__
    return getattr(pandas.offsets, name) if is_offset else None
