"""What a fence changes. It is kept in a view, which one atomic, durable statement writes."""

import msgspec
import pymysql
from pymysql.constants import ER

from qmigrate.errors import Unsafe
from qmigrate.source.mysql.connection import Connection, code_of

RECORD = "_qmigrate_fence"
FENCE_VERSION = 1

_TABLES = """
    SELECT TABLE_NAME FROM information_schema.TABLES
    WHERE TABLE_SCHEMA = DATABASE() AND TABLE_TYPE = %s
"""


class FenceRecord(msgspec.Struct, frozen=True):
    version: int
    migration: str  # the id of the migration that it serves
    term: int  # of the lease that last worked on it; an earlier holder may not touch it
    source: str  # the database's identity, which must outlast a failover
    renames: dict[str, str] = {}  # recorded first, so any of them may not have happened


def read_fence(connection: Connection) -> FenceRecord | None:
    try:
        text = connection.value(f"SELECT record FROM {RECORD}")
    except pymysql.MySQLError as error:
        if code_of(error) in (ER.NO_SUCH_TABLE, ER.TABLEACCESS_DENIED_ERROR):
            return None  # a user who is denied it cannot read a fenced table either
        raise
    if msgspec.json.decode(text)["version"] > FENCE_VERSION:
        raise Unsafe("A newer qmigrate fenced this database. Upgrade qmigrate.")
    return msgspec.json.decode(text, type=FenceRecord)


def write_fence(connection: Connection, record: FenceRecord) -> None:
    text = msgspec.json.encode(record).hex()
    connection.rows(
        f"CREATE OR REPLACE SQL SECURITY INVOKER VIEW {RECORD} AS SELECT X'{text}' AS record"
    )


def renamed_tables(connection: Connection, record: FenceRecord | None) -> dict[str, str]:
    """The present name of each table that now has another."""
    if not record or not record.renames:
        return {}
    tables = names_of(connection, "BASE TABLE")
    return {name: fenced for name, fenced in record.renames.items() if fenced in tables}


def names_of(connection: Connection, kind: str) -> set[str]:
    return {name for (name,) in connection.rows(_TABLES, kind)}


def identity_of(connection: Connection) -> str:
    if record := read_fence(connection):
        return record.source
    return f"mysql:{connection.value('SELECT @@server_uuid')}/{connection.database}"
