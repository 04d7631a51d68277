"""Connecting to PostgreSQL with pinned settings, and turning its errors into qmigrate's."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import parse_qsl, quote, urlencode

import psycopg
from psycopg import errors
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import TupleRow

from qmigrate.errors import AccessDenied, LockBusy, QmigrateError, Unreachable, UsageError

if TYPE_CHECKING:
    import sqlalchemy

Connection: TypeAlias = psycopg.Connection[TupleRow]

OLDEST_VERSION = 14  # the first that scans a range of blocks without reading the whole table

_SETTINGS = {
    # With it on, a policy hides rows silently; with it off, the read fails.
    "row_security": "off",
    # Values that travel as text must not depend on the role's or the server's settings.
    "TimeZone": "UTC",
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    "search_path": "pg_catalog",
    # A snapshot's holder sits idle for as long as the copy takes.
    "statement_timeout": "0",
    "idle_in_transaction_session_timeout": "0",
    "idle_session_timeout": "0",
    "transaction_timeout": "0",
    # A reader can queue behind DDL that itself waits for the snapshot's holder.
    "lock_timeout": "10s",
    "jit": "off",
}
_PRISMA_OPTIONS = {
    "schema",
    "pgbouncer",
    "connection_limit",
    "pool_timeout",
    "statement_cache_size",
}
_MALFORMED = (
    "The source URL is malformed. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "and percent-encode any of @ : / ? # % in the password."
)


def conninfo_of(url: str) -> str:
    """libpq's form of a URL or keywords, without what only SQLAlchemy or Prisma understand."""
    _, separator, rest = url.partition("://")
    if separator:
        place, _, query = rest.partition("?")
        credentials, at, address = place.rpartition("@")
        options = [pair for pair in parse_qsl(query) if pair[0] not in _PRISMA_OPTIONS]
        credentials = credentials.replace("@", "%40").replace("/", "%2F")
        url = f"postgresql://{credentials}{at}{address}?{urlencode(options, quote_via=quote)}"
    try:
        given = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        raise UsageError(_MALFORMED) from None  # libpq's message can quote the password
    if not str(given.get("port") or "0").replace(",", "").isdigit():
        raise UsageError(_MALFORMED)
    defaults = {"fallback_application_name": "qmigrate", "keepalives_idle": "30"}
    if "PGCONNECT_TIMEOUT" not in os.environ:
        defaults["connect_timeout"] = "5"
    return make_conninfo("", **(defaults | given))


def connect(conninfo: str, **options: Any) -> Connection:
    """In autocommit mode."""
    connection = psycopg.connect(conninfo, autocommit=True, client_encoding="UTF8", **options)
    if connection.info.server_version < OLDEST_VERSION * 10_000:
        connection.close()
        raise UsageError(f"This PostgreSQL is older than {OLDEST_VERSION}, which qmigrate needs.")
    # No parameters: a replication connection takes none.
    wanted = ", ".join(f"('{name}', '{value}')" for name, value in _SETTINGS.items())
    connection.execute(
        f"SELECT pg_catalog.set_config(name, value, false) FROM (VALUES {wanted})"
        " AS wanted (name, value) WHERE pg_catalog.current_setting(name, true) IS NOT NULL"
    )
    return connection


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


@contextmanager
def postgres_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps the driver's error
        if isinstance(cause, psycopg.Error):
            raise translate_error(cause) from error
        raise


def translate_error(error: psycopg.Error) -> QmigrateError:
    message = error.diag.message_primary or str(error).partition("\n")[0]
    if isinstance(error, errors.InsufficientPrivilege):
        remedy = "Grant the role what it lacks, or use another."
        if "row-level security" in message:
            remedy = "This role would not see every row. Use one that has BYPASSRLS."
        return AccessDenied(f"PostgreSQL denied access: {message}. {remedy}")
    if isinstance(error, errors.LockNotAvailable | errors.DeadlockDetected):
        return LockBusy(
            "Another session holds or awaits a lock on a table, as ALTER and TRUNCATE do. "
            "Let it finish, then run the command again."
        )
    if isinstance(error, psycopg.OperationalError):
        return Unreachable(
            f"PostgreSQL cannot be reached: {message.rstrip('.')}. "
            "Check the URL and that the server is up, then run the command again."
        )
    if isinstance(error, psycopg.DataError | psycopg.IntegrityError):
        message = type(error).__name__  # the server's text would quote a value
    return QmigrateError(f"PostgreSQL answered: {message} (SQLSTATE {error.sqlstate}).")
