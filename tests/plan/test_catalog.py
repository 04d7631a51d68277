"""Every shape of table becomes the collection that the documentation promises."""

import uuid
from pathlib import Path

import pytest
from sqlalchemy import Engine, event

from qmigrate.errors import PlanError, UsageError
from qmigrate.plan.file import parse_plan, plan_from_json, plan_to_json
from qmigrate.plan.writer import plan_to_toml
from qmigrate.translate.drift import drift
from qmigrate.translate.findings import open_findings
from qmigrate.translate.infer import PlanOptions, infer_plan
from support.catalogs import catalog_of, findings_by_name, plan_of
from support.databases import postgres_database

ODD = 'Odd "näme" _'


@pytest.fixture(scope="module")
def shapes(postgres_server):
    with postgres_database(postgres_server) as source:
        sql = Path(__file__).with_name("shapes.sql").read_text(encoding="utf-8")
        if source.major < 15:
            sql = sql.replace("SET NULL (z)", "SET NULL").replace("(5, -2)", "(5, 0)")
        source.execute(sql)
        yield source


@pytest.fixture(scope="module")
def catalog(shapes):
    return catalog_of(shapes.url)


@pytest.fixture(scope="module")
def plan(catalog):
    return infer_plan(catalog)


def test_tables_move_and_other_relations_do_not(plan):
    assert set(plan.collections) == {
        ODD, "animals", "billing_lines", "bookings", "dogs", "events", "typed", "users",
    }  # fmt: skip


def test_nothing_in_the_catalog_goes_unmentioned(catalog, plan):
    assert {finding.name for finding in open_findings(catalog, plan)} == {
        "generated:users.doubled", "exclusion:bookings.bookings_during_excl", "policy:typed.mine",
        "rule:bookings.keep", "trigger:users.stamp", "function:answer", "view:names",
        "foreign-table:remote", "materialized-view:totals", "domain:typed.sizes",
        "domain:typed.pair",
    }  # fmt: skip
    assert findings_by_name(catalog, plan).keys() >= {
        "extension-table:owned", "extension:citext", "inheritance:dogs", "partitions:events",
        "key:bookings", "sequence:ticket_s", "collation:users.email", "length:users.name",
        "not-null:users.name", "check:typed.size_positive_check", "column:typed.address",
    }  # fmt: skip


def test_columns_that_cannot_keep_their_names_get_free_ones(shapes, plan):
    assert list(plan.collections[ODD].fields()) == [
        "a, b", "_x", "a_b_2", "a_b", "_id_", "_exact_", "select",
    ]  # fmt: skip
    (reference,) = (r for r in plan.collections["billing_lines"].references.values() if r.to == ODD)
    assert (reference.fields, reference.to_fields) == (("z", "x, y"), ("select", "a, b"))
    assert reference.clears == (("z",) if shapes.major >= 15 else ())


def test_domains_give_their_base_type_and_their_rules(shapes, plan):
    typed = plan.collections["typed"]
    size = typed.columns["size"]
    assert (size.type, size.required, size.default.value.value) == ("int", True, 1)
    assert len(typed.checks) == 2
    assert typed.columns["hundreds"].digits == (5, -2 if shapes.major >= 15 else 0)
    assert [typed.columns[name].type for name in ("span", "pair", "tags")] == ["object"] * 3


def test_partitions_at_any_depth_share_a_collection(catalog, plan):
    events = plan.collections["events"]
    assert [leaf.name for leaf in catalog.table_of(events).leaves] == ["events_eu_old", "events_us"]
    assert (events.key, events.key_per_partition) == (("id",), True)
    assert events.indexes["us_token"].where.value == {"region": "us", "token": {"$gte": ""}}
    assert list(events.indexes["everywhere_1"].keys) == ["region", "day", "token"]
    assert "everywhere_2" not in events.indexes


@pytest.mark.parametrize("naming", ["keep", "camel"])
def test_a_plan_survives_both_of_its_formats(catalog, naming):
    plan = infer_plan(catalog, PlanOptions(naming=naming))
    assert parse_plan(plan_to_toml(plan)) == plan == plan_from_json(plan_to_json(plan))
    assert drift(catalog, plan) == []


