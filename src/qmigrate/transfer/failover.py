"""Riding out MongoDB's elections, and giving up on a server that does not answer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import pymongo
from pymongo import errors
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_exponential

from qmigrate.errors import Unreachable
from qmigrate.runtime.client import FAILOVER_CODES, Document, mongo_errors

ANSWER_SECONDS = 60  # for one batch, or for a majority to hold a write
RETRY_SECONDS = 30

_CURSOR_LOST = {43, 175, 237}
_LATE = {50, 64, 241}  # for its time limit, for a majority, or for its permit
PASSING_CODES = FAILOVER_CODES | _CURSOR_LOST | _LATE


def is_passing(error: BaseException) -> bool:
    if isinstance(error, errors.OperationFailure):
        return error.code in PASSING_CODES
    return isinstance(error, errors.AutoReconnect)


def through_failover() -> Retrying:
    """For work that is safe to repeat."""
    return Retrying(
        retry=retry_if_exception(is_passing),
        stop=stop_after_delay(RETRY_SECONDS),
        wait=wait_exponential(0.05, max=1),
        reraise=True,
    )


def answered() -> AbstractContextManager[None]:
    """For work of bounded size. The driver notices a silent server, but not a silent connection."""
    return pymongo.timeout(ANSWER_SECONDS)


def confirmed(reply: Document) -> Document:
    """`Database.command` does not raise when no majority holds the write."""
    if failure := reply.get("writeConcernError"):
        raise errors.WriteConcernError("not on a majority", failure["code"], failure)
    return reply


@contextmanager
def target_errors() -> Iterator[None]:
    """As `mongo_errors`, but what a rerun mends says so."""
    with mongo_errors():
        try:
            yield
        except errors.OperationFailure as error:
            if not is_passing(error):
                raise
            raise Unreachable(
                "MongoDB changed its primary, or was too slow to take a write to a majority "
                f"(code {error.code}). Check its members, and run the command again."
            ) from None
