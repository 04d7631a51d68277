"""The store: writes that keep the rules which SQL kept."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, cast

from pymongo import ReturnDocument, database
from pymongo.client_session import ClientSession

from qmigrate.errors import UsageError
from qmigrate.plan.model import Plan
from qmigrate.runtime import deletes, inserts, updates
from qmigrate.runtime.client import Database, Document, adopt, connect_database, mongo_errors
from qmigrate.runtime.consume import consume_command
from qmigrate.runtime.fields import Fields
from qmigrate.runtime.phase import PlanArgument, require_plan
from qmigrate.runtime.refusals import Invalid, store_errors
from qmigrate.runtime.survey import Deleted
from qmigrate.runtime.sweep import Swept, sweep_documents
from qmigrate.runtime.target import Target

if TYPE_CHECKING:
    from qmigrate.runtime.queue.queue import Queue


def connect(db: str | database.Database[Any], plan: PlanArgument = None) -> "Store":
    """A store on a URL or a PyMongo Database. One store serves all of a process's threads."""
    own = isinstance(db, str)
    target = connect_database(db) if isinstance(db, str) else adopt(db)
    try:
        with mongo_errors():
            return Store(target, require_plan(target, plan), owns_client=own)
    except BaseException:
        if own:
            target.client.close()
        raise


class Store(Target):
    def __init__(self, db: Database, plan: Plan, *, owns_client: bool = False) -> None:
        super().__init__(db, plan)
        self._owns_client = owns_client
        self._queues: dict[str, Queue] = {}

    def insert(
        self, collection: str, fields: Mapping[str, Any], *, session: ClientSession | None = None
    ) -> Document:
        """Add a document with its defaults, next id and owner copies, and return it."""
        return cast(Document, self.insert_many(collection, [fields], session=session)[0])

    def insert_many(
        self,
        collection: str,
        documents: Iterable[Mapping[str, Any]],
        *,
        session: ClientSession | None = None,
        skip_duplicates: bool = False,
    ) -> list[Document | None]:
        """Add documents in order, and return them; None stands for a skipped duplicate.

        If the server refuses one, the error's `inserted` lists those that were added.
        """
        with self._writing(collection):
            return inserts.insert_many(self, collection, documents, session, skip_duplicates)

    def update(
        self,
        collection: str,
        key: Any,
        changes: Mapping[str, Any],
        *,
        session: ClientSession | None = None,
    ) -> Document | None:
        """Set fields of one document and return it, or None if there is none."""
        with self._writing(collection) as fields:
            return updates.update(self, collection, fields.id_of(key), changes, session)

    def delete(
        self, collection: str, key: Any, *, dry_run: bool = False, where: Document | None = None
    ) -> Deleted:
        """Delete one document and follow its references. Returns counts by collection.

        `where` is a MongoDB filter that the document must match at the moment that it goes.
        """
        fields = self.fields(collection)
        if not dry_run:
            self.require_writable()
        with store_errors(collection, fields.collection):
            return deletes.delete(self, collection, fields.id_of(key), where, dry_run=dry_run)

    def consume(
        self,
        collection: str,
        where: Mapping[str, Any],
        *,
        mark: str,
        expires: str | Sequence[str] | None = None,
        session: ClientSession | None = None,
    ) -> Document | None:
        """Mark the document whose fields equal `where`, once, unless it has expired.

        `expires` names the expiry fields, where their names do not give them away.
        """
        with self._writing(collection) as fields:
            if not where:
                raise UsageError(f"{collection}: consume needs a field to match, such as a token.")
            mark, where = fields.resolve(mark), {fields.resolve(f): v for f, v in where.items()}
            if expires is not None:
                named = [expires] if isinstance(expires, str) else expires
                expires = [fields.resolve(field) for field in named]
            # As in SQL, NULL equals nothing. Nor does a value that the field could never hold.
            if any(value is None for value in where.values()):
                return None
            try:
                values = fields.assignments(where)
            except Invalid:
                return None
            command = consume_command(collection, fields.collection, values, mark, expires)
            return self.db[collection].find_one_and_update(
                command["query"],
                command["update"],
                collation=command.get("collation"),
                return_document=ReturnDocument.AFTER,
                session=session,
            )

    def queue(self, name: str) -> "Queue":
        from qmigrate.runtime.queue.queue import Queue  # which imports this module

        return self._queues.get(name) or self._queues.setdefault(name, Queue(self, name))

    def sweep(self) -> Swept:
        """Finish interrupted deletes, expire documents that have dependants, and reap leases."""
        report = sweep_documents(self, wait=True)
        report.reaped = {name: self.queue(name).reap() for name in self.plan.queues}
        return report

    def close(self) -> None:
        """Close the client, if `connect` opened it."""
        if self._owns_client:
            self.db.client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _writing(self, collection: str) -> Iterator[Fields]:
        fields = self.fields(collection)
        self.require_writable()
        with store_errors(collection, fields.collection):
            yield fields
