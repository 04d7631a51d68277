"""Handing the jobs over."""

import uuid

import psycopg
import pytest
from pymongo.errors import AutoReconnect

import qmigrate
from qmigrate.source.postgres.fence import PostgresFence
from qmigrate.transfer.mover import Mover
from support import ledger
from support.commands import finish, run, start, wait_until
from support.moves import following, leftovers


@pytest.fixture
def jobs(source, target_url):
    source.execute(f"{ledger.SCHEMA}; INSERT INTO jobs (ticket) SELECT generate_series(1, 10)")
    run("copy", source.url, target_url)
    return source


def phase(target):
    return target["_qmigrate"].find_one("migration")["phase"]


def assert_sql_still_owns(source, target):
    assert phase(target) == "copied"
    assert leftovers(source) == []
    assert source.rows(ledger.CLAIM)


def test_the_last_pass_runs_behind_the_fence_and_counters_go_on(jobs, target, target_url):
    jobs.execute("DELETE FROM jobs WHERE id = 1; SELECT setval('jobs_id_seq', 12500)")
    rehearsal = run("cutover", jobs.url, target_url, "--dry-run", "--json").json
    assert rehearsal["pause_seconds"] > 0
    assert (phase(target), leftovers(jobs), target.jobs.count_documents({})) == ("copied", [], 10)

    assert "paused for" in run("cutover", jobs.url, target_url).stdout

    assert "already" in run("cutover", jobs.url, target_url).stdout
    run("compare", jobs.url, target_url, "--deep")
    assert qmigrate.connect(target).insert("jobs", {"ticket": 99})["_id"] == 12_501


def test_without_a_fence_a_source_that_moved_on_is_refused(jobs, target, target_url):
    jobs.execute("DELETE FROM jobs WHERE id = 1")
    assert "1 extra" in run("cutover", jobs.url, target_url, "--no-fence", code=1).stderr
    assert_sql_still_owns(jobs, target)


def test_the_fence_stops_every_writer_and_claimer_and_comes_down_whole(source, target_url):
    role = f"app_{uuid.uuid4().hex[:8]}"
    source.execute(f"""{ledger.SCHEMA}; INSERT INTO jobs (ticket) VALUES (1);
        CREATE TABLE events (id int PRIMARY KEY) PARTITION BY RANGE (id);
        CREATE TABLE events_low PARTITION OF events FOR VALUES FROM (0) TO (9);
        CREATE ROLE {role}; GRANT SELECT, UPDATE (status) ON jobs TO {role} WITH GRANT OPTION;
        CREATE VIEW waiting AS TABLE jobs; ALTER VIEW waiting OWNER TO {role}
    """)
    privileges = """
        SELECT grantee, column_name, privilege_type, is_grantable
        FROM information_schema.column_privileges WHERE table_name = 'jobs' ORDER BY 1, 2, 3
    """
    before = source.rows(privileges)
    old_worker = "SELECT id FROM jobs FOR UPDATE SKIP LOCKED"
    source.connection.execute(old_worker, prepare=True)
    run("copy", source.url, target_url)
    findings = run("cutover", source.url, target_url, "--json", code=3).json["open_findings"]

    run("cutover", source.url, target_url, *(f"--accept={name}" for name in findings))

    for attempt in (
        old_worker,
        ledger.CLAIM,
        f"SET LOCAL ROLE {role}; SELECT id FROM waiting FOR UPDATE SKIP LOCKED",
        "UPDATE waiting SET status = 'done'",
        "INSERT INTO events_low VALUES (1)",
        "SET LOCAL session_replication_role = replica; INSERT INTO events VALUES (1)",
        "TRUNCATE events",
    ):
        with pytest.raises((*ledger.FENCED, psycopg.errors.InsufficientPrivilege)):
            source.execute(attempt)
    run("rollback", source.url, target_url)
    assert leftovers(source) == []
    assert source.rows(privileges) == before
    assert source.rows(old_worker) == [(1,)]


def test_waiting_blocks_new_claims_and_lets_running_jobs_finish(jobs, target, target_url):
    jobs.execute(ledger.CLAIM)
    process = start("cutover", jobs.url, target_url)
    wait_until(lambda: leftovers(jobs))

    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState):
        jobs.execute(ledger.CLAIM)
    jobs.execute("INSERT INTO jobs (ticket) VALUES (11)")
    jobs.execute("UPDATE jobs SET status = 'done' WHERE status = 'running'")

    finish(process)
    assert target.jobs.count_documents({"status": "done"}) == 5
    assert target.jobs.count_documents({"status": "pending"}) == 6


