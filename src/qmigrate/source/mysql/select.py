"""The SELECT that reads a slice."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from qmigrate.catalog.layout import Hop, Layout
from qmigrate.catalog.tables import SqlType, Table
from qmigrate.source.mysql.cells import Part, constant, parts_of
from qmigrate.source.mysql.connection import literal, quote
from qmigrate.source.slices import Descendants, Slice, Span


class SliceQuery:
    """A slice's rows, as parts that join into the encoder's form, all but a keyless table's tag."""

    def __init__(self, layout: Layout, part: Slice, renamed: Mapping[str, str]) -> None:
        self._layout, self._renamed = layout, renamed
        self._aliases: dict[tuple[Hop, ...], str] = {(): "t"}
        self._joins = ""
        self._values = [self._column(slot.hops, slot.column.name) for slot in layout.slots]
        table = layout.table
        # The line break ends a trailing comment.
        inner = [f"({layout.collection.rows}\n)"] if layout.collection.rows else []
        self._outer = "true"
        if isinstance(part, Span):
            bounds = ((part.start, ">"), (part.end, "<"))
            inner += [beyond(table.key, cut, way) for cut, way in bounds if isinstance(cut, tuple)]
        else:
            assert isinstance(part, Descendants)  # only a change feed reads by key
            parent = part.hops[-1].parent
            columns = ", ".join(self._column(part.hops, name) for name in parent.key)
            self._outer = f"({columns}) IN ({', '.join(_key(parent, key) for key in part.keys)})"
        # The subquery keeps the joined tables' columns out of sight of the user's condition.
        self._from = (
            f"(SELECT {', '.join(quote(column.name) for column in table.columns)}"
            f" FROM {self._name(table)} AS {quote(table.name)}"
            f" WHERE {' AND '.join(inner) or 'true'}) AS t{self._joins}"
        )

    def packed(self) -> tuple[str, list[Part]]:
        """In as few parts as can be. One that would outgrow max_allowed_packet is NULL."""
        parts = _joined(self._parts(loose=False))
        return self._query(parts, self._outer), parts

    def outgrown(self) -> tuple[str, list[Part]]:
        """The rows for which `packed` has such a NULL."""
        nulls = " OR ".join(f"ISNULL({each.sql})" for each in self.packed()[1] if not each.finish)
        parts = self._parts(loose=True)
        return self._query(parts, f"{self._outer} AND ({nulls})"), parts

    def _query(self, parts: list[Part], condition: str) -> str:
        cells = ", ".join(each.sql for each in parts)
        return f"SELECT {cells} FROM {self._from} WHERE {condition}"

    def _parts(self, *, loose: bool) -> list[Part]:
        layout = self._layout
        parts = [Part(constant((len(layout.slots) + layout.tagged).to_bytes(2)))]
        for slot, value in zip(layout.slots, self._values, strict=True):
            parts += parts_of(slot, value, loose=loose)
        return parts

    def _name(self, table: Table) -> str:
        return quote(self._renamed.get(table.name, table.name))

    def _column(self, hops: tuple[Hop, ...], name: str) -> str:
        """Joins each ancestor once."""
        if hops not in self._aliases:
            hop = hops[-1]
            children = ", ".join(self._column(hops[:-1], column) for column in hop.columns)
            alias = self._aliases[hops] = f"p{len(self._aliases)}"
            parents = ", ".join(f"{alias}.{quote(column)}" for column in hop.parent_columns)
            self._joins += (
                f" LEFT JOIN {self._name(hop.parent)} AS {alias} ON ({parents}) = ({children})"
            )
        return f"{self._aliases[hops]}.{quote(name)}"


def beyond(key: Sequence[str], cut: Sequence[str], way: str) -> str:
    """Rows at or after a cut (>), or before it (<). MySQL scans no range for (a, b) < (x, y)."""
    column = quote(key[0])
    if len(cut) == 1:
        return f"{column} {'>=' if way == '>' else '<'} {cut[0]}"
    return f"({column} {way} {cut[0]} OR {column} = {cut[0]} AND {beyond(key[1:], cut[1:], way)})"


def _joined(parts: list[Part]) -> list[Part]:
    joined = []
    for ready, run in groupby(parts, lambda each: each.finish is None):
        alike = list(run)
        joined += [Part(f"CONCAT({', '.join(each.sql for each in alike)})")] if ready else alike
    return joined


def _key(table: Table, key: Sequence[str]) -> str:
    types = (table.column(name).type for name in table.key)
    return f"({', '.join(map(_typed, key, types))})"


def _typed(text: str, sql_type: SqlType) -> str:
    """The decoder's text as a constant. A number in quotes would be compared as a double."""
    match sql_type.kind:
        case "bytes":
            return constant(bytes.fromhex(text.removeprefix("\\x")))
        case "bool":
            return str(text == "true")
        case "int16" | "int32" | "int64" | "numeric":
            return f"CAST({literal(text)} AS DECIMAL(65, {(sql_type.digits or (0, 0))[1]}))"
        case "timestamptz":
            return literal(text.removesuffix("+00"))
    return literal(text)
