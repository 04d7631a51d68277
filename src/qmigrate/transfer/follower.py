"""Keeping the target level: the feed says which keys changed, and their rows are read again."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from pymongo.errors import PyMongoError

from qmigrate.catalog.layout import Layout, layouts_of
from qmigrate.catalog.model import Catalog
from qmigrate.errors import AccessDenied, LockBusy, PlanError, Unreachable, Unsafe, UsageError
from qmigrate.plan.model import Plan
from qmigrate.runtime.expiry import server_time
from qmigrate.source.interface import Reader
from qmigrate.source.live import Changes, Feed, Stream
from qmigrate.source.slices import Key
from qmigrate.transfer.agreement import write_batch
from qmigrate.transfer.failover import answered, is_passing
from qmigrate.transfer.keyed import descendants, paths_to, rows_with_keys
from qmigrate.transfer.move import Move
from qmigrate.transfer.mover import Mover
from qmigrate.transfer.passes import write_pass
from qmigrate.transfer.results import TableResult
from qmigrate.translate.drift import drift

_BUSY_SECONDS, _IDLE_SECONDS = 0.1, 0.4  # from one round to the next
_SECONDS_BETWEEN_REPORTS = 10
_SECONDS_BETWEEN_RETRIES = 1


class SchemaChanged(Unsafe):
    def __init__(self) -> None:
        super().__init__(
            "The source's tables, columns, partitions or replica identities have changed, which "
            "the change feed does not carry. Update the plan if you have one, and run "
            "`qmigrate copy --follow` again."
        )


def fits(feed: Feed, record: dict[str, object], catalog: Catalog, plan: Plan) -> bool:
    return not drift(catalog, plan) and feed.shape(layouts_of(catalog, plan)) == record.get("shape")


def storage_records(storage: dict[str, str]) -> list[list[str]]:
    """As pairs, since a collection's name may hold a dot."""
    return [list(pair) for pair in storage.items()]


