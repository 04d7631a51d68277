"""Shutting writers out of PostgreSQL in a way that outlasts every connection, and undoing it.

Each change is one transaction, and they go one at a time.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec
import psycopg
import sqlalchemy

from qmigrate.catalog.layout import Layout
from qmigrate.catalog.model import Sequence
from qmigrate.catalog.tables import Leaf
from qmigrate.errors import AccessDenied, LockBusy, Unreachable, Unsafe, UsageError
from qmigrate.source.live import QueueTable, RunningJobs
from qmigrate.source.postgres import fence_statements as statements
from qmigrate.source.postgres.catalog_sequences import read_sequences
from qmigrate.source.postgres.connection import Connection
from qmigrate.source.postgres.fence_record import (
    FENCE_VERSION,
    SCHEMA,
    FenceRecord,
    Grant,
    read_fence,
    renamed_tables,
)
from qmigrate.source.postgres.fence_statements import Member, is_running, members_of, updaters_of
from qmigrate.source.postgres.reader import USERS_SEARCH_PATH
from qmigrate.source.postgres.select import literal, quote, relation
from qmigrate.source.postgres.table_locks import lock_tables

SILENCE_SECONDS = 8  # after which the server frees the locks of a mover that is frozen or cut off
_FENCE_LOCK = 0x716D_6967_7261_7465  # "qmigrate"
_KEYS_NAMED = 10

_GATE = """
    SELECT count(*), string_agg(oid || ' ' || xmin, ' ' ORDER BY oid) FROM pg_trigger
    WHERE tgrelid = ANY (%s::oid[]) AND starts_with(tgname, '_qmigrate_gate_') AND tgenabled = 'A'
"""
_FENCED = """
    SELECT DISTINCT tgrelid::regclass::text FROM pg_trigger JOIN pg_proc AS p ON p.oid = tgfoid
    WHERE p.pronamespace = to_regnamespace(%s)
