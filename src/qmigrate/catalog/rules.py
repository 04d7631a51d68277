"""The rules of a table, as SQL states them.

A rule's `partition` is the SQL condition for the rows that it covers, when it exists only on some
partitions. A rule of the whole table has none.
"""

from dataclasses import dataclass, field

from qmigrate.plan.rules import Action


@dataclass(frozen=True)
class IndexKey:
    """A column, or else an expression."""

    column: str | None
    expression: str | None = None
    descending: bool = False
    prefix: int | None = None  # only this many leading characters count


@dataclass(frozen=True)
class SqlIndex:
    """An index or a unique constraint, other than the table's key."""

    name: str
    keys: tuple[IndexKey, ...]
    unique: bool = False
    where: str | None = None
    nulls_distinct: bool = True
    method: str = "btree"
    deferrable: bool = False
    valid: bool = True  # False after a failed concurrent build
    own_equality: bool = False  # a key's collation or operator class decides what is equal
    partition: str | None = None

    @property
    def columns(self) -> set[str]:
        return {key.column for key in self.keys if key.column}


@dataclass(frozen=True)
class ForeignKey:
    name: str
    columns: tuple[str, ...]
    to_schema: str
    to_table: str  # may be a partition, or a table that does not move
    to_columns: tuple[str, ...]
    on_delete: Action = "no action"
    on_update: Action = "no action"
    clears: tuple[str, ...] = ()  # the columns of ON DELETE SET NULL (...); empty for all
    match_full: bool = False
    deferred: bool = False  # INITIALLY DEFERRED
    # Later keys have larger numbers, and act later on a deleted row.
    created: int = field(default=0, compare=False)
    period: bool = False  # the last column must lie within the parent's ranges, not equal one
    deferrable: bool = False
    valid: bool = True
    partition: str | None = None


@dataclass(frozen=True)
class Check:
    name: str
    sql: str
    valid: bool = True
    value: str | None = None  # in a domain's check, the column that VALUE stands for
    partition: str | None = None
