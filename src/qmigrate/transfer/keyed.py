"""Rows by key, and the descendants of rows, as batches."""

from collections.abc import Iterable, Iterator

from qmigrate.catalog.layout import Hop, Layout
from qmigrate.catalog.tables import Table
from qmigrate.codec.encoder import Batch, encode_rows
from qmigrate.source.interface import Reader
from qmigrate.source.slices import Descendants, Key, Keys, KeysAlone, Slice
from qmigrate.transfer.tasks import batch_rows

_KEYS_AT_ONCE = 5_000
_NO_ROWS = Batch([], [], [])


def batches(reader: Reader, layout: Layout, part: Slice) -> Iterator[Batch]:
    for rows in reader.read(layout, part, batch_rows(layout)):
        yield encode_rows(layout, rows)


def rows_with_keys(
    reader: Reader, layout: Layout, keys: Iterable[Key]
) -> Iterator[tuple[Batch, list[bytes]]]:
    """Batches of the rows that exist, then an empty one with the _ids that have no document."""
    for some in _in_parts(keys):
        gone = {
            key
            for batch in batches(reader, layout.keys_only(), KeysAlone(some))
            for key in batch.ids
        }
        for batch in batches(reader, layout, Keys(some)):
            gone.difference_update(batch.ids)
            yield batch, []
        if gone:
            yield _NO_ROWS, list(gone)


def descendants(
    reader: Reader, layout: Layout, hops: tuple[Hop, ...], keys: Iterable[Key]
) -> Iterator[Batch]:
    for some in _in_parts(keys):
        yield from batches(reader, layout, Descendants(hops, some))


def paths_to(layout: Layout, ancestor: Table) -> set[tuple[Hop, ...]]:
    """The ways in which this layout's owner copies depend on a table."""
    return {
        slot.hops[:depth]
        for slot in layout.slots
        for depth, hop in enumerate(slot.hops, 1)
        if hop.parent.label == ancestor.label
    }


def _in_parts(keys: Iterable[Key]) -> Iterator[list[Key]]:
    listed = list(keys)
    for start in range(0, len(listed), _KEYS_AT_ONCE):
        yield listed[start : start + _KEYS_AT_ONCE]
