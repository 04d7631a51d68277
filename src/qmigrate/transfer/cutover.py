"""`qmigrate cutover`: hand the jobs over, so that at no moment can both sides run them.

The order is the guarantee: the source is fenced before the target is marked live, and the fence
comes down only while a majority is known not to hold `live`.
"""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Literal

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from qmigrate.errors import CheckFailed, QmigrateError, Unreachable, Unsafe
from qmigrate.runtime.bootstrap import go_live, prepare_unique
from qmigrate.runtime.counters import advance_counters
from qmigrate.runtime.phase import MIGRATION, Phase, read_record, require_plan
from qmigrate.runtime.queue.handover import Handover
from qmigrate.source.live import Fence, RunningJobs
from qmigrate.transfer.copy import stop_feed
from qmigrate.transfer.failover import answered, target_errors, through_failover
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
from qmigrate.transfer.readiness import (
    Scope,
    build_rules,
    check_from_outside,
    check_rules,
    require_copied,
)
from qmigrate.transfer.tampering import stored_digests

_UNDO_SECONDS = 20  # long enough for the source to restart
_LEAST_UNDO_PATIENCE = 10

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
    require_copied(move, record)
    if record["phase"] == Phase.LIVE:
        if choices.dry_run:
            return Handed(already_live=True)
        with hold_lease(move.db, "cutover") as mover:
            if mover.phase is not Phase.LIVE:  # a failover undid it, or a rollback came between
                raise Unsafe("The target's phase changed just now. Run `qmigrate cutover` again.")
            return _finish(move, mover, choices, Handed(already_live=True))
    scope = check_from_outside(move, record, choices.accept, fenced=choices.fence)
    steps, plan = _Cutover(move, choices, scope, record["id"]), scope.plan
    if choices.dry_run and record["phase"] == Phase.FOLLOWING and live_mover(move.db):
        return steps.rehearse(ByWatching(move, scope.layouts, record["feed"]["uncovered"]))
    with hold_lease(move.db, "cutover", relieve=FOLLOW) as mover:
        require_copied(move, mover.record)
        if mover.phase is Phase.LIVE:
            return _finish(move, mover, choices, Handed(already_live=True))
        if mover.phase is Phase.FOLLOWING:
            feed = move.source.feed(record["id"], move.progress.step)
            with closing(Follower(move, mover, feed, plan, scope.layouts)) as follower:
                level = ByFeed(move, mover, follower, plan, scope.layouts)
                if choices.dry_run:
                    return steps.rehearse(level)
                steps.hand_over(mover, level)
        elif choices.dry_run:
            return steps.rehearse(ByComparing(move, mover, plan, strict=not choices.fence))
        elif choices.fence:
            steps.hand_over(mover, ByPass(move, mover, plan))
        else:
            steps.hand_over(mover, ByComparing(move, mover, plan, strict=True))
        return _finish(move, mover, choices, steps.handed)


