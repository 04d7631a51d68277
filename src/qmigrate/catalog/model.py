"""Everything that was read from one database's catalog."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from qmigrate.catalog.tables import Table
from qmigrate.plan.model import Collection

ObjectKind = Literal[
    "trigger", "function", "view", "materialized view", "foreign table", "extension table",
    "table",  # one that the selection leaves out
    "incoming reference",  # a foreign key from such a table to one that moves
    "policy", "rule", "exclusion", "domain", "cron job", "event trigger", "extension",
    "publication", "subscription",
    "hidden",  # a kind of object that the role may not list
]  # fmt: skip


@dataclass(frozen=True)
class Sequence:
    name: str
    next_value: int | None  # None when the role may not read it
    start: int = 1
    step: int = 1
    cycles: bool = False


@dataclass(frozen=True)
class SqlObject:
    """Something in the database that has no counterpart in a plan."""

    kind: ObjectKind
    schema: str
    name: str
    table: str | None = None  # the table that it is attached to; for a partition, the root
    definition: str = ""  # SQL. It may hold secrets, so it is searched but never shown.
    function: str | None = None  # a trigger's, as schema.name
    body: str = ""  # the source of that function, or of this one
    enabled: bool = True


@dataclass(frozen=True)
class Catalog:
    dialect: str  # as sqlglot names it
    default_schema: str
    tables: tuple[Table, ...]
    sequences: tuple[Sequence, ...] = ()
    objects: tuple[SqlObject, ...] = ()
    local_zone: str | None = None  # the server's, unless that is UTC

    def table_of(self, collection: Collection) -> Table | None:
        """With the types that the collection chooses, where a column offers two."""
        table = self._tables.get((collection.schema or self.default_schema, collection.table or ""))
        if table is None or self.dialect != "mysql":
            return table
        chosen = {
            column.name: replace(column, type=other)
            for column in table.columns
            if (other := column.type.alternative)
            and (planned := collection.columns.get(column.name))
            and planned.type == ("bool" if other.kind == "bool" else "int")
        }
        if not chosen:
            return table
        return replace(table, columns=tuple(chosen.get(each.name, each) for each in table.columns))

    def short_name(self, schema: str, name: str) -> str:
        """A name as a user types it: qualified only outside the default schema."""
        return name if schema == self.default_schema else f"{schema}.{name}"

    @cached_property
    def reference_ranks(self) -> dict[int, int]:
        """By ForeignKey.created. Order matters only if a cascade can remove a row that blocks."""
        kinds = [{key.on_delete == "cascade" for key in own.foreign_keys} for own in self.tables]
        if {True, False} not in kinds:
            return {}
        created = {key.created for table in self.tables for key in table.foreign_keys}
        return {number: rank for rank, number in enumerate(sorted(created))}

    @cached_property
    def _tables(self) -> dict[tuple[str, str], Table]:
        return {(table.schema, table.name): table for table in self.tables}
