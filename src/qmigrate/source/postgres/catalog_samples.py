"""The words that a status column holds, by which a hand-written queue's states are recognised."""

from psycopg.sql import Identifier
from sqlalchemy import Connection, text

from qmigrate.source.postgres.catalog_relations import Relations, union_all

# Only columns that this role can read here, since one failed read would end the transaction.
_COLUMNS = text("""
SELECT attrelid, attname::text FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
JOIN pg_type t ON t.oid = atttypid
WHERE attrelid = ANY(CAST(:oids AS oid[])) AND NOT attisdropped AND t.typcategory = 'S'
  AND attname ~* '(status|state)$' AND has_schema_privilege(relnamespace, 'USAGE')
  AND has_column_privilege(attrelid, attnum, 'SELECT') AND NOT row_security_active(attrelid)
  AND NOT (pg_is_in_recovery() AND (relpersistence = 'u' OR EXISTS (
      SELECT FROM pg_partition_tree(attrelid) JOIN pg_class p ON p.oid = relid
      WHERE p.relpersistence = 'u')))
""")

_SAMPLE = """
SELECT ARRAY(SELECT DISTINCT word FROM (SELECT {column}::text COLLATE "C" FROM {table} LIMIT 10000)
             AS head (word) WHERE word ~ '^[A-Za-z_ -]+$' ORDER BY 1 LIMIT 30), {number}
"""
_COMMON = text("""
SELECT c.oid, attname::text, ARRAY(
    SELECT word FROM unnest(most_common_vals::text::text[]) AS word
    WHERE word COLLATE "C" ~ '^[A-Za-z_ -]+$' LIMIT 30)
FROM pg_stats JOIN pg_namespace n ON nspname = schemaname
JOIN pg_class c ON relnamespace = n.oid AND relname = tablename
WHERE c.oid = ANY(CAST(:oids AS oid[])) AND attname = ANY(CAST(:names AS name[]))
""")


def read_samples(connection: Connection, relations: Relations) -> dict[tuple[int, str], set[str]]:
    """By table and column: from the first rows, and from the server's statistics."""
    oids = [root.oid for root in relations.roots]
    columns = [(row[0], row[1]) for row in connection.execute(_COLUMNS, {"oids": oids})]
    if not columns:
        return {}
    queries = []
    for number, (oid, column) in enumerate(columns):
        root = relations.by_oid[oid]
        table = ("" if root.kind == "p" else "ONLY ") + Identifier(
            root.schema, root.name
        ).as_string()
        queries.append(
            _SAMPLE.format(column=Identifier(column).as_string(), table=table, number=number)
        )
    # Locks are given back: they cover every index, and the application shares their pool.
    connection.exec_driver_sql("SAVEPOINT samples")
    rows = union_all(connection, queries, after="ROLLBACK TO samples")
    samples = {columns[number]: set(words) for words, number in rows}
    connection.exec_driver_sql("RELEASE samples")
    wanted = {"oids": [oid for oid, _ in columns], "names": list({name for _, name in columns})}
    for oid, column, words in connection.execute(_COMMON, wanted):
        samples.get((oid, column), set()).update(words)
    return samples
