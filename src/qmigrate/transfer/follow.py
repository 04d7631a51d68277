"""`qmigrate copy --follow`: copy from a feed's own snapshot, then keep the target level."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from qmigrate.catalog.layout import Layout, layouts_of
from qmigrate.plan.model import Plan
from qmigrate.runtime.phase import Phase
from qmigrate.source.live import Feed
from qmigrate.transfer.copy import (
    Copied,
    begin_copy,
    finish_copy,
    require_copyable,
    require_unfenced,
    stop_feed,
)
from qmigrate.transfer.follower import Follower, SchemaChanged, fits, storage_records
from qmigrate.transfer.move import Move
from qmigrate.transfer.mover import FOLLOW, LeaseTaken, Mover, hold_lease
from qmigrate.transfer.passes import write_pass
from qmigrate.transfer.workers import Effort


def follow(
    move: Move, *, overwrite: bool, on_level: Callable[[Copied | None], None], stop: threading.Event
) -> bool:
    """Returns True if another command took over, and False if `stop` was set.

    `on_level` gets the first copy, or None when resuming, and raises if that copy will not do.
    """
    move.source.require("--follow")
    with hold_lease(move.db, FOLLOW) as mover:
        require_copyable(move, mover, overwrite)
        feed = move.source.feed(mover.record["id"], move.progress.step)
        with move.source.snapshot(move.selection) as snapshot:
            require_unfenced(mover, snapshot)
        plan = move.plan_to_copy(snapshot.catalog)
        layouts = layouts_of(snapshot.catalog, plan)
        feed.check(layouts)
        for name, why in feed.uncovered(layouts).items():
            move.progress.step(
                f"{name} cannot be followed: {why}. Cutover copies it during its pause."
            )

        resumable = mover.phase is Phase.FOLLOWING and plan == move.stored and feed.is_intact()
        if resumable and fits(feed, mover.record["feed"], snapshot.catalog, plan):
            on_level(None)
        else:
            begin_copy(move, mover, plan, overwrite)
            try:
                on_level(_copy_from_feed(move, mover, feed, plan, layouts))
            except LeaseTaken:
                raise
            except BaseException:
                with suppress(Exception):  # an abandoned slot would retain WAL without limit
                    stop_feed(move, mover)
                raise
        if (effort := move.setting.effort).scheduler:
            # A worker that Dask gave up for dead may wake, with rows older than the feed's.
            mover.change_token()
            move.setting = replace(move.setting, effort=Effort(max_rate=effort.max_rate))
        with closing(Follower(move, mover, feed, plan, layouts)) as follower:
            follower.run(lambda: stop.is_set() or mover.asked_to_leave)
        return not stop.is_set()


def _copy_from_feed(
    move: Move, mover: Mover, feed: Feed, plan: Plan, layouts: list[Layout]
) -> Copied:
    mover.update(feed={})  # from here on the source may hold a slot of ours
    with feed.create(layouts, plan.source) as snapshot:
        record: dict[str, object] = {"shape": feed.shape(layouts), "refusals": 0}
        if not fits(feed, record, snapshot.catalog, plan):
            raise SchemaChanged
        record["uncovered"] = list(feed.uncovered(layouts))
        with feed.stream(layouts) as stream:
            record["storage"] = storage_records(stream.storage())
        tables = write_pass(move.setting, snapshot, layouts, mover.token)
    mover.update(feed=record)
    return finish_copy(move, mover, plan, snapshot.catalog, tables)
