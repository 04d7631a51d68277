"""JSON as anyone might type it, against PostgreSQL's own reading of the same text."""

import json
from decimal import Decimal

from bson import Decimal128, Int64
from bson.raw_bson import RawBSONDocument
from hypothesis import example, given, settings
from hypothesis import strategies as st

from qmigrate.codec.cells import Cells
from qmigrate.codec.json_values import MAX_DEPTH, json_values, jsonb_values

DIGITS = st.text("0123456789", min_size=1, max_size=40)
NUMBERS = st.one_of(
    st.builds(
        lambda edge, step: str(edge + step),
        st.sampled_from([0, 2**31, -(2**31), 2**53, 2**63, -(2**63), 2**64, 10**34]),
        st.integers(-2, 2),
    ),
    st.floats(allow_nan=False, allow_infinity=False).map(repr),
    st.builds(
        "{}{}{}{}".format,
        st.sampled_from(["", "-"]),
        DIGITS.map(int),
        st.just("") | DIGITS.map(".{}".format),
        st.just("")
        | st.sampled_from([1, -7, 22, 308, -324, 4000, 7000, -6176]).map("E{:+}".format),
    ),
)
WORDS = st.sampled_from(["", "a", "$date", "$ref", "$id", "a.b", "_id", '"[{', "\\"]) | st.text(
    st.characters(codec="utf-8", min_codepoint=1), max_size=5
)
STRINGS = st.builds(json.dumps, WORDS, ensure_ascii=st.booleans())
SPACES = st.sampled_from(["", " ", "\r\n\t"])


def containers(values):
    members = st.lists(st.builds("{}{}:{}".format, STRINGS, SPACES, values), max_size=4)
    return members.map(lambda each: "{" + ",".join(each) + "}") | st.lists(values, max_size=4).map(
        lambda each: f"[{' , '.join(each)}]"
    )


TEXTS = st.recursive(
    NUMBERS | STRINGS | st.sampled_from(["null", "true", "false"]), containers, max_leaves=8
)

# Every value in the text, with its path, as the server reads it. Repeated keys stay repeated.
LEAVES = """
    WITH RECURSIVE walk (path, value) AS (
        SELECT ARRAY[]::text[], %s::json
        UNION ALL SELECT path || step, inside FROM walk, LATERAL (
            SELECT * FROM json_each(CASE json_typeof(value) WHEN 'object' THEN value END)
            UNION ALL SELECT (n - 1)::text, item FROM json_array_elements(
                CASE json_typeof(value) WHEN 'array' THEN value END
            ) WITH ORDINALITY AS items (item, n)
        ) AS children (step, inside))
    SELECT path, json_typeof(value),
           CASE WHEN json_typeof(value) NOT IN ('object', 'array') THEN value #>> '{}' END
    FROM walk
"""


def expected(source, text):
    """By path. None where no BSON value is exact."""
    rows = source.rows(LEAVES, [text])
    leaves = {
        tuple(path): (kind, Decimal(said) if kind == "number" else said)
        for path, kind, said in rows
    }
    numbers = [value for kind, value in leaves.values() if kind == "number"]
    fits = len(leaves) == len(rows) and max(map(len, leaves)) < MAX_DEPTH
    return leaves if fits and all(map(fits_decimal128, numbers)) else None


def fits_decimal128(number):
    _, digits, exponent = number.as_tuple()
    kept = "".join(map(str, digits)).rstrip("0")
    lowest = exponent + len(digits) - len(kept)
    return not number or (len(kept) <= 34 and lowest >= -6176 and lowest + len(kept) <= 6145)


def found(value, path=()):
    if isinstance(value, RawBSONDocument | list):
        is_list = isinstance(value, list)
        leaves = {path: ("array" if is_list else "object", None)}
        for step, inside in enumerate(value) if is_list else value.items():
            leaves |= found(inside, (*path, str(step)))
        return leaves
    if value is None or isinstance(value, bool):
        return {path: ("null", None) if value is None else ("boolean", str(value).lower())}
    if isinstance(value, str):
        return {path: ("string", value)}
    assert type(value) in (int, Int64, float, Decimal128)
    return {path: ("number", Decimal(str(value)))}


def test_json_arrives_exactly_or_is_refused(source):
    @settings(max_examples=120)
    @given(st.lists(TEXTS, min_size=1, max_size=6))
    @example(["[" * depth + "]" * depth for depth in (MAX_DEPTH, MAX_DEPTH + 1)])
    @example([json.dumps(['\\"' + "[" * 400]), '{"a": 1, "\\u0061": 1}', "0.1000000000000000055"])
    def check(typed):
        normalised = [source.value("SELECT %s::jsonb::text", [text]) for text in typed]
        for texts, convert in ((typed, json_values), (normalised, jsonb_values)):
            encoded = convert(Cells.of([text.encode() for text in texts]), b"v\0")
            for row, element in enumerate(encoded.elements.join().values()):
                size = (len(element) + 5).to_bytes(4, "little")
                arrived = found(RawBSONDocument(size + element + b"\0")["v"])
                assert (None if row in encoded.problems else arrived) == expected(
                    source, texts[row]
                )

    check()
