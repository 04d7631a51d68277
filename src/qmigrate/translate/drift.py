"""How a plan's tables, columns, types and keys differ from the source's."""

import math
from collections.abc import Iterator

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import SqlColumn, Table
from qmigrate.plan.model import Collection, Column, Plan
from qmigrate.translate.columns import FIELD_TYPES


def drift(catalog: Catalog, plan: Plan) -> list[str]:
    """Each difference that would lose a value, or make a validator refuse a row that SQL holds."""
    found = []
    planned = set()
    for name, collection in plan.collections.items():
        if table := catalog.table_of(collection):
            if (table.schema, table.name) in planned:
                found.append(f"{name}: another collection also takes the table {table.label}")
            planned.add((table.schema, table.name))
            found += _table_drift(name, table, collection)
        elif collection.table:
            found.append(f"{name}: the table {collection.table} is gone, or [source] leaves it out")
    return found + [
        f"{catalog.short_name(table.schema, table.name)}: the table is not in the plan; "
        "add it, or list it under source.exclude"
        for table in catalog.tables
        if (table.schema, table.name) not in planned
    ]


def _table_drift(name: str, table: Table, collection: Collection) -> Iterator[str]:
    if (table.key, table.key_per_partition) != (collection.key, collection.key_per_partition):
        yield f"{name}: the key is {_key(table)} in the source and {_key(collection)} in the plan"
    in_source = {column.name: column for column in table.columns}
    for column in table.columns:
        if column.name not in collection.columns:
            yield (
                f"{name}.{column.name}: the column is not in the plan; add "
                f'{{type = "{FIELD_TYPES[column.type.kind]}"}}, with exclude = true to leave it out'
            )
    for column_name, planned in collection.columns.items():
        if planned.exclude:
            continue
        if column_name not in in_source:
            yield f"{name}.{column_name}: the source has no such column"
            continue
        for difference in _column_drift(in_source[column_name], planned):
            yield f"{name}.{column_name}: {difference}"


def _column_drift(column: SqlColumn, planned: Column) -> Iterator[str]:
    sql = column.type
    if FIELD_TYPES[sql.kind] != planned.type:
        yield (
            f'the source has {sql.name}, which is type "{FIELD_TYPES[sql.kind]}", but the plan '
            f'says "{planned.type}"; to store it differently, use `as`'
        )
        return
    if planned.required and column.nullable:
        yield "the source allows NULL, but the plan says required"
    if planned.enum and not sql.labels:
        yield f"the source's {sql.name} allows any text, but the plan has an enum"
    if planned.unsigned != sql.unsigned:
        yield f"the source has {sql.name}, so set unsigned = {str(sql.unsigned).lower()}"
    if planned.enum and (new := [label for label in sql.labels if label not in planned.enum]):
        yield f"the plan's enum lacks {', '.join(new)}"
    if planned.max_length is not None and (sql.length or math.inf) > planned.max_length:
        yield f"the source's {sql.name} allows more than max_length, {planned.max_length}"
    if planned.padded and (not sql.padded or sql.length != planned.max_length):
        yield f"the source has {sql.name}, but the plan pads it to {planned.max_length}"
    if planned.digits and planned.digits != sql.digits:
        yield f"the source has {sql.name}, but digits is {list(planned.digits)}"
    if planned.precision not in (None, 6 if sql.precision is None else sql.precision):
        yield f"the source has {sql.name}, but precision is {planned.precision}"
    if planned.zone and (sql.element or sql).kind == "timestamptz":
        yield f"{sql.name} has its own zone; remove `zone`"


def _key(holder: Table | Collection) -> str:
    columns = f"({', '.join(holder.key)})" if holder.key else "absent"
    return f"{columns} per partition" if holder.key_per_partition else columns
