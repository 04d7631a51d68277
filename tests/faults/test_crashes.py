"""Servers that die. `ci/soak faults` tells many more of these stories."""

import signal
import time

import pytest
from pymongo import WriteConcern

import qmigrate
from support import ledger
from support.commands import finish, run, wait_until
from support.databases import connected
from support.moves import stopped_at, woken
from support.story import CHOICES, tell
from support.tripwire import armed, weakened


def test_a_move_there_and_back_with_a_fault_at_each_stage(postgres, trio):
    faults = ["killed", "PostgreSQL restarted", "primary killed", None, "target cut", "Ctrl-C"]
    faults = {stage: fault for stage, fault in zip(CHOICES, faults, strict=True) if fault}
    assert tell(postgres, trio, 1, faults).total() == len(faults)


@pytest.mark.parametrize(
    ("safeguard", "faults", "symptom"),
    [
        ("write-concern", {"claims": "primary killed"}, "jobs were lost"),
        ("token", {"claims": "worker killed and frozen"}, "accepted"),
        ("snapshot", {"copy": "second mover"}, "no snapshot ever held|documents for"),
    ],
)
def test_a_story_fails_without_a_safeguard(postgres, trio, safeguard, faults, symptom):
    with weakened(safeguard), pytest.raises(AssertionError, match=symptom):
        tell(postgres, trio, 1, faults)


def test_a_write_that_no_majority_holds_is_not_taken_for_done(source, trio):
    source.execute("CREATE TABLE notes (id int PRIMARY KEY); INSERT INTO notes VALUES (1)")
    target, url = trio.database("doubted"), trio.url("doubted")
    unconfirmed = {"failCommands": ["insert"], "writeConcernError": {"code": 189, "errmsg": ""}}
    wire = armed("transfer.tasks.write_batch", commands=["insert"])
    with stopped_at(wire, "copy", source.url, url) as copy:
        with trio.failing_over():
            admin = trio.client.admin
            admin.command("configureFailPoint", "failCommand", mode={"times": 1}, data=unconfirmed)
            copy.send_signal(signal.SIGCONT)
            time.sleep(0.5)  # for its second attempt, which can read the first
        finish(copy)
    assert target.notes.distinct("_id") == [1]


def test_workers_wait_until_a_majority_holds_live(source, trio):
    source.execute(ledger.SCHEMA)
    run("copy", source.url, trio.url("early"))
    store = qmigrate.connect(trio.database("early"))
    with trio.unreplicated():
        alone = store.db["_qmigrate"].with_options(write_concern=WriteConcern(w=1))
        alone.update_one({"_id": "migration"}, {"$set": {"phase": "live"}})
        assert store.phase() == "copied"
    wait_until(lambda: store.phase() == "live")


def test_a_write_back_that_a_crash_undid_is_done_again(postgres, target, target_url):
    urls = postgres.url(), target_url
    with connected(urls[0]) as source:
        source.execute("CREATE TABLE notes (id int PRIMARY KEY)")
    run("copy", *urls)
    run("cutover", *urls)
    target.notes.insert_one({"_id": 1})
    last_step = "source.postgres.write_back.PostgresWriteBack.advance_sequences"
    wire = armed(last_step, commands=["findAndModify"])
    with stopped_at(wire, "rollback", *urls, "--write-back") as rollback:
        postgres.kill()
        postgres.start()
        woken(rollback, code=4)
    with connected(urls[0]) as source:
        for _ in range(50):  # the lost transaction's id is given out again, and commits
            source.execute("SELECT pg_current_xact_id()")
        run("rollback", *urls, "--write-back")
        assert source.rows("TABLE notes") == [(1,)]
