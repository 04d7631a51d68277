"""One seeded move, there and back, with a fault at each stage and an application that never stops.

A struck command must end right, or with one clear error that a single rerun mends.
"""

import random
import tempfile
import threading
import time
import uuid
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg

from qmigrate.errors import Unsafe
from qmigrate.runtime.phase import read_phase
from qmigrate.transfer.compare import wait_for_follower
from support import ledger, worker_ledger
from support.commands import finish, run, start, wait_until
from support.databases import connected
from support.mishaps import FAULTS, NOTES, Victim
from support.moves import leftovers
from support.proxy import Proxy
from support.tripwire import armed, has_tripped

ACCOUNTS, BALANCE, USERS, RUNS = 4000, 100, 4, 200
# Money only moves, so any one snapshot holds the same sum in the same number of accounts.
SCHEMA = f"""{ledger.SCHEMA};
    CREATE TABLE accounts (id serial PRIMARY KEY, slot int NOT NULL UNIQUE, balance int, pad text);
    CREATE TABLE notes (id int PRIMARY KEY, mark bigint);
    CREATE TABLE trail (line text);
    CREATE TABLE users (id int PRIMARY KEY);
    CREATE TABLE runs (id serial PRIMARY KEY, user_id int REFERENCES users ON DELETE CASCADE);
    CREATE TABLE steps (id serial PRIMARY KEY, run_id int REFERENCES runs ON DELETE CASCADE);
    CREATE INDEX ON steps (run_id);
    INSERT INTO accounts (slot, balance, pad)
        SELECT n, {BALANCE}, repeat('x', 400) FROM generate_series(1, {ACCOUNTS}) AS n;
    INSERT INTO notes SELECT n, 0 FROM generate_series(1, {NOTES}) AS n;
    INSERT INTO users SELECT generate_series(1, {USERS});
    INSERT INTO runs (user_id) SELECT id FROM users, generate_series(1, {RUNS});
    INSERT INTO steps (run_id) SELECT id FROM runs, generate_series(1, 2)
"""
TRANSFER = """
    WITH noted AS (INSERT INTO trail VALUES ('paid'))
    UPDATE accounts SET balance = balance + CASE slot WHEN %(payer)s THEN -1 ELSE 1 END,
        id = CASE slot WHEN %(payer)s THEN nextval('accounts_id_seq') ELSE id END
    WHERE slot IN (%(payer)s, %(payee)s)
"""

_FENCE = "source.postgres.fence.PostgresFence"
# Where a stage can be struck: a function, and at most how many round trips after its entry.
PLACES = {
    "copy": [("transfer.copy.begin_copy", 8), ("transfer.tasks.write_batch", 12)] * 2
    + [("transfer.copy.finish_copy", 10)],
    "follow": [("transfer.follower.Follower._apply", 60)],
    "cutover": [
        ("transfer.cutover._Cutover.hand_over", 150),
        (f"{_FENCE}.gate", 25),
        (f"{_FENCE}.close", 30),
        (f"{_FENCE}._close", 40),
        (f"{_FENCE}.sequences", 20),
        ("transfer.cutover._Cutover._mark_live", 2),
        ("transfer.cutover._finish", 15),
    ],
    "cascade": [("runtime.deletes.delete_rows", 10)],
    "rollback": [
        ("transfer.rollback.shut_writers_out", 40),
        ("transfer.rollback._Return._write", 50),
        ("transfer.rollback._Return._decide", 8),
    ],
}
_MIDWAY = [("cli.progress.ShownProgress.advance", 0)]  # of a copy whose workers are processes
_ANYWHERE = ["primary killed", "primary killed", "target cut", "target stalled", "killed", "Ctrl-C"]
_ON_MOVERS = [
    *_ANYWHERE,
    *("PostgreSQL restarted", "source cut", "source stalled"),
    *("SIGTERM", "second mover", "frozen past its lease"),
]
CHOICES = {
    "copy": [*_ON_MOVERS, "worker killed", "TRUNCATE", "ALTER"],
    "follow": [*_ON_MOVERS, "TRUNCATE", "ALTER"],
    "cutover": _ON_MOVERS,
    "claims": ["primary killed", "primary killed", "worker killed and frozen"],
    "cascade": _ANYWHERE,
    "rollback": _ON_MOVERS,
}
RODE_OUT, MENDED = "ended right", "mended by a rerun"


def faults_for(seed):
    """Each stage's faults come in turn, so that a run of seeds meets them all."""
    faults = {}
    for stage, choices in CHOICES.items():
        lap, turn = divmod(seed, len(choices))
        faults[stage] = random.Random(f"{stage} {lap}").sample(choices, len(choices))[turn]
    if seed % 5 == 4:  # then the cutover makes its last pass behind the fence
        del faults["follow"]
    return faults


