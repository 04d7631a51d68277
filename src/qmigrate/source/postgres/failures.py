"""Turning PostgreSQL's errors into qmigrate's, with the remedy and without any row's contents."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from psycopg import errors

from qmigrate.errors import AccessDenied, LockBusy, QmigrateError, Unreachable, UsageError

# The driver would log, beside our message, each clean-up that a lost connection fails.
logging.getLogger("psycopg").addHandler(logging.NullHandler())

PAST_THE_POOLER = "Connect to PostgreSQL itself, and run the command again."
_PASSWORD = "Check the user and the password. In a URL, write % as %25."
# A failed connection has no SQLSTATE. Its text picks only the remedy and the exit code.
_REFUSALS: dict[str, tuple[type[QmigrateError], str]] = {
    "authentication failed": (AccessDenied, _PASSWORD),
    "no password supplied": (AccessDenied, "Give it in the URL, in PGPASSWORD or in ~/.pgpass."),
    "pg_hba.conf": (AccessDenied, "Check sslmode, and that pg_hba.conf admits this user and host."),
    "FATAL:  role": (AccessDenied, _PASSWORD),
    "FATAL:  permission denied": (AccessDenied, "Grant the role what it lacks, or use another."),
    "FATAL:  database": (Unreachable, "Name the database in the URL: postgresql://HOST/DATABASE."),
    "certificate": (
        Unreachable,
        "Give the authority's file as sslrootcert, and the host's name as its certificate has it.",
    ),
    "does not support SSL": (Unreachable, "Turn TLS on in the server, or change sslmode."),
    "too many": (Unreachable, "Allow more connections, or use fewer --workers."),
    "is bad: invalid": (UsageError, "Correct that option in the source URL."),
}
# Classes of SQLSTATE whose messages speak of objects and settings only.
_WITHOUT_VALUES = {"0A", "0L", "25", "2B", "3B", "3D", "42"}
# But for these, which a value's cast to tsvector, regclass and the like can raise too.
_ALSO_OF_VALUES = {"42601", "42602", "42704", "42883", "42P01"}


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
    message = _safe_message(error)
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
    if isinstance(error, errors.ProtocolViolation) and not error.diag.source_file:
        # PostgreSQL's own errors name a file of its source code.
        return Unreachable(
            f"The source is behind a pooler such as PgBouncer, and there: {message}. "
            f"{PAST_THE_POOLER}"
        )
    if "max_locks_per_transaction" in (error.diag.message_hint or ""):
        return QmigrateError(
            "PostgreSQL's lock table is full: each reader locks every table and index that it "
            "reads. Raise max_locks_per_transaction, or use fewer --workers."
        )
    if isinstance(error, psycopg.OperationalError) and (error.sqlstate or "")[:2] != "54":
        for words, (kind, remedy) in _REFUSALS.items():
            if words in message:
                return kind(f"The connection to PostgreSQL failed: {message}. {remedy}")
        return Unreachable(
            f"PostgreSQL cannot be reached: {message}. "
            "Check the host and the port, and that the server is up, then run the command again."
        )
    return QmigrateError(f"PostgreSQL answered: {message} (SQLSTATE {error.sqlstate}).")


def _safe_message(error: psycopg.Error) -> str:
    """The server's text where it cannot quote a value, else the name of the error."""
    from_user_code = error.diag.source_function == "exec_stmt_raise"
    from_a_value = error.sqlstate in _ALSO_OF_VALUES and not error.diag.statement_position
    harmless = (error.sqlstate or "")[:2] in _WITHOUT_VALUES
    if (
        from_user_code
        or from_a_value
        or not (harmless or isinstance(error, psycopg.OperationalError))
    ):
        return type(error).__name__
    message = error.diag.message_primary or str(error).partition("\n")[0]
    return message.removeprefix("connection failed: ").rstrip(".")
