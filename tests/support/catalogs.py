"""Reading a test database's catalog."""

from sqlalchemy import NullPool, create_engine, make_url

from qmigrate.plan.model import Selection
from qmigrate.source.postgres.catalog import read_catalog


def catalog_of(url, **selection):
    engine = create_engine(make_url(url).set(drivername="postgresql+psycopg"), poolclass=NullPool)
    with engine.connect() as connection:
        connection.exec_driver_sql("SET TRANSACTION READ ONLY; SET search_path = pg_catalog")
        return read_catalog(connection, Selection(**selection))
