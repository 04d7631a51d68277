"""The findings about queues: what was assumed, and what becomes of a library's own machinery."""

from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from qmigrate.catalog.model import Catalog
from qmigrate.plan.model import Collection, Plan
from qmigrate.plan.queue import Queue, tested_fields
from qmigrate.translate.finding import Finding, Verdict
from qmigrate.translate.queues import vocabulary as usual
from qmigrate.translate.queues.endings import status_field
from qmigrate.translate.queues.job_table import TIMES, JobTable, first_of, spelled
from qmigrate.translate.queues.libraries import Installation, installations, linked
from qmigrate.translate.queues.preset_file import presets
from qmigrate.translate.queues.wording import in_words

_TRANSACTIONS = (
    "A job can no longer be enqueued inside a SQL transaction. `enqueue(session=...)` joins a "
    "MongoDB one; beside data that stays in SQL, enqueue after the commit or use an outbox."
)


def queue_findings(catalog: Catalog, plan: Plan, findings: list[Finding]) -> list[Finding]:
    """The given findings, with a known library's settled, and the queues' own."""
    own = [f for name, queue in plan.queues.items() for f in _of_queue(catalog, plan, name, queue)]
    for found in installations(catalog):
        if not (name := found.collection(found.preset.jobs, catalog, plan)):
            continue
        if not found.known:
            own.append(_unknown_release(catalog, found))
        elif any(queue.collection == name for queue in plan.queues.values()):
            findings = [_settled(finding, catalog, plan, found) for finding in findings]
            own += _of_library(catalog, plan, found)
    return [*own, *findings]


def _of_queue(catalog: Catalog, plan: Plan, name: str, queue: Queue) -> Iterator[Finding]:
    collection = plan.collections[queue.collection]
    if not (table := catalog.table_of(collection)):
        return
    label = catalog.short_name(table.schema, table.name)
    subject = "" if name == queue.collection else name
    parts = in_words(queue)
    if told := [text for part, text in parts.items() if part not in queue.assumed]:
        yield Finding("queue", label, subject, Verdict.RUNTIME, f"A queue: {'; '.join(told)}.")
    if guessed := [text for part, text in parts.items() if part in queue.assumed]:
        remedy = "If that is wrong, give the workers' SQL with --claim-sql, or edit the plan."
        detail = f"Assumed from the table's names: {'; '.join(guessed)}. {remedy}"
        yield Finding("queue-assumed", label, subject, Verdict.APPROXIMATE, detail)
    jobs = JobTable(queue.collection, collection, table, catalog)
    if queue.done.delete and "done" in queue.assumed and _may_outlive_its_run(jobs):
        detail = (
            "Nothing says how a job is finished, so its document would be deleted. If that is "
            'right, take "done" out of `assumed`. Otherwise give the statement that finishes one '
            "with --claim-sql, or edit `done`."
        )
        yield Finding("queue-delete", label, subject, Verdict.NEEDS_YOU, detail)
    if queue.due_time and "due" in queue.assumed:
        yield from _of_other_due_times(jobs, queue, queue.due_time.field, label)
    if queue.assumed and (status := status_field(queue, jobs)) in jobs.fields and status:
        yield from _of_stray_labels(jobs, queue, status, label)
    ranked = {key.field for key in queue.sort_keys if not key.ranks}
    for column in table.columns:
        if not column.bytewise_equal and (clashes := _other_spellings(column.seen, queue)):
            detail = (
                f"SQL ignores its case, but MongoDB will not: a job that is {' or '.join(clashes)} "
                "would be in no state. Spell it as the plan does, in the rows and in their writers."
            )
            yield Finding("queue-spelling", label, column.name, Verdict.NEEDS_YOU, detail)
        collated = column.type.kind == "text" and not column.bytewise_order
        if (
            collated
            and column.name in collection.columns
            and collection.field_of(column.name) in ranked
        ):
            detail = "Jobs are sorted by this text by code point, where SQL used a collation."
            yield Finding("queue-order", label, column.name, Verdict.APPROXIMATE, detail)


def _of_other_due_times(jobs: JobTable, queue: Queue, due: str, label: str) -> Iterator[Finding]:
    heeded = {due, *tested_fields(queue.ready.filter)}
    for field in jobs.fields:
        if spelled(field) in usual.DUE and jobs.type_of(field) in TIMES and field not in heeded:
            detail = (
                f"Jobs are assumed to wait for {due} alone. If they wait for {field} too, they "
                "would run early: give the workers' SQL with --claim-sql. If they do not, take "
                '"due" out of `assumed`.'
            )
            yield Finding("queue-due", label, jobs.column_of(field), Verdict.NEEDS_YOU, detail)


