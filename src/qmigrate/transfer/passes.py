"""A pass: every row of one snapshot, written to the target, compared with it, or only encoded."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import compress

from qmigrate.catalog.layout import Layout
from qmigrate.codec.elements import id_element
from qmigrate.errors import CheckFailed
from qmigrate.runtime.client import Database
from qmigrate.source.interface import Snapshot
from qmigrate.transfer.deep import sums_agree
from qmigrate.transfer.digest import HashFile, among, content_hashes, count_surplus, hashes_of
from qmigrate.transfer.failover import through_failover
from qmigrate.transfer.mover import check_lease
from qmigrate.transfer.results import MAX_NAMED, SILENT, Difference, Progress, TableResult
from qmigrate.transfer.target import Target
from qmigrate.transfer.tasks import Piece, Task
from qmigrate.transfer.workers import Effort, run_tasks

_MIB = 1024 * 1024
_TITLES = {
    "write": "Copying",
    "compare": "Comparing",
    "screen": "Checking rows",
    "judge": "Judging decoded documents",
}


@dataclass(frozen=True)
class Setting:
    """What all passes of one command share."""

    db: Database | None = None
    target_url: str | None = field(default=None, repr=False)
    effort: Effort = field(default_factory=Effort)
    progress: Progress = SILENT

    def target(self, layout: Layout) -> Target:
        assert self.db is not None
        return Target(self.db, layout.name)


def screen_pass(setting: Setting, snapshot: Snapshot, layouts: list[Layout]) -> list[TableResult]:
    task = Task("screen", snapshot.shared, [])
    return [result for _, result, _ in _run(setting, snapshot, layouts, task)]


def write_pass(
    setting: Setting, snapshot: Snapshot, layouts: list[Layout], lease: str
) -> list[TableResult]:
    empty = set()
    for layout in layouts:
        target = setting.target(layout)
        if not through_failover()(target.is_empty):
            if layout.collection.key:
                continue
            through_failover()(_clear, target, lease)  # no key to catch up by
        empty.add(layout.name)

    results = []
    task = Task("write", snapshot.shared, [], lease)
    for layout, result, keys in _run(setting, snapshot, layouts, task, empty):
        target = setting.target(layout)
        held = through_failover()(target.count)
        if held != result.present and layout.name not in empty:
            through_failover()(_remove_strangers, target, keys, lease, result)
            held = through_failover()(target.count)
        if held != result.present:
            raise CheckFailed(
                f"{layout.name} holds {held:,} documents for {result.present:,} rows: another "
                "program wrote to it during the copy, or two rows share an _id. Stop other "
                "writers, and run the command again."
            )
        results.append(result)
    return results


def compare_pass(
    setting: Setting,
    snapshot: Snapshot,
    layouts: list[Layout],
    *,
    expiring: bool = False,
    most_differences: int = MAX_NAMED,
    settled: bool = True,
) -> list[TableResult]:
    """`settled` is False while a follower writes, when equal counts would prove nothing."""
    results = []
    task = Task(
        "compare", snapshot.shared, [], most_differences=most_differences, expiring=expiring
    )
    for layout, result, hashes in _run(setting, snapshot, layouts, task):
        target = setting.target(layout)
        if not layout.collection.key:
            through_failover()(_compare_multisets, target, result, hashes)
        elif not settled or through_failover()(target.count) != result.present:
            extras = through_failover()(_name_strangers, target, hashes, most_differences)
            result.add(extras, most_differences)
        results.append(result)
    return results


def judge_pass(
    setting: Setting, snapshot: Snapshot, layouts: list[Layout], results: list[TableResult]
) -> None:
    """Add to a compare's results what the source finds wrong in collections that it found equal."""
    equal = {result.collection: result for result in results if not result.unequal}
    layouts = [layout for layout in layouts if layout.slots and layout.name in equal]
    keyed = [layout for layout in layouts if layout.collection.key]
    for layout, found, _ in _run(setting, snapshot, keyed, Task("judge", snapshot.shared, [])):
        equal[layout.name].add(replace(found, read=0))
    with snapshot.shared.open() as reader:
        for layout in layouts:
            result, target = equal[layout.name], setting.target(layout)
            if not (layout.collection.key or result.expired):
                result.different += not through_failover()(sums_agree, reader, target, layout)


