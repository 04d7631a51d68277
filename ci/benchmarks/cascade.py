"""Deleting a user with many descendants, beside bare PyMongo, while other documents are updated.

Arguments: the numbers of descendants. With `deep` first, every run has a child of its own.
"""

import threading
import time
import tracemalloc
from contextlib import contextmanager
from itertools import islice

from pymongo import MongoClient

import qmigrate
from qmigrate.runtime.client import adopt
from qmigrate.sandbox.mongo import Mongo
from support.plans import bots_plan

EVENTS = """
[collections.events]
key = ["id"]
columns.id = { type = "long", required = true }
columns.run_id = { type = "long", required = true }
references.events_run = { fields = ["run_id"], to = "runs", on_delete = "cascade" }
"""
BOTS, BYSTANDERS = 100, 1000


def main(arguments):
    deep = arguments[:1] == ["deep"]
    plan = bots_plan(extra=EVENTS if deep else "")
    with Mongo(cache_gb=2) as server, MongoClient(server.url("bench")) as client:
        db = adopt(client.bench)
        for count in map(int, arguments[deep:] or ["100000", "1000000"]):
            store, seconds = qmigrate.connect(db, plan), {}
            for name, delete in {"bare PyMongo": _bare, "qmigrate": _ours}.items():
                _load(db, plan, count // (1 + deep), deep)
                with _bystander(db) as waits:
                    started = time.perf_counter()
                    delete(store, deep)
                    seconds[name] = time.perf_counter() - started
                assert db.runs.count_documents({}) == BYSTANDERS
                assert db.events.count_documents({}) == 0
                print(
                    f"{count:>10,} descendants, {name:<12} {seconds[name]:6.2f} s; meanwhile "
                    f"{len(waits):,} updates, the slowest {max(waits) * 1000:.0f} ms"
                )
            # Tracing slows Python, so memory gets a run of its own.
            _load(db, plan, count // (1 + deep), deep)
            tracemalloc.start()
            _ours(store, deep)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            ratio = seconds["qmigrate"] / seconds["bare PyMongo"]
            print(
                f"{'':>10} {ratio:.2f}x bare PyMongo; the delete's peak memory {peak / 1e6:.1f} MB"
            )


def _ours(store, deep):
    store.delete("users", 1)


def _bare(store, deep):
    db = store.db
    db.users.delete_one({"_id": 1})
    of_bots = {"bot_id": {"$in": db.bots.distinct("_id", {"user_id": 1})}}
    db.bots.delete_many({"user_id": 1})
    if deep:
        runs = db.runs.find(of_bots, ["_id"])
        while ids := [run["_id"] for run in islice(runs, 5000)]:
            db.events.delete_many({"run_id": {"$in": ids}})
    db.runs.delete_many(of_bots)


def _load(db, plan, runs, deep):
    db.client.drop_database(db.name)
    db.users.insert_many([{"_id": 1}, {"_id": 2}])
    db.bots.insert_many({"_id": n, "user_id": 1 if n < BOTS else 2} for n in range(BOTS + 1))
    each = runs // BOTS
    ids = {"$range": [{"$multiply": ["$_id", each]}, {"$multiply": [{"$add": ["$_id", 1]}, each]}]}
    run = {"_id": "$n", "bot_id": "$_id", "status": "done", "owner_id": "$user_id"}
    stages = [{"$match": {"user_id": 1}}, {"$set": {"n": ids}}, {"$unwind": "$n"}]
    db.bots.aggregate([*stages, {"$replaceWith": run}, {"$out": "runs"}])
    if deep:
        db.runs.aggregate([{"$project": {"run_id": "$_id"}}, {"$out": "events"}])
    db.runs.insert_many(
        {"_id": -n - 1, "bot_id": BOTS, "status": "queued", "owner_id": 2}
        for n in range(BYSTANDERS)
    )
    qmigrate.bootstrap(db, plan)
    db.client.admin.command("fsync")


@contextmanager
def _bystander(db):
    """Keeps updating another user's runs, and gives how long each update took."""
    waits, stop = [], threading.Event()

    def update():
        while not waits or not stop.wait(0.01):
            started = time.perf_counter()
            db.runs.update_one({"_id": -1 - len(waits) % BYSTANDERS}, {"$inc": {"beats": 1}})
            waits.append(time.perf_counter() - started)

    thread = threading.Thread(target=update)
    thread.start()
    try:
        yield waits
    finally:
        stop.set()
        thread.join()
