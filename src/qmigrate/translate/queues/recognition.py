"""Telling a hand-written queue table from its names, defaults and indexes."""

import re
from typing import Any

from msgspec.structs import replace

from qmigrate.catalog.rules import SqlIndex
from qmigrate.plan.queue import Due, Queue, SortKey, State
from qmigrate.plan.values import Bson
from qmigrate.translate.filters import all_of
from qmigrate.translate.queues import vocabulary as usual
from qmigrate.translate.queues.endings import (
    UNKNOWN,
    assume_endings,
    cased_like,
    error_field,
    is_set,
    label_for,
    usual_attempts,
    way_back,
)
from qmigrate.translate.queues.job_table import COUNTS, TIMES, JobTable, first_of, found, spelled
from qmigrate.translate.queues.states import narrowed, spent

_WORKER_TYPES = ("string", "uuid", *COUNTS)


def recognise(jobs: JobTable) -> Queue | None:
    """Never with a time-out: a guessed one would run a slow job twice."""
    status = jobs.find(usual.STATUS, ("string", *COUNTS))
    if not _looks_like_a_queue(jobs, status is not None):
        return None
    running = State(
        now=found(
            *(jobs.find_nullable(names, TIMES) for names in (usual.LOCKED, usual.STARTED)),
            jobs.find(usual.UPDATED, TIMES),
        ),
        worker=found(_worker(jobs)),
        heartbeat=found(jobs.find(usual.HEARTBEAT, TIMES)),
        deadline=found(jobs.find(usual.DEADLINE, TIMES)),
    )
    due = jobs.find((*usual.DUE, *usual.DUE_IN_A_QUEUE), TIMES)
    queue = Queue(
        collection=jobs.name,
        order=_order(jobs, status, due),
        due=due if not due or jobs.fields[due].required else Due(field=due, null_is_due=True),
        route=found(jobs.find(usual.ROUTE, ["string"])),
        attempts=usual_attempts(jobs, claims_count=True),
        ready=way_back(running, jobs, due),
        running=running,
        done=UNKNOWN,
    )
    states = _by_status(queue, jobs, status) if status else _by_nulls(queue, jobs)
    if states is None:
        return None
    states = replace(states, ready=narrowed(states.ready, _not_withdrawn(jobs)))
    parts = ("ready", "running", "retry", "failed", "order", "due", "route", "attempts")
    assumed = tuple(part for part in parts if getattr(states, part))
    return assume_endings(replace(states, assumed=assumed), jobs)


def _looks_like_a_queue(jobs: JobTable, has_status: bool) -> bool:
    """An order or a ticket is "pending" too, so a state alone is not enough."""
    name = jobs.name_words
    if not name or name[-1] in usual.RECORD_TABLES:
        return False
    locked = jobs.find((*usual.LOCKED, *usual.DEADLINE), TIMES)
    attempts = jobs.find((*usual.ATTEMPTS, *usual.RETRIES), COUNTS)
    signs = [
        has_status,
        locked or jobs.find(usual.STARTED, TIMES),
        _worker(jobs),
        attempts,
        jobs.find(usual.DUE, TIMES),
        jobs.find(usual.PAYLOAD, ("json", "string", "binary")),
    ]
    needed = 4
    if name[-1] in usual.WORK_TABLES:
        needed = 2
    elif usual.names_a_queue(name):
        needed = 1
    elif has_status and (locked or attempts or _worker(jobs)):
        needed = 3
    return sum(map(bool, signs)) >= needed


def _worker(jobs: JobTable) -> str | None:
    return jobs.find_nullable(usual.WORKER, _WORKER_TYPES)


def _by_status(queue: Queue, jobs: JobTable, status: str) -> Queue | None:
    default = jobs.default_of(status)
    labels = [default] if isinstance(default, str) else jobs.labels(status)
    if not (ready := first_of(usual.LABELS["ready"], labels)):
        return None
    queue = replace(queue, ready=replace(queue.ready, set={status: ready}))
    if retry := label_for("retry", status, ready, jobs):
        queue = replace(queue, retry=replace(queue.ready, set={status: retry}))
    if others := found(retry, label_for("later", status, ready, jobs) if queue.due else None):
        either = Bson({status: {"$in": [ready, *others]}})
        queue = replace(queue, ready=replace(queue.ready, where=either))
    running = label_for("running", status, ready, jobs)
    lock = _lock(jobs, or_start=not running)  # a job that waits for its retry may keep its start
    locked = all_of(queue.ready.filter, is_set(lock).value) if lock else None
    if not running:
        if not locked:
            return queue
        state = replace(queue.running, where=Bson(locked))
        return replace(
            queue, ready=narrowed(queue.ready, dict.fromkeys(found(lock))), running=state
        )
    state = replace(queue.running, set={status: running})
    if running not in jobs.labels(status):
        # However the old workers mark them, cutover must still see their jobs as running.
        named = {status: {"$in": [cased_like(ready, word) for word in usual.RUNNING.split()]}}
        state = replace(state, where=Bson({"$or": [named, locked]} if locked else named))
    return replace(queue, running=state)


