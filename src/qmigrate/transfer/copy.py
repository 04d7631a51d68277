"""`qmigrate copy`: bring the target level with one snapshot of the source."""

import time
from dataclasses import dataclass

from qmigrate.catalog.layout import layouts_of
from qmigrate.catalog.model import Catalog
from qmigrate.errors import Unsafe, WrongPhase
from qmigrate.plan.model import Plan
from qmigrate.runtime.bootstrap import finish_load, prepare_collections
from qmigrate.runtime.changes import Report
from qmigrate.runtime.client import Database
from qmigrate.runtime.counters import advance_counters
from qmigrate.runtime.indexes import planned_indexes
from qmigrate.runtime.phase import Phase
from qmigrate.runtime.sharding import require_shardable
from qmigrate.runtime.target import TRUSTED_SECONDS
from qmigrate.source.interface import Snapshot
from qmigrate.transfer.failover import through_failover
from qmigrate.transfer.move import Move
from qmigrate.transfer.mover import Mover, hold_lease
from qmigrate.transfer.passes import write_pass
from qmigrate.transfer.results import TableResult
from qmigrate.transfer.tampering import digest_records, require_untouched
from qmigrate.transfer.target import Target


@dataclass(frozen=True)
class Copied:
    plan: Plan
    catalog: Catalog
    tables: list[TableResult]
    schema: Report

    @property
    def refused(self) -> int:
        return sum(table.refused for table in self.tables)

    @property
    def ok(self) -> bool:
        return not self.refused and self.schema.ok


def copy(move: Move, *, overwrite: bool = False) -> Copied:
    with hold_lease(move.db, "copy") as mover:
        require_copyable(move, mover, overwrite)
        with move.source.snapshot(move.selection) as snapshot:
            require_unfenced(mover, snapshot)
            plan = move.plan_to_copy(snapshot.catalog)
            stop_feed(move, mover)
            begin_copy(move, mover, plan, overwrite)
            tables = write_pass(
                move.setting, snapshot, layouts_of(snapshot.catalog, plan), mover.token
            )
        return finish_copy(move, mover, plan, snapshot.catalog, tables)


def require_copyable(move: Move, mover: Mover, overwrite: bool) -> None:
    if mover.phase is Phase.LIVE:
        raise WrongPhase(
            f"{move.db.name} is live: MongoDB owns the jobs, and a copy would undo its work. "
            "To go back to SQL, run `qmigrate rollback`."
        )
    if mover.phase is Phase.RETURNING:
        raise WrongPhase("A rollback is unfinished. Run `qmigrate rollback` again.")
    if "feed" in mover.record:
        move.require_same_source(mover.record, "Run `qmigrate rollback` with the first source.")
    elif not overwrite:
        move.require_same_source(mover.record, "Use another database, or add --overwrite.")


def require_unfenced(mover: Mover, snapshot: Snapshot) -> None:
    if snapshot.fenced == mover.record["id"]:
        raise Unsafe("A cutover is unfinished. Run `qmigrate cutover` or `qmigrate rollback`.")


def stop_feed(move: Move, mover: Mover) -> None:
    if "feed" in mover.record:
        # The phase changes first, so that `following` always has its feed.
        mover.update(phase=Phase.COPIED if mover.phase is Phase.FOLLOWING else mover.phase)
        move.source.feed(mover.record["id"], move.progress.step).drop()
        mover.update(feed=None)


def begin_copy(
    move: Move, mover: Mover, plan: Plan, overwrite: bool, phase: Phase = Phase.COPYING
) -> None:
    """Record that the plan's collections are about to change, and make them ready."""
    require_shardable(move.db, plan, move.progress.step)
    names = [name for name, collection in plan.collections.items() if collection.table]
    if not overwrite:
        require_untouched(move.db, mover.record, names)
    trusted = TRUSTED_SECONDS.get(mover.phase, 0)
    mover.update(phase=phase, source=move.identity, collections=names, digests=None)
    settled_at = time.monotonic() + trusted  # workers trust a phase for so long
    adopt_plan(move, plan)
    time.sleep(max(0, settled_at - time.monotonic()))


def adopt_plan(move: Move, plan: Plan) -> None:
    if move.stored:
        through_failover()(_drop_outdated_indexes, move.db, move.stored, plan)
    move.store_plan(plan)
    through_failover()(prepare_collections, move.db, plan)


def finish_copy(
    move: Move, mover: Mover, plan: Plan, catalog: Catalog, tables: list[TableResult]
) -> Copied:
    """Runs after the snapshot is let go, since building indexes can take long."""
    feed = "feed" in mover.record  # its changes would outdate digests, and pass through duplicates
    mover.update(digests=None if feed else digest_records(tables))
    move.progress.step("Building indexes")
    through_failover()(set_counters, move.db, plan, catalog)
    copied = Copied(
        plan, catalog, tables, through_failover()(finish_load, move.db, plan, unique=not feed)
    )
    if copied.ok:
        mover.update(phase=Phase.FOLLOWING if feed else Phase.COPIED)
    return copied


def set_counters(db: Database, plan: Plan, catalog: Catalog) -> None:
    known = {
        each.name: each.next_value for each in catalog.sequences if each.next_value is not None
    }
    advance_counters(db, {name: known[name] for name in plan.counters if name in known})


def _drop_outdated_indexes(db: Database, before: Plan, plan: Plan) -> None:
    """Those that an earlier copy built, and that the plan now has otherwise or not at all."""
    for name in before.collections.keys() & plan.collections.keys():
        wanted = planned_indexes(plan, name)
        for index_name, index in planned_indexes(before, name).items():
            if wanted.get(index_name) != index:
                Target(db, name).drop_index(index_name)
