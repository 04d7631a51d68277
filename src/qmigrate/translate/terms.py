"""SQL values: columns and what is computed from them, as aggregation expressions."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from sqlglot import exp

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Kind, SqlColumn, SqlType, Table
from qmigrate.plan.model import EXACT, Collection
from qmigrate.translate.constants import DAY, Constant, Interval, constant_of, to_bson
from qmigrate.translate.filters import ALWAYS, NEVER, Filter, absent, all_of, any_of, present
from qmigrate.translate.sql import Untranslatable, bare, call, casts_to, is_now, unknown

INTEGERS = ("int16", "int32", "int64")
NUMBERS = (*INTEGERS, "numeric", "float64")  # MongoDB computes with these as SQL does
TIMES = ("timestamptz", "timestamp", "date")

_ARITHMETIC = {exp.Add: "$add", exp.Sub: "$subtract", exp.Mul: "$multiply", exp.Mod: "$mod"}
_TRIMS = {"": "$trim", "BOTH": "$trim", "LEADING": "$ltrim", "TRAILING": "$rtrim"}
_JSON_TYPES = {
    "object": "object", "array": "array", "string": "string", "bool": "boolean", "null": "null",
    "missing": None,
}  # fmt: skip


@dataclass(frozen=True)
class Scope:
    """The table that SQL speaks of, and the collection that it becomes."""

    catalog: Catalog
    collection: Collection
    checking: bool = False  # for a validator: any operator will do, but not the clock
    value: str | None = None  # the column that a domain's VALUE stands for
    spelled_alike: bool = False  # the program that compares a word also wrote it

    @property
    def table(self) -> Table:
        if table := self.catalog.table_of(self.collection):
            return table
        raise Untranslatable("its collection has no table")

    def column(self, name: str) -> SqlColumn:
        """SQL folds the case of a name without quotes."""
        columns = self.table.columns
        for spelling in (name, name.lower()):
            if found := [column for column in columns if column.name == spelling]:
                return found[0]
        if found := [column for column in columns if column.name.lower() == name.lower()]:
            return found[0]
        raise Untranslatable(f"{self.table.name} has no column {name}")

    def field(self, column: str) -> str:
        if column not in self.collection.columns or self.collection.columns[column].exclude:
            raise Untranslatable(f"the plan leaves out the column {column}")
        return self.collection.field_of(column)


@dataclass(frozen=True)
class Term:
    type: SqlType
    value: Any  # null or missing where SQL's is NULL. An interval is a number of microseconds.
    null: Filter
    present: Filter
    field: str | None = None  # when the term is a stored field as it stands
    column: SqlColumn | None = None  # whose collation applies
    remainder: Any = 0  # a time's leftover microseconds
    zone: str | None = None

    def giving(self, kind: Kind, value: Any, *others: "Term") -> "Term":
        """The result of a function that is NULL when any of its arguments is."""
        terms = (self, *others)
        null = any_of(*(term.null for term in terms))
        return Term(SqlType(kind, kind), value, null, all_of(*(term.present for term in terms)))


def term_of(node: exp.Expr, scope: Scope, like: Term | None = None) -> Term:
    """`like` lends its type to a constant."""
    node = bare(node)
    if constant := constant_of(node):
        return constant_term(constant, like)
    if is_now(node):
        if scope.checking:
            raise Untranslatable("it depends on the clock, so rows that once passed may fail now")
        return Term(SqlType("timestamptz", "timestamptz"), "$$NOW", NEVER, ALWAYS)
    match node:
        case exp.Column():
            name = node.name if node.this.args.get("quoted") else node.name.lower()
            return column_term(scope.column(scope.value or name), scope)
        case exp.Cast() if casts_to(node.to, "int") and isinstance(bare(node.this), exp.Is):
            return _null_count(bare(node.this), scope)
        case exp.Cast():
            return _cast(node, term_of(node.this, scope), scope)
        case exp.Add() | exp.Sub() | exp.Mul() | exp.Mod() | exp.Pow():
            return _arithmetic(node, scope)
        case exp.Coalesce() | exp.Greatest() | exp.Least():
            return _choice(node, scope)
    return _function(node, scope)


def column_term(column: SqlColumn, scope: Scope) -> Term:
    field = scope.field(column.name)
    planned = scope.collection.columns[column.name]
    stored = planned.stored_type
    null = absent(field, stored) if column.nullable else NEVER
    not_null = present(field, stored) if column.nullable else ALWAYS
    if scope.spelled_alike:
        column = replace(column, bytewise_equal=True)
    term = Term(column.type, f"${field}", null, not_null, field, column, zone=planned.zone)
    if planned.as_ and stored != planned.type:
        # Still tested for NULL, but no longer compared.
        return replace(term, type=SqlType("other", f"{column.name}, stored as {planned.as_}"))
    if column.type.padded:
        return replace(term, value={"$rtrim": {"input": term.value, "chars": " "}})
    if column.type.kind in ("timestamptz", "timestamp"):
        return replace(term, remainder={"$ifNull": [f"${EXACT}.{field}", 0]})
    if column.type.kind == "interval":
        days = {"$add": [{"$multiply": [f"${field}.months", 30]}, f"${field}.days"]}
        total = {"$add": [{"$multiply": [days, DAY]}, f"${field}.microseconds"]}
        return replace(term, value=total, field=None)
    return term


def constant_term(constant: Constant, like: Term | None = None) -> Term:
    value = constant.value
    if isinstance(value, Interval):
        return Term(SqlType("interval", "interval"), value.total, NEVER, ALWAYS)
    kind: Kind = "bool" if isinstance(value, bool) else "text"
    if isinstance(value, Decimal):
        kind = "int64" if isinstance(to_bson(constant, SqlType("numeric", "")), int) else "numeric"
    sql_type = SqlType(kind, kind)
    if like and (kind == "text" or like.type.kind in ("float64", "bool")):
        sql_type = like.type
    if value is None:
        return Term(sql_type, None, ALWAYS, NEVER)
    stored, remainder = to_bson(constant, sql_type, like.zone if like else None), 0
    if sql_type.kind == "interval":
        stored = Interval(**stored).total
    elif sql_type.kind in TIMES:
        remainder = stored.microsecond % 1000
        stored = stored.replace(microsecond=stored.microsecond - remainder)
    elif isinstance(stored, dict | list) or (isinstance(stored, str) and stored.startswith("$")):
        stored = {"$literal": stored}
    return Term(sql_type, stored, NEVER, ALWAYS, remainder=remainder)


def terms_of(nodes: list[exp.Expr], scope: Scope) -> list[Term]:
    """Operands that share a type."""
    typed = [None if constant_of(node) else term_of(node, scope) for node in nodes]
    like = next(filter(None, typed), None)
    return [term or term_of(node, scope, like) for term, node in zip(typed, nodes, strict=True)]


def _cast(node: exp.Cast, term: Term, scope: Scope) -> Term:
    """Only casts that lose nothing, which are those that SQL inserts by itself."""
    kind, to = term.type.kind, node.to
    if to.expressions:
        raise unknown(node, scope.catalog.dialect)
    if kind == "text" and casts_to(to, "text", "varchar"):
        field = None if term.type.padded else term.field
        return replace(term, type=SqlType("text", "text"), field=field)
    widens = {
        "int16": ("smallint", "int", "bigint", "decimal", "double"),
        "int32": ("int", "bigint", "decimal", "double"),
        "int64": ("bigint", "decimal"),
        "numeric": ("decimal",),
        "float32": ("float", "double"),
        "float64": ("double",),
        "date": ("date", "timestamp", "timestamptz"),
        "timestamp": ("timestamp",),
        "timestamptz": ("timestamptz",),
        "bool": ("boolean",),
        "uuid": ("uuid",),
        "jsonb": ("jsonb",),
        "interval": ("interval",),
    }
    if casts_to(to, *widens.get(kind, ())) and kind in widens:
        as_double = kind in INTEGERS and casts_to(to, "double")
        return replace(term, type=SqlType("float64", "float64")) if as_double else term
    if to.sql(scope.catalog.dialect).lower() == term.type.name.lower():
        return term
    raise unknown(node, scope.catalog.dialect)


def _null_count(test: exp.Expr, scope: Scope) -> Term:
    """(column IS NOT NULL)::int, as checks add them up to say "exactly one of these"."""
    if not isinstance(test.expression, exp.Null):
        raise unknown(test, scope.catalog.dialect)
    return _count([term_of(test.this, scope)], nulls=not test.args.get("negate"))


def _count(terms: list[Term], nulls: bool) -> Term:
    counts = [{"$cond": [_is_present(term), int(not nulls), int(nulls)]} for term in terms]
    return Term(SqlType("int32", "integer"), {"$add": counts}, NEVER, ALWAYS)


def _arithmetic(node: exp.Binary, scope: Scope) -> Term:
    left, right = terms_of([node.left, node.right], scope)
    kinds = {left.type.kind, right.type.kind}
    operator = _ARITHMETIC.get(type(node), "$pow")
    value = {operator: [left.value, right.value]}
    if kinds <= set(INTEGERS) and operator != "$pow":
        return left.giving("int64", value, right)
    inexact = operator == "$mod" or (operator == "$pow" and scope.checking)
    if kinds <= set(NUMBERS) and not kinds >= {"numeric", "float64"} and not inexact:
        return left.giving("numeric" if "numeric" in kinds else "float64", value, right)
    # A month has no fixed length, and a stored interval may hold one.
    calendar = any(_has_months(part) for part in node.walk())
    stored = any(term.column and term.type.kind == "interval" for term in (left, right))
    if "interval" in kinds and not calendar and not stored:
        if operator == "$multiply" and kinds - {"interval"} <= set(NUMBERS) and len(kinds) == 2:
            return left.giving("interval", value, right)
        if left.type.kind in TIMES and operator in ("$add", "$subtract"):
            whole = isinstance(right.value, int) and right.value % 1000 == 0
            if whole or not scope.checking:
                span = right.value // 1000 if whole else {"$divide": [right.value, 1000]}
                moved = left.giving("timestamptz", {operator: [left.value, span]}, right)
                return replace(moved, remainder=left.remainder, zone=left.zone)
    raise unknown(node, scope.catalog.dialect)


def _has_months(node: exp.Expr) -> bool:
    constant = constant_of(node) if isinstance(node, exp.Interval | exp.Cast) else None
    return bool(constant and isinstance(constant.value, Interval) and constant.value.months)


def _choice(node: exp.Expr, scope: Scope) -> Term:
    """COALESCE, GREATEST and LEAST, which pass over NULLs."""
    terms = terms_of([node.this, *node.expressions], scope)
    kinds = {term.type.kind for term in terms}
    operator = {"greatest": "$max", "least": "$min"}.get(node.key, "$ifNull")
    if operator == "$ifNull":
        exact = kinds <= {*NUMBERS, "interval", "bool"} or kinds == {"text"}
    else:
        exact = kinds <= set(INTEGERS) and scope.catalog.dialect == "postgres"
    if len(terms) < 2 or (not exact and scope.checking):
        raise unknown(node, scope.catalog.dialect)
    widest = next((term for term in terms if term.type.kind not in INTEGERS), terms[0])
    return Term(
        widest.type,
        {operator: [term.value for term in terms]},
        all_of(*(term.null for term in terms)),
        any_of(*(term.present for term in terms)),
        column=widest.column,
    )


def _function(node: exp.Expr, scope: Scope) -> Term:
    name, arguments = call(node)
    if isinstance(node, exp.Length | exp.Trim | exp.Abs | exp.Neg | exp.ArraySize):
        name, arguments = node.key, [node.this]
    if name in ("num_nulls", "num_nonnulls"):
        return _count([term_of(each, scope) for each in arguments], nulls=name == "num_nulls")
    if len(arguments) != 1:
        raise unknown(node, scope.catalog.dialect)
    term = term_of(arguments[0], scope)
    value, second = term.value, node.args.get("expression")
    match name, term.type.kind:
        case "abs", kind if kind in NUMBERS:
            return term.giving(kind, {"$abs": value})
        case "neg", kind if kind in NUMBERS:
            return term.giving(kind, {"$multiply": [value, -1]})
        case "length", "text" if scope.catalog.dialect == "postgres" or not node.args.get("binary"):
            return term.giving("int32", _unless_null(term, {"$strLenCP": value}))
        case "length" | "octet_length", "text" | "bytes" if not term.type.padded:
            return term.giving("int32", {"$binarySize": value})
        case "trim", "text" if not second:
            trimmed = {_TRIMS[node.text("position").upper()]: {"input": value, "chars": " "}}
            return replace(term.giving("text", trimmed), column=term.column)
        case "arraysize", "array" if not second:
            return term.giving("int32", _unless_null(term, _cardinality(value)))
        case "arraysize", "array" if second and second.name == "1":
            size = {"$size": {"$ifNull": [value, []]}}
            filled: Filter = {"$expr": {"$gt": [size, 0]}}
            length = {"$cond": [filled["$expr"], size, None]}
            return Term(SqlType("int32", "integer"), length, {"$expr": {"$eq": [size, 0]}}, filled)
        case "jsonb_typeof" | "json_typeof", "json" | "jsonb":
            branches = [
                {"case": {"$eq": [{"$type": value}, stored]}, "then": sql}
                for stored, sql in _JSON_TYPES.items()
            ]
            return term.giving("text", {"$switch": {"branches": branches, "default": "number"}})
    raise unknown(node, scope.catalog.dialect)


def _cardinality(array: Any) -> Any:
    """Counts through two dimensions."""
    inner = {"$cond": [{"$isArray": "$$this"}, {"$size": "$$this"}, 1]}
    return {"$sum": {"$map": {"input": array, "in": inner}}}


def _is_present(term: Term) -> Any:
    if term.type.kind in ("json", "jsonb"):
        return {"$ne": [{"$type": term.value}, "missing"]}
    return {"$gt": [term.value, None]}


def _unless_null(term: Term, value: Any) -> Any:
    return value if term.null == NEVER else {"$cond": [_is_present(term), value, None]}
