"""LIKE patterns and regular expressions, as far as MongoDB reads them the way SQL does."""

import re

from qmigrate.translate.sql import Untranslatable

_SAFE_PIECE = re.compile(
    r"""
      (?P<set> \[\^? (?: \\[^\w\s] | \\d | [^]\\[] )+ \] )
    | (?P<escape> \\[^\w\s] | \\d )
    | (?P<repeat> (?: [*+?] | \{\d+(?:,\d*)?\} ) (?![*+?{]) )
    | (?P<other> \(\?: | \((?![?*]) | [^\\[({*+?] )
    """,
    re.VERBOSE | re.DOTALL,
)
_SET_ITEM = re.compile(r"(\\.|.)(?:-(\\.|.))?", re.DOTALL)


def from_like(pattern: str, ignore_case: bool) -> str:
    pieces = [
        {"%": ".*", "_": "."}.get(piece) or _letter(piece[-1], ignore_case)
        for piece in re.findall(r"(?s)\\.|.", pattern)
    ]
    return f"(?s)^{''.join(pieces)}\\z"


def from_regex(pattern: str, ignore_case: bool) -> str:
    """In SQL a dot matches a line break, and $ only the very end."""
    pieces, at = [], 0
    while at < len(pattern):
        found = _SAFE_PIECE.match(pattern, at)
        if not found or (found["repeat"] and not at):
            raise Untranslatable(
                f"MongoDB may read its pattern differently from {pattern[at : at + 12]!r} on"
            )
        piece, at = found[0], found.end()
        if found["set"] and ignore_case:
            piece = _both_cases(piece)
        elif piece.isalpha():
            piece = _letter(piece, ignore_case)
        pieces.append("\\z" if piece == "$" else piece)
    return f"(?s){''.join(pieces)}"


def _letter(letter: str, ignore_case: bool) -> str:
    """Both cases are spelled out, since MongoDB's own folding reaches beyond ASCII."""
    if not ignore_case or letter.lower() == letter.upper():
        return re.escape(letter)
    _require_ascii(letter)
    return f"[{letter.lower()}{letter.upper()}]"


def _both_cases(bracket: str) -> str:
    _require_ascii(bracket)
    opening = "[^" if bracket.startswith("[^") else "["
    items = []
    for found in _SET_ITEM.finditer(bracket[len(opening) : -1]):
        first, last = found[1], found[2] or found[1]
        inside = "" if first == "\\d" else bytes(range(ord(first[-1]), ord(last[-1]) + 1)).decode()
        others = [letter.swapcase() for letter in inside if letter.isalpha()]
        items.append("\\-" if found[0] == "-" else found[0])
        if others:
            whole = len(others) == len(inside) > 1
            items.append(f"{others[0]}-{others[-1]}" if whole else "".join(others))
    return f"{opening}{''.join(items)}]"


def _require_ascii(text: str) -> None:
    if not text.isascii():
        raise Untranslatable("SQL and MongoDB fold the case of letters outside ASCII differently")
