"""A real cluster of two shards, behind mongos."""

import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from random import Random

import pytest
from pymongo import MongoClient

import qmigrate
from qmigrate.errors import PlanError
from qmigrate.plan.file import parse_plan
from qmigrate.plan.shipped import migrations_directory
from qmigrate.runtime.client import CODEC
from qmigrate.runtime.queue.query_plans import unindexed_claims
from qmigrate.sandbox.cluster import Cluster
from support.commands import finish, run, wait_until
from support.ledger import SCHEMA, Ledger
from support.moves import following
from support.queues import drain, fill, plan_text, statuses, working

SHARD_KEY = 'shard_key = { _id = "hashed" }'
PLAN = Path("qmigrate.toml")


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as servers:
        yield servers


@pytest.fixture
def db(cluster):
    with MongoClient(cluster.url()) as client:
        yield client.get_database(f"test_{uuid.uuid4().hex[:12]}", codec_options=CODEC)


@pytest.fixture
def url(cluster, db):
    return cluster.url(db.name)


@pytest.fixture
def on_shards(cluster, db):
    """How many documents of a collection each shard holds, asked of the shards themselves."""

    def count(name):
        command = {"count": name}
        counts = []
        for shard in cluster.shards:
            with MongoClient(shard.url(), directConnection=True) as client:
                counts.append(client[db.name].command(command)["n"])
        return counts

    return count


def sharded(text, key=SHARD_KEY):
    return text.replace("[collections.jobs]\n", f"[collections.jobs]\n{key}\n")


def sharded_queue(db, **settings):
    plan = parse_plan(sharded(plan_text(**settings)))
    qmigrate.bootstrap(db, plan)
    return qmigrate.connect(db, plan).queue("jobs")


def take_suggestions():
    PLAN.write_text(PLAN.read_text().replace(f"# {SHARD_KEY}", SHARD_KEY))


def shard_keys(db):
    listed = db.client.config.collections.find({"_id": {"$regex": f"^{db.name}\\."}})
    return {each["_id"].partition(".")[2]: each["key"] for each in listed}


def test_the_demo_moves_onto_both_shards_and_back(source, db, url, on_shards):
    example = migrations_directory() / "guardian-bots"
    source.execute((example / "schema.sql").read_text())
    source.execute("SET demo.runs = 2000;" + (example / "rows.sql").read_text())
    source.execute("CREATE TABLE log AS SELECT n % 7 AS n FROM generate_series(1, 100) AS n")
    urls = source.url, url
    found = run("plan", source.url, "--owner", "runs.owner_id=bots.user_id", "--json").json
    assert list(found["suggested_shard_keys"]) == ["alerts", "log", "runs"]
    assert not any(each.shard_key for each in parse_plan(PLAN.read_text()).collections.values())
    take_suggestions()

    run("copy", *urls)

    assert shard_keys(db) == {name: {"_id": "hashed"} for name in ("alerts", "log", "runs")}
    assert sum(on_shards("runs")) == 2000 and min(on_shards("runs")) > 800
    assert min(on_shards("log")) > 0
    source.execute("DELETE FROM runs WHERE id <= 40; UPDATE runs SET cost = 1 WHERE id <= 80")
    assert run("compare", *urls, "--json", code=1).json["extra"] == 40
    assert run("copy", *urls, "--json").json["removed"] == 40
    run("compare", *urls, "--deep")
    run("cutover", *urls)
    run("bootstrap", url, "--check")
    run("verify", url, "--data")
    health = run("status", url, "--json").json["queues"]["runs"]
    assert health["depth"]["ready"] == 100 and health["claim_uses_index"]
    steps = run("explain", url, "--json").json["delete"]["users"]
    assert all(step["indexes"] for step in steps if "runs" in step["command"].values())

    store = qmigrate.connect(db)
    job = store.queue("runs").claim("worker")
    assert job.id == 1901
    store.queue("runs").complete(job)
    theirs, before = db.runs.count_documents({"owner_id": 2}), on_shards("runs")
    assert store.delete("users", 2)["runs"] == theirs
    assert all(now < then for now, then in zip(on_shards("runs"), before, strict=True))
    store.update("bots", 2, {"user_id": 5})
    run("verify", url, "--data")

    run("rollback", *urls, "--write-back")
    assert source.value("SELECT count(*) FROM runs") == 1960 - theirs
    run("compare", *urls)


