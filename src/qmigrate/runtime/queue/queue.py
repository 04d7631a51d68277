"""What an application calls."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from pymongo.client_session import ClientSession

from qmigrate.errors import QmigrateError, UsageError
from qmigrate.plan.model import LEASE
from qmigrate.runtime import deletes
from qmigrate.runtime.client import Document
from qmigrate.runtime.queue.arguments import Arguments, Route, checked_count, checked_seconds
from qmigrate.runtime.queue.claimants import WorkerId, new_claimant, own_id
from qmigrate.runtime.queue.claiming import Claimer, Search
from qmigrate.runtime.queue.commands import Commands
from qmigrate.runtime.queue.filters import among
from qmigrate.runtime.queue.holding import WorkReport
from qmigrate.runtime.queue.job import Job, LeaseLost, by_token, describe
from qmigrate.runtime.queue.lanes import Handler
from qmigrate.runtime.queue.obstacles import Obstacles
from qmigrate.runtime.queue.server import Server
from qmigrate.runtime.queue.settling import Settler
from qmigrate.runtime.queue.terms import all_of
from qmigrate.runtime.queue.worker import Settings, Worker
from qmigrate.runtime.refusals import store_errors

if TYPE_CHECKING:
    from qmigrate.runtime.store import Store

_MOST_LANES = 10_000
_MOST_JOBS = 100_000


class Queue:
    """One queue of the plan. Threads may share it. Delivery is at least once."""

    def __init__(self, store: "Store", name: str) -> None:
        self.store = store
        self.name = name
        self.commands = Commands(store.plan, name)
        self.description = self.commands.queue
        self._collection = self.description.collection
        self._filters = self.commands.filters
        self.arguments = Arguments(self.commands.terms, store.fields(self._collection))
        referenced = bool(store.links.into(self._collection))
        self.server = Server(store.db, self._collection, self._cascade if referenced else None)
        self.settler = Settler(self.commands, self.server)
        obstacles = Obstacles(store.db, self.commands.terms)
        self.claimer = Claimer(
            self.commands, self.server, obstacles, self.settler, store.require_ownership
        )

    def enqueue(
        self,
        fields: Mapping[str, Any],
        *,
        delay: float | timedelta | None = None,
        skip_duplicate: bool = False,
        session: ClientSession | None = None,
    ) -> Document | None:
        """The stored job; None if a unique index already has it and `skip_duplicate` is set."""
        if skip_duplicate:
            return self.enqueue_many([fields], delay=delay, skip_duplicates=True, session=session)[
                0
            ]
        (job,) = self.arguments.new_jobs([fields], delay)
        return self.store.insert(self._collection, job, session=session)

    def enqueue_many(
        self,
        jobs: Iterable[Mapping[str, Any]],
        *,
        delay: float | timedelta | None = None,
        skip_duplicates: bool = False,
        session: ClientSession | None = None,
    ) -> list[Document | None]:
        new = self.arguments.new_jobs(jobs, delay)
        return self.store.insert_many(
            self._collection, new, session=session, skip_duplicates=skip_duplicates
        )

    def claim(
        self, worker: WorkerId, *, route: Route = None, lease_seconds: float | None = None
    ) -> Job | None:
        """The first claimable job, strictly in order."""
        jobs = self.claim_many(worker, 1, route=route, lease_seconds=lease_seconds)
        return jobs[0] if jobs else None

    def claim_many(
        self,
        worker: WorkerId,
        limit: int,
        *,
        route: Route = None,
        lease_seconds: float | None = None,
    ) -> list[Job]:
        """Up to `limit` jobs: the first ones, or after lost races some from near the head."""
        search = self._search(
            worker, checked_count("limit", limit, 0, _MOST_JOBS), route, lease_seconds
        )
        with self._errors():
            return self.run_search(search)

    def claim_group(
        self,
        worker: WorkerId,
        limit: int = 1000,
        *,
        route: Route = None,
        lease_seconds: float | None = None,
    ) -> list[Job]:
        """The claimable jobs of the first free group, in order. It is busy until all have ended."""
        if not self.description.group:
            raise UsageError(f"The queue {self.name} has no `group` in the plan. Use claim_many.")
        checked_count("limit", limit, 1, _MOST_JOBS)
        with self._errors():
            while self.claimer.claim(search := self._search(worker, 1, route, lease_seconds)):
                if documents := self.claimer.claim_rest_of_group(search, limit):
                    return self._jobs(documents, search)
        return []

    def heartbeat(self, job: Job, *, lease_seconds: float | None = None) -> None:
        """Renew the lease, counted from now."""
        seconds = job.lease_seconds if lease_seconds is None else lease_seconds
        checked_seconds("The lease", seconds, least=0.1)
        began = time.monotonic()
        self._as_owner(job, partial(self.settler.heartbeat, many=False, seconds=seconds))
        job.safe_until = began + seconds

    def complete(
        self,
        job: Job,
        fields: Mapping[str, Any] | None = None,
        *,
        session: ClientSession | None = None,
    ) -> None:
        """Enter `done`, and store `fields` in the same write."""
        results = self.arguments.results(fields) if fields else None
        self._as_owner(
            job, lambda held: self.server.write(self.commands.complete(held, results), session)
        )
        job.settled = True

    def complete_many(self, jobs: Iterable[Job]) -> None:
        """Completes every job that is still ours, even if it raises for the others."""
        lost, refused = 0, []
        with self._errors():
            for token, claim in by_token(set(jobs)).items():
                tally = self.settler.each(self.settler.complete, token, [job.id for job in claim])
                lost += len(claim) - tally.matched - len(tally.refused)
                refused += tally.refused
                for job in claim:
                    job.settled = True
        if refused:
            key, reason = refused[0]
            raise QmigrateError(f"{self.name}: job {key!r} could not be marked done. {reason}")
        if lost:
            raise LeaseLost(f"{self.name}: {lost:,} job(s) were no longer ours. The rest are done.")

    def fail(
        self,
        job: Job,
        error: str | BaseException | None = None,
        *,
        retry: bool = True,
        delay: float | timedelta | None = None,
    ) -> None:
        """Retry after the back-off, or `delay`; on the last attempt enter `failed`."""
        text = describe(error) if isinstance(error, BaseException) else error and str(error)
        if retry:
            seconds = self.arguments.delay(delay)
            step = partial(self.settler.fail, many=False, error=text, delay=seconds)
        else:
            self._require("failed", "give a job up")
            step = partial(self.settler.give_up, many=False, error=text)
        self._as_owner(job, step)
        job.settled = True

    def release(self, job: Job) -> None:
        """Hand a job back unrun. The attempt is not counted."""
        self._as_owner(job, partial(self.settler.release, many=False))
        job.settled = True

    def cancel(self, job: Job | Any) -> bool:
        """Cancel a waiting job by its key, or one that you hold. False if it is not waiting."""
        if not self.description.cancelled:
            self._require("failed", "cancel a job")
        if isinstance(job, Job):
            self._as_owner(job, lambda held: self.server.write(self.commands.cancel(held)))
            job.settled = True
            return True
        self.store.require_ownership()
        waiting = all_of(among([self.arguments.key(job)]), self._filters.waiting)
        with self._errors():
            return bool(self.server.write(self.commands.cancel(waiting)))

    def retry(self, key: Any) -> bool:
        """Make a failed job ready, with all its attempts. False if it has not failed."""
        return bool(self.retry_failed(among([self.arguments.key(key)])))

    def retry_failed(self, where: Mapping[str, Any] | None = None) -> int:
        """As `retry`, for failed jobs that match a filter. One whose twin waits stays failed."""
        failed = self.description.failed
        if not failed or failed.delete or not failed.filter:
            raise UsageError(
                f"The plan does not say which jobs of {self.name} have failed. "
                f"Add queues.{self.name}.failed.where."
            )
        self.store.require_ownership()
        jobs = all_of(dict(where or {}), failed.filter, {LEASE: {"$exists": False}})
        with self._errors():
            return self.settler.revive_all(jobs).matched

    def reap(self) -> int:
        """Retry or fail the jobs whose lease or time-out has ended. `work` does this by itself."""
        self.store.require_ownership()
        with self._errors():
            return self.settler.reap()

    def work(
        self,
        handler: Handler,
        *,
        concurrency: int = 1,
        stop: threading.Event | None = None,
        route: Route = None,
        worker: WorkerId | None = None,
        lease_seconds: float | None = None,
        poll_seconds: float = 1,
        grace_seconds: float | None = None,
        until_empty: bool = False,
    ) -> WorkReport:
        """Call `handler(job)` until `stop` is set. To return completes a job; to raise fails it."""
        terms = self.commands.terms
        if grace_seconds is not None:
            checked_seconds("The grace period", grace_seconds)
        settings = Settings(
            claimant=new_claimant(
                terms, own_id(terms) if worker is None else worker, lease_seconds
            ),
            claimable=self._filters.claimable(self.arguments.route(route)),
            concurrency=checked_count("concurrency", concurrency, 1, _MOST_LANES),
            stop=stop or threading.Event(),
            poll_seconds=checked_seconds("The poll interval", poll_seconds, least=0.01),
            grace_seconds=grace_seconds,
            until_empty=until_empty,
        )
        return Worker(self, handler, settings).run()

    def run_search(self, search: Search) -> list[Job]:
        return self._jobs(self.claimer.claim(search), search)

    def _search(self, worker: WorkerId, wanted: int, route: Route, lease: float | None) -> Search:
        claimant = new_claimant(self.commands.terms, worker, lease)
        claimable = self._filters.claimable(self.arguments.route(route))
        self.store.require_ownership()
        return Search(claimant, claimable, wanted)

    def _jobs(self, documents: list[Document], search: Search) -> list[Job]:
        lease = search.claimant.lease_seconds
        return [
            Job(job["_id"], job, job[LEASE]["token"], self, lease, search.began + lease)
            for job in documents
        ]

    def _as_owner(self, job: Job, step: Callable[[Document], int]) -> None:
        """The phase is not checked: a rollback waits for held jobs to end."""
        if not isinstance(job, Job) or job.queue.name != self.name:
            raise UsageError(f"Give a Job that was claimed from {self.name}, not its key.")
        with self._errors():
            matched = step(self._filters.held(job.token, [job.id]))
        if not matched:
            job.safe_until = 0
            raise LeaseLost(
                f"{self.name}: job {job.id!r} is no longer ours: it has ended, or it was reaped "
                "when its lease expired. For long jobs, heartbeat or raise lease_seconds."
            )

    def _require(self, state: str, purpose: str) -> None:
        if state not in self.description.states:
            raise UsageError(f"To {purpose}, the plan needs a state queues.{self.name}.{state}.")

    def _cascade(self, key: Any, guard: Document, session: ClientSession | None) -> bool:
        if session and session.in_transaction:
            raise UsageError(
                f"Ending a job of {self.name} deletes it with what refers to it, which cannot be "
                "part of a transaction. Call it without the session, after the commit."
            )
        return bool(deletes.delete(self.store, self._collection, key, guard))

    def _errors(self) -> AbstractContextManager[None]:
        return store_errors(self._collection, self.commands.terms.collection)
