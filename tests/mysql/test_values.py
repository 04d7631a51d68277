"""Each of MySQL's types, against values that are written down here."""

import struct
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from random import Random

import numpy as np
import pytest
from bson import Decimal128, Int64

import qmigrate
from support.commands import run
from support.mysql import edit_plan, server_setting


def at(*parts):
    return datetime(*parts, tzinfo=UTC)


def span(microseconds):
    return {"months": 0, "days": 0, "microseconds": Int64(microseconds)}


# A column's type, and pairs of a SQL constant and what must be stored.
TYPES = {
    "tinyint": [("-128", -128), ("127", 127)],
    "tinyint unsigned": [("255", 255)],
    "smallint unsigned": [("65535", 65535)],
    "mediumint": [("-8388608", -8388608)],
    "int": [("-2147483648", -(2**31)), ("0", 0)],
    "int(8) unsigned zerofill": [("4294967295", Int64(2**32 - 1)), ("7", Int64(7))],
    "bigint": [(f"{-(2**63)}", Int64(-(2**63))), (f"{2**63 - 1}", Int64(2**63 - 1))],
    "bigint unsigned": [
        (f"{2**63 - 1}", Int64(2**63 - 1)),
        (f"{2**63}", Decimal128(f"{2**63}")),
        (f"{2**64 - 1}", Decimal128(f"{2**64 - 1}")),
    ],
    "boolean": [("1", True), ("0", False)],
    "tinyint(1)": [("1", 1), ("2", 2), ("-1", -1)],
    "bit(1)": [("1", True), ("0", False)],
    "bit(9)": [("b'100000001'", Int64(257))],
    "bit(64)": [("~0", Decimal128(f"{2**64 - 1}"))],
    "year": [("2155", 2155), ("0", 0)],
    "decimal(40, 4)": [("-0.5", Decimal128("-0.5000")), ("1e20", Decimal128(f"{10**20}.0000"))],
    "decimal(6, 2) zerofill": [("1.5", Decimal128("1.50"))],
    "float": [("0.1", 0.1), ("16777215", 16777215.0), ("1.2345678", 1.2345678)],
    "double": [(repr(n), n) for n in (0.1 + 0.2, 5e-324, -1.2345678901234567e-300)],
    "char(4)": [("'a '", "a"), ("''", "")],
    "text": [(r"'😀\0\\ '", "😀\0\\ ")],
    "varchar(4) charset latin1": [("X'E98081'", "é€\x81")],
    "varchar(4) charset utf16": [("'😀é'", "😀é")],
    "varchar(4) charset cp1251": [("'ж'", "ж")],
    "binary(3)": [("X'FF'", b"\xff\0\0")],
    "blob": [("X'00FF'", b"\0\xff"), ("''", b"")],
    r"enum('z', 'it''s', 'a\\b', '', 'é,')": list(enumerate(("z", "it's", "a\\b", "", "é,"), 1)),
    "enum('😀', 'b')": [("1", "😀")],
    "set('x', 'é', 'a')": [("'a,x'", ["x", "a"]), ("''", []), ("'é'", ["é"])],
    "json": [
        ("'null'", None),
        ("'\"123\"'", "123"),
        ("""'{"$date": [0.1, 1]}'""", {"$date": [0.1, 1]}),
        (f"'{2**64 - 1}'", Decimal128(f"{2**64 - 1}")),
    ],
    "time(6)": [
        ("'838:59:59'", span(3_020_399_000_000)),
        ("'-25:00:00.5'", span(-90_000_500_000)),
        ("'-00:00:00.000001'", span(-1)),
    ],
    "date": [("'0001-01-01'", at(1, 1, 1)), ("'9999-12-31'", at(9999, 12, 31))],
    "datetime(3)": [("'1969-12-31 23:59:59.999'", at(1969, 12, 31, 23, 59, 59, 999_000))],
    "timestamp null": [("'2026-01-01 09:00:00+09:00'", at(2026, 1, 1))],
    "point": [("POINT(1, 2)", struct.pack("<IBIdd", 0, 1, 1, 1, 2))],
}  # fmt: skip


def typed(value):
    return type(value), value


