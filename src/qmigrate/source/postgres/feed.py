"""The publication and the slot that a migration follows."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import psycopg
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed
from xxhash import xxh3_128_hexdigest

from qmigrate.catalog.layout import Layout
from qmigrate.errors import AccessDenied, UsageError
from qmigrate.plan.model import Selection
from qmigrate.source.interface import Snapshot
from qmigrate.source.postgres.connection import Connection, connect
from qmigrate.source.postgres.coverage import LeafState, leaf_states, uncovered
from qmigrate.source.postgres.pgoutput import Followed
from qmigrate.source.postgres.select import quote
from qmigrate.source.postgres.snapshot import take_snapshot
from qmigrate.source.postgres.stream import PostgresStream, release_slot

_READINESS = """
    SELECT current_user, current_database(), pg_is_in_recovery(), current_setting('wal_level'),
           current_setting('max_replication_slots')::int,
           (SELECT count(*) FROM pg_replication_slots WHERE slot_name <> %s),
           current_setting('max_wal_senders')::int,
           rolsuper OR rolreplication
               OR EXISTS (SELECT FROM pg_roles WHERE rolname = 'rds_replication'
                   AND pg_has_role(oid, 'USAGE')),
           has_database_privilege(current_database(), 'CREATE')
    FROM pg_roles WHERE rolname = current_user
"""


class PostgresFeed:
    def __init__(self, conninfo: str, migration: str, say: Callable[[str], None]) -> None:
        self._conninfo = conninfo
        self._name = f"qmigrate_{int(migration, 16):x}"  # of both the publication and the slot
        self._say = say

    def check(self, layouts: list[Layout]) -> None:
        with self._connection() as connection:
            (row,) = connection.execute(_READINESS, [self._name])
            covered = _covered(connection, layouts)
        user, database, replica, level, slots, used, senders, replicates, creates = row
        if replica:
            raise UsageError("The source is a read replica. Following needs the primary's URL.")
        settings = {
            "wal_level = logical": level != "logical",
            f"max_replication_slots = {used + 4}": used >= slots,
            "max_wal_senders = 10": not senders,
        }
        missing = [
            f"ALTER SYSTEM SET {text};  -- then restart"
            for text, lacks in settings.items()
            if lacks
        ]
        error = UsageError if missing else AccessDenied
        if not replicates:
            missing.append(f"ALTER ROLE {quote(user)} REPLICATION;")
        if not creates:
            missing.append(f"GRANT CREATE ON DATABASE {quote(database)} TO {quote(user)};")
        missing += dict.fromkeys(
            f"GRANT {quote(state.owner)} TO {quote(user)};  -- only a table's owner may publish it"
            for state in covered
            if not state.owned
        )
        if missing:
            raise error("\n  ".join(["Following needs this on the source first:", *missing]))

    def uncovered(self, layouts: list[Layout]) -> dict[str, str]:
        with self._connection() as connection:
            return uncovered(connection, leaf_states(connection, layouts))

    def shape(self, layouts: list[Layout]) -> str:
        with self._connection() as connection:
            states = leaf_states(connection, layouts)
            unfollowed = sorted(uncovered(connection, states))
        leaves = [(state.oid, self._name in state.publications) for state in states]
        tables = [
            (
                table.label,
                table.key,
                table.leaves,
                [(c.name, c.type, c.generated) for c in table.columns],
            )
            for table in (layout.table for layout in layouts)
        ]
        return xxh3_128_hexdigest(repr((tables, leaves, unfollowed)).encode())

    def is_intact(self) -> bool:
        with self._connection() as connection:
            slot = "SELECT FROM pg_replication_slots WHERE slot_name = %s AND wal_status <> 'lost'"
            return bool(connection.execute(slot, [self._name]).rowcount)

    @contextmanager
    def create(self, layouts: list[Layout], selection: Selection) -> Iterator[Snapshot]:
        self.drop()
        with self._connection() as connection:
            # Leaves by name: a list, a filter or FOR ALL TABLES can make the application's
            # updates fail. The publication must also be older than the slot.
            leaves = [quote(s.leaf.schema, s.leaf.name) for s in _covered(connection, layouts)]
            tables = f"FOR TABLE ONLY {', ONLY '.join(leaves)}" if leaves else ""
            connection.execute(
                f"CREATE PUBLICATION {self._name} {tables} WITH (publish = 'insert, update, "
                f"delete')"
            )
        with closing(connect(self._conninfo, replication="database")) as sender:
            sender.execute("SET lock_timeout = 0")
            explain = threading.Timer(2, self._explain_wait, [sender.info.backend_pid])
            explain.start()
            try:
                ((_, _, exported, _),) = sender.execute(
                    f"CREATE_REPLICATION_SLOT {self._name} LOGICAL pgoutput EXPORT_SNAPSHOT"
                )
            finally:
                explain.cancel()
            with take_snapshot(self._conninfo, selection, exported) as snapshot:
                sender.close()
                yield snapshot

    @contextmanager
    def stream(self, layouts: list[Layout]) -> Iterator[PostgresStream]:
        with self._connection() as connection:
            followed = {
                state.oid: _followed(state, layouts) for state in _covered(connection, layouts)
            }
            with closing(connect(self._conninfo, replication="database")) as sender:
                yield PostgresStream(connection, sender, self._name, followed)

    def drop(self) -> None:
        with self._connection() as connection:
            release_slot(connection, self._name)
            Retrying(
                retry=retry_if_exception_type(psycopg.errors.ObjectInUse),
                stop=stop_after_delay(10),
                wait=wait_fixed(0.02),
                reraise=True,
            )(
                connection.execute,
                "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE "
                "slot_name = %s",
                [self._name],
            )
            connection.execute(f"DROP PUBLICATION IF EXISTS {self._name}")

    def _connection(self) -> closing[Connection]:
        return closing(connect(self._conninfo))

    def _explain_wait(self, process: int) -> None:
        with self._connection() as connection:
            ((holders,),) = connection.execute("SELECT pg_blocking_pids(%s)", [process])
        listed = ", ".join(map(str, holders)) or "unknown"
        self._say(
            f"Waiting for open transactions to end, to create the slot. Their process: {listed}"
        )


def _covered(connection: Connection, layouts: list[Layout]) -> list[LeafState]:
    states = leaf_states(connection, layouts)
    left_out = uncovered(connection, states)
    return [state for state in states if state.layout.name not in left_out]


def _followed(state: LeafState, layouts: list[Layout]) -> Followed:
    own = state.layout
    watched: set[str] = set()
    for slot in (slot for layout in layouts for slot in layout.slots):
        for depth, hop in enumerate(slot.hops, 1):
            if hop.parent.label == own.table.label:
                onward = slot.hops[depth].columns if depth < len(slot.hops) else [slot.column.name]
                watched.update(hop.parent_columns, onward)
    partition = (state.leaf.name,) if own.collection.key_per_partition else ()
    return Followed(own.name, own.table.key, partition, tuple(watched))
