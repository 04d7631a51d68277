"""Queue tables told from the catalog alone."""

import pytest

import qmigrate
from qmigrate.plan.queue import Attempts, Due, SortKey, State
from qmigrate.plan.shipped import migrations_directory
from support.catalogs import catalog_of
from support.commands import run
from support.descriptions import described, move


@pytest.fixture
def recognised(source):
    def recognise(sql):
        source.execute(sql)
        return described(catalog_of(source.url))

    return recognise


def example(folder, *names):
    return "".join((migrations_directory() / folder / f"{name}.sql").read_text() for name in names)


@pytest.mark.parametrize(("folder", "name"), [("guardian-bots", "runs"), ("jobs/postgres", "jobs")])
def test_the_examples_are_recognised_as_their_claims_describe_them(source, folder, name):
    source.execute(example(folder, "schema"))
    catalog = catalog_of(source.url)
    guessed, told = described(catalog), described(catalog, example(folder, "claim"))[name]
    assert list(guessed) == [name]
    assert (guessed[name].states, guessed[name].order) == (told.states, told.order)
    assert guessed[name].timeout is None


def test_labels_come_from_the_rows_where_the_table_declares_none(recognised):
    queue = recognised(example("pending-tasks", "schema", "rows"))["pending_tasks"]
    assert (queue.order, queue.running.worker) == (("_id",), ("claimed_by",))
    assert queue.done.set == {"status": "completed"}
    # No row shows a running job, so every usual word for one counts as running.
    assert {"running", "processing"} <= set(queue.running.filter["$or"][0]["status"]["$in"])


def test_an_orm_style_table(recognised):
    queue = recognised("""
        CREATE TYPE "State" AS ENUM ('QUEUED', 'RETRYING', 'IN_PROGRESS', 'SUCCEEDED', 'DEAD');
        CREATE TABLE "EmailJob" (
            id uuid PRIMARY KEY, state "State" NOT NULL DEFAULT 'QUEUED', queue text NOT NULL,
            worker text NOT NULL,
            priority int NOT NULL, "runAt" timestamp, "createdAt" timestamp NOT NULL,
            attempts int NOT NULL, "maxAttempts" int NOT NULL, "lastError" text);
        CREATE INDEX ON "EmailJob" (state, queue, priority, "createdAt" DESC);
    """)["EmailJob"]
    assert queue.ready.filter == {"state": {"$in": ["QUEUED", "RETRYING"]}}
    assert queue.running == State(set={"state": "IN_PROGRESS"})  # its `worker` is the job's own
    assert queue.failed == State(set={"state": "DEAD"}, error=("lastError",))
    assert queue.order == ("priority", SortKey(field="createdAt", descending=True))
    assert (queue.due, queue.route) == (Due(field="runAt", null_is_due=True), ("queue",))
    assert queue.attempts == Attempts(field="attempts", limit="maxAttempts")


def test_tables_without_a_status(recognised):
    queues = recognised("""
        CREATE TABLE delayed_jobs (
            id serial PRIMARY KEY, attempts int NOT NULL, run_at timestamp, locked_at timestamp,
            locked_by text, failed_at timestamp);
        CREATE TABLE outbox (id serial PRIMARY KEY, payload jsonb, published_at timestamptz);
    """)
    locked, outbox = queues["delayed_jobs"], queues["outbox"]
    assert locked.ready.filter == {"locked_at": None, "failed_at": None}
    assert locked.done.delete and locked.failed.now == ("failed_at",)
    assert (outbox.ready.filter, outbox.done.now) == ({"published_at": None}, ("published_at",))


def test_other_tables_are_left_alone(recognised):
    assert not recognised("""
        CREATE TABLE orders (id int PRIMARY KEY, status text DEFAULT 'pending', data jsonb);
        CREATE TABLE tasks (id int PRIMARY KEY, title text, status text DEFAULT 'todo');
        CREATE TABLE users (id int PRIMARY KEY, locked_at timestamptz, attempts int);
        CREATE TABLE job_history (id int, status text DEFAULT 'pending', worker text, attempts int);
        CREATE TABLE jobs (id int PRIMARY KEY, title text, status text DEFAULT 'draft');
    """)


