"""Reading the MongoDB filters that a plan holds."""

from typing import Any, TypeAlias

Filter: TypeAlias = dict[str, Any]

PARTIAL_DEPTH = 3  # levels of $and and $or that a partial index may have
_PARTIAL_OPERATORS = {"$eq", "$in", "$all", "$gt", "$gte", "$lt", "$lte", "$type", "$exists"}


def conjuncts(where: Filter) -> list[Filter]:
    """The conditions that must all hold, each with one key."""
    found = []
    for key, value in where.items():
        found += [p for each in value for p in conjuncts(each)] if key == "$and" else [{key: value}]
    return found


def beyond_an_index(where: Filter) -> str | None:
    """The first operator that a partial index does not accept."""
    for key, test in where.items():
        if key in ("$and", "$or"):
            found = [operator for part in test if (operator := beyond_an_index(part))]
        elif key.startswith("$"):
            found = [key]
        elif isinstance(test, dict) and not test.get("$exists", True):
            found = ["$exists: false"]
        else:
            names = test if isinstance(test, dict) else ()
            found = [name for name in names if name[:1] == "$" and name not in _PARTIAL_OPERATORS]
        if found:
            return found[0]
    return None


def depth(where: Filter) -> int:
    """Levels of $and and $or. Several keys in one filter are an $and."""
    inner = [
        1 + max(map(depth, test)) if key in ("$and", "$or") else 0 for key, test in where.items()
    ]
    return max(inner, default=0) + (len(where) > 1)
