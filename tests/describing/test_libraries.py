"""Real libraries fill their own schemas. Their worker drains one copy, and qmigrate's another."""

import json
from dataclasses import dataclass
from urllib.parse import urlsplit

import pytest

import qmigrate
from qmigrate.plan.file import load_plan
from qmigrate.plan.queue_check import queue_problems
from qmigrate.translate.infer import PlanOptions, infer_plan
from support.catalogs import catalog_of
from support.commands import run
from support.databases import postgres_database
from support.descriptions import move
from support.libraries import DRIVERS, drive


@dataclass(frozen=True)
class Library:
    queue: str
    payload: str
    duplicate: dict  # of the job that the driver calls "unique"
    fresh: dict  # what makes it no duplicate
    routes: tuple = (None,)  # in the order in which the library's workers drain them


BOSS = Library(
    "pgboss_job",
    "data",
    {"name": "short"},
    {"singleton_key": "another"},
    tuple({"name": name} for name in ("plain", "short", "single", "stately", "paused")),
)
LIBRARIES = {
    "procrastinate": Library(
        "procrastinate_jobs",
        "args",
        {"queue_name": "default", "task_name": "record", "queueing_lock": "once"},
        {"queueing_lock": "another"},
    ),
    "pgqueuer": Library(
        "pgqueuer",
        "payload",
        {"entrypoint": "mail", "priority": 0, "dedupe_key": "once"},
        {"dedupe_key": "another"},
    ),
    "pg-boss-10": BOSS,
    "pg-boss-12": BOSS,
    "graphile-worker": Library(
        "graphile_worker__private_jobs", "payload", {"task_id": 1, "key": "once"}, {"key": "other"}
    ),
}


@pytest.fixture(scope="module", params=DRIVERS)
def filled(request, postgres_server):
    """A library's name, and CREATE DATABASE's options for a copy of what it has filled."""
    with postgres_database(postgres_server) as database:
        drive(request.param, "fill", database.url)
        if request.param == "pgqueuer":
            # Or its running job would go stale, on a slow machine, between the two drains.
            database.execute("UPDATE pgqueuer SET heartbeat = now() + interval '1 hour'")
        database.connection.close()
        yield request.param, f"TEMPLATE {urlsplit(database.url).path[1:]}"


def drained(queue, library, route):
    """The labels of the jobs that one worker runs."""
    ran = []

    def handler(job):
        payload = job.document[library.payload]
        ran.append(
            label := (json.loads(payload) if isinstance(payload, bytes) else payload)["label"]
        )
        if label.startswith("doomed"):
            raise RuntimeError(label)

    queue.work(handler, route=route, until_empty=True)
    return ran


def test_the_same_jobs_run_in_the_same_order(filled, new_source, target, target_url):
    name, template = filled
    library, theirs, ours = LIBRARIES[name], new_source(template), new_source(template)

    run("copy", ours.url, target_url)
    assert run("compare", ours.url, target_url, "--json").json["ok"]
    assert move(ours.url, target_url).json["open_findings"] == []
    store = qmigrate.connect(target)
    queue = store.queue(library.queue)
    assert list(store.plan.queues) == [library.queue]

    assert drive(name, "duplicate", theirs.url) == "refused"
    with pytest.raises(qmigrate.Duplicate):
        queue.enqueue(library.duplicate)

    expected = drive(name, "drain", theirs.url)
    assert len(expected) > 40 and not [label for label in expected if label.startswith("never")]
    assert [
        label for route in library.routes for label in drained(queue, library, route)
    ] == expected

    queue.enqueue(library.duplicate | library.fresh)
    depth = run("status", target_url, "--require-index", "--json").json["queues"][library.queue][
        "depth"
    ]
    assert depth["waiting"] and depth["running"] and depth["failed"] and not depth["other"]


def test_the_preset_follows_camel_case(filled, new_source):
    plan = infer_plan(catalog_of(new_source(filled[1]).url), PlanOptions(naming="camel"))
    assert len(plan.queues) == 1 and not queue_problems(plan)


def test_a_users_own_trigger_stays_open_and_another_release_is_named(filled, new_source):
    source = new_source(filled[1])
    plan = infer_plan(catalog_of(source.url))
    jobs = plan.collections[LIBRARIES[filled[0]].queue]
    table = ".".join(filter(None, (jobs.schema, jobs.table)))
    source.execute(f"""
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN DELETE FROM elsewhere; RETURN NULL; END';
        CREATE TRIGGER audit AFTER DELETE ON {table} EXECUTE FUNCTION audit();
    """)
    report = run("plan", source.url, "--out", "known.toml", "--json").json
    assert f"trigger:{table}.audit" in report["open_findings"]
    assert all("audit" in name for name in report["open_findings"])

    source.execute(f"ALTER TABLE {table} ADD COLUMN from_a_later_release int")
    report = run("plan", source.url, "--out", "unknown.toml", "--json").json
    assert f"library:{table}" in report["open_findings"]


def test_the_suggested_retention_can_be_given_as_printed(filled, new_source):
    source = new_source(filled[1])
    findings = run("plan", source.url, "--json").json["findings"]
    suggested = [f["detail"].split()[-1] for f in findings if f["name"].startswith("retention:")]
    assert suggested or any(f["name"].endswith(".retention") for f in findings)
    run("plan", source.url, "--out", "kept.toml", *(f"--ttl={ttl}" for ttl in suggested))
    collections = load_plan("kept.toml").collections.values()
    assert sum(len(collection.ttl) for collection in collections) == len(suggested)


def test_an_installation_with_a_prefix_and_a_schema_of_its_own(source, monkeypatch):
    monkeypatch.setenv("PGQUEUER_PREFIX", "billing_")
    monkeypatch.setenv("PGQUEUER_SCHEMA", "queues")
    drive("pgqueuer", "fill", source.url)
    assert run("plan", source.url, "--json").json["open_findings"] == []
    assert load_plan("qmigrate.toml").queues["queues_billing_pgqueuer"].timeout.field == "heartbeat"
