"""One instant for every worker, and each row in one span."""

import threading

import pymysql
import pytest

import qmigrate
from qmigrate.catalog.layout import layouts_of
from qmigrate.codec.encoder import encode_rows
from qmigrate.errors import Unreachable
from qmigrate.plan.model import Selection
from qmigrate.source.engine import open_source
from qmigrate.translate.infer import infer_plan
from support.commands import run
from support.databases import MySqlDatabase, numbers
from support.mysql import user


@pytest.fixture
def items(mysql):
    mysql.execute(f"""
        CREATE TABLE items (id int PRIMARY KEY, version int NOT NULL, filler char(100));
        INSERT INTO items SELECT n, 0, REPEAT('x', 100) FROM {numbers(12000)}; ANALYZE TABLE items
    """)
    return mysql


def test_workers_that_start_under_constant_writes_see_one_instant(items, target, target_url):
    done = threading.Event()

    def write():
        writer = MySqlDatabase(items.url)
        with writer.connection:
            while not done.is_set():
                ids = ", ".join(map(str, range(500, 12000, 500)))
                writer.execute(f"UPDATE items SET version = version + 1 WHERE id IN ({ids})")

    thread = threading.Thread(target=write)
    thread.start()
    try:
        with user(items, "SELECT, LOCK TABLES") as url:
            result = run("copy", url, target_url, "--workers", "3")
    finally:
        done.set()
        thread.join()

    assert "one worker" not in result.stderr
    assert len(target["items"].distinct("version", {"version": {"$gt": 0}})) == 1


def test_without_the_lock_one_worker_reads(items, target, target_url):
    with user(items, "SELECT") as url:
        assert "LOCK TABLES" in run("copy", url, target_url, "--workers", "2").stderr
    assert target["items"].count_documents({}) == 12000


def test_an_open_write_is_not_waited_for(items, target, target_url, monkeypatch):
    monkeypatch.setattr("qmigrate.source.mysql.reader._LOCK_ATTEMPTS", 1)
    items.execute("BEGIN; DELETE FROM items WHERE id = 1")
    assert "one worker" in run("copy", items.url, target_url, "--workers", "2").stderr
    items.execute("ROLLBACK")
    assert target["items"].count_documents({}) == 12000


def test_no_ddl_and_no_later_write_reaches_a_snapshot(items):
    items.execute("CREATE TABLE other (id int PRIMARY KEY); SET lock_wait_timeout = 1")
    with open_source(items.url) as source, source.snapshot(Selection()) as snapshot:
        items.execute("INSERT INTO other VALUES (1)")
        with pytest.raises(pymysql.OperationalError, match="Lock wait"):
            items.execute("TRUNCATE other")
        assert {name: len(ids) for name, (_, ids) in read(snapshot, 10**9).items()} == {
            "items": 12000,
            "other": 0,
        }


def read(snapshot, size):
    """By table, its number of spans and every _id."""
    found = {}
    with snapshot.shared.open() as reader:
        for layout in layouts_of(snapshot.catalog, infer_plan(snapshot.catalog)):
            spans = snapshot.spans(layout, size)
            batches = (rows for span in spans for rows in reader.read(layout, span, 100))
            found[layout.name] = (
                len(spans),
                [each for rows in batches for each in encode_rows(layout, rows).ids],
            )
    return found


KEYS = {
    "sparse": ("bigint unsigned", "IF(n % 2, n, ~0 - n)"),
    "folded": ("varchar(9)", "CONCAT(ELT(n % 5 + 1, 'a', 'B', 'É', '''', '😀'), n)"),
    "padded": ("varchar(9) CHARSET latin1", "CONCAT(n DIV 3, ELT(n % 3 + 1, '', '\\t', 'ö'))"),
    "bytes": ("binary(16)", "UNHEX(MD5(n))"),
    "moment": ("timestamp(6)", "FROM_UNIXTIME(1e9 + n / 1000)"),
    "exact": ("decimal(30, 20)", "1 + n * 0.00000000000000000001"),
}


def test_spans_hold_each_row_once_whatever_the_key(mysql):
    for name, (key_type, value) in KEYS.items():
        mysql.execute(f"""
            CREATE TABLE {name} (k {key_type} PRIMARY KEY);
            INSERT INTO {name} SELECT {value} FROM {numbers(600)}
        """)
    mysql.execute(f"""
        CREATE TABLE pair (a int, b int, PRIMARY KEY (a, b DESC))
            PARTITION BY HASH (b) PARTITIONS 3;
        INSERT INTO pair SELECT n > 590, n FROM {numbers(600)};
        CREATE TABLE labelled (a int, b enum('z', 'a'), c int, PRIMARY KEY (a, b, c));
        INSERT INTO labelled SELECT n % 6, n % 2 + 1, n FROM {numbers(600)};
        ANALYZE TABLE pair, labelled, {", ".join(KEYS)}
    """)
    with open_source(mysql.url) as source, source.snapshot(Selection()) as snapshot:
        found = read(snapshot, 1000)
    assert len(found) == len(KEYS) + 2
    for name, (spans, ids) in found.items():
        assert spans > 3 and len(ids) == len(set(ids)) == 600, name


def test_a_table_without_snapshots_is_refused_by_name(items, target_url):
    items.execute("CREATE TABLE old (id int) ENGINE = MyISAM")
    assert "old (MyISAM)" in run("copy", items.url, target_url, code=3).stderr
    run("plan", items.url, "--exclude", "old")
    run("copy", items.url, target_url)


def test_owners_and_what_a_cascade_expired(mysql, target, target_url):
    mysql.execute("""
        CREATE TABLE bots (id binary(2) PRIMARY KEY, user_id int NOT NULL, expires_at datetime);
        CREATE TABLE logs (id int PRIMARY KEY, bot binary(2),
                           FOREIGN KEY (bot) REFERENCES bots (id) ON DELETE CASCADE);
        INSERT INTO bots VALUES ('a', 7, '2001-01-01'), ('b', 8, NULL);
        INSERT INTO logs VALUES (1, 'a'), (2, 'b'), (3, NULL)
    """)
    options = ("--owner", "logs.owner=bots.user_id", "--ttl", "bots.expires_at")
    assert run("plan", mysql.url, *options, "--json").json["expiring"][0]["rows"] == 1
    run("copy", mysql.url, target_url)
    assert [each["owner"] for each in target.logs.find().sort("_id")] == [7, 8, None]

    run("cutover", mysql.url, target_url)
    qmigrate.connect(target).sweep()
    assert run("compare", mysql.url, target_url, "--json").json["expired"] == 2


@pytest.mark.parametrize("how", ["QUERY", "CONNECTION"])
def test_a_read_that_is_cut_short_never_passes_for_the_whole_table(items, how):
    items.execute("ALTER TABLE items ADD wide text AS (REPEAT(filler, 50))")
    with (
        pytest.raises(Unreachable),
        open_source(items.url) as source,
        source.snapshot(Selection()) as snapshot,
        snapshot.shared.open() as reader,
    ):
        (layout,) = layouts_of(snapshot.catalog, infer_plan(snapshot.catalog))
        batches = reader.read(layout, snapshot.spans(layout, 10**12)[0], 100)
        next(batches)
        reading = items.value(
            "SELECT id FROM information_schema.PROCESSLIST"
            " WHERE db = DATABASE() AND info LIKE 'SELECT CONCAT%'"
        )
        items.execute(f"KILL {how} {reading}")
        list(batches)
