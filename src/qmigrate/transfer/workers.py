"""Where a pass's tasks run: in this process, or in worker processes that cannot outlive it."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import (
    FIRST_COMPLETED,
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    wait,
)
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import psutil

from qmigrate.errors import QmigrateError
from qmigrate.runtime.client import Database
from qmigrate.transfer.tasks import Outcome, Task, run_task, run_task_elsewhere

_WORTH_PROCESSES = 24 * 1024 * 1024  # below this, starting them takes longer than the work
_MOST_BY_DEFAULT = 8  # each holds a connection to a production source


@dataclass(frozen=True)
class Effort:
    """How hard a pass may work."""

    workers: int | None = None
    max_rate: float | None = None  # rows a second

    def workers_for(self, size: int) -> int:
        if self.workers:
            return self.workers
        cores = len(psutil.Process().cpu_affinity() or ()) if psutil.LINUX else os.cpu_count()
        return min(cores or 1, _MOST_BY_DEFAULT) if size > _WORTH_PROCESSES else 1


def run_tasks(
    tasks: list[Task], workers: int, db: Database | None, target_url: str | None
) -> Generator[tuple[Task, list[Outcome]], None, None]:
    """Each task with its outcomes, as they finish."""
    if workers == 1:
        yield from ((task, run_task(task, db)) for task in tasks)
        return
    waiting = iter(tasks)
    with _processes(workers) as executor:
        running: dict[Future[list[Outcome]], Task] = {}
        while True:
            for task in islice(waiting, 2 * workers - len(running)):
                running[executor.submit(run_task_elsewhere, task, target_url)] = task
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()


@contextmanager
def _processes(count: int) -> Iterator[Executor]:
    context = multiprocessing.get_context("spawn")  # a fork would share the open connections
    others = set(multiprocessing.active_children())
    executor = ProcessPoolExecutor(count, context, _become_worker)
    try:
        yield executor
    except BrokenExecutor:
        raise QmigrateError(
            "A worker process died, perhaps for lack of memory. Run the command again."
        ) from None
    finally:
        # After a failure, none may go on writing.
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        executor.shutdown(cancel_futures=True)


def _become_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    gc.freeze()
    gc.set_threshold(100_000)  # batches are many objects and no cycles
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
