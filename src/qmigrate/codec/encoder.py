"""Rows into documents: the one encoder behind copy, compare and follow."""

import os
import time
from dataclasses import dataclass

import numpy as np
from bson import decode
from bson.binary import UuidRepresentation
from bson.codec_options import CodecOptions, DatetimeConversion

from qmigrate.catalog.layout import TEXT, Layout, Rows, Slot
from qmigrate.codec import numbers, times
from qmigrate.codec.cells import Cells, Encoded, Problem, packed
from qmigrate.codec.columns import documents_of, encode_column
from qmigrate.codec.elements import DOCUMENT, ID, OBJECT_ID, name_of, wrap
from qmigrate.plan.model import EXACT, PARTITION

# A document of MongoDB's full 16 MiB could be stored, but never claimed.
MAX_DOCUMENT_BYTES = 16 * 1024 * 1024 - 16 * 1024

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
    ids: list[bytes]  # each document's _id element
    refusals: list[Refusal]
    addresses: list[bytes]  # of the rows, where the table has no key


def encode_rows(layout: Layout, rows: Rows) -> Batch:
    starts = np.array(rows.starts, np.int64)
    whole = Cells(rows.buffer, starts, starts, rows.checked_text)
    columns = whole.columns(len(layout.slots) + layout.tagged, 2, 0)
    cells = {slot.field: column for slot, column in zip(layout.slots, columns, strict=False)}
    fields = {slot.field: _encode_slot(slot, cells[slot.field]) for slot in layout.slots}
    key_parts = _key_parts(layout, cells, fields)
    ids = _ids(layout, key_parts, columns[-1])

    parts = [ids, *(each.elements for field, each in fields.items() if field != "_id")]
    if exact := [each.exact for each in fields.values() if each.exact]:
        parts.append(documents_of(DOCUMENT + name_of(EXACT), exact, keep_empty=False))
    documents = documents_of(b"", parts)

    problems = {
        row: (field, problem)
        for field, each in [*fields.items(), *key_parts.items()]
        for row, problem in each.problems.items()
    }
    if max(map(len, documents)) > MAX_DOCUMENT_BYTES:
        for row, document in enumerate(documents):
            if len(document) > MAX_DOCUMENT_BYTES:
                sizes = {len(each.elements[row]): field for field, each in fields.items()}
                problems[row] = (sizes[max(sizes)], _TOO_LARGE)
    addresses = [] if key_parts else columns[-1].values()
    if not problems:
        return Batch(documents, ids, [], addresses)

    def key(row: int) -> str:
        if unfit := [field for field, part in key_parts.items() if row in part.problems]:
            return _cell_text(cells[unfit[0]], row)
        return key_text(ids[row]) if key_parts else f"at {addresses[row].decode()}"

    names = {slot.field: slot.column.name for slot in layout.slots}
    kept = [row for row in range(len(documents)) if row not in problems]
    return Batch(
        [documents[row] for row in kept],
        [ids[row] for row in kept],
        [
            Refusal(layout.table.label, key(row), names[field], problem.reason, problem.remedy)
            for row, (field, problem) in sorted(problems.items())
        ],
        addresses and [addresses[row] for row in kept],
    )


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
    encoded = encode_column(cells, name_of(slot.field), slot.sent_type, kernel)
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


def _ids(layout: Layout, key_parts: dict[str, Encoded], tags: Cells) -> list[bytes]:
    parts = [part.elements for part in key_parts.values()]
    if not parts:
        # An ObjectId: the time, five random bytes, and a three-byte count.
        counts = np.arange(len(tags.starts), dtype=">u4").view("V1, V3")["f1"]
        return packed(OBJECT_ID + ID + int(time.time()).to_bytes(4) + os.urandom(5), counts)
    if layout.collection.key_per_partition:
        parts.append(encode_column(tags, name_of(PARTITION), TEXT).elements)
    return documents_of(DOCUMENT + ID, parts) if layout.collection.id_is_document else parts[0]


def _cell_text(cells: Cells, row: int) -> str:
    start = int(cells.starts[row])
    end = start + min(int(cells.lengths[row]), _KEY_TEXT_LIMIT)
    return cells.buffer[start:end].decode(errors="backslashreplace")
