"""The root of every error, and one subclass for each exit code.

A message says what went wrong, where, and the remedy. It never holds a password or row contents.
"""


class QmigrateError(Exception):
    """Something that qmigrate was asked to do did not happen."""

    exit_code = 1

    def __init__(self, message: str, **details: object) -> None:
        super().__init__(message)
        self.details = details  # further keys for --json


class CheckFailed(QmigrateError):
    """A check failed, or rows were refused."""


class UsageError(QmigrateError):
    """An argument cannot be used as given."""

    exit_code = 2


class PlanError(UsageError):
    """The plan is malformed, or does not fit the database."""


class Unsafe(QmigrateError):
    """Refused, because going on could lose data or give a job two owners."""

    exit_code = 3


class WrongPhase(Unsafe):
    """The migration's phase does not allow this."""


class LockBusy(Unsafe):
    """Another session holds a lock that was needed, and did not let go in time."""


class Unreachable(QmigrateError):
    """A database could not be reached."""

    exit_code = 4


class AccessDenied(Unreachable):
    """A database refused the credentials, or the role lacks a privilege."""
