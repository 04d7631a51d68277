from dataclasses import asdict
from typing import Annotated, Literal

import typer

from qmigrate.cli.options import (
    Json,
    LockTimeout,
    PlanFile,
    SourceUrl,
    TargetUrl,
    WaitTimeout,
    Workers,
)
from qmigrate.cli.output import print_json, say


def cutover(
    source: SourceUrl,
    target: TargetUrl,
    plan: PlanFile = None,
    running: Annotated[
        Literal["wait", "requeue", "keep"],
        typer.Option(help="Jobs running in SQL: let them finish, make them ready, or lease them."),
    ] = "wait",
    accept: Annotated[
        list[str] | None,
        typer.Option(metavar="FINDING", help="Accept an open finding; may be repeated."),
    ] = None,
    no_fence: Annotated[
        bool,
        typer.Option(
            "--no-fence",
            help="Leave the source alone: for a rehearsal, or one that you have stopped.",
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Do every check, and estimate the pause.")
    ] = False,
    wait_timeout: WaitTimeout = 300,
    lock_timeout: LockTimeout = 10,
    workers: Workers = None,
    json: Json = False,
) -> None:
    """Hand the jobs over to MongoDB."""
    from qmigrate.cli.progress import ShownProgress
    from qmigrate.transfer.cutover import Choices
    from qmigrate.transfer.cutover import cutover as hand_over
    from qmigrate.transfer.move import open_move
    from qmigrate.transfer.workers import Effort

    choices = Choices(
        running, tuple(accept or ()), not no_fence, dry_run, wait_timeout, lock_timeout
    )
    with open_move(source, target, plan, Effort(workers), ShownProgress()) as move:
        handed = hand_over(move, choices)
    if json:
        print_json({"ok": True, "dry_run": dry_run, "open_findings": []} | asdict(handed))
        return
    for note in handed.notes:
        say(note, "yellow")
    if dry_run and not handed.already_live:
        pause = "" if no_fence else f" Writers would pause for about {handed.pause_seconds:.2f} s."
        say(f"Every check passed. Jobs running in SQL now: {handed.running:,}.{pause}", "green")
        return
    if handed.running:
        say(f"Jobs that were running in SQL: {handed.running:,}.")
    pause = (
        f" Writers were paused for {handed.pause_seconds:.2f} s." if handed.pause_seconds else ""
    )
    say(f"MongoDB {'already ' * handed.already_live}owns the jobs.{pause}", "green")
    say(
        "Next: point the application and its workers at MongoDB. `qmigrate rollback` is the way "
        "back."
    )
