"""Where a pass's tasks run: in this process, in processes that cannot outlive it, or on Dask."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier

import psutil

from qmigrate.errors import AccessDenied, LockBusy, QmigrateError
from qmigrate.runtime.client import Database
from qmigrate.source.interface import GatheredSnapshot
from qmigrate.transfer.dispatch import as_finished
from qmigrate.transfer.tasks import Outcome, Task, run_task, run_task_elsewhere

_WORTH_PROCESSES = 24 * 1024 * 1024  # below this, starting them takes longer than the work
_MOST_BY_DEFAULT = 8  # each holds a connection to a production source
_MOST_ON_DASK = 32

_everyone: Barrier  # in a worker process


@dataclass(frozen=True)
class Effort:
    """How hard a pass may work."""

    workers: int | None = None
    max_rate: float | None = None  # rows a second
    scheduler: str | None = None  # a Dask cluster's address

    @classmethod
    def of(cls, workers: int | None, max_rate: float | None, scheduler: str | None) -> "Effort":
        """Checks the cluster, if there is one, before anything has changed."""
        if not (scheduler := scheduler and scheduler.strip()):
            return cls(workers, max_rate)
        from qmigrate.transfer.dask_cluster import count_threads  # an extra

        threads = count_threads(scheduler)
        return cls(workers or min(threads, _MOST_ON_DASK), max_rate, scheduler)

    def workers_for(self, size: int) -> int:
        if self.workers:
            return self.workers
        cores = len(psutil.Process().cpu_affinity() or ()) if psutil.LINUX else os.cpu_count()
        return min(cores or 1, _MOST_BY_DEFAULT) if size > _WORTH_PROCESSES else 1


def run_tasks(
    tasks: list[Task],
    workers: int,
    db: Database | None,
    target_url: str | None,
    say: Callable[[str], None],
    scheduler: str | None = None,
) -> Generator[tuple[Task, list[Outcome]], None, None]:
    """Each task with its outcomes, as they finish."""
    if scheduler:
        from qmigrate.transfer.dask_cluster import run_on_dask

        yield from run_on_dask(scheduler, tasks, workers, target_url)
        return
    if workers > 1 and tasks:
        with _processes(workers) as executor:
            if _gathered(executor, workers, tasks[0].snapshot, say):
                yield from as_finished(
                    lambda task: executor.submit(run_task_elsewhere, task, target_url),
                    tasks,
                    2 * workers,
                )
                return
    yield from ((task, run_task(task, db)) for task in tasks)


def _gathered(
    executor: Executor, workers: int, snapshot: object, say: Callable[[str], None]
) -> bool:
    """Whether all workers now see one instant."""
    if not isinstance(snapshot, GatheredSnapshot):
        return True

    def in_each(step: Callable[[], None]) -> None:
        for future in [executor.submit(_with_the_others, step) for _ in range(workers)]:
            future.result()

    in_each(snapshot.connect)  # first, so that writers do not wait for processes to start
    try:
        with snapshot.writers_held():
            in_each(snapshot.begin)
    except (AccessDenied, LockBusy) as reason:
        say(f"Reading with one worker. Several need a moment without writes, and {reason}.")
        return False
    return True


def _with_the_others(step: Callable[[], None]) -> None:
    _everyone.wait()  # so that no process takes two of these
    step()


@contextmanager
def _processes(count: int) -> Iterator[Executor]:
    context = multiprocessing.get_context("spawn")  # a fork would share the open connections
    others = set(multiprocessing.active_children())
    executor = ProcessPoolExecutor(count, context, _become_worker, (context.Barrier(count),))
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


def _become_worker(everyone: Barrier) -> None:
    global _everyone
    _everyone = everyone
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    gc.freeze()
    gc.set_threshold(100_000)  # batches are many objects and no cycles
    # Once it has freed a block this large, glibc keeps batches' memory instead of faulting it in.
    bytes(30 * 1024 * 1024)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
