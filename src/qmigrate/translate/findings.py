"""Everything that SQL did, set against what a plan does."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Table
from qmigrate.errors import UsageError
from qmigrate.plan.model import Collection, Plan
from qmigrate.plan.spelling import did_you_mean
from qmigrate.plan.writer import toml_line
from qmigrate.translate.carried import RULE_SECTIONS, Carried, Piece
from qmigrate.translate.expiry import duration_text
from qmigrate.translate.finding import Finding, Verdict
from qmigrate.translate.names import usual_collection_name
from qmigrate.translate.object_findings import object_findings
from qmigrate.translate.queues import queue_findings
from qmigrate.translate.references import lookup_index
from qmigrate.translate.sharding import shard_findings
from qmigrate.translate.table_rules import translate_rules


def find_all(catalog: Catalog, plan: Plan) -> list[Finding]:
    found: list[Finding] = []
    parents = {r.to for each in plan.collections.values() for r in each.references.values()}
    for name, rules in translate_rules(catalog, plan.collections):
        collection = plan.collections[name]
        found += [_against_plan(rule, name, collection) for rule in rules]
        if table := catalog.table_of(collection):
            found += _of_shape(catalog, name, table)
            label = catalog.short_name(table.schema, table.name)
            found += _of_additions(label, collection, has_dependants=name in parents)
            found += _only_in_plan(label, collection, rules)
    found += [
        *shard_findings(plan),
        *_of_sequences(catalog, plan),
        *object_findings(catalog, plan),
        *_of_database(catalog),
    ]
    return _numbered(queue_findings(catalog, plan, found))


def open_findings(catalog: Catalog, plan: Plan, accepted: Iterable[str] = ()) -> list[Finding]:
    """Those that need the user, and that neither the plan nor `accepted` names."""
    findings, accepted = find_all(catalog, plan), list(accepted)
    for name in accepted:
        if all(finding.name != name for finding in findings):
            hint = did_you_mean(name, [each.name for each in still_open(findings, plan.accept)])
            raise UsageError(f'There is no finding "{name}".{hint}')
    return still_open(findings, [*plan.accept, *accepted])


def still_open(findings: list[Finding], accepted: Iterable[str]) -> list[Finding]:
    names = set(accepted)
    return [f for f in findings if f.verdict is Verdict.NEEDS_YOU and f.name not in names]


def _against_plan(rule: Carried, name: str, collection: Collection) -> Finding:
    missing = [piece for piece in rule.pieces if not piece.is_in(collection)]
    if not missing:
        return rule.finding
    lines = "; ".join(_how_to_add(piece, name) for piece in missing)
    detail = f"The plan lacks it, or has it otherwise than the source. To carry it, put {lines}"
    verdict = Verdict.NEEDS_YOU if rule.vital else Verdict.APPROXIMATE
    return replace(rule.finding, verdict=verdict, detail=detail)


def _how_to_add(piece: Piece, collection: str) -> str:
    if piece.place in RULE_SECTIONS:
        return (
            f"under [collections.{collection}.{piece.place}]: {toml_line(piece.name, piece.value)}"
        )
    return f"on the column {piece.name}: {toml_line(piece.place, piece.value)}"


def _of_shape(catalog: Catalog, name: str, table: Table) -> Iterator[Finding]:
    label = catalog.short_name(table.schema, table.name)
    if name != usual_collection_name(catalog, table):
        yield Finding("name", label, "", Verdict.APPROXIMATE, f"Its collection is {name}.")
    if table.partitioned:
        detail = (
            f"Its partitions ({len(table.leaves)}) become one collection, which also takes "
            "documents that no partition would have."
        )
        yield Finding("partitions", label, "", Verdict.APPROXIMATE, detail)
    if table.inherits:
        detail = f"It is a collection of its own: queries on {', '.join(table.inherits)} miss it."
        yield Finding("inheritance", label, "", Verdict.APPROXIMATE, detail)


def _of_additions(label: str, collection: Collection, has_dependants: bool) -> Iterator[Finding]:
    """What the plan does beyond SQL."""
    if collection.rows:
        verdict, detail = Verdict.APPROXIMATE, "Only the rows that match `rows` move."
        if has_dependants:
            verdict = Verdict.NEEDS_YOU
            detail += " Leave out the rows that refer to the others too, or they arrive as orphans."
        yield Finding("rows", label, "", verdict, detail)
    for field, owner in collection.owners.items():
        detail = f"A copy of {owner.field}, reached by {', '.join(owner.via)}."
        yield Finding("owner", label, field, Verdict.RUNTIME, detail)
    for ttl in collection.ttl.values():
        after = f"{duration_text(ttl.after_seconds)} after" if ttl.after_seconds else "at"
        which = f"Documents that match {ttl.where}" if ttl.where else "Documents"
        how = ", through the cascade, when `qmigrate sweep` runs" if has_dependants else ""
        detail = f"{which} expire {after} {ttl.field}{how}. It starts at cutover."
        verdict = Verdict.RUNTIME if has_dependants else Verdict.MONGODB
        yield Finding("ttl", label, ttl.field, verdict, detail)
    for name, reference in collection.references.items():
        if lookup_index(collection, reference.fields, reference.ignore_case):
            fields = ", ".join(reference.fields)
            detail = f"No index starts with {fields}, so each delete from {reference.to} scans."
            yield Finding("index", label, name, Verdict.APPROXIMATE, detail)


def _only_in_plan(label: str, collection: Collection, rules: list[Carried]) -> Iterator[Finding]:
    """Rules that a person added, or that the source has dropped since."""
    pieces = [piece for rule in rules for piece in rule.pieces]
    from_sql, names = [piece.value for piece in pieces], {piece.name for piece in pieces}
    unique = {name: index for name, index in collection.indexes.items() if index.unique}
    detail = "Only the plan has this rule, so rows in the source may break it."
    for kind, section in (("unique", unique), ("check", collection.checks)):
        for name, rule in section.items():
            if name not in names and rule not in from_sql:
                yield Finding(f"added-{kind}", label, name, Verdict.APPROXIMATE, detail)


def _of_sequences(catalog: Catalog, plan: Plan) -> Iterator[Finding]:
    for sequence in catalog.sequences:
        counter = plan.counters.get(sequence.name)
        verdict, detail = Verdict.RUNTIME, "A counter continues from it, and never goes back."
        if counter is None or counter.step != sequence.step:
            verdict = Verdict.NEEDS_YOU
            detail = f"The plan has no counter of this name with step {sequence.step}. Add it."
        elif sequence.next_value is None:
            verdict = Verdict.NEEDS_YOU
            detail = (
                "Its position cannot be read, so ids of deleted rows could be given out again. "
                "GRANT SELECT on the sequence to this role."
            )
        elif sequence.cycles:
            verdict, detail = Verdict.APPROXIMATE, "A counter continues from it, but never wraps."
        yield Finding("sequence", None, sequence.name, verdict, detail)


def _of_database(catalog: Catalog) -> Iterator[Finding]:
    columns = (column for table in catalog.tables for column in table.columns)
    if any(not column.bytewise_order and not column.collation for column in columns):
        detail = "Text sorts by code point (B before a), no longer by the database's locale."
        yield Finding("collation", None, "database", Verdict.APPROXIMATE, detail)
    detail = "Roles and grants stay behind. Give MongoDB's users their own."
    yield Finding("access", None, "grants", Verdict.APPROXIMATE, detail)


def _numbered(findings: list[Finding]) -> list[Finding]:
    """Accepting one name must never accept two findings."""
    seen: Counter[str] = Counter()
    numbered = []
    for finding in findings:
        name = finding.name
        seen[name] += 1
        numbered.append(replace(finding, number=seen[name]) if seen[name] > 1 else finding)
    return numbered
