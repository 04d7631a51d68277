"""ORDER BY as a queue's sort keys."""

from msgspec.structs import replace
from sqlglot import exp

from qmigrate.plan.queue import SortKey
from qmigrate.translate.queues.claim_file import CannotCarry
from qmigrate.translate.queues.clauses import Clauses
from qmigrate.translate.sql import bare, call, uncast

_SORTABLE = ("bool", "int", "long", "double", "decimal", "string", "uuid", "date", "day")


def read_order(clauses: Clauses) -> tuple[str | SortKey, ...]:
    return tuple(_sort_key(term, clauses) for term in clauses.order)


def _sort_key(term: exp.Ordered, clauses: Clauses) -> str | SortKey:
    jobs, descending = clauses.jobs, bool(term.args.get("desc"))
    if name := clauses.field_of(term.this):
        column = jobs.table.column(jobs.column_of(name))
        if jobs.type_of(name) not in _SORTABLE or column.type.kind == "other":
            raise CannotCarry(term, f"MongoDB does not sort {column.type.name} as SQL does.")
        return jobs.sort_key(name, descending, bool(term.args.get("nulls_first")))
    names = {clauses.field_of(column) for column in term.find_all(exp.Column)}
    name = names.pop() if len(names) == 1 else None
    ranks, rest = _ranks(bare(term.this)) if name else ({}, None)
    if not name or not ranks:
        raise CannotCarry(
            term, "an index cannot sort by it. Store it in a column, and sort by that."
        )
    # Unlisted values come last, as one: right only if SQL has them there, or there are none.
    unlisted = [label for label in jobs.declared_labels(name) if label not in ranks]
    last = float("inf") if rest is None else rest
    ranks |= dict.fromkeys(unlisted if last < max(ranks.values()) else (), last)
    stray = last < max(ranks.values()) and not jobs.declared_labels(name)
    if stray or len({*ranks.values()}) < len(ranks):
        raise CannotCarry(term, "give every value of the column a rank of its own.")
    key = SortKey(
        field=name, descending=descending, ranks=tuple(sorted(ranks, key=ranks.__getitem__))
    )
    nulls_are_small = last < max(ranks.values()) or (
        rest is None and jobs.catalog.dialect == "mysql"
    )
    return replace(key, nulls="last" if descending else "first") if nulls_are_small else key


def _ranks(node: exp.Expr) -> tuple[dict[str | int, float], float | None]:
    """The rank of each listed value, and of all others, in a CASE, FIELD or array_position."""
    pairs: list[tuple[exp.Expr, exp.Expr]] = []
    rest = None
    if isinstance(node, exp.Case):
        rest = node.args.get("default")
        for branch in node.args["ifs"]:
            test = branch.this
            value = test.right if not node.this and isinstance(test, exp.EQ) else test
            pairs.append((value, branch.args["true"]))
    elif call(node)[0] == "field":
        rest = exp.Literal.number(0)
        pairs = [(v, exp.Literal.number(n)) for n, v in enumerate(node.expressions[1:], start=1)]
    elif isinstance(node, exp.ArrayPosition):
        pairs = [(v, exp.Literal.number(n)) for n, v in enumerate(uncast(node.this).expressions)]
    pairs = [(uncast(value), rank) for value, rank in pairs]
    if not all((v.is_string or v.is_int) and rank.is_int for v, rank in pairs):
        return {}, None
    if rest and not rest.is_int:
        return {}, None
    return {value.to_py(): rank.to_py() for value, rank in pairs}, rest.to_py() if rest else None
