"""Failures of every kind give one message, with no password and no row's contents in it."""

import signal
import subprocess
from pathlib import Path

import pytest

from qmigrate.transfer import tasks
from support import ledger
from support.commands import QMIGRATE, finish, run, start
from support.filtering import plan_with_rows

SECRET = "hunter2"


@pytest.fixture
def jobs(source):
    source.execute(f"""
        {ledger.SCHEMA};
        ALTER TABLE jobs ADD card text UNIQUE, ADD words tsvector, ADD notes json;
        INSERT INTO jobs (ticket, card) SELECT n, '{SECRET}-' || n FROM generate_series(1, 3) AS n
    """)
    return source


def quietly(*arguments, code):
    """Runs it for people and for programs, and returns what people read."""
    for extra in (["--json"], []):
        result = run(*arguments, *extra, code=code)
        assert SECRET not in result.output
        assert not extra or result.json["ok"] is (result.code == 0)
    return result.output


def test_an_unexpected_error_gives_its_place_but_not_its_text(jobs, target_url, monkeypatch):
    monkeypatch.setattr(tasks, "encode_rows", lambda _, rows: {}[str(rows)])
    said = quietly("copy", jobs.url, target_url, code=1)
    assert "unexpected KeyError, at transfer/tasks.py:" in said


def test_ctrl_c_gives_one_message_and_json(jobs, target_url):
    process = start("copy", jobs.url, target_url, "--max-rate", 1, "--json")
    while "Copying" not in process.stderr.readline():
        assert process.poll() is None
    process.send_signal(signal.SIGINT)
    result = finish(process, code=130)
    assert result.stderr.endswith("Error: Interrupted. It is safe to run the command again.\n")
    assert result.json.items() >= {"ok": False, "exit_code": 130}.items()


def test_a_full_disk_is_named(target_url):
    with Path("/dev/full").open("w") as full:
        command = [*QMIGRATE, "status", target_url, "--json"]
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 1
    assert "No space left" in ended.stderr and ended.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "url",
    [f"postgresql://u:a b//\\'{SECRET}@127.0.0.1:1/d", f"dbname=d password='a {SECRET}'"],
)
def test_a_url_in_the_wrong_place_is_not_echoed(jobs, target_url, url):
    run("copy", jobs.url, target_url)
    for arguments in [
        [url],
        ["status", target_url, url],
        ["status", target_url, "--plan", url],
        ["status", target_url, "--queue", url],
        ["copy", jobs.url, target_url, f"--workers={url}"],
        ["plan", jobs.url, "--table", url],
        ["plan", jobs.url, "--claim-sql", url],
        ["delete", target_url, url, "1"],
        ["work", target_url, "jobs", url],
    ]:
        quietly(*arguments, code=2)


def test_refusals_and_differences_name_only_keys(jobs, target, target_url):
    jobs.execute(f"""UPDATE jobs SET notes = '{{"{SECRET}": 1, "{SECRET}": 2}}' WHERE id = 2""")
    assert "key 2" in quietly("plan", jobs.url, "--check", "--report", "report.md", code=1)
    assert "key 2" in quietly("copy", jobs.url, target_url, code=1)
    jobs.execute(f"""UPDATE jobs SET notes = '{{"{SECRET}": 1}}'""")
    quietly("copy", jobs.url, target_url, code=0)
    jobs.execute(f"""UPDATE jobs SET notes = '{{"{SECRET}": 2}}', worker = '{SECRET}'""")
    assert "notes" in quietly("compare", jobs.url, target_url, "--deep", code=1)
    for command in ("status", "explain", "verify"):
        quietly(command, target_url, code=0)
    quietly("plan", jobs.url, code=0)
    own = [name for name in target.list_collection_names() if name != "jobs"]
    assert SECRET not in str([list(target[name].find()) for name in own])
    assert SECRET not in Path("report.md").read_text() + Path("qmigrate.toml").read_text()


@pytest.mark.parametrize("condition", ["card::int > 0", "complain(card)", "card::regclass > 0"])
def test_a_servers_error_does_not_quote_the_row(jobs, target_url, condition):
    jobs.execute("""
        CREATE FUNCTION complain(text) RETURNS boolean LANGUAGE plpgsql
        AS $$ BEGIN RAISE 'bad: %', $1; END $$
    """)
    plan_with_rows(jobs, "jobs", condition)
    assert "PostgreSQL answered" in quietly("copy", jobs.url, target_url, code=None)


def test_duplicates_and_misfits_name_only_keys(jobs, target, target_url):
    run("copy", jobs.url, target_url)
    run("cutover", jobs.url, target_url)
    target.jobs.drop_indexes()
    target.jobs.update_many({}, {"$set": {"card": SECRET}})
    quietly("bootstrap", target_url, code=1)
    quietly("verify", target_url, "--data", "--junit", "junit.xml", code=1)
    assert SECRET not in Path("junit.xml").read_text()
    target.jobs.update_many({}, {"$set": {"card": None}})
    target.jobs.update_one({"_id": 2}, {"$set": {"words": f"'{SECRET}"}})
    assert "key 2" in quietly("rollback", jobs.url, target_url, "--write-back", code=1)
    assert "words" in quietly("compare", jobs.url, target_url, "--deep", code=1)


def test_a_workers_log_does_not_quote_the_job(jobs, target_url):
    Path("charging.py").write_text("def run(job):\n    int(job.document['card'])\n")
    run("copy", jobs.url, target_url)
    run("cutover", jobs.url, target_url, "--no-fence")
    said = run("work", target_url, "jobs", "charging:run", "--until-empty").output
    assert "failed: ValueError" in said and SECRET not in said
