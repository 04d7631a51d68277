"""Sharding a plan's collections, and telling where a cluster has them otherwise."""

from collections.abc import Callable

from bson import json_util
from pymongo.errors import OperationFailure

from qmigrate.plan.model import Plan
from qmigrate.plan.sharding import HASHED_ID, shard_obstacles
from qmigrate.runtime.changes import Change, Report, State
from qmigrate.runtime.client import Database, Document, translate_error
from qmigrate.runtime.schema import overlapped

_OLDEST_WIRE_VERSION = 25  # 8.0. Before it, a findAndModify such as consume's needs the shard key.
_DENIED = {13, 8000}
_NO_SUCH_STAGE = 40324
_OTHER_KEY, _IN_THE_WAY = {20, 23}, 72


def shard_changes(db: Database, plan: Plan) -> list[Change]:
    hello = db.command("hello")
    found = _shard_keys(db) if hello.get("msg") == "isdbgrid" else {}
    return [
        Change(name, "shard key", "", "create", *difference)
        for name in plan.collections
        if (difference := _difference(plan, name, hello, found))
    ]


def apply_shard_changes(db: Database, changes: list[Change]) -> None:
    """Leaves each one's outcome in its state. The collections must exist."""
    overlapped(lambda change: _shard(db, change), [c for c in changes if c.state == "pending"])


def require_shardable(db: Database, plan: Plan, say: Callable[[str], None]) -> None:
    """Before a copy changes anything."""
    changes = shard_changes(db, plan)
    Report(changes).require_ok()
    if whole := [change.collection for change in changes if change.state == "waiting"]:
        say(f"The target is not a sharded cluster, so these stay whole: {', '.join(whole)}")


def shard_collections(db: Database, plan: Plan) -> None:
    changes = shard_changes(db, plan)
    apply_shard_changes(db, changes)
    Report(changes).require_ok()


def _difference(
    plan: Plan, name: str, hello: Document, found: dict[str, Document] | None
) -> tuple[State, str] | None:
    wanted, standing = plan.collections[name].shard_key, (found or {}).get(name)
    if standing and standing != HASHED_ID:
        return "conflict", (
            f"it is sharded by {json_util.dumps(standing)}, and qmigrate's guarantees hold only "
            "under a hashed _id. Use reshardCollection or unshardCollection."
        )
    if not wanted:
        # No conflict, since a process with the previous plan must still be able to boot.
        note = 'it is sharded, but not in this plan. Add shard_key = { _id = "hashed" }.'
        return ("held", note) if standing else None
    if obstacles := shard_obstacles(plan, name):
        return "conflict", " ".join(obstacles.values())
    if hello.get("msg") != "isdbgrid":
        return "waiting", "has no effect here, since the target is not a sharded cluster."
    if hello["maxWireVersion"] < _OLDEST_WIRE_VERSION:
        return "conflict", "it needs MongoDB 8.0 or later. Upgrade, or remove it from the plan."
    if found is None:
        return "denied", "this user cannot see it. Grant read on the config database."
    return None if standing else ("pending", "")


def _shard_keys(db: Database) -> dict[str, Document] | None:
    """By collection. None where the user may not know."""
    prefix = f"{db.name}."
    # "/" follows "."; an unsplittable collection was only moved, whole, to another shard.
    ours = {"_id": {"$gt": prefix, "$lt": f"{db.name}/"}, "unsplittable": {"$ne": True}}
    try:
        listed = db.client["config"]["collections"].with_options(read_preference=db.read_preference)
        return {each["_id"].removeprefix(prefix): each["key"] for each in listed.find(ours)}
    except OperationFailure as error:
        if error.code not in _DENIED:
            raise
    try:  # an application's role has only this, which came with 8.0.10
        sharded = db.aggregate([{"$listClusterCatalog": {}}, {"$match": {"sharded": True}}])
        return {each["ns"].removeprefix(prefix): each["shardKey"] for each in sharded}
    except OperationFailure as error:
        if error.code not in (*_DENIED, _NO_SUCH_STAGE):
            raise
    return None


def _shard(db: Database, change: Change) -> None:
    """The server splits an empty collection over all shards at once, and balances a filled one."""
    collection = db[change.collection]
    try:
        if collection.find_one({}, {"_id": 1}):
            collection.create_index(list(HASHED_ID.items()))
        db.client.admin.command("shardCollection", collection.full_name, key=HASHED_ID)
        change.state = "done"
    except OperationFailure as error:
        change.state = "conflict"
        if error.code in _DENIED:
            change.state = "denied"
            change.note = "this needs enableSharding (in clusterManager). Run it as such a user."
        elif error.code == _IN_THE_WAY:
            change.note = (
                "the collection has a unique index that shards could not keep, and it was left "
                "alone. Drop it, or remove shard_key."
            )
        elif error.code in _OTHER_KEY:
            change.note = f"{translate_error(error)} Look at the collection with sh.status()."
        else:
            raise
