"""The whole `qmigrate copy` command beside the other routes, in one run."""

import argparse
import shlex
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from benchmarks._chart import bar_chart
from benchmarks._shapes import SHAPES, SMALL_TABLE
from benchmarks._timing import servers, show
from qmigrate.plan.shipped import migrations_directory
from qmigrate.sandbox.packages import install
from support.commands import QMIGRATE
from support.databases import postgres_database
from support.proxy import Proxy

PLAIN = [sys.executable, "-P", Path(__file__).with_name("_plain_copy.py")]
OURS = "qmigrate copy"
PARTS = ("routes", "again", "shapes", "small", "scale", "distant")

_MILLISECONDS = "json_build_object('$numberLong', floor(extract(epoch FROM {0}) * 1000)::text)"
_EXTENDED_JSON = {
    "int8": "json_build_object('$numberLong', {0}::text)",
    "numeric": "json_build_object('$numberDecimal', {0}::text)",
    "uuid": "json_build_object('$uuid', {0})",
    "timestamptz": f"json_build_object('$date', {_MILLISECONDS})",
}


def main(arguments):
    parser = argparse.ArgumentParser("ci/bench copy", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--sql", type=Path, help="makes one table keyed by id, instead of the runs table"
    )
    parser.add_argument("--shape", nargs="+", choices=list(SHAPES), default=list(SHAPES)[1:])
    parser.add_argument("--size", type=float, default=1, help="multiplies the usual number of rows")
    parser.add_argument("--repeat", type=int, default=3, help="the median is reported")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the routes in")
    options = parser.parse_args(arguments)
    with servers() as running:
        bench = Bench(running, options)
        for part in options.only:
            getattr(bench, part)()


