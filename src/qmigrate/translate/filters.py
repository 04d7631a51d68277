"""Building MongoDB filters that stay short enough to read, and fit to limit an index."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import product
from typing import Any

from qmigrate.plan.filters import PARTIAL_DEPTH, beyond_an_index, conjuncts, depth
from qmigrate.plan.filters import Filter as Filter
from qmigrate.plan.model import FIRST_DATE, FieldType
from qmigrate.translate.constants import NAN
from qmigrate.translate.sql import Untranslatable

ALWAYS: Filter = {}
NEVER: Filter = {"$expr": False}
LAST_DATE = datetime(9999, 12, 31, 23, 59, 59, 999_000, tzinfo=UTC)

_LOWEST: dict[FieldType, Any] = {
    "string": "", "bool": False, "uuid": b"", "binary": b"", "date": FIRST_DATE, "day": FIRST_DATE,
    "int": -math.inf, "long": -math.inf, "double": -math.inf, "decimal": -math.inf,
}  # fmt: skip
_MAX_BRANCHES = 256


def present(field: str, field_type: FieldType) -> Filter:
    """IS NOT NULL. An index cannot filter on $ne, and lookups ignore one that filters on $type."""
    if field_type == "json":
        return {field: {"$exists": True}}
    if field_type not in _LOWEST:
        return {field: {"$type": field_type}}
    in_range = {field: {"$gte": _LOWEST[field_type]}}
    if field_type in ("double", "decimal"):  # NaN lies in no range
        return {"$or": [{field: {"$type": "number"}}, in_range]}
    if field_type in ("date", "day"):  # an index cannot be listed if it names an earlier date
        return {"$or": [{field: {"$type": "date"}}, in_range]}
    return in_range


def absent(field: str, field_type: FieldType) -> Filter:
    """IS NULL."""
    if field_type == "json":
        return {field: {"$exists": False}}
    if field_type == "array":  # a test for null would also match [null]
        return {field: {"$not": {"$type": "array"}}}
    return {field: None}


@dataclass(frozen=True)
class Values:
    """A field that holds one of these values or, with `outside`, anything else."""

    field: str
    values: list[Any]
    outside: bool = False

    @property
    def filter(self) -> Filter:
        match values := _distinct(self.values):
            case []:
                return ALWAYS if self.outside else NEVER
            case [value]:
                return {self.field: {"$ne": value} if self.outside else value}
        return {self.field: {"$nin" if self.outside else "$in": values}}

    def __invert__(self) -> "Values":
        return Values(self.field, self.values, not self.outside)

    def __and__(self, other: "Values") -> "Values":
        if self.outside and other.outside:
            return Values(self.field, self.values + other.values, outside=True)
        if self.outside:
            return other & self
        kept = [value for value in self.values if (value in other.values) != other.outside]
        return Values(self.field, kept)

    def __or__(self, other: "Values") -> "Values":
        return ~(~self & ~other)


def all_of(*filters: Filter) -> Filter:
    parts, sets = _merged((part for each in filters for part in conjuncts(each)), every=True)
    if NEVER in parts:
        return NEVER
    for found in sets:
        if not found.outside and None not in found.values:
            implied = [present(found.field, field_type) for field_type in _LOWEST]
            parts = [part for part in parts if part not in implied]
    merged = {key: value for part in parts for key, value in part.items()}
    return merged if len(merged) == len(parts) else {"$and": parts}


def any_of(*filters: Filter) -> Filter:
    parts, _ = _merged((part for each in filters for part in _branches(each)), every=False)
    if ALWAYS in parts:
        return ALWAYS
    return {"$or": parts} if len(parts) > 1 else parts[0] if parts else NEVER


def for_index(where: Filter) -> Filter:
    """The same filter within a partial index's limits on operators and nesting."""
    if beyond_an_index(where):
        raise Untranslatable(
            "a partial index in MongoDB can only compare a field with constants, not with another "
            "field, a pattern or a computed value"
        )
    return any_of(*_expanded(where)) if depth(where) > PARTIAL_DEPTH else where


def as_expression(where: Filter) -> Any:
    """A filter from this package, as an aggregation expression."""
    parts = conjuncts(where)
    if len(parts) != 1:
        return {"$and": [as_expression(part) for part in parts]}
    ((key, test),) = parts[0].items()
    if key in ("$or", "$nor"):
        either = {"$or": [as_expression(branch) for branch in test]}
        return either if key == "$or" else {"$not": [either]}
    if key == "$expr":
        return test
    value = {"$ifNull": [f"${key}", None]}
    if found := _as_values(parts[0]):
        among = {"$in": [value, {"$literal": found.values}]}
        return {"$not": [among]} if found.outside else among
    ((operator, operand),) = test.items()
    if operator in ("$gt", "$gte", "$lt", "$lte"):
        comparable = {"$not": [{"$in": [value, [None, NAN]]}]}
        return {"$and": [comparable, {operator: [value, {"$literal": operand}]}]}
    if operator == "$type":
        return {"$ne": [value, None]}
    raise Untranslatable("it chooses a value by a pattern, or by whether JSON or an array is NULL")


def _branches(where: Filter) -> list[Filter]:
    return [] if where == NEVER else where["$or"] if list(where) == ["$or"] else [where]


def _merged(parts: Iterable[Filter], every: bool) -> tuple[list[Filter], list[Values]]:
    """Without repeats, and with the lists of values for one field joined."""
    sets: dict[str, Values] = {}
    order: list[Filter | str] = []
    for part in parts:
        if (found := _as_values(part)) is None:
            order.append(part)
        elif earlier := sets.get(found.field):
            sets[found.field] = earlier & found if every else earlier | found
        else:
            sets[found.field] = found
            order.append(found.field)
    joined = [sets[each].filter if isinstance(each, str) else each for each in order]
    neutral = ALWAYS if every else NEVER
    return [part for part in _distinct(joined) if part != neutral], list(sets.values())


def _as_values(part: Filter) -> Values | None:
    match list(part.items()):
        case [(field, test)] if not field.startswith("$"):
            if not isinstance(test, dict):
                return Values(field, [test])
            match list(test.items()):
                case [("$ne", value)]:
                    return Values(field, [value], outside=True)
                case [("$in" | "$nin" as operator, values)]:
                    return Values(field, values, outside=operator == "$nin")
    return None


def _distinct(values: list[Any]) -> list[Any]:
    return list({repr(value): value for value in values}.values())


def _expanded(where: Filter) -> list[Filter]:
    """The branches of an equal filter that has no $or inside an $and."""
    choices = [
        [each for branch in part["$or"] for each in _expanded(branch)] if "$or" in part else [part]
        for part in conjuncts(where)
    ]
    if math.prod(map(len, choices)) > _MAX_BRANCHES:
        raise Untranslatable("its condition is nested too deeply for a partial index in MongoDB")
    return [all_of(*chosen) for chosen in product(*choices)]
