"""Deletes beside other writers, and deleters that die."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from pathlib import Path
from random import Random

import psycopg
import pytest
from pymongo import MongoClient, WriteConcern, monitoring

import qmigrate
from qmigrate.plan.file import parse_plan
from qmigrate.runtime import sweep
from qmigrate.runtime.steps import cascade_commands
from support.catalogs import plan_of
from support.commands import finish, run, start, wait_until
from support.plans import bots_plan, bots_text, open_store
from support.proxy import Proxy

MORE = """
[collections.invoices]
key = ["id"]
columns.id = { type = "long", required = true }
columns.bot_id = { type = "long", required = true }
references.invoices_bot = { fields = ["bot_id"], to = "bots", on_delete = "restrict" }

[collections.notes]
key = ["id"]
columns.id = { type = "long", required = true }
columns.run_id = { type = "long" }
columns.email = { type = "string", ignore_case = true }
columns.after = { type = "long" }
references.notes_run = { fields = ["run_id"], to = "runs", on_delete = "set null" }
references.notes_after = { fields = ["after"], to = "notes", on_delete = "cascade" }
references.notes_user = { fields = ["email"], to = "users", to_fields = ["email"], on_delete = "cascade", ignore_case = true }
owners.owner_id = { via = ["notes_run", "runs_bot"], field = "user_id" }
"""  # noqa: E501
NAMES = ("users", "bots", "runs", "invoices", "notes")
EXPIRING = (
    "[collections.bots]",
    'ttl.old = { field = "joined", after_seconds = 60 }\n[collections.bots]',
)


class Killed(BaseException):
    """Ends a call between two commands with no cleaning up, as SIGKILL would."""


class Interrupter(monitoring.CommandListener):
    """Calls `action` just before one of this thread's commands on the data is sent."""

    def __init__(self):
        self.countdown, self.action, self.thread = -1, None, threading.current_thread()

    def started(self, event):
        if threading.current_thread() is self.thread and event.command.get("find") != "_qmigrate":
            self.countdown -= 1
            if self.countdown == -1:
                self.action()

    def succeeded(self, event):
        pass

    failed = succeeded


@pytest.fixture
def store(target):
    Path("qmigrate.toml").write_text(bots_text(extra=MORE))
    return open_store(target, None)


@pytest.fixture
def at_each_step(store, target_url):
    """Runs `call` on fresh data again and again, with `action` before each command in turn."""
    interrupter = Interrupter()
    with MongoClient(target_url, event_listeners=[interrupter]) as client:
        interrupted = qmigrate.connect(client.get_default_database())

        def attempts(call, action):
            for step in count():
                fill(store.db)
                results = {}
                interrupter.countdown = step
                interrupter.action = lambda results=results: results.update(action=attempt(action))
                with suppress(Killed):
                    results["call"] = attempt(lambda: call(interrupted))
                if interrupter.countdown >= 0:
                    interrupter.countdown = -1
                    assert step >= 2
                    return
                yield results.get("call"), results.get("action")

        yield attempts


def attempt(call):
    with suppress(qmigrate.BrokenReference, qmigrate.Duplicate):
        return call()


def fill(db):
    """Two users, each with a bot, a run, and a note on that run."""
    db = db.with_options(write_concern=WriteConcern(w=1))
    for name in NAMES:
        db[name].delete_many({})
    db["_qmigrate_counters"].update_many({}, {"$max": {"next": 100}})
    now, both = datetime.now(UTC), (1, 2)
    db.users.insert_many({"_id": n, "email": f"u{n}", "joined": now} for n in both)
    db.bots.insert_many({"_id": n, "user_id": n} for n in both)
    db.runs.insert_many({"_id": n, "bot_id": n, "status": "queued", "owner_id": n} for n in both)
    db.notes.insert_many({"_id": n, "run_id": n, "owner_id": n} for n in both)


def assert_sound(db):
    """Checked here, and not by the code under test."""
    users, bots, runs, invoices, notes = ({d["_id"]: d for d in db[n].find()} for n in NAMES)
    assert all(bot["user_id"] in users for bot in bots.values())
    assert all(invoice["bot_id"] in bots for invoice in invoices.values())
    assert all(run["owner_id"] == bots[run["bot_id"]]["user_id"] for run in runs.values())
    for note in notes.values():
        assert note["owner_id"] == (note["run_id"] and runs[note["run_id"]]["owner_id"])
    assert db["_qmigrate_intents"].count_documents({}) == 0


def delete_user(store):
    return store.delete("users", 1)


