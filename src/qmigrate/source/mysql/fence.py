"""Shutting writers out of MySQL in a way that outlasts every connection, and undoing it.

No trigger sees TRUNCATE or SELECT ... FOR UPDATE, and no REVOKE binds root. So the tables are
renamed, and views that cannot be written take their names. DDL is not transactional here, but each
statement is atomic: the record says what is meant, the catalog says what has happened, and each
step does whatever is left.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Literal

import pymysql
from msgspec.structs import replace
from pymysql.constants import ER

from qmigrate.catalog.layout import Layout
from qmigrate.errors import AccessDenied, LockBusy, Unsafe, UsageError
from qmigrate.source.conditions import to_condition
from qmigrate.source.live import QueueTable, RunningJobs
from qmigrate.source.mysql.catalog import read_positions
from qmigrate.source.mysql.connection import A_YEAR, Connection, code_of, literal, quote
from qmigrate.source.mysql.fence_record import (
    FENCE_VERSION,
    RECORD,
    FenceRecord,
    identity_of,
    names_of,
    read_fence,
    renamed_tables,
    write_fence,
)
from qmigrate.source.mysql.privileges import require

_PRIVILEGES = ("SELECT", "INSERT", "CREATE", "DROP", "ALTER", "CREATE VIEW", "TRIGGER")
_FENCE_LOCK = "CONCAT('qmigrate ', LEFT(SHA2(DATABASE(), 256), 40))"  # one change at a time
_GATE = "_qmigrate_gate"
_GATES = f"""
    SELECT TRIGGER_NAME, EVENT_OBJECT_TABLE FROM information_schema.TRIGGERS
    WHERE TRIGGER_SCHEMA = DATABASE() AND LOCATE('{_GATE}', TRIGGER_NAME) = 1
