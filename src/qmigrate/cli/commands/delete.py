from typing import Annotated

import typer

from qmigrate.cli.options import Json, MongoUrl, PlanFile
from qmigrate.cli.output import print_json, print_table, say


def delete(
    url: MongoUrl,
    collection: Annotated[str, typer.Argument(metavar="COLLECTION", help="As the plan names it.")],
    key: Annotated[
        str, typer.Argument(metavar="KEY", help="For a composite key, a JSON object or array.")
    ],
    plan: PlanFile = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count what would go, and change nothing.")
    ] = False,
    json: Json = False,
) -> None:
    """Delete one document, and follow its references as SQL did."""
    from qmigrate.runtime.store import connect

    with connect(url, plan) as store:
        counts = store.delete(collection, store.fields(collection).read_key(key), dry_run=dry_run)
    if json:
        print_json(
            {"ok": True, "dry_run": dry_run, "deleted": {**counts}, "cleared": {**counts.cleared}}
        )
    elif names := counts | counts.cleared:
        print_table(
            ["Collection", "Deleted", "References cleared"],
            [(name, counts[name], counts.cleared[name]) for name in names],
        )
        if dry_run:
            say("Dry run: nothing was changed.")
    else:
        say(f"Nothing to delete: {collection} has no document with key {key}.")
