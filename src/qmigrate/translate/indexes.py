"""Keys, unique rules and indexes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

from sqlglot import exp

from qmigrate.catalog.rules import IndexKey, SqlIndex
from qmigrate.catalog.tables import SqlColumn, SqlType
from qmigrate.plan.filters import conjuncts
from qmigrate.plan.model import EXACT, NO_FIELD
from qmigrate.plan.rules import Index
from qmigrate.plan.validation import MAX_INDEX_KEYS
from qmigrate.plan.values import Bson
from qmigrate.translate.carried import Carried, Piece, carried, with_caveats
from qmigrate.translate.comparisons import compare_constant
from qmigrate.translate.constants import constant_of
from qmigrate.translate.filters import ALWAYS, NEVER, Filter, all_of, any_of, for_index
from qmigrate.translate.finding import Verdict
from qmigrate.translate.predicates import to_filter
from qmigrate.translate.sql import Untranslatable, bare, casts_to, parse, unknown
from qmigrate.translate.terms import Scope, column_term, term_of

_MAX_COALESCED = 3  # each doubles the number of indexes

_FOLDS = (
    "MongoDB's case-insensitive collation also treats a few look-alike characters as equal, and "
    "a lookup must pass that collation."
)
_FOLDS_ALL = "The collation also ignores case in the index's other text."
_OWN_EQUALITY = "SQL's collation or operator class may treat further values as equal."
_AT_ONCE = "It was deferrable, and is now checked at every write."
_ACCENTS = "It ignores accents too, so that collation has strength 1."
_PREFIX = "SQL compared only the start of {}. MongoDB compares all of it, and so refuses less."
_INTERVALS = "Intervals are equal only when their months, days and microseconds all are."
_JSON_PATH = "A JSON number differs from the same digits as text, and arrays count per element."


@dataclass(frozen=True)
class _Key:
    path: str
    column: SqlColumn
    descending: bool
    present: Filter
    ignore_case: bool
    # Under COALESCE: the documents whose key is NULL or the constant, which SQL holds equal.
    blank: Filter | None = None

    @property
    def in_json(self) -> bool:
        return "." in self.path


def carry_key(scope: Scope) -> Carried:
    table, collection = scope.table, scope.collection
    if not table.key:
        detail = "It has no primary key: documents get ObjectIds, and are compared as a multiset."
        return carried(scope, "key", "", Verdict.APPROXIMATE, detail)
    index = SqlIndex(
        f"{table.name}_key",
        tuple(map(IndexKey, table.key)),
        unique=not table.key_per_partition,
        deferrable=table.key_deferrable,
    )
    partition = " and the partition's name" if table.key_per_partition else ""
    detail = f"_id holds {', '.join(table.key)}{partition}."
    try:
        pieces, caveats = _translate(scope, index)
    except Untranslatable:  # an array or JSON key: _id alone keeps it unique
        pieces, caveats = [], []
    result = carried(scope, "key", "", *with_caveats(Verdict.MONGODB, detail, caveats), *pieces)
    # Queries by the fields need the index, but uniqueness needs it only to ignore case.
    folded = any(piece.value.ignore_case for piece in pieces)
    return replace(result, vital=folded or (collection.id_column is None and index.unique))


def carry_index(scope: Scope, index: SqlIndex) -> Carried:
    kind = "unique" if index.unique else "index"
    try:
        pieces, caveats = _translate(scope, index)
    except Untranslatable as reason:
        if index.unique:
            remedy = "Keep it in the application, or store a computed field and index that."
            verdict = Verdict.NEEDS_YOU
        else:
            remedy, verdict = "Queries that used it may be slower.", Verdict.APPROXIMATE
        return carried(scope, kind, index.name, verdict, f"Not carried, because {reason}. {remedy}")
    if not pieces:
        return carried(scope, kind, index.name, Verdict.MONGODB, "It needs no index of its own.")
    first = pieces[0].value
    fields = ", ".join(key for key in first.keys if not key.startswith((EXACT, NO_FIELD)))
    shape = "partial " if index.where or index.partition else ""
    shape += "unique index" if index.unique else "index"
    detail = f"{shape.capitalize()} on {fields or 'a constant'}."
    if any(not piece.value.unique for piece in pieces[1:]) and first.ignore_case:
        detail += " A second index serves exact lookups."
    elif len(pieces) > 1:
        detail += " Further indexes make NULL equal to the constant in COALESCE."
    return carried(
        scope, kind, index.name, *with_caveats(Verdict.MONGODB, detail, caveats), *pieces
    )


def _translate(scope: Scope, index: SqlIndex) -> tuple[list[Piece], list[str]]:
    if not index.valid:
        raise Untranslatable("it is marked invalid: its build failed or is still running")
    keys = [key for each in index.keys if (key := _key(scope, each))]
    _require_indexable(scope, index, keys)
    caveats = list(_caveats(index, keys)) if index.unique else []
    conditions = filter(None, (index.partition, index.where))
    try:
        where = all_of(*(to_filter(sql, scope) for sql in conditions))
        if where == NEVER:
            return [], []
        for_index(where)
    except Untranslatable:
        if index.unique:
            raise
        where, caveats = ALWAYS, ["It covers every document, as MongoDB has no such condition."]
    # Nearly all of MySQL's text ignores case, but a plain query uses no index that does.
    plain = [replace(key, ignore_case=False) for key in keys]
    by_default = scope.catalog.dialect == "mysql" and len(index.columns) == len(keys)
    if not index.unique:
        built = [_build(plain if by_default else keys, where, unique=False)] if keys else []
    else:
        distinct = [key.present for key in keys if index.nulls_distinct and key.blank is None]
        built = list(_unique(keys, all_of(where, *distinct)))
    names = [index.name, *(f"{index.name}_blank_{n}" for n in range(1, len(built)))]
    found = zip(names, built, strict=False)
    pieces = [Piece("indexes", name, each) for name, each in found if each]
    if by_default and plain != keys and (lookup := _build(plain, where, unique=False)):
        pieces += [Piece("indexes", f"{index.name}_exact", lookup)] * index.unique
    return pieces, caveats


def _unique(keys: list[_Key], where: Filter) -> Iterator[Index | None]:
    """NULL and COALESCE's constant differ as keys, so among those the key is left out."""
    coalesced = [key for key in keys if key.blank]
    if len(coalesced) > _MAX_COALESCED:
        raise Untranslatable(f"it has more than {_MAX_COALESCED} COALESCE keys")
    for count in range(len(coalesced) + 1):
        for blank in combinations(coalesced, count):
            narrowed = all_of(where, *(key.blank or ALWAYS for key in blank))
            yield _build([key for key in keys if key not in blank], narrowed, unique=True)


