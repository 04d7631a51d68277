"""Making a target keep a plan's rules: on every boot, and at each step of a move."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
from pymongo import database
from pymongo.errors import OperationFailure

from qmigrate.plan.model import Plan
from qmigrate.plan.rules import Index
from qmigrate.runtime.changes import EXPIRE, Change, Found, Goal, Report, collection_changes
from qmigrate.runtime.client import Database, Document, open_database
from qmigrate.runtime.counters import declare_counters, read_counters, start_counters
from qmigrate.runtime.expiry import (
    expired_by,
    expired_filter,
    read_lifetimes,
    server_time,
    swept_collections,
)
from qmigrate.runtime.indexes import collation_of, planned_indexes
from qmigrate.runtime.phase import Phase, PlanArgument, read_phase, require_plan
from qmigrate.runtime.schema import (
    apply_changes,
    create_collection,
    drop_index,
    may_modify_collections,
    overlapped,
    read_schema,
    record_failure,
    refuse_new_duplicates,
)
from qmigrate.runtime.sharding import apply_shard_changes, shard_changes, shard_collections
from qmigrate.runtime.validators import validator_of

log = logging.getLogger("qmigrate")

_KEYS_SHOWN = 5
_SUSPECTS_AT_ONCE = 500


class Duplicates(msgspec.Struct, frozen=True):
    """Documents that keep a unique index from being built."""

    collection: str
    index: str
    values: int  # how many values repeat
    keys: list[Any]  # the _ids of some documents that share one

    def __str__(self) -> str:
        keys = ", ".join(map(str, self.keys))
        return (
            f"{self.collection}: {self.values:,} values repeat under unique index {self.index}, "
            f"one of them in the documents with keys {keys}"
        )


def bootstrap(db: str | database.Database[Any], plan: PlanArgument = None) -> Report:
    """Create the collections, validators, indexes, TTL, shards and counters that are missing.

    Safe on every boot, from many processes at once. It never drops an index or shortens a TTL,
    and during a move it holds back whatever would disturb that.
    """
    with open_database(db) as target:
        report = converge(target, require_plan(target, plan))
    for change in report.changes:
        if change.state == "held":
            log.warning("Held back: %s", change)
    report.require_ok()
    return report


def converge(db: Database, plan: Plan, *, shorten: bool = False, dry_run: bool = False) -> Report:
    """Take the target as far towards the plan as its phase allows."""
    phase = read_phase(db)
    owned = phase.mongodb_owns_jobs
    goal = Goal(unique=True if owned or phase is Phase.COPIED else None, ttl=owned, shorten=shorten)
    changes, sharding = _differences(db, plan, goal), shard_changes(db, plan)
    if not owned:
        for change in changes + sharding:
            if change.state == "pending" and _disturbs(change, phase):
                change.state, change.note = "held", f"is left to the move, in phase {phase}."
    if shorten:
        _count_removals(db, plan, changes)
    placed = read_counters(db) if owned and plan.counters else plan.counters
    missing = [name for name in plan.counters if name not in placed]
    if not dry_run:
        apply_changes(db, changes, shorten=shorten)
        apply_shard_changes(db, sharding)
        if missing:
            start_counters(db, plan, missing)
    changes += sharding + [
        Change("", "counter", name, "create", "pending" if dry_run else "done") for name in missing
    ]
    return Report(changes)


def prepare_collections(db: Database, plan: Plan) -> None:
    """Before a load. Validators would slow it, so they wait unless they could not be added."""
    found = read_schema(db, plan)
    _drop_ttl_indexes(db, plan, found)  # a boot may have come before the move
    if missing := [name for name in plan.collections if name not in found]:
        later = may_modify_collections(db)
        overlapped(
            lambda name: create_collection(
                db, name, {} if later else validator_of(plan.collections[name])
            ),
            missing,
        )
    shard_collections(db, plan)
    declare_counters(db, plan)


def finish_load(db: Database, plan: Plan, *, unique: bool = True) -> Report:
    """After a pass. While following, changes pass through duplicates, so `unique` is False."""
    changes = _differences(db, plan, Goal(unique=unique, ttl=False, moving=True))
    apply_changes(db, changes)
    return Report(changes)


def find_duplicates(db: Database, plan: Plan) -> list[Duplicates]:
    """What stands in the way of each unique index that is not yet unique."""
    duplicates = []
    for name, found in read_schema(db, plan).items():
        for index_name, index in planned_indexes(plan, name).items():
            if not index.unique or found.indexes.get(index_name, {}).get("unique"):
                continue
            # A long scan meets a document twice if a follower rewrites it meanwhile. So it only
            # names suspects, and a quick look at those decides.
            suspects = _repeats(db, name, index, {})
            count, sample = 0, None
            while ids := [key for keys in islice(suspects, _SUSPECTS_AT_ONCE) for key in keys]:
                for keys in _repeats(db, name, index, {"_id": {"$in": ids}}):
                    count, sample = count + 1, sample or keys
            if sample:
                duplicates.append(Duplicates(name, index_name, count, sample))
    return duplicates


def _repeats(db: Database, name: str, index: Index, among: Document) -> Iterator[list[Any]]:
    """For each value that repeats, the _ids of some documents that hold it."""
    value = [{"$ifNull": [f"${field}", None]} for field in index.keys]
    pipeline: list[Document] = [
        {"$match": among},
        {"$match": index.where.value if index.where else {}},
        {"$group": {"_id": value, "keys": {"$firstN": {"input": "$_id", "n": _KEYS_SHOWN}}}},
        {"$match": {"keys.1": {"$exists": True}}},
    ]
    groups = db[name].aggregate(pipeline, collation=collation_of(index), allowDiskUse=True)
    return (group["keys"] for group in groups)


def prepare_unique(db: Database, plan: Plan) -> None:
    """Refuse new duplicates from now on. Instant with collMod; without it, a rebuild."""

    def prepare(change: Change) -> None:
        try:
            refuse_new_duplicates(db, change)
        except OperationFailure as error:
            record_failure(change, error)

    changes = _differences(db, plan, Goal(ttl=False, moving=True))
    overlapped(prepare, [change for change in changes if change.action == "make unique"])
    Report(changes).require_ok()


def go_live(db: Database, plan: Plan) -> Report:
    """Once MongoDB owns the jobs: convert the unique indexes, and start TTL."""
    changes = _differences(db, plan, Goal(moving=True, shorten=True))
    apply_changes(db, changes, shorten=True)
    report = Report(changes)
    report.require_ok()
    return report


def stop_ttl(db: Database, plan: Plan) -> None:
    _drop_ttl_indexes(db, plan, read_schema(db, plan))


def count_expiring(db: Database, plan: Plan) -> dict[str, int]:
    """For each collection with a TTL, how many documents it would remove now."""
    now = server_time(db)
    return {
        name: db[name].count_documents(expired)
        for name, collection in plan.collections.items()
        if (expired := expired_filter(collection, now))
    }


def _differences(db: Database, plan: Plan, goal: Goal) -> list[Change]:
    found, swept = read_schema(db, plan), swept_collections(plan)
    lifetimes = read_lifetimes(db) if goal.ttl else {}
    return [
        change
        for name in plan.collections
        for change in collection_changes(
            plan, name, found.get(name), goal, lifetimes, swept=name in swept
        )
    ]


def _disturbs(change: Change, phase: Phase) -> bool:
    """Only a plain index on a loaded collection is harmless to a move."""
    return (
        phase not in (Phase.COPIED, Phase.FOLLOWING)
        or change.kind != "index"
        or "unique" in change.definition
    )


def _count_removals(db: Database, plan: Plan, changes: list[Change]) -> None:
    for change in changes:
        if change.seconds is not None and change.action in ("create", "shorten"):
            ttl = plan.collections[change.collection].ttl[change.name]
            expired = expired_by(ttl, server_time(db), change.seconds)
            change.expiring = db[change.collection].count_documents(expired)


def _drop_ttl_indexes(db: Database, plan: Plan, found: dict[str, Found]) -> None:
    for name, collection in found.items():
        for rule in plan.collections[name].ttl:
            if EXPIRE in collection.indexes.get(rule, {}):
                drop_index(db, name, rule)
