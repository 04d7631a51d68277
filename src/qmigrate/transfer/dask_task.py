"""A task on a Dask worker, which may run it twice, and which outlives the command."""

import pickle
import struct
import time
from contextlib import nullcontext
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from distributed import get_worker

from qmigrate.codec.elements import ID, OBJECT_ID
from qmigrate.codec.encoder import Batch
from qmigrate.errors import QmigrateError, UsageError
from qmigrate.runtime.client import open_database
from qmigrate.transfer.failover import target_errors
from qmigrate.transfer.tasks import Outcome, Piece, Task, run_task

RELEASE = version("qmigrate")

_ROW_ID = struct.Struct(">IHIH")  # an ObjectId: the time, then the row's leaf, block and slot
_ID_AT = 4 + len(OBJECT_ID + ID)


class Sealed:
    """A task and its URLs. Dask logs a failed task's arguments, and a pickle that will not load.

    So this has no telling repr, and its content travels beside the pickle, not inside it.
    """

    def __init__(self, release: str, content: bytes) -> None:
        self.release, self.content = release, bytes(content)

    @classmethod
    def of(cls, task: Task, target_url: str | None) -> "Sealed":
        return cls(RELEASE, pickle.dumps((task, target_url, int(time.time()))))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sealed, (self.release, pickle.PickleBuffer(self.content))


def qmigrate_slice(sealed: Sealed) -> list[Outcome] | QmigrateError:
    """Dask names the task after this. Errors are returned, since it logs those that are raised."""
    if sealed.release != RELEASE:
        return UsageError(f"A Dask worker has qmigrate {RELEASE}. Install {sealed.release} there.")
    try:
        return _run(*pickle.loads(sealed.content))
    except QmigrateError as error:
        return type(error)(f"On a Dask worker: {error}", **error.details)
    except Exception as error:  # its text may quote a row
        return QmigrateError(
            f"A Dask worker failed with {type(error).__name__}. Run the command again, and without "
            "--scheduler if it fails again."
        )


def _run(task: Task, target_url: str | None, sealed_at: int) -> list[Outcome]:
    # Not kept between tasks: the worker is not ours, and must not hold on to a login.
    with open_database(target_url) if target_url else nullcontext() as db, target_errors():

        def admit(piece: Piece, batch: Batch) -> Batch:
            _require_uncancelled()
            keyless = task.action == "write" and not piece.layout.collection.key
            return _named_by_address(piece, batch, sealed_at) if keyless else batch

        # An earlier run may have written part of any piece, and may even be writing still.
        pieces = [replace(piece, onto_nothing=False) for piece in task.pieces]
        outcomes = run_task(replace(task, pieces=pieces), db, admit)
    for piece, outcome in zip(task.pieces, outcomes, strict=True):
        if piece.onto_nothing:  # so this pass wrote whatever is there, in one run or another
            outcome.result.written, outcome.hashes = outcome.result.present, []
    return outcomes


def _require_uncancelled() -> None:
    """Dask cancels the tasks of a client that has gone, but cannot stop one that has begun.

    Where the command's machine vanishes and closes no connection, the lease stops the writes.
    """
    worker = get_worker()
    running = worker.state.tasks.get(worker.get_current_task())
    if running is None or running.state == "cancelled":
        raise QmigrateError("The task was cancelled. Run the command again.")


def _named_by_address(piece: Piece, batch: Batch, sealed_at: int) -> Batch:
    """Rows with no key get the same ObjectIds in every run, and so can be written twice."""
    leaf = piece.layout.table.leaves.index(piece.span.leaf)
    documents = [
        document[:_ID_AT]
        + _ROW_ID.pack(sealed_at, leaf, *map(int, address[1:-1].split(b",")))
        + document[_ID_AT + _ROW_ID.size :]
        for document, address in zip(batch.documents, batch.addresses, strict=True)
    ]
    return replace(batch, documents=documents)
