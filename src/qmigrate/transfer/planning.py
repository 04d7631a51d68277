"""`qmigrate plan`: write the plan or keep the one that is there, and survey the source by it."""

import shlex
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from qmigrate.catalog.layout import layouts_of
from qmigrate.errors import AccessDenied, Unsafe
from qmigrate.plan.file import load_plan
from qmigrate.plan.model import Plan
from qmigrate.plan.stamp import untouched_options, write_stamped
from qmigrate.plan.writer import plan_to_toml
from qmigrate.source.engine import open_source
from qmigrate.source.interface import Snapshot
from qmigrate.transfer.results import SILENT, Progress, TableResult
from qmigrate.transfer.screen import screen_rows
from qmigrate.translate.comments import comments_for
from qmigrate.translate.drift import drift
from qmigrate.translate.expired_rows import expired_rows
from qmigrate.translate.expiry import Suggestion, suggest_ttl
from qmigrate.translate.finding import Finding
from qmigrate.translate.findings import find_all, still_open
from qmigrate.translate.infer import PlanOptions, infer_plan

_LARGE_BYTES = 10 << 30
_SPAN_BYTES, _BATCH_ROWS = 1 << 30, 10_000


@dataclass(frozen=True)
class Expiring:
    collection: str
    rule: str
    rows: int  # that have expired already, and so go at cutover
    exact: bool  # False for an upper bound


@dataclass
class Survey:
    plan: Plan
    path: Path
    written: bool
    kept: bool  # whether the plan is the one that the file held
    dropped_options: list[str]  # those that the replaced file was written with
    findings: list[Finding]
    drift: list[str]
    suggestions: list[Suggestion]
    tables: list[TableResult] | None = None  # None where the rows were not read
    expiring: list[Expiring] = field(default_factory=list)
    denied: AccessDenied | None = None
    large: list[str] = field(default_factory=list)  # collections that may outgrow one server

    @property
    def open_findings(self) -> list[Finding]:
        return still_open(self.findings, self.plan.accept)

    @property
    def stale_accepts(self) -> list[str]:
        return sorted(set(self.plan.accept) - {finding.name for finding in self.findings})

    @property
    def refused(self) -> int:
        return sum(table.refused for table in self.tables or ())


def survey(
    url: str,
    path: Path,
    options: PlanOptions,
    *,
    write: bool = True,
    read_rows: bool = True,
    progress: Progress = SILENT,
) -> Survey:
    """A file is replaced only if nobody has edited it, and never by a run that omits all of its
    options. Any other file is the plan that is surveyed."""
    typed, earlier = _as_typed(options), untouched_options(path)
    replaceable = write and earlier is not None and bool(typed or not earlier)
    existing = load_plan(path) if path.exists() and not replaceable else None
    selection = existing.source if existing else options.selection
    with open_source(url) as source, source.snapshot(selection) as snapshot:
        catalog = snapshot.catalog
        plan = existing or infer_plan(catalog, replace(options, number_clashes=True))
        if existing and typed and typed != earlier:
            _require_applied(options, existing, snapshot, path)
        result = Survey(
            plan,
            path,
            written=write and not existing,
            kept=bool(existing),
            dropped_options=[] if existing else [o for o in earlier or () if o not in typed],
            findings=find_all(catalog, plan),
            drift=drift(catalog, plan),
            suggestions=suggest_ttl(catalog, plan),
        )
        if result.written:
            if untouched_options(path) != earlier or (earlier is None and path.exists()):
                raise Unsafe(f"{path} changed while the source was read. Run this again.")
            text = plan_to_toml(plan, comments_for(catalog, plan, result.findings))
            write_stamped(path, text, typed)
        if not result.drift:
            layouts = layouts_of(catalog, plan)
            result.large = [each.name for each in layouts if snapshot.size(each) > _LARGE_BYTES]
        if read_rows and not result.drift:
            try:
                result.tables = screen_rows(snapshot, plan, progress)
                result.expiring = _count_expiring(snapshot, plan)
            except AccessDenied as error:  # the findings are still worth showing
                result.denied = error
    return result


def _require_applied(options: PlanOptions, existing: Plan, snapshot: Snapshot, path: Path) -> None:
    """Options cannot change a file that is kept, and must not seem to."""
    if options.selection == existing.source:
        fresh = infer_plan(snapshot.catalog, replace(options, number_clashes=True))
        if msgspec.structs.replace(fresh, accept=existing.accept) == existing:
            return
    raise Unsafe(
        f"{path} is kept as it is, so these options would have no effect. Leave them out, or write "
        "a second plan with --out FILE and copy across what you need."
    )


def _as_typed(options: PlanOptions) -> list[str]:
    given = {
        "schema": options.selection.schemas,
        "table": options.selection.tables,
        "exclude": options.selection.exclude,
        "naming": [options.naming] if options.naming != "keep" else [],
        "ttl": options.ttl,
        "owner": options.owners,
        "claim-sql": [claim.name for claim in options.claim_sql],
    }
    return [f"--{name} {shlex.quote(value)}" for name, values in given.items() for value in values]


def _count_expiring(snapshot: Snapshot, plan: Plan) -> list[Expiring]:
    layouts = [layout for layout in layouts_of(snapshot.catalog, plan) if layout.collection.ttl]
    if not layouts:
        return []
    counts, now = [], datetime.now(UTC)
    with snapshot.shared.open() as reader:
        for layout in layouts:
            collection = layout.collection
            for rule, ttl in collection.ttl.items():
                condition, exact = expired_rows(collection, ttl, now, snapshot.catalog.dialect)
                rows = f"({collection.rows}\n) AND {condition}" if collection.rows else condition
                expired = replace(
                    layout.keys_only(), collection=msgspec.structs.replace(collection, rows=rows)
                )
                count = sum(
                    len(batch.starts)
                    for span in snapshot.spans(layout, _SPAN_BYTES)
                    for batch in reader.read(expired, span, _BATCH_ROWS)
                )
                counts.append(Expiring(layout.name, rule, count, exact))
    return counts
