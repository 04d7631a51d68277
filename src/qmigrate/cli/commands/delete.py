from typing import Annotated

import typer

from qmigrate.cli.options import Json, PlanFile, url_and_two
from qmigrate.cli.output import print_json, print_table, say


def delete(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[URL] COLLECTION KEY",
            help="The URL may come from QMIGRATE_TARGET_URL. A composite key is JSON.",
        ),
    ],
    plan: PlanFile = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Count what would go, and change nothing.")
    ] = False,
    json: Json = False,
) -> None:
    """Delete one document, and follow its references as SQL did."""
    from qmigrate.runtime.store import connect

    url, collection, key = url_and_two(
        arguments, "a collection and a key", "qmigrate delete mongodb://HOST/DATABASE users 7"
    )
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
