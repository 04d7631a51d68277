"""Everything that was read from one database's catalog."""

from dataclasses import dataclass

from qmigrate.catalog.tables import Table
from qmigrate.plan.model import Collection


@dataclass(frozen=True)
class Sequence:
    name: str
    next_value: int | None  # None when the role may not read it
    start: int = 1
    step: int = 1


@dataclass(frozen=True)
class Catalog:
    dialect: str  # as sqlglot names it
    default_schema: str
    tables: tuple[Table, ...]
    sequences: tuple[Sequence, ...] = ()

    def table_of(self, collection: Collection) -> Table | None:
        wanted = (collection.schema or self.default_schema, collection.table)
        return next((table for table in self.tables if (table.schema, table.name) == wanted), None)
