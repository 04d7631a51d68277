"""Locking many tables of a database that is in use."""

import time

import psycopg

from qmigrate.errors import LockBusy
from qmigrate.source.postgres.connection import Connection

_FIRST_WAIT = 0.1


def lock_tables(connection: Connection, modes: dict[str, str], patience: float) -> None:
    """Inside a transaction. `modes` has a lock mode for each quoted name."""
    deadline, wait, order = time.monotonic() + patience, _FIRST_WAIT, list(modes.items())
    # Writers queue behind a waiting lock, and one may hold what we want next. Giving up early
    # and starting with the table that was busy keeps them moving, and undeadlocked.
    while busy := _try_locks(connection, order, min(wait, deadline - time.monotonic())):
        if time.monotonic() >= deadline:
            raise LockBusy(
                f"{busy[0]} could not be locked within {patience:g} s: a transaction is "
                "still using it. End that one, or raise --lock-timeout."
            )
        order, wait = [busy, *(each for each in order if each != busy)], wait * 2


def _try_locks(
    connection: Connection, order: list[tuple[str, str]], seconds: float
) -> tuple[str, str] | None:
    """The lock that could not be had, if any; then none is held."""
    wanted = None
    try:
        with connection.transaction():
            connection.execute(f"SET LOCAL lock_timeout = {max(1, int(seconds * 1000))}")
            for wanted in order:
                connection.execute(f"LOCK TABLE ONLY {wanted[0]} IN {wanted[1]} MODE")
            connection.execute("SET LOCAL lock_timeout = '10s'")
    except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
        return wanted
    return None
