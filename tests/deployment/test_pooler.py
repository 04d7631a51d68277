"""PgBouncer in transaction mode, and a server that is impatient with its sessions."""

from contextlib import closing

import psycopg
import pytest

import qmigrate
from qmigrate.runtime.phase import read_phase
from qmigrate.source.postgres.connection import connect
from support import ledger
from support.commands import finish, run
from support.filtering import plan_with_rows
from support.moves import following, leftovers
from support.pgbouncer import PgBouncer

POOL = 4
SESSION = """
    SELECT name, source || setting FROM pg_settings WHERE name <> 'application_name'
    UNION ALL SELECT name, statement FROM pg_prepared_statements
    UNION ALL SELECT 'temporary', relname FROM pg_class WHERE relnamespace = pg_my_temp_schema()
    UNION ALL SELECT 'lock', locktype FROM pg_locks WHERE locktype = 'advisory'
"""


@pytest.fixture
def jobs(source):
    """In a database whose settings would break a move that did not pin its own."""
    source.execute(f"""
        {ledger.SCHEMA};
        ALTER TABLE jobs ADD wait interval DEFAULT '-1 day 2 hours',
            ADD cost float8 DEFAULT 0.123456789012;
        INSERT INTO jobs (ticket) SELECT generate_series(1, 40)
    """)
    settings = {
        "statement_timeout": "250ms",
        "idle_in_transaction_session_timeout": "250ms",
        "default_transaction_isolation": "serializable",
        "DateStyle": "ISO, DMY",
        "IntervalStyle": "sql_standard",
        "TimeZone": "Asia/Tokyo",
        "extra_float_digits": "-5",
        "quote_all_identifiers": "on",
        "array_nulls": "off",
    }
    if source.major >= 17:
        settings["transaction_timeout"] = "400ms"
    for name, value in settings.items():
        source.execute(f"ALTER DATABASE {source.connection.info.dbname} SET {name} = '{value}'")
    return source


def sessions(url):
    """The state of each connection in the pool, as the application finds it."""
    clients = [psycopg.connect(url, prepare_threshold=None) for _ in range(POOL)]
    for client in clients:
        client.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        if client.info.server_version >= 170_000:
            client.execute("SET LOCAL transaction_timeout = 0")
    states = [set(client.execute(SESSION)) for client in clients]
    for client in clients:
        client.rollback()
        client.close()
    return states


def test_a_move_through_the_pooler_leaves_its_connections_as_they_were(jobs, target, target_url):
    with PgBouncer(jobs.url, default_pool_size=POOL) as pooler:
        url = f"{pooler.url}?pgbouncer=true"
        before = sessions(pooler.url)

        def step(*arguments):
            run(*arguments)
            assert sessions(pooler.url) == before

        step("plan", url, "--check")
        step("copy", url, target_url, "--workers", 2, "--max-rate", 60)
        step("compare", url, target_url, "--deep")
        run("compare", jobs.url, target_url)
        step("cutover", url, target_url)
        qmigrate.connect(target).insert("jobs", {"ticket": 0})
        step("rollback", url, target_url, "--write-back")
    assert jobs.value("SELECT count(*) FROM jobs") == 41
    assert not leftovers(jobs)


@pytest.mark.parametrize("ignored", ["", "replication"])
def test_following_names_the_pooler_before_anything_changes(jobs, target, target_url, ignored):
    with PgBouncer(jobs.url, default_pool_size=POOL, ignore_startup_parameters=ignored) as pooler:
        before = sessions(pooler.url)
        assert "PgBouncer" in run("copy", pooler.url, target_url, "--follow", code=2).stderr
        assert sessions(pooler.url) == before
    assert read_phase(target) == "none"
    assert not leftovers(jobs)


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "statement"},
        {"default_pool_size": 1, "query_wait_timeout": 0.2},
    ],
)
def test_a_poolers_own_limit_is_named(jobs, target_url, settings):
    with PgBouncer(jobs.url, **settings) as pooler:
        assert "pooler" in run("copy", pooler.url, target_url, code=4).stderr


def test_a_pooler_that_ends_idle_transactions_is_named(jobs, target_url):
    with PgBouncer(jobs.url, idle_transaction_timeout=0.2) as pooler:
        said = run("copy", pooler.url, target_url, "--workers", 2, "--max-rate", 40, code=4).stderr
    assert "pooler" in said


def test_time_outs_do_not_break_a_slow_live_move(jobs, target, target_url):
    name = jobs.connection.info.dbname
    jobs.execute(f"ALTER DATABASE {name} SET idle_session_timeout = '250ms'")
    with following(jobs.url, target, target_url, "--max-rate", 40) as follower:
        with PgBouncer(jobs.url) as pooler:
            assert "PgBouncer" in run("cutover", pooler.url, target_url, code=2).stderr
        assert follower.poll() is None
        jobs.execute("INSERT INTO jobs (ticket) VALUES (0)")
        run("cutover", jobs.url, target_url)
        assert "again" not in finish(follower).stderr
    run("compare", jobs.url, target_url, "--deep")


def test_a_fence_sees_each_commit_whatever_the_default_isolation(jobs):
    with PgBouncer(jobs.url) as pooler:
        for url in (jobs.url, pooler.url):
            with closing(connect(url)) as connection, connection.transaction():
                ((before,),) = connection.execute("SELECT count(*) FROM public.jobs")
                jobs.execute("INSERT INTO jobs (ticket) VALUES (%s)", [-before])
                ((after,),) = connection.execute("SELECT count(*) FROM public.jobs")
            assert after == before + 1


def test_a_statement_may_outlast_the_time_out(jobs, target, target_url):
    plan_with_rows(jobs, "jobs", "pg_sleep(0.02) IS NOT NULL")
    run("copy", jobs.url, target_url)
    assert target.jobs.count_documents({}) == 40
