"""Slices on a real Dask cluster."""

import os
import re
import signal
from collections import Counter
from urllib.parse import urlsplit

import pytest

from support.commands import finish, run, start, wait_until
from support.dask import dask_cluster

ROWS = 12_000
KEYED = f"""
    CREATE TABLE jobs (id int PRIMARY KEY, body text);
    INSERT INTO jobs SELECT n, md5(n::text) FROM generate_series(1, {ROWS}) AS n
"""
# Equal rows, at equal addresses in two partitions.
KEYLESS = f"""
    CREATE TABLE jobs (side int, body text) PARTITION BY LIST (side);
    CREATE TABLE even PARTITION OF jobs FOR VALUES IN (0);
    CREATE TABLE odd PARTITION OF jobs FOR VALUES IN (1);
    INSERT INTO jobs SELECT n % 2, md5((n % 7)::text) FROM generate_series(1, {ROWS}) AS n
"""
SECRET = "hunter2hunter2"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with dask_cluster(tmp_path_factory.mktemp("dask"), 2) as cluster:
        yield cluster


@pytest.fixture
def dask(cluster):
    cluster.add_workers(2 - len(cluster.client.nthreads()))
    yield cluster
    assert SECRET not in cluster.logs()


@pytest.fixture
def arguments(source, target_url, dask):
    """Both URLs hold a secret that the servers have no use for."""
    parts = urlsplit(source.url)
    given = f"{parts.query}&sslpassword={SECRET}".lstrip("&")
    joint = "&" if "?" in target_url else "?"
    return (
        parts._replace(query=given).geturl(),
        f"{target_url}{joint}appname={SECRET}",
        "--scheduler",
        dask.address,
        "--json",
    )


def test_workers_copy_catch_up_and_compare(source, target, dask, arguments):
    source.execute(KEYED + "; CREATE TABLE empty (n int)")
    before = dask.client.run(lambda dask_worker: dask_worker.state.executed_count)

    assert run("copy", *arguments).json["written"] == ROWS

    after = dask.client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert all(after[worker] > before[worker] for worker in after)
    source.execute("""
        DELETE FROM jobs WHERE id <= 3; UPDATE jobs SET body = '' WHERE id IN (10, 11);
        INSERT INTO jobs VALUES (0, 'new')
    """)
    found = run("compare", *arguments, code=1).json
    assert (found["extra"], found["different"], found["missing"]) == (3, 2, 1)
    caught_up = run("copy", *arguments).json
    assert (caught_up["removed"], caught_up["written"]) == (3, 3)
    run("compare", *arguments[:2])


@pytest.mark.parametrize("schema", [KEYED, KEYLESS], ids=["keyed", "keyless"])
def test_a_killed_workers_slice_is_run_again_under_the_same_snapshot(
    source, target, dask, arguments, schema
):
    source.execute(schema + "; CREATE TABLE kept AS SELECT * FROM jobs LIMIT 0")
    before = Counter(dask.starts())
    copy = start("copy", *arguments, "--max-rate", 6000)
    wait_until(lambda: target.jobs.count_documents({}) > 1000)  # more than one worker's first batch
    victim, _ = wait_until(dask.running).popitem()
    os.kill(victim, signal.SIGKILL)
    source.execute("INSERT INTO kept SELECT * FROM jobs; DELETE FROM jobs")

    result = finish(copy).json

    assert (result["read"], result["written"], result["removed"]) == (ROWS, ROWS, 0)
    assert target.jobs.count_documents({}) == ROWS
    starts = Counter(dask.starts()) - before
    assert max(starts.values()) == 2
    assert all(re.fullmatch(r"qmigrate_slice-[-0-9a-f]+", task) for task in starts)
    source.execute("INSERT INTO jobs SELECT * FROM kept; DELETE FROM kept")
    assert run("compare", *arguments, "--deep").json["read"] == ROWS
    run("copy", *arguments[:2])  # which would refuse if the recorded digest were wrong


