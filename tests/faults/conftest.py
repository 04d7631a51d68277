import pytest

from qmigrate.sandbox.postgres import Postgres
from support import ledger
from support.commands import run
from support.trio import Trio


@pytest.fixture(scope="module")
def trio():
    with Trio() as members:
        yield members


@pytest.fixture(scope="module")
def postgres():
    """One that may be crashed. It then loses whatever no commit has flushed."""
    with Postgres(fsync="off", wal_writer_delay="10s") as server:
        yield server


@pytest.fixture
def urls(source, target_url):
    """Of a queue of ten jobs and a table with no key, copied."""
    source.execute(f"""{ledger.SCHEMA}; INSERT INTO jobs (ticket) SELECT generate_series(1, 10);
        CREATE TABLE trail (line text); INSERT INTO trail VALUES ('first')
    """)
    run("copy", source.url, target_url)
    return source.url, target_url
