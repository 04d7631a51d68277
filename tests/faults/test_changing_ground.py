"""Plans, tables and fences that change between two steps of a move."""

import threading
from pathlib import Path

import psycopg
import pytest
from pymongo import WriteConcern

import qmigrate
from qmigrate.runtime.bootstrap import find_duplicates
from qmigrate.runtime.phase import read_phase
from qmigrate.transfer.levelling import ByComparing
from qmigrate.transfer.mover import Mover
from support import ledger
from support.commands import run, wait_until
from support.moves import following, killed_after, leftovers
from support.queues import working
from support.tripwire import changed

PLAN = Path("qmigrate.toml")


def test_a_write_back_never_deletes_rows_that_were_not_copied(source, urls):
    run("plan", source.url)
    whole = PLAN.read_text()
    PLAN.write_text(whole.replace('table = "jobs"', 'table = "jobs"\nrows = "id > 5"'))
    run("copy", *urls)
    run("cutover", *urls)
    PLAN.write_text(whole)

    result = run("rollback", *urls, "--write-back", code=None)
    PLAN.unlink()
    run("rollback", *urls, "--write-back")

    assert source.value("SELECT count(*) FROM jobs") == 10
    assert result.code == 3 and "jobs: rows" in result.stderr


def test_a_rollback_needs_the_plan_whose_ttl_is_in_force(source, target_url, urls):
    run("plan", source.url, "--ttl", "jobs.claimed_at", "--out", "later.toml")
    run("cutover", *urls)
    run("bootstrap", target_url, "--plan", "later.toml")
    assert "TTL rules are in force" in run("rollback", *urls, "--write-back", code=3).stderr
    run("rollback", *urls, "--write-back", "--plan", "later.toml")


def test_a_cutover_takes_new_indexes_but_no_new_mapping_from_a_follower(source, target, urls):
    run("plan", source.url)
    text = PLAN.read_text()
    with following(source.url, target, urls[1]) as follower:
        PLAN.write_text(text.replace('table = "jobs"', 'table = "jobs"\nrows = "id > 5"'))
        assert "jobs: rows" in run("cutover", *urls, code=3).stderr
        assert follower.poll() is None
        PLAN.write_text(f"{text}\n[collections.trail.indexes.by_line]\nkeys = {{line = 1}}\n")
        assert "builds first: 1" in run("cutover", *urls, "--dry-run").stderr
        run("cutover", *urls)
    assert "by_line" in target.trail.index_information()


def test_a_cutover_can_follow_a_rollback(target, urls):
    for command in (["cutover"], ["rollback"], ["cutover", "--dry-run"], ["cutover"]):
        run(*command, *urls)
    qmigrate.connect(target).insert("jobs", {"ticket": 11})


def test_a_table_that_came_after_a_killed_cutover_is_fenced_too(source, urls):
    killed_after("source.postgres.fence.PostgresFence.close", "cutover", *urls)
    assert "left its fence" in run("cutover", *urls, "--no-fence", code=3).stderr
    source.execute("CREATE TABLE later (id int PRIMARY KEY)")
    run("plan", source.url)
    run("cutover", *urls)
    with pytest.raises(ledger.FENCED):
        source.execute("INSERT INTO later VALUES (1)")


def test_a_partition_that_came_while_the_locks_were_awaited_is_fenced(source, target_url):
    source.execute("CREATE TABLE events (id int PRIMARY KEY) PARTITION BY LIST (id)")
    run("copy", source.url, target_url)

    def attach(connection):
        waiting = "SELECT FROM pg_locks WHERE NOT granted AND relation = 'events'::regclass"
        wait_until(lambda: source.rows(waiting))
        connection.commit()

    with psycopg.connect(source.url) as connection:
        connection.execute("""
            CREATE TABLE events_1 (id int PRIMARY KEY);
            ALTER TABLE events ATTACH PARTITION events_1 FOR VALUES IN (1)
        """)
        threading.Thread(target=attach, args=[connection]).start()
        run("cutover", source.url, target_url)
    with pytest.raises(ledger.FENCED):
        source.execute("INSERT INTO events_1 VALUES (1)")


def test_a_table_that_came_after_the_checks_stops_a_cutover(source, urls, monkeypatch):
    before_pause = ByComparing.before_pause

    def after_ddl(level):
        source.execute("CREATE TABLE later AS SELECT 1 AS id")
        return before_pause(level)

    monkeypatch.setattr(ByComparing, "before_pause", after_ddl)
    assert "later" in run("cutover", *urls, "--no-fence", code=1).stderr


