"""Claims that also take failed jobs, as `status IN ('new', 'failed')` does."""

from msgspec.structs import replace

from qmigrate.errors import UsageError
from qmigrate.plan.filters import conjuncts
from qmigrate.plan.queue import Queue, State, tested_fields
from qmigrate.plan.readiness import stays_ready
from qmigrate.translate.queues.job_table import JobTable, found, spelled
from qmigrate.translate.queues.states import spent
from qmigrate.translate.queues.vocabulary import DUE


def with_final_failure(queue: Queue, jobs: JobTable) -> Queue:
    """A failure that the claim takes again is a retry. Only spent attempts can end such a job."""
    ready, failed, tested = queue.ready, queue.failed, tested_fields(queue.ready.filter)
    if queue.cancelled and claimed_again(queue.cancelled, ready):
        queue = replace(queue, cancelled=None)
    if failed and claimed_again(failed, ready):
        stamps = found(*ready.now, *(field for field in failed.now if field in tested))
        retry = State(set=ready.set | failed.set, clear=ready.clear, now=stamps, error=failed.error)
        attempts = None if "attempts" in queue.assumed else queue.attempts
        final = spent(failed, attempts) if attempts and attempts.field in tested else None
        queue = replace(queue, retry=queue.retry or retry, failed=final)
    return replace(queue, retry=_timed(queue.retry, queue, jobs)) if queue.retry else queue


def _timed(retry: State, queue: Queue, jobs: JobTable) -> State:
    """Under `new OR (failed AND locked_at < an hour ago)`, a retry with no time never comes."""
    marks = {field for field, value in retry.set.items() if queue.ready.set.get(field) != value}
    either = (tested_fields(part) for part in conjuncts(queue.ready.filter))
    fields = (field for tested in either if tested & marks for field in sorted(tested))
    awaited = [field for field in fields if field in jobs.fields and jobs.type_of(field) == "date"]
    now = found(*retry.now, *(field for field in awaited if field in queue.running.now))
    if unset := {*awaited} - {*now, *retry.compute}:
        raise UsageError(
            f"The claim takes failed jobs of {jobs.table.name} again by {min(unset)}, but nothing "
            "says how that is set. Add the UPDATE that fails a job to the claim's file."
        )
    kept = (*now, *retry.compute)
    return replace(retry, now=now, clear=tuple(field for field in retry.clear if field not in kept))


def claimed_again(state: State, ready: State) -> bool:
    return stays_ready(state, ready, (field for field in state.compute if spelled(field) in DUE))
