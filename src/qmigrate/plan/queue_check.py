"""Mistakes in a queue's description that would strand a job, or run it for ever."""

from collections.abc import Iterator
from difflib import get_close_matches

from qmigrate.plan.model import Collection, Plan
from qmigrate.plan.queue import Queue, State, tested_fields
from qmigrate.plan.readiness import stays_ready

_ENDINGS = ("done", "failed", "cancelled")


def queue_problems(plan: Plan) -> list[str]:
    problems = []
    for name, queue in plan.queues.items():
        if collection := plan.collections.get(queue.collection):
            problems += [f"queues.{name}.{problem}" for problem in _problems(queue, collection)]
        else:
            problems.append(
                f"queues.{name}.collection: the plan has no collection {queue.collection!r}."
            )
    return problems


def _problems(queue: Queue, collection: Collection) -> Iterator[str]:
    for name, state in queue.states.items():
        if state.where and not isinstance(state.where.value, dict):
            yield f'{name}.where: write a filter, such as \'{{"status": "queued"}}\'.'
            return
    yield from _unknown_fields(queue, collection)
    for name, state in queue.states.items():
        yield from (f"{name}: {text}" for text in _state_problems(queue, name, state, collection))
    if queue.timeout and not queue.running.filter:
        yield "timeout: it needs running.where, to tell which jobs are running."
    if queue.attempts and queue.attempts.counts == "retries" and not queue.running.now:
        yield 'attempts: counting "retries" needs a field in running.now, to tell the first claim.'


def _state_problems(queue: Queue, name: str, state: State, collection: Collection) -> Iterator[str]:
    tested = tested_fields(queue.ready.filter)
    if state.delete and name not in _ENDINGS:
        yield "only done, failed and cancelled can delete a job."
    if name != "running" and (state.worker or state.heartbeat or state.deadline):
        yield "only running can have worker, heartbeat or deadline."
    if name in _ENDINGS and not state.delete and not tested & set(state.assigned):
        yield "the job would stay ready. Assign a field that ready tests, or set delete = true."
    if name in _ENDINGS and not state.delete and _returns_to_the_head(queue, state):
        yield "ready accepts the job again, so it would run for ever. Set a value it refuses."
    if name in ("ready", "retry"):
        taken = tested & {*queue.running.assigned} - {*queue.running.deadline, *state.assigned}
        if taken:
            yield f"the job would not be ready again. Set or clear {min(taken)!r} here."
    if name == "running" and state.filter and not tested_fields(state.filter) & {*state.assigned}:
        yield "a claimed job would not match its `where`. Assign a field that it tests."
    if "_id" in state.assigned:
        yield "_id cannot be assigned."
    columns = collection.fields()
    for field, value in state.set.items():
        if (column := columns.get(field)) and column.enum and value not in column.enum:
            yield f"{field!r} cannot hold {value!r}. Choose from: {', '.join(column.enum)}."
    for field in state.clear:
        if (column := columns.get(field)) and column.required:
            yield f"{field!r} is required, so it cannot be cleared."


def _returns_to_the_head(queue: Queue, ending: State) -> bool:
    """A recurring job is ready again too, but it moves its due time or its place in the order."""
    due = [queue.due_time.field] if queue.due_time else []
    moved = {*due, *(key.field for key in queue.sort_keys)}
    claimed, ended = {*queue.running.assigned}, {*ending.assigned}
    still_marked = tested_fields(queue.ready.filter) & claimed - ended
    return not still_marked and not moved & (claimed | ended) and stays_ready(ending, queue.ready)


def _unknown_fields(queue: Queue, collection: Collection) -> Iterator[str]:
    if not collection.columns:  # a collection that declares no fields may have any
        return
    known = {"_id", *collection.fields(), *collection.owners}
    used = {
        "order": [key.field for key in queue.sort_keys],
        "due": [queue.due_time.field] if queue.due_time else [],
        "route": queue.route,
        "group": queue.group.fields if queue.group else [],
        "paused": [queue.paused.field] if queue.paused else [],
        "attempts": [queue.attempts.field, queue.attempts.limit] if queue.attempts else [],
        "timeout": [queue.timeout.field, queue.timeout.seconds] if queue.timeout else [],
    } | {
        name: [*state.assigned, *sorted(tested_fields(state.filter))]
        for name, state in queue.states.items()
    }
    for place, fields in used.items():
        for field in dict.fromkeys(field for field in fields if isinstance(field, str)):
            if field.partition(".")[0] not in known and not field.startswith("_lease"):
                renamed = [collection.field_of(field)] if field in collection.columns else []
                near = renamed or get_close_matches(field, known, 1)
                remedy = f"Did you mean {near[0]!r}?" if near else "Add it to the columns."
                yield f"{place}: {queue.collection} has no field {field!r}. {remedy}"
