"""What a SQL engine offers to the rest of qmigrate."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from qmigrate.catalog.layout import Layout, Rows
from qmigrate.catalog.model import Catalog
from qmigrate.plan.model import Selection
from qmigrate.source.slices import Slice, Span

BATCH_BYTES = 2 * 1024 * 1024  # a batch also ends here, which bounds a worker's memory


class Reader(Protocol):
    def read(self, layout: Layout, part: Slice, batch_rows: int) -> Iterator[Rows]: ...


class SharedSnapshot(Protocol):
    """A picklable way for any worker to see what the snapshot's holder sees."""

    def open(self) -> AbstractContextManager[Reader]: ...


class Snapshot(Protocol):
    """The whole database at one instant, held for as long as its context is open."""

    @property
    def catalog(self) -> Catalog: ...

    @property
    def shared(self) -> SharedSnapshot: ...

    @property
    def fenced(self) -> str | None:
        """The id of the migration whose cutover has fenced the source, if any has."""

    def size(self, layout: Layout) -> int:
        """Roughly, in bytes."""

    def spans(self, layout: Layout, size: int) -> list[Span]:
        """Spans of about `size` bytes that hold each of the table's rows once."""


class Source(Protocol):
    def identity(self) -> str:
        """The same for every URL and replica of one database, and for no other."""

    def snapshot(self, selection: Selection) -> AbstractContextManager[Snapshot]: ...
