"""The relations in the user's schemas, and how partitions hang from their roots."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, text

from qmigrate.catalog.selection import Name, select_tables
from qmigrate.errors import UsageError
from qmigrate.plan.model import RESERVED_PREFIX, Selection

DEFAULT_SCHEMA = "public"
_UNION_BATCH = 200

_SCHEMAS = text("""
SELECT nspname::text FROM pg_namespace
WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', :own) ORDER BY 1
""")

_RELATIONS = text("""
SELECT c.oid, n.nspname::text, c.relname::text, c.relkind::text,
       CASE WHEN c.relispartition THEN pg_partition_root(c.oid)::oid ELSE c.oid END,
       EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid
               AND deptype = 'e'),
       ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno),
       ARRAY(SELECT attname::text FROM pg_partitioned_table p, unnest(p.partattrs::int2[]) k(n)
             LEFT JOIN pg_attribute ON attrelid = c.oid AND attnum = k.n WHERE p.partrelid = c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname = ANY(:schemas) ORDER BY 2, 3
""")

_IMMOVABLE = {
    "v": "a view, and only tables move",
    "m": "a materialized view, and only tables move",
    "f": "a foreign table, which no snapshot covers. Move it from its own database",
}


def union_all(connection: Connection, queries: list[str], after: str = "") -> Iterator[Any]:
    """In batches, since planning a UNION takes time that grows faster than its length."""
    for first in range(0, len(queries), _UNION_BATCH):
        query = " UNION ALL ".join(queries[first : first + _UNION_BATCH])
        rows = connection.exec_driver_sql(query, execution_options={"no_parameters": True}).all()
        if after:
            connection.exec_driver_sql(after)
        yield from rows


@dataclass(frozen=True)
class Relation:
    oid: int
    schema: str
    name: str
    kind: str  # pg_class.relkind
    root: int  # its own oid unless it is a partition
    of_extension: bool
    parents: list[int]
    partition_columns: list[str | None]  # None stands for an expression

    @property
    def label(self) -> str:
        return f"{self.schema}.{self.name}"


class Relations:
    def __init__(self, connection: Connection, selection: Selection) -> None:
        schemas = list(connection.scalars(_SCHEMAS, {"own": RESERVED_PREFIX}))
        rows = connection.execute(_RELATIONS, {"schemas": schemas})
        self.by_oid = {row[0]: Relation(*row) for row in rows}
        self.family: dict[int, list[Relation]] = defaultdict(list)  # a root and its partitions
        for relation in self.by_oid.values():
            self.family[relation.root].append(relation)
        self.roots = self._select(selection, schemas)
        self.members = [member for root in self.roots for member in self.family[root.oid]]
        # The schemas whose functions, views and loose sequences belong to this move.
        named = {root.schema for root in self.roots}
        self.schemas = sorted(named if selection.tables else selection.schemas or schemas)
        for member in self.members:
            if member.kind == "f":
                raise UsageError(
                    f"{member.label}, a partition of {self.by_oid[member.root].label}, is a "
                    "foreign table, which no snapshot covers. Detach it, or exclude the table."
                )

    def leaves(self, root: Relation) -> list[Relation]:
        return [member for member in self.family[root.oid] if member.kind == "r"]

    def lineage(self, member: Relation) -> list[Relation]:
        """A partition, its parent, and so on to the root."""
        if member.oid == member.root:
            return [member]
        return [member, *self.lineage(self.by_oid[member.parents[0]])]

    def _select(self, selection: Selection, schemas: list[str]) -> list[Relation]:
        tables: dict[Name, Relation] = {}
        immovable: dict[Name, str] = {}
        for relation in self.by_oid.values():
            name = (relation.schema, relation.name)
            if relation.root != relation.oid:
                root = self.by_oid[relation.root].label
                immovable[name] = f"a partition, and moves with {root}. Name that table instead"
            elif relation.kind in _IMMOVABLE:
                immovable[name] = _IMMOVABLE[relation.kind]
            else:
                tables[name] = relation
        chosen = select_tables(
            selection,
            default_schema=DEFAULT_SCHEMA,
            schemas=schemas,
            tables=[name for name, table in tables.items() if not table.of_extension],
            only_by_name=[name for name, table in tables.items() if table.of_extension],
            immovable=immovable,
        )
        return [table for name, table in tables.items() if name in chosen]
