"""Taking apart a database URL as people type it, with or without escapes in its password."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

# An @ after one of these options belongs to its value, and does not end the password.
_FREE_TEXT = re.compile(
    r"[?&](user|password|dbname|host|passfile|options|app\w*name|(ssl|tls|auth)\w*)=", re.IGNORECASE
)
_ESCAPED = re.compile(r"([^%]|%(?!00)[0-9a-fA-F]{2})*")


@dataclass(frozen=True)
class Url:
    """The user and the password are plain text; the other parts keep their escapes."""

    scheme: str
    user: str
    password: str | None = field(repr=False)
    hosts: str
    database: str
    query: str = field(repr=False)

    @property
    def credentials(self) -> str:
        """Escaped, and with the closing @."""
        given = [self.user] if self.password is None else [self.user, self.password]
        escaped = ":".join(quote(each, safe="") for each in given)
        return f"{escaped}@" if escaped else ""


def unwrapped(url: str) -> str:
    """Without the spaces and the quotes that a value keeps from an environment file."""
    url = url.strip()
    return url[1:-1] if url[:1] in ("'", '"') and url[-1] == url[0] else url


def typed_credentials(url: str) -> str:
    """USER:PASSWORD as it was typed. It runs to the last @, so it may hold any sign."""
    rest = url.partition("://")[2]
    return _FREE_TEXT.split(rest, maxsplit=1)[0].rpartition("@")[0]


def split_url(url: str) -> Url:
    """Raises ValueError where part of the password could be taken for a host, or the reverse."""
    url.encode()  # bytes that are not UTF-8 arrive as surrogates
    scheme, _, rest = url.partition("://")
    credentials = typed_credentials(url)
    place, _, query = rest.removeprefix(f"{credentials}@").partition("?")
    hosts, slash, database = place.partition("/")
    user, colon, password = credentials.partition(":")
    if ("/" in credentials and not slash) or (query and "=" not in query):
        raise ValueError("ambiguous URL")
    return Url(
        scheme.lower(), _plain(user), _plain(password) if colon else None, hosts, database, query
    )


def _plain(text: str) -> str:
    """Text that cannot have been escaped is taken as it stands."""
    try:
        return unquote(text, errors="strict") if _ESCAPED.fullmatch(text) else text
    except UnicodeDecodeError:
        return text
