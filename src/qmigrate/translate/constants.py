"""SQL constants, and the BSON values that they become in a column of some type."""

import json
import re
import struct
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from bson import Binary, Decimal128, Int64
from sqlglot import exp

from qmigrate.catalog.tables import SqlType
from qmigrate.translate.sql import Untranslatable, bare, casts_to

NAN = Decimal128("NaN")  # MongoDB holds every NaN equal, and unlike a float's this one is, too
DAY = 86_400_000_000  # microseconds

_WIDE = Context(prec=1000)
_BOOLEANS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_MONTHS = {"year": 12, "mon": 1, "month": 1}
_DAYS = {"week": 7, "w": 7, "day": 1, "d": 1}
_MICROSECONDS = {
    "hour": 3_600_000_000, "hr": 3_600_000_000, "h": 3_600_000_000,
    "minute": 60_000_000, "min": 60_000_000, "m": 60_000_000,
    "second": 1_000_000, "sec": 1_000_000, "s": 1_000_000,
    "millisecond": 1000, "ms": 1000, "microsecond": 1, "us": 1,
}  # fmt: skip
_INTERVAL_PART = re.compile(r"\s*(?:([+-]?)(\d+):(\d+)(?::([\d.]+))?|([+-]?[\d.]+)\s*([a-z]+))")
_ARRAY_ITEM = re.compile(r'"((?:[^"\\]|\\.)*)"|([^,]+)', re.DOTALL)


@dataclass(frozen=True)
class Interval:
    months: int
    days: int
    microseconds: int

    @property
    def total(self) -> int:
        """In microseconds, with a month of 30 days, as SQL compares intervals."""
        return (self.months * 30 + self.days) * DAY + self.microseconds


@dataclass(frozen=True)
class Constant:
    """Text is not yet typed: like a quoted literal, it takes the type of the column it meets."""

    value: "str | Decimal | bool | Interval | tuple[Constant, ...] | None"


def constant_of(node: exp.Expr) -> Constant | None:
    node = bare(node)
    match node:
        case exp.Null():
            return Constant(None)
        case exp.Boolean():
            return Constant(node.this)
        case exp.Literal():
            return Constant(node.this if node.is_string else _number(node.this))
        case exp.Introducer():  # MySQL's _utf8mb4'text'
            return constant_of(node.expression)
        case exp.Neg():
            inner = constant_of(node.this)
            if inner and isinstance(inner.value, Decimal):
                return Constant(inner.value.copy_negate())
        case exp.Interval() if isinstance(node.this, exp.Literal):
            return Constant(parse_interval(f"{node.name} {node.text('unit')}"))
        case exp.Array():
            items = [item for each in node.expressions if (item := constant_of(each))]
            return Constant(tuple(items)) if len(items) == len(node.expressions) else None
        case exp.Cast() if inner := constant_of(node.this):
            return _cast(inner, node.to)
    return None


def items_of(constant: Constant) -> tuple[Constant, ...]:
    """The elements of an array constant."""
    if isinstance(constant.value, tuple):
        return constant.value
    if not isinstance(constant.value, str) or not re.match(r"\{(?!\{)", constant.value):
        raise Untranslatable("it uses an array that is null or has several dimensions")
    return tuple(
        Constant(
            re.sub(r"(?s)\\(.)", r"\1", item[1])
            if item[2] is None
            else (None if item[2].strip().upper() == "NULL" else item[2].strip())
        )
        for item in _ARRAY_ITEM.finditer(constant.value[1:-1])
    )


def to_bson(constant: Constant, sql_type: SqlType, zone: str | None = None) -> Any:
    """As a column of this type stores it, except that a time keeps its microseconds."""
    if constant.value is None:
        return None
    try:
        return _converted(constant, sql_type, zone)
    except (ValueError, ArithmeticError, LookupError, RecursionError):
        raise Untranslatable(f"one of its constants has no exact form as {sql_type.name}") from None


def single(number: Decimal | float) -> float:
    """The nearest single-precision value."""
    try:
        return float(struct.unpack("f", struct.pack("f", float(number)))[0])
    except OverflowError:
        raise Untranslatable("one of its constants is too large for a real") from None


def printed(real: float) -> float:
    """The double that a single-precision value is stored as."""
    import numpy as np  # slow to load, and few plans need it

    return float(str(np.float32(real)))


