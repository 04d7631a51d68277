"""One queue's figures. Everything here only reads."""

import time
from datetime import datetime
from typing import Any

import msgspec
from pymongo.errors import OperationFailure

from qmigrate.plan.model import Plan
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.queue.commands import Commands
from qmigrate.runtime.queue.obstacles import Obstacles
from qmigrate.runtime.queue.query_plans import unindexed_claims
from qmigrate.runtime.queue.server import Server
from qmigrate.runtime.queue.terms import Terms, all_of

STATES = ("ready", "waiting", "running", "done", "failed", "cancelled", "other")

_UNAUTHORIZED, _NO_COLLECTION, _HOSTED_DENIAL = 13, 26, 8000
_FIRST_YEAR_END_MS = -62_104_060_800_000  # an earlier time stands for -infinity


class Storage(msgspec.Struct, frozen=True):
    data_bytes: int = 0  # uncompressed
    storage_bytes: int = 0
    free_bytes: int = 0  # inside storage_bytes, and reused
    index_bytes: int = 0


class QueueHealth(msgspec.Struct, frozen=True):
    collection: str
    depth: dict[str, int]  # by state; "waiting" is not yet due, or paused
    oldest_ready_seconds: float | None  # None: the jobs carry no time
    leases: int
    expired_leases: int  # with the running jobs that are past the plan's time-out
    near_attempt_limit: int  # tried before, and on or before their last attempt
    claim_milliseconds: float
    claim_uses_index: bool
    storage: Storage | None  # None: the role may not read it


def queue_health(db: Database, plan: Plan, name: str, now: datetime) -> QueueHealth:
    commands = Commands(plan, name)
    terms, filters = commands.terms, commands.filters
    server = Server(db, terms.queue.collection)
    claimable = all_of(filters.claimable(), Obstacles(db, terms).filter())

    search = commands.candidates(claimable, 1)
    milliseconds = min(_timed(server, search) for _ in range(3))
    counts, oldest = _unfinished(server, commands, claimable)
    counts["waiting"] -= counts["ready"]
    done = terms.queue.done.filter
    counts["done"] = server.collection.count_documents(done) if done else 0
    age = None if oldest is None else round(max(now.timestamp() - oldest / 1000, 0), 3)
    return QueueHealth(
        collection=terms.queue.collection,
        depth={state: counts.get(state, 0) for state in STATES},
        oldest_ready_seconds=age if counts["ready"] else 0,
        leases=counts["leases"],
        expired_leases=counts["expired"],
        near_attempt_limit=counts.get("near", 0),
        claim_milliseconds=round(milliseconds, 2),
        claim_uses_index=not unindexed_claims(db, plan, name),
        storage=_storage(db, terms.queue.collection),
    )


def write_conflicts(db: Database) -> int | None:
    """On the whole server since it started. None: the role may not read it."""
    try:
        return int(db.command("serverStatus")["metrics"]["operation"]["writeConflicts"])
    except OperationFailure as error:
        if error.code in (_UNAUTHORIZED, _HOSTED_DENIAL):
            return None
        raise
    except KeyError:  # mongos, and some hosted servers, leave it out
        return None


def _timed(server: Server, search: Document) -> float:
    started = time.perf_counter()
    server.read(search)
    return (time.perf_counter() - started) * 1000


def _unfinished(
    server: Server, commands: Commands, claimable: Document
) -> tuple[dict[str, int], int | None]:
    """Counts of all that is not done, in one pass, and since when the oldest has been ready."""
    queue, filters = commands.queue, commands.filters
    states = {"waiting": filters.waiting, "running": filters.running}
    for name in ("failed", "cancelled"):
        if (state := getattr(queue, name)) and state.filter:
            states[name] = all_of(state.filter, {"$nor": [*states.values()]})
    states["other"] = {"$nor": [*states.values()]}
    states |= {"leases": filters.leased, "expired": {"$or": filters.reapable()}}
    if near := [*filter(None, (_near_limit(commands, running=is_) for is_ in (False, True)))]:
        states["near"] = {"$or": near}
    facets: Document = {
        name: [{"$match": where}, {"$count": "n"}] for name, where in states.items()
    }
    summary = {"_id": None, "n": {"$sum": 1}, "since": {"$min": _ready_since(commands.terms)}}
    facets["ready"] = [{"$match": claimable}, {"$group": summary}]
    not_done = {"$nor": [queue.done.filter]} if queue.done.filter else {}
    answers = server.collection.aggregate([{"$match": not_done}, {"$facet": facets}])
    # For a database that does not exist, mongos gives no document at all.
    found: Document = next(answers, {name: [] for name in facets})
    counts = {name: sum(each["n"] for each in result) for name, result in found.items()}
    return counts, found["ready"][0]["since"] if found["ready"] else None


def _ready_since(terms: Terms) -> Any:
    """The due time, else the time that orders the jobs, else one that enqueueing sets."""
    queue = terms.queue
    changing = {field for state in queue.states.values() for field in state.assigned}
    stamps = [
        field
        for field, column in terms.columns.items()
        if column.default and column.default.generate == "now" and not column.default.plus_seconds
    ]
    created = [key.field for key in queue.sort_keys if terms.type_of(key.field) == "date"]
    created += [field for field in stamps if field not in changing]
    since: Any = None
    for field in reversed([*([queue.due_time.field] if queue.due_time else []), *created]):
        value: Any = {"$convert": {"input": f"${field}", "to": "long", "onError": None}}
        if terms.is_epoch(field) and queue.epoch == "seconds":
            value = {"$multiply": [value, 1000]}
        since = {"$cond": [{"$gt": [value, _FIRST_YEAR_END_MS]}, value, since]}
    return since


def _near_limit(commands: Commands, *, running: bool) -> Document | None:
    filters, terms = commands.filters, commands.terms
    if not (last := terms.is_last_attempt(running=running)):
        return None
    tried = {"$gt": [terms.attempt(running=running), 1]}
    return all_of(
        filters.running if running else filters.waiting, {"$expr": {"$and": [last, tried]}}
    )


def _storage(db: Database, collection: str) -> Storage | None:
    try:
        parts = db[collection].aggregate([{"$collStats": {"storageStats": {}}}]).to_list()
    except OperationFailure as error:
        if error.code == _NO_COLLECTION:
            return Storage()
        if error.code in (_UNAUTHORIZED, _HOSTED_DENIAL):
            return None
        raise
    names = ("size", "storageSize", "freeStorageSize", "totalIndexSize")
    return Storage(*(sum(int(p["storageStats"].get(name, 0)) for p in parts) for name in names))
