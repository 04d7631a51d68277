"""Random values of every SQL type, as SQL text, and what each must become in BSON.

Expected values come from PostgreSQL's text output and its own arithmetic, never from the encoder.
"""

import json
import struct
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal

import bson
from bson import Binary, DatetimeMS, Decimal128, Int64
from hypothesis import strategies as st
from psycopg.types.hstore import HstoreLoader

TYPES = """
    CREATE EXTENSION citext; CREATE EXTENSION hstore;
    CREATE TYPE mood AS ENUM ('sad', 'it''s "ok"', 'très bien');
    CREATE DOMAIN positive AS bigint CHECK (VALUE > 0);
    CREATE TYPE stop AS (place text, at timestamptz, fare numeric, host inet);
"""
FIRST, LAST = -62_135_596_800_000, 253_402_300_799_999
ABSENT = object()

text = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=12)
words = text | st.sampled_from(["$date", "$ref", "$id", "a.b", "", "NULL", "{x}", '"\\', "_id"])
numerics = st.builds(
    lambda digits, scale: f"{Decimal(f'{digits}e{-scale}'):f}",
    st.integers(-(10**34) + 1, 10**34 - 1) | st.integers(-9999, 9999),
    st.integers(0, 45),
) | st.sampled_from(["NaN", "Infinity", "-Infinity"])
days = st.builds(
    "{:04}-{:02}-{:02}".format,
    st.integers(1, 4000) | st.integers(1965, 2040),
    st.integers(1, 12),
    st.integers(1, 28),
)
extremes = [
    "infinity",
    "-infinity",
    "12000-02-29",
    "0044-03-15 BC",
    "294276-12-31",
    "4713-01-01 BC",
]
instants = st.builds("{} {}".format, days, st.times()) | st.sampled_from(
    [
        *extremes,
        "9999-12-31 23:59:59.999999",
        "10000-01-01 00:00:00.00001",
        "0001-12-31 23:59:59.999999 BC",
    ]
)
json_texts = st.recursive(
    st.sampled_from(["null", "true", "false", "1.50", "1e2", "-0.0", "1E-400", "9007199254740993"])
    | st.integers(-(10**25), 10**25).map(str)
    | st.floats(-1e15, 1e15).map(repr)
    | numerics.filter(lambda number: number[-1].isdigit())
    | words.map(json.dumps),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{','.join(items)}]")
        | st.dictionaries(words, inner, max_size=3).map(
            lambda pairs: "{" + ",".join(f"{json.dumps(k)}:{v}" for k, v in pairs.items()) + "}"
        )
    ),
    max_leaves=6,
)


def integers(bits):
    return st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def quoted(value):
    return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'


@dataclass
class Type:
    name: str
    texts: st.SearchStrategy
    convert: object  # from the printed value

    def expected(self, source, printed):
        """The BSON value, and its entry in _exact."""
        return self.convert(printed), None


class Time(Type):
    def expected(self, source, printed):
        if "infinity" in printed:
            return DatetimeMS(FIRST if printed[0] == "-" else LAST), printed
        whole, rest = source.rows(
            f"SELECT extract(epoch FROM date_trunc('second', v::timestamp)),"
            f" extract(microseconds FROM v::timestamp)::int %% 1000000 FROM CAST(%s AS "
            f"{self.name}) v",
            [printed],
        )[0]
        milliseconds = int(whole) * 1000 + rest // 1000
        clamped = min(max(milliseconds, FIRST), LAST)
        return DatetimeMS(clamped), (rest % 1000 or None) if clamped == milliseconds else printed


class Parts(Type):
    """`convert` names each part's SQL expression and type."""

    def expected(self, source, printed):
        parts = {
            name: expected_of(source, part, printed_by(source, sql, self.name, printed))
            for name, (sql, part) in self.convert.items()
        }
        exact = {name: exact for name, (_, exact) in parts.items() if exact is not None}
        return {name: value for name, (value, _) in parts.items()}, exact or None


