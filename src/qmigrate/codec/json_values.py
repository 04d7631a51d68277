"""JSON text into native BSON values, with keys taken literally and numbers kept exact."""

import json
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from struct import Struct
from typing import Any

import bson
import msgspec
import numpy as np
from bson.decimal128 import Decimal128
from bson.errors import InvalidDocument

from qmigrate.codec.cells import Cells, Strips
from qmigrate.codec.encoded import Encoded, Inexact, Problem
from qmigrate.codec.numbers import TOO_PRECISE, decimal128

MAX_DEPTH = 170  # MongoDB stops at 180, and commands and change events add a few levels

# Enough to spread the cost of a call, and little enough to stay in the processor's cache.
_VALUES_AT_ONCE, _BYTES_AT_ONCE = 500, 64 * 1024
_ARRAY_START = 10  # after the document's length, the array's type, name and length
_KEY_SIZES = [len(f"\x03{position}\0") for position in range(_VALUES_AT_ONCE)]
# A quote becomes 0, an opening bracket 1 and a closing one -1; all else is dropped.
_STEPS = bytes.maketrans(b'"[{]}', b"\0\1\1\xff\xff")
_NOT_MARKS = bytes(set(range(256)) - set(b'"[{]}'))
_length_at = Struct("<i").unpack_from

_TOO_DEEP = Problem(f"the JSON is nested more than {MAX_DEPTH} levels deep")
_REPEATED_KEY = Problem("a JSON object repeats a key")
_NUL_IN_KEY = Problem("a JSON key holds \\u0000, which a BSON key cannot")
_NOT_UNICODE = Problem("the JSON holds text that is not valid Unicode")


@lru_cache(4096)
def _fraction(text: str) -> float | Decimal128:
    number = float(text)
    printed = repr(number)
    if printed == text or Decimal(printed) == Decimal(text):
        return number
    return decimal128(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise Inexact(_REPEATED_KEY)
    return result


_parse_normalised = msgspec.json.Decoder(float_hook=_fraction).decode
_as_typed = json.JSONDecoder(parse_float=_fraction, object_pairs_hook=_object)


def jsonb_values(cells: Cells, name: bytes) -> Encoded:
    return _encode(cells, name, _parse_normalised)


def json_values(cells: Cells, name: bytes) -> Encoded:
    """Text kept as it was typed may repeat a key, which only the slower parser can see."""
    return _encode(cells, name, lambda text: _as_typed.decode(text.decode()))


def _encode(cells: Cells, name: bytes, parse: Callable[[bytes], Any]) -> Encoded:
    texts, problems = cells.values(), {}
    step = min(_VALUES_AT_ONCE, 1 + _BYTES_AT_ONCE // int(cells.lengths.mean()))
    parts = [range(len(texts))[first : first + step] for first in range(0, len(texts), step)][::-1]
    buffer, starts = bytearray(), []
    while parts:
        part = parts.pop()
        try:
            chunk = _array_of_wrappers(texts[part.start : part.stop], parse)
        except (Inexact, InvalidDocument, ValueError, ArithmeticError) as error:
            if half := len(part) // 2:
                parts += [part[half:], part[:half]]
                continue
            problems[part.start], chunk = _problem(error), _array_of_wrappers([b"0"], parse)
        position = len(buffer) + _ARRAY_START
        buffer += chunk
        for key_size in _KEY_SIZES[: len(part)]:
            position += key_size
            starts.append(position)
            position += _length_at(buffer, position)[0]
    # A wrapper is its length, the value's type, an empty name, the value and NUL.
    wrappers = Cells(buffer, np.array(starts), cells.lengths)
    values = wrappers.at(wrappers.starts + 6, wrappers.numbers("<i4").astype(np.int64) - 7)
    return Encoded(Strips.of(len(texts), wrappers.numbers("u1", 4), name, values), None, problems)


def _array_of_wrappers(texts: list[bytes], parse: Callable[[bytes], Any]) -> bytes:
    if max(map(len, texts)) > 2 * MAX_DEPTH and any(map(_too_deep, texts)):
        raise Inexact(_TOO_DEEP)
    wrappers = [{"": value} for value in map(parse, texts)]
    try:
        return bson.encode({"": wrappers})
    except OverflowError:
        return bson.encode({"": _widened(wrappers)})


def _problem(error: Exception) -> Problem:
    match error:
        case Inexact():
            return error.problem
        case InvalidDocument():
            return _NUL_IN_KEY
        case UnicodeError():
            return _NOT_UNICODE
    return TOO_PRECISE  # the server has checked the syntax, so only a number's size is left


def _too_deep(text: bytes) -> bool:
    if len(text) <= 2 * MAX_DEPTH:
        return False
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(text.translate(_STEPS, _NOT_MARKS), np.int8)
    if len(marks) <= 2 * MAX_DEPTH:
        return False
    in_string = np.logical_xor.accumulate(marks == 0)
    return bool(marks[~in_string].cumsum().max(initial=0) > MAX_DEPTH)


def _widened(value: Any) -> Any:
    """With each integer beyond int64 as a Decimal128."""
    if isinstance(value, dict):
        return {key: _widened(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_widened(each) for each in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return decimal128(value)
    return value
