"""Bringing MongoDB's changes back in one transaction: user triggers off, foreign keys on."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import psycopg

from qmigrate.catalog.layout import Layout
from qmigrate.source.live import Edit
from qmigrate.source.postgres.fence import PostgresFence
from qmigrate.source.postgres.reader import USERS_SEARCH_PATH
from qmigrate.source.postgres.select import leaf_name, quote, relation, typed

_ACTIONS = ("delete", "update", "insert")  # the order in which unique values come free
_ENABLE = {"O": "ENABLE", "A": "ENABLE ALWAYS", "R": "ENABLE REPLICA"}
_MOST_FAILURES = 200  # past this, looking for more takes long and tells nothing new
# The parsers of some types, such as tsvector and hstore, raise syntax or internal errors.
_ABOUT_A_VALUE = (
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.ProgrammingError,
    psycopg.InternalError,
)

_STAGE = """
    CREATE TEMPORARY TABLE _qmigrate_edits (
        number int PRIMARY KEY, step int, key text[], texts text[], changed bool[], label text
    ) ON COMMIT DROP
"""
_TRIGGERS = """
    SELECT tgrelid::regclass::text, tgname::text, tgenabled::text
    FROM pg_trigger JOIN pg_class AS c ON c.oid = tgrelid
    WHERE tgrelid = ANY (%s::oid[]) AND tgenabled <> 'D'
      AND (SELECT pronamespace FROM pg_proc WHERE oid = tgfoid) <> 'pg_catalog'::regnamespace
    ORDER BY c.relispartition
