"""One table seen as a queue: its fields, found by what people usually call them."""

import re
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Table
from qmigrate.plan.model import Collection, Column
from qmigrate.plan.queue import SortKey
from qmigrate.translate.terms import Scope

TIMES = ("date", "int", "long", "double", "decimal")  # a number counts from 1970
COUNTS = ("int", "long")


def words(text: str) -> tuple[str, ...]:
    """Conventional names, the likeliest first, in one spelling."""
    return tuple(map(spelled, text.split()))


def spelled(name: object) -> str:
    """One spelling for claimed_at, claimedAt and IN-PROGRESS."""
    return re.sub(r"[\W_]", "", str(name)).lower()


def first_of(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    by_word = {spelled(name): name for name in names}
    return next((by_word[word] for word in wanted if word in by_word), None)


def found(*fields: str | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(field for field in fields if field))


@dataclass(frozen=True)
class JobTable:
    name: str  # the collection's
    collection: Collection
    table: Table
    catalog: Catalog

    @cached_property
    def scope(self) -> Scope:
        return Scope(self.catalog, self.collection, spelled_alike=self.catalog.dialect == "mysql")

    @cached_property
    def fields(self) -> dict[str, Column]:
        return self.collection.fields()

    @cached_property
    def key(self) -> tuple[str, ...]:
        return tuple(map(self.collection.field_of, self.collection.key))

    @cached_property
    def name_words(self) -> list[str]:
        return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", self.table.name)]

    def type_of(self, field: str) -> str:
        return self.fields[field].stored_type

    def column_of(self, field: str) -> str:
        return next(c for c in self.collection.columns if self.collection.field_of(c) == field)

    def find(self, wanted: Iterable[str], types: Container[str]) -> str | None:
        return first_of(wanted, (field for field in self.fields if self.type_of(field) in types))

    def find_nullable(self, wanted: Iterable[str], types: Container[str]) -> str | None:
        """A mark that a job starts without. A required `worker` names the code to run instead."""
        field = self.find(wanted, types)
        return field if field and not self.fields[field].required else None

    def sort_key(self, field: str, descending: bool, nulls_first: bool) -> str | SortKey:
        """The shortest way to write one term of an order."""
        column = self.fields[field]
        key = SortKey(field=field, descending=descending, ranks=column.enum)
        if not column.required and nulls_first != descending:
            key = replace(key, nulls="first" if nulls_first else "last")
        return field if key == SortKey(field=field) else key

    def default_of(self, field: str) -> object:
        default = self.fields[field].default
        return default.value.value if default and default.value else None

    def declared_labels(self, field: str) -> tuple[str, ...]:
        """Every value that an enum or a CHECK allows; empty where any text may stand."""
        checks = (check.sql for check in self.table.checks)
        lists = (sql for sql in checks if re.search(r"(?i)= ANY| IN ?\(", sql))
        return self.fields[field].enum or self._quoted_beside(field, lists)

    def labels(self, field: str) -> tuple[str, ...]:
        """The values that the field is known to take."""
        conditions = (index.where for index in self.table.indexes if index.where)
        default = self.default_of(field)
        return self.declared_labels(field) or (
            *self.table.column(self.column_of(field)).seen,
            *self._quoted_beside(field, conditions),
            *([default] if isinstance(default, str) else []),
        )

    def _quoted_beside(self, field: str, conditions: Iterable[str]) -> tuple[str, ...]:
        column = re.escape(self.column_of(field))
        own = (sql for sql in conditions if re.search(rf"\b{column}\b", sql))
        return tuple(dict.fromkeys(text for sql in own for text in re.findall("'([^']*)'", sql)))
