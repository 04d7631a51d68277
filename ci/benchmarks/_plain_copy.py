"""The script that people write: a server cursor, dict rows, unordered insert_many of 5,000.

Usage: _plain_copy.py SOURCE TARGET [COLUMN TO INDEX UNIQUELY]
"""

import sys
from decimal import Decimal

import psycopg
from bson import Decimal128
from bson.codec_options import TypeEncoder, TypeRegistry
from psycopg.rows import dict_row
from pymongo import MongoClient


class Decimals(TypeEncoder):
    python_type = Decimal

    def transform_python(self, value):
        return Decimal128(value)


def copy(source, target, unique=None):
    client = MongoClient(
        target, uuidRepresentation="standard", type_registry=TypeRegistry([Decimals()])
    )
    with client, psycopg.connect(source) as connection:
        keys = connection.execute("""
            SELECT conrelid::regclass::text, array_agg(attname::text) FROM pg_constraint
            JOIN pg_attribute ON attrelid = conrelid AND attnum = ANY (conkey)
            WHERE contype = 'p' AND connamespace = 'public'::regnamespace GROUP BY 1
        """).fetchall()
        for table, key in keys:
            collection = client.get_default_database()[table]
            with connection.cursor("rows", row_factory=dict_row) as cursor:
                cursor.execute(f"SELECT * FROM {table}")
                while rows := cursor.fetchmany(5000):
                    for row in rows:
                        row["_id"] = (
                            {name: row[name] for name in key} if key[1:] else row.pop(key[0])
                        )
                    collection.insert_many(rows, ordered=False)
            if unique:
                collection.create_index(unique, unique=True)


if __name__ == "__main__":
    copy(*sys.argv[1:])
