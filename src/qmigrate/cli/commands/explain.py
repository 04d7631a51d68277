from typing import Annotated

import typer

from qmigrate.cli.options import Json, PlanFile
from qmigrate.errors import PlanError


def explain(
    url: Annotated[
        str | None,
        typer.Argument(
            metavar="[URL]",
            envvar="QMIGRATE_TARGET_URL",
            help="The MongoDB URL, for its stored plan and the index behind each step.",
        ),
    ] = None,
    plan: PlanFile = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this queue or collection. May be repeated."),
    ] = None,
    mark: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD", help="The field that `consume` sets. May be repeated."),
    ] = None,
    json: Json = False,
) -> None:
    """Print the MongoDB commands behind claim, consume and delete, for other languages."""
    from contextlib import nullcontext

    from qmigrate.cli.explain_report import print_commands
    from qmigrate.runtime.client import open_database
    from qmigrate.runtime.explain import explain as explain_plan
    from qmigrate.runtime.phase import given_plan, require_plan

    with open_database(url) if url else nullcontext() as db:
        found = given_plan(plan) if db is None else require_plan(db, plan)
        if not found:
            raise PlanError("There is no plan. Give --plan FILE, or the URL of a copied database.")
        commands = explain_plan(found, db, only or (), mark or ())
    print_commands(commands, json)
