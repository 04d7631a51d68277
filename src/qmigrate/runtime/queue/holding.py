"""The jobs that a worker holds: keeping their leases, and recording how they ended."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from qmigrate.runtime.queue.job import Job, by_token, describe, identity, log
from qmigrate.runtime.queue.lanes import Outcome
from qmigrate.runtime.queue.settling import Step, Tally

if TYPE_CHECKING:
    from qmigrate.runtime.queue.queue import Queue

_FAILURE_TURN_SECONDS = 0.1


@dataclass
class WorkReport:
    completed: int = 0
    failed: int = 0  # attempts, whether or not the job is retried
    handed_back: int = 0
    lost: int = 0  # the outcome could not be recorded, so the job may run again


class Holding:
    """A job stays here until the server has acknowledged its outcome; an error only delays that."""

    def __init__(self, queue: "Queue", lease_seconds: float) -> None:
        self.report = WorkReport()
        self.jobs: set[Job] = set()
        self._queue = queue
        self._settler = queue.settler
        self._lease = lease_seconds
        self._done: dict[str, list[Job]] = {}  # by token
        self._failed: dict[tuple[str, str], list[Job]] = {}  # by token and error
        self._unwanted: dict[str, list[Job]] = {}
        self._renew_at = 0.0

    @property
    def unrecorded(self) -> bool:
        return bool(self._done or self._failed or self._unwanted)

    def add(self, jobs: list[Job]) -> None:
        if not self.jobs:
            self._renew_at = jobs[0].safe_until - self._lease * 2 / 3
        self.jobs.update(jobs)

    def note(self, outcome: Outcome) -> None:
        job, seconds, error = outcome
        if seconds is None:
            self.hand_back([job])
        elif error is None:
            self._done.setdefault(job.token, []).append(job)
        else:
            kind = type(error).__name__  # its text can quote the job, and goes only into the job
            log.warning("%s: job %r failed: %s", self._queue.name, job.id, kind, exc_info=error)
            self._failed.setdefault((job.token, describe(error)), []).append(job)

    def hand_back(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._unwanted.setdefault(job.token, []).append(job)

    def hand_back_running(self) -> None:
        waiting = (*self._done.values(), *self._failed.values(), *self._unwanted.values())
        self.hand_back(self.jobs.difference(*waiting))
        for job in self.jobs:
            job.safe_until = 0

    def record(self) -> list[Job]:
        """Write the outcomes. Gives the jobs that a unique rule keeps from being handed back."""
        for token, jobs in list(self._done.items()):
            tally = self._apply(self._settler.complete, token, jobs)
            for key, reason in tally.refused:
                # Its work is done, so it must not be retried.
                error = f"The job ran, but could not be marked done. {reason}"
                log.error("%s: job %r: %s", self._queue.name, key, error)
                self._settler.each(partial(self._settler.give_up, error=error), token, [key])
            self.report.completed += self._close(self._done.pop(token), tally)

        # Failures seldom share a text, so they go one by one; heartbeats must not wait for all.
        turn_ends = time.monotonic() + _FAILURE_TURN_SECONDS
        for (token, error), jobs in list(self._failed.items()):
            tally = self._apply(partial(self._settler.fail, error=error), token, jobs)
            for key, reason in tally.refused:
                log.error("%s: job %r could not be failed. %s", self._queue.name, key, reason)
            self.report.failed += self._close(self._failed.pop((token, error)), tally)
            if time.monotonic() > turn_ends:
                break

        kept: list[Job] = []
        for token, jobs in list(self._unwanted.items()):
            tally = self._apply(self._settler.release, token, jobs)
            refused = {identity(key) for key, _ in tally.refused}
            kept += [job for job in jobs if identity(job.id) in refused and not job.lost]
            self.jobs.difference_update(set(self._unwanted.pop(token)).difference(kept))
            self.report.handed_back += tally.matched
            if kept:
                break  # an error further on would drop them
        return kept

    def renew(self) -> None:
        began = time.monotonic()
        if began < self._renew_at:
            return
        commands, server = self._queue.commands, self._queue.server
        for token, jobs in by_token(job for job in self.jobs if job.safe_until).items():
            keys = [job.id for job in jobs]
            renewal = partial(self._settler.heartbeat, seconds=self._lease)
            ours = None
            if self._settler.each(renewal, token, keys).matched < len(jobs):
                found = server.collection.find(commands.filters.held(token, keys), {"_id": 1})
                ours = {identity(job["_id"]) for job in found}
            for job in jobs:
                kept = ours is None or identity(job.id) in ours
                job.safe_until = began + self._lease if kept else 0
        self._renew_at = began + self._lease / 3

    def _apply(self, step: Step, token: str, jobs: list[Job]) -> Tally:
        return self._settler.each(step, token, [job.id for job in jobs])

    def _close(self, jobs: list[Job], tally: Tally) -> int:
        self.jobs.difference_update(jobs)
        recorded = min(len(jobs), tally.matched + sum(job.settled for job in jobs))
        if missed := len(jobs) - recorded:
            self.report.lost += missed
            log.warning(
                "%s: the outcome of %d job(s) may not be recorded, since their lease was gone.",
                self._queue.name, missed,
            )  # fmt: skip
        return recorded
