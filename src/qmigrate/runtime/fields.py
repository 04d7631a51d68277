"""One collection's fields: building its documents, keys and assignments from callers' values."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, TypeAlias
from uuid import uuid4

from bson import Int64, ObjectId

from qmigrate.errors import UsageError
from qmigrate.plan.model import (
    EXACT,
    LEASE,
    MAY_HAVE_REMAINDER,
    NUMERIC,
    PARTITION,
    Collection,
    Column,
)
from qmigrate.plan.spelling import did_you_mean
from qmigrate.runtime.client import Document
from qmigrate.runtime.conversion import converter, expectation
from qmigrate.runtime.paths import IN_EXACT
from qmigrate.runtime.precision import cut
from qmigrate.runtime.refusals import Invalid

Reserve: TypeAlias = Callable[[str, int], Iterable[int]]  # a counter's name, and how many values

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_BAD_VALUE = (TypeError, ValueError, ArithmeticError)


class Fields:
    def __init__(self, name: str, collection: Collection) -> None:
        self.name = name
        self.collection = collection
        self.columns = collection.fields()
        self.key = tuple(collection.field_of(column) for column in collection.key)
        self._converters = {field: converter(column) for field, column in self.columns.items()}
        self._dates = [field for field, c in self.columns.items() if c.stored_type == "date"]
        self._id_name = (column := collection.id_column) and (
            collection.columns[column].field or column
        )

    def resolve(self, field: str) -> str:
        """The stored name of a field that a caller may set. The key answers to its SQL name too."""
        if field in self.columns or (field == "_id" and not self.key):
            return field
        if field == self._id_name:
            return "_id"
        if field in self.collection.owners:
            raise Invalid(f"{self.name}.{field} is an owner's copy, which qmigrate sets itself.")
        plain = isinstance(field, str) and not ("." in field or field.startswith("$"))
        if not self.columns and plain and field not in ("", EXACT, LEASE):
            return field
        raise Invalid(
            f"{self.name} has no field {field!r}. A new one belongs in the plan's columns."
            + did_you_mean(str(field), self.columns)
        )

    def convert(self, field: str, value: Any) -> Any:
        """The value in its stored type. A date keeps its microseconds."""
        column = self.columns.get(field)
        if column is None:
            return value
        if value is None:
            if column.required and column.stored_type != "json":
                raise Invalid(f"{self.name}: {field} is required.")
            return None
        try:
            return self._converters[field](value)
        except _BAD_VALUE:
            raise Invalid(
                f"{self.name}: {field} takes {expectation(column)}; "
                f"the {type(value).__name__} given does not fit."
            ) from None

    def assignments(self, values: Mapping[str, Any]) -> Document:
        """By path: each value, and its remainder or None where it may have one."""
        result: Document = {}
        for given, value in values.items():
            field = self.resolve(given)
            result[field] = stored = self.convert(field, value)
            if (column := self.columns.get(field)) and column.stored_type in MAY_HAVE_REMAINDER:
                result[IN_EXACT + field] = None
                if column.stored_type == "date" and stored:
                    result[field], result[IN_EXACT + field] = _split(stored, column)
        return result

    def stamps(self) -> Document:
        """What an update sets by itself."""
        now = datetime.now(UTC)
        return {field: time_for(c, cut(c, now)) for field, c in self.columns.items() if c.on_update}

    def default(self, field: str, now: datetime) -> Any:
        """None for a field with no default, or with a counter."""
        column = self.columns[field]
        match column.default:
            case None:
                return None
            case rule if rule.value is not None:
                return deepcopy(rule.value.value)
            case rule if rule.generate == "uuid":
                return uuid4()
            case rule if rule.generate:
                today = now.replace(hour=0, minute=0, second=0, microsecond=0)
                start = cut(column, now) if rule.generate == "now" else today
                return time_for(column, start + timedelta(seconds=rule.plus_seconds))
        return None

    def documents(self, rows: Iterable[Mapping[str, Any]], reserve: Reserve) -> list[Document]:
        """Whole documents. As in one SQL statement, all share one `now`."""
        given = [self._converted(row) for row in rows]
        now = datetime.now(UTC)
        # Columns in SQL's order, as `copy` writes them. NULL in a JSON column is an absent field.
        template: Document = {"_id": None}
        for field, column in self.columns.items():
            lacking = [row for row in given if field not in row]
            rule = column.default
            if column.stored_type != "json":
                template[field] = None
            if not lacking or not (rule or column.required):
                continue
            if rule is None:
                raise Invalid(f"{self.name}: {field} is required.")
            values: Iterator[Any]
            if rule.parent and rule.value is None and not (rule.generate or rule.counter):
                continue  # the caller takes it from the parent
            if rule.counter:
                values = iter(reserve(rule.counter, len(lacking)))
                if column.stored_type == "long":  # needs no check, and ids are many
                    for row, number in zip(lacking, map(Int64, values), strict=True):
                        row[field] = number
                    continue
            elif rule.generate == "uuid" or column.stored_type in ("json", "array", "object"):
                values = (self.default(field, now) for _ in lacking)
            else:
                template[field] = self.convert(field, self.default(field, now))
                continue
            for row, value in zip(lacking, values, strict=True):
                row[field] = self.convert(field, value)
        documents = [template | row for row in given]
        if self.key != ("_id",):
            for document in documents:
                if self.key:
                    document["_id"] = self._id_from(document)
                elif document["_id"] is None:
                    document["_id"] = ObjectId()
        for field in self._dates:
            self._split_dates(documents, field)
        return documents

    def id_of(self, key: Any) -> Any:
        """The _id for a key: its value, or for a composite one a dict or a tuple in key order."""
        if not self.key:
            return ObjectId(key) if isinstance(key, str) and ObjectId.is_valid(key) else key
        if self.key == ("_id",):
            return self.convert("_id", key)
        if len(self.key) == 1 and not (isinstance(key, Mapping) and self.key[0] in key):
            key = (key,)
        if isinstance(key, tuple | list) and len(key) == len(self.key):
            key = dict(zip(self.key, key, strict=True))
        if not isinstance(key, Mapping) or set(key) - {PARTITION} != set(self.key):
            raise Invalid(f"{self.name}: a key is a dict or a tuple of {', '.join(self.key)}.")
        parts = {
            field: Int64(value)
            if field in self._dates and isinstance(value, int)  # as it stands in an _id
            else self.convert(field, value)
            for field, value in key.items()
        }
        return self._id_from(parts)

    def read_key(self, text: str) -> Any:
        """A key as typed on a command line."""
        key: Any = text
        with suppress(ValueError, RecursionError):
            if self.collection.id_is_document:
                key = json.loads(text, parse_float=Decimal)
            elif self.key and self.columns[self.key[0]].stored_type == "binary":
                key = bytes.fromhex(text.removeprefix("\\x"))
        try:
            self.id_of(key)
        except Invalid as error:
            raise UsageError(f"KEY does not fit. {error}") from None
        return key

    def _converted(self, row: Mapping[str, Any]) -> Document:
        try:
            converters = self._converters
            return {field: converters[field](value) for field, value in row.items()}
        except (KeyError, AttributeError, *_BAD_VALUE):
            pass  # a null, another name for the key, or a mistake to explain
        if not isinstance(row, Mapping):
            raise Invalid(f"{self.name}: a document is a dict, not a {type(row).__name__}.")
        resolved = {self.resolve(field): value for field, value in row.items()}
        return {field: self.convert(field, value) for field, value in resolved.items()}

    def _id_from(self, values: Document) -> Any:
        parts = {field: values[field] for field in self.key}
        for field in self._dates:
            if isinstance(parts.get(field), datetime):
                parts[field] = Int64((parts[field] - _EPOCH) // _MICROSECOND)
        if self.collection.key_per_partition:
            parts[PARTITION] = values.get(PARTITION, "")  # a new document lies in none
        return parts if self.collection.id_is_document else parts[self.key[0]]

    def _split_dates(self, documents: list[Document], field: str) -> None:
        column, last, floor, remainder = self.columns[field], None, None, None
        for document in documents:
            if (moment := document[field]) is None:
                continue
            if moment is not last:
                last, (floor, remainder) = moment, _split(moment, column)
            document[field] = floor
            if remainder:
                document.setdefault(EXACT, {})[field] = remainder


def time_for(column: Column, moment: datetime) -> Any:
    """A time as the column holds it: a date, or a number since 1970."""
    if column.as_ == "milliseconds":
        return int(moment.timestamp() * 1000)
    if column.stored_type in NUMERIC:
        return int(moment.timestamp())
    return moment.isoformat(" ") if column.stored_type == "string" else moment


def _split(moment: datetime, column: Column) -> tuple[datetime, int | None]:
    leftover = moment.microsecond % 1000
    return moment - leftover * _MICROSECOND, (column.exact and leftover) or None
