"""What each condition of a claim is for: readiness, due time, route, group or time-out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sqlglot import exp

from qmigrate.plan.queue import Due, Timeout, tested_fields
from qmigrate.translate.filters import Filter
from qmigrate.translate.predicates import to_filter
from qmigrate.translate.queues import vocabulary as usual
from qmigrate.translate.queues.claim_file import CannotCarry
from qmigrate.translate.queues.clauses import Clauses, is_placeholder, terms
from qmigrate.translate.queues.job_table import COUNTS, TIMES, spelled
from qmigrate.translate.queues.moments import Moment, moment_of
from qmigrate.translate.sql import Untranslatable, bare, call, uncast

_LOCKS = ("pg_try_advisory_xact_lock", "pg_try_advisory_lock", "get_lock")
_YES = (exp.true(), exp.Literal.number(1))
_MIRRORED: dict[type[exp.Expr], type[exp.Binary]] = {exp.GT: exp.LT, exp.GTE: exp.LTE}


@dataclass
class Conditions:
    clauses: Clauses
    stamped: tuple[str, ...]  # the times that a claim sets
    marks: Mapping[str, object] = field(default_factory=dict)  # and its constants
    ready: list[Filter] = field(default_factory=list)
    due: Due | None = None
    route: list[str] = field(default_factory=list)
    group: list[str] = field(default_factory=list)
    timeout: Timeout | None = None
    limits: dict[str, int | str] = field(default_factory=dict)  # attempts < limit, by field
    milliseconds: bool = False

    def read(self, condition: exp.Expr) -> None:
        condition = _smaller_first(bare(condition))
        readers = (self._read_due, self._read_route, self._read_group, self._read_stale_branch)
        if not any(reader(condition) for reader in readers):
            self.ready.append(translated(condition, self.clauses))
            for branch in terms(condition, exp.Or):
                for part in terms(branch):
                    self._note_limit(_smaller_first(part))

    def passed(self, condition: exp.Expr) -> tuple[str, Moment] | None:
        """The field and the moment of `field <= moment`."""
        condition = _smaller_first(bare(condition))
        if not isinstance(condition, exp.LT | exp.LTE):
            return None
        left, right = condition.left, condition.right
        if isinstance(left, exp.Add) and not left.right.find(exp.Column):
            left, right = left.this, exp.Sub(this=right.copy(), expression=left.expression.copy())
        name = self.clauses.field_of(left)
        if not name or self.clauses.jobs.type_of(name) not in TIMES:
            return None
        moment = moment_of(right)
        if is_placeholder(right):
            is_now = spelled(name) in (*usual.DUE, *usual.DEADLINE)
            moment = Moment() if is_now else Moment(None) if name in self.stamped else None
        self.milliseconds |= bool(moment and moment.per_second > 1)
        return (name, moment) if moment else None

    def stale(self, condition: exp.Expr) -> Timeout | None:
        """The time-out in a condition that picks jobs whose claim is too old."""
        for part in terms(condition):
            name, moment = self.passed(part) or ("", Moment())
            if name in self.stamped:
                if moment.seconds is None or moment.seconds > 0:
                    raise CannotCarry(part, "write the age out, as in now() - interval '5 minute'.")
                return Timeout(field=name, seconds=abs(moment.seconds))
        return None

    def _read_due(self, condition: exp.Expr) -> bool:
        branches = terms(condition, exp.Or)
        nulls = [self.clauses.field_of(b.this) for b in branches if _is_null_test(b)]
        times = [branch for branch in branches if not _is_null_test(branch)]
        if self.due or len(times) != 1:
            return False
        test = _smaller_first(times[0]).copy()
        if isinstance(either := test.this, exp.Coalesce) and len(either.expressions) == 1:
            if moment_of(either.expressions[0]) != Moment() or not isinstance(test, exp.LTE):
                return False
            nulls.append(self.clauses.field_of(either.this))
            either.replace(either.this)
        name, moment = self.passed(test) or ("", Moment(None))
        # A claim that pushes its due time ahead makes that a lease; so does one that sets a lock.
        is_lock = name in self.stamped and spelled(name) in (*usual.DEADLINE, *usual.LOCKED)
        if moment.seconds != 0 or {*nulls} - {name} or (is_lock and nulls):
            return False
        self.due = Due(field=name, null_is_due=bool(nulls))
        return True

    def _read_route(self, condition: exp.Expr) -> bool:
        """`queue = ?`, `queue IN (?)`, `queue = ANY(?)`, and each after `? IS NULL OR`."""
        optional = [b for b in terms(condition, exp.Or) if not is_placeholder(b.this or b)]
        test = optional[0] if len(optional) == 1 else condition
        columns = list(test.find_all(exp.Column))
        if not isinstance(test, exp.EQ | exp.In) or len(columns) != 1:
            return False
        if not test.find(exp.Placeholder) or test.find(exp.Select):
            return False
        name = self.clauses.field_of(columns[0]) or ""
        if columns[0].parent is not test or name in self.clauses.assignments:
            return False
        if spelled(name) in usual.STATUS:
            return False
        self.route.append(name)
        return True

    def _read_group(self, condition: exp.Expr) -> bool:
        branches = terms(condition, exp.Or)
        tests = [branch for branch in branches if not _is_null_test(branch)]
        fields = self._locked(tests[0]) or self._not_running(tests[0]) if len(tests) == 1 else []
        ungrouped = {self.clauses.field_of(b.this) for b in branches if _is_null_test(b)}
        if not fields or not ungrouped <= {*fields}:
            return False
        if not {*fields} >= {*self.clauses.jobs.key} != set():  # else it locks the job alone
            self.group += fields
        return True

    def _locked(self, condition: exp.Expr) -> list[str]:
        if isinstance(condition, exp.EQ | exp.Is) and condition.right in _YES:
            condition = bare(condition.left)
        if call(condition)[0] not in _LOCKS:
            return []
        columns = [c for c in condition.find_all(exp.Column, bfs=False) if c.name != "tableoid"]
        if not columns:
            raise CannotCarry(condition, "a group's lock must be computed from the job's columns.")
        return [self.clauses.field_of(column) or "" for column in columns]

    def _not_running(self, condition: exp.Expr) -> list[str]:
        """NOT EXISTS or NOT IN over the running jobs that have the same key."""
        inner = bare(condition.this) if isinstance(condition, exp.Not) else None
        others = inner.find(exp.Select) if isinstance(inner, exp.Exists | exp.In) else None
        if not inner or not others or not others.args.get("where"):
            return []
        pairs = [(inner.this, others.selects[0])] if isinstance(inner, exp.In) else []
        claimed, is_running = self.clauses.assignments, False
        for part in terms(others.args["where"].this):
            if isinstance(part, exp.EQ) and all(
                map(self.clauses.field_of, part.iter_expressions())
            ):
                pairs.append((part.left, part.right))
                continue
            state = translated(part, self.clauses)
            is_running |= any(state == translated(each, self.clauses) for each in _fixed(claimed))
            if not tested_fields(state) <= {*claimed, *(pair[0].name for pair in pairs)}:
                return []
        same = all(left.name == right.name for left, right in pairs)
        return [self.clauses.field_of(left) or "" for left, _ in pairs if same and is_running]

    def _read_stale_branch(self, condition: exp.Expr) -> bool:
        """`ready OR (running AND claimed long ago)`: on MongoDB the reaper does the second."""
        branches = terms(condition, exp.Or)
        timeouts = [self.stale(branch) for branch in branches]
        fresh = [b for b, timeout in zip(branches, timeouts, strict=True) if not timeout]
        if not fresh or len(fresh) != len(branches) - 1:
            return False
        if any(map(self.takes_other_states, set(branches) - set(fresh))):
            return False
        self.timeout = next(filter(None, timeouts))
        for part in terms(exp.or_(*fresh)):
            self.read(part)
        return True

    def takes_other_states(self, branch: exp.Expr) -> bool:
        """`failed AND updated long ago` is a retry, and no time-out."""
        tests = (
            part
            for part in terms(branch)
            if any(self.clauses.field_of(each) in self.marks for each in part.find_all(exp.Column))
        )
        return any(
            not translated(test, self.clauses).items() <= self.marks.items() for test in tests
        )

    def _note_limit(self, condition: exp.Expr) -> None:
        if isinstance(condition, exp.LT | exp.LTE):
            name, limit = self.clauses.field_of(condition.left), uncast(condition.right)
            if name and self.clauses.jobs.type_of(name) in COUNTS:
                if limit.is_int:
                    self.limits[name] = int(limit.to_py()) + isinstance(condition, exp.LTE)
                elif isinstance(condition, exp.LT) and (other := self.clauses.field_of(limit)):
                    self.limits[name] = other


def translated(condition: exp.Expr, clauses: Clauses) -> Filter:
    if condition.find(exp.Placeholder):
        raise CannotCarry(condition, "the plan needs this value. Write it in place of the ?.")
    if condition.find(exp.Select):
        raise CannotCarry(
            condition, "a claim can look at other jobs only to skip a key that has one running."
        )
    for column in condition.find_all(exp.Column):
        clauses.field_of(column)
    try:
        return to_filter(condition, clauses.jobs.scope)
    except Untranslatable as error:
        raise CannotCarry(condition, f"{error}. Store the answer in a column.") from None


def _fixed(assignments: dict[str, exp.EQ]) -> list[exp.Expr]:
    """Conditions that hold of a job once it is claimed."""
    return [
        each
        if isinstance(uncast(each.right), exp.Literal | exp.Boolean)
        else each.left.is_(exp.null()).not_()
        for each in assignments.values()
    ]


def _is_null_test(node: exp.Expr) -> bool:
    is_test = isinstance(node, exp.Is) and not node.args.get("negate")
    return is_test and isinstance(node.expression, exp.Null)


def _smaller_first(node: exp.Expr) -> exp.Expr:
    mirrored = _MIRRORED.get(type(node))
    if mirrored and isinstance(node.expression, exp.Column):
        return mirrored(this=node.expression.copy(), expression=node.this.copy())
    return node
