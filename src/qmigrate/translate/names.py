"""The names of collections and fields."""

import re
from collections.abc import Container, Sequence

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Table
from qmigrate.errors import PlanError
from qmigrate.plan.model import RESERVED_PREFIX
from qmigrate.plan.names import Naming, camel, is_collection_name, is_field_name


def unused(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate


def usual_collection_name(catalog: Catalog, table: Table) -> str:
    return table.name if table.schema == catalog.default_schema else f"{table.schema}_{table.name}"


def collection_names(catalog: Catalog, number_clashes: bool) -> dict[str, Table]:
    named: dict[str, Table] = {}
    for table in sorted(catalog.tables, key=lambda table: table.schema != catalog.default_schema):
        name = usual_collection_name(catalog, table)
        if not is_collection_name(name):
            name = re.sub(r"[$.]", "_", name)
            name = f"table{name}" if name.startswith(RESERVED_PREFIX) else name
        if name in named and not number_clashes:
            raise PlanError(
                f"The tables {named[name].label} and {table.label} would both become the "
                f'collection "{name}". Run `qmigrate plan`, which gives them separate names that '
                "you can edit, or exclude one."
            )
        named[unused(name, named)] = table
    return named


def field_names(columns: Sequence[str], naming: Naming) -> dict[str, str]:
    """A column that can keep its name does, and the others make way."""
    wanted = {column: _field_name(column, naming) for column in columns}
    taken = {column for column, field in wanted.items() if field == column}
    for column, field in wanted.items():
        if field != column:
            wanted[column] = unused(field, taken)
            taken.add(wanted[column])
    return wanted


def _field_name(column: str, naming: Naming) -> str:
    name = column
    if not is_field_name(name):
        name = re.sub(r"^\$|\.", "_", name)
        name = name if is_field_name(name) else f"{name}_"
    return camel(name) if naming == "camel" else name
