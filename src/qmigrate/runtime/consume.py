"""Using a document once: the command, as plain data. `explain` prints it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from qmigrate.errors import UsageError
from qmigrate.plan.model import NUMERIC, Collection, Column
from qmigrate.runtime.client import Document
from qmigrate.runtime.indexes import IGNORE_CASE
from qmigrate.runtime.paths import equal_to
from qmigrate.runtime.precision import on_server

_EXPIRY_NAME = re.compile(
    r".*expir(e|es|ed|y|ation)(at|on|after|time|date|timestamp|ts|utc|ms)?"
    r"|valid(until|to|till)|notafter"
)
_YEAR_5138 = 10**11  # in seconds since 1970; any larger number is in milliseconds
_UNUSED: dict[str, list[Any]] = {"bool": [None, False], "int": [None, 0], "long": [None, 0]}
_NOW_SECONDS = {"$toLong": {"$floor": {"$divide": [{"$toLong": "$$NOW"}, 1000]}}}


def expiry_fields(collection: Collection) -> list[str]:
    """The fields whose names say that they end a document's life, with or without a TTL."""
    return [
        field
        for field, column in collection.fields().items()
        if column.stored_type in ("date", "day", "string", *NUMERIC)
        and _EXPIRY_NAME.fullmatch(field.lower().replace("_", ""))
    ]


def consume_command(
    name: str,
    collection: Collection,
    where: Mapping[str, Any],
    mark: str,
    expires: Sequence[str] | None = None,
) -> Document:
    """A findAndModify that marks the matching document, if it is neither marked nor expired."""
    columns = collection.fields()
    flag = columns.get(mark, Column(type="date"))
    conditions: list[Document] = [{mark: {"$in": _UNUSED.get(flag.stored_type, [None])}}]
    # TTL removes documents up to a minute late, so the claim itself must look at the time.
    for field in expiry_fields(collection) if expires is None else expires:
        ahead = {"$gt": [_as_date(field, columns.get(field)), "$$NOW"]}
        conditions.append({"$or": [{field: None}, {"$expr": ahead}]})
    for ttl in collection.ttl.values():
        oldest = {"$subtract": ["$$NOW", ttl.after_seconds * 1000]}
        expired = [{ttl.field: {"$type": "date"}}, {"$expr": {"$lte": [f"${ttl.field}", oldest]}}]
        conditions.append({"$nor": [{"$and": expired + ([ttl.where.value] if ttl.where else [])}]})

    texts = [field for field, value in where.items() if isinstance(value, str)]
    folded = [field for field in texts if field in columns and columns[field].ignore_case]
    # A collation covers the whole command, and would fold a case-sensitive token too.
    collate = bool(folded) and folded == texts
    query = equal_to(where)
    for field in [] if collate else folded:
        pattern = re.escape(where[field]).replace("\0", r"\x00")
        query[field] = {"$regex": rf"\A{pattern}\z", "$options": "i"}
    command = {
        "findAndModify": name,
        "query": query | {"$and": conditions},
        "update": [{"$set": {mark: _marked(name, mark, flag)}}],
        "new": True,
    }
    return command | ({"collation": IGNORE_CASE} if collate else {})


def _as_date(field: str, column: Column | None) -> Document:
    """Null, and so expired, for a value that is no time."""
    value: Any = f"${field}"
    if column and column.stored_type in NUMERIC:
        scaled = {"$cond": [{"$lt": [value, _YEAR_5138]}, {"$multiply": [value, 1000]}, value]}
        value = {"$toDouble": scaled}
    return {"$convert": {"input": value, "to": "date", "onError": None}}


def _marked(name: str, mark: str, column: Column) -> Any:
    if column.as_ == "milliseconds":
        return {"$toLong": "$$NOW"}
    if column.stored_type in NUMERIC:
        return _NOW_SECONDS
    if column.stored_type in ("bool", "date", "day"):
        return True if column.stored_type == "bool" else on_server(column)
    raise UsageError(f"{name}.{mark} cannot mark a document as used. Give a time or a boolean.")
