"""Rows into documents: the one encoder behind copy, compare and follow."""

import os
import time
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from bson import decode
from bson.binary import UuidRepresentation
from bson.codec_options import CodecOptions, DatetimeConversion

from qmigrate.catalog.layout import TEXT, Layout, Rows, Slot
from qmigrate.codec import numbers, times
from qmigrate.codec.cells import Cells, Strips
from qmigrate.codec.columns import encode_column
from qmigrate.codec.elements import DOCUMENT, ID, OBJECT_ID, id_element, name_of, wrap
from qmigrate.codec.encoded import Encoded, Problem, documents
from qmigrate.codec.unfit import unfit_problems
from qmigrate.plan.model import EXACT, MAX_DOCUMENT_BYTES, PARTITION

_TOO_LARGE = Problem(
    f"the document would pass the limit of {MAX_DOCUMENT_BYTES:,} bytes",
    "shorten the value, or exclude this column or filter this row in the plan",
)
_KEY_TEXT_LIMIT = 200


@dataclass(frozen=True)
class Refusal:
    table: str
    key: str
    column: str | None
    reason: str
    remedy: str

    def __str__(self) -> str:
        column = f", column {self.column}" if self.column else ""
        return f"{self.table}, key {self.key}{column}: {self.reason}."


@dataclass(frozen=True)
class Batch:
    documents: list[bytes]
    refusals: list[Refusal]
    addresses: list[bytes]  # of the rows, where the table has no key

    @cached_property
    def ids(self) -> list[bytes]:
        """Each document's _id element."""
        return list(map(id_element, self.documents))


def encode_rows(layout: Layout, rows: Rows) -> Batch:
    starts = np.array(rows.starts, np.int64)
    whole = Cells(rows.buffer, starts, starts, rows.checked_text)
    columns = whole.columns(len(layout.slots) + layout.tagged, 2, 0)
    cells = {slot.field: column for slot, column in zip(layout.slots, columns, strict=False)}
    fields = {slot.field: _encode_slot(slot, cells[slot.field]) for slot in layout.slots}
    key_parts = _key_parts(layout, cells, fields)
    ids = _ids(layout, key_parts, columns[-1])

    key_remainders = fields["_id"].exact if "_id" in fields else None
    others = (each for field, each in fields.items() if field != "_id")
    row = sum(others, Encoded(ids, key_remainders))
    exact = (
        documents(DOCUMENT + name_of(EXACT), row.exact, keep_empty=False)
        if row.exact
        else Strips(len(whole))
    )
    encoded = documents(b"", row.elements + exact).join()

    problems = {
        position: (field, problem)
        for field, each in [*fields.items(), *key_parts.items()]
        for position, problem in each.problems.items()
    }
    for position in np.flatnonzero(encoded.lengths > MAX_DOCUMENT_BYTES).tolist():
        sizes = {each.elements.sizes()[position]: field for field, each in fields.items()}
        problems[position] = (sizes[max(sizes)], _TOO_LARGE)

    def key(position: int) -> str:
        if any(cells[field].lengths[position] < 0 for field in key_parts):
            return "unreadable"
        if unfit := [field for field, part in key_parts.items() if position in part.problems]:
            return _cell_text(cells[unfit[0]], position)
        if not key_parts:
            return f"at {_cell_text(columns[-1], position)}"
        return key_text(id_element(encoded.value(position)))

    names = {slot.field: slot.column.name for slot in layout.slots}
    refusals = [
        Refusal(layout.table.label, key(position), names[field], problem.reason, problem.remedy)
        for position, (field, problem) in sorted(problems.items())
    ]
    kept = np.delete(np.arange(len(whole)), list(problems))
    return Batch(encoded[kept].values(), refusals, [] if key_parts else columns[-1][kept].values())


def key_text(id_element: bytes) -> str:
    """An _id as a person would look it up."""
    options: CodecOptions[dict[str, object]] = CodecOptions(
        uuid_representation=UuidRepresentation.STANDARD,
        datetime_conversion=DatetimeConversion.DATETIME_AUTO,
    )
    value = decode(wrap(id_element), options)["_id"]
    if isinstance(value, dict):
        value = ", ".join(f"{field}={part}" for field, part in value.items())
    return str(value)[:_KEY_TEXT_LIMIT]


def _encode_slot(slot: Slot, cells: Cells) -> Encoded:
    kernel = numbers.whole_numbers if slot.options.as_ == "milliseconds" else None
    if slot.sent_type.unsigned and slot.sent_type.kind == "int64":
        kernel = numbers.unsigned_numbers
    encoded = encode_column(cells, name_of(slot.field), slot.sent_type, kernel)
    encoded.problems |= unfit_problems(cells)
    if not slot.options.exact:
        encoded.exact = None
    return encoded


def _key_parts(
    layout: Layout, cells: dict[str, Cells], fields: dict[str, Encoded]
) -> dict[str, Encoded]:
    nested = layout.collection.id_is_document
    return {
        slot.field: times.timestamp_keys(cells[slot.field], name_of(slot.field) if nested else ID)
        if slot.sent_type.kind in ("timestamp", "timestamptz")
        else fields[slot.field]
        for slot in layout.key_slots
    }


def _ids(layout: Layout, key_parts: dict[str, Encoded], tags: Cells) -> Strips:
    if not key_parts:
        # An ObjectId: the time, five random bytes, and a three-byte count.
        counts = np.arange(len(tags), dtype=">u4").view("V1, V3")["f1"]
        return Strips.of(
            len(tags), OBJECT_ID + ID + int(time.time()).to_bytes(4) + os.urandom(5), counts
        )
    parts = sum((part.elements for part in key_parts.values()), Strips(len(tags)))
    if layout.collection.key_per_partition:
        parts += encode_column(tags, name_of(PARTITION), TEXT).elements
    return documents(DOCUMENT + ID, parts) if layout.collection.id_is_document else parts


def _cell_text(cells: Cells, position: int) -> str:
    return cells.value(position)[:_KEY_TEXT_LIMIT].decode(errors="backslashreplace")
