"""A MySQL URL, as SQLAlchemy, Rails, Prisma, Node, Go and JDBC users write one."""

import os
import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

from qmigrate.errors import UsageError

_FORM = "mysql://USER:PASSWORD@HOST:PORT/DATABASE"
# The password runs to the last @, so it may hold any other sign unescaped.
_URL = re.compile(
    r"(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?(?:tcp\()?"
    r"(?:\[(?P<ipv6>[\w:.%]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?\)?"
    r"(?:/(?P<database>[^?@]*))?(?:\?(?P<query>[^@]*))?",
    re.DOTALL,
)
# Options and their values are compared in lower case, without - and _.
_SYNONYMS = {
    "ssl": "sslmode", "tls": "sslmode", "usessl": "sslmode", "requiressl": "sslmode",
    "sslaccept": "sslmode", "sslrootcert": "sslca", "unixsocket": "socket", "socketpath": "socket",
}  # fmt: skip
_OPTIONS = {"user", "password", "socket", "connecttimeout", "sslca", "sslcert", "sslkey"}
_SWITCHES = {
    "ssldisabled": "disabled", "sslverifycert": "verifyca", "verifyservercertificate": "verifyca",
    "sslverifyidentity": "verifyidentity", "sslcheckhostname": "verifyidentity",
}  # fmt: skip
_FOR_OTHER_CLIENTS = {
    "charset", "collation", "encoding", "characterencoding", "useunicode", "parsetime", "loc",
    "timezone", "servertimezone", "reconnect", "autoreconnect", "pool", "connectionlimit",
    "pooltimeout", "allowpublickeyretrieval", "serverversion", "multistatements", "binaryprefix",
}  # fmt: skip
_MODES = ("disabled", "preferred", "required", "verifyca", "verifyidentity")  # weakest first
_MODE_SYNONYMS = {
    "false": "disabled", "0": "disabled", "disable": "disabled", "prefer": "preferred",
    "true": "required", "1": "required", "require": "required", "skipverify": "required",
    "acceptinvalidcerts": "required", "strict": "verifyidentity", "verifyfull": "verifyidentity",
    '{"rejectunauthorized":true}': "verifyidentity", '{"rejectunauthorized":false}': "required",
}  # fmt: skip


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    socket: str | None
    user: str | None
    password: str = field(repr=False)
    database: str
    connect_seconds: float
    tls_mode: str
    tls_files: tuple[str | None, str | None, str | None]  # authority, certificate, key

    def __str__(self) -> str:
        return self.socket or f"{self.host}:{self.port}"

    def tls(self) -> ssl.SSLContext | None:
        """None where TLS is not demanded."""
        if self.tls_mode in ("disabled", "preferred"):
            return None
        authority, certificate, key = self.tls_files
        try:
            context = ssl.create_default_context(cafile=authority)
            if certificate:
                context.load_cert_chain(certificate, key, password="")  # never a prompt
        except OSError as error:
            files = ", ".join(filter(None, self.tls_files))
            raise UsageError(f"The TLS files ({files}) cannot be used: {error}.") from None
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # MySQL's own certificates fail it
        context.check_hostname = self.tls_mode == "verifyidentity"
        if self.tls_mode == "required":
            context.verify_mode = ssl.CERT_NONE
        return context


def address_of(url: str) -> Address:
    parts = _URL.fullmatch(url.partition("://")[2])
    if not parts or int(parts["port"] or 0) > 65_535:
        raise UsageError(
            f"The source URL is malformed. Write {_FORM}, with %25 for a % in the password, and "
            "%40 for an @ after the host."
        )
    if not parts["database"]:
        raise UsageError(f"The source URL names no database. Write {_FORM}.")
    options, modes = _options(parts["query"] or "")
    if "sslca" in options and "disabled" not in modes:
        modes.append("verifyca")
    if "sslcert" in options and "disabled" not in modes:
        modes.append("required")
    if not re.fullmatch(r"0*[1-9]\d{0,5}", seconds := options.get("connecttimeout", "5")):
        raise UsageError("connect_timeout in the source URL must be a whole number of seconds.")
    return Address(
        host=parts["ipv6"] or parts["host"] or "localhost",
        port=int(parts["port"] or 3306),
        socket=options.get("socket"),
        user=unquote(parts["user"] or "") or options.get("user"),
        password=unquote(parts["password"] or "", errors="surrogateescape")
        or options.get("password", os.environ.get("MYSQL_PWD", "")),
        database=unquote(parts["database"]),
        connect_seconds=int(seconds),
        tls_mode=max(modes, key=_MODES.index, default="preferred"),
        tls_files=(options.get("sslca"), options.get("sslcert"), options.get("sslkey")),
    )


def _options(query: str) -> tuple[dict[str, str], list[str]]:
    """And each TLS mode that they ask for. One that is not understood is never passed over."""
    options, modes = {}, []
    for typed, value in parse_qsl(query):
        name, word = _SYNONYMS.get(_plain(typed), _plain(typed)), _plain(value)
        if name == "sslmode":
            modes.append(_MODE_SYNONYMS.get(word, word))
            if modes[-1] not in _MODES:
                raise UsageError(
                    f"{typed} in the source URL must be DISABLED, PREFERRED, REQUIRED, VERIFY_CA "
                    "or VERIFY_IDENTITY."
                )
        elif name in _SWITCHES:
            modes += [] if word in ("false", "0", "no", "off") else [_SWITCHES[name]]
        elif name in _OPTIONS:
            options[name] = value
        elif name not in _FOR_OTHER_CLIENTS:
            raise UsageError(
                f'The source URL has an unknown option, "{typed}". It takes ssl-mode, ssl-ca, '
                "ssl-cert, ssl-key, socket and connect_timeout."
            )
    return options, modes


def _plain(text: str) -> str:
    return re.sub(r"[-_\s]", "", text).lower()
