"""Holding one snapshot of every table, and cutting tables into ranges of blocks."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager

from sqlalchemy import NullPool, create_engine

from qmigrate.catalog.layout import Layout
from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Leaf
from qmigrate.errors import Unsafe
from qmigrate.plan.model import Selection
from qmigrate.source.postgres.catalog import read_catalog
from qmigrate.source.postgres.connection import Connection, connect
from qmigrate.source.postgres.fence_record import FenceRecord, read_fence
from qmigrate.source.postgres.reader import BEGIN_SNAPSHOT, ExportedSnapshot
from qmigrate.source.postgres.select import literal, quote
from qmigrate.source.slices import Span

_LEAVES = """
    SELECT pg_relation_size(c.oid) / current_setting('block_size')::int, pg_table_size(c.oid),
           c.relfilenode = pg_relation_filenode(c.oid)
    FROM unnest(%s::text[]) WITH ORDINALITY AS leaf (name, position)
    LEFT JOIN pg_class AS c ON c.oid = leaf.name::regclass
    ORDER BY position
"""


class PostgresSnapshot:
    def __init__(
        self, connection: Connection, conninfo: str, catalog: Catalog, fence: FenceRecord | None
    ) -> None:
        self.catalog = fence.former_names(catalog) if fence else catalog
        self.fenced = fence.migration if fence else None
        self._extents = _hold(connection, [leaf for t in catalog.tables for leaf in t.leaves])
        ((name,),) = connection.execute("SELECT pg_export_snapshot()")
        self.shared = ExportedSnapshot(conninfo, name, fence.renamed if fence else {})

    def size(self, layout: Layout) -> int:
        return sum(self._extents[leaf][1] for leaf in layout.table.leaves)

    def spans(self, layout: Layout, size: int) -> list[Span]:
        spans = []
        for leaf in layout.table.leaves:
            # The size counts TOAST too, so wide rows get narrower ranges.
            blocks, total = self._extents[leaf]
            count = max(1, min(blocks, round(total / size)))
            cuts = [None, *(blocks * number // count for number in range(1, count)), None]
            spans += [Span(leaf, cuts[n], cuts[n + 1], total // count) for n in range(count)]
        return spans


@contextmanager
def take_snapshot(
    conninfo: str, selection: Selection, exported: str | None = None
) -> Iterator[PostgresSnapshot]:
    with closing(connect(conninfo)) as connection:
        engine = create_engine(
            "postgresql+psycopg://", creator=lambda: connection, poolclass=NullPool
        )
        with engine.connect() as reflecting:
            adopt = f"; SET TRANSACTION SNAPSHOT {literal(exported)}" if exported else ""
            connection.execute(BEGIN_SNAPSHOT + adopt)
            fence = read_fence(connection)
            catalog = read_catalog(
                reflecting, fence.present_names(selection) if fence else selection
            )
            try:
                yield PostgresSnapshot(connection, conninfo, catalog, fence)
            finally:
                reflecting.invalidate()  # closes without a rollback, which a lost server would fail


def lock_tables(connection: Connection, leaves: Iterable[Leaf], mode: str) -> None:
    if names := ", ".join(f"ONLY {quote(leaf.schema, leaf.name)}" for leaf in leaves):
        connection.execute(f"LOCK TABLE {names} IN {mode} MODE")


def _hold(connection: Connection, leaves: list[Leaf]) -> dict[Leaf, tuple[int, int]]:
    """Keep rewrites out, and measure each leaf in blocks and bytes.

    After TRUNCATE or a rewriting ALTER, an older snapshot reads no rows and gets no error.
    """
    lock_tables(connection, leaves, "ACCESS SHARE")
    rows = connection.execute(_LEAVES, [[quote(leaf.schema, leaf.name) for leaf in leaves]])
    extents = {}
    for leaf, (blocks, size, untouched) in zip(leaves, rows, strict=True):
        if not untouched:
            raise Unsafe(
                f"{leaf.schema}.{leaf.name} was truncated or rewritten while the snapshot was "
                "being taken. Run the command again."
            )
        extents[leaf] = (blocks, size)
    return extents
