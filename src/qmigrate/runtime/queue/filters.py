"""Which jobs are in which state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from qmigrate.plan.model import LEASE
from qmigrate.plan.queue_indexes import HAS_LEASE
from qmigrate.runtime.client import Document
from qmigrate.runtime.queue.terms import Terms, all_of

NO_LEASE = {LEASE: {"$exists": False}}


class Filters:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        queue = terms.queue
        due = queue.due_time
        self.due: Document = {}
        if due:
            self.due = terms.has_passed(due.field)
            if due.null_is_due:
                del self.due[due.field]  # $expr alone counts NULL as earlier than any time

        # A job that someone sets back to ready keeps its owner until the lease is reaped.
        self.waiting = all_of(queue.ready.filter, NO_LEASE)  # due or not
        self.leased = all_of(HAS_LEASE, {f"{LEASE}.queue": terms.name})
        self.expired = all_of(self.leased, terms.has_passed(f"{LEASE}.deadline"))
        # Running for another program, or copied from SQL while running. None: cannot be told.
        self.unleased = all_of(queue.running.filter, NO_LEASE) if queue.running.filter else None
        self.running = {"$or": [self.leased, self.unleased]} if self.unleased else self.leased

    def claimable(self, route: Mapping[str, Sequence[Any]] | None = None) -> Document:
        """Before groups and pauses have had their say."""
        routes = {field: {"$in": list(values)} for field, values in (route or {}).items()}
        return all_of(self.waiting, self.due, routes)

    def held(self, token: str, ids: Sequence[Any] | None = None) -> Document:
        """The guard of every step after a claim. Without ids: all that the token holds."""
        jobs = HAS_LEASE if ids is None else among(ids)
        return all_of(jobs, {f"{LEASE}.token": token}, self._terms.queue.running.filter)

    def reapable(self) -> list[Document]:
        """Running jobs whose lease has ended, or whose time-out has."""
        queue = self._terms.queue
        filters = [all_of(self.expired, queue.running.filter)]
        if timeout := queue.timeout:
            late = self._terms.has_passed(timeout.field, self._terms.duration(timeout.seconds))
            filters.append(
                all_of(queue.running.filter, {} if timeout.leased_too else NO_LEASE, late)
            )
        return filters

    def last_attempt(self, *, running: bool, spare: int = 0) -> Document:
        return {"$expr": self._terms.is_last_attempt(running=running, spare=spare)}

    def spare_attempts(self, *, running: bool) -> Document:
        last = self._terms.is_last_attempt(running=running)
        return {"$expr": {"$not": [last]}} if last else {}

    def ungrouped(self) -> Document:
        grouped = self._terms.is_grouped()
        return {"$expr": {"$not": [grouped]}} if grouped else {}

    def in_group(self, key: Sequence[Any]) -> Document:
        group = self._terms.queue.group
        assert group
        fields = {field: {"$eq": value} for field, value in zip(group.fields, key, strict=True)}
        return all_of(fields, {"$expr": group.when.value} if group.when else {})

    def outside_groups(self, keys: Iterable[Sequence[Any]]) -> Document:
        group = self._terms.queue.group
        keys = list(keys)
        if not group or not keys:
            return {}
        if len(group.fields) == 1 and not group.when:
            return {group.fields[0]: {"$nin": [key[0] for key in keys]}}
        return {"$nor": [self.in_group(key) for key in keys]}


def among(ids: Sequence[Any]) -> Document:
    return {"_id": {"$eq": ids[0]} if len(ids) == 1 else {"$in": list(ids)}}
