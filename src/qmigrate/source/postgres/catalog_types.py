"""Columns and their types. SQLAlchemy's reflection knows no composite, custom range or domain
check, so these come from pg_catalog."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from sqlalchemy import Connection, Row, text

from qmigrate.catalog.rules import Check
from qmigrate.catalog.tables import Kind, SqlColumn, SqlType

TypeId: TypeAlias = tuple[int, int]  # oid and modifier

_KINDS: dict[str, Kind] = {
    "bool": "bool", "int2": "int16", "int4": "int32", "int8": "int64",
    "float4": "float32", "float8": "float64", "numeric": "numeric", "money": "money",
    "text": "text", "varchar": "text", "bpchar": "text", "name": "text",
    "uuid": "uuid", "bytea": "bytes", "timestamptz": "timestamptz", "timestamp": "timestamp",
    "date": "date", "interval": "interval", "json": "json", "jsonb": "jsonb",
}  # fmt: skip
_EXTENSION_KINDS: dict[str, Kind] = {"citext": "text", "hstore": "hstore"}
_BYTEWISE_LOCALES = {"c", "posix", "c.utf8", "c.utf-8", "pg_unicode_fast"}

_COLUMNS = text("""
SELECT a.attrelid AS relation, a.attname AS name, a.atttypid AS type, a.atttypmod AS modifier,
       a.attnotnull AND NOT EXISTS (
           SELECT FROM pg_constraint k WHERE k.conrelid = a.attrelid AND k.contype = 'n'
           AND k.conkey[1] = a.attnum AND NOT k.convalidated) AS required,
       pg_get_expr(d.adbin, d.adrelid) AS expression, a.attgenerated <> '' AS generated,
       a.attidentity = 'a' AS always, a.attcollation AS collation,
       CASE WHEN a.attidentity <> '' THEN (
           SELECT min(objid::int8) FROM pg_depend WHERE refclassid = 'pg_class'::regclass
           AND refobjid = a.attrelid AND refobjsubid = a.attnum AND deptype = 'i'
           AND classid = 'pg_class'::regclass)
       WHEN d.oid IS NOT NULL THEN (
           SELECT min(seqrelid::int8) FROM pg_depend JOIN pg_sequence ON seqrelid = refobjid
           WHERE classid = 'pg_attrdef'::regclass AND objid = d.oid
           AND refclassid = 'pg_class'::regclass)
       END AS sequence
