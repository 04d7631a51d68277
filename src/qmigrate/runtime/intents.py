"""Intents: the durable record of a delete or change whose consequences are not yet written.

A deleter records its intent and then looks for children. A writer writes and then looks at the
intents and at its parent. So whatever the timing, at least one of the two sees the other.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bson import ObjectId
from pymongo.collection import Collection

from qmigrate.errors import Unsafe
from qmigrate.plan.model import RESERVED_PREFIX
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.links import Link
from qmigrate.runtime.parents import Parents
from qmigrate.runtime.paths import assignment_stages, identity
from qmigrate.runtime.phase import RECORD_VERSION
from qmigrate.runtime.target import Target

INTENTS = f"{RESERVED_PREFIX}_intents"  # {version, run, state, collection, rows, seen}
IDLE_SECONDS = 3  # without a heartbeat for this long, an intent is anyone's to finish

# checking: nothing is decided. committed: the rows must go. removing, changing: they may have
# gone or changed, and their children must follow whatever happened.
IntentState = Literal["checking", "committed", "removing", "changing"]


@dataclass
class Intent:
    collection: str
    state: IntentState
    rows: Sequence[Document]  # as they were before
    id: ObjectId = field(default_factory=ObjectId)

    @classmethod
    def read(cls, record: Document) -> "Intent":
        if record["version"] > RECORD_VERSION:
            raise Unsafe(f"A newer qmigrate wrote {INTENTS}. Upgrade qmigrate.")
        return cls(record["collection"], record["state"], record["rows"], record["_id"])

    def stages(self, run: object) -> list[Document]:
        """The update that records it."""
        record = {"version": RECORD_VERSION, "run": run, "state": self.state}
        record |= {"collection": self.collection, "rows": self.rows}
        return [*assignment_stages(record), HEARTBEAT]


HEARTBEAT: Document = {"$set": {"seen": "$$NOW"}}
DECIDED: Document = {"state": {"$ne": "checking"}}


def intents(db: Database) -> Collection[Document]:
    return db[INTENTS]


def idle_for(seconds: float) -> Document:
    return {"$expr": {"$lte": ["$seen", {"$subtract": ["$$NOW", int(seconds * 1000)]}]}}


def pending(db: Database) -> int:
    """How many steps of deletes and updates are unfinished."""
    return intents(db).count_documents(DECIDED)


class Underway:
    """The intents that could matter to a write in one collection. Usually there are none."""

    def __init__(self, target: Target, name: str) -> None:
        self._target = target
        self._name = name
        where = {"collection": {"$in": list(target.links.above(name))}}
        self._intents = [Intent.read(record) for record in intents(target.db).find(where)]
        self._doomed: set[Hashable] = set()
        self._checks: dict[Hashable, list[ObjectId]] = {}
        for intent in self._intents:
            for row in intent.rows:
                key = (intent.collection, identity(row["_id"]))
                if intent.state == "checking":
                    self._checks.setdefault(key, []).append(intent.id)
                elif intent.state != "changing":
                    self._doomed.add(key)

    def __bool__(self) -> bool:
        return bool(self._intents)

    def holding(self, documents: Iterable[Document], links: Sequence[Link]) -> list[Document]:
        """Those that take a value to which another document's children may still refer."""
        rows = [
            row
            for intent in self._intents
            if intent.collection == self._name and intent.state != "checking"
            for row in intent.rows
        ]
        held = {link: {link.folded(key) for key in link.keys(rows)} for link in links if rows}
        return [
            document
            for document in documents
            if any(link.folded(key) in held[link] for link in held for key in link.keys([document]))
        ]

    def dooms(self, parents: Parents, link: Link, child: Document) -> bool:
        """Whether a delete that is already decided takes the child's parent."""
        return bool(self._doomed) and any(
            row is None or (name, identity(row["_id"])) in self._doomed
            for name, row in parents.ancestry(link, child)
        )

    def upset_checks(self, parents: Parents, edges: Iterable[tuple[Link, Document]]) -> bool:
        """Make each delete that may have missed these children check again.

        False if one had moved on meanwhile, and the caller must look again.
        """
        if not self._checks:
            return True
        upset = {
            check
            for link, child in edges
            for name, row in parents.ancestry(link, child)
            if row
            for check in self._checks.get((name, identity(row["_id"])), ())
        }
        where = {"_id": {"$in": list(upset)}, "state": "checking"}
        return not upset or intents(self._target.db).delete_many(where).deleted_count == len(upset)
