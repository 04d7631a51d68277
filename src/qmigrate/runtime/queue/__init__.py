"""The queue on MongoDB."""

from qmigrate.runtime.queue.holding import WorkReport
from qmigrate.runtime.queue.job import Job, LeaseLost
from qmigrate.runtime.queue.queue import Queue

__all__ = ["Job", "LeaseLost", "Queue", "WorkReport"]