@pytest.mark.parametrize(
    ("selection", "tables"),
    [
        ({"schemas": ("billing",)}, ["lines"]),
        ({"tables": ("lines", "public.dogs", "owned")}, ["lines", "dogs", "owned"]),
        ({"tables": ("users", "dogs"), "exclude": ("dogs",)}, ["users"]),
    ],
)
def test_a_selection_picks_tables(shapes, selection, tables):
    assert [table.name for table in catalog_of(shapes.url, **selection).tables] == tables


def test_a_foreign_key_across_the_selection_is_open_from_either_side(shapes):
    for table, name in [
        ("users", "incoming-reference:users.lines_user_id_fkey"),
        ("lines", "reference:billing.lines.lines_user_id_fkey"),
    ]:
        catalog = catalog_of(shapes.url, tables=(table,))
        assert name in [finding.name for finding in open_findings(catalog, infer_plan(catalog))]


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"tables": ("Usres",)}, 'Did you mean "users"'),
        ({"exclude": ("billing.line",)}, 'Did you mean "billing.lines"'),
        ({"schemas": ("biling",)}, 'Did you mean "billing"'),
        ({"tables": ("events_us",)}, "moves with public.events"),
        ({"tables": ("totals",)}, "materialized view"),
    ],
)
def test_a_wrong_selection_is_explained(shapes, selection, message):
    with pytest.raises(UsageError, match=message):
        catalog_of(shapes.url, **selection)


def test_two_tables_are_never_merged(source):
    source.execute("CREATE SCHEMA a; CREATE TABLE a.b (); CREATE TABLE a_b ()")
    catalog = catalog_of(source.url)
    with pytest.raises(PlanError, match=r"public\.a_b and a\.b would both become"):
        infer_plan(catalog)
    assert list(infer_plan(catalog, PlanOptions(number_clashes=True)).collections) == [
        "a_b",
        "a_b_2",
    ]


def test_sequences_stand_where_nextval_would(source):
    source.execute("""
        CREATE TABLE t ();
        CREATE SEQUENCE used; SELECT setval('used', 12500);
        CREATE SEQUENCE restarted; ALTER SEQUENCE restarted RESTART WITH 500;
        CREATE SEQUENCE down INCREMENT -5; SELECT nextval('down')
    """)
    for sequence in catalog_of(source.url).sequences:
        assert sequence.next_value == source.value(f"SELECT nextval('{sequence.name}')")


def test_a_role_that_cannot_read_a_sequence_gets_a_finding(source):
    role = f"reader_{uuid.uuid4().hex[:8]}"
    source.execute(f"""
        CREATE TABLE jobs (id serial PRIMARY KEY, status text);
        INSERT INTO jobs (status) VALUES ('new'), ('secret@example.test');
        CREATE ROLE {role}; GRANT SELECT ON jobs TO {role}
    """)
    try:
        catalog = catalog_of(f"{source.url}?options=-crole%3D{role}")
    finally:
        source.execute(f"DROP OWNED BY {role}; DROP ROLE {role}")
    assert catalog.tables[0].column("status").seen == ("new",)
    (finding,) = open_findings(catalog, infer_plan(catalog))
    assert "GRANT SELECT" in finding.detail


def test_more_tables_take_no_more_queries(source):
    def queries(tables):
        for number in tables:
            source.execute(f"CREATE TABLE t{number} (id serial PRIMARY KEY, status text UNIQUE)")
        seen = []
        event.listen(Engine, "before_cursor_execute", listener := lambda *call: seen.append(call))
        catalog_of(source.url)
        event.remove(Engine, "before_cursor_execute", listener)
        return len(seen)

    assert 0 < queries(range(1)) == queries(range(1, 30))


def test_drift_names_each_difference(source):
    _, plan = plan_of(
        source,
        """CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE gone ();
           CREATE TABLE t (id int PRIMARY KEY, old int, n int, m mood, r int NOT NULL,
                           s varchar(3))""",
    )
    source.execute("""
        DROP TABLE gone; CREATE TABLE fresh (); ALTER TYPE mood ADD VALUE 'sad';
        ALTER TABLE t DROP old, ADD new text, ALTER n TYPE bigint, ALTER r DROP NOT NULL,
            ALTER s TYPE varchar(9), DROP CONSTRAINT t_pkey
    """)
    places = [line.partition(":")[0] for line in drift(catalog_of(source.url), plan)]
    assert places == ["gone", "t", "t.new", "t.old", "t.n", "t.m", "t.r", "t.s", "fresh"]
