"""The same claims on SQL and, after `copy`, on MongoDB: one worker gets the same jobs in order.

A case names its engine's fixture, which gives a database with `url`, `execute` and `rows`.
"""

import re
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

import qmigrate
from qmigrate.plan.shipped import migrations_directory
from support.commands import run
from support.databases import numbers
from support.descriptions import JOBS, move

WORKER = str(uuid.UUID(int=7))


@dataclass(frozen=True)
class Case:
    setup: str
    claim: str  # the whole file
    table: str = "jobs"
    key: str = "id"
    statements: range = range(1)  # those of the file that make one claim
    batch: int | str = 1  # or "group"
    engine: str = "source"
    naming: str = "keep"
    least: int = 5  # claims that find a job


def example(folder, before="", **options):
    schema, rows, claim = (
        (migrations_directory() / folder / f"{name}.sql").read_text()
        for name in ("schema", "rows", "claim")
    )
    return Case(before + schema + rows, claim, **options)


# Times share milliseconds and run against the ids; NULLs and every state are among the rows.
ROWS = """
INSERT INTO jobs (status, queue, tenant, urgency, priority, attempts, run_at, created_at)
SELECT CASE n % 9 WHEN 0 THEN 'done' WHEN 1 THEN 'retry' ELSE 'pending' END,
       'q' || n % 3, nullif(n % 7, 0), (enum_range(NULL::urgency))[n * 5 % 3 + 1],
       nullif(n * 7 % 4, 0), n % 5,
       CASE n % 6 WHEN 0 THEN NULL WHEN 1 THEN '9000-01-01' WHEN 2 THEN now() + interval '1 day'
                  ELSE now() - n * 13 % 41 * interval '1.0001 s' END,
       timestamptz '2026-01-01 00:00Z' + n * 17 % 41 * interval '150 microseconds'
FROM generate_series(1, 40) AS n;
"""


def claim(where, order, sets="status = 'running', locked_by = $1", **options):
    pick = f"SELECT id FROM jobs j WHERE {where} ORDER BY {order} LIMIT 1 FOR UPDATE SKIP LOCKED"
    return Case(JOBS + ROWS, f"UPDATE jobs SET {sets} WHERE id = ({pick})", **options)


MYSQL_JOBS = f"""
CREATE TABLE jobs (
    id serial PRIMARY KEY, status varchar(9) NOT NULL DEFAULT 'pending', tenant int,
    urgency enum('now', 'soon', 'later') NOT NULL, priority tinyint unsigned, paused boolean,
    attempts int NOT NULL, run_at timestamp(6) NULL, created_at datetime(6) NOT NULL,
    locked_by varchar(40), INDEX (status));
INSERT INTO jobs (status, tenant, urgency, priority, paused, attempts, run_at, created_at)
SELECT CASE n % 9 WHEN 0 THEN 'done' WHEN 1 THEN 'retry' ELSE 'pending' END,
       nullif(n % 7, 0), n * 5 % 3 + 1, nullif(n * 7 % 4, 0), n % 8 = 0, n % 5,
       CASE n % 6 WHEN 0 THEN NULL WHEN 1 THEN now() + INTERVAL 1 HOUR
                  ELSE now() - INTERVAL n * 13 % 41 * 1000100 MICROSECOND END,
       TIMESTAMP '2026-01-01 00:00:00' + INTERVAL n * 17 % 41 * 150 MICROSECOND
FROM {numbers(40)};
"""


def mysql_claim(where, order):
    return Case(
        MYSQL_JOBS,
        f"SELECT id FROM `jobs` WHERE {where} ORDER BY {order} LIMIT 1 FOR UPDATE SKIP LOCKED;"
        "UPDATE jobs SET status = 'running', attempts = attempts + 1, locked_by = ?"
        " WHERE id IN (?)",
        statements=range(2),
        engine="mysql",
    )