def _build(keys: list[_Key], where: Filter, unique: bool) -> Index | None:
    if where == NEVER:
        return None
    ignore_case = any(key.ignore_case for key in keys)
    fields: dict[str, Literal[1, -1]] = {}
    for key in keys:
        fields.setdefault(key.path, -1 if key.descending else 1)
    if "_id" in fields and not ignore_case:
        unique = False  # _id is
    if unique:
        fields |= {f"{EXACT}.{key.path}": 1 for key in keys if _has_remainder(key.column.type)}
    if list(fields) == ["_id"] and not ignore_case:
        if not where:
            return None
        # An index on _id alone cannot be partial, so a field that the filter pins leads it.
        pinned = [name for part in conjuncts(where) for name in part if name[0] not in "$_"]
        fields = {pinned[0]: 1, **fields} if pinned else fields
    if list(fields) in ([], ["_id"]):
        fields[NO_FIELD] = 1
    if len(fields) > MAX_INDEX_KEYS:
        raise Untranslatable(f"it would have more than {MAX_INDEX_KEYS} keys")
    partial = Bson(for_index(where)) if where else None
    return Index(
        keys=fields,
        unique=unique,
        where=partial,
        ignore_case=ignore_case,
        ignore_accents=unique and _ignores_accents(keys),
    )


def _ignores_accents(keys: list[_Key]) -> bool:
    texts = [key for key in keys if key.column.type.kind == "text" and not key.column.type.labels]
    return bool(texts) and all(key.column.ignore_accents for key in texts)


