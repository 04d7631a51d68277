"""A mover that stops at the worst moment, and what it may do when it wakes."""

import signal

import pytest

import qmigrate
from qmigrate.runtime.phase import read_phase
from qmigrate.source.postgres.connection import connect
from support import ledger
from support.commands import finish, run, start, wait_until
from support.moves import leftovers, stopped_at, woken
from support.proxy import Proxy
from support.tripwire import SHORT_LEASE, armed, changed, has_tripped

FENCE = "source.postgres.fence.PostgresFence"
END_ITS_SESSIONS = """
    SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
    WHERE application_name = 'qmigrate' AND datname = current_database()
"""


@pytest.mark.parametrize("write", [["delete"], ["insert", "aggregate"]])
def test_a_write_that_outlives_its_lease_does_not_land(source, target, urls, write):
    apply = "transfer.follower.Follower._apply"
    wire = armed(apply, commands=write, constants=SHORT_LEASE, elsewhere=True)
    follower = start("copy", *urls, "--follow", env=wire)
    try:
        wait_until(lambda: read_phase(target) == "following")
        source.execute("UPDATE jobs SET worker = 'changed' WHERE id <= 2")
        assert has_tripped(follower)
        source.execute(END_ITS_SESSIONS)
        with changed(SHORT_LEASE):
            run("cutover", *urls)
        queue = qmigrate.connect(target).queue("jobs")
        queue.complete(queue.claim("worker"))
        queue.store.delete("jobs", 2)
        woken(follower, code=3)
    finally:
        follower.kill()
    assert [(job["_id"], job["status"]) for job in target.jobs.find({"_id": {"$lte": 2}})] == [
        (1, "done")
    ]


def test_a_late_pass_does_not_empty_a_live_collection(source, target, urls):
    source.execute("DROP TABLE jobs")  # a queue's fence would wait for the late pass's snapshot
    wire = armed("transfer.passes.Setting.target", constants=SHORT_LEASE, elsewhere=True)
    with stopped_at(wire, "copy", *urls) as late, changed(SHORT_LEASE):
        run("copy", *urls)
        run("cutover", *urls)
        woken(late, code=3)
    assert target.trail.distinct("line") == ["first"]


def test_on_one_machine_a_suspended_follower_is_named_and_keeps_its_lease(target, urls):
    wire = armed("transfer.follower.Follower.run", constants=SHORT_LEASE)
    with stopped_at(wire, "copy", *urls, "--follow") as follower, changed(SHORT_LEASE):
        assert f"process {follower.pid} on" in run("rollback", *urls, code=3).stderr
        assert "leave" not in target["_qmigrate"].find_one("migration")["mover"]
    run("rollback", *urls)


def test_a_frozen_cutover_does_not_keep_the_tables_locked(source, urls):
    wire = armed(f"{FENCE}._close", constants={"source.postgres.fence.SILENCE_SECONDS": 1})
    with stopped_at(wire, "cutover", *urls) as cutover:
        source.execute("SET lock_timeout = '8s'; INSERT INTO jobs (ticket) VALUES (11)")
        woken(cutover, code=4)
    assert leftovers(source) == []


def test_sigterm_in_the_pause_gives_sql_its_jobs_back(source, urls):
    with stopped_at(armed(f"{FENCE}.sequences"), "cutover", *urls) as cutover:
        cutover.send_signal(signal.SIGTERM)
        woken(cutover, code=130)
    assert leftovers(source) == []
    assert source.rows(ledger.CLAIM)


def test_a_copy_whose_snapshot_lost_its_locks_does_not_succeed(source, target, urls):
    wire = armed("source.postgres.reader.PostgresReader.read")
    with stopped_at(wire, "copy", *urls) as copy:
        holder = "SELECT pid FROM pg_locks WHERE relation = 'jobs'::regclass"
        source.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM ({holder}) AS holder")
        source.execute("TRUNCATE jobs; INSERT INTO jobs (ticket) VALUES (11)")
        woken(copy, code=4)
    assert read_phase(target) == "copying"


def test_a_stalled_source_is_given_up_but_a_slow_one_is_not(source, urls):
    quick = {"source.postgres.wire.SILENCE_SECONDS": 0.3}
    with changed(quick), connect(source.url) as connection:
        connection.execute("SELECT pg_sleep(1.2)")

    wire = armed("source.postgres.snapshot._hold", constants=quick)
    with (
        Proxy(source.url) as proxy,
        stopped_at(wire, "copy", proxy.url, urls[1]) as copy,
    ):
        proxy.stall()
        copy.send_signal(signal.SIGCONT)
        copy.wait(30)
        assert "stalled" in finish(copy, code=4).stderr