def _run(
    setting: Setting,
    snapshot: Snapshot,
    layouts: list[Layout],
    task: Task,
    empty: set[str] | frozenset[str] = frozenset(),
) -> Iterator[tuple[Layout, TableResult, HashFile]]:
    total = sum(map(snapshot.size, layouts))
    workers = setting.effort.workers_for(total)
    largest = 8 * _MIB if task.action == "judge" else 48 * _MIB  # it holds a slice's keys
    size = min(max(total // (workers * 6), _MIB // 4), largest)
    pieces = [
        Piece(layout, span, layout.name in empty)
        for layout in layouts
        for span in snapshot.spans(layout, size)
    ]
    groups = list(_grouped(pieces, size if workers > 1 else max(size, 8 * _MIB)))
    if rate := setting.effort.max_rate:
        task = replace(task, rows_per_second=rate / max(1, min(workers, len(groups))))
    tasks = [replace(task, pieces=group) for group in groups]

    results = {layout.name: TableResult(layout.name) for layout in layouts}
    sizes = dict.fromkeys(results, 0)
    for piece in pieces:
        sizes[piece.layout.name] += piece.span.size
    with ExitStack() as stack:
        hashes: dict[str, HashFile] = defaultdict(lambda: stack.enter_context(closing(HashFile())))
        setting.progress.begin(_TITLES[task.action], sizes)
        try:
            finished = run_tasks(
                tasks,
                workers,
                setting.db,
                setting.target_url,
                setting.progress.step,
                setting.effort.scheduler,
            )
            with closing(finished):
                for done, outcomes in finished:
                    for piece, outcome in zip(done.pieces, outcomes, strict=True):
                        name = piece.layout.name
                        results[name].add(outcome.result, task.most_differences)
                        for some in outcome.hashes:
                            hashes[name].add(some)
                        setting.progress.advance(name, piece.span.size, outcome.result.read)
        finally:
            setting.progress.end()
        for layout in layouts:
            yield layout, results[layout.name], hashes[layout.name]


def _grouped(pieces: list[Piece], size: int) -> Iterator[list[Piece]]:
    """Small tables share a task, and so a connection."""
    group: list[Piece] = []
    filled = 0
    for piece in pieces:
        group.append(piece)
        filled += piece.span.size
        if filled >= size * 0.7:
            yield group
            group, filled = [], 0
    if group:
        yield group


def _clear(target: Target, lease: str) -> None:
    target.clear(check_lease(target.db, lease))


def _remove_strangers(target: Target, keys: HashFile, lease: str, result: TableResult) -> None:
    for ids in _strangers(target, keys):
        # Tried again by itself, since a new scan would not see a delete that may yet be undone.
        through_failover()(_remove, target, ids, lease)
        result.removed += len(ids)


def _remove(target: Target, ids: list[bytes], lease: str) -> None:
    target.delete(ids, check_lease(target.db, lease))


def _name_strangers(target: Target, keys: HashFile, most: int) -> TableResult:
    found = TableResult(target.collection.name)
    for ids in _strangers(target, keys):
        extras = [Difference("extra", key) for key in ids]
        found.add(TableResult(found.collection, extra=len(ids), differences=extras), most)
    return found


def _strangers(target: Target, keys: HashFile) -> Iterator[list[bytes]]:
    """The target's _ids that the snapshot lacks."""
    ours = keys.sorted()
    for documents in target.scan(projection={"_id": 1}):
        ids = list(map(id_element, documents))
        if strangers := list(compress(ids, ~among(hashes_of(ids), ours))):
            yield strangers


def _compare_multisets(target: Target, result: TableResult, contents: HashFile) -> None:
    with closing(HashFile()) as stored:
        for documents in target.scan():
            stored.add(content_hashes(documents))
        ours, theirs = contents.sorted(), stored.sorted()
        result.missing, result.extra = count_surplus(ours, theirs), count_surplus(theirs, ours)
