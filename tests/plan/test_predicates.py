"""PostgreSQL judges the translator: a filter must pick the documents of the rows that SQL picks."""

import random
import uuid
from contextlib import suppress
from dataclasses import dataclass

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmigrate.plan.values import Bson
from qmigrate.translate.filters import NEVER, for_index
from qmigrate.translate.infer import infer_plan
from qmigrate.translate.predicates import to_check, to_expression, to_filter
from qmigrate.translate.sql import Untranslatable
from qmigrate.translate.terms import Scope
from support.catalogs import catalog_of
from support.commands import run
from support.databases import mongo_url_of, postgres_database

TIMES = [f"'2026-01-01 00:00:00.{micro}+00'" for micro in ("000", "0001", "0009", "001", "0011")]
NUMBERS = ["0", "1", "-1", "0.1", "0.5", "2", "'NaN'", "'Infinity'", "'-Infinity'"]
TEXTS = ["''", "'a'", "'B'", "'ab'", "' a '", "'é'", "'$x'", "'a%'", "E'a\\n'", "'it''s'", "'K'"]
# Each type has two columns, and the values that rows and conditions draw on.
TYPES = {
    "i": ("int", ["0", "1", "-1", "2", "7"]),
    "n": ("numeric", NUMBERS),
    "f": ("float8", NUMBERS),
    "r": ("real", NUMBERS),
    "t": ("text", TEXTS),
    "v": ("varchar(5)", TEXTS),
    "c": ("char(4)", ["''", "'a'", "'a '", "'ab'"]),
    "b": ("bool", ["true", "false"]),
    "e": ("state", ["'queued'", "'active'", "'done'"]),
    "u": ("uuid", [f"'{uuid.UUID(int=number << 120)}'" for number in (0, 1, 200)]),
    "at": ("timestamptz", [*TIMES, "'infinity'", "'-infinity'"]),
    "d": ("date", ["'2025-12-31'", "'2026-01-01'", "'2026-01-02'"]),
    "iv": ("interval", ["'0 seconds'", "'1 day'", "'24 hours'", "'1 month'", "'-90 minutes'"]),
    "j": ("jsonb", ["'null'", "'{}'", "'[null]'", "'1.5'", "'\"a\"'", "'true'"]),
    "a": ("int[]", ["'{}'", "'{NULL}'", "'{1,2}'", "'{{1,2},{3,4}}'"]),
}
COMPARED = [name for name in TYPES if name not in ("j", "a")]
OPERATORS = st.sampled_from(["=", "<>", "<", "<=", ">", ">="])
SPECIAL = [
    "b1", "t1 LIKE 'a%'", "t1 NOT LIKE '_'", "v1 ILIKE 'b'", "t1 LIKE 'a\\%'", "t1 ~ '^[a-z]+$'",
    "t1 ~* '^[a-k]b?$'", "t1 !~ 'a.'", "btrim(t1) LIKE 'a'", "length(t1) > 1", "length(c1) = 1",
    "octet_length(t1) = 2", "btrim(t1) <> ''", "i1 + i2 > 1", "i1 * 2 - 1 <= i2", "i1 % 2 = -1",
    "abs(i1) = 1", "n1 + i1 >= 1", "f1 * 2 > f2", "i1 > 0.5", "i1 < n1", "greatest(i1, i2) = 1",
    "coalesce(i1, 0) + coalesce(i2, 0) = 0", "num_nonnulls(i1, j1, a1) = 2", "cardinality(a1) > 2",
    "array_length(a1, 1) = 2", "array_length(a1, 1) IS NULL", "jsonb_typeof(j1) = 'null'",
    "jsonb_typeof(j1) IN ('object', 'number')", "d1 <= at1", "d1 + interval '1 day' > d2",
    "CASE e1 WHEN 'done' THEN 1 WHEN 'active' THEN i1 END > 0", "i1 IN (i2, 7)", "needed > 3",
    "needed <> 3", "i1 NOT IN (1, NULL)", "e1 = ANY ('{queued,done}')",
    "(i1 IS NOT NULL)::int + (j1 IS NULL)::int = 1",
]  # fmt: skip


