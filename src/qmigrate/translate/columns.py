"""A table's columns and key in the plan, before any rule."""

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Kind, SqlColumn, Table
from qmigrate.plan.model import Collection, Column, FieldType
from qmigrate.plan.names import Naming
from qmigrate.translate.names import field_names

FIELD_TYPES: dict[Kind, FieldType] = {
    "bool": "bool", "int16": "int", "int32": "int", "int64": "long",
    "float32": "double", "float64": "double", "numeric": "decimal", "money": "decimal",
    "text": "string", "other": "string", "uuid": "uuid", "bytes": "binary",
    "timestamptz": "date", "timestamp": "date", "date": "day", "json": "json", "jsonb": "json",
    "array": "array",
    "interval": "object", "range": "object", "composite": "object", "hstore": "object",
}  # fmt: skip


def bare_collection(catalog: Catalog, table: Table, naming: Naming) -> Collection:
    def build(fields: dict[str, str]) -> Collection:
        return Collection(
            table=table.name,
            schema=None if table.schema == catalog.default_schema else table.schema,
            key=table.key,
            key_per_partition=table.key_per_partition,
            columns={
                column.name: plain_column(column, fields.get(column.name))
                for column in table.columns
            },
        )

    id_column = build({}).id_column
    return build(field_names([c.name for c in table.columns if c.name != id_column], naming))


def plain_column(column: SqlColumn, field: str | None = None) -> Column:
    return Column(
        type=FIELD_TYPES[column.type.kind],
        field=None if field == column.name else field,
        required=not column.nullable,
        enum=column.type.labels,
        max_length=column.type.length,
        padded=column.type.padded and column.type.length is not None,
        digits=column.type.digits,
        precision=column.type.precision,
        unsigned=column.type.unsigned,
        ignore_case=column.type.ignore_case,
    )
