"""A statement's conditions, order and assignments, whichever way its parts are nested.

A claim picks rows in a subquery, a CTE or a statement of its own, and changes them in another.
As every part reads the same table, the conditions that only join the parts can be left out.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlglot import exp

from qmigrate.plan.spelling import did_you_mean
from qmigrate.translate.queues.claim_file import CannotCarry, Statement
from qmigrate.translate.queues.job_table import JobTable
from qmigrate.translate.sql import bare, uncast

_UNSUPPORTED = ("group", "having", "distinct", "offset", "windows", "qualify", "laterals")
_ROW_ADDRESSES = ("ctid", "tableoid")


@dataclass
class Clauses:
    statement: Statement
    jobs: JobTable
    conditions: list[exp.Expr] = field(default_factory=list)
    order: list[exp.Ordered] = field(default_factory=list)
    assignments: dict[str, exp.EQ] = field(default_factory=dict)  # by field
    joined_by: set[str] = field(default_factory=set)  # fields
    locks: bool = False
    deletes: bool = False

    @property
    def writes(self) -> bool:
        return self.deletes or bool(self.assignments)

    def continue_with(self, update: "Clauses") -> None:
        """Join a SELECT and the UPDATE that follows it."""
        self.assignments = update.assignments
        self.joined_by |= update.joined_by
        # The UPDATE's placeholders hold what the SELECT picked.
        self.conditions += [part for part in update.conditions if not part.find(exp.Placeholder)]
        picked = (
            c
            for part in update.conditions
            if part.find(exp.Placeholder)
            for c in part.find_all(exp.Column)
        )
        self.joined_by |= {self.field_of(column) or "" for column in picked}

    def field_of(self, node: exp.Expr | None) -> str | None:
        """The field of a bare column."""
        node = node and bare(node)
        if not isinstance(node, exp.Column):
            return None
        collection = self.jobs.collection
        if node.name not in collection.columns:
            hint = did_you_mean(node.name, collection.columns)
            raise CannotCarry(node, f"{self.jobs.table.name} has no such column.{hint}")
        if collection.columns[node.name].exclude:
            raise CannotCarry(node, "the plan leaves this column out.")
        return collection.field_of(node.name)


def read_clauses(statement: Statement, tables: Sequence[JobTable]) -> Clauses:
    tree = statement.tree
    clauses = Clauses(statement, _one_table(tree, tables))
    _spell_columns(tree, clauses.jobs)
    if union := tree.find(exp.SetOperation, exp.Window, exp.Insert):
        raise CannotCarry(union, "a claim reads one table in one order. Take this part out.")
    _read_part(tree, clauses)
    return clauses


def terms(node: exp.Expr, joiner: type[exp.Connector] = exp.And) -> list[exp.Expr]:
    node = bare(node)
    if isinstance(node, joiner):
        return [*terms(node.left, joiner), *terms(node.right, joiner)]
    return [node]


def is_placeholder(node: exp.Expr) -> bool:
    return isinstance(uncast(node), exp.Placeholder)


def _one_table(tree: exp.Expr, tables: Sequence[JobTable]) -> JobTable:
    steps = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
    named = [
        node
        for node in tree.find_all(exp.Table)
        if not isinstance(node.parent, exp.Lock | exp.Into) and node.name.lower() not in steps
    ]
    if not named:
        raise CannotCarry(tree, "it names no table. Put a group's lock in the claim's WHERE.")
    jobs = _table_named(named[0], tables)
    for node in named:
        if _table_named(node, tables) is not jobs:
            raise CannotCarry(
                node.find_ancestor(exp.Join, exp.Predicate) or node,
                f"a MongoDB claim reads one collection. Copy what it needs into {jobs.table.name}.",
            )
    return jobs


def _table_named(node: exp.Table, tables: Sequence[JobTable]) -> JobTable:
    matches = [
        jobs
        for jobs in tables
        if jobs.table.name.lower() == node.name.lower()
        and node.db.lower() in ("", jobs.table.schema.lower())
    ]
    if not matches:
        hint = did_you_mean(node.name, (jobs.table.name for jobs in tables))
        raise CannotCarry(node, f"no such table is being moved.{hint}")
    spelled = node.name if node.this.args.get("quoted") else node.name.lower()
    matches = [jobs for jobs in matches if jobs.table.name == spelled] or matches
    matches = [j for j in matches if j.table.schema == j.catalog.default_schema] or matches
    if len(matches) > 1:
        raise CannotCarry(node, "several schemas have this table. Write SCHEMA.TABLE.")
    return matches[0]


def _spell_columns(tree: exp.Expr, jobs: JobTable) -> None:
    """Give every column the catalog's letter case."""
    known = jobs.collection.columns
    by_lower = {name.lower(): name for name in known}
    for column in tree.find_all(exp.Column):
        if isinstance(name := column.this, exp.Identifier):
            written = name.name if name.quoted else name.name.lower()
            spelled = written if written in known else by_lower.get(written.lower(), written)
            column.set("this", exp.to_identifier(spelled, quoted=spelled != spelled.lower()))


