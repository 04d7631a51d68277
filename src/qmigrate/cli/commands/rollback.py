from typing import Annotated

import typer

from qmigrate.cli.options import Json, LockTimeout, PlanFile, SourceUrl, TargetUrl, WaitTimeout
from qmigrate.cli.output import print_json, print_table, say

_HEADINGS = ("collection", "inserted", "updated", "deleted", "expired")


def rollback(
    source: SourceUrl,
    target: TargetUrl,
    plan: PlanFile = None,
    write_back: Annotated[
        bool, typer.Option("--write-back", help="Apply MongoDB's changes since the cutover to SQL.")
    ] = False,
    wait_timeout: WaitTimeout = 300,
    lock_timeout: LockTimeout = 10,
    json: Json = False,
) -> None:
    """Return the jobs to SQL, and remove what qmigrate put there."""
    from qmigrate.cli.progress import ShownProgress
    from qmigrate.transfer.move import open_move
    from qmigrate.transfer.rollback import rollback as hand_back

    with open_move(source, target, plan, progress=ShownProgress()) as move:
        returned = hand_back(
            move, write_back=write_back, wait_seconds=wait_timeout, lock_seconds=lock_timeout
        )
    rows = [
        (each.collection, each.extra, each.different, each.missing, each.expired)
        for each in returned.changes
        if each.unequal or each.expired
    ]
    if json:
        changes = [dict(zip(_HEADINGS, row, strict=True)) for row in rows]
        print_json({"ok": True, "was": returned.was, "changes": changes})
        return
    if rows:
        print_table(_HEADINGS, rows)
    if any(each.expired for each in returned.changes):
        say("Rows that expired in MongoDB stay in SQL.")
    say("SQL owns the jobs, and holds nothing of qmigrate's.", "green")
