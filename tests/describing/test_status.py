"""`status` against queues in known states."""

import json
import signal
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pymongo import MongoClient

import qmigrate
from qmigrate.sandbox.mongo import Mongod
from support.commands import finish, run, start, wait_until
from support.plans import set_phase

NAME = 'mail "x"\\'
PLAN = """
version = 1
[collections.jobs]
key = ["id"]
columns.id = { type = "long", required = true }
columns.status = { type = "string", required = true }
columns.tries = { type = "int", required = true, default = 0 }
columns.run_at = { type = "date", required = true, default.generate = "now" }

[queues.'mail "x"\\']
collection = "jobs"
order = ["run_at"]
due = "run_at"
attempts = { field = "tries", limit = 2 }
ready.set = { status = "ready" }
running.set = { status = "running" }
done.set = { status = "done" }
failed.set = { status = "failed" }
"""


@pytest.fixture
def queue(target):
    """One job in each state and a few more, the oldest ready for ten minutes."""
    Path("qmigrate.toml").write_text(PLAN)
    qmigrate.bootstrap(target)
    queue, now = qmigrate.connect(target).queue(NAME), datetime.now(UTC)
    queue.enqueue_many({"id": n, "run_at": now - timedelta(minutes=15 - n)} for n in range(1, 8))
    queue.complete(queue.claim("worker"))
    queue.fail(queue.claim("worker"), retry=False)
    queue.claim("worker", lease_seconds=0.1)
    queue.fail(queue.claim("worker"), delay=3600)
    target.jobs.insert_one({"_id": 8, "status": "typo", "tries": 0, "run_at": now})
    wait_until(lambda: target.jobs.find_one(queue.commands.filters.expired))
    return queue


def test_the_figures(queue, target, target_url):
    before = target.jobs.find().to_list()
    report = run("status", target_url, "--json").json
    health = report["queues"][NAME]
    assert (report["ok"], report["phase"], report["unreadable"]) == (True, "none", [])
    assert health["depth"] == {
        "ready": 3,
        "waiting": 1,
        "running": 1,
        "done": 1,
        "failed": 1,
        "cancelled": 0,
        "other": 1,
    }
    assert 600 <= health["oldest_ready_seconds"] < 660
    assert (health["leases"], health["expired_leases"], health["near_attempt_limit"]) == (1, 1, 1)
    assert health["claim_uses_index"] and health["claim_milliseconds"] > 0
    assert health["storage"]["data_bytes"] > 0 and report["write_conflicts"] >= 0
    assert "1 held, 1 expired" in run("status", target_url).stdout
    assert target.jobs.find().to_list() == before


def metrics(url):
    families = text_string_to_metric_families(run("status", url, "--prometheus").stdout)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_prometheus(queue, target_url):
    samples = metrics(target_url)
    assert samples["qmigrate_jobs", NAME, "ready"] == 3
    assert (samples["qmigrate_phase", "none"], samples["qmigrate_phase", "live"]) == (1, 0)
    assert samples["qmigrate_expired_leases", NAME] == 1


def test_limits_set_the_exit_code(queue, target, target_url):
    limits = {"ready": (2, 3), "age": (599, 6000), "expired": (0, 1), "failed": (0, 1)}
    for name, (low, high) in (limits | {"claim-ms": (0, 60_000)}).items():
        run("status", target_url, f"--max-{name}", high)
        report = run("status", target_url, f"--max-{name}", low, "--json", code=1).json
        assert len(report["breaches"]) == 1 and report["queues"] and not report["ok"]
    run("status", target_url, "--require-index")
    target.jobs.drop_indexes()
    assert "NO INDEX" in run("status", target_url, "--require-index", code=1).stdout


def test_the_lag_of_a_follower_that_has_stopped_keeps_growing(target, target_url):
    set_phase(target, "following")
    feed = {"level_at": datetime.now(UTC) - timedelta(seconds=90), "retained_bytes": 5000}
    target["_qmigrate"].update_one({"_id": "migration"}, {"$set": {"feed": feed}})
    assert "retains 5.0 kB of WAL" in run("status", target_url, "--max-lag", 60, code=1).stdout
    assert metrics(target_url)["qmigrate_lag_seconds",] >= 90


def test_without_a_plan_there_is_the_phase_and_no_limit_can_pass_unnoticed(target_url):
    assert run("status", target_url, "--json").json["queues"] == {}
    assert "no plan" in run("status", target_url, "--max-ready", 5, code=2).stderr
    Path("qmigrate.toml").write_text(PLAN)
    assert "has no queue" in run("status", target_url, "--queue", "other", code=2).stderr
    assert run("status", target_url, "--json").json["queues"][NAME]["depth"]["ready"] == 0


def test_watch_reports_until_interrupted(queue, target_url):
    process = start("status", target_url, "--watch", "--interval", 0.1, "--json")

    def ready():
        return json.loads(process.stdout.readline())["queues"][NAME]["depth"]["ready"]

    assert ready() == 3
    queue.claim("worker")
    wait_until(lambda: ready() == 2)
    process.send_signal(signal.SIGINT)
    finish(process, code=130)


def test_what_the_role_may_not_read_is_marked():
    Path("qmigrate.toml").write_text(PLAN)
    with Mongod("--auth") as server:
        server.admin({"createUser": "root", "pwd": "root", "roles": ["root"]})
        with MongoClient(server.url(), username="root", password="root") as client:
            finding = {"resource": {"db": "app", "collection": ""}, "actions": ["find"]}
            client.app.command("createRole", "finder", privileges=[finding], roles=[])
            for role in ("read", "finder"):
                client.app.command("createUser", role, pwd="secret", roles=[role])
            client.app.jobs.insert_one({"status": "done"})
        reader, finder = (f"mongodb://{u}:secret@{server.address}/app" for u in ("read", "finder"))
        assert run("status", reader, "--json").json["unreadable"] == ["write_conflicts"]
        assert run("status", finder, "--json").json["unreadable"] == ["write_conflicts", "storage"]
        assert run("status", finder).stdout.count("this role may not read it") == 2
        assert ("qmigrate_data_bytes", NAME) not in metrics(finder)
