"""16 `qmigrate work` processes and 100,000 jobs: undisturbed, then killed and paused."""

import argparse
import tempfile
from pathlib import Path

from qmigrate.runtime.client import open_database
from qmigrate.sandbox.mongo import Mongo
from support.worker_ledger import run_ledger


def main(arguments):
    parser = argparse.ArgumentParser(prog="workers", description=__doc__)
    parser.add_argument("--processes", type=int, default=16)
    parser.add_argument("--jobs", type=int, default=100_000)
    size = vars(parser.parse_args(arguments))

    marks = min(10, size["processes"] - 1)  # one must stay awake to take the frozen ones' jobs
    rounds = {"undisturbed": {}, "disturbed": {"marks": marks, "lease": 3, "chaos": 1.0}}
    with Mongo(cache_gb=1) as server:
        for name, trouble in rounds.items():
            url = server.url(name)
            with open_database(url) as db, tempfile.TemporaryDirectory() as folder:
                ledger = run_ledger(db, url, Path(folder), **size, **trouble)
            assert trouble or not ledger.reruns, f"{ledger.reruns} jobs ran twice"
            print(
                f"{name}: {size['jobs']:,} jobs completed once each in {ledger.seconds:.0f} s; "
                f"{ledger.kills} kills, {ledger.pauses} pauses past the lease, "
                f"{ledger.reruns:,} handlers run again, "
                f"{ledger.stale['refused']} stale completions refused, "
                f"{ledger.stale['accepted']} accepted"
            )
