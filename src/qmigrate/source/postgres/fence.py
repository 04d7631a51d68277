"""Shutting writers out of PostgreSQL in a way that outlasts every connection, and undoing it.

A lock only drains: the insert that waits behind it commits when it ends. A trigger lasts, and
stops superusers too, but not SELECT ... FOR UPDATE SKIP LOCKED. So a queue's table also loses
its UPDATE privileges, which stops that through views, and its name, which stops superusers.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import msgspec
import psycopg
import sqlalchemy

from qmigrate.catalog.layout import Layout
from qmigrate.catalog.model import Sequence
from qmigrate.catalog.tables import Leaf
from qmigrate.errors import AccessDenied, LockBusy, Unsafe, UsageError
from qmigrate.source.conditions import to_condition
from qmigrate.source.live import QueueTable, RunningJobs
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
from qmigrate.source.postgres.reader import USERS_SEARCH_PATH
from qmigrate.source.postgres.select import literal, present_name, quote, relation

_FENCE_LOCK = 0x716D_6967_7261_7465  # "qmigrate": one change to the fence at a time
_FIRST_WAIT = 0.1
_KEYS_NAMED = 10

_REFUSE = f"""
    CREATE SCHEMA {SCHEMA};
    CREATE FUNCTION {SCHEMA}.refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        RAISE EXCEPTION 'qmigrate: %', TG_ARGV[0] USING ERRCODE =
            'object_not_in_prerequisite_state';
    END $$
"""
# A statement trigger fires only on the table that is named, so each partition needs its own.
_FAMILY = """
    SELECT c.oid, n.nspname::text, c.relname::text, pg_has_role(c.relowner, 'USAGE'),
           pg_get_userbyid(c.relowner)::text
    FROM unnest(%s::regclass[]) AS root (oid)
    LEFT JOIN LATERAL pg_partition_tree(root.oid) AS tree ON true
    JOIN pg_class AS c ON c.oid = coalesce(tree.relid, root.oid)
    JOIN pg_namespace AS n ON n.oid = c.relnamespace
"""
_UPDATERS = """
    SELECT acl.name, CASE WHEN grantee <> 0 THEN pg_get_userbyid(grantee)::text END, is_grantable
    FROM (SELECT NULL, coalesce(relacl, acldefault('r', relowner)) FROM pg_class WHERE oid = %(oid)s
          UNION ALL SELECT attname::text, attacl FROM pg_attribute
                    WHERE attrelid = %(oid)s AND NOT attisdropped) AS acl (name, items),
         aclexplode(acl.items)
    WHERE privilege_type = 'UPDATE'
