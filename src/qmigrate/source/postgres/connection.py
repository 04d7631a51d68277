"""Connecting to PostgreSQL with pinned settings, directly or through a pooler."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import pq, sql
from psycopg.rows import TupleRow

from qmigrate.errors import UsageError
from qmigrate.source.postgres.failures import PAST_THE_POOLER
from qmigrate.source.postgres.wire import watched

if TYPE_CHECKING:
    import sqlalchemy

OLDEST_VERSION = 14  # the first that scans a range of blocks without reading the whole table

_SETTINGS = {
    # A snapshot's holder sits idle for as long as the copy takes.
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    # A reader can queue behind DDL that itself waits for the snapshot's holder.
    "lock_timeout": "10s",
    # With it on, a policy hides rows silently; with it off, the read fails.
    "row_security": "off",
    # Values that travel as text must not depend on the role's or the server's settings.
    "TimeZone": "UTC",
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "bytea_output": "hex",
    "array_nulls": "on",
    "xmloption": "content",
    "quote_all_identifiers": "off",
    "standard_conforming_strings": "on",
    "search_path": "pg_catalog",
    "jit": "off",
}
_SETTINGS_FROM_17 = {"transaction_timeout": "0"}


class Connection(psycopg.Connection[TupleRow]):
    """Behind a pooler, the next transaction on the server's connection is the application's.

    So there, settings last for one transaction, each statement has one, and none is prepared.
    """

    pooled = False
    _local_settings = ""

    def pin(self, **settings: str) -> None:
        """Use this, and never a plain SET."""
        scope = "LOCAL" if self.pooled else "SESSION"
        statements = "".join(f"SET {scope} {name} = '{value}';" for name, value in settings.items())
        if self.pooled:
            self._local_settings += statements
        else:
            self.execute(statements)

    def begin_snapshot(self, exported: str | None = None) -> None:
        """Use this or `transaction`, and never a plain BEGIN."""
        adopt = f"SET TRANSACTION SNAPSHOT {sql.quote(exported)}" if exported else ""
        super().execute(
            f"BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; {self._local_settings}{adopt}"
        )

    @contextmanager
    def transaction(self, *arguments: Any, **options: Any) -> Iterator[psycopg.Transaction]:
        needs_settings = self._lacks_settings()
        with super().transaction(*arguments, **options) as transaction:
            if needs_settings:
                self.execute(self._local_settings)
            yield transaction

    def execute(self, *arguments: Any, **options: Any) -> psycopg.Cursor[TupleRow]:
        with self.transaction() if self._lacks_settings() else nullcontext():
            return super().execute(*arguments, **options)

    def wait(self, gen: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return super().wait(watched(gen, self), *arguments, **options)
        except psycopg.OperationalError as error:
            if self.pooled and not error.sqlstate:
                raise psycopg.errors.ProtocolViolation(str(error)) from error  # as its own are
            raise

    def _lacks_settings(self) -> bool:
        return self.pooled and self.pgconn.transaction_status == pq.TransactionStatus.IDLE


def connect(conninfo: str, **options: Any) -> Connection:
    """In autocommit mode."""
    try:
        connection = Connection.connect(
            conninfo, autocommit=True, client_encoding="UTF8", **options
        )
    except psycopg.OperationalError as error:
        if "unsupported startup parameter: replication" in str(error):
            raise _no_replication() from None
        raise
    try:
        _prepare(connection, replicating="replication" in options)
    except BaseException:
        connection.close()
        raise
    return connection


def _prepare(connection: Connection, *, replicating: bool) -> None:
    major = connection.info.server_version // 10_000
    if major < OLDEST_VERSION:
        raise UsageError(
            f"This is PostgreSQL {major}, and qmigrate needs {OLDEST_VERSION} or newer. "
            "Upgrade it first."
        )
    # A pooler greets with a process id of its own making.
    ((process,),) = connection.execute("SELECT pg_catalog.pg_backend_pid()")
    if process != connection.info.backend_pid:
        if not replicating:
            connection.pooled, connection.prepare_threshold = True, None
        else:
            try:  # one that passes replication through gives it a session of its own
                connection.execute("IDENTIFY_SYSTEM")
            except psycopg.errors.SyntaxError:
                raise _no_replication() from None
    # Whatever the role's default: a fence must see what was committed while it waited for locks.
    connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
    connection.pin(**_SETTINGS, **(_SETTINGS_FROM_17 if major >= 17 else {}))


def _no_replication() -> UsageError:
    return UsageError(
        "The source URL leads to a connection pooler such as PgBouncer, which does not pass on "
        f"the replication connection that following needs. {PAST_THE_POOLER}"
    )


@contextmanager
def reflecting(connection: Connection) -> Iterator["sqlalchemy.Connection"]:
    """The connection as SQLAlchemy's, which closes it. Begin a transaction only inside."""
    import sqlalchemy  # worker processes never need it

    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=lambda: connection, poolclass=sqlalchemy.NullPool
    )
    with engine.connect() as wrapped:
        try:
            yield wrapped
        finally:
            wrapped.invalidate()  # closes without a rollback, which a lost server would fail
