"""Inserting documents as SQL would: defaults, counters, references and owner copies."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import bson
from bson.raw_bson import RawBSONDocument
from pymongo.client_session import ClientSession
from pymongo.errors import BulkWriteError, DocumentTooLarge

from qmigrate.errors import QmigrateError
from qmigrate.runtime.cascade import Cascade
from qmigrate.runtime.client import CODEC, Document
from qmigrate.runtime.counters import reserve
from qmigrate.runtime.intents import Underway
from qmigrate.runtime.links import Link
from qmigrate.runtime.owners import owners_of, set_owners, spread_owner
from qmigrate.runtime.parents import Parents, missing_parent
from qmigrate.runtime.paths import by_id, pick
from qmigrate.runtime.refusals import DUPLICATE_KEY, Duplicate, Refused, refusal
from qmigrate.runtime.target import BATCH, Target

# A document of MongoDB's full 16 MiB could be stored, but never claimed.
_MAX_BYTES = 16 * 1024 * 1024 - 16 * 1024


def insert_many(
    target: Target,
    name: str,
    rows: Iterable[Mapping[str, Any]],
    session: ClientSession | None,
    skip_duplicates: bool,
) -> list[Document | None]:
    fields, rows = target.fields(name), list(rows)
    documents = fields.documents(rows, partial(reserve, target.db, target.plan))
    if not documents:
        return []
    links = target.links
    if links.into(name) and Underway(target, name).holding(documents, links.into(name)):
        raise key_in_use(name)
    parents = Parents(target, session)
    parents.assume(name, documents)
    for link in links.out_of(name):
        parents.require(link, documents)
    for copy in links.copies_in(name):
        set_owners(parents, copy, documents)
    for copy in links.inherited_by(name):
        lacking = [each for each, row in zip(documents, rows, strict=True) if copy.field not in row]
        values = [pick(document, copy.hops[0].child_paths) for document in lacking]
        for document, value in zip(lacking, owners_of(parents, copy, values), strict=True):
            document[copy.field] = fields.convert(
                copy.field, document.get(copy.field) if value is None else value
            )

    if in_transaction := bool(session and session.in_transaction):
        skip_duplicates = False  # MongoDB aborts a transaction at the first
        hold_parents(target, name, documents, links.out_of(name), parents)
    results, error = _write(target, name, documents, session, skip_duplicates)
    written = [document for document in results if document]
    if written and not in_transaction and (links.out_of(name) or links.into(name)):
        written, lost = _look_again(target, name, written)
        error = lost or error
    if isinstance(error, Refused) and not in_transaction:
        error.inserted = written
    if error:
        raise error
    return results


def key_in_use(name: str) -> Duplicate:
    return Duplicate(
        f"{name}: an unfinished delete or update still holds this key. "
        "Try again when it ends, or run `qmigrate sweep`."
    )


def losers(
    target: Target,
    name: str,
    documents: Sequence[Document],
    links: Sequence[Link],
    parents: Parents,
    underway: Underway,
) -> dict[int, Link]:
    """The documents, by id(), whose parent is gone or going. Upsets deletes still being checked."""
    blockers = [link for link in links if target.links.may_refuse(link)]
    while not underway.upset_checks(parents, ((a, b) for a in blockers for b in documents)):
        underway = Underway(target, name)
    lost = {id(document): link for link in links for document in parents.dangling(link, documents)}
    if underway:
        for link in links:
            lost |= {id(each): link for each in documents if underway.dooms(parents, link, each)}
    return lost


def hold_parents(
    target: Target,
    name: str,
    documents: Sequence[Document],
    links: Sequence[Link],
    parents: Parents,
) -> None:
    """A deleter cannot see a transaction's children, so make it wait for their parents."""
    for link in links:
        if target.links.may_refuse(link):
            for document in documents:
                list(parents.ancestry(link, document))
    parents.lock()
    if links and (lost := losers(target, name, documents, links, parents, Underway(target, name))):
        raise missing_parent(next(iter(lost.values())))


def _write(
    target: Target,
    name: str,
    documents: list[Document],
    session: ClientSession | None,
    skip_duplicates: bool,
) -> tuple[list[Document | None], QmigrateError | None]:
    # Encoded first, so that a value that BSON cannot hold stops the insert before any write.
    encoded = [bson.encode(document, codec_options=CODEC) for document in documents]
    if max(map(len, encoded)) > _MAX_BYTES:
        raise DocumentTooLarge("no room would be left for a claim")
    results: list[Document | None] = [*documents]
    try:
        target.db[name].insert_many(
            [RawBSONDocument(each) for each in encoded],
            ordered=not skip_duplicates,
            session=session,
        )
    except BulkWriteError as error:
        failures = error.details["writeErrors"]
        if not failures or error.details["writeConcernErrors"]:
            raise
        if skip_duplicates:
            for failure in failures:
                results[failure["index"]] = None
            failures = [failure for failure in failures if failure["code"] != DUPLICATE_KEY]
        else:
            del results[failures[0]["index"] :]
        if failures:
            return results, refusal(name, target.plan.collections[name], failures, error)
    return results, None


def _look_again(
    target: Target, name: str, documents: list[Document]
) -> tuple[list[Document], Refused | None]:
    """Undo the documents that lost a race with a delete, and mend the owners of the others."""
    links = target.links
    underway, parents = Underway(target, name), Parents(target)  # in this order
    lost = losers(target, name, documents, links.out_of(name), parents, underway)
    error: Refused | None = missing_parent(next(iter(lost.values()))) if lost else None
    # The children of a reused key are another's, so these go without a cascade.
    if usurpers := underway.holding(documents, links.into(name)):
        target.db[name].delete_many(by_id(usurpers))
        taken, error = set(map(id, usurpers)), key_in_use(name)
        documents = [document for document in documents if id(document) not in taken]
    if lost:
        _undo(target, name, [document for document in documents if id(document) in lost])
        documents = [document for document in documents if id(document) not in lost]
    for copy in links.copies_in(name):
        spread_owner(target, copy, 0, set_owners(parents, copy, documents))
    return documents, error


def _undo(target: Target, name: str, documents: list[Document]) -> None:
    for start in range(0, len(documents), BATCH):
        which = by_id(documents[start : start + BATCH])
        if not target.links.into(name):
            target.db[name].delete_many(which)
            continue
        with Cascade(target) as cascade:
            for rows in target.batches(name, which):
                cascade.remove(cascade.record(name, "committed", rows))
