"""Catching up, refusing, and being killed."""

import os
import pty
import signal
import subprocess
import time

import pytest
from bson import Decimal128

from support.commands import QMIGRATE, finish, run, start, wait_until, workers_of
from support.databases import numbers

SLOWLY = ("--workers", "2", "--max-rate", "10000")
REWRITE = {"postgres": "VACUUM FULL items", "mysql": "OPTIMIZE TABLE items"}

on_postgres = pytest.mark.parametrize("new_either", ["postgres"], indirect=True)


@pytest.fixture
def items(either):
    either.execute(f"""
        CREATE TABLE items (id bigint PRIMARY KEY, code varchar(20) NOT NULL UNIQUE,
                            price numeric(8, 2));
        INSERT INTO items SELECT n, concat('code ', n), 1 FROM {numbers(20000)};
        CREATE TABLE notes AS SELECT 'note' AS line FROM {numbers(3)}
    """)
    return either


def assert_same_items(source, target):
    stored = [
        (each["_id"], each["code"], each["price"].to_decimal())
        for each in target["items"].find().sort("_id")
    ]
    assert stored == source.rows("SELECT id, code, price FROM items ORDER BY id")


def started_copy(source, target, target_url):
    process = start("copy", source.url, target_url, *SLOWLY)
    wait_until(target["items"].find_one)
    return process


def test_a_second_copy_catches_up(items, target, target_url):
    assert run("copy", items.url, target_url, "--json").json["written"] == 20_003
    items.execute("""
        DELETE FROM items WHERE id = 5; INSERT INTO items VALUES (-1, 'code 5', 2);
        UPDATE items SET code = 'spare' WHERE id = 1;
        UPDATE items SET code = 'code 1' WHERE id = 19999;
        UPDATE items SET code = 'code 19999' WHERE id = 1;
        DELETE FROM notes; INSERT INTO notes VALUES ('new');
        CREATE TABLE later AS SELECT 1 AS x
    """)
    result = run("copy", items.url, target_url, "--json").json

    assert {"name": "items", "read": 20_000, "written": 3, "removed": 1, "refused": 0} in result[
        "collections"
    ]
    assert_same_items(items, target)
    assert target.notes.distinct("line") == ["new"]
    assert target.later.count_documents({}) == 1
    assert any(index.get("unique") for index in target["items"].list_indexes())


@on_postgres
@pytest.mark.parametrize(
    "write",
    [
        lambda db: db["items"].update_one({"_id": 7}, {"$set": {"code": "mine"}}),
        lambda db: db["items"].delete_one({"_id": 7}),
        lambda db: db.notes.insert_one({"line": "mine"}),
    ],
)
def test_what_an_application_wrote_is_not_erased(items, target, target_url, write):
    run("copy", items.url, target_url)
    write(target)

    assert "--overwrite" in run("copy", items.url, target_url, code=3).stderr
    run("compare", items.url, target_url, code=1)
    run("copy", items.url, target_url, "--overwrite")
    run("compare", items.url, target_url)


def test_a_database_in_use_and_another_source_are_refused(items, new_either, target, target_url):
    target["items"].insert_one({"_id": "theirs"})
    assert "already holds documents" in run("copy", items.url, target_url, code=3).stderr
    assert target["_qmigrate"].count_documents({}) == 0

    target["items"].drop()
    target.unrelated.insert_one({})
    run("copy", items.url, target_url)
    assert "another database" in run("copy", new_either().url, target_url, code=3).stderr
    assert target.unrelated.count_documents({}) == 1


def test_a_live_target_is_never_copied_onto(items, target_url):
    run("copy", items.url, target_url)
    run("cutover", items.url, target_url, "--no-fence")
    assert "is live" in run("copy", items.url, target_url, "--overwrite", code=3).stderr


