"""Whether a state's assignments still pass the filter for ready jobs."""

from collections.abc import Callable, Iterable
from operator import eq, ne
from typing import Any

from qmigrate.plan.filters import Filter
from qmigrate.plan.queue import State, tested_fields

_SOME_TIME = object()
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "$eq": eq,
    "$ne": ne,
    # `<>` on text is translated as below or above.
    "$lt": lambda value, bound: type(value) is type(bound) and value < bound,
    "$gt": lambda value, bound: type(value) is type(bound) and value > bound,
    "$in": lambda value, options: value in options,
    "$nin": lambda value, options: value not in options,
    "$type": lambda value, _: value is not None,
}


def stays_ready(state: State, ready: State, computed_times: Iterable[str] = ()) -> bool:
    """Whether the claim takes a job in this state too, now or later."""
    marks = tested_fields(ready.filter) & {*state.assigned}
    times = (*state.now, *computed_times)
    values = state.set | dict.fromkeys(state.clear) | dict.fromkeys(times, _SOME_TIME)
    return bool(marks & {*state.set}) and marks <= {*values} and _passes(ready.filter, values)


def _passes(condition: Filter, values: dict[str, Any]) -> bool:
    """Tests of other fields count as passed, and tests that cannot be told as failed."""

    def passes(name: str, test: Any) -> bool:
        if name in ("$and", "$or"):
            return (all if name == "$and" else any)(_passes(part, values) for part in test)
        if name not in values:  # a time gets old enough in the end
            known = tested_fields({name: test}) & {*values}
            return all(values[field] is _SOME_TIME for field in known)
        tests = test if isinstance(test, dict) else {"$eq": test}
        return all(
            operator in _TESTS and _TESTS[operator](values[name], operand)
            for operator, operand in tests.items()
        )

    return all(passes(name, test) for name, test in condition.items())
