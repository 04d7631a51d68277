"""Connecting to MySQL with pinned settings, and turning its errors into qmigrate's."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import pymysql
from pymysql.constants import ER
from pymysql.cursors import SSCursor

from qmigrate.errors import AccessDenied, LockBusy, QmigrateError, Unreachable, Unsafe, UsageError
from qmigrate.source.mysql import wire
from qmigrate.source.mysql.url import Address

OLDEST_VERSION = (8, 0, 16)  # the first that enforces CHECK
A_YEAR = 31_536_000

_SETTINGS = f"""SET SESSION
    -- TIMESTAMP is read in this zone, whatever the server's.
    time_zone = '+00:00',
    -- No mode may change quoting or pad CHAR, and no limit may cut a result short.
    sql_mode = '', sql_select_limit = 18446744073709551615, sql_big_selects = 1,
    max_execution_time = 0, sql_auto_is_null = 0, completion_type = 0,
    transaction_isolation = 'REPEATABLE-READ',
    -- Otherwise AUTO_INCREMENT may be a day old.
    information_schema_stats_expiry = 0,
    -- A snapshot's holder sits idle, and a reader waits for MongoDB.
    wait_timeout = {A_YEAR}, net_write_timeout = {A_YEAR},
    -- A reader can queue behind DDL that itself waits for the snapshot's holder.
    lock_wait_timeout = 10
"""
_TABLE_CHANGED, _ACCOUNT_LOCKED, _NEEDS_TLS, _PASSWORD_EXPIRED = 1412, 3118, 3159, 1862
_IDLE_TOO_LONG, _LOST = 4031, 2013
_DENIED = {
    ER.DBACCESS_DENIED_ERROR, ER.ACCESS_DENIED_ERROR, ER.TABLEACCESS_DENIED_ERROR,
    ER.COLUMNACCESS_DENIED_ERROR, ER.SPECIFIC_ACCESS_DENIED_ERROR, ER.HOST_NOT_PRIVILEGED,
    _ACCOUNT_LOCKED, _NEEDS_TLS, _PASSWORD_EXPIRED,
}  # fmt: skip
_UNAVAILABLE = {
    ER.CON_COUNT_ERROR, ER.SERVER_SHUTDOWN, ER.TOO_MANY_USER_CONNECTIONS, ER.USER_LIMIT_REACHED,
    ER.HOST_IS_BLOCKED, ER.QUERY_INTERRUPTED, _IDLE_TOO_LONG,
}  # fmt: skip
# The text of any other may quote a value.
_QUOTE_ONLY_NAMES = {
    ER.BAD_FIELD_ERROR, ER.NO_SUCH_TABLE, ER.TABLE_EXISTS_ERROR, ER.TOO_LONG_IDENT,
    ER.OPTION_PREVENTS_STATEMENT,
}  # fmt: skip
_ERROR_NAMES = {code: name for name, code in vars(ER).items() if isinstance(code, int)}


class Connection:
    """In autocommit mode."""

    def __init__(self, address: Address) -> None:
        self.database = address.database
        driver = pymysql.Connection(
            host=address.host,
            port=address.port,
            unix_socket=address.socket,
            user=address.user,
            database=address.database,
            password=address.password.encode(errors="surrogateescape"),
            ssl=address.tls(),
            ssl_disabled=address.tls_mode == "disabled",
            connect_timeout=address.connect_seconds,
            read_timeout=address.connect_seconds,  # a host may accept, and then say nothing
            autocommit=True,
            program_name="qmigrate",
            defer_connect=True,
        )
        self._driver = cast(Any, driver)  # some of its private parts are needed
        try:
            self._driver.connect()
        except (pymysql.MySQLError, OSError, ValueError, IndexError, struct.error) as error:
            raise _failure_to_connect(address, error) from None
        try:
            _require_supported(self._driver.get_server_info())
            self._driver._read_timeout = None  # PyMySQL has no setter
            self.rows(_SETTINGS)
        except BaseException:
            self.close()
            raise

    def rows(self, statement: str, *parameters: object) -> list[Any]:
        with self._driver.cursor() as cursor:
            cursor.execute(statement, parameters or None)
            return list(cursor.fetchall())

    def value(self, statement: str, *parameters: object) -> Any:
        return self.rows(statement, *parameters)[0][0]

    @contextmanager
    def streaming(self, statement: str) -> Iterator[Iterator[Any]]:
        """Rows as they arrive, with text left as bytes; of a single column, its values.

        Leaving by an exception closes the connection, as the rest of the rows are on their way.
        """
        cursor = self._driver.cursor(SSCursor)
        self._driver.use_unicode = False
        try:
            cursor.execute(statement)
        finally:
            self._driver.use_unicode = True
        try:
            if len(cursor.description) == 1:
                yield wire.values(self._driver._rfile.read)
            else:
                yield iter(cursor.fetchone, None)
        except BaseException:
            self.close()
            raise
        finally:
            cursor._result.unbuffered_active = False  # or PyMySQL would wait for more rows

    def close(self) -> None:
        if self._driver.open:
            self._driver.close()


def quote(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def literal(text: str) -> str:
    return "'" + pymysql.converters.escape_string(text) + "'"


def code_of(error: pymysql.MySQLError) -> int:
    return error.args[0] if error.args and isinstance(error.args[0], int) else 0


@contextmanager
def mysql_errors() -> Iterator[None]:
    try:
        yield
    except pymysql.MySQLError as error:
        raise translate_error(error) from None


def translate_error(error: pymysql.MySQLError) -> QmigrateError:
    code, message = code_of(error), str(error.args[-1] if error.args else "").rstrip(".")
    if code in _DENIED:
        return AccessDenied(
            f"MySQL denied access: {message}. Check the URL, or grant the user what it lacks."
        )
    if code in (ER.LOCK_WAIT_TIMEOUT, ER.LOCK_DEADLOCK):
        return LockBusy(
            "Another session holds or awaits a lock on a table, as ALTER and TRUNCATE do. "
            "Let it finish, then run the command again."
        )
    if code == _TABLE_CHANGED:
        return Unsafe("A table was truncated or rebuilt while it was read. Run the command again.")
    if code in _UNAVAILABLE or code == ER.BAD_DB_ERROR or not code or code // 1000 == 2:
        return Unreachable(
            f"MySQL cannot be reached: {message or 'the connection was lost'}. "
            "Check the URL and that the server is up, then run the command again."
        )
    if code not in _QUOTE_ONLY_NAMES:
        message = _ERROR_NAMES.get(code, "a refusal")
    return QmigrateError(f"MySQL answered: {message} (error {code}).")


def _failure_to_connect(address: Address, error: Exception) -> QmigrateError:
    if isinstance(error, pymysql.MySQLError) and code_of(error) not in (0, _LOST):
        return translate_error(error)
    return Unreachable(
        f"No MySQL answered at {address}. Check the host and port, and that the server is up."
    )


def _require_supported(version: str) -> None:
    for other in ("MariaDB", "TiDB", "Vitess"):
        if other.lower() in version.lower():
            raise UsageError(f"This server is {other}, and qmigrate reads only MySQL 8 or later.")
    number = version.partition("-")[0]
    if tuple(int(part) for part in number.split(".")[:3] if part.isdigit()) < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        raise UsageError(f"This server is MySQL {number}, and qmigrate needs {oldest} or later.")
