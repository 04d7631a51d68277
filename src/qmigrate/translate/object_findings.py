"""Findings for what no plan can hold: code, views, policies, schedules, what stays behind."""

import re
from collections.abc import Iterator
from dataclasses import replace

from qmigrate.catalog.model import Catalog, ObjectKind, SqlObject
from qmigrate.plan.model import Plan
from qmigrate.plan.writer import toml_line
from qmigrate.translate.expiry import cron_expiry, in_force, ttl_name
from qmigrate.translate.finding import Finding, Verdict
from qmigrate.translate.table_rules import stamped_column

_APPROXIMATE: dict[ObjectKind, str] = {
    "table": "It stays behind, as the selection of tables asks.",
    "extension table": "It belongs to an extension and stays behind. --table would move it.",
    "extension": "It stays behind. Columns of its types move, and have their own findings.",
    "event trigger": "It fires on changes to the schema, which MongoDB does not have.",
}
_NEEDS_YOU: dict[ObjectKind, str] = {
    "function": "It stays behind. Move its logic into the application, if anything calls it.",
    "view": "It stays behind. Write it as a MongoDB view, if anything reads it.",
    "materialized view": "Its rows are not copied. Build it with $merge, if anything reads it.",
    "foreign table": "Its rows live on another server and are not copied. Move them from there.",
    "incoming reference": (
        "A table that stays behind refers to this one, and will not see its new or deleted rows. "
        "Move that table too, or drop the foreign key."
    ),
    "hidden": (
        "MySQL shows these only to a user with the TRIGGER or EVENT privilege, and they stay "
        "behind. Run `qmigrate plan` as such a user, or review them yourself."
    ),
    "policy": "MongoDB has no row-level security. Put its condition into your queries.",
    "rule": "It rewrites statements, which MongoDB cannot. Do the same in the application.",
    "exclusion": "MongoDB cannot forbid overlaps. Check for them in the application.",
    "domain": "Nothing checks the domain inside its values. Check them in the application.",
    "publication": "Its subscribers get no changes after cutover. Give them a change stream.",
    "subscription": "It keeps writing to SQL after cutover. Stop it, or send its data to MongoDB.",
}
_NOTIFIES = re.compile(r"\bpg_notify\s*\(|\bNOTIFY\s", re.IGNORECASE)
# What a function that only notifies is made of, once its comments and strings are gone.
_NOTIFY_ONLY = re.compile(
    r"(?:\s|BEGIN\b|END(?:\s+IF)?\b|ELSE\b|;|RETURN\s+(?:NEW|OLD|NULL)\b|NOTIFY\s[^;]*"
    r"|(?:PERFORM|SELECT)\s+(?:pg_catalog\.)?pg_notify\s*\([^;]*|(?:ELS)?IF\b[^;]*?\bTHEN\b)*+",
    re.IGNORECASE,
)


def object_findings(catalog: Catalog, plan: Plan) -> Iterator[Finding]:
    queues = [plan.collections[queue.collection] for queue in plan.queues.values()]
    queue_tables = {table.label for each in queues if (table := catalog.table_of(each))}
    # A trigger's finding speaks for its function.
    fired = {each.function for each in catalog.objects if each.kind == "trigger"}
    for each in catalog.objects:
        finding = _finding(catalog, each)
        if each.kind == "trigger":
            if not stamped_column(each):
                verdict, detail = _trigger(each, f"{each.schema}.{each.table}" in queue_tables)
                yield replace(finding, verdict=verdict, detail=detail)
        elif each.kind == "cron job":
            verdict, detail = _cron_job(catalog, plan, each)
            yield replace(finding, verdict=verdict, detail=detail)
        elif each.kind == "function" and f"{each.schema}.{each.name}" in fired:
            detail = "Only triggers can call it, and each has its own finding."
            yield replace(finding, verdict=Verdict.APPROXIMATE, detail=detail)
        elif each.kind == "function" and _NOTIFIES.search(each.body):
            yield replace(finding, detail=f"{finding.detail} A change stream replaces its NOTIFY.")
        else:
            yield finding


def _finding(catalog: Catalog, each: SqlObject) -> Finding:
    verdict, detail = Verdict.NEEDS_YOU, _NEEDS_YOU.get(each.kind, "")
    if each.kind in _APPROXIMATE:
        verdict, detail = Verdict.APPROXIMATE, _APPROXIMATE[each.kind]
    elif not each.enabled:
        verdict, detail = Verdict.APPROXIMATE, "It is switched off in the source, and stays behind."
    kind = each.kind.replace(" ", "-")
    if each.table is None:
        return Finding(kind, None, catalog.short_name(each.schema, each.name), verdict, detail)
    return Finding(kind, catalog.short_name(each.schema, each.table), each.name, verdict, detail)


def _trigger(trigger: SqlObject, on_queue: bool) -> tuple[Verdict, str]:
    if not trigger.enabled:
        return Verdict.APPROXIMATE, "It is switched off in the source, and stays behind."
    code = re.sub(r"(?s)'[^']*'|--[^\n]*|/\*.*?\*/", " ", trigger.body)
    notifies = bool(_NOTIFIES.search(code))
    skips_rows = " AFTER " not in trigger.definition and re.search(r"(?i)RETURN\s+(NULL|OLD)", code)
    if notifies and _NOTIFY_ONLY.fullmatch(code) and not skips_rows:
        if on_queue:
            return Verdict.RUNTIME, (
                "It only sends NOTIFY. Workers wake on a change stream instead, and any other "
                "listener needs one too."
            )
        return Verdict.NEEDS_YOU, "It only sends NOTIFY. Have its listeners watch a change stream."
    also = " A change stream replaces its NOTIFY." if notifies else ""
    return Verdict.NEEDS_YOU, (
        f"It no longer runs. Do in the application what {trigger.function or 'it'} did.{also}"
    )


def _cron_job(catalog: Catalog, plan: Plan, job: SqlObject) -> tuple[Verdict, str]:
    if not job.enabled:
        return Verdict.APPROXIMATE, "It is switched off in the source, and stays behind."
    if not job.definition:
        return Verdict.NEEDS_YOU, (
            "pg_cron hides jobs from this role. Run `qmigrate plan` as one that sees all of "
            "cron.job, or review them yourself."
        )
    if not (suggestion := cron_expiry(catalog, plan, job)):
        return Verdict.NEEDS_YOU, "It acts only on SQL. Schedule the same work against MongoDB."
    if in_force(plan, suggestion):
        return Verdict.APPROXIMATE, f"The plan's TTL on {suggestion.collection} takes its place."
    line = toml_line(ttl_name(suggestion.collection, suggestion.ttl), suggestion.ttl)
    how = f"--ttl {suggestion.option}" if suggestion.option else f"this under its `ttl`: {line}"
    return (
        Verdict.NEEDS_YOU,
        f"It deletes old rows of {suggestion.collection}. To do the same, add {how}",
    )
