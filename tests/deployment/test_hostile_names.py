"""One schema whose every name, label and value is trouble, through a whole move and back."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest
from prometheus_client.parser import text_string_to_metric_families
from psycopg import sql

import qmigrate
from support.commands import finish, run, wait_until
from support.moves import following, leftovers

# Each fits a name's 63 bytes with a prefix.
TEXTS = [
    "'\"; DROP TABLE canary; --%s%(x)s :a \\",
    "$$ $1 {0} $x.y [red]<b>`|\x1b[2J\n\u202e:smile:",
]


def create(source, text):
    names = {name: sql.Identifier(f"{name}{text}") for name in re.findall(r"{(\w+)}", SCHEMA)}
    values = {"text": text, "dollar": f"${text}", "json": json.dumps({"$set": {text: "$$NOW"}})}
    names |= {name: sql.Literal(value) for name, value in values.items()}
    source.execute(sql.SQL(SCHEMA).format(**names))
    source.execute(sql.SQL(ROWS).format(**names))
    typed = {name: sql.SQL("'" + values[name].replace("'", "''") + "'") for name in values}
    Path("claim.sql").write_text(sql.SQL(CLAIM).format(**names | typed).as_string())
    return names


SCHEMA = """
    CREATE TABLE canary (id int PRIMARY KEY);
    CREATE SCHEMA {s};
    CREATE TYPE {s}.{state} AS ENUM ({dollar}, {text}, 'done', 'failed');
    CREATE TYPE {s}.{pair} AS ({left} text, {right} int);
    CREATE DOMAIN {s}.{word} AS text CHECK (VALUE <> {dollar});
    CREATE TABLE {s}.{owners} ({name} text PRIMARY KEY, {nick} {s}.{word} UNIQUE);
    CREATE TABLE {s}.{jobs} (
        {id} serial PRIMARY KEY,
        {owner} text NOT NULL DEFAULT {text} REFERENCES {s}.{owners} ON DELETE CASCADE,
        {status} {s}.{state} NOT NULL DEFAULT {dollar},
        {payload} jsonb DEFAULT {json},
        {both} {s}.{pair},
        {labels} {s}.{state}[],
        {at} timestamptz NOT NULL DEFAULT now(),
        CONSTRAINT {check} CHECK ({owner} <> {dollar})
    );
    CREATE INDEX {index} ON {s}.{jobs} ({at}) WHERE {status} = {dollar};
    CREATE TABLE {s}.{log} ({line} text, {kind} text) PARTITION BY LIST ({kind});
    CREATE TABLE {s}.{part} PARTITION OF {s}.{log} FOR VALUES IN ({text});
    INSERT INTO {s}.{owners} VALUES ({text}, {text}), ('gone', NULL)
"""
ROWS = """
    INSERT INTO {s}.{jobs} ({both}, {labels})
    VALUES (ROW({dollar}, 1), ARRAY[{text}, {dollar}]::{s}.{state}[]);
    INSERT INTO {s}.{jobs} ({owner}) VALUES ('gone');
    INSERT INTO {s}.{log} VALUES ({dollar}, {text})
"""
CLAIM = """
    UPDATE {s}.{jobs} SET {status} = {text} WHERE {id} = (
        SELECT {id} FROM {s}.{jobs} WHERE {status} = {dollar} ORDER BY {at}
        LIMIT 1 FOR UPDATE SKIP LOCKED
    ) RETURNING *
"""


def told(*arguments):
    text = run(*arguments).output
    assert not re.search("[\x1b\u202e]", text)
    return text


@pytest.mark.parametrize("text", TEXTS, ids=["sql", "markup"])
def test_everything_stays_text(source, target, target_url, text):
    names, urls = create(source, text), (source.url, target_url)
    shown = text.replace("\x1b", "\\x1b").partition("\n")[0]
    assert shown in told(
        "plan", source.url, "--claim-sql", "claim.sql", "--all", "--report", "r.md"
    )
    assert not re.search(r"<b>|\x1b|\u202e|\[red", Path("r.md").read_text())
    told("copy", *urls)
    store = qmigrate.connect(target)
    ((queue_name, described),) = store.plan.queues.items()
    jobs = described.collection
    (owners,) = (name for name in store.plan.collections if "owners" in name)

    with following(source.url, target, target_url) as follower:
        source.execute(sql.SQL(ROWS).format(**names))
        wait_until(lambda: target[jobs].count_documents({}) == 4)
        told("cutover", *urls)
        assert "\x1b" not in finish(follower).output
    told("compare", *urls, "--deep")
    told("verify", target_url, "--data", "--junit", "junit.xml")
    ElementTree.parse("junit.xml")
    told("bootstrap", target_url, "--check")
    told("explain", target_url)
    told("status", target_url)
    assert run("status", target_url, "--json").json["queues"][queue_name]["depth"]["ready"] == 4
    metrics = text_string_to_metric_families(told("status", target_url, "--prometheus"))
    (depths,) = (each.samples for each in metrics if each.name == "qmigrate_jobs")
    assert [each.value for each in depths if each.labels["state"] == "ready"] == [4]

    told("delete", target_url, owners, "gone")
    queue = store.queue(queue_name)
    queue.enqueue({})
    job = queue.claim(text)
    assert list(job.document.values())[1:4] == [text, text, {"$set": {text: "$$NOW"}}]
    queue.complete(job)
    told("rollback", *urls, "--write-back")
    told("compare", *urls, "--deep")

    kept = "SELECT {id}, {owner}, {status}::text, {payload} FROM {s}.{jobs} ORDER BY 1"
    assert source.rows(sql.SQL(kept).format(**names)) == [
        (id, text, status, {"$set": {text: "$$NOW"}})
        for id, status in ((1, "done"), (3, f"${text}"), (5, f"${text}"))
    ]
    assert source.rows("SELECT FROM canary") == []
    assert not leftovers(source)
