"""The real queue libraries. Each has a driver that fills and drains its schema through its API."""

import json
import subprocess
import sys
from pathlib import Path

from qmigrate.sandbox.node import install_node

DRIVERS = {
    "procrastinate": ("procrastinate_driver.py", None),
    "pgqueuer": ("pgqueuer_driver.py", None),
    "pg-boss-10": ("pg_boss.cjs", "pg-boss@10.4.2"),
    "pg-boss-12": ("pg_boss.cjs", "pg-boss@12.40.0"),
    "graphile-worker": ("graphile_worker.cjs", "graphile-worker@0.18.0"),
}


def drive(library, action, url):
    """`fill`; `drain`, which gives the jobs' labels as they ran; or `duplicate`."""
    script, package = DRIVERS[library]
    node = install_node(package) if package else None
    finished = subprocess.run(
        [
            node.program if node else sys.executable,
            Path(__file__).parent / "drivers" / script,
            action,
            url,
        ],
        env=node.environment if node else None,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout.splitlines()[-1])
