"""One column of many rows, on its way in as cells and on its way out as BSON elements."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Integers: TypeAlias = NDArray[np.int64]


@dataclass(frozen=True)
class Problem:
    """Why a value cannot arrive exactly. It never quotes the value."""

    reason: str
    remedy: str = 'set as = "string" for this column in the plan, or change the row'


class Inexact(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


@dataclass(frozen=True)
class Cells:
    buffer: bytes
    starts: Integers
    lengths: Integers  # -1 for NULL
    checked_text: bool

    def numbers(self, dtype: str, offset: int = 0) -> NDArray[Any]:
        return _read(self.buffer, dtype, self.starts + offset)

    def values(self) -> list[bytes]:
        buffer, ends = self.buffer, self.starts + self.lengths
        return [buffer[a:b] for a, b in zip(self.starts.tolist(), ends.tolist(), strict=True)]

    def at(self, starts: Integers, lengths: Integers) -> "Cells":
        return Cells(self.buffer, starts, lengths, self.checked_text)

    def columns(self, count: int, header: int, gap: int) -> list["Cells"]:
        """Split rows or records: `header` bytes, then cells that each follow `gap` bytes."""
        columns, position = [], self.starts + header
        for _ in range(count):
            lengths = _read(self.buffer, ">i4", position + gap).astype(np.int64)
            starts = position + gap + 4
            columns.append(self.at(starts, lengths))
            position = starts + np.maximum(lengths, 0)
        return columns


@dataclass
class Encoded:
    """An element for each cell. An empty one stands for an absent field."""

    elements: list[bytes]
    exact: list[bytes] | None = None  # the elements for _exact, where any cell has one
    problems: dict[int, Problem] = field(default_factory=dict)


def packed(*parts: bytes | NDArray[Any]) -> list[bytes]:
    """For each row, these parts end to end: constant bytes, or that row's item of an array."""
    arrays = [np.frombuffer(p, f"V{len(p)}") if isinstance(p, bytes) else p for p in parts]
    count = next(len(part) for part in parts if not isinstance(part, bytes))
    rows = np.empty(count, [(str(n), array.dtype) for n, array in enumerate(arrays)])
    for n, array in enumerate(arrays):
        rows[str(n)] = array
    result: list[bytes] = rows.view(f"V{rows.itemsize}").tolist()
    return result


def spread(values: list[bytes], positions: NDArray[Any], count: int, fill: bytes) -> list[bytes]:
    """`count` items: `values` at `positions`, and `fill` elsewhere."""
    result = [fill] * count
    for position, value in zip(positions.tolist(), values, strict=True):
        result[position] = value
    return result


def _read(buffer: bytes, dtype: str, offsets: Integers) -> NDArray[Any]:
    size = np.dtype(dtype).itemsize
    at_every_byte: NDArray[Any] = np.ndarray(len(buffer) - size + 1, dtype, buffer, strides=(1,))
    return at_every_byte[offsets]
