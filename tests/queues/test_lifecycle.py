"""One job's way through the states, and the guard on each step."""

import uuid
from datetime import UTC, datetime, timedelta

import pytest

from qmigrate import LeaseLost
from qmigrate.errors import PlanError, QmigrateError, UsageError, WrongPhase
from support.queues import drain, expire_leases, fill, open_queue, set_phase, statuses

UNIQUE_WAITING = """
[collections.jobs.indexes.one_waiting]
keys = {lane = 1}
unique = true
where = '{"status": "queued", "lane": {"$gte": ""}}'
"""


def stored(db, key):
    return db.jobs.find_one({"_id": key})


def test_claim_and_complete_write_the_users_fields(target):
    queue = open_queue(target)
    key = queue.enqueue({"payload": {"$x": "$y"}})["_id"]
    target.jobs.update_one({}, {"$set": {"_exact": {"created_at": 5, "started_at": 7}}})

    job = queue.claim("$worker")
    assert (job.id, job.attempt, job.lost) == (key, 1, False)
    assert job.document == stored(target, key)
    assert job.document["_exact"] == {"created_at": 5}
    lease = job.document["_lease"]
    assert lease.pop("deadline") - job.document["started_at"] == timedelta(seconds=60)
    assert lease == {"v": 1, "queue": "jobs", "token": job.token, "worker": "$worker"}
    assert (job.document["status"], job.document["worker"]) == ("running", "$worker")
    assert queue.claim("other") is None

    queue.complete(job, {"payload": {"result": "$status"}})
    done = stored(target, key)
    assert (done["status"], done["payload"]) == ("done", {"result": "$status"})
    assert done["finished_at"] and "_lease" not in done


def test_a_stale_owner_can_do_nothing(target):
    queue = open_queue(target)
    fill(queue, 1)
    stale = queue.claim("same name")
    assert queue.reap() == 0
    expire_leases(target)
    assert queue.reap() == 1
    owner = queue.claim("same name")
    before = stored(target, owner.id)

    for step in (queue.complete, queue.heartbeat, queue.fail, queue.release, queue.cancel):
        with pytest.raises(LeaseLost):
            step(stale)
    with pytest.raises(LeaseLost):
        queue.complete_many([stale])
    assert stale.lost and stored(target, owner.id) == before
    queue.complete(owner)
    with pytest.raises(LeaseLost):
        queue.complete(owner)


def test_a_heartbeat_saves_a_job_from_the_reaper(target):
    queue = open_queue(target)
    fill(queue, 2)
    kept, dropped = queue.claim_many("w", 2)
    expire_leases(target)
    queue.heartbeat(kept)
    assert queue.reap() == 1
    assert "lease expired" in stored(target, dropped.id)["error"]
    with pytest.raises(LeaseLost, match="1 job"):
        queue.complete_many([kept, dropped])
    assert statuses(target) == {"done": 1, "queued": 1}


@pytest.mark.parametrize(
    ("attempts", "runs", "counted"),
    [
        ('{field = "attempts", limit = 3}', 3, 3),
        ('{field = "attempts", limit = "max_attempts"}', 2, 2),
        ('{field = "attempts", limit = 3, counts = "failures"}', 3, 3),
        ('{field = "attempts", limit = "max_attempts", counts = "retries"}', 3, 2),
    ],
)
def test_failures_and_expiries_use_up_the_attempts_but_a_release_does_not(
    target, attempts, runs, counted
):
    queue = open_queue(target, attempts=attempts, ready='{set = {status = "queued"}}')
    (key,) = fill(queue, 1, max_attempts=2)
    for ending in (
        lambda job: queue.fail(job, "no"),
        lambda _: (expire_leases(target), queue.reap()),
    ):
        seen = []
        while job := queue.claim("w"):
            queue.release(job)
            job = queue.claim("w")
            seen.append(job.attempt)
            ending(job)
        assert seen == list(range(1, runs + 1))
        assert (statuses(target), stored(target, key)["attempts"]) == ({"failed": 1}, counted)
        assert queue.retry(key) and not queue.retry(key)
        assert stored(target, key)["finished_at"] is None


def test_without_attempts_a_failure_is_final_and_an_expiry_is_not(target):
    queue = open_queue(target, attempts=None)
    (key,) = fill(queue, 1)
    for _ in range(5):
        assert queue.claim("w")
        expire_leases(target)
        assert queue.reap() == 1
    queue.fail(queue.claim("w"), ValueError("a\0\ud800" + "x" * 500))
    assert statuses(target) == {"failed": 1}
    assert stored(target, key)["error"] == ("ValueError: a\\0\\ud800" + "x" * 500)[:200]