class Array(Type):
    def expected(self, source, printed):
        def walk(item):
            if not isinstance(item, list):
                return expected_of(source, self.convert, item)
            pairs = [walk(each) for each in item]
            return [None if v is ABSENT else v for v, _ in pairs], [exact for _, exact in pairs]

        def holds_any(exact):
            return any(map(holds_any, exact)) if isinstance(exact, list) else exact is not None

        values, exact = walk(source.value("SELECT %s::text::text[]", [printed]))
        return values, exact if holds_any(exact) else None


def printed_by(source, expression, type_name, value):
    return source.value(
        f"SELECT CASE WHEN num_nulls(part) = 0 THEN format('%%s', part) END"
        f" FROM (SELECT {expression} AS part FROM (SELECT %s::text::{type_name} AS v) AS given) "
        f"AS parts",
        [value],
    )


def expected_of(source, sql_type, printed):
    if printed is None:
        return ABSENT if sql_type.name in ("json", "jsonb") else None, None
    return sql_type.expected(source, printed)


def from_json(printed):
    def whole(digits):
        return int(digits) if -(2**63) <= int(digits) < 2**63 else Decimal128(digits)

    def fraction(digits):
        return (
            float(digits) if Decimal(str(float(digits))) == Decimal(digits) else Decimal128(digits)
        )

    return json.loads(printed, parse_int=whole, parse_float=fraction)


def array_of(element, texts=None, dimensions=True):
    items = (element.texts if texts is None else texts).map(quoted) | st.just("NULL")
    flat = st.lists(items, max_size=4).map(lambda each: f"{{{','.join(each)}}}")
    square = st.tuples(items, items, items, items).map(lambda each: "{{%s,%s},{%s,%s}}" % each)  # noqa: UP031
    return Array(f"{element.name}[]", flat | square if dimensions else flat, element)


def range_of(name, element, ordered):
    texts = st.builds(
        lambda ends, bounds, lower, upper: (
            f"{bounds[0]}{quoted(ends[0]) * lower},{quoted(ends[1]) * upper}{bounds[1]}"
        ),
        st.lists(ordered, min_size=2, max_size=2).map(
            lambda ends: [str(end) for end in sorted(ends)]
        ),
        st.sampled_from(["[)", "[]", "(]", "()"]),
        st.booleans(),
        st.booleans(),
    )
    bounds = "CASE WHEN isempty(v) THEN 'empty' ELSE left(v::text, 1) || right(v::text, 1) END"
    parts = {
        "lower": ("lower(v)", element),
        "upper": ("upper(v)", element),
        "bounds": (bounds, TEXT),
    }
    return Parts(name, texts | st.just("empty"), parts)


TEXT = Type("text", words, str)
INT = Type("integer", integers(32).map(str), int)
BIGINT = Type("bigint", integers(64).map(str), Int64)
REAL = Type("real", st.floats(width=32).map(repr), float)
NUMERIC = Type("numeric", numerics, Decimal128)
INSTANT = Time("timestamptz", instants, None)
INET = Type("inet", st.ip_addresses().map(str), str)
JSONB = Type("jsonb", json_texts, from_json)
MOOD = Type("mood", st.sampled_from(["sad", 'it\'s "ok"', "très bien"]), str)
STOP = Parts(
    "stop",
    st.tuples(
        *(each.texts.map(quoted) | st.just("") for each in (TEXT, INSTANT, NUMERIC, INET))
    ).map(lambda parts: f"({','.join(parts)})"),
    {
        "place": ("(v).place", TEXT),
        "at": ("(v).at", INSTANT),
        "fare": ("(v).fare", NUMERIC),
        "host": ("(v).host", INET),
    },
)
INTERVAL = Parts(
    "interval",
    st.builds(
        "{} mons {} days {} seconds {} microseconds".format, *map(integers, (30, 30, 31, 21))
    ),
    {
        "months": ("(extract(year FROM v) * 12 + extract(month FROM v))::int", INT),
        "days": ("extract(day FROM v)::int", INT),
        "microseconds": (
            "((extract(hour FROM v) * 60 + extract(minute FROM v)) * 60000000 + "
            "extract(microseconds FROM v))::bigint",
            BIGINT,
        ),
    },
)
HSTORE = Type(
    "hstore",
    st.dictionaries(words, words.map(quoted) | st.just("NULL"), max_size=3).map(
        lambda pairs: ",".join(f"{quoted(key)}=>{value}" for key, value in pairs.items())
    ),
    lambda printed: HstoreLoader(0).load(printed.encode()),
)
TSTZRANGE = range_of("tstzrange", INSTANT, st.datetimes())

