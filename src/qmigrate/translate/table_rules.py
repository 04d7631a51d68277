"""Every rule of one table, translated for the collection that it becomes."""

import re
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from qmigrate.catalog.model import Catalog, SqlObject
from qmigrate.catalog.rules import Check
from qmigrate.catalog.tables import SqlColumn
from qmigrate.plan.model import Collection, Column
from qmigrate.plan.names import is_field_name
from qmigrate.plan.values import Bson
from qmigrate.translate.carried import Carried, Piece, carried
from qmigrate.translate.defaults import carry_default
from qmigrate.translate.filters import ALWAYS, any_of
from qmigrate.translate.finding import Verdict
from qmigrate.translate.indexes import carry_index, carry_key
from qmigrate.translate.predicates import to_check, to_filter
from qmigrate.translate.references import carry_reference
from qmigrate.translate.sql import Untranslatable
from qmigrate.translate.terms import Scope

MAX_INDEXES = 52  # of MongoDB's 64, leaving room for _id, TTL and a queue's own

_NOW = r"(?:now\(\)|current_timestamp|clock_timestamp\(\)|timezone\('utc'(?:::text)?, ?now\(\)\))"
_STAMPS = re.compile(
    rf'(?i)\s*BEGIN\s+NEW\.(?:(\w+)|"([^"]+)")\s*:?=\s*{_NOW}\s*;\s*RETURN\s+NEW\s*;\s*END\s*;?\s*'
)
_ON_EVERY_UPDATE = re.compile(r" BEFORE UPDATE ON \S+ FOR EACH ROW EXECUTE FUNCTION ")

_last: tuple[Catalog, list[tuple[str, Collection]], list[tuple[str, list[Carried]]]] | None = None


def translate_rules(
    catalog: Catalog, collections: dict[str, Collection]
) -> Iterator[tuple[str, list[Carried]]]:
    """For each collection that has a table, from its columns and key alone.

    `plan` asks twice, for the plan and for its findings, so the last answer is kept.
    """
    global _last
    inputs = [(name, _without_rules(each)) for name, each in collections.items()]
    last = _last
    if last is None or last[0] is not catalog or last[1] != inputs:
        last = _last = (catalog, inputs, list(_translate(catalog, collections)))
    return iter(last[2])


def _without_rules(collection: Collection) -> Collection:
    columns = {
        name: structs.replace(column, default=None, on_update=None)
        for name, column in collection.columns.items()
    }
    return structs.replace(
        collection, columns=columns, owners={}, indexes={}, references={}, checks={}, ttl={}
    )


def _translate(
    catalog: Catalog, collections: dict[str, Collection]
) -> Iterator[tuple[str, list[Carried]]]:
    parents = {
        (table.schema, table.name): (name, Scope(catalog, collection))
        for name, collection in collections.items()
        if (table := catalog.table_of(collection))
    }
    stamps: dict[tuple[str, str | None], list[SqlObject]] = {}
    for trigger in filter(stamped_column, catalog.objects):
        stamps.setdefault((trigger.schema, trigger.table), []).append(trigger)
    for place, (name, scope) in parents.items():
        table = scope.table
        unique_first = sorted(table.indexes, key=lambda index: not index.unique)
        yield name, [
            carry_key(scope),
            *_within_limit([carry_index(scope, index) for index in unique_first]),
            *(carry_reference(scope, key, parents) for key in table.foreign_keys),
            *(_carry_check(scope, check) for check in table.checks),
            *(rule for column in table.columns for rule in _column_rules(scope, column)),
            *(_carry_stamp(scope, trigger) for trigger in stamps.get(place, ())),
        ]  # fmt: skip


def stamped_column(trigger: SqlObject) -> str | None:
    """The column, if this is a trigger that does nothing but set it to the time of each update."""
    if trigger.kind != "trigger" or not trigger.enabled:
        return None
    found = _STAMPS.fullmatch(re.sub(r"--.*", "", trigger.body))
    if found and _ON_EVERY_UPDATE.search(trigger.definition):
        return found[2] or found[1].lower()
    return None


def _carry_stamp(scope: Scope, trigger: SqlObject) -> Carried:
    name = stamped_column(trigger) or ""
    planned = scope.collection.columns.get(name)
    if planned is None or planned.exclude or planned.stored_type != "date":
        detail = f"It stamps {name}, which is not stored as a date. The application must do that."
        return carried(scope, "trigger", trigger.name, Verdict.NEEDS_YOU, detail)
    piece = Piece("on_update", name, "now")
    return carried(
        scope, "trigger", trigger.name, Verdict.RUNTIME, f"`update` stamps {name}.", piece
    )


def _within_limit(rules: list[Carried]) -> Iterator[Carried]:
    built: set[str] = set()
    for rule in rules:
        built |= {repr(piece.value) for piece in rule.pieces}
        if rule.pieces and len(built) > MAX_INDEXES:
            verdict = Verdict.NEEDS_YOU if rule.vital else Verdict.APPROXIMATE
            detail = (
                "Not carried, because a collection can have only 64 indexes. Keep in the plan the "
                "ones that matter most."
            )
            rule = Carried(replace(rule.finding, verdict=verdict, detail=detail))
        yield rule