def test_delay_and_back_off(target):
    backoff = "{seconds = 100, factor = 3, max_seconds = 500}"
    queue = open_queue(
        target, due='"run_at"', backoff=backoff, attempts='{field="attempts",limit=9}'
    )
    key = queue.enqueue({}, delay=timedelta(hours=1))["_id"]
    waits = []
    for delay in (None, None, None, 42):
        assert queue.claim("w") is None
        target.jobs.update_one({}, {"$set": {"run_at": datetime(2020, 1, 1, tzinfo=UTC)}})
        job = queue.claim("w")
        queue.fail(job, delay=delay)
        waits.append((stored(target, key)["run_at"] - job.document["started_at"]).total_seconds())
    assert waits == pytest.approx([100, 300, 500, 42], abs=10)


def test_cancel_and_giving_up(target):
    queue = open_queue(target, cancelled='{set = {status = "cancelled"}}')
    running, _, waiting = fill(queue, 3)
    held, hopeless = queue.claim_many("w", 2)
    assert not queue.cancel(running)
    assert queue.cancel(waiting) and queue.cancel(held)
    queue.fail(hopeless, "bad input", retry=False)
    assert statuses(target) == {"cancelled": 2, "failed": 1}
    assert queue.retry_failed({"error": "another"}) == 0
    assert queue.retry_failed() == 1


def test_deduplication_and_a_retry_whose_twin_waits(target):
    queue = open_queue(target, UNIQUE_WAITING)
    fill(queue, 1, lane="a")
    with pytest.raises(QmigrateError, match="the same lane"):
        queue.enqueue({"lane": "a"})
    assert queue.enqueue({"lane": "a"}, skip_duplicate=True) is None
    queue.enqueue_many([{"lane": "b"}, {"lane": "c"}])

    failing, _, _ = queue.claim_many("w", 3)
    queue.enqueue_many([{"lane": "a"}, {"lane": "b"}])
    queue.fail(failing, "no")
    expire_leases(target)
    assert queue.reap() == 2
    assert statuses(target) == {"failed": 2, "queued": 3}
    assert queue.retry_failed() == 0


def test_a_job_commits_or_rolls_back_with_the_applications_writes(target):
    queue = open_queue(target)
    fill(queue, 1)
    job = queue.claim("w")
    with target.client.start_session() as session:
        for end, expected in (
            (session.abort_transaction, {"running": 1}),
            (session.commit_transaction, {"done": 1, "queued": 1}),
        ):
            session.start_transaction()
            queue.enqueue({}, session=session)
            queue.complete(job, session=session)
            end()
            assert statuses(target) == expected


def test_a_job_that_the_application_changes_keeps_one_owner(target):
    queue = open_queue(target)
    fill(queue, 1)
    job = queue.claim("w")
    target.jobs.update_one({}, {"$set": {"status": "queued"}})
    assert queue.claim("other") is None
    with pytest.raises(LeaseLost):
        queue.complete(job)
    expire_leases(target)
    queue.reap()
    assert drain(queue) == [job.id]


def test_a_running_job_without_a_lease_is_reaped_only_by_a_time_out(target):
    queue = open_queue(target)
    now = datetime.now(UTC)
    (old,) = fill(queue, 1, status="running", started_at=now - timedelta(hours=1), seen=60)
    fill(queue, 1, status="running", started_at=now - timedelta(hours=1), seen=7200)
    fill(queue, 1, status="running", seen=0)
    assert queue.reap() == 0
    queue = open_queue(target, timeout='{field = "started_at", seconds = "seen"}')
    assert queue.reap() == 1
    assert drain(queue) == [old]


def test_a_null_lock_in_epoch_seconds_whose_finished_jobs_are_deleted(target):
    queue = open_queue(
        target,
        due='"score"',
        ready="""{where = '{"seen": null}', clear = ["seen"]}""",
        running="""{where = '{"seen": {"$gte": 0}}', now = ["seen"]}""",
        done="{delete = true}",
        failed=None,
    )
    queue.enqueue({"status": ""}, delay=3600)
    fill(queue, 1, status="")
    job = queue.claim("w")
    assert job.document["seen"] == pytest.approx(datetime.now(UTC).timestamp(), abs=60)
    assert queue.claim("w") is None
    queue.fail(job, delay=0)
    assert drain(queue) == [job.id]
    assert target.jobs.count_documents({}) == 1


