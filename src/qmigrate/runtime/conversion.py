"""A caller's value into the BSON type that `copy` gives its column.

As in SQL, text is read as the column's type. A converter raises ValueError or TypeError.
"""

from collections.abc import Callable, Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal, InvalidOperation
from functools import partial
from typing import Any, TypeAlias
from uuid import UUID
from zoneinfo import ZoneInfo

from bson import Binary, Decimal128, Int64

from qmigrate.plan.model import Column
from qmigrate.runtime.precision import rounded

Converter: TypeAlias = Callable[[Any], Any]

_BOOLEANS = {"true": True, "false": False}


def converter(column: Column) -> Converter:
    """For "date" it keeps the microseconds, which the caller splits off."""
    match column.stored_type:
        case "string":
            plain = column.as_ is None and (column.enum or column.max_length is not None)
            return partial(_limited_text, column) if plain else _text
        case "decimal":
            return partial(_decimal, column.digits)
        case "date" if column.precision is not None:
            return lambda value: rounded(column, _instant(column.zone, value))
        case "date":
            return partial(_instant, column.zone)
        case "long" if column.unsigned:
            return _unsigned
        case other:
            return _SIMPLE[other]


def expectation(column: Column) -> str:
    """What the column takes, for a message."""
    if column.enum and column.stored_type == "string":
        return f"one of {', '.join(column.enum)}"
    if column.max_length is not None and column.stored_type == "string":
        return f"a string of at most {column.max_length} characters"
    if column.digits and column.stored_type == "decimal":
        return (
            f"a number with at most {column.digits[0] - column.digits[1]} digits before the point"
        )
    return _EXPECTED[column.stored_type]


def _require(value: Any, kinds: type | tuple[type, ...]) -> Any:
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise TypeError
    return value


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return str(_require(value, UUID))


def _limited_text(column: Column, value: Any) -> str:
    text = _text(value)
    if column.enum and text not in column.enum:
        raise ValueError
    if column.max_length is not None and len(text) > column.max_length:
        raise ValueError
    return text.ljust(column.max_length or 0) if column.padded else text


def _boolean(value: Any) -> bool:
    if isinstance(value, bool):
        return value
    if _require(value, str).lower() not in _BOOLEANS:
        raise ValueError
    return _BOOLEANS[value.lower()]


def _whole(value: Any, limit: int) -> int:
    if type(value) is not int:
        given, value = value, int(_require(value, (int, float, Decimal, str)))
        if value != given and not isinstance(given, str):
            raise ValueError
    if not -limit <= value < limit:
        raise ValueError
    return value  # type: ignore[no-any-return]


def _unsigned(value: Any) -> Int64 | Decimal128:
    number = _whole(value.to_decimal() if isinstance(value, Decimal128) else value, 2**64)
    return Int64(_whole(number, 2**63)) if number < 2**63 else Decimal128(str(number))


def _decimal(digits: tuple[int, int] | None, value: Any) -> Decimal128:
    number = Decimal(str(_require(value, (Decimal, Decimal128, int, float, str))))
    if digits and not number.is_nan():
        context = Context(prec=digits[0], rounding=ROUND_HALF_UP, traps=[InvalidOperation])
        number = context.quantize(number, Decimal(1).scaleb(-digits[1]))
    return Decimal128(number)


def _instant(zone: str | None, value: Any) -> datetime:
    if isinstance(value, str):
        value = datetime.fromisoformat(value)
    moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=ZoneInfo(zone) if zone else UTC)
    return moment.astimezone(UTC)


def _day(value: Any) -> datetime:
    day = datetime.fromisoformat(value) if isinstance(value, str) else value
    return datetime.combine(day, time(), UTC)


def _uuid(value: Any) -> UUID:
    if isinstance(value, UUID):
        return value
    return value.as_uuid() if isinstance(value, Binary) else UUID(_require(value, str))


def _nested(value: Any) -> Any:
    """A part of an array, range, interval or composite, whose own type the plan does not hold."""
    if isinstance(value, list | tuple):
        return [_nested(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _nested(item) for key, item in value.items()}
    if isinstance(value, timedelta):
        microseconds = Int64(value.seconds * 1_000_000 + value.microseconds)
        return {"months": 0, "days": value.days, "microseconds": microseconds}
    if isinstance(value, Decimal):
        return Decimal128(value)
    return _instant(None, value) if isinstance(value, date) else value


_SIMPLE: dict[str, Converter] = {
    "bool": _boolean,
    "int": lambda value: _whole(value, 2**31),
    "long": lambda value: Int64(_whole(value, 2**63)),
    "double": lambda value: float(_require(value, (float, int, Decimal, str))),
    "uuid": _uuid,
    "binary": lambda value: bytes(_require(value, (bytes, bytearray, memoryview))),
    "day": _day,
    "json": lambda value: value,
    "array": lambda value: _nested(_require(value, (list, tuple))),
    "object": lambda value: _nested(_require(value, (Mapping, timedelta))),
}
_EXPECTED = {
    "bool": "True or False",
    "int": "a whole number within 32 bits",
    "long": "a whole number within 64 bits",
    "double": "a number",
    "decimal": "a number of at most 34 digits",
    "string": "a string",
    "uuid": "a UUID",
    "binary": "bytes",
    "date": "a datetime",
    "day": "a date",
    "json": "JSON",
    "array": "a list",
    "object": "a dict, or a timedelta for an interval",
}
