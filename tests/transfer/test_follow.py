"""copy --follow against everything that a change feed gets wrong."""

import struct
import threading

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmigrate.errors import QmigrateError
from qmigrate.runtime.client import open_database
from qmigrate.sandbox.mongo import Mongo, wait_for_primary
from qmigrate.sandbox.postgres import Postgres
from qmigrate.source.postgres.pgoutput import Decoder, Followed
from qmigrate.transfer.compare import wait_for_follower
from support.commands import finish, run, wait_until
from support.databases import SqlDatabase
from support.moves import following, leftovers

ITEMS = """
    CREATE TABLE items (id int PRIMARY KEY, code text UNIQUE, payload text,
        twice int GENERATED ALWAYS AS (id * 2) STORED);
    ALTER TABLE items ALTER payload SET STORAGE EXTERNAL;
    INSERT INTO items SELECT n, 'code ' || n FROM generate_series(1, 100) AS n;
"""


def test_every_kind_of_change_arrives(source, target, target_url):
    source.execute(f"""{ITEMS}
        CREATE TABLE parts (id int, region text, PRIMARY KEY (id, region))
            PARTITION BY LIST (region);
        CREATE TABLE parts_n PARTITION OF parts FOR VALUES IN ('n');
        CREATE TABLE parts_s PARTITION OF parts FOR VALUES IN ('s');
        INSERT INTO parts VALUES (1, 'n'), (2, 'n'), (3, 's');
        CREATE TABLE loose (id int, side int) PARTITION BY LIST (side);
        CREATE TABLE loose_1 PARTITION OF loose (PRIMARY KEY (id)) FOR VALUES IN (1);
        CREATE TABLE loose_2 PARTITION OF loose (PRIMARY KEY (id)) FOR VALUES IN (2);
        INSERT INTO loose VALUES (1, 1), (1, 2), (2, 1);
        CREATE TABLE ticks (at timestamptz, name text, PRIMARY KEY (at, name));
        ALTER TABLE ticks REPLICA IDENTITY FULL;
        INSERT INTO ticks VALUES ('2026-01-01 00:00:00.000001Z', 'it''s "a" \\ {{name}}');
        CREATE TABLE rewritten (id int PRIMARY KEY, n int);
        INSERT INTO rewritten VALUES (1, 1)
    """)
    with following(source.url, target, target_url) as follower:
        for change in (
            "UPDATE items SET payload = repeat('p', 65536) WHERE id = 1",
            "UPDATE items SET code = 'status alone' WHERE id = 1",
            "UPDATE items SET id = -1 WHERE id = 1",
            "UPDATE items SET code = 'x' WHERE id = 2; UPDATE items SET code = 'code 2' WHERE id "
            "= 3;"
            "UPDATE items SET code = 'code 3' WHERE id = 2",
            "UPDATE parts SET region = 's' WHERE id = 1",
            "TRUNCATE parts_n",
            "DELETE FROM loose WHERE side = 2; UPDATE loose SET side = 2 WHERE id = 2",
            "UPDATE ticks SET at = at + '1 microsecond'",
            "ALTER TABLE rewritten ALTER n TYPE int USING n + 1",
            "CREATE INDEX ON items (payload) WHERE false; CREATE TEMPORARY TABLE scratch (x int)",
            "INSERT INTO items SELECT generate_series(1000, 21000); DELETE FROM items WHERE id > "
            "20000",
        ):
            source.execute(change)
            wait_for_follower(target)

        assert target["items"].find_one(-1) == {
            "_id": -1,
            "code": "status alone",
            "payload": "p" * 65536,
            "twice": -2,
        }
        assert target["items"].count_documents({}) == 19_101
        assert [each["_id"] for each in target.parts.find().sort("id")] == [
            {"id": 1, "region": "s"},
            {"id": 3, "region": "s"},
        ]
        assert target.rewritten.find_one()["n"] == 2
        follower.terminate()
        assert "Stopped" in finish(follower).stdout
    run("compare", source.url, target_url, "--deep")
    run("rollback", source.url, target_url)
    assert leftovers(source) == []


