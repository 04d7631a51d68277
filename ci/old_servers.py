"""Servers that are too old get a clear refusal. They are large, so only ci/versions runs this."""

import pytest

from qmigrate.sandbox.mongo import Mongod
from qmigrate.sandbox.postgres import Postgres
from support.commands import run


def test_postgres_13():
    with Postgres("13") as server:
        said = run("plan", server.url(), code=2).stderr
    assert "This is PostgreSQL 13, and qmigrate needs 14 or newer" in said


@pytest.mark.parametrize("version", ["4.2", "5.0"])  # the driver itself refuses the first
@pytest.mark.parametrize("command", ["status", "verify"])
def test_old_mongodb(version, command):
    with Mongod(version=version) as server:
        assert "older than 6.0" in run(command, server.url("app"), code=2).stderr
