"""Claim time as finished and future jobs pile up; enqueue to handler; enqueue_many."""

import argparse
import multiprocessing
import statistics
import time
from datetime import UTC, datetime, timedelta
from itertools import islice

from bson import Int64

import qmigrate
from benchmarks.workers import PLAN
from qmigrate.plan.file import parse_plan
from qmigrate.runtime.client import open_database
from qmigrate.sandbox.mongo import Mongo

COLUMNS = """
version = 1
[collections.jobs]
key = ["id"]
[collections.jobs.columns]
id = {type = "long", required = true}
status = {type = "string", required = true}
priority = {type = "int", required = true}
run_at = {type = "date", required = true}
"""
QUEUE = """
[queues.{name}]
collection = "jobs"
order = {order}
due = "run_at"
ready.set.status = "queued"
running.set.status = "running"
done.set.status = "done"
"""
ORDERS = {
    "run_at": '["run_at"]',
    "priority, run_at": '[{field = "priority", descending = true}, "run_at"]',
    "priority, id": '[{field = "priority", descending = true}, "_id"]',
}
SAMPLES = 200


def main(arguments):
    parser = argparse.ArgumentParser(prog="claims", description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000, 2_000_000])
    parts = {"finished": _level, "future": _level, "latency": _latency, "enqueue": _enqueue}
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args(arguments)
    with Mongo(cache_gb=1) as server:
        for name in options.only:
            with open_database(server.url(name)) as db:
                parts[name](db, server.url(name), options.sizes)
                db.client.drop_database(name)


def _level(db, _, sizes):
    print(f"Median ms for `claim` beside {db.name} jobs: with none ready / with {SAMPLES} ready")
    status = "done" if db.name == "finished" else "queued"
    first = datetime.now(UTC) + timedelta(days=-30 if db.name == "finished" else 30)
    loaded = 0
    for size in sizes:
        jobs = (_job(n, status, first + timedelta(seconds=n)) for n in range(loaded, size))
        while batch := list(islice(jobs, 50_000)):
            db.jobs.insert_many(batch)
        loaded = size
        for title, order in ORDERS.items():
            plan = parse_plan(COLUMNS + QUEUE.format(name="jobs", order=order))
            qmigrate.bootstrap(db, plan)
            queue = qmigrate.connect(db, plan).queue("jobs")
            idle = _claims(queue, found=False)
            past = datetime.now(UTC) - timedelta(seconds=1)
            db.jobs.insert_many(_job(size + n, "queued", past) for n in range(SAMPLES))
            ready = _claims(queue, found=True)
            db.jobs.delete_many({"_id": {"$gte": size}})
            db.jobs.drop_indexes()
            print(f"  {size:>10,}  ORDER BY {title:18}{idle:7.2f} /{ready:7.2f}", flush=True)


def _job(n, status, run_at):
    return {"_id": Int64(n), "status": status, "priority": n % 5, "run_at": run_at}


def _claims(queue, found):
    times = []
    for _ in range(SAMPLES):
        began = time.perf_counter()
        job = queue.claim("bench")
        times.append(time.perf_counter() - began)
        assert bool(job) == found
        if sum(times) > 10:
            break
    return 1000 * statistics.median(times)


def _latency(db, url, _):
    plan = parse_plan(PLAN)
    qmigrate.bootstrap(db, plan)
    queue = qmigrate.connect(db, plan).queue("jobs")
    context = multiprocessing.get_context("spawn")
    stop, arrivals = context.Event(), context.SimpleQueue()
    worker = context.Process(target=_idle_worker, args=(url, stop, arrivals))
    worker.start()
    times = []
    for turn in range(61):
        began = time.monotonic()
        queue.enqueue({"payload": turn})
        times.append(arrivals.get() - began)
        time.sleep(0.1 + turn % 7 / 50)  # so that it is out of step with the worker's polls
    stop.set()
    worker.join()
    times = sorted(1000 * each for each in times[1:])  # the first waited for the worker to start
    print(
        f"From the call of enqueue to an idle worker's handler: median "
        f"{statistics.median(times):.1f} ms, slowest of {len(times)} {times[-1]:.1f} ms"
    )


def _idle_worker(url, stop, arrivals):
    queue = qmigrate.connect(url, parse_plan(PLAN)).queue("jobs")
    queue.work(lambda job: arrivals.put(time.monotonic()), stop=stop)


def _enqueue(db, _, __, count=50_000):
    plan = parse_plan(PLAN)
    payloads = [{"url": f"https://example.test/{n}", "n": n} for n in range(count)]

    def bare(_):
        now = datetime.now(UTC)
        rest = {"started_at": None, "finished_at": None, "worker": None}
        common = {"status": "queued", "attempts": 0, "created_at": now, **rest}
        db.jobs.insert_many(
            [{"_id": Int64(n), "payload": payload, **common} for n, payload in enumerate(payloads)]
        )

    def ours(queue):
        queue.enqueue_many([{"payload": payload} for payload in payloads])

    times = {bare: [], ours: []}
    for write in [bare, ours] * 3:
        db.client.drop_database(db.name)
        qmigrate.bootstrap(db, plan)
        queue = qmigrate.connect(db, plan).queue("jobs")
        began = time.perf_counter()
        write(queue)
        times[write].append(time.perf_counter() - began)
        assert db.jobs.count_documents({}) == count
    theirs, mine = (statistics.median(times[write]) for write in (bare, ours))
    print(
        f"enqueue_many of {count:,}: {count / mine:,.0f} jobs/s; bare insert_many "
        f"{count / theirs:,.0f}; {mine / theirs:.2f}x the time"
    )
