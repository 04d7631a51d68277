"""Reading slices with binary COPY."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

import psycopg

from qmigrate.catalog.layout import Layout, Rows
from qmigrate.catalog.tables import Leaf
from qmigrate.errors import PlanError, Unreachable
from qmigrate.source.interface import BATCH_BYTES, TextRow
from qmigrate.source.postgres import judge
from qmigrate.source.postgres.connection import Connection, connect
from qmigrate.source.postgres.failures import postgres_errors, translate_error
from qmigrate.source.postgres.select import select_slice
from qmigrate.source.postgres.wire import flush, next_result, receive
from qmigrate.source.slices import Key, Slice

# Users' conditions, and operators such as citext's, need more than pg_catalog.
USERS_SEARCH_PATH = """
    SET LOCAL search_path TO DEFAULT;
    SELECT pg_catalog.set_config('search_path', pg_catalog.concat_ws(', ',
        NULLIF(pg_catalog.current_setting('search_path'), ''),
        (SELECT pg_catalog.string_agg(DISTINCT extnamespace::regnamespace::text, ', ')
         FROM pg_catalog.pg_extension WHERE extname <> 'plpgsql')), true)
"""
_HEADER_BYTES = 19


@dataclass(frozen=True)
class ExportedSnapshot:
    conninfo: str = field(repr=False)
    name: str
    renamed: Mapping[Leaf, str]

    @contextmanager
    def open(self) -> Iterator["PostgresReader"]:
        with postgres_errors(), closing(connect(self.conninfo)) as connection:
            try:
                connection.begin_snapshot(self.name)
                connection.execute(USERS_SEARCH_PATH)
            except (psycopg.errors.InvalidParameterValue, psycopg.errors.UndefinedObject):
                raise Unreachable(
                    "The snapshot is gone: PostgreSQL restarted, a pooler ended its transaction, "
                    "or the URL leads to more than one server. Connect straight to one server, "
                    "and run the command again."
                ) from None
            yield PostgresReader(connection, self.renamed)


class PostgresReader:
    """Reads within the transaction that its connection has open."""

    def __init__(self, connection: Connection, renamed: Mapping[Leaf, str]) -> None:
        self._connection = connection
        self._renamed = renamed
        # Such a database holds any bytes. Asked for UTF-8, one bad row would fail the whole read.
        self._checked = connection.info.parameter_status("server_encoding") != "SQL_ASCII"
        if not self._checked:
            connection.execute("SET LOCAL client_encoding TO SQL_ASCII")

    def read(self, layout: Layout, part: Slice, batch_rows: int) -> Iterator[Rows]:
        query = select_slice(layout, part, self._renamed)
        try:
            yield from self._copy(f"COPY ({query}) TO STDOUT (FORMAT binary)", batch_rows)
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            if isinstance(error, psycopg.errors.InsufficientPrivilege):
                raise
            raise PlanError(
                f"{layout.table.label} cannot be read. {translate_error(error)} Check its "
                "encoding, and the `rows`, `as` and `zone` that the plan gives it."
            ) from error

    def unequal_fields(
        self, layout: Layout, keys: list[Key], rows: Sequence[TextRow]
    ) -> dict[int, tuple[str, ...]]:
        return judge.unequal_fields(self._connection, self._renamed, layout, keys, rows)

    def checksum(self, layout: Layout, rows: Sequence[TextRow] | None = None) -> int:
        return judge.checksum(self._connection, self._renamed, layout, rows)

    def _copy(self, statement: str, batch_rows: int) -> Iterator[Rows]:
        # Straight on libpq: psycopg's own loop costs more for each row than encoding it does.
        pgconn = self._connection.pgconn
        # The extended protocol takes one statement only, whatever a plan's condition holds.
        pgconn.send_query_params(statement.encode(), None)
        flush(self._connection)
        next_result(self._connection)
        buffer, starts, next_message = bytearray(), [_HEADER_BYTES], pgconn.get_copy_data
        while True:
            size, message = next_message(1)
            if size > 0:
                # A message is one row, but for the last, which is the trailer.
                if len(starts) > batch_rows or starts[-1] > BATCH_BYTES:
                    yield Rows(bytes(buffer), starts[:-1], self._checked)
                    buffer, starts = bytearray(), [0]
                buffer += message
                starts.append(len(buffer))
            elif size == 0:
                receive(self._connection)
            else:
                break
        while next_result(self._connection):
            pass
        if starts[:-2]:
            yield Rows(bytes(buffer), starts[:-2], self._checked)
