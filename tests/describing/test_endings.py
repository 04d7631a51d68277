"""A job that has ended stays ended, and no row is deleted by a doubtful guess."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import qmigrate
from qmigrate.plan.queue import State, Timeout
from support.catalogs import catalog_of
from support.commands import run
from support.descriptions import JOBS, described, move

CLAIM = """
    UPDATE jobs SET status = 'running', locked_at = now() {counting}
    WHERE id = (SELECT id FROM jobs WHERE {ready} ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED);
"""
MESSAGES = """
    CREATE TABLE messages (id serial PRIMARY KEY, body text, delivered_at timestamp(0));
    INSERT INTO messages (body) VALUES ('one')
"""
DELIVERY = """
    SELECT * FROM messages WHERE delivered_at IS NULL OR delivered_at < now() - interval '1 hour'
    ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED;
    UPDATE messages SET delivered_at = ? WHERE id = ?;
"""


def moved(source, target_url, claim):
    Path("claim.sql").write_text(claim)
    run("plan", source.url, "--claim-sql", "claim.sql")
    move(source.url, target_url)


@pytest.mark.parametrize("counting", ["", ", attempts = attempts + 1"])
@pytest.mark.parametrize(
    "later", ["", "UPDATE jobs SET status = 'failed', last_error = $2 WHERE id = $1"]
)
@pytest.mark.parametrize(
    "ready",
    [
        "status IN ('pending', 'failed') AND attempts < 3",
        "status NOT IN ('running', 'done') AND attempts < max_attempts",
        "status = 'pending' OR (status = 'failed' AND attempts < 3)",
    ],
)
def test_a_claim_that_takes_failed_jobs_again(source, target, target_url, ready, counting, later):
    source.execute(f"{JOBS} INSERT INTO jobs (tenant) VALUES (1), (2), (3)")
    moved(source, target_url, CLAIM.format(ready=ready, counting=counting) + later)
    jobs = qmigrate.connect(target).queue("jobs")

    assert jobs.cancel(1)
    jobs.fail(jobs.claim("worker"), "for good", retry=False)
    for attempt in (1, 2, 3):
        job = jobs.claim("worker")
        assert (job.id, job.attempt) == (3, attempt)
        jobs.fail(job, "again")
        assert target.jobs.find_one(3)["status"] == "failed"

    assert jobs.claim("worker") is None
    assert jobs.retry_failed() == 3
    assert len(jobs.claim_many("worker", 5)) == 3


def test_with_no_limit_on_attempts_no_failure_is_final(source, target, target_url):
    source.execute(f"{JOBS} INSERT INTO jobs (tenant) VALUES (1)")
    moved(source, target_url, CLAIM.format(ready="status IN ('pending', 'failed')", counting=""))
    jobs = qmigrate.connect(target).queue("jobs")
    with pytest.raises(qmigrate.QmigrateError, match="failed"):
        jobs.cancel(1)
    for _ in range(5):
        jobs.fail(jobs.claim("worker"), "again")


def test_a_time_that_is_claimed_again_when_old_is_a_lock(source):
    source.execute(MESSAGES)
    claim = f"{DELIVERY} DELETE FROM messages WHERE id = ?"
    queue = described(catalog_of(source.url), claim)["messages"]
    assert (queue.ready.filter, queue.done) == ({"delivered_at": None}, State(delete=True))
    assert queue.timeout == Timeout(field="delivered_at", seconds=3600)


def test_a_doubtful_delete_stops_the_cutover(source, target_url):
    source.execute(f"""
        {MESSAGES};
        CREATE TABLE jobs (id int PRIMARY KEY, run_at timestamptz, locked_at timestamptz);
        CREATE TABLE cron_jobs (LIKE jobs INCLUDING ALL, cron text)
    """)
    Path("claim.sql").write_text(DELIVERY)
    found = run("plan", source.url, "--claim-sql", "claim.sql", "--json").json
    assert sorted(found["open_findings"]) == ["queue-delete:cron_jobs", "queue-delete:messages"]
    run("copy", source.url, target_url)
    assert "queue-delete:messages" in run("cutover", source.url, target_url, code=3).stderr


@pytest.mark.parametrize(
    ("ready", "failing"),
    [
        ("locked_at < now() - interval '1 hour'", "locked_at = now()"),
        ("locked_at < now() - interval '1 hour'", "last_error = $2"),
        ("run_at <= now()", "run_at = now() + interval '1 hour'"),
        ("run_at <= now()", "run_at = now() + interval '1 hour' * power(2, attempts)"),
    ],
)
def test_failed_jobs_that_are_taken_again_after_a_time(source, target, target_url, ready, failing):
    source.execute(f"""
        {JOBS} INSERT INTO jobs (status, locked_at, run_at) VALUES
        ('failed', '2020-01-01', '2020-01-01'), ('running', '2020-01-01', '2020-01-01')
    """)
    claim = CLAIM.format(ready=f"status = 'pending' OR status = 'failed' AND {ready}", counting="")
    with pytest.raises(qmigrate.QmigrateError, match="Add the UPDATE that fails a job"):
        described(catalog_of(source.url), claim.replace("locked_at = now()", "tenant = 1"))
    moved(source, target_url, f"{claim} UPDATE jobs SET status = 'failed', {failing} WHERE id = $1")
    jobs = qmigrate.connect(target).queue("jobs")
    assert jobs.description.timeout is jobs.description.failed is None

    (job,) = jobs.claim_many("worker", 5)
    jobs.fail(job, "again")
    assert jobs.claim("worker") is None
    field = ready.split()[0]
    target.jobs.update_one(
        {"_id": 1}, [{"$set": {field: {"$subtract": [f"${field}", 10_000_000]}}}]
    )
    assert jobs.claim("worker").id == job.id == 1


def test_a_failure_stamps_the_required_time_that_its_retry_waits_for(source):
    source.execute(f"{JOBS} ALTER TABLE jobs ADD updated_at timestamptz NOT NULL DEFAULT now()")
    ready = "status = 'pending' OR status = 'failed' AND updated_at < now() - interval '1 hour'"
    claim = CLAIM.format(ready=ready, counting=", updated_at = now()")
    queue = described(catalog_of(source.url), claim)["jobs"]
    assert (queue.retry.set, queue.retry.now) == ({"status": "failed"}, ("updated_at",))
    assert queue.timeout is queue.failed is None


def test_a_job_with_no_attempt_left_does_not_look_running(source, target, target_url):
    source.execute("""
        CREATE TABLE jobs (id serial PRIMARY KEY, status int NOT NULL DEFAULT 0,
                           attempts int NOT NULL DEFAULT 0, locked_at timestamptz);
        INSERT INTO jobs DEFAULT VALUES
    """)
    claim = CLAIM.format(ready="status IN (0, 3) AND attempts < 4", counting="")
    endings = "UPDATE jobs SET status = 2 WHERE id = $1; UPDATE jobs SET status = 3 WHERE id = $1"
    moved(source, target_url, claim.replace("'running'", "1") + endings)
    jobs = qmigrate.connect(target).queue("jobs")
    jobs.fail(jobs.claim("worker"), retry=False)
    assert target.jobs.find_one() == {"_id": 1, "status": 3, "attempts": 4, "locked_at": None}


def test_a_computed_back_off_reads_the_attempts_as_sql_did(source, target, target_url):
    source.execute(f"{JOBS} INSERT INTO jobs (run_at, attempts) VALUES (now(), 1), (now(), 0)")
    claim = CLAIM.format(ready="status = 'pending' AND run_at <= now()", counting="")
    moved(source, target_url, claim + """
        UPDATE jobs SET status = 'pending', attempts = attempts + 1,
                        run_at = now() + interval '1 hour' * power(2, attempts) WHERE id = $1
    """)  # fmt: skip
    jobs = qmigrate.connect(target).queue("jobs")
    jobs.fail(jobs.claim("worker"), "again")
    jobs.fail(jobs.claim("worker"), "again", delay=5 * 3600)
    now, hour = datetime.now(UTC), timedelta(hours=1)
    waits = [(job["attempts"], round((job["run_at"] - now) / hour)) for job in target.jobs.find()]
    assert waits == [(2, 2), (1, 5)]
