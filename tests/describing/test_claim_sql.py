"""What `--claim-sql` makes of each way to write a claim. test_contract.py runs the results."""

from dataclasses import replace

import pytest

from qmigrate.errors import UsageError
from qmigrate.plan.queue import Attempts, Due, Group, SortKey, State, Timeout
from qmigrate.plan.shipped import migrations_directory
from qmigrate.translate.queues import read_claim_file
from support.catalogs import catalog_of
from support.databases import postgres_database
from support.descriptions import JOBS, described

SET = "SET status = 'running', locked_at = now(), locked_by = $1"
PICK = "FROM jobs WHERE status = 'pending' ORDER BY created_at LIMIT 1 FOR UPDATE SKIP LOCKED"
CLAIM = f"UPDATE jobs {SET} WHERE id = (SELECT id {PICK}) RETURNING *"


@pytest.fixture(scope="module")
def catalog(postgres_server):
    with postgres_database(postgres_server) as database:
        database.execute(JOBS)
        database.execute("""
            CREATE TABLE tenants (id int PRIMARY KEY, active bool);
            CREATE TABLE coded (id int PRIMARY KEY, status smallint NOT NULL DEFAULT 0);
            CREATE SCHEMA app;
            CREATE TABLE app."Job" (id int PRIMARY KEY, "isDone" bool NOT NULL, "runAt" bigint);
        """)
        return catalog_of(database.url)


def with_condition(condition):
    return CLAIM.replace("status = 'pending'", f"status = 'pending' AND {condition}")


def test_a_plain_claim(catalog):
    queue = described(catalog, CLAIM)["jobs"]
    assert queue.ready == State(set={"status": "pending"}, clear=("locked_at", "locked_by"))
    assert queue.running == State(
        set={"status": "running"}, now=("locked_at",), worker=("locked_by",)
    )
    assert queue.order == ("created_at",)
    assert (queue.due, queue.route, queue.group, queue.timeout) == (None, (), None, None)
    assert set(queue.assumed) == {"done", "failed", "attempts"}


@pytest.mark.parametrize(
    "claim",
    [
        f"UPDATE jobs {SET} WHERE id IN (SELECT id {PICK})",
        f"UPDATE jobs {SET} WHERE id = ANY(ARRAY(SELECT id {PICK}))",
        f"UPDATE jobs {SET} WHERE ctid = (SELECT ctid {PICK})",
        f"UPDATE jobs {SET} WHERE (queue, id) IN (SELECT queue, id {PICK})",
        f"UPDATE ONLY public.jobs j {SET} FROM (SELECT id {PICK}) n WHERE n.id = j.id",
        f"WITH n AS MATERIALIZED (SELECT * {PICK}) UPDATE jobs {SET} FROM n WHERE jobs.id = n.id",
        f"WITH n AS (SELECT id AS pick {PICK}) UPDATE jobs {SET} FROM n WHERE id = pick",
        f"WITH n AS (SELECT id {PICK}) UPDATE jobs {SET} WHERE id IN (SELECT id FROM n)",
        f"WITH n AS (SELECT id {PICK}), u AS (UPDATE jobs j {SET} FROM n WHERE j.id = n.id "
        "RETURNING j.*) SELECT * FROM u ORDER BY id",
        f"BEGIN; SELECT * {PICK}; UPDATE jobs {SET} WHERE id = $2; COMMIT;",
        f"SELECT id {PICK}; UPDATE jobs {SET} WHERE id = ANY($2::bigint[]) AND status = 'pending'",
        f"SELECT id {PICK}; UPDATE jobs {SET} WHERE id = 123",
        f"SELECT id {PICK}; UPDATE jobs {SET} WHERE id IN (...)",
        f"SELECT id INTO picked {PICK}; UPDATE jobs {SET} WHERE id = picked",
        CLAIM.replace("$1", "'worker-1'"),
        CLAIM.replace(SET, "SET (status, locked_at, locked_by) = ('running', now(), $1)"),
        CLAIM.replace("LIMIT 1 FOR UPDATE", "FETCH FIRST 1 ROW ONLY FOR NO KEY UPDATE OF jobs"),
        CLAIM.replace("LIMIT 1", "LIMIT $2").replace("now()", "CURRENT_TIMESTAMP"),
        CLAIM.replace("now()", "$3"),
        CLAIM.replace("jobs", "JOBS").replace("status", "Status").replace("SELECT", "select"),
        f"-- it's the claim; really\n/* one;\n two */ {CLAIM}; # the end",
        *(
            CLAIM.replace("$1", placeholder)
            for placeholder in [
                "%s",
                "%(worker)s",
                "?",
                "?1",
                ":worker",
                "@worker",
                "${id}",
                "{id}",
                "#{id}",
                "$1::text",
            ]
        ),
    ],
)
def test_every_form_gives_the_same_queue(catalog, claim):
    assert described(catalog, claim)["jobs"] == described(catalog, CLAIM)["jobs"]


