"""One owner for each key."""

import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from qmigrate.runtime.queue.handover import Handover
from support.queues import drain, expire_leases, fill, open_queue, statuses

BY_PERSON = '{fields = ["person"]}'


def people(queue, *persons):
    return [job["_id"] for job in queue.enqueue_many({"person": person} for person in persons)]


def ids(jobs):
    return [job.id for job in jobs]


def test_others_skip_to_the_next_key(target):
    queue = open_queue(target, group=BY_PERSON)
    a1, a2, b1, b2, *loose = people(queue, 1, 1, 2, 2, None, None)
    first = queue.claim("w1")
    assert first.id == a1
    assert ids(queue.claim_many("w2", 10)) == [b1, *loose]
    assert queue.claim("w3") is None
    queue.complete(first)
    assert queue.claim("w3").id == a2
    expire_leases(target)
    queue.reap()
    assert drain(queue) == [a2, b1, b2, *loose]


def test_all_of_a_keys_jobs_at_once(target):
    queue = open_queue(target, group=BY_PERSON)
    a1, b1, a2, a3 = people(queue, 1, 2, 1, 1)
    first, *rest = queue.claim_group("w1")
    assert ids([first, *rest]) == [a1, a2, a3]
    queue.complete(first)
    later = people(queue, 1)
    assert ids(queue.claim_group("w2")) == [b1]
    assert queue.claim_group("w3") == [] and queue.claim("w3") is None
    queue.complete_many(rest)
    assert ids(queue.claim_group("w3")) == later


@pytest.mark.parametrize("strict", [True, False])
def test_a_head_that_is_not_due_blocks_a_strict_group(target, strict):
    group = f'{{fields = ["person"], strict = {str(strict).lower()}}}'
    queue = open_queue(target, group=group, due='"run_at"')
    (before,) = people(queue, 1)
    queue.enqueue({"person": 1}, delay=3600)
    behind, other = people(queue, 1, 2)
    claimed = queue.claim_group("w")
    assert ids(claimed) == ([before] if strict else [before, behind])
    for job in claimed:
        queue.release(job)
    assert drain(queue) == ([before, other] if strict else [before, behind, other])


def test_several_owners_a_null_key_and_a_condition(target):
    group = """{fields = ["person", "lane"], limit = 2, null_is_key = true,
        when = '{"$eq": ["$priority", 0]}'}""".replace("\n", "")
    queue = open_queue(target, group=group)
    grouped = fill(queue, 4, person=1)
    free = fill(queue, 3, person=1, priority=1)
    jobs = queue.claim_many("w", 10)
    assert ids(jobs) == grouped[:2] + free
    queue.complete(jobs[0])
    assert ids(queue.claim_many("w", 10)) == [grouped[2]]


def test_a_job_left_running_by_sql_holds_its_group_until_it_is_handed_over(target):
    queue = open_queue(target, group=BY_PERSON)
    running = fill(queue, 1, person=1, status="running", attempts=1)
    waiting = people(queue, 1)
    handover = Handover(target, queue.store.plan, "jobs")
    assert (handover.count_running(), handover.running_keys()) == (1, running)
    assert queue.claim("w") is None
    assert handover.stamp_leases() == 1
    assert queue.claim("w") is None
    fill(queue, 1, person=2, status="running", attempts=1)
    assert handover.requeue().matched == 1
    assert target.jobs.distinct("attempts", {"status": "queued"}) == [0]
    expire_leases(target)
    assert handover.reap() == 1
    assert drain(queue)[:2] == running + waiting


@pytest.mark.parametrize("how", ["claim", "claim_many", "claim_group"])
def test_racing_workers_run_each_key_alone_and_in_order(target, how):
    queue = open_queue(target, group='{fields = ["person"], strict = true}')
    keys = people(queue, *(n % 4 for n in range(60)))
    busy, ran = {person: threading.Lock() for person in range(4)}, defaultdict(list)
    claim = {
        "claim": lambda name: list(filter(None, [queue.claim(name)])),
        "claim_many": lambda name: queue.claim_many(name, 2),
        "claim_group": lambda name: queue.claim_group(name, 3),
    }[how]

    def work(name):
        while "queued" in statuses(target):
            jobs = claim(name)
            for person in {job.document["person"] for job in jobs}:
                assert busy[person].acquire(blocking=False), "two owners"
            for job in jobs:
                person = job.document["person"]
                retry = job.id % 7 == 0 and job.attempt == 1 and how != "claim_group"
                if not retry:
                    ran[person].append(job.id)
                if job is [each for each in jobs if each.document["person"] == person][-1]:
                    busy[person].release()
                (queue.fail if retry else queue.complete)(job)

    with ThreadPoolExecutor(5) as pool:
        list(pool.map(work, "abcde"))
    assert ran == {person: keys[person::4] for person in range(4)}
