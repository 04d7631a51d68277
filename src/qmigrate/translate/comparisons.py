"""The documents in which a comparison is true, by SQL's order and SQL's equality."""

import operator
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal

from qmigrate.plan.model import EXACT, FIRST_DATE
from qmigrate.translate.constants import NAN, Constant, single, to_bson
from qmigrate.translate.filters import (
    ALWAYS,
    LAST_DATE,
    NEVER,
    Filter,
    Values,
    all_of,
    any_of,
)
from qmigrate.translate.sql import Untranslatable
from qmigrate.translate.terms import INTEGERS, NUMBERS, TIMES, Term, constant_term

Operator = Literal["eq", "ne", "lt", "lte", "gt", "gte"]

NEGATED: dict[Operator, Operator] = {
    "eq": "ne", "ne": "eq", "lt": "gte", "gte": "lt", "gt": "lte", "lte": "gt",
}  # fmt: skip
MIRRORED: dict[Operator, Operator] = {
    "eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "lte": "gte", "gte": "lte",
}  # fmt: skip
_HOLDS: dict[Operator, Callable[[Any, Any], Any]] = {
    "eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "lte": operator.le,
    "gt": operator.gt, "gte": operator.ge,
}  # fmt: skip
_FAMILIES = (NUMBERS, TIMES, ("float32",), ("money",), ("text",), ("bool",), ("uuid",),
             ("bytes",), ("interval",))  # fmt: skip
_INFINITIES = {"infinity": LAST_DATE, "-infinity": FIRST_DATE}


def compare_terms(op: Operator, left: Term, right: Term) -> Filter:
    if not any({left.type.kind, right.type.kind} <= set(family) for family in _FAMILIES):
        raise Untranslatable(f"MongoDB does not compare {left.type.name} as SQL does")
    if (known := all_of(left.present, right.present)) == NEVER:
        return NEVER
    for term, other in ((left, right), (right, left)):
        _require_same_meaning(op, term, other.value if other.column is None else None)
    terms = (left, right)
    keys: list[Any] = [term.value for term in terms]
    if left.type.labels and op not in ("eq", "ne"):
        keys = [{"$indexOfArray": [{"$literal": list(left.type.labels)}, key]} for key in keys]
    elif any(term.type.kind not in INTEGERS for term in terms) and _is_number(left):
        keys = [[{"$eq": [key, NAN]}, key] for key in keys]  # NaN is SQL's largest number
    elif left.type.kind in TIMES and "$$NOW" not in str(keys):
        keys = [[term.value, term.remainder] for term in terms]
    return all_of(known, {"$expr": {f"${op}": keys}})


def compare_constant(op: Operator, term: Term, constant: Constant, checking: bool) -> Filter:
    """Unless `checking`, in operators that a partial index accepts, where there are such."""
    if constant.value is None:
        return NEVER
    field, kind = term.field, term.type.kind
    if field is None or not any(kind in family for family in _FAMILIES):
        return compare_terms(op, term, constant_term(constant, term))
    if kind in TIMES and constant.value in _INFINITIES:
        return _compare_infinity(op, term, field, str(constant.value))
    value = to_bson(constant, term.type, term.zone)
    if members := term.type.labels or ((False, True) if kind == "bool" else ()):
        if value not in members:
            raise Untranslatable(f"{value} is not a label of {term.type.name}")
        rank = members.index(value)
        return Values(field, [m for at, m in enumerate(members) if _HOLDS[op](at, rank)]).filter
    _require_same_meaning(op, term, value)
    if kind in TIMES:
        return _compare_time(op, term, field, value)
    if value is NAN:
        return _compare_largest(op, term, {field: NAN}, {field: {"$gte": float("-inf")}})
    exact = constant.value
    if kind == "float32" and isinstance(exact, Decimal) and single(exact) != float(exact):
        # No real equals this constant, and `value` is its neighbour.
        if op in ("eq", "ne"):
            return NEVER if op == "eq" else term.present
        above = single(exact) > float(exact)
        op = ("gte" if above else "gt") if op[0] == "g" else ("lt" if above else "lte")
    not_a_number = {field: NAN} if _may_be_nan(term) else NEVER
    spellings = [value]
    if term.type.padded:
        short = value.rstrip(" ")
        spellings = list(dict.fromkeys([short.ljust(term.type.length or 0), short]))
    if op == "eq":
        return Values(field, spellings).filter
    if op == "ne" and checking:
        return Values(field, spellings + [None] * (term.null != NEVER), outside=True).filter
    if op == "ne":
        return all_of(
            *(
                any_of({field: {"$lt": each}}, {field: {"$gt": each}}, not_a_number)
                for each in spellings
            )
        )
    return any_of({field: {f"${op}": value}}, not_a_number if op[0] == "g" else NEVER)


