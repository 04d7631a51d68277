"""A queue's description from the SQL that its workers run."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace
from sqlglot import exp

from qmigrate.errors import UsageError
from qmigrate.plan.filters import conjuncts
from qmigrate.plan.queue import Attempts, Backoff, Group, Queue, State, tested_fields
from qmigrate.plan.values import Bson
from qmigrate.translate.filters import NEVER, Filter, all_of
from qmigrate.translate.queues import vocabulary as usual
from qmigrate.translate.queues.assignments import (
    READS_ANOTHER,
    Assignments,
    read_assignments,
    worker_fields,
)
from qmigrate.translate.queues.claim_file import CannotCarry, ClaimFile, statements
from qmigrate.translate.queues.clauses import Clauses, read_clauses, terms
from qmigrate.translate.queues.conditions import Conditions, translated
from qmigrate.translate.queues.endings import UNKNOWN, assume_endings, is_set, way_back
from qmigrate.translate.queues.job_table import COUNTS, JobTable, found, spelled
from qmigrate.translate.queues.ordering import read_order
from qmigrate.translate.queues.retries import claimed_again


def claimed_queues(
    files: Sequence[ClaimFile], tables: Sequence[JobTable], dialect: str
) -> dict[str, Queue]:
    by_table: defaultdict[str, list[Clauses]] = defaultdict(list)
    for statement in (each for file in files for each in statements(file, dialect)):
        with statement.blamed():
            clauses = read_clauses(statement, tables)
        by_table[clauses.jobs.name].append(clauses)
    return {name: _described(parts) for name, parts in by_table.items()}


def _described(parts: list[Clauses]) -> Queue:
    position = next((at for at, part in enumerate(parts) if part.locks and part.order), 0)
    claim = parts.pop(position)
    later = parts[position] if position < len(parts) else None
    if not claim.writes and later and later.assignments:
        with later.statement.blamed():
            if not _finishes(claim, read_assignments(later).state):
                claim.continue_with(parts.pop(position))
    with claim.statement.blamed():
        queue = _from_claim(claim)
    for part in parts:
        with part.statement.blamed():
            queue = _with_later_step(queue, part)
    if described := assume_endings(queue, claim.jobs):
        return described
    raise UsageError(
        f"{claim.statement.place}: nothing says how a job of {claim.jobs.table.name} is finished. "
        "Add the UPDATE or DELETE that finishes one to this file."
    )


def _from_claim(claim: Clauses) -> Queue:
    jobs, written = claim.jobs, read_assignments(claim)
    running, done = written.state, UNKNOWN
    if _finishes(claim, running):  # the row's lock was its only mark of running
        running, done = State(), _finished(running)
    else:
        workers = worker_fields(written.given, claim)
        running = replace(running, worker=workers, deadline=tuple(written.ahead))

    conditions = Conditions(claim, _stamped(running), running.set)
    for condition in claim.conditions:
        conditions.read(condition)
    where, due = all_of(*conditions.ready), conditions.due
    if where == NEVER:
        raise CannotCarry(claim.statement.tree, "no job can meet all its conditions.")
    back = way_back(running, jobs, due.field if due else None)
    group = found(*conditions.group) or _whole_key_group(claim)
    queue = Queue(
        collection=jobs.name,
        order=read_order(claim) or jobs.key,
        due=due.field if due and not due.null_is_due else due,
        route=found(*conditions.route),
        group=Group(fields=group) if group else None,
        attempts=_attempts(written.counted, conditions, jobs),
        timeout=conditions.timeout,
        epoch="milliseconds" if written.milliseconds or conditions.milliseconds else "seconds",
        ready=_ready(where, back, running, done, jobs),
        running=_running(running, where),
        done=done,
        assumed=() if claim.order else ("order",),
    )
    if seconds := [ahead for ahead in written.ahead.values() if ahead]:
        queue = replace(queue, lease_seconds=max(*seconds, 0.1))
    if queue.attempts and queue.attempts.field not in conditions.limits:
        queue = replace(queue, assumed=(*queue.assumed, "attempts"))
    return queue


def _finishes(claim: Clauses, state: State) -> bool:
    """A time that the claim takes again once it is old is a lock, whatever its name."""
    if not _ending(state):
        return False
    aged = Conditions(claim, state.now).stale
    branches = (branch for each in claim.conditions for branch in terms(each, exp.Or))
    return bool(state.set or state.delete) or not any(map(aged, branches))


def _stamped(running: State) -> tuple[str, ...]:
    return (*running.now, *running.heartbeat, *running.deadline)


def _whole_key_group(claim: Clauses) -> tuple[str, ...]:
    """A claim that picks a value and takes every job that has it works by groups."""
    jobs = claim.jobs
    unique = [{*jobs.key}] + [
        {*index.keys} for index in jobs.collection.indexes.values() if index.unique
    ]
    if not claim.joined_by or any(claim.joined_by & fields for fields in unique):
        return ()
    return tuple(sorted(claim.joined_by)) if jobs.key else ()


def _attempts(counted: str | None, conditions: Conditions, jobs: JobTable) -> Attempts | None:
    limited = filter(usual.counts_attempts, conditions.limits)
    if not (name := counted or next(limited, None)):
        return None
    attempts = Attempts(field=name, counts="claims" if counted else "failures")
    usual_limit = jobs.find(usual.MAX_ATTEMPTS, COUNTS) or attempts.limit
    return replace(attempts, limit=conditions.limits.get(name, usual_limit))


def _ready(where: Filter, back: State, running: State, done: State, jobs: JobTable) -> State:
    """Its assignments undo, of all that the claim tests, what the other states change."""
    values: dict[str, Any] = {}
    clear = list(back.clear)
    tests = {name: test for part in conjuncts(where) for name, test in part.items()}
    for name in jobs.fields:
        marks = (*usual.STATUS, *usual.DONE_FLAG, *usual.FAILED_AT)
        is_state = (
            name in (*running.set, *running.worker, *running.now, *done.set)
            or spelled(name) in marks
        )
        if name not in tested_fields(where) or not is_state:
            continue
        test, default = tests.get(name, {}), jobs.default_of(name)
        options = test.get("$in", [default]) if isinstance(test, dict) else [test]
        value = default if default in options else options[0]
        if value is None and not jobs.fields[name].required:
            clear.append(name)
        elif isinstance(value, int | float | str):
            values[name] = value
    return replace(
        back,
        where=None if where == values else Bson(where),
        set=values,
        clear=tuple(name for name in found(*clear) if name not in values),
    )


def _running(running: State, ready: Filter) -> State:
    """A running job fails the tests of readiness that the claim's assignments touch."""
    fixed = {
        name: test
        for part in conjuncts(ready)
        for name, test in part.items()
        if not isinstance(test, dict | list)
    }
    where: Filter = {n: value for n, value in running.set.items() if n in tested_fields(ready)}
    if not where or any(isinstance(value, bool) for value in where.values()):
        locks = [name for name in (*_stamped(running), *running.worker) if name in fixed]
        where = where or {name: {"$ne": fixed[name]} for name in locks[:1]}
        if where:  # a finished job may keep its lock
            where |= {name: test for name, test in fixed.items() if name not in running.assigned}
    return running if where == running.set else replace(running, where=Bson(where))


