"""Telling whether the target holds anything that qmigrate did not write."""

from collections.abc import Iterable

from qmigrate.errors import Unsafe
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.schema import overlapped
from qmigrate.transfer.digest import Digest
from qmigrate.transfer.failover import through_failover
from qmigrate.transfer.move import listing
from qmigrate.transfer.results import TableResult
from qmigrate.transfer.target import Target


def digest_records(results: Iterable[TableResult]) -> list[Document]:
    return [{"collection": each.collection, "digest": str(each.digest)} for each in results]


def stored_digests(db: Database, names: list[str]) -> list[Document]:
    return digest_records(TableResult(name, digest=_digest(db, name)) for name in names)


def _digest(db: Database, name: str) -> Digest:
    return through_failover()(lambda: sum(map(Digest.of, Target(db, name).scan()), Digest()))


def require_untouched(db: Database, record: Document, names: Iterable[str]) -> None:
    """An unfinished pass leaves no digests; the collections that it claimed are its own."""
    claimed = set(record.get("collections", ()))
    digests = {each["collection"]: each["digest"] for each in record.get("digests", ())}
    existing, objections = set(db.list_collection_names()), []

    def check(name: str) -> None:
        if name in digests:
            if str(_digest(db, name)) != digests[name]:
                objections.append(f"{name} has changed since the last copy")
        elif name in existing and name not in claimed and not Target(db, name).is_empty():
            objections.append(f"{name} already holds documents")

    overlapped(check, list(names))
    if objections:
        raise Unsafe(
            listing(f"Something other than qmigrate has written to {db.name}:", sorted(objections))
            + "\nCopying would erase that. Use another database, or `qmigrate copy --overwrite`."
        )
