"""`qmigrate rollback`: return the jobs to SQL, and take out all that qmigrate put there.

MongoDB's writers are shut out before the source's fence comes down, and stay shut out.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from qmigrate.catalog.layout import Layout, layouts_of
from qmigrate.errors import AccessDenied, CheckFailed, QmigrateError, Unsafe
from qmigrate.plan.model import Plan
from qmigrate.runtime.bootstrap import go_live
from qmigrate.runtime.counters import read_counters
from qmigrate.runtime.expiry import read_lifetimes
from qmigrate.runtime.phase import Phase, require_plan
from qmigrate.runtime.schema import may_modify_collections
from qmigrate.source.live import Edit, Fence
from qmigrate.transfer.compare import compare_expiring
from qmigrate.transfer.copy import stop_feed
from qmigrate.transfer.edits import MISFITS, edits_for
from qmigrate.transfer.failover import target_errors, through_failover
from qmigrate.transfer.move import Move, listing
from qmigrate.transfer.mover import FOLLOW, LeaseTaken, Mover, hold_lease
from qmigrate.transfer.results import TableResult
from qmigrate.transfer.shutting import shut_writers_out
from qmigrate.transfer.tampering import digest_records, stored_digests

# What the record's `decided` says comes next. From then on, SQL may be at work again.
_LIFT, _COMMIT = "lift", "commit"
_STUCK = "If the rollback is unfinished, neither side may work. Run `qmigrate rollback` again."


@dataclass
class Returned:
    was: Phase
    changes: list[TableResult] = field(default_factory=list)


def rollback(
    move: Move, *, write_back: bool = False, wait_seconds: float = 300, lock_seconds: float = 10
) -> Returned:
    if write_back:
        move.source.require("--write-back")
    with hold_lease(move.db, "rollback", relieve=FOLLOW) as mover, _told_if_stuck(move, mover):
        move.require_same_source(mover.record)
        returned = Returned(mover.phase)
        with move.source.fence(mover.record["id"], mover.record["term"]) as fence:
            is_open = fence.state() == "open"  # refuses a fence that is another target's
            # A write-back lifts the fence as it commits, and must never run over newer work.
            decided = mover.record.get("decided")
            is_decided = decided == _LIFT or (decided == _COMMIT and is_open)
            if mover.phase is Phase.LIVE or (mover.phase is Phase.RETURNING and not is_decided):
                steps = _Return(move, mover, fence, write_back, wait_seconds, lock_seconds)
                returned.changes = steps.run()
            fence.lift(lock_seconds)
        stop_feed(move, mover)
        if mover.phase is Phase.RETURNING:
            digests = stored_digests(move.db, mover.record["collections"])
            mover.update(
                phase=Phase.COPIED, digests=digests, decided=None, unfenced=None, unfinished=None
            )
        return returned


@contextmanager
def _told_if_stuck(move: Move, mover: Mover) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if mover.phase is Phase.RETURNING:
            move.progress.step(_STUCK)
        raise


class _Return:
    def __init__(
        self,
        move: Move,
        mover: Mover,
        fence: Fence,
        write_back: bool,
        wait_seconds: float,
        lock_seconds: float,
    ) -> None:
        self._move, self._mover, self._fence, self._write_back = move, mover, fence, write_back
        self._wait_seconds, self._lock_seconds = wait_seconds, lock_seconds
        self._plan: Plan = move.given or move.stored or require_plan(move.db, None)
        self._decided = False

    def run(self) -> list[TableResult]:
        mover = self._mover
        self._check()
        if not self._write_back and mover.phase is Phase.LIVE:
            self._bring_back(rehearse=True)  # a refusal need not disturb the workers
        try:
            shut_writers_out(mover, self._plan, self._wait_seconds)
            return self._bring_back(rehearse=False)
        except LeaseTaken:
            raise
        except BaseException:
            if not self._decided:
                self._resume()
            raise

    def _check(self) -> None:
        move = self._move
        if not may_modify_collections(move.db):
            raise AccessDenied(
                "Shutting MongoDB's writers out needs collMod. Use a user who has dbAdmin."
            )
        # Or rows that were never copied, or have expired, would pass for deleted ones.
        move.require_same_mapping("Give that plan with --plan, or none: the target stores it.")
        planned = {(name, rule) for name, c in self._plan.collections.items() for rule in c.ttl}
        if unknown := [
            f"{name}: {rule}"
            for (name, rule), seconds in read_lifetimes(move.db).items()
            if seconds is not None and (name, rule) not in planned
        ]:
            heading = "These TTL rules are in force, but not in the plan:"
            raise Unsafe(f"{listing(heading, unknown)}\nGive the application's plan with --plan.")
        fenced = "unfenced" not in self._mover.record
        if self._write_back and fenced and self._fence.state() != "closed":
            raise Unsafe(
                "The cutover's fence is gone, so SQL may have changed too, and --write-back "
                "would undo that. Check the source's URL; `qmigrate compare` names the rows."
            )

    def _resume(self) -> None:
        """SQL is untouched, so MongoDB goes on as the owner."""
        move, mover = self._move, self._mover
        try:
            with move.source.errors(), target_errors():
                mover.update(phase=Phase.LIVE, decided=None, draining=None)
                through_failover()(go_live, move.db, self._plan)
                if "unfenced" in mover.record:
                    self._fence.lift(self._lock_seconds)  # a write-back's bare record
        except QmigrateError:
            if mover.phase is Phase.LIVE:  # with validators that may still reject everything
                move.progress.step(_STUCK)

    def _bring_back(self, *, rehearse: bool) -> list[TableResult]:
        move = self._move
        with move.source.snapshot(self._plan.source) as snapshot:
            plan = move.plan_to_check(snapshot.catalog)
            layouts = layouts_of(snapshot.catalog, plan)
            if self._fence.state() != "open":
                self._fence.check(layouts)  # or a denial would leave both sides shut
            results = compare_expiring(move, snapshot, plan, complete=self._write_back)
            if self._source_moved_on(results):
                results = []
            changed = [result for result in results if result.unequal]
            if changed and not self._write_back:
                raise Unsafe(
                    listing(
                        "MongoDB has changed since the cutover, and stays the owner:",
                        map(_changes, changed),
                    )
                    + "\nTo bring this back into SQL, add --write-back."
                )
            edits = edits_for(move, snapshot, layouts, results) if changed else iter(())
        if rehearse:
            return results
        if self._write_back:
            self._write(layouts, edits, check_counts=bool(changed))
        else:
            self._decide(_LIFT)
        return results

    def _write(self, layouts: list[Layout], edits: Iterable[Edit], *, check_counts: bool) -> None:
        move, record = self._move, self._mover.record
        counters = read_counters(move.db)
        counts = [
            (layout, through_failover()(move.setting.target(layout).count))
            for layout in (layouts if check_counts else ())
        ]
        with move.source.write_back(
            record["id"], record["term"], layouts, self._lock_seconds
        ) as writer:
            if failures := writer.apply(edits):
                raise CheckFailed(
                    listing(MISFITS, (f"{table}, key {key}: {why}" for table, key, why in failures))
                )
            for layout, count in counts:
                if writer.count(layout) < count:
                    raise CheckFailed(
                        f"A cascade in SQL would remove rows that {layout.name} still holds, so "
                        "nothing was changed. `qmigrate verify --data` names such orphans."
                    )
            writer.advance_sequences(counters)
            self._decide(_COMMIT)

    def _decide(self, step: str) -> None:
        self._mover.update(decided=step)
        self._decided = True

    def _source_moved_on(self, results: list[TableResult]) -> bool:
        """Without a fence SQL may have changed too, and its changes must not be undone."""
        at_cutover = self._mover.record.get("unfenced")
        if at_cutover is None or digest_records(results) == at_cutover:
            return False
        if stored_digests(self._move.db, [each["collection"] for each in at_cutover]) != at_cutover:
            raise Unsafe(
                "The source was not fenced, and both sides have changed since the cutover, so "
                "neither can be brought level with the other. After a rehearsal, drop the MongoDB "
                "database."
            )
        return True


def _changes(result: TableResult) -> str:
    counts = f"{result.extra:,} inserted, {result.different:,} updated, {result.missing:,} deleted"
    return f"{result.collection}: {counts}"
