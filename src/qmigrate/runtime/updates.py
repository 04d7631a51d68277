"""Updating one document as SQL would: references, ON UPDATE actions and owner copies."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from bson import ObjectId
from pymongo import ReturnDocument
from pymongo.client_session import ClientSession
from pymongo.errors import OperationFailure

from qmigrate.errors import UsageError
from qmigrate.runtime.cascade import Cascade
from qmigrate.runtime.client import Document
from qmigrate.runtime.inserts import hold_parents, key_in_use, losers
from qmigrate.runtime.intents import Underway
from qmigrate.runtime.links import BLOCKING
from qmigrate.runtime.owners import set_owners, spread_owner
from qmigrate.runtime.parents import Parents, missing_parent
from qmigrate.runtime.paths import assigned, assignment_stages, by_id, equal_to, identity, pick
from qmigrate.runtime.refusals import DUPLICATE_KEY, FAILED_VALIDATION, Invalid, Refused
from qmigrate.runtime.rewrites import Rehearsal, assignments_for, immutable_key, still_referenced
from qmigrate.runtime.target import Target


def update(
    target: Target, name: str, id: Any, changes: Mapping[str, Any], session: ClientSession | None
) -> Document | None:
    fields, collection = target.fields(name), target.db[name]
    changes = fields.stamps() | {fields.resolve(field): value for field, value in changes.items()}
    which = by_id([{"_id": id}])
    values = fields.assignments({field: v for field, v in changes.items() if v is not None})
    try:
        values |= fields.assignments({field: v for field, v in changes.items() if v is None})
    except Invalid:
        if collection.find_one(which, ["_id"], session=session):
            raise
        return None  # SQL checks NOT NULL only in the rows that it changes
    if not values:
        return collection.find_one(which, session=session)
    if values.keys().isdisjoint([*target.links.tracked(name), *fields.key]):
        return _write(target, name, which, values, session)
    while before := collection.find_one(which, session=session):
        attempt = _Update(target, name, before, values, session)
        if attempt.is_too_late():
            return None
        if after := attempt.run():
            return after
    return None


def _write(
    target: Target, name: str, where: Document, values: Document, session: ClientSession | None
) -> Document | None:
    return target.db[name].find_one_and_update(
        where, assignment_stages(values), return_document=ReturnDocument.AFTER, session=session
    )


def _own_actions(target: Target, name: str, before: Document, after: Document) -> Document:
    """What ON UPDATE assigns to a document that refers to itself."""
    values: Document = {}
    for link in target.links.into(name):
        if link.child == name and link.moved(before, after) and link.rule.on_update not in BLOCKING:
            held, old = pick(after, link.child_paths), pick(before, link.parent_paths)
            if link.folded(held) == link.folded(old):
                values |= assignments_for(target.fields(name), link, after)
    return values


class _Update:
    """One try at an update that touches a reference, a referenced value or an owner."""

    def __init__(
        self,
        target: Target,
        name: str,
        before: Document,
        values: Document,
        session: ClientSession | None,
    ) -> None:
        self.target, self.name, self.session = target, name, session
        values = values | _own_actions(target, name, before, assigned(before, values))
        self.before, self.after, self.values = before, assigned(before, values), values
        self.changed = {
            path
            for path, value in values.items()
            if identity(pick(before, [path])) != identity((value,))
        }
        key = ["_id", *target.fields(name).key]
        if any(path.rpartition(".")[2] in key for path in self.changed):
            raise immutable_key(name)
        self.links = target.links.out_of(name)
        self.relinked = [link for link in self.links if self.changed & {*link.child_paths}]
        self.rekeyed = [
            link
            for link in target.links.into(name)
            if link.folded(pick(before, link.parent_paths))
            != link.folded(pick(self.after, link.parent_paths))
        ]
        self.parents = Parents(target, session)
        self.parents.assume(name, [self.after])
        self.underway = Underway(target, name)

    def is_too_late(self) -> bool:
        """Whether a delete that is already decided takes the document."""
        parents = Parents(self.target, self.session)
        return any(
            self.underway.dooms(parents, link, self.before) for link in self.links if link.cascades
        )

    def run(self) -> Document | None:
        """None if the document changed meanwhile."""
        target, name = self.target, self.name
        spreads = target.links.spreads(name, self.changed, from_level=1)
        in_transaction = self.session and self.session.in_transaction
        if in_transaction and spreads:
            raise UsageError(
                f"{name}: this update reaches other documents, which a transaction could not "
                "hold at every size. Make it without session=."
            )
        self._check()
        if in_transaction:
            hold_parents(target, name, [self.after], self.relinked, self.parents)
            return _write(target, name, self._holding(self.before), self.values, self.session)
        with Cascade(target) if spreads else nullcontext() as cascade:
            return self._write_and_follow(cascade)

    def _check(self) -> None:
        for link in self.relinked:
            self.parents.require(link, [self.after])
            if self.underway.dooms(self.parents, link, self.after):
                raise missing_parent(link)
        if self.underway.holding([self.after], self.rekeyed):
            raise key_in_use(self.name)
        Rehearsal(self.target).change(self.name, self.before, self.after)
        for copy in self.target.links.copies_in(self.name):
            if copy.hops[0] in self.relinked:
                set_owners(self.parents, copy, [self.after])
                self.values[copy.field] = self.after[copy.field]

    def _write_and_follow(self, cascade: Cascade | None) -> Document | None:
        target, name = self.target, self.name
        intent = cascade and cascade.record(name, "changing", [self._tracked(self.before)])
        try:
            written = _write(target, name, self._holding(self.before), self.values, self.session)
        except OperationFailure as error:
            if cascade and intent and error.code in (DUPLICATE_KEY, FAILED_VALIDATION):
                cascade.discard(intent)
            raise
        lost = self._look_again(written) if written else None
        undone = lost and written and self._undo(written)
        if cascade and intent:
            cascade.finish(intent)
            if written and any(link.child == name for link in target.links.into(name)):
                written = target.db[name].find_one(by_id([written])) or written
        if lost and undone:
            raise lost
        return written

    def _look_again(self, written: Document) -> Refused | None:
        target, name = self.target, self.name
        for link in self.rekeyed:
            children = link.children(keys) if (keys := link.keys([self.before])) else None
            if (
                children
                and link.rule.on_update in BLOCKING
                and target.db[link.child].find_one(children, ["_id"], collation=link.collation)
            ):
                return still_referenced(link, link.rule.on_update)
        if not self.relinked:
            return None
        # The document takes its descendants along, so a check above either place is void.
        edges = [(link, side) for link in self.relinked for side in (self.before, written)]
        parents = Parents(target)
        while not (underway := Underway(target, name)).upset_checks(parents, edges):
            parents = Parents(target)
        # A delete may have counted on taking this document by the reference that just changed.
        links = [
            link
            for link in self.links
            if link in self.relinked or (underway and link.rule.on_delete in BLOCKING)
        ]
        parents = Parents(target)
        if lost := losers(target, name, [written], links, parents, underway):
            return missing_parent(lost[id(written)])
        for copy in target.links.copies_in(name):
            spread_owner(target, copy, 0, set_owners(parents, copy, [written]))
        return None

    def _undo(self, written: Document) -> bool:
        """False if the delete has already dealt with the document: the update came first."""
        target, name, paths = self.target, self.name, list(self.values)
        old = dict(zip(paths, pick(self.before, paths), strict=True))
        with Cascade(target) as cascade:
            intent = cascade.record(name, "changing", [self._tracked(written)])
            restored = _write(target, name, self._holding(written), old, self.session)
            cascade.finish(intent)
            # The old parent may have been deleted while the document was away.
            for link in self.relinked if restored else ():
                if Parents(target).dangling(link, [self.before]):
                    key = zip(link.parent_paths, pick(self.before, link.child_paths), strict=True)
                    ghost = assigned({"_id": ObjectId()}, dict(key))
                    cascade.finish(cascade.record(link.parent, "removing", [ghost]))
        return bool(restored)

    def _holding(self, document: Document) -> Document:
        """Matches the document only while its references are those that were checked."""
        paths = self.target.links.tracked(self.name)
        return equal_to(dict(zip(paths, pick(document, paths), strict=True)))

    def _tracked(self, document: Document) -> Document:
        kept = {path.partition(".")[0] for path in self.target.links.tracked(self.name)}
        return {field: value for field, value in document.items() if field in kept}