def _read_part(part: exp.Expr, clauses: Clauses) -> None:
    for name in _UNSUPPORTED:
        if (clause := part.args.get(name)) and not _only_lists_keys(part, clause):
            clause = clause[0] if isinstance(clause, list) else clause
            raise CannotCarry(clause, "a claim takes the first rows of one order. Take it out.")
    for cte in part.args["with_"].expressions if part.args.get("with_") else ():
        _read_part(cte.this.unnest(), clauses)
    if isinstance(part, exp.Select) and clauses.writes:
        return  # it only shapes what the write returned
    own = list(part.walk(prune=lambda node: node is not part and _is_nested(node)))
    if any(isinstance(node, exp.Join) and _reads_table(node, clauses) for node in own):
        join = next(node for node in own if isinstance(node, exp.Join))
        raise CannotCarry(join, "a claim cannot join its table to itself. Use NOT EXISTS.")
    for node in own:
        if isinstance(node, exp.Subquery) and node.args.get("alias"):
            _read_part(node.unnest(), clauses)
        elif isinstance(node, exp.Join):
            for name in node.args.get("using") or ():
                clauses.joined_by.add(clauses.field_of(exp.column(name.name.lower())) or "")
    for condition in _conditions(own):
        if not _read_join(condition, clauses) and condition not in clauses.conditions:
            clauses.conditions.append(condition)
    clauses.locks |= bool(part.args.get("locks"))
    _read_order(part, clauses)
    if isinstance(part, exp.Update | exp.Delete):
        _read_write(part, clauses)


def _only_lists_keys(part: exp.Expr, clause: exp.Expr) -> bool:
    """DISTINCT or GROUP BY in the subquery from which a group's key is picked."""
    if not isinstance(part, exp.Select) or not part.parent or len(part.selects) != 1:
        return False
    is_distinct = isinstance(clause, exp.Distinct) and not clause.args.get("on")
    return is_distinct or (isinstance(clause, exp.Group) and clause.expressions == part.selects)


def _is_nested(node: exp.Expr) -> bool:
    return isinstance(node, exp.Select | exp.With | exp.Where)


def _reads_table(join: exp.Join, clauses: Clauses) -> bool:
    """Whether both sides of a join are the table itself."""
    parent = join.parent
    source = parent and parent.args.get("from_")
    other = source.this if source else parent
    name = clauses.jobs.table.name.lower()
    return all(isinstance(s, exp.Table) and s.name.lower() == name for s in (join.this, other))


def _conditions(own: list[exp.Expr]) -> Iterator[exp.Expr]:
    for node in own:
        if isinstance(node, exp.Where):
            yield from terms(node.this)
        elif isinstance(node, exp.Join) and node.args.get("on"):
            yield from terms(node.args["on"])


