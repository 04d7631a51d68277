"""A queue's times, attempts and groups as aggregation expressions. Every clock is the server's."""

from typing import Any

from qmigrate.errors import UsageError
from qmigrate.plan.model import FIRST_DATE, NUMERIC, Plan
from qmigrate.plan.spelling import did_you_mean
from qmigrate.runtime.client import Document
from qmigrate.runtime.precision import on_server

_NO_LIMIT = 2**31 - 1
_DAY = 86_400


class Terms:
    def __init__(self, plan: Plan, name: str) -> None:
        if name not in plan.queues:
            remedy = did_you_mean(name, plan.queues) or (
                f" It has: {', '.join(plan.queues)}."
                if plan.queues
                else " Describe one under [queues], or run `qmigrate plan --claim-sql FILE`."
            )
            raise UsageError(f"The plan has no queue {name!r}.{remedy}")
        self.name = name
        self.queue = plan.queues[name]
        self.collection = plan.collections[self.queue.collection]
        self.columns = self.collection.fields()

    def type_of(self, field: str) -> str | None:
        return self.columns[field].stored_type if field in self.columns else None

    def may_be_null(self, field: str) -> bool:
        return field != "_id" and not (field in self.columns and self.columns[field].required)

    def is_epoch(self, field: str) -> bool:
        return self.type_of(field) in NUMERIC

    def in_milliseconds(self, field: str) -> bool:
        return self.queue.epoch == "milliseconds" or self.columns[field].as_ == "milliseconds"

    def time(self, field: str, seconds: Any = 0) -> Any:
        """Now plus `seconds` (a number or an expression), as this field stores a time."""
        return on_server(self.columns.get(field), self._exact_time(field, seconds))

    def _exact_time(self, field: str, seconds: Any) -> Any:
        moment = in_seconds(seconds)
        if not self.is_epoch(field):
            return moment
        number: Document = {"$toLong": moment}
        if not self.in_milliseconds(field):
            number = {"$divide": [number, 1000]}
        kind = self.type_of(field) or ""
        return {f"$to{kind.title()}": number}

    def has_passed(self, field: str, seconds_ago: Any = 0) -> Document:
        """A filter. $expr alone would also match NULL, and the bare field keeps it indexable."""
        guard = {"$type": "number"} if self.is_epoch(field) else {"$gte": FIRST_DATE}
        ago = {"$multiply": [seconds_ago, -1]} if seconds_ago else 0
        return {field: guard, "$expr": {"$lte": [f"${field}", self._exact_time(field, ago)]}}

    def duration(self, seconds: float | str) -> Any:
        """A constant, or a field that holds seconds or an interval."""
        if not isinstance(seconds, str):
            return seconds
        if self.type_of(seconds) != "object":
            converted = seconds in self.columns and self.columns[seconds].as_ == "milliseconds"
            return {"$divide": [f"${seconds}", 1000 if converted else 1]}
        parts = {"months": 30 * _DAY, "days": _DAY, "microseconds": 1e-6}
        return {"$add": [{"$multiply": [f"${seconds}.{part}", by]} for part, by in parts.items()]}

    def count(self, change: int = 0) -> Document:
        """The attempts field, plus `change`."""
        assert self.queue.attempts
        stored: Document = {"$ifNull": [f"${self.queue.attempts.field}", 0]}
        return {"$add": [stored, change]} if change else stored

    def was_claimed(self) -> Document:
        return is_set(self.queue.running.now[0])

    def attempt(self, *, running: bool) -> Any:
        """From 1: the number of a running job's attempt, or of a ready job's next."""
        if not self.queue.attempts:
            return 1
        counts, counted = self.queue.attempts.counts, _number(self.queue.attempts.field, 0)
        if counts == "retries" and not running:
            return {"$add": [counted, {"$cond": [self.was_claimed(), 2, 1]}]}
        return counted if counts == "claims" and running else {"$add": [counted, 1]}

    def is_last_attempt(self, *, running: bool, spare: int = 0) -> Any:
        """Whether an expired lease would fail the job, now or within `spare` more attempts."""
        attempts = self.queue.attempts
        if not attempts or not self.queue.failed:
            return False
        limit = attempts.limit
        stated = _number(limit, _NO_LIMIT) if isinstance(limit, str) else limit
        allowed = {"$add": [stated, int(attempts.counts == "retries") - spare]}
        return {"$gte": [self.attempt(running=running), allowed]}

    def backoff(self) -> Any:
        backoff = self.queue.backoff
        if backoff.compute:
            return {"$ifNull": [backoff.compute.value, 0]}
        exponent = {"$min": [{"$subtract": [self.attempt(running=True), 1]}, 100]}
        grown = {"$multiply": [backoff.seconds, {"$pow": [float(backoff.factor), exponent]}]}
        return {"$min": [grown, backoff.max_seconds]}

    def is_grouped(self) -> Any:
        group = self.queue.group
        if not group:
            return False
        tests = [] if group.null_is_key else [is_set(field) for field in group.fields]
        return {"$and": [*tests, *([group.when.value] if group.when else [])]}

    def group_key(self) -> list[Document]:
        assert self.queue.group
        return [{"$ifNull": [f"${field}", None]} for field in self.queue.group.fields]


def in_seconds(seconds: Any) -> Any:
    if isinstance(seconds, int | float):
        return {"$add": ["$$NOW", round(seconds * 1000)]} if seconds else "$$NOW"
    return {"$add": ["$$NOW", {"$multiply": [seconds, 1000]}]}


def is_set(field: str) -> Document:
    return {"$gt": [f"${field}", None]}


def _number(field: str, otherwise: int) -> Document:
    """One job with a value of the wrong type must not break a query over many."""
    return {"$cond": [{"$isNumber": f"${field}"}, f"${field}", otherwise]}


def all_of(*filters: Document) -> Document:
    """Flat where the names allow it, which is quicker to parse and to read."""
    merged: Document = {}
    for part in filters:
        for name, test in part.items():
            if name == "$and":
                merged[name] = [*merged.get(name, []), *test]
            elif name in merged:
                merged["$and"] = [*merged.get("$and", []), {name: test}]
            else:
                merged[name] = test
    return merged
