"""Reading a slot over the replication protocol, which holds no transaction in memory."""

import secrets
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import psycopg

from qmigrate.errors import LockBusy
from qmigrate.source.live import Changes
from qmigrate.source.postgres.connection import Connection
from qmigrate.source.postgres.fence_record import renamed_tables
from qmigrate.source.postgres.pgoutput import Decoder, Followed
from qmigrate.source.postgres.reader import USERS_SEARCH_PATH, PostgresReader
from qmigrate.source.postgres.wire import flush, next_result, receive, send

_KEYS_AT_ONCE = 5_000
_DATA, _KEEPALIVE = b"wk"
_DATA_HEADER = 25
_UNSEEN_SECONDS = 10

# By oid and without names, so that a fence's renaming leaves it alone.
_FINGERPRINT = """
    WITH tables AS (
        SELECT c.oid, c.relpersistence, c.relreplident FROM pg_class AS c
        WHERE c.oid >= 16384 AND c.relkind IN ('r', 'p', 'f', 'c') AND c.relpersistence <> 't')
    SELECT sum(hashtextextended(line, 0))::text FROM (
        SELECT t::text FROM tables AS t
        UNION ALL SELECT (attrelid, attname, atttypid, atttypmod, attgenerated, attnum)::text
                  FROM pg_attribute WHERE attrelid IN (SELECT oid FROM tables) AND attnum > 0
        UNION ALL SELECT (indexrelid, indisprimary, indisreplident)::text FROM pg_index
                  WHERE indrelid IN (SELECT oid FROM tables) AND (indisprimary OR indisreplident)
        UNION ALL SELECT (inhrelid, inhparent)::text FROM pg_inherits
        UNION ALL SELECT (oid, enumlabel)::text FROM pg_enum
        UNION ALL SELECT (prpubid, prrelid)::text FROM pg_publication_rel
    ) AS lines (line)
"""


def release_slot(connection: Connection, name: str) -> None:
    """End the sender of a follower that died or lost its lease, if it still holds our slot."""
    connection.execute(
        "SELECT pg_terminate_backend(active_pid, 2000) FROM pg_replication_slots"
        " WHERE slot_name = %s AND active",
        [name],
    )


class PostgresStream:
    def __init__(
        self,
        connection: Connection,
        sender: Connection,
        name: str,
        followed: Mapping[int, Followed],
    ) -> None:
        self._connection, self._sender, self._name = connection, sender, name
        self._followed = followed
        self._decoder = Decoder(followed)
        self._confirmed = 0
        # A marker must be flushed to be sent, and need wait for no standby.
        connection.pin(synchronous_commit="local")
        release_slot(connection, name)
        # Nothing is read while a truncated table is copied again, however long that takes.
        sender.execute("SET wal_sender_timeout = 0")
        if sender.info.parameter_status("server_encoding") == "SQL_ASCII":
            sender.execute("SET client_encoding = SQL_ASCII")
        sender.pgconn.send_query(
            f"START_REPLICATION SLOT {name} LOGICAL 0/0"
            f" (proto_version '1', publication_names '{name}', messages 'true')".encode()
        )
        flush(self._sender)
        next_result(self._sender)

    def drain(self) -> Iterator[Changes]:
        # Silence proves nothing: a commit may not be flushed yet. A marker comes after them all.
        marker, decoder = secrets.token_hex(8), self._decoder
        self._connection.execute(
            "SELECT pg_logical_emit_message(true, 'qmigrate', %s::text)", [marker]
        )
        while decoder.marker != marker.encode():
            size, message = self._sender.pgconn.get_copy_data(1)
            if size == 0:
                receive(self._sender)
            elif size < 0:
                next_result(self._sender)
                raise psycopg.OperationalError("it ended the change feed")
            elif message[0] == _DATA:
                decoder.feed(bytes(message[_DATA_HEADER:]))
                if decoder.size >= _KEYS_AT_ONCE:
                    yield decoder.take()
            elif message[0] == _KEEPALIVE and message[-1]:
                self._report()
        yield decoder.take()

    @contextmanager
    def reader_for(self, changes: Changes) -> Iterator[PostgresReader]:
        # A commit is decoded before it is visible, for as long as it waits for a standby.
        deadline = time.monotonic() + _UNSEEN_SECONDS
        while not self._begin_seeing(changes.transactions):
            self._connection.execute("ROLLBACK")
            if time.monotonic() > deadline:
                raise LockBusy(
                    "A commit in PostgreSQL is waiting for a synchronous standby. Bring that "
                    "back, and run the command again."
                )
            time.sleep(0.005)
        renamed = renamed_tables(self._connection)
        self._connection.execute(USERS_SEARCH_PATH)
        yield PostgresReader(self._connection, renamed)
        self._connection.execute("COMMIT")

    def confirm(self, changes: Changes) -> None:
        self._confirmed = changes.position
        self._report()

    def fingerprint(self) -> str:
        ((fingerprint,),) = self._connection.execute(_FINGERPRINT)
        return str(fingerprint)

    def storage(self) -> dict[str, str]:
        files: dict[str, str] = {}
        query = "SELECT oid, relfilenode FROM pg_class WHERE oid = ANY (%s::oid[]) ORDER BY oid"
        for oid, file in self._connection.execute(query, [list(self._followed)]):
            name = self._followed[oid].collection
            files[name] = f"{files.get(name, '')} {file}".lstrip()
        return files

    def retained_bytes(self) -> int:
        ((retained,),) = self._connection.execute(
            "SELECT coalesce(max(pg_current_wal_lsn() - restart_lsn), 0) FROM pg_replication_slots"
            " WHERE slot_name = %s",
            [self._name],
        )
        return int(retained)

    def _begin_seeing(self, transactions: set[int]) -> bool:
        self._connection.begin_snapshot()
        ((snapshot,),) = self._connection.execute("SELECT pg_current_snapshot()::text")
        _, first_unseen, running = snapshot.split(":")
        # The feed's ids are the low 32 bits of the snapshot's, and wrap around.
        unseen = {int(each) % 2**32 for each in running.split(",") if each}
        horizon = int(first_unseen)
        return all(
            each not in unseen and (each - horizon) % 2**32 >= 2**31 for each in transactions
        )

    def _report(self) -> None:
        send(self._sender, struct.pack(">cQQQq?", b"r", *[self._confirmed] * 3, 0, False))