def compare_constants(op: Operator, left: Constant, right: Constant) -> Filter:
    a, b = left.value, right.value
    if a is None or b is None:
        return NEVER
    numbers = isinstance(a, Decimal) and isinstance(b, Decimal) and a.is_finite() and b.is_finite()
    if not numbers and not (type(a) is type(b) is bool):
        raise Untranslatable("it compares two constants")
    return ALWAYS if _HOLDS[op](a, b) else NEVER


def _is_number(term: Term) -> bool:
    return term.type.kind in (*NUMBERS, "float32")


def _may_be_nan(term: Term) -> bool:
    kind = term.column.type.kind if term.column else term.type.kind
    return kind in ("numeric", "float32", "float64")


def _require_same_meaning(op: Operator, term: Term, other: object) -> None:
    kind, column = term.type.kind, term.column
    ordered = op not in ("eq", "ne")
    if kind == "bytes" and ordered:
        raise Untranslatable("MongoDB sorts binary values by length first")
    if kind != "text" or term.type.labels or column is None:
        return
    caseless = isinstance(other, str) and other.lower() == other.upper()
    if not column.bytewise_equal or (term.type.ignore_case and not caseless):
        raise Untranslatable(f"SQL compares {column.name} ignoring case or accents")
    if ordered and (not column.bytewise_order or term.type.ignore_case or term.type.padded):
        raise Untranslatable(f"SQL sorts {column.name} by a collation, and MongoDB by code point")


def _compare_largest(op: Operator, term: Term, same: Filter, smaller: Filter) -> Filter:
    answers = {"eq": same, "gte": same, "ne": smaller, "lt": smaller, "lte": term.present}
    return answers.get(op, NEVER)


def _compare_infinity(op: Operator, term: Term, field: str, text: str) -> Filter:
    same = {field: _INFINITIES[text], f"{EXACT}.{field}": text}
    other = all_of(term.present, {"$nor": [same]})
    return _compare_largest(op if text == "infinity" else MIRRORED[op], term, same, other)


def _compare_time(op: Operator, term: Term, field: str, moment: datetime) -> Filter:
    """Within the constant's own millisecond, the remainders decide."""
    if not 1 < moment.year < 9999:
        raise Untranslatable("it names a time so far off that other times are clamped to it")
    rest, path = moment.microsecond % 1000, f"{EXACT}.{field}"
    floor = moment.replace(microsecond=moment.microsecond - rest)
    if not rest and op in ("lt", "gte"):
        return {field: {f"${op}": floor}}
    if term.type.kind == "date" and not rest and op != "ne":
        return {field: floor if op == "eq" else {f"${op}": floor}}
    if op == "ne":
        return any_of(*(_compare_time(side, term, field, moment) for side in ("lt", "gt")))
    same = {path: rest or None}
    lower = any_of({path: None}, {path: {"$lt": rest}}) if rest else NEVER
    higher = {path: {"$gt": rest}}
    within = {"eq": same, "lt": lower, "gt": higher}
    within |= {"lte": any_of(lower, same), "gte": any_of(higher, same)}
    outside = NEVER if op == "eq" else {field: {f"${op[:2]}": floor}}
    return any_of(outside, all_of({field: floor}, within[op]))
