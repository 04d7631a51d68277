"""The plan that a catalog implies."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from qmigrate.catalog.model import Catalog
from qmigrate.plan.model import PLAN_VERSION, Plan, Selection
from qmigrate.plan.names import Naming
from qmigrate.plan.rules import Counter, Default, Index, Reference
from qmigrate.translate.columns import bare_collection
from qmigrate.translate.names import collection_names


@dataclass(frozen=True)
class PlanOptions:
    selection: Selection = field(default_factory=Selection)
    naming: Naming = "keep"
    ttl: tuple[str, ...] = ()  # TABLE.COLUMN[+DURATION]
    owners: tuple[str, ...] = ()  # TABLE.FIELD=TABLE.COLUMN
    claim_sql: str | None = None
    number_clashes: bool = False  # two tables with one collection name: number them, or refuse


def infer_plan(catalog: Catalog, options: PlanOptions = PlanOptions()) -> Plan:
    tables = collection_names(catalog, options.number_clashes)
    bare = {name: bare_collection(catalog, table, options.naming) for name, table in tables.items()}
    names = {(table.schema, table.name): name for name, table in tables.items()}
    collections = {}
    for name, table in tables.items():
        own = bare[name]
        indexes, references, columns = {}, {}, dict(own.columns)
        for column in table.columns:
            if column.sequence:
                default = Default(counter=column.sequence)
                columns[column.name] = replace(columns[column.name], default=default)
        for index in table.indexes:
            keys = [key.column for key in index.keys if key.column]
            plain = len(keys) == len(index.keys) and not index.where and not index.partition
            if plain and keys != [own.id_column]:
                unique = index.unique and all(own.columns[key].required for key in keys)
                indexes[index.name] = Index(keys={own.field_of(k): 1 for k in keys}, unique=unique)
        for key in table.foreign_keys:
            if to := names.get((key.to_schema, key.to_table)):
                references[key.name] = Reference(
                    fields=tuple(map(own.field_of, key.columns)),
                    to=to,
                    to_fields=tuple(map(bare[to].field_of, key.to_columns)),
                    on_delete=key.on_delete,
                    on_update=key.on_update,
                )
        collections[name] = replace(own, columns=columns, indexes=indexes, references=references)
    return Plan(
        version=PLAN_VERSION,
        naming=options.naming,
        source=options.selection,
        counters={s.name: Counter(start=s.start, step=s.step) for s in catalog.sequences},
        collections=collections,
    )
