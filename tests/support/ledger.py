"""An application that runs through a move, and writes down what it was promised and what it did."""

import itertools
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import psycopg
import pymysql

import qmigrate
from qmigrate.errors import QmigrateError
from support.commands import wait_until
from support.databases import connected

SCHEMA = """
    CREATE TABLE jobs (
        id bigserial PRIMARY KEY,
        ticket int NOT NULL UNIQUE,
        status text NOT NULL DEFAULT 'pending' CHECK (status IN ('pending', 'running', 'done',
            'failed')),
        worker text,
        created_at timestamptz NOT NULL DEFAULT now(),
        claimed_at timestamptz
    );
    CREATE INDEX jobs_pending ON jobs (created_at) WHERE status = 'pending'
"""
CLAIM = """
    UPDATE jobs SET status = 'running', claimed_at = now(), worker = 'sql' WHERE id IN (
        SELECT id FROM jobs WHERE status = 'pending' ORDER BY created_at LIMIT 5
            FOR UPDATE SKIP LOCKED
    ) RETURNING id, ticket
"""
MYSQL_SCHEMA = """
    CREATE TABLE jobs (
        id serial PRIMARY KEY,
        ticket int NOT NULL UNIQUE,
        status enum('pending', 'running', 'done', 'failed') NOT NULL DEFAULT 'pending',
        worker text,
        INDEX (status, id)
    )
"""


def reconnecting(url, work):
    """Call `work` with a connection, and with a new one each time that PostgreSQL has restarted."""
    while True:
        try:
            with connected(url) as connection:
                return work(connection)
        except psycopg.OperationalError as error:
            if error.sqlstate and not error.sqlstate.startswith("57P"):
                raise
            time.sleep(0.05)


def claim(source, worker):
    if source.engine == "postgres":
        return source.rows(CLAIM.replace("'sql'", "%s"), [worker])
    try:
        jobs = source.rows(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; BEGIN; SELECT id, ticket FROM jobs"
            " WHERE status = 'pending' ORDER BY id LIMIT 5 FOR UPDATE SKIP LOCKED"
        )
        for job, _ in jobs:
            source.execute("UPDATE jobs SET status = 'running' WHERE id = %s", [job])
        source.execute("COMMIT")
        return jobs
    finally:
        source.execute("ROLLBACK")


class Ledger:
    """Producers and workers on both sides, all the time. Each side works only while it may."""

    def __init__(self, source_url, target, pace=0.02):
        self.acknowledged = set()
        self.runs = {"sql": Counter(), "mongodb": Counter()}
        self._source_url, self._target, self._pace = source_url, target, pace
        self._tickets = itertools.count()
        self._no_more_jobs, self._stop = threading.Event(), threading.Event()
        self._threads, self._failures = [], []

    def __enter__(self):
        self._producers = [self._spawn(reconnecting, self._source_url, self._produce_in_sql)]
        for worker in ("first", "second"):
            self._spawn(reconnecting, self._source_url, partial(self._work_in_sql, worker, set()))
        return self

    def __exit__(self, *_):
        self._no_more_jobs.set()
        self._stop.set()
        for thread in self._threads:
            thread.join(60)
        assert not self._failures

    def start_on_mongodb(self):
        """Once the target has a plan. These wait until it is live."""
        queue = qmigrate.connect(self._target).queue("jobs")
        self._producers.append(self._spawn(self._produce_in_mongodb, queue))
        self._spawn(
            queue.work, lambda job: self._run("mongodb", job.document["ticket"]), stop=self._stop
        )

    def wait_for_work_in(self, side):
        before = self.runs[side].total()
        wait_until(lambda: self.runs[side].total() >= before + 5)

    def check(self):
        """Every acknowledged job ran exactly once, and no other ran twice."""
        self._no_more_jobs.set()
        for producer in self._producers:
            producer.join(60)
        wait_until(lambda: self.acknowledged <= (self.runs["sql"] + self.runs["mongodb"]).keys())
        counts = Counter((self.runs["sql"] + self.runs["mongodb"]).values())
        assert counts.keys() == {1}, f"{counts.total() - counts[1]} jobs ran more than once"

    def _run(self, side, ticket):
        self.runs[side][ticket] += 1
        time.sleep(0.003)

    def _produce_in_sql(self, connection):
        while not self._no_more_jobs.wait(self._pace):
            with suppress(*FENCED):
                ticket = next(self._tickets)
                connection.execute("INSERT INTO jobs (ticket) VALUES (%s)", [ticket])
                self.acknowledged.add(ticket)

    def _produce_in_mongodb(self, queue):
        while not self._no_more_jobs.wait(self._pace):
            with suppress(QmigrateError):
                queue.enqueue({"ticket": (ticket := next(self._tickets))})
                self.acknowledged.add(ticket)

    def _work_in_sql(self, worker, unrecorded, connection):
        jobs = []
        with suppress(*FENCED):  # those that it held when its last connection broke
            held = "SELECT id, ticket FROM jobs WHERE status = 'running' AND worker = %s"
            jobs = connection.rows(held, [worker])
        while True:
            for job, ticket in jobs:  # a claimed job must be allowed to finish
                if job not in unrecorded:
                    unrecorded.add(job)
                    self._run("sql", ticket)
                connection.execute("UPDATE jobs SET status = 'done' WHERE id = %s", [job])
                unrecorded.remove(job)
            if self._stop.wait(self._pace * 1.5):
                return
            jobs = []
            with suppress(*FENCED):
                jobs = claim(connection, worker)

    def _spawn(self, work, *arguments, **options):
        def guarded():
            try:
                work(*arguments, **options)
            except Exception as error:
                self._failures.append(error)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        self._threads.append(thread)
        return thread


FENCED = (
    psycopg.errors.ObjectNotInPrerequisiteState,
    psycopg.errors.UndefinedTable,
    pymysql.OperationalError,
    pymysql.ProgrammingError,
)
