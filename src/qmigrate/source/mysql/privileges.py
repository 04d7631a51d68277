"""What the user may do. MySQL leaves out of its catalog, silently, what a user may not touch."""

import re

from qmigrate.errors import AccessDenied
from qmigrate.source.mysql.connection import Connection, quote

_ON_DATABASE = re.compile(r"(GRANT|REVOKE) ([A-Z_, ]+) ON (?:\*|`((?:[^`]|``)+)`)\.\* ")


def lacking(connection: Connection, *wanted: str) -> list[str]:
    """Those of these privileges that the user, with its roles, lacks on the whole database."""
    held: set[str] = set()
    for (line,) in connection.rows("SHOW GRANTS"):
        found = _ON_DATABASE.match(line)
        if found and _covers(found[3], connection.database):
            names = set(wanted if found[2] == "ALL PRIVILEGES" else found[2].split(", "))
            held = held | names if found[1] == "GRANT" else held - names
    return [name for name in wanted if name not in held]


def require(connection: Connection, reason: str, *wanted: str) -> None:
    if missing := lacking(connection, *wanted):
        user, _, host = connection.value("SELECT CURRENT_USER()").rpartition("@")
        raise AccessDenied(
            f"{reason} Use another user, or run:\n  GRANT {', '.join(missing)}"
            f" ON {quote(connection.database)}.* TO {quote(user)}@{quote(host)};"
        )


def _covers(pattern: str | None, database: str) -> bool:
    """A grant names its databases as LIKE does."""
    pieces = re.findall(r"\\?.", (pattern or "%").replace("``", "`"))
    regex = "".join({"%": ".*", "_": "."}.get(piece) or re.escape(piece[-1]) for piece in pieces)
    return bool(re.fullmatch(regex, database))
