"""Holding one snapshot of every table, and cutting tables into ranges of blocks."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from qmigrate.catalog.layout import Layout
from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Leaf
from qmigrate.errors import Unsafe
from qmigrate.plan.model import Selection
from qmigrate.source.postgres.catalog import read_catalog
from qmigrate.source.postgres.connection import Connection, connect, reflecting
from qmigrate.source.postgres.fence_record import FenceRecord, read_fence
from qmigrate.source.postgres.reader import ExportedSnapshot
from qmigrate.source.postgres.select import present_name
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
        renamed = fence.renamed if fence else {}
        leaves = [leaf for table in self.catalog.tables for leaf in table.leaves]
        self._extents = _hold(connection, leaves, renamed)
        ((name,),) = connection.execute("SELECT pg_export_snapshot()")
        self.shared = ExportedSnapshot(conninfo, name, renamed)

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
    with closing(connect(conninfo)) as connection, reflecting(connection) as wrapped:
        connection.begin_snapshot(exported)
        fence = read_fence(connection)
        catalog = read_catalog(wrapped, fence.present_names(selection) if fence else selection)
        yield PostgresSnapshot(connection, conninfo, catalog, fence)
        # Readers outlive a holder that was cut off, but its locks do not: a table may have been
        # truncated since, and read as empty.
        connection.execute("SELECT")


def _hold(
    connection: Connection, leaves: list[Leaf], renamed: Mapping[Leaf, str]
) -> dict[Leaf, tuple[int, int]]:
    """Keep rewrites out, and measure each leaf in blocks and bytes.

    After TRUNCATE or a rewriting ALTER, an older snapshot reads no rows and gets no error.
    """
    names = [present_name(leaf, renamed) for leaf in leaves]
    if names:
        connection.execute(f"LOCK TABLE ONLY {', ONLY '.join(names)} IN ACCESS SHARE MODE")
    rows = connection.execute(_LEAVES, [names])
    extents = {}
    for leaf, (blocks, size, untouched) in zip(leaves, rows, strict=True):
        if not untouched:
            raise Unsafe(
                f"{leaf.schema}.{leaf.name} was truncated or rewritten while the snapshot was "
                "being taken. Run the command again."
            )
        extents[leaf] = (blocks, size)
    return extents
