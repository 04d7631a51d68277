"""`qmigrate plan` on many tables, as a whole command. Arguments: the numbers of tables."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from qmigrate.plan.file import load_plan
from qmigrate.sandbox.postgres import Postgres
from support.databases import postgres_database

TABLE = """
CREATE TABLE t{n} (
    id bigserial PRIMARY KEY,
    parent_id bigint REFERENCES t{parent} ON DELETE CASCADE,
    name varchar(80) NOT NULL UNIQUE,
    status text NOT NULL DEFAULT 'new' CHECK (status IN ('new', 'busy', 'done {n}')),
    amount numeric(12, 2) CHECK (amount >= {n}),
    payload jsonb NOT NULL DEFAULT '{{}}',
    created_at timestamptz NOT NULL DEFAULT now(),
    deleted_at timestamptz
);
CREATE INDEX ON t{n} (created_at) WHERE deleted_at IS NULL AND amount > {n};
INSERT INTO t{n} (name) SELECT 'row ' || g FROM generate_series(1, 20) AS g;
"""


def main(arguments):
    with Postgres(fsync="off", max_locks_per_transaction="1024") as server:
        for count in map(int, arguments or ["5", "500"]):
            with postgres_database(server.url()) as source, tempfile.TemporaryDirectory() as folder:
                for n in range(count):
                    source.execute(TABLE.format(n=n, parent=n // 4))
                source.execute("ANALYZE")
                path = Path(folder, "qmigrate.toml")
                command = [sys.executable, "-m", "qmigrate", "plan", source.url, "--out", path]
                # An installed package has its bytecode.
                cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
                whole = _best(
                    subprocess.run,
                    command,
                    check=True,
                    capture_output=True,
                    env=os.environ | cached,
                )
                size, loading = path.stat().st_size / 1e3, _best(load_plan, path)
                print(
                    f"{count:>6,} tables: plan {whole:.2f} s; "
                    f"loading its {size:,.0f} kB {loading:.3f} s"
                )


def _best(call, *arguments, **options):
    times = []
    for _ in range(4):
        started = time.perf_counter()
        call(*arguments, **options)
        times.append(time.perf_counter() - started)
    return min(times)
