"""Keys, indexes, foreign keys and checks, gathered from each table and its partitions."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from sqlalchemy import Connection, Row, inspect, text
from sqlalchemy.engine.interfaces import ReflectedIndex

from qmigrate.catalog.rules import Check, ForeignKey, IndexKey, SqlIndex
from qmigrate.plan.rules import Action
from qmigrate.source.postgres.catalog_relations import Relation, Relations

Rule = TypeVar("Rule", SqlIndex, ForeignKey, Check)

_ACTIONS: dict[str, Action] = {
    "a": "no action", "r": "restrict", "c": "cascade", "n": "set null", "d": "set default",
}  # fmt: skip

# Reflection parses a foreign key out of its SQL text, and so misreads names that hold commas.
# The copies that PostgreSQL makes of a constraint for each partition are left out.
_CONSTRAINTS = text("""
SELECT k.conrelid AS relation, k.conname AS name, k.contype::text AS kind,
       k.condeferrable AS deferrable, k.convalidated AS valid, k.confmatchtype = 'f' AS match_full,
       k.condeferred AS deferred, k.oid::bigint AS created,
       k.confdeltype::text AS on_delete, k.confupdtype::text AS on_update,
       EXISTS (SELECT FROM pg_index WHERE indexrelid = k.conindid AND indisexclusion) AS period,
       pg_get_expr(k.conbin, k.conrelid) AS sql, n.nspname AS to_schema, p.relname AS to_table,
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = k.conrelid
             AND attnum = ANY(k.conkey) ORDER BY array_position(k.conkey, attnum)) AS key,
       ARRAY(SELECT (SELECT attname::text FROM pg_attribute WHERE attrelid = k.conrelid
                     AND attnum = u) FROM unnest(k.conkey) u WHERE k.contype = 'f') AS columns,
       ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = k.confrelid
             AND attnum = ANY(k.confkey) ORDER BY array_position(k.confkey, attnum)) AS to_columns,
       CASE WHEN k.confdeltype IN ('n', 'd') THEN ARRAY(
           SELECT attname::text FROM pg_attribute WHERE attrelid = k.conrelid
           AND to_jsonb(k)->'confdelsetcols' @> to_jsonb(attnum) ORDER BY attnum) END AS clears
FROM pg_constraint k JOIN pg_class c ON c.oid = k.conrelid
LEFT JOIN pg_class p ON p.oid = k.confrelid LEFT JOIN pg_namespace n ON n.oid = p.relnamespace
WHERE k.conrelid = ANY(CAST(:oids AS oid[])) AND k.contype IN ('p', 'f', 'c')
  AND (k.contype = 'p' OR k.conparentid = 0 AND NOT (c.relispartition AND k.coninhcount > 0))
ORDER BY k.conname
""")

# What reflection leaves out of an index.
_INDEXES = text("""
SELECT i.indrelid AS relation, c.relname AS name, NOT i.indimmediate AS deferrable,
       c.relispartition OR i.indisexclusion AS covered, i.indisvalid AS valid,
       i.indisunique AND EXISTS (
           SELECT FROM unnest(i.indkey::int2[], i.indcollation::oid[], i.indclass::oid[])
                       AS k(number, collation_id, class_id)
           JOIN pg_opclass o ON o.oid = k.class_id
           LEFT JOIN pg_collation l ON l.oid = k.collation_id
           WHERE NOT l.collisdeterministic
              OR NOT o.opcdefault AND o.opcname !~ '_pattern_ops$|^varchar_ops$') AS own_equality
FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid
WHERE i.indrelid = ANY(CAST(:oids AS oid[]))
""")

_PARTITION_NOT_NULL = text("""
SELECT a.attrelid, a.attname || '_not_null', quote_ident(a.attname) || ' IS NOT NULL'
FROM pg_attribute a JOIN pg_inherits ON inhrelid = a.attrelid
JOIN pg_attribute parent ON (parent.attrelid, parent.attname) = (inhparent, a.attname)
WHERE a.attrelid = ANY(CAST(:oids AS oid[])) AND a.attnotnull AND NOT parent.attnotnull
ORDER BY a.attrelid, a.attnum
""")

_BOUNDS = text("""
SELECT oid, coalesce(pg_get_partition_constraintdef(oid), 'true')
FROM unnest(CAST(:oids AS oid[])) AS oid
""")


class Rules:
    def __init__(self, connection: Connection, relations: Relations) -> None:
        self._relations = relations
        oids = {"oids": [member.oid for member in relations.members]}
        self._keys: dict[int, Row[Any]] = {}
        self._indexes: dict[int, list[SqlIndex]] = defaultdict(list)
        self._foreign_keys: dict[int, list[ForeignKey]] = defaultdict(list)
        self._checks: dict[int, list[Check]] = defaultdict(list)
        for row in connection.execute(_CONSTRAINTS, oids):
            if row.kind == "p":
                self._keys[row.relation] = row
            elif row.kind == "f":
                self._foreign_keys[row.relation].append(_foreign_key(row))
            else:
                self._checks[row.relation].append(Check(row.name, row.sql, row.valid))
        details = {(row.relation, row.name): row for row in connection.execute(_INDEXES, oids)}
        for oid, index in _reflect_indexes(connection, relations.members):
            if not (detail := details[oid, index["name"]]).covered:
                self._indexes[oid].append(_index(index, detail))
        partitions = [member.oid for member in relations.members if member.oid != member.root]
        for row in connection.execute(_PARTITION_NOT_NULL, {"oids": partitions}):
            self._checks[row[0]].append(Check(row[1], row[2]))
        self._bounds: dict[int, str] = {
            row[0]: row[1] for row in connection.execute(_BOUNDS, {"oids": partitions})
        }

    def key(self, root: Relation) -> tuple[tuple[str, ...], bool, bool]:
        """The key's columns, whether it may repeat between leaves, and whether it is deferrable."""
        if own := self._keys.get(root.oid):
            return tuple(own.key), False, own.deferrable
        keys = [self._keys.get(leaf.oid) for leaf in self._relations.leaves(root)]
        shapes = {tuple(key.key) if key else () for key in keys}
        if len(shapes) != 1 or not (columns := shapes.pop()):
            return (), False, False
        deferrable = any(key and key.deferrable for key in keys)
        return columns, not self._fix_partition(root, set(columns)), deferrable

    def indexes(self, root: Relation) -> tuple[SqlIndex, ...]:
        found = {
            member.oid: self._indexes[member.oid] for member in self._relations.family[root.oid]
        }
        if not self.key(root)[0]:  # keys that only some partitions have are unique rules
            for leaf in self._relations.leaves(root):
                if key := self._keys.get(leaf.oid):
                    columns = tuple(map(IndexKey, key.key))
                    index = SqlIndex(key.name, columns, unique=True, deferrable=key.deferrable)
                    found[leaf.oid] = [*found[leaf.oid], index]
        return self._gather(root, found)

    def foreign_keys(self, root: Relation) -> tuple[ForeignKey, ...]:
        return self._gather(root, self._foreign_keys)

    def checks(self, root: Relation) -> tuple[Check, ...]:
        return self._gather(root, self._checks)

    def _gather(self, root: Relation, by_relation: dict[int, list[Rule]]) -> tuple[Rule, ...]:
        """A rule that several partitions repeat becomes one rule."""
        gathered = list(by_relation[root.oid])
        alike: dict[Rule, list[tuple[Relation, Rule]]] = defaultdict(list)
        for member in self._relations.family[root.oid]:
            for rule in by_relation[member.oid] if member is not root else ():
                alike[replace(rule, name="")].append((member, rule))
        for shape, holders in alike.items():
            bounds = [self._bounds[member.oid] for member, _ in holders]
            if isinstance(shape, SqlIndex) and not shape.unique:
                gathered.append(holders[0][1])
            elif isinstance(shape, SqlIndex) and not self._fix_partition(root, shape.columns):
                # Rows of different partitions may be equal, so each keeps its own rule.
                gathered += [replace(rule, partition=self._bounds[m.oid]) for m, rule in holders]
            elif self._cover(root, {member.oid for member, _ in holders}):
                gathered.append(holders[0][1])
            else:
                gathered.append(replace(holders[0][1], partition=" OR ".join(bounds)))
        return tuple(gathered)

    def _cover(self, root: Relation, holders: set[int]) -> bool:
        return all(
            any(member.oid in holders for member in self._relations.lineage(leaf))
            for leaf in self._relations.leaves(root)
        )

    def _fix_partition(self, root: Relation, columns: set[str]) -> bool:
        """Whether rows that agree in these columns are always in the same partition."""
        family = self._relations.family[root.oid]
        return all(column in columns for member in family for column in member.partition_columns)


def _reflect_indexes(
    connection: Connection, members: list[Relation]
) -> Iterator[tuple[int, ReflectedIndex]]:
    inspector = inspect(connection)
    by_schema: dict[str, dict[str, int]] = defaultdict(dict)
    for member in members:
        by_schema[member.schema][member.name] = member.oid
    for schema, oids in by_schema.items():
        for (_, table), indexes in inspector.get_multi_indexes(schema, list(oids)).items():
            yield from ((oids[table], index) for index in indexes)


def _index(index: ReflectedIndex, detail: Row[Any]) -> SqlIndex:
    options = index.get("dialect_options", {})
    sorting = index.get("column_sorting", {})
    columns = index["column_names"]
    return SqlIndex(
        name=detail.name,
        keys=tuple(
            IndexKey(column, None if column else sql, "desc" in sorting.get(sql or "", ()))
            for column, sql in zip(columns, index.get("expressions", columns), strict=True)
        ),
        unique=index["unique"],
        where=options.get("postgresql_where"),
        nulls_distinct=not options.get("postgresql_nulls_not_distinct"),
        method=options.get("postgresql_using", "btree"),
        deferrable=detail.deferrable,
        valid=detail.valid,
        own_equality=detail.own_equality,
    )


def _foreign_key(row: Row[Any]) -> ForeignKey:
    return ForeignKey(
        name=row.name,
        columns=tuple(row.columns),
        to_schema=row.to_schema,
        to_table=row.to_table,
        to_columns=tuple(row.to_columns),
        on_delete=_ACTIONS[row.on_delete],
        on_update=_ACTIONS[row.on_update],
        clears=tuple(row.clears or ()),
        match_full=row.match_full,
        deferred=row.deferred,
        created=row.created,
        period=row.period,
        deferrable=row.deferrable,
        valid=row.valid,
    )
