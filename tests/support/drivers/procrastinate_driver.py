"""procrastinate through its own API: `fill URL`, `drain URL` or `duplicate URL`."""

import asyncio
import json
import sys

import procrastinate
from procrastinate.exceptions import AlreadyEnqueued
from procrastinate.jobs import Status

action, url = sys.argv[1:]
app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))
ran = []


@app.task(name="record")
async def record(label):
    ran.append(label)
    if label.startswith("doomed"):
        raise RuntimeError(label)


def add(label, **options):
    return record.configure(**options).defer_async(label=label)


async def fill():
    await app.schema_manager.apply_schema_async()
    jobs = app.job_manager
    worker = await jobs.register_worker()

    async def start(label, **options):
        await add(label, **options)
        return await jobs.fetch_job(None, worker)

    for status in (Status.SUCCEEDED, Status.FAILED, Status.ABORTED):
        await jobs.finish_job(await start(status.value), status, delete_job=False)
    await jobs.cancel_job_by_id_async(await add("cancelled"))
    await start("running", lock="held")
    await jobs.retry_job(await start("retried"))

    await add("never: its lock is held", lock="held", priority=9)
    await add("never: later", schedule_in={"hours": 1}, priority=9)
    await add("never: later, in a lock", lock="waiting", schedule_in={"hours": 1})
    await add("never: behind a later job", lock="waiting")
    await add("overdue", schedule_in={"hours": -1})
    await add("unique", queueing_lock="once")
    await add("doomed", priority=1)
    for number in range(40):
        lock = f"lock {number % 3}" if number % 2 else None
        await add(f"job {number}", priority=number * 7 % 5 - 2, lock=lock, queue=f"q{number % 2}")


async def drain():
    await app.run_worker_async(wait=False, listen_notify=False, stalled_worker_timeout=3600)
    return ran


async def duplicate():
    try:
        await add("unique", queueing_lock="once")
    except AlreadyEnqueued:
        return "refused"
    return "accepted"


async def main():
    async with app.open_async():
        print(json.dumps(await {"fill": fill, "drain": drain, "duplicate": duplicate}[action]()))


asyncio.run(main())
