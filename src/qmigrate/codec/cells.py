"""Columns of byte strings, cut and joined with NumPy so that no Python runs for each value."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]
Buffer: TypeAlias = bytes | bytearray


@dataclass(frozen=True)
class Cells:
    """Byte strings that lie in one buffer."""

    buffer: Buffer
    starts: Integers
    lengths: Integers  # -1 for NULL
    checked_text: bool = True

    @classmethod
    def of(cls, values: list[bytes]) -> "Cells":
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        return cls(b"".join(values), lengths.cumsum() - lengths, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> "Cells":
        return self.at(self.starts[rows], self.lengths[rows])

    def at(self, starts: Integers, lengths: Integers) -> "Cells":
        return replace(self, starts=starts, lengths=lengths)

    def numbers(self, dtype: str, offset: int = 0) -> NDArray[Any]:
        return _at_every_byte(self.buffer, dtype)[self.starts + offset]

    def value(self, row: int) -> bytes:
        return bytes(self.buffer[self.starts[row] : self.starts[row] + self.lengths[row]])

    def values(self) -> list[bytes]:
        buffer, ends = bytes(self.buffer), self.starts + self.lengths
        return [buffer[a:b] for a, b in zip(self.starts.tolist(), ends.tolist(), strict=True)]

    def columns(self, count: int, header: int, gap: int) -> list["Cells"]:
        """Split rows or records: `header` bytes, then cells that each follow `gap` bytes."""
        columns, position = [], self.starts + header
        length_at = _at_every_byte(self.buffer, ">i4")
        for _ in range(count):
            lengths, starts = length_at[position + gap].astype(np.int64), position + (gap + 4)
            columns.append(self.at(starts, lengths))
            position = starts + np.maximum(lengths, 0)
        return columns


# The rows that it adds to, and their bytes: cells, an item each, or one item for them all.
_Piece: TypeAlias = tuple[Integers | slice, Cells | NDArray[Any]]


@dataclass(frozen=True)
class Strips:
    """A byte string for each row, kept as pieces so that each byte is copied once, by `join`."""

    count: int
    pieces: tuple[_Piece, ...] = ()

    @classmethod
    def of(cls, count: int, *parts: bytes | NDArray[Any] | Cells) -> "Strips":
        items = (np.frombuffer(p, f"V{len(p)}") if isinstance(p, bytes) else p for p in parts)
        return cls(count, tuple((slice(None), each) for each in items))

    def __add__(self, other: "Strips") -> "Strips":
        return Strips(self.count, self.pieces + other.pieces)

    def within(self, rows: Integers, count: int) -> "Strips":
        """As these rows among `count`; the others are empty."""
        return Strips(count, tuple((rows[own], part) for own, part in self.pieces))

    def sizes(self) -> Integers:
        sizes = np.zeros(self.count, np.int64)
        for rows, part in self.pieces:
            sizes[rows] += part.lengths if isinstance(part, Cells) else part.itemsize
        return sizes

    def join(self) -> Cells:
        """The rows lie end to end, in order."""
        sizes = self.sizes()
        starts = sizes.cumsum() - sizes
        buffer, cursors = bytearray(int(sizes.sum())), starts.copy()
        for rows, part in self.pieces:
            if isinstance(part, Cells):
                _copy(part, buffer, cursors[rows])
                cursors[rows] += part.lengths
            else:
                _at_every_byte(buffer, part.dtype)[cursors[rows]] = part
                cursors[rows] += part.itemsize
        return Cells(buffer, starts, sizes)


def _at_every_byte(buffer: Buffer, dtype: Any) -> NDArray[Any]:
    count = max(0, len(buffer) - np.dtype(dtype).itemsize + 1)
    return np.ndarray(count, dtype, buffer, strides=(1,))


def _copy(cells: Cells, buffer: bytearray, places: Integers) -> None:
    """Two blocks of one power of two, a string's first and last, cover it whatever its length."""
    powers = np.frexp(cells.lengths)[1]  # 0 for an empty string
    present = np.flatnonzero(np.bincount(powers)).tolist()
    for power in filter(None, present):
        rows = np.flatnonzero(powers == power) if len(present) > 1 else slice(None)
        block = 1 << (power - 1)
        origin, destination = (_at_every_byte(each, f"V{block}") for each in (cells.buffer, buffer))
        starts, ends, rest = cells.starts[rows], places[rows], cells.lengths[rows] - block
        destination[ends] = origin[starts]
        destination[ends + rest] = origin[starts + rest]
