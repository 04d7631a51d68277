"""On a queue, TTL covers finished jobs only: it must never delete one that has yet to run."""

from msgspec.structs import replace

from qmigrate.plan.filters import Filter, beyond_an_index, conjuncts
from qmigrate.plan.model import Plan
from qmigrate.plan.queue import Queue
from qmigrate.plan.rules import Ttl
from qmigrate.plan.values import Bson

NOTHING_FINISHED = (
    "it is a queue, and nothing in its description tells the finished jobs that it keeps from "
    "those that have yet to run. Give the queue's `done` state a `set` or a `where`."
)


def finished_filter(plan: Plan, collection: str) -> Filter | None:
    """Empty for a collection that is no queue. None where finished jobs cannot be told."""
    parts = []
    for queue in plan.queues.values():
        if queue.collection == collection:
            if (finished := _finished(queue)) is None:
                return None
            parts.append(finished)
    return {"$and": parts} if len(parts) > 1 else parts[0] if parts else {}


def spare_unfinished_jobs(plan: Plan) -> Plan:
    collections = dict(plan.collections)
    for name, collection in plan.collections.items():
        if collection.ttl and (finished := finished_filter(plan, name)):
            rules = {rule: _narrowed(ttl, finished) for rule, ttl in collection.ttl.items()}
            collections[name] = replace(collection, ttl=rules)
    return replace(plan, collections=collections)


def _finished(queue: Queue) -> Filter | None:
    tests: list[Filter] = []
    for state in (queue.done, queue.failed, queue.cancelled):
        if state and not state.delete:
            test = state.filter or {field: {"$type": ["date", "number"]} for field in state.now}
            if test and test not in tests and not beyond_an_index(test):
                tests.append(test)
    return {"$or": tests} if len(tests) > 1 else tests[0] if tests else None


def _narrowed(ttl: Ttl, finished: Filter) -> Ttl:
    own = conjuncts(ttl.where.value) if ttl.where else []
    if not (missing := [part for part in conjuncts(finished) if part not in own]):
        return ttl
    return replace(ttl, where=Bson({"$and": own + missing} if own else finished))
