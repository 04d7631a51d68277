"""`status`: where the migration stands, how each queue is doing, and which limits are passed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

import msgspec

from qmigrate.plan.model import Plan
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.expiry import server_time
from qmigrate.runtime.health import QueueHealth, queue_health, write_conflicts
from qmigrate.runtime.phase import MIGRATION, Phase, read_record


class Following(msgspec.Struct, frozen=True):
    lag_seconds: float  # grows while no follower runs
    retained_wal_bytes: int | None  # as the follower last saw it
    uncovered: list[str]  # collections that are brought level only at cutover


class Mover(msgspec.Struct, frozen=True):
    command: str
    host: str
    pid: int
    seen_seconds_ago: float


class Status(msgspec.Struct, frozen=True):
    phase: Phase
    mover: Mover | None
    following: Following | None
    write_conflicts: int | None
    queues: dict[str, QueueHealth]
    unreadable: list[str]  # figures that the role may not read


@dataclass(frozen=True)
class Limits:
    ready: int | None = None
    age: float | None = None
    expired: int | None = None
    failed: int | None = None
    claim_ms: float | None = None
    lag: float | None = None
    needs_index: bool = False

    @property
    def need_queues(self) -> bool:
        """Without a plan such limits could never be passed, and would watch nothing."""
        return replace(self, lag=None) != Limits()


def read_status(db: Database, plan: Plan | None, queues: Sequence[str] = ()) -> Status:
    record, now = read_record(db, MIGRATION), server_time(db)
    phase = Phase(record.get("phase", Phase.NONE))
    healths = {n: queue_health(db, plan, n, now) for n in queues or plan.queues} if plan else {}
    conflicts = write_conflicts(db)
    unreadable = ["write_conflicts"] if conflicts is None else []
    if any(health.storage is None for health in healths.values()):
        unreadable.append("storage")
    following = None if phase.mongodb_owns_jobs else _following(record.get("feed"), now)
    return Status(
        phase, _mover(record.get("mover"), now), following, conflicts, healths, unreadable
    )


def breaches(status: Status, limits: Limits) -> list[str]:
    return list(_breaches(status, limits))


def _breaches(status: Status, limits: Limits) -> Iterator[str]:
    measured = [("lag", status.following.lag_seconds, limits.lag)] if status.following else []
    for name, health in status.queues.items():
        measured += [
            (f"{name}: ready jobs", health.depth["ready"], limits.ready),
            (f"{name}: oldest ready job's age", health.oldest_ready_seconds or 0, limits.age),
            (f"{name}: expired leases", health.expired_leases, limits.expired),
            (f"{name}: failed jobs", health.depth["failed"], limits.failed),
            (f"{name}: claim milliseconds", health.claim_milliseconds, limits.claim_ms),
        ]
        if limits.needs_index and not health.claim_uses_index:
            yield f"{name}: the claim uses no index. Run `qmigrate bootstrap`."
    for what, value, limit in measured:
        if limit is not None and value > limit:
            yield f"{what}: {round(value, 2):,}, over the limit of {limit:,g}."


def _following(feed: Document | None, now: datetime) -> Following | None:
    if not feed or "level_at" not in feed:
        return None
    lag = _seconds_since(feed["level_at"], now)
    return Following(lag, feed.get("retained_bytes"), feed.get("uncovered", []))


def _mover(mover: Document | None, now: datetime) -> Mover | None:
    if not mover:
        return None
    seen = _seconds_since(mover.get("seen", now), now)
    return Mover(mover["command"], mover["host"], mover["pid"], seen)


def _seconds_since(then: datetime, now: datetime) -> float:
    return max((now - then).total_seconds(), 0)
