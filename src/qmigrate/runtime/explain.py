"""`explain`: the commands behind claims, `consume` and `delete`, from the runtime's builders."""

from collections.abc import Iterator, Sequence

from pymongo.errors import OperationFailure

from qmigrate.errors import UsageError
from qmigrate.plan.model import EXACT, NO_FIELD, RESERVED_PREFIX, Collection, Plan
from qmigrate.plan.spelling import did_you_mean
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.consume import consume_command
from qmigrate.runtime.explain_queue import explain_queue
from qmigrate.runtime.phase import MIGRATION
from qmigrate.runtime.query_plans import indexes_used
from qmigrate.runtime.steps import cascade_commands

FORMAT_VERSION = 1

_NO_DATABASE = 26  # only mongos minds
_USUAL_MARKS = ("consumedat", "usedat", "redeemedat", "consumed", "used", "redeemed")


def explain(
    plan: Plan, db: Database | None, names: Sequence[str] = (), marks: Sequence[str] = ()
) -> Document:
    """For the named queues and collections, or all. With a database, also each step's indexes."""
    known = [*plan.queues, *plan.collections]
    fields = {field for collection in plan.collections.values() for field in collection.fields()}
    for what, wanted, among in (("queue or collection", names, known), ("field", marks, fields)):
        for name in wanted:
            if name not in among:
                raise UsageError(f"The plan has no {what} {name!r}.{did_you_mean(name, among)}")

    def step(description: str, command: Document) -> Document:
        shown = {"description": description, "command": command}
        return shown if db is None else shown | {"indexes": _indexes(db, command)}

    collections = {n: each for n, each in plan.collections.items() if not names or n in names}
    consumed = {
        name: [step(*each) for each in _consume(name, collection, marks)]
        for name, collection in collections.items()
    }
    return {
        "version": FORMAT_VERSION,
        "phase": {"find": RESERVED_PREFIX, "filter": MIGRATION, "projection": {"phase": 1}},
        "queues": {n: explain_queue(plan, n) for n in plan.queues if not names or n in names},
        "consume": {name: steps for name, steps in consumed.items() if steps},
        "delete": {n: [step(*each) for each in cascade_commands(plan, n)] for n in collections},
    }


def _indexes(db: Database, command: Document) -> list[str]:
    try:
        return indexes_used(db, command)
    except OperationFailure as error:
        if error.code != _NO_DATABASE:
            raise
        return []


def _consume(
    name: str, collection: Collection, marks: Sequence[str]
) -> Iterator[tuple[str, Document]]:
    """One command for each mark, and each unique key that a caller could hold."""
    columns = collection.fields()
    lookups = [
        tuple(field for field in index.keys if not field.startswith((EXACT, NO_FIELD)))
        for index in collection.indexes.values()
        if index.unique
    ]
    for mark, column in columns.items():
        usual = mark.lower().replace("_", "") in _USUAL_MARKS
        if mark in marks if marks else usual and column.stored_type in ("date", "bool"):
            for fields in dict.fromkeys(filter(None, [*lookups, ("_id",)])):
                where = {field: f"<{field}>" for field in fields}
                description = f"mark {mark} once, found by {', '.join(fields)}"
                yield description, consume_command(name, collection, where, mark)
