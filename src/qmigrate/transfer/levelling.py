"""The ways in which a cutover makes sure that the target is level with the source."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

from qmigrate.catalog.layout import Layout, layouts_of
from qmigrate.codec.decoder import decode_key
from qmigrate.errors import CheckFailed
from qmigrate.plan.model import Plan
from qmigrate.runtime.bootstrap import finish_load
from qmigrate.runtime.phase import Phase
from qmigrate.source.slices import Key
from qmigrate.transfer.compare import compare_in_motion, compare_keys, wait_for_follower
from qmigrate.transfer.copy import begin_copy
from qmigrate.transfer.failover import through_failover
from qmigrate.transfer.follower import Follower
from qmigrate.transfer.move import Move, listing
from qmigrate.transfer.mover import Mover
from qmigrate.transfer.passes import compare_pass, write_pass
from qmigrate.transfer.results import TableResult
from qmigrate.transfer.tampering import digest_records, require_untouched

_MOST_ROUNDS, _FEW_ROWS = 6, 100


class Rehearsal(Protocol):
    def before_pause(self) -> AbstractContextManager[None]: ...

    def estimate(self) -> float:
        """The pause, in seconds."""


class Levelling(Protocol):
    def before_pause(self) -> AbstractContextManager[None]:
        """The long checks, while the source still takes writes."""

    def in_pause(self) -> None:
        """Returns only if the target equals the source."""


class ByComparing:
    """For a source that the user has stopped; not `strict`, for rehearsing a pass."""

    def __init__(self, move: Move, mover: Mover, plan: Plan, *, strict: bool) -> None:
        self._move, self._mover, self._plan, self._strict = move, mover, plan, strict
        self._seconds = 0.0

    @contextmanager
    def before_pause(self) -> Iterator[None]:
        move, started = self._move, time.monotonic()
        with move.source.snapshot(self._plan.source) as snapshot:
            layouts = layouts_of(snapshot.catalog, move.plan_to_check(snapshot.catalog))
            results = compare_pass(move.setting, snapshot, layouts)
        self._seconds = time.monotonic() - started
        if self._strict:
            require_equal(results)
        else:
            require_equal([each for each in results if each.refused])
            require_untouched(move.db, self._mover.record, [each.collection for each in results])
        yield

    def in_pause(self) -> None:
        """There is no pause."""

    def estimate(self) -> float:
        return self._seconds


class ByPass:
    """With no follower: catch up once while writers run, and once more behind the fence."""

    def __init__(self, move: Move, mover: Mover, plan: Plan) -> None:
        self._move, self._mover, self._plan = move, mover, plan

    @contextmanager
    def before_pause(self) -> Iterator[None]:
        begin_copy(self._move, self._mover, self._plan, overwrite=False, phase=Phase.COPIED)
        self._catch_up()
        yield

    def in_pause(self) -> None:
        self._catch_up()
        # The pass may have had to drop an index or a validator.
        through_failover()(finish_load, self._move.db, self._plan).require_ok()

    def _catch_up(self) -> None:
        move, mover = self._move, self._mover
        mover.update(digests=None)
        with move.source.snapshot(self._plan.source) as snapshot:
            layouts = layouts_of(snapshot.catalog, move.plan_to_check(snapshot.catalog))
            results = write_pass(move.setting, snapshot, layouts, mover.token)
        mover.update(digests=digest_records(results))
        require_equal(results)


class ByWatching:
    """A rehearsal beside a follower that is left running."""

    def __init__(self, move: Move, layouts: list[Layout], uncovered: list[str]) -> None:
        self._move, self._names = move, uncovered
        self._uncovered = [layout for layout in layouts if layout.name in uncovered]

    @contextmanager
    def before_pause(self) -> Iterator[None]:
        require_equal(compare_in_motion(self._move, self._names, self._catch_up))
        yield

    def estimate(self) -> float:
        move, started = self._move, time.monotonic()
        self._catch_up()
        if self._uncovered:
            with move.source.snapshot(move.selection) as snapshot:
                results = compare_pass(move.setting, snapshot, self._uncovered)
            require_equal([each for each in results if each.refused])
        return time.monotonic() - started

    def _catch_up(self) -> None:
        wait_for_follower(self._move.db)


class ByFeed(ByWatching):
    """With the follower's work taken over. The pause depends on the rate of change alone."""

    def __init__(
        self, move: Move, mover: Mover, follower: Follower, plan: Plan, layouts: list[Layout]
    ) -> None:
        super().__init__(move, layouts, mover.record["feed"]["uncovered"])
        self._mover, self._follower, self._plan = mover, follower, plan
        self._layouts = {layout.name: layout for layout in layouts}
        self._doubts: dict[str, set[Key]] = {}
        self._refusals = 0

    @contextmanager
    def before_pause(self) -> Iterator[None]:
        follower = self._follower
        self._catch_up()
        follower.take_touched()
        self._refusals = follower.refusals
        with follower.in_background(), super().before_pause():
            self._copy_uncovered()  # so that less is left for the pause, and refusals show now
            yield
        # Each round takes only what changed during the one before, so less is left for the pause.
        for _ in range(_MOST_ROUNDS):
            if sum(each.read for each in self._recheck()) < _FEW_ROWS:
                break

    def in_pause(self) -> None:
        require_equal(self._recheck())
        if self._follower.refusals > self._refusals:
            raise CheckFailed(
                "A row was refused during the cutover. Settle it, and cut over again."
            )
        self._copy_uncovered()

    def _catch_up(self) -> None:
        through_failover()(self._follower.drain)

    def _recheck(self) -> list[TableResult]:
        """Compare the keys that changed since the last look. Those that differ stay in doubt."""
        self._catch_up()
        for name, keys in self._follower.take_touched().items():
            self._doubts.setdefault(name, set()).update(keys)
        results = []
        with self._follower.reader() as reader:
            for name, keys in self._doubts.items():
                layout = self._layouts[name]
                results.append(
                    compare_keys(reader, self._move.setting.target(layout), layout, keys)
                )
                self._doubts[name] = {
                    decode_key(layout, each.id) for each in results[-1].differences
                }
        return results

    def _copy_uncovered(self) -> None:
        if self._uncovered:
            with self._move.source.snapshot(self._plan.source) as snapshot:
                require_equal(
                    write_pass(self._move.setting, snapshot, self._uncovered, self._mover.token)
                )


def require_equal(results: list[TableResult]) -> None:
    if refusals := [
        f"{each} Remedy: {each.remedy}." for result in results for each in result.refusals
    ]:
        raise CheckFailed(listing("These rows cannot arrive exactly:", refusals))
    if unequal := [result for result in results if result.unequal]:
        raise CheckFailed(
            listing("The target differs from the source:", unequal)
            + "\n`qmigrate compare` names the rows, and `qmigrate copy` brings them level."
        )
