"""Inserting documents as SQL would: defaults, counters, references and owner copies."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import bson
from pymongo.client_session import ClientSession
from pymongo.errors import BulkWriteError, DocumentTooLarge

from qmigrate.errors import QmigrateError
from qmigrate.plan.model import MAX_DOCUMENT_BYTES
from qmigrate.runtime.cascade import Cascade
from qmigrate.runtime.client import CODEC, Document
from qmigrate.runtime.counters import overtake, reserve
from qmigrate.runtime.intents import Underway
from qmigrate.runtime.links import Link
from qmigrate.runtime.owners import owners_of, set_owners, spread_owner
from qmigrate.runtime.parents import Parents, missing_parent
from qmigrate.runtime.paths import by_id, pick
from qmigrate.runtime.refusals import DUPLICATE_KEY, Duplicate, Refused, refusal
from qmigrate.runtime.target import BATCH, Target

_ENCODED_AT_ONCE = 100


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
    overtake(target.db, target.plan, name, rows, documents)
    links = target.links
    if links.into(name) and Underway(target, name).holding(documents, links.into(name)):
        raise key_in_use(name)
    parents = Parents(target, session)
    parents.assume(name, documents)
    families = _families(target, name, documents)
    firsts = [family[0] for family in families]
    for link in links.out_of(name):
        parents.require(link, firsts)
    for copy in links.copies_in(name):
        set_owners(parents, copy, firsts)
        for family in families:
            for document in family:
                document[copy.field] = family[0][copy.field]
    for copy in links.inherited_by(name):
        lacking = [each for each, row in zip(documents, rows, strict=True) if copy.field not in row]
        values = [pick(document, copy.hops[0].child_paths) for document in lacking]
        for document, value in zip(lacking, owners_of(parents, copy, values), strict=True):
            document[copy.field] = fields.convert(
                copy.field, document.get(copy.field) if value is None else value
            )

    if in_transaction := bool(session and session.in_transaction):
        skip_duplicates = False  # MongoDB aborts a transaction at the first
        hold_parents(target, name, firsts, links.out_of(name), parents)
    results, error = _write(target, name, documents, session, skip_duplicates)
    written = [document for document in results if document]
    if written and not in_transaction and (links.out_of(name) or links.into(name)):
        written, lost = _look_again(target, name, written, firsts)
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


def _families(target: Target, name: str, documents: list[Document]) -> list[list[Document]]:
    """Documents grouped by their references, so that each set of parents is checked once."""
    paths = [path for link in target.links.out_of(name) for path in link.child_paths]
    families: defaultdict[Hashable, list[Document]] = defaultdict(list)
    try:
        references = itemgetter(*paths)
        for document in documents:
            families[references(document)].append(document)
    except (KeyError, TypeError):  # remainders, values that cannot be hashed, or no references
        return [[document] for document in documents] if paths else []
    return list(families.values())


def _write(
    target: Target,
    name: str,
    documents: list[Document],
    session: ClientSession | None,
    skip_duplicates: bool,
) -> tuple[list[Document | None], QmigrateError | None]:
    for start in range(0, len(documents), _ENCODED_AT_ONCE):
        _check_storable(documents[start : start + _ENCODED_AT_ONCE])
    results: list[Document | None] = [*documents]
    try:
        target.db[name].insert_many(
            documents,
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


def _check_storable(documents: list[Document]) -> None:
    """The driver would find out only after it had sent the documents before these."""

    def too_large(document: Document) -> bool:
        return len(bson.encode(document, codec_options=CODEC)) > MAX_DOCUMENT_BYTES

    if too_large({"": documents}) and any(map(too_large, documents)):
        raise DocumentTooLarge("no room would be left for a claim")


def _look_again(
    target: Target, name: str, documents: list[Document], firsts: list[Document]
) -> tuple[list[Document], Refused | None]:
    """Undo the documents that lost a race with a delete, and mend the owners of the others."""
    links = target.links
    underway, parents = Underway(target, name), Parents(target)  # in this order
    if not (
        underway
        or any(parents.dangling(link, firsts) for link in links.out_of(name))
        or any(set_owners(parents, copy, [*map(dict, firsts)]) for copy in links.copies_in(name))
    ):
        return documents, None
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
