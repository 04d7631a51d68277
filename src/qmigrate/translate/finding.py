"""One thing that SQL did, and what becomes of it."""

import re
from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    MONGODB = "enforced by MongoDB"
    RUNTIME = "enforced by the runtime"  # only for writes made through it
    APPROXIMATE = "approximate"
    NEEDS_YOU = "needs you"


@dataclass(frozen=True)
class Finding:
    kind: str
    table: str | None  # qualified only outside the default schema
    subject: str  # the rule's, column's or object's name; empty for the table as a whole
    verdict: Verdict
    detail: str  # how it is kept, how it differs, or what to do
    number: int = 1  # tells apart findings that would otherwise share a name

    @property
    def name(self) -> str:
        """Needs no quotes in a shell."""
        place = ".".join(filter(None, (self.table, self.subject)))
        suffix = f"+{self.number}" if self.number > 1 else ""
        return re.sub(r"[^\w.:-]", "_", f"{self.kind}:{place}") + suffix
