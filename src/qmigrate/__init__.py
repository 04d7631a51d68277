"""Move a SQL job queue to MongoDB without losing a job or running one twice."""

from qmigrate.errors import QmigrateError

__all__ = ["QmigrateError"]