EVERY_TYPE = [
    TEXT,
    INT,
    BIGINT,
    REAL,
    NUMERIC,
    INSTANT,
    INET,
    JSONB,
    MOOD,
    STOP,
    INTERVAL,
    HSTORE,
    TSTZRANGE,
    Type("boolean", st.sampled_from("tf"), lambda printed: printed == "t"),
    Type("smallint", integers(16).map(str), int),
    Type("positive", st.integers(1, 2**63 - 1).map(str), Int64),
    Type("double precision", st.floats().map(repr), float),
    Type("numeric(12, 4)", st.decimals(-9999, 9999, places=4).map(str), Decimal128),
    Type(
        "money",
        st.decimals(-(10**9), 10**9, places=2).map(str),
        lambda printed: Decimal128(printed.replace("$", "").replace(",", "")),
    ),
    Type("varchar(12)", text, str),
    Type("char(12)", text, str),
    Type("citext", words, str),
    Type("uuid", st.uuids().map(str), lambda printed: Binary.from_uuid(uuid.UUID(printed))),
    Type(
        "bytea",
        st.binary(max_size=9).map(lambda raw: "\\x" + raw.hex()),
        lambda printed: bytes.fromhex(printed[2:]),
    ),
    Time("timestamp", instants, None),
    Time("date", days | st.sampled_from(extremes), None),
    Type("json", json_texts, from_json),
    Type("time", st.times().map(str), str),
    Type("bit varying", st.text("01", max_size=9), str),
    Type("point", st.builds("({},{})".format, st.floats(-9, 9), st.floats(-9, 9)), str),
    Type("int4multirange", st.sampled_from(["{}", "{[1,3),[7,9)}"]), str),
    range_of("int8range", BIGINT, integers(60)),
    range_of("numrange", NUMERIC, st.decimals(-99, 99, places=3)),
    *map(array_of, (TEXT, BIGINT, REAL, NUMERIC, INSTANT, INET, MOOD, STOP, INTERVAL, TSTZRANGE)),
    array_of(JSONB, json_texts.filter(lambda each: each != "null"), dimensions=False),
]

rows_of_every_type = st.lists(
    st.tuples(*(each.texts | st.none() for each in EVERY_TYPE)), min_size=1, max_size=3
)


def create_table_of_every_type(source):
    columns = ", ".join(f"c{n} {each.name}" for n, each in enumerate(EVERY_TYPE))
    source.execute(f"{TYPES} CREATE TABLE every_type (id serial PRIMARY KEY, {columns})")


def insert_rows(source, rows):
    casts = ", ".join(f"%s::text::{each.name}" for each in EVERY_TYPE)
    for row in rows:
        source.execute(f"INSERT INTO every_type VALUES (DEFAULT, {casts})", row)


def printed_rows(source):
    cells = ", ".join(
        f"CASE WHEN num_nulls(c{n}) = 0 THEN format('%s', c{n}) END" for n in range(len(EVERY_TYPE))
    )
    return source.rows(f"SELECT id, {cells} FROM every_type ORDER BY id")


def expected_document(source, row):
    document, exact = {"_id": row[0]}, {}
    for n, (sql_type, printed) in enumerate(zip(EVERY_TYPE, row[1:], strict=True)):
        value, remainder = expected_of(source, sql_type, printed)
        if value is not ABSENT:
            document[f"c{n}"] = value
        if remainder is not None:
            exact[f"c{n}"] = remainder
    return document | ({"_exact": exact} if exact else {})


def exactly(value):
    """A form in which equal means the same BSON type and the same bits."""
    if isinstance(value, Mapping):
        return {field: exactly(each) for field, each in value.items()}
    if isinstance(value, list):
        return [exactly(each) for each in value]
    if isinstance(value, float):
        return ("NaN" if value != value else struct.pack("d", value), repr(value))
    return bson.encode({"": value}), repr(value) if isinstance(value, str | Decimal128) else None
