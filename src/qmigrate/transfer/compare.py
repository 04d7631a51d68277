"""`qmigrate compare`: every row and field, by key."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress

from qmigrate.catalog.layout import Layout, cascades_of, layouts_of
from qmigrate.codec.decoder import Misfit, decode_key
from qmigrate.codec.elements import id_element
from qmigrate.errors import Unsafe
from qmigrate.plan.model import Plan
from qmigrate.runtime.client import Database
from qmigrate.runtime.expiry import server_time, swept_collections
from qmigrate.runtime.phase import MIGRATION, Phase, read_record
from qmigrate.source.interface import Reader, Snapshot
from qmigrate.source.slices import Key
from qmigrate.transfer.agreement import compare_batch
from qmigrate.transfer.keyed import descendants, rows_with_keys
from qmigrate.transfer.move import Move
from qmigrate.transfer.mover import live_mover
from qmigrate.transfer.passes import compare_pass, judge_pass
from qmigrate.transfer.results import EVERY, MAX_NAMED, Difference, TableResult
from qmigrate.transfer.target import Target

_LOOKS = 3


def compare(move: Move, *, deep: bool = False) -> list[TableResult]:
    record = read_record(move.db, MIGRATION)
    phase = Phase(record.get("phase", Phase.NONE))
    if deep:
        move.source.require("--deep")
    if phase is Phase.FOLLOWING and live_mover(move.db):
        if deep:
            raise Unsafe(
                "--deep needs a target that stands still. Stop `qmigrate copy --follow` first."
            )
        if uncovered := record["feed"]["uncovered"]:
            move.progress.step(f"Not followed, and so not compared: {', '.join(uncovered)}")
        return compare_in_motion(move, uncovered, lambda: wait_for_follower(move.db))

    with move.source.snapshot(move.selection) as snapshot:
        plan = move.plan_to_check(snapshot.catalog)
        layouts = layouts_of(snapshot.catalog, plan)
        if phase in (Phase.LIVE, Phase.RETURNING):
            results = compare_expiring(move, snapshot, plan)
        else:
            results = compare_pass(move.setting, snapshot, layouts)
        if deep:
            judge_pass(move.setting, snapshot, layouts, results)
    return results


def compare_expiring(
    move: Move, snapshot: Snapshot, plan: Plan, *, complete: bool = False
) -> list[TableResult]:
    """Once TTL has run. What a cascade took along with an expired parent has expired too."""
    cascading = any(plan.collections[name].ttl for name in swept_collections(plan))
    layouts = layouts_of(snapshot.catalog, plan)
    most = EVERY if complete or cascading else MAX_NAMED
    results = compare_pass(move.setting, snapshot, layouts, expiring=True, most_differences=most)
    if cascading:
        with snapshot.shared.open() as reader:
            _expire_descendants(reader, layouts, {result.collection: result for result in results})
    return results


def compare_in_motion(
    move: Move, uncovered: list[str], catch_up: Callable[[], None]
) -> list[TableResult]:
    """While a follower writes. A difference stands only if the row itself stood still.

    Rows that never do are counted as in motion;
    the feed names them again, so a cutover rechecks them.
    """
    with move.source.snapshot(move.selection) as snapshot:
        plan = move.plan_to_check(snapshot.catalog)
        layouts = [
            each for each in layouts_of(snapshot.catalog, plan) if each.name not in uncovered
        ]
        catch_up()
        results = compare_pass(
            move.setting, snapshot, layouts, most_differences=EVERY, settled=False
        )
    doubts = {
        result.collection: {each.id: (each, 1) for each in result.differences} for result in results
    }
    for _ in range(_LOOKS):
        if not any(doubts.values()):
            break
        with move.source.snapshot(move.selection) as snapshot, snapshot.shared.open() as reader:
            catch_up()
            for layout in layouts:
                _look_again(reader, move.setting.target(layout), layout, doubts[layout.name])
    for result in results:
        result.keep([each for each, looks in doubts[result.collection].values() if looks > _LOOKS])
        result.in_motion = len(doubts[result.collection]) - len(result.differences)
    return results


def compare_keys(
    reader: Reader, target: Target, layout: Layout, keys: Iterable[Key]
) -> TableResult:
    result = TableResult(layout.name)
    for batch, gone in rows_with_keys(reader, layout, keys):
        result.add(compare_batch(target, layout, batch, gone=gone), EVERY)
    return result


def wait_for_follower(db: Database) -> None:
    """Until it has applied everything that was committed before this call."""
    now = server_time(db)
    while (
        level_at := read_record(db, MIGRATION).get("feed", {}).get("level_at")
    ) is None or level_at <= now:
        if not live_mover(db):
            raise Unsafe("The follower has stopped. Start `qmigrate copy --follow`, and try again.")
        time.sleep(0.05)


def _look_again(
    reader: Reader, target: Target, layout: Layout, doubts: dict[bytes, tuple[Difference, int]]
) -> None:
    """Count, for each doubt, the looks that found the same."""
    keys = {}
    for key in doubts:
        with suppress(Misfit):  # then no row can have it, and it stays extra
            keys[key] = decode_key(layout, key)
    found = {
        each.id: each for each in compare_keys(reader, target, layout, keys.values()).differences
    }
    for key, (before, looks) in list(doubts.items()):
        now = found.get(key)
        if now is None and before.kind == "extra" and key in map(id_element, target.fetch([key])):
            # Either its row has arrived, or the _id is one that no row's key encodes to.
            rows = rows_with_keys(reader, layout, [keys[key]] if key in keys else [])
            now = None if key in {each for batch, _ in rows for each in batch.ids} else before
        if now is None:
            del doubts[key]
        else:
            doubts[key] = (now, looks + 1 if now.version == before.version else 1)


def _expire_descendants(
    reader: Reader, layouts: list[Layout], results: dict[str, TableResult]
) -> None:
    parents = [
        (layout, [each.id for each in results[layout.name].differences if each.kind == "expired"])
        for layout in layouts
    ]
    while parents:
        parent, ids = parents.pop()
        for child, hop in cascades_of(parent, layouts) if ids and parent.collection.key else ():
            result, keys = results[child.name], [decode_key(parent, each) for each in ids]
            taken = {each.id for each in result.differences if each.kind == "missing"}
            if not taken:
                continue
            taken &= {
                key
                for batch in descendants(reader, child.keys_only(), (hop,), keys)
                for key in batch.ids
            }
            result.keep(
                [
                    Difference("expired", each.id) if each.id in taken else each
                    for each in result.differences
                ]
            )
            parents.append((child, list(taken)))
