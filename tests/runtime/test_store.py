import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from bson import Decimal128, Regex
from pymongo import MongoClient

import qmigrate
from support.plans import bots_plan, open_store, set_phase

HOUR = timedelta(hours=1)
SECRET = "s3cret"


@pytest.fixture
def store(target):
    return open_store(target, bots_plan())


def family(store):
    user = store.insert("users", {})["_id"]
    return user, store.insert("bots", {"user_id": user})["_id"]


def link(store, token, lifetime=HOUR):
    return store.insert("links", {"token": token, "expires_at": datetime.now(UTC) + lifetime})


def consume(store, token):
    return store.consume("links", {"token": token}, mark="consumed_at")


def test_the_library_loads_nothing_of_the_sql_side():
    script = "import sys; from qmigrate import *; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pymongo" in loaded
    assert not {"psycopg", "sqlalchemy", "sqlglot", "numpy", "typer"} & set(loaded)


def test_insert_fills_defaults_and_returns_what_it_stored(store, target):
    user, bot = family(store)
    runs = store.insert_many("runs", ({"bot_id": str(bot)} for _ in range(3)))
    assert runs == target.runs.find().to_list()
    assert runs[2] == {"_id": 3, "bot_id": bot, "status": "queued", "owner_id": user}
    assert isinstance(link(store, "t")["_id"], UUID)
    rich = store.insert("bots", {"id": 9, "user_id": user, "budget": Decimal("1.005")})
    assert rich == {"_id": 9, "user_id": user, "name": None, "budget": Decimal128("1.01")}


def test_microseconds_are_kept_and_a_write_clears_them(store):
    moment = datetime(2030, 1, 1, tzinfo=UTC)
    user = store.insert("users", {"joined": moment + timedelta(microseconds=2345)})
    assert (user["joined"].microsecond, user["_exact"]) == (2000, {"joined": 345})
    assert "_exact" not in store.update("users", user["_id"], {"joined": moment})


@pytest.mark.parametrize(
    ("collection", "fields", "error", "names"),
    [
        ("users", {"email": SECRET.upper()}, qmigrate.Duplicate, "email"),
        ("users", {"email": SECRET * 9}, qmigrate.Invalid, "at most 40"),
        ("users", {"emial": SECRET}, qmigrate.Invalid, 'Did you mean "email"'),
        ("bots", {"name": SECRET}, qmigrate.Invalid, "user_id is required"),
        ("bots", {"user_id": SECRET}, qmigrate.Invalid, "whole number"),
        ("bots", {"user_id": 1, "budget": 1e4}, qmigrate.Invalid, "4 digits"),
        ("bots", {"user_id": 1, "name": SECRET, "budget": 0}, qmigrate.Invalid, "budget_positive"),
        ("bots", {"user_id": 1, "settings": {SECRET: object()}}, qmigrate.Invalid, "BSON"),
        ("bots", {"user_id": 2, "name": SECRET}, qmigrate.MissingParent, "bots_user"),
        ("bot", {}, qmigrate.UsageError, 'Did you mean "bots"'),
    ],
)
def test_refusals_name_the_rule_and_no_value(store, collection, fields, error, names):
    store.insert("users", {"email": SECRET})
    with pytest.raises(error, match=names) as raised:
        store.insert(collection, fields)
    assert SECRET not in "".join(traceback.format_exception(raised.value)).lower()
    assert store.db.users.count_documents({}) + store.db.bots.count_documents({}) == 1


def test_insert_many_tells_what_it_left(store):
    rows = [{"email": "a"}, {"email": "A"}, {"email": "b"}]
    with pytest.raises(qmigrate.Duplicate) as raised:
        store.insert_many("users", rows)
    assert raised.value.inserted == store.db.users.find().to_list() != []
    results = store.insert_many("users", rows, skip_duplicates=True)
    assert [result and result["email"] for result in results] == [None, None, "b"]


