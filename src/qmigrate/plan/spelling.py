"""The nearest valid spelling of a mistyped name."""

from collections.abc import Iterable
from difflib import get_close_matches


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when there is no help to give."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    if close := get_close_matches(name.lower()[:200], by_lower, n=1):
        return f' Did you mean "{by_lower[close[0]]}"?'
    if 0 < len(by_lower) <= 16:
        return f" Choose from: {', '.join(by_lower.values())}."
    return ""
