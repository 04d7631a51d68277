"""The one translator of SQL conditions, for partial indexes, CHECKs and claim queries.

A condition is true, false or NULL. Negation is pushed down to the comparisons, where a NULL
operand can be named, so no filter here mistakes "not true" for "false".
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from sqlglot import exp

from qmigrate.plan.decoding import MAX_NESTING, deeper_than
from qmigrate.translate.comparisons import (
    MIRRORED,
    NEGATED,
    Operator,
    compare_constant,
    compare_constants,
    compare_terms,
)
from qmigrate.translate.constants import Constant, constant_of, items_of, to_bson
from qmigrate.translate.filters import ALWAYS, NEVER, Filter, all_of, any_of, as_expression
from qmigrate.translate.patterns import from_like, from_regex
from qmigrate.translate.sql import (
    Untranslatable,
    bare,
    call,
    operator_name,
    parse,
    plain_operator,
    unknown,
)
from qmigrate.translate.terms import Scope, constant_term, term_of

MAX_STEPS = 20_000  # comparing conditions with each other doubles the work at every level

_OPERATORS: dict[type[exp.Expr] | None, Operator] = {
    exp.EQ: "eq", exp.NEQ: "ne", exp.LT: "lt", exp.LTE: "lte", exp.GT: "gt", exp.GTE: "gte",
}  # fmt: skip
_PATTERNS = (exp.Like, exp.ILike, exp.RegexpLike, exp.RegexpILike)
_CONDITIONS = (exp.Predicate, exp.Connector, exp.Not, exp.Operator, *_PATTERNS)


def to_filter(sql: str | exp.Expr, scope: Scope) -> Filter:
    """Matches where the condition is true. A query spelled so can use the index spelled so."""
    return _translate(sql, scope, _Wanted(True))


def to_check(sql: str | exp.Expr, scope: Scope) -> Filter:
    """Matches where the condition is not false, as a CHECK demands."""
    return _translate(sql, replace(scope, checking=True), _Wanted(True, or_null=True))


def to_expression(sql: str | exp.Expr, scope: Scope) -> Any:
    """The aggregation expression for a value."""
    node = bare(_parsed(sql, scope))
    if isinstance(node, exp.Case):
        branches = [
            {"case": as_expression(to_filter(when, scope)), "then": to_expression(then, scope)}
            for when, then in _cases(node)
        ]
        return {"$switch": {"branches": branches[:-1], "default": branches[-1]["then"]}}
    term = term_of(node, scope)
    if term.type.kind == "interval":
        raise unknown(node, scope.catalog.dialect)
    return term.value


def to_value(sql: str | exp.Expr, column: str, scope: Scope) -> Any:
    """A constant as that column stores it."""
    node = _parsed(sql, scope)
    if (constant := constant_of(node)) is None:
        raise unknown(node, scope.catalog.dialect)
    found = scope.column(column)
    return to_bson(constant, found.type, scope.collection.columns[found.name].zone)


@dataclass(frozen=True)
class _Wanted:
    answer: bool
    or_null: bool = False

    def __invert__(self) -> "_Wanted":
        return _Wanted(not self.answer, self.or_null)


def _parsed(sql: str | exp.Expr, scope: Scope) -> exp.Expr:
    return parse(sql, scope.catalog.dialect) if isinstance(sql, str) else sql


def _translate(sql: str | exp.Expr, scope: Scope, wanted: _Wanted) -> Filter:
    with suppress(RecursionError):
        where = _Translator(scope).where(_parsed(sql, scope), wanted)
        if not deeper_than(where, MAX_NESTING - 8):  # callers wrap it, and a plan must hold it
            return where
    raise Untranslatable("its condition is nested too deeply")


def _cases(node: exp.Expr) -> list[tuple[exp.Expr, exp.Expr]]:
    """The conditions and results of a CASE or a COALESCE. The last condition always holds."""
    if isinstance(node, exp.Coalesce):
        *early, last = [node.this, *node.expressions]
        tests = [exp.Is(this=each.copy(), expression=exp.Null(), negate=True) for each in early]
        return [*zip(tests, early, strict=True), (exp.true(), last)]
    cases = []
    for branch in node.args["ifs"]:
        when = branch.this
        if node.this:
            when = exp.EQ(this=node.this.copy(), expression=when.copy())
        cases.append((when, branch.args["true"]))
    return [*cases, (exp.true(), node.args.get("default") or exp.Null())]


class _Translator:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.steps = 0

    def where(self, node: exp.Expr, wanted: _Wanted) -> Filter:
        self.steps += 1
        if self.steps > MAX_STEPS:
            raise Untranslatable("its condition is too large")
        node = bare(node)
        if node.args.get("negate"):
            wanted = ~wanted
        match node:
            case exp.Not():
                return self.where(node.this, ~wanted)
            case exp.And() | exp.Or():
                parts = [self.where(part, wanted) for part in node.flatten()]
                return _joined(parts, isinstance(node, exp.And), wanted)
            case exp.Is():
                return self._is(node.this, bare(node.expression), wanted.answer)
            case exp.NullSafeEQ() | exp.NullSafeNEQ():
                same = isinstance(node, exp.NullSafeEQ) == wanted.answer
                return self._same(node.left, node.right, same)
            case exp.Between() if not node.args.get("symmetric"):
                low = self._compare("gte", node.this, node.args["low"], wanted)
                high = self._compare("lte", node.this, node.args["high"], wanted)
                return _joined([low, high], True, wanted)
            case exp.In() if node.expressions and not self._reads_real(node):
                parts = [self._compare("eq", node.this, item, wanted) for item in node.expressions]
                return _joined(parts, False, wanted)
            case exp.Case() | exp.Coalesce():
                return self._by_case([(w, self.where(then, wanted)) for w, then in _cases(node)])
            case exp.Operator() if op := _OPERATORS.get(plain_operator(node)):
                self._require_citext(node)
                return self._comparison(op, node, wanted)
            case exp.Operator() if operator_name(node) in ("~", "~*"):
                self._require_citext(node)
                return self._pattern(node, wanted)
            case exp.Binary() if op := _OPERATORS.get(type(node)):
                return self._comparison(op, node, wanted)
        if isinstance(node, _PATTERNS):
            return self._pattern(node, wanted)
        if isinstance(node, _CONDITIONS):
            raise unknown(node, self.scope.catalog.dialect)
        return self._compare("eq", node, Constant(True), wanted)

    def _comparison(self, op: Operator, node: exp.Binary, wanted: _Wanted) -> Filter:
        right = bare(node.right)
        name, arguments = call(right)
        if isinstance(right, exp.Any | exp.All):
            name, arguments = right.key, [right.this]
        if name not in ("any", "all"):
            return self._compare(op, node.left, right, wanted)
        array = bare(arguments[0])
        items: list[exp.Expr | Constant] = list(array.expressions)
        if constant := constant_of(array):
            items = list(items_of(constant))
        elif not isinstance(array, exp.Array):
            raise unknown(node, self.scope.catalog.dialect)
        parts = [self._compare(op, node.left, item, wanted) for item in items]
        return _joined(parts, name == "all", wanted)

    def _compare(
        self,
        op: Operator,
        left: exp.Expr,
        right: exp.Expr | Constant,
        wanted: _Wanted,
        like: exp.Expr | None = None,
    ) -> Filter:
        """`like` is the COALESCE or CASE of which `left` is one result."""
        left = bare(left)
        if isinstance(right, exp.Expr):
            right = constant_of(right) or bare(right)
        fixed = constant_of(left)
        if isinstance(left, exp.Case | exp.Coalesce):
            self.steps += 100
            results = [
                (w, self._compare(op, then, right, wanted, left)) for w, then in _cases(left)
            ]
            return self._by_case(results)
        if isinstance(right, exp.Expr) and (fixed or isinstance(right, exp.Case | exp.Coalesce)):
            return self._compare(MIRRORED[op], right, left, wanted)
        if isinstance(left, _CONDITIONS) or isinstance(right, _CONDITIONS):
            return self._compare_conditions(op, left, right, wanted)
        op = op if wanted.answer else NEGATED[op]
        if fixed and isinstance(right, Constant):
            if None in (fixed.value, right.value):
                return ALWAYS if wanted.or_null else NEVER
            return self._compare_fixed(op, fixed, right, like)
        term = term_of(left, self.scope)
        if isinstance(right, Constant):
            holds = compare_constant(op, term, right, self.scope.checking)
            null = ALWAYS if right.value is None else term.null
        else:
            other = term_of(right, self.scope)
            holds, null = compare_terms(op, term, other), any_of(term.null, other.null)
        return any_of(holds, null) if wanted.or_null else holds

    def _compare_fixed(
        self, op: Operator, left: Constant, right: Constant, like: exp.Expr | None
    ) -> Filter:
        if isinstance(like, exp.Coalesce) and isinstance(left.value, str) and op in ("eq", "ne"):
            typed = term_of(like.this, self.scope)
            if not typed.type.padded:
                a, b = (constant_term(side, typed) for side in (left, right))
                return ALWAYS if (a == b) == (op == "eq") else NEVER
        return compare_constants(op, left, right)

    def _compare_conditions(
        self, op: Operator, left: exp.Expr, right: exp.Expr | Constant, wanted: _Wanted
    ) -> Filter:
        self.steps += 20
        if isinstance(right, Constant):
            right = exp.convert(right.value)
        op = op if wanted.answer else NEGATED[op]
        return any_of(
            *(
                all_of(
                    self.where(left, _Wanted(a, wanted.or_null)),
                    self.where(right, _Wanted(b, wanted.or_null)),
                )
                for a in (True, False)
                for b in (True, False)
                if compare_constants(op, Constant(a), Constant(b)) == ALWAYS
            ),
            *(self._is(side, exp.Null(), True) for side in (left, right) if _or_null(op, wanted)),
        )

    def _is(self, node: exp.Expr, what: exp.Expr, answer: bool) -> Filter:
        node = bare(node)
        if isinstance(what, exp.Boolean):
            return self.where(node, _Wanted(what.this == answer, or_null=not answer))
        if not isinstance(what, exp.Null):
            raise unknown(what, self.scope.catalog.dialect)
        if isinstance(node, _CONDITIONS):
            sides = [self.where(node, _Wanted(each, or_null=answer)) for each in (True, False)]
            return all_of(*sides) if answer else any_of(*sides)
        if isinstance(node, exp.Case | exp.Coalesce):
            return self._by_case([(w, self._is(then, what, answer)) for w, then in _cases(node)])
        if constant := constant_of(node):
            return ALWAYS if (constant.value is None) == answer else NEVER
        term = term_of(node, self.scope)
        if term.type.kind == "composite":
            raise Untranslatable("SQL calls a composite NULL by its fields")
        return term.null if answer else term.present

    def _same(self, left: exp.Expr, right: exp.Expr, same: bool) -> Filter:
        """IS NOT DISTINCT FROM, or its opposite."""
        null = [self._is(side, exp.Null(), True) for side in (left, right)]
        if same:
            return any_of(self._compare("eq", left, right, _Wanted(True)), all_of(*null))
        known = [self._is(side, exp.Null(), False) for side in (left, right)]
        differ = self._compare("ne", left, right, _Wanted(True))
        return any_of(differ, all_of(null[0], known[1]), all_of(known[0], null[1]))

    def _by_case(self, results: list[tuple[exp.Expr, Filter]]) -> Filter:
        branches, untaken = [], ALWAYS
        for when, result in results:
            branches.append(all_of(untaken, self.where(when, _Wanted(True)), result))
            untaken = all_of(untaken, self.where(when, _Wanted(False, or_null=True)))
        return any_of(*branches)

    def _pattern(self, node: exp.Expr, wanted: _Wanted) -> Filter:
        term, pattern = term_of(node.this, self.scope), constant_of(node.expression)
        loose = term.column and not term.column.bytewise_equal
        if term.type.kind != "text" or loose or not pattern or not isinstance(pattern.value, str):
            raise unknown(node, self.scope.catalog.dialect)
        convert = from_like if isinstance(node, exp.Like | exp.ILike) else from_regex
        ignore_case = term.type.ignore_case or isinstance(node, exp.ILike | exp.RegexpILike)
        regex = convert(pattern.value, ignore_case)
        found: Filter = {"$expr": {"$regexMatch": {"input": term.value, "regex": regex}}}
        if term.field:
            found = {term.field: {"$regex": regex}}
        holds = found if wanted.answer else all_of(term.present, {"$nor": [found]})
        return any_of(holds, term.null) if wanted.or_null else holds

    def _reads_real(self, node: exp.Expr) -> bool:
        """SQL rounds the numbers in an IN list to a real column's precision, but not others."""
        reals = {c.name.lower() for c in self.scope.table.columns if c.type.kind == "float32"}
        return any(column.name.lower() in reals for column in node.find_all(exp.Column))

    def _require_citext(self, node: exp.Operator) -> None:
        """Any other operator outside pg_catalog means whatever its author chose."""
        sides = [side for side in (node.left, node.right) if not constant_of(side)]
        if not any(term_of(side, self.scope).type.ignore_case for side in sides):
            raise unknown(node, self.scope.catalog.dialect)


def _or_null(op: Operator, wanted: _Wanted) -> bool:
    """With = and <> the pairs of answers already cover a NULL on either side."""
    return wanted.or_null and op not in ("eq", "ne")


def _joined(parts: list[Filter], conjunction: bool, wanted: _Wanted) -> Filter:
    return all_of(*parts) if conjunction == wanted.answer else any_of(*parts)
