"""The SQL condition for the rows that a TTL rule would remove, to count them beforehand."""

from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo

from sqlglot import exp

from qmigrate.plan.filters import Filter, conjuncts
from qmigrate.plan.model import Collection
from qmigrate.plan.rules import Ttl
from qmigrate.translate.filters import present
from qmigrate.translate.sql import Untranslatable

_COMPARISONS = {"$eq": exp.EQ, "$gt": exp.GT, "$gte": exp.GTE, "$lt": exp.LT, "$lte": exp.LTE}
_PER_SECOND = {"date": 1, "date from milliseconds": 1000}


def expired_rows(collection: Collection, ttl: Ttl, now: datetime, dialect: str) -> tuple[str, bool]:
    """And whether it is exact. If not, it also matches rows that the rule's filter spares."""
    columns = {collection.field_of(name): name for name in collection.columns}
    options, cutoff = (
        collection.columns[columns[ttl.field]],
        now - timedelta(seconds=ttl.after_seconds),
    )
    limit: object = cutoff.astimezone(ZoneInfo(options.zone) if options.zone else UTC).strftime(
        "%F %T"
    )
    if options.as_:
        limit = int(cutoff.timestamp() * _PER_SECOND[options.as_])
    parts: list[exp.Expr] = [exp.column(columns[ttl.field], quoted=True) <= limit]
    exact = True
    try:
        parts += [_condition(ttl.where.value, collection, columns)] if ttl.where else []
    except Untranslatable:
        exact = False
    return exp.and_(*parts).sql(dialect), exact


def _condition(where: Filter, collection: Collection, columns: dict[str, str]) -> exp.Expr:
    parts: list[exp.Expr] = [exp.true()]
    for part in conjuncts(where):
        ((field, test),) = part.items()
        if field == "$or":
            parts.append(exp.or_(*(_condition(branch, collection, columns) for branch in test)))
            continue
        if field not in columns or collection.columns[columns[field]].as_:
            raise Untranslatable(field)
        column = exp.column(columns[field], quoted=True)
        if part == present(field, collection.columns[columns[field]].type):
            test = {"$type": "any"}
        tests = test if isinstance(test, dict) else {"$eq": test}
        parts += [_test(column, operator, value) for operator, value in tests.items()]
    return exp.and_(*parts)


def _test(column: exp.Column, operator: str, value: Any) -> exp.Expr:
    if operator == "$in":
        return exp.or_(exp.false(), *(_test(column, "$eq", each) for each in value))
    if operator == "$type" or (
        operator == "$gte" and isinstance(value, datetime) and value.year == 1
    ):
        return column.is_(exp.null()).not_()
    if operator == "$eq" and value is None:
        return column.is_(exp.null())
    if operator not in _COMPARISONS or not isinstance(value, str | int):
        raise Untranslatable(operator)
    return _COMPARISONS[operator](this=column.copy(), expression=exp.convert(value))
