"""The same random writes go to SQL and, after a real move, to the store. Both must agree."""

import os
from collections import Counter
from random import Random

import pytest

import qmigrate
from support.commands import run
from support.random_schemas import MYSQL, POSTGRES, as_sql, random_schema, random_write, read_rows

SEEDS = range(*map(int, os.environ.get("QMIGRATE_SEEDS", "12").split(":")))
MYSQL_REFUSALS = (1364, 1761, 1762, 3819)  # no default, a cascade into a duplicate, a CHECK


@pytest.fixture
def source(either):
    return either


@pytest.fixture
def dialect(source):
    return MYSQL if source.engine == "mysql" else POSTGRES


def in_sql(source, write):
    driver = source.connection  # under PEP 249 a connection carries its driver's errors
    try:
        source.execute(*as_sql(*write))
    except (driver.IntegrityError, driver.DataError):
        return "refused"
    except driver.OperationalError as error:
        if error.args[0] not in MYSQL_REFUSALS:
            raise
        return "refused"
    return "accepted"


def in_store(store, kind, table, key, values):
    key = key if len(key) > 1 else key["id"]
    try:
        if kind == "insert":
            store.insert(table.name, values)
        elif kind == "update":
            store.update(table.name, key, values)
        else:
            foreseen = store.delete(table.name, key, dry_run=True)
            assert store.delete(table.name, key) == foreseen
            return "accepted", foreseen
    except qmigrate.Refused:
        return "refused", {}
    return "accepted", {}


def documents(db, table):
    rows = []
    for document in db[table.name].find(sort=[("_id", 1)]):
        key = document.pop("_id")
        rows.append(document if isinstance(key, dict) else {"id": key} | document)
    return rows


def mysql_may_accept(store, write, rows):
    """A delete whose fate may depend on InnoDB's row order, or a bad value for no row."""
    kind, table, key, _ = write
    if kind == "delete":
        collections = store.plan.collections.values()
        return any(rule.depth_first for each in collections for rule in each.references.values())
    return kind == "update" and not any(key.items() <= row.items() for row in rows[table.name])


def with_stored_id(write, rows, db):
    """Which refusals use up an AUTO_INCREMENT value is no promise. That the next is new is."""
    kind, table, key, values = write
    if kind != "insert" or table.kind != "serial" or "id" in values:
        return write
    before = {row["id"] for row in rows[table.name]}
    (new,) = set(db[table.name].distinct("_id")) - before
    assert new > max(before, default=0)
    return kind, table, key, values | {"id": new}


@pytest.mark.parametrize(
    ("new_either", "seed"),
    [("postgres", seed) for seed in SEEDS] + [("mysql", seed) for seed in SEEDS[::2]],
    indirect=["new_either"],
)
def test_sql_and_the_store_agree(seed, dialect, source, target, target_url):
    random = Random(seed)
    tables, statements = random_schema(random, dialect)
    for statement in statements:
        source.execute(statement)

    def sql_rows():
        return {table.name: read_rows(source, table) for table in tables}

    for _ in range(25 * len(tables)):
        in_sql(source, random_write(random, tables, sql_rows(), ["insert"] * 3 + ["update"]))
    run("plan", source.url)
    run("copy", source.url, target_url)
    run("cutover", source.url, target_url, "--no-fence")

    store, rows, outcomes = qmigrate.connect(target), sql_rows(), Counter()
    for _ in range(120):
        write = random_write(random, tables, rows, ["insert"] * 3 + ["update"] * 2 + ["delete"])
        story = "\n".join([*statements, *map(str, rows.items()), str(as_sql(*write))])
        outcome, deleted = in_store(store, *write)
        if dialect is MYSQL and outcome == "accepted":
            write = with_stored_id(write, rows, target)
        if dialect is MYSQL and outcome == "refused" and mysql_may_accept(store, write, rows):
            continue
        assert outcome == in_sql(source, write), story
        before, rows = rows, sql_rows()
        assert {table.name: documents(target, table) for table in tables} == rows, story
        if write[0] == "delete":
            assert all(len(before[name]) - len(rows[name]) == deleted.get(name, 0) for name in rows)
        outcomes[outcome] += 1
    assert min(outcomes["accepted"], outcomes["refused"]) >= 5
    assert target["_qmigrate_intents"].count_documents({}) == 0
