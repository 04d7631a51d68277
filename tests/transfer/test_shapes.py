"""Tables and databases of every shape."""

import uuid
from urllib.parse import urlsplit

import pytest
from pymongo.errors import DuplicateKeyError

from qmigrate.sandbox.postgres import Postgres
from support.commands import run


def documents(collection, **hidden):
    return list(collection.find({}, hidden or None).sort("_id"))


def as_new_role(source, grants):
    role = f"reader_{uuid.uuid4().hex[:8]}"
    source.execute(f"CREATE ROLE {role} LOGIN PASSWORD 'x'; {grants.format(role=role)}")
    parts = urlsplit(source.url)
    return parts._replace(netloc=f"{role}:x@{parts.netloc.rpartition('@')[2]}").geturl()


def test_keys_partitions_and_inheritance(source, target, target_url):
    source.execute("""
        CREATE TABLE pairs (b int, a text, PRIMARY KEY (a, b));
        INSERT INTO pairs VALUES (1, 'x');
        CREATE TABLE ticks (at timestamptz PRIMARY KEY);
        INSERT INTO ticks VALUES ('1970-01-01 00:00:00.0001Z'), ('1970-01-01 00:00:00.0009Z'),
            ('infinity');
        CREATE TABLE paths (steps int[] PRIMARY KEY);
        INSERT INTO paths VALUES ('{1,2}'), ('{2,3}');
        CREATE TABLE log (line text);
        INSERT INTO log VALUES ('same'), ('same'), (NULL);
        CREATE TABLE nothing (id int PRIMARY KEY);
        CREATE TABLE no_columns ();
        INSERT INTO no_columns DEFAULT VALUES;

        CREATE TABLE events (id int, year int) PARTITION BY LIST (year);
        CREATE TABLE events_a PARTITION OF events (PRIMARY KEY (id)) FOR VALUES IN (1);
        CREATE TABLE events_b (year int, id int PRIMARY KEY);
        ALTER TABLE events ATTACH PARTITION events_b FOR VALUES IN (2);
        INSERT INTO events VALUES (7, 1), (7, 2);

        CREATE TABLE animals (id int PRIMARY KEY);
        CREATE TABLE cats (lives int, PRIMARY KEY (id)) INHERITS (animals);
        INSERT INTO animals VALUES (1); INSERT INTO cats VALUES (1, 9);
    """)
    for _ in range(2):
        run("copy", source.url, target_url)

    assert documents(target.pairs) == [{"_id": {"a": "x", "b": 1}, "b": 1, "a": "x"}]
    assert list(target.pairs.find_one()["_id"]) == ["a", "b"]
    assert target.ticks.distinct("_id") == [100, 900, 2**63 - 1]
    assert [each["_id"] for each in documents(target.paths)] == [
        {"steps": [1, 2]},
        {"steps": [2, 3]},
    ]
    assert documents(target.log, _id=0) == [{"line": "same"}, {"line": "same"}, {"line": None}]
    assert "nothing" in target.list_collection_names()
    assert target.no_columns.count_documents({}) == 1
    assert documents(target.events) == [
        {"_id": {"id": 7, "_partition": "events_a"}, "id": 7, "year": 1},
        {"_id": {"id": 7, "_partition": "events_b"}, "id": 7, "year": 2},
    ]
    assert documents(target.animals) == [{"_id": 1}]
    assert documents(target.cats) == [{"_id": 1, "lives": 9}]
    run("compare", source.url, target_url, "--deep")


def test_names_stay_text(source, target, target_url):
    source.execute("""
        CREATE SCHEMA "Ünï";
        CREATE TABLE "Ünï"."[red]a""; --%s" (
            "k'%(x)s" int PRIMARY KEY, "日本" text, t text, "a.b" int, "$c" int, _id int
        );
        INSERT INTO "Ünï"."[red]a""; --%s" VALUES (1, '語', '$x', 2, 3, 4)
    """)
    result = run("copy", source.url, target_url)

    name = 'Ünï_[red]a"; --%s'
    assert name in result.stdout
    (document,) = documents(target[name])
    assert list(document.values()) == [1, "語", "$x", 2, 3, 4]
    assert not any("." in field or field.startswith("$") for field in document)
    run("compare", source.url, target_url, "--deep")