"""


@dataclass(frozen=True)
class Member:
    """A table, or one of its partitions at any depth."""

    oid: int
    schema: str
    name: str
    owned: bool
    owner: str

    @property
    def sql(self) -> str:
        return quote(self.schema, self.name)


class PostgresFence:
    def __init__(
        self, connection: Connection, wrapped: sqlalchemy.Connection, migration: str, term: int
    ) -> None:
        self.connection, self._wrapped = connection, wrapped
        self._fresh = FenceRecord(FENCE_VERSION, migration, term)
        connection.execute("SET synchronous_commit = on")  # a crash must not undo a fence

    def state(self) -> Literal["open", "gated", "closed"]:
        record = self.record()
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
        found = []
        with self.connection.transaction():
            renamed = renamed_tables(self.connection)
            self.connection.execute(USERS_SEARCH_PATH)
            for queue in (queue for queue in queues if queue.running):
                table = queue.layout.table
                key = ", ".join(map(quote, table.key)) or "ctid"
                rows = self.connection.execute(
                    f"SELECT concat_ws('/', {key}), count(*) OVER ()"
                    f" FROM {relation(table, renamed)} AS {quote(table.name)}"
                    f" WHERE {_is_running(queue)} AND ({queue.layout.collection.rows or 'true'}\n)"
                    f" LIMIT {_KEYS_NAMED}",
                    binary=True,  # and so one statement only, whatever the plan's condition holds
                ).fetchall()
                if rows:
                    found.append(RunningJobs(table.label, rows[0][1], [row[0] for row in rows]))
        return found

    def gate(self, queues: list[QueueTable], patience: float) -> None:
        queues = [queue for queue in queues if queue.running]
        members = self.members(queue.layout for queue in queues)
        with self.locked(
            dict.fromkeys((m.sql for m in members), "SHARE ROW EXCLUSIVE"), patience
        ) as record:
            if record.closed:
                return
            self.connection.execute(USERS_SEARCH_PATH)
            for number, queue in enumerate(queues):
                table = quote(queue.layout.table.schema, queue.layout.table.name)
                old, new = _is_running(queue, "OLD."), _is_running(queue, "NEW.")
                # An error, not a skipped row: a worker that selects and then updates would
                # otherwise run the job. A move between partitions fires as an insert.
                for event, condition in (("UPDATE", f"{new} AND NOT {old}"), ("INSERT", new)):
                    self.connection.execute(
                        f"CREATE OR REPLACE TRIGGER _qmigrate_gate_{number}_{event} AFTER {event}"
                        f" ON {table} FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION"
                        f" {SCHEMA}.refuse('no new jobs start here during the move to MongoDB')"
                    )

    def close(
        self, layouts: list[Layout], queues: list[QueueTable], patience: float, *, idle: bool
    ) -> list[RunningJobs]:
        everything, claimable = self.members(layouts), self.members(q.layout for q in queues)
        # EXCLUSIVE also waits for those who hold rows by FOR UPDATE; a rename needs more.
        modes = dict.fromkeys((member.sql for member in claimable), "ACCESS EXCLUSIVE")
        modes |= {member.sql: "EXCLUSIVE" for member in everything if member.sql not in modes}
        running: list[RunningJobs] = []
        with self.locked(modes, patience) as record:
            if idle and (running := self.running(queues)):
                raise psycopg.Rollback
            if not record.closed:
                self._close(record, everything, claimable)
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
        if self.record():
            with self.lifted([], patience):
                pass

    @contextmanager
    def lifted(self, layouts: list[Layout], patience: float) -> Iterator[None]:
        """A transaction in which the fence is gone, and these tables are ours alone."""
        fenced = self.connection.execute(
            "SELECT DISTINCT tgrelid::regclass::text FROM pg_trigger JOIN pg_proc AS p ON p.oid "
            "= tgfoid"
            " WHERE p.pronamespace = to_regnamespace(%s)",
            [SCHEMA],
        )
        names = [name for (name,) in fenced] + [member.sql for member in self.members(layouts)]
        with self.locked(dict.fromkeys(names, "ACCESS EXCLUSIVE"), patience) as record:
            steps = [f"DROP SCHEMA {SCHEMA} CASCADE"]
            steps += [
                f"ALTER TABLE {quote(table.schema, name)} RENAME TO {quote(table.name)}"
                for table, name in record.renames
            ]
            roles = {role for (role,) in self.connection.execute("SELECT rolname FROM pg_roles")}
            steps += [_granting(each) for each in record.grants if each.role in {None, *roles}]
            self.connection.execute("; ".join(steps))
            yield

    @contextmanager
    def locked(self, modes: dict[str, str], patience: float) -> Iterator[FenceRecord]:
        """A transaction that holds these locks, with the fence's record marked as ours."""
        deadline, wait = time.monotonic() + patience, _FIRST_WAIT
        with self.connection.transaction():
            self.connection.execute("SELECT pg_advisory_xact_lock(%s)", [_FENCE_LOCK])
            record = self.record()
            if record and record.term > self._fresh.term:
                raise Unsafe("Another qmigrate has taken over the fence. Let it finish.")
            order = list(modes.items())
            # Writers queue behind a waiting lock, and one may hold what we want next. Giving up
            # early and starting with the table that was busy keeps them moving, and undeadlocked.
            while busy := self._try_locks(order, min(wait, deadline - time.monotonic())):
                if time.monotonic() >= deadline:
                    raise LockBusy(
                        f"{busy[0]} could not be locked within {patience:g} s: a transaction is "
                        "still using it. End that one, or raise --lock-timeout."
                    )
                order, wait = [busy, *(each for each in order if each != busy)], wait * 2
            if record is None:
                self.connection.execute(_REFUSE)
            record = msgspec.structs.replace(record or self._fresh, term=self._fresh.term)
            self._store(record)
            yield record

    def record(self) -> FenceRecord | None:
        record = read_fence(self.connection)
        if record and record.migration != self._fresh.migration:
            raise Unsafe(
                "The source is fenced for a move to another MongoDB database, which may own the "
                "jobs. Check the target's URL, or run `qmigrate rollback` with that database."
            )
        return record

    def members(self, layouts: Iterable[Layout]) -> list[Member]:
        renamed = renamed_tables(self.connection)
        roots = {
            present_name(Leaf(each.table.schema, each.table.name), renamed) for each in layouts
        }
        return [Member(*row) for row in self.connection.execute(_FAMILY, [sorted(roots)])]

    def _try_locks(self, order: list[tuple[str, str]], seconds: float) -> tuple[str, str] | None:
        """The lock that could not be had, if any; then none is held."""
        wanted = None
        try:
            with self.connection.transaction():
                self.connection.execute(f"SET LOCAL lock_timeout = {max(1, int(seconds * 1000))}")
                for wanted in order:
                    self.connection.execute(f"LOCK TABLE ONLY {wanted[0]} IN {wanted[1]} MODE")
                self.connection.execute("SET LOCAL lock_timeout = '10s'")
        except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
            return wanted
        return None

    def _close(
        self, record: FenceRecord, everything: list[Member], claimable: list[Member]
    ) -> None:
        steps, renames, grants = [], [], []
        for member in everything:
            steps += [
                f"CREATE TRIGGER _qmigrate_fence BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE"
                f" ON {member.sql} FOR EACH STATEMENT"
                f" EXECUTE FUNCTION {SCHEMA}.refuse('this table has moved to MongoDB')",
                # Or session_replication_role = replica would pass it.
                f"ALTER TABLE ONLY {member.sql} ENABLE ALWAYS TRIGGER _qmigrate_fence",
            ]
        for member in claimable:
            table = Leaf(member.schema, member.name)
            held = [
                Grant(table, *row)
                for row in self.connection.execute(_UPDATERS, {"oid": member.oid})
            ]
            if roles := {_role(grant) for grant in held}:
                steps.append(f"REVOKE UPDATE ON {member.sql} FROM {', '.join(roles)} CASCADE")
            name = f"{member.name.encode()[:40].decode(errors='ignore')}_fenced_{member.oid}"
            steps.append(f"ALTER TABLE {member.sql} RENAME TO {quote(name)}")
            renames.append((table, name))
            grants += held
        self.connection.execute("; ".join(steps))
        self._store(
            msgspec.structs.replace(
                record, closed=True, renames=tuple(renames), grants=tuple(grants)
            )
        )

    def _store(self, record: FenceRecord) -> None:
        text = msgspec.json.encode(record).decode()
        self.connection.execute(f"COMMENT ON SCHEMA {SCHEMA} IS {literal(text)}")


def _is_running(queue: QueueTable, row: str = "") -> str:
    return to_condition(queue.running, queue.layout, lambda name: row + quote(name), literal)


def _role(grant: Grant) -> str:
    return "PUBLIC" if grant.role is None else quote(grant.role)


def _granting(grant: Grant) -> str:
    column = f" ({quote(grant.column)})" if grant.column else ""
    option = " WITH GRANT OPTION" if grant.grantable else ""
    table = quote(grant.table.schema, grant.table.name)
    return f"GRANT UPDATE{column} ON {table} TO {_role(grant)}{option}"