def test_compare_names_each_kind_of_difference(items, target, target_url):
    run("copy", items.url, target_url)
    stored = target["items"]
    stored.update_one({"_id": 1}, {"$set": {"price": Decimal128("1.01")}})
    stored.update_one({"_id": 2}, {"$set": {"price": 1}}, bypass_document_validation=True)
    stored.delete_one({"_id": 3})
    stored.insert_one({"_id": 30000, "code": "stray", "price": None})
    stored.replace_one({"_id": 4}, {"price": Decimal128("1.00"), "code": "code 4"})  # order alone
    target.notes.update_one({}, {"$set": {"line": "edit"}})

    result = run("compare", items.url, target_url, "--json", code=1)

    assert [(each["kind"], each["key"], each["fields"]) for each in result.json["differences"]] == [
        ("different", "1", ["price"]),
        ("different", "2", ["price"]),
        ("missing", "3", []),
        ("extra", "30000", []),
    ]
    assert (result.json["missing"], result.json["extra"]) == (2, 2)
    assert "1.01" not in result.output


@on_postgres
@pytest.mark.parametrize("workers", [1, 2])
def test_deep_catches_a_fault_that_the_encoder_makes_on_both_sides(
    items, target_url, tmp_path, workers
):
    (tmp_path / "sitecustomize.py").write_text(
        "from qmigrate.codec import numbers\nnumbers._EXPONENT_BIAS -= 1\n"
    )
    faulty = os.environ | {"PYTHONPATH": str(tmp_path)}
    items.execute(
        "ALTER TABLE items ALTER price TYPE numeric; ALTER TABLE notes ADD cost numeric DEFAULT 5"
    )
    arguments = (items.url, target_url, "--workers", workers, "--json")
    finish(start("copy", *arguments, env=faulty))
    finish(start("compare", *arguments, env=faulty))
    found = finish(start("compare", *arguments, "--deep", env=faulty), code=1).json
    assert (found["read"], found["different"]) == (20_003, 20_001)


def test_all_workers_see_one_snapshot(items, target, target_url):
    before = items.rows("SELECT id, code, price FROM items ORDER BY id")
    process = started_copy(items, target, target_url)
    items.execute("UPDATE items SET price = 2")
    if items.engine == "postgres":
        items.execute("VACUUM items")
    finish(process)

    assert (
        target["items"].count_documents({"price": 1})
        == len(before)
        == target["items"].count_documents({})
    )


def test_a_killed_copy_ends_equal_to_a_changed_source(items, target, target_url):
    process = started_copy(items, target, target_url)
    workers = workers_of(process)
    assert "is at work" in run("copy", items.url, target_url, code=3).stderr
    process.kill()
    process.communicate()
    wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in workers))
    assert 0 < target["items"].count_documents({}) < 20_000
    items.execute("DELETE FROM items WHERE id % 3 = 0; UPDATE items SET price = 9 WHERE id % 7 = 0")
    items.execute(REWRITE[items.engine])

    run("copy", items.url, target_url)

    assert_same_items(items, target)


@pytest.mark.parametrize("victim", ["worker", "keyboard"])
def test_an_interrupted_copy_fails_and_a_rerun_mends_it(items, target, target_url, victim):
    process = started_copy(items, target, target_url)
    if victim == "worker":
        workers_of(process)[0].kill()
        assert "worker process died" in finish(process, code=1).stderr.splitlines()[-1]
    else:
        process.send_signal(signal.SIGINT)
        finish(process, code=130)
    assert "qmigrate copy" in run("cutover", items.url, target_url, code=3).stderr

    run("copy", items.url, target_url)

    assert_same_items(items, target)


@on_postgres
def test_max_rate_holds_reading_back(items, target_url):
    started = time.monotonic()
    run("copy", items.url, target_url, "--max-rate", "20000")
    assert time.monotonic() - started >= 1


@on_postgres
def test_a_terminal_gets_bars(items, target_url):
    ours, theirs = pty.openpty()
    command = [*QMIGRATE, "copy", items.url, target_url, "--max-rate", "40000"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=theirs, env=environment
    ) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # the other end has closed
            while True:
                shown += os.read(ours, 65536)
    os.close(ours)
    assert process.returncode == 0
    assert "━" in shown.decode() and "20,000 rows" in shown.decode()
