"""The loop behind `work`.

The calling thread does all the talking to MongoDB: it records outcomes, renews leases and claims,
in that order. Handlers run in lanes beside it. It claims only when a lane is free, and then as many
jobs as the lanes have lately been finishing in a quarter of a second.
"""

import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

import bson
from pymongo import errors

from qmigrate.errors import AccessDenied, QmigrateError, Unreachable, WrongPhase
from qmigrate.runtime.client import CODEC, Document
from qmigrate.runtime.queue.claiming import Search
from qmigrate.runtime.queue.commands import Claimant
from qmigrate.runtime.queue.holding import Holding, WorkReport
from qmigrate.runtime.queue.job import log
from qmigrate.runtime.queue.lanes import Handler, open_lanes
from qmigrate.runtime.queue.server import is_malformed, translated
from qmigrate.runtime.queue.waking import Watcher
from qmigrate.runtime.sweep import sweep_documents

if TYPE_CHECKING:
    from qmigrate.runtime.queue.queue import Queue

_TICK = 0.05  # the longest that an outcome waits to be recorded, or a stop to be seen
_AHEAD_SECONDS = 0.25
_MOST_AHEAD = 500
_GROWTH = 7
_MOST_BYTES_AHEAD = 16 * 2**20
_UNSTARTED_SECONDS = 1  # then a job goes back, for a worker that is free
_FIRST_POLL = 0.01
_PHASE_POLL = 0.1
_BUSY_SECONDS = 0.5  # of claims that all found jobs: then the change stream is closed
_ERROR_PAUSE = 0.25
_REAP_SECONDS = 5
_SWEEP_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class Settings:
    claimant: Claimant
    claimable: Document
    concurrency: int
    stop: threading.Event
    poll_seconds: float
    grace_seconds: float | None
    until_empty: bool


