"""Columns: MySQL's types and defaults in the catalog's terms."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from qmigrate.catalog.tables import Kind, SqlColumn, SqlType
from qmigrate.source.mysql.connection import Connection, literal, quote

_COLUMNS = """
    SELECT TABLE_NAME, COLUMN_NAME, DATA_TYPE, COLUMN_TYPE, IS_NULLABLE = 'YES', COLUMN_DEFAULT,
           EXTRA, GENERATION_EXPRESSION, CHARACTER_SET_NAME, COLLATION_NAME,
           CHARACTER_MAXIMUM_LENGTH, COALESCE(NUMERIC_PRECISION, DATETIME_PRECISION), NUMERIC_SCALE
    FROM information_schema.COLUMNS WHERE TABLE_SCHEMA = DATABASE() ORDER BY ORDINAL_POSITION
"""
# Any other type is text if it has a character set, and otherwise bytes, as geometry is.
_KINDS: dict[str, Kind] = {
    "tinyint": "int16", "smallint": "int32", "mediumint": "int32", "int": "int32",
    "bigint": "int64", "year": "int16", "bit": "int64", "decimal": "numeric",
    "float": "float32", "double": "float64", "json": "jsonb",
    "date": "date", "datetime": "timestamp", "timestamp": "timestamptz", "time": "interval",
}  # fmt: skip
_ESCAPES = {"0": "\0", "n": "\n", "r": "\r", "Z": "\x1a"}
_SAMPLED_ROWS, _MOST_WORDS = 10_000, 30


class _Row(NamedTuple):
    table: str
    name: str
    base: str
    declared: str
    nullable: int
    default: str | None
    extra: str
    generated: str
    charset: str | None
    collation: str | None
    length: int
    precision: int
    scale: int


def read_columns(connection: Connection, tables: dict[str, str]) -> dict[str, list[SqlColumn]]:
    """`tables` gives each table's former name by its present one, which also keys the result."""
    found = defaultdict(list)
    for row in map(_Row._make, connection.rows(_COLUMNS)):
        if row.table in tables:
            found[row.table].append(_column(connection, row, tables[row.table]))
    return found


def counter_name(table: str, column: str) -> str:
    return f"{table}.{column}"


def expression(stored: str) -> str:
    """information_schema escapes an expression once more, and takes its UTF-8 for Latin-1."""
    text = _unescaped(stored)
    try:
        return text.encode("latin-1").decode()
    except UnicodeError:
        return text


def sampled(
    connection: Connection, table: str, key: tuple[str, ...], column: SqlColumn
) -> SqlColumn:
    """With what the oldest and newest rows tell: a status's words, or that a flag is a number."""
    name, sql_type = quote(column.name), column.type
    is_status = sql_type.kind == "text" and re.search("(?i)(status|state)$", column.name)
    if not sql_type.alternative and (not is_status or sql_type.labels):
        return column
    orders = [f"ORDER BY {quote(key[0])} {way}" for way in ("ASC", "DESC")] if key else [""]
    ends = " UNION ALL ".join(
        f"(SELECT {name} FROM {quote(table)} {order} LIMIT {_SAMPLED_ROWS})" for order in orders
    )
    if sql_type.alternative:
        numbers = connection.rows(f"SELECT 1 FROM ({ends}) AS t WHERE {name} NOT IN (0, 1) LIMIT 1")
        return _as_number(column) if numbers else column
    words = connection.rows(
        f"SELECT DISTINCT CONVERT({name} USING utf8mb4) COLLATE utf8mb4_bin FROM ({ends}) AS t"
        f" WHERE CHAR_LENGTH({name}) < 64 LIMIT {_MOST_WORDS}"
    )
    return replace(column, seen=tuple(sorted(w for (w,) in words if re.fullmatch(r"[\w -]+", w))))


