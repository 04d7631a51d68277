"""Claims that also take failed jobs, as `status IN ('new', 'failed')` does."""

from collections.abc import Callable
from operator import eq, ne
from typing import Any

from msgspec.structs import replace

from qmigrate.errors import UsageError
from qmigrate.plan.filters import Filter, conjuncts
from qmigrate.plan.queue import Attempts, Queue, State, tested_fields
from qmigrate.plan.values import Bson
from qmigrate.translate.filters import all_of
from qmigrate.translate.queues.job_table import JobTable, found, spelled
from qmigrate.translate.queues.vocabulary import DUE

_SOME_TIME = object()
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": eq,
    "$ne": ne,
    # `<>` on text is translated as below or above.
    "$lt": lambda value, bound: type(value) is type(bound) and value < bound,
    "$gt": lambda value, bound: type(value) is type(bound) and value > bound,
    "$in": lambda value, options: value in options,
    "$nin": lambda value, options: value not in options,
    "$type": lambda value, _: value is not None,
}


def stays_ready(state: State, ready: State) -> bool:
    """Whether the claim takes a job in this state too, now or later."""
    marks = tested_fields(ready.filter) & {*state.assigned}
    times = (*state.now, *(field for field in state.compute if spelled(field) in DUE))
    values = state.set | dict.fromkeys(state.clear) | dict.fromkeys(times, _SOME_TIME)
    return bool(marks & {*state.set}) and marks <= {*values} and _passes(ready.filter, values)


def with_final_failure(queue: Queue, jobs: JobTable) -> Queue:
    """A failure that the claim takes again is a retry. Only spent attempts can end such a job."""
    ready, failed, tested = queue.ready, queue.failed, tested_fields(queue.ready.filter)
    if queue.cancelled and stays_ready(queue.cancelled, ready):
        queue = replace(queue, cancelled=None)
    if failed and stays_ready(failed, ready):
        stamps = found(*ready.now, *(field for field in failed.now if field in tested))
        retry = State(set=ready.set | failed.set, clear=ready.clear, now=stamps, error=failed.error)
        attempts = None if "attempts" in queue.assumed else queue.attempts
        final = spent(failed, attempts) if attempts and attempts.field in tested else None
        queue = replace(queue, retry=queue.retry or retry, failed=final)
    return replace(queue, retry=_timed(queue.retry, queue, jobs)) if queue.retry else queue


def spent(state: State, attempts: Attempts) -> State:
    """The state, with no attempt left."""
    limit = f"${attempts.limit}" if isinstance(attempts.limit, str) else attempts.limit
    where = all_of(state.filter, {"$expr": {"$gte": [f"${attempts.field}", limit]}})
    return replace(state, where=Bson(where), compute=state.compute | {attempts.field: Bson(limit)})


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


def _passes(condition: Filter, values: dict[str, Any]) -> bool:
    """Tests of other fields count as passed, and tests that cannot be told as failed."""

    def passes(name: str, test: Any) -> bool:
        known = [values[field] for field in tested_fields({name: test}) if field in values]
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(_passes(part, values) for part in test)
        if name not in values:  # a time gets old enough in the end
            return all(value is _SOME_TIME for value in known)
        tests = test if isinstance(test, dict) else {"$eq": test}
        return all(
            operator in _TESTS and _TESTS[operator](values[name], operand)
            for operator, operand in tests.items()
        )

    return all(passes(name, test) for name, test in condition.items())