class Worker:
    def __init__(self, queue: "Queue", handler: Handler, settings: Settings) -> None:
        self._queue = queue
        self._settings = settings
        self._lease = settings.claimant.lease_seconds
        self._holding = Holding(queue, self._lease)
        self._wake = threading.Event()
        self._ended = threading.Event()
        self._lanes = open_lanes(handler, settings.concurrency, self._wake.set)
        self._lanes.halts_on_failure = settings.concurrency == 1 and _retries_at_once(queue)
        self._watcher = Watcher(queue.server.collection, queue.description, self._hear_news)
        self._news = False  # something may have become claimable since the last claim began
        self._claim_at = 0.0
        self._poll = _FIRST_POLL
        self._busy_since = inf
        self._drained = False
        self._ahead = 0  # jobs to fetch beyond the free lanes
        self._room = _MOST_AHEAD  # as many as memory and the server allow
        self._take_back_at = inf
        self._trouble: str | None = None  # what was last logged

    def run(self) -> WorkReport:
        self._every(min(_REAP_SECONDS, self._lease / 2), self._reap)
        self._every(_SWEEP_SECONDS, lambda: sweep_documents(self._queue.store))
        try:
            while not (self._settings.stop.is_set() or self._drained):
                self._turn(claiming=True)
        finally:  # Ctrl-C in a library caller, too, stops in good order
            self._ended.set()
            self._wind_down()
        return self._holding.report

    def _turn(self, *, claiming: bool) -> bool:
        """False if the server gave an error that may pass."""
        self._wake.clear()  # before looking, so that no signal is missed
        try:
            self._keep_house()
            if claiming:
                self._claim()
        except (errors.PyMongoError, QmigrateError) as raised:
            error = translated(raised)
            if isinstance(error, AccessDenied) or is_malformed(raised):
                raise error from None
            self._tell(f"{error} Trying again.")
            time.sleep(_ERROR_PAUSE)
            return False
        if not (self._holding.unrecorded or self._drained):
            until_claim = self._claim_at - time.monotonic()
            self._wake.wait(min(_TICK, until_claim) if until_claim > 0 else _TICK)
        return True

    def _keep_house(self) -> None:
        self._gather_outcomes()
        if time.monotonic() >= self._take_back_at:
            self._take_back_at = inf
            if unstarted := self._lanes.take_back():
                self._holding.hand_back(unstarted)
                self._ahead = 0
        try:
            if kept := self._holding.record():
                self._lanes.give(kept)
        finally:
            self._holding.renew()

    def _gather_outcomes(self) -> None:
        outcomes = self._lanes.outcomes
        if not (count := len(outcomes)):
            return
        times = []
        for _ in range(count):
            outcome = outcomes.popleft()
            self._holding.note(outcome)
            if outcome.seconds is not None:
                times.append(outcome.seconds)
        self._news = True  # a group may have fallen free, or a handler may have enqueued
        horizon = min(_AHEAD_SECONDS, self._lease / 8)
        rounds = int(horizon * len(times) / max(sum(times), 1e-6))
        # Growing by steps keeps one quick job from pulling in many slow ones.
        grown = (self._ahead if len(times) == count else 0) + _GROWTH * len(times)
        self._ahead = min(rounds * self._settings.concurrency, grown, _MOST_AHEAD)

    def _claim(self) -> None:
        free = self._settings.concurrency - len(self._holding.jobs)
        if free <= 0 or not (self._news or time.monotonic() >= self._claim_at):
            return
        if self._news:
            self._news, self._poll = False, _FIRST_POLL
        try:
            self._queue.store.require_ownership()
            wanted = free + min(self._ahead, self._room)
            search = Search(self._settings.claimant, self._settings.claimable, wanted, free)
            search.meanwhile = self._holding.renew
            jobs = self._queue.run_search(search)
        except WrongPhase as error:
            self._tell(f"Waiting. {error}")
            self._watcher.wanted.clear()
            self._claim_at = time.monotonic() + _PHASE_POLL
            return
        self._tell(None)

        now = time.monotonic()
        if jobs:
            self._holding.add(jobs)
            self._lanes.give(jobs)
            self._take_back_at = now + min(_UNSTARTED_SECONDS, self._lease / 2)
            sample = bson.encode(jobs[-1].document, codec_options=CODEC)
            # A batch must fit in memory, and on a slow server well within a claim's patience.
            pace = len(jobs) / max(now - search.began, 1e-6)
            in_time = int(pace * self._settings.claimant.patience_ms / 2000)
            self._room = min(
                _MOST_BYTES_AHEAD // len(sample), max(in_time, len(jobs) // 2, _GROWTH)
            )
            self._ahead = min(self._ahead, len(jobs))
            self._claim_at, self._poll = now, _FIRST_POLL
            if len(jobs) < free:  # there may be more behind a job that could not be fetched ahead
                self._wake.set()
            self._busy_since = min(self._busy_since, now)
            if now - self._busy_since > _BUSY_SECONDS:
                self._watcher.wanted.clear()
        elif self._settings.until_empty and not self._holding.jobs:
            self._drained = True
        else:
            # Soon again at first: a job from a producer whose clock runs ahead is nearly due.
            self._claim_at = now + min(self._poll, self._settings.poll_seconds)
            self._poll = min(self._poll * 4, self._settings.poll_seconds)
            self._busy_since = inf
            self._watcher.wanted.set()

    def _wind_down(self) -> None:
        """Hand back what has not started, and finish what has."""
        holding, grace = self._holding, self._settings.grace_seconds
        give_up_at = inf if grace is None else time.monotonic() + grace
        holding.hand_back(self._lanes.take_back())
        self._take_back_at = inf
        patient = True
        try:
            while holding.jobs:
                if patient and time.monotonic() >= give_up_at:
                    patient = False
                    self._lanes.abandon()
                    self._gather_outcomes()
                    holding.hand_back_running()
                reached = self._turn(claiming=False)
                if not reached and holding.unrecorded and all(job.lost for job in holding.jobs):
                    raise Unreachable(
                        f"MongoDB could not be reached to settle {len(holding.jobs):,} job(s) of "
                        f"{self._queue.name}. Their leases have ended, and they will be reaped."
                    )
            self._quietly(self._queue.claimer.resolve_doubts)
        finally:
            if patient:
                self._lanes.close(wait=not holding.jobs)
            self._watcher.close()

    def _hear_news(self) -> None:
        self._news = True
        self._wake.set()

    def _reap(self) -> None:
        if self._queue.reap():
            self._hear_news()

    def _every(self, seconds: float, chore: Callable[[], object]) -> None:
        def repeat() -> None:
            # Uneven, so that workers which started together do not all do it at once.
            while not self._ended.wait(seconds * random.uniform(0.5, 1)):
                self._quietly(chore)

        threading.Thread(target=repeat, name="qmigrate-chore", daemon=True).start()

    def _quietly(self, chore: Callable[[], object]) -> None:
        try:
            chore()
        except (WrongPhase, Unreachable, errors.ConnectionFailure):
            pass  # the main loop reports these
        except (QmigrateError, errors.PyMongoError) as error:
            if not self._ended.is_set():
                log.warning("%s: %s", self._queue.name, translated(error))

    def _tell(self, trouble: str | None) -> None:
        """Log a change, not each turn that finds things as they were."""
        if trouble != self._trouble:
            log.warning("%s: %s", self._queue.name, trouble or "Claiming jobs.")
            self._trouble = trouble


def _retries_at_once(queue: "Queue") -> bool:
    described, backoff = queue.description, queue.description.backoff
    retried = described.attempts or not described.failed
    return bool(retried and (not described.due or backoff.compute or not backoff.seconds))
