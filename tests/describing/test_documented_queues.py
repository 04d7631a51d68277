"""The two hand-written descriptions in docs/describing-queues.md, run as they are printed."""

import re
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import qmigrate
from qmigrate.plan.file import parse_plan
from support.catalogs import catalog_of
from support.commands import run
from support.descriptions import described, move

PAGE = (Path(__file__).parents[2] / "docs/describing-queues.md").read_text()


def example(title):
    """Its schema and its description."""
    section = PAGE.split(f"## Example: {title}")[1]
    return re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]


@pytest.fixture
def moved(source, target, target_url):
    def move_example(title, rows):
        schema, description = example(title)
        source.execute(schema + rows)
        run("plan", source.url)
        plan = Path("qmigrate.toml")
        plan.write_text(
            re.sub(r"(?ms)^\[queues\..*?(?=^\[(?!queues)|\Z)", "", plan.read_text()) + description
        )
        move(source.url, target_url)
        store = qmigrate.connect(target)
        return store.queue(*store.plan.queues)

    return move_example


def test_a_null_lock_in_epoch_seconds(moved, target):
    now = int(time.time())
    queue = moved(
        "a null lock",
        f"""INSERT INTO jobs (payload, reserved_at, available_at)
            VALUES ('later', NULL, {now + 3600}), ('due', NULL, {now - 1})""",
    )
    target.jobs.insert_many(
        {"_id": key, "queue": "default", "payload": payload, "attempts": 1, "reserved_at": reserved}
        | {"available_at": 0}
        for key, payload, reserved in [(10, "held", now + 3600), (11, "lapsed", now - 91)]
    )
    job = queue.claim("worker")
    assert (job.document["payload"], job.document["attempts"]) == ("due", 1)
    assert now <= job.document["reserved_at"] <= time.time()
    assert queue.claim("worker") is None

    queue.complete(job)
    assert queue.reap() == 1
    assert queue.claim("worker").document["payload"] == "lapsed"
    assert target.jobs.distinct("payload") == ["held", "lapsed", "later"]


def test_a_visibility_time(moved, target):
    queue = moved(
        "a visibility time",
        "INSERT INTO messages (vt) VALUES (now() + interval '1 hour'), (now()), (now())",
    )
    first, second = queue.claim_many("worker", 5)
    assert (first.id, second.id, first.document["read_ct"]) == (2, 3, 1)
    assert first.document["vt"] == first.document["_lease"]["deadline"]
    assert first.document["vt"] > datetime.now(UTC) + timedelta(seconds=10)

    queue.complete(first)
    queue.fail(second, delay=0)
    assert queue.claim("worker").document["read_ct"] == 2
    assert target.messages.distinct("_id") == [1, 3]


@pytest.mark.parametrize(
    ("title", "claim", "parts"),
    [
        (
            "a null lock",
            """SELECT * FROM jobs WHERE queue = ? AND ((reserved_at IS NULL AND available_at <= ?)
               OR reserved_at <= extract(epoch FROM now()) - 90) ORDER BY id FOR UPDATE SKIP LOCKED;
               UPDATE jobs SET reserved_at = ?, attempts = attempts + 1 WHERE id = ?""",
            ["order", "due", "route", "attempts", "timeout", "ready", "running", "done"],
        ),
        (
            "a visibility time",
            """UPDATE messages SET vt = clock_timestamp() + make_interval(secs => 30),
               read_ct = read_ct + 1 WHERE msg_id IN (SELECT msg_id FROM messages
               WHERE vt <= clock_timestamp() ORDER BY msg_id LIMIT 1 FOR UPDATE SKIP LOCKED)""",
            ["order", "due", "lease_seconds", "attempts", "ready", "running", "done", "failed"],
        ),
    ],
)
def test_their_claim_sql_gives_the_same_descriptions(source, title, claim, parts):
    schema, description = example(title)
    source.execute(schema)
    ((name, derived),) = described(catalog_of(source.url), claim).items()
    written = parse_plan(f"version = 1\n[collections.{name}]\n{description}").queues[name]
    for part in parts:
        assert getattr(derived, part) == getattr(written, part), part
