"""An application that runs through a move, and writes down what it was promised and what it did."""

import itertools
import threading
import time
from collections import Counter
from contextlib import suppress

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


def claim(source):
    if source.engine == "postgres":
        return source.rows(CLAIM)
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

    def __init__(self, source_url, target):
        self.acknowledged = set()
        self.runs = {"sql": Counter(), "mongodb": Counter()}
        self._source_url, self._target = source_url, target
        self._tickets = itertools.count()
        self._no_more_jobs, self._stop = threading.Event(), threading.Event()
        self._threads, self._failures = [], []

    def __enter__(self):
        self._producers = [self._spawn(self._produce_in_sql)]
        for _ in range(2):
            self._spawn(self._work_in_sql)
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
        assert set((self.runs["sql"] + self.runs["mongodb"]).values()) == {1}

    def _run(self, side, ticket):
        self.runs[side][ticket] += 1
        time.sleep(0.003)

    def _produce_in_sql(self):
        with connected(self._source_url) as connection:
            while not self._no_more_jobs.wait(0.02):
                with suppress(*FENCED):
                    connection.execute(
                        "INSERT INTO jobs (ticket) VALUES (%s)", [ticket := next(self._tickets)]
                    )
                    self.acknowledged.add(ticket)

    def _produce_in_mongodb(self, queue):
        while not self._no_more_jobs.wait(0.02):
            with suppress(QmigrateError):
                queue.enqueue({"ticket": (ticket := next(self._tickets))})
                self.acknowledged.add(ticket)

    def _work_in_sql(self):
        with connected(self._source_url) as connection:
            while not self._stop.wait(0.03):
                jobs = []
                with suppress(*FENCED):
                    jobs = claim(connection)
                for job, ticket in jobs:  # a claimed job must be allowed to finish
                    self._run("sql", ticket)
                    connection.execute("UPDATE jobs SET status = 'done' WHERE id = %s", [job])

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
