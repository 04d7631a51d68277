"""Times into BSON dates, with what a date cannot hold kept for _exact."""

from collections.abc import Callable
from datetime import date, datetime, timedelta

import numpy as np

from qmigrate.catalog.layout import MICROSECONDS_BEFORE_2000
from qmigrate.codec.cells import Cells, Integers, Strips
from qmigrate.codec.elements import DATE, DOCUMENT, INT32, INT64, STRING
from qmigrate.codec.encoded import Encoded, Problem

# The first and last dates that every driver reads, in milliseconds since 1970.
FIRST_DATE, LAST_DATE = -62_135_596_800_000, 253_402_300_799_999
INFINITE_MICROSECONDS = {2**63 - 1: "infinity", -(2**63): "-infinity"}

_INFINITE_DAYS = {2**31 - 1: "infinity", -(2**31): "-infinity"}
_MS_BEFORE_2000 = MICROSECONDS_BEFORE_2000 // 1000
_MS_A_DAY = 86_400_000
_DAYS_IN_400_YEARS = 146_097  # after which the calendar repeats
_LATE_KEY = Problem("a timestamp this late does not fit an _id of int64 microseconds")


def timestamps(cells: Cells, name: bytes, zone_suffix: str) -> Encoded:
    microseconds = cells.numbers(">i8").astype(np.int64)
    milliseconds = microseconds // 1000
    leftover = microseconds - milliseconds * 1000
    return _dates(
        name,
        milliseconds,
        leftover,
        lambda row: timestamp_text(int(microseconds[row]), zone_suffix),
    )


def days(cells: Cells, name: bytes) -> Encoded:
    counts = cells.numbers(">i4").astype(np.int64)

    def text(row: int) -> str:
        return _INFINITE_DAYS.get(count := int(counts[row])) or "".join(_day_and_era(count))

    return _dates(name, counts * _MS_A_DAY, np.zeros_like(counts), text)


def timestamp_keys(cells: Cells, name: bytes) -> Encoded:
    """Microseconds since 1970: as dates, two keys within a millisecond would be one."""
    since_2000, shift = cells.numbers(">i8").astype(np.int64), MICROSECONDS_BEFORE_2000
    finite = ~np.isin(since_2000, list(INFINITE_MICROSECONDS))
    too_late = np.flatnonzero(finite & (since_2000 >= 2**63 - 1 - shift))
    elements = Strips.of(len(cells), INT64 + name, (since_2000 + finite * shift).astype("<i8"))
    return Encoded(elements, problems=dict.fromkeys(too_late.tolist(), _LATE_KEY))


def intervals(cells: Cells, name: bytes) -> Encoded:
    return Encoded(
        Strips.of(
            len(cells),
            DOCUMENT + name + (49).to_bytes(4, "little") + INT32 + b"months\0",
            cells.numbers(">i4", 12).astype("<i4"),
            INT32 + b"days\0",
            cells.numbers(">i4", 8).astype("<i4"),
            INT64 + b"microseconds\0",
            cells.numbers(">i8").astype("<i8"),
            b"\0",
        )
    )


def timestamp_text(since_2000: int, zone_suffix: str) -> str:
    """As PostgreSQL prints it in UTC, for any year."""
    if infinite := INFINITE_MICROSECONDS.get(since_2000):
        return infinite
    count, microseconds = divmod(since_2000, _MS_A_DAY * 1000)
    day, era = _day_and_era(count)
    time = (datetime.min + timedelta(microseconds=microseconds)).time().isoformat()
    return f"{day} {time.rstrip('0') if '.' in time else time}{zone_suffix}{era}"


def _day_and_era(since_2000: int) -> tuple[str, str]:
    cycles, within = divmod(since_2000, _DAYS_IN_400_YEARS)
    day = date(2000, 1, 1) + timedelta(within)
    year = day.year + 400 * cycles
    return (
        f"{year if year > 0 else 1 - year:04}-{day.month:02}-{day.day:02}",
        "" if year > 0 else " BC",
    )


def _dates(
    name: bytes, since_2000: Integers, leftover: Integers, text: Callable[[int], str]
) -> Encoded:
    milliseconds, count = since_2000 + _MS_BEFORE_2000, len(since_2000)
    readable = milliseconds.clip(FIRST_DATE, LAST_DATE).astype("<i8")
    is_clamped, exact = readable != milliseconds, Strips(count)
    if len(rows := np.flatnonzero((leftover != 0) & ~is_clamped)):
        exact += Strips.of(len(rows), INT32 + name, leftover[rows].astype("<i4")).within(
            rows, count
        )
    if len(rows := np.flatnonzero(is_clamped)):
        texts = Cells.of([_text_element(name, text(row)) for row in rows.tolist()])
        exact += Strips.of(len(rows), texts).within(rows, count)
    return Encoded(Strips.of(count, DATE + name, readable), exact if exact.pieces else None)


def _text_element(name: bytes, text: str) -> bytes:
    return STRING + name + (len(text) + 1).to_bytes(4, "little") + text.encode() + b"\0"
