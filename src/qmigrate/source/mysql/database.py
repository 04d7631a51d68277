"""One MySQL database, behind the source interface."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager

from qmigrate.catalog.layout import Layout
from qmigrate.errors import UsageError
from qmigrate.plan.model import Selection
from qmigrate.source.interface import Snapshot
from qmigrate.source.live import Feed, Fence, WriteBack
from qmigrate.source.mysql.connection import Connection, mysql_errors
from qmigrate.source.mysql.fence import MySqlFence
from qmigrate.source.mysql.fence_record import identity_of
from qmigrate.source.mysql.snapshot import take_snapshot
from qmigrate.source.mysql.url import Address

_INSTEAD = {
    "--follow": (
        "Run `qmigrate copy`, then `qmigrate cutover`, which catches up once more behind its "
        "fence; --dry-run estimates that pause."
    ),
    "--write-back": (
        "`qmigrate rollback` alone works while both sides are equal. Otherwise stop MongoDB's "
        "writers, and first make the changes that `qmigrate compare` lists in the fenced tables, "
        "whose names begin with _qmigrate_."
    ),
    "--scheduler": "Its workers must begin their snapshots together, so use --workers.",
    "--deep": "`qmigrate compare` without it checks every row and field.",
}


class MySqlSource:
    def __init__(self, address: Address) -> None:
        self._address = address

    def errors(self) -> AbstractContextManager[None]:
        return mysql_errors()

    def require(self, option: str) -> None:
        raise _unsupported(option)

    def identity(self) -> str:
        """MySQL gives replicas no common id, so each counts as a database of its own."""
        with closing(Connection(self._address)) as connection:
            return identity_of(connection)

    def snapshot(self, selection: Selection) -> AbstractContextManager[Snapshot]:
        return take_snapshot(self._address, selection)

    def feed(self, migration: str, say: Callable[[str], None]) -> Feed:
        raise _unsupported("--follow")

    @contextmanager
    def fence(self, migration: str, term: int) -> Iterator[Fence]:
        with closing(Connection(self._address)) as connection:
            yield MySqlFence(connection, migration, term)

    def write_back(
        self, migration: str, term: int, layouts: list[Layout], patience: float
    ) -> AbstractContextManager[WriteBack]:
        raise _unsupported("--write-back")


def _unsupported(option: str) -> UsageError:
    return UsageError(f"{option} is not supported for MySQL. {_INSTEAD[option]}")