def _of_stray_labels(jobs: JobTable, queue: Queue, status: str, label: str) -> Iterator[Finding]:
    """A sampled word is a row's content, so it is shown only if it is a usual one."""
    filters = str([state.filter for state in queue.states.values()]).lower()
    strays = {
        text: "aside" if spelled(text) in usual.SET_ASIDE else usual.state_named(text)
        for text in jobs.labels(status)
        if repr(text).lower() not in filters
    }
    if not strays:
        return
    declared = jobs.declared_labels(status)
    shown = dict.fromkeys(
        text if state or declared else "of some rows" for text, state in strays.items()
    )
    detail = f"No state has the {status} {' or '.join(shown)}, so it is never claimed."
    # An unknown word may be the one for running, unless the table shows another.
    is_known = status in queue.running.set and not queue.running.where
    doubtful = {"ready", "retry", "running", *([] if is_known else [None])}
    if "ready" in queue.assumed and doubtful & {*strays.values()}:
        detail += (
            " If such a job waits, it would be stranded; if it runs, cutover would not wait for "
            "it. Give the workers' SQL with --claim-sql, or edit `ready` and `running`."
        )
        yield Finding("queue-state", label, status, Verdict.NEEDS_YOU, detail)
    else:
        yield Finding("queue-assumed", label, status, Verdict.APPROXIMATE, detail)


def _may_outlive_its_run(jobs: JobTable) -> bool:
    """Feeds to poll and schedules are claimed like jobs, again and again."""
    is_queue = usual.names_a_queue(jobs.name_words)
    return not is_queue or first_of(usual.LASTING, jobs.fields) is not None


def _other_spellings(seen: tuple[str, ...], queue: Queue) -> list[str]:
    filters = str([state.filter for state in queue.states.values()])
    strays = (word for word in seen if repr(word) not in filters)
    return [word for word in strays if repr(word.rstrip()).lower() in filters.lower()]


def _unknown_release(catalog: Catalog, found: Installation) -> Finding:
    library = found.preset.library
    known = " and ".join(preset.release for preset in presets() if preset.library == library)
    return Finding(
        "library",
        catalog.short_name(found.jobs.schema, found.jobs.name),
        "",
        Verdict.NEEDS_YOU,
        f"This looks like {library}, but not like a release that qmigrate knows ({known}), so it "
        "has the generic plan. Upgrade the library first, or check the queue in the plan.",
    )


def _of_library(catalog: Catalog, plan: Plan, found: Installation) -> Iterator[Finding]:
    preset, schema = found.preset, found.jobs.schema
    label = catalog.short_name(schema, found.jobs.name)
    detail = (
        f"{preset.library} {preset.release}, described by its preset. The library itself does not "
        "run on MongoDB: qmigrate's workers take its place."
    )
    yield Finding("library", label, "", Verdict.RUNTIME, detail)
    yield Finding("library", label, "transactions", Verdict.APPROXIMATE, _TRANSACTIONS)
    for lost in preset.lost:
        if lost.topic:
            yield Finding("library", label, lost.topic, Verdict.APPROXIMATE, lost.what)
    for kept in preset.retention:
        name = found.collection(kept.table, catalog, plan)
        if name and not plan.collections[name].ttl:
            table = catalog.short_name(schema, found.prefix + kept.table)
            detail = f"{kept.why} To expire them: --ttl {table}.{kept.column}+{kept.keep}"
            yield Finding("retention", table, kept.column, Verdict.APPROXIMATE, detail)


def _settled(finding: Finding, catalog: Catalog, plan: Plan, found: Installation) -> Finding:
    """Only the library's own objects: a user's trigger on its table stays open."""
    schema, preset = found.jobs.schema, found.preset
    tables = {catalog.short_name(schema, n): n.removeprefix(found.prefix) for n in found.tables}
    qualifier = "" if finding.table else catalog.short_name(schema, "")
    if finding.table not in (None, *tables):
        return finding

    def is_among(kinds: str, patterns: str) -> bool:
        name = finding.subject.removeprefix(qualifier).removeprefix(found.prefix)
        names = (name, f"{tables.get(finding.table or '')}.{name}")
        is_own = finding.kind in kinds.split() and finding.subject.startswith(qualifier)
        return is_own and any(fnmatchcase(n, p) for n in names for p in patterns.split())

    if finding.kind in ("reference", "default") and finding.verdict == Verdict.NEEDS_YOU:
        name = found.collection(tables.get(finding.table or "", ""), catalog, plan)
        if name and _is_as_preset(finding, plan.collections[name], found):
            detail = f"As {preset.library} keeps it, which is more than SQL declares."
            return replace(finding, verdict=Verdict.RUNTIME, detail=detail)
    for replaced in preset.replaced:
        if is_among(replaced.kind, replaced.names):
            return replace(finding, verdict=Verdict.RUNTIME, detail=replaced.by)
    for lost in preset.lost:
        if is_among(lost.kind, lost.names):
            return replace(finding, verdict=Verdict.APPROXIMATE, detail=lost.what)
    return finding


def _is_as_preset(finding: Finding, collection: Collection, found: Installation) -> bool:
    """Whether a rule differs from the source's only because the preset changed it."""
    table = (collection.table or "").removeprefix(found.prefix)
    if finding.kind == "default":
        column = collection.columns.get(finding.subject)
        return bool(column and column.default and column.default.parent)
    reference = collection.references.get(finding.subject)
    return any(
        reference and link.table == table and linked(collection, link, reference.to) == collection
        for link in found.preset.references
    )
