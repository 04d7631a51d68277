"""The one place where an error becomes a message and an exit code."""

import os
import re
import traceback
from contextlib import suppress
from pathlib import Path

import typer

from qmigrate.cli.output import note, print_json
from qmigrate.errors import QmigrateError, UsageError
from qmigrate.urls import typed_credentials

_PACKAGE = Path(__file__).parents[1]
_PASSWORD_OPTION = re.compile(r"password\s*=\s*('(\\.|[^'])*'|[^\s&]+)", re.IGNORECASE)


class Interrupted(QmigrateError):
    exit_code = 130

    def __init__(self) -> None:
        super().__init__("Interrupted. It is safe to run the command again.")


def report(raised: Exception, arguments: list[str]) -> int:
    """Returns the exit code."""
    if isinstance(raised, QmigrateError):
        error = raised
    elif isinstance(raised, typer.TyperException):
        error = UsageError(f"{raised.format_message()} See `qmigrate --help`.")
    else:
        error = unexpected(raised)
    message = _without_passwords(str(error), arguments).encode(errors="backslashreplace").decode()
    if "--json" in arguments:
        with suppress(OSError):  # the output may be what failed
            print_json(
                {"ok": False, "error": message, "exit_code": error.exit_code} | error.details
            )
    note(f"Error: {message}", "red")
    return error.exit_code


def unexpected(error: BaseException | None) -> QmigrateError:
    """Its type and its place, but not its text, which can quote a row."""
    if isinstance(error, MemoryError):
        return QmigrateError("Out of memory. Run the command again, with fewer --workers.")
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        place = f" ({error.filename})" if error.filename else ""
        return QmigrateError(
            f"The operating system refused: {os.strerror(error.errno)}{place}. "
            "Mend that, and run the command again."
        )
    places = [
        f"{Path(frame.filename).relative_to(_PACKAGE)}:{frame.lineno}"
        for frame in traceback.extract_tb(error.__traceback__ if error else None)
        if Path(frame.filename).is_relative_to(_PACKAGE)
    ]
    return QmigrateError(
        f"qmigrate failed with an unexpected {type(error).__name__}, at "
        f"{', from '.join(places[:-4:-1])}. This is a bug: please report this line. "
        "It is safe to run the command again."
    )


def _without_passwords(message: str, arguments: list[str]) -> str:
    """A misplaced URL is quoted like any mistyped name: as it is, as a path, or by repr."""
    for argument in arguments:
        secrets = {found[0]: "password=..." for found in _PASSWORD_OPTION.finditer(argument)}
        user, _, password = typed_credentials(argument).partition(":")
        if password:
            secrets[f"{user}:{password}@"] = f"{user}:...@"
        for secret, stand_in in secrets.items():
            for form in (secret, str(Path(secret)), repr(secret)[1:-1]):
                message = message.replace(form, stand_in)
    return message