@st.composite
def comparisons(draw):
    name = draw(st.sampled_from(COMPARED))
    values = st.sampled_from(TYPES[name][1])
    operator, value, other = draw(OPERATORS), draw(values), draw(values)
    return draw(
        st.sampled_from(
            [
                f"{name}1 {operator} {value}",
                f"{value} {operator} {name}2",
                f"{name}1 {operator} {name}2",
                f"{name}1 IN ({value}, {other})",
                f"{name}1 BETWEEN {value} AND {other}",
                f"{name}1 IS DISTINCT FROM {value}",
                f"{name}1 IS NOT DISTINCT FROM {name}2",
                f"coalesce({name}1, {name}2) {operator} {value}",
                f"coalesce({name}1, {other}) = {value}",
            ]
        )
    )


def combined(inner):
    forms = [
        "({}) AND ({})", "({}) OR ({})", "NOT (({}) AND ({}))", "NOT ({}) OR ({})", "({}) = ({})",
        "({}) < ({})", "({}) IS NOT TRUE AND ({})", "({}) IS NULL OR ({}) IS FALSE",
        "CASE WHEN {} THEN {} ELSE b2 END",
    ]  # fmt: skip
    return st.builds(str.format, st.sampled_from(forms), inner, inner)


null_tests = st.builds(
    "{}1 IS {}".format, st.sampled_from(list(TYPES)), st.sampled_from(["NULL", "NOT NULL"])
)
conditions = st.recursive(
    comparisons() | null_tests | st.sampled_from(SPECIAL), combined, max_leaves=5
)


@dataclass
class Both:
    source: object
    documents: object
    scope: Scope

    def _repr_pretty_(self, printer, _):
        printer.text("both")

    def rows(self, condition):
        return {row[0] for row in self.source.rows(f"SELECT id FROM things WHERE {condition}")}

    def matching(self, where, **options):
        as_stored = Bson.parse(str(Bson(where))).value
        return {each["_id"] for each in self.documents.find(as_stored, {"_id": 1}, **options)}

    def as_catalog_prints(self, condition):
        with self.source.connection.transaction(force_rollback=True):
            self.source.execute(
                f"ALTER TABLE things ADD CONSTRAINT c CHECK ({condition}) NOT VALID"
            )
            self.source.execute("SET LOCAL search_path = pg_catalog; SET LOCAL TimeZone = 'UTC'")
            return self.source.value(
                "SELECT pg_get_expr(conbin, conrelid) FROM pg_constraint WHERE conname = 'c'"
            )

    def judge(self, condition, sql):
        assert self.matching(to_filter(sql, self.scope)) == self.rows(condition), sql
        passing = self.rows(f"({condition}) IS NOT FALSE")
        assert self.matching(to_check(sql, self.scope)) == passing, sql


@pytest.fixture(scope="module")
def both(postgres_server, mongo_server, mongo_client, tmp_path_factory):
    chance, name = random.Random(1), f"test_{uuid.uuid4().hex[:12]}"
    collations = {"text": ' COLLATE "C"', "varchar(5)": ' COLLATE "C"'}
    columns = [
        f"{n}{k} {sql}{collations.get(sql, '')}" for n, (sql, _) in TYPES.items() for k in "12"
    ]
    rows = [
        [str(key), str(key % 7)]
        + [chance.choice([*values, "NULL", "NULL"]) for _, values in TYPES.values() for _ in "12"]
        for key in range(300)
    ]
    with postgres_database(postgres_server) as source, pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("predicates"))
        source.execute(f"""
            SET TimeZone = 'UTC';
            CREATE TYPE state AS ENUM ('queued', 'active', 'done');
            CREATE TABLE things (id int PRIMARY KEY, needed int NOT NULL, {", ".join(columns)});
            INSERT INTO things VALUES {", ".join(f"({', '.join(row)})" for row in rows)}
        """)
        run("copy", source.url, mongo_url_of(mongo_server, name))
        catalog = catalog_of(source.url)
        scope = Scope(catalog, infer_plan(catalog).collections["things"])
        yield Both(source, mongo_client[name].things, scope)
    mongo_client.drop_database(name)


@settings(max_examples=400)
@given(conditions)
def test_filters_and_checks_agree_with_postgres(both, condition):
    for sql in (condition, both.as_catalog_prints(condition)):
        with suppress(Untranslatable):
            both.judge(condition, sql)