def test_each_job_runs_once_through_following_cutover_and_rollback(source, db, url, on_shards):
    source.execute(SCHEMA.replace(" UNIQUE", ""))
    run("plan", source.url)
    take_suggestions()
    with Ledger(source.url, db) as ledger:
        with following(source.url, db, url) as follower:
            ledger.start_on_mongodb()
            ledger.wait_for_work_in("sql")
            run("cutover", source.url, url)
            finish(follower)
        ledger.wait_for_work_in("mongodb")
        run("rollback", source.url, url, "--write-back")
        ledger.wait_for_work_in("sql")
        ledger.check()
    assert min(on_shards("jobs")) > 0


@pytest.mark.parametrize("order", ['["created_at"]', '["person", "created_at"]'])
def test_claims_keep_one_order_across_shards(db, on_shards, order):
    chance, start = Random(order), datetime(2026, 1, 1, tzinfo=UTC)
    jobs = [
        {
            "_id": key,
            "created_at": start + timedelta(microseconds=chance.choice([0, 1, 999, 1000, 1500])),
            "person": chance.choice([None, 1, 2]) if "person" in order else 0,
        }
        for key in chance.sample(range(1000), 30)
    ]
    queue = sharded_queue(db, order=order)
    queue.enqueue_many(jobs)
    jobs.sort(key=lambda job: (job["person"] is None, job["person"], job["created_at"], job["_id"]))

    batch = queue.claim_many("w", 9)

    assert [job.id for job in batch] + drain(queue) == [job["_id"] for job in jobs]
    assert min(on_shards("jobs")) > 0
    with pytest.raises(qmigrate.Duplicate):
        queue.enqueue(jobs[0] | {"person": 9})


def test_racing_claimants_get_each_job_once_and_in_order(db):
    queue = sharded_queue(db)
    keys = fill(queue, 60)
    with ThreadPoolExecutor(4) as pool:
        won = list(
            pool.map(
                lambda _: drain(qmigrate.connect(db, queue.store.plan).queue("jobs")), range(4)
            )
        )
    assert sorted(key for own in won for key in own) == keys
    assert all(own == sorted(own) for own in won)


def test_a_job_has_one_owner_while_its_chunk_moves(db):
    queue, runs, stop = sharded_queue(db), Counter(), threading.Event()
    keys, config = [], db.client.config
    where = {"uuid": config.collections.find_one(f"{db.name}.jobs")["uuid"]}
    chunks = list(config.chunks.find(where))

    def produce():
        while not stop.wait(0.02):
            keys.extend(fill(queue, 20))

    def handle(job):
        runs[job.id, job.attempt] += 1

    rival = qmigrate.connect(db, queue.store.plan).queue("jobs")
    options = {"concurrency": 4, "lease_seconds": 3}
    with (
        working(queue, handle, **options),
        working(rival, handle, **options),
        ThreadPoolExecutor() as pool,
    ):
        producer = pool.submit(produce)
        try:
            wait_until(lambda: len(runs) > 100)
            for chunk, other in zip(chunks, reversed(chunks), strict=True):
                move = {
                    "min": {"_id": chunk["min"]["_id"]},
                    "max": chunk["max"],
                    "toShard": other["shard"],
                }
                db.client.admin.command("moveRange", f"{db.name}.jobs", **move)
        finally:
            stop.set()
        producer.result()
        wait_until(lambda: statuses(db) == {"done": len(keys)})

    assert {key for key, _ in runs} == set(keys) and set(runs.values()) == {1}
    assert db.jobs.distinct("completions") == [1]


def test_a_token_is_consumed_once_though_its_shard_is_unknown(db):
    store = sharded_queue(db).store
    store.insert_many("jobs", [{"status": "x", "lane": str(n)} for n in range(5)])
    with ThreadPoolExecutor(4) as pool:
        tries = [str(n) for n in range(5) for _ in range(4)]
        got = pool.map(lambda t: store.consume("jobs", {"lane": t}, mark="finished_at"), tries)
        assert sorted(each["lane"] for each in got if each) == list("01234")


