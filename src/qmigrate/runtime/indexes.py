"""Every index that a plan calls for, and how one compares with what the server lists."""

from collections.abc import Iterator, Sequence
from typing import Any

import bson

from qmigrate.plan.model import Plan
from qmigrate.plan.queue_indexes import queue_indexes
from qmigrate.plan.rules import Index, Ttl
from qmigrate.plan.values import Bson
from qmigrate.runtime.client import CODEC, Document

IGNORE_CASE: Document = {"locale": "en", "strength": 2}


def planned_indexes(plan: Plan, name: str) -> dict[str, Index]:
    """The plan's own indexes, and those that its queues, references and owners need."""
    collection = plan.collections[name]
    indexes: dict[str, Index] = {}
    # MongoDB refuses one definition under two names. A unique index also does a plain one's work.
    listed = sorted(_listed_indexes(plan, name), key=lambda item: not item[1].unique)
    for index_name, index in listed:
        if not _is_taken(index, indexes):
            indexes[index_name] = index
    lookups = [
        (f"{rule}_lookup", reference.fields, reference.ignore_case)
        for rule, reference in collection.references.items()
    ] + [(f"{field}_lookup", (field,), False) for field in collection.owners]
    lookups += [
        (f"{'_'.join(reference.to_fields)}_key", reference.to_fields, reference.ignore_case)
        for child in plan.collections.values()
        for reference in child.references.values()
        if reference.to == name
        and reference.to_fields != ("_id",)
        and not any({*reference.to_fields} <= index.keys.keys() for index in indexes.values())
    ]
    for index_name, fields, ignore_case in lookups:
        if not _is_served(fields, ignore_case, indexes):
            indexes[index_name] = Index(keys=dict.fromkeys(fields, 1), ignore_case=ignore_case)
    return indexes


def ttl_specification(rule: str, ttl: Ttl, others: dict[str, Document]) -> Document:
    """An index of its own, so that starting and stopping TTL needs no more than readWrite."""
    dates = {ttl.field: {"$type": "date"}}
    # Only dates expire, so the second filter changes nothing but makes the definition distinct.
    filters = (ttl.where, Bson({"$and": [ttl.where.value, dates]} if ttl.where else dates))
    plain, distinct = (specification(rule, Index(keys={ttl.field: 1}, where=f)) for f in filters)
    if rule in others:
        return distinct if same_shape(distinct, others[rule]) else plain
    return distinct if any(same_shape(plain, other) for other in others.values()) else plain


def specification(name: str, index: Index) -> Document:
    """The index as createIndexes takes it."""
    spec: Document = {"name": name, "key": index.keys}
    if index.unique:
        spec["unique"] = True
    if index.where:
        spec["partialFilterExpression"] = index.where.value
    if collation := collation_of(index):
        spec["collation"] = collation
    return spec


def collation_of(index: Index) -> Document | None:
    if index.ignore_accents:
        return IGNORE_CASE | {"strength": 1}
    return IGNORE_CASE if index.ignore_case else None


def same_shape(one: Document, other: Document) -> bool:
    """Whether two specifications cover the same entries, uniqueness and TTL aside."""
    return (
        list(one["key"].items()) == list(other["key"].items())
        and same_value(one.get("partialFilterExpression"), other.get("partialFilterExpression"))
        and bool(one.get("sparse")) == bool(other.get("sparse"))
        # A listing spells out every default of a collation.
        and all(
            one.get("collation", {}).get(key) == other.get("collation", {}).get(key)
            for key in IGNORE_CASE
        )
    )


def same_value(one: Any, other: Any) -> bool:
    # Python finds NaN unequal to itself, and a UUID to the Binary that it was stored from.
    return bool(one == other) or _encoded(one) == _encoded(other)


def _encoded(value: Any) -> bytes:
    return bson.encode({"": value}, codec_options=CODEC)


def _listed_indexes(plan: Plan, name: str) -> Iterator[tuple[str, Index]]:
    yield from plan.collections[name].indexes.items()
    yield from queue_indexes(plan, name).items()


def _is_taken(index: Index, indexes: dict[str, Index]) -> bool:
    shape = specification("", index)
    others = [Index(keys={"_id": 1}), *indexes.values()]
    return any(same_shape(shape, specification("", other)) for other in others)


def _is_served(fields: Sequence[str], ignore_case: bool, indexes: dict[str, Index]) -> bool:
    if "_id" in fields and not ignore_case:
        return True
    return any(
        not index.where
        and collation_of(index) == (IGNORE_CASE if ignore_case else None)
        and set(list(index.keys)[: len(fields)]) == set(fields)
        for index in indexes.values()
    )
