"""A SQL database of any engine, chosen by its URL."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from qmigrate.catalog.layout import Layout
from qmigrate.errors import UsageError
from qmigrate.plan.model import Selection
from qmigrate.source.interface import Snapshot
from qmigrate.source.live import Feed, Fence, WriteBack


class Source(Protocol):
    def errors(self) -> AbstractContextManager[None]:
        """Inside it, the driver's errors become qmigrate's."""

    def require(self, option: str) -> None:
        """Raise unless the engine supports --follow, --deep or --write-back."""

    def identity(self) -> str:
        """The same for every URL and replica of one database, and for no other."""

    def snapshot(self, selection: Selection) -> AbstractContextManager[Snapshot]: ...

    def feed(self, migration: str, say: Callable[[str], None]) -> Feed: ...

    def fence(self, migration: str, term: int) -> AbstractContextManager[Fence]:
        """`term` is the mover's lease's: a later one outranks it."""

    def write_back(
        self, migration: str, term: int, layouts: list[Layout], patience: float
    ) -> AbstractContextManager[WriteBack]: ...

    def was_committed(self, receipt: str) -> bool: ...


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
