import time
from typing import Annotated

import typer

from qmigrate.cli.options import Json, MaxRate, PlanFile, SourceUrl, TargetUrl, Workers
from qmigrate.cli.output import print_json, say
from qmigrate.errors import CheckFailed


def copy(
    source: SourceUrl,
    target: TargetUrl,
    plan: PlanFile = None,
    workers: Workers = None,
    max_rate: MaxRate = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Erase what others wrote to these collections.")
    ] = False,
    json: Json = False,
) -> None:
    """Copy every table into MongoDB, or catch up with the source."""
    started = time.monotonic()
    from qmigrate.cli.progress import ShownProgress
    from qmigrate.cli.row_reports import COPY_COUNTS, show_tables, tables_json
    from qmigrate.transfer.copy import copy as copy_rows
    from qmigrate.transfer.move import open_move
    from qmigrate.transfer.workers import Effort

    with open_move(source, target, plan, Effort(workers, max_rate), ShownProgress()) as move:
        copied = copy_rows(move, overwrite=overwrite)
    seconds = time.monotonic() - started
    result = tables_json(copied.tables, COPY_COUNTS) | {"seconds": round(seconds, 3)}
    if not json:
        show_tables(copied.tables, COPY_COUNTS)
    if copied.refused:
        raise CheckFailed(
            f"Refused rows: {copied.refused:,}. The others arrived. Settle these, and copy again.",
            **result,
        )
    copied.schema.require_ok()
    if json:
        print_json({"ok": True} | result)
    else:
        say(
            f"Copied in {seconds:,.1f} s. SQL still owns the jobs: next, `qmigrate cutover`.",
            "green",
        )
