"""Encoding a column of any type. Arrays and records are flattened into columns of their parts."""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import repeat
from math import prod
from struct import Struct
from typing import TypeAlias

import numpy as np

from qmigrate.catalog.layout import record_fields
from qmigrate.catalog.tables import Kind, SqlType
from qmigrate.codec import elements as bson
from qmigrate.codec import json_values, numbers, times
from qmigrate.codec.cells import Cells, Encoded, Problem, packed, spread
from qmigrate.codec.elements import name_of, wrap_array

# Takes cells that are not NULL, and the field's name with its NUL.
Kernel: TypeAlias = Callable[[Cells, bytes], Encoded]

_NOT_UTF8 = Problem(
    "the text is not valid UTF-8", "correct the row, or exclude this column in the plan"
)
_LOWER_BOUND = Problem("the array's subscripts do not start at 1")
_JSON_NULL = Problem("in an array, a JSON null could not be told from SQL's NULL")
_LISTS_IN_DIMENSIONS = Problem("the array's dimensions could not be told from its elements' own")
_UNNAMED = b"\0"
_int32_at = Struct(">i").unpack_from


def encode_column(
    cells: Cells, name: bytes, sql_type: SqlType, kernel: Kernel | None = None
) -> Encoded:
    kernel = kernel or _KERNELS.get(sql_type.kind) or partial(_NESTED[sql_type.kind], sql_type)
    count, present = len(cells.starts), np.flatnonzero(cells.lengths >= 0)
    if len(present) == count > 0:
        return kernel(cells, name)
    # An absent field keeps SQL's NULL apart from JSON's null.
    null = b"" if sql_type.kind in ("json", "jsonb") else bson.NULL + name
    if not len(present):
        return Encoded([null] * count)
    some = kernel(cells.at(cells.starts[present], cells.lengths[present]), name)
    return Encoded(
        spread(some.elements, present, count, null),
        some.exact and spread(some.exact, present, count, b""),
        {int(present[position]): problem for position, problem in some.problems.items()},
    )


def documents_of(head: bytes, columns: list[list[bytes]], keep_empty: bool = True) -> list[bytes]:
    """For each row, `head` and then the document of that row's elements."""
    bodies = list(map(b"".join, zip(*columns, strict=True)))
    sizes = np.fromiter(map(len, bodies), "<i4", len(bodies)) + np.int32(5)
    heads = packed(head, sizes) if head else packed(sizes)
    documents = list(map(b"".join, zip(heads, bodies, repeat(b"\0"), strict=False)))
    if not keep_empty:
        for position in np.flatnonzero(sizes == 5).tolist():
            documents[position] = b""
    return documents


def _fixed(head: bytes, sent: str, stored: str, cells: Cells, name: bytes) -> Encoded:
    return Encoded(packed(head + name, cells.numbers(sent).astype(stored)))


def _uuids(cells: Cells, name: bytes) -> Encoded:
    return Encoded(packed(bson.BINARY + name + b"\x10\0\0\0\x04", cells.numbers("V16")))


def _binaries(cells: Cells, name: bytes) -> Encoded:
    heads = packed(bson.BINARY + name, cells.lengths.astype("<i4"), b"\0")
    return Encoded(list(map(bytes.__add__, heads, cells.values())))


def _strings(cells: Cells, name: bytes) -> Encoded:
    heads, texts = packed(bson.STRING + name, (cells.lengths + 1).astype("<i4")), cells.values()
    result = Encoded(list(map(b"".join, zip(heads, texts, repeat(b"\0"), strict=False))))
    if not cells.checked_text:
        for position, text in enumerate(texts):
            if text.decode(errors="replace").encode() != text:
                result.problems[position] = _NOT_UTF8
    return result


def _records(sql_type: SqlType, cells: Cells, name: bytes) -> Encoded:
    fields, head = record_fields(sql_type), bson.DOCUMENT + name
    parts = [
        encode_column(column, name_of(field), field_type)
        for column, (field, field_type) in zip(
            cells.columns(len(fields), 4, 4), fields, strict=True
        )
    ]
    exact = [part.exact for part in parts if part.exact]
    return Encoded(
        documents_of(head, [part.elements for part in parts] or [[b""] * len(cells.starts)]),
        documents_of(head, exact, keep_empty=False) if exact else None,
        {position: problem for part in parts for position, problem in part.problems.items()},
    )


