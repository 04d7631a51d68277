"""What a fence changed. It is the comment on qmigrate's schema, which every role can read."""

from dataclasses import replace

import msgspec

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Leaf, Table
from qmigrate.errors import Unsafe
from qmigrate.plan.model import Selection
from qmigrate.source.postgres.connection import Connection

SCHEMA = "_qmigrate"
FENCE_VERSION = 1


class Grant(msgspec.Struct, frozen=True):
    """An UPDATE privilege that was revoked."""

    table: Leaf
    column: str | None
    role: str | None  # None is PUBLIC
    grantable: bool


class FenceRecord(msgspec.Struct, frozen=True):
    version: int
    migration: str  # the id of the migration that it serves
    term: int  # of the lease that last worked on it; an earlier holder may not touch it
    closed: bool = False  # False while only new claims are blocked
    renames: tuple[tuple[Leaf, str], ...] = ()  # a table, and the name that it now has
    grants: tuple[Grant, ...] = ()

    @property
    def renamed(self) -> dict[Leaf, str]:
        return dict(self.renames)

    def present_names(self, selection: Selection) -> Selection:
        names: dict[str, str] = {}
        for table, name in self.renames:
            names |= {table.name: name, f"{table.schema}.{table.name}": f"{table.schema}.{name}"}
        return Selection(
            schemas=selection.schemas,
            tables=tuple(names.get(typed, typed) for typed in selection.tables),
            exclude=tuple(names.get(typed, typed) for typed in selection.exclude),
        )

    def former_names(self, catalog: Catalog) -> Catalog:
        """The catalog as it was before the fence."""
        former = {(table.schema, name): table.name for table, name in self.renames}

        def restored(table: Table) -> Table:
            keys = tuple(
                replace(key, to_table=former.get((key.to_schema, key.to_table), key.to_table))
                for key in table.foreign_keys
            )
            name = former.get((table.schema, table.name), table.name)
            leaves = tuple(
                Leaf(leaf.schema, former.get((leaf.schema, leaf.name), leaf.name))
                for leaf in table.leaves
            )
            return replace(table, name=name, leaves=leaves, foreign_keys=keys)

        return replace(catalog, tables=tuple(map(restored, catalog.tables)))


def read_fence(connection: Connection) -> FenceRecord | None:
    row = connection.execute(
        "SELECT obj_description(oid, 'pg_namespace') FROM pg_namespace WHERE nspname = %s", [SCHEMA]
    ).fetchone()
    if not row or not row[0]:
        return None
    if msgspec.json.decode(row[0])["version"] > FENCE_VERSION:
        raise Unsafe("A newer qmigrate fenced this database. Upgrade qmigrate.")
    return msgspec.json.decode(row[0], type=FenceRecord)


def renamed_tables(connection: Connection) -> dict[Leaf, str]:
    fence = read_fence(connection)
    return fence.renamed if fence else {}
