"""Deleting documents as SQL would. The caller checks the phase."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pymongo.errors import BulkWriteError

from qmigrate.errors import Unsafe
from qmigrate.runtime.cascade import Cascade
from qmigrate.runtime.client import Document
from qmigrate.runtime.intents import DECIDED, Intent, IntentState, intents
from qmigrate.runtime.parents import touch
from qmigrate.runtime.paths import both, by_id
from qmigrate.runtime.refusals import Refused
from qmigrate.runtime.survey import Deleted, survey
from qmigrate.runtime.target import Target

_CHECKS = 20


def delete(
    target: Target, name: str, id: Any, where: Document | None = None, *, dry_run: bool = False
) -> Deleted:
    """Delete one document, if it matches `where`. A repeat finishes an interrupted delete."""
    which = both(by_id([{"_id": id}]), where)
    if not target.links.into(name) and not dry_run:
        counts = Deleted()
        counts.add(name, target.db[name].delete_one(which).deleted_count)
        return counts
    while row := target.db[name].find_one(which, target.links.tracked(name)):
        if dry_run:
            return survey(target, name, [row], count=True)
        if counts := delete_rows(target, name, [row], where):
            return counts
    unfinished = {"collection": name, "rows._id": {"$eq": id}} | DECIDED
    with Cascade(target) as cascade:
        for run in [] if where or dry_run else intents(target.db).distinct("run", unfinished):
            adopt(target, cascade, {"run": run})
        return cascade.counts


def delete_rows(
    target: Target, name: str, rows: Sequence[Document], where: Document | None = None
) -> Deleted:
    """Delete documents that were read with their tracked paths, as one SQL statement would."""
    # Only this process knows `where`, so a sweep may not remove the rows in its place.
    state: IntentState = "removing" if where else "committed"
    with Cascade(target) as cascade:
        if target.links.guarded(name):
            intent = _checked(target, cascade, name, rows, state)
        else:
            intent = cascade.record(name, state, rows)
        cascade.remove(intent, where)
        return cascade.counts


def adopt(target: Target, cascade: Cascade, which: Document) -> int:
    """Take over other runs' intents, newest first, and finish them. Returns how many."""
    # One that this plan cannot place is left to a process with a newer plan.
    which = which | {"collection": {"$in": list(target.plan.collections)}}
    take = [{"$set": {"run": cascade.run, "seen": "$$NOW"}}]
    count = 0
    while record := intents(target.db).find_one_and_update(
        both(which, DECIDED), take, sort=[("_id", -1)]
    ):
        intent = Intent.read(record)
        if intent.state == "committed":
            cascade.remove(intent)
        else:
            cascade.finish(intent)
        count += 1
    return count


def _checked(
    target: Target, cascade: Cascade, name: str, rows: Sequence[Document], state: IntentState
) -> Intent:
    for _ in range(_CHECKS):
        intent = cascade.record(name, "checking", rows)
        # This waits for transactions that hold the rows, whose children cannot yet be seen.
        with suppress(BulkWriteError):  # no transaction can hold a row that fails its validator
            touch(target, name, rows)
        try:
            survey(target, name, rows, count=False)
        except Refused:
            cascade.discard(intent)
            raise
        if cascade.commit(intent, state):
            return intent
    raise Unsafe(f"{name}: nothing was deleted, as new references kept arriving. Try again.")