def tell(postgres, trio, seed, faults):
    """Counts by stage, fault and outcome. The story ends after the last stage that is named."""
    with ExitStack() as stack:
        story = Story(postgres, trio, seed, stack)
        last = max(map(list(CHOICES).index, faults))
        for stage in list(CHOICES)[: last + 1]:
            if stage in faults or stage in ("copy", "cutover"):
                getattr(story, stage)(faults.get(stage))
        if last >= list(CHOICES).index("cutover"):
            story.close_ledger()
    return story.counts


class Story:
    def __init__(self, postgres, trio, seed, stack):
        self.postgres, self.trio, self.chance = postgres, trio, random.Random(seed)
        self.counts, self._stack, self._users = Counter(), stack, USERS
        self._name = name = f"story_{uuid.uuid4().hex[:12]}"
        self.urls, self.target = (postgres.url(name), trio.url(name)), trio.database(name)
        with connected(postgres.url()) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        stack.callback(self._drop)
        with connected(self.urls[0]) as source:
            source.execute(SCHEMA)
        self.ledger = stack.enter_context(ledger.Ledger(self.urls[0], self.target, pace=0.07))
        stack.enter_context(self._paying(random.Random(seed)))

    def copy(self, fault):
        many = fault and FAULTS[fault].workers > 1
        options = ["--workers", 2, "--max-rate", 5000] if many else []
        self._survive("copy", fault, options, _MIDWAY if many else None)
        accounts = self.target.accounts
        totals = accounts.aggregate([{"$group": {"_id": 1, "sum": {"$sum": "$balance"}}}]).next()
        held = (accounts.count_documents({}), totals["sum"], self.target.notes.count_documents({}))
        assert held == (ACCOUNTS, ACCOUNTS * BALANCE, NOTES), f"no snapshot ever held {held}"
        if fault == "ALTER":
            run("copy", *self.urls)
        self.ledger.start_on_mongodb()

    def follow(self, fault):
        rivals = []

        def restart():
            rivals.append(self._start("copy", *self.urls, "--follow"))
            wait_until(lambda: self._is_level(rivals[-1]) or rivals[-1].poll() is not None)

        process = self._strike("follow", fault, ["copy", "--follow"], restart)
        if rivals or fault in ("Ctrl-C", "SIGTERM"):
            process.wait(60)
        wait_until(lambda: process.poll() is not None or self._is_level(process))
        ended = process.poll() is not None
        if ended:
            _check_ending(finish(process, code=None), fault)
            if not rivals:
                restart()
            assert rivals[-1].poll() is None, finish(rivals[-1], code=None).output
        self.counts["follow", fault, MENDED if ended else RODE_OUT] += 1
        run("compare", *self.urls)

    def cutover(self, fault):
        self._survive("cutover", fault, ["--lock-timeout", 3])
        assert read_phase(self.target) == "live" and not self._sql_takes_writes()
        for table in run("compare", *self.urls, "--json", code=None).json["collections"]:
            moving = table["name"] == "jobs"
            assert not table["missing"] and (moving or not table["extra"] + table["different"]), (
                table
            )
        with connected(self.urls[0]) as source:
            assert not source.rows("SELECT FROM pg_publication"), "the feed was left behind"
        self.ledger.wait_for_work_in("mongodb")

    def claims(self, fault):
        if fault == "primary killed":
            with self.trio.failing_over():
                time.sleep(self.chance.uniform(0.3, 0.6))
            self.ledger.wait_for_work_in("mongodb")
        else:
            name = f"{self._name}_workers"
            self._stack.callback(self.trio.client.drop_database, name)
            with tempfile.TemporaryDirectory() as folder:
                db, url = self.trio.database(name), self.trio.url(name)
                worker_ledger.run_ledger(
                    db, url, Path(folder), processes=2, jobs=60, marks=1, lease=1
                )
        self.counts["claims", fault, RODE_OUT] += 1

    def cascade(self, fault):
        self._survive("cascade", fault, ["users", self._users])
        self._users -= 1
        self._check_family(lambda name: self.target[name].count_documents({}))

    def rollback(self, fault):
        self._survive("rollback", fault, ["--write-back", "--lock-timeout", 3])
        self.ledger.wait_for_work_in("sql")
        with connected(self.urls[0]) as source:
            assert (read_phase(self.target), leftovers(source)) == ("copied", [])
            self._check_family(lambda name: source.value(f"SELECT count(*) FROM {name}"))
            assert source.value("SELECT sum(balance) FROM accounts") == ACCOUNTS * BALANCE

    def close_ledger(self):
        promised = set(self.ledger.acknowledged)
        if read_phase(self.target) == "live":
            stored = self.target.jobs.distinct("ticket")
        else:
            with connected(self.urls[0]) as source:
                stored = [ticket for (ticket,) in source.rows("SELECT ticket FROM jobs")]
        assert not (lost := promised.difference(stored)), f"{len(lost)} jobs were lost"
        self.ledger.check()

    def _survive(self, stage, fault, options, places=None):
        command = ["delete" if stage == "cascade" else stage, *options]

        def again(code=0):
            calm = command[:1] if stage == "copy" else command
            return run(*_with_urls(calm, *self.urls), code=code)

        if not fault:
            again()
            return
        process = self._strike(stage, fault, command, lambda: again(code=None), places)
        result = finish(process, code=None)
        _check_ending(result, fault)
        if stage in ("cutover", "rollback"):
            self._check_owner(result)
        if result.code and stage == "cascade":
            again(code=None)  # which finds nothing to delete if the first run got to its end
        elif result.code:
            again()
        if process.struck:
            self.counts[stage, fault, MENDED if result.code else RODE_OUT] += 1

    def _strike(self, stage, name, command, rival, places=None):
        fault, (source, target), proxy = FAULTS[name], self.urls, None
        if fault.through == "source":
            proxy = self._stack.enter_context(Proxy(f"{source}?connect_timeout=2"))
            source = proxy.url
        elif fault.through == "target":
            quick = "connectTimeoutMS=2000&heartbeatFrequencyMS=500&serverSelectionTimeoutMS=2000"
            proxy = self._stack.enter_context(
                Proxy(f"{self.trio.primary().url(self._name)}?{quick}")
            )
            target = proxy.url
        step, most = self.chance.choice(places or PLACES[stage])
        trips = self.chance.randint(0, most)
        print(f"{stage}: {name}, {trips} round trips into {step}")
        wire = armed(step, trips, constants=fault.constants, elsewhere=fault.elsewhere)
        process = self._start(*_with_urls(command, source, target), env=wire)
        process.struck = has_tripped(process)
        if process.struck:
            fault.strike(self, Victim(process, proxy, rival, stage == "follow"))
        else:
            assert process.wait() == 0, finish(process, code=None).output
        return process

    def _check_owner(self, result):
        """Never two. And none only after a kill, or where the command has said so."""
        sql, mongodb = self._sql_takes_writes(), read_phase(self.target) == "live"
        assert not (sql and mongodb), "both sides own the jobs"
        assert sql or mongodb or result.code < 0 or "qmigrate rollback" in result.stderr, (
            result.output
        )

    def _check_family(self, count):
        expected = [self._users, self._users * RUNS, self._users * RUNS * 2]
        assert [count(name) for name in ("users", "runs", "steps")] == expected

    def _sql_takes_writes(self):
        with connected(self.urls[0]) as source:
            try:
                source.execute("DELETE FROM trail WHERE false")
            except ledger.FENCED:
                return False
        return True

    def _is_level(self, process):
        record = self.target["_qmigrate"].find_one("migration")
        if (record["phase"], record.get("mover", {}).get("pid")) != ("following", process.pid):
            return False
        try:
            wait_for_follower(self.target)
        except Unsafe:  # it has ended meanwhile
            return False
        return True

    def _start(self, *arguments, **options):
        process = start(*arguments, **options)
        self._stack.callback(process.communicate)
        self._stack.callback(process.kill)
        return process

    @contextmanager
    def _paying(self, chance):
        stop = threading.Event()

        def pay(source):
            while not stop.wait(0.07):
                payer, payee = chance.sample(range(1, ACCOUNTS + 1), 2)
                with suppress(*ledger.FENCED, psycopg.errors.DeadlockDetected):
                    source.execute(TRANSFER, {"payer": payer, "payee": payee})

        thread = threading.Thread(target=ledger.reconnecting, args=[self.urls[0], pay], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(60)

    def _drop(self):
        self.trio.client.drop_database(self._name)
        with connected(self.postgres.url()) as admin:
            slots = "FROM pg_replication_slots WHERE database = %s AND active"
            wait_until(lambda: not admin.rows(f"SELECT {slots}", [self._name]))
            admin.execute(f"DROP DATABASE {self._name} WITH (FORCE)")


def _with_urls(command, source, target):
    name, *options = command
    return [name, target, *options] if name == "delete" else [name, source, target, *options]


def _check_ending(result, fault):
    """`finish` has seen to it that there is no traceback."""
    assert "This is a bug" not in result.stderr, result.output
    assert fault != "second mover" or not result.code, f"it was disturbed: {result.output}"
    if result.code < 0:
        assert fault == "killed", result.output
    elif result.code not in (0, 130):
        assert result.code in (1, 3, 4) and "Error: " in result.stderr, result.output
    if result.code:
        print(f"  exit {result.code}: {result.stderr.rpartition('Error: ')[2][-300:].strip()}")
