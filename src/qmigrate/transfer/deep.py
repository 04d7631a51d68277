"""`compare --deep`: a check that does not rest on the encoder."""

from qmigrate.catalog.layout import Layout
from qmigrate.codec.decoder import decode_key, decode_row
from qmigrate.codec.elements import id_element
from qmigrate.source.interface import Reader
from qmigrate.transfer.results import Difference, TableResult
from qmigrate.transfer.target import Target


def judge_documents(reader: Reader, target: Target, layout: Layout, result: TableResult) -> None:
    """Decode every document, and add to `result` what the source finds unlike its row."""
    if not layout.slots:
        return
    if not layout.collection.key:
        sums = (
            reader.checksum(layout, [decode_row(layout, each) for each in some])
            for some in target.scan()
            if some
        )
        if not result.expired and sum(sums) != reader.checksum(layout):
            result.different += 1  # with no key there is no telling which, or how many
        return
    for documents in filter(None, target.scan()):
        ids = list(map(id_element, documents))
        partitions = [decode_key(layout, each) for each in ids] if layout.tagged else []
        unequal = reader.unequal_fields(
            layout, partitions, [decode_row(layout, each) for each in documents]
        )
        differences = [
            Difference("different", ids[position], fields) for position, fields in unequal.items()
        ]
        result.add(TableResult(layout.name, different=len(differences), differences=differences))
