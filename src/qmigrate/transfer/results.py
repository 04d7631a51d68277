"""What a pass found and did, for one collection or a part of it."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from qmigrate.codec.encoder import Refusal
from qmigrate.transfer.digest import Digest

MAX_NAMED = 1000  # for each collection; further rows are only counted
EVERY = 2**62


@dataclass(frozen=True)
class Difference:
    kind: Literal["missing", "extra", "different", "expired"]
    id: bytes  # the _id element
    fields: tuple[str, ...] = ()
    version: int = 0  # a hash of what the source held


@dataclass
class TableResult:
    collection: str
    read: int = 0
    written: int = 0
    removed: int = 0
    refused: int = 0
    missing: int = 0
    extra: int = 0
    different: int = 0
    expired: int = 0
    in_motion: int = 0  # kept changing while following, so could not be judged
    present: int = 0  # rows that have a document, equal or not
    digest: Digest = field(default_factory=Digest)
    refusals: list[Refusal] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)

    @property
    def unequal(self) -> int:
        return self.missing + self.extra + self.different + self.refused

    def __str__(self) -> str:
        counts = f"{self.missing:,} missing, {self.extra:,} extra, {self.different:,} different"
        return f"{self.collection}: {counts}"

    def keep(self, differences: list[Difference]) -> None:
        """Replace a complete list of differences, and count them again."""
        self.differences = differences
        for kind in ("missing", "extra", "different", "expired"):
            setattr(self, kind, sum(each.kind == kind for each in differences))

    def add(self, other: "TableResult", most_differences: int = MAX_NAMED) -> None:
        for name, value in vars(other).items():
            if isinstance(value, int | Digest):
                setattr(self, name, getattr(self, name) + value)
        self.refusals += other.refusals[: MAX_NAMED - len(self.refusals)]
        self.differences += other.differences[: max(0, most_differences - len(self.differences))]


class Progress(Protocol):
    def step(self, message: str) -> None:
        """Something that a person watching should know."""

    def begin(self, title: str, sizes: dict[str, int]) -> None:
        """A pass starts over collections of these sizes in bytes."""

    def advance(self, collection: str, size: int, rows: int) -> None: ...

    def end(self) -> None: ...


class Silent:
    def step(self, message: str) -> None: ...
    def begin(self, title: str, sizes: dict[str, int]) -> None: ...
    def advance(self, collection: str, size: int, rows: int) -> None: ...
    def end(self) -> None: ...


SILENT = Silent()