"""


class PostgresFence:
    def __init__(
        self, connection: Connection, wrapped: sqlalchemy.Connection, migration: str, term: int
    ) -> None:
        self.connection, self._wrapped = connection, wrapped
        self._fresh = FenceRecord(FENCE_VERSION, migration, term)
        self._idle_behind: str | None = None  # the gate as it stood when no job was running
        connection.pin(synchronous_commit="on")  # a crash must not undo a fence

    def state(self) -> Literal["open", "gated", "closed"]:
        with self._alone() as record:
            return "open" if record is None else "closed" if record.closed else "gated"

    def check(self, layouts: list[Layout]) -> None:
        ((user, database, replica, creates),) = self.connection.execute(
            "SELECT current_user, current_database(), pg_is_in_recovery(),"
            " has_database_privilege(current_database(), 'CREATE')"
        )
        if replica:
            raise UsageError("The source is a read replica. A fence needs the primary's URL.")
        owners = {member.owner for member in self.members(layouts) if not member.owned}
        missing = [f"GRANT {quote(owner)} TO {quote(user)};" for owner in sorted(owners)]
        if not creates:
            missing.append(f"GRANT CREATE ON DATABASE {quote(database)} TO {quote(user)};")
        if missing:
            heading = "Only the tables' owner can fence them. Connect as that role, or run:"
            raise AccessDenied("\n  ".join([heading, *missing]))

    def running(self, queues: list[QueueTable]) -> list[RunningJobs]:
        found, gate = [], self._gate(queues)
        with self.connection.transaction():
            renamed = renamed_tables(self.connection)
            self.connection.execute(USERS_SEARCH_PATH)
            for queue in (queue for queue in queues if queue.running):
                table = queue.layout.table
                key = ", ".join(map(quote, table.key)) or "ctid"
                rows = self.connection.execute(
                    f"SELECT concat_ws('/', {key}), count(*) OVER ()"
                    f" FROM {relation(table, renamed)} AS {quote(table.name)}"
                    f" WHERE {is_running(queue)} AND ({queue.layout.collection.rows or 'true'}\n)"
                    f" LIMIT {_KEYS_NAMED}",
                    binary=True,  # and so one statement only, whatever the plan's condition holds
                ).fetchall()
                if rows:
                    found.append(RunningJobs(table.label, rows[0][1], [row[0] for row in rows]))
        self._idle_behind = None if found else gate
        return found

    def gate(self, queues: list[QueueTable], patience: float) -> None:
        queues = [queue for queue in queues if queue.running]
        names = (member.sql for member in self.members(queue.layout for queue in queues))
        with self.locked(dict.fromkeys(names, "SHARE ROW EXCLUSIVE"), patience) as record:
            if not record.closed:
                self._run(
                    [statements.ARMING, USERS_SEARCH_PATH, *statements.blocking_claims(queues)]
                )

    def close(
        self, layouts: list[Layout], queues: list[QueueTable], patience: float, *, idle: bool
    ) -> list[RunningJobs]:
        claimable = [queue.layout for queue in queues]
        # EXCLUSIVE also waits for those who hold rows by FOR UPDATE; a rename needs more.
        modes = dict.fromkeys((each.sql for each in self.members(claimable)), "ACCESS EXCLUSIVE")
        modes |= {each.sql: "EXCLUSIVE" for each in self.members(layouts) if each.sql not in modes}
        running: list[RunningJobs] = []
        with self.locked(modes, patience) as record:
            # Counting may read a whole table. Behind an untouched gate, the count is still none.
            proven = self._idle_behind is not None and self._idle_behind == self._gate(queues)
            if idle and not proven and (running := self.running(queues)):
                raise psycopg.Rollback
            if not record.closed:
                # Listed again, since a partition may have come while the locks were awaited.
                self._close(record, self.members(layouts), self.members(claimable))
        return running

    def sequences(self) -> dict[str, int]:
        found = self.read_sequences().values()
        return {each.name: each.next_value for each in found if each.next_value is not None}

    def read_sequences(self) -> dict[int, Sequence]:
        query = "SELECT oid FROM pg_class WHERE relkind = 'S' AND relpersistence <> 't'"
        with self.connection.transaction():
            return read_sequences(
                self._wrapped, [oid for (oid,) in self.connection.execute(query)], []
            )

    def lift(self, patience: float) -> None:
        """Writers come back first, since any long reader keeps the triggers from being dropped."""
        if self.state() == "open":
            return
        renamed = renamed_tables(self.connection)
        names = (quote(table.schema, name) for table, name in renamed.items())
        with self.locked(dict.fromkeys(names, "ACCESS EXCLUSIVE"), patience) as record:
            self._run([statements.DISARMING, *statements.reopening(self.connection, record)])
            self._store(self._fresh)
        try:
            with self.lifted([], patience):
                pass
        except LockBusy as error:
            raise LockBusy(
                f"SQL takes writes and claims again, but qmigrate's idle triggers remain. {error}"
            ) from None

    @contextmanager
    def lifted(self, layouts: list[Layout], patience: float) -> Iterator[None]:
        """A transaction in which the fence is gone, and these tables are ours alone."""
        names = [name for (name,) in self.connection.execute(_FENCED, [SCHEMA])]
        names += [member.sql for member in self.members(layouts)]
        with self.locked(dict.fromkeys(names, "ACCESS EXCLUSIVE"), patience) as record:
            self._run([statements.REMOVAL, *statements.reopening(self.connection, record)])
            yield

    @contextmanager
    def locked(self, modes: dict[str, str], patience: float) -> Iterator[FenceRecord]:
        """A transaction that holds these locks, with the fence's record marked as ours."""
        with self._alone() as record:
            if record and record.term > self._fresh.term:
                raise Unsafe("Another qmigrate has taken over the fence. Let it finish.")
            lock_tables(self.connection, modes, patience)
            if record is None:
                self.connection.execute(statements.FOUNDATION)
            record = msgspec.structs.replace(record or self._fresh, term=self._fresh.term)
            self._store(record)
            yield record

    def members(self, layouts: Iterable[Layout]) -> list[Member]:
        return members_of(self.connection, layouts)

    @contextmanager
    def _alone(self) -> Iterator[FenceRecord | None]:
        """A transaction that begins once any other change has ended, even a dead mover's."""
        with _ended_by_silence(), self.connection.transaction():
            self.connection.execute(
                f"SET LOCAL idle_in_transaction_session_timeout = '{SILENCE_SECONDS}s';"
                f" SELECT pg_advisory_xact_lock({_FENCE_LOCK})"
            )
            record = read_fence(self.connection)
            if record and record.migration != self._fresh.migration:
                raise Unsafe(
                    "The source is fenced for a move to another MongoDB database, which may own "
                    "the jobs. Check the target's URL, or run `qmigrate rollback` with that "
                    "database."
                )
            yield record

    def _close(
        self, record: FenceRecord, everything: list[Member], claimable: list[Member]
    ) -> None:
        steps = [statements.ARMING]
        steps += (step for member in everything for step in statements.blocking_writes(member))
        grants: list[Grant] = []
        for member in claimable:
            updaters = updaters_of(self.connection, member)
            steps += statements.blocking_row_locks(member, updaters)
            grants += updaters
        self._run(steps)
        renames = tuple((Leaf(each.schema, each.name), each.fenced_name) for each in claimable)
        self._store(
            msgspec.structs.replace(record, closed=True, renames=renames, grants=tuple(grants))
        )

    def _gate(self, queues: list[QueueTable]) -> str | None:
        """The versions of its triggers; None unless they stop every claim on every partition."""
        queues = [queue for queue in queues if queue.running]
        oids = [member.oid for member in self.members(queue.layout for queue in queues)]
        ((count, versions),) = self.connection.execute(_GATE, [oids])
        # A running row could enter a filter without being claimed.
        filtered = any(queue.layout.collection.rows for queue in queues)
        return str(versions) if count == 2 * len(oids) and not filtered else None

    def _store(self, record: FenceRecord) -> None:
        text = msgspec.json.encode(record).decode()
        self.connection.execute(f"COMMENT ON SCHEMA {SCHEMA} IS {literal(text)}")

    def _run(self, steps: Iterable[str]) -> None:
        self.connection.execute("; ".join(steps))


@contextmanager
def _ended_by_silence() -> Iterator[None]:
    try:
        yield
    except psycopg.errors.IdleInTransactionSessionTimeout:
        raise Unreachable(
            "This command stood still while it held PostgreSQL's locks, so the server freed them. "
            "Run it again."
        ) from None
