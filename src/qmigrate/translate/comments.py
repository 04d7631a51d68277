"""The comments in a new plan file: each rule's SQL, what is not carried, and what is suggested."""

from collections import defaultdict
from textwrap import wrap

from qmigrate.catalog.model import Catalog
from qmigrate.plan.decoding import KeyPath, key_path
from qmigrate.plan.model import Plan
from qmigrate.plan.writer import Comments, toml_line
from qmigrate.translate.expiry import suggest_ttl, ttl_name
from qmigrate.translate.finding import Finding, Verdict
from qmigrate.translate.findings import still_open
from qmigrate.translate.sharding import SHARD_KEY_LINE, suggest_shard_keys

_WIDTH = 96
_SECTIONS = {"index": "indexes", "unique": "indexes", "check": "checks", "reference": "references"}


def comments_for(catalog: Catalog, plan: Plan, findings: list[Finding]) -> Comments:
    comments: dict[KeyPath, list[str]] = defaultdict(list)
    for finding in still_open(findings, plan.accept):
        comments["accept",] += [*wrap(finding.detail, _WIDTH), f'"{finding.name}",']
    names: dict[str | None, str] = {}
    for name, collection in plan.collections.items():
        if not (table := catalog.table_of(collection)):
            continue
        names[catalog.short_name(table.schema, table.name)] = name
        for check in table.checks:
            comments["collections", name, "checks", check.name] = _sql("CHECK", check.sql)
        for index in table.indexes:
            if index.where:
                comments["collections", name, "indexes", index.name] = _sql("WHERE", index.where)
        if collection.ttl:
            queued = any(queue.collection == name for queue in plan.queues.values())
            only = " On a queue it covers only finished jobs." if queued else ""
            comments["collections", name, "ttl"].append(f"TTL starts at cutover.{only}")
    for finding in findings:
        if finding.table not in names or finding.verdict is not Verdict.APPROXIMATE:
            continue
        name, section = names[finding.table], _SECTIONS.get(finding.kind)
        if section and finding.subject in getattr(plan.collections[name], section):
            comments["collections", name, section, finding.subject] += wrap(finding.detail, _WIDTH)
        elif finding.kind == "queue-assumed":
            comments["queues", finding.subject or name] += wrap(finding.detail, _WIDTH)
    for each in suggest_ttl(catalog, plan):
        path: KeyPath = ("collections", each.collection, "ttl")
        heading = [] if comments[path] else [f"[{key_path(*path)}]"]
        line = toml_line(ttl_name(each.collection, each.ttl), each.ttl)
        if plan.collections[each.collection].ttl:
            path = (*path, next(iter(plan.collections[each.collection].ttl)))
        comments[path] += [
            f"Uncomment to expire by {each.ttl.field}: {each.reason}.",
            *heading,
            line,
        ]
    for name in suggest_shard_keys(plan):
        comments["collections", name, "shard_key"].append(SHARD_KEY_LINE)
    return comments


def _sql(keyword: str, condition: str) -> list[str]:
    return wrap(f"{keyword} {condition}", _WIDTH, max_lines=3, placeholder=" ...")
