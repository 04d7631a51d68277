"""A database with its plan: what every operation of the store works on."""

import time
from collections.abc import Iterator, Sequence
from itertools import islice

from qmigrate.errors import UsageError
from qmigrate.plan.model import Plan
from qmigrate.plan.spelling import did_you_mean
from qmigrate.runtime.client import Database, Document, mongo_errors
from qmigrate.runtime.fields import Fields
from qmigrate.runtime.links import Link, Links
from qmigrate.runtime.paths import Values
from qmigrate.runtime.phase import Phase, Standing, read_standing, require_ownership

# How long a phase that allows writes is trusted. A mover lets this pass after leaving one.
TRUSTED_SECONDS = {Phase.NONE: 0.1, Phase.LIVE: 0.5}
# Documents in one step. Even with the longest keys that SQL can index, they fit one command.
BATCH = 2000


class Target:
    def __init__(self, db: Database, plan: Plan) -> None:
        self.db = db
        self.plan = plan
        self.links = Links(plan)
        self._fields: dict[str, Fields] = {}
        self._last_read = (float("-inf"), Standing(Phase.NONE))

    def fields(self, name: str) -> Fields:
        if name not in self._fields:
            if name not in self.plan.collections:
                hint = did_you_mean(str(name), self.plan.collections)
                raise UsageError(f"The plan has no collection {name!r}.{hint}")
            self._fields[name] = Fields(name, self.plan.collections[name])
        return self._fields[name]

    def phase(self) -> Phase:
        return self._standing().phase

    def require_ownership(self) -> None:
        require_ownership(self.phase())

    def require_writable(self) -> None:
        """A job that runs when a rollback begins must not fail for want of the store."""
        phase, draining = self._standing()
        if not draining:
            require_ownership(phase)

    def batches(
        self,
        name: str,
        where: Document,
        collation: Document | None = None,
        also: Sequence[str] = (),
    ) -> Iterator[list[Document]]:
        """The matching documents, with only the paths that references and owners read."""
        paths = [*self.links.tracked(name), *also]
        with self.db[name].find(where, paths, collation=collation, batch_size=BATCH) as cursor:
            while batch := list(islice(cursor, BATCH)):
                yield batch

    def children(self, link: Link, values: Sequence[Values]) -> Iterator[list[Document]]:
        return self.batches(link.child, link.children(values), link.collation)

    def _standing(self) -> Standing:
        read_at, standing = self._last_read
        now = time.monotonic()  # taken first, so that a slow read is not trusted for longer
        if now - read_at >= TRUSTED_SECONDS.get(standing.phase, 0):
            with mongo_errors():
                standing = read_standing(self.db)
            self._last_read = (now, standing)
        return standing