def parse_interval(text: str) -> Interval:
    text, months, days, microseconds = text.strip().lower(), Decimal(0), Decimal(0), Decimal(0)
    for sign, hours, minutes, seconds, count, unit in _INTERVAL_PART.findall(text):
        unit = unit if unit in _MICROSECONDS else unit.removesuffix("s")
        if hours:
            total = (int(hours) * 60 + int(minutes)) * 60 + _number(seconds or "0")
            microseconds += total * (-1_000_000 if sign == "-" else 1_000_000)
        elif unit in _MONTHS | _DAYS | _MICROSECONDS:
            months += _number(count) * _MONTHS.get(unit, 0)
            days += _number(count) * _DAYS.get(unit, 0)
            microseconds += _number(count) * _MICROSECONDS.get(unit, 0)
        else:
            text = ""
    if not text or _INTERVAL_PART.sub("", text) or months != int(months):
        raise Untranslatable("one of its intervals is written in a form that qmigrate cannot read")
    return Interval(int(months), int(days), round(microseconds + (days - int(days)) * DAY))


def _number(value: object) -> Decimal:
    try:
        return Decimal(value if isinstance(value, Decimal | bool) else str(value))
    except ArithmeticError:
        raise Untranslatable("it uses text as a number") from None


def _cast(constant: Constant, to: exp.DataType) -> Constant:
    value = constant.value
    sizes = [int(size.name) for size in to.expressions if size.name.isdigit()]
    if value is None:
        return constant
    if casts_to(to, "array") and to.expressions:
        return Constant(tuple(_cast(item, to.expressions[0]) for item in items_of(constant)))
    if isinstance(value, tuple):
        return Constant(tuple(_cast(item, to) for item in value))
    if casts_to(to, "interval"):
        return Constant(parse_interval(value)) if isinstance(value, str) else constant
    if casts_to(to, "boolean") and isinstance(value, str):
        return Constant(_BOOLEANS.get(value.lower(), value))
    if casts_to(to, "date") and isinstance(value, str):
        return Constant(re.sub(r"[ T]\d\d:\S*", "", value))
    if casts_to(to, "text", "varchar", "char", "bpchar", "name") and isinstance(
        value, str | Decimal
    ):
        return Constant(str(value)[: sizes[0] if sizes else None])
    if casts_to(to, "float", "double"):
        number = _number(value)
        return Constant(Decimal(single(number) if casts_to(to, "float") else float(number)))
    if casts_to(to, "decimal", "smallint", "int", "bigint"):
        number = _number(value)
        if (casts_to(to, "decimal") and not sizes) or not number.is_finite():
            return Constant(number)
        return Constant(rounded(number, sizes[1] if len(sizes) > 1 else 0))
    return constant


def rounded(number: Decimal, scale: int) -> Decimal:
    if not number.is_finite() or number.adjusted() + scale >= _WIDE.prec:
        return number
    return number.quantize(Decimal(1).scaleb(-scale), ROUND_HALF_UP, _WIDE)


def _converted(constant: Constant, sql_type: SqlType, zone: str | None) -> Any:
    match sql_type.kind, constant.value:
        case "bool", value:
            return _BOOLEANS[str(value).lower()]
        case "int16" | "int32" | "int64" | "numeric", value:
            number = _number(value)
            if number.is_finite() and abs(number) < 2**63 and number == int(number):
                return int(number)
            return NAN if number.is_nan() else Decimal128(number.normalize(_WIDE))
        case "money", value:
            return Decimal128(Decimal(str(value).replace("$", "").replace(",", "")))
        case "float32" | "float64" as kind, value:
            if (number := _number(value)).is_nan():
                return NAN
            return (printed(single(number)) if kind == "float32" else float(number)) + 0.0
        case "text" | "other", str() | Decimal() as value:
            return str(value)
        case "uuid", str(text):
            return Binary.from_uuid(UUID(text))
        case "bytes", str(text) if text.startswith("\\x"):
            return bytes.fromhex(text[2:])
        case "timestamptz" | "timestamp" | "date", str(text):
            moment = datetime.fromisoformat(text)
            home = ZoneInfo(zone) if zone else UTC
            return moment.replace(tzinfo=moment.tzinfo or home).astimezone(UTC)
        case "interval", str() | Interval() as value:
            span = parse_interval(value) if isinstance(value, str) else value
            return vars(span) | {"microseconds": Int64(span.microseconds)}
        case "json" | "jsonb", str(text):
            return json.loads(text, parse_float=_json_number, parse_int=_json_number)
        case "hstore", "":
            return {}
        case "array", _ if element := sql_type.element:
            return [
                to_bson(item, sql_type if isinstance(item.value, tuple) else element, zone)
                for item in items_of(constant)
            ]
    raise ValueError(sql_type.kind)


def _json_number(text: str) -> int | float | Decimal128:
    if text.lstrip("-").isdigit():
        return int(text) if abs(int(text)) < 2**63 else Decimal128(text)
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Decimal128(text)