class _Cutover:
    def __init__(self, move: Move, choices: Choices, scope: Scope, migration: str) -> None:
        self._move, self._choices, self._scope, self._migration = move, choices, scope, migration
        self._say = move.progress.step
        self._may_be_fenced = False
        self.handed = Handed(notes=scope.blind_spots(fenced=choices.fence))

    def rehearse(self, level: Rehearsal) -> Handed:
        with level.before_pause():
            self.handed.expiring = check_rules(self._move, self._scope.plan, built=False)
            with self._move.source.fence(self._migration, 0) as fence:
                self.handed.running = sum(each.count for each in fence.running(self._scope.queues))
        self.handed.pause_seconds = level.estimate()
        return self.handed

    def hand_over(self, mover: Mover, level: Levelling) -> None:
        move, choices, scope = self._move, self._choices, self._scope
        term, idle = mover.record["term"], choices.running == "wait"
        with self._undone_on_failure(term), move.source.fence(self._migration, term) as fence:
            if choices.fence and fence.state() != "open":
                # A killed run's. SQL need not stand still for the checks, and it may lack a table.
                self._may_be_fenced = True
                fence.lift(choices.lock_seconds)
            with level.before_pause():
                mover.update()
                build_rules(move, scope.plan, unique=mover.phase is not Phase.FOLLOWING)
                self.handed.expiring = check_rules(move, scope.plan, built=True)
                mover.update()
                self._may_be_fenced = choices.fence
                if idle:
                    self._wait_for_jobs(fence)
            paused, unfenced = time.monotonic(), None
            if choices.fence:
                _require_none(
                    fence.close(scope.layouts, scope.queues, choices.lock_seconds, idle=idle)
                )
            level.in_pause()
            if not choices.fence:  # a rollback must be able to tell which side has changed
                unfenced = stored_digests(move.db, [each.name for each in scope.layouts])
            through_failover()(self._set_counters, fence.sequences())
            through_failover()(prepare_unique, move.db, scope.plan)
            mover.update()  # fails here, and not below, if the lease was lost
        self._mark_live(mover, unfenced)
        self.handed.pause_seconds = time.monotonic() - paused if choices.fence else None

    def _set_counters(self, positions: dict[str, int]) -> None:
        planned = positions.keys() & self._scope.plan.counters.keys()
        with answered():
            advance_counters(self._move.db, {name: positions[name] for name in planned})

    def _mark_live(self, mover: Mover, unfenced: object) -> None:
        try:
            with target_errors():
                running = self._choices.running
                mover.update(phase=Phase.LIVE, unfinished=running, digests=None, unfenced=unfenced)
        except (QmigrateError, KeyboardInterrupt) as error:
            raise Unreachable(
                f"{str(error) or 'Interrupted.'} The target may or may not be live, so the source "
                "stays as it is. Run `qmigrate cutover` again to finish, or `qmigrate rollback`."
            ) from None

    @contextmanager
    def _undone_on_failure(self, term: int) -> Iterator[None]:
        """Safe, since taking the lease was a majority write that found `live` absent."""
        try:
            yield
        except BaseException:
            try:
                if self._may_be_fenced:
                    Retrying(
                        retry=retry_if_exception_type(Unreachable),
                        stop=stop_after_delay(_UNDO_SECONDS),
                        wait=wait_fixed(0.2),
                        reraise=True,
                    )(self._lift, term)
            except (QmigrateError, KeyboardInterrupt) as error:
                self._say(
                    f"The fence could not be removed. {error}\nUnless another cutover has taken "
                    "over, run `qmigrate cutover` or `qmigrate rollback`."
                )
            raise

    def _lift(self, term: int) -> None:
        """On a new connection, since the old one may be what failed."""
        source = self._move.source
        with source.errors(), source.fence(self._migration, term) as fence:
            fence.lift(max(self._choices.lock_seconds, _LEAST_UNDO_PATIENCE))

    def _wait_for_jobs(self, fence: Fence) -> None:
        choices, queues = self._choices, self._scope.queues
        if not choices.fence:  # then nothing holds new claims back, so waiting would prove nothing
            _require_none(fence.running(queues))
            return
        if any(queue.running for queue in queues):
            fence.gate(queues, choices.lock_seconds)
        deadline = time.monotonic() + choices.wait_seconds
        if running := fence.running(queues):
            count = sum(each.count for each in running)
            self._say(f"New claims are blocked. Waiting for {count:,} running jobs")
        while running and time.monotonic() < deadline:
            time.sleep(0.05)
            running = fence.running(queues)
        _require_none(running)


def _require_none(running: list[RunningJobs]) -> None:
    if running:
        raise Unsafe(
            listing("Jobs are still running in SQL:", running)
            + "\nLet them finish. If their workers are gone, choose --running requeue or keep."
        )


def _finish(move: Move, mover: Mover, choices: Choices, handed: Handed) -> Handed:
    """What comes after the pause. Each step is safe to repeat, and a rerun repeats them."""
    if "unfinished" not in mover.record:
        return handed
    plan, running, stuck = (
        move.stored or require_plan(move.db, None),
        mover.record["unfinished"],
        [],
    )
    if running == "requeue" and choices.running == "keep":
        running = "keep"
    try:
        with move.source.errors(), target_errors():
            for name in plan.queues if running != "wait" else ():
                handover = Handover(move.db, plan, name)
                if running == "keep":
                    handed.running += through_failover()(handover.stamp_leases)
                else:
                    tally = through_failover()(handover.requeue)
                    handed.running += tally.matched
                    stuck += [f"{name}, key {key}: {why}" for key, why in tally.refused]
            mover.update()
            through_failover()(go_live, move.db, plan)
            stop_feed(move, mover)
            if stuck:  # with no lease, nothing would ever reap them
                raise CheckFailed(
                    listing(
                        "These jobs could not be made ready, and still count as running:", stuck
                    )
                    + "\nMend them, or leave them to the reaper with --running keep."
                )
            mover.update(unfinished=None)
    except QmigrateError as error:
        error.args = (f"{error}\nMongoDB owns the jobs. Run `qmigrate cutover` again to finish.",)
        error.details["live"] = True
        raise
    return handed
