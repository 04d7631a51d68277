import time
from typing import Annotated, Any

import msgspec
import typer

from qmigrate.cli.options import Json, MongoUrl, PlanFile
from qmigrate.cli.output import note, out, print_json
from qmigrate.errors import CheckFailed, UsageError


def _limit(metavar: str, what: str) -> Any:
    return typer.Option(metavar=metavar, min=0, help=f"Exit 1 if {what}.")


def status(
    url: MongoUrl,
    plan: PlanFile = None,
    queue: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this queue. May be repeated.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Report again until Ctrl-C.")] = False,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.1, max=86_400, help="The pause for --watch.")
    ] = 2,
    prometheus: Annotated[
        bool, typer.Option("--prometheus", help="Print metrics in Prometheus's text format.")
    ] = False,
    max_ready: Annotated[int | None, _limit("N", "a queue has more ready jobs")] = None,
    max_age: Annotated[float | None, _limit("SECONDS", "a ready job has waited longer")] = None,
    max_expired: Annotated[int | None, _limit("N", "a queue has more expired leases")] = None,
    max_failed: Annotated[int | None, _limit("N", "a queue has more failed jobs")] = None,
    max_claim_ms: Annotated[float | None, _limit("MS", "finding a job takes longer")] = None,
    max_lag: Annotated[float | None, _limit("SECONDS", "following is further behind")] = None,
    require_index: Annotated[
        bool, typer.Option("--require-index", help="Exit 1 if a claim uses no index.")
    ] = False,
    json: Json = False,
) -> None:
    """Show the migration's phase and each queue's health."""
    from qmigrate.cli.status_report import print_status
    from qmigrate.runtime.client import open_database
    from qmigrate.runtime.phase import find_plan, require_plan
    from qmigrate.runtime.status import Limits, breaches, read_status

    if json and prometheus:
        raise UsageError("Give either --json or --prometheus.")
    limits = Limits(
        max_ready, max_age, max_expired, max_failed, max_claim_ms, max_lag, require_index
    )
    with open_database(url) as db:
        while True:
            found = require_plan(db, plan) if queue or limits.need_queues else find_plan(db, plan)
            report = read_status(db, found, queue or ())
            passed = breaches(report, limits)
            result = msgspec.structs.asdict(report) | {"breaches": passed}
            if prometheus:
                from qmigrate.cli.metrics import Metrics

                print(Metrics(report), end="", flush=True)
            elif not json:
                if watch:
                    out.clear()
                print_status(report)
            if not watch:
                break
            if json:
                print_json({"ok": not passed} | result, indent=0)
            for breach in passed:
                note(breach, "red")
            time.sleep(interval)
    if passed:
        raise CheckFailed(" ".join(passed), **result)
    if json:
        print_json({"ok": True} | result)