FROM pg_attribute a LEFT JOIN pg_attrdef d ON (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
WHERE a.attrelid = ANY(CAST(:oids AS oid[])) AND a.attnum > 0 AND NOT a.attisdropped
ORDER BY a.attrelid, a.attnum
""")

# Every type that the columns use, with a row for each type inside it.
_TYPES = text("""
WITH RECURSIVE used(owner, owner_modifier, role, position, field, oid, modifier) AS (
    SELECT 0::oid, 0, '', 0, '' COLLATE "C", atttypid, atttypmod FROM pg_attribute
    WHERE attrelid = ANY(CAST(:oids AS oid[])) AND attnum > 0 AND NOT attisdropped
  UNION
    SELECT used.oid, used.modifier, part.* FROM used JOIN pg_type t ON t.oid = used.oid, LATERAL (
        SELECT 'domain', 0, '', t.typbasetype, t.typtypmod WHERE t.typtype = 'd'
        UNION ALL SELECT 'array', 0, '', e.oid, used.modifier FROM pg_type e
            WHERE e.oid = t.typelem AND e.typarray = t.oid
        UNION ALL SELECT 'range', 0, '', rngsubtype, -1 FROM pg_range WHERE rngtypid = t.oid
        UNION ALL SELECT 'composite', attnum, attname::text, atttypid, atttypmod FROM pg_attribute
            WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped) part
)
SELECT used.*, t.typname AS name, format_type(t.oid, used.modifier) AS spelling,
       t.typtype::text AS family, t.typnamespace = 'pg_catalog'::regnamespace AS builtin,
       t.typnotnull AS required, pg_get_expr(t.typdefaultbin, 0) AS expression,
       ARRAY(SELECT enumlabel::text FROM pg_enum WHERE enumtypid = t.oid
             ORDER BY enumsortorder) AS labels,
       ARRAY(SELECT ARRAY[conname::text, pg_get_expr(conbin, 0), convalidated::text]
             FROM pg_constraint WHERE contypid = t.oid AND contype = 'c' ORDER BY conname) AS checks
FROM used JOIN pg_type t ON t.oid = used.oid ORDER BY used.position
""")

# The locale's column has had three names, so the row is read as JSON.
_COLLATIONS = text("""
SELECT c.oid, nullif(c.collname::text, 'default') AS name, c.collisdeterministic AS deterministic,
       coalesce(j->>'colllocale', j->>'colliculocale', j->>'collcollate', j->>'datlocale',
                j->>'daticulocale', j->>'datcollate', 'C') AS locale
FROM pg_collation c, pg_database d, LATERAL (
    SELECT CASE c.collprovider WHEN 'd' THEN to_jsonb(d) ELSE to_jsonb(c) END) AS source(j)
WHERE d.datname = current_database() AND c.oid = ANY(CAST(:oids AS oid[]))
""")


class Columns:
    """The columns of some tables, and the checks that their domains bring."""

    def __init__(self, connection: Connection, oids: list[int]) -> None:
        self._types: dict[TypeId, Row[Any]] = {}
        self._parts: dict[TypeId, list[Row[Any]]] = defaultdict(list)
        self._resolved: dict[TypeId, SqlType] = {}
        for row in connection.execute(_TYPES, {"oids": oids}):
            self._types[row.oid, row.modifier] = row
            self._parts[row.owner, row.owner_modifier].append(row)
        self._rows: dict[int, list[Row[Any]]] = defaultdict(list)
        for row in connection.execute(_COLUMNS, {"oids": oids}):
            self._rows[row.relation].append(row)
        used = list({row.collation for rows in self._rows.values() for row in rows})
        self._collations = {row.oid: row for row in connection.execute(_COLLATIONS, {"oids": used})}

    def sequences(self) -> list[int]:
        return [row.sequence for rows in self._rows.values() for row in rows if row.sequence]

    def of(
        self,
        relation: int,
        sequence_names: dict[int, str],
        samples: dict[tuple[int, str], set[str]],
    ) -> tuple[SqlColumn, ...]:
        return tuple(
            self._column(row, sequence_names, samples.get((relation, row.name), set()))
            for row in self._rows[relation]
        )

    def domain_checks(self, relation: int) -> Iterator[Check]:
        for row in self._rows[relation]:
            for domain in self._domains((row.type, row.modifier)):
                for name, sql, valid in domain.checks:
                    yield Check(f"{row.name}_{name}", sql, valid == "true", value=row.name)

    def inner_domains(self, relation: int) -> Iterator[str]:
        """The columns with a constrained domain inside an array, a range or a composite."""
        for row in self._rows[relation]:
            if self._constrained((row.type, row.modifier), inside=False):
                yield row.name

    def _constrained(self, type_id: TypeId, inside: bool) -> bool:
        row = self._types[type_id]
        return bool(inside and (row.required or row.checks)) or any(
            self._constrained((part.oid, part.modifier), inside or part.role != "domain")
            for part in self._parts[type_id]
        )

    def _column(self, row: Row[Any], sequence_names: dict[int, str], seen: set[str]) -> SqlColumn:
        domains = list(self._domains((row.type, row.modifier)))
        default = row.expression or (domains[0].expression if domains else None)
        collation = self._collations.get(row.collation)
        return SqlColumn(
            name=row.name,
            type=self._type((row.type, row.modifier)),
            nullable=not (row.required or any(domain.required for domain in domains)),
            default=None if row.generated else default,
            generated=row.expression if row.generated else None,
            sequence=sequence_names.get(row.sequence),
            collation=collation.name if collation else None,
            bytewise_equal=not collation or collation.deterministic,
            bytewise_order=not collation or collation.locale.lower() in _BYTEWISE_LOCALES,
            identity_always=row.always,
            seen=tuple(sorted(seen)),
        )

    def _domains(self, type_id: TypeId) -> Iterator[Row[Any]]:
        while (row := self._types[type_id]).family == "d":
            yield row
            (base,) = self._parts[type_id]
            type_id = (base.oid, base.modifier)

    def _type(self, type_id: TypeId) -> SqlType:
        if type_id not in self._resolved:
            self._resolved[type_id] = self._resolve(self._types[type_id], self._parts[type_id])
        return self._resolved[type_id]

    def _resolve(self, row: Row[Any], parts: list[Row[Any]]) -> SqlType:
        inner = [self._type((part.oid, part.modifier)) for part in parts]
        if row.family == "d":
            return inner[0]
        if row.family == "e":
            return SqlType("text", row.spelling, labels=tuple(row.labels))
        if row.family == "c":
            fields = zip((part.field for part in parts), inner, strict=True)
            return SqlType("composite", row.spelling, fields=tuple(fields))
        if row.family == "r":
            return SqlType("range", row.spelling, element=inner[0])
        if inner:
            return SqlType("array", f"{inner[0].name}[]", element=inner[0])
        kind = (_KINDS if row.builtin else _EXTENSION_KINDS).get(row.name, "other")
        found = SqlType(
            kind, row.spelling, ignore_case=row.name == "citext", padded=row.name == "bpchar"
        )
        if kind in ("timestamp", "timestamptz") and 0 <= row.modifier < 6:
            return replace(found, precision=row.modifier)
        modifier = row.modifier - 4
        if modifier >= 0 and kind == "text":
            return replace(found, length=modifier)
        if modifier >= 0 and kind == "numeric":
            scale = ((modifier & 0x7FF) ^ 1024) - 1024  # eleven bits, signed
            return replace(found, digits=(modifier >> 16, scale))
        return found
