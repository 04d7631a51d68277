"""The plan that a catalog implies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from qmigrate.catalog.model import Catalog
from qmigrate.plan.model import PLAN_VERSION, Collection, Plan, Selection
from qmigrate.plan.names import Naming, is_index_name
from qmigrate.plan.rules import Counter, Index
from qmigrate.translate.carried import RULE_SECTIONS, Carried, serves
from qmigrate.translate.columns import bare_collection
from qmigrate.translate.expiry import add_ttl
from qmigrate.translate.names import collection_names, unused
from qmigrate.translate.owners import add_owner
from qmigrate.translate.queues import ClaimFile, describe_queues
from qmigrate.translate.references import lookup_index
from qmigrate.translate.table_rules import MAX_INDEXES, translate_rules


@dataclass(frozen=True)
class PlanOptions:
    selection: Selection = Selection()  # noqa: RUF009
    naming: Naming = "keep"
    ttl: tuple[str, ...] = ()  # TABLE.COLUMN[+DURATION]
    owners: tuple[str, ...] = ()  # TABLE.FIELD=TABLE.COLUMN
    claim_sql: Sequence[ClaimFile] = ()
    number_clashes: bool = False  # two tables with one collection name: number them, or refuse


NO_OPTIONS = PlanOptions()


def infer_plan(catalog: Catalog, options: PlanOptions = NO_OPTIONS) -> Plan:
    bare = {
        name: bare_collection(catalog, table, options.naming)
        for name, table in collection_names(catalog, options.number_clashes).items()
    }
    plan = Plan(
        version=PLAN_VERSION,
        naming=options.naming,
        source=options.selection,
        counters={
            each.name: Counter(
                start=each.start, step=each.step, overtakes=catalog.dialect == "mysql"
            )
            for each in catalog.sequences
        },
        collections={
            name: _with_rules(bare[name], rules) for name, rules in translate_rules(catalog, bare)
        },
    )
    plan = describe_queues(catalog, plan, options.claim_sql)
    plan = replace(
        plan, collections={n: _with_lookups(each) for n, each in plan.collections.items()}
    )
    for owner in options.owners:
        plan = add_owner(catalog, plan, owner)
    for ttl in options.ttl:
        plan = add_ttl(catalog, plan, ttl)
    return plan


def _with_rules(collection: Collection, rules: list[Carried]) -> Collection:
    sections: dict[str, dict[str, Any]] = {section: {} for section in RULE_SECTIONS}
    columns = dict(collection.columns)
    for piece in (piece for rule in rules for piece in rule.pieces):
        if piece.place == "indexes":
            _add_index(sections["indexes"], piece.name, piece.value)
        elif piece.place not in sections:
            columns[piece.name] = replace(columns[piece.name], **{piece.place: piece.value})
        elif piece.value not in (section := sections[piece.place]).values():
            section[unused(piece.name, section)] = piece.value
    return replace(collection, columns=columns, **sections)


def _with_lookups(collection: Collection) -> Collection:
    """Each step of a cascade needs an index, which SQL does not demand of a foreign key."""
    for name, reference in collection.references.items():
        index = lookup_index(collection, reference.fields, reference.ignore_case)
        if index and len(indexes := dict(collection.indexes)) < MAX_INDEXES:
            _add_index(indexes, name, index)
            collection = replace(collection, indexes=indexes)
    return collection


def _add_index(indexes: dict[str, Index], name: str, index: Index) -> None:
    """MongoDB refuses one index under two names."""
    if not any(serves(other, index) for other in indexes.values()):
        indexes[unused(name if is_index_name(name) else f"index_{name}", indexes)] = index