def _carry_check(scope: Scope, check: Check) -> Carried:
    if not check.valid:
        detail = (
            "Not carried, because it is NOT VALID, and MongoDB would refuse every update to an old "
            "row that breaks it. Run ALTER ... VALIDATE CONSTRAINT in the source first."
        )
        return carried(scope, "check", check.name, Verdict.NEEDS_YOU, detail)
    try:
        passes = to_check(check.sql, replace(scope, value=check.value))
        if check.partition:
            elsewhere = to_filter(f"({check.partition}) IS NOT TRUE", replace(scope, checking=True))
            passes = any_of(elsewhere, passes)
    except Untranslatable as reason:
        detail = (
            f"Not carried, because {reason}. Keep it in the application, or write it as a filter "
            "under the collection's `checks`."
        )
        return carried(scope, "check", check.name, Verdict.NEEDS_YOU, detail)
    if passes == ALWAYS:
        return carried(scope, "check", check.name, Verdict.MONGODB, "The other rules imply it.")
    piece = Piece("checks", check.name, Bson(passes))
    return carried(scope, "check", check.name, Verdict.MONGODB, "The validator tests it.", piece)


def _column_rules(scope: Scope, column: SqlColumn) -> Iterator[Carried]:
    name, sql_type = column.name, column.type

    def rule(kind: str, verdict: Verdict, detail: str, *pieces: Piece) -> Carried:
        return carried(scope, kind, name, verdict, detail, *pieces)

    planned = scope.collection.columns.get(name)
    if planned is None:
        return  # drift names it
    if planned.exclude:
        yield rule("column", Verdict.APPROXIMATE, "The plan excludes it, with its own rules.")
        return
    if changes := list(_changes(scope, column, planned)):
        yield rule("column", Verdict.APPROXIMATE, " ".join(changes))
    if not column.nullable and name not in scope.table.key and planned.zero_dates != "null":
        detail = "The validator requires it."
        yield rule("not-null", Verdict.MONGODB, detail, Piece("required", name, True))
    if sql_type.labels:
        detail = "The validator lists its labels. A plain sort orders them as text."
        yield rule("enum", Verdict.MONGODB, detail, Piece("enum", name, sql_type.labels))
    if sql_type.length is not None:
        detail = f"The validator allows {sql_type.length} characters."
        yield rule("length", Verdict.MONGODB, detail, Piece("max_length", name, sql_type.length))
    if sql_type.digits:
        detail = f"`insert` and `update` round it and limit it as {sql_type.name}."
        yield rule("digits", Verdict.RUNTIME, detail, Piece("digits", name, sql_type.digits))
    if sql_type.precision is not None and not planned.as_:
        piece = Piece("precision", name, sql_type.precision)
        yield rule("digits", Verdict.RUNTIME, f"Times are rounded as {sql_type.name}.", piece)
    if (inner := sql_type.element) and (
        inner.labels or inner.length or inner.digits or inner.precision is not None
    ):
        yield rule("elements", Verdict.APPROXIMATE, f"Nothing checks that each is a {inner.name}.")
    if sql_type.ignore_case or not column.bytewise_equal:
        detail = "Queries match it exactly, unless they pass a case-insensitive collation."
        yield rule("collation", Verdict.APPROXIMATE, detail)
    elif column.collation and not column.bytewise_order:
        detail = f"It sorts by code point, no longer by {column.collation}."
        yield rule("collation", Verdict.APPROXIMATE, detail)
    if sql_type.kind == "timestamp" and scope.catalog.local_zone and not planned.zone:
        # Where the server's own clock fills it, it almost surely holds local times.
        clocked = column.on_update or re.search(r"(?i)current_|now\(", column.default or "")
        detail = (
            f"Its times are taken as UTC, but the server's zone is {scope.catalog.local_zone}. "
            'Give it the `zone` that they were written in, or zone = "UTC".'
        )
        yield rule("zone", Verdict.NEEDS_YOU if clocked else Verdict.APPROXIMATE, detail)
    if column.generated:
        detail = (
            "Its values are copied, but nothing computes it any more. Have the application set it, "
            "or exclude it."
        )
        yield rule("generated", Verdict.NEEDS_YOU, detail)
    if column.default is not None or column.sequence:
        yield carry_default(scope, column)
    if column.on_update:
        detail = "`update` stamps it with the current time."
        yield rule("on-update", Verdict.RUNTIME, detail, Piece("on_update", name, "now"))


def _changes(scope: Scope, column: SqlColumn, planned: Column) -> Iterator[str]:
    if not is_field_name(column.name) and column.name != scope.collection.id_column:
        yield f"A field cannot have this name, so it is stored as {planned.field}."
    if planned.as_:
        yield f"It is stored as {planned.as_}."
    elif column.type.kind == "other":
        yield f"It is stored as text, and nothing checks that it is a valid {column.type.name}."
    elif column.type.padded:
        yield "Its trailing spaces are stored, and now count in your own queries."
    elif column.type.kind in ("int16", "float32", "money"):
        yield f"It is stored in a wider type, and nothing keeps it within {column.type.name}."
    if not planned.exact:
        yield "Its microseconds are dropped, so times within a millisecond become equal."
    if planned.zero_dates == "null":
        yield "A zero date becomes null."
