"""A description written in column names, respelled in a collection's field names."""

from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import asdict, replace

from qmigrate.plan.values import Bson, Model

Part = TypeVar("Part", bound=Model)
Rename = Callable[[str], str]

_WORDS = ("collection", "epoch", "counts", "nulls", "ranks", "assumed", "paused")  # not fields


def renamed(part: Part, rename: Rename) -> Part:
    changes = {k: _part(value, rename) for k, value in asdict(part).items() if k not in _WORDS}
    return replace(part, **changes)


def renamed_bson(value: Any, rename: Rename) -> Any:
    """In a filter the fields are keys; in an expression they follow one $."""
    if isinstance(value, dict):
        return {rename(key): renamed_bson(item, rename) for key, item in value.items()}
    if isinstance(value, list):
        return [renamed_bson(item, rename) for item in value]
    return f"${rename(value[1:])}" if isinstance(value, str) and value.startswith("$") else value


def _part(value: Any, rename: Rename) -> Any:
    match value:
        case Model():
            return renamed(value, rename)
        case Bson():
            return Bson(renamed_bson(value.value, rename))
        case tuple():
            return tuple(_part(item, rename) for item in value)
        case dict():
            return {
                rename(field): _part(item, rename) if isinstance(item, Bson) else item
                for field, item in value.items()
            }
    return rename(value) if isinstance(value, str) else value
