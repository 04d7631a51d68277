"""Times that SQL states from now: `now() - interval '5 min'`, `unix_timestamp() + 90`."""

from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal

from sqlglot import exp

from qmigrate.translate.constants import Interval, constant_of, parse_interval
from qmigrate.translate.sql import Untranslatable, bare, call, is_now, uncast


@dataclass(frozen=True)
class Moment:
    seconds: float | None = 0  # from now; None when a placeholder gives them
    per_second: int = 1  # 1000 for milliseconds since 1970


def moment_of(node: exp.Expr) -> Moment | None:
    node = bare(node)
    if is_now(node) or call(node) in (("sysdate", []), ("unix_timestamp", [])):
        return Moment()
    match node:
        case exp.Cast() if not node.to.is_type("date"):
            return moment_of(node.this)
        case exp.Coalesce() if isinstance(uncast(node.this), exp.Placeholder) and node.expressions:
            return moment_of(node.expressions[-1])
        case exp.Floor() | exp.Round() | exp.Ceil() | exp.TimeToUnix():
            return moment_of(node.this)
        case exp.Extract() if node.name.lower() == "epoch":
            return moment_of(node.expression)
        case exp.Anonymous() if node.name.lower() == "unix_timestamp":
            return moment_of(node.expressions[0])
        case exp.Mul() if node.right.name == "1000" and (moment := moment_of(node.left)):
            return Moment(moment.seconds, 1000)
        case exp.Add() | exp.Sub() | exp.DateAdd() | exp.DateSub() if start := moment_of(node.this):
            span = node.expression
            if unit := node.args.get("unit"):
                span = exp.Interval(this=span.copy(), unit=unit.copy())
            if span.find(exp.Placeholder):
                return Moment(None, start.per_second)
            if (seconds := _seconds(span, start.per_second)) is not None:
                sign = 1 if isinstance(node, exp.Add | exp.DateAdd) else -1
                total = None if start.seconds is None else start.seconds + sign * seconds
                return Moment(total, start.per_second)
    return None


def _seconds(span: exp.Expr, per_second: int) -> float | None:
    span = bare(span)
    if isinstance(span, exp.Mul):
        left, right = _seconds(span.left, per_second), _seconds(span.right, 1)
        return None if left is None or right is None else left * right
    with suppress(Untranslatable):
        if isinstance(span, exp.MakeInterval):
            parts = [(unit, uncast(part)) for unit, part in span.args.items() if part]
            text = " ".join(f"{(p.expression or p).name} {unit}" for unit, p in parts)
            return parse_interval(text).total / 1e6
        match (constant := constant_of(span)) and constant.value:
            case Interval() as interval:
                return interval.total / 1e6
            case str(text):
                return parse_interval(text).total / 1e6
            case Decimal() as number:
                return float(number) / per_second
    return None
