"""The checks that `verify` adds when it has a plan. Each returns a remark, or raises."""

from collections.abc import Callable
from typing import Any

from qmigrate.errors import CheckFailed
from qmigrate.plan.model import Plan
from qmigrate.runtime.bootstrap import converge
from qmigrate.runtime.client import Database
from qmigrate.runtime.intents import DECIDED, IDLE_SECONDS, idle_for, intents
from qmigrate.runtime.owners import set_owners
from qmigrate.runtime.parents import Parents
from qmigrate.runtime.queue.query_plans import unindexed_claims
from qmigrate.runtime.target import Target

_KEYS_SHOWN = 5


def plan_checks(plan: Plan, *, data: bool) -> dict[str, Callable[[Database, Plan], str]]:
    checks: dict[str, Callable[[Database, Plan], str]] = {"indexes and validators": _schema_matches}
    if plan.queues:
        checks["claims use an index"] = _claims_use_indexes
    checks["no stuck delete"] = _nothing_stuck
    if data:
        checks["no orphans"] = _no_orphans
    return checks


def _schema_matches(db: Database, plan: Plan) -> str:
    drift = converge(db, plan, dry_run=True).drift
    _refuse("The target differs from the plan. Run `qmigrate bootstrap`.", list(map(str, drift)))
    return f"collections: {len(plan.collections):,}"


def _claims_use_indexes(db: Database, plan: Plan) -> str:
    faults = [fault for queue in plan.queues for fault in unindexed_claims(db, plan, queue)]
    _refuse("A claim would slow down as jobs pile up.", faults)
    return f"queues: {', '.join(plan.queues)}"


def _nothing_stuck(db: Database, plan: Plan) -> str:
    stuck = intents(db).find(DECIDED | idle_for(IDLE_SECONDS), limit=_KEYS_SHOWN)
    lines = [f"{record['collection']}, key {record['rows'][0]['_id']}" for record in stuck]
    _refuse("A delete or update was interrupted. Run `qmigrate sweep`.", lines)
    return ""


def _no_orphans(db: Database, plan: Plan) -> str:
    target = Target(db, plan)
    counts: dict[str, int] = {}
    keys: dict[str, list[Any]] = {}
    read = 0
    for name in filter(target.links.out_of, plan.collections):
        copies = target.links.copies_in(name)
        for batch in target.batches(name, {}, also=[copy.field for copy in copies]):
            read += len(batch)
            parents = Parents(target)
            faults = {
                f"{link} points at nothing": parents.dangling(link, batch)
                for link in target.links.out_of(name)
            }
            for copy in copies:
                fault = f"{name}.{copy.field} differs from the owner's"
                faults[fault] = set_owners(parents, copy, batch)
            for fault, rows in faults.items():
                counts[fault] = counts.get(fault, 0) + len(rows)
                keys[fault] = [*keys.get(fault, ()), *(row["_id"] for row in rows)][:_KEYS_SHOWN]
    lines = [
        f"{fault}: {count:,} found, with keys such as {', '.join(map(str, keys[fault]))}"
        for fault, count in counts.items()
        if count
    ]
    _refuse("References are broken. Run `qmigrate sweep`, then mend what remains.", lines)
    return f"documents read: {read:,}"


def _refuse(heading: str, faults: list[str]) -> None:
    if faults:
        raise CheckFailed("\n  ".join([heading, *faults]))
