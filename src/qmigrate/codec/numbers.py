"""Decimal text into Decimal128 or int64, exactly or not at all."""

from decimal import Decimal, DecimalException

from bson.decimal128 import Decimal128

from qmigrate.codec.cells import Cells, Encoded, Inexact, Problem
from qmigrate.codec.elements import DECIMAL, INT64

TOO_PRECISE = Problem("a number needs more than Decimal128's 34 digits, or is beyond its range")
_NOT_MILLISECONDS = Problem(
    "the value is not a whole number of milliseconds that an int64 holds",
    "remove this column's `as` from the plan, or set exact = false to drop fractions",
)

_DIGITS = 34
# Decimal128 is a sign bit, a biased exponent from bit 113 up, and the coefficient below it.
_EXPONENTS = [(6176 - scale) << 113 for scale in range(_DIGITS + 1)]
_MINUS = 1 << 127


def decimal128(number: str | int) -> Decimal128:
    try:
        return Decimal128(Decimal(number))
    except DecimalException:
        raise Inexact(TOO_PRECISE) from None


def decimals(cells: Cells, name: bytes) -> Encoded:
    head, result = DECIMAL + name, Encoded([])
    add = result.elements.append
    for text in cells.values():
        # Digits with no exponent, few enough to fit: everything but NaN, infinity and the huge.
        if len(text) <= _DIGITS and text[-1] <= 57:
            whole, _, fraction = text.partition(b".")
            coefficient = int(whole + fraction)
            bits = coefficient if coefficient >= 0 else _MINUS - coefficient
            add(head + (bits + _EXPONENTS[len(fraction)]).to_bytes(16, "little"))
            continue
        try:
            add(head + decimal128(text.decode()).bid)
        except Inexact as error:
            result.problems[len(result.elements)] = error.problem
            add(b"")
    return result


def whole_numbers(cells: Cells, name: bytes) -> Encoded:
    result = Encoded([])
    for position, text in enumerate(cells.values()):
        number = Decimal(text.decode())
        if number.is_finite() and number == int(number) and abs(number) < 2**63:
            result.elements.append(INT64 + name + int(number).to_bytes(8, "little", signed=True))
        else:
            result.problems[position] = _NOT_MILLISECONDS
            result.elements.append(b"")
    return result
