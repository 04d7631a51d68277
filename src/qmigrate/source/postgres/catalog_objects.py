"""Everything else in the database: code, views, policies, schedules, and what stays behind."""

from collections.abc import Iterator

from sqlalchemy import Connection, text

from qmigrate.catalog.model import ObjectKind, SqlObject
from qmigrate.plan.model import RESERVED_PREFIX
from qmigrate.source.postgres.catalog_relations import DEFAULT_SCHEMA, Relations

_LEFT_BEHIND: dict[str, ObjectKind] = {"v": "view", "m": "materialized view", "f": "foreign table"}

_ATTACHED = text("""
SELECT * FROM (
    SELECT 'trigger' AS kind, tgrelid AS relation, tgname::text AS name,
           pg_get_triggerdef(t.oid) AS definition, nspname || '.' || proname AS function,
           prosrc AS body, tgenabled IN ('O', 'A') AS enabled
    FROM pg_trigger t JOIN pg_proc p ON p.oid = tgfoid JOIN pg_namespace n ON n.oid = pronamespace
    WHERE NOT tgisinternal AND tgparentid = 0 AND nspname <> :own
    UNION ALL SELECT 'policy', polrelid, polname, '', NULL, '', relrowsecurity
    FROM pg_policy JOIN pg_class c ON c.oid = polrelid
    UNION ALL SELECT 'rule', ev_class, rulename, '', NULL, '', ev_enabled IN ('O', 'A')
    FROM pg_rewrite WHERE rulename <> '_RETURN'
    UNION ALL SELECT 'exclusion', conrelid, conname, '', NULL, '', true
    FROM pg_constraint JOIN pg_index ON indexrelid = conindid
    WHERE indisexclusion AND contype <> 'f' AND conparentid = 0
    UNION ALL SELECT 'incoming reference', confrelid, conname, '', NULL, '', true
    FROM pg_constraint
    WHERE contype = 'f' AND conparentid = 0 AND conrelid <> ALL(CAST(:oids AS oid[]))
) attached WHERE relation = ANY(CAST(:oids AS oid[])) ORDER BY kind, name
""")

# Functions that came with an extension, or with a range type, are not the user's.
_STANDALONE = text("""
SELECT 'function' AS kind, nspname::text AS schema, proname::text AS name,
       string_agg(coalesce(pg_get_function_sqlbody(p.oid), prosrc), ' ' ORDER BY p.oid) AS body
FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
WHERE nspname = ANY(:schemas) AND NOT EXISTS (
    SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid
    AND deptype IN ('e', 'i'))
GROUP BY 2, 3
UNION ALL SELECT 'event trigger', :public, evtname, '' FROM pg_event_trigger
UNION ALL SELECT 'extension', :public, extname, '' FROM pg_extension WHERE extname <> 'plpgsql'
UNION ALL SELECT 'publication', :public, pubname, '' FROM pg_publication
WHERE NOT starts_with(ltrim(pubname, '_'), ltrim(:own, '_'))
UNION ALL SELECT 'subscription', :public, subname, '' FROM pg_subscription
WHERE subdbid = (SELECT oid FROM pg_database WHERE datname = current_database())
ORDER BY 1, 2, 3
""")

_CRON_READABLE = text("""
SELECT has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(oid, 'SELECT')
       AND NOT row_security_active(oid)
FROM pg_class WHERE oid = :oid
""")
_CRON_JOBS = text("""
SELECT coalesce(jobname::text, jobid::text) AS name, command, active FROM cron.job
WHERE database = current_database() ORDER BY jobid
""")


def read_objects(connection: Connection, relations: Relations) -> Iterator[SqlObject]:
    oids = [member.oid for member in relations.members]
    for row in connection.execute(_ATTACHED, {"oids": oids, "own": RESERVED_PREFIX}):
        root = relations.by_oid[relations.by_oid[row.relation].root]
        yield SqlObject(row.kind, root.schema, row.name, root.name, *row[3:])
    names = {"schemas": relations.schemas, "public": DEFAULT_SCHEMA, "own": RESERVED_PREFIX}
    for row in connection.execute(_STANDALONE, names):
        yield SqlObject(row.kind, row.schema, row.name, body=row.body)
    moving = set(oids)
    for relation in relations.by_oid.values():
        if relation.oid in moving or relation.oid != relation.root:
            continue
        if relation.kind not in _LEFT_BEHIND:
            kind: ObjectKind = "extension table" if relation.of_extension else "table"
            yield SqlObject(kind, relation.schema, relation.name)
        elif relation.schema in relations.schemas and not relation.of_extension:
            yield SqlObject(_LEFT_BEHIND[relation.kind], relation.schema, relation.name)
    for relation in relations.by_oid.values():
        if relation.label == "cron.job" and relation.of_extension:
            yield from _cron_jobs(connection, relation.oid)


def _cron_jobs(connection: Connection, oid: int) -> Iterator[SqlObject]:
    """pg_cron hides other roles' jobs. One without a command stands for all that are unseen."""
    if not connection.scalar(_CRON_READABLE, {"oid": oid}):
        yield SqlObject("cron job", DEFAULT_SCHEMA, "unreadable")
        return
    for job in connection.execute(_CRON_JOBS):
        yield SqlObject("cron job", DEFAULT_SCHEMA, job.name, None, job.command, enabled=job.active)
