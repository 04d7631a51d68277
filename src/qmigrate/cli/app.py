"""The qmigrate command, and the one place where an error becomes a message and an exit code."""

import os
import pkgutil
import re
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import typer

from qmigrate.cli import commands
from qmigrate.cli.output import note, print_json
from qmigrate.errors import QmigrateError, UsageError

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.callback()
def _root() -> None:
    """Move a SQL job queue to MongoDB without losing a job or running one twice."""


for _module in pkgutil.iter_modules(commands.__path__):
    _command = getattr(import_module(f"{commands.__name__}.{_module.name}"), _module.name)
    app.command(_module.name)(_command)
    if _module.name == "verify":
        app.command("db:verify", help="The same as verify.")(_command)


def main(arguments: list[str] | None = None) -> None:
    arguments = arguments or sys.argv[1:] or ["--help"]
    try:
        sys.exit(app(arguments, prog_name="qmigrate", standalone_mode=False))
    except QmigrateError as error:
        _fail(error, arguments)
    except typer.TyperException as error:
        # The parser quotes stray arguments, and one may be a URL with its password.
        message = re.sub(r"\S*://\S*|\S*password=\S*", "URL", error.format_message())
        _fail(UsageError(f"{message} See `qmigrate --help`."), arguments)


def program() -> None:
    """The entry point. An orderly exit would wait half a second for PyMongo's threads."""
    try:
        main()
    except SystemExit as ending:
        if sys.argv[1:2] == ["work"]:  # a handler's own exit hooks must run
            raise
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(int(ending.code or 0))


def _fail(error: QmigrateError, arguments: list[str]) -> NoReturn:
    if "--json" in arguments:
        print_json({"ok": False, "error": str(error), "exit_code": error.exit_code} | error.details)
    note(f"Error: {error}", "red")
    sys.exit(error.exit_code)
