"""The target's record of the migration: its phase, and the plan that it was copied with."""

import os
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from pymongo.collection import Collection
from pymongo.read_concern import ReadConcern

from qmigrate.errors import PlanError, Unsafe, WrongPhase
from qmigrate.plan.file import DEFAULT_PATH, load_plan, plan_from_json
from qmigrate.plan.model import RESERVED_PREFIX, Plan
from qmigrate.runtime.client import Database, Document

RECORD_VERSION = 1
MIGRATION = {"_id": "migration"}  # {version, phase, source, mover, ...}: small, read often
STORED_PLAN = {"_id": "plan"}  # {version, json, inferred}

PlanArgument: TypeAlias = Plan | str | os.PathLike[str] | None


class Phase(StrEnum):
    NONE = "none"
    COPYING = "copying"
    COPIED = "copied"
    FOLLOWING = "following"
    LIVE = "live"
    RETURNING = "returning"

    @property
    def mongodb_owns_jobs(self) -> bool:
        return self in (Phase.NONE, Phase.LIVE)


_NEXT_STEP = {
    Phase.COPYING: "Finish with `qmigrate copy`, then run `qmigrate cutover`.",
    Phase.COPIED: "Run `qmigrate cutover` first.",
    Phase.FOLLOWING: "Run `qmigrate cutover` first.",
    Phase.RETURNING: "Finish with `qmigrate rollback`.",
}


def records(db: Database) -> Collection[Document]:
    return db[RESERVED_PREFIX]


def read_record(db: Database, key: Document | dict[str, str], *, durable: bool = False) -> Document:
    """One of the target's records; empty where there is none. `durable`: as a majority has it."""
    concern = ReadConcern("majority" if durable else "local")
    record = records(db).with_options(read_concern=concern).find_one(key) or {}
    if record.get("version", RECORD_VERSION) > RECORD_VERSION:
        raise Unsafe(f"A newer qmigrate wrote {db.name}.{RESERVED_PREFIX}. Upgrade qmigrate.")
    return record


class Standing(NamedTuple):
    phase: Phase
    draining: bool = False  # a rollback waits for running jobs, whose handlers may still write


def read_standing(db: Database) -> Standing:
    record = read_record(db, MIGRATION)
    if record.get("phase") == Phase.LIVE:
        # A failover can undo a `live` that no majority holds, and then SQL gets the jobs back.
        record = read_record(db, MIGRATION, durable=True)
    return Standing(Phase(record.get("phase", Phase.NONE)), record.get("draining", False))


def read_phase(db: Database) -> Phase:
    return read_standing(db).phase


def require_ownership(phase: Phase) -> None:
    if not phase.mongodb_owns_jobs:
        raise WrongPhase(
            f"MongoDB does not own the jobs: the migration is in phase {phase}. {_NEXT_STEP[phase]}"
        )


def given_plan(plan: PlanArgument) -> Plan | None:
    """The plan named by the caller, else ./qmigrate.toml."""
    if plan is None:
        return load_plan(DEFAULT_PATH) if DEFAULT_PATH.exists() else None
    return plan if isinstance(plan, Plan) else load_plan(plan)


def find_plan(db: Database, plan: PlanArgument) -> Plan | None:
    """The given plan, else the one stored in the target."""
    if given := given_plan(plan):
        return given
    stored = read_record(db, STORED_PLAN)
    return plan_from_json(stored["json"]) if stored else None


def require_plan(db: Database, plan: PlanArgument) -> Plan:
    if found := find_plan(db, plan):
        return found
    raise PlanError(
        f"There is no plan: none was given, there is no ./{DEFAULT_PATH}, and {db.name} stores "
        "none. Write one with `qmigrate plan`, or run `qmigrate copy` first."
    )