def test_a_visibility_time_follows_the_lease(target):
    queue = open_queue(
        target,
        due='"run_at"',
        ready="{}",
        running='{deadline = ["run_at"]}',
        done="{delete = true}",
        failed=None,
    )
    (key,) = fill(queue, 1, status="")
    job = queue.claim("w")
    queue.heartbeat(job, lease_seconds=500)
    hidden = stored(target, key)
    assert hidden["run_at"] == hidden["_lease"]["deadline"] > job.document["run_at"]
    queue.release(job)
    assert drain(queue) == [key]


def test_deleting_a_finished_job_cascades_for_its_owner_alone(target):
    logs = """
    [collections.logs.references.job]
    fields = ["job_id"]
    to = "jobs"
    on_delete = "cascade"
    """
    queue = open_queue(target, logs, done="{delete = true}")
    (key,) = fill(queue, 1)
    queue.store.insert("logs", {"job_id": key})
    stale = queue.claim("w")
    queue.release(stale)
    with pytest.raises(LeaseLost):
        queue.complete(stale)
    assert target.logs.count_documents({}) == 1
    assert drain(queue) == [key]
    assert target.logs.count_documents({}) == target.jobs.count_documents({}) == 0


def test_a_worker_id_must_fit_its_column(target):
    queue = open_queue(target, running='{set = {status = "running"}, worker = ["owner"]}')
    fill(queue, 2)
    with pytest.raises(UsageError, match=r"jobs\.owner\. Give a UUID"):
        queue.claim("worker-1")
    assert statuses(target) == {"queued": 2}
    worker = uuid.uuid4()
    assert queue.claim(str(worker)).document["owner"] == worker
    assert queue.work(lambda job: None, until_empty=True).completed == 1


def test_only_held_jobs_can_be_written_while_sql_owns_the_queue(target):
    queue = open_queue(target)
    fill(queue, 2)
    job = queue.claim("w")
    set_phase(target, "returning")
    for call in (
        lambda: queue.claim("w"),
        lambda: queue.enqueue({}),
        queue.reap,
        queue.retry_failed,
    ):
        with pytest.raises(WrongPhase, match="qmigrate rollback"):
            call()
    queue.complete(job)
    assert statuses(target) == {"done": 1, "queued": 1}


def test_bad_arguments(target):
    queue = open_queue(target)
    fill(queue, 1)
    job = queue.claim("w")
    for call, message in [
        (lambda: queue.store.queue("job"), "Did you mean"),
        (lambda: queue.claim(None), "worker's id"),
        (lambda: queue.claim("w" * 61), "at most 60"),
        (lambda: queue.claim("w", route="a"), "queues.jobs.route"),
        (lambda: queue.claim("w", lease_seconds=float("nan")), "The lease"),
        (lambda: queue.claim_many("w", -1), "whole number"),
        (lambda: queue.claim_group("w"), "no `group`"),
        (lambda: queue.enqueue({}, delay=5), "queues.jobs.due"),
        (lambda: queue.enqueue_many({"lane": "a"}), "a list of them"),
        (lambda: queue.complete(job.id), "Give a Job"),
        (lambda: queue.complete(job, {"status": "queued"}), "cannot set 'status'"),
        (lambda: queue.work(lambda: None), "one argument"),
        (lambda: queue.work(lambda job: (yield)), "generator"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()
    assert statuses(target) == {"running": 1}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"order": '["create_at"]'}, "created_at"),
        ({"done": '{now = ["finished_at"]}'}, "would stay ready"),
        ({"done": '{set = {status = "queued"}}'}, "done: ready accepts the job again"),
        (
            {"ready": """{set = {status = "queued"}, where = '{"status": {"$ne": "running"}}'}"""},
            "done: ready accepts the job again",
        ),
        ({"ready": """{where = '{"status": "queued"}'}"""}, "not be ready again"),
        ({"ready": '{set = {status = "queued"}, clear = ["priority"]}'}, "required"),
    ],
)
def test_a_description_that_would_strand_or_repeat_jobs_is_refused(target, settings, message):
    with pytest.raises(PlanError, match=message):
        open_queue(target, **settings)


def test_a_recurring_job_may_end_ready_with_a_later_due_time(target):
    later = """'{"$add": ["$$NOW", 3600000]}'"""
    queue = open_queue(
        target, due='"run_at"', done=f'{{set = {{status = "queued"}}, compute.run_at = {later}}}'
    )
    keys = fill(queue, 1)
    assert drain(queue) == keys
    assert statuses(target) == {"queued": 1}