@pytest.mark.parametrize("padding", [0, 700])
def test_every_type_arrives_exactly(mysql, target, target_url, padding):
    """With padding, each row outgrows max_allowed_packet and takes the other way."""
    columns = ", ".join(f"c{n} {name}" for n, name in enumerate(TYPES))
    mysql.execute(f"CREATE TABLE t (id int PRIMARY KEY, a text, b text, {columns})")
    for row in range(6):
        values = ", ".join(str(each[row][0]) if each[row:] else "NULL" for each in TYPES.values())
        pad = "x" * padding * 100
        mysql.execute(f"INSERT INTO t VALUES ({row}, '{pad[:60000]}', '{pad[:60000]}', {values})")

    with server_setting(mysql, max_allowed_packet=100 * 1024):
        run("copy", mysql.url, target_url)
        run("compare", mysql.url, target_url)

    for row, document in enumerate(target.t.find().sort("_id")):
        assert len(document["b"]) == min(padding * 100, 60000)
        for n, (name, cases) in enumerate(TYPES.items()):
            absent = "absent" if name == "json" else None
            expected = cases[row][1] if cases[row:] else absent
            assert typed(document.get(f"c{n}", "absent")) == typed(expected), name
    assert row == 5


def test_random_numbers_and_times_equal_what_the_driver_reads(mysql, target, target_url):
    random = Random(1)

    def row(number):
        moment = datetime(1, 1, 1) + timedelta(microseconds=random.randrange(315 * 10**15))
        time = timedelta(microseconds=random.randint(-3 * 10**12, 3 * 10**12))
        real = float(np.float32(random.uniform(-1, 1) * 10 ** random.randint(-30, 30)))
        money = Decimal(random.randint(-(10**20), 10**20)).scaleb(-random.randint(0, 9))
        return number, random.getrandbits(64), moment, time, real, random.random() ** 40, money

    mysql.execute(
        "CREATE TABLE t (id int PRIMARY KEY, u bigint unsigned, at datetime(6), span time(6),"
        " f float, d double, n decimal(32, 9))"
    )
    mysql.connection.cursor().executemany(
        "INSERT INTO t VALUES (%s, %s, %s, %s, %s, %s, %s)", list(map(row, range(2000)))
    )
    run("copy", mysql.url, target_url)

    stored = [
        (
            int(str(each["u"])),
            each["at"].replace(tzinfo=None) + timedelta(0, 0, each.get("_exact", {}).get("at", 0)),
            timedelta(microseconds=each["span"]["microseconds"]),
            float(np.float32(each["f"])),
            each["d"],
            each["n"].to_decimal(),
        )
        for each in target.t.find().sort("_id")
    ]
    assert stored == mysql.rows("SELECT u, at, span, f * 1e0, d, n FROM t ORDER BY id")


def test_a_timestamp_is_an_instant_whatever_the_zones(mysql, target, target_url, monkeypatch):
    monkeypatch.setenv("TZ", "America/Denver")
    mysql.execute("""
        SET time_zone = '+09:00';
        CREATE TABLE t (id int PRIMARY KEY, stamp timestamp(6), plain datetime, local datetime,
                        ms datetime(6), epoch int, shown time);
        INSERT INTO t SELECT 1, at, at, at, at, 86400, '30:00:00'
        FROM (SELECT TIMESTAMP '2126-07-01 09:00:00.000001' - INTERVAL 100 YEAR AS at) AS one
    """)
    with server_setting(mysql, time_zone="+09:00"):
        edit_plan(
            mysql,
            local='zone = "Europe/Berlin"',
            ms='zone = "Asia/Tokyo", as = "milliseconds", exact = false',
            epoch='as = "date"',
            shown='as = "string"',
        )
        run("copy", mysql.url, target_url)

    assert target.t.find_one() == {
        "_id": 1,
        "stamp": at(2026, 7, 1),
        "plain": at(2026, 7, 1, 9),
        "local": at(2026, 7, 1, 7),
        "ms": at(2026, 7, 1).timestamp() * 1000,
        "epoch": at(1970, 1, 2),
        "shown": "30:00:00",
        "_exact": {"stamp": 1},
    }


def test_a_zero_date_is_refused_or_null_and_never_1970(mysql, target, target_url):
    mysql.execute("""
        SET sql_mode = '';
        CREATE TABLE t (id int PRIMARY KEY, expires_at timestamp NOT NULL DEFAULT 0, day date,
                        due datetime);
        INSERT INTO t VALUES (1, 0, NULL, NULL), (2, NOW(), 0, NULL), (3, NOW(), NULL, 0),
                             (4, NOW(), NULL, NULL)
    """)
    refusals = run("copy", mysql.url, target_url, "--json", code=1).json["refusals"]
    assert [(each["key"], each["column"]) for each in refusals] == [
        ("1", "expires_at"), ("2", "day"), ("3", "due"),
    ]  # fmt: skip
    assert all("zero_dates" in each["remedy"] for each in refusals)
    assert target.t.distinct("_id") == [4]

    edit_plan(mysql, **dict.fromkeys(["expires_at", "day", "due"], 'zero_dates = "null"'))
    assert "not required" in run("copy", mysql.url, target_url, code=2).stderr
    plan = Path("qmigrate.toml")
    plan.write_text(plan.read_text().replace('"date", required = true', '"date"'))
    run("copy", mysql.url, target_url)
    run("cutover", mysql.url, target_url)
    assert [each["expires_at"] is None for each in target.t.find().sort("_id")][:2] == [True, False]
    assert target.t.count_documents({"day": None, "due": None}) == 4


