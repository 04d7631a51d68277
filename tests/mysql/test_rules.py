"""What MySQL did silently, after the move."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pymysql
import pytest

import qmigrate
from qmigrate.runtime.query_plans import indexes_used
from support.catalogs import findings_by_name, plan_of
from support.commands import run
from support.mysql import edit_plan, server_setting


def moved(mysql, target, target_url, sql):
    mysql.execute(sql)
    run("copy", mysql.url, target_url)
    run("cutover", mysql.url, target_url, "--no-fence")
    return qmigrate.connect(target)


def test_defaults_give_what_sql_gave(mysql, target, target_url):
    store = moved(mysql, target, target_url, r"""
        CREATE TABLE t (
            id int AUTO_INCREMENT PRIMARY KEY, word varchar(9) DEFAULT 'it''s\\',
            face varchar(9) NOT NULL DEFAULT 'é😀', bytes binary(3) DEFAULT 0x00FF,
            none varbinary(3) DEFAULT '', flag boolean NOT NULL DEFAULT true,
            tries tinyint(1) DEFAULT 3, bits bit(5) DEFAULT b'101',
            tags set('a', 'b') DEFAULT 'a,b', f float DEFAULT 0.12345678,
            cost decimal(6, 2) DEFAULT 1.5, span time DEFAULT '-30:00:00',
            day date DEFAULT '2020-02-29', stamp timestamp DEFAULT '2020-01-01 09:00:00+09:00',
            o json DEFAULT (json_object()), a json DEFAULT (json_array()),
            j json DEFAULT ('{"é": "''"}'), note text DEFAULT ('é😀'));
        INSERT INTO t () VALUES ()
    """)  # fmt: skip
    store.insert("t", {})
    in_sql, in_store = target.t.find().sort("_id")
    assert in_store == in_sql | {"_id": 2}


def test_times_are_stamped_on_insert_and_on_update(mysql, target, target_url):
    store = moved(mysql, target, target_url, """
        CREATE TABLE t (
            id int PRIMARY KEY, n int, token char(36) DEFAULT (uuid()),
            day date DEFAULT (curdate()), due timestamp DEFAULT (now() + INTERVAL 1 DAY),
            changed timestamp(3) DEFAULT CURRENT_TIMESTAMP(3) ON UPDATE CURRENT_TIMESTAMP(3));
        INSERT INTO t (id, changed) VALUES (1, '2001-01-01')
    """)  # fmt: skip
    store.update("t", 1, {"n": 1})
    store.insert("t", {"id": 2})
    (old, new), now = target.t.find().sort("_id"), datetime.now(UTC)
    for moment in (old["changed"], new["changed"], new["due"] - timedelta(1)):
        assert abs(moment - now) < timedelta(minutes=5)
    assert "_exact" not in new and not new["due"].microsecond
    assert len(new["token"]) == 36 and now - new["day"] < timedelta(1, 300)


@pytest.mark.parametrize("collation", ["0900_ai_ci", "unicode_ci", "0900_as_ci", "bin"])
def test_a_unique_key_refuses_what_its_collation_did(mysql, target, target_url, collation):
    store = moved(mysql, target, target_url, f"""
        CREATE TABLE t (id int PRIMARY KEY, name varchar(9) COLLATE utf8mb4_{collation} UNIQUE);
        INSERT INTO t VALUES (0, 'José')
    """)  # fmt: skip
    for key, name in enumerate(["José", "JOSÉ", "jose", "Josef", None, None], 1):
        try:
            mysql.execute("INSERT INTO t VALUES (%s, %s)", [key, name])
        except pymysql.IntegrityError:
            with pytest.raises(qmigrate.Duplicate):
                store.insert("t", {"id": key, "name": name})
        else:
            store.insert("t", {"id": key, "name": name})
    assert indexes_used(target, {"find": "t", "filter": {"name": "José"}})


def test_a_primary_key_that_ignores_case_still_does(mysql, target, target_url):
    store = moved(mysql, target, target_url, "CREATE TABLE t (name varchar(9) PRIMARY KEY)")
    store.insert("t", {"name": "a"})
    with pytest.raises(qmigrate.Duplicate):
        store.insert("t", {"name": "A"})


def test_what_is_not_carried_whole_is_named(mysql):
    catalog, plan = plan_of(mysql, """
        CREATE TABLE t (
            id int PRIMARY KEY, url text, n int, twice int AS (n * 2), word varchar(9),
            UNIQUE start_of_url (url(50)), INDEX by_word (word(3), n DESC), FULLTEXT words (url),
            CONSTRAINT positive CHECK (n > 0), CONSTRAINT folded CHECK (word IN ('a', 'b')),
            CONSTRAINT ignored CHECK (n > 5) NOT ENFORCED);
        CREATE TRIGGER doubles BEFORE INSERT ON t FOR EACH ROW SET NEW.n = NEW.n * 2;
        CREATE PROCEDURE tidy() DELETE FROM t;
        CREATE EVENT nightly ON SCHEDULE EVERY 1 DAY STARTS '2037-01-01' DO DELETE FROM t
    """)  # fmt: skip
    found, collection = findings_by_name(catalog, plan), plan.collections["t"]

    assert {name for name, each in found.items() if each.verdict.name == "NEEDS_YOU"} == {
        "trigger:t.doubles", "function:tidy", "cron-job:nightly", "generated:t.twice",
        "check:t.folded",
    }  # fmt: skip
    assert "only the start of url" in found["unique:t.start_of_url"].detail
    assert "Not carried" in found["index:t.words"].detail
    assert collection.indexes["by_word"].keys == {"word": 1, "n": -1}
    assert not collection.indexes["by_word"].ignore_case
    assert list(collection.checks) == ["positive"]


def test_a_status_in_another_case_is_not_left_unclaimed_silently(mysql):
    mysql.execute("""
        CREATE TABLE jobs (id serial PRIMARY KEY, status varchar(9) NOT NULL DEFAULT 'pending');
        INSERT INTO jobs (status) VALUES ('pending'), ('done')
    """)
    Path("claim.sql").write_text(
        "SELECT id FROM jobs WHERE status = 'pending' ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED;"
        "UPDATE jobs SET status = 'running' WHERE id = ?"
    )
    assert not run("plan", mysql.url, "--claim-sql", "claim.sql", "--json").json["open_findings"]
    mysql.execute("INSERT INTO jobs (status) VALUES ('PENDING')")
    assert run("plan", mysql.url, "--json").json["open_findings"] == ["queue-spelling:jobs.status"]


@pytest.mark.parametrize(("bots_key", "runs_key"), ["ab", "ba"])
def test_innodbs_order_decides_whether_a_doomed_child_blocks(
    mysql, target, target_url, bots_key, runs_key
):
    cascade = "FOREIGN KEY (user) REFERENCES users (id) ON DELETE CASCADE"
    store = moved(mysql, target, target_url, f"""
        CREATE TABLE users (id int PRIMARY KEY);
        CREATE TABLE bots (id int PRIMARY KEY, user int, CONSTRAINT {bots_key} {cascade});
        CREATE TABLE runs (id int PRIMARY KEY, user int, bot int, CONSTRAINT {runs_key} {cascade},
                           FOREIGN KEY (bot) REFERENCES bots (id));
        INSERT INTO users VALUES (1); INSERT INTO bots VALUES (1, 1);
        INSERT INTO runs VALUES (1, 1, 1)
    """)  # fmt: skip
    with suppress(pymysql.IntegrityError):
        mysql.execute("DELETE FROM users")
    with suppress(qmigrate.Refused):
        store.delete("users", 1)
    left = mysql.value("SELECT count(*) FROM users")
    assert target.users.count_documents({}) == left == (bots_key < runs_key)


def test_local_times_are_not_taken_as_utc_silently(mysql):
    mysql.execute("CREATE TABLE t (id int PRIMARY KEY, due datetime DEFAULT CURRENT_TIMESTAMP)")

    def still_open():
        return run("plan", mysql.url, "--json").json["open_findings"]

    with server_setting(mysql, time_zone="+00:00"):
        assert still_open() == []
    with server_setting(mysql, time_zone="+09:00"):
        assert still_open() == ["zone:t.due"]
        edit_plan(mysql, due='zone = "Asia/Tokyo"')
        assert still_open() == []