WRITES = {
    "insert a child": lambda store: store.insert("bots", {"user_id": 1}),
    "insert a grandchild": lambda store: store.insert("runs", {"bot_id": 1}),
    "insert a blocker": lambda store: store.insert("invoices", {"id": 1, "bot_id": 1}),
    "move in": lambda store: store.update("bots", 2, {"user_id": 1}),
    "move out": lambda store: store.update("bots", 1, {"user_id": 2}),
    "reuse the key": lambda store: store.insert("users", {"id": 1}),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_at_each_step_of_a_delete_and_the_reverse(store, target, at_each_step, name):
    write = WRITES[name]

    def check(deleted, written):
        assert_sound(target)
        if name == "insert a blocker":
            assert bool(deleted) != bool(written)
            assert target.invoices.count_documents({}) == bool(written)
        elif name == "move out":
            assert target.runs.count_documents({"_id": 1}) == bool(written)
        elif name == "move in":
            assert target.runs.count_documents({"_id": 2}) == (not written)
        elif name == "reuse the key" and written:
            assert target.users.count_documents({"_id": 1}) == 1
            assert target.bots.count_documents({"user_id": 1}) == 0

    for deleted, written in at_each_step(delete_user, lambda: write(store)):
        check(deleted, written)
    for written, deleted in at_each_step(write, lambda: delete_user(store)):
        check(deleted, written)


def test_an_owner_changes_at_each_step_of_an_insert(store, target, at_each_step):
    for _ in at_each_step(
        lambda own: own.insert("notes", {"id": 3, "run_id": 1}), lambda: WRITES["move out"](store)
    ):
        assert_sound(target)


@pytest.mark.parametrize("call", [delete_user, WRITES["move out"]], ids=["delete", "update"])
def test_killed_at_each_step_then_swept(store, target, at_each_step, monkeypatch, call):
    def kill():
        raise Killed

    monkeypatch.setattr(sweep, "IDLE_SECONDS", 0)
    outcomes = set()
    for _ in at_each_step(call, kill):
        store.sweep()
        assert_sound(target)
        outcomes.add(target.runs.count_documents({"owner_id": 1}))
    assert outcomes == {0, 1}


def test_a_process_killed_mid_cascade_is_found_by_verify_and_finished(store, target, target_url):
    fill(target)

    def stall_at_runs(message):
        if b"delete\0\x05\0\0\0runs\0" in message:
            proxy.stall()
            reached.set()
            return b""
        return message

    reached = threading.Event()
    with Proxy(target_url, rewrite=stall_at_runs) as proxy:
        process = start("delete", proxy.url, "users", 1)
        assert reached.wait(60)
        process.kill()
        finish(process, code=-9)
    with pytest.raises(qmigrate.Duplicate, match="qmigrate sweep"):
        store.insert("users", {"id": 1})
    wait_until(lambda: "users, key 1" in run("verify", target_url, code=None).stderr)
    assert run("sweep", target_url, "--json").json["deleted"] == {"runs": 1}
    assert_sound(target)


def test_threads_that_insert_move_and_delete_leave_no_orphan(store, target):
    def churn(seed):
        random = Random(seed)
        for _ in range(60):
            user, bot = random.randint(1, 3), random.randint(1, 5)
            with suppress(qmigrate.Refused):
                match random.randrange(8):
                    case 0 | 1:
                        store.insert("users", {"id": user})
                    case 2 | 3:
                        store.insert("bots", {"id": bot, "user_id": user})
                    case 4 | 5:
                        store.insert_many("runs", [{"bot_id": bot}] * 3)
                    case 6:
                        store.update("bots", bot, {"user_id": user})
                    case 7:
                        store.delete("users", user)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(churn, range(6)))
    assert_sound(target)


@pytest.mark.parametrize("child", ["runs", "invoices"])
def test_a_delete_waits_for_a_transaction_that_inserts_below_it(store, target, child):
    fill(target)
    with target.client.start_session() as session, ThreadPoolExecutor(1) as pool:
        with session.start_transaction():
            store.insert(child, {"id": 9, "bot_id": 1}, session=session)
            deleting = pool.submit(attempt, lambda: delete_user(store))
            waiting = {"ns": {"$regex": f"^{target.name}"}, "writeConflicts": {"$gt": 0}}
            wait_until(lambda: target.client.admin.command("currentOp", **waiting)["inprog"])
        assert bool(deleting.result()) == (child == "runs")
    assert_sound(target)


