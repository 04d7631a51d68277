"""A queue's description in words, short enough to check at a glance."""

from collections.abc import Mapping

from qmigrate.plan.queue import Queue, State
from qmigrate.plan.values import Bson


def in_words(queue: Queue) -> dict[str, str]:
    """By the name of each part of the description."""
    ready = _pairs(queue.ready.filter) or "not running"
    parts = {"ready": f"ready when {ready}"}
    if queue.order:
        keys = (key.field + " descending" * key.descending for key in queue.sort_keys)
        parts["order"] = f"in order of {', '.join(keys)}"
    if queue.due_time:
        parts["due"] = f"not before {queue.due_time.field}"
    if queue.route:
        parts["route"] = f"routed by {', '.join(queue.route)}"
    if queue.group:
        owners = "one owner" if queue.group.limit == 1 else f"{queue.group.limit} owners"
        parts["group"] = f"{owners} for each {', '.join(queue.group.fields)}"
    for name, state in queue.states.items():
        if name != "ready" and (state.delete or state.assigned):
            parts[name] = f"{name} {_entering(state)}"
    if attempts := queue.attempts:
        parts["attempts"] = f"{attempts.field} counts {attempts.counts}"
        parts["attempts"] += f", up to {attempts.limit}" if queue.failed else ""
    if timeout := queue.timeout:
        seconds = timeout.seconds if isinstance(timeout.seconds, str) else f"{timeout.seconds:g} s"
        parts["timeout"] = f"reaped {seconds} after {timeout.field}"
    return parts


def _entering(state: State) -> str:
    if state.delete:
        return "deletes the job"
    others = [f for f in dict.fromkeys(state.assigned) if f not in (*state.set, *state.clear)]
    sets = ", ".join(filter(None, [_pairs(state.set), *others]))
    verbs = {"sets": sets, "clears": ", ".join(state.clear)}
    return " and ".join(f"{verb} {fields}" for verb, fields in verbs.items() if fields)


def _pairs(where: Mapping[str, object]) -> str:
    if any(isinstance(test, dict | list) for test in where.values()):
        return str(Bson(where))
    return " and ".join(f"{field} = {Bson(value)}" for field, value in where.items())
