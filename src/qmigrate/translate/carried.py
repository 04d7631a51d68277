"""A SQL rule's translation: the pieces that it puts into the plan, and its finding.

`infer` puts the pieces in. `findings` translates again and looks for them, so that a rule that was
deleted from the plan, edited, or added to the source since, cannot pass unnoticed.
"""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from qmigrate.plan.model import Collection
from qmigrate.plan.rules import Default, Index
from qmigrate.translate.finding import Finding, Verdict
from qmigrate.translate.terms import Scope

RULE_SECTIONS = ("indexes", "references", "checks")


@dataclass(frozen=True)
class Piece:
    """An entry in one of a collection's sections, or an option of the column `name`."""

    place: Literal[
        "indexes", "references", "checks",
        "default", "on_update", "required", "enum", "max_length", "digits", "precision",
    ]  # fmt: skip
    name: str
    value: Any

    def is_in(self, collection: Collection) -> bool:
        """Under any name."""
        if self.place == "indexes":
            return any(serves(index, self.value) for index in collection.indexes.values())
        if self.place == "references":  # ranks differ between copies of one schema
            rules = collection.references.values()
            return any(replace(rule, rank=self.value.rank) == self.value for rule in rules)
        if self.place in RULE_SECTIONS:
            return self.value in getattr(collection, self.place).values()
        held = getattr(collection.columns[self.name], self.place)
        if isinstance(held, Default):  # an ancestor's value comes on top of SQL's default
            held = replace(held, parent=None)
        return bool(held == self.value)


@dataclass(frozen=True)
class Carried:
    finding: Finding
    pieces: tuple[Piece, ...] = ()
    vital: bool = True  # False where doing without costs only speed


def carried(
    scope: Scope, kind: str, subject: str, verdict: Verdict, detail: str, *pieces: Piece
) -> Carried:
    table = scope.catalog.short_name(scope.table.schema, scope.table.name)
    return Carried(Finding(kind, table, subject, verdict, detail), pieces, vital=kind != "index")


def with_caveats(verdict: Verdict, detail: str, caveats: list[str]) -> tuple[Verdict, str]:
    return Verdict.APPROXIMATE if caveats else verdict, " ".join([detail, *dict.fromkeys(caveats)])


def serves(index: Index, wanted: Index) -> bool:
    return (
        list(index.keys.items()) == list(wanted.keys.items())
        and index.ignore_case == wanted.ignore_case
        and index.ignore_accents == wanted.ignore_accents
        and index.unique >= wanted.unique
        and index.where == wanted.where
    )
