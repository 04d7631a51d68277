"""Which tables a selection names."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

from qmigrate.errors import UsageError
from qmigrate.plan.model import Selection
from qmigrate.plan.spelling import did_you_mean

Name: TypeAlias = tuple[str, str]  # schema and table


def select_tables(
    selection: Selection,
    *,
    default_schema: str,
    schemas: Collection[str],
    tables: Collection[Name],
    only_by_name: Collection[Name] = (),
    immovable: Mapping[Name, str] = {},
) -> set[Name]:
    """`only_by_name` move only when listed. `immovable` says what each other relation is."""
    for schema in selection.schemas:
        if schema not in schemas:
            raise UsageError(f'The source has no schema "{schema}".{did_you_mean(schema, schemas)}')
    searched = selection.schemas or schemas
    known = [*tables, *only_by_name, *immovable]

    def find(typed: str) -> Name:
        bare = [name for name in known if name[1] == typed]
        bare = [name for name in bare if name[0] in searched] or bare
        found = (
            [name for name in known if ".".join(name) == typed]
            or [name for name in bare if name[0] == default_schema]
            or bare
        )
        if not found:
            spellings = [".".join(name) if "." in typed else name[1] for name in tables]
            raise UsageError(f'The source has no table "{typed}".{did_you_mean(typed, spellings)}')
        if len(found) > 1:
            choices = ", ".join(sorted(".".join(name) for name in found))
            raise UsageError(f'"{typed}" could be any of {choices}. Give its schema too.')
        if found[0] in immovable:
            raise UsageError(f'"{typed}" is {immovable[found[0]]}.')
        return found[0]

    chosen = set(map(find, selection.tables)) or {name for name in tables if name[0] in searched}
    if not chosen:  # as when a URL names no database, and so leads to the user's own
        raise UsageError(
            "The source has no tables to move. Check the database's name in its URL, and --schema."
        )
    return chosen - set(map(find, selection.exclude))
