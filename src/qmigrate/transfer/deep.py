"""`compare --deep`: checks that do not rest on the encoder."""

from qmigrate.catalog.layout import Layout
from qmigrate.codec.decoder import decode_key, decode_row
from qmigrate.codec.elements import id_element
from qmigrate.source.interface import Reader
from qmigrate.transfer.results import Difference, TableResult
from qmigrate.transfer.target import Target


def judge_documents(
    reader: Reader, target: Target, layout: Layout, ids: list[bytes]
) -> TableResult:
    """Decode these documents, and name those that the source finds unlike their rows."""
    differences = []
    for documents in filter(None, target.scan_ids(ids)):
        found = list(map(id_element, documents))
        partitions = [decode_key(layout, each) for each in found] if layout.tagged else []
        rows = [decode_row(layout, each) for each in documents]
        differences += [
            Difference("different", found[position], fields)
            for position, fields in reader.unequal_fields(layout, partitions, rows).items()
        ]
    return TableResult(layout.name, len(ids), different=len(differences), differences=differences)


def sums_agree(reader: Reader, target: Target, layout: Layout) -> bool:
    """For a table with no key, where there is no telling which rows differ, or how many."""
    sums = (
        reader.checksum(layout, [decode_row(layout, each) for each in documents])
        for documents in filter(None, target.scan())
    )
    return sum(sums) == reader.checksum(layout)