class Follower:
    def __init__(
        self, move: Move, mover: Mover, feed: Feed, plan: Plan, layouts: list[Layout]
    ) -> None:
        self.applied = 0
        self.touched: dict[str, set[Key]] | None = None  # set it, and changed keys gather there
        self._move, self._mover, self._feed, self._plan = move, mover, feed, plan
        self._layouts = {layout.name: layout for layout in layouts}
        self._record = dict(mover.record["feed"])
        self._connections = ExitStack()
        self._stream: Stream | None = None
        self._fingerprint: str | None = None
        self._turn = threading.Lock()

    @property
    def refusals(self) -> int:
        return int(self._record["refusals"])

    def drain(self) -> None:
        """Apply everything that was committed before this call."""
        with self._turn:
            try:
                with self._move.source.errors():
                    self._drain()
            except BaseException as error:
                self.close()  # the next stream starts again from what was confirmed
                if isinstance(error, PlanError):  # a column that the query names may be gone
                    self._check_schema()
                raise

    def run(self, should_stop: Callable[[], bool], *, report: bool = True) -> None:
        """Drain again and again, through restarts of either server."""
        say, reported, trouble = self._move.progress.step, 0.0, None
        while not should_stop():
            started, before = time.monotonic(), self.applied
            try:
                self.drain()
            except (Unreachable, LockBusy, PyMongoError) as error:
                if isinstance(error, AccessDenied) or (
                    isinstance(error, PyMongoError) and not is_passing(error)
                ):
                    raise
                if trouble is not type(error):
                    cause = (
                        "MongoDB cannot be reached"
                        if isinstance(error, PyMongoError)
                        else str(error).split(". ")[0]
                    )
                    say(f"{cause}. Trying again until it works.")
                trouble, reported = type(error), 0.0
                time.sleep(_SECONDS_BETWEEN_RETRIES)
                continue
            lag, trouble = time.monotonic() - started, None
            if report and started > reported + _SECONDS_BETWEEN_REPORTS:
                reported, retained = started, self._record["retained_bytes"] / 1e6
                say(
                    f"Following: lag {lag:.2f} s, {self.applied:,} changed rows, {retained:,.1f} "
                    f"MB of WAL retained"
                )
            time.sleep(max(0, (_BUSY_SECONDS if self.applied > before else _IDLE_SECONDS) - lag))

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """A failure ends the thread, and shows at the caller's next `drain`."""
        stop = threading.Event()

        def run() -> None:
            with suppress(Exception):
                self.run(stop.is_set, report=False)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def reader(self) -> AbstractContextManager[Reader]:
        """Straight after a `drain`, on its connection."""
        assert self._stream is not None
        return self._stream.reader_for(Changes())

    def take_touched(self) -> dict[str, set[Key]]:
        with self._turn:
            touched, self.touched = self.touched or {}, {}
        return touched

    def close(self) -> None:
        self._stream = None
        self._connections.close()

    def _drain(self) -> None:
        if self._stream is None:
            # Opening the stream throws its last reader out, so the lease must be ours. And what a
            # failed round wrote is now on a majority, or gone for good.
            self._mover.update()
            if not self._feed.is_intact():
                raise Unsafe(
                    "The replication slot is gone, or has lost its WAL. Run `qmigrate copy "
                    "--follow` again, which catches up from a new snapshot."
                )
            self._check_schema()
            self._stream = self._connections.enter_context(
                self._feed.stream(list(self._layouts.values()))
            )
        with answered():
            stream, level_at = self._stream, server_time(self._move.db)
        for changes in stream.drain():
            if changes.keys:
                self._apply(stream, changes)
            stream.confirm(changes)
        if (fingerprint := stream.fingerprint()) != self._fingerprint:
            self._check_schema()
            self._fingerprint = fingerprint
        self._copy_rewritten(stream)
        self._save(level_at=level_at, retained_bytes=stream.retained_bytes())

    def _apply(self, stream: Stream, changes: Changes) -> None:
        target_of, lease = self._move.setting.target, self._mover.token
        with stream.reader_for(changes) as reader:
            for name, keys in changes.keys.items():
                layout = self._layouts[name]
                for batch, gone in rows_with_keys(reader, layout, keys):
                    self._note(write_batch(target_of(layout), layout, batch, lease, gone=gone))
                self.applied += len(keys)
                if self.touched is not None:
                    self.touched.setdefault(name, set()).update(keys)
            for name, keys in changes.parents.items():
                for layout in self._followed():
                    for hops in paths_to(layout, self._layouts[name].table):
                        for batch in descendants(reader, layout, hops, keys):
                            self._note(write_batch(target_of(layout), layout, batch, lease))

    def _copy_rewritten(self, stream: Stream) -> None:
        known = dict(self._record["storage"])
        if stream.storage() == known:
            return
        with self._move.source.snapshot(self._plan.source) as snapshot:
            storage = stream.storage()  # the snapshot's locks hold it still
            rewritten = [
                self._layouts[name].table for name in storage if storage[name] != known.get(name)
            ]
            stale = [
                layout
                for layout in self._followed()
                if any(layout.table is table or paths_to(layout, table) for table in rewritten)
            ]
            self._move.progress.step(
                f"Truncated or rewritten: {', '.join(t.label for t in rewritten)}"
            )
            for result in write_pass(self._move.setting, snapshot, stale, self._mover.token):
                self._note(result)
        self._save(storage=storage_records(storage))

    def _check_schema(self) -> None:
        try:
            with self._move.source.snapshot(self._plan.source) as snapshot:
                if fits(self._feed, self._record, snapshot.catalog, self._plan):
                    return
        except UsageError:  # a table that the plan names is gone
            pass
        raise SchemaChanged

    def _followed(self) -> list[Layout]:
        return [
            each for name, each in self._layouts.items() if name not in self._record["uncovered"]
        ]

    def _note(self, result: TableResult) -> None:
        for refusal in result.refusals:
            self._move.progress.step(f"Refused: {refusal} Remedy: {refusal.remedy}.")
        if result.refused:  # stored before the change is confirmed, so that a cutover sees it
            self._save(refusals=self.refusals + result.refused)

    def _save(self, **fields: object) -> None:
        self._mover.update(feed=self._record | fields)
        self._record |= fields
