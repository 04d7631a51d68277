"""A plan as a person edits and saves it."""

from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qmigrate.errors import PlanError
from qmigrate.plan.file import MAX_BYTES, load_plan, parse_plan, plan_from_json
from qmigrate.plan.model import Collection, Column, Plan
from qmigrate.plan.writer import plan_to_toml

PLAN = """\
version = 1

[collections.users]
table = "users"
key = ["id"]

[collections.users.columns]
id = { type = "long", required = true }
email = { type = "string" }

[collections.jobs]
table = "jobs"
key = ["id"]

[collections.jobs.columns]
id = { type = "long", required = true, default = { counter = "ids" } }
email = { type = "string", required = true }
status = { type = "string", default = "new" }
at = { type = "date" }

[collections.jobs.owners]
who = { via = ["sender"], field = "id" }

[collections.jobs.references]
sender = { fields = ["email"], to = "users", to_fields = ["email"], on_delete = "cascade" }

[collections.jobs.indexes]
waiting = { keys = { at = 1, "_exact.at" = 1 }, unique = true, where = '{"status": "new"}' }

[collections.jobs.checks]
short = '{"$expr": {"$lt": [{"$strLenCP": "$status"}, 9]}}'

[collections.jobs.ttl]
old = { field = "at", after_seconds = 60 }

[queues.jobs]
collection = "jobs"
order = ["at"]
ready = { set = { status = "new" } }
running = { set = { status = "running" } }
done = { set = { status = "done" }, now = ["at"] }

[counters]
ids = {}
"""


def edited(*changes):
    text = PLAN
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    return text


def test_rules_follow_a_renamed_field_and_collection():
    plan = parse_plan(
        edited(
            'status = { type = "string"', 'status = { field = "state", type = "string"',
            'at = { type = "date"', 'at = { field = "when", type = "date"',
            'email = { type = "string" }', 'email = { type = "string", field = "address" }',
            "collections.users", "collections.people",
        )
    )  # fmt: skip
    jobs, queue = plan.collections["jobs"], plan.queues["jobs"]
    assert jobs.indexes["waiting"].keys == {"when": 1, "_exact.when": 1}
    assert jobs.indexes["waiting"].where.value == {"state": "new"}
    assert '"$state"' in str(jobs.checks["short"])
    assert (jobs.references["sender"].to, jobs.references["sender"].to_fields) == (
        "people",
        ("address",),
    )
    assert (jobs.ttl["old"].field, jobs.owners["who"].field) == ("when", "_id")
    assert (queue.order, queue.done.set, queue.done.now) == (
        ("when",),
        {"state": "done"},
        ("when",),
    )


def test_excluding_a_column_names_each_place_that_uses_it():
    with pytest.raises(PlanError) as raised:
        parse_plan(edited('at = { type = "date"', 'at = { exclude = true, type = "date"'))
    assert [problem.partition(":")[0] for problem in raised.value.details["problems"]] == [
        "collections.jobs.indexes.waiting.keys",
        "collections.jobs.ttl.old.field",
        "queues.jobs.done.now",
        "queues.jobs.order",
    ]


def test_ttl_on_a_queue_never_covers_unfinished_jobs():
    assert parse_plan(PLAN).collections["jobs"].ttl["old"].where.value == {"status": "done"}
    narrowed = parse_plan(edited("after_seconds = 60", 'where = { email = "a" }'))
    assert narrowed.collections["jobs"].ttl["old"].where.value == {
        "$and": [{"email": "a"}, {"status": "done"}]
    }
    assert parse_plan(plan_to_toml(narrowed)) == narrowed


