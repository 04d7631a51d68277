"""Real servers for every test. A server that cannot be had fails the tests that need it."""

import uuid
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings
from pymongo import MongoClient

from qmigrate.runtime.client import CODEC
from qmigrate.sandbox.mongo import Mongo
from qmigrate.sandbox.mysql import MySql
from qmigrate.sandbox.postgres import Postgres
from support.databases import mongo_url_of, mysql_database, postgres_database

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--servers", choices=["sandbox", "docker"], default="sandbox")
    parser.addoption("--postgres-url", help="a superuser's URL on a running PostgreSQL")
    parser.addoption("--mysql-url", help="root's URL on a running MySQL")
    parser.addoption("--mongo-url", help="the URL of a running MongoDB replica set")
    parser.addoption("--postgres-version", default="17")
    parser.addoption("--mysql-version", default="8.4")
    parser.addoption("--mongo-version", default="8.0")


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """No test sees another's ./qmigrate.toml, or the developer's URLs."""
    monkeypatch.chdir(tmp_path)
    for name in ("QMIGRATE_SOURCE_URL", "QMIGRATE_TARGET_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(scope="session")
def postgres_server(pytestconfig):
    """A superuser's URL."""
    option = pytestconfig.option
    if option.postgres_url:
        yield option.postgres_url
    elif option.servers == "docker":
        from testcontainers.postgres import PostgresContainer

        container = PostgresContainer(f"postgres:{option.postgres_version}", driver=None)
        with container.with_command("postgres -c wal_level=logical"):
            yield container.get_connection_url()
    else:
        with Postgres(option.postgres_version, fsync="off") as server:
            yield server.url()


@pytest.fixture(scope="session")
def mysql_server(pytestconfig):
    """Root's URL. The server's zone is not UTC, so that no test passes by that accident."""
    option = pytestconfig.option
    if option.mysql_url:
        yield option.mysql_url
    elif option.servers == "docker":
        from testcontainers.mysql import MySqlContainer

        container = MySqlContainer(f"mysql:{option.mysql_version}", "pymysql", username="root")
        with container.with_command("--default-time-zone=+09:00"):
            yield container.get_connection_url()
    else:
        quick = {"sync_binlog": "0", "innodb_flush_log_at_trx_commit": "0"}
        with MySql(option.mysql_version, default_time_zone="+09:00", **quick) as server:
            yield server.url()


@pytest.fixture(scope="session")
def mongo_server(pytestconfig):
    """The URL of a replica set."""
    option = pytestconfig.option
    if option.mongo_url:
        yield option.mongo_url
    elif option.servers == "docker":
        from support.docker import mongo_container

        with mongo_container(option.mongo_version) as url:
            yield url
    else:
        with Mongo("--setParameter=enableTestCommands=1", version=option.mongo_version) as server:
            yield server.url()


@pytest.fixture(scope="session")
def mongo_client(mongo_server):
    with MongoClient(mongo_server) as client:
        yield client


@pytest.fixture
def new_source(postgres_server):
    """Makes empty PostgreSQL databases; takes the options of CREATE DATABASE."""
    with ExitStack() as stack:
        yield lambda options="": stack.enter_context(postgres_database(postgres_server, options))


@pytest.fixture
def source(new_source):
    return new_source()


@pytest.fixture
def new_mysql(mysql_server):
    """Makes empty MySQL databases."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(mysql_database(mysql_server))


@pytest.fixture
def mysql(new_mysql):
    return new_mysql()


@pytest.fixture(params=["postgres", "mysql"])
def new_either(request):
    """Runs the test on each engine."""
    return request.getfixturevalue("new_mysql" if request.param == "mysql" else "new_source")


@pytest.fixture
def either(new_either):
    return new_either()


@pytest.fixture
def target(mongo_client):
    """An empty MongoDB database."""
    name = f"test_{uuid.uuid4().hex[:12]}"
    yield mongo_client.get_database(name, codec_options=CODEC)
    mongo_client.drop_database(name)


@pytest.fixture
def target_url(mongo_server, target):
    return mongo_url_of(mongo_server, target.name)
