"""Waiting on libpq directly, for the two loops that psycopg's own would slow or cannot run."""

import selectors

import psycopg
from psycopg import pq

STALL_SECONDS = 120


def flush(pgconn: pq.abc.PGconn) -> None:
    while pgconn.flush():
        _wait(pgconn, selectors.EVENT_WRITE)


def send(pgconn: pq.abc.PGconn, copy_data: bytes) -> None:
    while not pgconn.put_copy_data(copy_data):
        _wait(pgconn, selectors.EVENT_WRITE)
    flush(pgconn)


def receive(pgconn: pq.abc.PGconn) -> None:
    _wait(pgconn, selectors.EVENT_READ)
    pgconn.consume_input()


def next_result(pgconn: pq.abc.PGconn) -> pq.abc.PGresult | None:
    while pgconn.is_busy():
        receive(pgconn)
    result = pgconn.get_result()
    if result and result.status == pq.ExecStatus.FATAL_ERROR:
        error = psycopg.errors.error_from_result(result)
        raise error if error.sqlstate else psycopg.OperationalError("the connection was lost")
    return result


def _wait(pgconn: pq.abc.PGconn, event: int) -> None:
    with selectors.PollSelector() as selector:
        selector.register(pgconn.socket, event)
        if not selector.select(STALL_SECONDS):
            raise psycopg.OperationalError(f"it gave no answer for {STALL_SECONDS} seconds")
