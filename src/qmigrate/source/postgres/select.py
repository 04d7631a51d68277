"""The one SELECT that reads a slice, with each column in the form that the encoder expects."""

from collections.abc import Iterable, Mapping

from psycopg import sql

from qmigrate.catalog.layout import Hop, Layout, Slot
from qmigrate.catalog.tables import Leaf, SqlType, Table
from qmigrate.source.slices import Descendants, Key, Keys, KeysAlone, Slice, Span

_AS_TEXT = ("numeric", "json", "jsonb")


def quote(*names: str) -> str:
    return sql.Identifier(*names).as_string()


def literal(value: str) -> str:
    return sql.Literal(value).as_string()


def present_name(leaf: Leaf, renamed: Mapping[Leaf, str]) -> str:
    """A fence renames queue tables, while layouts go on using their former names."""
    return quote(leaf.schema, renamed.get(leaf, leaf.name))


def relation(table: Table, renamed: Mapping[Leaf, str]) -> str:
    """The table's rows: with its partitions', but without its inheritance children's."""
    only = "" if table.partitioned else "ONLY "
    return only + present_name(Leaf(table.schema, table.name), renamed)


def leaf_name(alias: str, table: Table, renamed: Mapping[Leaf, str]) -> str:
    """The name of the leaf that holds a row."""
    cases = [
        f"WHEN {literal(present_name(leaf, renamed))}::regclass THEN {literal(leaf.name)}"
        for leaf in table.leaves
    ]
    return f"CASE {alias}.tableoid {' '.join(cases)} END" if cases else "''"


def select_slice(layout: Layout, part: Slice, renamed: Mapping[Leaf, str]) -> str:
    table, collection = layout.table, layout.collection
    joins = _Joins(renamed)
    cells = [sent(slot, joins.column(slot.hops, slot.column.name)) for slot in layout.slots]
    if layout.tagged:
        cells.append("t._qmigrate_tag")
    if isinstance(part, KeysAlone):
        return f"SELECT {', '.join(cells)} FROM ({_keys(table, collection.key, part.keys)}) AS t"

    source, conditions = relation(table, renamed), ["true"]
    if collection.rows:
        conditions.append(f"({collection.rows}\n)")  # the line break ends a trailing comment
    outer = ""
    match part:
        case Span(leaf, start, end):
            source = f"ONLY {present_name(leaf, renamed)}"
            conditions += [f"ctid >= '({start},0)'"] if start else []
            conditions += [f"ctid < '({end},0)'"] if end else []
        case Keys(keys):
            conditions.append(_among(map(quote, collection.key), table, collection.key, keys))
        case Descendants(hops, keys):
            parent = hops[-1].parent
            columns = [joins.column(hops, name) for name in parent.key]
            outer = f" WHERE {_among(columns, parent, parent.key, keys)}"

    # The subquery keeps the joined tables' columns out of sight of the user's condition.
    inner = [quote(name) for name in joins.own_columns]
    if layout.tagged:
        tag = leaf_name(quote(table.name), table, renamed) if collection.key else "ctid::text"
        inner.append(f"{tag} AS _qmigrate_tag")
    rows = (
        f"SELECT {', '.join(inner)} FROM {source} AS {quote(table.name)}"
        f" WHERE {' AND '.join(conditions)}"
    )
    return f"SELECT {', '.join(cells)} FROM ({rows}) AS t{joins.clauses}{outer}"


def sent(slot: Slot, value: str) -> str:
    sql_type, options = slot.column.type, slot.options
    if options.as_ == "string":
        return _printed(value)
    if options.as_ == "milliseconds":
        number = f"extract(epoch FROM {_wire(value, sql_type, options.zone)}) * 1000"
        return f"({number})::text" if options.exact else f"floor({number})::text"
    if options.as_:
        unit, hour = ("seconds", 3600) if options.as_ == "date" else ("milliseconds", 3_600_000)
        # Through text, because multiplying an interval would round through a double. In two
        # parts, because PostgreSQL 14 reads each as an int32.
        hours, rest = (f"{part}({value}::numeric, {hour})::text" for part in ("div", "mod"))
        return f"timestamptz 'epoch' + ({hours} || ' hours ' || {rest} || ' {unit}')::interval"
    return _wire(value, sql_type, options.zone)


