"""The plan: which table becomes which collection, and the rules that each collection keeps."""

from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec

from qmigrate.plan.queue import Queue
from qmigrate.plan.rules import Counter, Default, Index, Owner, Reference, Ttl
from qmigrate.plan.values import Bson, Model

PLAN_VERSION = 1

EXACT = "_exact"  # what a BSON date cannot hold: leftover microseconds, or a clamped date's text
LEASE = "_lease"
PARTITION = "_partition"  # the last part of an _id whose key is unique only per partition
NO_FIELD = f"{LEASE}.none"  # an index key that no document has, and so is equal in all
RESERVED_PREFIX = "_qmigrate"

# A document of MongoDB's full 16 MiB could be stored, but never claimed.
MAX_DOCUMENT_BYTES = 16 * 1024 * 1024 - 16 * 1024
FIRST_DATE = datetime(1, 1, 1, tzinfo=UTC)  # the first that every driver reads

# "date" is an instant, which may have a remainder; "day" is a BSON date at midnight UTC.
FieldType = Literal[
    "bool", "int", "long", "double", "decimal", "string", "uuid", "binary",
    "date", "day", "json", "array", "object",
]  # fmt: skip
NUMERIC: tuple[FieldType, ...] = ("int", "long", "double", "decimal")
MAY_HAVE_REMAINDER: tuple[FieldType, ...] = ("date", "day", "array", "object")

# "date" reads a number as epoch seconds, "date from milliseconds" as epoch milliseconds.
Conversion = Literal["string", "milliseconds", "date", "date from milliseconds"]

_CONVERTED: dict[Conversion, FieldType] = {
    "string": "string",
    "milliseconds": "long",
    "date": "date",
    "date from milliseconds": "date",
}


class Column(Model, frozen=True, kw_only=True):
    """One SQL column, and the field that it becomes."""

    type: FieldType  # before any `as`
    field: str | None = None  # when it differs from the column's name
    required: bool = False
    enum: tuple[str, ...] = ()  # in SQL's order
    max_length: int | None = None
    padded: bool = False  # char(n): the runtime fills it to max_length with spaces
    digits: tuple[int, int] | None = None  # a numeric's precision and scale
    precision: Annotated[int, msgspec.Meta(ge=0, le=6)] | None = None  # a time's digits of a second
    unsigned: bool = False  # never negative; a long is then a Decimal128 from 2**63 up
    ignore_case: bool = False
    default: Default | None = None
    on_update: Literal["now"] | None = None  # what `update` assigns, unless the caller does
    exclude: bool = False
    as_: Conversion | None = msgspec.field(default=None, name="as")
    zone: str | None = None  # of a timestamp that has none
    exact: bool = True  # False drops leftover microseconds
    zero_dates: Literal["refuse", "null"] = "refuse"  # MySQL's 0000-00-00

    @property
    def stored_type(self) -> FieldType:
        return _CONVERTED[self.as_] if self.as_ else self.type


class Collection(Model, frozen=True, kw_only=True):
    """One table, with its partitions."""

    table: str | None = None  # None: the collection exists only in MongoDB
    schema: str | None = None  # None: the default schema
    key: tuple[str, ...] = ()  # column names; empty for ObjectIds
    key_per_partition: bool = False
    rows: str | None = None  # a SQL condition: only these rows move
    shard_key: dict[str, int | str] = {}  # as MongoDB writes it; plan.sharding says which are safe
    columns: dict[str, Column] = {}
    owners: dict[str, Owner] = {}  # by the field that holds the copy
    indexes: dict[str, Index] = {}
    references: dict[str, Reference] = {}
    checks: dict[str, Bson] = {}  # filters that every document must match
    ttl: dict[str, Ttl] = {}  # by index name

    @property
    def id_is_document(self) -> bool:
        """Whether _id holds the key's fields by name. MongoDB refuses an array as an _id."""
        return (
            len(self.key) > 1
            or self.key_per_partition
            or any(self.columns[name].stored_type in ("array", "json") for name in self.key)
        )

    @property
    def id_column(self) -> str | None:
        """The column that is stored as _id alone. Any other key also stays in its fields."""
        if len(self.key) != 1 or self.id_is_document:
            return None
        return None if self.columns[self.key[0]].stored_type == "date" else self.key[0]

    def field_of(self, column: str) -> str:
        return "_id" if column == self.id_column else self.columns[column].field or column

    def fields(self) -> dict[str, Column]:
        """The columns that move, by field name, in SQL's order."""
        return {
            self.field_of(name): column
            for name, column in self.columns.items()
            if not column.exclude
        }


class Selection(Model, frozen=True, kw_only=True):
    """Which tables move. A table is `name` or `schema.name`; nothing listed means all."""

    schemas: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


class Plan(Model, frozen=True, kw_only=True):
    version: int
    naming: Literal["keep", "camel"] = "keep"
    accept: tuple[str, ...] = ()  # names of findings
    source: Selection = Selection()
    counters: dict[str, Counter] = {}  # by the sequence's name
    collections: dict[str, Collection] = {}
    queues: dict[str, Queue] = {}
