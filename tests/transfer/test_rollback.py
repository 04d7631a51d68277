"""The way back."""

from datetime import UTC, datetime
from pathlib import Path

import pytest
from bson import Decimal128
from pymongo.errors import WriteError

import qmigrate
from support import ledger
from support.commands import finish, run, start, wait_until
from support.moves import leftovers

SHOP = """
    CREATE TABLE users (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, email varchar(9) NOT NULL UNIQUE,
        boss bigint REFERENCES users, notes json, seen timestamptz, balance numeric(6, 2)
    );
    CREATE TABLE orders (id serial PRIMARY KEY, user_id bigint NOT NULL REFERENCES users ON
        DELETE CASCADE);
    CREATE TABLE log (line text);
    INSERT INTO users (email, notes, seen) VALUES
        ('a', '{ "kept":  1.0 }', '2026-01-01 00:00:00.000123Z'), ('b', NULL, NULL), ('c', NULL,
            NULL);
    INSERT INTO orders (user_id) VALUES (1), (2), (2);
    INSERT INTO log VALUES ('twice'), ('twice'), ('once');
"""


@pytest.fixture
def shop(source, target_url):
    source.execute(SHOP)
    run("copy", source.url, target_url)
    return source


def phase(target):
    return target["_qmigrate"].find_one("migration")["phase"]


def test_changes_are_counted_and_kept_unless_they_are_written_back(shop, target, target_url):
    run("cutover", shop.url, target_url)
    shop.execute("""
        CREATE FUNCTION complain() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'fired';
        END $$;
        CREATE TRIGGER loud BEFORE INSERT OR UPDATE OR DELETE ON users
            FOR EACH ROW EXECUTE FUNCTION complain();
        ALTER TABLE users ENABLE ALWAYS TRIGGER loud
    """)
    store = qmigrate.connect(target)
    fresh = store.insert("users", {"email": "d"})["_id"]
    store.update("orders", 2, {"user_id": fresh})
    store.delete("users", 2)
    store.update("users", fresh, {"email": "b"})
    store.update("users", 3, {"email": "z"})
    store.update("users", 1, {"boss": fresh, "email": "c"})
    target.log.delete_one({"line": "twice"})
    target.log.insert_one({"line": "new"})

    refusal = run("rollback", shop.url, target_url, code=3).stderr
    assert "users: 1 inserted, 2 updated, 1 deleted" in refusal
    store.insert("orders", {"user_id": 3})

    run("rollback", shop.url, target_url, "--write-back")

    assert shop.rows(
        "SELECT id, email, boss, notes::text, to_char(seen, 'US') FROM users ORDER BY id"
    ) == [
        (1, "c", 4, '{ "kept":  1.0 }', "000123"),
        (3, "z", None, None, None),
        (4, "b", None, None, None),
    ]
    assert shop.rows("TABLE orders ORDER BY id") == [(1, 1), (2, 4), (4, 3)]
    assert shop.rows("TABLE log ORDER BY 1") == [("new",), ("once",), ("twice",)]
    assert shop.value("INSERT INTO orders (user_id) VALUES (1) RETURNING id") == 5
    assert shop.value("SELECT tgenabled FROM pg_trigger WHERE tgname = 'loud'") == "A"
    assert (phase(target), leftovers(shop)) == ("copied", [])
    with pytest.raises(WriteError):
        target.orders.update_one({}, {"$set": {"user_id": 3}})
    run("copy", shop.url, target_url)
    run("compare", shop.url, target_url)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"email": "a secret too long"}, "the field email is longer"),
        ({"balance": Decimal128("1.005")}, "the field balance has more than 2 decimal places"),
        ({"seen": "secret"}, "the field seen has a type"),
        ({"extra": "secret"}, "the table has no column for the field extra"),
        ({"boss": 404}, "ForeignKeyViolation on users_boss_fkey"),
    ],
)
def test_a_document_that_does_not_fit_is_named_and_nothing_changes(
    shop, target, target_url, change, named
):
    run("cutover", shop.url, target_url)
    target.orders.delete_many({})
    target.users.update_one({"_id": 3}, {"$set": change}, bypass_document_validation=True)

    result = run("rollback", shop.url, target_url, "--write-back", code=1)

    assert f"public.users, key 3: {named}" in result.stderr
    assert "secret" not in result.output
    assert shop.value("SELECT count(*) FROM orders") == 3
    with pytest.raises(ledger.FENCED):
        shop.execute("DELETE FROM orders")
    assert phase(target) == "live"
    qmigrate.connect(target).insert("orders", {"user_id": 1})


def test_orphans_are_not_lost_to_a_cascade(shop, target, target_url):
    run("cutover", shop.url, target_url)
    target.users.delete_one({"_id": 2})
    assert (
        "orders still holds" in run("rollback", shop.url, target_url, "--write-back", code=1).stderr
    )
    assert shop.value("SELECT count(*) FROM users") == 3


