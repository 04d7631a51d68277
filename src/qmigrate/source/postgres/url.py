"""A PostgreSQL address, as users of libpq, SQLAlchemy, Prisma, Rails, Node and JDBC write one."""

import os
from urllib.parse import parse_qsl

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from qmigrate.errors import UsageError
from qmigrate.plan.spelling import did_you_mean
from qmigrate.urls import split_url

_FORM = "postgresql://USER:PASSWORD@HOST:PORT/DATABASE"
_FOR_OTHER_CLIENTS = {
    "schema", "currentschema", "search_path", "schema_search_path", "pgbouncer", "pool",
    "connection_limit", "pool_timeout", "socket_timeout", "statement_timeout", "encoding",
    "statement_cache_size", "prepared_statement_cache_size", "prepared_statements",
    "preparethreshold", "reconnect", "uselibpqcompat", "supa",
}  # fmt: skip
_SYNONYMS = {"ssl": "sslmode", "applicationname": "application_name", "database": "dbname"}
_TLS_MODES = {
    "true": "require", "1": "require", "no-verify": "require", "false": "disable", "0": "disable",
}  # fmt: skip


def conninfo_of(url: str) -> str:
    """libpq's form of a URL or of keywords."""
    try:
        given = _keywords(url)
    except (psycopg.ProgrammingError, ValueError):  # whose message can quote the password
        raise UsageError(
            f"The source URL is malformed. Write {_FORM}, and percent-encode any of @ : / ? # % in "
            "the password or the database's name."
        ) from None
    defaults = {"fallback_application_name": "qmigrate", "keepalives_idle": "30"}
    if "PGCONNECT_TIMEOUT" not in os.environ:
        defaults["connect_timeout"] = "5"
    return make_conninfo("", **(defaults | given))


def _keywords(url: str) -> dict[str, str]:
    options = {}
    if "://" in url.partition("=")[0]:
        parts = split_url(url)
        options = _options(parts.query)
        url = f"postgresql://{parts.credentials}{parts.hosts}/{parts.database}"
    given = {name: str(value) for name, value in conninfo_to_dict(url).items()} | options
    if any(not 0 < int(port) < 65_536 for port in given.get("port", "").split(",") if port):
        raise ValueError("no such port")
    if not given.get("connect_timeout", "0").isdigit():
        raise UsageError("connect_timeout in the source URL must be a whole number of seconds.")
    return given


def _options(query: str) -> dict[str, str]:
    """One that is not understood is never passed over: it may have asked for TLS."""
    known = [option.keyword.decode() for option in pq.Conninfo.get_defaults()]
    options = {}
    for typed, value in parse_qsl(query):
        name = _SYNONYMS.get(typed.lower(), typed.lower())
        if name in known:
            options[name] = _TLS_MODES.get(value.lower(), value) if name == "sslmode" else value
        elif name not in _FOR_OTHER_CLIENTS:
            raise UsageError(
                f'The source URL has an option that libpq does not know, "{typed}".'
                f"{did_you_mean(name, known) or ' Remove it.'}"
            )
    return options
