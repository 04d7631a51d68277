"""Fresh databases on a running server."""

import uuid
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import psycopg
import pymysql
from pymysql.constants import CLIENT


class SqlDatabase:
    engine = "postgres"

    def __init__(self, url):
        self.url = url
        self.connection = psycopg.connect(url, autocommit=True, client_encoding="utf8")
        self.major = self.connection.info.server_version // 10_000

    def execute(self, statement, parameters=None):
        return self.connection.execute(statement, parameters)

    def rows(self, statement, parameters=None):
        return list(self.execute(statement, parameters).fetchall())

    def value(self, statement, parameters=None):
        return self.rows(statement, parameters)[0][0]


class MySqlDatabase(SqlDatabase):
    engine = "mysql"

    def __init__(self, url):
        parts = urlsplit(url)
        self.url, self.name = url, parts.path[1:]
        self.connection = pymysql.connect(
            host=parts.hostname,
            port=parts.port,
            user=unquote(parts.username),
            password=unquote(parts.password or ""),
            database=self.name or None,
            autocommit=True,
            client_flag=CLIENT.MULTI_STATEMENTS,
            init_command="SET cte_max_recursion_depth = 1000000",
        )

    def execute(self, statement, parameters=None):
        """Of several statements, the cursor holds the last one's result."""
        cursor = self.connection.cursor()
        cursor.execute(statement.strip(), parameters)
        while cursor.nextset():
            pass
        return cursor

    def as_user(self, name, password=""):
        parts = urlsplit(self.url)
        return f"mysql://{name}:{password}@{parts.hostname}:{parts.port}/{self.name}"


@contextmanager
def connected(url):
    database = MySqlDatabase(url) if url.startswith("mysql") else SqlDatabase(url)
    with database.connection:
        yield database


def numbers(count):
    """A table of n from 1 up, for a FROM clause in either engine."""
    return (
        "(WITH RECURSIVE counted (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counted"
        f" WHERE n < {count}) SELECT n FROM counted) AS numbers"
    )


@contextmanager
def mysql_database(server_url):
    name = f"test_{uuid.uuid4().hex[:12]}"
    admin = MySqlDatabase(server_url)
    with admin.connection:
        admin.execute(f"CREATE DATABASE {name} CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_ai_ci")
        database = MySqlDatabase(urlsplit(server_url)._replace(path=f"/{name}").geturl())
        try:
            yield database
        finally:
            database.connection.close()
            admin.execute(f"DROP DATABASE {name}")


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
