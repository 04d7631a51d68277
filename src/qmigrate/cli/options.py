"""Arguments that several commands share."""

import os
from pathlib import Path
from typing import Annotated

import typer

from qmigrate.errors import UsageError

SourceUrl = Annotated[
    str,
    typer.Argument(metavar="SOURCE", envvar="QMIGRATE_SOURCE_URL", help="The SQL database's URL."),
]
TargetUrl = Annotated[
    str,
    typer.Argument(metavar="TARGET", envvar="QMIGRATE_TARGET_URL", help="The MongoDB URL."),
]
MongoUrl = Annotated[
    str, typer.Argument(metavar="URL", envvar="QMIGRATE_TARGET_URL", help="The MongoDB URL.")
]
PlanFile = Annotated[
    Path | None,
    typer.Option(
        "--plan", metavar="FILE", help="Default: ./qmigrate.toml, else the plan in the target."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Workers = Annotated[
    int | None,
    typer.Option(
        min=1, max=256, metavar="N", help="Worker processes. Default: one for each core, up to 8."
    ),
]
MaxRate = Annotated[
    float | None,
    typer.Option(min=1, metavar="ROWS", help="Read at most this many rows a second."),
]
Scheduler = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="Run the slices on this Dask cluster: tcp://HOST:PORT."),
]
WaitTimeout = Annotated[
    float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for running jobs.")
]
LockTimeout = Annotated[
    float, typer.Option(min=0.01, metavar="SECONDS", help="How long to try for the source's locks.")
]


def url_and_two(arguments: list[str], wanted: str, example: str) -> tuple[str, str, str]:
    """The URL comes first yet may be left out, which the parser cannot express."""
    if len(arguments) == 2 and "://" not in arguments[0] and "QMIGRATE_TARGET_URL" in os.environ:
        arguments = [os.environ["QMIGRATE_TARGET_URL"], *arguments]
    if len(arguments) != 3:
        raise UsageError(f"Give a MongoDB URL (or set QMIGRATE_TARGET_URL), {wanted}: {example}")
    return arguments[0], arguments[1], arguments[2]
