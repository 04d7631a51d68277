from typing import Annotated

import typer

from qmigrate.cli.options import Json, PlanFile, url_and_two
from qmigrate.cli.output import print_json, say


def work(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[URL] QUEUE MODULE:HANDLER",
            help="The URL may come from QMIGRATE_TARGET_URL. The handler is called with each job.",
        ),
    ],
    plan: PlanFile = None,
    concurrency: Annotated[int, typer.Option(metavar="N", help="Jobs that run at once.")] = 1,
    route: Annotated[
        list[str] | None,
        typer.Option(metavar="[FIELD=]VALUE", help="Take only these jobs. May be repeated."),
    ] = None,
    worker: Annotated[
        str | None, typer.Option(metavar="ID", help="Default: one that fits the worker column.")
    ] = None,
    lease: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Default: the plan's lease_seconds.")
    ] = None,
    poll: Annotated[
        float, typer.Option(metavar="SECONDS", help="The longest wait between idle claims.")
    ] = 1,
    grace: Annotated[
        float | None,
        typer.Option(
            metavar="SECONDS",
            help="After SIGTERM, hand back jobs that still run this much later. Default: wait.",
        ),
    ] = None,
    until_empty: Annotated[
        bool, typer.Option("--until-empty", help="Exit when no job can be claimed.")
    ] = False,
    tracebacks: Annotated[
        bool, typer.Option("--tracebacks", help="Print where each failed handler raised.")
    ] = False,
    json: Json = False,
) -> None:
    """Run a worker: claim jobs and call a plain or async function with each."""
    from dataclasses import asdict

    from qmigrate.cli.worker_process import worker_process
    from qmigrate.runtime.queue.loading import load_handler
    from qmigrate.runtime.store import connect

    url, name, handler_name = url_and_two(
        arguments, "a queue and a handler", "qmigrate work mongodb://HOST/DATABASE runs tasks:run"
    )
    with worker_process(tracebacks=tracebacks, keep_stdout=json) as stop:
        handler = load_handler(handler_name)
        with connect(url, plan) as store:
            queue = store.queue(name)
            report = queue.work(
                handler,
                concurrency=concurrency,
                stop=stop,
                route=queue.arguments.route_from_text(route),
                worker=worker,
                lease_seconds=lease,
                poll_seconds=poll,
                grace_seconds=grace,
                until_empty=until_empty,
            )
    if json:
        print_json({"ok": True, "queue": name} | asdict(report))
    else:
        say(
            f"{name}: {report.completed:,} completed, {report.failed:,} failed, "
            f"{report.handed_back:,} handed back, {report.lost:,} lost their lease."
        )