def test_expired_and_filtered_rows_stay_in_sql(source, target, target_url):
    source.execute(SHOP)
    run("plan", source.url, "--ttl", "users.seen")
    plan = Path("qmigrate.toml")
    plan.write_text(
        plan.read_text().replace('table = "orders"', 'table = "orders"\nrows = "id <> 3"')
    )
    run("copy", source.url, target_url)
    assert "remove from users: 1" in run("cutover", source.url, target_url).stderr
    run("sweep", target_url)
    assert run("compare", source.url, target_url, "--json").json["expired"] == 2
    target.orders.delete_many({})

    assert "stay in SQL" in run("rollback", source.url, target_url, "--write-back").stdout

    assert source.value("SELECT count(*) FROM users") == 3
    assert source.rows("SELECT id FROM orders ORDER BY 1") == [(1,), (3,)]


def test_after_a_rehearsal_sqls_own_changes_are_never_undone(shop, target, target_url):
    run("cutover", shop.url, target_url, "--no-fence")
    shop.execute("INSERT INTO users (email) VALUES ('newer')")
    run("rollback", shop.url, target_url, "--write-back")
    assert shop.value("SELECT count(*) FROM users") == 4

    run("copy", shop.url, target_url)
    run("cutover", shop.url, target_url, "--no-fence")
    shop.execute("DELETE FROM log")
    target.users.update_one({"_id": 1}, {"$set": {"seen": datetime.now(UTC)}})
    assert "both sides" in run("rollback", shop.url, target_url, "--write-back", code=3).stderr
    assert shop.value("SELECT count(*) FROM log") == 0


def test_running_jobs_are_waited_for(source, target, target_url):
    source.execute(f"{ledger.SCHEMA}; INSERT INTO jobs (ticket) VALUES (1), (2)")
    run("copy", source.url, target_url)
    run("cutover", source.url, target_url)
    queue = qmigrate.connect(target).queue("jobs")
    job = queue.claim("worker")
    result = run("rollback", source.url, target_url, "--write-back", "--wait-timeout", "0", code=3)
    assert "jobs: keys 1" in result.stderr and phase(target) == "live"

    process = start("rollback", source.url, target_url, "--write-back")
    wait_until(lambda: phase(target) == "returning")
    queue.complete(job)
    finish(process)

    assert source.rows("SELECT status FROM jobs ORDER BY id") == [("done",), ("pending",)]


@pytest.mark.parametrize("digits", [0, 2, 3, 5])
def test_the_runtime_writes_only_times_that_the_column_can_hold(source, target, target_url, digits):
    time = f"timestamptz({digits})"
    source.execute(f"""
        CREATE TABLE jobs (
            id serial PRIMARY KEY, status text NOT NULL DEFAULT 'queued',
            attempts int NOT NULL DEFAULT 0, run_at {time} NOT NULL DEFAULT now(),
            started_at {time}, finished_at {time});
        CREATE TABLE links (id serial PRIMARY KEY, given {time}, used_at {time})
    """)
    run("copy", source.url, target_url)
    run("cutover", source.url, target_url)
    store = qmigrate.connect(target)
    jobs = store.queue("jobs")
    for end in (jobs.complete, lambda job: jobs.fail(job, "no", delay=60.123)) * 4:
        jobs.enqueue({})
        end(jobs.claim("worker"))  # due at once, though the present may round upwards
    jobs.enqueue({}, delay=60.123456)
    given = [datetime(2030, 1, 1, 0, 0, 59, micro, UTC) for micro in (4, 5, 494_999, 999_995)]
    store.insert_many("links", [{"given": each} for each in given])
    assert store.consume("links", {"_id": 1}, mark="used_at")

    run("rollback", source.url, target_url, "--write-back")

    run("compare", source.url, target_url, "--deep")
    assert source.rows("SELECT given FROM links ORDER BY id") == source.rows(
        f"SELECT unnest(%s::{time}[])", [given]
    )


def test_short_text_in_a_char_column_still_equals_its_padded_copy(source, target, target_url):
    source.execute("""
        CREATE TABLE regions (code char(5) PRIMARY KEY);
        CREATE TABLE sites (id serial PRIMARY KEY, region char(5) REFERENCES regions,
                            tag char(4) UNIQUE);
        INSERT INTO regions VALUES ('eu'); INSERT INTO sites (region, tag) VALUES ('eu', 'a')
    """)
    run("copy", source.url, target_url)
    run("cutover", source.url, target_url)
    store = qmigrate.connect(target)
    with pytest.raises(qmigrate.Duplicate):
        store.insert("sites", {"tag": "a"})
    store.insert("sites", {"region": "eu", "tag": "b"})
    assert store.update("sites", 1, {"tag": "c"})

    run("rollback", source.url, target_url, "--write-back")

    run("compare", source.url, target_url)
