"""Parsing SQL expressions, and reading sqlglot's trees."""

from functools import lru_cache

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

MAX_SQL_LENGTH = 200_000

_OPERATORS: dict[str, type[exp.Binary]] = {
    "=": exp.EQ, "<>": exp.NEQ, "<": exp.LT, "<=": exp.LTE, ">": exp.GT, ">=": exp.GTE,
}  # fmt: skip


class Untranslatable(Exception):
    """MongoDB cannot state this exactly. The message completes "Not carried, because ..."."""


@lru_cache(16_384)
def parse(sql: str, dialect: str) -> exp.Expr:
    """The tree is shared between callers: copy it before changing it."""
    if len(sql) > MAX_SQL_LENGTH:
        raise Untranslatable(f"its SQL is longer than {MAX_SQL_LENGTH:,} characters")
    try:
        return sqlglot.parse_one(sql, read=dialect, into=exp.Condition)
    except (SqlglotError, RecursionError):
        raise Untranslatable("its SQL is beyond qmigrate's parser") from None


def unknown(node: exp.Expr, dialect: str = "postgres") -> Untranslatable:
    text = node.sql(dialect, unsupported_level=sqlglot.ErrorLevel.IGNORE)
    return Untranslatable(f"MongoDB has no exact form of {text[:120]}")


def bare(node: exp.Expr) -> exp.Expr:
    """Without parentheses."""
    while isinstance(node, exp.Paren):
        node = node.this
    return node


def uncast(node: exp.Expr) -> exp.Expr:
    """Without parentheses and casts."""
    while isinstance(node, exp.Paren | exp.Cast):
        node = node.this
    return node


def call(node: exp.Expr) -> tuple[str, list[exp.Expr]]:
    """The name and arguments of a function that sqlglot has no class for; else an empty name."""
    return (node.name.lower(), node.expressions) if isinstance(node, exp.Anonymous) else ("", [])


def casts_to(to: exp.DataType, *names: str) -> bool:
    """By sqlglot's names for types. Its own `is_type` parses each name again on every call."""
    return isinstance(to.this, exp.DType) and to.this.name.lower() in names


def plain_operator(node: exp.Operator) -> type[exp.Binary] | None:
    """The comparison that OPERATOR(schema.op) names, as PostgreSQL prints those of citext."""
    return _OPERATORS.get(operator_name(node))


def operator_name(node: exp.Operator) -> str:
    return str(node.args["operator"]).rpartition(".")[2]


def is_now(node: exp.Expr) -> bool:
    """Whether this is the current instant, as a column without a zone would hold it in UTC."""
    node = bare(node)
    name, arguments = call(node)
    if isinstance(node, exp.AtTimeZone):
        name, arguments = "timezone", [node.args["zone"], node.this]
    if name == "timezone" and len(arguments) == 2:
        return uncast(arguments[0]).name.upper() == "UTC" and is_now(arguments[1])
    if isinstance(node, exp.Cast):
        return casts_to(node.to, "timestamp", "timestamptz", "datetime") and is_now(node.this)
    return isinstance(node, exp.CurrentTimestamp | exp.Localtimestamp | exp.UtcTimestamp) or (
        name in ("now", "clock_timestamp", "statement_timestamp", "transaction_timestamp")
    )
