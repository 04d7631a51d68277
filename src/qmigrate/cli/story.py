"""The demo: the real commands on the guardian-bots example, then its application on MongoDB."""

import io
import json
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from datetime import UTC, datetime, timedelta

import psycopg

import qmigrate
from qmigrate.cli.output import say
from qmigrate.errors import CheckFailed
from qmigrate.plan.shipped import migrations_directory
from qmigrate.runtime.client import Database, open_database
from qmigrate.runtime.phase import Phase, read_phase
from qmigrate.runtime.store import Store

EXAMPLE = migrations_directory() / "guardian-bots"


class Story:
    """Told in the current folder. `steps` gathers each command's JSON when `quiet`."""

    def __init__(
        self, source: str, target: str, command: Callable[[list[str]], object], quiet: bool
    ) -> None:
        self.steps: list[dict[str, object]] = []
        self._urls = {"SOURCE": source, "TARGET": target}
        self._command, self._quiet = command, quiet

    def tell(self, runs: int, live: bool) -> None:
        self._say(f"Loading guardian-bots into PostgreSQL, with {runs:,} runs.")
        with psycopg.connect(self._urls["SOURCE"], autocommit=True) as connection:
            connection.execute("SELECT set_config('demo.runs', %s, false)", [str(runs)])
            for script in ("schema.sql", "rows.sql"):
                connection.execute((EXAMPLE / script).read_bytes())
        shutil.copy(EXAMPLE / "claim.sql", ".")
        self._run(
            "plan SOURCE --naming camel --claim-sql claim.sql"
            " --owner runs.owner_id=bots.user_id --ttl magic_links.expires_at"
        )
        with open_database(self._urls["TARGET"]) as db:
            if live:
                self._move_while_running(db)
            else:
                self._run("copy SOURCE TARGET")
                self._run("compare SOURCE TARGET")
                self._run("verify TARGET")
                self._run("cutover SOURCE TARGET")
            self._use(qmigrate.connect(db))

    def _move_while_running(self, db: Database) -> None:
        self._say("\nThe application keeps adding and running jobs in PostgreSQL.")
        self._say("\n$ qmigrate copy SOURCE TARGET --follow &", "bold")
        with _application(self._urls["SOURCE"]) as finished:
            follow = [sys.executable, "-m", "qmigrate", "copy", *self._urls.values(), "--follow"]
            with subprocess.Popen(
                follow, stdout=subprocess.DEVNULL if self._quiet else None
            ) as follower:
                try:
                    while read_phase(db) is not Phase.FOLLOWING:
                        _expect(follower.poll() is None, "the follower stopped")
                        time.sleep(0.05)
                    self._run("compare SOURCE TARGET")
                    self._run("cutover SOURCE TARGET")
                except BaseException:
                    follower.kill()
                    raise
        done = db.runs.count_documents({"_id": {"$in": finished}, "status": "done"})
        _expect(done == len(finished), "a run that finished in PostgreSQL is not done in MongoDB")
        self._say(f"\nPostgreSQL finished {done:,} runs during the move. None will run again.")

    def _use(self, store: Store) -> None:
        self._say("\nThe application, now on MongoDB:", "bold")
        waiting, stop = store.db.runs.count_documents({"status": "queued"}), threading.Event()
        ran = []

        def handle(job: "qmigrate.Job") -> None:
            ran.append(job.id)
            if len(ran) >= waiting:
                stop.set()

        if waiting:
            store.queue("runs").work(handle, stop=stop)
        _expect(len(set(ran)) == len(ran) == waiting, "a run was lost or repeated")
        self._say(f"  A worker ran the {waiting:,} queued runs, each once.")

        deleted = ", ".join(f"{count:,} {name}" for name, count in store.delete("users", 1).items())
        _expect(not store.db.runs.find_one({"ownerId": 1}), "a run outlived its owner")
        self._say(f"  Deleting user 1 removed {deleted}.")

        def click(link: dict[str, object]) -> bool:
            return (
                store.consume("magic_links", {"token": link["token"]}, mark="consumedAt")
                is not None
            )

        fresh = store.insert("magic_links", {"userId": 2, "token": "fresh"})
        _expect([click(fresh), click(fresh)] == [True, False], "a link did not work exactly once")
        self._say("  A link clicked twice signed in once.")
        past = datetime.now(UTC) - timedelta(minutes=1)
        stale = store.insert("magic_links", {"userId": 2, "token": "stale", "expiresAt": past})
        _expect(not click(stale), "an expired link signed in")
        self._say("  An expired link was refused.")

    def _run(self, line: str) -> None:
        arguments = [self._urls.get(word, word) for word in shlex.split(line)]
        self._say(f"\n$ qmigrate {line}", "bold")
        if not self._quiet:
            self._command(arguments)
            return
        with redirect_stdout(io.StringIO()) as printed:
            self._command([*arguments, "--json"])
        self.steps.append({"command": line, "result": json.loads(printed.getvalue())})

    def _say(self, message: str, style: str = "") -> None:
        if not self._quiet:
            say(message, style)


@contextmanager
def _application(url: str) -> Iterator[list[int]]:
    """Adds and runs jobs until the fence stops it. Gives the ids of those that it finished."""
    finished: list[int] = []
    stop, claim = threading.Event(), (EXAMPLE / "claim.sql").read_bytes()

    def work() -> None:
        with psycopg.connect(url, autocommit=True, cursor_factory=psycopg.RawCursor) as connection:
            while not stop.wait(0.005):
                with suppress(
                    psycopg.errors.ObjectNotInPrerequisiteState, psycopg.errors.UndefinedTable
                ):
                    connection.execute("INSERT INTO runs (bot_id) VALUES (1)")
                    for run, *_ in connection.execute(claim, ["old-worker"]).fetchall():
                        connection.execute("UPDATE runs SET status = 'done' WHERE id = $1", [run])
                        finished.append(run)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield finished
    finally:
        stop.set()
        thread.join()


def _expect(holds: bool, failure: str) -> None:
    if not holds:
        raise CheckFailed(f"The demo went wrong: {failure}.")
