"""Jobs claimed and completed per second, with a handler that does nothing. Every write is durable:
majority on MongoDB, synchronous commit on PostgreSQL.
"""

import argparse
import multiprocessing
import os
import statistics
import threading
import time
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import psutil
import psycopg
from bson import Int64

import qmigrate
from qmigrate.plan.file import parse_plan
from qmigrate.runtime.client import open_database
from qmigrate.runtime.phase import MIGRATION, Phase, records
from qmigrate.sandbox.mongo import Mongo
from qmigrate.sandbox.postgres import Postgres

PLAN = """
version = 1
counters.jobs = {}

[collections.jobs]
key = ["id"]

[collections.jobs.columns]
id = {type = "long", required = true, default.counter = "jobs"}
status = {type = "string", required = true}
payload = {type = "json", required = true}
attempts = {type = "int", required = true, default.value = "0"}
created_at = {type = "date", required = true, default.generate = "now"}
started_at = {type = "date"}
finished_at = {type = "date"}
worker = {type = "string"}

[queues.jobs]
collection = "jobs"
order = ["created_at"]
attempts = {field = "attempts", limit = 3}
ready = {set = {status = "queued"}, clear = ["started_at", "worker"]}
running = {set = {status = "running"}, now = ["started_at"], worker = ["worker"]}
done = {set = {status = "done"}, now = ["finished_at"]}
failed = {set = {status = "failed"}, now = ["finished_at"]}
"""

SQL_TABLE = """
DROP TABLE IF EXISTS jobs;
CREATE TABLE jobs (
    id bigint PRIMARY KEY, status text NOT NULL, payload jsonb NOT NULL,
    attempts int NOT NULL DEFAULT 0, created_at timestamptz NOT NULL,
    started_at timestamptz, finished_at timestamptz, worker text);
INSERT INTO jobs (id, status, payload, created_at)
SELECT n, 'queued', jsonb_build_object('url', 'https://example.test/' || n, 'n', n),
       timestamptz '2026-01-01Z' + n * interval '1 ms'
FROM generate_series(1, {count}) AS n;
CREATE INDEX ON jobs (created_at, id) WHERE status = 'queued';
ANALYZE jobs;
"""
SQL_CLAIM = """
UPDATE jobs SET status = 'running', started_at = now(), worker = %s, attempts = attempts + 1
WHERE id = ANY(ARRAY(SELECT id FROM jobs WHERE status = 'queued' ORDER BY created_at, id
                     LIMIT {limit} FOR UPDATE SKIP LOCKED))
RETURNING *
"""
SQL_COMPLETE = "UPDATE jobs SET status = 'done', finished_at = now() WHERE id = ANY(%s::bigint[])"


def plain_loop(url, start):
    with open_database(url) as db:
        jobs, name = db.jobs, str(os.getpid())
        claim = {
            "$set": {"status": "running", "worker": name},
            "$inc": {"attempts": 1},
            "$currentDate": {"started_at": True},
        }
        done = {"$set": {"status": "done"}, "$currentDate": {"finished_at": True}}
        order = [("created_at", 1), ("_id", 1)]
        stop = start()
        while not stop.is_set():
            job = jobs.find_one_and_update(
                {"status": "queued"}, claim, sort=order, return_document=True
            )
            if not job:
                return
            jobs.update_one({"_id": job["_id"]}, done)


def claim_and_complete(url, start):
    queue, name = qmigrate.connect(url, parse_plan(PLAN)).queue("jobs"), str(os.getpid())
    stop = start()
    while not stop.is_set() and (job := queue.claim(name)):
        queue.complete(job)


def claim_many(url, start):
    queue, name = qmigrate.connect(url, parse_plan(PLAN)).queue("jobs"), str(os.getpid())
    stop = start()
    while not stop.is_set() and (jobs := queue.claim_many(name, 50)):
        queue.complete_many(jobs)


def work(url, start):
    queue = qmigrate.connect(url, parse_plan(PLAN)).queue("jobs")
    queue.work(lambda job: None, stop=start(), until_empty=True)


def skip_locked(url, start, limit=1):
    with psycopg.connect(url, autocommit=True) as connection:
        claim, name = SQL_CLAIM.format(limit=limit), str(os.getpid())
        stop = start()
        while not stop.is_set() and (jobs := connection.execute(claim, [name]).fetchall()):
            connection.execute(SQL_COMPLETE, [[job[0] for job in jobs]])


def skip_locked_50(url, start):
    skip_locked(url, start, 50)


