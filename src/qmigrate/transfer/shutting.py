"""Bringing MongoDB to a standstill, for a rollback: claims first, then every other write."""

import time

from qmigrate.errors import Unsafe
from qmigrate.plan.model import Plan
from qmigrate.runtime.bootstrap import stop_ttl
from qmigrate.runtime.client import MAJORITY, Database, Document
from qmigrate.runtime.intents import intents
from qmigrate.runtime.phase import Phase
from qmigrate.runtime.queue.commands import Commands
from qmigrate.runtime.queue.handover import Handover
from qmigrate.runtime.schema import overlapped
from qmigrate.runtime.sweep import finish_deletes
from qmigrate.runtime.target import TRUSTED_SECONDS
from qmigrate.runtime.validators import REJECT_ALL, validator_of
from qmigrate.transfer.failover import answered, confirmed, through_failover
from qmigrate.transfer.move import listing
from qmigrate.transfer.mover import Mover

_KEYS_NAMED = 10


def shut_writers_out(mover: Mover, plan: Plan, wait_seconds: float) -> None:
    """Returns once no job runs, no delete is unfinished, and validators reject every write."""
    db, deadline = mover.db, time.monotonic() + wait_seconds
    # Until a cutover has settled them, the jobs that were running in SQL have no worker here.
    leased_only = mover.record.get("unfinished", "wait") != "wait"

    def attempt() -> bool:
        mover.update(phase=Phase.RETURNING, decided=None, draining=True)
        stop_ttl(db, plan)
        if _running(db, plan, leased_only):
            _set_validators(db, plan, shut=False)  # an earlier try may have shut a job out
        while running := _running(db, plan, leased_only):
            if time.monotonic() > deadline:
                raise Unsafe(
                    listing("Jobs are still running in MongoDB:", running)
                    + "\nLet them finish, or raise --wait-timeout."
                )
            time.sleep(0.1)
            for name in plan.queues:
                Handover(db, plan, name).reap()
        mover.update(draining=None)
        # A worker may still trust the phase that it last read.
        time.sleep(TRUSTED_SECONDS[Phase.LIVE] + 0.1)
        if _running(db, plan, leased_only):
            return False
        if _is_deleting(db, plan):
            _set_validators(db, plan, shut=False)
            finish_deletes(db, plan)
        _set_validators(db, plan, shut=True)
        return not (_running(db, plan, leased_only) or _is_deleting(db, plan))

    while not through_failover()(attempt):
        pass  # a claim or a delete slipped in


def _running(db: Database, plan: Plan, leased_only: bool) -> list[str]:
    lines = []
    for name, queue in plan.queues.items():
        filters = Commands(plan, name).filters
        which = filters.leased if leased_only else filters.running
        if jobs := db[queue.collection].find(which, {"_id": 1}, limit=_KEYS_NAMED).to_list():
            lines.append(f"{name}: keys {', '.join(str(job['_id']) for job in jobs)}")
    return lines


def _is_deleting(db: Database, plan: Plan) -> bool:
    return bool(intents(db).find_one({"collection": {"$in": list(plan.collections)}}, ["_id"]))


def _set_validators(db: Database, plan: Plan, *, shut: bool) -> None:
    existing = set(db.list_collection_names()) & plan.collections.keys()

    def change(name: str) -> None:
        command: Document = {
            "collMod": name,
            "validator": REJECT_ALL if shut else validator_of(plan.collections[name]),
            "validationLevel": "strict",
            "validationAction": "error",
            "writeConcern": MAJORITY.document,
        }
        with answered():
            confirmed(db.command(command, codec_options=db.codec_options))

    overlapped(change, [name for name in existing if plan.collections[name].table])
