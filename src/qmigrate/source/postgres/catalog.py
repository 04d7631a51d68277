"""Reading PostgreSQL's catalog, in a number of queries that does not grow with the tables."""

from sqlalchemy import Connection

from qmigrate.catalog.model import Catalog, SqlObject
from qmigrate.catalog.tables import Leaf, Table
from qmigrate.plan.model import Selection
from qmigrate.source.postgres.catalog_objects import read_objects
from qmigrate.source.postgres.catalog_relations import DEFAULT_SCHEMA, Relations
from qmigrate.source.postgres.catalog_rules import Rules
from qmigrate.source.postgres.catalog_samples import read_samples
from qmigrate.source.postgres.catalog_sequences import read_sequences
from qmigrate.source.postgres.catalog_types import Columns


def read_catalog(connection: Connection, selection: Selection) -> Catalog:
    """Only reads. With `search_path = pg_catalog`, the SQL that it returns is fully qualified."""
    relations = Relations(connection, selection)
    columns = Columns(connection, [root.oid for root in relations.roots])
    rules = Rules(connection, relations)
    loose_in = [] if selection.tables else relations.schemas
    sequences = read_sequences(connection, columns.sequences(), loose_in)
    sequence_names = {oid: sequence.name for oid, sequence in sequences.items()}
    samples = read_samples(connection, relations)
    tables = []
    objects = list(read_objects(connection, relations))
    for root in relations.roots:
        key, key_per_partition, key_deferrable = rules.key(root)
        tables.append(
            Table(
                schema=root.schema,
                name=root.name,
                columns=columns.of(root.oid, sequence_names, samples),
                leaves=tuple(Leaf(leaf.schema, leaf.name) for leaf in relations.leaves(root)),
                key=key,
                key_per_partition=key_per_partition,
                key_deferrable=key_deferrable,
                partitioned=root.kind == "p",
                inherits=tuple(relations.by_oid[parent].label for parent in root.parents),
                indexes=rules.indexes(root),
                foreign_keys=rules.foreign_keys(root),
                checks=(*rules.checks(root), *columns.domain_checks(root.oid)),
            )
        )
        for column in columns.inner_domains(root.oid):
            objects.append(SqlObject("domain", root.schema, column, root.name))
    return Catalog(
        "postgres", DEFAULT_SCHEMA, tuple(tables), tuple(sequences.values()), tuple(objects)
    )
