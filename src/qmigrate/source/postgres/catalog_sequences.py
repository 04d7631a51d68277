"""Sequences, and where each stands."""

from sqlalchemy import Connection, text

from qmigrate.catalog.model import Sequence
from qmigrate.source.postgres.catalog_relations import DEFAULT_SCHEMA, union_all

# Those that the columns use, and those in the schemas that no column or extension owns.
# A replica cannot read an unlogged one.
_SEQUENCES = text("""
SELECT c.oid, n.nspname AS schema, c.relname AS name, c.oid::regclass::text AS spelling,
       s.seqstart AS start, s.seqincrement AS step, s.seqcycle AS cycles,
       CASE WHEN present AND has_sequence_privilege(c.oid, 'SELECT, USAGE')
            THEN pg_sequence_last_value(c.oid) END AS last,
       present AND has_sequence_privilege(c.oid, 'SELECT')
               AND has_schema_privilege(n.oid, 'USAGE') AS readable
FROM pg_sequence s JOIN pg_class c ON c.oid = s.seqrelid
JOIN pg_namespace n ON n.oid = c.relnamespace,
LATERAL (SELECT c.relpersistence = 'p' OR NOT pg_is_in_recovery()) AS stored(present)
WHERE c.oid = ANY(CAST(:used AS oid[])) OR n.nspname = ANY(:schemas) AND NOT EXISTS (
    SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid
    AND deptype IN ('a', 'i', 'e'))
ORDER BY 2, 3
""")


def read_sequences(
    connection: Connection, used: list[int], schemas: list[str]
) -> dict[int, Sequence]:
    rows = connection.execute(_SEQUENCES, {"used": used, "schemas": schemas}).all()
    positions = {row.oid: row.last + row.step for row in rows if row.last is not None}
    # Only the sequence itself shows a RESTART WITH that no nextval has followed.
    uncalled = [
        f"SELECT {row.oid}::int8, last_value + is_called::int * {row.step} FROM {row.spelling}"
        for row in rows
        if row.last is None and row.readable
    ]
    positions |= {row[0]: row[1] for row in union_all(connection, uncalled)}
    return {
        row.oid: Sequence(
            name=row.name if row.schema == DEFAULT_SCHEMA else f"{row.schema}.{row.name}",
            next_value=positions.get(row.oid),
            start=row.start,
            step=row.step,
            cycles=row.cycles,
        )
        for row in rows
    }
