"""One target collection as raw BSON, so that nothing is decoded or changed on the way."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

from bson.raw_bson import RawBSONDocument
from pymongo import errors
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from qmigrate.codec.elements import ARRAY, DOCUMENT, ID, split_documents, wrap
from qmigrate.runtime.client import MAJORITY, Database, Document

_IDS_AT_ONCE = 20_000
_READ_AT_ONCE = 20_000
# The primary stepped down, is shutting down, or cannot be reached by a router.
_FAILOVER_CODES = {6, 7, 89, 91, 133, 189, 262, 9001, 10107, 11600, 11602, 13435, 13436}
_CURSOR_LOST_CODES = {43, 175, 237}


def is_passing(error: BaseException) -> bool:
    if isinstance(error, errors.OperationFailure):
        return error.code in _FAILOVER_CODES | _CURSOR_LOST_CODES
    return isinstance(error, errors.AutoReconnect)


def through_failover() -> Retrying:
    """For work that is safe to repeat."""
    return Retrying(
        retry=retry_if_exception(is_passing),
        stop=stop_after_delay(25),
        wait=wait_exponential(0.05, max=1),
        reraise=True,
    )


class Target:
    def __init__(self, db: Database, name: str) -> None:
        self.db, self.collection = db, db[name]

    def insert(self, documents: list[bytes]) -> list[Document]:
        """The server's write errors. The other documents are on a majority when this returns."""
        if not documents:
            return []
        # insert_many would spend more time on each document than the encoder does.
        reply = self.db.command(
            {
                "insert": self.collection.name,
                "documents": list(map(_Raw, documents)),
                "ordered": False,
                "writeConcern": MAJORITY.document,
            }
        )
        if failure := reply.get("writeConcernError"):
            raise errors.WriteConcernError("not on a majority", failure["code"], failure)
        failures: list[Document] = reply.get("writeErrors", [])
        for failure in failures:
            if failure["code"] in _FAILOVER_CODES:
                raise errors.WriteError("the primary changed", failure["code"])
        return failures

    def fetch(self, ids: list[bytes]) -> list[bytes]:
        return list(chain.from_iterable(self.scan(_with_ids(ids)))) if ids else []

    def delete(self, ids: list[bytes]) -> None:
        for start in range(0, len(ids), _IDS_AT_ONCE):
            self.collection.delete_many(_with_ids(ids[start : start + _IDS_AT_ONCE]))

    def scan(self, query: Any = None, projection: Document | None = None) -> Iterator[list[bytes]]:
        with self.collection.find_raw_batches(
            query, projection, batch_size=_READ_AT_ONCE
        ) as cursor:
            for batch in cursor:
                yield list(split_documents(batch))  # type: ignore[arg-type]

    def count(self) -> int:
        # The estimate is wrong after a crash.
        return self.collection.count_documents({})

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
