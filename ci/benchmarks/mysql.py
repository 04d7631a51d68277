"""`qmigrate copy` from MySQL beside the plain script on the same driver, at two sizes."""

import argparse
import sys
from pathlib import Path

from pymongo import MongoClient

from benchmarks._timing import Servers, show
from qmigrate.sandbox.mongo import Mongo
from qmigrate.sandbox.mysql import MySql
from support.commands import QMIGRATE
from support.databases import mysql_database, numbers

PLAIN = [sys.executable, "-P", Path(__file__).with_name("_plain_mysql_copy.py")]
RUNS = """
    CREATE TABLE runs (
        id bigint unsigned AUTO_INCREMENT PRIMARY KEY, bot_id bigint NOT NULL,
        owner_id binary(16) NOT NULL,
        status enum('queued', 'running', 'done', 'failed') NOT NULL,
        priority int NOT NULL, attempts smallint NOT NULL, payload json NOT NULL,
        cost decimal(12, 4), worker varchar(100), error text,
        queued_at timestamp(6) NOT NULL, started_at datetime(6), finished_at datetime(6))
"""
FILL = """
    INSERT INTO runs SELECT n, n % 9973, UNHEX(MD5(n % 997)),
        CASE n % 20 WHEN 7 THEN 'queued' WHEN 8 THEN 'failed' ELSE 'done' END, n % 5, n % 3,
        JSON_OBJECT('kind', 'probe', 'url', CONCAT('https://example.test/x/', n), 'n', n,
            'limits', JSON_OBJECT('seconds', 30, 'again', true, 'share', 0.75),
            'labels', JSON_ARRAY('p', CONCAT('q', n % 9))),
        n % 99991 / 100, IF(n % 20 = 7, NULL, CONCAT('worker-', n % 16)),
        IF(n % 20 = 8, CONCAT('no answer in time: ', MD5(n)), NULL), at,
        IF(n % 20 = 7, NULL, at + INTERVAL 1 SECOND), IF(n % 20 = 7, NULL, at + INTERVAL 4 SECOND)
    FROM (SELECT n + {first} AS n,
                 TIMESTAMP '2026-03-01 00:00:00' + INTERVAL (n + {first}) * 900377 MICROSECOND AS at
          FROM {numbers}) AS run
"""
_AT_ONCE = 50_000


def main(arguments):
    parser = argparse.ArgumentParser("ci/bench mysql", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the larger table")
    parser.add_argument("--repeat", type=int, default=3, help="the median is reported")
    options = parser.parse_args(arguments)
    with (
        MySql(
            innodb_buffer_pool_size="2G", innodb_redo_log_capacity="2G", disable_log_bin="1"
        ) as mysql,
        Mongo(cache_gb=4) as mongo,
        MongoClient(mongo.url()) as client,
        mysql_database(mysql.url()) as source,
    ):
        servers = Servers(mysql, mongo, client)
        source.execute(RUNS)
        for rows in (options.rows // 10, options.rows):
            grow(source, rows)
            print(f"{rows:,} rows")
            routes = {"plain script": PLAIN, "qmigrate copy": [*QMIGRATE, "copy"]}
            timings = {name: [] for name in routes}
            for _ in range(options.repeat):
                for name, command in routes.items():
                    timings[name].append(servers.time(*command, source.url, servers.fresh_target()))
                    assert client.bench.runs.estimated_document_count() == rows, name
            plain, ours = (show_median(name, rows, runs) for name, runs in timings.items())
            print(f"  {plain / ours:.2f}x")


def grow(source, rows):
    for first in range(source.value("SELECT count(*) FROM runs"), rows, _AT_ONCE):
        source.execute(FILL.format(first=first, numbers=numbers(min(_AT_ONCE, rows - first))))
    source.execute("ANALYZE TABLE runs")


def show_median(name, rows, timings):
    timing = sorted(timings, key=lambda each: each.seconds)[(len(timings) - 1) // 2]
    show(name, rows, timing)
    return timing.seconds
