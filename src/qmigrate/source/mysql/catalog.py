"""Reading the catalog of the one database that the URL names."""

from collections.abc import Iterator
from typing import NamedTuple

from qmigrate.catalog.model import Catalog, Sequence, SqlObject
from qmigrate.catalog.selection import select_tables
from qmigrate.catalog.tables import Leaf, Table
from qmigrate.errors import Unsafe, UsageError
from qmigrate.plan.model import RESERVED_PREFIX, Selection
from qmigrate.source.mysql.catalog_columns import counter_name, read_columns, sampled
from qmigrate.source.mysql.catalog_rules import Rules
from qmigrate.source.mysql.connection import Connection
from qmigrate.source.mysql.privileges import lacking, require

_RELATIONS = """
    SELECT TABLE_NAME, TABLE_TYPE <> 'BASE TABLE', ENGINE
    FROM information_schema.TABLES WHERE TABLE_SCHEMA = DATABASE()
"""
_COUNTED = """
    SELECT TABLE_NAME, COLUMN_NAME FROM information_schema.COLUMNS
    WHERE TABLE_SCHEMA = DATABASE() AND EXTRA LIKE '%auto_increment%'
"""
_POSITIONS = """
    SELECT TABLE_NAME, AUTO_INCREMENT FROM information_schema.TABLES WHERE TABLE_SCHEMA = DATABASE()
"""
_TRIGGERS = """
    SELECT TRIGGER_NAME, EVENT_OBJECT_TABLE, ACTION_STATEMENT FROM information_schema.TRIGGERS
    WHERE TRIGGER_SCHEMA = DATABASE() ORDER BY 1
"""
_ROUTINES = """
    SELECT ROUTINE_NAME FROM information_schema.ROUTINES WHERE ROUTINE_SCHEMA = DATABASE()
    ORDER BY 1
"""
_EVENTS = """
    SELECT EVENT_NAME, EVENT_DEFINITION, STATUS <> 'DISABLED' FROM information_schema.EVENTS
    WHERE EVENT_SCHEMA = DATABASE() ORDER BY 1
"""
_REFERENCES = """
    SELECT CONSTRAINT_SCHEMA, TABLE_NAME, CONSTRAINT_NAME, REFERENCED_TABLE_NAME
    FROM information_schema.REFERENTIAL_CONSTRAINTS WHERE UNIQUE_CONSTRAINT_SCHEMA = DATABASE()
    ORDER BY 1, 2, 3
"""


class Relations(NamedTuple):
    moving: dict[str, str]  # former names, by present ones
    staying: list[str]
    views: list[str]


def list_relations(
    connection: Connection, selection: Selection, renamed: dict[str, str]
) -> Relations:
    database = connection.database
    if others := [schema for schema in selection.schemas if schema != database]:
        raise UsageError(
            f'In MySQL a schema is a database, and one moves at a time. To move "{others[0]}", '
            "name it in the URL."
        )
    if not selection.tables:
        require(
            connection,
            "MySQL hides the tables that a user may not read, so without --table some could be "
            "left behind unseen.",
            "SELECT",
        )
    former = {present: name for name, present in renamed.items()}
    rows = sorted(connection.rows(_RELATIONS), key=lambda row: former.get(row[0], row[0]))
    views = [name for name, is_view, *_ in rows if is_view and name not in renamed]
    views = [name for name in views if not name.startswith(RESERVED_PREFIX)]
    tables = {name: former.get(name, name) for name, is_view, *_ in rows if not is_view}
    chosen = select_tables(
        selection,
        default_schema=database,
        schemas=[database],
        tables=[(database, name) for name in tables.values()],
        immovable={(database, name): "a view" for name in views},
    )
    moving = {present: name for present, name in tables.items() if (database, name) in chosen}
    if loose := [f"{row[0]} ({row[2]})" for row in rows if row[0] in moving and row[2] != "InnoDB"]:
        raise Unsafe(
            f"Only InnoDB gives a snapshot, so these cannot be copied consistently: "
            f"{', '.join(loose)}. Run ALTER TABLE ... ENGINE = InnoDB on each, or leave it out "
            "with `qmigrate plan --exclude`."
        )
    staying = [name for present, name in tables.items() if present not in moving]
    return Relations(moving, staying, views)


def read_catalog(connection: Connection, relations: Relations, rules: Rules) -> Catalog:
    database, columns = connection.database, read_columns(connection, relations.moving)
    tables = [
        Table(
            schema=database,
            name=name,
            columns=tuple(
                sampled(connection, present, rules.ordered_key(present), column)
                for column in columns[present]
            ),
            leaves=(Leaf(database, name),),
            key=rules.key(present),
            indexes=tuple(rules.indexes(present, columns[present])),
            foreign_keys=tuple(rules.foreign_keys(present)),
            checks=tuple(rules.checks(present)),
        )
        for present, name in relations.moving.items()
    ]
    positions = read_positions(connection, relations.moving)
    sequences = [
        Sequence(column.sequence, positions.get(column.sequence))
        for table in tables
        for column in table.columns
        if column.sequence
    ]
    objects = tuple(_objects(connection, relations))
    zone = connection.value(
        "SELECT IF(@@global.time_zone = 'SYSTEM', @@system_time_zone, @@global.time_zone)"
    )
    local_zone = None if zone in ("UTC", "Etc/UTC", "+00:00") else zone
    return Catalog("mysql", database, tuple(tables), tuple(sequences), objects, local_zone)


def read_positions(connection: Connection, former: dict[str, str]) -> dict[str, int]:
    """The next AUTO_INCREMENT value, by counter, where a counter can hold it."""
    positions = dict(connection.rows(_POSITIONS))
    return {
        counter_name(former.get(table, table), column): position
        for table, column in connection.rows(_COUNTED)
        if (position := positions.get(table) or 1) < 2**63
    }


def _objects(connection: Connection, relations: Relations) -> Iterator[SqlObject]:
    database, moving = connection.database, relations.moving
    yield from (SqlObject("table", database, name) for name in relations.staying)
    yield from (SqlObject("view", database, name) for name in relations.views)
    yield from (SqlObject("function", database, name) for (name,) in connection.rows(_ROUTINES))
    for name, table, body in connection.rows(_TRIGGERS):
        if table in moving and not name.startswith(RESERVED_PREFIX):
            yield SqlObject("trigger", database, name, moving[table], body=body)
    for name, definition, enabled in connection.rows(_EVENTS):
        yield SqlObject("cron job", database, name, definition=definition, enabled=bool(enabled))
    for schema, table, name, parent in connection.rows(_REFERENCES):
        if parent in moving and (schema != database or table not in moving):
            yield SqlObject("incoming reference", database, name, moving[parent])
    for privilege in lacking(connection, "TRIGGER", "EVENT"):
        yield SqlObject("hidden", database, f"{privilege.lower()}s")
