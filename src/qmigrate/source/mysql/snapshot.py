"""Holding one snapshot of every table, and cutting tables into ranges of their keys."""

import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import takewhile

from qmigrate.catalog.layout import Layout
from qmigrate.catalog.tables import SqlColumn
from qmigrate.errors import Unsafe
from qmigrate.plan.model import Selection
from qmigrate.source.mysql.catalog import list_relations, read_catalog
from qmigrate.source.mysql.catalog_rules import Rules
from qmigrate.source.mysql.connection import Connection, quote
from qmigrate.source.mysql.fence_record import read_fence, renamed_tables
from qmigrate.source.mysql.reader import HeldSnapshot, connections
from qmigrate.source.mysql.select import beyond
from qmigrate.source.mysql.url import Address
from qmigrate.source.slices import Span

_SIZES = """
    SELECT TABLE_NAME, COALESCE(TABLE_ROWS, 0), COALESCE(DATA_LENGTH, 0)
    FROM information_schema.TABLES WHERE TABLE_SCHEMA = DATABASE()
"""
_CELL_BYTES = 16  # a guess, for a table that has grown since its size was last measured


class MySqlSnapshot:
    def __init__(self, connection: Connection, address: Address, selection: Selection) -> None:
        self._connection = connection
        fence = read_fence(connection)
        self.fenced = fence.migration if fence else None
        self._renamed = renamed_tables(connection, fence)
        relations = list_relations(connection, selection, self._renamed)
        _hold(connection, list(relations.moving))
        if list_relations(connection, selection, self._renamed) != relations:
            raise Unsafe("The tables changed while the snapshot was taken. Run the command again.")
        self._rules = Rules(connection, relations.moving)
        self.catalog = read_catalog(connection, relations, self._rules)
        self._sizes = {name: (rows, size) for name, rows, size in connection.rows(_SIZES)}
        self.shared = HeldSnapshot(
            address,
            secrets.token_hex(8),
            connection.value("SELECT @@server_uuid"),
            tuple(relations.moving),
            self._renamed,
        )

    def size(self, layout: Layout) -> int:
        rows, size = self._sizes[self._present(layout)]
        return int(max(size, rows * len(layout.table.columns) * _CELL_BYTES))

    def spans(self, layout: Layout, size: int) -> list[Span]:
        """The cuts are real keys, so gaps between keys do not skew them. Both ends stay open."""
        table, name, total = layout.table, self._present(layout), self.size(layout)
        columns = map(table.column, self._rules.ordered_key(name))
        spellings = list(takewhile(bool, map(_spelling, columns)))
        cuts: list[tuple[str, ...]] = []
        if spellings and total > 1.5 * size:
            key = table.key[: len(spellings)]
            order, step = ", ".join(map(quote, key)), max(1, self._sizes[name][0] * size // total)
            while True:
                where = beyond(key, cuts[-1], ">") if cuts else "true"
                if cuts:  # strictly after it, since many rows may share a part of the key
                    where += f" AND ({order}) <> ({', '.join(cuts[-1])})"
                found = self._connection.rows(
                    f"SELECT {', '.join(spellings)} FROM {quote(name)} FORCE INDEX (PRIMARY)"
                    f" WHERE {where} ORDER BY {order} LIMIT 1 OFFSET {step}"
                )
                if not found:
                    break
                cuts += found
        return [
            Span(table.leaves[0], start, end, total // (len(cuts) + 1))
            for start, end in zip([None, *cuts], [*cuts, None], strict=True)
        ]

    def _present(self, layout: Layout) -> str:
        return self._renamed.get(layout.table.name, layout.table.name)


@contextmanager
def take_snapshot(address: Address, selection: Selection) -> Iterator[MySqlSnapshot]:
    with closing(Connection(address)) as connection:
        snapshot = MySqlSnapshot(connection, address, selection)
        connections[snapshot.shared.token] = connection
        try:
            yield snapshot
        finally:
            del connections[snapshot.shared.token]


def _hold(connection: Connection, tables: list[str]) -> None:
    """Take each table's metadata lock, which keeps DDL out, and only then fix the snapshot."""
    connection.rows("START TRANSACTION READ ONLY")
    for name in tables:
        # With *, this also fails for a user from whom the catalog hides some columns.
        connection.rows(f"SELECT * FROM {quote(name)} LIMIT 0")
    for name in tables[:1]:
        connection.rows(f"SELECT 1 FROM {quote(name)} LIMIT 1")


def _spelling(column: SqlColumn) -> str:
    """SQL that spells the column's value as a constant; empty if < and its index may disagree."""
    name, sql_type = quote(column.name), column.type
    if sql_type.name.startswith(("bit", "enum", "set", "year")):
        return ""
    match sql_type.kind:
        case "bool" | "int16" | "int32" | "int64" | "numeric":
            return f"CONCAT({name})"
        case "text" | "bytes":
            return f"CONCAT('_{sql_type.charset or 'binary'} X''', HEX({name}), '''')"
        case "date" | "timestamp" | "timestamptz":
            return f"QUOTE({name})"
    return ""
