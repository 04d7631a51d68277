"""Letting PostgreSQL itself say whether decoded documents equal its rows."""

from collections.abc import Mapping, Sequence

from psycopg import RawCursor
from psycopg.rows import TupleRow
from psycopg.types.array import ListBinaryDumper

from qmigrate.catalog.layout import Layout, Slot, record_fields
from qmigrate.catalog.tables import Leaf, SqlType
from qmigrate.source.interface import TextRow
from qmigrate.source.postgres.connection import Connection
from qmigrate.source.postgres.select import leaf_name, quote, relation, sent, typed
from qmigrate.source.slices import Key


def unequal_fields(
    connection: Connection,
    renamed: Mapping[Leaf, str],
    layout: Layout,
    keys: list[Key],
    rows: Sequence[TextRow],
) -> dict[int, tuple[str, ...]]:
    slots, table = _own(layout), layout.table
    given, values = _given(slots, rows)
    same_key = [
        f"t.{quote(slot.column.name)} = {typed(f'd.v{slots.index(slot)}', slot.column.type)}"
        for slot in layout.key_slots
    ]
    if layout.collection.key_per_partition:
        values.append([key[-1] for key in keys])
        same_key.append(f"{leaf_name('t', table, renamed)} = (${len(values)}::text[])[d.position]")
    differs = ", ".join(
        f"{_judged(slot, f't.{quote(slot.column.name)}')} IS DISTINCT FROM {each}"
        for slot, each in zip(slots, _judged_given(slots), strict=True)
    )
    query = (
        f"SELECT position - 1, differs FROM (SELECT d.position, ARRAY[{differs}] AS differs FROM "
        f"{given}"
        f" LEFT JOIN {relation(table, renamed)} AS t ON {' AND '.join(same_key)}) AS judged"
        " WHERE true = ANY (differs)"
    )
    return {
        position: tuple(slot.field for slot, flag in zip(slots, flags, strict=True) if flag)
        for position, flags in _cursor(connection).execute(query.encode(), values)
    }


def checksum(
    connection: Connection,
    renamed: Mapping[Leaf, str],
    layout: Layout,
    rows: Sequence[TextRow] | None,
) -> int:
    slots, table = _own(layout), layout.table
    values: list[list[str | None]] = []
    if rows is None:
        judged = [_judged(slot, quote(slot.column.name)) for slot in slots]
        condition = layout.collection.rows or "true"
        origin = f"{relation(table, renamed)} AS {quote(table.name)} WHERE ({condition}\n)"
    else:
        judged, (origin, values) = _judged_given(slots), _given(slots, rows)
    query = (
        f"SELECT coalesce(sum(hash_array_extended(ARRAY[{', '.join(judged)}], 0)), 0) FROM {origin}"
    )
    ((total,),) = _cursor(connection).execute(query.encode(), values, binary=True)
    return int(total)


def _cursor(connection: Connection) -> RawCursor[TupleRow]:
    cursor = RawCursor(connection)
    cursor.adapters.register_dumper(list, ListBinaryDumper)  # as text, each item needs escaping
    return cursor


def _own(layout: Layout) -> list[Slot]:
    return [slot for slot in layout.slots if not slot.hops]


def _given(slots: list[Slot], rows: Sequence[TextRow]) -> tuple[str, list[list[str | None]]]:
    arrays = ", ".join(f"${number + 1}::text[]" for number in range(len(slots)))
    names = ", ".join(f"v{number}" for number in range(len(slots)))
    values = [[row[slot.column.name] for row in rows] for slot in slots]
    return f"unnest({arrays}) WITH ORDINALITY AS d ({names}, position)", values


def _judged_given(slots: list[Slot]) -> list[str]:
    return [
        _judged(slot, f"({typed(f'd.v{n}', slot.column.type)})") for n, slot in enumerate(slots)
    ]


def _judged(slot: Slot, value: str) -> str:
    """As jsonb. Printed forms are compared, since some types have no = and some a lax one."""
    sql_type = slot.column.type
    if slot.options.as_:
        return f"to_jsonb({sent(slot, value)})"
    if not slot.options.exact and sql_type.kind in ("timestamp", "timestamptz"):
        return f"to_jsonb(date_trunc('milliseconds', {value}))"
    if sql_type.kind == "json":  # which may hold \u0000, while jsonb may not
        return rf"replace({value}::text, '\u0000', '\u0001')::jsonb"
    if _holds_json(sql_type):
        return f"to_jsonb({value})"
    return f"CASE WHEN num_nulls({value}) = 0 THEN to_jsonb(concat({value})) END"


def _holds_json(sql_type: SqlType) -> bool:
    return sql_type.kind in ("json", "jsonb") or any(
        _holds_json(each) for _, each in record_fields(sql_type)
    )
