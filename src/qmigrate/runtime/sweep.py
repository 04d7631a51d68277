"""Housekeeping: finishing interrupted deletes, and expiring documents that have dependants."""

import time
from collections import Counter
from collections.abc import Sequence

import msgspec

from qmigrate.plan.model import Plan
from qmigrate.runtime.cascade import Cascade
from qmigrate.runtime.client import Database, Document, mongo_errors
from qmigrate.runtime.deletes import adopt, delete_rows
from qmigrate.runtime.expiry import expired_by, read_lifetimes, server_time
from qmigrate.runtime.intents import IDLE_SECONDS, idle_for, intents
from qmigrate.runtime.refusals import Refused
from qmigrate.runtime.target import Target


class Swept(msgspec.Struct):
    finished: int = 0  # interrupted steps
    discarded: int = 0  # deletes that died before they were decided
    deleted: Counter[str] = msgspec.field(default_factory=Counter)  # by collection
    kept: Counter[str] = msgspec.field(default_factory=Counter)  # expired, but still referenced
    reaped: dict[str, int] = {}  # by queue


def sweep_documents(target: Target, *, wait: bool = False) -> Swept:
    """With `wait`, first give recent intents the time to show whether their process lives."""
    target.require_ownership()
    report = Swept()
    with mongo_errors():
        if any(target.links.into(name) for name in target.plan.collections):
            _finish(target, report, wait)
            _expire(target, report)
    return report


def finish_deletes(db: Database, plan: Plan) -> None:
    """In any phase, see every delete that has begun through to its end."""
    target = Target(db, plan)
    while intents(db).find_one({"collection": {"$in": list(plan.collections)}}, ["_id"]):
        _finish(target, Swept(), wait=True)


def _finish(target: Target, report: Swept, wait: bool) -> None:
    recorded, idle = intents(target.db), idle_for(IDLE_SECONDS)
    if not recorded.find_one({} if wait else idle, ["_id"]):
        return
    if wait and recorded.find_one({"$nor": [idle]}, ["_id"]):
        time.sleep(IDLE_SECONDS)
    report.discarded = recorded.delete_many(idle | {"state": "checking"}).deleted_count
    with Cascade(target) as cascade:
        report.finished = adopt(target, cascade, idle)
    report.deleted.update(cascade.counts)


def _expire(target: Target, report: Swept) -> None:
    rules = [
        (name, rule, ttl)
        for name, collection in target.plan.collections.items()
        if target.links.into(name)
        for rule, ttl in collection.ttl.items()
    ]
    if not rules:
        return
    lifetimes, now = read_lifetimes(target.db), server_time(target.db)
    for name, rule, ttl in rules:
        if (recorded := lifetimes.get((name, rule), 0)) is not None:
            expired = expired_by(ttl, now, max(recorded, ttl.after_seconds))
            for rows in target.batches(name, expired):
                _expire_rows(target, report, name, rows, expired)


def _expire_rows(
    target: Target, report: Swept, name: str, rows: Sequence[Document], expired: Document
) -> None:
    target.require_ownership()
    try:
        report.deleted.update(delete_rows(target, name, rows, expired))
    except Refused:
        if len(rows) == 1:
            report.kept[name] += 1
            return
        for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
            _expire_rows(target, report, name, half, expired)
