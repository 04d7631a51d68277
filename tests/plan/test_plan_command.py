"""`qmigrate plan`, as a user runs it."""

import re
from pathlib import Path

import pytest

from qmigrate.plan.file import load_plan
from qmigrate.plan.shipped import migrations_directory
from support.commands import run

PLAN = Path("qmigrate.toml")
BOTS = """
    CREATE TABLE users (id bigserial PRIMARY KEY, email text NOT NULL UNIQUE);
    CREATE TABLE bots (id bigserial PRIMARY KEY, user_id bigint REFERENCES users ON DELETE CASCADE);
    CREATE TYPE state AS ENUM ('queued', 'running', 'done', 'failed');
    CREATE TABLE runs (
        id bigserial PRIMARY KEY, bot_id bigint REFERENCES bots ON DELETE CASCADE,
        status state NOT NULL DEFAULT 'queued', queued_at timestamptz NOT NULL DEFAULT now(),
        started_at timestamptz, finished_at timestamptz, cost numeric CHECK (cost >= 0));
    CREATE TABLE links (token text PRIMARY KEY, expires_at timestamp, epoch bigint);
    INSERT INTO users (email) VALUES ('a'); INSERT INTO bots (user_id) VALUES (1);
    INSERT INTO runs (bot_id, status, finished_at) VALUES
        (1, 'done', now() - interval '31 days'), (1, 'failed', now() - interval '31 days'),
        (1, 'done', now() - interval '29 days'), (1, 'queued', now() - interval '31 days');
    INSERT INTO links VALUES ('old', '2020-01-01', 1), ('new', '2999-01-01', 99999999999);
"""


@pytest.fixture
def bots(source):
    source.execute(BOTS)
    return source


def edit(old, new):
    text = PLAN.read_text(encoding="utf-8")
    assert old in text
    PLAN.write_text(text.replace(old, new, 1), encoding="utf-8")


@pytest.mark.parametrize("example", ["guardian-bots", "jobs/postgres", "pending-tasks"])
def test_ordinary_schemas_have_no_open_findings(source, example):
    source.execute((migrations_directory() / example / "schema.sql").read_text(encoding="utf-8"))
    result = run("plan", source.url, "--check", "--json").json
    assert result["open_findings"] == []
    assert result["queues"]
    assert not PLAN.exists()


def test_the_summary_draws_cascades_and_only_suggests_ttl(bots):
    shown = run("plan", bots.url).stdout
    assert "users\n└── bots (user_id): cascade\n    └── runs (bot_id): cascade" in shown
    assert "--ttl links.expires_at" in shown
    assert not load_plan(PLAN).collections["links"].ttl
    edit("# [collections.links.ttl]\n# ", "[collections.links.ttl]\n")
    assert "links.expires_at: 1 row already expired" in run("plan", bots.url).stdout


def test_options_reach_the_copied_documents(bots, target, target_url):
    options = [
        "--naming=camel",
        "--owner=runs.owner_id=bots.user_id",
        "--owner=runs.by=users.email",
    ]
    result = run("plan", bots.url, *options, "--ttl", "runs.finished_at+30d", "--json").json
    assert [(each["rows"], each["exact"]) for each in result["expiring"]] == [(2, True)]
    assert load_plan(PLAN).queues["runs"].order == ("queuedAt",)
    edit('cost = { type = "decimal"', 'cost = { field = "price", type = "decimal"')
    run("plan", bots.url, "--check")
    run("copy", bots.url, target_url)
    document = target.runs.find_one({"_id": 1})
    assert (document["ownerId"], document["by"], document["price"]) == (1, "a", None)
    assert [("ownerId", 1)] in [index["key"] for index in target.runs.index_information().values()]


def test_epoch_numbers_stored_as_dates_expire_too(bots):
    run("plan", bots.url)
    edit('epoch = { type = "long"', 'epoch = { as = "date", type = "long"')
    edit("[counters]", '[collections.links.ttl]\nold = { field = "epoch" }\n[counters]')
    assert run("plan", bots.url, "--json").json["expiring"][0]["rows"] == 1


def test_a_wrong_option_is_explained_and_writes_nothing(bots):
    bots.execute("CREATE TABLE pairs (a bigint REFERENCES users, b bigint REFERENCES users)")
    for option, message in {
        "--ttl=links.expire_at": 'Did you mean "expires_at"',
        "--ttl=link.expires_at": 'Did you mean "links"',
        "--ttl=links.epoch": "only dates expire",
        "--ttl=links.expires_at+3M": "write the duration",
        "--ttl=links.expires_at+99999d": "longest lifetime",
        "--owner=runs.owner_id": "write it as in",
        "--owner=runs.cost=bots.user_id": "taken or reserved",
        "--owner=users.x=runs.id": "no chain of foreign keys",
        "--owner=pairs.x=users.email": 'x = { via = ["pairs_b_fkey"], field = "email" }',
        "--out=nowhere/plan.toml": "cannot be written",
    }.items():
        assert message in run("plan", bots.url, option, code=2).stderr
    assert list(Path().iterdir()) == []


def test_edits_are_never_overwritten(bots):
    run("plan", bots.url)
    run("plan", bots.url, "--ttl", "links.expires_at")
    run("plan", bots.url)
    assert load_plan(PLAN).collections["links"].ttl
    assert "also had: --ttl links.expires_at" in run("plan", bots.url, "--naming", "camel").stdout
    edit("version = 1", "version = 1  # mine")
    mine = PLAN.read_bytes()
    assert "Kept qmigrate.toml" in run("plan", bots.url).stdout
    assert "--out FILE" in run("plan", bots.url, "--ttl", "links.expires_at", code=3).stderr
    run("plan", bots.url, "--report", PLAN, code=3)
    assert PLAN.read_bytes() == mine
    Path("notes.md").write_text("Mine")
    run("plan", bots.url, "--report", "notes.md", code=3)
    run("plan", bots.url, "--out", "notes.md", code=2)
    assert Path("notes.md").read_text() == "Mine"