def _arrays(sql_type: SqlType, cells: Cells, name: bytes) -> Encoded:
    assert sql_type.element is not None
    dimensions, contents = cells.columns(2, 4, 4)
    shapes = [_shape(text) for text in dimensions.values()]
    counts = [prod(shape or (0,)) for shape in shapes]
    items = encode_column(_items(contents, counts), _UNNAMED, sql_type.element)
    if sql_type.element.kind in ("json", "jsonb"):
        nulls = [n for n, item in enumerate(items.elements) if item == bson.NULL + _UNNAMED]
        items.problems |= dict.fromkeys(nulls, _JSON_NULL)
    ends = np.cumsum(counts)

    def arrays(parts: list[bytes]) -> list[bytes]:
        filled, head = [part or bson.NULL + _UNNAMED for part in parts], bson.ARRAY + name
        return [
            head + _nest(filled[end - count : end], shape or ())
            for end, count, shape in zip(ends.tolist(), counts, shapes, strict=True)
        ]

    result = Encoded(arrays(items.elements))
    if exact := items.exact:
        result.exact = [
            array if any(exact[end - count : end]) else b""
            for array, end, count in zip(arrays(exact), ends.tolist(), counts, strict=True)
        ]
    for position, problem in items.problems.items():
        result.problems[int(ends.searchsorted(position, "right"))] = problem
    for row, shape in enumerate(shapes):
        if shape is None:
            result.problems[row] = _LOWER_BOUND
        elif len(shape) > 1 and sql_type.element.kind in ("json", "jsonb", "array"):
            result.problems[row] = _LISTS_IN_DIMENSIONS
    return result


@lru_cache(1024)
def _shape(dimensions: bytes) -> tuple[int, ...] | None:
    """(2, 3) for "[1:2][1:3]"; None if it does not count from 1."""
    bounds = re.findall(rb"\[(-?\d+):(-?\d+)\]", dimensions)
    if any(lower != b"1" for lower, _ in bounds):
        return None
    return tuple(int(upper) for _, upper in bounds) or (0,)


def _items(arrays: Cells, counts: list[int]) -> Cells:
    firsts = arrays.starts + 12 + 8 * arrays.numbers(">i4")
    buffer, starts = arrays.buffer, []
    for position, count in zip(firsts.tolist(), counts, strict=True):
        for _ in range(count):
            starts.append(position)
            (length,) = _int32_at(buffer, position)
            position += length + 4 if length > 0 else 4
    return arrays.at(np.array(starts, np.int64), arrays.lengths).columns(1, 0, 0)[0]


def _nest(items: list[bytes], shape: tuple[int, ...]) -> bytes:
    if len(shape) > 1:
        size = prod(shape[1:])
        items = [
            bson.ARRAY + _UNNAMED + _nest(items[start : start + size], shape[1:])
            for start in range(0, len(items), size)
        ]
    return wrap_array(items)


_doubles = partial(_fixed, bson.DOUBLE, ">u8", "<u8")
_KERNELS: dict[Kind, Kernel] = {
    "bool": partial(_fixed, bson.BOOL, "u1", "u1"),
    "int16": partial(_fixed, bson.INT32, ">i2", "<i4"),
    "int32": partial(_fixed, bson.INT32, ">i4", "<i4"),
    "int64": partial(_fixed, bson.INT64, ">i8", "<i8"),
    "float32": _doubles,
    "float64": _doubles,
    "numeric": numbers.decimals,
    "money": numbers.decimals,
    "text": _strings,
    "other": _strings,
    "uuid": _uuids,
    "bytes": _binaries,
    "timestamptz": partial(times.timestamps, zone_suffix="+00"),
    "timestamp": partial(times.timestamps, zone_suffix=""),
    "date": times.days,
    "interval": times.intervals,
    "json": json_values.json_values,
    "jsonb": json_values.jsonb_values,
    "hstore": json_values.jsonb_values,
}
_NESTED = {"array": _arrays, "range": _records, "composite": _records}
