"""Handing the jobs over from a database whose DDL is not transactional."""

import re
from itertools import count

import pymysql
import pytest

import qmigrate
from qmigrate.errors import Unsafe
from qmigrate.source.engine import open_source
from qmigrate.source.mysql.connection import Connection
from support.commands import finish, run, start, wait_until
from support.databases import MySqlDatabase
from support.moves import leftovers
from support.mysql import server_setting, user

CLAIM = "UPDATE jobs SET status = 'running' WHERE status = 'pending' ORDER BY id LIMIT 1"
LOCKING_READ = "SELECT id FROM jobs FOR UPDATE SKIP LOCKED"
WRITES = (
    "INSERT INTO jobs (user_id) VALUES (1)",
    "UPDATE jobs SET status = 'done'",
    "TRUNCATE jobs",
    "INSERT INTO users VALUES (2)",
    "DELETE FROM users",
    "SET foreign_key_checks = 0; TRUNCATE users",
)


@pytest.fixture
def jobs(mysql, target_url):
    mysql.execute("""
        CREATE TABLE users (id int PRIMARY KEY);
        CREATE TABLE jobs (
            id serial PRIMARY KEY, user_id int NOT NULL CHECK (user_id > 0), worker varchar(20),
            status varchar(20) NOT NULL DEFAULT 'pending',
            FOREIGN KEY (user_id) REFERENCES users (id));
        INSERT INTO users VALUES (1); INSERT INTO jobs (user_id) VALUES (1), (1), (1)
    """)
    run("copy", mysql.url, target_url)
    return mysql


def schema(mysql):
    names = [name for (name,) in mysql.rows("SHOW TABLES")]
    return [mysql.rows(f"SHOW CREATE TABLE {name}") for name in names], leftovers(mysql)


def phase(target):
    return target["_qmigrate"].find_one("migration")["phase"]


def assert_fenced(mysql, *further):
    for attempt in (CLAIM, LOCKING_READ, *WRITES, *further):
        with pytest.raises(pymysql.MySQLError):
            mysql.execute(attempt)


def test_the_fence_stops_root_and_comes_down_whole(jobs, target, target_url):
    jobs.execute(f"CREATE VIEW waiting AS SELECT * FROM jobs; PREPARE old FROM '{LOCKING_READ}'")
    before = schema(jobs)

    assert "paused" in run("cutover", jobs.url, target_url, "--accept", "view:waiting").stdout

    jobs.execute("CREATE TABLE IF NOT EXISTS jobs (id int, user_id int, status text)")
    assert_fenced(jobs, "EXECUTE old", "SELECT id FROM waiting FOR UPDATE", "DELETE FROM waiting")
    assert jobs.rows("SELECT * FROM jobs FOR UPDATE") == []
    assert jobs.rows("SELECT * FROM users") == [(1,)]
    assert run("compare", jobs.url, target_url, "--json").json["read"] == 4
    assert "already" in run("cutover", jobs.url, target_url).stdout

    run("rollback", jobs.url, target_url)
    assert (schema(jobs), phase(target)) == (before, "copied")
    assert len(jobs.rows("EXECUTE old")) == 3


def test_the_last_changes_arrive_and_ids_go_on(jobs, target, target_url):
    jobs.execute("SELECT AUTO_INCREMENT FROM information_schema.TABLES WHERE TABLE_NAME = 'jobs'")
    jobs.execute("INSERT INTO jobs (id, user_id) VALUES (12500, 1); DELETE FROM jobs WHERE id > 2")
    run("cutover", jobs.url, target_url, "--dry-run")
    assert leftovers(jobs) == []

    run("cutover", jobs.url, target_url)

    assert qmigrate.connect(target).insert("jobs", {"user_id": 1})["_id"] == 12_501
    assert target.jobs.distinct("_id") == [1, 2, 12_501]
    assert "1 inserted" in run("rollback", jobs.url, target_url, code=3).stderr
    assert_fenced(jobs)

    # The way back that the refusal of --write-back describes.
    fenced = jobs.value("SHOW TABLES LIKE '_qmigrate%jobs'")
    jobs.execute(f"INSERT INTO {fenced} (id, user_id) VALUES (12501, 1)")
    run("rollback", jobs.url, target_url)
    assert jobs.value("SELECT count(*) FROM jobs") == 3


