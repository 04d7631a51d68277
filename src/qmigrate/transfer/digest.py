"""Order-independent summaries of documents and of their keys."""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from qmigrate.codec.elements import OBJECT_ID

Hashes: TypeAlias = NDArray[np.uint64]

_AFTER_OBJECT_ID = 21  # a document's length, then its _id element


@dataclass(frozen=True)
class Digest:
    """Stored in the target, so the way it is computed is part of the record's format."""

    count: int = 0
    total: int = 0  # of each document's XXH3, modulo 2**64

    @classmethod
    def of(cls, documents: list[bytes]) -> "Digest":
        keyless = documents and documents[0][4:5] == OBJECT_ID
        hashes = content_hashes(documents) if keyless else hashes_of(documents)
        return cls(len(documents), int(hashes.sum()))

    def __add__(self, other: "Digest") -> "Digest":
        return Digest(self.count + other.count, (self.total + other.total) % 2**64)

    def __str__(self) -> str:
        return f"{self.count}:{self.total:016x}"


def hashes_of(values: Iterable[bytes]) -> Hashes:
    return np.fromiter(map(xxh3_64_intdigest, values), np.uint64)


def content_hashes(documents: Iterable[bytes]) -> Hashes:
    """For documents of a table with no key, whose ObjectIds mean nothing."""
    return hashes_of(document[_AFTER_OBJECT_ID:] for document in documents)


class HashFile:
    """Eight bytes for each row, kept on disk so that memory does not grow with the table."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(256 * 1024)  # noqa: SIM115

    def add(self, hashes: Hashes) -> None:
        self._file.write(hashes.tobytes())

    def sorted(self) -> Hashes:
        self._file.rollover()
        self._file.flush()
        if not self._file.tell():
            return np.empty(0, np.uint64)
        hashes = np.memmap(self._file, np.uint64)
        hashes.sort()
        return hashes

    def close(self) -> None:
        self._file.close()


def among(wanted: Hashes, ordered: Hashes) -> NDArray[np.bool_]:
    return ordered.searchsorted(wanted, "right") > ordered.searchsorted(wanted)


def count_surplus(ours: Hashes, theirs: Hashes, step: int = 1 << 20) -> int:
    """How many of `ours` have no partner in `theirs`. Both are sorted multisets."""
    surplus = 0
    for start in range(0, len(ours), step):
        chunk = ours[start : start + step]
        occurrence = np.arange(start, start + len(chunk)) - ours.searchsorted(chunk)
        partners = theirs.searchsorted(chunk, "right") - theirs.searchsorted(chunk)
        surplus += int((occurrence >= partners).sum())
    return surplus
