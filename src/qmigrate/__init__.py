"""Move a SQL job queue to MongoDB without losing a job or running one twice."""

from importlib import import_module
from typing import TYPE_CHECKING

from qmigrate.errors import (
    AccessDenied,
    CheckFailed,
    PlanError,
    QmigrateError,
    Unreachable,
    Unsafe,
    UsageError,
    WrongPhase,
)

if TYPE_CHECKING:
    from qmigrate.runtime.bootstrap import bootstrap
    from qmigrate.runtime.changes import SchemaConflict
    from qmigrate.runtime.probe import verify
    from qmigrate.runtime.queue.holding import WorkReport
    from qmigrate.runtime.queue.job import Job, LeaseLost
    from qmigrate.runtime.queue.queue import Queue
    from qmigrate.runtime.refusals import (
        BrokenReference,
        Duplicate,
        Invalid,
        MissingParent,
        Refused,
        StillReferenced,
        TransientError,
    )
    from qmigrate.runtime.store import Store, connect
    from qmigrate.runtime.survey import Deleted

__all__ = [
    "AccessDenied", "BrokenReference", "CheckFailed", "Deleted", "Duplicate", "Invalid", "Job",
    "LeaseLost", "MissingParent", "PlanError", "QmigrateError", "Queue", "Refused",
    "SchemaConflict", "StillReferenced", "Store", "TransientError", "Unreachable", "Unsafe",
    "UsageError", "WorkReport", "WrongPhase", "bootstrap", "connect", "verify",
]  # fmt: skip

# Loaded on first use: the command line imports this package too, and must start without PyMongo.
_HOMES = {
    "bootstrap": "bootstrap",
    "changes": "SchemaConflict",
    "probe": "verify",
    "queue.holding": "WorkReport",
    "queue.job": "Job LeaseLost",
    "queue.queue": "Queue",
    "refusals": "BrokenReference Duplicate Invalid MissingParent Refused StillReferenced "
    "TransientError",
    "store": "Store connect",
    "survey": "Deleted",
}

if not TYPE_CHECKING:  # so that a type checker still finds a mistyped name

    def __getattr__(name):
        for module, names in _HOMES.items():
            if name in names.split():
                return getattr(import_module(f"qmigrate.runtime.{module}"), name)
        raise AttributeError(f"module 'qmigrate' has no attribute {name!r}")

    def __dir__():
        return __all__
