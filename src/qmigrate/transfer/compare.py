"""`qmigrate compare`: every row and field, by key."""

from qmigrate.catalog.layout import layouts_of
from qmigrate.runtime.phase import Phase, read_phase
from qmigrate.transfer.move import Move
from qmigrate.transfer.passes import compare_pass
from qmigrate.transfer.results import TableResult


def compare(move: Move) -> list[TableResult]:
    with move.source.snapshot(move.selection) as snapshot:
        plan = move.plan_to_check(snapshot.catalog)
        return compare_pass(
            move.setting,
            snapshot,
            layouts_of(snapshot.catalog, plan),
            expiring=read_phase(move.db) is Phase.LIVE,
        )
