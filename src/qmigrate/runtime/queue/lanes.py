"""Running handlers. Lanes take jobs from one buffer and report outcomes; they never use MongoDB."""

import asyncio
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from qmigrate.errors import UsageError
from qmigrate.runtime.queue.job import Job

Handler = Callable[[Job], Any]


class Outcome(NamedTuple):
    job: Job
    seconds: float | None  # None: it was not started
    error: BaseException | None = None


class Lanes:
    """A job leaves the buffer once, to a lane or to `take_back`, so it is run or handed back."""

    def __init__(self, handler: Handler, count: int, wake: Callable[[], None]) -> None:
        self.outcomes: deque[Outcome] = deque()
        self._handler = handler
        self._count = count
        self._wake = wake
        self._buffer: SimpleQueue[Job | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._abandoned = False
        self.halts_on_failure = False  # so that the job's retry is not overtaken

    def give(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._buffer.put(job)

    def take_back(self) -> list[Job]:
        jobs = []
        with suppress(Empty):
            while job := self._buffer.get_nowait():
                jobs.append(job)
        return jobs

    def close(self, *, wait: bool) -> None:
        for _ in self._threads:
            self._buffer.put(None)
        for thread in self._threads if wait else ():
            thread.join()

    def abandon(self) -> None:
        """Start nothing more, cancel what can be cancelled, and report nothing more."""
        self.take_back()
        self._abandoned = True
        self.close(wait=False)

    def _spawn(self, run: Callable[[], None]) -> None:
        thread = threading.Thread(target=run, name="qmigrate-handler", daemon=True)
        thread.start()
        self._threads.append(thread)

    def _report(self, outcome: Outcome) -> None:
        if not self._abandoned:
            self.outcomes.append(outcome)
            if outcome.error is not None and self.halts_on_failure:
                self.outcomes.extend([Outcome(job, None) for job in self.take_back()])
        if self._buffer.empty():  # until then, outcomes gather into a batch
            self._wake()


class ThreadLanes(Lanes):
    def give(self, jobs: list[Job]) -> None:
        super().give(jobs)
        for _ in range(min(len(jobs), self._count - len(self._threads))):
            self._spawn(self._run)

    def _run(self) -> None:
        while job := self._buffer.get():
            began = time.monotonic()
            if began >= job.safe_until:  # this process stalled, and the job may be another's
                self._report(Outcome(job, None))
                continue
            error = None
            try:
                result = self._handler(job)
                if result is not None and inspect.isawaitable(result):
                    asyncio.run(_wait_for(result))  # an async function behind a plain wrapper
            except BaseException as raised:  # sys.exit() too fails the job, not the lane
                error = raised
            self._report(Outcome(job, time.monotonic() - began, error))


class AsyncLanes(Lanes):
    """Tasks on one event loop, which lives as long as the worker does."""

    def __init__(self, handler: Handler, count: int, wake: Callable[[], None]) -> None:
        super().__init__(handler, count, wake)
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._spawn(self._run)

    def give(self, jobs: list[Job]) -> None:
        super().give(jobs)
        self._loop.call_soon_threadsafe(self._fill)

    def close(self, *, wait: bool) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._threads[0].join(None if wait else 1)  # a moment for cancelled handlers to tidy up

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())

    def _fill(self) -> None:
        for _ in range(min(self._count - len(self._tasks), self._buffer.qsize())):
            self._tasks.add(self._loop.create_task(self._lane()))

    async def _lane(self) -> None:
        with suppress(Empty):
            while not self._closing.is_set() and (job := self._buffer.get_nowait()):
                # A task for each job, so that its context and its cancellation stay its own.
                await asyncio.wait([asyncio.create_task(self._handle(job))])
        self._tasks.discard(asyncio.current_task())

    async def _handle(self, job: Job) -> None:
        began = time.monotonic()
        if began >= job.safe_until:
            self._report(Outcome(job, None))
            return
        error = None
        try:
            await self._handler(job)
        except BaseException as raised:
            error = raised
        self._report(Outcome(job, time.monotonic() - began, error))


def open_lanes(handler: Handler, count: int, wake: Callable[[], None]) -> Lanes:
    check_handler(handler)
    is_async = any(map(inspect.iscoroutinefunction, (handler, type(handler).__call__)))
    return (AsyncLanes if is_async else ThreadLanes)(handler, count, wake)


def check_handler(handler: Handler) -> None:
    if not callable(handler):
        raise UsageError("The handler must be a function that takes the job.")
    forms = (handler, type(handler).__call__)
    if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in forms):
        raise UsageError("The handler is a generator, so calling it runs nothing. Remove `yield`.")
    try:
        inspect.signature(handler).bind(None)
    except TypeError:
        raise UsageError("The handler must take one argument, the job.") from None
    except ValueError:
        pass  # some built-in functions have no signature


async def _wait_for(result: Awaitable[object]) -> None:
    await result
