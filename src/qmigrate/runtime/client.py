"""Opening MongoDB, and turning the driver's errors into qmigrate's."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC
from typing import Any, TypeAlias

import pymongo
from bson.binary import UuidRepresentation
from bson.codec_options import CodecOptions, DatetimeConversion
from pymongo import MongoClient, ReadPreference, WriteConcern, database, errors

from qmigrate.errors import AccessDenied, QmigrateError, Unreachable, UsageError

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


def adopt(db: database.Database[Any]) -> Database:
    """The application's database, with the options that qmigrate's guarantees rest on."""
    return db.client.get_database(
        db.name, codec_options=CODEC, write_concern=MAJORITY, read_preference=ReadPreference.PRIMARY
    )


def connect_database(url: str, default_name: str | None = None) -> Database:
    """Connect and check the server. The caller closes `db.client`."""
    client = _client(url)
    try:
        try:
            db = adopt(client.get_default_database(default_name))
        except errors.ConfigurationError:
            raise UsageError(
                "The MongoDB URL names no database. Add one: mongodb://HOST/DATABASE."
            ) from None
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
    if isinstance(error, errors.ConnectionFailure):
        cause = str(error).split(" (configured timeouts")[0].split(", Timeout:")[0]
        return Unreachable(
            f"MongoDB cannot be reached: {cause}. Check the URL and that the server is up."
        )
    if not isinstance(error, errors.OperationFailure):
        return QmigrateError(f"The MongoDB driver failed with {type(error).__name__}.")
    if error.code == 18:
        return AccessDenied("MongoDB refused the user or password. Check them, and authSource.")
    if error.code in _DENIED_CODES:
        return AccessDenied("MongoDB denied access. Give a user with readWrite on this database.")
    name = (error.details or {}).get("codeName", type(error).__name__)
    return QmigrateError(f"MongoDB answered {name} (code {error.code}).")


def _client(url: str) -> MongoClient[Document]:
    url = url.strip()
    if not url.startswith(("mongodb://", "mongodb+srv://")):
        raise UsageError(
            "The target must be a mongodb:// or mongodb+srv:// URL. "
            "Where a command takes two, the SQL source comes first."
        )
    try:
        return MongoClient(url, appname="qmigrate")
    except (errors.ConfigurationError, errors.InvalidName, ValueError, OSError):
        # The driver's message can quote part of the password.
        raise UsageError(
            "The MongoDB URL is malformed. Write mongodb://USER:PASSWORD@HOST:PORT/DATABASE, "
            "percent-encode any of @ : / ? # % in the password, and check the files that it names."
        ) from None


def _check_server(db: Database) -> None:
    # A dead host gets a quick answer; later operations keep the driver's patience for failovers.
    with pymongo.timeout(_CONNECT_SECONDS):
        hello = db.command("hello")
    if hello["maxWireVersion"] < OLDEST_WIRE_VERSION:
        raise UsageError("This MongoDB is older than 6.0, which qmigrate needs. Upgrade it first.")
