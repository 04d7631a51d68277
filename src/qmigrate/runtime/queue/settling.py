"""Ending claims: many jobs in one command, and one by one when the server refuses some."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pymongo import errors

from qmigrate.runtime.client import Document
from qmigrate.runtime.queue.commands import LEASE_EXPIRED, Commands
from qmigrate.runtime.queue.filters import among
from qmigrate.runtime.queue.job import log
from qmigrate.runtime.queue.server import DUPLICATE, Server, is_refusal, translated
from qmigrate.runtime.queue.terms import all_of
from qmigrate.runtime.refusals import Refused

Step = Callable[[Document, bool], int]  # takes a filter and `many`; gives how many matched


@dataclass
class Tally:
    matched: int = 0
    refused: list[tuple[Any, str]] = field(default_factory=list)  # key and reason


class Settler:
    """Each step is guarded by its filter, so repeating one after an error does no harm."""

    def __init__(self, commands: Commands, server: Server) -> None:
        self._commands = commands
        self._server = server

    def each(self, step: Step, token: str, keys: Sequence[Any]) -> Tally:
        """Apply a step to jobs of one claim."""
        return self._apply(step, self._commands.filters.held(token, keys), len(keys))

    def complete(self, jobs: Document, many: bool) -> int:
        command = self._commands.complete(jobs, many=many)
        matched = last = self._server.write(command)
        # A write to many can miss jobs whose range is moving between shards. They would run again.
        while last and many and self._commands.terms.collection.shard_key:
            matched += (last := self._server.write(command))
        return matched

    def heartbeat(self, jobs: Document, many: bool, seconds: float) -> int:
        return self._server.write(self._commands.heartbeat(jobs, seconds, many=many))

    def release(self, jobs: Document, many: bool) -> int:
        return sum(map(self._server.write, self._commands.release(jobs, many=many)))

    def give_up(self, jobs: Document, many: bool, error: str | None) -> int:
        return self._server.write(self._commands.give_up(jobs, error, many=many))

    def fail(
        self, jobs: Document, many: bool, error: str | None, delay: float | None = None
    ) -> int:
        retry = self._commands.retry(jobs, error, delay, many=many)
        return self._retry_else_give_up(retry, jobs, jobs, many, error)

    def release_all(self, jobs: Document) -> Tally:
        return self._apply(self.release, jobs, None)

    def revive_all(self, jobs: Document) -> Tally:
        def revive(jobs: Document, many: bool) -> int:
            return self._server.write(self._commands.revive(jobs, many=many))

        return self._apply(revive, jobs, None)

    def reap(self) -> int:
        commands, reaped = self._commands, 0
        for jobs in commands.filters.reapable():
            if self._server.collection.find_one(jobs, {"_id": 1}):
                tally = self._apply(self._reap, jobs, None)
                reaped += tally.matched
                for key, reason in tally.refused:
                    log.warning("%s: job %r cannot be reaped. %s", commands.terms.name, key, reason)
        if self._server.collection.find_one(commands.filters.expired, {"_id": 1}):
            self._server.write(commands.drop_stray_leases())
        return reaped

    def _reap(self, jobs: Document, many: bool) -> int:
        # A lease that ends between the two commands must not fail a job that has attempts left.
        spent = all_of(jobs, self._commands.filters.last_attempt(running=True))
        retry = self._commands.requeue(jobs, many=many)
        return self._retry_else_give_up(retry, jobs, spent, many, LEASE_EXPIRED)

    def _retry_else_give_up(
        self, retry: Document | None, jobs: Document, spent: Document, many: bool, error: str | None
    ) -> int:
        try:
            retried = self._server.write(retry)
        except errors.OperationFailure as refusal:
            if many or refusal.code != DUPLICATE or not self._commands.queue.failed:
                raise
            retried, spent = 0, jobs  # its twin already waits, and a unique rule allows only one
        if retried and not many:
            return retried
        return retried + self._server.write(self._commands.give_up(spent, error, many=many))

    def _apply(self, step: Step, jobs: Document, count: int | None) -> Tally:
        try:
            return Tally(step(jobs, count != 1))
        except (errors.OperationFailure, Refused) as error:
            if not is_refusal(error):
                raise
        # A command stops at the first job that is refused, and does not say how far it came.
        left = [job["_id"] for job in self._server.collection.find(jobs, {"_id": 1})]
        tally = Tally(count - len(left) if count else 0)
        for key in left:
            try:
                tally.matched += step(all_of(among([key]), jobs), False)
            except (errors.OperationFailure, Refused) as error:
                if not is_refusal(error):
                    raise
                tally.refused.append((key, str(translated(error))))
        return tally
