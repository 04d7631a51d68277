import signal
import threading
import time
from typing import TYPE_CHECKING, Annotated

import typer

from qmigrate.cli.options import Json, MaxRate, PlanFile, Scheduler, SourceUrl, TargetUrl, Workers
from qmigrate.cli.output import print_json, say
from qmigrate.errors import CheckFailed

if TYPE_CHECKING:
    from qmigrate.transfer.copy import Copied


def copy(
    source: SourceUrl,
    target: TargetUrl,
    plan: PlanFile = None,
    workers: Workers = None,
    max_rate: MaxRate = None,
    scheduler: Scheduler = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", help="Then keep the target level, until a cutover takes over."),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Erase what others wrote to these collections.")
    ] = False,
    json: Json = False,
) -> None:
    """Copy every table into MongoDB, or catch up with the source."""
    started = time.monotonic()
    from qmigrate.cli.progress import ShownProgress
    from qmigrate.transfer.copy import copy as copy_rows
    from qmigrate.transfer.follow import follow as follow_changes
    from qmigrate.transfer.move import open_move
    from qmigrate.transfer.workers import Effort

    result: dict[str, object] = {"ok": True}
    stop = threading.Event()

    def on_level(copied: "Copied | None") -> None:
        if copied:
            result.update(_report(copied, time.monotonic() - started, json))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stop.set())

    effort = Effort.of(workers, max_rate, scheduler)
    with open_move(source, target, plan, effort, ShownProgress()) as move:
        if effort.scheduler:
            move.source.require("--scheduler")
        if not follow:
            result |= _report(
                copy_rows(move, overwrite=overwrite), time.monotonic() - started, json
            )
            closing = "SQL still owns the jobs: next, `qmigrate cutover`."
        elif follow_changes(move, overwrite=overwrite, on_level=on_level, stop=stop):
            closing = "A cutover or a rollback has taken over."
        else:
            closing = "Stopped. The slot retains WAL until you follow again, cut over or roll back."
    if json:
        print_json(result)
    else:
        say(closing)


def _report(copied: "Copied", seconds: float, json: bool) -> dict[str, object]:
    from qmigrate.cli.row_reports import COPY_COUNTS, show_tables, tables_json

    result = tables_json(copied.tables, COPY_COUNTS) | {"seconds": round(seconds, 3)}
    if not json:
        show_tables(copied.tables, COPY_COUNTS)
    if copied.refused:
        raise CheckFailed(
            f"Refused rows: {copied.refused:,}. The others arrived. Settle these, and copy again.",
            **result,
        )
    copied.schema.require_ok()
    if not json:
        say(f"Copied in {seconds:,.1f} s.", "green")
    return result
