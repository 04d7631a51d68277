"""Which collections can be sharded, and by what.

Each shard keeps its unique indexes alone, the one on _id too. So _id is unique across a cluster
only where it is the shard key. It also never changes, and every write to a job names it.
"""

from qmigrate.plan.model import Collection, Plan
from qmigrate.plan.queue_indexes import GROUP_INDEX, queue_indexes
from qmigrate.plan.rules import Index

HASHED_ID: dict[str, int | str] = {"_id": "hashed"}

_WRITE = 'Write shard_key = { _id = "hashed" }, or remove it.'


def shard_key_problem(collection: Collection) -> str | None:
    key = collection.shard_key
    if not key or key == HASHED_ID:
        return None
    if list(key) == ["_id"]:
        return f"ranges cannot be split before a load, and rising keys fill one shard. {_WRITE}"
    return (
        "under any other key _id is unique only per shard, so one job could exist twice, and a "
        f"claim by _id would not know its shard. {_WRITE}"
    )


def shard_obstacles(plan: Plan, name: str) -> dict[str, str]:
    """The unique rules that sharding this collection would break, each with its remedy."""
    collection = plan.collections[name]
    obstacles = {
        rule: (
            f"Sharded by _id, {name} cannot keep ({', '.join(index.keys)}) unique. Remove its "
            f"shard_key, or give the rule up with unique = false on the index {rule}."
        )
        for rule, index in collection.indexes.items()
        if index.unique and not _is_upheld(index)
    }
    if GROUP_INDEX in queue_indexes(plan, name):
        obstacles[GROUP_INDEX] = (
            f"A unique index gives each group of {name} one owner, and shards cannot keep it. "
            "Remove the collection's shard_key, or the queue's group."
        )
    return obstacles


def _is_upheld(index: Index) -> bool:
    """Equal entries are sure to meet on one shard."""
    return next(iter(index.keys)) == "_id" and not (index.ignore_case or index.ignore_accents)