def test_update_moves_owner_copies_and_keeps_values_as_data(store, target):
    (_, bot), (other_user, other_bot) = family(store), family(store)
    run = store.insert("runs", {"bot_id": bot})["_id"]
    changed = store.update("bots", bot, {"user_id": other_user, "name": "$user_id"})
    assert changed["name"] == "$user_id"
    assert target.runs.find_one()["owner_id"] == other_user
    store.update("bots", other_bot, {"user_id": 1})
    assert store.update("runs", run, {"bot_id": other_bot})["owner_id"] == 1
    assert store.update("runs", 99, {"bot_id": bot}) is None
    with pytest.raises(qmigrate.Invalid, match="key cannot change"):
        store.update("runs", run, {"id": 5})
    with pytest.raises(qmigrate.Invalid):
        store.delete("users", {"$ne": None})
    assert target["_qmigrate_intents"].count_documents({}) == 0


def test_a_default_may_come_from_the_parent(target):
    column = 'columns.name = { type = "string", default = { value = \'"none"\', parent = %s } }\n'
    inherited = column % '{ via = ["runs_bot"], field = "name" }'
    store = open_store(target, bots_plan(("owners.owner_id", inherited + "owners.owner_id")))
    user, nameless = family(store)
    named = store.insert("bots", {"user_id": user, "name": "uptime"})["_id"]
    rows = [{"bot_id": nameless}, {"bot_id": named}, {"bot_id": named, "name": None}]
    assert [run["name"] for run in store.insert_many("runs", rows)] == ["none", "uptime", None]


def test_a_link_is_consumed_once_under_a_race(store):
    with ThreadPoolExecutor(8) as pool:
        for token in "abcde":
            link(store, token)
            results = list(pool.map(consume, [store] * 8, [token] * 8))
            assert [result["token"] for result in results if result] == [token]


@pytest.mark.parametrize("edits", [[], [("ttl.links_ttl", "# ")]], ids=["ttl", "no ttl"])
def test_no_expired_link_and_no_operator_signs_anyone_in(target, edits):
    store = open_store(target, bots_plan(*edits))
    link(store, "old", -timedelta(seconds=1))
    link(store, "new")
    for token in ("old", {"$ne": None}, Regex(".*"), None, ["new"], "NEW"):
        assert consume(store, token) is None
    assert consume(store, "new")["consumed_at"]


def test_consume_folds_only_the_fields_that_ignore_case(target):
    email = 'columns.email = { type = "string", ignore_case = true }\ncolumns.token'
    store = open_store(target, bots_plan(("columns.token", email)))
    for token in ("a", "b"):
        store.insert("links", {"token": token, "email": "X.é@y", "expires_at": "2999-01-01"})
    for where, found in [
        ({"email": "x.É@Y", "token": "A"}, False),
        ({"email": ".*", "token": "a"}, False),
        ({"email": "x.É@Y", "token": "a"}, True),
        ({"email": "x.É@Y"}, True),
    ]:
        assert bool(store.consume("links", where, mark="consumed_at")) == found


def test_the_applications_codec_options_do_not_matter(target, target_url):
    with MongoClient(target_url, uuidRepresentation="javaLegacy", w=0) as client:
        store = open_store(client.get_default_database(), bots_plan())
        key = link(store, "t")["_id"]
        assert target.links.find_one()["_id"] == key
        assert store.delete("links", str(key)) == {"links": 1}


def test_transactions_commit_roll_back_and_retry(store, target):
    _, bot = family(store)
    before = target.bots.find_one()

    def enqueue(_):
        with target.client.start_session() as session:
            session.with_transaction(lambda s: store.insert("runs", {"bot_id": bot}, session=s))

    with target.client.start_session() as first, target.client.start_session() as second:
        first.start_transaction()
        store.insert("runs", {"bot_id": bot}, session=first)
        second.start_transaction()
        with pytest.raises(qmigrate.TransientError):
            store.insert("runs", {"bot_id": bot}, session=second)
    assert target.runs.count_documents({}) == 0
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enqueue, range(20)))
    assert target.runs.count_documents({}) == 20
    assert target.bots.find_one() == before


def test_nothing_is_written_during_a_move(store, target):
    set_phase(target, "copied")
    for call in (
        lambda: store.insert("users", {}),
        lambda: store.update("users", 1, {}),
        lambda: store.delete("users", 1),
        lambda: consume(store, "t"),
        store.sweep,
    ):
        with pytest.raises(qmigrate.WrongPhase, match="qmigrate cutover"):
            call()
    set_phase(target, "live")
    assert store.insert("users", {})
