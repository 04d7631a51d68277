"""Which documents have expired, and the target's record of the lifetimes in force.

The record is what keeps an old process with an old plan from deleting data: a boot or a sweep
never applies a shorter lifetime than the recorded one, nor a rule that was retired.
"""

from datetime import datetime, timedelta
from typing import TypeAlias

from qmigrate.plan.model import Collection, Plan
from qmigrate.plan.rules import Ttl
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.phase import RECORD_VERSION, records

# Seconds by collection and rule; None for a retired rule.
Lifetimes: TypeAlias = dict[tuple[str, str], int | None]


def expired_filter(collection: Collection, now: datetime) -> Document | None:
    """Matches what the collection's TTL rules may have removed by `now`."""
    rules = [expired_by(ttl, now, ttl.after_seconds) for ttl in collection.ttl.values()]
    return {"$or": rules} if rules else None


def expired_by(ttl: Ttl, now: datetime, seconds: int) -> Document:
    old = {ttl.field: {"$lte": now - timedelta(seconds=seconds)}}
    return {"$and": [old, ttl.where.value]} if ttl.where else old


def swept_collections(plan: Plan) -> set[str]:
    """Those with dependants. A TTL index would orphan them, so `sweep` expires these."""
    return {
        reference.to
        for collection in plan.collections.values()
        for reference in collection.references.values()
    }


def server_time(db: Database) -> datetime:
    now: datetime = db.command("hello", codec_options=db.codec_options)["localTime"]
    return now


def read_lifetimes(db: Database) -> Lifetimes:
    return {
        (record["_id"]["ttl"], record["_id"]["rule"]): record["seconds"]
        for record in records(db).find({"_id.ttl": {"$exists": True}})
    }


def record_lifetime(
    db: Database, collection: str, rule: str, seconds: int | None, *, shorten: bool
) -> None:
    change: Document = {"$set": {"version": RECORD_VERSION}}
    change.setdefault("$set" if shorten else "$max", {})["seconds"] = seconds
    records(db).update_one({"_id": {"ttl": collection, "rule": rule}}, change, upsert=True)
