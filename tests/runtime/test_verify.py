from pathlib import Path
from xml.etree import ElementTree

import bson
import pytest
from pymongo import MongoClient

import qmigrate
from qmigrate.runtime import bootstrap as steps
from qmigrate.sandbox.mongo import Mongod
from support.commands import finish, run, start
from support.plans import QUEUE, bots_plan, bots_text, open_store
from support.proxy import Proxy

BODY = 21  # where an OP_MSG's document starts: after the header, the flags and the section's kind


def strip_guard(only_in_race):
    """Make findAndModify ignore the claim's status, as a faulty server might."""

    def rewrite(message):
        if not message[BODY + 5 :].startswith(b"findAndModify\0"):
            return message
        options = bson.CodecOptions(datetime_conversion=bson.DatetimeConversion.DATETIME_AUTO)
        command = bson.decode(message[BODY:], options)
        if only_in_race and "_id" in command["query"]:
            return message
        del command["query"]["status"]
        body = bson.encode(command)
        return (BODY + len(body)).to_bytes(4, "little") + message[4:BODY] + body

    return rewrite


def failed_steps(result):
    return {step["name"]: step["detail"] for step in result.json["steps"] if not step["ok"]}


@pytest.fixture(scope="module")
def guarded():
    """A standalone server that asks for passwords. Gives the URL of a user with one role."""
    with Mongod("--auth") as server:
        server.admin({"createUser": "root", "pwd": "pw", "roles": ["root"]})
        with MongoClient(f"mongodb://root:pw@{server.address}") as root:

            def user(name, role):
                root[name].command("createUser", role, pwd="hunter2", roles=[role])
                return f"mongodb://{role}:hunter2@{server.address}/{name}"

            yield user


def test_every_step_is_reported_and_nothing_is_left(target, target_url):
    target["_qmigrate_verify_" + "0" * 24].insert_one({})  # of a run that was killed long ago
    result = run("db:verify", target_url, "--junit", "reports/verify.xml")
    cases = ElementTree.parse("reports/verify.xml").findall(".//testcase")
    assert [case.get("name") for case in cases] == [
        "connect", "ping", "create index", "write", "read", "update",
        "claim", "claim again", "race", "delete",
    ]  # fmt: skip
    assert result.stdout.count(" ms") == len(cases)
    assert target.list_collection_names() == []


def test_runs_side_by_side_and_without_a_database_name(mongo_server, mongo_client):
    Path("qmigrate.toml").write_text(bots_text())
    for process in [start("verify", mongo_server, "--json") for _ in range(3)]:
        assert finish(process).json["ok"]
    assert not mongo_client.test.list_collection_names(filter={"name": {"$regex": "^_qmigrate"}})


@pytest.mark.parametrize("step", ["claim again", "race"])
def test_a_double_claim_fails_loudly(target, target_url, step):
    with Proxy(target_url, rewrite=strip_guard(step == "race")) as proxy:
        result = run("verify", proxy.url, "--json", "--junit", "verify.xml", code=1)
    assert list(failed_steps(result)) == [step]
    assert "DOUBLE CLAIM" in result.stderr
    assert ElementTree.parse("verify.xml").find(f".//testcase[@name='{step}']/failure") is not None
    assert target.list_collection_names() == []


def test_read_write_is_enough_on_a_standalone_server(guarded):
    url = guarded("probe", "readWrite")
    run("verify", url)
    run("verify", url.replace("/probe", "/?authSource=probe"))
    for refused in (guarded("probe", "read"), url.replace("hunter2", "hunter3")):
        result = run("verify", refused, "--junit", "verify.xml", code=4)
        assert "hunter" not in result.output + Path("verify.xml").read_text()


def test_read_write_is_enough_for_a_move_and_for_the_store(guarded):
    url, plan = guarded("move", "readWrite"), bots_plan()
    with qmigrate.connect(url, plan) as store:
        steps.prepare_collections(store.db, plan)
        steps.finish_load(store.db, plan, unique=False).require_ok()
        steps.prepare_unique(store.db, plan)
        store.insert("users", {"email": "a"})
        with pytest.raises(qmigrate.Duplicate):
            store.insert("users", {"email": "a"})
        steps.go_live(store.db, plan)
        store.insert("bots", {"user_id": 1})
        assert store.delete("users", 1) == {"users": 1, "bots": 1}
    qmigrate.bootstrap(url, plan)
    assert qmigrate.bootstrap(guarded("move", "read"), plan).changes == []
    with pytest.raises(qmigrate.AccessDenied, match="links_ttl: this needs collMod"):
        qmigrate.bootstrap(url, bots_plan(("3600", "7200")))


def test_a_plan_adds_drift_claims_and_orphans(target, target_url):
    Path("qmigrate.toml").write_text(bots_text(extra=QUEUE))
    store = open_store(target, None)
    store.insert_many("users", [{}, {}])
    store.insert_many("bots", [{"user_id": 1}, {"user_id": 2}])
    store.insert_many("runs", [{"bot_id": 1}, {"bot_id": 2}])
    run("verify", target_url, "--data")

    target.users.delete_one({"_id": 2})
    target.bots.update_one({"_id": 1}, {"$set": {"user_id": 2}})
    run("verify", target_url)
    [detail] = failed_steps(run("verify", target_url, "--data", "--json", code=1)).values()
    assert "bots.user_id (reference bots_user) points at nothing: 2 found" in detail
    assert "runs.owner_id differs from the owner's: 1 found" in detail

    target.runs.drop_indexes()
    failed = failed_steps(run("verify", target_url, "--json", code=1))
    assert list(failed) == ["indexes and validators", "claims use an index"]