def test_a_child_that_another_branch_removes_does_not_stop_a_set_null(target):
    required = ('run_id = { type = "long" }', 'run_id = { type = "long", required = true }')
    store = open_store(target, parse_plan(bots_text(extra=MORE).replace(*required)))
    fill(target)
    store.update("notes", 1, {"email": "u1"})
    with pytest.raises(qmigrate.Invalid, match="notes: run_id is required"):
        store.delete("users", 2)
    assert delete_user(store) == {"users": 1, "bots": 1, "runs": 1, "notes": 1}
    assert target.runs.count_documents({}) == 1
    assert_sound(target)


def test_the_command_counts_refuses_and_deletes(store, target, target_url, monkeypatch):
    fill(target)
    store.insert("invoices", {"id": 1, "bot_id": 2})
    chain = [{"id": n, "after": n - 1} for n in range(11, 40)]
    store.insert_many("notes", [{"id": 10, "email": "U1", "after": 39}, *chain])
    assert "invoices.bot_id" in run("delete", target_url, "users", 2, code=1).stderr
    assert "KEY does not fit" in run("delete", target_url, "users", "x", code=2).stderr
    foreseen = run("delete", target_url, "users", 1, "--dry-run", "--json").json
    assert foreseen["deleted"] == {"users": 1, "bots": 1, "runs": 1, "notes": 30}
    assert foreseen["cleared"] == {"notes": 1}
    assert run("delete", target_url, "users", 1, "--json").json == foreseen | {"dry_run": False}
    assert "a collection and a key" in run("delete", "users", 1, code=2).stderr
    monkeypatch.setenv("QMIGRATE_TARGET_URL", target_url)
    assert "Nothing to delete" in run("delete", "users", 1).stdout
    assert_sound(target)


def test_a_parent_expires_through_the_cascade_by_the_longest_lifetime(target, target_url):
    longer = bots_plan(EXPIRING, ("= 60", "= 7200"), extra=MORE)
    open_store(target, longer)
    fill(target)
    target.invoices.insert_one({"_id": 1, "bot_id": 2})
    target.users.update_many({}, {"$set": {"joined": datetime.now(UTC) - timedelta(hours=1)}})
    Path("qmigrate.toml").write_text(bots_text(EXPIRING, extra=MORE))
    assert not open_store(target, None).sweep().deleted
    run("bootstrap", target_url)
    assert not any("expireAfterSeconds" in index for index in target.users.list_indexes())
    swept = run("sweep", target_url, "--json").json
    assert (swept["deleted"], swept["kept"]) == ({"users": 1, "bots": 1, "runs": 1}, {"users": 1})
    assert_sound(target)


def test_an_index_serves_each_lookup_and_each_step(store, target):
    fill(target)
    target.command("profile", 2)
    store.insert_many("notes", [{"id": 3, "email": "U1"}, {"id": 4, "email": "u2", "after": 3}])
    store.update("bots", 2, {"user_id": 1})
    store.consume("links", {"token": "t"}, mark="consumed_at")
    delete_user(store)
    target.command("profile", 0)
    ours = {"ns": {"$not": {"$regex": "_qmigrate"}}, "planSummary": {"$exists": True}}
    plans = {(op["ns"], op["planSummary"]) for op in target.system.profile.find(ours)}
    assert {ns.partition(".")[2] for ns, _ in plans} == {*NAMES, "links"}
    assert [plan for plan in plans if "COLLSCAN" in plan[1]] == []
    for description, command in cascade_commands(store.plan, "users"):
        if "_qmigrate_intents" not in command.values():
            explained = target.command("explain", command, verbosity="queryPlanner")
            assert "COLLSCAN" not in str(explained["queryPlanner"]["winningPlan"]), description


@pytest.mark.parametrize("deferred", [False, True])
@pytest.mark.parametrize("step", [1, -1], ids=["cascade first", "cascade last"])
def test_the_order_of_foreign_keys_decides_as_in_postgresql(source, target, step, deferred):
    keys = [
        "a int REFERENCES parents ON DELETE CASCADE",
        "b int REFERENCES parents" + " INITIALLY DEFERRED" * deferred,
    ]
    schema = f"""
        CREATE TABLE parents (id int PRIMARY KEY);
        CREATE TABLE children ({", ".join(keys[::step])});
        INSERT INTO parents VALUES (1); INSERT INTO children VALUES (1, 1);
    """
    _, plan = plan_of(source, schema)
    store = open_store(target, plan)
    store.insert("parents", {"id": 1})
    store.insert("children", {"a": 1, "b": 1})
    with suppress(psycopg.IntegrityError):
        source.execute("DELETE FROM parents")
    attempt(lambda: store.delete("parents", 1))
    left = source.value("SELECT count(*) FROM children")
    assert target.children.count_documents({}) == left == (step == -1 and not deferred)
