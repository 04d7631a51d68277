"""What must hold before a cutover pauses anyone."""

from dataclasses import dataclass

from qmigrate.catalog.layout import Layout, layouts_of
from qmigrate.errors import CheckFailed, Unsafe, WrongPhase
from qmigrate.plan.model import Plan
from qmigrate.runtime.audit import plan_checks
from qmigrate.runtime.bootstrap import converge, count_expiring, find_duplicates, finish_load
from qmigrate.runtime.client import Document
from qmigrate.runtime.phase import Phase
from qmigrate.runtime.probe import verify
from qmigrate.source.live import QueueTable
from qmigrate.transfer.copy import adopt_plan
from qmigrate.transfer.failover import through_failover
from qmigrate.transfer.move import Move, listing
from qmigrate.translate.findings import open_findings


@dataclass(frozen=True)
class Scope:
    """What a cutover hands over."""

    plan: Plan
    layouts: list[Layout]
    queues: list[QueueTable]

    def blind_spots(self, *, fenced: bool) -> list[str]:
        notes = []
        if not fenced:
            notes.append("The source is not fenced: nothing stops its workers but you.")
        elif not self.queues:
            notes.append(
                "The plan has no queue, so running jobs are not waited for, and the fence stops "
                "writes but not SELECT ... FOR UPDATE."
            )
        return notes + [
            f"No field of {queue.layout.name} tells a running job: one that runs in SQL now runs "
            "again."
            for queue in self.queues
            if not queue.running
        ]


def require_copied(move: Move, record: Document) -> None:
    phase = Phase(record.get("phase", Phase.NONE))
    if phase in (Phase.NONE, Phase.COPYING):
        raise WrongPhase(f"{move.db.name} holds no finished copy. Run `qmigrate copy` first.")
    if phase is Phase.RETURNING:
        raise WrongPhase("A rollback is unfinished. Run `qmigrate rollback` again.")
    move.require_same_source(record)


def check_from_outside(
    move: Move, record: Document, accept: tuple[str, ...], *, fenced: bool
) -> Scope:
    """What needs no lease, and so leaves a follower undisturbed."""
    if record["phase"] == Phase.FOLLOWING:
        move.source.require("--follow")
        move.require_same_mapping("Run `qmigrate copy --follow` again with this plan.")
    with move.source.snapshot(move.selection) as snapshot:
        catalog = snapshot.catalog
    plan = move.plan_to_check(catalog)
    layouts = {layout.name: layout for layout in layouts_of(catalog, plan)}
    queues = [
        QueueTable(layouts[queue.collection], queue.running.filter)
        for queue in plan.queues.values()
        if queue.collection in layouts
    ]
    settled = False
    if fenced:
        with move.source.fence(record["id"], 0) as fence:
            fence.check(list(layouts.values()))
            # An earlier run settled the findings before its fence altered the catalog.
            settled = fence.state() == "closed"
    elif snapshot.fenced == record["id"]:
        raise Unsafe(
            "An unfinished cutover has left its fence in the source. Finish it without "
            "--no-fence, or run `qmigrate rollback`."
        )
    if not settled and (findings := open_findings(catalog, plan, accept)):
        raise Unsafe(
            listing("These findings need you first:", (f"{f.name}: {f.detail}" for f in findings))
            + "\nSettle each, then name it with --accept or under `accept` in the plan.",
            open_findings=[finding.name for finding in findings],
        )
    verify(move.db, Plan(version=plan.version)).require_ok()  # the probe alone
    return Scope(plan, list(layouts.values()), queues)


def build_rules(move: Move, plan: Plan, *, unique: bool) -> None:
    """The plan may have changed since the copy, and a rollback leaves its own validators."""
    adopt_plan(move, plan)
    through_failover()(finish_load, move.db, plan, unique=unique).require_ok()


def check_rules(move: Move, plan: Plan, *, built: bool) -> dict[str, int]:
    """Gives how many documents TTL will remove, by collection."""
    db, say = move.db, move.progress.step
    drift = [] if built else converge(db, plan, dry_run=True).drift
    # Only a changed plan's own indexes are dropped to settle a conflict.
    if drift and (plan != move.stored or all(change.state != "conflict" for change in drift)):
        say(f"Indexes and validators that a cutover builds first: {len(drift):,}")
    else:
        for check in plan_checks(plan, data=False).values():
            through_failover()(check, db, plan)
    # A follower passes through duplicates when rows swap values, but does not stay there.
    if through_failover()(find_duplicates, db, plan) and (duplicates := find_duplicates(db, plan)):
        raise CheckFailed(listing("MongoDB's unique rules would refuse these:", duplicates))
    expiring = through_failover()(count_expiring, db, plan)
    for name, count in expiring.items():
        say(f"Documents that TTL will remove from {name}: {count:,}")
    return expiring
