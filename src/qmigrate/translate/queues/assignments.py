"""A SET list as the assignments that enter a state."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from sqlglot import exp

from qmigrate.plan.queue import State
from qmigrate.plan.values import Bson
from qmigrate.translate.predicates import to_expression, to_value
from qmigrate.translate.queues import vocabulary as usual
from qmigrate.translate.queues.claim_file import CannotCarry
from qmigrate.translate.queues.clauses import Clauses, is_placeholder
from qmigrate.translate.queues.job_table import COUNTS, TIMES, spelled
from qmigrate.translate.queues.moments import Moment, moment_of
from qmigrate.translate.sql import Untranslatable, uncast

READS_ANOTHER = "it reads another column that this statement sets."
_NOBODY = (exp.Literal.string(""), exp.Literal.number(0))
_NAMES_A_WORKER = re.compile("worker|by$|owner|host|consumer|node|instance|processor|runner")


@dataclass
class Assignments:
    """What is not in `state` is the runtime's own business: counting, and times to come."""

    state: State
    counted: str | None = None
    ahead: dict[str, float | None] = field(default_factory=dict)  # seconds from now
    given: list[str] = field(default_factory=list)  # set from a placeholder
    milliseconds: bool = False


def read_assignments(clauses: Clauses) -> Assignments:
    read, jobs = Assignments(State()), clauses.jobs
    lists: defaultdict[str, Any] = defaultdict(tuple)
    constants, computed = {}, {}
    for name, assignment in clauses.assignments.items():
        value, word = uncast(assignment.right), spelled(name)
        moment = moment_of(assignment.right)
        if is_placeholder(value) and _is_time(name, clauses):
            moment = Moment(None if word in (*usual.DEADLINE, *usual.DUE) else 0)
        if isinstance(value, exp.Null):
            lists["clear"] += (name,)
        elif moment and jobs.type_of(name) in TIMES:
            read.milliseconds |= moment.per_second > 1
            if moment.seconds != 0:
                read.ahead[name] = moment.seconds
            else:
                lists["heartbeat" if word in usual.HEARTBEAT else "now"] += (name,)
        elif _counts(name, value, clauses) and not read.counted:
            read.counted = name
        elif word in usual.WORKER and not value.find(exp.Column) and value not in _NOBODY:
            read.given.append(name)  # even a constant is only some worker's id
        elif not is_placeholder(value) or word in usual.STATUS:
            result = _translated(name, assignment, clauses)
            if isinstance(result, Bson):
                computed[name] = result
            else:
                constants[name] = result
        elif word in usual.ERROR:
            lists["error"] += (name,)
        else:
            read.given.append(name)
    read.state = State(set=constants, compute=computed, delete=clauses.deletes, **lists)
    return read


def worker_fields(given: list[str], clauses: Clauses) -> tuple[str, ...]:
    """A claim takes one value from its caller: the worker's id."""
    for name in given:
        can_hold_one = clauses.jobs.type_of(name) in ("string", "uuid", *COUNTS)
        if not can_hold_one or (len(given) > 1 and not _NAMES_A_WORKER.search(spelled(name))):
            raise CannotCarry(
                clauses.assignments[name],
                "a claim takes only the worker's id. Take it out; the lease has its own token.",
            )
    return tuple(given)


def _is_time(name: str, clauses: Clauses) -> bool:
    named = (*usual.LOCKED, *usual.STARTED, *usual.DEADLINE, *usual.DUE, *usual.UPDATED)
    return clauses.jobs.type_of(name) == "date" or spelled(name) in named


def _counts(name: str, value: exp.Expr, clauses: Clauses) -> bool:
    """`attempts + 1`, also inside COALESCE."""
    if not isinstance(value, exp.Add) or not usual.counts_attempts(name):
        return False
    one, count = sorted(map(uncast, value.iter_expressions()), key=lambda side: not side.is_int)
    count = count.this if isinstance(count, exp.Coalesce) else count
    return one.name == "1" and clauses.field_of(count) == name


def _translated(name: str, assignment: exp.EQ, clauses: Clauses) -> Any:
    value, jobs = assignment.right, clauses.jobs
    if value.find(exp.Placeholder):
        raise CannotCarry(assignment, "the plan needs this value. Write it in place of the ?.")
    if spelled(name) in usual.STATUS and value.find(exp.Column):
        raise CannotCarry(assignment, "give each new state a statement of its own.")
    read = {clauses.field_of(column) for column in value.find_all(exp.Column)}
    # A back-off is worked out before the other assignments, as in SQL; `compute` comes after.
    is_backoff = spelled(name) in usual.DUE and not clauses.locks
    if read & (clauses.assignments.keys() - {name}) and not is_backoff:
        raise CannotCarry(assignment, READS_ANOTHER)
    try:
        if read or value.find(exp.Case):
            return Bson(to_expression(value, jobs.scope))
        constant = to_value(value, jobs.column_of(name), jobs.scope)
    except Untranslatable as error:
        raise CannotCarry(assignment, f"{error}. Set it in the job's handler.") from None
    return constant if isinstance(constant, int | float | str) else Bson({"$literal": constant})
