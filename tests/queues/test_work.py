"""`work`, as a library call and as a command."""

import asyncio
import signal
import sys
import threading
import time
from pathlib import Path

import pytest

from qmigrate.runtime.phase import Phase
from qmigrate.runtime.target import TRUSTED_SECONDS
from support.commands import finish, run, start, wait_until
from support.queues import (
    expire_leases,
    fill,
    open_queue,
    plan_text,
    set_phase,
    statuses,
    working,
)
from support.worker_ledger import run_ledger


def test_one_worker_runs_every_job_in_order_with_few_commands(target):
    queue = open_queue(target)
    keys, ran = fill(queue, 2000), []
    target.command("profile", 2, filter={"command.aggregate": "jobs"})
    report = queue.work(lambda job: ran.append(job.id), until_empty=True)
    target.command("profile", 0, filter="unset")
    assert ran == keys and (report.completed, report.lost) == (2000, 0)
    assert statuses(target) == {"done": 2000}
    assert 0 < target.system.profile.count_documents({}) < 200


@pytest.mark.parametrize("kind", ["plain", "async", "wrapped"])
def test_handlers_run_up_to_the_limit_and_raising_fails_the_job(target, kind):
    queue = open_queue(target)
    fill(queue, 3, lane="together")
    fill(queue, 6)
    fill(queue, 1, lane="exit")
    running, peaks, together = set(), [], threading.Barrier(3)

    def plain(job):
        running.add(job.id)
        peaks.append(len(running))
        if job.document["lane"] == "together":
            together.wait(30)
        time.sleep(0.01)
        running.discard(job.id)
        return job.document["lane"] == "exit"

    async def awaited(job):
        if await asyncio.to_thread(plain, job):
            sys.exit("enough")

    handler = {
        "plain": lambda job: plain(job) and sys.exit("enough"),
        "async": awaited,
        "wrapped": lambda job: awaited(job),
    }[kind]
    report = queue.work(handler, concurrency=3, until_empty=True)
    assert max(peaks) == 3 and (report.completed, report.failed) == (9, 3)
    assert target.jobs.find_one({"status": "failed"})["error"] == "SystemExit: enough"


def test_a_long_job_keeps_its_lease_and_frees_the_jobs_behind_it(target):
    queue = open_queue(target, lease_seconds="1.5")
    fill(queue, 30)
    (slow,) = fill(queue, 1, lane="slow")
    fill(queue, 30)
    go_on = threading.Event()
    with working(queue, lambda job: job.document["lane"] and go_on.wait(60)) as reports:
        wait_until(lambda: statuses(target) == {"done": 30, "running": 1, "queued": 30})
        assert target.jobs.distinct("attempts", {"status": "queued"}) == [0]
        first = target.jobs.find_one({"_id": slow})["_lease"]["deadline"]
        wait_until(
            lambda: (target.jobs.find_one({"_id": slow})["_lease"]["deadline"] - first).seconds >= 2
        )
        go_on.set()
        wait_until(lambda: statuses(target) == {"done": 61})
    assert reports[0].handed_back and target.jobs.distinct("attempts") == [1]


def test_a_job_on_its_last_attempt_never_waits_in_a_worker(target):
    queue = open_queue(target)
    queue.enqueue_many({"attempts": 2 if n % 20 == 19 else 0} for n in range(100))
    at_risk = []

    def handle(job):
        others = {"status": "running", "attempts": 3, "_id": {"$ne": job.id}}
        at_risk.extend(target.jobs.find(others))

    assert queue.work(handle, until_empty=True).completed == 100
    assert at_risk == []


def test_a_worker_reaps_and_sees_that_it_lost_a_job(target):
    queue = open_queue(target, lease_seconds="1")
    fill(queue, 1)
    queue.claim("dead")
    expire_leases(target)

    def handle(job):
        if job.attempt == 2:
            target.jobs.update_one({}, {"$set": {"_lease.token": "a rival's"}})
            wait_until(lambda: job.lost)

    with working(queue, handle) as reports:
        wait_until(lambda: statuses(target) == {"done": 1})
    assert (reports[0].completed, reports[0].lost) == (1, 1)


def test_a_handler_may_settle_its_own_job(target):
    queue = open_queue(target)
    fill(queue, 20)

    def handle(job):
        def commit(session):
            target.effects.insert_one({"_id": job.id}, session=session)
            job.queue.complete(job, session=session)

        with target.client.start_session() as session:
            session.with_transaction(commit)

    report = queue.work(handle, until_empty=True)
    assert (report.completed, report.lost) == (20, 0)
    assert target.jobs.distinct("completions") == [1] and target.effects.count_documents({}) == 20


def test_a_job_that_cannot_be_marked_done_is_not_run_again(target):
    check = """[collections.jobs.checks]
    sane = '{"$nor": [{"status": "done", "lane": "odd"}]}'"""
    queue = open_queue(target, check)
    queue.enqueue_many({"lane": "odd" if n == 10 else None} for n in range(20))
    queue.work(lambda job: None, until_empty=True)
    assert statuses(target) == {"done": 19, "failed": 1}
    assert target.jobs.distinct("attempts") == [1]


