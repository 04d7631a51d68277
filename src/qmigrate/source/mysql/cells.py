"""SQL that has the server put each column into the form that the encoder expects.

PyMySQL spends far more on a cell than the server does, so a whole row travels as one string.
Every NULL is tested for by itself: a CONCAT that outgrows max_allowed_packet is NULL too, and
that must never pass for a NULL value.
"""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from struct import Struct
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from qmigrate.catalog.layout import MICROSECONDS_BEFORE_2000, Slot, Unfit
from qmigrate.catalog.tables import SqlType

_length, _int64, _double = Struct(">i").pack, Struct(">iq").pack, Struct(">id").pack
_NULL = _length(-1)
_YEAR_2000 = datetime(2000, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_ALWAYS_UNICODE = ("utf8mb4", "utf8mb3", "utf8", "latin1")
_INTEGER_BYTES = {"int16": 2, "int32": 4, "int64": 8}


class Part(NamedTuple):
    """Some of a row's bytes. `finish` makes them here, from what SQL cannot spell."""

    sql: str
    finish: Callable[[Any], bytes] | None = None


def constant(data: bytes) -> str:
    return f"_binary X'{data.hex()}'"


def sized(data: bytes) -> bytes:
    return _length(len(data)) + data


def parts_of(slot: Slot, value: str, *, loose: bool) -> list[Part]:
    """With `loose`, text and bytes travel by themselves, where no limit on CONCAT applies."""
    sql_type, options = slot.column.type, slot.options
    kind = sql_type.kind
    # What is sent in place of the value, where a condition holds.
    instead = [(f"ISNULL({value})", _NULL)] if slot.column.nullable or slot.hops else []
    if kind in ("date", "timestamp", "timestamptz"):
        instead += [(f"{value} = 0", _NULL)] if options.zero_dates == "null" else []
        instead += [] if options.as_ == "string" else _odd_dates(value, kind)
    elif kind == "text":
        instead += _odd_texts(value, sql_type, check_label=not options.as_)
    elif kind == "bool" and not options.as_:
        instead.append((f"{value} NOT IN (0, 1)", _length(Unfit.NOT_A_FLAG)))

    def cell(*pieces: str) -> str:
        whole = pieces[0] if len(pieces) == 1 else f"CONCAT({', '.join(pieces)})"
        cases = " ".join(f"WHEN {test} THEN {constant(data)}" for test, data in instead)
        return f"CASE {cases} ELSE {whole} END" if cases else whole

    def integer(number: str, size: int, padding: int = 0) -> list[Part]:
        digits = f"UNHEX(LPAD(HEX({number}), 16, '0'))"
        if size < 8:  # CHAR is quicker, but gives at most four bytes and no leading zeros
            digits = f"LPAD(CHAR(({number}) & {256**size - 1}), {size}, {constant(bytes(1))})"
        ending = [constant(bytes(padding))] if padding else []
        return [Part(cell(constant(_length(size + padding)), digits, *ending))]

    def finished(sql: str, finish: Callable[[Any], bytes]) -> list[Part]:
        shown = " OR ".join(test for test, _ in instead)
        own = Part(f"IF({shown}, NULL, {sql})" if shown else sql, finish)
        return [Part(cell(constant(b""))), own] if instead else [own]

    def text(sql: str) -> list[Part]:
        if loose:
            return finished(sql, sized)
        return [Part(cell(_length_of(sql), f"CAST({sql} AS BINARY)"))]

    def number(sql: str, finish: Callable[[bytes], bytes]) -> list[Part]:
        return finished(f"CONCAT({sql})", finish)

    if kind in ("float32", "float64") and options.as_ in (None, "string"):
        # As a column of its own, and a double: CONCAT, and a FLOAT's own text, drop digits.
        return finished(f"{value} * 1e0", partial(_real, kind == "float32", bool(options.as_)))
    if options.as_ == "string":
        return text(_printed(value, sql_type))
    if options.as_ == "milliseconds":
        if options.zone:
            shift = partial(_zoned_milliseconds, ZoneInfo(options.zone), options.exact)
            return number(_microseconds(value, kind), shift)
        since = 0 if kind == "interval" else MICROSECONDS_BEFORE_2000
        amount = f"({_microseconds(value, kind)} + {since}) * 0.001"
        return text(f"CONCAT({amount if options.exact else f'FLOOR({amount})'})")
    if options.as_:
        scale = 10**6 if options.as_ == "date" else 10**3
        amount = f"ROUND(CAST({value} AS DECIMAL(50, 9)) * {scale})"
        instead.append((f"ABS({amount}) > 9e18", _length(Unfit.TOO_FAR)))
        return integer(f"CAST({amount} - {MICROSECONDS_BEFORE_2000} AS SIGNED)", 8)

    match kind:
        case "bool":
            yes, no = constant(sized(b"\1")), constant(sized(b"\0"))
            return [Part(cell(f"IF({value} <> 0, {yes}, {no})"))]
        case "int16" | "int32" | "int64":
            return integer(f"{value} + 0", _INTEGER_BYTES[kind])
        case "timestamp" if options.zone:
            return number(_microseconds(value, kind), partial(_zoned, ZoneInfo(options.zone)))
        case "timestamp" | "timestamptz":
            return integer(_microseconds(value, kind), 8)
        case "date":
            return integer(f"DATEDIFF({value}, DATE '2000-01-01')", 4)
        case "interval":
            return integer(_microseconds(value, kind), 8, padding=8)
        case "bytes":
            return text(value)
        case "array":
            assert sql_type.element is not None
            return number(f"{value} | 0", partial(_set, sql_type.element.labels))
    return text(_printed(value, sql_type))


def _length_of(sql: str) -> str:
    return f"LPAD(CHAR(LENGTH({sql})), 4, {constant(bytes(1))})"


def _printed(value: str, sql_type: SqlType) -> str:
    if sql_type.kind == "bytes":
        return f"CONCAT('0x', HEX({value}))"
    if sql_type.kind == "numeric" or sql_type.name.startswith("bit"):
        value = f"{value} + 0"  # without ZEROFILL's zeros
    return value if sql_type.charset == "utf8mb4" else f"CONVERT({value} USING utf8mb4)"


def _microseconds(value: str, kind: str) -> str:
    """Since 2000; of a TIME, its whole length."""
    if kind == "interval":
        sign = f"IF({value} < TIME '00:00:00', -1, 1)"
        return f"(TIME_TO_SEC({value}) DIV 1 * 1000000 + {sign} * MICROSECOND({value}))"
    return f"TIMESTAMPDIFF(MICROSECOND, TIMESTAMP '2000-01-01 00:00:00', {value})"


def _odd_dates(value: str, kind: str) -> list[tuple[str, bytes]]:
    """Arithmetic would silently turn 31 February into March, and miscount the year 0."""
    if kind == "timestamptz":
        return [(f"UNIX_TIMESTAMP({value}) = 0", _length(Unfit.ZERO_DATE))]
    real = f"(YEAR({value}) > 0 AND DAY({value}) BETWEEN 1 AND DAY(LAST_DAY({value})))"
    return [
        (f"DAY({value}) = 0 AND {value} = 0", _length(Unfit.ZERO_DATE)),
        (f"{real} IS NOT TRUE", _length(Unfit.NO_SUCH_DAY)),
    ]


def _odd_texts(value: str, sql_type: SqlType, check_label: bool) -> list[tuple[str, bytes]]:
    found = []
    if sql_type.labels and check_label:
        found.append((f"{value} + 0 = 0", _length(Unfit.NO_LABEL)))
    if sql_type.charset not in _ALWAYS_UNICODE:  # a byte that stands for nothing would become ?
        again = f"CONVERT(CONVERT({value} USING utf8mb4) USING {sql_type.charset})"
        changed = f"NOT CAST({again} AS BINARY) <=> CAST({value} AS BINARY)"
        found.append((changed, _length(Unfit.NOT_UNICODE)))
    return found


def _real(single: bool, as_text: bool, number: float) -> bytes:
    number = float(str(np.float32(number))) if single else number
    return sized(repr(number).encode()) if as_text else _double(8, number)


def _set(labels: tuple[str, ...], text: bytes) -> bytes:
    """As an array's record. The zeros are headers that the encoder skips."""
    bits = int(text)
    members = [sized(label.encode()) for n, label in enumerate(labels) if bits >> n & 1]
    shape, elements = b"[1:%d]" % len(members), bytes(12) + b"".join(members)
    return sized(bytes(8) + sized(shape) + bytes(4) + sized(elements))


def _in_utc(zone: ZoneInfo, text: bytes) -> int:
    """Here, because a server may have no zone tables. A time that came twice is the later one."""
    local = _YEAR_2000 + int(text) * _MICROSECOND
    offset = min(zone.utcoffset(local.replace(fold=fold)) or timedelta() for fold in (0, 1))
    return int(text) - offset // _MICROSECOND


def _zoned(zone: ZoneInfo, text: bytes) -> bytes:
    return _int64(8, _in_utc(zone, text))


def _zoned_milliseconds(zone: ZoneInfo, exact: bool, text: bytes) -> bytes:
    since_1970 = _in_utc(zone, text) + MICROSECONDS_BEFORE_2000
    return sized(b"%de-3" % since_1970 if exact else b"%d" % (since_1970 // 1000))
