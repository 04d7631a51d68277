"""Raw BSON. An element is a type byte, a name, NUL and a value; a document wraps elements."""

from collections.abc import Iterator
from struct import Struct
from typing import Any

import bson
from bson.codec_options import CodecOptions, DatetimeConversion
from bson.raw_bson import RawBSONDocument

from qmigrate.plan.model import EXACT

DOUBLE, STRING, DOCUMENT, ARRAY, BINARY = b"\x01", b"\x02", b"\x03", b"\x04", b"\x05"
OBJECT_ID, BOOL, DATE, NULL = b"\x07", b"\x08", b"\x09", b"\x0a"
INT32, INT64, DECIMAL = b"\x10", b"\x12", b"\x13"

ID = b"_id\0"

# Sub-documents stay raw: decoded, one with $ref and $id would turn into a DBRef.
RAW: CodecOptions[RawBSONDocument] = CodecOptions(
    RawBSONDocument, datetime_conversion=DatetimeConversion.DATETIME_MS
)

_length = Struct("<i")
_FIXED_SIZES = {1: 8, 7: 12, 8: 1, 9: 8, 10: 0, 16: 4, 17: 8, 18: 8, 19: 16, 127: 0, 255: 0}
_BEYOND_LENGTH = {2: 4, 3: 0, 4: 0, 5: 5, 13: 4, 14: 4, 15: 0}


def name_of(field: str) -> bytes:
    return field.encode() + b"\0"


def wrap(body: bytes) -> bytes:
    """The document that holds these elements."""
    return b"%b%b\0" % (_length.pack(len(body) + 5), body)


def split_documents(batch: bytes) -> Iterator[bytes]:
    start, read = 0, _length.unpack_from
    while start < len(batch):
        end = start + read(batch, start)[0]
        yield batch[start:end]
        start = end


def id_element(document: bytes) -> bytes:
    """MongoDB stores _id first."""
    kind = document[4]
    if (size := _FIXED_SIZES.get(kind)) is None:
        size = _length.unpack_from(document, 9)[0] + _BEYOND_LENGTH.get(kind, 0)
    return document[4 : 9 + size]


def differing_fields(ours: bytes, theirs: bytes) -> list[str]:
    """Fields whose type or value differs. The order of fields does not count, at any depth."""
    left, right = _typed(RawBSONDocument(ours, RAW)), _typed(RawBSONDocument(theirs, RAW))
    for fields in (left, right):
        if isinstance(fields.get(EXACT), dict):
            fields |= {f"{EXACT}.{field}": value for field, value in fields.pop(EXACT).items()}
    return [field for field in left | right if left.get(field) != right.get(field)]


def _typed(value: Any) -> Any:
    if isinstance(value, RawBSONDocument):
        return {field: _typed(each) for field, each in value.items()}
    if isinstance(value, list):
        return [_typed(each) for each in value]
    return bson.encode({"": value})
