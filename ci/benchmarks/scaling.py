"""What mongos and Dask cost, on one machine. It cannot show what further machines would gain."""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from pymongo import MongoClient

import qmigrate
from benchmarks._shapes import SHAPES
from benchmarks._timing import servers
from qmigrate.plan.file import parse_plan
from qmigrate.sandbox.cluster import Cluster
from support.commands import QMIGRATE
from support.dask import dask_cluster
from support.databases import postgres_database
from support.queues import drain, fill, plan_text

SHARD_KEY = 'shard_key = { _id = "hashed" }'
JOBS = 500


def main(arguments):
    parser = argparse.ArgumentParser("ci/bench scaling", description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000)
    rows = parser.parse_args(arguments).rows
    with (
        servers() as running,
        postgres_database(running.postgres.url()) as source,
        tempfile.TemporaryDirectory() as folder,
    ):
        source.execute(SHAPES["runs"][1].format(rows=rows))
        source.execute("VACUUM ANALYZE")
        plan = Path(folder, "plan.toml")
        running.time(*QMIGRATE, "plan", source.url, "--out", plan, "--no-rows")

        def move(title, target, parts, *options):
            for command in ("copy", "compare"):
                with shown(f"{command}, {title}", rows, parts) as cpu:
                    arguments = command, source.url, target, "--plan", plan, *options
                    cpu["command"] = running.time(*QMIGRATE, *arguments).client_cpu

        mongod = {"mongod": [running.mongo.pid]}
        move("2 processes", running.fresh_target(), mongod, "--workers=2")
        with dask_cluster(Path(folder), 0) as dask:
            workers = [worker.pid for worker in dask.add_workers(2)]
            parts = mongod | {"workers": workers, "scheduler": [dask.scheduler.pid]}
            move("2 Dask workers", running.fresh_target(), parts, "--scheduler", dask.address)
        claim("replica set", running.client.claims, "", mongod)

        plan.write_text(plan.read_text().replace(f"# {SHARD_KEY}", SHARD_KEY))
        with Cluster(cache_gb=2) as cluster, MongoClient(cluster.url()) as client:
            parts = {
                "shards": [each.pid for each in cluster.shards],
                "mongos": [cluster.router.pid],
            }
            move("2 shards", cluster.url("bench"), parts, "--workers=2")
            claim("2 shards", client.claims, SHARD_KEY, parts)


def claim(title, db, shard_key, parts):
    table = "[collections.jobs]\n"
    plan = parse_plan(plan_text().replace(table, f"{table}{shard_key}\n"))
    qmigrate.bootstrap(db, plan)
    queue = qmigrate.connect(db, plan).queue("jobs")
    keys = fill(queue, JOBS)
    with shown(f"claim and complete, {title}", JOBS, parts):
        assert drain(queue) == keys


@contextmanager
def shown(title, count, parts):
    def used():
        return {
            name: sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)
            for name, pids in parts.items()
        }

    cpu, before, started = {}, used(), time.perf_counter()
    yield cpu
    seconds = time.perf_counter() - started
    cpu |= {name: after - before[name] for name, after in used().items()}
    shares = ", ".join(f"{name} {spent / count * 1e6:,.1f}" for name, spent in cpu.items())
    print(f"{title:<34}{count / seconds:>9,.0f}/s   CPU in µs each: {shares}", flush=True)
