"""Streaming slices, and getting several connections to see the same instant."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import Any

import pymysql

from qmigrate.catalog.layout import Layout, Rows
from qmigrate.errors import AccessDenied, LockBusy, PlanError, QmigrateError, Unreachable
from qmigrate.source.interface import BATCH_BYTES, GatheredSnapshot, TextRow
from qmigrate.source.mysql.cells import Part, sized
from qmigrate.source.mysql.connection import Connection, mysql_errors, quote, translate_error
from qmigrate.source.mysql.select import SliceQuery
from qmigrate.source.mysql.url import Address
from qmigrate.source.slices import Key, Slice

_LOCK_ATTEMPTS = 3
_LONGEST_HOLD = 5  # seconds, after which the server frees the writers, should this process stall
_SLACK = bytes(8)  # the encoder may read a whole number where a refused key has no bytes

# This process's connection to each snapshot, by token.
connections: dict[str, Connection] = {}


@dataclass(frozen=True)
class HeldSnapshot(GatheredSnapshot):
    address: Address
    token: str
    server: str  # its UUID
    tables: tuple[str, ...]  # by their present names
    renamed: Mapping[str, str]

    @contextmanager
    def open(self) -> Iterator["MySqlReader"]:
        with mysql_errors():
            yield MySqlReader(connections[self.token], self.renamed)

    def connect(self) -> None:
        with mysql_errors():
            connections[self.token] = self._connection()

    def begin(self) -> None:
        with mysql_errors():
            connections[self.token].rows("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    @contextmanager
    def writers_held(self) -> Iterator[None]:
        """LOCK TABLES needs no global privilege, and unlike FLUSH it never waits for a reader."""
        tables = ", ".join(f"{quote(name)} READ" for name in self.tables)
        with mysql_errors(), closing(self._connection()) as connection:
            connection.rows(f"SET lock_wait_timeout = 1, wait_timeout = {_LONGEST_HOLD}")
            for attempt in count(1):
                try:
                    with mysql_errors():
                        connection.rows(f"LOCK TABLES {tables}")
                    break
                except AccessDenied:
                    raise AccessDenied("the user lacks the LOCK TABLES privilege") from None
                except LockBusy:
                    if attempt == _LOCK_ATTEMPTS:
                        raise LockBusy("a write to the tables was always unfinished") from None
                    time.sleep(0.2)
            yield
            connection.rows("UNLOCK TABLES")  # fails if the lock was lost on the way

    def _connection(self) -> Connection:
        connection = Connection(self.address)
        if connection.value("SELECT @@server_uuid") != self.server:
            connection.close()
            raise Unreachable("The source URL leads to more than one server. Connect to one.")
        return connection


class MySqlReader:
    """Reads within the transaction that its connection has open."""

    def __init__(self, connection: Connection, renamed: Mapping[str, str]) -> None:
        self._connection, self._renamed = connection, renamed

    def read(self, layout: Layout, part: Slice, batch_rows: int) -> Iterator[Rows]:
        rows: list[bytes] = []
        starts, size = [], 0
        try:
            for row in self._rows(layout, SliceQuery(layout, part, self._renamed)):
                rows.append(row)
                starts.append(size)
                size += len(row)
                if size > BATCH_BYTES or len(rows) >= batch_rows:
                    yield Rows(b"".join([*rows, _SLACK]), starts)
                    rows, starts, size = [], [], 0
        except pymysql.MySQLError as error:
            if type(translated := translate_error(error)) is not QmigrateError:
                raise
            raise PlanError(
                f"{layout.table.label} cannot be read. {translated} Check the `rows` and `as` "
                "that the plan gives it."
            ) from None
        if rows:
            yield Rows(b"".join([*rows, _SLACK]), starts)

    def unequal_fields(
        self, layout: Layout, keys: list[Key], rows: Sequence[TextRow]
    ) -> dict[int, tuple[str, ...]]:
        raise AssertionError("--deep is refused for MySQL")

    def checksum(self, layout: Layout, rows: Sequence[TextRow] | None = None) -> int:
        raise AssertionError("--deep is refused for MySQL")

    def _rows(self, layout: Layout, query: SliceQuery) -> Iterator[bytes]:
        tagged, outgrown = layout.tagged, []
        statement, parts = query.packed()
        with self._connection.streaming(statement) as rows:
            for number, row in enumerate(_assembled(rows, parts), 1):
                if row is None:
                    outgrown.append(number)
                else:
                    yield row + _tag(number) if tagged else row
        if not outgrown:
            return
        statement, parts = query.outgrown()
        with self._connection.streaming(statement) as rows:
            for row, place in zip_longest(_assembled(rows, parts), outgrown):
                if row is None or place is None:
                    raise Unreachable(
                        f"A row of {layout.table.label} is too large for MySQL to send. Raise "
                        "the server's max_allowed_packet."
                    )
                yield row + _tag(place) if tagged else row


def _assembled(rows: Iterator[Any], parts: list[Part]) -> Iterator[bytes | None]:
    """None for a row that outgrew max_allowed_packet."""
    finishes = [each.finish for each in parts]

    def assemble(cells: tuple[Any, ...]) -> bytes | None:
        pieces = []
        for finish, cell in zip(finishes, cells, strict=True):
            if cell is not None:
                pieces.append(finish(cell) if finish else cell)
            elif not finish:
                return None
        return b"".join(pieces)

    return rows if len(parts) == 1 else map(assemble, rows)


def _tag(number: int) -> bytes:
    """InnoDB shows no address for a row without a key."""
    return sized(b"row %d" % number)