def test_the_change_stream_wakes_an_idle_worker(target, monkeypatch):
    monkeypatch.setattr("qmigrate.runtime.queue.worker._FIRST_POLL", 3600)
    queue = open_queue(target)
    fill(queue, 1)
    held = queue.claim("other")
    with working(queue, lambda job: None, poll_seconds=3600):
        for count, news in enumerate([lambda: fill(queue, 1), lambda: queue.release(held)], 1):
            time.sleep(0.4)
            news()
            wait_until(lambda: statuses(target).get("done") == count)  # noqa: B023


def test_a_worker_claims_only_while_mongodb_owns_the_jobs(target):
    queue = open_queue(target)
    fill(queue, 2)
    set_phase(target, "following")
    started, go_on = threading.Event(), threading.Event()
    with working(queue, lambda job: (started.set(), go_on.wait(60))):
        assert not started.wait(0.4) and statuses(target) == {"queued": 2}
        set_phase(target, "live")
        assert started.wait(30)
        set_phase(target, "returning")
        time.sleep(TRUSTED_SECONDS[Phase.LIVE])  # as a rollback does
        go_on.set()
        wait_until(lambda: "done" in statuses(target))
        time.sleep(0.4)
    assert statuses(target) == {"done": 1, "queued": 1}


TASKS = """
import asyncio, os, time

def quick(job):
    print("noise")
    if job.document["lane"] == "bad":
        raise ValueError("\\x1b[2J")

def blocking(job):
    if job.document["lane"]:
        open("started", "w").close()
        while not os.path.exists("go on"):
            time.sleep(0.01)

async def waiting(job):
    if job.document["lane"]:
        open("started", "w").close()
        await asyncio.sleep(600)
"""


@pytest.fixture
def queue(target, monkeypatch):
    Path("qmigrate.toml").write_text(plan_text(route='["lane", "person"]'))
    Path("tasks.py").write_text(TASKS)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield open_queue(target, route='["lane", "person"]')
    sys.modules.pop("tasks", None)


def test_the_command_reports_and_follows_routes(queue, target, target_url, monkeypatch):
    queue.enqueue_many({"lane": lane, "person": 1} for lane in ("a", "bad", "c"))
    routes = ["--route", "a", "--route", "lane=bad", "--route", "person=1"]
    result = run("work", target_url, "jobs", "tasks:quick", "--until-empty", "--json", *routes)
    counts = {"completed": 1, "failed": 3, "handed_back": 0, "lost": 0}
    assert result.json == {"ok": True, "queue": "jobs", **counts}
    assert "job 2 failed: ValueError" in result.stderr and "\x1b" not in result.stderr
    monkeypatch.setenv("QMIGRATE_TARGET_URL", target_url)
    assert "1 completed" in run("work", "jobs", "tasks.py:quick", "--until-empty").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["jobs", "tasks"], "module:function"),
        (["jobs", "task:quick"], "No module named 'task'"),
        (["jobs", "tasks:quik"], "quik"),
        (["jobs", "tasks:os"], "must be a function"),
        (["job", "tasks:quick"], "Did you mean"),
        (["jobs", "tasks:quick", "--concurrency", "0"], "concurrency"),
        (["jobs", "tasks:quick", "--route", "lan=a"], "not a route"),
        (["jobs"], "a queue and a handler"),
    ],
)
def test_the_command_refuses_bad_usage(queue, target_url, arguments, message):
    assert message in run("work", target_url, *arguments, code=2).stderr


@pytest.mark.parametrize(
    ("handler", "grace"), [("blocking", None), ("blocking", 0.1), ("waiting", 0.1)]
)
def test_sigterm_finishes_or_hands_back(queue, target, target_url, handler, grace):
    queue.enqueue_many({"lane": "long" if n == 30 else None} for n in range(60))
    options = ["--grace", grace] if grace else []
    worker = start("work", target_url, "jobs", f"tasks:{handler}", *options)
    wait_until(Path("started").exists)
    worker.send_signal(signal.SIGTERM)
    if not grace:
        wait_until(lambda: statuses(target) == {"done": 30, "running": 1, "queued": 29})
        Path("go on").touch()
    finish(worker)
    assert statuses(target) == ({"done": 30, "queued": 30} if grace else {"done": 31, "queued": 29})
    assert target.jobs.distinct("attempts", {"status": "queued"}) == [0]


def test_racing_processes_run_each_job_once(target, target_url, tmp_path):
    assert run_ledger(target, target_url, tmp_path, processes=4, jobs=6000).reruns == 0


def test_killed_and_frozen_workers_lose_nothing(target, target_url, tmp_path):
    ledger = run_ledger(target, target_url, tmp_path, processes=4, jobs=2000, marks=2, lease=1.5)
    assert (ledger.kills, ledger.pauses) == (2, 2)