def test_jobs_that_never_finish_are_named(jobs, target, target_url):
    jobs.execute("UPDATE jobs SET status = 'running' WHERE id = 7")
    result = run("cutover", jobs.url, target_url, "--wait-timeout", "0.2", code=3)
    assert "public.jobs: 1, with keys 7" in result.stderr
    assert_sql_still_owns(jobs, target)


@pytest.mark.parametrize(
    ("choice", "status", "leased"), [("requeue", "pending", False), ("keep", "running", True)]
)
def test_running_jobs_can_be_taken_along(jobs, target, target_url, choice, status, leased):
    jobs.execute("UPDATE jobs SET status = 'running' WHERE id = 7")
    assert run("cutover", jobs.url, target_url, "--running", choice, "--json").json["running"] == 1
    job = target.jobs.find_one(7)
    assert (job["status"], "_lease" in job) == (status, leased)


def test_a_worker_that_holds_its_row_locked_is_waited_for(jobs, target, target_url):
    with psycopg.connect(jobs.url) as worker:
        worker.execute("SELECT id FROM jobs WHERE id = 1 FOR UPDATE")
        result = run(
            "cutover", jobs.url, target_url, "--running", "requeue", "--lock-timeout", "0.3", code=3
        )
        assert "could not be locked" in result.stderr
        assert leftovers(jobs) == []

        process = start("cutover", jobs.url, target_url)
        wait_until(
            lambda: jobs.rows(
                "SELECT FROM pg_locks WHERE NOT granted AND mode = 'AccessExclusiveLock'"
            )
        )
        worker.execute("UPDATE jobs SET status = 'done' WHERE id = 1")
    finish(process)
    assert target.jobs.find_one(1)["status"] == "done"


def test_a_failure_in_the_pause_unfences(jobs, target, target_url, monkeypatch):
    def fail(*_):
        raise qmigrate.QmigrateError("no luck")

    monkeypatch.setattr("qmigrate.transfer.cutover.prepare_unique", fail)
    run("cutover", jobs.url, target_url, code=1)
    assert_sql_still_owns(jobs, target)


def test_once_live_was_tried_the_fence_stays(jobs, target, target_url, monkeypatch):
    update = Mover.update

    def lose_the_reply(mover, **fields):
        update(mover, **fields)
        if fields.get("phase") == "live":
            raise AutoReconnect("lost")

    with monkeypatch.context() as patch:
        patch.setattr(Mover, "update", lose_the_reply)
        assert "may or may not be live" in run("cutover", jobs.url, target_url, code=4).stderr
    with pytest.raises(ledger.FENCED):
        jobs.execute(ledger.CLAIM)
    run("cutover", jobs.url, target_url)
    assert phase(target) == "live"


def test_duplicates_under_a_stricter_rule_stop_it(source, target, target_url):
    source.execute("""
        CREATE TABLE users (id int PRIMARY KEY, email text NOT NULL);
        CREATE UNIQUE INDEX one_email ON users (lower(email)); INSERT INTO users VALUES (1, 'a')
    """)
    with following(source.url, target, target_url):
        source.execute("INSERT INTO users VALUES (2, 'ａ')")
        assert "one_email" in run("cutover", source.url, target_url, code=1).stderr
    source.execute("DELETE FROM users WHERE id = 2")
    run("cutover", source.url, target_url)
    assert target.users.index_information()["one_email"]["unique"]


def test_a_dry_run_leaves_the_follower_alone(jobs, target, target_url):
    with following(jobs.url, target, target_url) as follower:
        assert "would pause" in run("cutover", jobs.url, target_url, "--dry-run").stdout
        assert follower.poll() is None
        run("rollback", jobs.url, target_url)
        finish(follower)
    assert_sql_still_owns(jobs, target)


def test_a_second_target_cannot_take_a_fenced_source(jobs, target_url, mongo_client, target):
    other_url = target_url.replace(target.name, f"{target.name}_2")
    try:
        run("copy", jobs.url, other_url)
        run("cutover", jobs.url, target_url)
        for command in ("cutover", "rollback"):
            assert "another MongoDB database" in run(command, jobs.url, other_url, code=3).stderr
    finally:
        mongo_client.drop_database(f"{target.name}_2")


def test_a_claim_that_got_around_the_gate_is_found_under_the_lock(
    jobs, target, target_url, monkeypatch
):
    close = PostgresFence.close

    def claim_first(*arguments, **options):
        jobs.execute(f"""
            ALTER TABLE jobs DISABLE TRIGGER _qmigrate_gate_0_update; {ledger.CLAIM};
            ALTER TABLE jobs ENABLE ALWAYS TRIGGER _qmigrate_gate_0_update
        """)
        return close(*arguments, **options)

    monkeypatch.setattr(PostgresFence, "close", claim_first)
    assert "public.jobs: 5" in run("cutover", jobs.url, target_url, code=3).stderr
    assert_sql_still_owns(jobs, target)
