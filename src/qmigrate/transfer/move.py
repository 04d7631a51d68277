"""What every command with a source and a target starts from: both connections, and the plan."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from pymongo import WriteConcern

from qmigrate.catalog.model import Catalog
from qmigrate.errors import CheckFailed, PlanError, Unsafe
from qmigrate.plan.file import plan_from_json, plan_to_json
from qmigrate.plan.model import Plan, Selection
from qmigrate.runtime.client import MAJORITY, Database, Document, open_database
from qmigrate.runtime.phase import (
    RECORD_VERSION,
    STORED_PLAN,
    PlanArgument,
    given_plan,
    read_record,
    records,
)
from qmigrate.source.engine import Source, open_source
from qmigrate.transfer.failover import ANSWER_SECONDS, target_errors
from qmigrate.transfer.passes import Setting
from qmigrate.transfer.results import SILENT, Progress
from qmigrate.transfer.workers import Effort
from qmigrate.translate.drift import drift
from qmigrate.translate.infer import infer_plan
from qmigrate.translate.queues import queue_findings

_LISTED = 10


@dataclass
class Move:
    source: Source
    identity: str
    db: Database
    setting: Setting
    given: Plan | None
    stored: Plan | None
    inferred: bool  # whether the stored plan is nobody's choice

    @property
    def progress(self) -> Progress:
        return self.setting.progress

    @property
    def selection(self) -> Selection:
        plan = self.given or self.stored
        return plan.source if plan else Selection()

    def plan_to_copy(self, catalog: Catalog) -> Plan:
        """A plan that was only inferred follows the source's schema; a person's does not."""
        chosen = self.given or (None if self.inferred else self.stored)
        if chosen is None:
            plan = infer_plan(catalog)
            for finding in queue_findings(catalog, plan, []):
                if finding.kind in ("queue-assumed", "library") and plan != self.stored:
                    self.progress.step(finding.detail)
            return plan
        if differences := drift(catalog, chosen):
            raise PlanError(
                listing("The plan does not fit the source:", differences), drift=differences
            )
        return chosen

    def plan_to_check(self, catalog: Catalog) -> Plan:
        if self.given or self.stored is None or not self.inferred:
            return self.plan_to_copy(catalog)
        if differences := drift(catalog, self.stored):
            heading = "The source's schema has changed. Run `qmigrate copy` again:"
            raise CheckFailed(listing(heading, differences), drift=differences)
        return self.stored

    def require_same_mapping(self, remedy: str) -> None:
        """Where documents are not made afresh, the given plan must read them as they were made."""
        if self.given and self.stored and (changes := list(_remapped(self.stored, self.given))):
            heading = "The plan differs from the one that the documents were copied with:"
            raise Unsafe(f"{listing(heading, changes)}\n{remedy}")

    def store_plan(self, plan: Plan) -> None:
        self.inferred = self.given is None and (self.stored is None or self.inferred)
        self.stored = plan
        record = {"version": RECORD_VERSION, "json": plan_to_json(plan), "inferred": self.inferred}
        records(self.db).replace_one(STORED_PLAN, record, upsert=True)

    def require_same_source(self, record: Document, remedy: str = "Check both URLs.") -> None:
        if record.get("source", self.identity) != self.identity:
            raise Unsafe(
                f"{self.db.name} was copied from another database, {record['source']}, and this "
                f"source is {self.identity}. {remedy}"
            )


@contextmanager
def open_move(
    source_url: str,
    target_url: str,
    plan: PlanArgument = None,
    effort: Effort | None = None,
    progress: Progress = SILENT,
) -> Iterator[Move]:
    given = given_plan(plan)
    with open_source(source_url) as source, open_database(target_url) as opened, target_errors():
        # With an arbiter, a primary that has lost its secondary stays, and would wait for ever.
        concern = WriteConcern(MAJORITY.document["w"], wtimeout=ANSWER_SECONDS * 1000)
        db = opened.with_options(write_concern=concern)
        record = read_record(db, STORED_PLAN)
        stored = plan_from_json(record["json"]) if record else None
        setting = Setting(db, target_url, effort or Effort(), progress)
        inferred = record.get("inferred", False)
        yield Move(source, source.identity(), db, setting, given, stored, inferred)


def _remapped(before: Plan, now: Plan) -> Iterator[str]:
    """A rule or an index may change, and a column may be new."""
    moved = {name for plan in (before, now) for name, c in plan.collections.items() if c.table}
    for name in sorted(moved):
        old, new = before.collections.get(name), now.collections.get(name)
        if not old or not new:
            yield f"{name} is {'new' if new else 'gone'}"
            continue
        for part in ("table", "schema", "key", "rows", "owners"):
            if getattr(old, part) != getattr(new, part):
                yield f"{name}: {part}"
        for column in sorted(old.columns.keys() & new.columns.keys()):
            for part in ("field", "exclude", "as_", "zone", "exact", "zero_dates"):
                if getattr(old.columns[column], part) != getattr(new.columns[column], part):
                    yield f"{name}.{column}: {part.rstrip('_')}"


def listing(heading: str, items: Iterable[object]) -> str:
    lines = [f"\n  {item}" for item in items]
    more = f"\n  and {len(lines) - _LISTED:,} more" if len(lines) > _LISTED else ""
    return heading + "".join(lines[:_LISTED]) + more
