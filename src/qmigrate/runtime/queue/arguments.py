"""Checking a caller's arguments, and putting them in the queue's terms."""

import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

from qmigrate.errors import UsageError
from qmigrate.plan.queue import CENTURY
from qmigrate.plan.spelling import did_you_mean
from qmigrate.runtime.client import Document
from qmigrate.runtime.fields import Fields
from qmigrate.runtime.precision import cut
from qmigrate.runtime.queue.terms import Terms

# A value of the first route field, several of them, or either for each field by name.
Route: TypeAlias = Mapping[str, Any] | Iterable[Any] | str | int | None


class Arguments:
    def __init__(self, terms: Terms, fields: Fields) -> None:
        self._terms = terms
        self._queue = terms.queue
        self._fields = fields
        due = self._queue.due_time
        stamped = [*self._queue.ready.now, *([due.field] if due and not due.null_is_due else [])]
        self._stamped = [
            field
            for field in stamped
            if field not in terms.columns or not terms.columns[field].default
        ]

    def key(self, key: Any) -> Any:
        return self._fields.id_of(key)

    def new_jobs(
        self, jobs: Iterable[Mapping[str, Any]], delay: float | timedelta | None
    ) -> Iterable[Mapping[str, Any]]:
        """Each job with what makes it ready, unless it brings its own."""
        now = datetime.now(UTC)
        ready: Document = {
            field: self._time(field, cut(self._terms.columns.get(field), now))
            for field in self._stamped
        }
        ready |= self._queue.ready.set
        later: Document = {}
        if (seconds := self.delay(delay)) is not None:
            assert self._queue.due_time
            field = self._queue.due_time.field
            later[field] = self._time(field, now + timedelta(seconds=seconds))
        try:
            return [{**ready, **job, **later} for job in jobs]
        except TypeError:
            raise UsageError(
                "A job is a dict of its fields; enqueue_many takes a list of them."
            ) from None

    def delay(self, delay: float | timedelta | None) -> float | None:
        if delay is None:
            return None
        seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
        if not self._queue.due:
            if seconds == 0:
                return None
            raise UsageError(f"To delay a job, the plan needs queues.{self._terms.name}.due.")
        return checked_seconds("A delay", seconds)

    def route(self, route: Route) -> dict[str, list[Any]]:
        if route is None:
            return {}
        allowed = self._queue.route
        if not allowed:
            raise UsageError(f"To choose jobs by route, set queues.{self._terms.name}.route.")
        chosen = route if isinstance(route, Mapping) else {allowed[0]: route}
        routes = {}
        for field, given in chosen.items():
            if field not in allowed:
                raise UsageError(
                    f"{field!r} is not a route of {self._terms.name}, which has: "
                    f"{', '.join(allowed)}.{did_you_mean(field, allowed)}"
                )
            values = given if isinstance(given, list | tuple | set | frozenset) else [given]
            routes[field] = [self._fields.convert(field, value) for value in values]
        return routes

    def route_from_text(self, texts: list[str] | None) -> Route:
        """From the command line: VALUE, or FIELD=VALUE."""
        if not texts:
            return None
        routes: dict[str, list[Any]] = {}
        for text in texts:
            field, named, value = text.partition("=")
            if not named:
                field, value = next(iter(self._queue.route), ""), text
            number = self._terms.type_of(field) in ("int", "long") and re.fullmatch(r"-?\d+", value)
            routes.setdefault(field, []).append(int(value) if number else value)
        return routes

    def results(self, fields: Mapping[str, Any]) -> Document:
        """What `complete` may store. References and copies are for `store.update` to keep."""
        collection = self._terms.collection
        guarded = {"_id", *self._queue.done.set}
        guarded.update(map(collection.field_of, collection.key))
        guarded.update(name for link in collection.references.values() for name in link.fields)
        for field in map(self._fields.resolve, fields):
            if field in guarded:
                raise UsageError(f"`complete` cannot set {field!r}. Use store.update for it.")
        return self._fields.assignments(fields)

    def _time(self, field: str, moment: datetime) -> datetime | float:
        if not self._terms.is_epoch(field):
            return moment
        number = moment.timestamp() * (1000 if self._terms.in_milliseconds(field) else 1)
        return int(number) if self._terms.type_of(field) in ("int", "long") else number


def checked_seconds(what: str, seconds: float, least: float = 0) -> float:
    if not isinstance(seconds, int | float) or not least <= seconds <= CENTURY:
        raise UsageError(f"{what} must be a number of seconds, from {least} to a century.")
    return seconds


def checked_count(what: str, count: int, least: int, most: int) -> int:
    if not isinstance(count, int) or not least <= count <= most:
        raise UsageError(f"The {what} must be a whole number from {least} to {most:,}.")
    return count
