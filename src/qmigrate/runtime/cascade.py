"""Carrying a delete or a change down to the children, without a transaction.

Each step records an intent, writes its own documents, makes their children follow, and drops the
intent. What is left to do is always read from the data, so any process can finish any step.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Self, TypeAlias

from bson import ObjectId
from pymongo import WriteConcern, errors
from tenacity import Retrying, retry_if_exception, stop_after_attempt

from qmigrate.errors import QmigrateError
from qmigrate.runtime.client import Document
from qmigrate.runtime.intents import HEARTBEAT, IDLE_SECONDS, Intent, IntentState, intents
from qmigrate.runtime.links import BLOCKING, Link
from qmigrate.runtime.owners import spread_owner
from qmigrate.runtime.paths import Values, assignment_stages, both, by_id, identity, pick
from qmigrate.runtime.rewrites import assignments_for
from qmigrate.runtime.steps import not_yet, unchanged
from qmigrate.runtime.survey import Deleted
from qmigrate.runtime.target import Target

_Step: TypeAlias = tuple[Intent, bool]  # and whether all of its rows are known to be gone
_ATTEMPTS = 5


class _Overtaken(QmigrateError):
    """This process stalled, so a sweep may have finished its work and freed the keys."""


class Cascade:
    """One run. Inside `with`, a heartbeat tells sweeps that its intents are in hand."""

    def __init__(self, target: Target) -> None:
        self.counts = Deleted()
        self.run = ObjectId()
        self._target = target
        self._intents = intents(target.db)
        self._open: list[Intent] = []
        # Steps whose SET NULL or SET DEFAULT the server refused, for a child that another branch
        # of the cascade has yet to remove. They run again last.
        self._postponed: dict[ObjectId, Intent] = {}
        self._last_chance = False
        self._ended = threading.Event()
        self._beaten = time.monotonic()
        self._stalled = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, daemon=True).start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            postponed, self._postponed, self._last_chance = self._postponed, {}, True
            for intent in () if failure else postponed.values():
                self.finish(intent)
        finally:
            self._ended.set()

    def record(self, name: str, state: IntentState, rows: Sequence[Document]) -> Intent:
        intent = Intent(name, state, rows)
        self._save(intent)
        return intent

    def commit(self, intent: Intent, state: IntentState) -> bool:
        """False if a writer or a sweep discarded the check meanwhile."""
        intent.state = state
        checking = {"_id": intent.id, "state": "checking"}
        return bool(self._intents.update_one(checking, {"$set": {"state": state}}).matched_count)

    def discard(self, intent: Intent) -> None:
        self._intents.delete_one({"_id": intent.id})

    def remove(self, intent: Intent, where: Document | None = None) -> None:
        """Remove the intent's rows, those that match `where`, and all that depends on them."""
        self.finish(intent, all_gone=self._delete(intent, where))

    def finish(self, intent: Intent, *, all_gone: bool = False) -> None:
        """Make the children follow whatever became of the intent's rows."""
        self._open = [intent]
        for attempt in Retrying(
            retry=retry_if_exception(_is_passing), stop=stop_after_attempt(_ATTEMPTS), reraise=True
        ):
            with attempt:
                if attempt.retry_state.attempt_number > 1:
                    for unfinished in self._open:
                        self._save(unfinished)
                    self._beaten, self._stalled, all_gone = time.monotonic(), False, False
                self._drain(all_gone)

    def _drain(self, all_gone: bool) -> None:
        # Not recursion: a chain of documents can be any length.
        stack = [self._follow(intent, all_gone) for intent in self._open]
        while stack:
            if step := next(stack[-1], None):
                stack.append(self._follow(*step))
            else:
                if self._open[-1].id not in self._postponed:
                    self.discard(self._open[-1])
                self._open.pop()
                stack.pop()

    def _follow(self, intent: Intent, all_gone: bool) -> Iterator[_Step]:
        name, links = intent.collection, self._target.links
        gone, changed = intent.rows, []
        if not all_gone:
            batches = self._target.batches(name, by_id(intent.rows))
            now = {identity(row["_id"]): row for batch in batches for row in batch}
            pairs = [(row, now.get(identity(row["_id"]))) for row in intent.rows]
            gone = [before for before, after in pairs if not after]
            changed = [(before, after) for before, after in pairs if after]
        for link in sorted(links.into(name), key=lambda link: not link.cascades):
            keys = link.keys(gone)
            if keys and link.cascades:
                yield from self._act(link, keys, None)
            elif keys and link.rule.on_delete not in BLOCKING:
                yield from self._act(link, keys, self._assignments(link, None), clears=True)
            for before, after in changed:
                if link.moved(before, after) and link.rule.on_update not in BLOCKING:
                    yield from self._act(link, link.keys([before]), self._assignments(link, after))
        if intent.state == "changing":
            self._mend_owners(name, changed)

    def _act(
        self, link: Link, keys: list[Values], values: Document | None, *, clears: bool = False
    ) -> Iterator[_Step]:
        """Give the values to every child, or with None remove every child."""
        links, children = self._target.links, self._target.db[link.child]
        spreads = links.spreads(link.child, values) if values else links.into(link.child)
        step, where = self._open[-1], not_yet(link, keys, values)
        # A scan can miss a document that an update moves within the index, so look again.
        while children.find_one(where, ["_id"], collation=link.collation):
            if not spreads:
                if self._write(link.child, where, values, link.collation, clears=clears) is None:
                    self._postponed[step.id] = step
                    return
                continue
            for rows in self._target.batches(link.child, where, link.collation):
                intent = Intent(link.child, "changing" if values else "removing", rows)
                self._open.append(intent)
                self._save(intent)
                unmoved = both(
                    unchanged(links, link.child, rows), link.children(link.targets(rows))
                )
                written = self._write(link.child, unmoved, values, None, clears=clears)
                yield intent, not values and written == len(rows)
                if written is None:
                    self._postponed[step.id] = step
                    return

    def _write(
        self,
        name: str,
        where: Document,
        values: Document | None,
        collation: Document | None,
        *,
        clears: bool = False,
    ) -> int | None:
        """How many were written; None if the server refused one, which may yet be removed."""
        if self._stalled or time.monotonic() - self._beaten > IDLE_SECONDS:
            raise _Overtaken("A delete kept stalling. `qmigrate sweep` finishes it.")
        collection = self._target.db[name]
        if values is None:
            count = collection.delete_many(where, collation=collation).deleted_count
            self.counts.add(name, count)
        else:
            stages = assignment_stages(values)
            try:
                count = collection.update_many(where, stages, collation=collation).modified_count
            except errors.WriteError:
                if self._last_chance:
                    raise
                return None
            self.counts.add(name, count * clears, cleared=True)
        return count

    def _delete(self, intent: Intent, where: Document | None) -> bool:
        collection = self._target.db[intent.collection]
        which = both(unchanged(self._target.links, intent.collection, intent.rows), where)
        # The driver retries delete_one after a failover, but not delete_many.
        delete = collection.delete_one if len(intent.rows) == 1 else collection.delete_many
        count = delete(which).deleted_count
        self.counts.add(intent.collection, count)
        intent.state = "removing"  # if it is saved again, it must not take a reused key
        return count == len(intent.rows)

    def _mend_owners(self, name: str, changed: list[tuple[Document, Document]]) -> None:
        for copy in self._target.links.copies:
            for level, (own, paths) in enumerate(copy.levels()):
                if own == name:
                    rows = [new for old, new in changed if pick(old, paths) != pick(new, paths)]
                    spread_owner(self._target, copy, level, rows)

    def _assignments(self, link: Link, updated: Document | None) -> Document:
        return assignments_for(self._target.fields(link.child), link, updated)

    def _save(self, intent: Intent) -> None:
        self._intents.update_one({"_id": intent.id}, intent.stages(self.run), upsert=True)

    def _beat(self) -> None:
        # A large delete makes secondaries lag, and a heartbeat must not wait for them.
        unreplicated = self._intents.with_options(write_concern=WriteConcern(w=1))
        while not self._ended.wait(IDLE_SECONDS / 6):
            sent = time.monotonic()
            with suppress(errors.PyMongoError):
                unreplicated.update_many({"run": self.run}, [HEARTBEAT])
                self._stalled |= time.monotonic() - self._beaten > IDLE_SECONDS
                self._beaten = sent


def _is_passing(error: BaseException) -> bool:
    passing = isinstance(error, _Overtaken | errors.AutoReconnect | errors.CursorNotFound)
    return passing and not isinstance(error, errors.ServerSelectionTimeoutError)