def test_what_cannot_arrive_is_named_and_the_rest_arrives(mysql, target, target_url):
    mysql.execute("""
        SET sql_mode = 'ALLOW_INVALID_DATES';
        CREATE TABLE t (id int PRIMARY KEY, day date, at datetime, e enum('a'),
                        c char(1) CHARSET cp1251, n decimal(50), big longtext);
        INSERT INTO t (id, day) VALUES (1, '2020-02-31'), (2, '2020-00-10'), (3, '0000-01-01');
        INSERT INTO t (id, at) VALUES (4, '2021-02-29 10:00'), (9, '2020-02-29 10:00');
        INSERT INTO t (id, e) VALUES (5, 'secret');
        INSERT INTO t (id, c) VALUES (6, X'98');
        INSERT INTO t (id, n) VALUES (7, REPEAT('7', 40));
        INSERT INTO t (id, big) VALUES (8, REPEAT('secret', 3000000));
        CREATE TABLE days (day datetime PRIMARY KEY); INSERT INTO days VALUES (0);
        CREATE TABLE loose (day date); INSERT INTO loose VALUES (NULL), (0)
    """)
    with server_setting(mysql, max_allowed_packet=1024 * 1024):
        result = run("copy", mysql.url, target_url, "--json", code=1)

    assert {each["key"]: each["column"] for each in result.json["refusals"]} == {
        "1": "day", "2": "day", "3": "day", "4": "at", "5": "e", "6": "c", "7": "n", "8": "big",
        "unreadable": "day", "at row 2": "day",
    }  # fmt: skip
    assert target.t.distinct("_id") == [9]
    assert "secret" not in result.output


def test_a_flag_that_later_holds_2_never_becomes_true(mysql, target, target_url):
    mysql.execute("CREATE TABLE t (id int PRIMARY KEY, f tinyint(1)); INSERT INTO t VALUES (1, 1)")
    run("plan", mysql.url)
    mysql.execute("INSERT INTO t VALUES (2, 2)")

    assert 'type = "int"' in run("copy", mysql.url, target_url, code=1).output
    assert list(target.t.find()) == [{"_id": 1, "f": True}]

    plan = Path("qmigrate.toml")
    plan.write_text(plan.read_text().replace('"bool"', '"int"'))
    run("copy", mysql.url, target_url)
    assert [typed(each["f"]) for each in target.t.find().sort("_id")] == [(int, 1), (int, 2)]


def test_an_unsigned_bigint_is_a_key_like_any_other(mysql, target, target_url):
    top = 2**64 - 1
    mysql.execute(f"""
        CREATE TABLE parents (id bigint unsigned PRIMARY KEY, n int unsigned);
        CREATE TABLE kids (id serial PRIMARY KEY, parent bigint unsigned,
                           FOREIGN KEY (parent) REFERENCES parents (id) ON DELETE CASCADE);
        INSERT INTO parents (id) VALUES (1), ({top - 1}), ({top});
        INSERT INTO kids (parent) SELECT id FROM parents
    """)
    run("copy", mysql.url, target_url)
    run("cutover", mysql.url, target_url)
    store = qmigrate.connect(target)

    store.insert("kids", {"parent": top})
    assert store.delete("parents", top) == {"parents": 1, "kids": 2}
    assert [str(each["_id"]) for each in target.parents.find().sort("_id")] == ["1", f"{top - 1}"]
    for wrong in ({"id": top - 1}, {"id": -1}, {"id": top + 1}, {"id": 2, "n": -1}):
        with pytest.raises(qmigrate.Refused):
            store.insert("parents", wrong)


def test_rows_of_every_length_that_the_protocol_spells_otherwise(mysql, target, target_url):
    """The last ones fill a packet exactly, or go on in the next, and are too large to store."""
    sizes = [0, *range(234, 240), *range(65_519, 65_525), 16_000_000]
    too_large = [2**24 - 20, 2**24 - 19, 2**24 - 14]
    mysql.execute("CREATE TABLE t (id int PRIMARY KEY, b longblob)")
    for size in sizes + too_large:
        mysql.execute(f"INSERT INTO t VALUES (-{size}, REPEAT(X'FE', {size}))")

    result = run("copy", mysql.url, target_url, "--json", "--workers", "1", code=1)

    assert {-int(each["key"]) for each in result.json["refusals"]} == set(too_large)
    assert [each["b"] for each in target.t.find().sort("_id", -1)] == [b"\xfe" * n for n in sizes]
