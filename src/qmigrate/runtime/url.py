"""A MongoDB URL as people type it, in the strict form that the driver takes."""

import re
from urllib.parse import unquote

from pymongo import common, errors, uri_parser

from qmigrate.errors import UsageError
from qmigrate.plan.spelling import did_you_mean
from qmigrate.urls import split_url, unwrapped

MALFORMED = (
    "The MongoDB URL is malformed. Write mongodb://USER:PASSWORD@HOST:PORT/DATABASE, or "
    "mongodb+srv:// with one host and no port, and percent-encode any of @ : / ? # % in the "
    "password."
)
_FOR_OTHER_CLIENTS = re.compile(
    r"(usenewurlparser|useunifiedtopology|poolsize|keepalive|autoreconnect|3t\.[\w.]+)=", re.I
)
_FILE_OPTIONS = ("tlscafile", "tlscertificatekeyfile", "tlscrlfile")


def strict_url(url: str) -> str:
    url = unwrapped(url)
    if not url.lower().startswith(("mongodb://", "mongodb+srv://")):
        raise UsageError(
            "The target must be a mongodb:// or mongodb+srv:// URL. "
            "Where a command takes two, the SQL source comes first."
        )
    try:
        parts = split_url(url)
    except ValueError:
        raise UsageError(MALFORMED) from None
    if re.search(r'[./\\ "$\0]|.{64}', unquote(parts.database)):
        raise UsageError(
            "The database's name in the MongoDB URL cannot be used. It may have up to 63 "
            'characters, and no space or any of . / \\ " $.'
        )
    options = [
        each
        for each in re.split("[&;]", parts.query)
        if each and not _FOR_OTHER_CLIENTS.match(each)
    ]
    for option in options:
        _check_option(option)
    query = "&".join(options)
    if query and not _is_valid(query):
        raise UsageError("The TLS options in the MongoDB URL contradict each other. Keep one.")
    place = f"{parts.scheme}://{parts.credentials}{parts.hosts}/{parts.database}"
    return f"{place}?{query}" if query else place


def _check_option(option: str) -> None:
    """The driver would only warn, and so connect without TLS after tls=ture."""
    if _is_valid(option):
        return
    name = option.partition("=")[0]
    if name.lower() in _FILE_OPTIONS:
        fault = "names a file that cannot be read. Check its path."
    elif name.lower() in (*common.URI_OPTIONS_VALIDATOR_MAP, "ssl"):
        fault = "has a value that the driver does not take. Correct it."
    else:
        fault = (
            f"is unknown.{did_you_mean(name, common.URI_OPTIONS_VALIDATOR_MAP) or ' Remove it.'}"
        )
    raise UsageError(f'The option "{name}" in the MongoDB URL {fault}')


def _is_valid(query: str) -> bool:
    try:
        uri_parser.split_options(query)
    except (errors.PyMongoError, ValueError, TypeError, OSError):
        return False
    return True
