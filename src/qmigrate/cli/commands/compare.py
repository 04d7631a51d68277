from typing import Annotated

import typer

from qmigrate.cli.options import Json, MaxRate, PlanFile, Scheduler, SourceUrl, TargetUrl, Workers
from qmigrate.cli.output import print_json, say
from qmigrate.errors import CheckFailed


def compare(
    source: SourceUrl,
    target: TargetUrl,
    plan: PlanFile = None,
    workers: Workers = None,
    max_rate: MaxRate = None,
    scheduler: Scheduler = None,
    deep: Annotated[
        bool,
        typer.Option("--deep", help="Also decode every document, and let the source judge it."),
    ] = False,
    json: Json = False,
) -> None:
    """Check every row and field against its document."""
    from qmigrate.cli.progress import ShownProgress
    from qmigrate.cli.row_reports import COMPARE_COUNTS, show_tables, tables_json
    from qmigrate.transfer.compare import compare as compare_rows
    from qmigrate.transfer.move import open_move
    from qmigrate.transfer.workers import Effort

    effort = Effort.of(workers, max_rate, scheduler)
    with open_move(source, target, plan, effort, ShownProgress()) as move:
        if effort.scheduler:
            move.source.require("--scheduler")
        tables = compare_rows(move, deep=deep)
    result = tables_json(tables, COMPARE_COUNTS)
    if not json:
        show_tables(tables, COMPARE_COUNTS)
    if unequal := sum(table.unequal for table in tables):
        raise CheckFailed(
            f"The target differs from the source. Unequal rows: {unequal:,}.", **result
        )
    if json:
        print_json({"ok": True} | result)
    else:
        say(f"Equal: {result['read']:,} rows, field by field.", "green")