@pytest.mark.parametrize(
    "claim",
    [
        f"START TRANSACTION; SELECT id {PICK}; UPDATE jobs {SET} WHERE id IN (?, ?); COMMIT",
        f"SELECT id {PICK} INTO @id; UPDATE `jobs` {SET} WHERE `ID` = @id",
        f"UPDATE jobs JOIN (SELECT id {PICK}) n USING (id) {SET}",
        f"UPDATE jobs j JOIN (SELECT id {PICK}) n ON n.id = j.id {SET}",
        f"UPDATE jobs {SET} WHERE id IN (SELECT id FROM (SELECT id {PICK}) n)",
        f'UPDATE jobs {SET} WHERE status = "pending" ORDER BY created_at LIMIT 10',
    ],
)
def test_mysql_forms(catalog, claim):
    claim = claim.replace("$1", "?").replace("now()", "NOW(6)")
    queue = described(replace(catalog, dialect="mysql"), claim)["jobs"]
    assert queue == described(catalog, CLAIM)["jobs"]


def test_mysql_sorts_null_first_and_has_its_own_functions(catalog):
    queue = described(
        replace(catalog, dialect="mysql"),
        """SELECT id FROM jobs WHERE status = 'pending' AND GET_LOCK(tenant, 0) = 1
           ORDER BY FIELD(urgency, 'later', 'now', 'soon'), priority FOR UPDATE SKIP LOCKED;
           UPDATE jobs SET status = 'running', locked_until = DATE_ADD(NOW(), INTERVAL 2 MINUTE)
           WHERE id = ?""",
    )["jobs"]
    assert queue.sort_keys[0].ranks == ("later", "now", "soon")
    assert queue.sort_keys[1] == SortKey(field="priority", nulls="first")
    assert (queue.group, queue.lease_seconds) == (Group(fields=("tenant",)), 120)


RUNNING = "FROM jobs r WHERE r.status = 'running'"


@pytest.mark.parametrize(
    ("condition", "part", "expected"),
    [
        ("run_at <= now()", "due", "run_at"),
        ("now() > run_at", "due", "run_at"),
        ("run_at <= $2", "due", "run_at"),
        ("(run_at IS NULL OR run_at < now())", "due", Due(field="run_at", null_is_due=True)),
        ("coalesce(run_at, now()) <= now()", "due", Due(field="run_at", null_is_due=True)),
        ("queue = $2 AND tenant = ANY($3)", "route", ("queue", "tenant")),
        ("($2::text IS NULL OR queue IN ($2))", "route", ("queue",)),
        ("attempts <= 4", "attempts", Attempts(field="attempts", limit=5, counts="failures")),
        ("pg_try_advisory_xact_lock(id)", "group", None),
        ("pg_try_advisory_xact_lock(7, tenant)", "group", Group(fields=("tenant",))),
        (
            "pg_try_advisory_lock(hashtext(queue || tenant))",
            "group",
            Group(fields=("queue", "tenant")),
        ),
        (f"queue NOT IN (SELECT queue {RUNNING})", "group", Group(fields=("queue",))),
        (
            f"NOT EXISTS (SELECT 1 {RUNNING} AND r.tenant = jobs.tenant)",
            "group",
            Group(fields=("tenant",)),
        ),
        (
            "(locked_at IS NULL OR locked_at + interval '1 hour' < now())",
            "timeout",
            Timeout(field="locked_at", seconds=3600),
        ),
    ],
)
def test_conditions(catalog, condition, part, expected):
    assert getattr(described(catalog, with_condition(condition))["jobs"], part) == expected


def test_a_group_picked_from_a_list_of_keys(catalog):
    queue = described(
        catalog,
        """WITH free AS (
               SELECT tenant FROM (SELECT tenant FROM jobs WHERE status = 'new'
                                   GROUP BY tenant ORDER BY min(id)) AS waiting
               WHERE pg_try_advisory_xact_lock(tenant) LIMIT 1)
           SELECT * FROM jobs JOIN free USING (tenant) WHERE status = 'new' FOR UPDATE OF jobs""",
    )["jobs"]
    assert (queue.group, queue.order) == (Group(fields=("tenant",)), ("_id",))


def test_later_statements_replace_what_would_be_assumed(catalog):
    queue = described(
        catalog,
        with_condition("run_at <= now() AND attempts < max_attempts")
        + """;
        UPDATE jobs SET status = 'ok', payload = $2 WHERE id = $1 AND locked_by = $3;
        UPDATE jobs SET status = 'broken', last_error = $2 WHERE id = $1;
        UPDATE jobs SET status = 'pending', run_at = now() + interval '30 s' WHERE id = $1;
        UPDATE jobs SET locked_at = now() WHERE id = $1;
        UPDATE jobs SET status = 'pending'
        WHERE status = 'running' AND locked_at < now() - 2 * interval '5 min';
        """,
    )["jobs"]
    assert queue.assumed == ()
    assert queue.done == State(set={"status": "ok"})
    assert queue.failed == State(set={"status": "broken"}, error=("last_error",))
    assert (queue.backoff.seconds, queue.backoff.factor) == (30, 1)
    assert queue.running.heartbeat == ("locked_at",)
    assert queue.timeout == Timeout(field="locked_at", seconds=600)


