"""Decoding pgoutput, protocol version 1, into the keys that changed."""

from collections.abc import Mapping
from dataclasses import dataclass
from struct import Struct
from struct import error as StructError

from qmigrate.errors import QmigrateError
from qmigrate.source.live import Changes
from qmigrate.source.slices import Key

_INT16, _UINT32, _UINT64 = (Struct(code).unpack_from for code in (">H", ">I", ">Q"))
_INSERT, _UPDATE, _DELETE, _BEGIN, _COMMIT, _RELATION, _MESSAGE = b"IUDBCRM"
_NEW, _TEXT = b"Nt"
_PARENTS_REMEMBERED = 200_000


@dataclass(frozen=True)
class Followed:
    """What to take from one leaf's changes."""

    collection: str
    key: tuple[str, ...]
    partition: tuple[str, ...] = ()  # its name, where that is part of the key
    watched: tuple[str, ...] = ()  # the columns on which descendants' owner copies depend


@dataclass(frozen=True)
class _Relation:
    followed: Followed
    key: list[int]
    watched: list[int] | None  # None where one is generated, and so never sent


class Decoder:
    def __init__(self, followed: Mapping[int, Followed]) -> None:
        self.changes = Changes()
        self.size = 0  # keys in `changes`, at most
        self.marker: bytes | None = None  # the last one whose transaction is complete
        self._followed = followed
        self._relations: dict[int, _Relation] = {}
        self._transaction = 0
        self._pending_marker: bytes | None = None
        self._parents: dict[tuple[str, Key], int] = {}

    def take(self) -> Changes:
        taken, self.changes, self.size = self.changes, Changes(position=self.changes.position), 0
        return taken

    def feed(self, message: bytes) -> None:
        try:
            self._decode(message)
        except (StructError, IndexError, ValueError):
            raise QmigrateError(
                "The change feed sent a message that does not fit the tables. If their schema "
                "has changed, run `qmigrate copy --follow` again."
            ) from None

    def _decode(self, message: bytes) -> None:
        kind = message[0]
        if kind in (_INSERT, _UPDATE, _DELETE):
            if (oid := _UINT32(message, 1)[0]) in self._relations:
                self._row(self._relations[oid], message)
            elif oid in self._followed:
                raise ValueError("a row came before its relation")
        elif kind == _BEGIN:
            (self._transaction,) = _UINT32(message, 17)
        elif kind == _COMMIT:
            # Rows' positions are not in commit order, so only a commit's end may be confirmed.
            (self.changes.position,) = _UINT64(message, 10)
            self.marker, self._pending_marker = self._pending_marker or self.marker, None
        elif kind == _RELATION:
            self._relation(message)
        elif kind == _MESSAGE and message.startswith(b"qmigrate\0", 10):
            self._pending_marker = message[23:]

    def _relation(self, message: bytes) -> None:
        (oid,) = _UINT32(message, 1)
        if not (followed := self._followed.get(oid)):
            return
        position = message.index(0, message.index(0, 5) + 1) + 2
        names = []
        (count,) = _INT16(message, position)
        position += 2
        for _ in range(count):
            end = message.index(0, position + 1)
            names.append(message[position + 1 : end].decode(errors="replace"))
            position = end + 9
        sent = set(followed.watched) <= set(names)
        watched = [names.index(name) for name in followed.watched] if sent else None
        self._relations[oid] = _Relation(followed, list(map(names.index, followed.key)), watched)

    def _row(self, relation: _Relation, message: bytes) -> None:
        followed, position = relation.followed, 5
        self.changes.transactions.add(self._transaction)
        key: Key | None = None
        while position < len(message):
            is_new = message[position] == _NEW
            values, position = _tuple(message, position + 1)
            parts = [values[column] for column in relation.key]
            # An unchanged key that is stored out of line comes in the old tuple only.
            if None not in parts:
                key = (
                    *(part.decode(errors="replace") for part in parts if part is not None),
                    *followed.partition,
                )
                self.changes.keys.setdefault(followed.collection, set()).add(key)
                self.size += 1
            if key and followed.watched:
                self._parent(relation, key, values if is_new else None)

    def _parent(self, relation: _Relation, key: Key, values: list[bytes | None] | None) -> None:
        """Descendants are read again unless the watched columns are as the feed last sent them."""
        name = relation.followed.collection
        before = self._parents.pop((name, key), None)
        if values is None:
            return
        watched = [values[column] for column in relation.watched or ()]
        now = hash(tuple(watched)) if watched and None not in watched else None
        if now is None or now != before:
            self.changes.parents.setdefault(name, set()).add(key)
        if len(self._parents) >= _PARENTS_REMEMBERED:
            self._parents.clear()
        if now is not None:
            self._parents[name, key] = now


def _tuple(message: bytes, position: int) -> tuple[list[bytes | None], int]:
    """None stands for NULL, and for an unchanged value that was not sent."""
    values: list[bytes | None] = []
    (count,) = _INT16(message, position)
    position += 2
    for _ in range(count):
        if message[position] == _TEXT:
            start = position + 5
            position = start + _UINT32(message, position + 1)[0]
            values.append(message[start:position])
        else:
            values.append(None)
            position += 1
    if position > len(message):
        raise ValueError("a value runs past the end")
    return values, position
