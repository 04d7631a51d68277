"""Fresh databases on a running server."""

import uuid
from contextlib import contextmanager
from urllib.parse import urlsplit

import psycopg


class SqlDatabase:
    def __init__(self, url):
        self.url = url
        self.connection = psycopg.connect(url, autocommit=True, client_encoding="utf8")

    def execute(self, statement, parameters=None):
        return self.connection.execute(statement, parameters)

    def rows(self, statement, parameters=None):
        return self.execute(statement, parameters).fetchall()

    def value(self, statement, parameters=None):
        return self.rows(statement, parameters)[0][0]


@contextmanager
def postgres_database(server_url, options=""):
    name = f"test_{uuid.uuid4().hex[:12]}"
    with psycopg.connect(server_url, autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name} {options}")
        database = SqlDatabase(urlsplit(server_url)._replace(path=f"/{name}").geturl())
        try:
            yield database
        finally:
            database.connection.close()
            admin.execute(f"DROP DATABASE {name} WITH (FORCE)")


def mongo_url_of(server_url, name):
    return urlsplit(server_url)._replace(path=f"/{name}").geturl()