def test_a_long_reader_stops_a_cutover_but_not_the_workers(source, urls):
    with psycopg.connect(source.url) as report:
        report.execute("TABLE jobs")
        with changed({"transfer.cutover._LEAST_UNDO_PATIENCE": 0}):
            run("cutover", *urls, "--lock-timeout", "0.2", code=3)
        assert source.rows(ledger.CLAIM)
    run("cutover", *urls, "--running", "requeue")
    with pytest.raises(ledger.FENCED):
        source.execute("DELETE FROM trail")


def test_a_document_that_is_being_rewritten_is_not_its_own_duplicate(target, urls):
    target.jobs.drop()
    target.jobs.insert_many({"_id": n, "ticket": n} for n in range(20_000))
    plan, jobs = (
        qmigrate.connect(target).plan,
        target.jobs.with_options(write_concern=WriteConcern(1)),
    )

    def rewrite():  # as a follower does
        for n in range(500):
            jobs.insert_one(jobs.find_one_and_delete({"_id": n}))

    thread = threading.Thread(target=rewrite)
    thread.start()
    while thread.is_alive():
        assert find_duplicates(target, plan) == []


def test_a_job_that_cannot_be_requeued_is_named(source, target, urls):
    source.execute("""
        UPDATE jobs SET status = 'running', worker = 'twin' WHERE id = 7;
        UPDATE jobs SET status = 'running' WHERE id = 8;
        ALTER TABLE jobs ADD topic int; UPDATE jobs SET topic = 1 WHERE id IN (1, 7);
        CREATE UNIQUE INDEX one_waiting ON jobs (topic) WHERE status = 'pending'
    """)
    run("copy", *urls)
    result = run("cutover", *urls, "--running", "requeue", "--json", code=1)
    assert "jobs, key 7" in result.stderr and result.json["live"]
    assert target.jobs.find_one(8)["status"] == "pending"

    run("cutover", *urls, "--running", "keep")
    assert "_lease" in target.jobs.find_one(7)


def test_a_rollback_does_not_wait_for_jobs_that_a_killed_cutover_brought(source, urls):
    source.execute("UPDATE jobs SET status = 'running' WHERE id = 7")
    killed_after("transfer.cutover._Cutover.hand_over", "cutover", *urls, "--running", "requeue")
    run("rollback", *urls, "--wait-timeout", "1")
    assert source.value("SELECT status FROM jobs WHERE id = 7") == "running"


def test_a_handler_can_use_the_store_while_a_rollback_waits_for_it(source, target, urls):
    run("cutover", *urls)
    queue, started = qmigrate.connect(target).queue("jobs"), threading.Event()

    def handle(job):
        started.set()
        wait_until(lambda: queue.store.phase() == "returning")
        queue.store.insert("trail", {"line": "from the handler"})

    with working(queue, handle):
        started.wait(30)
        run("rollback", *urls, "--write-back")

    assert source.rows("SELECT status FROM jobs WHERE status <> 'pending'") == [("done",)]
    assert source.value("SELECT count(*) FROM trail") == 2
    with pytest.raises(qmigrate.QmigrateError):
        queue.store.delete("jobs", 2)


def test_an_interrupted_decision_is_forgotten(source, target, urls, monkeypatch):
    run("cutover", *urls)
    update = Mover.update

    def interrupt_the_reply(mover, **fields):
        record = mover.record
        update(mover, **fields)
        if fields.get("decided") is not None:
            mover.record = record
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Mover, "update", interrupt_the_reply)
        run("rollback", *urls, code=130)
    qmigrate.connect(target).insert("jobs", {"ticket": 11})
    run("rollback", *urls, code=3)
    assert leftovers(source)


def test_the_fence_stays_until_a_majority_has_shut_mongodb(source, target, urls):
    run("cutover", *urls)
    failure = {"code": 64, "errmsg": "waiting for replication timed out"}
    data = {"failCommands": ["collMod"], "writeConcernError": failure, "appName": "qmigrate"}
    admin = target.client.admin
    admin.command("configureFailPoint", "failCommand", mode="alwaysOn", data=data)
    try:
        with changed({"transfer.failover.RETRY_SECONDS": 0}):
            run("rollback", *urls, code=4)
    finally:
        admin.command("configureFailPoint", "failCommand", mode="off")
    assert leftovers(source)
    run("rollback", *urls)


def test_a_fence_that_was_lifted_by_hand_forbids_a_write_back(source, target, target_url):
    source.execute("CREATE TABLE notes (id int PRIMARY KEY)")
    run("copy", source.url, target_url)
    run("cutover", source.url, target_url)
    source.execute("DROP SCHEMA _qmigrate CASCADE; INSERT INTO notes VALUES (1)")
    assert "fence is gone" in run("rollback", source.url, target_url, "--write-back", code=3).stderr
    assert (source.rows("TABLE notes"), read_phase(target)) == ([(1,)], "live")
