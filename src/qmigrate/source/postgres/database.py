"""One PostgreSQL database, behind the source interface."""

from contextlib import AbstractContextManager, closing

from qmigrate.plan.model import Selection
from qmigrate.source.interface import Snapshot
from qmigrate.source.postgres.connection import connect
from qmigrate.source.postgres.snapshot import take_snapshot


class PostgresSource:
    def __init__(self, conninfo: str) -> None:
        self._conninfo = conninfo

    def identity(self) -> str:
        with closing(connect(self._conninfo)) as connection:
            ((cluster, name),) = connection.execute(
                "SELECT system_identifier, current_database() FROM pg_control_system()"
            )
        return f"postgresql:{cluster}/{name}"

    def snapshot(self, selection: Selection) -> AbstractContextManager[Snapshot]:
        return take_snapshot(self._conninfo, selection)
