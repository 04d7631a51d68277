"""Decimal text into Decimal128 or int64, exactly or not at all."""

from decimal import Decimal, DecimalException

import numpy as np
from bson.decimal128 import Decimal128

from qmigrate.codec.cells import Cells, Strips
from qmigrate.codec.elements import DECIMAL, INT64
from qmigrate.codec.encoded import Encoded, Inexact, Problem

TOO_PRECISE = Problem("a number needs more than Decimal128's 34 digits, or is beyond its range")
_NOT_MILLISECONDS = Problem(
    "the value is not a whole number of milliseconds that an int64 holds",
    "remove this column's `as` from the plan, or set exact = false to drop fractions",
)

_SHORT = 18  # characters: so few digits fit the lower half of a Decimal128
_EXPONENT_BIAS = 6176
_DOT, _MINUS, _ZERO, _NINE = b".-09"


def decimal128(number: str | int) -> Decimal128:
    try:
        return Decimal128(Decimal(number))
    except DecimalException:
        raise Inexact(TOO_PRECISE) from None


def decimals(cells: Cells, name: bytes) -> Encoded:
    # The server writes digits and no exponent, or else NaN or Infinity.
    last = cells.at(cells.starts + cells.lengths - 1, cells.lengths).numbers("u1")
    is_short = (cells.lengths <= _SHORT) & (last <= _NINE)
    halves, problems = np.zeros((len(cells), 2), "<u8"), {}
    halves[is_short] = _short_decimals(cells[is_short])
    others = np.flatnonzero(~is_short)
    for row, text in zip(others.tolist(), cells[others].values(), strict=True):
        try:
            halves[row] = np.frombuffer(decimal128(text.decode()).bid, "<u8")
        except Inexact as error:
            problems[row] = error.problem
    return Encoded(Strips.of(len(cells), DECIMAL + name, halves.view("V16")[:, 0]), None, problems)


def _short_decimals(cells: Cells) -> np.ndarray:
    """Decimal128 is a coefficient, then from bit 113 up a biased exponent and a sign."""
    coefficient, scale = np.zeros((2, len(cells)), np.int64)
    last = cells.lengths - 1
    for place in range(int(cells.lengths.max(initial=0))):
        character = cells.at(cells.starts + np.minimum(place, last), last).numbers("u1")
        is_digit = (character >= _ZERO) & (place <= last)
        coefficient = np.where(is_digit, coefficient * 10 + (character - _ZERO), coefficient)
        scale = np.where(character == _DOT, last - place, scale)
    negative = cells.numbers("u1") == _MINUS
    upper = (_EXPONENT_BIAS - scale) << 49 | negative.astype(np.int64) << 63
    return np.column_stack([coefficient, upper]).view(np.uint64)


def unsigned_numbers(cells: Cells, name: bytes) -> Encoded:
    """Decimal128 beyond int64. MongoDB compares, sorts and indexes the two as one."""
    values = cells.numbers(">u8").astype("<u8")
    small, large = np.flatnonzero(values >> 63 == 0), np.flatnonzero(values >> 63)
    upper_half = (_EXPONENT_BIAS << 49).to_bytes(8, "little")
    return Encoded(
        Strips.of(len(small), INT64 + name, values[small]).within(small, len(cells))
        + Strips.of(len(large), DECIMAL + name, values[large], upper_half).within(large, len(cells))
    )


def whole_numbers(cells: Cells, name: bytes) -> Encoded:
    numbers, problems = np.zeros(len(cells), "<i8"), {}
    for row, text in enumerate(cells.values()):
        number = Decimal(text.decode())
        if number.is_finite() and number == int(number) and abs(number) < 2**63:
            numbers[row] = int(number)
        else:
            problems[row] = _NOT_MILLISECONDS
    return Encoded(Strips.of(len(cells), INT64 + name, numbers), None, problems)
