"""A claimed job."""

import logging
import time
import traceback
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import bson

from qmigrate.errors import QmigrateError
from qmigrate.runtime.client import CODEC, Document

if TYPE_CHECKING:
    from qmigrate.runtime.queue.queue import Queue

log = logging.getLogger("qmigrate.queue")


class LeaseLost(QmigrateError):
    """The job is no longer this worker's. Nothing was written to it."""


@dataclass(eq=False, slots=True, repr=False)
class Job:
    id: Any
    document: Document  # as the claim left it
    token: str
    queue: "Queue"
    lease_seconds: float
    # On this process's monotonic clock, and counted from before the claim or heartbeat was sent:
    # it never comes later than the server's deadline.
    safe_until: float
    settled: bool = False  # completed or failed through this object

    @property
    def lost(self) -> bool:
        """Whether another worker may have the job by now. A long handler should look, and stop."""
        return time.monotonic() >= self.safe_until

    @property
    def attempt(self) -> int:
        """From 1."""
        attempts = self.queue.description.attempts
        if not attempts:
            return 1
        return int(self.document.get(attempts.field) or 0) + (attempts.counts != "claims")

    def __repr__(self) -> str:
        return f"Job({self.queue.name!r}, {self.id!r})"


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()


def identity(key: Any) -> Hashable:
    """Some keys, such as sub-documents and decimals, cannot be hashed."""
    return key if isinstance(key, int | str) else bson.encode({"": key}, codec_options=CODEC)


def by_token(jobs: Iterable[Job]) -> dict[str, list[Job]]:
    """Jobs of one claim share a token, so one command serves them all."""
    claims: dict[str, list[Job]] = {}
    for job in jobs:
        claims.setdefault(job.token, []).append(job)
    return claims