class Bench:
    def __init__(self, running, options):
        self.servers, self.options = running, options

    def routes(self):
        tools = install("mongo-tools")
        with self.loaded("runs") as source, tempfile.TemporaryDirectory() as dump:
            table, rows = self.table_of(source)
            target = self.servers.fresh_target()
            self.servers.time(*QMIGRATE, "copy", source.url, target)
            self.servers.time(tools / "mongodump", target, "-c", table, "--out", dump)
            export = shlex.join(
                [
                    str(self.servers.postgres.bin / "psql"),
                    source.url,
                    "-Atq",
                    "-v",
                    "FETCH_COUNT=5000",
                    "-c",
                    extended_json(source, table),
                ]
            )
            load = shlex.join(
                [str(tools / "mongoimport"), target, "-c", table, "--numInsertionWorkers=2"]
            )
            routes = {
                "plain script": [*PLAIN, source.url, target],
                "psql | mongoimport": ["sh", "-c", f"{export} | {load}"],
                "mongorestore": [tools / "mongorestore", target, f"{dump}/bench/{table}.bson"],
                OURS: [*QMIGRATE, "copy", source.url, target],
            }
            rates = self.race(routes, rows, table)
        best = max(rates["plain script"], rates["psql | mongoimport"])
        print(
            f"  {rates[OURS] / best:.2f}x the faster SQL route, "
            f"{rates[OURS] / rates['mongorestore']:.2f}x mongorestore"
        )
        if self.options.chart:
            self.options.chart.write_text(
                bar_chart(f"Rows a second, copying {rows:,} runs", rates, OURS)
            )

    def again(self):
        with self.loaded("runs") as source:
            (table, rows), target = self.table_of(source), self.servers.fresh_target()
            copy, db = [*QMIGRATE, "copy", source.url, target], self.servers.client.bench
            show("first copy", rows, self.servers.time(*copy))
            show("compare", rows, self.servers.time(*QMIGRATE, "compare", source.url, target))
            show("copy, no changes", rows, self.servers.time(*copy))
            # What a copy that was killed at 90% leaves behind.
            db[table].delete_many({"_id": {"$gt": rows * 0.9}})
            db["_qmigrate"].update_one(
                {"_id": "migration"}, {"$set": {"phase": "copying"}, "$unset": {"digests": 1}}
            )
            show("resume at 90%", rows, self.servers.time(*copy))
            show(
                "compare --deep",
                rows,
                self.servers.time(*QMIGRATE, "compare", source.url, target, "--deep"),
            )

    def shapes(self):
        for shape in self.options.shape:
            with self.loaded(shape) as source:
                print(shape)
                self.against_plain(source, *self.table_of(source))

    def small(self):
        with postgres_database(self.servers.postgres.url()) as source:
            for number in range(500):
                source.execute(SMALL_TABLE.format(number))
            print("500 tables of 20 rows, each with a unique index")
            self.against_plain(source, None, 10_000, "name")
        with postgres_database(self.servers.postgres.url()) as source:
            source.execute("SET demo.runs = 100")
            for script in ("schema.sql", "rows.sql"):
                source.execute((migrations_directory() / "guardian-bots" / script).read_bytes())
            print("the demo at 100 runs")
            self.race(
                {OURS: [*QMIGRATE, "copy", source.url, self.servers.fresh_target()]}, 100, "runs"
            )

    def scale(self):
        for size in (1, 10):
            with self.loaded("runs", size) as source:
                (_, rows), target = self.table_of(source), self.servers.fresh_target()
                for command in ("copy", "compare"):
                    show(
                        f"{command} {rows:,}",
                        rows,
                        self.servers.time(*QMIGRATE, command, source.url, target),
                    )

    def distant(self):
        with self.loaded("runs") as source:
            (table, rows), target = self.table_of(source), self.servers.fresh_target()
            with Proxy(source.url, 0.02) as far_source, Proxy(target, 0.02) as far_target:
                routes = {
                    "direct": [source.url, target],
                    "20 ms to each": [far_source.url, far_target.url],
                }
                near, far = self.race(
                    {name: [*QMIGRATE, "copy", *urls] for name, urls in routes.items()}, rows, table
                ).values()
            print(f"  {far / near:.2f} of its speed")

    def against_plain(self, source, table, rows, *unique):
        urls = [source.url, self.servers.fresh_target()]
        rates = self.race(
            {"plain script": [*PLAIN, *urls, *unique], OURS: [*QMIGRATE, "copy", *urls]},
            rows,
            table,
        )
        print(f"  {rates[OURS] / rates['plain script']:.2f}x")

    def race(self, routes, rows, table):
        timings = {name: [] for name in routes}
        for _ in range(self.options.repeat):
            for name, command in routes.items():
                self.servers.fresh_target()
                timings[name].append(self.servers.time(*command))
                db = self.servers.client.bench
                tables = (
                    [table]
                    if table
                    else db.list_collection_names(filter={"name": {"$regex": "^t"}})
                )
                assert sum(db[each].estimated_document_count() for each in tables) == rows, name
        rates = {}
        for name, runs in timings.items():
            median = statistics.median_low(each.seconds for each in runs)
            show(name, rows, next(each for each in runs if each.seconds == median))
            rates[name] = rows / median
        return rates

    @contextmanager
    def loaded(self, shape, size=1):
        rows, script = SHAPES[shape]
        if shape == "runs" and self.options.sql and size == 1:
            script = self.options.sql.read_text()
        with postgres_database(self.servers.postgres.url()) as source:
            source.execute(script.replace("{rows}", str(int(rows * size * self.options.size))))
            for upkeep in ("VACUUM ANALYZE", "CHECKPOINT"):
                source.execute(upkeep)
            yield source

    @staticmethod
    def table_of(source):
        table = source.value("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        return table, source.value(f"SELECT count(*) FROM {table}")


def extended_json(source, table):
    columns = source.rows(
        "SELECT column_name, udt_name FROM information_schema.columns WHERE table_name = %s "
        "ORDER BY ordinal_position",
        [table],
    )
    pairs = [
        f"'{'_id' if name == 'id' else name}', "
        + (
            f"CASE WHEN {name} IS NOT NULL THEN {_EXTENDED_JSON[kind].format(name)} END"
            if kind in _EXTENDED_JSON
            else name
        )
        for name, kind in columns
    ]
    return f"SELECT json_build_object({', '.join(pairs)}) FROM {table}"
