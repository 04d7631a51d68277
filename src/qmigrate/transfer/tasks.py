"""One worker's share of a pass. It needs nothing but its arguments, so it can run anywhere."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from qmigrate.catalog.layout import Layout
from qmigrate.codec.encoder import Batch, encode_rows
from qmigrate.runtime.client import Database, connect_database
from qmigrate.source.interface import SharedSnapshot
from qmigrate.source.slices import Span
from qmigrate.transfer.agreement import compare_batch, tally, write_batch
from qmigrate.transfer.deep import judge_documents
from qmigrate.transfer.digest import Hashes, content_hashes, hashes_of
from qmigrate.transfer.failover import target_errors, through_failover
from qmigrate.transfer.results import MAX_NAMED, TableResult
from qmigrate.transfer.target import Target

_BATCH_ROWS = 10_000
_NAME_BYTES = 4 * 1024 * 1024  # of field names in a batch: NULLs are small in SQL but not in BSON
# While MongoDB takes these, the next batch is read and encoded.
_BATCHES_IN_FLIGHT, _BYTES_IN_FLIGHT = 8, 2 * 1024 * 1024
_NEAR_SECONDS, _MORE_WHEN_FAR = 0.005, 4
# What a document costs the server beyond its bytes. More large inserts at once only contend.
_DOCUMENT_WEIGHT = 300


@dataclass(frozen=True)
class Piece:
    layout: Layout
    span: Span
    onto_nothing: bool = False


@dataclass(frozen=True)
class Task:
    action: Literal["write", "compare", "screen", "judge"]
    snapshot: SharedSnapshot
    pieces: list[Piece]
    lease: str = ""  # the mover's token
    rows_per_second: float | None = None
    most_differences: int = MAX_NAMED
    expiring: bool = False  # whether TTL has been at work


@dataclass
class Outcome:
    result: TableResult
    hashes: list[Hashes] = field(default_factory=list)  # of keys, or with no key of contents


Admit = Callable[[Piece, Batch], Batch]


def batch_rows(layout: Layout) -> int:
    return min(_BATCH_ROWS, _NAME_BYTES // sum((len(s.field) + 2 for s in layout.slots), 1))


class _Pace:
    """Holds a task to its rate, if it has one."""

    def __init__(self, rate: float | None) -> None:
        self._rate, self._due = rate, time.monotonic()

    def batch_rows(self, layout: Layout) -> int:
        most = batch_rows(layout)
        return min(most, int(self._rate / 4) + 1) if self._rate else most

    def wait(self, rows: int) -> None:
        if self._rate:
            self._due += rows / self._rate
            time.sleep(max(0, self._due - time.monotonic()))


def run_task(
    task: Task, db: Database | None, admit: Admit = lambda _, batch: batch
) -> list[Outcome]:
    """An outcome for each piece."""
    outcomes = [Outcome(TableResult(piece.layout.name)) for piece in task.pieces]
    if task.action == "judge":
        assert db is not None
        _judge(task, db, admit, outcomes)
    else:
        _move(task, db, admit, outcomes)
    return outcomes


def run_task_elsewhere(task: Task, target_url: str | None) -> list[Outcome]:
    """In another process. Errors are translated here: a driver's own can quote a row."""
    with target_errors():
        return run_task(task, _database(target_url) if target_url else None)


_database = cache(connect_database)


def _move(task: Task, db: Database | None, admit: Admit, outcomes: list[Outcome]) -> None:
    in_flight: deque[tuple[Outcome, int, Future[TableResult]]] = deque()
    pace = _Pace(task.rows_per_second)
    most_bytes = _BYTES_IN_FLIGHT * (_MORE_WHEN_FAR if db is not None and _is_far(db) else 1)

    def collect() -> None:
        outcome, _, future = in_flight.popleft()
        outcome.result.add(future.result(), task.most_differences)

    with task.snapshot.open() as reader, ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as senders:
        for piece, outcome in zip(task.pieces, outcomes, strict=True):
            for rows in reader.read(piece.layout, piece.span, pace.batch_rows(piece.layout)):
                batch = admit(piece, encode_rows(piece.layout, rows))
                if task.action != "screen" and not piece.onto_nothing:
                    keyed = bool(piece.layout.collection.key)
                    outcome.hashes.append(
                        hashes_of(batch.ids) if keyed else content_hashes(batch.documents)
                    )
                while (
                    len(in_flight) >= _BATCHES_IN_FLIGHT
                    or sum(size for _, size, _ in in_flight) > most_bytes
                ):
                    collect()
                size = sum(map(len, batch.documents), _DOCUMENT_WEIGHT * len(batch.documents))
                in_flight.append((outcome, size, senders.submit(_settle, task, db, piece, batch)))
                pace.wait(len(rows.starts))
        while in_flight:
            collect()


def _judge(task: Task, db: Database, admit: Admit, outcomes: list[Outcome]) -> None:
    """The encoder only finds the documents. A compare has shown that its keys reach them all."""
    pace = _Pace(task.rows_per_second)
    with task.snapshot.open() as reader:
        for piece, outcome in zip(task.pieces, outcomes, strict=True):
            layout, keys = piece.layout, piece.layout.keys_only()
            target = Target(db, layout.name)
            # All read first, since the same connection judges.
            for rows in list(reader.read(keys, piece.span, pace.batch_rows(layout))):
                ids = admit(piece, encode_rows(keys, rows)).ids
                found = through_failover()(judge_documents, reader, target, layout, ids)
                outcome.result.add(found, task.most_differences)
                pace.wait(len(ids))


def _is_far(db: Database) -> bool:
    """Then a worker would idle through each round trip, unless it sends ahead."""
    servers = db.client.topology_description.known_servers
    return any((each.round_trip_time or 0) > _NEAR_SECONDS for each in servers if each.is_writable)


def _settle(task: Task, db: Database | None, piece: Piece, batch: Batch) -> TableResult:
    layout = piece.layout
    if db is None or (task.action == "compare" and not layout.collection.key):
        return tally(layout, batch)
    target = Target(db, layout.name)
    if task.action == "compare":
        return compare_batch(target, layout, batch, expiring=task.expiring)
    return write_batch(target, layout, batch, task.lease, onto_nothing=piece.onto_nothing)
