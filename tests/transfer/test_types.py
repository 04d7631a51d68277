"""Every value arrives exactly, or its row is refused by name."""

from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from bson import Decimal128, Int64
from hypothesis import given, settings
from pymongo import MongoClient

from qmigrate.codec.elements import RAW
from support import values
from support.commands import run


def fill_with_every_type(source, examples):
    values.create_table_of_every_type(source)

    @settings(max_examples=examples)
    @given(values.rows_of_every_type)
    def insert(rows):
        values.insert_rows(source, rows)

    insert()


def test_random_values_of_every_type_arrive_exactly(source, target, target_url):
    fill_with_every_type(source, 60)
    run("copy", source.url, target_url)

    rows = values.printed_rows(source)
    documents = target.get_collection("every_type", codec_options=RAW).find().sort("_id")
    assert len(rows) >= 60
    for row, document in zip(rows, documents, strict=True):
        assert values.exactly(document) == values.exactly(values.expected_document(source, row))
    run("compare", source.url, target_url, "--deep")


def test_every_value_survives_the_way_back(source, target, target_url):
    fill_with_every_type(source, 40)
    before = values.printed_rows(source)
    source.execute("CREATE SCHEMA kept; CREATE TABLE kept.every_type AS TABLE every_type")
    run("plan", source.url, "--schema", "public")
    run("copy", source.url, target_url)
    documents = list(target.get_collection("every_type", codec_options=RAW).find())
    source.execute("TRUNCATE every_type")
    run("cutover", source.url, target_url)
    target.every_type.insert_many(documents)

    run("rollback", source.url, target_url, "--write-back")

    assert len(values.printed_rows(source)) == len(before)
    for n, sql_type in enumerate(values.EVERY_TYPE):
        # JSON's spacing and the spelling of its numbers are not part of its value.
        form = "to_jsonb({})" if "json" in sql_type.name else "format('%L', {})"
        ours, theirs = form.format(f"a.c{n}"), form.format(f"b.c{n}")
        unequal = source.rows(
            f"SELECT {ours}, {theirs} FROM every_type a JOIN kept.every_type b USING (id)"
            f" WHERE {ours} IS DISTINCT FROM {theirs}"
        )
        assert unequal == [], sql_type.name


def test_bare_numerics_are_exact_or_refused(source, target, target_url):
    source.execute(f"""
        CREATE TABLE prices (id int PRIMARY KEY, amount numeric);
        INSERT INTO prices VALUES (1, 0.00000000000000000031), (2, 'NaN'), (3, {"1234567891" * 4})
    """)
    result = run("copy", source.url, target_url, code=1)

    assert "public.prices, key 3, column amount" in result.stdout
    assert 'as = "string"' in result.stdout
    assert "1234567891" not in result.output
    assert [each["amount"] for each in target.prices.find()] == [
        Decimal128(Decimal("3.1e-19")),
        Decimal128("NaN"),
    ]
    assert target["_qmigrate"].find_one("migration")["phase"] == "copying"

    run("plan", source.url, code=None)
    plan = Path("qmigrate.toml")
    plan.write_text(plan.read_text().replace('type = "decimal"', 'type = "decimal", as = "string"'))
    run("copy", source.url, target_url)
    assert target.prices.find_one(3)["amount"] == "1234567891" * 4
    run("compare", source.url, target_url, "--deep")


def test_json_keeps_its_numbers_keys_and_nulls(source, target, target_url):
    source.execute("""
        CREATE TABLE jobs (id int PRIMARY KEY, payload jsonb);
        INSERT INTO jobs VALUES
            (1, '{"a": 9007199254740993, "b": 18446744073709551617,
                  "c": 0.1234567890123456789012}'),
            (2, '{"$date": "2020-01-01"}'), (3, '"123"'), (4, 'null'), (5, NULL)
    """)
    run("copy", source.url, target_url)

    numbers = {
        "a": Int64(9007199254740993),
        "b": Decimal128("18446744073709551617"),
        "c": Decimal128("0.1234567890123456789012"),
    }
    assert list(target.jobs.find()) == [
        {"_id": 1, "payload": numbers},
        {"_id": 2, "payload": {"$date": "2020-01-01"}},
        {"_id": 3, "payload": "123"},
        {"_id": 4, "payload": None},
        {"_id": 5},
    ]


