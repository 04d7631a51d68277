"""What a reader sends and the encoder expects: the one agreement between them.

A row is in PostgreSQL's binary COPY form whatever the engine: an int16 count, then for each cell
an int32 length (-1 for NULL) and its bytes, all big-endian. The cells are a layout's slots in
order, then its tag. By kind, a cell holds:

    bool, int16, int32, int64, uuid, bytes    the value
    float32, float64                          a double
    timestamptz, timestamp / date             int64 microseconds / int32 days since 2000-01-01
    interval                                  int64 microseconds, int32 days, int32 months
    composite                                 a record of its fields
    range                                     a record of lower, upper and bounds
    array                                     a record of its dimensions' text and its elements
    anything else                             UTF-8 text; JSON for hstore

An unsigned int64 is sent as such. A value that has no such form is sent as an `Unfit` length.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import SqlColumn, SqlType, Table
from qmigrate.errors import PlanError
from qmigrate.plan.model import Collection, Column, Plan
from qmigrate.plan.rules import Owner, Reference

MICROSECONDS_BEFORE_2000 = 946_684_800_000_000
TEXT = SqlType("text", "text")
_CONVERTED = {
    "string": TEXT,
    # As a number, so that a fraction of a millisecond is seen and not rounded away.
    "milliseconds": SqlType("numeric", "numeric"),
    "date": SqlType("timestamptz", "timestamptz"),
    "date from milliseconds": SqlType("timestamptz", "timestamptz"),
}


class Unfit(IntEnum):
    ZERO_DATE = -2
    NO_SUCH_DAY = -3
    NOT_A_FLAG = -4
    NO_LABEL = -5
    NOT_UNICODE = -6
    TOO_FAR = -7


@dataclass(frozen=True)
class Rows:
    """Whole rows, and the offset at which each starts."""

    buffer: bytes
    starts: list[int]
    checked_text: bool = True  # False where the server does not vouch for UTF-8


@dataclass(frozen=True)
class Hop:
    """One foreign key on the way to an owner."""

    columns: tuple[str, ...]
    parent: Table
    parent_columns: tuple[str, ...]


@dataclass(frozen=True)
class Slot:
    """One field of a document, and the column that fills it."""

    field: str
    column: SqlColumn
    options: Column
    hops: tuple[Hop, ...] = ()  # where the column is an ancestor's

    @property
    def sent_type(self) -> SqlType:
        return _CONVERTED[self.options.as_] if self.options.as_ else self.column.type


@dataclass(frozen=True)
class Layout:
    name: str  # the collection's
    collection: Collection
    table: Table
    slots: tuple[Slot, ...]

    @property
    def tagged(self) -> bool:
        """Whether a text cell ends each row: its partition's name, or with no key its address."""
        return self.collection.key_per_partition or not self.collection.key

    @property
    def key_slots(self) -> tuple[Slot, ...]:
        own = {slot.column.name: slot for slot in self.slots if not slot.hops}
        return tuple(own[name] for name in self.collection.key)

    def keys_only(self) -> "Layout":
        return replace(self, slots=self.key_slots)


def record_fields(sql_type: SqlType) -> tuple[tuple[str, SqlType], ...]:
    """The fields of the sub-document that a composite or a range becomes."""
    if sql_type.element is None:
        return sql_type.fields
    return (("lower", sql_type.element), ("upper", sql_type.element), ("bounds", TEXT))


def layouts_of(catalog: Catalog, plan: Plan) -> list[Layout]:
    """One for each collection that has a table. The plan must fit the catalog."""
    return [
        Layout(name, collection, table, _slots(catalog, plan, collection))
        for name, collection in plan.collections.items()
        if (table := catalog.table_of(collection))
    ]


def cascades_of(parent: Layout, layouts: list[Layout]) -> list[tuple[Layout, Hop]]:
    """The children that a delete takes along, and how each refers to the parent."""
    return [
        (child, _hop(child.collection, reference, parent.collection, parent.table))
        for child in layouts
        for reference in child.collection.references.values()
        if reference.to == parent.name and reference.on_delete == "cascade"
    ]


def _hop(child: Collection, reference: Reference, parent: Collection, table: Table) -> Hop:
    return Hop(
        _column_names(child, reference.fields), table, _column_names(parent, reference.to_fields)
    )


def _slots(catalog: Catalog, plan: Plan, collection: Collection) -> tuple[Slot, ...]:
    table = _table(catalog, collection)
    own = [
        Slot(collection.field_of(column.name), column, options)
        for column in table.columns
        if not (options := collection.columns[column.name]).exclude
    ]
    copies = [
        _owner_slot(catalog, plan, collection, field, owner)
        for field, owner in collection.owners.items()
    ]
    return (*own, *copies)


def _owner_slot(catalog: Catalog, plan: Plan, child: Collection, field: str, owner: Owner) -> Slot:
    hops = []
    for name in owner.via:
        reference = child.references[name]
        parent = plan.collections[reference.to]
        hops.append(_hop(child, reference, parent, _table(catalog, parent)))
        child = parent
    (column,) = _column_names(child, (owner.field,))
    return Slot(field, hops[-1].parent.column(column), child.columns[column], tuple(hops))


def _table(catalog: Catalog, collection: Collection) -> Table:
    if table := catalog.table_of(collection):
        return table
    raise PlanError("An owner is reached through a collection that has no table. Remove it.")


def _column_names(collection: Collection, fields: tuple[str, ...]) -> tuple[str, ...]:
    by_field = {collection.field_of(name): name for name in collection.columns}
    return tuple(by_field[field] for field in fields)
