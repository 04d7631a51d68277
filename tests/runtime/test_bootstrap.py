from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from pymongo.errors import DuplicateKeyError, WriteError

from qmigrate.errors import CheckFailed
from qmigrate.runtime import bootstrap as steps
from qmigrate.runtime.bootstrap import bootstrap
from qmigrate.runtime.counters import advance_counters, read_counters
from support.commands import run
from support.plans import bots_plan, bots_text, set_phase

NOW = datetime.now(UTC)
SHORTER = ("after_seconds = 3600", "after_seconds = 60")
NO_TTL = ("ttl.links_ttl", "# ")


def lifetime(db):
    return db.links.index_information().get("links_ttl", {}).get("expireAfterSeconds")


def link(token, age=0):
    return {
        "token": token,
        "expires_at": NOW - timedelta(hours=age),
        "_id": f"{token}{age}".encode(),
    }


def command(url, *options, edits=(), code=0):
    Path("qmigrate.toml").write_text(bots_text(*edits))
    return run("bootstrap", url, *options, code=code)


def test_many_boots_at_once_build_everything_and_the_next_has_nothing_to_do(target):
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: bootstrap(target, bots_plan()), range(6)))
    assert set(target.runs.index_information()) == {"_id_", "runs_bot_lookup", "owner_id_lookup"}
    assert lifetime(target) == 3600
    assert read_counters(target) == {"users_id": 1, "bots_id": 1, "runs_id": 1}
    assert bootstrap(target, bots_plan()).changes == []


def test_rules_hold_for_writers_that_bypass_the_store(target):
    bootstrap(target, bots_plan())
    # Python sends a small bigint as int32, and Node a large one as a double.
    target.users.insert_many({"_id": key, "email": None, "joined": NOW} for key in (1, 5e9))
    target.users.insert_one({"_id": 2, "email": "a@b", "joined": NOW})
    with pytest.raises(DuplicateKeyError):
        target.users.insert_one({"_id": 3, "email": "A@B", "joined": NOW})
    for collection, document in [
        ("runs", {"_id": 1, "bot_id": 1}),
        ("runs", {"_id": 1, "bot_id": None, "status": "queued"}),
        ("runs", {"_id": 1, "bot_id": 1.5, "status": "queued"}),
        ("runs", {"_id": 1, "bot_id": 1, "status": "lost"}),
        ("users", {"_id": 4, "email": "x" * 41, "joined": NOW}),
        ("bots", {"_id": 1, "user_id": 1, "budget": 0}),
    ]:
        with pytest.raises(WriteError, match="121"):
            target[collection].insert_one(document)


def test_conflicts_are_reported_and_left_alone(target):
    target.links.create_index("other", name="links_token")
    target.links.create_index("expires_at", name="the_users_own_name")
    target.create_collection("bots", validator={"name": {"$ne": ""}})
    with pytest.raises(CheckFailed, match=r"(?s)validator bots.*index links\.links_token") as error:
        bootstrap(target, bots_plan())
    assert "links_expiry" not in str(error.value)
    assert target.links.index_information()["links_token"]["key"] == [("other", 1)]
    assert target.bots.options()["validator"] == {"name": {"$ne": ""}}
    assert lifetime(target) == 3600


def test_dry_run_and_check_change_nothing(target, target_url):
    target.links.insert_many([link("old", 2), link("new")])
    assert "1 documents go now" in command(target_url, "--dry-run").stdout
    assert command(target_url, "--check", "--json", code=1).json["changes"]
    assert target.list_collection_names() == ["links"]
    command(target_url)
    assert "Nothing to do" in command(target_url, "--check").stdout
    label = [('"running", "done"', '"running", "done", "lost"')]
    assert "validator" in command(target_url, "--check", edits=label, code=1).stdout
    command(target_url, edits=label)
    target.runs.insert_one({"_id": 1, "bot_id": 1, "status": "lost"})


def test_only_the_command_shortens_or_revives_a_ttl(target, target_url):
    bootstrap(target, bots_plan(SHORTER))
    bootstrap(target, bots_plan())
    assert lifetime(target) == 3600
    assert [change.state for change in bootstrap(target, bots_plan(SHORTER)).changes] == ["held"]
    assert lifetime(target) == 3600
    command(target_url, edits=[SHORTER])
    assert lifetime(target) == 60
    command(target_url, edits=[NO_TTL])
    bootstrap(target, bots_plan(SHORTER))
    assert lifetime(target) is None
    command(target_url)
    assert lifetime(target) == 3600


def test_ttl_never_takes_over_another_index(target):
    target.links.create_index("expires_at", name="the_users_own")
    plan = bots_plan(("indexes.links_expiry", "# "))
    bootstrap(target, plan)
    assert lifetime(target) == 3600
    assert bootstrap(target, bots_plan()).changes == []
    steps.stop_ttl(target, plan)
    assert "expireAfterSeconds" not in str(target.links.index_information())


def test_counters_start_past_existing_keys_and_never_go_back(target):
    target.users.insert_one({"_id": 41, "joined": NOW})
    bootstrap(target, bots_plan(("runs_id = {}", "runs_id = { start = -1, step = -1 }")))
    advance_counters(target, {"users_id": 7, "bots_id": 9, "runs_id": -5})
    advance_counters(target, {"runs_id": -2})
    assert read_counters(target) == {"users_id": 42, "bots_id": 9, "runs_id": -5}


def test_the_steps_of_a_live_move(target):
    plan = bots_plan()
    bootstrap(target, plan)  # the new application booted early
    set_phase(target, "copying")
    steps.prepare_collections(target, plan)
    assert lifetime(target) is None

    steps.finish_load(target, plan, unique=False).require_ok()
    set_phase(target, "following")
    assert not bootstrap(target, plan).drift
    assert lifetime(target) is None
    target.links.insert_many([link("secret"), link("secret", 2)])
    [duplicates] = steps.find_duplicates(target, plan)
    assert (duplicates.index, duplicates.values) == ("links_token", 1)
    assert steps.count_expiring(target, plan) == {"links": 1}
    [problem] = steps.finish_load(target, plan).problems
    assert problem.name == "links_token"
    assert "secret" not in str(problem)

    target.links.delete_one(link("secret", 2))
    steps.prepare_unique(target, plan)
    with pytest.raises(DuplicateKeyError):
        target.links.insert_one(link("secret", 1))
    set_phase(target, "live")
    steps.go_live(target, plan)
    assert target.links.index_information()["links_token"]["unique"]
    assert lifetime(target) == 3600
    steps.stop_ttl(target, plan)
    assert lifetime(target) is None


def test_a_boot_during_a_load_does_nothing(target):
    set_phase(target, "copying")
    bootstrap(target, bots_plan())
    assert target.list_collection_names() == ["_qmigrate"]
