"""A Dask scheduler and its workers, each a process on loopback with its log in a file."""

import os
import subprocess
import sys
from contextlib import contextmanager

from distributed import Client

from qmigrate.sandbox.process import HOST, free_port
from support.commands import wait_until

# Its input closes when the tests end, even by SIGKILL.
_UNTIL_ORPHANED = """
import importlib, os, sys, threading
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
importlib.import_module("distributed.cli." + sys.argv.pop(1)).main()
"""


class Dask:
    def __init__(self, folder):
        self._folder, self._processes = folder, []
        self.address = f"tcp://{HOST}:{free_port()}"
        no_dashboard = ["--no-dashboard", "--dashboard-address", f"{HOST}:0"]
        self._common = ["--host", HOST, *no_dashboard]
        self.scheduler = self._spawn("dask_scheduler", "--port", self.address.rpartition(":")[2])

    def connect(self):
        self.client = Client(self.address, timeout=60, set_as_default=False)

    def add_workers(self, count, *options):
        """With no nanny, a killed worker stays dead."""
        before = len(self.client.nthreads())
        options = [self.address, "--nthreads=1", "--no-nanny", "--memory-limit=0", *options]
        workers = [self._spawn("dask_worker", *options) for _ in range(count)]
        wait_until(lambda: len(self.client.nthreads()) >= before + count)
        return workers

    def running(self):
        """By process id, the tasks that are being run now."""
        found = self.client.run(
            lambda dask_worker: (os.getpid(), [task.key for task in dask_worker.state.executing])
        )
        return {pid: keys for pid, keys in found.values() if keys}

    def starts(self):
        """A task's name for each time that it was given to a worker."""
        steps = self.client.run_on_scheduler(
            lambda dask_scheduler: [step[:3] for step in dask_scheduler.transition_log]
        )
        return [task for task, _, state in steps if state == "processing"]

    def logs(self):
        return "".join(path.read_text() for path in self._folder.glob("*.log"))

    def close(self):
        if hasattr(self, "client"):
            self.client.close()
        for process in self._processes:
            process.kill()
            process.communicate()

    def _spawn(self, program, *options):
        command = [sys.executable, "-c", _UNTIL_ORPHANED, program, *options, *self._common]
        settings = {
            "DASK_TEMPORARY_DIRECTORY": str(self._folder),
            "DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES": "[]",
            "DASK_DISTRIBUTED__WORKER__HTTP__ROUTES": "[]",
        }
        with (self._folder / f"{len(self._processes)}.log").open("w") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=os.environ | settings
            )
        self._processes.append(process)
        return process


@contextmanager
def dask_cluster(folder, workers):
    cluster = Dask(folder)
    try:
        cluster.connect()
        cluster.add_workers(workers)
        yield cluster
    finally:
        cluster.close()
