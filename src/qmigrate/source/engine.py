"""A SQL database of any engine, chosen by its URL."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Protocol

from qmigrate.catalog.layout import Layout
from qmigrate.errors import UsageError
from qmigrate.plan.model import Selection
from qmigrate.source.interface import Snapshot
from qmigrate.source.live import Feed, Fence, WriteBack
from qmigrate.urls import unwrapped


class Source(Protocol):
    def errors(self) -> AbstractContextManager[None]:
        """Inside it, the driver's errors become qmigrate's."""

    def require(self, option: str) -> None:
        """Raise unless the engine supports --follow, --deep or --write-back."""

    def identity(self) -> str:
        """The same for every URL of one database, if possible its replicas', and for no other."""

    def snapshot(self, selection: Selection) -> AbstractContextManager[Snapshot]: ...

    def feed(self, migration: str, say: Callable[[str], None]) -> Feed: ...

    def fence(self, migration: str, term: int) -> AbstractContextManager[Fence]:
        """`term` is the mover's lease's: a later one outranks it."""

    def write_back(
        self, migration: str, term: int, layouts: list[Layout], patience: float
    ) -> AbstractContextManager[WriteBack]: ...


@contextmanager
def open_source(url: str) -> Iterator[Source]:
    """Inside the block, the driver's errors become qmigrate's."""
    url = unwrapped(url)
    scheme, separator, _ = url.partition("=")[0].partition("://")
    scheme = scheme.lower().removeprefix("jdbc:")
    engine = scheme.partition("+")[0] if separator else "postgresql"  # libpq's keywords
    if engine == "mongodb":
        raise UsageError("The source is a MongoDB URL. Give the SQL source first, then the target.")
    if engine == "mariadb":
        raise UsageError("qmigrate reads PostgreSQL and MySQL 8, but not MariaDB.")
    if engine not in ("postgres", "postgresql", "mysql", "mysql2"):
        raise UsageError("The source must be a postgresql:// or mysql:// URL, or libpq keywords.")
    source = _mysql(url) if engine.startswith("mysql") else _postgres(url)
    with source.errors():
        yield source


def _mysql(url: str) -> Source:
    if not find_spec("pymysql"):
        raise UsageError("A MySQL source needs the mysql extra: pip install 'qmigrate[mysql]'")

    from qmigrate.source.mysql.database import MySqlSource
    from qmigrate.source.mysql.url import address_of

    return MySqlSource(address_of(url))


def _postgres(url: str) -> Source:
    from qmigrate.source.postgres.database import PostgresSource
    from qmigrate.source.postgres.url import conninfo_of

    return PostgresSource(conninfo_of(url))