def _ending(state: State) -> str | None:
    """Which of done, failed and cancelled these assignments enter, going by their words."""
    labels = {usual.state_named(value) for value in state.set.values()} - {None}
    if labels:
        return next((name for name in ("done", "failed", "cancelled") if name in labels), None)
    times = {*map(spelled, state.now)}
    flags = {spelled(name) for name, value in state.set.items() if value == 1}
    if times & {*usual.FAILED_AT}:
        return "failed"
    finished = times & {*usual.DONE_AT, *usual.ENDED} or flags & {*usual.DONE_FLAG}
    return "done" if finished or state.delete else None


def _finished(state: State) -> State:
    stamps = [name for name in state.now if spelled(name) not in usual.UPDATED]
    if len(state.set) > 1 and (status := [n for n in state.set if spelled(n) in usual.STATUS]):
        return replace(state, where=Bson({status[0]: state.set[status[0]]}))
    return state if state.set or not stamps else replace(state, where=is_set(stamps[0]))


def _with_later_step(queue: Queue, part: Clauses) -> Queue:
    """Take in a statement that finishes, fails, retries, keeps alive or reaps jobs."""
    tree = part.statement.tree
    if not part.writes and not part.locks:
        return queue  # it reads back what was claimed
    written = read_assignments(part)
    state, ready = written.state, queue.ready
    again = (
        any(ready.set.get(name) == value for name, value in state.set.items())
        or (_ending(state) != "done" and claimed_again(state, ready))
        or (not _ending(state) and not state.set and {*state.clear} & tested_fields(ready.filter))
    )
    stale = Conditions(part, _stamped(queue.running), queue.running.set)
    timeouts = [timeout for timeout in map(stale.stale, part.conditions) if timeout]
    if timeouts and again:
        known = {*queue.running.assigned, *([queue.attempts.field] if queue.attempts else [])}
        for condition in part.conditions:
            if stale.takes_other_states(condition):
                raise CannotCarry(
                    condition,
                    "a time-out covers only running jobs. Let the claim take the others, with OR.",
                )
            if not stale.stale(condition):
                tested = tested_fields(translated(condition, part))
                if not tested & (known | tested_fields(ready.filter)):
                    raise CannotCarry(condition, "a time-out covers all of a queue's jobs.")
        return replace(queue, timeout=timeouts[0])
    if not part.joined_by or part.locks or timeouts:
        raise CannotCarry(
            tree,
            "beside one claim for each table, give only the statements that finish, fail or "
            "retry a job by its key, and one that makes stale jobs ready. For clean-up use --ttl.",
        )
    if again:
        return _with_retry(queue, written, part)
    if not state.delete and {*state.assigned, *written.ahead} <= {*_stamped(queue.running)}:
        running = queue.running
        now = tuple(name for name in running.now if name not in state.now)
        beats = found(*running.heartbeat, *state.now)
        return replace(queue, running=replace(running, now=now, heartbeat=beats))
    name = _ending(state) or ("done" if queue.done == UNKNOWN and not state.error else "failed")
    if getattr(queue, name) not in (None, UNKNOWN):
        raise CannotCarry(tree, f"another statement already says how a job becomes {name}.")
    changes: dict[str, Any] = {name: _finished(state)}
    return replace(queue, **changes)