def test_plan_and_copy_show_what_they_assumed(source, target_url):
    source.execute(example("jobs/postgres", "schema"))
    for result in (run("copy", source.url, target_url), run("plan", source.url)):
        shown = " ".join(result.output.split())
        assert "Assumed" in shown and "in order of created_at" in shown


@pytest.mark.parametrize(
    ("columns", "claim"),
    [
        ("status text DEFAULT 'pending', locked_at timestamptz", "locked_at = now()"),
        ("status text DEFAULT 'pending', worker_id text", "worker_id = 'old'"),
        (
            "status text DEFAULT 'new' CHECK (status IN ('new', 'done')), locked_at timestamptz",
            "locked_at = now()",
        ),
        ("started_at timestamptz, finished_at timestamptz", "started_at = now()"),
        ("worker_id text, completed_at timestamptz", "worker_id = 'old'"),
    ],
)
def test_cutover_waits_for_a_job_that_only_a_lock_marks(source, target, target_url, columns, claim):
    source.execute(f"""
        CREATE TABLE jobs (id int PRIMARY KEY, payload jsonb, {columns});
        INSERT INTO jobs (id) VALUES (1), (2); UPDATE jobs SET {claim} WHERE id = 1
    """)
    urls = (source.url, target_url)
    run("copy", *urls)
    assert "with keys 1" in run("cutover", *urls, "--wait-timeout", 0, code=3).stderr

    run("cutover", *urls, "--running", "keep")

    jobs = qmigrate.connect(target).queue("jobs")
    (job,) = jobs.claim_many("worker", 5)
    assert job.id == 2
    jobs.complete(job)
    assert jobs.claim("worker") is None


@pytest.mark.parametrize(
    ("columns", "marked"),
    [
        ("status text DEFAULT 'pending', deleted_at timestamptz", "deleted_at = now()"),
        ("status text DEFAULT 'pending', paused boolean", "paused = true"),
        ("status text DEFAULT 'pending', due_at timestamptz", "due_at = now() + '1 day'"),
        (
            "locked_at timestamptz, attempts int, max_attempts int NOT NULL DEFAULT 3",
            "attempts = 3",
        ),
    ],
)
def test_a_job_that_is_not_to_run_is_not_claimed(source, target, target_url, columns, marked):
    source.execute(f"""
        CREATE TABLE jobs (id int PRIMARY KEY, payload jsonb, {columns});
        INSERT INTO jobs (id) VALUES (1), (2); UPDATE jobs SET {marked} WHERE id = 1
    """)
    move(source.url, target_url)
    assert [job.id for job in qmigrate.connect(target).queue("jobs").claim_many("w", 5)] == [2]


@pytest.mark.parametrize(
    ("words", "is_open"),
    [
        ("{pending, queued, running}", True),
        ("{pending, whirring}", True),
        ("{pending, running, whirring}", False),
        ("{pending, failed, error, skipped}", False),
    ],
)
def test_a_status_that_may_mean_waiting_or_running_is_an_open_finding(source, words, is_open):
    source.execute(f"""
        CREATE TABLE jobs (id serial PRIMARY KEY, status text DEFAULT 'pending');
        INSERT INTO jobs (status) SELECT unnest('{words}'::text[])
    """)
    result = run("plan", source.url, "--json")
    assert result.json["open_findings"] == ["queue-state:jobs.status"] * is_open
    assert "No state has" in result.stdout and "whirring" not in result.output


def test_a_second_time_that_jobs_may_wait_for_is_an_open_finding(source):
    source.execute("""
        CREATE TABLE jobs (
            id serial PRIMARY KEY, status text DEFAULT 'pending',
            run_at timestamptz NOT NULL DEFAULT now(), next_retry_at timestamptz
        )
    """)
    assert run("plan", source.url, "--json").json["open_findings"] == [
        "queue-due:jobs.next_retry_at"
    ]
