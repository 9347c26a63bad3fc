"""Records: the parts of a result under stored names, which outlive their classes."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(eq=False)
class Record:
    name: str
    fields: dict[str, Any]


class _Kind(NamedTuple):
    name: str
    cls: type
    # For each stored field, the parameter of the constructor that takes it.
    parameters: dict[str, str]


_BY_NAME: dict[str, _Kind] = {}
_BY_CLASS: dict[type, _Kind] = {}


def register(classes: Mapping[str, type]) -> None:
    """A class stores its constructor's parameters."""
    for name, cls in classes.items():
        parameters = {x.lstrip("_"): x for x in inspect.signature(cls).parameters}
        _BY_NAME[name] = _BY_CLASS[cls] = _Kind(name, cls, parameters)


def record_of(value: Any) -> Record | None:
    if isinstance(value, Record):
        return value
    if (kind := _BY_CLASS.get(type(value))) is None:
        return None
    attributes = {f: x if hasattr(value, x) else "_" + x for f, x in kind.parameters.items()}
    return Record(kind.name, {field: getattr(value, x) for field, x in attributes.items()})


def built(record: Record) -> Any:
    """A field that the record lacks takes its default, so classes can gain fields."""
    if (kind := _BY_NAME.get(record.name)) is None:
        raise ValueError(f"it holds the unknown record {record.name!r}")
    if unknown := record.fields.keys() - kind.parameters.keys():
        raise ValueError(f"its record {record.name!r} has the unknown field {min(unknown)!r}")
    return kind.cls(**{kind.parameters[field]: x for field, x in record.fields.items()})