def typed(text: str, sql_type: SqlType) -> str:
    """The value that this SQL text stands for. Money as text would depend on the locale."""
    return f"{text}::numeric::money" if sql_type.kind == "money" else f"{text}::{sql_type.name}"


def _wire(value: str, sql_type: SqlType, zone: str | None) -> str:
    match sql_type.kind, sql_type.element:
        case "timestamp", _ if zone:
            return f"({value} AT TIME ZONE {literal(zone)})"
        case "float32", _:
            return f"{value}::text::float8"
        case "money", _:
            return f"{value}::numeric::text"
        case "hstore", _:
            return f"to_jsonb({value})::text"
        case "other", _:
            return _printed(value)
        case "composite", _:
            parts = [
                _wire(f"({value}).{quote(name)}", each, zone) for name, each in sql_type.fields
            ]
        case "range", SqlType() as element:
            bounds = (
                f"CASE WHEN isempty({value}) THEN 'empty' ELSE"
                f" CASE WHEN lower_inc({value}) THEN '[' ELSE '(' END ||"
                f" CASE WHEN upper_inc({value}) THEN ']' ELSE ')' END END"
            )
            parts = [
                _wire(f"lower({value})", element, zone),
                _wire(f"upper({value})", element, zone),
                bounds,
            ]
        case "array", SqlType() as element:
            parts = [f"coalesce(array_dims({value}), '')", _elements(value, element, zone)]
        case kind, _:
            return f"{value}::text" if kind in _AS_TEXT else value
    return _unless_null(value, f"ROW({', '.join(parts)})")


def _elements(array: str, element: SqlType, zone: str | None) -> str:
    if element.kind in _AS_TEXT:
        return f"{array}::text[]"
    if (each := _wire("u.item", element, zone)) == "u.item":
        return array
    return f"ARRAY(SELECT {each} FROM (SELECT unnest({array}) AS item) AS u)"


def _printed(value: str) -> str:
    """The type's own output. A cast to text differs: it adds /32 to an inet, for one."""
    return _unless_null(value, f"concat({value})")


def _unless_null(value: str, result: str) -> str:
    # IS NULL would also be true of a record whose fields are all NULL.
    return f"CASE WHEN num_nulls({value}) = 0 THEN {result} END"


def _keys(table: Table, columns: tuple[str, ...], keys: list[Key], tagged: bool = True) -> str:
    """A query that gives these keys as typed columns."""
    texts = [
        sql.Literal(list(values)).as_string() + "::text[]" for values in zip(*keys, strict=True)
    ]
    names = [f"k{position}" for position in range(len(texts))]
    cells = [
        f"{name}::{table.column(column).type.name} AS {quote(column)}"
        for name, column in zip(names, columns, strict=False)
    ]
    if tagged and len(names) > len(columns):
        cells.append(f"{names[-1]} AS _qmigrate_tag")
    return f"SELECT {', '.join(cells)} FROM unnest({', '.join(texts)}) AS k ({', '.join(names)})"


def _among(values: Iterable[str], table: Table, columns: tuple[str, ...], keys: list[Key]) -> str:
    return f"({', '.join(values)}) IN ({_keys(table, columns, keys, tagged=False)})"


class _Joins:
    """The ancestors that a query needs, each joined once."""

    def __init__(self, renamed: Mapping[Leaf, str]) -> None:
        self.clauses = ""
        self.own_columns: dict[str, None] = {}
        self._aliases: dict[tuple[Hop, ...], str] = {}
        self._renamed = renamed

    def column(self, hops: tuple[Hop, ...], name: str) -> str:
        if not hops:
            self.own_columns[name] = None
            return f"t.{quote(name)}"
        if hops not in self._aliases:
            hop = hops[-1]
            children = [self.column(hops[:-1], column) for column in hop.columns]
            alias = self._aliases[hops] = f"p{len(self._aliases)}"
            parents = [f"{alias}.{quote(column)}" for column in hop.parent_columns]
            self.clauses += (
                f" LEFT JOIN {relation(hop.parent, self._renamed)} AS {alias}"
                f" ON ({', '.join(parents)}) = ({', '.join(children)})"
            )
        return f"{self._aliases[hops]}.{quote(name)}"
