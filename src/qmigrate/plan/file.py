"""Reading a plan from its TOML file, and from the JSON that the target stores."""

import os
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

import msgspec

from qmigrate.errors import PlanError
from qmigrate.plan.decoding import MAX_NESTING, Mistakes, to_plan
from qmigrate.plan.model import PLAN_VERSION, Plan
from qmigrate.plan.renames import follow_renames
from qmigrate.plan.retention import spare_unfinished_jobs
from qmigrate.plan.validation import name_problems, plan_problems
from qmigrate.plan.values import Bson

DEFAULT_PATH = Path("qmigrate.toml")
MAX_BYTES = 8 * 1024 * 1024  # thousands of tables, and it still fits one document in the target

_SHOWN = 20
_TOO_DEEP = f"it is nested more than {MAX_NESTING} levels deep."
# The parser's time grows with the square of a dotted key's length.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}"""
)


class _Versioned(msgspec.Struct):
    version: int


def load_plan(path: str | os.PathLike[str]) -> Plan:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise PlanError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a plan.")
        return parse_plan(content.decode("utf-8-sig"), str(path))
    except FileNotFoundError:
        raise PlanError(f"There is no plan file {path}. `qmigrate plan` writes one.") from None
    except OSError as error:
        raise PlanError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise PlanError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_plan(text: str, origin: str = "The plan") -> Plan:
    try:
        tables = _parse_toml(text)
        if not tables:
            raise Mistakes("it is empty. Delete it, and `qmigrate plan` writes a new one.")
        _require_version(tables.get("version"), origin)
        return checked(to_plan(tables))
    except Mistakes as mistakes:
        problems = list(mistakes.args)
    lines = problems[:_SHOWN] + [f"and {len(problems) - _SHOWN} more"] * (len(problems) > _SHOWN)
    separator = "\n  " if len(lines) > 1 else " "
    raise PlanError(separator.join([f"{origin}:", *lines]), problems=problems)


def checked(plan: Plan) -> Plan:
    """With renames followed and TTL kept off unfinished jobs. Raises Mistakes."""
    if problems := name_problems(plan):
        raise Mistakes(*problems)
    plan = spare_unfinished_jobs(follow_renames(plan))
    if problems := plan_problems(plan):
        raise Mistakes(*problems)
    return plan


def plan_to_json(plan: Plan) -> str:
    return msgspec.json.encode(plan, enc_hook=str).decode()


def plan_from_json(text: str) -> Plan:
    """Its rules were checked before it was stored."""
    origin = "The plan stored in the target"
    try:
        _require_version(msgspec.json.decode(text, type=_Versioned).version, origin)
        return msgspec.json.decode(text, type=Plan, dec_hook=lambda _, value: Bson.parse(value))
    except msgspec.DecodeError as error:
        raise PlanError(f"{origin} cannot be read: {error}. Give a plan file.") from None


def _require_version(version: object, origin: str) -> None:
    if type(version) is int and version != PLAN_VERSION:
        remedy = "Upgrade qmigrate." if version > PLAN_VERSION else "Write it again."
        raise PlanError(
            f"{origin} has version {version}, and this qmigrate reads {PLAN_VERSION}. {remedy}"
        )


def _parse_toml(text: str) -> dict[str, Any]:
    if _LONG_KEY.search(text):
        raise Mistakes(_TOO_DEEP)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise Mistakes(_TOO_DEEP) from None
    except ValueError as error:
        raise Mistakes(f"it is not valid TOML: {error}.{_stray_character(text, error)}") from None


def _stray_character(text: str, error: ValueError) -> str:
    """Curly quotes and odd spaces look right on the screen, so the message names them."""
    if place := re.search(r"at line (\d+), column (\d+)", str(error)):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if found and not (found.isascii() and found.isprintable()):
            name = unicodedata.name(found, f"character U+{ord(found):04X}").lower()
            return f" There is a {name} there; use plain quotes, spaces and line ends."
    return ""
