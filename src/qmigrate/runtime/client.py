"""Opening MongoDB, and turning the driver's errors into qmigrate's."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from typing import Any, TypeAlias

import pymongo
from bson.binary import UuidRepresentation
from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo import MongoClient, ReadPreference, WriteConcern, database, errors, uri_parser
from pymongo.common import SERVER_SELECTION_TIMEOUT

from qmigrate.errors import AccessDenied, QmigrateError, Unreachable, UsageError
from qmigrate.runtime.url import MALFORMED, strict_url

Document: TypeAlias = dict[str, Any]
Database: TypeAlias = database.Database[Document]

# A w:1 write can be rolled back by a failover, which hands its job out twice.
MAJORITY = WriteConcern("majority")
CODEC: CodecOptions[Document] = CodecOptions(
    tz_aware=True,
    tzinfo=UTC,
    uuid_representation=UuidRepresentation.STANDARD,
    datetime_conversion=DatetimeConversion.DATETIME_AUTO,
)

OLDEST_WIRE_VERSION = 17  # MongoDB 6.0, the first with $in and $or in partial indexes
_CONNECT_SECONDS = 5
_DENIED_CODES = {13, 18, 8000}  # Unauthorized, AuthenticationFailed, and Atlas's own
# The primary stepped down, is shutting down, or cannot be reached by a router.
FAILOVER_CODES = {6, 7, 89, 91, 133, 189, 262, 9001, 10107, 11600, 11602, 13435, 13436}
_OWN_DATABASES = ("admin", "config", "local")
_TOO_OLD = "This MongoDB is older than 6.0, which qmigrate needs. Upgrade it first."
# By the driver's words, which pick nothing but the remedy.
_REMEDIES = {
    "CERTIFICATE_VERIFY_FAILED": (
        "Give the authority's file as tlsCAFile, and the host's name as its certificate has it."
    ),
    "SSL handshake failed": "Check that the server speaks TLS, and the URL's certificate options.",
    "connection closed": "Check the port. If the server demands TLS, add tls=true.",
    "Could not reach any servers": (
        "The replica set calls its members by names that do not work from here. "
        "Add directConnection=true."
    ),
    "replica set name": "Check replicaSet in the URL.",
    "match selector": "The replica set has no primary. Wait for one, or check its members.",
}


def adopt(db: database.Database[Any]) -> Database:
    """The application's database, with the options that qmigrate's guarantees rest on."""
    return db.client.get_database(
        db.name, codec_options=CODEC, write_concern=MAJORITY, read_preference=ReadPreference.PRIMARY
    )


def connect_database(url: str, default_name: str | None = None) -> Database:
    """Connect and check the server. The caller closes `db.client`."""
    client = _client(url)
    try:
        db = adopt(_named_database(client, default_name))
        with mongo_errors():
            _check_server(db)
    except BaseException:
        client.close()
        raise
    return db


@contextmanager
def open_database(
    target: str | database.Database[Any], default_name: str | None = None
) -> Iterator[Database]:
    """A URL or the application's database, with driver errors translated inside the block."""
    db = connect_database(target, default_name) if isinstance(target, str) else adopt(target)
    try:
        with mongo_errors():
            yield db
    finally:
        if isinstance(target, str):
            db.client.close()


@contextmanager
def mongo_errors() -> Iterator[None]:
    try:
        yield
    except errors.PyMongoError as error:
        raise translate_error(error) from None  # a traceback would show the server's text


def translate_error(error: errors.PyMongoError) -> QmigrateError:
    """Describe by code alone: the server's own text can quote a document."""
    if isinstance(error, errors.NotPrimaryError):
        return Unreachable(
            "This MongoDB server is not the primary. Give the replica set's URL, without "
            "directConnection, or run the command again once it has a primary."
        )
    if isinstance(error, errors.NetworkTimeout | errors.ExecutionTimeout):
        return Unreachable(
            "MongoDB did not answer in time. If it is up, look for a limit that is too low: "
            "socketTimeoutMS or timeoutMS in the URL, or the server's defaultMaxTimeMS."
        )
    if isinstance(error, errors.ConnectionFailure):
        cause = str(error).split(" (configured timeouts")[0].split(", Timeout:")[0]
        remedy = next(
            (remedy for words, remedy in _REMEDIES.items() if words in cause),
            "Check the host and the port, and that the server is up.",
        )
        return Unreachable(f"MongoDB cannot be reached: {cause.rstrip('.')}. {remedy}")
    if not isinstance(error, errors.OperationFailure):
        return QmigrateError(f"The MongoDB driver failed with {type(error).__name__}.")
    if error.code in FAILOVER_CODES:
        return Unreachable(
            f"MongoDB lost its primary (code {error.code}), and the last write may or may not have "
            "happened. Run this again once it has one."
        )
    if error.code == 18:
        return AccessDenied(
            "MongoDB refused the user or password. Check them; in a URL, write % as %25 and a "
            "space as %20. A user that was created in admin needs authSource=admin."
        )
    if error.code in _DENIED_CODES:
        return AccessDenied("MongoDB denied access. Give a user with readWrite on this database.")
    name = (error.details or {}).get("codeName", type(error).__name__)
    return QmigrateError(f"MongoDB answered {name} (code {error.code}).")


def _client(url: str) -> MongoClient[Document]:
    url = strict_url(url)
    try:
        if url.startswith("mongodb+srv:"):
            _look_up(url)
        return MongoClient(url, appname="qmigrate")
    except OSError:
        raise UsageError(
            "A TLS file that the MongoDB URL names cannot be used. tlsCAFile must be PEM, and "
            "tlsCertificateKeyFile must hold a certificate together with its key."
        ) from None
    except (errors.PyMongoError, ValueError):  # whose message can quote part of the password
        raise UsageError(MALFORMED) from None


def _look_up(url: str) -> None:
    """The client would wait 20 seconds for a silent resolver."""
    try:
        uri_parser.parse_uri(url, connect_timeout=_CONNECT_SECONDS)
    except errors.InvalidURI:
        raise
    except errors.ConfigurationError as error:
        raise Unreachable(
            f"MongoDB's SRV record cannot be used: {str(error).partition(': ')[0].rstrip('.')}. "
            "Check the URL's host name, or list the servers in a mongodb:// URL."
        ) from None


def _named_database(client: MongoClient[Document], default_name: str | None) -> Database:
    try:
        db = client.get_default_database(default_name)
    except errors.ConfigurationError:
        raise UsageError(
            "The MongoDB URL names no database. Add one: mongodb://HOST/DATABASE."
        ) from None
    if db.name in _OWN_DATABASES:
        raise UsageError(
            f"The MongoDB URL names {db.name}, which is the server's own database. Name one for "
            "the application: mongodb://HOST/DATABASE?authSource=admin."
        )
    return db


def _check_server(db: Database) -> None:
    # A dead host gets a quick answer; later operations keep the driver's patience for failovers.
    chosen = db.client.options.server_selection_timeout
    try:
        with pymongo.timeout(_CONNECT_SECONDS if chosen == SERVER_SELECTION_TIMEOUT else chosen):
            hello = db.command("hello")
    except errors.ConfigurationError as error:
        if "wire version" in str(error):  # too old for the driver itself
            raise UsageError(_TOO_OLD) from None
        raise
    if hello["maxWireVersion"] < OLDEST_WIRE_VERSION:
        raise UsageError(_TOO_OLD)
