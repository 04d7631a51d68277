"""What a fence is made of.

A lock only drains: the insert that waits behind it commits when it ends. A trigger lasts, and
stops superusers too, but not SELECT ... FOR UPDATE SKIP LOCKED. So a queue's table also loses
its UPDATE privileges, which stops that through views, and its name, which stops superusers.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from qmigrate.catalog.layout import Layout
from qmigrate.catalog.tables import Leaf
from qmigrate.source.conditions import to_condition
from qmigrate.source.live import QueueTable
from qmigrate.source.postgres.connection import Connection
from qmigrate.source.postgres.fence_record import SCHEMA, FenceRecord, Grant, renamed_tables
from qmigrate.source.postgres.select import literal, present_name, quote

FOUNDATION = f"CREATE SCHEMA {SCHEMA}"
REMOVAL = f"DROP SCHEMA {SCHEMA} CASCADE"
# Every trigger calls this function. Replacing it locks no table, as dropping a trigger does.
_FUNCTION = f"CREATE OR REPLACE FUNCTION {SCHEMA}.refuse() RETURNS trigger LANGUAGE plpgsql AS"
ARMING = f"""{_FUNCTION} $$ BEGIN
    RAISE EXCEPTION 'qmigrate: %', TG_ARGV[0] USING ERRCODE = 'object_not_in_prerequisite_state';
END $$"""
DISARMING = f"{_FUNCTION} $$ BEGIN RETURN NULL; END $$"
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

    @property
    def fenced_name(self) -> str:
        return f"{self.name.encode()[:40].decode(errors='ignore')}_fenced_{self.oid}"


def members_of(connection: Connection, layouts: Iterable[Layout]) -> list[Member]:
    renamed = renamed_tables(connection)
    roots = {present_name(Leaf(each.table.schema, each.table.name), renamed) for each in layouts}
    return [Member(*row) for row in connection.execute(_FAMILY, [sorted(roots)])]


def updaters_of(connection: Connection, member: Member) -> list[Grant]:
    table = Leaf(member.schema, member.name)
    return [Grant(table, *row) for row in connection.execute(_UPDATERS, {"oid": member.oid})]


def is_running(queue: QueueTable, row: str = "") -> str:
    return to_condition(queue.running, queue.layout, lambda name: row + quote(name), literal)


def blocking_claims(queues: list[QueueTable]) -> Iterator[str]:
    for number, queue in enumerate(queues):
        table = quote(queue.layout.table.schema, queue.layout.table.name)
        old, new = is_running(queue, "OLD."), is_running(queue, "NEW.")
        # An error, not a skipped row: a worker that selects and then updates would otherwise run
        # the job. A move between partitions fires as an insert.
        for event, condition in (("UPDATE", f"{new} AND NOT {old}"), ("INSERT", new)):
            yield (
                f"CREATE OR REPLACE TRIGGER _qmigrate_gate_{number}_{event} AFTER {event}"
                f" ON {table} FOR EACH ROW WHEN ({condition}) EXECUTE FUNCTION"
                f" {SCHEMA}.refuse('no new jobs start here during the move to MongoDB')"
            )
            yield f"ALTER TABLE {table} ENABLE ALWAYS TRIGGER _qmigrate_gate_{number}_{event}"


def blocking_writes(member: Member) -> Iterator[str]:
    yield (
        "CREATE TRIGGER _qmigrate_fence BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE"
        f" ON {member.sql} FOR EACH STATEMENT"
        f" EXECUTE FUNCTION {SCHEMA}.refuse('this table has moved to MongoDB')"
    )
    # Or session_replication_role = replica would pass it.
    yield f"ALTER TABLE ONLY {member.sql} ENABLE ALWAYS TRIGGER _qmigrate_fence"


def blocking_row_locks(member: Member, updaters: list[Grant]) -> Iterator[str]:
    if roles := set(map(_role, updaters)):
        yield f"REVOKE UPDATE ON {member.sql} FROM {', '.join(roles)} CASCADE"
    yield f"ALTER TABLE {member.sql} RENAME TO {quote(member.fenced_name)}"


def reopening(connection: Connection, record: FenceRecord) -> Iterator[str]:
    roles = {role for (role,) in connection.execute("SELECT rolname FROM pg_roles")}
    for table, name in record.renames:
        yield f"ALTER TABLE {quote(table.schema, name)} RENAME TO {quote(table.name)}"
    yield from (_granting(each) for each in record.grants if each.role in {None, *roles})


def _role(grant: Grant) -> str:
    return "PUBLIC" if grant.role is None else quote(grant.role)


def _granting(grant: Grant) -> str:
    column = f" ({quote(grant.column)})" if grant.column else ""
    option = " WITH GRANT OPTION" if grant.grantable else ""
    table = quote(grant.table.schema, grant.table.name)
    return f"GRANT UPDATE{column} ON {table} TO {_role(grant)}{option}"
