"""A queue's `running` filter as a SQL condition, by which a fence tells a claim."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any

from qmigrate.catalog.layout import Layout
from qmigrate.errors import PlanError

_OPERATORS = {"$eq": "=", "$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
_NEGATIONS = {"$ne": "$eq", "$nin": "$in"}


def to_condition(
    query: Mapping[str, Any],
    layout: Layout,
    column: Callable[[str], str],
    literal: Callable[[str], str],
) -> str:
    """Never NULL. `column` and `literal` spell a column's name and a text in the engine's way."""
    names = {
        slot.field: slot.column.name
        for slot in layout.slots
        if not slot.hops and not slot.options.as_
    }

    def refuse(part: str) -> PlanError:
        return PlanError(
            f"Running jobs of {layout.name} cannot be found in SQL, because running.where uses "
            f"{part}. Simplify it, or choose --running requeue or --running keep."
        )

    def constant(value: Any) -> str:
        if isinstance(value, bool | int | float):
            return str(value)
        return literal(value.isoformat() if isinstance(value, datetime) else str(value))

    def test(name: str, operator: str, value: Any) -> str:
        if operator in _NEGATIONS:
            return f"NOT ({test(name, _NEGATIONS[operator], value)})"
        if operator == "$not":
            return f"NOT ({field(name, value)})"
        if operator == "$in":
            return " OR ".join(test(name, "$eq", each) for each in value) or "false"
        if value is None or (operator, value) in (("$exists", False), ("$type", "null")):
            return f"{name} IS NULL"
        if operator in ("$type", "$exists") or (operator == "$gte" and _is_lowest(value)):
            return f"{name} IS NOT NULL"
        if operator not in _OPERATORS:
            raise refuse(operator)
        return f"({name} {_OPERATORS[operator]} {constant(value)}) IS TRUE"

    def field(name: str, value: Any) -> str:
        tests = value if isinstance(value, dict) else {"$eq": value}
        return " AND ".join(f"({test(name, *each)})" for each in tests.items())

    def clause(key: str, value: Any) -> str:
        if key in ("$and", "$or", "$nor"):
            joined = (" AND " if key == "$and" else " OR ").join(map(condition, value))
            return f"NOT ({joined})" if key == "$nor" else joined
        if key not in names:
            raise refuse(key)
        return field(column(names[key]), value)

    def condition(part: Mapping[str, Any]) -> str:
        return "(" + " AND ".join(f"({clause(*each)})" for each in part.items()) + ")"

    return condition(query)


def _is_lowest(value: Any) -> bool:
    """A partial index spells IS NOT NULL as a range from the lowest value of the type."""
    if isinstance(value, datetime):
        return value.replace(tzinfo=None) == datetime.min
    return (
        value is False or (isinstance(value, str | bytes) and not value) or value == float("-inf")
    )
