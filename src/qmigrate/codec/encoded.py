"""What encoding a column gives: BSON elements, their remainders, and the values that do not fit."""

from dataclasses import dataclass, field

import numpy as np

from qmigrate.codec.cells import Integers, Strips


@dataclass(frozen=True)
class Problem:
    """Why a value cannot arrive exactly. It never quotes the value."""

    reason: str
    remedy: str = 'set as = "string" for this column in the plan, or change the row'


class Inexact(Exception):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem


@dataclass
class Encoded:
    """An element for each cell. An empty one stands for an absent field."""

    elements: Strips
    exact: Strips | None = None  # the elements for _exact, where any cell has one
    problems: dict[int, Problem] = field(default_factory=dict)

    def __add__(self, other: "Encoded") -> "Encoded":
        """Each row's elements, end to end."""
        exact = (
            self.exact + other.exact if self.exact and other.exact else self.exact or other.exact
        )
        return Encoded(self.elements + other.elements, exact, other.problems | self.problems)

    def within(self, rows: Integers, count: int) -> "Encoded":
        problems = {int(rows[row]): problem for row, problem in self.problems.items()}
        exact = self.exact and self.exact.within(rows, count)
        return Encoded(self.elements.within(rows, count), exact, problems)


def documents(head: bytes, elements: Strips, *, keep_empty: bool = True) -> Strips:
    """For each row, `head` and then the document of that row's elements."""
    sizes, count = elements.sizes(), elements.count
    rows = np.arange(count) if keep_empty else np.flatnonzero(sizes)
    opening = Strips.of(len(rows), *filter(None, [head]), (sizes[rows] + 5).astype("<i4"))
    closing = Strips.of(len(rows), b"\0")
    if len(rows) < count:
        opening, closing = opening.within(rows, count), closing.within(rows, count)
    return opening + elements + closing
