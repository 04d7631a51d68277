"""Bootstrap, verify and the store's calls. Argument: how many small collections to index."""

import statistics
import subprocess
import sys
import time
from itertools import count

from pymongo import MongoClient

import qmigrate
from qmigrate.plan.file import parse_plan
from qmigrate.runtime.bootstrap import finish_load
from qmigrate.runtime.client import adopt
from qmigrate.sandbox.mongo import Mongo
from support.plans import bots_plan, open_store

COLLECTION = """
[collections.t{n}]
key = ["id"]
columns.id = {{ type = "long", required = true }}
columns.name = {{ type = "string", required = true }}
columns.size = {{ type = "int" }}
indexes.by_name = {{ keys.name = 1, unique = true }}
indexes.by_size = {{ keys.size = 1 }}
"""


def main(arguments):
    with Mongo(cache_gb=2) as server, MongoClient(server.url()) as client:
        command = [sys.executable, "-m", "qmigrate", "verify", server.url()]
        _report("verify, the whole command", 5, lambda: subprocess.check_output(command))
        db, plan = adopt(client.boot), _plan(20)
        qmigrate.bootstrap(db, plan)
        _report(
            "bootstrap, 20 collections, nothing to do", 20, lambda: qmigrate.bootstrap(db, plan)
        )
        _store(adopt(client.store))
        _indexes(client, int(arguments[0]) if arguments else 500)


def _store(db):
    store, keys = open_store(db, bots_plan()), count(10**9)
    users = iter([user["_id"] for user in store.insert_many("users", [{}] * 201)])
    bot = store.insert("bots", {"user_id": 201})["_id"]

    def run():
        return {"_id": next(keys), "bot_id": bot, "status": "queued", "owner_id": 201}

    _report("bare insert_one", 200, lambda: db.runs.insert_one(run()))
    _report("insert: counter, parent, owner", 200, lambda: store.insert("runs", {"bot_id": bot}))
    _report("update", 200, lambda: store.update("bots", bot, {"name": str(next(keys))}))
    _report("delete of a user", 200, lambda: store.delete("users", next(users)))
    size = 20_000
    _report(
        "bare insert_many of 20,000", 5, lambda: db.runs.insert_many(run() for _ in range(size))
    )
    _report("insert_many of 20,000", 5, lambda: store.insert_many("runs", [{"bot_id": bot}] * size))


def _indexes(client, collections):
    plan = _plan(collections)

    def plain(db):
        for name in plan.collections:
            db[name].create_index("name", unique=True)
            db[name].create_index("size")

    builders = {"plain script": plain, "finish_load": lambda db: finish_load(db, plan).require_ok()}
    for label, build in builders.items():
        db = adopt(client[label.replace(" ", "_")])
        for name in plan.collections:
            db[name].insert_many({"_id": n, "name": str(n), "size": n} for n in range(20))
        _report(f"indexing {collections} collections: {label}", 1, lambda b=build, d=db: b(d))


def _plan(collections):
    return parse_plan("version = 1\n" + "".join(COLLECTION.format(n=n) for n in range(collections)))


def _report(label, repeats, call):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    print(f"{label:<45} {statistics.median(times) * 1000:10,.1f} ms", flush=True)
