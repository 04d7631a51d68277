"""One target collection as raw BSON, so that nothing is decoded or changed on the way."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from bson.raw_bson import RawBSONDocument
from pymongo import errors

from qmigrate.codec.elements import ARRAY, DOCUMENT, ID, split_documents, wrap
from qmigrate.runtime.client import MAJORITY, Database, Document
from qmigrate.transfer.failover import PASSING_CODES, answered, confirmed, is_passing

_IDS_AT_ONCE = 20_000
_READ_AT_ONCE = 20_000


class Target:
    """A `permit` comes from `check_lease`. The server refuses a write that outlives it."""

    def __init__(self, db: Database, name: str) -> None:
        self.db, self.collection = db, db[name]

    def insert(self, documents: list[bytes]) -> list[Document]:
        """The server's write errors. The other documents are on a majority when this returns."""
        if not documents:
            return []
        # insert_many would spend more time on each document than the encoder does.
        command = {"insert": self.collection.name, "documents": list(map(_Raw, documents))}
        reply = self._write(command | {"ordered": False})
        failures: list[Document] = reply.get("writeErrors", [])
        for failure in failures:
            if failure["code"] in PASSING_CODES:
                raise errors.WriteError("the write was interrupted", failure["code"])
        return failures

    def add(self, documents: list[bytes], permit: Document) -> bool:
        """As `insert`, which can carry no permit. False if any was refused; some may be there."""
        if not documents:
            return True
        pipeline = [
            {"$documents": {"$literal": list(map(_Raw, documents))}},
            {"$match": permit},
            {"$merge": {"into": self.collection.name, "whenMatched": "fail"}},
        ]
        try:
            self._write({"aggregate": 1, "pipeline": pipeline, "cursor": {}})
        except (errors.OperationFailure, errors.DocumentTooLarge) as error:
            if is_passing(error):
                raise
            confirmed(getattr(error, "details", None) or {})
            return False
        return True

    def fetch(self, ids: list[bytes]) -> list[bytes]:
        with answered():
            return list(chain.from_iterable(self.scan_ids(ids))) if ids else []

    def scan_ids(self, ids: list[bytes]) -> Iterator[list[bytes]]:
        return self.scan(_with_ids(ids))

    def delete(self, ids: list[bytes], permit: Document) -> None:
        for start in range(0, len(ids), _IDS_AT_ONCE):
            with answered():
                some = _with_ids(ids[start : start + _IDS_AT_ONCE])
                self.collection.delete_many({"$and": [some, permit]})

    def clear(self, permit: Document) -> None:
        self.collection.delete_many(permit)

    def scan(self, query: Any = None, projection: Document | None = None) -> Iterator[list[bytes]]:
        with self.collection.find_raw_batches(
            query, projection, batch_size=_READ_AT_ONCE
        ) as cursor:
            for batch in cursor:
                yield list(split_documents(batch))  # type: ignore[arg-type]

    def count(self) -> int:
        # The estimate is wrong after a crash. The hint spares reading the documents.
        return self.collection.count_documents({}, hint={"_id": 1})

    def is_empty(self) -> bool:
        return self.collection.find_one({}, {"_id": 1}) is None

    def drop_index(self, name: str) -> None:
        try:
            self.collection.drop_index(name)
        except errors.OperationFailure as error:
            if error.code not in (26, 27):  # no such collection or index
                raise

    def drop_validator(self) -> None:
        # Without collMod the validator stays, and the rows that it rejects are refused by name.
        with suppress(errors.OperationFailure):
            self.db.command("collMod", self.collection.name, validator={})

    def _write(self, command: Document) -> Document:
        with answered():
            return confirmed(self.db.command(command | {"writeConcern": MAJORITY.document}))


class _Raw(RawBSONDocument):
    """Skips the checks of the parent's constructor; the driver only asks for `raw`."""

    __slots__ = ("raw",)
    raw: bytes

    def __init__(self, raw: bytes) -> None:
        self.raw = raw


def _with_ids(ids: list[bytes]) -> RawBSONDocument:
    # Each element is renamed from _id to its position.
    items = b"".join(
        [b"%b%d%b" % (each[:1], position, each[4:]) for position, each in enumerate(ids)]
    )
    among = wrap(ARRAY + b"$in\0" + wrap(items))
    return RawBSONDocument(wrap(DOCUMENT + ID + among))