def _column(connection: Connection, row: _Row, table: str) -> SqlColumn:
    sql_type, stamp = _type(row), re.search(r"on update (\S+)", row.extra)
    # Only its own labels get into an ENUM, so there the collation decides nothing.
    collation = row.collation if sql_type.kind == "text" and not sql_type.labels else None
    column = SqlColumn(
        name=row.name,
        type=sql_type,
        nullable=bool(row.nullable),
        default=_default(connection, row),
        generated=expression(row.generated) if row.generated else None,
        sequence=counter_name(table, row.name) if "auto_increment" in row.extra else None,
        collation=collation,
        bytewise_equal=not (collation or "").endswith("_ci"),
        bytewise_order=not collation or bool(re.fullmatch(r"(utf8|ascii).*_bin", collation)),
        ignore_accents=bool(collation and _ignores_accents(collation)),
        on_update=stamp[1] if stamp else None,
    )
    counts = column.sequence or row.default not in (None, "0", "1")
    return _as_number(column) if counts else column


def _ignores_accents(collation: str) -> bool:
    """A language's collation holds some accented letters apart, so it is not among these."""
    return bool(re.fullmatch(r"utf\w+?_(0900_ai|general|unicode|unicode_520)_ci", collation))


def _as_number(column: SqlColumn) -> SqlColumn:
    number = column.type.alternative
    if number is None or number.kind == "bool":
        return column
    return replace(column, type=replace(number, alternative=replace(column.type, alternative=None)))


def _type(row: _Row) -> SqlType:
    kind = _KINDS.get(row.base, "text" if row.charset else "bytes")
    plain = SqlType(kind, row.declared, charset=row.charset)
    match row.base:
        case "tinyint" if row.declared == "tinyint(1)":
            return SqlType("bool", row.declared, alternative=plain)
        case "bit":
            return replace(plain, kind="bool") if row.precision == 1 else _unsigned(plain)
        case "tinyint" | "smallint" | "mediumint" | "int" | "bigint" if "unsigned" in row.declared:
            return _unsigned(replace(plain, kind="int64") if row.base == "int" else plain)
        case "decimal":
            return replace(plain, digits=(row.precision, row.scale))
        case "datetime" | "timestamp" if row.precision < 6:
            return replace(plain, precision=row.precision)
        case "char" | "varchar":
            return replace(plain, length=row.length)
        case "enum" | "set" if labels := _labels(row):
            label = replace(plain, labels=labels)
            return label if row.base == "enum" else SqlType("array", row.declared, element=label)
    return plain


def _unsigned(sql_type: SqlType) -> SqlType:
    return replace(sql_type, unsigned=True)


def _labels(row: _Row) -> tuple[str, ...]:
    """None if they may be wrong: the catalog shows a character beyond three bytes as ?."""
    if "?" in row.declared or row.charset == "binary":
        return ()
    quoted = re.findall(r"(?s)'((?:[^'\\]|''|\\.)*)'", row.declared)
    return tuple(_unescaped(label.replace("''", "'")) for label in quoted)


def _default(connection: Connection, row: _Row) -> str | None:
    """As SQL."""
    if row.default is None:
        return None
    if "DEFAULT_GENERATED" in row.extra:
        return expression(row.default)
    sql_type = _type(row)
    if row.base == "bit":
        return str(int(row.default[2:-1] or "0", 2))
    if sql_type.kind == "array":
        return f"ARRAY({', '.join(map(literal, filter(None, row.default.split(','))))})"
    doubtful = sql_type.kind in ("bytes", "float32", "timestamptz") or "?" in row.default
    if doubtful and row.default and not row.default.startswith("0000-00-00"):
        return _true_default(connection, row)
    return literal("\\x" if sql_type.kind == "bytes" else row.default)


def _true_default(connection: Connection, row: _Row) -> str:
    """The catalog cuts bytes, rounds a FLOAT, drops an emoji, and shows its creator's zone."""
    wanted, table = (
        f"DEFAULT({quote(row.name)}){' * 1e0' * (row.base == 'float')}",
        quote(row.table),
    )
    ((value,),) = connection.rows(f"SELECT {wanted} FROM {table} LIMIT 1") or connection.rows(
        f"SELECT {wanted} FROM (SELECT 1) AS _qmigrate LEFT JOIN {table} ON false"
    )
    if value is None:  # of a NOT NULL column, it takes a row to ask
        return literal(row.default or "") if row.base == "float" else "unreadable_default()"
    return literal("\\x" + value.hex() if isinstance(value, bytes) else str(value))


def _unescaped(text: str) -> str:
    return re.sub(r"(?s)\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), text)