"""


class PostgresWriteBack:
    def __init__(self, fence: PostgresFence) -> None:
        self._fence, self._connection = fence, fence.connection

    def apply(self, edits: Iterable[Edit]) -> list[tuple[str, str, str]]:
        steps = self._stage(edits)
        if not steps:
            return []
        # One statement, so that foreign keys are checked once, at its end, whatever their shape.
        statement = _statement(steps)
        deletes = [n for step in steps if step.action == "delete" for n in step.numbers]
        others = [n for step in steps if step.action != "delete" for n in step.numbers]
        failures: dict[int, str] = {}
        while (others or deletes) and self._attempt(statement, others + deletes):
            # Failing that, in parts: a unique value may be freed only by a later edit. Deletes
            # go last, since their cascades take rows that have yet to move to another parent.
            before = len(others) + len(deletes)
            failures.clear()
            others = self._bisect(statement, others, failures)
            if len(others) + len(deletes) == before:
                deletes = self._bisect(statement, deletes, failures)
            if len(others) + len(deletes) == before:
                break
        else:
            return []
        named = self._connection.execute(
            "SELECT number, step, label FROM _qmigrate_edits WHERE number = ANY (%s)",
            [list(failures)],
        )
        return [
            (steps[step].layout.table.label, label, failures[number])
            for number, step, label in named
        ]

    def count(self, layout: Layout) -> int:
        ((count,),) = self._connection.execute(f"SELECT count(*) FROM {relation(layout.table, {})}")
        return int(count)

    def advance_sequences(self, positions: Mapping[str, int]) -> None:
        for oid, sequence in self._fence.read_sequences().items():
            wanted, now = positions.get(sequence.name), sequence.next_value
            if wanted is not None and (now is None or (wanted - now) * sequence.step > 0):
                self._connection.execute(
                    "SELECT setval(%s::oid::regclass, %s, false)", [oid, wanted]
                )

    def _stage(self, edits: Iterable[Edit]) -> list["_Step"]:
        steps: dict[tuple[str, str], _Step] = {}
        self._connection.execute(_STAGE)
        with self._connection.cursor().copy("COPY _qmigrate_edits FROM STDIN") as copy:
            for number, edit in enumerate(edits):
                place = (edit.layout.name, edit.action)
                step = steps.get(place) or steps.setdefault(place, _Step(len(steps), edit))
                step.numbers.append(number)
                step.touched.update(edit.values)
                texts = [edit.values.get(name) for name in step.columns]
                changed = [name in edit.values for name in step.columns]
                copy.write_row((number, step.index, list(edit.key), texts, changed, edit.label))
        self._connection.execute("ANALYZE _qmigrate_edits")
        return list(steps.values())

    def _bisect(self, statement: bytes, numbers: list[int], failures: dict[int, str]) -> list[int]:
        """Apply what can be, and return the rest."""
        if not numbers or len(failures) >= _MOST_FAILURES:
            return numbers
        if (reason := self._attempt(statement, numbers)) is None:
            return []
        if len(numbers) == 1:
            failures[numbers[0]] = reason
            return numbers
        halves = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        return [number for half in halves for number in self._bisect(statement, half, failures)]

    def _attempt(self, statement: bytes, numbers: list[int]) -> str | None:
        try:
            with self._connection.transaction():
                ((done,),) = psycopg.RawCursor(self._connection).execute(
                    statement, [numbers], prepare=False
                )
                if done == len(numbers):
                    return None
                raise psycopg.Rollback
        except psycopg.errors.InsufficientPrivilege:
            raise
        except _ABOUT_A_VALUE as error:
            rule = error.diag.constraint_name or error.diag.column_name  # the message quotes values
            return f"{type(error).__name__} on {rule}" if rule else type(error).__name__
        return "its row is gone"


class _Step:
    """All edits of one kind to one table."""

    def __init__(self, index: int, edit: Edit) -> None:
        self.index, self.layout, self.action = index, edit.layout, edit.action
        self.columns = {column.name: column for column in edit.layout.table.columns}
        self.numbers: list[int] = []
        self.touched: set[str] = set()

    def sql(self) -> str:
        table = self.layout.table
        ours = f"e.step = {self.index} AND e.number = ANY ($1::int[])"
        values = {
            quote(name): (position, typed(f"e.texts[{position}]", column.type))
            for position, (name, column) in enumerate(self.columns.items(), 1)
            if name in self.touched
        }
        if self.action == "insert":
            return (
                f"INSERT INTO {quote(table.schema, table.name)} ({', '.join(values)})"
                f" OVERRIDING SYSTEM VALUE SELECT "
                f"{', '.join(value for _, value in values.values())}"
                f" FROM _qmigrate_edits AS e WHERE {ours} ORDER BY e.number"
            )
        same = [
            f"t.{quote(name)} = {typed(f'e.key[{position}]', self.columns[name].type)}"
            for position, name in enumerate(table.key, 1)
        ] or ["t.ctid = e.key[1]::tid"]
        if self.layout.tagged:
            same.append(f"{leaf_name('t', table, {})} = e.key[{len(same) + 1}]")
        rows = f"_qmigrate_edits AS e WHERE {ours} AND {' AND '.join(same)}"
        if self.action == "delete":
            return f"DELETE FROM {relation(table, {})} AS t USING {rows}"
        changes = ", ".join(
            f"{name} = CASE WHEN e.changed[{position}] THEN {value} ELSE t.{name} END"
            for name, (position, value) in values.items()
        )
        return f"UPDATE {relation(table, {})} AS t SET {changes} FROM {rows}"


def _statement(steps: list[_Step]) -> bytes:
    ordered = sorted(steps, key=lambda step: _ACTIONS.index(step.action))
    parts = ", ".join(f"s{step.index} AS ({step.sql()} RETURNING 1)" for step in ordered)
    counts = " + ".join(f"(SELECT count(*) FROM s{step.index})" for step in ordered)
    return f"WITH {parts} SELECT {counts}".encode()


@contextmanager
def writing_back(
    fence: PostgresFence, layouts: list[Layout], patience: float
) -> Iterator[PostgresWriteBack]:
    connection = fence.connection
    with fence.locked({}, patience):
        pass  # with no fence this leaves a bare record, whose going shows the commit
    with fence.lifted(layouts, patience):
        # It waits for MongoDB between statements, perhaps through an election.
        connection.execute("SET LOCAL idle_in_transaction_session_timeout = '2min'")
        # Not session_replication_role, which would turn foreign keys off too.
        triggers = connection.execute(
            _TRIGGERS, [[each.oid for each in fence.members(layouts)]]
        ).fetchall()
        for table, name, _ in triggers:
            connection.execute(f"ALTER TABLE {table} DISABLE TRIGGER {quote(name)}")
        connection.execute(f"SET CONSTRAINTS ALL IMMEDIATE; {USERS_SEARCH_PATH}")
        yield PostgresWriteBack(fence)
        for table, name, mode in triggers:
            connection.execute(f"ALTER TABLE {table} {_ENABLE[mode]} TRIGGER {quote(name)}")
