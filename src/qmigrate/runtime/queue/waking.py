"""Waking an idle worker when a job may have become claimable."""

import threading
from collections.abc import Callable

from pymongo import errors
from pymongo.collection import Collection

from qmigrate.plan.model import LEASE
from qmigrate.plan.queue import Queue, tested_fields
from qmigrate.runtime.client import Document
from qmigrate.runtime.queue.job import log

_AWAIT_MS = 250
_RETRY_SECONDS = 1
_UNAVAILABLE = {13, 115, 40573}  # not allowed, not supported, or a standalone server
_UPDATED = "updateDescription.updatedFields"


class Watcher:
    """A change stream that is open only while wanted: each one makes the server read every write.

    It is a hint and no more. Whatever it misses, the worker's poll finds.
    """

    def __init__(
        self, collection: Collection[Document], queue: Queue, wake: Callable[[], None]
    ) -> None:
        self.wanted = threading.Event()
        self._collection = collection
        self._pipeline = [{"$match": _wakes(queue)}, {"$project": {"_id": 1}}]
        self._wake = wake
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="qmigrate-watcher", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self.wanted.set()
        self._thread.join(2 * _AWAIT_MS / 1000)

    def _run(self) -> None:
        while self.wanted.wait() and not self._closed.is_set():
            try:
                self._watch()
            except errors.PyMongoError as error:
                if getattr(error, "code", None) in _UNAVAILABLE:
                    log.info(
                        "This server gives no change stream, so new jobs are found by polling."
                    )
                    return
                self._closed.wait(_RETRY_SECONDS)

    def _watch(self) -> None:
        with self._collection.watch(self._pipeline, max_await_time_ms=_AWAIT_MS) as stream:
            self._wake()  # a job may have come between the last claim and the stream's start
            while stream.alive and self.wanted.is_set() and not self._closed.is_set():
                if stream.try_next():
                    self._wake()


def _wakes(queue: Queue) -> Document:
    """New jobs, jobs that return to ready or are rescheduled, and groups that fall free."""
    changes: list[Document] = [{"operationType": {"$in": ["insert", "replace", "invalidate"]}}]
    tested = tested_fields(queue.ready.filter)
    for state in filter(None, (queue.ready, queue.retry)):
        returned: Document = state.set | {field: {"$type": "null"} for field in state.clear}
        changes += [{f"{_UPDATED}.{name}": returned[name] for name in tested & returned.keys()}]
    if queue.group or len(changes) == 1:  # or none of the user's fields shows a return
        changes += [{"updateDescription.removedFields": LEASE}, {"operationType": "delete"}]
    if (due := queue.due_time) and due.field not in queue.running.assigned:
        changes.append({f"{_UPDATED}.{due.field}": {"$exists": True}})
    return {"$or": changes}
