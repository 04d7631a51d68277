"""Encoding a column of any type. Arrays and records are flattened into columns of their parts."""

import re
from collections.abc import Callable
from functools import partial
from struct import Struct
from typing import TypeAlias

import numpy as np

from qmigrate.catalog.layout import record_fields
from qmigrate.catalog.tables import Kind, SqlType
from qmigrate.codec import elements as bson
from qmigrate.codec import json_values, numbers, times
from qmigrate.codec.cells import Cells, Integers, Strips
from qmigrate.codec.elements import name_of
from qmigrate.codec.encoded import Encoded, Problem, documents

# Takes cells that are not NULL, and the field's name with its NUL.
Kernel: TypeAlias = Callable[[Cells, bytes], Encoded]

_NOT_UTF8 = Problem(
    "the text is not valid UTF-8", "correct the row, or exclude this column in the plan"
)
_LOWER_BOUND = Problem("the array's subscripts do not start at 1")
_JSON_NULL = Problem("in an array, a JSON null could not be told from SQL's NULL")
_LISTS_IN_DIMENSIONS = Problem("the array's dimensions could not be told from its elements' own")
_JSON = ("json", "jsonb")
_UNNAMED = b"\0"
_int32_at = Struct(">i").unpack_from


def encode_column(
    cells: Cells, name: bytes, sql_type: SqlType, kernel: Kernel | None = None
) -> Encoded:
    kernel = kernel or _KERNELS.get(sql_type.kind) or partial(_NESTED[sql_type.kind], sql_type)
    count, is_null = len(cells), cells.lengths < 0
    if count and not is_null.any():
        return kernel(cells, name)
    nulls, present = np.flatnonzero(is_null), np.flatnonzero(~is_null)
    result = Encoded(Strips(count))
    if len(present):
        result = kernel(cells[present], name).within(present, count)
    if sql_type.kind not in _JSON:  # an absent field keeps SQL's NULL apart from JSON's null
        result.elements += Strips.of(len(nulls), bson.NULL + name).within(nulls, count)
    return result


def _fixed(head: bytes, sent: str, stored: str, cells: Cells, name: bytes) -> Encoded:
    return Encoded(Strips.of(len(cells), head + name, cells.numbers(sent).astype(stored)))


def _uuids(cells: Cells, name: bytes) -> Encoded:
    return Encoded(
        Strips.of(len(cells), bson.BINARY + name + b"\x10\0\0\0\x04", cells.numbers("V16"))
    )


def _binaries(cells: Cells, name: bytes) -> Encoded:
    return Encoded(
        Strips.of(len(cells), bson.BINARY + name, cells.lengths.astype("<i4"), b"\0", cells)
    )


def _strings(cells: Cells, name: bytes) -> Encoded:
    sizes = (cells.lengths + 1).astype("<i4")
    result = Encoded(Strips.of(len(cells), bson.STRING + name, sizes, cells, b"\0"))
    if not cells.checked_text:
        for row, text in enumerate(cells.values()):
            if text.decode(errors="replace").encode() != text:
                result.problems[row] = _NOT_UTF8
    return result


def _records(sql_type: SqlType, cells: Cells, name: bytes) -> Encoded:
    fields, head = record_fields(sql_type), bson.DOCUMENT + name
    parts = Encoded(Strips(len(cells)))
    for column, (field, field_type) in zip(cells.columns(len(fields), 4, 4), fields, strict=True):
        parts += encode_column(column, name_of(field), field_type)
    exact = parts.exact and documents(head, parts.exact, keep_empty=False)
    return Encoded(documents(head, parts.elements), exact, parts.problems)


def _arrays(sql_type: SqlType, cells: Cells, name: bytes) -> Encoded:
    assert sql_type.element is not None
    dimensions, contents = cells.columns(2, 4, 4)
    known: dict[bytes, int] = {}
    which = np.array([known.setdefault(text, len(known)) for text in dimensions.values()])
    shapes = list(map(_shape, known))
    depths = np.array(list(map(len, shapes)))[which]
    result = Encoded(Strips(len(cells)))
    for depth in set(map(len, shapes)):
        rows = np.flatnonzero(depths == depth)
        if depth == 0 or (depth > 1 and sql_type.element.kind in (*_JSON, "array")):
            result.problems |= dict.fromkeys(
                rows.tolist(), _LISTS_IN_DIMENSIONS if depth else _LOWER_BOUND
            )
            continue
        table = np.array([shape if len(shape) == depth else (0,) * depth for shape in shapes])
        result += _equally_deep(sql_type.element, contents[rows], table[which[rows]], name).within(
            rows, len(cells)
        )
    return result


def _shape(dimensions: bytes) -> tuple[int, ...]:
    """(2, 3) for "[1:2][1:3]", and () for an array that does not count from 1."""
    bounds = re.findall(rb"\[(-?\d+):(-?\d+)\]", dimensions)
    if any(lower != b"1" for lower, _ in bounds):
        return ()
    return tuple(int(upper) for _, upper in bounds) or (0,)


def _equally_deep(element: SqlType, arrays: Cells, shapes: Integers, name: bytes) -> Encoded:
    counts = shapes.prod(axis=1)
    items = encode_column(_items(arrays, counts), _UNNAMED, element)
    owners = np.repeat(np.arange(len(counts)), counts)
    if element.kind in _JSON:
        nulls = np.flatnonzero(items.elements.sizes() == len(bson.NULL + _UNNAMED))
        items.problems |= dict.fromkeys(nulls.tolist(), _JSON_NULL)
    problems = {int(owners[item]): problem for item, problem in items.problems.items()}
    result = Encoded(_nested(items.elements, shapes, name), None, problems)
    if items.exact:
        rows = np.unique(owners[items.exact.sizes() > 0])
        mirrors = _nested(items.exact, shapes, name).join()[rows]
        result.exact = Strips.of(len(rows), mirrors).within(rows, len(counts))
    return result


def _items(arrays: Cells, counts: Integers) -> Cells:
    firsts = arrays.starts + 12 + 8 * arrays.numbers(">i4")
    buffer, starts = arrays.buffer, []
    for position, count in zip(firsts.tolist(), counts.tolist(), strict=True):
        for _ in range(count):
            starts.append(position)
            (length,) = _int32_at(buffer, position)
            position += length + 4 if length > 0 else 4
    return arrays.at(np.array(starts, np.int64), arrays.lengths).columns(1, 0, 0)[0]


def _nested(items: Strips, shapes: Integers, name: bytes) -> Strips:
    """Gather unnamed elements into arrays, from the innermost dimension outwards."""
    absent = np.flatnonzero(items.sizes() == 0)
    items += Strips.of(len(absent), bson.NULL + _UNNAMED).within(absent, items.count)
    for level in reversed(range(shapes.shape[1])):
        counts = np.repeat(shapes[:, level], shapes[:, :level].prod(axis=1))
        firsts, unnamed = counts.cumsum() - counts, items.join()
        keys = Cells.of([b"%d" % position for position in range(counts.max())])
        positions = np.arange(len(unnamed)) - np.repeat(firsts, counts)
        rest = unnamed.at(unnamed.starts + 1, unnamed.lengths - 1)
        named = Strips.of(len(unnamed), unnamed.numbers("u1"), keys[positions], rest).join()
        edges = np.append(named.starts, len(named.buffer))
        bodies = named.at(edges[firsts], edges[firsts + counts] - edges[firsts])
        items = documents(
            bson.ARRAY + (_UNNAMED if level else name), Strips.of(len(counts), bodies)
        )
    return items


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
