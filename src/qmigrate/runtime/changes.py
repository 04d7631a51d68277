"""What differs between a plan and a target, as a list of changes. Pure."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import msgspec

from qmigrate.errors import AccessDenied, CheckFailed
from qmigrate.plan.model import Plan
from qmigrate.runtime.client import Document
from qmigrate.runtime.expiry import Lifetimes
from qmigrate.runtime.indexes import (
    planned_indexes,
    same_shape,
    same_value,
    specification,
    ttl_specification,
)
from qmigrate.runtime.validators import is_ours, validator_of

Kind = Literal["collection", "validator", "index", "ttl", "counter", "shard key"]
Action = Literal["create", "update", "make unique", "make plain", "lengthen", "shorten", "retire"]
# "waiting" is as it should be until cutover; "held" is a difference that this run may not mend.
State = Literal["pending", "done", "waiting", "held", "conflict", "denied"]

EXPIRE = "expireAfterSeconds"


class SchemaConflict(CheckFailed):
    """An index or validator in the target stands in the way of the plan's."""


class Change(msgspec.Struct, omit_defaults=True):
    collection: str
    kind: Kind
    name: str
    action: Action
    state: State
    note: str = ""
    definition: Document = {}
    seconds: int | None = None  # a TTL's lifetime
    expiring: int | None = None  # how many documents a new or shorter TTL removes

    @property
    def remark(self) -> str:
        if self.note or self.seconds is None:
            return self.note
        removals = "" if self.expiring is None else f"; {self.expiring:,} documents go now"
        return f"after {timedelta(seconds=self.seconds)}{removals}"

    def __str__(self) -> str:
        subject = ".".join(part for part in (self.collection, self.name) if part)
        return f"{self.kind} {subject}: {self.note or self.action}"


class Report(msgspec.Struct):
    changes: list[Change]

    @property
    def problems(self) -> list[Change]:
        return [change for change in self.changes if change.state in ("conflict", "denied")]

    @property
    def drift(self) -> list[Change]:
        return [change for change in self.changes if change.state not in ("done", "waiting")]

    @property
    def ok(self) -> bool:
        return not self.problems

    def require_ok(self) -> None:
        if problems := self.problems:
            denied = all(problem.state == "denied" for problem in problems)
            error = AccessDenied if denied else SchemaConflict
            raise error("\n".join(map(str, problems)), changes=self.changes)


@dataclass(frozen=True)
class Goal:
    """How far towards the plan one run takes the target."""

    unique: bool | None = True  # False: unique indexes stand as plain ones; None: either will do
    ttl: bool = True
    moving: bool = False  # the mover may rebuild an index to change its uniqueness
    shorten: bool = False  # may shorten, revive or retire a TTL


@dataclass(frozen=True)
class Found:
    """One collection, as the server lists it."""

    validator: Document
    enforced: bool
    indexes: dict[str, Document]


def collection_changes(
    plan: Plan, name: str, found: Found | None, goal: Goal, lifetimes: Lifetimes, *, swept: bool
) -> Iterator[Change]:
    collection = plan.collections[name]
    validator = validator_of(collection)
    if found is None:
        yield Change(name, "collection", "", "create", "pending", definition=validator)
    elif validator and not is_ours(found.validator):
        note = "the collection has a validator of its own. Move it to the plan's checks, remove it."
        yield Change(name, "validator", "", "update", "conflict", note)
    elif is_ours(found.validator) and not (
        found.enforced and same_value(validator, found.validator)
    ):
        yield Change(name, "validator", "", "update", "pending", definition=validator)

    existing = found.indexes if found else {}
    specs = {own: specification(own, index) for own, index in planned_indexes(plan, name).items()}
    for spec in specs.values():
        if change := _index_change(name, spec, existing, goal):
            yield change
    for rule, ttl in collection.ttl.items():
        specs[rule] = spec = ttl_specification(rule, ttl, specs | existing)
        if swept and (change := _index_change(name, spec, existing, goal)):
            yield change
        recorded = lifetimes.get((name, rule), 0)
        standing = existing.get(rule)
        change = Change(name, "ttl", rule, "create", "pending", seconds=ttl.after_seconds)
        if swept:
            in_force = lifetimes.get((name, rule))
        else:
            change.definition = spec
            in_force = standing.get(EXPIRE) if standing else None
            if standing and not same_shape(spec, standing):
                change.state, change.note = "conflict", _DIFFERS
                yield change
                continue
        if _settle_ttl(change, in_force, recorded, (name, rule) in lifetimes, goal):
            yield change
    for (owner, rule), seconds in lifetimes.items():
        if owner == name and rule not in collection.ttl and seconds is not None:
            change = Change(name, "ttl", rule, "retire", "pending")
            if not goal.shorten:
                change.state = "held"
                change.note = "is in force, but not in this plan. `qmigrate bootstrap` stops it."
            yield change


_DIFFERS = (
    "an index of this name has another definition, and was left alone. "
    "Drop it, or give the plan's index a new name."
)


def _standing(spec: Document, existing: dict[str, Document]) -> Document | None:
    """The index of this name, else one that does the same work under another."""
    twins = (
        other
        for other in existing.values()
        if same_shape(spec, other) and bool(other.get("unique")) == bool(spec.get("unique"))
    )
    return existing.get(spec["name"]) or next(twins, None)


def _index_change(
    collection: str, spec: Document, existing: dict[str, Document], goal: Goal
) -> Change | None:
    standing = _standing(spec, existing)
    planned_unique = bool(spec.get("unique"))
    if goal.unique is False:
        spec = {key: value for key, value in spec.items() if key != "unique"}
    change = Change(collection, "index", spec["name"], "create", "pending", definition=spec)
    if standing is None:
        return change
    unique, prepared = bool(standing.get("unique")), bool(standing.get("prepareUnique"))
    expires = EXPIRE in standing and standing["name"] == spec["name"]
    if same_shape(spec, standing) and not expires:
        if planned_unique and goal.unique is False and (unique or prepared):
            change.action, change.name = "make plain", standing["name"]
            return change
        if unique == bool(spec.get("unique")) or (planned_unique and goal.unique is None):
            return None
        if planned_unique and (goal.moving or prepared):
            change.action = "make unique"
            return change
    change.state, change.note = "conflict", _DIFFERS
    return change


def _settle_ttl(
    change: Change, in_force: int | None, recorded: int | None, known: bool, goal: Goal
) -> bool:
    """Fill in what a TTL rule needs. False where it needs nothing."""
    assert change.seconds is not None
    if not goal.ttl:
        change.state, change.note = "waiting", "starts at cutover"
        return True
    if known and in_force == recorded == change.seconds:
        return False
    if in_force is not None:
        change.action = "shorten" if change.seconds < in_force else "lengthen"
    if not goal.shorten and (recorded is None or change.seconds < max(recorded, in_force or 0)):
        change.state = "held"
        change.note = "would remove documents sooner, so only `qmigrate bootstrap` applies it."
    return True
