"""How far a follower lags, and how long a cutover pauses writers, as the writers see it."""

import argparse
import statistics
import threading
import time
from contextlib import contextmanager, suppress

import psycopg

import qmigrate
from benchmarks._timing import servers
from support.commands import finish, start
from support.databases import postgres_database
from support.ledger import FENCED, SCHEMA
from support.moves import following

ROWS = """
    ALTER TABLE jobs ADD payload jsonb;
    INSERT INTO jobs (ticket, status, worker, claimed_at, payload)
    SELECT -n, 'done', 'worker', now(), jsonb_build_object('url', 'https://example.test/' || n,
        'n', n)
    FROM generate_series(1, {rows}) AS n
"""


def main(arguments):
    parser = argparse.ArgumentParser("ci/bench live", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument(
        "--changes", type=int, nargs="*", default=[5_000, 20_000], help="rows a second"
    )
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args(arguments)
    with servers() as running:
        for rate in options.changes:
            lag(running, rate, options.seconds)
        for rows in options.rows:
            pauses = [pause(running, rows) for _ in range(options.repeat)]
            seen = ", ".join(f"{each:.2f}" for each, _ in pauses)
            printed = ", ".join(f"{each:.2f}" for _, each in pauses)
            print(
                f"{rows:,} rows, 500 writes/s: writers paused {seen} s (cutover printed {printed})"
            )


@contextmanager
def followed(running, rows):
    url, target = running.fresh_target(), running.client.bench
    with postgres_database(running.postgres.url()) as source:
        source.execute(f"{SCHEMA}; {ROWS.format(rows=rows)}")
        source.execute("VACUUM ANALYZE")
        with following(source.url, target, url):
            yield source, target, url


@contextmanager
def paced(step, per_second):
    """Call step(n) at this rate, in a thread."""
    stop = threading.Event()

    def run():
        started, n = time.monotonic(), 0
        while not stop.wait(started + n / per_second - time.monotonic()):
            step(n := n + 1)

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def lag(running, rate, seconds, rows=100_000):
    """From a probe row's commit until its document can be read, under transactions of 10 rows."""
    with (
        followed(running, rows) as (source, target, url),
        psycopg.connect(source.url, autocommit=True) as writer,
    ):
        writer.execute("SET synchronous_commit = off")
        changed, lags = [0], []

        def change(n):
            first = n * 7919 * 10 % rows
            update = "UPDATE jobs SET claimed_at = now() WHERE id > %s AND id <= %s"
            changed[0] += writer.execute(update, [first, first + 10]).rowcount

        with paced(change, rate / 10):
            started = time.monotonic()
            while time.monotonic() < started + seconds:
                job = source.value(
                    "INSERT INTO jobs (ticket) VALUES (%s) RETURNING id", [len(lags)]
                )
                committed = time.monotonic()
                while not target.jobs.find_one(job):
                    time.sleep(0.01)
                lags.append(time.monotonic() - committed)
            achieved = changed[0] / (time.monotonic() - started)
        for command in ("compare", "rollback"):
            finish(start(command, source.url, url))
    print(
        f"{achieved:,.0f} changed rows/s: lag median {statistics.median(lags):.2f} s, worst "
        f"{max(lags):.2f} s"
    )


def pause(running, rows):
    """From the last insert that PostgreSQL acknowledged to the first that MongoDB did."""
    with followed(running, rows) as (source, target, url):
        store, in_sql, in_mongodb = qmigrate.connect(target), {}, {}

        def write(ticket):
            if not in_mongodb:
                with suppress(*FENCED):
                    source.execute("INSERT INTO jobs (ticket) VALUES (%s)", [ticket])
                    in_sql[ticket] = time.monotonic()
                    return
            with suppress(qmigrate.WrongPhase):
                store.insert("jobs", {"ticket": ticket})
                in_mongodb[ticket] = time.monotonic()

        with paced(write, 500):
            printed = finish(start("cutover", source.url, url, "--json")).json["pause_seconds"]
        assert target.jobs.count_documents({}) == rows + len(in_sql) + len(in_mongodb)
    return min(in_mongodb.values()) - max(in_sql.values()), printed
