"""Tables, columns and their types: what moving rows needs to know."""

from dataclasses import dataclass
from typing import Literal

from qmigrate.catalog.rules import Check, ForeignKey, SqlIndex

Kind = Literal[
    "bool", "int16", "int32", "int64", "float32", "float64", "numeric", "money",
    "text",  # also varchar, char, name, citext and enums
    "uuid", "bytes", "timestamptz", "timestamp", "date", "interval", "json", "jsonb",
    "array", "range", "composite", "hstore",
    "other",  # moves as its SQL text
]  # fmt: skip


@dataclass(frozen=True)
class SqlType:
    """A type, with domains resolved to their base at every depth."""

    kind: Kind
    name: str  # as SQL spells it in a cast, quoted, qualified and with its modifiers
    element: "SqlType | None" = None  # of an array or a range
    fields: tuple[tuple[str, "SqlType"], ...] = ()  # of a composite
    labels: tuple[str, ...] = ()  # of an enum, in order
    length: int | None = None
    digits: tuple[int, int] | None = None  # precision and scale
    precision: int | None = None  # a timestamp's digits of a second, where fewer than six
    ignore_case: bool = False
    padded: bool = False  # char(n): trailing spaces are stored, and ignored in comparisons
    unsigned: bool = False
    charset: str | None = None  # where each column has its own
    alternative: "SqlType | None" = None  # a plan's `type` may choose it: TINYINT(1) as a number


@dataclass(frozen=True)
class SqlColumn:
    name: str
    type: SqlType
    nullable: bool = True
    default: str | None = None  # SQL
    generated: str | None = None  # SQL
    sequence: str | None = None  # a serial's or identity's, as named in Catalog.sequences
    collation: str | None = None  # when it is not the database's
    bytewise_equal: bool = True  # False when the collation calls different strings equal
    bytewise_order: bool = True  # False when text does not sort by code point, as MongoDB's does
    ignore_accents: bool = False  # the collation holds é and e equal
    identity_always: bool = False  # SQL refuses a value from the caller
    on_update: str | None = None  # SQL, assigned whenever the row changes
    seen: tuple[str, ...] = ()  # a sample of a status column's values; never shown


@dataclass(frozen=True)
class Leaf:
    """A relation that stores rows: a plain table is its own one leaf."""

    schema: str
    name: str


@dataclass(frozen=True)
class Table:
    """A plain table, an inheritance child, or a partitioned root with all its leaves."""

    schema: str
    name: str
    columns: tuple[SqlColumn, ...]
    leaves: tuple[Leaf, ...]
    key: tuple[str, ...] = ()
    key_per_partition: bool = (
        False  # every leaf has this primary key, and it may repeat between leaves
    )
    key_deferrable: bool = False
    partitioned: bool = False
    inherits: tuple[str, ...] = ()  # the parents' labels
    indexes: tuple[SqlIndex, ...] = ()
    foreign_keys: tuple[ForeignKey, ...] = ()
    checks: tuple[Check, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.schema}.{self.name}"

    def column(self, name: str) -> SqlColumn:
        return next(column for column in self.columns if column.name == name)