def test_bootstrap_shards_once_and_check_shows_drift(db, url):
    PLAN.write_text(plan_text())
    assert run("status", url, "--json").json["queues"]["jobs"]["depth"]["ready"] == 0
    run("explain", url)
    run("bootstrap", url)
    db.jobs.insert_one(
        {"_id": 1, "status": "x"}
        | dict.fromkeys(("priority", "attempts", "completions"), 0)
        | dict.fromkeys(("created_at", "run_at"), datetime.now(UTC))
    )
    assert shard_keys(db) == {}

    PLAN.write_text(sharded(plan_text()))
    assert "shard key" in run("bootstrap", url, "--check", code=1).stdout
    assert shard_keys(db) == {}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: qmigrate.bootstrap(db), range(3)))
    assert shard_keys(db) == {"jobs": {"_id": "hashed"}}
    assert run("bootstrap", url, "--json").json["changes"] == []

    PLAN.write_text(plan_text())
    run("bootstrap", url)
    assert "not in this plan" in run("verify", url, code=1).output


def test_a_collection_that_is_sharded_otherwise_is_refused(source, db, url):
    source.execute(SCHEMA + "; INSERT INTO jobs (ticket) VALUES (1)")
    db.client.admin.command("shardCollection", f"{db.name}.jobs", key={"ticket": 1})
    assert 'sharded by {"ticket": 1}' in run("copy", source.url, url, code=1).stderr
    assert db.jobs.count_documents({}) == db["_qmigrate"].count_documents({}) == 0


def test_a_unique_rule_is_kept_until_the_plan_gives_it_up(source, db, url, on_shards):
    source.execute(SCHEMA + "; INSERT INTO jobs (ticket) SELECT generate_series(1, 50)")
    assert run("plan", source.url, "--json").json["suggested_shard_keys"] == {}
    PLAN.write_text(sharded(PLAN.read_text()))
    assert run("plan", source.url, "--json").json["open_findings"] == [
        "shard-key:jobs.jobs_ticket_key"
    ]
    assert "cannot keep (ticket) unique" in run("copy", source.url, url, code=1).stderr
    assert db.jobs.count_documents({}) == 0
    run("bootstrap", url, code=1)
    assert db.jobs.index_information()["jobs_ticket_key"]["unique"] and shard_keys(db) == {}

    PLAN.write_text(PLAN.read_text().replace("unique = true", "unique = false"))
    assert "left alone" in run("copy", source.url, url, code=1).stderr
    db.jobs.drop_index("jobs_ticket_key")
    run("copy", source.url, url)
    assert min(on_shards("jobs")) > 0
    refusal = run("cutover", source.url, url, "--json", code=3).json
    assert refusal["open_findings"] == ["unique:jobs.jobs_ticket_key"]


def test_a_queue_with_groups_stays_whole_and_keeps_them(db, url):
    grouped = plan_text(group='{fields = ["person"]}')
    PLAN.write_text(sharded(grouped))
    assert "each group of jobs one owner" in run("bootstrap", url, code=1).stderr
    assert shard_keys(db) == {}
    queue = qmigrate.connect(db, parse_plan(grouped)).queue("jobs")
    fill(queue, 2, person=1)
    assert queue.claim("a") and not queue.claim("b")


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("{_id = 1}", "rising keys fill one shard"),
        ('{person = "hashed"}', "unique only per shard"),
        ('{_id = "hashed", status = 1}', "unique only per shard"),
        ('{persn = "hashed"}', 'Did you mean "person"'),
    ],
)
def test_any_other_key_is_refused_with_its_reason(key, reason):
    with pytest.raises(PlanError, match=f"collections.jobs.shard_key: .*{reason}"):
        parse_plan(sharded(plan_text(), f"shard_key = {key}"))


def test_the_same_plan_serves_a_server_without_shards(target, target_url):
    PLAN.write_text(sharded(plan_text(), 'shard_key.id = "hashed"'))
    assert "not a sharded cluster" in run("bootstrap", target_url, "--json").stdout
    run("verify", target_url)
    queue = qmigrate.connect(target).queue("jobs")
    assert fill(queue, 3) == drain(queue)


def test_a_claim_index_must_stand_on_every_shard(cluster, db):
    plan = sharded_queue(db, route='["lane"]').store.plan
    assert unindexed_claims(db, plan, "jobs") == []
    with MongoClient(cluster.shards[1].url(), directConnection=True) as shard:
        shard[db.name].jobs.drop_indexes()
    assert len(unindexed_claims(db, plan, "jobs")) == 2


def test_plan_points_out_only_large_tables(source, monkeypatch):
    monkeypatch.setattr("qmigrate.transfer.planning._LARGE_BYTES", 100_000)
    source.execute("CREATE TABLE few (n int); CREATE TABLE many AS SELECT generate_series(1, 9999)")
    shown = run("plan", source.url, "--no-rows").stdout
    assert f"[collections.many], {SHARD_KEY}" in shown and "collections.few" not in shown
