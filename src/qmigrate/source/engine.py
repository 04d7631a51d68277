"""Choosing the engine that a source URL names."""

from collections.abc import Iterator
from contextlib import contextmanager

from qmigrate.errors import UsageError
from qmigrate.source.interface import Source


@contextmanager
def open_source(url: str) -> Iterator[Source]:
    """Inside the block, the driver's errors become qmigrate's."""
    url = url.strip()
    scheme, separator, _ = url.partition("://")
    engine = scheme.lower().partition("+")[0] if separator else "postgresql"  # libpq's keywords
    if engine == "mongodb":
        raise UsageError("The source is a MongoDB URL. Give the SQL source first, then the target.")
    if engine not in ("postgres", "postgresql"):
        raise UsageError("The source must be a postgresql:// URL, or libpq keywords.")

    from qmigrate.source.postgres.connection import conninfo_of, postgres_errors
    from qmigrate.source.postgres.database import PostgresSource

    with postgres_errors():
        yield PostgresSource(conninfo_of(url))
