"""TTL: from --ttl, and suggested. Nothing here switches one on by a guess."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import sqlglot
from msgspec.structs import replace
from sqlglot import exp
from sqlglot.errors import SqlglotError

from qmigrate.catalog.model import Catalog, SqlObject
from qmigrate.errors import UsageError
from qmigrate.plan.model import Plan
from qmigrate.plan.retention import NOTHING_FINISHED, finished_filter, spare_unfinished_jobs
from qmigrate.plan.rules import Ttl
from qmigrate.plan.validation import MAX_TTL_SECONDS
from qmigrate.plan.values import Bson
from qmigrate.translate.constants import Constant, Interval, constant_of
from qmigrate.translate.filters import all_of, for_index
from qmigrate.translate.names import find_column, unused
from qmigrate.translate.predicates import to_filter
from qmigrate.translate.sql import Untranslatable, bare, is_now
from qmigrate.translate.terms import Scope

_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_EXPIRY = re.compile(
    r"(expir(es?|y|ation)|(valid|keep|retain)_?(until|till|to)|(delete|purge)_?(after|at))"
    r"_?(at|on|date|time)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Suggestion:
    collection: str
    ttl: Ttl
    option: str  # what to give --ttl
    reason: str


def add_ttl(catalog: Catalog, plan: Plan, typed: str) -> Plan:
    option = f"--ttl {typed}"
    place, duration = typed.rsplit("+", 1) if "+" in typed else (typed, "0s")
    name, column = find_column(catalog, plan, place.strip(), option)
    collection = plan.collections[name]
    if collection.columns[column].stored_type not in ("date", "day"):
        raise UsageError(
            f"{option}: only dates expire, and {column} is not one. If it holds epoch numbers, "
            'give it as = "date" in the plan, and add the rule there.'
        )
    if finished_filter(plan, name) is None:
        raise UsageError(f"{option}: {NOTHING_FINISHED}")
    ttl = Ttl(field=collection.field_of(column), after_seconds=_seconds(duration, option))
    if any(other.field == ttl.field for other in collection.ttl.values()):
        raise UsageError(f"{option}: that column already has a lifetime. Give it only one.")
    rule = unused(ttl_name(name, ttl), collection.indexes)
    collection = replace(collection, ttl=collection.ttl | {rule: ttl})
    return spare_unfinished_jobs(replace(plan, collections=plan.collections | {name: collection}))


def ttl_name(collection: str, ttl: Ttl) -> str:
    return f"{collection}_{ttl.field}_ttl"


def duration_text(seconds: int) -> str:
    unit = next(unit for unit in "dhms" if seconds % _UNITS[unit] == 0)
    return f"{seconds // _UNITS[unit]}{unit}"


def suggest_ttl(catalog: Catalog, plan: Plan) -> list[Suggestion]:
    scheduled = [each for job in catalog.objects if (each := cron_expiry(catalog, plan, job))]
    found: dict[tuple[str, str], Suggestion] = {}
    for each in (*scheduled, *_by_name(catalog, plan)):
        if not in_force(plan, each) and finished_filter(plan, each.collection) is not None:
            found.setdefault((each.collection, each.ttl.field), each)
    return list(found.values())


def in_force(plan: Plan, suggestion: Suggestion) -> Ttl | None:
    rules = plan.collections[suggestion.collection].ttl.values()
    return next((ttl for ttl in rules if ttl.field == suggestion.ttl.field), None)


def cron_expiry(catalog: Catalog, plan: Plan, job: SqlObject) -> Suggestion | None:
    """The TTL for a scheduled DELETE of rows past some age, with any further conditions."""
    if job.kind != "cron job" or not job.enabled:
        return None
    try:
        delete = sqlglot.parse_one(job.definition, read=catalog.dialect)
        if not isinstance(delete, exp.Delete) or not (where := delete.args.get("where")):
            return None
        condition = bare(where.this)
        parts = list(condition.flatten()) if isinstance(condition, exp.And) else [condition]
        aged = [(part, age) for part in parts if (age := _age_limit(bare(part)))]
        if len(aged) != 1:
            return None
        part, (column, seconds) = aged[0]
        table = ".".join(map(_folded, delete.this.parts))
        name, column = find_column(catalog, plan, f"{table}.{column}", "")
        suggestion = _suggestion(
            catalog, plan, name, column, seconds, f"the cron job {job.name} deletes by it"
        )
        if others := [other for other in parts if other is not part]:
            scope = Scope(catalog, plan.collections[name])
            narrow = Bson(for_index(all_of(*(to_filter(other, scope) for other in others))))
            # --ttl cannot state the condition, and without it would delete more than the job did.
            return Suggestion(name, replace(suggestion.ttl, where=narrow), "", suggestion.reason)
    except (SqlglotError, RecursionError, Untranslatable, UsageError):
        return None
    return suggestion


def _by_name(catalog: Catalog, plan: Plan) -> Iterator[Suggestion]:
    for name, collection in plan.collections.items():
        for column, options in collection.columns.items():
            dated = options.stored_type in ("date", "day") and not options.exclude
            if dated and _EXPIRY.fullmatch(column):
                yield _suggestion(catalog, plan, name, column, 0, "it looks like an expiry")


def _suggestion(
    catalog: Catalog, plan: Plan, name: str, column: str, seconds: int, reason: str
) -> Suggestion:
    collection = plan.collections[name]
    table = catalog.short_name(
        collection.schema or catalog.default_schema, collection.table or name
    )
    option = f"{table}.{column}" + (f"+{duration_text(seconds)}" if seconds else "")
    ttl = Ttl(field=collection.field_of(column), after_seconds=seconds)
    return Suggestion(name, ttl, option, reason)


def _age_limit(test: exp.Expr) -> tuple[str, int] | None:
    """The column and the seconds in `column < now() - interval`, however it is arranged."""
    if not isinstance(test, exp.LT | exp.LTE | exp.GT | exp.GTE):
        return None
    sides = (
        (test.left, test.right) if isinstance(test, exp.LT | exp.LTE) else (test.right, test.left)
    )
    (column, ahead), (now, behind) = map(_shifted, sides)
    if isinstance(column, exp.Column) and is_now(now) and 0 <= ahead - behind <= MAX_TTL_SECONDS:
        return _folded(column.this), ahead - behind
    return None


def _shifted(node: exp.Expr) -> tuple[exp.Expr, int]:
    node = bare(node)
    if isinstance(node, exp.Add | exp.Sub):
        match constant_of(node.right):
            case Constant(Interval() as span):
                # The longest that a month can be, so that nothing goes early.
                seconds = span.total // 1_000_000 + span.months * _UNITS["d"]
                return bare(node.left), seconds if isinstance(node, exp.Add) else -seconds
    return node, 0


def _folded(identifier: exp.Expr) -> str:
    return identifier.name if identifier.args.get("quoted") else identifier.name.lower()


def _seconds(duration: str, option: str) -> int:
    # A capital M is refused: it could mean months, and minutes would delete far too much.
    if not re.fullmatch(r"(\s*\d{1,10}\s*[wdhmsWDHS])+\s*", duration):
        raise UsageError(
            f"{option}: write the duration in s, m (minutes), h, d or w, as in 30d or 1h30m."
        )
    parts = re.findall(r"(\d+)\s*(\w)", duration.lower())
    seconds = sum(int(count) * _UNITS[unit] for count, unit in parts)
    if seconds > MAX_TTL_SECONDS:
        raise UsageError(f"{option}: MongoDB's longest lifetime is {MAX_TTL_SECONDS} seconds.")
    return seconds