ID = 'id = { type = "long", required = true }'
AT = 'at = { type = "date" }'


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2\nfuture = 1", "version 2.*Upgrade qmigrate"),
        ("version = 1", "", "version: this key is missing"),
        ("version = 1", "Version = 1", 'Version: there is no such key. Did you mean "version"'),
        ("unique", "uniqe", r'collections\.jobs\.indexes\.waiting\.uniqe: .* mean "unique"'),
        ('"cascade"', '"CASCADE"', r'references\.sender\.on_delete: .* mean "cascade"'),
        ("unique = true", 'unique = "true"', r"waiting\.unique: expected true or false"),
        ("{ at = 1,", "{ att = 1,", r'waiting\.keys: jobs has no field "att". Did you mean "at"'),
        ("{ at = 1,", "{ at = 2,", r"waiting\.keys\.at: '2' is not a choice"),
        ('order = ["at"]', "order = [{ feild = 1 }]", r'order\[0\]\.feild: .* mean "field"'),
        ('to = "users"', 'to = "user"', r'sender\.to: .* mean "users"'),
        ('["sender"]', '["send"]', r'who\.via: .* mean "sender"'),
        ('"new" }\nat', '{ parent = { via = ["sender"], field = "x" } } }\nat', r"parent\.field"),
        ('"ids" }', '"id" }', r'id\.default: .* mean "ids"'),
        ('"new"}', "new}", r"waiting\.where: write Extended JSON"),
        ('"new"}', '"new", "status": "old"}', "repeats a key"),
        ('"new"}', '{"$date": []}}', "MongoDB has no such value"),
        ('"new"}', '{"$ne": "old"}}', r"cannot filter on \$ne"),
        ('\'{"status": "new"}\'', "'[1]'", "write a filter"),
        (ID, ID[:-1] + ", exclude = true }", r"users\.columns\.id\.exclude: .*part of the key"),
        (ID, 'id = { type = "date", exact = false }', r"id\.exact: .*part of the key"),
        (ID, 'id = { type = "date", zone = "Europe/Paris" }', r"id\.zone: .*part of the key"),
        (ID, ID[:-1] + ', field = "key" }', "cannot be renamed"),
        (AT, AT[:-1] + ', field = "email" }', '"email" is also stored as "email"'),
        (AT, AT[:-1] + ', field = "_lease" }', r"at\.field: a field's name cannot"),
        (AT, AT[:-1] + ', as = "date" }', r"at\.as: .* fits the types"),
        (AT, AT[:-1] + ', as = "string" }', r"old\.field: only dates expire"),
        (AT, AT[:-1] + ', zone = "europe/pariss" }', 'Did you mean "Europe/Paris"'),
        (AT, AT[:-1] + ', default = "now" }', r"at\.default: this value is not a date"),
        ('default = "new"', 'zone = "UTC"', "only a timestamp"),
        ('email = { type = "string" }', 'email = { type = "int" }', "stored differently"),
        ("collections.users", "collections._qmigrate", "a collection's name cannot"),
        ("collections.users", "collections.jobs", "not valid TOML.*line 11"),
        ("= 60", "= -1", "after_seconds: it must be from 0"),
        ('{ set = { status = "done" }, now = ["at"] }', "{ delete = true }", "yet to run"),
        ('table = "users"', "table = “users”", "line 4.*left double quotation mark"),
        ('"new"}', "[" * 100 + "]" * 100 + "}", "nested more than 64"),
        ("version = 1", "x = " + "[" * 5000, "nested more than 64"),
        ("version = 1", "x" + ".x" * 100_000 + " = 1", "nested more than 64"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_gets_its_place_and_a_remedy(old, new, message):
    with pytest.raises(PlanError, match=message):
        parse_plan(edited(old, new))


def test_a_stored_plan_from_the_future_is_refused():
    with pytest.raises(PlanError, match="Upgrade qmigrate"):
        plan_from_json('{"version": 2, "future": 1}')


def test_windows_line_ends_and_a_byte_order_mark_change_nothing():
    Path("p.toml").write_bytes(PLAN.replace("\n", " \t# note\r\n").rstrip().encode("utf-8-sig"))
    assert load_plan("p.toml") == parse_plan(PLAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (PLAN.encode("utf-16"), "Save it as UTF-8"),
        (b"", "it is empty"),
        (b"#" * (MAX_BYTES + 1), "larger than 8 MiB"),
    ],
    ids=["utf-16", "empty", "large"],
)
def test_a_file_that_cannot_be_a_plan_says_why(content, message):
    Path("p.toml").write_bytes(content)
    with pytest.raises(PlanError, match=message):
        load_plan("p.toml")


@settings(max_examples=150)
@given(st.text(min_size=1, max_size=30))
def test_any_name_stays_text(name):
    column = Column(type="string", field="f", enum=(name,))
    plan = Plan(version=1, collections={"c": Collection(table=name, columns={name: column})})
    text = plan_to_toml(plan, {("collections", "c"): [name]})
    assert parse_plan(text) == plan
    assert "\x1b" not in text


@settings(max_examples=400)
@given(st.data())
def test_any_slip_of_the_hand_gives_a_plan_or_a_plan_error(data):
    words = PLAN.split(" ")
    slips = st.sampled_from([*words, "[]", "{}", "1", "true", '""', "'{}'", "2026-01-01", "nan"])
    words[data.draw(st.integers(0, len(words) - 1))] = data.draw(slips)
    try:
        plan = parse_plan(" ".join(words))
    except PlanError:
        return
    assert parse_plan(plan_to_toml(plan)) == plan


def test_the_documented_example_loads():
    page = (Path(__file__).parents[2] / "docs" / "plan.md").read_text(encoding="utf-8")
    plan = parse_plan(page.split("```toml\n")[1].split("```")[0])
    assert plan.collections["alerts"].columns["level"].default.value.value == 0
