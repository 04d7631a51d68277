"""The one operation that moves rows: make the target agree with a batch, or say how it differs."""

from collections.abc import Sequence

from bson.raw_bson import RawBSONDocument
from xxhash import xxh3_64_intdigest

from qmigrate.catalog.layout import Layout
from qmigrate.codec.elements import differing_fields, id_element
from qmigrate.codec.encoder import Batch, Refusal, key_text
from qmigrate.plan.model import LEASE
from qmigrate.runtime.client import Database, Document
from qmigrate.runtime.expiry import expired_filter, server_time
from qmigrate.transfer.digest import Digest
from qmigrate.transfer.failover import through_failover
from qmigrate.transfer.mover import check_lease
from qmigrate.transfer.results import Difference, TableResult
from qmigrate.transfer.target import Target

_DUPLICATE, _INVALID = 11000, 121


def tally(layout: Layout, batch: Batch) -> TableResult:
    """What the encoder alone can tell."""
    read, refused = len(batch.documents) + len(batch.refusals), len(batch.refusals)
    return TableResult(
        layout.name,
        read=read,
        refused=refused,
        refusals=list(batch.refusals),
        digest=Digest.of(batch.documents),
    )


def write_batch(
    target: Target,
    layout: Layout,
    batch: Batch,
    lease: str,
    *,
    onto_nothing: bool = False,
    gone: Sequence[bytes] = (),
) -> TableResult:
    """`gone` are further _ids, whose documents must go unless the batch has them."""
    result = tally(layout, batch)
    pending, written, in_doubt = batch.documents, 0, False

    def make_room() -> None:
        nonlocal pending
        ids = [*batch.ids, *gone]
        # What a failed attempt wrote can be read, and yet be lost in a failover. So after one
        # nothing that is there counts, and all is written again.
        stored = set() if in_doubt else set(target.fetch(ids))
        # Delete and insert: a replacement could not mend the type of an _id.
        stale = [id_element(document) for document in stored.difference(batch.documents)]
        pending = [document for document in batch.documents if document not in stored]
        result.removed += len(set(stale).difference(batch.ids))
        if doomed := ids if in_doubt else stale:
            target.delete(doomed, check_lease(target.db, lease))

    def attempt() -> list[Document]:
        nonlocal onto_nothing, written, in_doubt
        try:
            if not onto_nothing:
                make_room()
                written = max(written, len(pending))
                if not pending or target.add(pending, check_lease(target.db, lease)):
                    return []
                make_room()  # only an insert tells which documents are refused
            written, onto_nothing = max(written, len(pending)), False
            check_lease(target.db, lease)
            return target.insert(pending)
        except BaseException:
            in_doubt, onto_nothing = True, False
            raise

    if failures := through_failover()(attempt):
        check_lease(target.db, lease)
        through_failover()(_clear_obstacles, target, layout, failures)
        failures = through_failover()(attempt)
    rejected = {pending[failure["index"]]: failure for failure in failures}
    result.refusals += [_refusal(layout, *each) for each in rejected.items()]
    result.refused += len(failures)
    result.written = written - len(failures)
    result.present = len(batch.documents) - len(failures)
    if rejected:
        result.digest = Digest.of([each for each in batch.documents if each not in rejected])
    return result


def compare_batch(
    target: Target,
    layout: Layout,
    batch: Batch,
    *,
    expiring: bool = False,
    gone: Sequence[bytes] = (),
) -> TableResult:
    result = tally(layout, batch)
    stored = set(through_failover()(target.fetch, [*batch.ids, *gone]))
    theirs = {id_element(document): document for document in stored.difference(batch.documents)}
    missing, differences = {}, []
    for key, document in zip(batch.ids, batch.documents, strict=True):
        if document in stored:
            continue
        if key not in theirs:
            missing[key] = document
        elif fields := [f for f in differing_fields(document, theirs.pop(key)) if f != LEASE]:
            differences.append(
                Difference("different", key, tuple(fields), xxh3_64_intdigest(document))
            )
    expired = expired_ids(target.db, layout, list(missing.values())) if expiring else set()
    differences += [
        Difference("expired" if key in expired else "missing", key, (), xxh3_64_intdigest(document))
        for key, document in missing.items()
    ]
    result.keep(differences + [Difference("extra", key) for key in gone if key in theirs])
    result.present = len(batch.documents) - len(missing)
    return result


def expired_ids(db: Database, layout: Layout, documents: list[bytes]) -> set[bytes]:
    """Of those that TTL would remove, as MongoDB itself judges without storing them."""
    found: set[bytes] = set()
    if not documents or not layout.collection.ttl:
        return found
    condition = expired_filter(layout.collection, server_time(db))
    raw = db.with_options(
        codec_options=db.codec_options.with_options(document_class=RawBSONDocument)
    )
    # A command must stay under 16 MiB, which only a batch's last row can threaten.
    for some in filter(None, (documents[:-1], documents[-1:])):
        literal = {"$literal": list(map(RawBSONDocument, some))}
        pipeline: list[Document] = [
            {"$documents": literal},
            {"$match": condition},
            {"$project": {"_id": 1}},
        ]
        found.update(id_element(bytes(each.raw)) for each in raw.aggregate(pipeline))
    return found


def _clear_obstacles(target: Target, layout: Layout, failures: list[Document]) -> None:
    """Remove rules of the plan that stand in the way. They are built again after the pass.

    Two rows that swapped a unique value collide halfway, and a validator may predate the plan.
    """
    tripped = {tuple(failure.get("keyPattern", ())) for failure in failures}
    for name, index in layout.collection.indexes.items():
        if index.unique and tuple(index.keys) in tripped:
            target.drop_index(name)
    if any(failure["code"] == _INVALID for failure in failures):
        target.drop_validator()


def _refusal(layout: Layout, document: bytes, failure: Document) -> Refusal:
    fields = ", ".join(failure.get("keyPattern", ())) or None
    if failure["code"] == _DUPLICATE and fields == "_id":
        reason, remedy = "another row has the same _id", 'store the key with as = "string"'
    elif failure["code"] == _DUPLICATE:
        reason, remedy = "it repeats a value under a unique index", "drop that index in MongoDB"
    elif failure["code"] == _INVALID:
        reason = "the collection's validator rejects it"
        remedy = "correct the row, or copy with a user who has dbAdmin"
    else:
        reason = f"MongoDB rejects it with code {failure['code']}"
        remedy = 'store its key or its arrays with as = "string", or drop the index that they break'
    return Refusal(layout.table.label, key_text(id_element(document)), fields, reason, remedy)
