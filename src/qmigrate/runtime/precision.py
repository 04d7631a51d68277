"""Times for a column that keeps fewer digits of a second than a clock gives.

A given time is rounded, as in SQL. The present is cut instead, so that a new job is due at once.
"""

from datetime import datetime, timedelta
from typing import Any

from qmigrate.plan.model import Column

_NOW = "$$NOW"


def rounded(column: Column, moment: datetime) -> datetime:
    try:
        return cut(column, moment + timedelta(microseconds=_step(column) // 2))
    except OverflowError:  # the last date stands for infinity
        return moment


def cut(column: Column | None, moment: datetime) -> datetime:
    return moment - timedelta(microseconds=moment.microsecond % _step(column))


def on_server(column: Column | None, moment: Any = _NOW) -> Any:
    """The same for an aggregation expression."""
    if (milliseconds := _step(column) // 1000) <= 1:
        return moment
    date = moment if moment == _NOW else {"$add": [moment, milliseconds // 2]}
    return {"$dateTrunc": {"date": date, "unit": "millisecond", "binSize": milliseconds}}


def _step(column: Column | None) -> int:
    """In microseconds."""
    if column is None or column.precision is None or column.stored_type != "date":
        return 1
    return int(10 ** (6 - column.precision))
