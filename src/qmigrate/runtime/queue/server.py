"""Sending a queue's commands, and telling a job's own fault from the server's."""

from collections.abc import Callable
from typing import Any

from pymongo import errors
from pymongo.client_session import ClientSession

from qmigrate.errors import QmigrateError
from qmigrate.runtime.client import CODEC, Database, Document, translate_error
from qmigrate.runtime.refusals import Refused

DUPLICATE = 11000
INVALID = 121
TIMED_OUT = 50
# A unique index, the validator, the size limit, or a value of the wrong type in an expression.
_ABOUT_THE_JOB = {
    DUPLICATE, INVALID, 2, 14, 15, 28, 171, 241, 388, 10334, 16554, 16555, 16556, 16609, 16612,
    17419, 17420, 28762, 28763, 40390, 7157723,
}  # fmt: skip
_UNPARSABLE = {9, 168, 16020, 17276, 31325}

# Deletes one job, if it still matches the filter, along with what refers to it.
Cascade = Callable[[Any, Document, ClientSession | None], bool]


class Server:
    """One-job writes go through the driver's own methods, which alone are retried exactly once."""

    def __init__(self, db: Database, collection: str, cascade: Cascade | None = None) -> None:
        self._db = db
        self._cascade = cascade
        self.collection = db[collection]

    def take(self, command: Document) -> Document | None:
        return self.collection.find_one_and_update(
            command["query"],
            command["update"],
            sort=command.get("sort"),
            hint=command.get("hint"),
            return_document=command["new"],
            maxTimeMS=command["maxTimeMS"],
        )

    def read(self, command: Document) -> list[Document]:
        hint: dict[str, Any] = {"hint": command["hint"]} if "hint" in command else {}
        return self.collection.aggregate(command["pipeline"], **command["cursor"], **hint).to_list()

    def write(self, command: Document | None, session: ClientSession | None = None) -> int:
        """How many jobs matched."""
        if command is None:
            return 0
        if "deletes" in command:
            (removal,) = command["deletes"]
            if self._cascade:
                jobs = self.collection.find(removal["q"], {"_id": 1}, session=session).to_list()
                return sum(self._cascade(job["_id"], removal["q"], session) for job in jobs)
            delete = self.collection.delete_one if removal["limit"] else self.collection.delete_many
            return delete(removal["q"], hint=removal.get("hint"), session=session).deleted_count
        if "maxTimeMS" in command:  # update_many cannot be given a limit
            return _matched(self._db.command(command, codec_options=CODEC))
        (change,) = command["updates"]
        update = self.collection.update_many if change["multi"] else self.collection.update_one
        result = update(change["q"], change["u"], hint=change.get("hint"), session=session)
        return result.matched_count


def is_refusal(error: BaseException) -> bool:
    """The server would not write some job. What it wrote before that one is durable."""
    return isinstance(error, Refused) or (
        isinstance(error, errors.OperationFailure)
        and not isinstance(error, errors.WriteConcernError)
        and error.code in _ABOUT_THE_JOB
    )


def is_malformed(error: BaseException) -> bool:
    """The command itself is at fault, as with a mistake in the plan: trying again cannot help."""
    return is_refusal(error) or getattr(error, "code", None) in _UNPARSABLE


def translated(error: QmigrateError | errors.PyMongoError) -> QmigrateError:
    return error if isinstance(error, QmigrateError) else translate_error(error)


def _matched(reply: Document) -> int:
    # First, since nothing may be read back from a write that a failover could undo.
    if failure := reply.get("writeConcernError"):
        raise errors.WriteConcernError("", failure["code"], failure)
    for failure in reply.get("writeErrors", ()):
        raise errors.WriteError("", failure["code"], failure)
    return int(reply["n"])
