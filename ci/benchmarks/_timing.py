"""Timing whole commands, beside the servers that they use."""

import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil
from pymongo import MongoClient

from qmigrate.sandbox.mongo import Mongo
from qmigrate.sandbox.postgres import Postgres


@dataclass
class Timing:
    seconds: float
    client_cpu: float
    mongod_cpu: float
    source_cpu: float
    megabytes: float  # the peak of its largest process


class Servers:
    def __init__(self, postgres, mongo, client):
        self.postgres, self.mongo, self.client = postgres, mongo, client

    def fresh_target(self):
        """An empty database, on a server that has no earlier run's writes left to flush."""
        self.client.drop_database("bench")
        self.client.admin.command("fsync")
        return self.mongo.url("bench")

    def time(self, *command):
        before, started = self._cpu(), time.perf_counter()
        with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory() as folder:
            process = subprocess.Popen(command, stdout=output, stderr=output, cwd=folder)
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - started, status
            output.seek(0)
            assert status == 0, output.read().decode()[-2000:]
        used = [after - earlier for after, earlier in zip(self._cpu(), before, strict=True)]
        return Timing(seconds, usage.ru_utime + usage.ru_stime, *used, usage.ru_maxrss / 1024)

    def _cpu(self):
        return [
            sum(psutil.Process(each.pid).cpu_times()[:4]) for each in (self.mongo, self.postgres)
        ]


@contextmanager
def servers():
    """With their usual durability, and a cache that a production server would have."""
    with (
        Postgres(max_wal_size="8GB") as postgres,
        Mongo(cache_gb=4) as mongo,
        MongoClient(mongo.url()) as client,
    ):
        yield Servers(postgres, mongo, client)


def show(name, rows, timing):
    client, mongod, source = (
        1e6 * cpu / rows for cpu in (timing.client_cpu, timing.mongod_cpu, timing.source_cpu)
    )
    print(
        f"  {name:20} {timing.seconds:6.2f} s {rows / timing.seconds:9,.0f} rows/s "
        f"{timing.megabytes:5.0f} MB"
        f"   CPU µs a row: client {client:.1f}, mongod {mongod:.1f}, SQL {source:.1f}",
        flush=True,
    )
