"""The names of collections and fields."""

import re
from collections import Counter
from collections.abc import Container, Sequence

from qmigrate.catalog.model import Catalog
from qmigrate.catalog.tables import Table
from qmigrate.errors import PlanError, UsageError
from qmigrate.plan.model import RESERVED_PREFIX, Plan
from qmigrate.plan.names import Naming, is_collection_name, usual_field_name
from qmigrate.plan.spelling import did_you_mean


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
    wanted = {column: usual_field_name(column, naming) for column in columns}
    taken = set(columns)
    for column, field in wanted.items():
        if field != column:
            wanted[column] = unused(field, taken)
            taken.add(wanted[column])
    return wanted


def find_table(catalog: Catalog, plan: Plan, typed: str, option: str) -> str:
    """The collection that a user means by a table's name or its own."""
    known = _spellings(catalog, plan)
    if typed not in known:
        raise UsageError(f'{option}: there is no table "{typed}".{did_you_mean(typed, known)}')
    return known[typed]


def find_column(catalog: Catalog, plan: Plan, typed: str, option: str) -> tuple[str, str]:
    """The collection and the column that a user means by TABLE.COLUMN. Either may hold dots."""
    if "." not in typed:
        raise UsageError(f"{option}: name the column as TABLE.COLUMN.")
    tables = [table for table in _spellings(catalog, plan) if typed.startswith(f"{table}.")]
    table = max(tables, key=len, default=typed.rpartition(".")[0])
    name, wanted = find_table(catalog, plan, table, option), typed[len(table) + 1 :]
    columns = plan.collections[name].columns
    for column, options in columns.items():
        if wanted == column or (wanted == options.field and wanted not in columns):
            return name, column
    raise UsageError(f'{option}: {table} has no column "{wanted}".{did_you_mean(wanted, columns)}')


def _spellings(catalog: Catalog, plan: Plan) -> dict[str, str]:
    tables = {name: catalog.table_of(each) for name, each in plan.collections.items()}
    bare = Counter(table.name for table in tables.values() if table)
    known = {name: name for name in tables}
    for name, table in tables.items():
        if table:
            known[table.label] = name
            if bare[table.name] == 1 or table.schema == catalog.default_schema:
                known[table.name] = name
    return known
