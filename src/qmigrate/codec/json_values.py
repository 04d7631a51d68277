"""JSON text into native BSON values, with keys taken literally and numbers kept exact."""

import json
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import bson
import msgspec
from bson.decimal128 import Decimal128
from bson.errors import InvalidDocument

from qmigrate.codec.cells import Cells, Encoded, Inexact, Problem
from qmigrate.codec.numbers import TOO_PRECISE, decimal128

MAX_DEPTH = 170  # MongoDB stops at 180, and commands and change events add a few levels

_TOO_DEEP = Problem(f"the JSON is nested more than {MAX_DEPTH} levels deep")
_REPEATED_KEY = Problem("a JSON object repeats a key")
_NUL_IN_KEY = Problem("a JSON key holds \\u0000, which a BSON key cannot")
_NOT_UNICODE = Problem("the JSON holds text that is not valid Unicode")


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
    field, result = name[:-1].decode(), Encoded([])
    add, encode = result.elements.append, bson.encode
    for text in cells.values():
        try:
            value = parse(text)
            if len(text) > 2 * MAX_DEPTH and _too_deep(text, value):
                raise Inexact(_TOO_DEEP)
            try:
                add(encode({field: value})[4:-1])
            except OverflowError:
                add(encode({field: _widened(value)})[4:-1])
        except (Inexact, RecursionError, InvalidDocument, ValueError, ArithmeticError) as error:
            result.problems[len(result.elements)] = _problem(error)
            add(b"")
    return result


def _problem(error: Exception) -> Problem:
    match error:
        case Inexact():
            return error.problem
        case RecursionError():
            return _TOO_DEEP
        case InvalidDocument():
            return _NUL_IN_KEY
        case UnicodeError():
            return _NOT_UNICODE
    return TOO_PRECISE  # the server has checked the syntax, so only a number's size is left


def _too_deep(text: bytes, value: Any) -> bool:
    if text.count(b"{") + text.count(b"[") <= MAX_DEPTH:
        return False
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
        if not level:
            return False
    return True


def _widened(value: Any) -> Any:
    """With each integer beyond int64 as a Decimal128."""
    if isinstance(value, dict):
        return {key: _widened(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_widened(each) for each in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return decimal128(value)
    return value
