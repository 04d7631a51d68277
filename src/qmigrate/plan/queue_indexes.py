"""The indexes that a queue needs. They follow from its description, so the plan omits them."""

from typing import Any, Literal

from qmigrate.plan.model import EXACT, LEASE, RESERVED_PREFIX, Collection, Plan
from qmigrate.plan.queue import Queue, tested_fields
from qmigrate.plan.rules import Index
from qmigrate.plan.values import Bson

Keys = dict[str, Literal[1, -1]]

LEASE_INDEX = f"{RESERVED_PREFIX}_lease"
GROUP_INDEX = f"{RESERVED_PREFIX}_group_owner"
HAS_LEASE = {f"{LEASE}.deadline": {"$exists": True}}

_PARTIAL_OPERATORS = {"$eq", "$gt", "$gte", "$lt", "$lte", "$in", "$type"}


def queue_indexes(plan: Plan, collection: str) -> dict[str, Index]:
    """By name, for every queue on this collection."""
    indexes: dict[str, Index] = {}
    for name, queue in plan.queues.items():
        if queue.collection == collection:
            for new_name, index in _indexes(name, queue, plan.collections[collection]).items():
                if index not in indexes.values():  # MongoDB refuses one index under two names
                    indexes[new_name] = index
    return indexes


def claim_sort(queue: Queue, collection: Collection) -> Keys:
    """The order as MongoDB sorts it. Leftover microseconds count, and _id breaks ties."""
    columns = collection.fields()
    keys: Keys = {}
    for key in queue.sort_keys:
        keys[key.field] = -1 if key.descending else 1
        column = columns.get(key.field)
        if column and column.stored_type == "date" and column.exact:
            keys[f"{EXACT}.{key.field}"] = keys[key.field]
    keys.setdefault("_id", 1)
    return keys


def _indexes(name: str, queue: Queue, collection: Collection) -> dict[str, Index]:
    prefix = f"{RESERVED_PREFIX}_{name}"
    order = claim_sort(queue, collection)
    due = queue.due_time
    ready = queue.ready.filter
    # Trailing keys let a scan pass over future jobs and busy groups without reading them.
    group_fields = queue.group.fields if queue.group else ()
    trailing = [*([due.field] if due else []), *group_fields]

    # Constant in a partial index, yet only as keys do they spare a scan from reading each job.
    state = [field for field, test in _indexable(ready).items() if isinstance(test, str | int)]

    indexes = {
        f"{prefix}_claim": _partial(_keys(state, order, trailing), ready),
        LEASE_INDEX: Index(keys={f"{LEASE}.deadline": 1}, where=Bson(HAS_LEASE)),
    }
    for field in queue.route:
        keys = _keys([*state, field], order, trailing)
        indexes[f"{prefix}_claim_by_{field}"] = _partial(keys, ready)
    if due and due.field != next(iter(order)):
        # Finds the few due jobs among many future ones, which the claim's order scatters.
        indexes[f"{prefix}_due"] = _partial({due.field: 1}, ready)
    if queue.group:
        owner = f"{LEASE}.group"
        indexes[GROUP_INDEX] = Index(
            keys={owner: 1}, unique=True, where=Bson({owner: {"$exists": True}})
        )
        indexes[f"{prefix}_group"] = _partial(_keys(list(group_fields), order, []), ready)
    if (running := queue.running.filter) and (queue.timeout or queue.group):
        # Finds the running jobs that have no lease.
        indexes[f"{prefix}_running"] = _partial({min(tested_fields(running)): 1}, running)
    return indexes


def _keys(leading: list[str], order: Keys, trailing: list[str]) -> Keys:
    keys: Keys = dict.fromkeys(leading, 1)
    keys |= {field: direction for field, direction in order.items() if field not in keys}
    for field in trailing:
        keys.setdefault(field, 1)
    return keys


def _partial(keys: Keys, condition: dict[str, Any]) -> Index:
    where = _indexable(condition)
    if list(keys) == ["_id"]:  # an index on _id alone cannot be partial
        keys = {"_id": keys["_id"], f"{LEASE}.token": 1}
    return Index(keys=keys, where=Bson(where) if where else None)


def _indexable(condition: dict[str, Any]) -> dict[str, Any]:
    """The terms that a partial index accepts. Leaving one out only makes the index larger.

    $or is accepted, but the planner then passes the index over once a query has further terms.
    """
    terms: dict[str, Any] = {}
    for field, test in condition.items():
        if field == "$and":
            for part in test:
                terms |= _indexable(part)
        elif not field.startswith("$") and (
            not isinstance(test, dict) or test.keys() <= _PARTIAL_OPERATORS
        ):
            terms[field] = test
    return terms
