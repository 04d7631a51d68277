"""What a claim leaves unsaid: how a job ends, and how its attempts are counted."""

from typing import Any

from msgspec.structs import replace

from qmigrate.plan.queue import Attempts, Queue, State, tested_fields
from qmigrate.plan.values import Bson
from qmigrate.translate.queues import vocabulary as usual
from qmigrate.translate.queues.job_table import COUNTS, TIMES, JobTable, first_of, found
from qmigrate.translate.queues.retries import with_final_failure
from qmigrate.translate.queues.states import narrowed, spent

UNKNOWN = State()  # stands for `done` until it is known


def status_field(queue: Queue, jobs: JobTable) -> str | None:
    """The text field that tells the states apart."""
    texts = [field for field, value in queue.ready.set.items() if isinstance(value, str)]
    changed = (field for field in texts if field in (*queue.running.set, *queue.done.set))
    return next(changed, None) or first_of(usual.STATUS, texts)


def label_for(state: str, status: str, ready: str, jobs: JobTable) -> str | None:
    """The table's own word for a state; where it allows any text and shows none, the usual one."""
    known = first_of(usual.LABELS[state], jobs.labels(status))
    if known or jobs.declared_labels(status) or state in ("later", "retry", "cancelled"):
        return known
    return cased_like(ready, usual.LABELS[state][0])


def cased_like(model: str, word: str) -> str:
    return word.upper() if model.isupper() else word.title() if model.istitle() else word


def assume_endings(queue: Queue, jobs: JobTable) -> Queue | None:
    """None if there is no telling how a job is finished."""
    guesses: dict[str, Any] = {}
    if not queue.attempts and (attempts := usual_attempts(jobs, claims_count=False)):
        guesses["attempts"] = attempts
    if status := status_field(queue, jobs):
        endings = _labelled(queue, jobs, status)
    else:
        queue, endings = _marked(
            queue, jobs, None if "attempts" in queue.assumed else queue.attempts
        )
    for name, state in endings.items():
        if getattr(queue, name) in (None, UNKNOWN):
            guesses[name] = state
    queue = replace(queue, **guesses, assumed=tuple(dict.fromkeys([*queue.assumed, *guesses])))
    return None if queue.done == UNKNOWN else with_final_failure(queue, jobs)


def usual_attempts(jobs: JobTable, *, claims_count: bool) -> Attempts | None:
    tries = jobs.find(usual.ATTEMPTS, COUNTS)
    if not (field := tries or jobs.find(usual.RETRIES, COUNTS)):
        return None
    attempts = Attempts(field=field, counts="claims" if tries and claims_count else "failures")
    return replace(attempts, limit=jobs.find(usual.MAX_ATTEMPTS, COUNTS) or attempts.limit)


def error_field(jobs: JobTable) -> tuple[str, ...]:
    return found(jobs.find_nullable(usual.ERROR, ["string"]))


def way_back(running: State, jobs: JobTable, due: str | None) -> State:
    """What a job loses when it becomes ready again."""
    touched = found(jobs.find(usual.UPDATED, TIMES))
    stamps = (*running.now, *running.worker, *running.heartbeat, *running.deadline)
    kept = (*touched, due)
    return State(
        clear=tuple(f for f in stamps if f not in kept and not jobs.fields[f].required),
        now=tuple(field for field in touched if field in running.assigned),
    )


def _labelled(queue: Queue, jobs: JobTable, status: str) -> dict[str, State]:
    ready = str(queue.ready.set[status])
    ended = found(jobs.find(usual.ENDED, TIMES), *queue.ready.now)
    error = error_field(jobs)
    details = {
        "done": State(now=found(*ended, jobs.find(usual.DONE_AT, TIMES))),
        "failed": State(now=found(*ended, jobs.find(usual.FAILED_AT, TIMES)), error=error),
        "cancelled": State(now=ended),
    }
    endings = {
        name: replace(state, set={status: label})
        for name, state in details.items()
        if (label := label_for(name, status, ready, jobs))
    }
    if "done" not in endings:
        taken = (ready, queue.running.set.get(status))
        declared = jobs.declared_labels(status)
        spare = [label for label in declared if label not in taken and not usual.state_named(label)]
        if not spare:
            endings["done"] = State(delete=True)
        elif len(spare) == 1:
            endings["done"] = replace(details["done"], set={status: spare[0]})
    return endings


def _marked(
    queue: Queue, jobs: JobTable, attempts: Attempts | None
) -> tuple[Queue, dict[str, State]]:
    """The endings of a queue whose states are NULLs and flags."""
    endings: dict[str, State] = {}
    tested = tested_fields(queue.ready.filter)
    if queue.done == UNKNOWN:
        if any(not isinstance(value, bool) for value in queue.ready.set.values()):
            return queue, {}  # numbered states: no name says which is which
        stamp = jobs.find((*usual.DONE_AT, *usual.ENDED), TIMES)
        stamp = None if stamp in queue.running.assigned else stamp  # it is the lock
        if flag := jobs.find(usual.DONE_FLAG, ["bool"]):
            endings["done"] = State(set={flag: True}, now=found(stamp))
            queue = queue if flag in tested else _only(queue, {flag: {"$in": [False, None]}})
        elif stamp:
            endings["done"] = State(where=is_set(stamp), now=(stamp,))
            queue = queue if stamp in tested else _only(queue, {stamp: None})
        else:
            endings["done"] = State(delete=True)
    lost = State(clear=queue.ready.clear, error=error_field(jobs))
    failed_at = jobs.find(usual.FAILED_AT, TIMES)
    if failed_at and failed_at in tested:
        clear = tuple(field for field in lost.clear if field != failed_at)
        endings["failed"] = replace(lost, where=is_set(failed_at), now=(failed_at,), clear=clear)
    elif attempts and attempts.field in tested:
        resting = (queue.retry or queue.ready).set
        unlocked = {field: resting[field] for field in queue.running.set if field in resting}
        endings["failed"] = spent(replace(lost, set=unlocked), attempts)
    return queue, endings


def is_set(field: str) -> Bson:
    return Bson({field: {"$ne": None}})


def _only(queue: Queue, unfinished: dict[str, Any]) -> Queue:
    running = narrowed(queue.running, unfinished) if queue.running.filter else queue.running
    return replace(queue, ready=narrowed(queue.ready, unfinished), running=running)
