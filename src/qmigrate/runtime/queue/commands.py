"""Every MongoDB command of a queue, as the document that goes to the server. Nothing here runs one.

Two rules give a job one owner. A claim repeats the whole claimable filter in the write itself, and
stamps a fresh random token. Every later step matches on that token, which reaping removes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qmigrate.plan.model import LEASE, Plan
from qmigrate.plan.queue import State
from qmigrate.runtime.client import Document
from qmigrate.runtime.queue.assignments import Assignments, Pipeline, cheapest
from qmigrate.runtime.queue.filters import Filters, among
from qmigrate.runtime.queue.order import Order
from qmigrate.runtime.queue.terms import Terms, all_of

LEASE_EXPIRED = "The job's lease expired: its worker died, stalled or ran out of time."
_WRITE = {"writeConcern": {"w": "majority"}}


@dataclass(frozen=True, slots=True)
class Claimant:
    """Who claims, and for how long."""

    worker: str
    stored: Mapping[str, Any]  # the worker's id as each field of running.worker holds it
    lease_seconds: float

    @property
    def patience_ms(self) -> int:
        """A claim waits for any open transaction on its job, and the lease runs meanwhile."""
        return round(1000 * min(max(self.lease_seconds / 4, 0.5), 2))


class Commands:
    """`jobs` is always a filter: from `filters.held` for an owner, `filters.reapable` to reap."""

    def __init__(self, plan: Plan, name: str) -> None:
        self.terms = Terms(plan, name)
        self.queue = self.terms.queue
        self.filters = Filters(self.terms)
        self.order = Order(self.terms)
        self.assignments = Assignments(self.terms)
        self._completion = self.assignments.end(self.queue.done)

    @property
    def claims_directly(self) -> bool:
        """Whether `claim` is enough. Otherwise it takes `candidates`, then `claim_one`.

        mongos would make `claim` a transaction over all shards, while `claim_one` goes to one.
        """
        return self.order.in_turn and not (self.queue.group or self.terms.collection.shard_key)

    def claim(self, claimant: Claimant, token: str, claimable: Document) -> list[Document]:
        """One command for each tier: run them in turn until one returns a job."""
        update = self._claimed(claimant, token, 0 if self.queue.group else None)
        return [
            self._take(all_of(claimable, tier.filter), update, claimant, sort=self.order.sort)
            for tier in self.order.tiers
        ]

    def candidates(self, claimable: Document, limit: int, skip: int = 0) -> Document:
        """The next jobs: `_id`; `last` on a last attempt; `group`, the key, if in one."""
        shown: Document = {"_id": 1}
        if last := self.terms.is_last_attempt(running=False):
            shown["last"] = last
        if grouped := self.terms.is_grouped():
            shown["group"] = {"$cond": [grouped, self.terms.group_key(), "$$REMOVE"]}
        if skip and self.queue.running.filter:
            # Without this term the index alone does the skipping. The claim itself still has it.
            claimable = {name: test for name, test in claimable.items() if name != LEASE}
        pipeline = self.order.pipeline([claimable], limit, skip)
        return self._read([*pipeline, {"$project": shown}], limit)

    def claim_one(
        self, claimant: Claimant, token: str, claimable: Document, key: Any, slot: int = 0
    ) -> Document:
        """A unique index refuses it (code 11000) if the group's slot has an owner."""
        update = self._claimed(claimant, token, slot if self.queue.group else None)
        return self._take(all_of(among([key]), claimable), update, claimant, hint="_id_")

    def claim_batch(
        self, claimant: Claimant, token: str, claimable: Document, keys: Sequence[Any]
    ) -> Document:
        """Wins those that are still claimable; `read_back` says which."""
        jobs = all_of(among(keys), claimable)
        command = self._write(jobs, self._claimed(claimant, token, None), many=True)
        return command | {"maxTimeMS": claimant.patience_ms}

    def read_back(self, token: str, keys: Sequence[Any]) -> Document:
        command = self._read([{"$match": self.filters.held(token, keys)}], len(keys))
        return command | {"hint": "_id_"}

    def group_owners(self, key: Sequence[Any] | None = None) -> Document:
        """For each busy group: `_id.key`, its `owners`, and the `slots` that they fill."""
        grouped = {"$expr": self.terms.is_grouped()} if key is None else self.filters.in_group(key)
        summary = {
            "_id": {"key": self.terms.group_key()},
            "owners": {"$addToSet": {"$ifNull": [f"${LEASE}.token", "$_id"]}},
            "slots": {"$addToSet": f"${LEASE}.group.slot"},
        }
        return self._read([{"$match": all_of(self.filters.running, grouped)}, {"$group": summary}])

    def group_head(self, key: Sequence[Any], token: str | None = None) -> Document:
        """The first of a group's jobs that wait, due or not, or that the token holds."""
        group, filters = self.filters.in_group(key), self.filters
        conditions = [filters.waiting, *([filters.held(token)] if token else [])]
        pipeline = self.order.pipeline([all_of(part, group) for part in conditions], 1)
        return self._read([*pipeline, {"$project": {"_id": 1}}])

    def heartbeat(self, jobs: Document, seconds: float, *, many: bool = False) -> Document:
        return self._write(jobs, self.assignments.heartbeat(seconds), many=many)

    def complete(
        self, jobs: Document, fields: Mapping[str, Any] | None = None, *, many: bool = False
    ) -> Document:
        done = self.queue.done
        update = self.assignments.end(done, None, fields) if fields else self._completion
        return self._end(jobs, done, update, many)

    def retry(
        self, jobs: Document, error: str | None, delay: float | None = None, *, many: bool = False
    ) -> Document | None:
        """The first step of `fail`. If it matches nothing, or is refused, `give_up` follows."""
        if self.queue.failed and not self.queue.attempts:
            return None
        return self._retry(jobs, error, self.terms.backoff() if delay is None else delay, many)

    def requeue(self, jobs: Document, *, many: bool = False) -> Document:
        """The first step of `reap`: as `retry`, but the job keeps its place."""
        return self._retry(jobs, LEASE_EXPIRED, None, many)

    def give_up(self, jobs: Document, error: str | None, *, many: bool = False) -> Document | None:
        failed = self.queue.failed
        return self._end(jobs, failed, self.assignments.give_up(error), many) if failed else None

    def release(self, jobs: Document, *, many: bool = False) -> list[Document]:
        """Undo a claim: one command for first attempts, one for later ones where they differ."""
        attempts, release = self.queue.attempts, self.assignments.release
        if not attempts or not (self.queue.retry or attempts.counts == "retries"):
            return [self._write(jobs, release(first_attempt=True), many=many)]
        attempt = self.terms.attempt(running=True)
        return [
            self._write(
                all_of(jobs, {"$expr": {test: [attempt, 1]}}),
                release(first_attempt=test == "$lte"),
                many=many,
            )
            for test in ("$lte", "$gt")
        ]

    def drop_stray_leases(self) -> Document | None:
        """Expired leases on jobs that the application itself took out of the running state."""
        if not (running := self.queue.running.filter):
            return None
        stray = all_of(self.filters.expired, {"$nor": [running]})
        return self._write(stray, [{"$unset": LEASE}], many=True)

    def stamp_leases(self, token: str, worker: str, seconds: float) -> Document | None:
        """Running jobs that have no lease get one, so that they are reaped in time."""
        if not self.filters.unleased:
            return None
        lease = {LEASE: self.assignments.lease(worker, token, seconds)}
        return self._write(self.filters.unleased, [{"$set": lease}], many=True)

    def cancel(self, jobs: Document) -> Document | None:
        state = self.queue.cancelled or self.queue.failed
        if not state:
            return None
        return self._end(jobs, state, self.assignments.end(state, "Cancelled."), many=False)

    def revive(self, jobs: Document, *, many: bool = False) -> Document:
        return self._write(jobs, self.assignments.revive(), many=many)

    def _retry(self, jobs: Document, error: str | None, delay: Any, many: bool) -> Document:
        retryable = all_of(jobs, self.filters.spare_attempts(running=True))
        return self._write(retryable, self.assignments.retry(error, delay), many=many)

    def _claimed(self, claimant: Claimant, token: str, slot: int | None) -> Pipeline:
        return self.assignments.claim(
            claimant.worker, claimant.stored, token, claimant.lease_seconds, slot
        )

    def _take(self, job: Document, update: Pipeline, claimant: Claimant, **choice: Any) -> Document:
        command = {"findAndModify": self.queue.collection, "query": job, **choice}
        return command | {"update": update, "new": True, "maxTimeMS": claimant.patience_ms} | _WRITE

    def _read(self, pipeline: Pipeline, size: int = 100_000) -> Document:
        # One more than can come, so that the cursor closes without a second round trip.
        cursor = {"batchSize": size + 1}
        return {"aggregate": self.queue.collection, "pipeline": pipeline, "cursor": cursor}

    def _end(self, jobs: Document, state: State, update: Pipeline, many: bool) -> Document:
        if not state.delete:
            return self._write(jobs, update, many=many)
        statement = {"q": jobs, "limit": int(not many), **_by_id(jobs)}
        return {"delete": self.queue.collection, "deletes": [statement], **_WRITE}

    def _write(self, jobs: Document, update: Pipeline, *, many: bool) -> Document:
        statement = {"q": jobs, "u": cheapest(update), "multi": many, **_by_id(jobs)}
        return {"update": self.queue.collection, "updates": [statement], **_WRITE}


def _by_id(jobs: Document) -> Document:
    """Spares the server a trial of every index that the state's filter could use."""
    return {"hint": "_id_"} if "_id" in jobs else {}
