"""From parsed TOML to a Plan, naming the key of each mistake and its nearest valid spelling."""

import json
import re
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAlias, Union, get_args, get_origin

import bson
import msgspec

from qmigrate.plan.model import Plan
from qmigrate.plan.spelling import did_you_mean
from qmigrate.plan.values import Bson

MAX_NESTING = 64
UNSEEN = re.compile("[\0-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")

KeyPath: TypeAlias = tuple[str | int, ...]

_TOML_WORDS = {
    "Expected": "expected",
    "`str`": "text in quotes", "`int`": "a whole number", "`float`": "a number",
    "`bool`": "true or false", "`array`": "a list in [ ]", "`object`": "a table in { }",
}  # fmt: skip


class Mistakes(Exception):
    """Each argument is one line: a key path, and what is wrong there."""


def toml_string(text: str) -> str:
    """With everything escaped that could steer a terminal or hide from a reviewer."""
    if '"' in text and "'" not in text and not UNSEEN.search(text):
        return f"'{text}'"
    plain = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", plain) + '"'


def toml_key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else toml_string(key)


def key_path(*keys: str | int) -> str:
    """As TOML spells it."""
    steps = [f"[{key}]" if isinstance(key, int) else f".{toml_key(key)}" for key in keys]
    return "".join(steps).removeprefix(".")


def to_plan(tables: dict[str, Any]) -> Plan:
    _expand_defaults(tables)
    try:
        return msgspec.convert(tables, Plan, dec_hook=to_bson)
    except msgspec.ValidationError:
        raise Mistakes(*_mistakes(tables, Plan, ())) from None  # msgspec's path omits tables' keys


def to_bson(_: type, written: object) -> Bson:
    """Extended JSON in a string, or any other TOML value as it stands."""
    try:
        parsed = Bson.parse(written) if isinstance(written, str) else Bson(written)
        if deeper_than(parsed.value, MAX_NESTING):
            raise RecursionError
        bson.encode({"": parsed.value})
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_NESTING} levels deep") from None
    except json.JSONDecodeError as error:
        example = """'{"status": "done"}' or '"text"'"""
        raise ValueError(f"write Extended JSON in quotes, as in {example} ({error})") from None
    except Exception as error:  # each malformed $date, $oid or $binary raises a class of its own
        raise ValueError(f"MongoDB has no such value: {error}") from None
    return parsed


def deeper_than(value: Any, levels: int) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(levels == 0 or deeper_than(each, levels - 1) for each in inner)


def _expand_defaults(tables: dict[str, Any]) -> None:
    """`default = "queued"` is short for a constant."""
    for collection in _members(tables, "collections"):
        for column in _members(collection, "columns"):
            if not isinstance(constant := column.get("default", {}), dict):
                column["default"] = {
                    "value": json.dumps(constant) if isinstance(constant, str) else constant
                }


def _members(table: dict[str, Any], key: str) -> list[dict[str, Any]]:
    inner = table.get(key)
    return [m for m in inner.values() if isinstance(m, dict)] if isinstance(inner, dict) else []


def _mistakes(value: Any, expected: Any, path: KeyPath) -> Iterator[str]:
    try:
        msgspec.convert(value, expected, dec_hook=to_bson)
    except msgspec.ValidationError as error:
        message = re.sub(r" \| null| - at `\$.*`$", "", str(error))
        message = re.sub(
            r"^Expected|`\w+`", lambda word: _TOML_WORDS.get(word[0], word[0]), message
        )
        inner = [line for each in _options(expected) for line in _inside(value, each, path)]
        yield from inner or [f"{key_path(*path)}: {message}."]


def _options(expected: Any) -> list[Any]:
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is Annotated:
        return _options(arguments[0])
    if origin in (Union, UnionType):
        return [each for option in arguments if option is not NoneType for each in _options(option)]
    return [expected]


def _inside(value: Any, expected: Any, path: KeyPath) -> Iterator[str]:
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is Literal:
        hint = did_you_mean(str(value), map(str, arguments))
        yield f"{key_path(*path)}: {str(value)[:80]!r} is not a choice here.{hint}"
    elif origin is dict and isinstance(value, dict):
        for key, each in value.items():
            yield from _mistakes(each, arguments[1], (*path, key))
    elif origin is tuple and isinstance(value, list):
        for position, each in enumerate(value):
            yield from _mistakes(each, arguments[0], (*path, position))
    elif not origin and issubclass(expected, msgspec.Struct) and isinstance(value, dict):
        fields = {field.encode_name: field for field in msgspec.structs.fields(expected)}
        for key, each in value.items():
            if key in fields:
                yield from _mistakes(each, fields[key].type, (*path, key))
            else:
                yield f"{key_path(*path, key)}: there is no such key.{did_you_mean(key, fields)}"
        if value.keys() <= fields.keys():  # else the missing key is likely the misspelt one
            for key, field in fields.items():
                if field.required and key not in value:
                    yield f"{key_path(*path, key)}: this key is missing."
