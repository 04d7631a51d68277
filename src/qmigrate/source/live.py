"""What a SQL engine offers for moving a running queue: a change feed, a fence, and a way back."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from qmigrate.catalog.layout import Layout
from qmigrate.plan.model import Selection
from qmigrate.source.interface import Reader, Snapshot, TextRow
from qmigrate.source.slices import Key


@dataclass
class Changes:
    """Which keys changed, by collection. It says nothing of how."""

    keys: dict[str, set[Key]] = field(default_factory=dict)
    parents: dict[str, set[Key]] = field(default_factory=dict)  # whose owner may have changed
    transactions: set[int] = field(default_factory=set)
    position: int = 0  # everything before it is in these changes or in earlier ones


class Stream(Protocol):
    def drain(self) -> Iterator[Changes]:
        """Everything that was committed before this call, in batches of bounded size."""

    def reader_for(self, changes: Changes) -> AbstractContextManager[Reader]:
        """A reader that already sees these changes."""

    def confirm(self, changes: Changes) -> None: ...

    def fingerprint(self) -> str:
        """Quick, and different after any DDL that could change a feed's `shape`."""

    def storage(self) -> dict[str, str]:
        """By collection; different after TRUNCATE or a rewrite, which name no keys."""

    def retained_bytes(self) -> int: ...


class Feed(Protocol):
    def check(self, layouts: list[Layout]) -> None:
        """Raise, with the exact SQL or setting, if something that following needs is missing."""

    def uncovered(self, layouts: list[Layout]) -> dict[str, str]:
        """The collections that it cannot follow, and why."""

    def shape(self, layouts: list[Layout]) -> str:
        """Differs once the tables are no longer the ones that it was created for."""

    def is_intact(self) -> bool: ...

    def create(
        self, layouts: list[Layout], selection: Selection
    ) -> AbstractContextManager[Snapshot]:
        """Start afresh. The feed begins exactly where the snapshot ends."""

    def stream(self, layouts: list[Layout]) -> AbstractContextManager[Stream]: ...

    def drop(self) -> None: ...


@dataclass(frozen=True)
class QueueTable:
    layout: Layout
    running: Mapping[str, Any]  # a MongoDB filter; empty where no field tells a running job


@dataclass(frozen=True)
class RunningJobs:
    table: str
    count: int
    keys: list[str]  # of the first few

    def __str__(self) -> str:
        return f"{self.table}: {self.count:,}, with keys {', '.join(self.keys)}"


class Fence(Protocol):
    """Each change is durable, is safe to repeat, and is refused to an outdated mover."""

    def state(self) -> Literal["open", "gated", "closed"]:
        """Raises if the source is fenced for another migration."""

    def check(self, layouts: list[Layout]) -> None:
        """Raise unless the role may fence these tables."""

    def running(self, queues: list[QueueTable]) -> list[RunningJobs]: ...

    def gate(self, queues: list[QueueTable], patience: float) -> None:
        """Block new claims, and nothing else."""

    def close(
        self, layouts: list[Layout], queues: list[QueueTable], patience: float, *, idle: bool
    ) -> list[RunningJobs]:
        """Shut out every writer and claimer. With `idle`, running jobs stop it and are returned."""

    def sequences(self) -> dict[str, int]:
        """The next value of each."""

    def lift(self, patience: float) -> None: ...


@dataclass(frozen=True)
class Edit:
    """One row to bring back."""

    layout: Layout
    action: Literal["insert", "update", "delete"]
    key: Key  # with no key, a deleted row's address and leaf
    values: TextRow
    label: str  # the key as a person would look it up


class WriteBack(Protocol):
    """One transaction, which commits when its context ends.

    It also lifts the fence, so it has committed exactly if the fence's state is "open".
    """

    def apply(self, edits: Iterable[Edit]) -> Sequence[tuple[str, str, str]]:
        """The table, key and reason of each edit that SQL refuses."""

    def advance_sequences(self, positions: Mapping[str, int]) -> None: ...

    def count(self, layout: Layout) -> int: ...
