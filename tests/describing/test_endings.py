"""A job that has ended stays ended, and no row is deleted by a doubtful guess."""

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