def test_a_rule_that_leaves_the_plan_becomes_an_open_finding(bots):
    def open_findings(code):
        return run("plan", bots.url, "--check", "--no-rows", "--json", code=code).json[
            "open_findings"
        ]

    run("plan", bots.url)
    edit("runs_cost_check =", "# runs_cost_check =")
    edit(", unique = true", "")
    edit('on_delete = "cascade"', 'on_delete = "set null"')
    edit(', default = "queued"', "")
    bots.execute("CREATE UNIQUE INDEX since ON links (epoch)")
    names = open_findings(1)
    assert set(names) == {
        "check:runs.runs_cost_check", "unique:users.users_email_key", "default:runs.status",
        "reference:bots.bots_user_id_fkey", "unique:links.since",
    }  # fmt: skip
    edit("accept = [", f"accept = [{', '.join(map(repr, names))}")
    assert open_findings(0) == []


def test_check_fails_on_drift_and_on_rows_that_copy_would_refuse(bots):
    run("plan", bots.url)
    bots.execute(f"UPDATE runs SET cost = {'7' * 40} WHERE id = 2")
    result = run("plan", bots.url, "--check", code=1)
    assert re.search(r"runs, key .*2.*, column cost", result.stdout)
    assert "7777" not in result.output
    bots.execute("ALTER TABLE links ADD note text")
    assert "links.note" in run("plan", bots.url, "--check", "--json", code=1).json["drift"][0]
    run("plan", bots.url, "--check", "--out", "mistyped.toml", code=2)


def test_storing_a_column_as_text_names_the_rules_that_would_break(bots, target, target_url):
    bots.execute(f"ALTER TABLE runs ADD UNIQUE (cost); UPDATE runs SET cost = {'7' * 40} + id")
    run("plan", bots.url)
    edit('cost = { type = "decimal"', 'cost = { as = "string", type = "decimal"')
    problems = run("plan", bots.url, "--json", code=2).json["problems"]
    assert [problem.partition(":")[0] for problem in problems] == [
        "collections.runs.checks.runs_cost_check",
        "collections.runs.indexes.runs_cost_key",
    ]
    edit("runs_cost_check =", "# ")
    edit("runs_cost_key =", "# replace me ")
    details = {
        each["name"]: each["detail"] for each in run("plan", bots.url, "--json").json["findings"]
    }
    edit("# replace me", details["unique:runs.runs_cost_key"].partition("indexes]: ")[2] + " #")
    assert run("plan", bots.url, "--json").json["open_findings"] == ["check:runs.runs_cost_check"]
    run("copy", bots.url, target_url)
    assert target.runs.find_one({"_id": 1})["cost"] == "7" * 39 + "8"


def test_filtering_a_parents_rows_needs_a_person(bots):
    run("plan", bots.url)
    edit('table = "bots"', 'table = "bots"\nrows = "id > 1"')
    assert run("plan", bots.url, "--json").json["open_findings"] == ["rows:bots"]
    edit("id > 1", "idd > 1")
    assert "idd" in run("plan", bots.url, code=2).stderr


def test_a_cron_job_suggests_a_ttl_and_stays_open_until_there_is_one(bots):
    # pg_cron's own table, attached to an extension that every server has.
    bots.execute("""
        CREATE SCHEMA cron;
        CREATE TABLE cron.job (jobid serial, jobname text, command text, active bool DEFAULT true,
                               database text DEFAULT current_database());
        ALTER EXTENSION plpgsql ADD TABLE cron.job;
        INSERT INTO cron.job (jobname, command) VALUES
            ('tidy', $$DELETE FROM Runs WHERE finished_at < now() - interval '1 week';$$),
            ('some', $$DELETE FROM links WHERE expires_at < now() AND epoch = 1$$),
            ('call', $$SELECT notify_someone('hunter2')$$)
    """)
    result = run("plan", bots.url, "--json")
    assert "hunter2" not in result.output + PLAN.read_text()
    assert [(each["option"], each["ttl"].get("where")) for each in result.json["suggestions"]] == [
        ("runs.finished_at+7d", None),
        ("", '{"epoch": 1}'),
    ]
    assert not any(each.ttl for each in load_plan(PLAN).collections.values())
    again = run("plan", bots.url, "--ttl", "runs.finished_at+7d", "--json").json
    assert again["open_findings"] == ["cron-job:some", "cron-job:call"]


def test_hostile_names_stay_text(source):
    table = '[red]"]\n```<b>|\x1b[2J@all'
    quoted = '"' + table.replace('"', '""') + '"'
    source.execute(f"""
        CREATE TABLE {quoted} (id int PRIMARY KEY, expires_at date,
            {quoted} int REFERENCES {quoted} ON DELETE CASCADE CHECK ({quoted} > 0))
    """)
    shown = run("plan", source.url, "--all", "--report", "report.md").output
    assert "[red]" in shown
    assert "\x1b" not in shown
    assert load_plan(PLAN).collections[table].references
    report = Path("report.md").read_text(encoding="utf-8")
    assert report.count("```") == 2
    assert not re.search(r"<b>|\x1b|@all|\[red", report)
    assert re.search(
        r'flowchart LR\n    n0\["[\w#;]+"\]\n    n0 -->\|"[\w#;]+: cascade"\| n0\n', report
    )
    run("plan", source.url, "--check", "--report", "report.md")