def test_a_parents_new_owner_reaches_its_descendants(source, target, target_url):
    source.execute("""
        CREATE TABLE bots (id int PRIMARY KEY, user_id int, seen int);
        CREATE TABLE runs (id int PRIMARY KEY, bot_id int REFERENCES bots);
        CREATE TABLE steps (id int PRIMARY KEY, run_id int REFERENCES runs);
        INSERT INTO bots VALUES (1, 10), (2, 20); INSERT INTO runs VALUES (1, 1), (2, 2);
        INSERT INTO steps VALUES (1, 1), (2, 2), (3, NULL)
    """)
    run("plan", source.url, "--owner", "steps.owner_id=bots.user_id")
    with following(source.url, target, target_url):
        for change, owners in (
            ("UPDATE bots SET seen = 1", [10, 20, None]),
            ("UPDATE bots SET user_id = 11 WHERE id = 1", [11, 20, None]),
            ("UPDATE runs SET bot_id = 1", [11, 11, None]),
            ("UPDATE bots SET user_id = NULL", [None, None, None]),
        ):
            source.execute(change)
            wait_for_follower(target)
            assert [each["owner_id"] for each in target.steps.find().sort("_id")] == owners
    run("rollback", source.url, target_url)


def test_tables_that_cannot_be_followed_keep_working_and_are_levelled(source, target, target_url):
    tables = ["unkeyed", "deferred", "unlogged", "blind"]
    source.execute("""
        CREATE TABLE unkeyed (id int NOT NULL UNIQUE, n int);
        CREATE TABLE deferred (id int PRIMARY KEY DEFERRABLE, n int);
        CREATE UNLOGGED TABLE unlogged (id int PRIMARY KEY, n int);
        CREATE TABLE blind (id int PRIMARY KEY, n int); ALTER TABLE blind REPLICA IDENTITY NOTHING
    """)
    with following(source.url, target, target_url) as follower:
        for table in tables:
            source.execute(
                f"INSERT INTO {table} VALUES (1, 1), (2, 2); UPDATE {table} SET n = 7; DELETE "
                f"FROM {table} WHERE id = 1"
            )
        run("compare", source.url, target_url)
        run("cutover", source.url, target_url)
        said = finish(follower).stderr

    for table in tables:
        assert f"{table} cannot be followed" in said
        assert target[table].distinct("n") == [7]
    assert source.rows("SELECT 1 FROM pg_publication") == []


@pytest.mark.parametrize(
    "change",
    [
        "ALTER TABLE items ADD COLUMN fresh int DEFAULT 7",
        "ALTER TABLE items DROP COLUMN payload; UPDATE items SET code = NULL",
        "CREATE TABLE parts_2 (id int PRIMARY KEY); INSERT INTO parts_2 VALUES (2);"
        "ALTER TABLE parts ATTACH PARTITION parts_2 FOR VALUES IN (2)",
    ],
)
def test_a_schema_change_stops_it_and_a_rerun_catches_up(source, target, target_url, change):
    source.execute(f"{ITEMS} CREATE TABLE parts (id int PRIMARY KEY) PARTITION BY LIST (id)")
    with following(source.url, target, target_url) as follower:
        source.execute(change)
        assert "have changed" in finish(follower, code=3).stderr
    run("cutover", source.url, target_url, code=None if "parts" in change else 1)
    assert target["_qmigrate"].find_one("migration")["phase"] == "following"
    with following(source.url, target, target_url):
        run("compare", source.url, target_url)
    run("rollback", source.url, target_url)


def test_compare_tells_rows_in_motion_from_wrong_ones(source, target, target_url):
    source.execute(ITEMS)
    done = threading.Event()

    def churn():
        with psycopg.connect(source.url, autocommit=True) as connection:
            while not done.wait(0.002):
                connection.execute("UPDATE items SET payload = random() WHERE id <= 20")

    with following(source.url, target, target_url):
        writer = threading.Thread(target=churn)
        writer.start()
        try:
            run("compare", source.url, target_url)
            target["items"].update_one({"_id": 50}, {"$set": {"code": "wrong"}})
            target["items"].insert_one({"_id": "stray"}, bypass_document_validation=True)
            result = run("compare", source.url, target_url, "--json", code=1).json
        finally:
            done.set()
            writer.join()
    assert {(each["kind"], each["key"]) for each in result["differences"]} == {
        ("different", "50"),
        ("extra", "stray"),
    }
    run("rollback", source.url, target_url)


