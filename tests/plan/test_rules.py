"""A carried rule refuses in MongoDB the rows that it refused in PostgreSQL, and no others."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest
from bson import CodecOptions, Decimal128
from pymongo.errors import WriteError

from qmigrate.plan.file import parse_plan
from qmigrate.plan.rules import Default
from qmigrate.plan.values import Bson
from qmigrate.plan.writer import plan_to_toml
from qmigrate.runtime.bootstrap import bootstrap
from qmigrate.translate.finding import Verdict
from qmigrate.translate.findings import open_findings
from support.catalogs import findings_by_name, plan_of
from support.commands import run

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
LATER = NOON + timedelta(microseconds=1)

# The SQL, and the values of (a, b) to insert in turn.
RULES = {
    "distinct nulls": (
        "CREATE TABLE t (id int PRIMARY KEY, a text, b numeric, UNIQUE (a, b))",
        [("x", None), ("x", None), (None, 1), (None, 1), ("x", 1), ("x", 1)],
    ),
    "nulls not distinct": (
        "CREATE TABLE t (id int PRIMARY KEY, a text, b int, UNIQUE NULLS NOT DISTINCT (a, b))",
        [("x", None), ("x", None), (None, 1)],
    ),
    "enum order": (
        """CREATE TYPE s AS ENUM ('created', 'retry', 'active', 'completed');
           CREATE TABLE t (id int PRIMARY KEY, a text, b s);
           CREATE UNIQUE INDEX ON t (a) WHERE b <= 'active'""",
        [("x", "created"), ("x", "retry"), ("x", "completed"), ("x", "completed"), ("x", None)],
    ),
    "coalesce": (
        """CREATE TABLE t (id int PRIMARY KEY, a text, b int);
           CREATE UNIQUE INDEX ON t (COALESCE(a, ''), COALESCE(b, 0))""",
        [(a, b) for a in (None, "", "x", "x") for b in (None, 0, 1)],
    ),
    "lower": (
        """CREATE TABLE t (id int PRIMARY KEY, a varchar(9), b int);
           CREATE UNIQUE INDEX ON t (lower(a))""",
        [("Ann", 1), ("ANN", 1), ("Änn", 1), (None, 1), (None, 1)],
    ),
    "citext key": (
        "CREATE EXTENSION citext; CREATE TABLE t (id int, a citext PRIMARY KEY, b int)",
        [("Ann", 1), ("ANN", 1), ("Bo", 1)],
    ),
    "citext pattern": (
        """CREATE EXTENSION citext; CREATE DOMAIN email AS citext CHECK (VALUE ~ '^[a-z]+@x$');
           CREATE TABLE t (id int PRIMARY KEY, a email, b int)""",
        [("ann@x", 1), ("ANN@X", 1), ("ann@x\n", 1), ("1@x", 1), (None, 1)],
    ),
    "microseconds": (
        "CREATE TABLE t (id int PRIMARY KEY, a int NOT NULL, b timestamptz, UNIQUE (b, a))",
        [(1, NOON), (1, LATER), (1, LATER), (1, NOON), (1, None), (1, None)],
    ),
    "one row only": (
        """CREATE TABLE t (id int PRIMARY KEY, a bool, b int);
           CREATE UNIQUE INDEX ON t ((1)) WHERE a""",
        [(True, 1), (False, 1), (False, 1), (True, 2)],
    ),
    "one partition only": (
        """CREATE TABLE t (id int, a text, b int) PARTITION BY LIST (a);
           CREATE TABLE t1 PARTITION OF t FOR VALUES IN ('x');
           CREATE TABLE t2 PARTITION OF t DEFAULT;
           CREATE UNIQUE INDEX ON t2 (b); ALTER TABLE t1 ADD CHECK (b > 0)""",
        [("x", 1), ("x", 1), ("y", 1), ("z", 1), (None, 1), ("x", 0), ("y", 0), ("x", None)],
    ),
    "some partitions": (
        """CREATE TABLE t (id int, a int, b int) PARTITION BY RANGE (a);
           CREATE TABLE t1 PARTITION OF t (b NOT NULL, UNIQUE (a, b)) FOR VALUES FROM (1) TO (2);
           CREATE TABLE t2 PARTITION OF t (UNIQUE (a, b)) FOR VALUES FROM (2) TO (3);
           CREATE TABLE t3 PARTITION OF t FOR VALUES FROM (3) TO (4)""",
        [(a, b) for a in (1, 2, 3) for b in (None, 1, 1)],
    ),
    "checks pass on null": (
        """CREATE TABLE t (id int PRIMARY KEY, a int CHECK (a <> 3), b int, CHECK (a < b));
           CREATE INDEX ON t (id) WHERE a = 1; CREATE INDEX ON t (id DESC);
           CREATE INDEX ON t (a, b); CREATE INDEX ON t (a, b); CREATE INDEX ON t (a) WHERE a < b""",
        [(1, 2), (2, 1), (None, 1), (1, None), (3, None)],
    ),
}


def refuses(write, *arguments):
    try:
        write(*arguments)
    except (psycopg.IntegrityError, WriteError):
        return True
    return False


@pytest.mark.parametrize("name", RULES)
def test_both_databases_refuse_the_same_rows(source, target, name):
    sql, rows = RULES[name]
    if "NULLS NOT DISTINCT" in sql and source.major < 15:
        pytest.skip("this PostgreSQL has no such rule")
    catalog, plan = plan_of(source, sql)
    assert open_findings(catalog, plan) == []
    bootstrap(target, parse_plan(plan_to_toml(plan)))
    fields = [plan.collections["t"].field_of(column) for column in ("id", "a", "b")]
    answers = []
    for row in ((number, *values) for number, values in enumerate(rows)):
        document = dict(zip(fields, row, strict=True))
        if document["b"] == LATER:
            document["_exact"] = {"b": 1}
        answers.append(refuses(source.execute, "INSERT INTO t VALUES (%s, %s, %s)", row))
        assert refuses(target.t.insert_one, document) == answers[-1], row
    assert set(answers) == {True, False}


def test_rules_without_a_counterpart_are_open_and_absent(source):
    catalog, plan = plan_of(
        source,
        """CREATE TABLE t (id int PRIMARY KEY, a int, b int, tags text[], more text[], p jsonb,
                           code text DEFAULT md5(random()::text));
           CREATE UNIQUE INDEX sum ON t ((a + b)); CREATE UNIQUE INDEX less ON t (a) WHERE a < b;
           CREATE UNIQUE INDEX list ON t (tags); CREATE INDEX lists ON t (tags, more);
           CREATE INDEX inside ON t USING gin (p);
           ALTER TABLE t ADD CONSTRAINT old CHECK (a > 0) NOT VALID,
                         ADD CONSTRAINT folded CHECK (code = lower(code))""",
    )
    assert {finding.name for finding in open_findings(catalog, plan)} == {
        "unique:t.sum", "unique:t.less", "unique:t.list", "check:t.old", "check:t.folded",
        "default:t.code",
    }  # fmt: skip
    assert plan.collections["t"].indexes == plan.collections["t"].checks == {}
    findings = findings_by_name(catalog, plan)
    assert findings["index:t.lists"].verdict == findings["index:t.inside"].verdict == "approximate"


def test_every_foreign_key_has_an_index_that_a_lookup_uses(source, target):
    _, plan = plan_of(
        source,
        """CREATE TABLE p (a int, b text, PRIMARY KEY (a, b), u uuid UNIQUE);
           CREATE TABLE c (id int PRIMARY KEY, a int, b text, FOREIGN KEY (a, b) REFERENCES p,
                           UNIQUE (a, b, id), u uuid REFERENCES p (u), n numeric UNIQUE)""",
    )
    bootstrap(target, plan)
    lookups = [{"a": 1, "b": "x"}, {"u": b"0123456789abcdef"}]
    for name, lookup in [("c", {"n": 1}), *((name, each) for name in "pc" for each in lookups)]:
        assert "IXSCAN" in str(target[name].find(lookup).explain()["queryPlanner"]["winningPlan"])


CONSTANTS = {
    "varchar(9)": "'it''s'", "text": "E'a\\\\b\\n'", "int": "-1", "smallint": "1.5",
    "bigint": "9007199254740993", "real": "0.1", "float8": "'-Infinity'", "numeric(6, 2)": "1.005",
    "numeric": "1.50", "char(3)": "'a'", "bytea": "'\\x00ff'", "date": "'2026-01-02'",
    "uuid": "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "timestamptz": "'2026-01-01 09:00+09'",
    "jsonb": """'{"a": [1, 0.5, null]}'""", "json": "'null'", "text[]": """'{a,"b c",NULL}'""",
    "int[]": "ARRAY[1, 2]", "uuid[]": "'{}'", "interval": "'1 year -2 days 00:15:00.5'",
    "bool": "false", "time": "'09:30'", "money": "'1.50'",
}  # fmt: skip


def test_a_constant_default_is_what_a_copied_row_holds(source, target, target_url):
    columns = [f"c{n} {kind} DEFAULT {sql}" for n, (kind, sql) in enumerate(CONSTANTS.items())]
    _, plan = plan_of(
        source, f"CREATE TABLE t ({', '.join(columns)}); INSERT INTO t DEFAULT VALUES"
    )
    run("copy", source.url, target_url)
    copied = target.get_collection("t", CodecOptions(tz_aware=True)).find_one({}, {"_id": 0})
    defaults = parse_plan(plan_to_toml(plan)).collections["t"].columns
    assert {name: str(column.default.value) for name, column in defaults.items()} == {
        name: str(Bson(value)) for name, value in copied.items()
    }
    assert Decimal128("1.01") in copied.values()


def test_generated_defaults_and_stamping_triggers(source):
    catalog, plan = plan_of(
        source,
        """CREATE EXTENSION "uuid-ossp";
           CREATE TABLE t (
               a timestamptz DEFAULT now() + interval '1 day 1 hour',
               b timestamp DEFAULT (now() AT TIME ZONE 'utc'), c date DEFAULT CURRENT_DATE + 7,
               d uuid DEFAULT uuid_generate_v4(), e text DEFAULT gen_random_uuid(),
               f timestamp DEFAULT (now() AT TIME ZONE 'Asia/Tokyo'),
               g jsonb DEFAULT '{"$date": 1}', h bigserial, i int DEFAULT nextval('t_h_seq') * 2,
               j bigint DEFAULT extract(epoch FROM now()));
           CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql
               AS $$ BEGIN NEW.b := now(); RETURN NEW; END $$;
           CREATE TRIGGER touch BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION touch();
           CREATE TRIGGER by_e BEFORE UPDATE OF e ON t FOR EACH ROW EXECUTE FUNCTION touch()""",
    )
    columns = plan.collections["t"].columns
    assert [column.default for column in columns.values()] == [
        Default(generate="now", plus_seconds=90_000),
        Default(generate="now"),
        Default(generate="today", plus_seconds=604_800),
        Default(generate="uuid"),
        Default(generate="uuid"),
        None,
        None,
        Default(counter="t_h_seq"),
        None,
        Default(generate="now"),
    ]
    assert columns["b"].on_update == "now"
    assert findings_by_name(catalog, plan)["trigger:t.touch"].verdict is Verdict.RUNTIME
    assert [finding.name for finding in open_findings(catalog, plan)] == [
        "default:t.f", "default:t.g", "default:t.i", "trigger:t.by_e",
    ]  # fmt: skip


def test_foreign_keys_keep_their_order_and_merge_across_partitions(source):
    catalog, plan = plan_of(
        source,
        """CREATE TABLE p (id int PRIMARY KEY);
           CREATE TABLE c (a int, b int) PARTITION BY LIST (a);
           CREATE TABLE c1 PARTITION OF c (CONSTRAINT z FOREIGN KEY (a) REFERENCES p) DEFAULT;
           CREATE TABLE c2 PARTITION OF c (CONSTRAINT z FOREIGN KEY (a) REFERENCES p)
               FOR VALUES IN (1);
           ALTER TABLE c ADD CONSTRAINT y FOREIGN KEY (b) REFERENCES p ON DELETE CASCADE""",
    )
    references = plan.collections["c"].references
    assert references["z"].rank < references["y"].rank
    assert open_findings(catalog, plan) == []