def test_two_tables_never_share_a_collection(source, target, target_url):
    source.execute("CREATE SCHEMA a; CREATE TABLE a.b (x int); CREATE TABLE a_b (x int)")
    assert "a_b" in run("copy", source.url, target_url, code=2).stderr
    assert "a_b" not in target.list_collection_names()


def test_two_rows_never_share_an_id(source, target, target_url):
    source.execute(
        "CREATE TABLE days (day date PRIMARY KEY); INSERT INTO days VALUES ('infinity'), "
        "('12000-01-01')"
    )
    for _ in range(2):
        assert "same _id" in run("copy", source.url, target_url, code=1).stdout
    assert target.days.count_documents({}) == 1

    source.execute("DELETE FROM days WHERE day <> 'infinity'")
    run("copy", source.url, target_url)
    assert target.days.find_one()["_exact"] == {"_id": "infinity"}


@pytest.mark.parametrize(("encoding", "word"), [("LATIN1", "déjà"), ("EUC_JP", "日本語")])
def test_other_encodings(new_source, target, target_url, encoding, word):
    source = new_source(f"ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    source.execute(f"""
        CREATE TABLE "{word}" (id text PRIMARY KEY, payload jsonb, words text[]);
        INSERT INTO "{word}" VALUES ('{word}', '"{word}"', '{{{word}}}')
    """)
    run("copy", source.url, target_url)
    assert documents(target[word]) == [{"_id": word, "payload": word, "words": [word]}]


def test_bytes_that_are_not_text_refuse_only_their_row(new_source, target, target_url):
    source = new_source("ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    source.execute(
        r"CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1, 'é'), (2, E'\xe9')"
    )
    assert "key 2, column v" in run("copy", source.url, target_url, code=1).stdout
    assert documents(target.t) == [{"_id": 1, "v": "é"}]


def test_nulls_are_distinct_under_a_unique_index(source, target, target_url):
    source.execute("""
        CREATE TABLE tasks (id int PRIMARY KEY, queue text NOT NULL, dedupe_key text,
            UNIQUE (queue, dedupe_key));
        INSERT INTO tasks VALUES (1, 'q', NULL), (2, 'q', NULL), (3, 'q', 'k')
    """)
    run("copy", source.url, target_url)

    assert target.tasks.count_documents({}) == 3
    lookup = {"queue": "q", "dedupe_key": "k"}
    assert "IXSCAN" in str(target.tasks.find(lookup).explain()["queryPlanner"]["winningPlan"])
    with pytest.raises(DuplicateKeyError):
        target.tasks.insert_one({"_id": 4} | lookup)


def test_a_role_that_may_only_read(source, target, target_url):
    source.execute("CREATE TABLE t (id serial PRIMARY KEY); INSERT INTO t DEFAULT VALUES")
    url = as_new_role(
        source,
        "GRANT SELECT ON t TO {role}; ALTER ROLE {role} SET default_transaction_read_only = on",
    )
    run("copy", url, target_url, "--workers", "2")
    assert documents(target.t) == [{"_id": 1}]


@pytest.mark.parametrize("command", ["copy", "compare"])
def test_row_level_security_never_hides_rows(source, target_url, command):
    source.execute("""
        CREATE TABLE hidden (id int PRIMARY KEY); INSERT INTO hidden VALUES (1);
        ALTER TABLE hidden ENABLE ROW LEVEL SECURITY
    """)
    url = as_new_role(source, "GRANT SELECT ON hidden TO {role}")
    result = run(command, url, target_url, code=4)
    assert '"hidden"' in result.stderr and "BYPASSRLS" in result.stderr


def test_a_read_replica(source, target, target_url, pytestconfig):
    source.execute("CREATE TABLE t AS SELECT generate_series(1, 20000) AS id; CREATE SEQUENCE s")
    with Postgres(pytestconfig.option.postgres_version, standby_of=source.url) as replica:
        url = replica.url(urlsplit(source.url).path[1:])
        run("copy", url, target_url, "--workers", "2")
        assert "read replica" in run("cutover", url, target_url, code=2).stderr
    assert target.t.count_documents({}) == 20_000
    run("copy", source.url, target_url)  # the primary is the same source