PENDING = "status = 'pending'"
RANKED = "CASE queue WHEN 'q1' THEN 1 WHEN 'q2' THEN 2 ELSE 3 END"
TENANT_IS_FREE = (
    "NOT EXISTS (SELECT FROM jobs r WHERE r.tenant = j.tenant AND r.status = 'running')"
)
CASES = {
    "guardian-bots": example("guardian-bots", "SET demo.runs = 600;", table="runs", naming="camel"),
    "jobs": example("jobs/postgres", batch=10),
    "pending-tasks": example("pending-tasks", table="pending_tasks", key="task_id"),
    "per person": example(
        "pending-tasks", table="person_jobs", statements=range(1, 2), batch="group"
    ),
    "microseconds": claim(PENDING, "created_at"),
    "newest first": claim(f"{PENDING} AND queue <> 'q0'", "created_at DESC"),
    "nulls": claim("status IN ('pending', 'retry')", "priority DESC, tenant, id"),
    "nulls stated": claim(PENDING, "priority DESC NULLS LAST, run_at NULLS FIRST, created_at"),
    "enum": claim(f"{PENDING} AND urgency < 'later'", "urgency DESC, created_at"),
    "case": claim(PENDING, f"{RANKED}, created_at"),
    "due": claim(f"{PENDING} AND run_at <= now()", "run_at"),
    "null is due": claim(
        f"{PENDING} AND (run_at IS NULL OR run_at <= now()) AND attempts < max_attempts",
        "run_at, id",
        "status = 'running', attempts = attempts + 1, locked_at = coalesce(locked_at, now())",
    ),
    "one per tenant": claim(f"{PENDING} AND {TENANT_IS_FREE}", "created_at"),
    "null lock": claim(
        "finished_at IS NULL AND (locked_at IS NULL OR locked_at < now() - interval '1 hour')",
        "created_at",
        "locked_at = now(), locked_by = $1",
    ),
    "deadline": claim(
        f"{PENDING} AND (locked_until IS NULL OR locked_until < now())",
        "created_at",
        "locked_until = now() + interval '5 min'",
    ),
    "select, then update": Case(
        JOBS + ROWS,
        f"SELECT id FROM jobs WHERE {PENDING} ORDER BY created_at LIMIT 3 FOR UPDATE SKIP LOCKED;"
        "UPDATE jobs SET status = 'running', locked_by = ? WHERE id IN (?)",
        statements=range(2),
        batch=3,
    ),
    "delete": Case(
        JOBS + ROWS,
        "DELETE FROM jobs WHERE id = "
        "(SELECT id FROM jobs ORDER BY created_at LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING *",
    ),
    "mysql jobs": example("jobs/mysql", statements=range(1, 3), batch=50, engine="mysql", least=2),
    "mysql microseconds": mysql_claim(f"{PENDING} AND paused = 0", "created_at DESC"),
    "mysql nulls": mysql_claim("status IN ('pending', 'retry')", "priority DESC, tenant, id"),
    "mysql enum": mysql_claim(f"{PENDING} AND NOT paused", "urgency DESC, created_at"),
    "mysql due": mysql_claim(
        f"{PENDING} AND (run_at IS NULL OR run_at <= NOW(6)) AND attempts < 4", "run_at, id"
    ),
    "mysql update": Case(
        MYSQL_JOBS,
        f"UPDATE jobs SET status = 'running', locked_by = ?"
        f" WHERE {PENDING} ORDER BY run_at, id LIMIT 1",
        engine="mysql",
    ),
}


def claimed_in_sql(source, case):
    """Runs the claim once. What it took is what it changed."""
    snapshot = f"SELECT {case.key}, {case.table}.* FROM {case.table}"
    before, picked = source.rows(snapshot), ""
    for number in case.statements:
        statement = case.claim.split(";")[number]
        statement = re.sub(r"\$1|\?", f"'{WORKER}'", statement.replace("IN (?)", f"IN ({picked})"))
        if statement.lstrip().startswith("SELECT"):
            picked = ", ".join(str(row[0]) for row in source.rows(statement)) or "NULL"
        else:
            source.execute(statement)
    after = set(map(repr, source.rows(snapshot)))
    return {row[0] for row in before if repr(row) not in after}


def claimed_in_mongodb(queue, case):
    if case.batch == "group":
        return {job.id for job in queue.claim_group(WORKER)}
    if case.batch > 1:
        return {job.id for job in queue.claim_many(WORKER, case.batch)}
    job = queue.claim(WORKER)
    return {job.id} if job else set()


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_one_worker_gets_the_same_jobs_in_the_same_order(case, request, target, target_url):
    source = request.getfixturevalue(case.engine)
    source.execute(case.setup)
    Path("claim.sql").write_text(case.claim)
    run("plan", source.url, "--claim-sql", "claim.sql", "--naming", case.naming)
    move(source.url, target_url)
    queue = qmigrate.connect(target).queue(case.table)

    in_sql = list(iter(lambda: claimed_in_sql(source, case), set()))
    in_mongodb = list(iter(lambda: claimed_in_mongodb(queue, case), set()))

    assert len(in_sql) >= case.least
    assert in_mongodb == in_sql
    if queue.description.running.set:
        statuses = {job["_id"]: job["status"] for job in target[case.table].find()}
        assert statuses == dict(source.rows(f"SELECT {case.key}, status FROM {case.table}"))
    assert run("status", target_url, "--require-index", "--json").json["ok"]
