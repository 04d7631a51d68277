"""Keeping an executor supplied with tasks."""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from typing import TypeVar

from qmigrate.transfer.tasks import Task

Result = TypeVar("Result")

_QUIET_SECONDS = 1


def as_finished(
    submit: Callable[[Task], Future[Result]],
    tasks: list[Task],
    at_once: int,
    when_quiet: Callable[[], object] = lambda: None,
) -> Iterator[tuple[Task, Result]]:
    """Each task with its result, once, however often the executor ran it."""
    waiting = iter(tasks)
    running: dict[Future[Result], Task] = {}
    while True:
        for task in islice(waiting, at_once - len(running)):
            running[submit(task)] = task
        if not running:
            return
        done, _ = wait(running, _QUIET_SECONDS, FIRST_COMPLETED)
        for future in done:
            yield running.pop(future), future.result()
        if not done:
            when_quiet()