def _read_join(condition: exp.Expr, clauses: Clauses) -> bool:
    """Take in a condition that only says "the rows picked by another part"."""
    if isinstance(condition, exp.In):
        sides = [condition.args.get(name) for name in ("query", "field", "unnest")]
        left, right = condition.this, next(filter(None, [*sides, *condition.expressions]), None)
    elif isinstance(condition, exp.EQ):
        left, right = condition.left, condition.right
    else:
        return False
    columns = left.expressions if isinstance(left, exp.Tuple) else [left]
    if right is None or not all(isinstance(column, exp.Column) for column in columns):
        return False
    names = [column.name for column in columns]
    fields = {clauses.field_of(c) or "" for c in columns if c.name not in _ROW_ADDRESSES}
    if picker := right.find(exp.Select):
        if [picked.unalias().name for picked in picker.selects] != names:
            return False
        if not _identifies(fields, clauses.jobs) and not _picks_first(picker):
            return False
        _read_part(picker, clauses)
    elif not (isinstance(right, exp.Column) and left != right and _is_picked_as(right, names[0])):
        # A placeholder, a variable or a sample value stands for the picked job's key.
        own = {column.name for column in right.find_all(exp.Column)} & {
            *clauses.jobs.collection.columns
        }
        if own or not _identifies(fields, clauses.jobs):
            return False
    clauses.joined_by |= fields or {*clauses.jobs.key}
    return True


def _picks_first(select: exp.Select) -> bool:
    """Itself or through a CTE. Otherwise it asks about other jobs, and is no part of the claim."""
    steps = {cte.alias: cte for cte in select.root().find_all(exp.CTE)}
    parts = [select, *(steps[t.name] for t in select.find_all(exp.Table) if t.name in steps)]
    return any(part.find(exp.Limit, exp.Fetch, exp.Lock) for part in parts)


def _is_picked_as(column: exp.Column, name: str) -> bool:
    aliases = column.root().find_all(exp.Alias)
    return name in (column.name, *(a.this.name for a in aliases if a.alias.lower() == column.name))


def _identifies(fields: set[str], jobs: JobTable) -> bool:
    """Of a key such as (queue, id), the generated part is enough."""
    generated = {f for f in jobs.key if (d := jobs.fields[f].default) and not d.value} - {
        f for f in jobs.key if jobs.type_of(f) == "date"
    }
    return not fields or bool(jobs.key and fields >= (generated or {*jobs.key}))


def _read_order(part: exp.Expr, clauses: Clauses) -> None:
    if not (order := part.args.get("order")):
        return
    for term in order.expressions:
        if term.this.is_int and isinstance(part, exp.Select):
            picked = dict(enumerate(part.selects, start=1)).get(int(term.this.name), term.this)
            term.set("this", picked.unalias().copy())
        elif isinstance(term.this, exp.Min) and not term.args.get("desc"):
            term.set("this", term.this.this)  # a group's turn comes with its first job's
    if clauses.order and _spelled(clauses.order) != _spelled(order.expressions):
        raise CannotCarry(order, "the claim already has another order. Keep one.")
    clauses.order = order.expressions


def _spelled(order: list[exp.Ordered]) -> list[tuple[str, bool]]:
    return [(term.this.name, bool(term.args.get("desc"))) for term in order]


def _read_write(part: exp.Update | exp.Delete, clauses: Clauses) -> None:
    if clauses.writes:
        raise CannotCarry(part, "a claim is one write. Make this a statement of its own.")
    clauses.deletes = isinstance(part, exp.Delete)
    for assignment in part.expressions:
        if not isinstance(assignment, exp.EQ):
            raise CannotCarry(assignment, "write COLUMN = VALUE.")
        pairs = [(assignment.left, assignment.right)]
        if isinstance(assignment.left, exp.Tuple) and isinstance(assignment.right, exp.Tuple):
            pairs = list(zip(*(side.expressions for side in pairs[0]), strict=False))
        for column, value in pairs:
            if not (name := clauses.field_of(column)):
                raise CannotCarry(assignment, "write COLUMN = VALUE.")
            clauses.assignments[name] = exp.EQ(this=column.copy(), expression=value.copy())
