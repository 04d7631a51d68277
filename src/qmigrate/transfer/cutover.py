"""`qmigrate cutover`: hand the jobs over, so that at no moment can both sides run them.

The order is the guarantee: the source is fenced before the target is marked live, and the fence
comes down only while a majority is known not to hold `live`.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Literal

from qmigrate.catalog.layout import layouts_of
from qmigrate.errors import CheckFailed, QmigrateError, Unreachable, Unsafe, WrongPhase
from qmigrate.plan.model import Plan
from qmigrate.runtime.bootstrap import (
    count_expiring,
    find_duplicates,
    finish_load,
    go_live,
    prepare_unique,
)
from qmigrate.runtime.client import mongo_errors
from qmigrate.runtime.counters import advance_counters
from qmigrate.runtime.phase import MIGRATION, Phase, read_record, require_plan
from qmigrate.runtime.probe import verify
from qmigrate.runtime.queue.handover import Handover
from qmigrate.source.live import Fence, QueueTable, RunningJobs
from qmigrate.transfer.copy import stop_feed
from qmigrate.transfer.follower import Follower
from qmigrate.transfer.levelling import (
    ByComparing,
    ByFeed,
    ByPass,
    ByWatching,
    Levelling,
    Rehearsal,
)
from qmigrate.transfer.move import Move, listing
from qmigrate.transfer.mover import FOLLOW, Mover, hold_lease, live_mover
from qmigrate.transfer.tampering import stored_digests
from qmigrate.translate.findings import open_findings

Running = Literal["wait", "requeue", "keep"]


@dataclass(frozen=True)
class Choices:
    running: Running = "wait"
    accept: tuple[str, ...] = ()
    fence: bool = True
    dry_run: bool = False
    wait_seconds: float = 300
    lock_seconds: float = 10


@dataclass
class Handed:
    pause_seconds: float | None = None  # measured, or in a dry run estimated
    already_live: bool = False
    running: int = 0  # jobs that were requeued or kept, or in a dry run are running now
    expiring: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def cutover(move: Move, choices: Choices) -> Handed:
    record = read_record(move.db, MIGRATION)
    _require_copied(move, record)
    if record["phase"] == Phase.LIVE:
        if choices.dry_run:
            return Handed(already_live=True)
        with hold_lease(move.db, "cutover") as mover:
            return _finish(move, mover, Handed(already_live=True))
    # What can be checked without disturbing a follower comes before taking over from it.
    steps = _Cutover(move, choices, record["id"])
    if choices.dry_run and record["phase"] == Phase.FOLLOWING and live_mover(move.db):
        return steps.rehearse(ByWatching(move, steps.layouts, record["feed"]["uncovered"]))
    with hold_lease(move.db, "cutover", relieve=FOLLOW) as mover:
        _require_copied(move, mover.record)
        if mover.phase is Phase.LIVE:
            return _finish(move, mover, Handed(already_live=True))
        if mover.phase is Phase.FOLLOWING:
            feed = move.source.feed(record["id"], move.progress.step)
            with closing(Follower(move, mover, feed, steps.plan, steps.layouts)) as follower:
                level = ByFeed(move, mover, follower, steps.plan, steps.layouts)
                if choices.dry_run:
                    return steps.rehearse(level)
                steps.hand_over(mover, level)
        elif choices.dry_run:
            return steps.rehearse(ByComparing(move, mover, steps.plan, strict=not choices.fence))
        elif choices.fence:
            steps.hand_over(mover, ByPass(move, mover, steps.plan))
        else:
            steps.hand_over(mover, ByComparing(move, mover, steps.plan, strict=True))
        return _finish(move, mover, steps.handed)


class _Cutover:
    def __init__(self, move: Move, choices: Choices, migration: str) -> None:
        self._move, self._choices, self._migration = move, choices, migration
        self._say = move.progress.step
        self.handed = Handed()
        with move.source.snapshot(move.selection) as snapshot:
            catalog = snapshot.catalog
        self.plan = move.plan_to_check(catalog)
        self.layouts = layouts_of(catalog, self.plan)
        by_name = {layout.name: layout for layout in self.layouts}
        self._queues = [
            QueueTable(by_name[queue.collection], queue.running.filter)
            for queue in self.plan.queues.values()
            if queue.collection in by_name
        ]
        settled = False
        if choices.fence or snapshot.fenced == migration:
            with move.source.fence(migration, 0) as fence:
                fence.check(self.layouts)
                # An earlier run settled the findings before its fence altered the catalog.
                settled = fence.state() == "closed"
        if not settled and (findings := open_findings(catalog, self.plan, choices.accept)):
            raise Unsafe(
                listing(
                    "These findings need you first:", (f"{f.name}: {f.detail}" for f in findings)
                )
                + "\nSettle each, then name it with --accept or under `accept` in the plan.",
                open_findings=[finding.name for finding in findings],
            )
        verify(move.db).require_ok()
        self._note_blind_spots()

    def rehearse(self, level: Rehearsal) -> Handed:
        with level.before_pause():
            self._check_rules(build=False)
            with self._move.source.fence(self._migration, 0) as fence:
                self.handed.running = sum(each.count for each in fence.running(self._queues))
        self.handed.pause_seconds = level.estimate()
        return self.handed

    def hand_over(self, mover: Mover, level: Levelling) -> None:
        move, choices = self._move, self._choices
        with move.source.fence(self._migration, mover.record["term"]) as fence:
            with self._undone_on_failure(mover):
                with level.before_pause():
                    self._check_rules(build=True, unique=mover.phase is not Phase.FOLLOWING)
                    move.store_plan(self.plan)
                    if choices.running == "wait":
                        self._wait_for_jobs(fence)
                paused = time.monotonic()
                if choices.fence:
                    idle = choices.running == "wait"
                    _require_none(
                        fence.close(self.layouts, self._queues, choices.lock_seconds, idle=idle)
                    )
                level.in_pause()
                # Without a fence, a rollback must be able to tell which side has changed.
                unfenced = (
                    None
                    if choices.fence
                    else stored_digests(move.db, [each.name for each in self.layouts])
                )
                positions = fence.sequences()
                advance_counters(
                    move.db,
                    {name: positions[name] for name in self.plan.counters if name in positions},
                )
                prepare_unique(move.db, self.plan)
                mover.update()  # fails here, and not below, if the lease was lost
            try:
                with mongo_errors():
                    mover.update(
                        phase=Phase.LIVE,
                        unfinished=choices.running,
                        digests=None,
                        unfenced=unfenced,
                    )
            except QmigrateError as error:
                raise Unreachable(
                    f"{error} The target may or may not be live, so the source stays as it is. "
                    "Run `qmigrate cutover` again to finish, or `qmigrate rollback`."
                ) from None
        self.handed.pause_seconds = time.monotonic() - paused if choices.fence else None

    @contextmanager
    def _undone_on_failure(self, mover: Mover) -> Iterator[None]:
        """Safe, since taking the lease was a majority write that found `live` absent."""
        try:
            yield
        except BaseException:
            try:
                if self._choices.fence:  # on a new connection, since the old one may be the cause
                    source, term = self._move.source, mover.record["term"]
                    with source.errors(), source.fence(self._migration, term) as fence:
                        fence.lift(max(self._choices.lock_seconds, 10))
            except QmigrateError as error:
                self._say(f"The source may still be fenced: run `qmigrate rollback`. {error}")
            raise

    def _check_rules(self, *, build: bool, unique: bool = False) -> None:
        db = self._move.db
        if build:
            finish_load(db, self.plan, unique=unique).require_ok()
        # A follower passes through duplicates when rows swap values, but does not stay there.
        if find_duplicates(db, self.plan) and (duplicates := find_duplicates(db, self.plan)):
            raise CheckFailed(listing("MongoDB's unique rules would refuse these:", duplicates))
        self.handed.expiring = count_expiring(db, self.plan)
        for name, count in self.handed.expiring.items():
            self._say(f"TTL will remove {count:,} documents from {name}")

    def _wait_for_jobs(self, fence: Fence) -> None:
        choices = self._choices
        if not choices.fence:  # then nothing holds new claims back, so waiting would prove nothing
            _require_none(fence.running(self._queues))
            return
        if any(queue.running for queue in self._queues):
            fence.gate(self._queues, choices.lock_seconds)
        deadline = time.monotonic() + choices.wait_seconds
        if running := fence.running(self._queues):
            self._say(
                f"New claims are blocked. Waiting for {sum(each.count for each in running):,} "
                f"running jobs"
            )
        while running and time.monotonic() < deadline:
            time.sleep(0.05)
            running = fence.running(self._queues)
        _require_none(running)

    def _note_blind_spots(self) -> None:
        if not self._choices.fence:
            self.handed.notes.append("The source is not fenced: nothing stops its workers but you.")
        elif not self._queues:
            self.handed.notes.append(
                "The plan has no queue, so running jobs are not waited for, and the fence stops "
                "writes but not SELECT ... FOR UPDATE."
            )
        self.handed.notes += [
            f"No field of {queue.layout.name} tells a running job: one that runs in SQL now runs "
            f"again."
            for queue in self._queues
            if not queue.running
        ]


def _require_copied(move: Move, record: dict[str, object]) -> None:
    phase = Phase(str(record.get("phase", Phase.NONE)))
    if phase in (Phase.NONE, Phase.COPYING):
        raise WrongPhase(f"{move.db.name} holds no finished copy. Run `qmigrate copy` first.")
    if phase is Phase.RETURNING:
        raise WrongPhase("A rollback is unfinished. Run `qmigrate rollback` again.")
    move.require_same_source(record)


def _require_none(running: list[RunningJobs]) -> None:
    if running:
        raise Unsafe(
            listing("Jobs are still running in SQL:", running)
            + "\nLet them finish. If their workers are gone, choose --running requeue or keep."
        )


def _finish(move: Move, mover: Mover, handed: Handed) -> Handed:
    """What comes after the pause. Each step is safe to repeat, and a rerun repeats them."""
    if "unfinished" in mover.record:
        plan: Plan = move.stored or require_plan(move.db, None)
        for name in plan.queues if mover.record["unfinished"] != "wait" else ():
            handover = Handover(move.db, plan, name)
            keep = mover.record["unfinished"] == "keep"
            handed.running += handover.stamp_leases() if keep else handover.requeue().matched
        stop_feed(move, mover)
        go_live(move.db, plan)
        mover.update(unfinished=None)
    return handed
