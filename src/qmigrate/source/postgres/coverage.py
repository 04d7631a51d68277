"""Which tables a publication can hold without breaking the application's own writes."""

from dataclasses import dataclass

from qmigrate.catalog.layout import Layout
from qmigrate.catalog.tables import Leaf
from qmigrate.source.postgres.connection import Connection
from qmigrate.source.postgres.fence_record import renamed_tables
from qmigrate.source.postgres.select import present_name

_LEAVES = """
    SELECT c.oid, c.relpersistence = 'p', c.relreplident = 'f',
           ARRAY(SELECT a.attname::text FROM pg_index AS i
                 JOIN pg_attribute AS a ON a.attrelid = c.oid
                  AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
                 WHERE i.indexrelid = pg_get_replica_identity_index(c.oid) ORDER BY 1),
           pg_has_role(c.relowner, 'USAGE'), pg_get_userbyid(c.relowner)::text,
           ARRAY(SELECT p.pubname::text FROM pg_publication_rel AS r
                 JOIN pg_publication AS p ON p.oid = r.prpubid WHERE r.prrelid = c.oid)
    FROM unnest(%s::text[]) WITH ORDINALITY AS leaf (name, position)
    JOIN pg_class AS c ON c.oid = leaf.name::regclass ORDER BY position
"""


@dataclass(frozen=True)
class LeafState:
    layout: Layout
    leaf: Leaf
    oid: int
    logged: bool
    full_identity: bool
    identity: list[str]  # the columns of its replica identity index
    owned: bool
    owner: str
    publications: list[str]


def leaf_states(connection: Connection, layouts: list[Layout]) -> list[LeafState]:
    renamed = renamed_tables(connection)
    leaves = [(layout, leaf) for layout in layouts for leaf in layout.table.leaves]
    rows = connection.execute(_LEAVES, [[present_name(leaf, renamed) for _, leaf in leaves]])
    return [LeafState(*place, *row) for place, row in zip(leaves, rows, strict=True)]


def uncovered(connection: Connection, states: list[LeafState]) -> dict[str, str]:
    version = connection.info.server_version
    reasons = {state.layout.name: why for state in states if (why := _obstacle(state, version))}
    blind = {state.layout.table.label for state in states if state.layout.name in reasons}
    for state in states:
        for hop in (hop for slot in state.layout.slots for hop in slot.hops):
            if hop.parent.label in blind:
                reasons.setdefault(state.layout.name, f"its owner is in {hop.parent.label}")
    return reasons


def _obstacle(state: LeafState, version: int) -> str | None:
    table = state.layout.table
    generated = {column.name for column in table.columns if column.generated}
    identity = (
        {column.name for column in table.columns} if state.full_identity else set(state.identity)
    )
    if not table.key:
        return "it has no primary key"
    if not state.logged:
        return f"{state.leaf.name} is unlogged"
    if generated & set(table.key):
        return "its key is generated"
    # Published without a replica identity, a table refuses every UPDATE and DELETE.
    if not identity >= set(table.key):
        return f"the replica identity of {state.leaf.name} lacks the key"
    if version >= 180_000 and generated & identity:
        return f"the replica identity of {state.leaf.name} has a generated column"
    return None
