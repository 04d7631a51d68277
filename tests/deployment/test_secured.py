"""SCRAM and TLS on both sides, with the privileges that docs/deployment.md lists."""

import json
import os
import re
from pathlib import Path
from urllib.parse import quote

import psutil
import pytest

import qmigrate
from qmigrate.cli.app import app
from qmigrate.runtime.phase import read_phase
from support import ledger
from support.commands import finish, run, start, wait_until, workers_of
from support.moves import following, leftovers
from support.secured import PASSWORD, secured_servers

PAGE = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text()
(SQL,), (ROLE,) = (re.findall(rf"```{kind}\n(.*?)```", PAGE, re.DOTALL) for kind in ("sql", "js"))
GRANTS = {re.match(r"-- (\w+)", part)[1]: part for part in SQL.split("\n\n")}
TABLE = [
    (command, re.findall(r"\w+", postgres), re.findall(r"\w+", mongo))
    for command, postgres, mongo in re.findall(
        r"^\| `(.*?)`.*?\|(.*?)\|(.*?)\|$", PAGE.split("## Privileges")[1].split("```")[0], re.M
    )
]
ARGUMENTS = {"work": ["jobs", "builtins:id", "--until-empty"], "delete": ["jobs", "1"]}


@pytest.fixture(scope="module")
def servers(pytestconfig):
    option = pytestconfig.option
    with secured_servers(option.postgres_version, option.mongo_version) as servers:
        servers.source.execute(f"""
            CREATE ROLE app_owner;
            REVOKE ALL ON DATABASE app FROM PUBLIC;
            REVOKE ALL ON SCHEMA public FROM PUBLIC;
            GRANT ALL ON SCHEMA public TO app_owner;
            SET ROLE app_owner;
            {ledger.SCHEMA};
            INSERT INTO jobs (ticket) SELECT generate_series(1, 20);
            RESET ROLE
        """)
        servers.client.app.command(json.loads(ROLE.strip().removeprefix("db.runCommand(")[:-1]))
        yield servers


def allow(servers, grants, roles):
    servers.source.execute("""
        REVOKE app_owner FROM mover;
        ALTER ROLE mover NOREPLICATION;
        REVOKE ALL ON DATABASE app FROM mover;
        REVOKE ALL ON SCHEMA public FROM mover;
        REVOKE ALL ON ALL TABLES IN SCHEMA public FROM mover;
        REVOKE ALL ON ALL SEQUENCES IN SCHEMA public FROM mover
    """)
    for name in grants:
        servers.source.execute(GRANTS[name])
    servers.client.app.command("updateUser", "mover", roles=roles)


def test_the_table_has_every_command():
    listed = {command.split()[0] for command, _, _ in TABLE}
    assert listed == {each.name for each in app.registered_commands} - {"demo", "db:verify"}


def test_each_command_works_with_its_privileges_and_not_with_fewer(servers):
    source, target, db = servers.source_url(), servers.target_url(), servers.client.app
    for command, grants, roles in TABLE:
        name, *options = command.split()
        urls = [source] * bool(grants) + [target] * bool(roles)
        arguments = [name, *urls, *options, *ARGUMENTS.get(name, ())]
        leave_work_for(command, db)
        phase = read_phase(db)
        if roles:
            allow(servers, grants, ["read"] if roles == ["readWrite"] else roles[:-1])
            assert_no_password(run(*arguments, code=4).output)
        if grants:
            allow(servers, grants[:-1], roles)
            assert_no_password(run(*arguments, code=4).output)
        assert read_phase(db) == phase, f"{command} was refused only half-way"
        allow(servers, grants, roles)
        if command == "copy --follow":
            with following(source, db, target) as follower:
                servers.source.execute("INSERT INTO jobs (ticket) VALUES (0)")
                wait_until(lambda: db.jobs.find_one({"ticket": 0}))
                follower.terminate()  # the next step takes its privileges away
                assert_no_password(finish(follower).output)
            continue
        assert_no_password(run(*arguments).output)
        stored = servers.source.rows("SELECT description FROM pg_description WHERE objoid > 16383")
        assert_no_password(f"{stored} {list(db['_qmigrate'].find())}")
        if name == "rollback":
            assert not leftovers(servers.source)
            servers.client.drop_database("app")
            run("copy", source, target)
    assert_no_password(Path("qmigrate.toml").read_text())
    assert servers.source.value("SELECT count(*) FROM jobs WHERE status = 'done'") == 20
    assert db["_qmigrate"].find_one("migration")["phase"] == "live"


def leave_work_for(command, db):
    """With nothing to write, these would need no right to."""
    if command == "bootstrap":
        db.jobs.drop_indexes()
    if command == "sweep":
        queue = qmigrate.connect(db).queue("jobs")
        queue.enqueue({"ticket": -1})
        queue.claim("gone")
        db.jobs.update_one({"ticket": -1}, [{"$set": {"_lease.deadline": "$$NOW"}}])


def assert_no_password(text):
    assert PASSWORD[:4] not in text


@pytest.fixture
def ready(servers):
    servers.client.drop_database("app")
    allow(servers, ["reading"], ["readWrite"])
    yield servers
    servers.set_password(PASSWORD)


@pytest.mark.parametrize("password", [PASSWORD, "123/a?b=c", "a@b/c", "100%ab", "'\"\\;$x"])
def test_a_password_works_typed_or_escaped(ready, password):
    ready.set_password(password)
    for typed in (password, quote(password, safe="")):
        run("plan", ready.source_url(typed), "--no-rows")
        run("status", ready.target_url(typed))


def test_libpq_finds_the_password_by_itself(ready, monkeypatch):
    url = ready.source_url().replace(f":{PASSWORD}@", "@")
    monkeypatch.setenv("PGPASSFILE", "pgpass")
    assert "PGPASSWORD" in run("plan", url, code=4).stderr
    Path("pgpass").touch(0o600)
    Path("pgpass").write_text("*:*:*:mover:" + PASSWORD.replace(":", "\\:"))
    run("plan", url)


@pytest.mark.parametrize(
    ("command", "change", "named"),
    [
        ("plan", {"password": f"{PASSWORD}x"}, "Check the user and the password"),
        ("plan", {"options": "sslmode=disable"}, "Check sslmode"),
        ("plan", {"options": "sslmode=verify-full&sslrootcert=system"}, "as sslrootcert"),
        ("plan", {"options": "sslmode=verify-full&sslrootcert=absent"}, "as sslrootcert"),
        ("status", {"password": f"{PASSWORD}x"}, "refused the user or password"),
        ("status", {"options": "serverSelectionTimeoutMS=400"}, "add tls=true"),
        ("status", {"options": "serverSelectionTimeoutMS=400&tls=true"}, "as tlsCAFile"),
    ],
)
def test_a_refusal_names_its_cause(ready, command, change, named):
    url = (ready.source_url if command == "plan" else ready.target_url)(**change)
    result = run(command, url, "--json", code=4)
    assert named in result.json["error"]
    assert_no_password(result.output)


def test_no_worker_has_a_password_in_its_arguments(ready):
    urls = {"QMIGRATE_SOURCE_URL": ready.source_url(), "QMIGRATE_TARGET_URL": ready.target_url()}
    process = start("copy", "--workers", 2, "--max-rate", 20, env=os.environ | urls)
    wait_until(lambda: workers_of(process))
    family = psutil.Process(process.pid).children(recursive=True)
    assert_no_password(str([each.cmdline() for each in family]))
    assert_no_password(finish(process).output)
