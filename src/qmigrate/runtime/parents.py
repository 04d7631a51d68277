"""Looking up the documents that references point at."""

from collections.abc import Hashable, Iterator, Sequence

from pymongo import UpdateMany
from pymongo.client_session import ClientSession

from qmigrate.plan.model import RESERVED_PREFIX
from qmigrate.runtime.client import Document
from qmigrate.runtime.links import Link
from qmigrate.runtime.paths import Values, any_of, by_id, identity, pick
from qmigrate.runtime.refusals import MissingParent
from qmigrate.runtime.target import BATCH, Target


class Parents:
    """Reads each parent once. To look again, make a new one."""

    def __init__(self, target: Target, session: ClientSession | None = None) -> None:
        self._target = target
        self._session = session
        self._known: dict[Link, dict[Hashable, Document | None]] = {}

    def assume(self, name: str, documents: Sequence[Document]) -> None:
        """Count documents that are about to be written, which may refer to each other."""
        for link in self._target.links.into(name):
            if link.child == name:
                self._known.setdefault(link, {}).update(
                    (identity(pick(each, link.parent_paths)), each) for each in documents
                )

    def load(self, link: Link, values: Sequence[Values]) -> list[Document | None]:
        """The parent for each value, read in as few queries as can be."""
        known = self._known.setdefault(link, {})
        keys = [identity(value) for value in values]
        wanted = {
            key: value
            for key, value in zip(keys, values, strict=True)
            if key not in known and link.is_whole(value)
        }
        missing = list(wanted.values())
        # The index on _id never has a collation.
        collation = None if link.parent_paths == ("_id",) else link.collation
        for start in range(0, len(missing), BATCH):
            for parent in self._find(link, missing[start : start + BATCH], collation):
                known[identity(pick(parent, link.parent_paths))] = parent
        for key, value in wanted.items():
            if key not in known:
                # Only the server can say which spellings its collation finds equal.
                found = self._find(link, [value], link.collation) if link.collation else []
                known[key] = found[0] if found else None
        return [known.get(key) for key in keys]

    def of(self, link: Link, child: Document) -> Document | None:
        return self.load(link, [pick(child, link.child_paths)])[0]

    def dangling(self, link: Link, children: Sequence[Document]) -> list[Document]:
        """Those whose reference SQL would refuse."""
        values = [pick(child, link.child_paths) for child in children]
        return [
            child
            for child, value, parent in zip(children, values, self.load(link, values), strict=True)
            if parent is None
            and (
                link.is_whole(value) or (link.rule.match_full and any(v is not None for v in value))
            )
        ]

    def require(self, link: Link, children: Sequence[Document]) -> None:
        if self.dangling(link, children):
            raise missing_parent(link)

    def ancestry(self, link: Link, child: Document) -> Iterator[tuple[str, Document | None]]:
        """The parent, and all whose delete would cascade to it. None for one that is gone."""
        seen: set[Hashable] = set()
        edges = [(link, child)]
        while edges:
            link, child = edges.pop()
            if not link.is_whole(pick(child, link.child_paths)):
                continue
            parent = self.of(link, child)
            if parent is None:
                yield link.parent, None
            elif (key := (link.parent, identity(parent["_id"]))) not in seen:
                seen.add(key)
                yield link.parent, parent
                upward = self._target.links.out_of(link.parent)
                edges += [(up, parent) for up in upward if up.cascades]

    def lock(self) -> None:
        """Hold every parent read so far until the session's transaction ends."""
        for link, known in self._known.items():
            if found := [parent for parent in known.values() if parent]:
                touch(self._target, link.parent, found, self._session)

    def _find(
        self, link: Link, values: Sequence[Values], collation: Document | None
    ) -> list[Document]:
        return (
            self._target.db[link.parent]
            .find(
                any_of(link.parent_paths, values),
                self._target.links.tracked(link.parent),
                collation=collation,
                batch_size=BATCH + 1,
                session=self._session,
            )
            .to_list()
        )


def touch(
    target: Target, name: str, documents: Sequence[Document], session: ClientSession | None = None
) -> None:
    """Change documents and change them back. Only a real write conflicts with a transaction."""
    mark = {RESERVED_PREFIX: True}
    writes = [UpdateMany(by_id(documents), {operator: mark}) for operator in ("$set", "$unset")]
    target.db[name].bulk_write(writes, session=session)


def missing_parent(link: Link) -> MissingParent:
    return MissingParent(
        f"{link} names no document of {link.parent}, or one that is being deleted.",
        reference=link.name,
    )
