from typing import Annotated

import typer

from qmigrate.cli.options import Json, MongoUrl, PlanFile
from qmigrate.cli.output import print_json, print_table, say
from qmigrate.errors import CheckFailed


def bootstrap(
    url: MongoUrl,
    plan: PlanFile = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print what would be done, and change nothing.")
    ] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Change nothing, and fail if the target has drifted.")
    ] = False,
    json: Json = False,
) -> None:
    """Create the plan's indexes, validators, TTL and counters."""
    from qmigrate.runtime.bootstrap import converge
    from qmigrate.runtime.client import open_database
    from qmigrate.runtime.phase import require_plan

    with open_database(url) as db:
        report = converge(db, require_plan(db, plan), shorten=True, dry_run=dry_run or check)
    if not json and report.changes:
        print_table(
            ["Collection", "What", "Name", "Action", "State", "Note"],
            [(c.collection, c.kind, c.name, c.action, c.state, c.remark) for c in report.changes],
        )
    report.require_ok()
    if check and report.drift:
        raise CheckFailed(
            "The target differs from the plan. Run `qmigrate bootstrap`.", changes=report.changes
        )
    if json:
        print_json({"ok": True, "changes": report.changes})
    elif not report.changes:
        say("Nothing to do: the target matches the plan.", "green")
    elif dry_run:
        say("Dry run: nothing was changed.")
