"""Finding, before any write, the rows that a copy would refuse."""

from qmigrate.catalog.layout import layouts_of
from qmigrate.plan.model import Plan
from qmigrate.source.interface import Snapshot
from qmigrate.transfer.passes import Setting, screen_pass
from qmigrate.transfer.results import SILENT, Progress, TableResult


def screen_rows(snapshot: Snapshot, plan: Plan, progress: Progress = SILENT) -> list[TableResult]:
    return screen_pass(Setting(progress=progress), snapshot, layouts_of(snapshot.catalog, plan))
