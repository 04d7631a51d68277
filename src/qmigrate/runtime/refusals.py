"""The errors that the store raises. Each names collections, fields and rules, never a value."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from bson.errors import BSONError
from pymongo import errors

from qmigrate.errors import QmigrateError
from qmigrate.plan.model import EXACT, NO_FIELD, Collection
from qmigrate.runtime.client import Document, translate_error
from qmigrate.runtime.validators import broken_rules

DUPLICATE_KEY, FAILED_VALIDATION = 11000, 121
_TRANSIENT = "TransientTransactionError"


class Refused(QmigrateError):
    """A write would break one of the plan's rules."""

    inserted: Sequence[Document] = ()  # what an insert of several documents left in place


class Duplicate(Refused):
    """A key or a unique value is taken."""


class Invalid(Refused):
    """A value does not fit its field: NOT NULL, type, enum, length or CHECK."""


class BrokenReference(Refused):
    """A reference would point at nothing."""


class MissingParent(BrokenReference):
    """The document referred to does not exist, or is being deleted."""


class StillReferenced(BrokenReference):
    """RESTRICT or NO ACTION protects the document."""


class TransientError(QmigrateError, errors.PyMongoError):
    """The caller's transaction lost a race. `with_transaction` retries only PyMongo's errors."""

    def has_error_label(self, label: str) -> bool:
        return label == _TRANSIENT


@contextmanager
def store_errors(name: str, collection: Collection) -> Iterator[None]:
    """Translate the driver's errors, and drop them from the traceback: they quote documents."""
    try:
        yield
    except QmigrateError:
        raise
    except errors.PyMongoError as error:
        if error.has_error_label(_TRANSIENT):
            raise TransientError(f"{translate_error(error)} Retry the transaction.") from None
        if not isinstance(error, errors.OperationFailure):
            raise translate_error(error) from None
        details = error.details or {}
        raise refusal(name, collection, details.get("writeErrors") or [details], error) from None
    except (BSONError, OverflowError, RecursionError, UnicodeEncodeError):
        raise Invalid(
            f"{name}: a value cannot be stored as BSON. Look for an object of an unknown type, a "
            "key that is no string, an integer past 64 bits, or a document past 16 MB."
        ) from None


def refusal(
    name: str,
    collection: Collection,
    failures: Sequence[Mapping[str, Any]],
    error: errors.OperationFailure,
) -> QmigrateError:
    """The error for the first of the server's write errors."""
    failure = failures[0]
    if failure.get("code") == DUPLICATE_KEY:
        return duplicate(name, list(failure.get("keyPattern", ())))
    if failure.get("code") == FAILED_VALIDATION:
        faults = broken_rules(collection, failure.get("errInfo", {}))
        return Invalid(f"{name}: {'; '.join(faults) or 'the validator refused the document'}.")
    if "code" in failure and failure["code"] != error.code:
        return translate_error(errors.OperationFailure("", failure["code"], failure))
    return translate_error(error)


def duplicate(name: str, keys: Sequence[str]) -> Duplicate:
    fields = [key for key in keys if key != NO_FIELD and not key.startswith(f"{EXACT}.")]
    return Duplicate(
        f"{name}: another document has the same {' and '.join(fields) or 'unique value'}.",
        fields=fields,
    )