"""
_REFUSE = (
    "SIGNAL SQLSTATE '55000' SET MESSAGE_TEXT ="
    " 'qmigrate: no new jobs start here during the move to MongoDB'"
)
_TRIGGER_NEEDS_SUPER = 1419
_LONGEST_SILENCE = 20  # seconds, after which the server frees a stalled mover's lock
_KEYS_NAMED = 10


class MySqlFence:
    def __init__(self, connection: Connection, migration: str, term: int) -> None:
        self._connection, self._migration, self._term = connection, migration, term
        self._patience = self._deadline = 0.0

    def state(self) -> Literal["open", "gated", "closed"]:
        record = self._record()
        if record is None:
            return "open"
        return "closed" if record.renames and self._renamed() == record.renames else "gated"

    def check(self, layouts: list[Layout]) -> None:
        if self._connection.value("SELECT @@read_only"):
            raise UsageError("The source is read-only, as a replica is. A fence needs the primary.")
        require(self._connection, "The fence renames tables and adds views.", *_PRIVILEGES)

    def running(self, queues: list[QueueTable]) -> list[RunningJobs]:
        found, renamed = [], self._renamed()
        for queue in (queue for queue in queues if queue.running):
            table = queue.layout.table
            key = [
                f"HEX({quote(name)})" if table.column(name).type.kind == "bytes" else quote(name)
                for name in table.key
            ]
            rows = self._connection.rows(
                f"SELECT CONCAT_WS('/', {', '.join(key) or literal('none')}), COUNT(*) OVER ()"
                f" FROM {quote(renamed.get(table.name, table.name))} AS {quote(table.name)}"
                f" WHERE {_is_running(queue)} AND ({queue.layout.collection.rows or 'true'}\n)"
                f" LIMIT {_KEYS_NAMED}"
            )
            if rows:
                found.append(RunningJobs(table.label, rows[0][1], [row[0] for row in rows]))
        return found

    def gate(self, queues: list[QueueTable], patience: float) -> None:
        with self._changing(patience):
            present, renamed = dict(self._connection.rows(_GATES)), self._renamed()
            for number, queue in enumerate(queue for queue in queues if queue.running):
                old, new = _is_running(queue, "OLD."), _is_running(queue, "NEW.")
                table = queue.layout.table.name
                for event, condition in (("update", f"{new} AND NOT {old}"), ("insert", new)):
                    name = f"{_GATE}_{number}_{event}"
                    if name not in present and table not in renamed:
                        self._add_gate(name, event, table, condition)

    def close(
        self, layouts: list[Layout], queues: list[QueueTable], patience: float, *, idle: bool
    ) -> list[RunningJobs]:
        with self._changing(patience) as record:
            renames = dict(record.renames)
            for name in (layout.table.name for layout in layouts):
                # Short, because the names of its constraints will grow by as much.
                renames.setdefault(name, f"_qmigrate_{len(renames)}_{name[:20]}")
            write_fence(self._connection, replace(record, renames=renames))
            # Each queue alone, and first: a worker that holds its job's row may still need the
            # other tables, and would lose its work to a deadlock.
            claimable = dict.fromkeys(queue.layout.table.name for queue in queues)
            for names in (*([name] for name in claimable), renames):
                done = self._renamed()
                self._rename({name: renames[name] for name in names if name not in done})
            if idle and (running := self.running(queues)):
                self._reopen()
                return running
            views = names_of(self._connection, "VIEW")
            for name in (name for name in renames if name not in views):
                self._add_stand_in(name, None if name in claimable else renames[name])
        return []

    def sequences(self) -> dict[str, int]:
        former = {fenced: name for name, fenced in self._renamed().items()}
        return read_positions(self._connection, former)

    def lift(self, patience: float) -> None:
        if self._record():
            with self._changing(patience):
                for name, table in self._connection.rows(_GATES):
                    self._alter(table, f"DROP TRIGGER {quote(name)}")
                self._reopen()
                self._alter(RECORD, f"DROP VIEW {RECORD}")

    def _reopen(self) -> None:
        renamed = self._renamed()
        if views := sorted(names_of(self._connection, "VIEW") & renamed.keys()):
            self._alter(", ".join(views), f"DROP VIEW {', '.join(map(quote, views))}")
        self._rename({fenced: name for name, fenced in renamed.items()})

    def _add_gate(self, name: str, event: str, table: str, condition: str) -> None:
        """An error, not a skipped row: a worker that selects and then updates would run the job."""
        try:
            self._alter(
                table,
                f"CREATE TRIGGER {name} AFTER {event} ON {quote(table)} FOR EACH ROW"
                f" IF {condition} THEN {_REFUSE}; END IF",
            )
        except pymysql.MySQLError as error:
            if code_of(error) != _TRIGGER_NEEDS_SUPER:
                raise
            raise AccessDenied(
                "Blocking new claims takes a trigger, which with a binary log needs SUPER. Use "
                "such a user, or SET GLOBAL log_bin_trust_function_creators = ON, or stop the "
                "workers and choose --running requeue."
            ) from None

    def _add_stand_in(self, name: str, shows: str | None) -> None:
        """It also keeps a CREATE TABLE IF NOT EXISTS at boot from starting an empty queue."""
        query = "SELECT 1 AS moved_to_mongodb FROM DUAL WHERE false"
        if shows:
            query = f"SELECT * FROM {quote(shows)}"
        self._alter(name, f"CREATE ALGORITHM = TEMPTABLE VIEW {quote(name)} AS {query}")

    def _rename(self, names: Mapping[str, str]) -> None:
        """Waits for every transaction that has touched one of them."""
        if names:
            pairs = ", ".join(f"{quote(old)} TO {quote(new)}" for old, new in names.items())
            self._alter(" or ".join(list(names)[:_KEYS_NAMED]), f"RENAME TABLE {pairs}")

    def _alter(self, subject: str, statement: str) -> None:
        """Everyone queues behind waiting DDL, so it waits a second at a time, MySQL's least."""
        while True:
            try:
                self._connection.rows(statement)
                return
            except pymysql.MySQLError as error:
                if code_of(error) == ER.TABLE_EXISTS_ERROR:
                    raise Unsafe(
                        f"{error.args[1]}: something created it while the real one was fenced. "
                        "Save its rows, drop it, and run the command again."
                    ) from None
                if code_of(error) not in (ER.LOCK_WAIT_TIMEOUT, ER.LOCK_DEADLOCK):
                    raise
            if time.monotonic() >= self._deadline:
                raise LockBusy(
                    f"{subject} could not be locked within {self._patience:g} s: a transaction is "
                    "still using it. End that one, or raise --lock-timeout."
                )
            time.sleep(0.1)

    @contextmanager
    def _changing(self, patience: float) -> Iterator[FenceRecord]:
        """With the record marked as ours. A killed mover's lock lasts until its DDL has ended."""
        connection = self._connection
        if not connection.value(f"SELECT GET_LOCK({_FENCE_LOCK}, {_LONGEST_SILENCE + 5})"):
            raise LockBusy("Another qmigrate is changing the fence. Let it finish.")
        try:
            connection.rows(f"SET lock_wait_timeout = 1, wait_timeout = {_LONGEST_SILENCE}")
            self._patience, self._deadline = patience, time.monotonic() + patience
            stored = self._record()
            if stored and stored.term > self._term:
                raise Unsafe("Another qmigrate has taken over the fence. Let it finish.")
            fresh = FenceRecord(FENCE_VERSION, self._migration, 0, identity_of(connection))
            record = replace(stored or fresh, term=self._term)
            if record != stored:
                write_fence(connection, record)
            yield record
        finally:
            with suppress(pymysql.MySQLError):  # a lost connection has let go already
                connection.rows(f"SET lock_wait_timeout = 10, wait_timeout = {A_YEAR}")
                connection.rows(f"DO RELEASE_LOCK({_FENCE_LOCK})")

    def _record(self) -> FenceRecord | None:
        record = read_fence(self._connection)
        if record and record.migration != self._migration:
            raise Unsafe(
                "The source is fenced for a move to another MongoDB database, which may own the "
                "jobs. Check the target's URL, or run `qmigrate rollback` with that database."
            )
        return record

    def _renamed(self) -> dict[str, str]:
        return renamed_tables(self._connection, read_fence(self._connection))


def _is_running(queue: QueueTable, row: str = "") -> str:
    return to_condition(queue.running, queue.layout, lambda name: row + quote(name), literal)
