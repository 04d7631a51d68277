"""What a SQL engine offers for reading."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

from qmigrate.catalog.layout import Layout, Rows
from qmigrate.catalog.model import Catalog
from qmigrate.source.slices import Key, Slice, Span

TextRow: TypeAlias = Mapping[str, str | None]  # SQL text by column; None is NULL

BATCH_BYTES = 2 * 1024 * 1024  # a batch also ends here, which bounds a worker's memory


class Reader(Protocol):
    def read(self, layout: Layout, part: Slice, batch_rows: int) -> Iterator[Rows]: ...

    def unequal_fields(
        self, layout: Layout, keys: list[Key], rows: Sequence[TextRow]
    ) -> dict[int, tuple[str, ...]]:
        """By position, the fields in which the database finds these rows unlike its own."""

    def checksum(self, layout: Layout, rows: Sequence[TextRow] | None = None) -> int:
        """The database's sum of hashes over these rows, or else over the table's."""


class SharedSnapshot(Protocol):
    """A picklable way for any worker to see what the snapshot's holder sees."""

    def open(self) -> AbstractContextManager[Reader]: ...


class GatheredSnapshot(ABC):
    """A shared snapshot that cannot be exported, so worker processes must begin theirs together.

    Each calls `connect`, and then `begin` while the holder has writers held off. What it opens
    afterwards is its own view, which all of them share.
    """

    @abstractmethod
    def connect(self) -> None: ...

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def writers_held(self) -> AbstractContextManager[None]:
        """Raises AccessDenied or LockBusy, with a clause that says why, if they cannot be."""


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
