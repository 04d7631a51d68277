"""Many `qmigrate work` processes on one queue, with a record of every run kept outside MongoDB."""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from support.commands import QMIGRATE
from support.queues import open_queue, plan_text, statuses

# A marked job kills or freezes its worker, once. A frozen worker wakes to find the job another's.
HANDLER = """
import os, signal, time
import qmigrate

ledger = os.open(f"ledger-{os.getpid()}", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

def handle(job):
    mark = job.document["lane"]
    if mark and not os.path.exists(f"marked-{job.id}"):
        open(f"marked-{job.id}", "w").close()
        if mark == "kill":
            signal.raise_signal(signal.SIGKILL)
        open(f"frozen-{os.getpid()}-{job.id}", "w").close()
        signal.raise_signal(signal.SIGSTOP)
        try:
            job.queue.complete(job)
        except qmigrate.LeaseLost:
            os.write(ledger, b"refused %d 0\\n" % job.id)
        else:
            os.write(ledger, b"accepted %d 0\\n" % job.id)
        open(f"answered-{job.id}", "w").close()
        return
    for _ in range(2000 if mark == "freeze" else 0):
        if os.path.exists(f"answered-{job.id}"):
            break
        time.sleep(0.01)  # while the job still runs, only its token can refuse the old owner
    os.write(ledger, b"ran %d %d\\n" % (job.id, job.attempt))
"""


@dataclass
class Ledger:
    seconds: float = 0
    kills: int = 0
    pauses: int = 0
    runs: Counter = field(default_factory=Counter)  # by key and attempt
    stale: Counter = field(default_factory=Counter)  # "refused" or "accepted"

    @property
    def reruns(self):
        return self.runs.total() - len({key for key, _ in self.runs})


def run_ledger(db, url, folder, *, processes, jobs, marks=0, lease=60, chaos=0.0):
    """Drain the queue and check it. `chaos` is the time between random kills and pauses."""
    settings = {"attempts": '{field = "attempts", limit = 1000}', "lease_seconds": str(lease)}
    (folder / "qmigrate.toml").write_text(plan_text(**settings))
    (folder / "tasks.py").write_text(HANDLER)
    chance = random.Random(4)
    marked = dict(
        zip(chance.sample(range(jobs), 2 * marks), ["kill", "freeze"] * marks, strict=True)
    )
    open_queue(db, **settings).enqueue_many({"lane": marked.get(n)} for n in range(jobs))

    ledger = Ledger()
    _supervise(db, url, folder, processes, ledger, lease, chaos, chance)
    for path in folder.glob("ledger-*"):
        for event, key, attempt in map(str.split, path.read_text().splitlines()):
            if event == "ran":
                ledger.runs[int(key), int(attempt)] += 1
            else:
                ledger.stale[event] += 1

    assert ledger.stale == Counter(refused=marks), ledger.stale
    assert statuses(db) == {"done": jobs}
    for job in db.jobs.find({}, {"completions": 1, "attempts": 1, "_lease": 1}):
        assert job["completions"] == 1 and "_lease" not in job, job
        assert ledger.runs[job["_id"], job["attempts"]], f"its last owner never ran {job}"
    return ledger


def _supervise(db, url, folder, processes, ledger, lease, chaos, chance):
    def spawn():
        with (folder / "log").open("a") as log:
            command = [*QMIGRATE, "work", url, "jobs", "tasks:handle"]
            return psutil.Popen(command, cwd=folder, stdout=log, stderr=subprocess.STDOUT)

    workers = [spawn() for _ in range(processes)]
    began = struck = time.monotonic()
    paused = {}  # until when
    try:
        while paused or _unfinished(db):
            now = time.monotonic()
            assert now - began < 200, statuses(db)
            _thaw(db, folder, ledger)
            for position, worker in enumerate(workers):
                if worker.poll() is not None:
                    assert worker.returncode == -signal.SIGKILL, (folder / "log").read_text()
                    ledger.kills += 1
                    workers[position] = spawn()
            for worker in [worker for worker, until in paused.items() if now > until]:
                del paused[worker]
                worker.resume()
            if (
                chaos
                and now - struck > chaos
                and db.jobs.find_one({"status": "queued"}, sort={"created_at": 1})
            ):
                struck = now
                _strike(chance.choice(workers), folder, paused, ledger, now + 1.5 * lease, chance)
            time.sleep(0.1)
        _thaw(db, folder, ledger)
        ledger.seconds = time.monotonic() - began
        while len(_stale_lines(folder)) < len(list(folder.glob("thawed-*"))):
            assert time.monotonic() - began < 220
            time.sleep(0.05)
    finally:
        for worker in workers:
            if worker.poll() is None:
                worker.kill()
            worker.wait()


def _unfinished(db):
    # The first look uses an index, and so spares the workers' server the second.
    looks = ({"_lease.deadline": {"$exists": True}}, {"status": {"$ne": "done"}})
    return any(db.jobs.find_one(look) for look in looks)


def _strike(worker, folder, paused, ledger, until, chance):
    if worker in paused or worker.poll() is not None:
        return
    worker.suspend()
    if any(folder.glob(f"*-{worker.pid}-*")):  # it has a frozen job to answer for
        if not any(folder.glob(f"frozen-{worker.pid}-*")):
            worker.resume()
    elif chance.random() < 0.5:
        worker.kill()
    else:
        paused[worker] = until
        ledger.pauses += 1


def _thaw(db, folder, ledger):
    """Wake a frozen worker once its job has been claimed again."""
    for path in folder.glob("frozen-*"):
        _, pid, key = path.name.split("-")
        job = db.jobs.find_one({"_id": int(key)})
        if job["worker"] and f":{pid}:" not in job["worker"]:
            path.rename(Path(folder, f"thawed-{pid}-{key}"))
            ledger.pauses += 1
            os.kill(int(pid), signal.SIGCONT)


def _stale_lines(folder):
    lines = (line for path in folder.glob("ledger-*") for line in path.read_text().splitlines())
    return [line for line in lines if not line.startswith("ran")]