def test_extreme_times_stay_readable_and_in_order(source, target_url):
    source.execute("""
        CREATE TABLE timers (id int PRIMARY KEY, run_at timestamptz);
        INSERT INTO timers VALUES (1, 'infinity'), (2, '-infinity'), (3, '12000-01-01')
    """)
    run("copy", source.url, target_url)

    with MongoClient(target_url) as plain_client:
        timers = plain_client.get_default_database().timers
        exact = [each["_exact"]["run_at"] for each in timers.find()]
        due = timers.distinct("_id", {"run_at": {"$lte": datetime.now(UTC)}})
    assert exact == ["infinity", "-infinity", "12000-01-01 00:00:00+00"]
    assert due == [2]


UNFIT = {
    "text": ("repeat('x', 17000000)", "would pass the limit"),
    "json": ("""'{"secret": 1, "secret": 2}'""", "repeats a key"),
    "json ": (r"""'{"secret\u0000": 1}'""", "JSON key holds"),
    "json  ": (r"""'"secret\ud800"'""", "not valid Unicode"),
    "json   ": ("'1e99999'", "Decimal128"),
    "jsonb": ("(repeat('[', 171) || repeat(']', 171))::jsonb", "nested more than"),
    "jsonb ": ("(repeat('[', 3000) || repeat(']', 3000))::jsonb", "nested more than"),
    "jsonb  ": ("repeat('12', 3000)::jsonb", "Decimal128"),
    "int[]": ("'[0:1]={1,2}'", "subscripts"),
    "jsonb[]": ("ARRAY['null'::jsonb]", "JSON null"),
    "numeric[]": ("ARRAY[1, repeat('7', 40)::numeric]", "Decimal128"),
}


def test_each_unfit_row_is_named_and_the_others_arrive(source, target, target_url):
    columns = ", ".join(f"c{n} {name}" for n, name in enumerate(UNFIT))
    source.execute(f"CREATE TABLE odd (id int PRIMARY KEY, {columns})")
    for n, (value, _) in enumerate(UNFIT.values()):
        source.execute(
            f"INSERT INTO odd (id) VALUES ({100 + n}); INSERT INTO odd (id, c{n}) VALUES ({n}, "
            f"{value})"
        )
    source.execute(
        "UPDATE odd SET c5 = (repeat('[', 170) || repeat(']', 170))::jsonb WHERE id = 100"
    )

    result = run("copy", source.url, target_url, "--json", code=1)

    refusals = result.json["refusals"]
    assert [(each["key"], each["column"]) for each in refusals] == [
        (str(n), f"c{n}") for n in range(len(UNFIT))
    ]
    for refusal, (_, reason) in zip(refusals, UNFIT.values(), strict=True):
        assert reason in refusal["reason"]
    assert "secret" not in result.output
    assert target.odd.distinct("_id") == [100 + n for n in range(len(UNFIT))]
    assert run("compare", source.url, target_url, "--json", code=1).json["refused"] == len(UNFIT)


@pytest.mark.parametrize(
    ("sql", "option", "stored"),
    [
        (
            "timestamp '2026-07-01 12:00'",
            'zone = "Asia/Tokyo"',
            datetime(2026, 7, 1, 3, tzinfo=UTC),
        ),
        (
            "timestamptz '2026-07-01 12:00:00.0019'",
            "exact = false",
            datetime(2026, 7, 1, 12, 0, 0, 1000, UTC),
        ),
        ("interval '1 day 1.5 s'", 'as = "milliseconds"', 86_401_500),
        ("1782907200::bigint", 'as = "date"', datetime(2026, 7, 1, 12, tzinfo=UTC)),
        (
            "1782907200001::bigint",
            'as = "date from milliseconds"',
            datetime(2026, 7, 1, 12, 0, 0, 1000, UTC),
        ),
    ],
)
def test_column_options(source, target, target_url, sql, option, stored):
    source.execute(f"CREATE TABLE t AS SELECT {sql} AS v")
    run("plan", source.url, code=None)
    plan = Path("qmigrate.toml")
    plan.write_text(plan.read_text().replace("{ type =", f"{{ {option}, type ="))

    run("copy", source.url, target_url)

    assert target.t.find_one({}, {"_id": 0}) == {"v": stored}
    run("compare", source.url, target_url, "--deep")