def _with_retry(queue: Queue, written: Assignments, part: Clauses) -> Queue:
    due = queue.due_time
    if due and (seconds := written.ahead.get(due.field)):
        queue = replace(queue, backoff=Backoff(seconds=seconds, factor=1, max_seconds=seconds))
    if written.counted and not queue.attempts:
        attempts = Attempts(field=written.counted, counts="failures")
        queue = replace(queue, attempts=attempts, assumed=(*queue.assumed, "attempts"))
    state, ready = written.state, queue.ready
    waits = dict(state.compute)
    if due and due.field in waits and part.jobs.type_of(due.field) == "date":
        wait = {"$divide": [{"$subtract": [waits.pop(due.field).value, "$$NOW"]}, 1000]}
        queue = replace(queue, backoff=Backoff(compute=Bson(wait)))
    for name, value in waits.items():
        if tested_fields(value.value) & (part.assignments.keys() - {name}):
            raise CannotCarry(part.assignments[name], READS_ANOTHER)
    for name in tested_fields(ready.filter) & {*written.ahead} - {due and due.field}:
        if (seconds := written.ahead[name]) is None or part.jobs.type_of(name) != "date":
            raise CannotCarry(
                part.assignments[name], "write the wait out, as in now() + interval '1 minute'."
            )
        waits[name] = Bson({"$add": ["$$NOW", round(seconds * 1000)]})
    retry = replace(
        state,
        set=ready.set | state.set,
        clear=found(*ready.clear, *state.clear),
        compute=waits,
    )
    return replace(queue, retry=retry)