def test_workers_stop_when_the_command_is_killed(source, target, dask, arguments):
    source.execute(KEYED)
    copy = start("copy", *arguments, "--max-rate", 200)
    wait_until(lambda: target.jobs.count_documents({}))

    copy.kill()
    finish(copy, code=None)

    written = target.jobs.count_documents({})
    wait_until(lambda: not dask.running())
    on_their_way = 2 * 8 * 26  # at most: workers, batches, rows
    assert target.jobs.count_documents({}) <= written + on_their_way
    run("copy", *arguments)
    run("compare", *arguments[:2])


def test_a_follower_shuts_the_cluster_out_after_its_first_copy(source, target, arguments):
    source.execute(KEYED)

    def token():
        assert copy.poll() is None, finish(copy, code=None).output
        return (target["_qmigrate"].find_one("migration") or {}).get("mover", {}).get("token")

    source.execute("BEGIN; SELECT pg_current_xact_id()")  # the slot, and so the copy, waits for it
    copy = start("copy", *arguments, "--follow")
    try:
        given_to_workers = wait_until(token)
        source.execute("COMMIT")
        wait_until(lambda: token() != given_to_workers)
        source.execute("UPDATE jobs SET body = 'followed' WHERE id = 1")
        wait_until(lambda: target.jobs.find_one({"_id": 1, "body": "followed"}))
        run("compare", *arguments)
        run("cutover", *arguments[:2])
        finish(copy)
    finally:
        copy.kill()


def test_a_workers_error_reaches_the_command_and_not_the_logs(source, dask, arguments, tmp_path):
    source.execute(KEYED)
    run("plan", source.url)
    plan = tmp_path / "qmigrate.toml"
    plan.write_text(
        plan.read_text().replace('table = "jobs"', 'table = "jobs"\nrows = "body::int > 0"')
    )
    error = run("copy", *arguments, code=2).json["error"]
    assert "On a Dask worker: public.jobs cannot be read" in error
    assert "c4ca4238" not in error + dask.logs()


def test_a_worker_that_cannot_load_a_task_logs_no_secret(source, dask, arguments):
    source.execute(KEYED)
    (broken,) = dask.add_workers(1, "--preload", "import sys; sys.modules['qmigrate'] = None")
    try:
        copy = start("copy", *arguments)
        wait_until(lambda: "Failed to deserialize b" in dask.logs())
        assert finish(copy).json["written"] == ROWS
    finally:
        broken.kill()
    wait_until(lambda: len(dask.client.nthreads()) == 2)


def test_mysql_is_refused(mysql, target, target_url, dask):
    refusal = run("copy", mysql.url, target_url, "--scheduler", dask.address, code=2).stderr
    assert "--scheduler is not supported for MySQL" in refusal
    assert target.list_collection_names() == []


@pytest.mark.parametrize("address", ["nonsense", f"postgresql://ada:{SECRET}@db/app", "tcp://a:b"])
def test_a_malformed_address_is_refused_unquoted(source, target_url, address):
    refusal = run("copy", source.url, target_url, "--scheduler", address, code=2).stderr
    assert "tcp://HOST:PORT" in refusal and SECRET not in refusal


def test_a_cluster_without_workers_or_scheduler_ends_the_command(
    source, target, target_url, tmp_path, monkeypatch
):
    source.execute(KEYED)
    monkeypatch.setattr("qmigrate.transfer.dask_cluster.WORKER_SECONDS", 0.1)
    with dask_cluster(tmp_path, 0) as dask:
        arguments = source.url, target_url, "--scheduler", dask.address
        assert "no worker" in run("copy", *arguments, code=4).stderr
        assert target.list_collection_names() == []
        dask.add_workers(1)
        copy = start("copy", *arguments, "--max-rate", 200)
        wait_until(lambda: target.jobs.count_documents({}))
        dask.scheduler.kill()
        assert "cannot be reached" in finish(copy, code=4).stderr
