"""`qmigrate rollback`: return the jobs to SQL, and take out all that qmigrate put there.

MongoDB's writers are shut out before the source's fence comes down, and stay shut out.
"""

import time
from dataclasses import dataclass, field

from qmigrate.catalog.layout import layouts_of
from qmigrate.errors import AccessDenied, CheckFailed, Unsafe
from qmigrate.plan.model import Plan
from qmigrate.runtime.bootstrap import go_live, stop_ttl
from qmigrate.runtime.client import MAJORITY, Database
from qmigrate.runtime.counters import read_counters
from qmigrate.runtime.phase import Phase, require_plan
from qmigrate.runtime.queue.handover import Handover
from qmigrate.runtime.schema import may_modify_collections, overlapped
from qmigrate.runtime.sweep import finish_deletes
from qmigrate.runtime.target import PHASE_SECONDS
from qmigrate.runtime.validators import REJECT_ALL, validator_of
from qmigrate.transfer.compare import compare_expiring
from qmigrate.transfer.copy import stop_feed
from qmigrate.transfer.edits import MISFITS, edits_for
from qmigrate.transfer.move import Move, listing
from qmigrate.transfer.mover import FOLLOW, LeaseTaken, Mover, hold_lease
from qmigrate.transfer.results import TableResult
from qmigrate.transfer.tampering import digest_records, stored_digests


@dataclass
class Returned:
    was: Phase
    changes: list[TableResult] = field(default_factory=list)


def rollback(
    move: Move, *, write_back: bool = False, wait_seconds: float = 300, lock_seconds: float = 10
) -> Returned:
    if write_back:
        move.source.require("--write-back")
    with hold_lease(move.db, "rollback", relieve=FOLLOW) as mover:
        move.require_same_source(mover.record)
        returned = Returned(mover.phase)
        with move.source.fence(mover.record["id"], mover.record["term"]) as fence:
            fence.state()  # refuses a source that is fenced for another target
            if mover.phase in (Phase.LIVE, Phase.RETURNING) and not _is_decided(move, mover):
                returned.changes = _Return(
                    move, mover, write_back, wait_seconds, lock_seconds
                ).run()
            fence.lift(lock_seconds)
        stop_feed(move, mover)
        if mover.phase is Phase.RETURNING:
            digests = stored_digests(move.db, mover.record["collections"])
            mover.update(
                phase=Phase.COPIED, digests=digests, decided=None, unfenced=None, unfinished=None
            )
        return returned


def _is_decided(move: Move, mover: Mover) -> bool:
    """Whether an earlier run got so far that SQL may be at work again, and must not be written."""
    decided = mover.record.get("decided")
    return decided is not None and (not decided or move.source.was_committed(decided["receipt"]))


class _Return:
    def __init__(
        self, move: Move, mover: Mover, write_back: bool, wait_seconds: float, lock_seconds: float
    ) -> None:
        self._move, self._mover, self._write_back = move, mover, write_back
        self._wait_seconds, self._lock_seconds = wait_seconds, lock_seconds
        self._plan: Plan = move.given or move.stored or require_plan(move.db, None)

    def run(self) -> list[TableResult]:
        db, mover = self._move.db, self._mover
        if not may_modify_collections(db):
            raise AccessDenied(
                "Shutting MongoDB's writers out needs collMod. Use a user who has dbAdmin."
            )
        if not self._write_back and mover.phase is Phase.LIVE:
            self._bring_back(rehearse=True)  # a refusal need not disturb the workers
        mover.update(phase=Phase.RETURNING, decided=None)
        try:
            self._stop_writers()
            return self._bring_back(rehearse=False)
        except LeaseTaken:
            raise
        except (CheckFailed, Unsafe, KeyboardInterrupt):
            if "decided" not in mover.record:  # SQL is untouched, so MongoDB goes on as the owner
                mover.update(phase=Phase.LIVE)
                go_live(db, self._plan)
            raise

    def _stop_writers(self) -> None:
        db, plan = self._move.db, self._plan
        queues = [Handover(db, plan, name) for name in plan.queues]
        time.sleep(2 * PHASE_SECONDS)  # a worker may still trust the phase that it last read
        deadline = time.monotonic() + self._wait_seconds
        stop_ttl(db, plan)
        while True:
            if not any(queue.count_running() for queue in queues):
                finish_deletes(db, plan)
                _set_validators(db, plan, shut=True)
                if not any(queue.count_running() for queue in queues):
                    return
            # A claim slipped in, or an earlier run shut the door on a running job.
            _set_validators(db, plan, shut=False)
            if time.monotonic() > deadline:
                keys = [
                    f"{name}: keys {', '.join(map(str, q.running_keys()))}"
                    for name, q in zip(plan.queues, queues, strict=True)
                    if q.count_running()
                ]
                raise Unsafe(
                    listing("Jobs are still running in MongoDB:", keys)
                    + "\nLet them finish, or raise --wait-timeout."
                )
            time.sleep(0.1)
            for queue in queues:
                queue.reap()

    def _bring_back(self, *, rehearse: bool) -> list[TableResult]:
        move, mover = self._move, self._mover
        with move.source.snapshot(self._plan.source) as snapshot:
            plan = move.plan_to_check(snapshot.catalog)
            layouts = layouts_of(snapshot.catalog, plan)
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
        if not self._write_back:
            mover.update(decided={})
            return results
        with move.source.write_back(
            mover.record["id"], mover.record["term"], layouts, self._lock_seconds
        ) as writer:
            if failures := writer.apply(edits):
                raise CheckFailed(
                    listing(MISFITS, (f"{table}, key {key}: {why}" for table, key, why in failures))
                )
            for layout in layouts if changed else ():
                if writer.count(layout) < move.setting.target(layout).count():
                    raise CheckFailed(
                        f"A cascade in SQL would remove rows that {layout.name} still holds, so "
                        f"nothing "
                        "was changed. `qmigrate verify --data` names such orphans."
                    )
            writer.advance_sequences(read_counters(move.db))
            mover.update(decided={"receipt": writer.receipt})
        return results

    def _source_moved_on(self, results: list[TableResult]) -> bool:
        """Without a fence SQL may have changed too, and its changes must not be undone."""
        at_cutover = self._mover.record.get("unfenced")
        if at_cutover is None or digest_records(results) == at_cutover:
            return False
        if stored_digests(self._move.db, [each["collection"] for each in at_cutover]) != at_cutover:
            raise Unsafe(
                "The source was not fenced, and both sides have changed since the cutover, so "
                "neither "
                "can be brought level with the other. After a rehearsal, drop the MongoDB database."
            )
        return True


def _changes(result: TableResult) -> str:
    counts = f"{result.extra:,} inserted, {result.different:,} updated, {result.missing:,} deleted"
    return f"{result.collection}: {counts}"


def _set_validators(db: Database, plan: Plan, *, shut: bool) -> None:
    existing = set(db.list_collection_names()) & plan.collections.keys()

    def change(name: str) -> None:
        validator = REJECT_ALL if shut else validator_of(plan.collections[name])
        db.command(
            "collMod",
            name,
            validator=validator,
            validationLevel="strict",
            validationAction="error",
            writeConcern=MAJORITY.document,
        )

    overlapped(change, [name for name in existing if plan.collections[name].table])
