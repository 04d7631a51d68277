"""Sequences. As in SQL they stand outside transactions, may leave gaps and never go back."""

from collections.abc import Iterable, Mapping, Sequence

from bson import Int64
from pymongo import ReturnDocument, UpdateOne
from pymongo.collection import Collection

from qmigrate.plan.model import RESERVED_PREFIX, Plan
from qmigrate.plan.rules import Counter
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.phase import RECORD_VERSION

COUNTERS = f"{RESERVED_PREFIX}_counters"  # {_id: name, version, step, next}


def read_counters(db: Database) -> dict[str, int]:
    """The next value of each counter that has a position."""
    positioned = _counters(db).find({"next": {"$exists": True}})
    return {counter["_id"]: int(counter["next"]) for counter in positioned}


def declare_counters(db: Database, plan: Plan) -> None:
    """Record each counter's step, by which `advance_counters` knows which way is forward."""
    _update(db, ((name, {"step": counter.step}) for name, counter in plan.counters.items()))


def advance_counters(db: Database, positions: Mapping[str, int]) -> None:
    """Move each counter forward to the given next value, unless it is already past it."""

    def forward(position: int) -> Document:
        both = ["$next", Int64(position)]
        descends = {"$lt": [{"$ifNull": ["$step", 1]}, 0]}
        return {"next": {"$cond": [descends, {"$min": both}, {"$max": both}]}}

    _update(db, ((name, forward(position)) for name, position in positions.items()))


def start_counters(db: Database, plan: Plan, names: Iterable[str]) -> None:
    """Give counters their first position, past every value that documents already hold."""
    declare_counters(db, plan)
    advance_counters(db, {name: _first_free(db, plan, name) for name in names})


def reserve(db: Database, plan: Plan, name: str, count: int) -> range:
    """The next `count` values, in one step."""
    step = plan.counters[name].step
    while True:
        before = _counters(db).find_one_and_update(
            {"_id": name, "next": {"$exists": True}},
            {"$inc": {"next": Int64(count * step)}},
            return_document=ReturnDocument.BEFORE,
        )
        if before:
            return range(before["next"], before["next"] + count * step, step)
        start_counters(db, plan, [name])


def overtake(
    db: Database,
    plan: Plan,
    name: str,
    rows: Sequence[Mapping[str, object]],
    documents: Sequence[Document],
) -> None:
    """Move the counters that overtake past the values that these rows bring themselves."""
    collection = plan.collections[name]
    for column_name, column in collection.columns.items():
        counter = column.default and column.default.counter
        if not counter or not plan.counters[counter].overtakes or column.exclude:
            continue
        field = collection.field_of(column_name)
        if any(field in row or column_name in row or column.field in row for row in rows):
            own = max((d[field] for d in documents if isinstance(d[field], int)), default=0)
            if reserve(db, plan, counter, 0).start <= own < 2**63 - 1:
                advance_counters(db, {counter: own + 1})


def _first_free(db: Database, plan: Plan, name: str) -> int:
    counter: Counter = plan.counters[name]
    positions = [counter.start]
    for collection_name, collection in plan.collections.items():
        for field, column in collection.fields().items():
            if column.default and column.default.counter == name:
                last = db[collection_name].find_one(
                    {field: {"$type": ["int", "long"]}},
                    {field: 1},
                    sort=[(field, -1 if counter.step > 0 else 1)],
                )
                positions += [last[field] + counter.step] if last else []
    return max(positions) if counter.step > 0 else min(positions)


def _update(db: Database, changes: Iterable[tuple[str, Document]]) -> None:
    writes = [
        UpdateOne({"_id": name}, [{"$set": {"version": RECORD_VERSION} | change}], upsert=True)
        for name, change in changes
    ]
    if writes:
        _counters(db).bulk_write(writes, ordered=False)


def _counters(db: Database) -> Collection[Document]:
    return db[COUNTERS]
