"""Jobs that a claim must pass over: paused ones, and those that the server will not write."""

import re
import time
from collections.abc import Hashable
from typing import Any

from pymongo import errors

from qmigrate.errors import QmigrateError
from qmigrate.plan.queue import tested_fields
from qmigrate.runtime.client import Database, Document, translate_error
from qmigrate.runtime.queue.job import identity, log
from qmigrate.runtime.queue.server import TIMED_OUT
from qmigrate.runtime.queue.terms import Terms, all_of

_PAUSE_CACHE_SECONDS = 1
_LOCKED_SECONDS = 10
_REFUSED_SECONDS = 60
_MOST_SET_ASIDE = 10_000


class Obstacles:
    """Kept in this process alone. The jobs are not changed, and are tried again later."""

    def __init__(self, db: Database, terms: Terms) -> None:
        self._db = db
        self._terms = terms
        self._aside: dict[Hashable, tuple[Any, float]] = {}  # the key, and until when
        self._paused: tuple[float, Document] = (0, {})

    def filter(self) -> Document:
        now = time.monotonic()
        keys = []
        for name, (key, until) in self._aside.copy().items():
            if until > now:
                keys.append(key)
            else:
                self._aside.pop(name, None)
        return all_of(self._unpaused(now), {"$nor": [{"_id": {"$in": keys}}]} if keys else {})

    def set_aside(self, key: Any, error: errors.OperationFailure) -> None:
        locked = error.code == TIMED_OUT
        reason = "An open transaction holds it." if locked else str(translate_error(error))
        if len(self._aside) >= _MOST_SET_ASIDE:
            raise QmigrateError(
                f"{_MOST_SET_ASIDE:,} jobs of {self._terms.name} cannot be claimed. {reason} "
                "Check that the queue's `running` assignments fit the collection's rules."
            )
        seconds = _LOCKED_SECONDS if locked else _REFUSED_SECONDS
        self._aside[identity(key)] = (key, time.monotonic() + seconds)
        log.warning(
            "%s: job %r cannot be claimed, and is passed over for %d s. %s",
            self._terms.name, key, seconds, reason,
        )  # fmt: skip

    def duplicates_of(self, key: Any, error: errors.OperationFailure) -> Document:
        """The jobs that a unique rule such as "one running job per key" refuses with this one."""
        details = error.details or {}
        named = re.search(r" index: (.+?) dup key:", details.get("errmsg", ""))
        index = self._terms.collection.indexes.get(named[1]) if named else None
        this_job = {"_id": {"$eq": key}}
        if not index or index.ignore_case or "keyValue" not in details:
            return this_job
        running = self._terms.queue.running
        same_for_all = {*running.set, *running.clear}
        terms = [{field: {"$eq": value}} for field, value in details["keyValue"].items()]
        where = dict(index.where.value) if index.where else {}
        terms += [*where.pop("$and", []), *({name: test} for name, test in where.items())]
        terms = [term for term in terms if not tested_fields(term) <= same_for_all]
        if tested_fields(terms) & set(running.assigned):
            return this_job
        return {"$or": [this_job, all_of(*terms)]}

    def _unpaused(self, now: float) -> Document:
        paused = self._terms.queue.paused
        if paused and now >= self._paused[0]:
            keys = self._db[paused.collection].distinct(paused.key, paused.where.value)
            condition = {paused.field: {"$nin": keys}} if keys else {}
            self._paused = (now + _PAUSE_CACHE_SECONDS, condition)
        return self._paused[1]
