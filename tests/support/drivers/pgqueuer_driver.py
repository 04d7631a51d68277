"""pgqueuer through its own API: `fill URL`, `drain URL` or `duplicate URL`."""

import asyncio
import json
import sys
import uuid
from datetime import timedelta

import psycopg
from pgqueuer.db import PsycopgDriver
from pgqueuer.errors import DuplicateJobError
from pgqueuer.ports.repository import EntrypointExecutionParameter
from pgqueuer.qm import QueueManager
from pgqueuer.queries import Queries
from pgqueuer.types import QueueExecutionMode

action, url = sys.argv[1:]
HOUR = timedelta(hours=1)
ENTRYPOINTS = ["mail", "report"]


def add(queries, label, entrypoint="mail", **options):
    return queries.enqueue(entrypoint, json.dumps({"label": label}).encode(), **options)


async def fill(queries):
    await queries.install()

    async def start(label):
        await add(queries, label)
        mail = {"mail": EntrypointExecutionParameter(concurrency_limit=0)}
        (job,) = await queries.dequeue(1, mail, uuid.uuid4(), None, HOUR)
        return job

    for status in ("successful", "exception", "failed"):
        await queries.log_jobs([(await start(status), status, None)])
    await queries.mark_job_as_cancelled(await add(queries, "cancelled"))
    await start("running")
    await queries.retry_job(await start("retried"), timedelta(0), None)

    await add(queries, "never: later", "later", execute_after=HOUR, priority=9)
    await add(queries, "unique", dedupe_key="once", headers={"trace": "1"})
    await add(queries, "doomed", priority=1)
    for number in range(40):
        await add(queries, f"job {number}", ENTRYPOINTS[number % 2], priority=number * 7 % 5 - 2)
    await add(queries, "last", priority=-9)


async def drain(queries):
    manager = QueueManager(queries)
    ran = []

    async def record(job):
        ran.append(label := json.loads(job.payload)["label"])
        if label == "last":
            # Draining never ends by itself while a job waits for later.
            manager.shutdown.set()
        if label == "doomed":
            raise RuntimeError(label)

    for entrypoint in [*ENTRYPOINTS, "later"]:
        manager.entrypoint(entrypoint, on_failure="hold")(record)
    await manager.run(batch_size=1, mode=QueueExecutionMode.drain, heartbeat_timeout=HOUR)
    return ran


async def duplicate(queries):
    try:
        await add(queries, "unique", dedupe_key="once")
    except DuplicateJobError:
        return "refused"
    return "accepted"


async def main():
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        step = {"fill": fill, "drain": drain, "duplicate": duplicate}[action]
        print(json.dumps(await step(Queries(PsycopgDriver(connection)))))


asyncio.run(main())