def _key(scope: Scope, key: IndexKey) -> _Key | None:
    """None for a constant, which tells no rows apart."""
    node: exp.Expr = exp.column(key.column or "", quoted=True)
    if key.column is None:
        node = bare(parse(key.expression or "", scope.catalog.dialect))
    if constant := constant_of(node):
        if constant.value is None:
            raise unknown(node, scope.catalog.dialect)
        return None
    folded, fallback = False, None
    while isinstance(node, exp.Lower | exp.Upper | exp.Coalesce):
        if not isinstance(node, exp.Coalesce):
            folded = True
        elif (
            fallback
            or len(node.expressions) > 1
            or not (fallback := constant_of(node.expressions[0]))
            or fallback.value is None
        ):
            raise unknown(node, scope.catalog.dialect)
        node = _without_text_cast(node.this)
    if isinstance(node, exp.JSONExtractScalar) and not fallback:
        path, column = _json_path(scope, node)
        scalar = {path: {"$type": ["string", "number", "bool"]}}
        return _Key(path, column, key.descending, any_of(scalar, {path: {"$gte": ""}}), folded)
    term = term_of(node, scope)
    if isinstance(node, exp.Column) and term.column:
        term = replace(column_term(term.column, scope), field=scope.field(term.column.name))
    if term.field is None or term.column is None:
        raise unknown(node, scope.catalog.dialect)
    blank = None
    if fallback and term.column.nullable:
        blank = any_of(term.null, compare_constant("eq", term, fallback, checking=False))
    folded = folded or term.type.ignore_case or not term.column.bytewise_equal
    return _Key(term.field, term.column, key.descending, term.present, folded, blank)


def _without_text_cast(node: exp.Expr) -> exp.Expr:
    node = bare(node)
    as_text = isinstance(node, exp.Cast) and casts_to(node.to, "text")
    return bare(node.this) if as_text else node


def _json_path(scope: Scope, node: exp.Expr) -> tuple[str, SqlColumn]:
    if isinstance(node, exp.Column):
        column = scope.column(node.name)
        if column.type.kind in ("json", "jsonb"):
            return scope.field(column.name), column
    if isinstance(node, exp.JSONExtract | exp.JSONExtractScalar):
        step = constant_of(node.expression)
        if step and isinstance(step.value, str) and step.value.replace("-", "_").isidentifier():
            path, column = _json_path(scope, bare(node.this))
            return f"{path}.{step.value}", column
    raise unknown(node, scope.catalog.dialect)


def _require_indexable(scope: Scope, index: SqlIndex, keys: list[_Key]) -> None:
    stored = {key.path: scope.collection.columns[key.column.name].stored_type for key in keys}
    lists = [key for key in keys if stored[key.path] in ("array", "json")]
    if index.unique and any(not key.in_json for key in lists):
        raise Untranslatable("MongoDB makes each element of an array unique, not the whole value")
    if len(lists) > 1:
        raise Untranslatable("MongoDB refuses a document with arrays under two keys of one index")
    by_element = index.method == "gin" and all(kind == "array" for kind in stored.values())
    if index.method not in ("btree", "hash", "brin") and not by_element:
        raise Untranslatable(f"MongoDB has no counterpart of this {index.method} index")


def _caveats(index: SqlIndex, keys: list[_Key]) -> Iterator[str]:
    if any(key.ignore_case for key in keys):
        yield _FOLDS
        if index.where or any(not k.ignore_case and k.column.type.kind == "text" for k in keys):
            yield _FOLDS_ALL
    if index.own_equality or not all(key.column.bytewise_equal for key in keys):
        yield _OWN_EQUALITY
    if _ignores_accents(keys):
        yield _ACCENTS
    yield from (_PREFIX.format(key.column) for key in index.keys if key.prefix)
    if index.deferrable:
        yield _AT_ONCE
    if any(key.column.type.kind == "interval" for key in keys):
        yield _INTERVALS
    if any(key.in_json for key in keys):
        yield _JSON_PATH


def _has_remainder(sql_type: SqlType) -> bool:
    inner = [sql_type.element] if sql_type.element else [each for _, each in sql_type.fields]
    return sql_type.kind in ("timestamptz", "timestamp") or any(map(_has_remainder, inner))
