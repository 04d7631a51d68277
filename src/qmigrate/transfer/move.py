"""What every command with a source and a target starts from: both connections, and the plan."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from qmigrate.catalog.model import Catalog
from qmigrate.errors import CheckFailed, PlanError, Unsafe
from qmigrate.plan.file import plan_from_json, plan_to_json
from qmigrate.plan.model import Plan, Selection
from qmigrate.runtime.client import Database, Document, open_database
from qmigrate.runtime.phase import (
    RECORD_VERSION,
    STORED_PLAN,
    PlanArgument,
    given_plan,
    read_record,
    records,
)
from qmigrate.source.engine import Source, open_source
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
    with open_source(source_url) as source, open_database(target_url) as db:
        record = read_record(db, STORED_PLAN)
        stored = plan_from_json(record["json"]) if record else None
        setting = Setting(db, target_url, effort or Effort(), progress)
        inferred = record.get("inferred", False)
        yield Move(source, source.identity(), db, setting, given, stored, inferred)


def listing(heading: str, items: Iterable[object]) -> str:
    lines = [f"\n  {item}" for item in items]
    more = f"\n  and {len(lines) - _LISTED:,} more" if len(lines) > _LISTED else ""
    return heading + "".join(lines[:_LISTED]) + more