# With the backlog that each starts from, for every second of the run.
CONTENDERS = {
    "plain": ("the plain loop", plain_loop, 4_000),
    "claim": ("qmigrate claim + complete", claim_and_complete, 4_000),
    "many": ("qmigrate claim_many(50) + complete_many", claim_many, 15_000),
    "work": ("qmigrate work", work, 20_000),
    "sql": ("PostgreSQL SKIP LOCKED, 1 row", skip_locked, 10_000),
    "sql50": ("PostgreSQL SKIP LOCKED, 50 rows", skip_locked_50, 50_000),
}


def main(arguments):
    parser = argparse.ArgumentParser(prog="workers", description=__doc__)
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4, 16])
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--repeat", type=int, default=3, help="the median is reported")
    options = parser.parse_args(arguments)

    print(f"{'':42}{'processes':>10}{'jobs/s':>9}{'x plain':>9}{'server CPU':>12}")
    with ExitStack() as stack:
        mongo = stack.enter_context(Mongo(cache_gb=1))
        postgres = stack.enter_context(Postgres()) if {"sql", "sql50"} & {*options.only} else None
        for processes in options.processes:
            runs = {name: [] for name in options.only}
            for name in options.only * options.repeat:
                _, contender, backlog = CONTENDERS[name]
                measure = _on_postgres if name.startswith("sql") else _on_mongodb
                server = postgres if name.startswith("sql") else mongo
                count = backlog * options.seconds
                runs[name].append(measure(server, contender, count, processes, options.seconds))
            medians = {name: statistics.median_low(each) for name, each in runs.items()}
            for name, (rate, cpu) in medians.items():
                title = CONTENDERS[name][0]
                ratio = f"{rate / medians['plain'][0]:.2f}" if "plain" in medians else ""
                print(f"{title:42}{processes:10}{rate:9,.0f}{ratio:>9}{cpu:>12}", flush=True)


def _on_mongodb(server, contender, count, processes, seconds):
    url = server.url("workers")
    with open_database(url) as db:
        db.client.drop_database(db.name)
        first = datetime(2026, 1, 1, tzinfo=UTC)
        db.jobs.insert_many(
            {
                "_id": Int64(n),
                "status": "queued",
                "payload": {"url": f"https://example.test/{n}", "n": n},
                "attempts": 0,
                "created_at": first + timedelta(milliseconds=n),
                "started_at": None,
                "finished_at": None,
                "worker": None,
            }
            for n in range(count)
        )
        if contender is plain_loop:  # its best case: one index, and no validator
            db.jobs.create_index(
                ["created_at", "_id"], partialFilterExpression={"status": "queued"}
            )
        else:
            qmigrate.bootstrap(db, parse_plan(PLAN))
            records(db).insert_one(MIGRATION | {"phase": Phase.LIVE})  # as after a cutover
        db.client.admin.command("fsync")  # or the backlog's checkpoint falls into some runs
        mongod = psutil.Process(server.pid)
        before = sum(mongod.cpu_times()[:2])
        elapsed = _race(contender, url, processes, seconds)
        cpu = sum(mongod.cpu_times()[:2]) - before
        done = db.jobs.count_documents({"status": "done"})
        assert not db.jobs.find_one({"$or": [{"status": "running"}, {"attempts": {"$gt": 1}}]})
    return done / elapsed, f"{cpu / done * 1e6:,.0f} µs/job"


def _on_postgres(server, contender, count, processes, seconds):
    with psycopg.connect(server.url(), autocommit=True) as connection:
        connection.execute(SQL_TABLE.format(count=count))
        connection.execute("CHECKPOINT")
        elapsed = _race(contender, server.url(), processes, seconds)
        (done,) = connection.execute("SELECT count(*) FROM jobs WHERE status = 'done'").fetchone()
    return done / elapsed, ""


def _race(contender, url, processes, seconds):
    """From the moment all are connected until the last has stopped."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "qmigrate.runtime.store"])
    barrier, ends = context.Barrier(processes + 1), context.SimpleQueue()
    racers = [
        context.Process(target=_racer, args=(contender, url, barrier, seconds, ends))
        for _ in range(processes)
    ]
    for racer in racers:
        racer.start()
    barrier.wait(60)
    began = time.monotonic()
    for racer in racers:
        racer.join()
        assert racer.exitcode == 0
    return max(ends.get() for _ in racers) - began


def _racer(contender, url, barrier, seconds, ends):
    def start():
        stop = threading.Event()
        timer = threading.Timer(seconds, stop.set)
        timer.daemon = True
        barrier.wait(60)
        timer.start()
        return stop

    contender(url, start)
    ends.put(time.monotonic())
