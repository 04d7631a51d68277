"""The update pipelines that move a job from one state to another.

A pipeline can read the server's clock, but it also reads "$text" as a field and merges objects:
every value from outside goes through $literal.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from qmigrate.plan.model import EXACT, LEASE, MAY_HAVE_REMAINDER
from qmigrate.plan.queue import State
from qmigrate.runtime.client import Document
from qmigrate.runtime.queue.terms import Terms, in_seconds

LEASE_VERSION = 1
REMOVE = "$$REMOVE"
_LONGEST_ERROR = 4000

Pipeline = list[Document]


class Assignments:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._queue = terms.queue

    def claim(
        self, worker: str, stored: Mapping[str, Any], token: str, seconds: float, slot: int | None
    ) -> Pipeline:
        """`stored` is the worker's id as each of running.worker holds it."""
        terms, attempts = self._terms, self._queue.attempts
        changes = self._renewed(seconds) | {field: literal(stored[field]) for field in stored}
        changes[LEASE] = self.lease(worker, token, seconds)
        if slot is not None:
            owner = {"key": terms.group_key(), "slot": slot}
            changes[LEASE]["group"] = {"$cond": [terms.is_grouped(), owner, REMOVE]}
        if attempts and attempts.counts == "claims":
            changes[attempts.field] = terms.count(1)
        elif attempts and attempts.counts == "retries":
            changes[attempts.field] = {
                "$cond": [terms.was_claimed(), terms.count(1), terms.count()]
            }
        return self._enter(self._queue.running, changes)

    def lease(self, worker: str, token: str, seconds: float) -> Document:
        return {
            "v": LEASE_VERSION,
            "queue": literal(self._terms.name),
            "token": literal(token),
            "worker": literal(worker),
            "deadline": in_seconds(seconds),
        }

    def heartbeat(self, seconds: float) -> Pipeline:
        changes = self._renewed(seconds) | {f"{LEASE}.deadline": in_seconds(seconds)}
        return [{"$set": changes}, *self._forget_remainders(changes)]

    def end(
        self, state: State, error: str | None = None, fields: Mapping[str, Any] | None = None
    ) -> Pipeline:
        """`fields` are by path, with a date's remainder under _exact."""
        values: Document = {LEASE: REMOVE}
        remainders: Document = {}
        for path, value in (fields or {}).items():
            if not path.startswith(f"{EXACT}."):
                values[path] = literal(value)
            elif value is not None:
                remainders[path] = literal(value)
        return self._enter(state, values, error) + ([{"$set": remainders}] if remainders else [])

    def give_up(self, error: str | None) -> Pipeline:
        assert self._queue.failed
        return self._enter(self._queue.failed, self._failure() | {LEASE: REMOVE}, error)

    def retry(self, error: str | None, delay: Any) -> Pipeline:
        """`delay` is in seconds; None keeps the job's due time, and so its place in the order."""
        changes = self._failure() | self._let_go()
        if delay is not None:
            changes |= self._due_in(delay)
        return self._enter(self._queue.retry or self._queue.ready, changes, error)

    def release(self, *, first_attempt: bool) -> Pipeline:
        """Undo a claim. The attempt is not counted."""
        terms, queue = self._terms, self._queue
        changes = self._let_go()
        if queue.attempts and queue.attempts.counts != "failures":
            changes[queue.attempts.field] = {"$max": [terms.count(-1), 0]}
            if queue.attempts.counts == "retries" and first_attempt:
                changes[queue.running.now[0]] = None
        state = queue.ready if first_attempt else queue.retry or queue.ready
        return self._enter(state, changes, keep=state.error)

    def revive(self) -> Pipeline:
        """A failed job starts afresh."""
        queue = self._queue
        assert queue.failed
        changes = self._due_in(0)
        for field in queue.failed.now:
            if self._terms.may_be_null(field) and field not in queue.ready.assigned:
                changes.setdefault(field, None)
        if queue.attempts:
            changes[queue.attempts.field] = 0
            if queue.attempts.counts == "retries":
                changes[queue.running.now[0]] = None
        return self._enter(queue.ready, changes)

    def _enter(
        self, state: State, changes: Document, error: str | None = None, keep: Iterable[str] = ()
    ) -> Pipeline:
        first: Document = {field: literal(value) for field, value in state.set.items()}
        first |= {field: self._null(field) for field in state.clear}
        first |= {field: self._terms.time(field) for field in state.now}
        first |= {field: self._error(field, error) for field in state.error if field not in keep}
        first |= changes
        computed = {field: expression.value for field, expression in state.compute.items()}
        stages = [{"$set": stage} for stage in (first, computed) if stage]
        return stages + self._forget_remainders(first | computed)

    def _renewed(self, seconds: float) -> Document:
        running, time = self._queue.running, self._terms.time
        return {field: time(field) for field in running.heartbeat} | {
            field: time(field, seconds) for field in running.deadline
        }

    def _let_go(self) -> Document:
        return {LEASE: REMOVE} | {
            field: self._terms.time(field)
            for field in self._queue.running.deadline
            if field not in self._queue.ready.assigned
        }

    def _failure(self) -> Document:
        attempts = self._queue.attempts
        counted = attempts and attempts.counts == "failures"
        return {attempts.field: self._terms.count(1)} if attempts and counted else {}

    def _due_in(self, seconds: Any) -> Document:
        due = self._queue.due_time
        return {due.field: self._terms.time(due.field, seconds)} if due else {}

    def _null(self, field: str) -> Any:
        return REMOVE if self._terms.type_of(field) == "json" else None

    def _error(self, field: str, error: str | None) -> Any:
        if error is None:
            return self._null(field) if self._terms.may_be_null(field) else f"${field}"
        column = self._terms.columns.get(field)
        # Text that BSON or SQL cannot hold must not keep a failure from being recorded.
        text = error.replace("\0", "\\0").encode(errors="backslashreplace").decode()
        text = text[: min(_LONGEST_ERROR, (column and column.max_length) or _LONGEST_ERROR)]
        return literal([text] if self._terms.type_of(field) == "array" else text)

    def _forget_remainders(self, fields: Iterable[str]) -> Pipeline:
        """A field's leftover microseconds do not belong to its new value."""
        stale = [name for name in fields if self._terms.type_of(name) in MAY_HAVE_REMAINDER]
        return [{"$unset": [f"{EXACT}.{name}" for name in stale]}] if stale else []


def cheapest(pipeline: Pipeline) -> Pipeline | Document:
    """As plain update operators where they say the same: those cost the server a third less."""
    first, *rest = pipeline
    if "$set" not in first or any("$unset" not in stage for stage in rest):
        return pipeline
    removed = dict.fromkeys((path for stage in rest for path in stage["$unset"]), "")
    update: dict[str, Document] = {"$set": {}, "$currentDate": {}, "$unset": removed}
    for field, value in first["$set"].items():
        if value == REMOVE:
            removed[field] = ""
        elif value == "$$NOW":
            update["$currentDate"][field] = True
        elif value is None or (isinstance(value, str) and not value.startswith("$")):
            update["$set"][field] = value
        else:
            return pipeline
    return {operator: fields for operator, fields in update.items() if fields}


def literal(value: Any) -> Any:
    plain = isinstance(value, str) and not value.startswith("$")
    return value if plain else {"$literal": value}
