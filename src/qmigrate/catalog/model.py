"""Everything that was read from one database's catalog."""

from dataclasses import dataclass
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

    def table_of(self, collection: Collection) -> Table | None:
        return self._tables.get((collection.schema or self.default_schema, collection.table or ""))

    def short_name(self, schema: str, name: str) -> str:
        """A name as a user types it: qualified only outside the default schema."""
        return name if schema == self.default_schema else f"{schema}.{name}"

    @cached_property
    def _tables(self) -> dict[tuple[str, str], Table]:
        return {(table.schema, table.name): table for table in self.tables}
