"""Waiting for PostgreSQL, but not for ever; and on libpq directly, where psycopg's loops won't do.

No time limit fits every statement. So after a silence, a second connection asks the server whether
it is still at work for the first.
"""

import selectors
import time
from collections.abc import Generator
from contextlib import closing
from math import ceil
from typing import TYPE_CHECKING, Any

import psycopg
from psycopg import pq
from psycopg.conninfo import make_conninfo

if TYPE_CHECKING:
    from qmigrate.source.postgres.connection import Connection

SILENCE_SECONDS = 10.0
_SECOND_OPINIONS = 2  # an answer may be on its way just as the first is asked


class _Silence:
    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self.end()

    def end(self) -> None:
        self._since, self._doubts = time.monotonic(), 0

    def check(self) -> None:
        if time.monotonic() - self._since < SILENCE_SECONDS:
            return
        self._doubts = 0 if self._server_is_working() else self._doubts + 1
        self._since = time.monotonic()
        if self._doubts == _SECOND_OPINIONS:
            self._connection.pgconn.finish()  # or a rollback would wait all over again
            raise psycopg.OperationalError("the connection has stalled")

    def _server_is_working(self) -> bool:
        pgconn = self._connection.pgconn
        options = {each.keyword.decode(): each.val.decode() for each in pgconn.info if each.val}
        options |= {"replication": "false", "connect_timeout": str(ceil(SILENCE_SECONDS))}
        # A pooler does not say which process serves a connection, so there any answer will do.
        query = "SELECT" if self._connection.pooled else _AT_WORK.format(pgconn.backend_pid)
        try:
            with closing(psycopg.connect(make_conninfo("", **options))) as other:
                other.pgconn.send_query(query.encode())
                while other.pgconn.is_busy():
                    if not _is_ready(other.pgconn, selectors.EVENT_READ):
                        return False
                    other.pgconn.consume_input()
                result = other.pgconn.get_result()
                return bool(result and result.ntuples)
        except psycopg.OperationalError as error:
            return "FATAL:" in str(error)  # a refusal, as of one connection too many, is an answer


_AT_WORK = """
    SELECT FROM pg_catalog.pg_stat_activity
    WHERE pid = {:d} AND wait_event_type IS DISTINCT FROM 'Client'
"""


def watched(steps: Generator[Any, Any, Any], connection: "Connection") -> Generator[Any, Any, Any]:
    """One of psycopg's operations. It is resumed with nothing ready several times a second."""
    silence = _Silence(connection)
    try:
        wanted = next(steps)
        while True:
            if ready := (yield wanted):
                silence.end()
            else:
                silence.check()
            wanted = steps.send(ready)
    except StopIteration as end:
        return end.value


def flush(connection: "Connection") -> None:
    while connection.pgconn.flush():
        _wait(connection, selectors.EVENT_WRITE)


def send(connection: "Connection", copy_data: bytes) -> None:
    while not connection.pgconn.put_copy_data(copy_data):
        _wait(connection, selectors.EVENT_WRITE)
    flush(connection)


def receive(connection: "Connection") -> None:
    _wait(connection, selectors.EVENT_READ)
    connection.pgconn.consume_input()


def next_result(connection: "Connection") -> pq.abc.PGresult | None:
    while connection.pgconn.is_busy():
        receive(connection)
    result = connection.pgconn.get_result()
    if result and result.status == pq.ExecStatus.FATAL_ERROR:
        error = psycopg.errors.error_from_result(result)
        raise error if error.sqlstate else psycopg.OperationalError("the connection was lost")
    return result


def _wait(connection: "Connection", event: int) -> None:
    silence = _Silence(connection)
    while not _is_ready(connection.pgconn, event):
        silence.check()


def _is_ready(pgconn: pq.abc.PGconn, event: int) -> bool:
    with selectors.PollSelector() as selector:
        selector.register(pgconn.socket, event)
        return bool(selector.select(SILENCE_SECONDS))
