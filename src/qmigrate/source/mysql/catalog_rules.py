"""Keys, indexes, foreign keys and CHECKs."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from qmigrate.catalog.rules import Check, ForeignKey, IndexKey, SqlIndex
from qmigrate.catalog.tables import SqlColumn
from qmigrate.source.mysql.catalog_columns import expression
from qmigrate.source.mysql.connection import Connection

# Each begins with a table and a rule's name.
_INDEXES = """
    SELECT TABLE_NAME, INDEX_NAME, NOT NON_UNIQUE, INDEX_TYPE,
           COLUMN_NAME, EXPRESSION, COLLATION <=> 'D', SUB_PART
    FROM information_schema.STATISTICS WHERE TABLE_SCHEMA = DATABASE() ORDER BY 2, SEQ_IN_INDEX
"""
_KEY_COLUMNS = """
    SELECT TABLE_NAME, CONSTRAINT_NAME, COLUMN_NAME, REFERENCED_COLUMN_NAME
    FROM information_schema.KEY_COLUMN_USAGE
    WHERE TABLE_SCHEMA = DATABASE() AND REFERENCED_TABLE_NAME IS NOT NULL ORDER BY ORDINAL_POSITION
"""
_FOREIGN_KEYS = """
    SELECT TABLE_NAME, CONSTRAINT_NAME, UNIQUE_CONSTRAINT_SCHEMA, REFERENCED_TABLE_NAME,
           DELETE_RULE, UPDATE_RULE, UNIQUE_CONSTRAINT_NAME <=> 'PRIMARY'
    FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE CONSTRAINT_SCHEMA = DATABASE()
"""
_ENFORCED = """
    SELECT TABLE_NAME, CONSTRAINT_NAME FROM information_schema.TABLE_CONSTRAINTS
    WHERE TABLE_SCHEMA = DATABASE() AND CONSTRAINT_TYPE = 'CHECK' AND ENFORCED = 'YES' ORDER BY 2
"""
_CLAUSES = """
    SELECT CONSTRAINT_NAME, CHECK_CLAUSE FROM information_schema.CHECK_CONSTRAINTS
    WHERE CONSTRAINT_SCHEMA = DATABASE()
"""
# InnoDB defers nothing, and takes SET DEFAULT as a refusal.
_ACTIONS: dict[str, Any] = {"CASCADE": "cascade", "SET NULL": "set null"}


class Rules:
    """Asked by a table's present name, it answers with names as they were before any fence."""

    def __init__(self, connection: Connection, former: dict[str, str]) -> None:
        self._former, self._database = former, connection.database
        self._indexes, self._key_columns, self._foreign_keys, self._enforced = (
            _grouped(connection.rows(query))
            for query in (_INDEXES, _KEY_COLUMNS, _FOREIGN_KEYS, _ENFORCED)
        )
        self._clauses = dict(connection.rows(_CLAUSES))
        # InnoDB acts first on the references to a primary key, by name. The rest tie.
        first = sorted(
            self._former_name(table, name)
            for table, keys in self._foreign_keys.items()
            for name, ((*_, to_primary),) in keys.items()
            if to_primary
        )
        self._turns = {name: turn for turn, name in enumerate(first)}

    def key(self, table: str) -> tuple[str, ...]:
        return tuple(part[2] for part in self._indexes[table].get("PRIMARY", ()))

    def ordered_key(self, table: str) -> tuple[str, ...]:
        """The key's leading columns by whose whole values the rows are stored in order."""
        parts = self._indexes[table].get("PRIMARY", [])
        whole = next((n for n, part in enumerate(parts) if part[5]), len(parts))
        return self.key(table)[:whole]

    def indexes(self, table: str, columns: list[SqlColumn]) -> Iterator[SqlIndex]:
        # All but this collation pad with spaces, or hold some different characters equal.
        lax = {c.name for c in columns if c.collation not in (None, "utf8mb4_0900_bin")}
        for name, parts in self._indexes[table].items():
            keys = tuple(
                IndexKey(column, sql and expression(sql), bool(descending), prefix)
                for _, _, column, sql, descending, prefix in parts
            )
            if name != "PRIMARY" or any(key.prefix for key in keys):
                unique, method = parts[0][:2]
                own = any(key.column in lax for key in keys)
                yield SqlIndex(name, keys, bool(unique), method=method.lower(), own_equality=own)

    def foreign_keys(self, table: str) -> Iterator[ForeignKey]:
        for present, (details,) in sorted(self._foreign_keys[table].items()):
            name, (schema, parent, on_delete, on_update, _) = (
                self._former_name(table, present),
                details,
            )
            columns, to_columns = zip(*self._key_columns[table][present], strict=True)
            yield ForeignKey(
                name,
                columns,
                schema,
                self._former.get(parent, parent) if schema == self._database else parent,
                to_columns,
                on_delete=_ACTIONS.get(on_delete, "restrict"),
                on_update=_ACTIONS.get(on_update, "restrict"),
                created=self._turns.get(name, len(self._turns)),
            )

    def checks(self, table: str) -> Iterator[Check]:
        for name in self._enforced[table]:
            yield Check(self._former_name(table, name), expression(self._clauses[name]))

    def _former_name(self, table: str, rule: str) -> str:
        """RENAME TABLE also renames the rules that were named after the table."""
        if re.match(f"{re.escape(table)}_(ibfk|chk)_", rule):
            return self._former.get(table, table) + rule.removeprefix(table)
        return rule


def _grouped(rows: list[Any]) -> dict[str, dict[str, list[Any]]]:
    groups: dict[str, dict[str, list[Any]]] = defaultdict(dict)
    for table, name, *rest in rows:
        groups[table].setdefault(name, []).append(rest)
    return groups
