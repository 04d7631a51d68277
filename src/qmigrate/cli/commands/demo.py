from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from qmigrate.cli.options import Json
from qmigrate.cli.output import note, print_json, say


def demo(
    context: typer.Context,
    runs: Annotated[
        int, typer.Option(min=1, max=10**8, metavar="N", help="How many runs to generate.")
    ] = 20_000,
    live: Annotated[
        bool, typer.Option("--live", help="Move the queue while it keeps running.")
    ] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the servers up, and print their URLs.")
    ] = False,
    json: Json = False,
) -> None:
    """Show the whole story on throw-away servers. Needs the sandbox extra."""
    from qmigrate.cli.story import Story
    from qmigrate.sandbox.mongo import Mongo
    from qmigrate.sandbox.postgres import Postgres

    def command(arguments: list[str]) -> None:
        if code := context.find_root().command.main(arguments, standalone_mode=False):
            raise typer.Exit(code)

    note("Starting PostgreSQL and MongoDB. The first time, they are installed from conda-forge.")
    with Postgres() as postgres, Mongo() as mongo, TemporaryDirectory() as folder, chdir(folder):
        source, target = postgres.url(), mongo.url("guardian_bots")
        story = Story(source, target, command, quiet=json)
        story.tell(runs, live)
        result = {"ok": True, "steps": story.steps}
        if keep:
            postgres.keep()
            mongo.keep()
            folders = f"{postgres.directory} {mongo.directory}"
            stop = f"kill -QUIT {postgres.pid}; kill -KILL {mongo.pid}; sleep 1; rm -r {folders}"
            result |= {"source_url": source, "target_url": target, "stop": stop}
    if json:
        print_json(result)
    elif keep:
        say(f"\nexport QMIGRATE_SOURCE_URL={source}\nexport QMIGRATE_TARGET_URL={target}")
        say(f"To stop the servers: {stop}")
