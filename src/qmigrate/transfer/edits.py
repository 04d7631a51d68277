"""What SQL must do to agree with MongoDB."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from qmigrate.catalog.layout import Layout
from qmigrate.codec.decoder import Misfit, decode_key, decode_row
from qmigrate.codec.elements import id_element
from qmigrate.codec.encoder import key_text
from qmigrate.errors import CheckFailed
from qmigrate.plan.model import EXACT
from qmigrate.source.interface import Snapshot, TextRow
from qmigrate.source.live import Edit
from qmigrate.transfer.agreement import expired_ids
from qmigrate.transfer.digest import content_hashes
from qmigrate.transfer.failover import through_failover
from qmigrate.transfer.keyed import batches
from qmigrate.transfer.move import Move, listing
from qmigrate.transfer.results import Difference, TableResult
from qmigrate.transfer.target import Target

MISFITS = (
    "These documents do not fit in SQL, so nothing was changed. Mend them, and roll back again:"
)

_DOCUMENTS_AT_ONCE = 1_000


def edits_for(
    move: Move, snapshot: Snapshot, layouts: list[Layout], results: list[TableResult]
) -> Iterator[Edit]:
    """The snapshot is needed only for this call, not while the edits are being drawn."""
    misfits: list[str] = []
    parts = []
    for layout, result in zip(layouts, results, strict=True):
        target = move.setting.target(layout)
        if layout.collection.key or not result.unequal:
            differences = result.differences
        else:
            deletes, differences = _unkeyed(snapshot, target, layout)
            parts.append(iter(deletes))
        parts.append(_edits(target, layout, differences, misfits))

    def all_or_none() -> Iterator[Edit]:
        yield from chain.from_iterable(parts)
        if misfits:
            raise CheckFailed(listing(MISFITS, misfits))

    return all_or_none()


def _edits(
    target: Target, layout: Layout, differences: list[Difference], misfits: list[str]
) -> Iterator[Edit]:
    for start in range(0, len(differences), _DOCUMENTS_AT_ONCE):
        some = differences[start : start + _DOCUMENTS_AT_ONCE]
        ids = [each.id for each in some if each.kind in ("extra", "different")]
        stored = through_failover()(target.fetch, ids)
        documents = {id_element(document): document for document in stored}
        ids_gone = set(ids).difference(documents)  # no validator stops a delete
        for each in some:
            label = key_text(each.id)
            try:
                if each.id in ids_gone:
                    raise Misfit("it was deleted during the rollback")
                if each.kind == "missing":
                    yield Edit(layout, "delete", decode_key(layout, each.id), {}, label)
                elif each.kind == "extra":
                    yield Edit(
                        layout,
                        "insert",
                        (),
                        _writable(layout, decode_row(layout, documents[each.id])),
                        label,
                    )
                elif each.kind == "different" and (
                    values := _changed(layout, documents[each.id], each.fields)
                ):
                    yield Edit(layout, "update", decode_key(layout, each.id), values, label)
            except Misfit as error:
                misfits.append(f"{layout.table.label}, key {label}: {error}")


def _changed(layout: Layout, document: bytes, fields: tuple[str, ...]) -> TextRow:
    remainders = tuple(each.removeprefix(f"{EXACT}.") for each in fields)
    return _writable(layout, decode_row(layout, document, remainders))


def _writable(layout: Layout, row: TextRow) -> TextRow:
    generated = {column.name for column in layout.table.columns if column.generated}
    return {name: text for name, text in row.items() if name not in generated}


def _unkeyed(
    snapshot: Snapshot, target: Target, layout: Layout
) -> tuple[list[Edit], list[Difference]]:
    """Pair rows with equal documents: the rows left over go, and the documents left over come."""
    unpaired = Counter(
        each for documents in target.scan() for each in content_hashes(documents).tolist()
    )
    deletes, inserts = [], []
    with snapshot.shared.open() as reader:
        for span in snapshot.spans(layout, 2**62):
            for batch in batches(reader, layout, span):
                expired = expired_ids(target.db, layout, batch.documents)
                for key, content, address in zip(
                    batch.ids,
                    content_hashes(batch.documents).tolist(),
                    batch.addresses,
                    strict=True,
                ):
                    if unpaired[content]:
                        unpaired[content] -= 1
                    elif key not in expired:
                        deletes.append(
                            Edit(
                                layout,
                                "delete",
                                (address.decode(), span.leaf.name),
                                {},
                                f"at {address.decode()}",
                            )
                        )
    for documents in target.scan():
        for document, content in zip(documents, content_hashes(documents).tolist(), strict=True):
            if unpaired[content]:
                unpaired[content] -= 1
                inserts.append(Difference("extra", id_element(document)))
    return deletes, inserts
