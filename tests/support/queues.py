"""A queue with most features, which a test bends to its needs."""

import threading
import time
from contextlib import contextmanager

import qmigrate
from qmigrate.plan.file import parse_plan
from qmigrate.plan.model import LEASE
from qmigrate.runtime.phase import MIGRATION, RECORD_VERSION, records

COLUMNS = """
version = 1
counters.jobs = {}

[collections.jobs]
key = ["id"]

[collections.jobs.columns]
id = {type = "long", required = true, default.counter = "jobs"}
status = {type = "string", required = true}
priority = {type = "int", required = true, default.value = "0"}
created_at = {type = "date", required = true, default.generate = "now"}
run_at = {type = "date", required = true, default.generate = "now"}
started_at = {type = "date"}
finished_at = {type = "date"}
attempts = {type = "int", required = true, default.value = "0"}
max_attempts = {type = "int"}
completions = {type = "int", required = true, default.value = "0"}
worker = {type = "string", max_length = 60}
owner = {type = "uuid"}
error = {type = "string", max_length = 200}
lane = {type = "string"}
person = {type = "int"}
score = {type = "double"}
seen = {type = "long"}
payload = {type = "json"}
"""

SETTINGS = {
    "collection": '"jobs"',
    "order": '["created_at"]',
    "attempts": '{field = "attempts", limit = 3}',
    "ready": '{set = {status = "queued"}, clear = ["worker", "started_at"], error = ["error"]}',
    "running": '{set = {status = "running"}, now = ["started_at"], worker = ["worker"]}',
    "done": """{set = {status = "done"}, now = ["finished_at"],
        compute = {completions = '{"$add": ["$completions", 1]}'}}""".replace("\n", ""),
    "failed": '{set = {status = "failed"}, now = ["finished_at"], error = ["error"]}',
}


def plan_text(more="", **settings):
    """Each setting is TOML text, or None to leave it out; `more` holds further tables."""
    lines = [f"{name} = {text}" for name, text in (SETTINGS | settings).items() if text]
    return "\n".join([COLUMNS, more, "[queues.jobs]", *lines, ""])


def open_queue(db, more="", **settings):
    plan = parse_plan(plan_text(more, **settings))
    qmigrate.bootstrap(db, plan)
    return qmigrate.connect(db, plan).queue("jobs")


def fill(queue, count, **fields):
    return [job["_id"] for job in queue.enqueue_many([fields] * count)]


def drain(queue, **options):
    """The keys in the order that one worker gets them."""
    keys = []
    while job := queue.claim("drainer", **options):
        keys.append(job.id)
        queue.complete(job)
    return keys


def expire_leases(db):
    past = [{"$set": {f"{LEASE}.deadline": {"$subtract": ["$$NOW", 1000]}}}]
    db.jobs.update_many({LEASE: {"$exists": True}}, past)


def statuses(db):
    return {row["_id"]: row["count"] for row in db.jobs.aggregate([{"$sortByCount": "$status"}])}


def set_phase(db, phase):
    record = {"version": RECORD_VERSION, "phase": phase}
    records(db).update_one(MIGRATION, {"$set": record}, upsert=True)
    time.sleep(0.15)  # for as long as a store trusts the phase that it last read


@contextmanager
def working(queue, handler, **options):
    """`work` in a thread. Gives a list, which holds the report after the block."""
    stop, ended = options.pop("stop", None) or threading.Event(), []

    def work():
        try:
            ended.append(queue.work(handler, stop=stop, **options))
        except BaseException as error:
            ended.append(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    try:
        yield ended
    finally:
        stop.set()
        thread.join(60)
    assert ended, "work did not return"
    if isinstance(ended[0], BaseException):
        raise ended[0]
