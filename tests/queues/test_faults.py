"""Jobs that cannot be claimed, claims with no answer, and failovers."""

import time
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager

import bson
import pytest
from pymongo import MongoClient

from qmigrate.errors import QmigrateError
from qmigrate.sandbox.mongo import Mongod, join_replica_set
from support.commands import wait_until
from support.proxy import Proxy
from support.queues import drain, fill, open_queue, statuses, working

ONE_RUNNING = """
[collections.jobs.indexes.one_running]
keys = {lane = 1, status = 1}
unique = true
where = '{"status": "running", "lane": {"$gte": ""}, "priority": 0}'
"""


def ids(jobs):
    return [job.id for job in jobs]


@pytest.mark.parametrize("batch", [1, 10])
def test_unclaimable_heads_do_not_stop_the_queue(target, batch, caplog):
    check = """[collections.jobs.checks]
    sane = '{"$nor": [{"status": "running", "lane": "invalid"}]}'"""
    queue = open_queue(target, check)
    before = fill(queue, 1)
    invalid, wrong_type = fill(queue, 1, lane="invalid") + fill(queue, 1)
    broken = {"$set": {"attempts": "secret"}}
    target.jobs.update_one({"_id": wrong_type}, broken, bypass_document_validation=True)
    if batch > 1:
        full = target.jobs.find_one({"_id": before[0]}) | {"_id": 99, "payload": ""}
        target.jobs.insert_one(full | {"payload": "x" * (2**24 - len(bson.encode(full)))})
    after = fill(queue, 2)

    claimed = []
    while jobs := queue.claim_many("w", batch):
        claimed += ids(jobs)
    assert claimed == before + after
    assert statuses(target) == {"running": 3, "queued": 2 + (batch > 1)}
    assert f"job {invalid} cannot be claimed" in caplog.text and "secret" not in caplog.text


def test_a_job_that_trips_a_unique_rule_waits_its_turn(target):
    queue = open_queue(target, ONE_RUNNING)
    singles = fill(queue, 300, lane="a")
    others = fill(queue, 1, lane="a", priority=1) + fill(queue, 1, lane="b")
    first = queue.claim("w")
    target.command("profile", 2)
    assert ids(queue.claim_many("w", 2)) == others
    target.command("profile", 0)
    assert target.system.profile.count_documents({}) < 20, "each twin was tried in turn"
    queue.complete(first)
    assert ids(queue.claim_many("w", 5)) == [singles[1]]


@pytest.mark.parametrize("batch", [1, 10])
def test_a_job_inside_an_open_transaction_is_skipped(target, batch):
    queue = open_queue(target, lease_seconds="2")
    locked, free = fill(queue, 2)
    with target.client.start_session() as session, session.start_transaction():
        target.jobs.update_one({"_id": locked}, {"$set": {"lane": "a"}}, session=session)
        assert ids(queue.claim_many("w", batch)) == [free]
    assert drain(open_queue(target)) == [locked]


@contextmanager
def failing(client, times, **failure):
    """The server itself misbehaves, towards this client alone."""
    data = {"appName": client.options.pool_options.appname, **failure}
    client.admin.command("configureFailPoint", "failCommand", mode={"times": times}, data=data)
    try:
        yield
    finally:
        client.admin.command("configureFailPoint", "failCommand", mode="off")


@pytest.mark.parametrize(("batch", "command"), [(1, "findAndModify"), (3, "update")])
def test_a_claim_that_no_majority_acknowledged_is_not_run_and_costs_no_attempt(
    target, target_url, batch, command
):
    with MongoClient(target_url, appname=uuid.uuid4().hex) as client:
        queue = open_queue(client[target.name])
        keys = fill(queue, 3)
        timed_out = {"code": 64, "errmsg": "waiting for replication timed out"}
        with (
            failing(client, 1, failCommands=[command], writeConcernError=timed_out),
            pytest.raises(QmigrateError),
        ):
            queue.claim_many("w", batch)
        assert statuses(target)["running"] == batch
        assert [(job.id, job.attempt) for job in queue.claim_many("w", 3)] == [(k, 1) for k in keys]


def test_work_outlives_cut_connections(target, target_url):
    runs = Counter()
    with Proxy(target_url) as proxy, MongoClient(proxy.url) as client:
        queue = open_queue(client[target.name], lease_seconds="20")
        keys = fill(queue, 400)

        def handle(job):
            runs[job.id] += 1
            time.sleep(0.002)

        with working(queue, handle, concurrency=2):
            for _ in range(25):
                time.sleep(0.04)
                proxy.cut()
            wait_until(lambda: statuses(target) == {"done": 400})
    assert runs == Counter(keys)
    assert target.jobs.distinct("completions") == [1]


def test_work_outlives_a_failover():
    with ExitStack() as stack:
        members = [stack.enter_context(Mongod("--replSet=trio")) for _ in range(3)]
        quick = {"electionTimeoutMillis": 1500, "heartbeatIntervalMillis": 300}
        join_replica_set("trio", members, settings=quick)
        hosts = ",".join(member.address for member in members)
        client = stack.enter_context(MongoClient(f"mongodb://{hosts}/?replicaSet=trio"))
        queue = open_queue(client.app)
        keys = fill(queue, 1000)
        runs = Counter()

        def handle(job):
            runs[job.id] += 1
            time.sleep(0.002)

        with working(queue, handle, concurrency=2):
            wait_until(lambda: len(runs) > 100)
            next(member for member in members if member.port == client.primary[1]).kill()
            wait_until(lambda: len(runs) == 1000)
        assert runs == Counter(keys)
        assert statuses(client.app) == {"done": 1000}
        assert client.app.jobs.distinct("completions") == [1]


def test_a_standalone_server_is_polled():
    with Mongod() as server, MongoClient(server.url()) as client:
        queue = open_queue(client.app)
        with working(queue, lambda job: None, poll_seconds=0.05):
            time.sleep(0.3)
            fill(queue, 3)
            wait_until(lambda: statuses(client.app) == {"done": 3})


def test_a_write_that_a_failover_interrupts_is_reported_as_unreachable(target, target_url):
    with MongoClient(target_url, appname=uuid.uuid4().hex) as client:
        queue = open_queue(client[target.name])
        fill(queue, 3)
        stepped_down = {"code": 189, "errmsg": ""}
        with (
            failing(client, 1, failCommands=["update"], writeConcernError=stepped_down),
            pytest.raises(QmigrateError, match="lost its primary") as raised,
        ):
            queue.claim_many("w", 3)
        assert raised.value.exit_code == 4