def test_waiting_blocks_new_claims_and_lets_running_jobs_finish(jobs, target, target_url):
    jobs.execute(CLAIM)
    result = run("cutover", jobs.url, target_url, "--wait-timeout", "0.1", code=3)
    assert "jobs: 1, with keys 1" in result.stderr
    assert leftovers(jobs) == []

    process = start("cutover", jobs.url, target_url)
    wait_until(lambda: len(leftovers(jobs)) == 3)
    with pytest.raises(pymysql.MySQLError, match="no new jobs"):
        jobs.execute(CLAIM)
    jobs.execute("INSERT INTO jobs (user_id) VALUES (1)")
    jobs.execute("UPDATE jobs SET status = 'done' WHERE id = 1")
    finish(process)
    assert [job["status"] for job in target.jobs.find().sort("_id")] == ["done"] + ["pending"] * 3


def test_a_worker_that_holds_its_row_is_waited_for_and_may_use_other_tables(
    jobs, target, target_url
):
    worker, options = MySqlDatabase(jobs.url), ("--running", "requeue")
    with worker.connection:
        worker.execute(f"BEGIN; {LOCKING_READ}")
        result = run("cutover", jobs.url, target_url, *options, "--lock-timeout", "0.1", code=3)
        assert "could not be locked" in result.stderr
        assert leftovers(jobs) == []

        process = start("cutover", jobs.url, target_url, *options)
        wait_until(lambda: "RENAME TABLE" in str(jobs.rows("SHOW PROCESSLIST")))
        worker.execute("INSERT INTO users VALUES (2); UPDATE jobs SET status = 'done'; COMMIT")
    finish(process)
    assert (target.jobs.distinct("status"), target.users.count_documents({})) == (["done"], 2)


class Died(BaseException):
    pass


def dies_after(changes, monkeypatch, *command):
    """Whether the command got as far. After that many DDL statements, none reaches the server."""
    rows, left = Connection.rows, [changes]

    def mortal(connection, statement, *parameters):
        if not left[0]:
            raise Died
        result = rows(connection, statement, *parameters)
        left[0] -= bool(re.match("CREATE|DROP|RENAME", statement))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "rows", mortal)
        try:
            run(*command)
        except Died:
            return True
    return False


@pytest.mark.parametrize("then", ["cutover", "rollback"])
def test_a_cutover_that_dies_after_any_statement(jobs, target, target_url, monkeypatch, then):
    before, urls = schema(jobs), (jobs.url, target_url)
    for changes in count(1):
        if not dies_after(changes, monkeypatch, "cutover", *urls):
            break
        assert phase(target) == "copied"
        if then == "cutover":
            run("cutover", *urls)
            assert_fenced(jobs)
        run("rollback", *urls)
        assert schema(jobs) == before
    assert changes > 8


def test_a_rollback_that_dies_after_any_statement(jobs, target, target_url, monkeypatch):
    before, urls = schema(jobs), (jobs.url, target_url)
    for changes in count(1):
        run("cutover", *urls)
        if not dies_after(changes, monkeypatch, "rollback", *urls):
            break
        assert phase(target) == "returning"
        run("rollback", *urls)
        assert (schema(jobs), phase(target)) == (before, "copied")
    assert changes > 5


def test_an_outdated_mover_and_another_target_are_refused(jobs, target, target_url):
    run("cutover", jobs.url, target_url)
    record = target["_qmigrate"].find_one("migration")
    for migration, term in ((record["id"], record["term"] - 1), ("other", 99)):
        with (
            open_source(jobs.url) as source,
            source.fence(migration, term) as fence,
            pytest.raises(Unsafe, match=r"(?i)another"),
        ):
            fence.lift(1)
    assert_fenced(jobs)


def test_the_privileges_that_it_names_are_enough(jobs, target_url):
    with user(jobs, "SELECT, TRIGGER, EVENT") as url:
        refusal = run("cutover", url, target_url, code=4).stderr
        jobs.execute(refusal[refusal.index("GRANT") :])
        assert "log_bin_trust" in run("cutover", url, target_url, code=4).stderr
        assert leftovers(jobs) == []
        with server_setting(jobs, log_bin_trust_function_creators=1):
            run("cutover", url, target_url)
        assert_fenced(jobs)
        run("rollback", url, target_url)
    assert leftovers(jobs) == []
