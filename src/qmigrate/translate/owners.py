"""--owner: a field that holds a copy of an ancestor's column."""

from msgspec.structs import replace

from qmigrate.catalog.model import Catalog
from qmigrate.errors import UsageError
from qmigrate.plan.model import Plan
from qmigrate.plan.names import is_field_name, usual_field_name
from qmigrate.plan.rules import Index, Owner
from qmigrate.plan.writer import toml_line
from qmigrate.translate.names import find_column, find_table, unused


def add_owner(catalog: Catalog, plan: Plan, typed: str) -> Plan:
    copy, equals, original = (part.strip() for part in typed.partition("="))
    table, dot, new_name = copy.rpartition(".")
    if not (equals and dot):
        raise UsageError(f"--owner {typed}: write it as in runs.owner_id=bots.user_id.")
    name = find_table(catalog, plan, table, f"--owner {typed}")
    ancestor, column = find_column(catalog, plan, original, f"--owner {typed}")
    collection, field = plan.collections[name], usual_field_name(new_name, plan.naming)
    taken = {*collection.columns, *collection.fields(), *collection.owners}
    if not is_field_name(new_name) or {new_name, field} & taken:
        raise UsageError(f'--owner {typed}: "{new_name}" is taken or reserved. Name a new field.')
    owners = [
        Owner(via=via, field=plan.collections[ancestor].field_of(column))
        for via in _shortest_paths(plan, name, ancestor)
    ]
    if not owners:
        raise UsageError(
            f"--owner {typed}: no chain of foreign keys leads from {name} to {ancestor}."
        )
    if len(owners) > 1:
        raise UsageError(
            f"--owner {typed}: several chains of foreign keys lead to {ancestor}. Write the plan "
            f"without this option, then add one of these under [collections.{name}.owners]:"
            + "".join(f"\n  {toml_line(field, owner)}" for owner in owners)
        )
    index = {unused(f"{name}_{field}", collection.indexes): Index(keys={field: 1})}
    collection = replace(
        collection,
        owners=collection.owners | {field: owners[0]},
        indexes=collection.indexes | index,
    )
    return replace(plan, collections=plan.collections | {name: collection})


def _shortest_paths(plan: Plan, start: str, goal: str) -> list[tuple[str, ...]]:
    level: dict[str, list[tuple[str, ...]]] = {start: [()]}
    seen: set[str] = set()
    while level:
        further: dict[str, list[tuple[str, ...]]] = {}
        for name, paths in level.items():
            for hop, reference in plan.collections[name].references.items():
                if reference.to not in seen:
                    # A few are enough to show the choice, and diamonds would double them.
                    further.setdefault(reference.to, []).extend((*p, hop) for p in paths[:4])
        if goal in further:
            return further[goal]
        seen |= further.keys()
        level = further
    return []