def test_a_row_refused_while_following_stops_the_cutover(source, target, target_url):
    source.execute(
        "CREATE TABLE prices (id int PRIMARY KEY, amount numeric); INSERT INTO prices VALUES (1, 1)"
    )
    with following(source.url, target, target_url):
        source.execute("UPDATE prices SET amount = repeat('7', 40)::numeric")
        assert "key 1, column amount" in run("cutover", source.url, target_url, code=1).stderr
    source.execute("UPDATE prices SET amount = 2")
    run("cutover", source.url, target_url)
    assert str(target.prices.find_one()["amount"]) == "2"


def test_it_survives_kills_and_restarts_and_commits_that_are_not_yet_visible():
    with (
        Postgres(fsync="off") as postgres,
        Mongo() as mongo,
        open_database(mongo.url("db")) as target,
    ):
        url, target_url = postgres.url(), mongo.url("db")
        source = SqlDatabase(url)
        source.execute(ITEMS)
        with following(url, target, target_url):
            pass
        source.execute("DELETE FROM items WHERE id = 1")
        with following(url, target, target_url) as follower:
            for number, server in enumerate([postgres, mongo], 2):
                server.kill()
                server.start()
                source = SqlDatabase(url)
                source.execute("DELETE FROM items WHERE id = %s", [number])
            wait_for_primary([mongo])
            wait_until(lambda: target["items"].count_documents({}) == 97)

            # With a standby that never answers, a commit is in the feed but seen by no snapshot.
            source.execute("ALTER SYSTEM SET synchronous_standby_names = 'absent'")
            source.execute("SELECT pg_reload_conf(), pg_sleep(0.2)")
            writer = threading.Thread(
                target=SqlDatabase(url).execute, args=["DELETE FROM items WHERE id = 4"]
            )
            writer.start()
            waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
            wait_until(lambda: source.rows(waiting))
            source.execute("SELECT pg_sleep(1)")
            source.execute(f"SELECT pg_cancel_backend(pid) FROM ({waiting}) AS w")
            writer.join()
            wait_for_follower(target)
            assert target["items"].count_documents({}) == 96

            position = "SELECT confirmed_flush_lsn FROM pg_replication_slots"
            idle_from = source.value(position)
            wait_until(lambda: source.value(position) != idle_from)
            assert follower.poll() is None


def test_what_is_missing_is_spelled_out(target_url):
    with Postgres(wal_level="replica", fsync="off") as postgres:
        source = SqlDatabase(postgres.url())
        source.execute(f"{ITEMS} CREATE ROLE app LOGIN; GRANT SELECT ON items TO app")
        result = run(
            "copy", postgres.url().replace("postgres@", "app@"), target_url, "--follow", code=2
        )
        assert leftovers(source) == []
    for remedy in (
        "SET wal_level = logical",
        'ALTER ROLE "app" REPLICATION',
        'GRANT "postgres" TO "app"',
    ):
        assert remedy in result.stderr


RELATION = b"R" + struct.pack(">I", 7) + b"s\0t\0d" + struct.pack(">H", 1) + b"\1id\0" + bytes(8)


@given(
    st.lists(
        st.tuples(
            st.sampled_from([b"I", b"U", b"D", b"R", b"B", b"C", b"M", b""]), st.binary(max_size=40)
        )
    )
)
def test_the_decoder_meets_any_bytes_with_keys_or_a_clear_error(messages):
    decoder = Decoder({7: Followed("t", ("id",), watched=("id",))})
    decoder.feed(RELATION)
    for kind, rest in messages:
        try:
            decoder.feed(kind + struct.pack(">I", 7) + rest)
        except QmigrateError as error:
            assert "change feed" in str(error)
    assert all(len(key) == 1 for key in decoder.take().keys.get("t", ()))


@given(st.text(), st.text())
def test_the_decoder_gives_the_old_and_the_new_key(old, new):
    def row(kind, key):
        return kind + struct.pack(">HcI", 1, b"t", len(key.encode())) + key.encode()

    decoder = Decoder({7: Followed("t", ("id",))})
    decoder.feed(RELATION)
    decoder.feed(b"U" + struct.pack(">I", 7) + row(b"K", old) + row(b"N", new))
    assert decoder.take().keys == {"t": {(old,), (new,)}}
