"""The qmigrate command."""

import gc
import os
import pkgutil
import sys
import threading
from contextlib import suppress
from importlib import import_module

import typer

from qmigrate.cli import commands
from qmigrate.cli.failures import Interrupted, report, unexpected
from qmigrate.cli.output import note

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
        code = app(arguments, prog_name="qmigrate", standalone_mode=False)
    except Exception as error:
        code = report(error, arguments)
    else:
        if code == Interrupted.exit_code:  # which is how Typer returns from Ctrl-C
            report(Interrupted(), arguments)
    sys.exit(code)


def program() -> None:
    """The entry point. An orderly exit would wait half a second for PyMongo's threads."""
    if sys.argv[1:2] == ["work"]:  # a handler's own threads and exit hooks are left as they are
        return main()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start one for each core
    gc.set_threshold(100_000)  # imports and batches are many objects and few cycles
    threading.excepthook = lambda failed: note(unexpected(failed.exc_value), "red")
    try:
        main()
    except SystemExit as ending:
        code = int(ending.code or 0)
    except KeyboardInterrupt:  # a second one, during the message
        code = Interrupted.exit_code
    if code:
        gc.collect()  # frees a failed pool's semaphores, which would be reported as leaked
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)
