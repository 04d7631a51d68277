"""Reading a plan from its TOML file, and from the JSON that the target stores."""

import os
import tomllib
from pathlib import Path

import msgspec

from qmigrate.errors import PlanError
from qmigrate.plan.model import Plan
from qmigrate.plan.values import Bson

DEFAULT_PATH = Path("qmigrate.toml")


def load_plan(path: str | os.PathLike[str]) -> Plan:
    try:
        return parse_plan(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise PlanError(f"{path}: {error}") from None


def parse_plan(text: str) -> Plan:
    return msgspec.convert(tomllib.loads(text), Plan, dec_hook=_decode)


def plan_to_json(plan: Plan) -> str:
    return msgspec.json.encode(plan, enc_hook=str).decode()


def plan_from_json(text: str) -> Plan:
    return msgspec.json.decode(text, type=Plan, dec_hook=_decode)


def _decode(_: type, text: str) -> Bson:
    return Bson.parse(text)