def _by_nulls(queue: Queue, jobs: JobTable) -> Queue | None:
    """Without a status, a job is ready while its lock or its finish time is NULL."""
    lock = jobs.find((*usual.LOCKED, *usual.DEADLINE), TIMES)
    if lock and jobs.fields[lock].required:
        return None
    flag = jobs.find(usual.DONE_FLAG, ["bool"])
    if not (lock or flag or jobs.find((*usual.DONE_AT, *usual.ENDED), TIMES)):
        return None
    lock = _lock(jobs, or_start=True)
    alive: dict[str, Any] = dict.fromkeys(found(jobs.find(usual.FAILED_AT, TIMES)))
    ready = replace(queue.ready, where=Bson(all_of(dict.fromkeys(found(lock)), alive)))
    ready = replace(ready, clear=found(*ready.clear, *alive))
    where = Bson(all_of(is_set(lock).value, alive)) if lock else None
    queue = replace(queue, ready=ready, running=replace(queue.running, where=where))
    attempts = queue.attempts
    limit = attempts.limit if attempts and attempts.counts == "claims" else None
    if alive or not attempts or not isinstance(limit, str) or not jobs.fields[limit].required:
        return queue
    # Nothing else marks a job that has failed for good.
    left = {"$expr": {"$lt": [f"${attempts.field}", f"${limit}"]}}
    failed = State(clear=ready.clear, error=error_field(jobs))
    return replace(queue, ready=narrowed(ready, left), failed=spent(failed, attempts))


def _lock(jobs: JobTable, *, or_start: bool) -> str | None:
    """The field that tells a running job where no status does."""
    times = (*usual.LOCKED, *usual.DEADLINE, *(usual.STARTED if or_start else ()))
    return jobs.find_nullable(times, TIMES) or _worker(jobs)


def _not_withdrawn(jobs: JobTable) -> dict[str, Any]:
    marks = [field for field in jobs.fields if spelled(field) in usual.WITHDRAWN]
    return {
        field: None if jobs.type_of(field) == "date" else {"$in": [False, None]}
        for field in marks
        if jobs.type_of(field) == "bool"
        or (jobs.type_of(field) == "date" and not jobs.fields[field].required)
    }


def _order(jobs: JobTable, status: str | None, due: str | None) -> tuple[str | SortKey, ...]:
    """As an index made for the claim has it; else by priority, then by age."""
    priority = jobs.find(usual.PRIORITY, (*COUNTS, "string"))
    created = jobs.find(usual.CREATED, TIMES)
    sortable = found(priority, due, created, *jobs.key)
    indexed = (_indexed_order(index, jobs, status, sortable) for index in jobs.table.indexes)
    order = max(indexed, key=len, default={})
    if not order:
        age = due if due and jobs.fields[due].required else created
        order = dict.fromkeys(found(age) or jobs.key, False)
    if priority and priority not in order and jobs.type_of(priority) in COUNTS:
        order = {priority: True} | order
    nulls_are_small = jobs.catalog.dialect == "mysql"
    return tuple(
        jobs.sort_key(field, descending, descending != nulls_are_small)
        for field, descending in order.items()
    )


def _indexed_order(
    index: SqlIndex, jobs: JobTable, status: str | None, sortable: tuple[str, ...]
) -> dict[str, bool]:
    keys = {jobs.collection.field_of(k.column): k.descending for k in index.keys if k.column}
    if index.where:
        quoted = map(usual.state_named, re.findall("'([^']*)'", index.where))
        for_ready_jobs = "ready" in quoted if status else "IS NULL" in index.where
    else:
        for_ready_jobs = status in keys or not status
    rest = {f: desc for f, desc in keys.items() if f != status and spelled(f) not in usual.ROUTE}
    return rest if for_ready_jobs and not index.unique and rest.keys() <= {*sortable} else {}
