"""Keeping each owner copy equal to the ancestor's field."""

from collections.abc import Hashable, Sequence
from typing import Any

from pymongo import UpdateMany

from qmigrate.runtime.client import Document
from qmigrate.runtime.links import OwnerCopy
from qmigrate.runtime.parents import Parents
from qmigrate.runtime.paths import Values, both, by_id, identity, pick
from qmigrate.runtime.target import BATCH, Target


def owners_of(parents: Parents, copy: OwnerCopy, values: Sequence[Values]) -> list[Any]:
    """The right copy for each value of the first hop."""
    rows = parents.load(copy.hops[0], values)
    for hop in copy.hops[1:]:
        rows = parents.load(hop, [pick(row or {}, hop.child_paths) for row in rows])
    return [row and row.get(copy.source) for row in rows]


def set_owners(parents: Parents, copy: OwnerCopy, documents: Sequence[Document]) -> list[Document]:
    """Fill in the copy, in memory. Returns the documents that held another."""
    values = [pick(document, copy.hops[0].child_paths) for document in documents]
    changed = []
    for document, owner in zip(documents, owners_of(parents, copy, values), strict=True):
        if document.setdefault(copy.field, owner) != owner:
            document[copy.field] = owner
            changed.append(document)
    return changed


def spread_owner(target: Target, copy: OwnerCopy, level: int, rows: Sequence[Document]) -> None:
    """Mend the copies under these documents, which stand `level` hops above them."""
    if level == 0:
        for start in range(0, len(rows), BATCH):
            batch = rows[start : start + BATCH]
            _refresh(target, copy, copy.hops[0].targets(batch), by_id(batch))
    elif keys := copy.hops[level - 1].keys(rows):
        if level == 1:
            _refresh(target, copy, keys, None)
        else:
            for batch in target.children(copy.hops[level - 1], keys):
                spread_owner(target, copy, level - 1, batch)


def _refresh(target: Target, copy: OwnerCopy, keys: list[Values], within: Document | None) -> None:
    link = copy.hops[0]
    # The owner may change again before the write lands, so go on until nothing needs writing.
    while True:
        groups: dict[Hashable, tuple[Any, list[Values]]] = {}
        for key, owner in zip(keys, owners_of(Parents(target), copy, keys), strict=True):
            groups.setdefault(identity(owner), (owner, []))[1].append(key)
        writes = [
            UpdateMany(
                both(link.children(own), within),
                {"$set": {copy.field: owner}},
                collation=link.collation,
            )
            for owner, own in groups.values()
        ]
        if not target.db[link.child].bulk_write(writes, ordered=False).modified_count:
            return
