"""What the mover and the runtime rely on in a plan, beyond its shape."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, TypeAlias
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from bson import Decimal128

from qmigrate.plan.decoding import KeyPath, key_path
from qmigrate.plan.filters import PARTIAL_DEPTH, Filter, beyond_an_index, depth
from qmigrate.plan.model import (
    NUMERIC,
    RESERVED_PREFIX,
    Collection,
    Column,
    Conversion,
    FieldType,
    Plan,
)
from qmigrate.plan.names import RESERVED_FIELDS, is_collection_name, is_field_name, is_index_name
from qmigrate.plan.queue import tested_fields
from qmigrate.plan.queue_check import queue_problems
from qmigrate.plan.retention import NOTHING_FINISHED, finished_filter
from qmigrate.plan.rules import Default, Index, Owner, Reference
from qmigrate.plan.sharding import shard_key_problem
from qmigrate.plan.spelling import did_you_mean
from qmigrate.plan.values import Bson

Problems: TypeAlias = Iterator[tuple[KeyPath, str]]

MAX_TTL_SECONDS = 2**31 - 1
MAX_INDEX_KEYS = 32

_TIMES: tuple[FieldType, ...] = ("date", "day")
_CONVERTS: dict[Conversion, tuple[FieldType, ...]] = {
    "milliseconds": (*_TIMES, "object"),
    "date": NUMERIC,
    "date from milliseconds": NUMERIC,
}
_GENERATES = {"now": (*_TIMES, *NUMERIC), "today": _TIMES, "uuid": ("uuid", "string")}
_HOLDS: dict[FieldType, tuple[type, ...]] = {
    "bool": (bool,), "int": (int,), "long": (int,), "string": (str,),
    "double": (int, float, Decimal128), "decimal": (int, float, Decimal128),
    "uuid": (bytes,), "binary": (bytes,), "date": (datetime,), "day": (datetime,),
    "array": (list,), "object": (dict,), "json": (object,),
}  # fmt: skip
_LOSSY_KEY = "this column is part of the key, and two rows could become one. Remove this option."
_STALE = (
    "it tests {field} as a {column.type}, but that is now stored as {column.as_}. Edit the rule, "
    "or remove it: `qmigrate plan` then shows what can take its place."
)
_NO_ANCESTOR = "`via` must list references that lead to the column in `field`."
_LONGEST_OFFSET = 1000 * 365 * 86_400
_FIELD_RULE = f"cannot be empty, hold a dot, start with $, or be {', '.join(RESERVED_FIELDS)}"


def plan_problems(plan: Plan) -> list[str]:
    """Expects names that `follow_renames` has resolved."""
    found = [
        f"{key_path('collections', name, *path)}: {text}"
        for name, collection in plan.collections.items()
        for path, text in _collection_problems(plan, name, collection)
    ]
    for name, counter in plan.counters.items():
        if counter.step == 0 or max(abs(counter.step), abs(counter.start)) > 2**63:
            found.append(
                f"{key_path('counters', name)}: start and step must fit 64 bits, with step not 0."
            )
    return found + queue_problems(plan)


def name_problems(plan: Plan) -> list[str]:
    """What must be right before any field can be looked up."""
    return [
        f"{key_path('collections', name, *path)}: {text}"
        for name, collection in plan.collections.items()
        for path, text in _name_problems(name, collection)
    ]


def _name_problems(name: str, collection: Collection) -> Problems:
    if not is_collection_name(name):
        rule = f'hold $ or "..", start with {RESERVED_PREFIX} or "system.", or pass 190 bytes'
        yield (), f"a collection's name cannot be empty, {rule}."
    if unknown := [column for column in collection.key if column not in collection.columns]:
        hint = did_you_mean(unknown[0], collection.columns)
        yield ("key",), f'"{unknown[0]}" is not among the columns.{hint}'
        return
    owners: dict[str, str] = {}
    for column, options in collection.columns.items():
        field, path = collection.field_of(column), ("columns", column)
        if options.exclude and column in collection.key:
            yield (*path, "exclude"), _LOSSY_KEY
        elif column == collection.id_column:
            if options.field not in (None, "_id"):
                yield (*path, "field"), "the key is stored as _id, so it cannot be renamed."
        elif options.exclude:
            continue
        elif not is_field_name(field if options.field is None else options.field):
            yield (*path, "field"), f"a field's name {_FIELD_RULE}. Choose another."
        elif owners.setdefault(field, column) != column:
            yield path, f'"{owners[field]}" is also stored as "{field}". Rename one with `field`.'
    for field in collection.owners:
        if field in owners or not is_field_name(field):
            yield ("owners", field), f"an owner needs a field of its own, whose name {_FIELD_RULE}."


def _collection_problems(plan: Plan, name: str, collection: Collection) -> Problems:
    for column, options in collection.columns.items():
        for key, text in _column_problems(plan, options, column in collection.key):
            yield ("columns", column, key), text
        parent = options.default.parent if options.default and not options.exclude else None
        if parent and not _leads_to_column(plan, collection, parent):
            yield ("columns", column, "default", "parent"), _NO_ANCESTOR
    for rule, index in collection.indexes.items():
        yield from ((("indexes", rule), text) for text in _index_problems(rule, index))
    yield from _stale_rules(collection)
    if problem := shard_key_problem(collection):
        yield ("shard_key",), problem
    for rule, reference in collection.references.items():
        for text in _reference_problems(collection, reference, plan.collections[reference.to]):
            yield ("references", rule), text
    for field, owner in collection.owners.items():
        if not _leads_to_column(plan, collection, owner):
            yield ("owners", field), _NO_ANCESTOR
    for rule, ttl in collection.ttl.items():
        path, dated = ("ttl", rule), collection.fields().get(ttl.field)
        if collection.columns and (dated is None or dated.stored_type not in _TIMES):
            yield (*path, "field"), 'only dates expire. Store epoch numbers with as = "date".'
        if not 0 <= ttl.after_seconds <= MAX_TTL_SECONDS:
            yield (*path, "after_seconds"), f"it must be from 0 to {MAX_TTL_SECONDS}."
        if rule in collection.indexes or not is_index_name(rule):
            yield path, "this name is reserved, or an index has it. Choose another."
        if finished_filter(plan, name) is None:
            yield path, NOTHING_FINISHED
        yield from (((*path, "where"), text) for text in _partial_problems(ttl.where))


def _leads_to_column(plan: Plan, collection: Collection, owner: Owner) -> bool:
    for hop in owner.via:
        collection = plan.collections[collection.references[hop].to]
    return bool(owner.via) and (not collection.columns or owner.field in collection.fields())


def _column_problems(plan: Plan, column: Column, in_key: bool) -> Iterator[tuple[str, str]]:
    if column.as_ and column.type not in _CONVERTS.get(column.as_, (column.type,)):
        fitting = ", ".join(_CONVERTS[column.as_])
        yield "as", f'"{column.as_}" fits the types {fitting}, and this is {column.type}.'
    if column.zone is not None:
        if column.type not in ("date", "array", "object") or column.as_ == "string":
            yield "zone", "only a timestamp that is stored as a time can have a zone."
        elif not _is_zone(column.zone):
            hint = did_you_mean(column.zone, available_timezones())
            yield "zone", f'"{column.zone}" is not a time zone such as Europe/Paris.{hint}'
    if column.enum and column.type != "string":
        yield "enum", "only a string has labels."
    if column.zero_dates == "null" and (column.required or column.type not in _TIMES):
        yield "zero_dates", "only a date that is not required can become null."
    if column.on_update and column.stored_type not in _GENERATES["now"]:
        yield "on_update", f"a {column.stored_type} cannot hold the time."
    if column.default and not column.exclude:
        yield from (("default", text) for text in _default_problems(plan, column, column.default))
    if in_key:
        lossy = {
            "exact": not column.exact,
            "zone": column.zone not in (None, "UTC"),  # two local times can be one instant
            "as": column.stored_type == "date" and column.type in ("double", "decimal"),
        }
        for key in filter(lossy.get, lossy):
            yield key, _LOSSY_KEY


def _default_problems(plan: Plan, column: Column, default: Default) -> Iterator[str]:
    stored = column.stored_type
    given = sum(part is not None for part in (default.value, default.generate, default.counter))
    if given > 1 or not (given or default.parent):
        yield "give exactly one of value, generate and counter."
    elif not abs(default.plus_seconds) <= _LONGEST_OFFSET:
        yield "plus_seconds must be within a thousand years."
    elif default.counter is not None:
        if default.counter not in plan.counters:
            hint = did_you_mean(default.counter, plan.counters)
            yield f'the plan has no counter "{default.counter}".{hint}'
        elif stored not in NUMERIC:
            yield f"a counter gives numbers, and this field is a {stored}. Remove the default."
    elif default.generate and stored not in _GENERATES[default.generate]:
        yield f'"{default.generate}" does not fit a {stored}. Change or remove the default.'
    elif default.value and not _fits(default.value.value, stored):
        yield (
            f"this value is not a {stored}. Write one that is, or a table such as "
            """{ generate = "now" } or { value = '{"$date": "2030-01-01T00:00:00Z"}' }."""
        )


def _fits(value: Any, stored: FieldType) -> bool:
    if isinstance(value, bool):
        return stored in ("bool", "json")
    return value is None or isinstance(value, _HOLDS[stored])


def _stale_rules(collection: Collection) -> Problems:
    filters = {
        **{("checks", rule): check for rule, check in collection.checks.items()},
        **{("indexes", rule): index.where for rule, index in collection.indexes.items()},
        **{("ttl", rule): ttl.where for rule, ttl in collection.ttl.items()},
    }
    for field, column in collection.fields().items():
        if column.stored_type != column.type:
            for place, where in filters.items():
                if where and _tests_old_type(where.value, field, column):
                    yield place, _STALE.format(field=field, column=column)


def _tests_old_type(where: Filter, field: str, column: Column) -> bool:
    """Such a check would refuse every document, and such an index would cover none."""
    for key, test in where.items():
        if key in ("$and", "$or", "$nor"):
            stale = any(_tests_old_type(part, field, column) for part in test)
        elif key == "$expr":  # unless it converts the field, as $toDecimal does
            stale = field in tested_fields(test) and not re.search(
                r"'\$(to[A-Z]|convert)", str(test)
            )
        else:
            stale = key == field and _compares_old_type(test, column)
        if stale:
            return True
    return False


def _compares_old_type(test: Any, column: Column) -> bool:
    if isinstance(test, list):
        return any(_compares_old_type(each, column) for each in test)
    if not isinstance(test, dict):
        return not _fits(test, "double" if column.stored_type == "long" else column.stored_type)
    if "$type" in test or "$exists" in test:
        return bool(test.get("$type", "json") == column.type)
    return any(_compares_old_type(each, column) for each in test.values())


def _index_problems(name: str, index: Index) -> Iterator[str]:
    if not is_index_name(name):
        yield "this name is reserved. Choose another."
    if not 1 <= len(index.keys) <= MAX_INDEX_KEYS:
        yield f"an index has from 1 to {MAX_INDEX_KEYS} keys."
    if list(index.keys) == ["_id"]:
        yield "MongoDB has its own index on _id alone. Add a key, or remove this."
    yield from _partial_problems(index.where)


def _partial_problems(where: Bson | None) -> Iterator[str]:
    if where and (operator := beyond_an_index(where.value)):
        yield f"an index cannot filter on {operator}. Use values, ranges, $in, $type and $or."
    elif where and depth(where.value) > PARTIAL_DEPTH:
        yield f"an index's filter can nest $and and $or only {PARTIAL_DEPTH} deep."


def _reference_problems(
    child: Collection, reference: Reference, parent: Collection
) -> Iterator[str]:
    if not reference.fields or len(reference.fields) != len(reference.to_fields):
        yield "`fields` and `to_fields` must list the same number of fields."
        return
    if not set(reference.clears) <= set(reference.fields):
        yield "`clears` may list only what `fields` does."
    ours, theirs = child.fields(), parent.fields()
    for field, to_field in zip(reference.fields, reference.to_fields, strict=True):
        a, b = ours.get(field), theirs.get(to_field)
        if a and b and _stored_form(a) != _stored_form(b):
            yield (
                f"{field} and {reference.to}.{to_field} are stored differently, so they would "
                "never match. Give both the same `as` and `zone`."
            )


def _stored_form(column: Column) -> object:
    stored = column.stored_type
    family = "number" if stored in NUMERIC else "time" if stored in _TIMES else stored
    return family, None if stored == column.type else column.as_, column.zone or "UTC"


def _is_zone(name: str) -> bool:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return False
    return True