@pytest.mark.parametrize("name", [name for name in COMPARED if name != "c"])
def test_every_plain_comparison_is_translated(both, name):
    """The random test lets the translator decline, so this one shows that it does not."""
    for operator in ("=", "<>", "<", "<=", ">", ">="):
        for right in (*TYPES[name][1], f"{name}2"):
            condition = f"{name}1 {operator} {right}"
            both.judge(condition, both.as_catalog_prints(condition))


def test_a_long_list_is_translated(both):
    condition = f"i1 NOT IN ({', '.join(map(str, range(2, 2000)))})"
    both.judge(condition, condition)


def test_every_function_is_translated(both):
    for condition in (*SPECIAL, "c1 = 'a'", "c1 <> 'a'", "c1 = c2"):
        both.judge(condition, condition)
        both.judge(f"NOT ({condition})", both.as_catalog_prints(f"NOT ({condition})"))


indexable = st.recursive(
    st.sampled_from(
        ["e1 <= 'active'", "t1 <> 'a'", "n1 IS NOT NULL", "at1 IS NOT NULL", "u1 IS NOT NULL", "b1",
         "i1 IS NULL", "f1 > 0", f"at2 > {TIMES[1]}", "i2 NOT IN (1, 2)", "j1 IS NOT NULL"]
    ),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from(["AND", "OR"]), inner),
    max_leaves=7,
)  # fmt: skip


@settings(max_examples=25)
@given(indexable)
def test_a_partial_index_holds_exactly_the_rows_of_its_condition(both, condition):
    where = for_index(to_filter(condition, both.scope))
    if where in ({}, NEVER):
        return
    both.documents.create_index("needed", name="partial", partialFilterExpression=where)
    try:
        assert both.matching({}, hint="partial") == both.rows(condition)
    finally:
        both.documents.drop_index("partial")


@pytest.mark.parametrize(
    "value",
    [
        "coalesce(i1, 0) + 1",
        "'$i1'",
        "least(i1, 1)",
        "CASE WHEN i1 < 2 AND t1 IS NOT NULL THEN t1 WHEN e1 > 'queued' OR n1 > 0 THEN 'late' END",
    ],
)
def test_expressions_compute_what_postgres_does(both, value):
    computed = both.documents.aggregate([{"$set": {"x": to_expression(value, both.scope)}}])
    expected = dict(both.source.rows(f"SELECT id, {value} FROM things"))
    assert {each["_id"]: each.get("x") for each in computed} == expected


@pytest.mark.parametrize(
    "condition",
    [
        "lower(t1) = t1",
        "i1 / 2 = 1",
        "t1 ~ '\\w+'",
        "j1 ->> 'a' = 'b'",
        "at1 + interval '1 month' > at2",
        "at1 > now()",
        "n1::int = 1",
        "i1 IN (SELECT 1)",
        "public.length(t1) = 1",
        "i1 OPERATOR(public.=) 1",
        "(" * 3000 + "b1" + ")" * 3000,
        "(" * 25 + "b1" + "".join(f" = (i1 > {n}))" for n in range(25)),
    ],
    ids=lambda condition: condition[:30],
)
def test_what_has_no_exact_form_is_declined(both, condition):
    with pytest.raises(Untranslatable):
        to_check(condition, both.scope)


WORDS = [
    "i1", "n1", "r1", "t1", "e1", "at1", "d1", "iv1", "j1", "a1", "c1", "b1", "(", ")", ",", "=",
    "<>", "<", "+", "-", "*", "%", "~", "::", "->>", "1", "1e999", "NULL", "AND", "OR", "NOT", "IS",
    "IN", "ANY", "LIKE", "CASE", "WHEN", "THEN", "END", "int", "real", "date", "interval", "text[]",
    "true", "'a'", "'{'", "'[z-a]'", "'NaN'", "ARRAY[1]", "coalesce(", "length(", "trim(", "now()",
]  # fmt: skip


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=7).map(" ".join))
def test_any_text_is_translated_rightly_or_declined(both, sql):
    with suppress(Untranslatable):
        to_filter(sql, both.scope)
        with suppress(Untranslatable, psycopg.Error):  # SQL that PostgreSQL itself refuses
            both.judge(sql, sql)
