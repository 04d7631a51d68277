"""The description of a queue."""

from qmigrate.plan.values import Model


class Queue(Model, frozen=True, kw_only=True):
    """How the documents of one collection are claimed, completed and failed."""

    collection: str
