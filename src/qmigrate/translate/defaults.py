"""Column defaults."""

import re
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from bson import Decimal128
from sqlglot import exp

from qmigrate.catalog.tables import SqlColumn
from qmigrate.plan.model import FIRST_DATE
from qmigrate.plan.rules import Default
from qmigrate.plan.values import Bson
from qmigrate.translate.carried import Carried, Piece, carried, with_caveats
from qmigrate.translate.constants import Constant, Interval, constant_of, rounded, to_bson
from qmigrate.translate.filters import LAST_DATE
from qmigrate.translate.finding import Verdict
from qmigrate.translate.sql import (
    Untranslatable,
    bare,
    call,
    casts_to,
    is_now,
    parse,
    uncast,
    unknown,
)
from qmigrate.translate.terms import INTEGERS, NUMBERS, TIMES, Scope

_NEXT = re.compile(r"\(?nextval\('(?:[^']|'')*'::regclass\)(?:\)::(?:smallint|integer|numeric))?")
_UUID_FUNCTIONS = ("uuid_generate_v4", "gen_random_uuid", "uuidv4")
_ORDERED_UUID_FUNCTIONS = ("uuid_generate_v1", "uuid_generate_v1mc", "uuid_generate_v7", "uuidv7")
_GIVES = {"now": "the current time", "today": "the current day in UTC", "uuid": "a random UUID"}
_DECIMAL_DIGITS = 34
_CLAMPS = {"infinity": LAST_DATE, "-infinity": FIRST_DATE}


def carry_default(scope: Scope, column: SqlColumn) -> Carried:
    caveats: list[str] = []
    try:
        default = _translate(scope, column, caveats)
    except Untranslatable as reason:
        detail = (
            f"Not carried, because {reason}. Have the application set {column.name}, or give it a "
            "`default` in the plan."
        )
        return carried(scope, "default", column.name, Verdict.NEEDS_YOU, detail)
    if default is None:
        return carried(scope, "default", column.name, Verdict.RUNTIME, "`insert` gives null.")
    gives = _GIVES.get(default.generate or "", "the constant in the plan")
    if default.counter:
        gives = f"the next value of the counter {default.counter}"
    elif default.plus_seconds:
        gives += f" plus {default.plus_seconds:,.10g} seconds"
    verdict, detail = with_caveats(Verdict.RUNTIME, f"`insert` gives {gives}.", caveats)
    if column.identity_always:
        detail += " Unlike GENERATED ALWAYS, it also takes a value from the caller."
    piece = Piece("default", column.name, default)
    return carried(scope, "default", column.name, verdict, detail, piece)


def _translate(scope: Scope, column: SqlColumn, caveats: list[str]) -> Default | None:
    planned, kind = scope.collection.columns[column.name], column.type.kind
    if planned.stored_type != planned.type:
        raise Untranslatable(f"the plan stores the column as {planned.as_}")
    if planned.zero_dates == "null" and (column.default or "").startswith("'0000-00-00"):
        return None
    if column.default is None or (
        column.sequence and kind in NUMBERS and _NEXT.fullmatch(column.default)
    ):
        return Default(counter=column.sequence)
    node = bare(parse(column.default, scope.catalog.dialect))
    if constant := constant_of(node):
        return _constant(constant, column, planned.zone, caveats)
    core = uncast(node)
    name, _ = call(core.expression if isinstance(core, exp.Dot) else core)
    random = isinstance(core, exp.Uuid) or name in _UUID_FUNCTIONS
    if kind in ("uuid", "text") and (random or name in _ORDERED_UUID_FUNCTIONS):
        caveats += [] if random else ["New UUIDs are random, and no longer ordered by time."]
        return Default(generate="uuid")
    is_epoch = isinstance(core, exp.Extract) and core.name.upper() == "EPOCH"
    if kind in INTEGERS and is_epoch and is_now(core.expression):
        caveats.append("The seconds since 1970 are rounded down, not to the nearest.")
        return Default(generate="now")
    if kind in ("json", "jsonb") and not core.expressions:
        if isinstance(core, exp.JSONObject):
            return Default(value=Bson({}))
        if isinstance(core, exp.JSONArray) or name == "json_array":
            return Default(value=Bson([]))
    if kind in TIMES and (moment := _moment(node, caveats)):
        generate, seconds = moment
        return Default(generate="today" if kind == "date" else generate, plus_seconds=seconds)
    raise unknown(node, scope.catalog.dialect)


def _moment(node: exp.Expr, caveats: list[str]) -> tuple[Literal["now", "today"], float] | None:
    """The current time or day, plus some seconds."""
    node = bare(node)
    if is_now(node):
        return "now", 0
    if isinstance(node, exp.CurrentDate):
        return "today", 0
    if isinstance(node, exp.Cast) and casts_to(node.to, "date") and is_now(node.this):
        return "today", 0
    if isinstance(node, exp.Add | exp.Sub) and (start := _moment(node.left, caveats)):
        match constant_of(node.right):
            case Constant(Interval() as span):
                caveats += ["A month counts as 30 days."] if span.months else []
            case Constant(Decimal() as days) if start[0] == "today":
                span = Interval(0, int(days), 0)
            case _:
                return None
        whole, fraction = divmod(span.total, 1_000_000)
        seconds = span.total / 1_000_000 if fraction else whole
        return start[0], start[1] + (seconds if isinstance(node, exp.Add) else -seconds)
    return None


def _constant(
    constant: Constant, column: SqlColumn, zone: str | None, caveats: list[str]
) -> Default | None:
    sql_type, given = column.type, constant.value
    if given is None:
        return None
    if sql_type.kind in TIMES and given in _CLAMPS:
        caveats.append(f"{given} becomes the year {_CLAMPS[str(given)].year}.")
        return Default(value=Bson(_CLAMPS[str(given)]))
    if isinstance(given, Decimal) and (sql_type.digits or sql_type.kind in INTEGERS):
        constant = Constant(rounded(given, sql_type.digits[1] if sql_type.digits else 0))
    value: Any = to_bson(constant, sql_type, zone)
    if sql_type.kind == "numeric" and len(digits := str(constant.value)) <= _DECIMAL_DIGITS:
        value = Decimal128(digits)  # with its trailing zeros, as a copied value has them
    if sql_type.padded:
        value = value.ljust(sql_type.length or 0)
    if isinstance(value, datetime) and value.microsecond % 1000:
        caveats.append("Its microseconds are dropped.")
        value = value.replace(microsecond=value.microsecond // 1000 * 1000)
    try:
        intact = Bson.parse(str(Bson(value))).value == value
    except Exception:  # each kind of malformed Extended JSON raises a class of its own
        intact = False
    if not intact:
        raise Untranslatable("a plan would read this value as another, by its $ keys or its times")
    return Default(value=Bson(value))
