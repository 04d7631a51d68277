"""The last line of a written plan, by which `qmigrate plan` knows that nobody has edited it."""

import hashlib
import json
import os
import re
from pathlib import Path

from qmigrate.errors import UsageError
from qmigrate.plan.file import MAX_BYTES

_STAMP = re.compile(r"(?s)(.*\n# Written with the options (\[[^\n]*\])); checksum (\w+)\n")


def write_stamped(path: Path, text: str, options: list[str]) -> None:
    body = f"{text}\n# Written with the options {json.dumps(options)}"
    write_whole(path, f"{body}; checksum {_checksum(body)}\n")


def untouched_options(path: Path) -> list[str] | None:
    """The options that the file was written with. None if it is edited, or is no such file."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            return None
        found = _STAMP.fullmatch(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return None
    return list(json.loads(found[2])) if found and found[3] == _checksum(found[1]) else None


def write_whole(path: Path, text: str) -> None:
    """A kill leaves the old file or the new one, never a plan that lacks its last tables."""
    try:
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a regular file. Name a file to write.")
        final = path.resolve()
        partial = final.with_name(f".{final.name}.{os.getpid()}")
        partial.write_text(text, encoding="utf-8")
        partial.replace(final)
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}.") from None


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
