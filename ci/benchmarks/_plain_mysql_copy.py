"""The script that people write for MySQL: a streaming dict cursor, insert_many of 5,000.

Usage: _plain_mysql_copy.py SOURCE TARGET
"""

import json
import sys
from urllib.parse import urlsplit

import pymysql
from bson import Decimal128
from pymongo import MongoClient


def copy(source, target):
    url = urlsplit(source)
    connection = pymysql.connect(
        host=url.hostname, port=url.port, user=url.username, database=url.path[1:]
    )
    with connection, MongoClient(target) as client:
        cursor = connection.cursor(pymysql.cursors.SSDictCursor)
        cursor.execute("SELECT * FROM runs")
        while rows := cursor.fetchmany(5000):
            for row in rows:
                row["_id"] = row.pop("id")
                row["payload"] = json.loads(row["payload"])
                row["cost"] = Decimal128(row["cost"])
            client.get_default_database().runs.insert_many(rows, ordered=False)


if __name__ == "__main__":
    copy(*sys.argv[1:])