def test_a_claim_that_only_holds_the_row_lock(catalog):
    queue = described(catalog, f"SELECT * {PICK}; UPDATE jobs SET status = 'sent' WHERE id = $1")
    assert (queue["jobs"].running, queue["jobs"].done) == (State(), State(set={"status": "sent"}))


def test_quoted_names_and_epoch_milliseconds(catalog):
    queue = described(
        catalog,
        """SELECT * FROM app."Job" WHERE NOT "isDone"
           AND "runAt" <= (extract(epoch FROM now()) * 1000)::bigint FOR UPDATE SKIP LOCKED""",
    )["app_Job"]
    assert (queue.due, queue.epoch, queue.done.set) == ("runAt", "milliseconds", {"isDone": True})
    assert "order" in queue.assumed


@pytest.mark.parametrize(
    ("claim", "named"),
    [
        (CLAIM.replace("created_at", "random()"), "`RANDOM()`"),
        (CLAIM.replace("created_at", "payload"), "does not sort jsonb"),
        (CLAIM.replace("LIMIT 1", "LIMIT 1 OFFSET 5"), "`OFFSET 5`"),
        (CLAIM.replace("'pending'", "$2"), "`status = ?`"),
        (CLAIM.replace("'running'", "$2"), "`status = ?`"),
        (CLAIM.replace("created_at", "create_at"), 'Did you mean "created_at"?'),
        (CLAIM.replace("jobs", "jobss"), 'Did you mean "jobs"?'),
        (CLAIM.replace("$1", "$1, payload = $2"), "`payload = ?`"),
        (with_condition("md5(queue) = 'a'"), "MD5(queue)"),
        (with_condition("attempts < $2"), "`attempts < ?`"),
        (with_condition("pg_try_advisory_xact_lock(1)"), "the job's columns"),
        (with_condition("tenant IN (SELECT id FROM tenants WHERE active)"), "one collection"),
        (with_condition("tenant IN (SELECT tenant FROM jobs WHERE priority = 1)"), "other jobs"),
        (with_condition("(locked_at IS NULL OR locked_at < $2)"), "write the age out"),
        (with_condition("status = 'done'"), "no job can meet"),
        (
            f"{CLAIM}; UPDATE jobs SET status = 'pending' "
            "WHERE status = 'failed' AND locked_at < now() - interval '1 hour'",
            "only running jobs",
        ),
        (f"{CLAIM};\nDELETE FROM jobs WHERE status = 'done'", "line 2"),
        (f"{CLAIM};\n\nSELECT id FROM jobs\nWHERE WHERE", "line 4"),
        (f"SELECT id {PICK.replace('jobs', 'jobs JOIN tenants t ON true')}", "JOIN tenants"),
        ("SELECT id FROM coded WHERE status = 0 FOR UPDATE SKIP LOCKED", "how a job of coded"),
        ("SELECT id FROM jobs UNION SELECT id FROM jobs", "UNION"),
        ("CREATE FUNCTION f() RETURNS int AS $$ SELECT 1; $$", "the statements themselves"),
        ("SELECT 'open FROM jobs", "quote"),
        ("-- nothing", "holds no claim"),
        (with_condition("(" * 5000 + "true" + ")" * 5000), "line 1"),
    ],
    ids=lambda value: value[:40],
)
def test_what_cannot_be_carried_is_named(catalog, claim, named):
    with pytest.raises(UsageError, match=r"claim\.sql") as raised:
        described(catalog, claim)
    assert named in str(raised.value)


def test_files_as_editors_save_them(catalog, tmp_path):
    path, text = tmp_path / "claim.sql", f"-- café\n{CLAIM};\n"
    for saved in (text.replace("\n", "\r\n"), text.replace("\n", "\r"), text.replace(" ", "\xa0")):
        path.write_bytes(saved.encode("utf-8-sig"))
        assert described(catalog, read_claim_file(path).text) == described(catalog, CLAIM)
    for content, cause in [(text.encode("utf-16"), "Save it as UTF-8"), (b" " * 10**6, "is over")]:
        path.write_bytes(content)
        with pytest.raises(UsageError, match=cause):
            read_claim_file(path)
    with pytest.raises(UsageError, match="No such file"):
        read_claim_file(tmp_path / "missing.sql")


def test_the_two_jobs_examples_differ_only_in_order(source):
    folder = migrations_directory() / "jobs"
    source.execute((folder / "postgres/schema.sql").read_text())
    catalog = catalog_of(source.url)
    postgres, mysql = (
        described(replace(catalog, dialect=name), (folder / name / "claim.sql").read_text())["jobs"]
        for name in ("postgres", "mysql")
    )
    assert (postgres.order, mysql.order) == (("created_at",), ("_id",))
    assert postgres.states == mysql.states
    assert postgres.timeout == mysql.timeout == Timeout(field="claimed_at", seconds=900)
