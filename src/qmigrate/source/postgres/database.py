"""One PostgreSQL database, behind the source interface."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager

from qmigrate.catalog.layout import Layout
from qmigrate.plan.model import Selection
from qmigrate.source.interface import Snapshot
from qmigrate.source.live import Feed, Fence, WriteBack
from qmigrate.source.postgres.connection import connect, reflecting
from qmigrate.source.postgres.failures import postgres_errors
from qmigrate.source.postgres.feed import PostgresFeed
from qmigrate.source.postgres.fence import PostgresFence
from qmigrate.source.postgres.snapshot import take_snapshot
from qmigrate.source.postgres.write_back import writing_back


class PostgresSource:
    def __init__(self, conninfo: str) -> None:
        self._conninfo = conninfo

    def errors(self) -> AbstractContextManager[None]:
        return postgres_errors()

    def require(self, option: str) -> None:
        """PostgreSQL supports every option, but a pooler in front of it may not."""
        if option == "--follow":
            with closing(connect(self._conninfo)) as connection:
                if connection.pooled:
                    connect(self._conninfo, replication="database").close()

    def identity(self) -> str:
        with closing(connect(self._conninfo)) as connection:
            ((cluster, name),) = connection.execute(
                "SELECT system_identifier, current_database() FROM pg_control_system()"
            )
        return f"postgresql:{cluster}/{name}"

    def snapshot(self, selection: Selection) -> AbstractContextManager[Snapshot]:
        return take_snapshot(self._conninfo, selection)

    def feed(self, migration: str, say: Callable[[str], None]) -> Feed:
        return PostgresFeed(self._conninfo, migration, say)

    def fence(self, migration: str, term: int) -> AbstractContextManager[Fence]:
        return self._fence(migration, term)

    @contextmanager
    def write_back(
        self, migration: str, term: int, layouts: list[Layout], patience: float
    ) -> Iterator[WriteBack]:
        with (
            self._fence(migration, term) as fence,
            writing_back(fence, layouts, patience) as writer,
        ):
            yield writer

    @contextmanager
    def _fence(self, migration: str, term: int) -> Iterator[PostgresFence]:
        with closing(connect(self._conninfo)) as connection, reflecting(connection) as wrapped:
            yield PostgresFence(connection, wrapped, migration, term)
