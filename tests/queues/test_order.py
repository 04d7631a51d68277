"""Claim order is SQL's, and is found through an index."""

import random
from datetime import UTC, datetime, timedelta

import pytest

from qmigrate.runtime.queue.query_plans import unindexed_claims
from qmigrate.runtime.queue.spread import WIDEST, Spread
from support.queues import drain, fill, open_queue

RANKS = 'ranks = ["low", "high", "urgent"]'
BY_RANK = "array_position('{low,high,urgent}', lane)"
START = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize(
    ("sql", "order"),
    [
        ("created_at", '["created_at"]'),
        ("created_at DESC", '[{field = "created_at", descending = true}]'),
        ("person, created_at", '["person", "created_at"]'),
        ("person NULLS FIRST", '[{field = "person", nulls = "first"}]'),
        ("person DESC, score", '[{field = "person", descending = true}, "score"]'),
        ("score DESC NULLS LAST", '[{field = "score", descending = true, nulls = "last"}]'),
        (f"{BY_RANK} DESC, person", f'[{{field = "lane", descending = true, {RANKS}}}, "person"]'),
        (f"priority, {BY_RANK}", f'["priority", {{field = "lane", {RANKS}}}]'),
    ],
)
def test_one_worker_gets_the_order_that_postgresql_gives(source, target, sql, order):
    chance = random.Random(sql)
    jobs = [
        {
            "_id": key,
            "priority": chance.randrange(2),
            "created_at": START + timedelta(microseconds=chance.choice([0, 1, 999, 1000, 1500])),
            "person": chance.choice([None, 1, 2]),
            "score": chance.choice([None, float("nan"), float("inf"), -1.5, 2.0]),
            "lane": chance.choice([None, "low", "high", "urgent"]),
        }
        for key in chance.sample(range(1000), 40)
    ]
    source.execute(
        "CREATE TABLE jobs (id int, priority int, created_at timestamptz, person int, "
        "score float8, lane text)"
    )
    for job in jobs:
        source.execute("INSERT INTO jobs VALUES (%s, %s, %s, %s, %s, %s)", list(job.values()))
    expected = [key for (key,) in source.rows(f"SELECT id FROM jobs ORDER BY {sql}, id")]

    queue = open_queue(target, order=order)
    queue.enqueue_many(jobs)
    batches = [*queue.claim_many("w", 7), *queue.claim_many("w", 100)]
    assert [job.id for job in batches] == expected
    for job in batches:
        queue.release(job)
    assert drain(queue) == expected
    assert unindexed_claims(target, queue.store.plan, "jobs") == []


def test_routes_choose_jobs_and_have_indexes(target):
    queue = open_queue(target, route='["lane", "person"]')
    a, b, c, d = (
        queue.enqueue({"lane": lane, "person": person})["_id"]
        for lane, person in [("a", 1), ("b", 1), ("c", 2), ("$a", 2)]
    )
    assert drain(queue, route=[]) == []
    assert drain(queue, route={"lane": ["a", "c"], "person": 2}) == [c]
    assert drain(queue, route="$a") == [d]
    assert drain(queue, route=["b", "a"]) == [a, b]
    assert unindexed_claims(target, queue.store.plan, "jobs") == []
    target.jobs.drop_indexes()
    assert len(unindexed_claims(target, queue.store.plan, "jobs")) == 3


@pytest.mark.parametrize("null_is_due", ["true", "false"])
def test_a_null_due_time(target, null_is_due):
    queue = open_queue(target, due=f'{{field = "finished_at", null_is_due = {null_is_due}}}')
    null = fill(queue, 1, finished_at=None)
    past = fill(queue, 1, finished_at=START)
    fill(queue, 1, finished_at=datetime.max.replace(tzinfo=UTC))
    assert drain(queue) == (null + past if null_is_due == "true" else past)


@pytest.mark.parametrize(
    "order", ['["run_at"]', '["priority", "run_at"]', '[{field = "priority", descending = true}]']
)
def test_a_claim_does_not_read_future_or_finished_jobs(target, order):
    queue = open_queue(target, order=order, due='"run_at"')
    queue.enqueue_many(({"priority": n % 3} for n in range(1500)), delay=3600)
    fill(queue, 1500, status="done")
    target.command("profile", 2)
    assert queue.claim("w") is None and queue.claim_many("w", 5) == []
    keys = fill(queue, 3)
    assert [job.id for job in (queue.claim("w"), *queue.claim_many("w", 5))] == keys
    assert queue.reap() == 0
    target.command("profile", 0)
    reads = list(target.system.profile.find({"ns": f"{target.name}.jobs", "op": {"$ne": "insert"}}))
    assert len(reads) >= 6
    assert max(read.get("keysExamined", 0) + read.get("docsExamined", 0) for read in reads) < 50


def test_a_paused_route_waits(target):
    paused = """{field = "lane", collection = "lanes", where = '{"paused": true}'}"""
    target.lanes.insert_many([{"_id": "a", "paused": True}, {"_id": "b", "paused": False}])
    queue = open_queue(target, "[collections.lanes]", paused=paused)
    fill(queue, 1, lane="a")
    others = fill(queue, 1, lane="b")
    assert drain(queue) == others


def test_a_spread_is_bounded_never_starves_the_head_and_narrows_again():
    spread = Spread()
    assert {spread.next_batch() for _ in range(100)} == {0}
    for _ in range(20):
        spread.record(tried=50, won=0)
    positions = [spread.next_batch() for _ in range(2000)]
    assert WIDEST / 2 < max(positions) < WIDEST
    assert all(0 in positions[at : at + WIDEST] for at in range(len(positions) - WIDEST))
    for _ in range(100):
        spread.record(tried=50, won=50)
    assert {spread.next_batch() for _ in range(100)} == {0}
