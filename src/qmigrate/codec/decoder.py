"""Documents back into SQL text. It accepts what applications write, and names what does not fit."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from bson import Binary, DatetimeMS, Decimal128
from bson.raw_bson import RawBSONDocument

from qmigrate.catalog.layout import MICROSECONDS_BEFORE_2000, Layout, Slot, record_fields
from qmigrate.catalog.tables import SqlType
from qmigrate.codec.elements import RAW, wrap
from qmigrate.codec.times import FIRST_DATE, INFINITE_MICROSECONDS, LAST_DATE, timestamp_text
from qmigrate.plan.model import EXACT, LEASE, PARTITION

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_INFINITE_INTERVALS = {
    (2**31 - 1, 2**31 - 1, 2**63 - 1): "infinity",
    (-(2**31), -(2**31), -(2**63)): "-infinity",
}


class Misfit(Exception):
    """A field that SQL cannot hold. The message never quotes its value."""


def decode_row(
    layout: Layout, document: bytes, only: tuple[str, ...] | None = None
) -> dict[str, str | None]:
    """SQL text by column name, of all fields or `only` these. Owner copies have no column."""
    fields = dict(RawBSONDocument(document, RAW).items())
    if isinstance(fields.get(EXACT), RawBSONDocument):
        fields[EXACT] = dict(fields[EXACT].items())  # every field is looked up in it
    known = {slot.field for slot in layout.slots} | {"_id", EXACT, LEASE}
    for field, value in fields.items():
        if field not in known and value is not None:
            raise Misfit(f"the table has no column for the field {field}")
    row: dict[str, str | None] = {}
    for slot in layout.slots:
        if slot.hops or (only is not None and slot.field not in only):
            continue
        try:
            row[slot.column.name] = _slot_text(slot, fields)
        except Misfit as error:
            raise Misfit(f"the field {slot.field} {error}") from None
    return row


def decode_key(layout: Layout, id_element: bytes) -> tuple[str, ...]:
    parts = RawBSONDocument(wrap(id_element), RAW)["_id"]
    if not layout.collection.id_is_document:
        parts = {layout.key_slots[0].field: parts}
    key = []
    for slot in layout.key_slots:
        value = _typed(parts, Mapping).get(slot.field)
        if slot.sent_type.kind in ("timestamp", "timestamptz"):
            milliseconds, leftover = divmod(_typed(value, int), 1000)
            infinite = INFINITE_MICROSECONDS.get(value)
            fields = {slot.field: DatetimeMS(LAST_DATE if infinite else milliseconds)}
            text = _slot_text(slot, fields | {EXACT: {slot.field: infinite or leftover}})
        else:
            text = _slot_text(slot, parts)
        key.append(_typed(text, str))
    return (
        (*key, _typed(parts.get(PARTITION), str))
        if layout.collection.key_per_partition
        else tuple(key)
    )


def _slot_text(slot: Slot, fields: Mapping[str, Any]) -> str | None:
    sql_type, options = slot.column.type, slot.options
    value, exact = fields.get(slot.field), _part(fields.get(EXACT), slot.field)
    if options.as_ is None:
        return _field_text(fields, slot.field, sql_type, exact, options.zone)
    if value is None:
        return None
    if options.as_ == "string":
        return _string(value)
    if options.as_ != "milliseconds":
        seconds = Decimal(_microseconds(value, exact)).scaleb(-6 if options.as_ == "date" else -3)
        return f"{seconds.normalize():f}"
    if sql_type.kind == "interval":
        return _interval({"microseconds": _integer(value) * 1000})
    return _text(DatetimeMS(_integer(value)), sql_type, None, options.zone)


def _field_text(
    fields: Mapping[str, Any], field: str, sql_type: SqlType, exact: Any, zone: str | None
) -> str | None:
    value = fields.get(field)
    is_json_null = field in fields and sql_type.kind in ("json", "jsonb")
    return _text(value, sql_type, exact, zone) if value is not None or is_json_null else None


def _text(value: Any, sql_type: SqlType, exact: Any, zone: str | None) -> str:
    match sql_type.kind:
        case "bool":
            return "true" if _typed(value, bool) else "false"
        case "int16" | "int32" | "int64":
            return str(_integer(value))
        case "float32" | "float64":
            return repr(value) if isinstance(value, float) else str(_number(value))
        case "numeric" | "money":
            return _numeric(_number(value), sql_type)
        case "uuid":
            if not isinstance(value, Binary) or value.subtype != 4:
                raise Misfit("is not a UUID")
            return str(value.as_uuid())
        case "bytes":
            return "\\x" + _typed(value, bytes).hex()  # type: ignore[no-any-return]
        case "timestamptz" | "timestamp" | "date":
            return _time(value, sql_type, exact, zone)
        case "interval":
            return _interval(_typed(value, Mapping))
        case "json" | "jsonb":
            return _json(value)
        case "hstore":
            pairs = _typed(value, Mapping).items()
            return ",".join(
                f"{_quoted(k)}=>{'NULL' if v is None else _quoted(_string(v))}" for k, v in pairs
            )
        case "array":
            return _array(_typed(value, list), sql_type, exact, zone)
        case "range" | "composite":
            return _record(_typed(value, Mapping), sql_type, exact, zone)
    if sql_type.length is not None and len(_string(value)) > sql_type.length:
        raise Misfit(f"is longer than {sql_type.length} characters")  # a cast would cut it
    return _string(value)


def _typed(value: Any, wanted: type) -> Any:
    if not isinstance(value, wanted) or (wanted is int and isinstance(value, bool)):
        raise Misfit("has a type that its column does not take")
    return value


def _string(value: Any) -> str:
    if "\0" in _typed(value, str):
        raise Misfit("holds a NUL character")
    return str(value)


def _number(value: Any) -> Decimal:
    if isinstance(value, Decimal128):
        return value.to_decimal()
    return Decimal(repr(value)) if isinstance(value, float) else Decimal(_typed(value, int))


def _integer(value: Any) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return int(value)
    number = _number(value)
    if not number.is_finite() or number != int(number):
        raise Misfit("is not a whole number")
    return int(number)


def _numeric(number: Decimal, sql_type: SqlType) -> str:
    if sql_type.digits and number.is_finite():
        numerator, denominator = number.as_integer_ratio()
        if numerator * 10 ** max(sql_type.digits[1], 0) % denominator:
            raise Misfit(f"has more than {sql_type.digits[1]} decimal places")  # a cast would round
    return f"{number:f}"


def _microseconds(value: Any, exact: Any) -> int:
    return int(_typed(value, DatetimeMS)) * 1000 + (exact if isinstance(exact, int) else 0)


def _time(value: Any, sql_type: SqlType, exact: Any, zone: str | None) -> str:
    # Saved text stands only while the date is still the clamp.
    if isinstance(exact, str) and int(_typed(value, DatetimeMS)) in (FIRST_DATE, LAST_DATE):
        return exact
    since_1970 = _microseconds(value, exact)
    if sql_type.kind == "date" and since_1970 % 86_400_000_000:
        raise Misfit("has a time of day, which a date cannot hold")
    if zone and sql_type.kind == "timestamp":
        days = min(
            max(since_1970, (FIRST_DATE + 86_400_000) * 1000), (LAST_DATE - 86_400_000) * 1000
        )
        offset = (_EPOCH + days * _MICROSECOND).astimezone(ZoneInfo(zone)).utcoffset()
        since_1970 += (offset or timedelta()) // _MICROSECOND
    suffix = "+00" if sql_type.kind == "timestamptz" else ""
    return timestamp_text(since_1970 - MICROSECONDS_BEFORE_2000, suffix)


def _interval(parts: Mapping[str, Any]) -> str:
    months, days, time = (
        _integer(parts.get(name, 0)) for name in ("months", "days", "microseconds")
    )
    hours, rest = divmod(abs(time), 3600 * 10**6)
    clock = f"{'-' if time < 0 else '+'}{hours}:{(datetime.min + rest * _MICROSECOND):%M:%S.%f}"
    return _INFINITE_INTERVALS.get((months, days, time), f"{months:+} mons {days:+} days {clock}")


def _json(value: Any) -> str:
    if value is None or type(value) in (str, bool, int):
        return msgspec.json.encode(value).decode()
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_json(key)}: {_json(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_json, value)) + "]"
    if not isinstance(value, int | float | Decimal128) or not _number(value).is_finite():
        raise Misfit("holds a value that JSON has no form for")
    return str(_number(value))


def _array(items: list[Any], sql_type: SqlType, exact: Any, zone: str | None) -> str:
    element = sql_type.element
    assert element is not None

    def item_text(position: int, item: Any) -> str:
        if isinstance(item, list) and element.kind not in ("json", "jsonb", "array"):
            return _array(item, sql_type, _part(exact, position), zone)
        return (
            "NULL" if item is None else _quoted(_text(item, element, _part(exact, position), zone))
        )

    delimiter = ";" if element.name == "box" else ","
    return "{" + delimiter.join(item_text(*each) for each in enumerate(items)) + "}"


def _record(fields: Mapping[str, Any], sql_type: SqlType, exact: Any, zone: str | None) -> str:
    types = dict(record_fields(sql_type))
    if not fields.keys() <= types.keys():
        raise Misfit("has parts that its type does not")
    texts = [
        _field_text(fields, name, each, _part(exact, name), zone) for name, each in types.items()
    ]
    opening, closing = "()"
    if sql_type.kind == "range":
        bounds = texts.pop()
        if bounds == "empty":
            return bounds
        if bounds not in ("[]", "[)", "(]", "()"):
            raise Misfit("has bounds that no range has")
        opening, closing = bounds[0], bounds[1]
    return opening + ",".join("" if text is None else _quoted(text) for text in texts) + closing


def _part(exact: Any, place: str | int) -> Any:
    if exact is None:
        return None
    if isinstance(place, int):
        return exact[place] if isinstance(exact, list) and place < len(exact) else None
    return exact.get(place) if isinstance(exact, Mapping) else None


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
