"""Every acknowledged job runs exactly once, wherever the move is killed."""

import pytest

from support.commands import finish, run
from support.ledger import MYSQL_SCHEMA, SCHEMA, Ledger
from support.moves import following, killed_after, leftovers

GATED = "source.postgres.fence.PostgresFence.gate"
HALF_FENCED = "source.postgres.fence.PostgresFence._close"
FENCED = "source.postgres.fence.PostgresFence.close"
DRAINED = "transfer.cutover.prepare_unique"
LIVE = "transfer.cutover._Cutover.hand_over"
SLOT_DROPPED = "source.postgres.feed.PostgresFeed.drop"
MYSQL_STEPS = [f"source.mysql.fence.MySqlFence.{step}" for step in ("gate", "_rename", "close")]

SHUT_OUT = "transfer.rollback.shut_writers_out"
UNCOMMITTED = "source.postgres.write_back.PostgresWriteBack.advance_sequences"
COMMITTED = "transfer.rollback._Return.run"


@pytest.fixture
def urls(source, target_url):
    source.execute(SCHEMA)
    return source.url, target_url


@pytest.mark.parametrize(
    ("in_cutover", "in_rollback"),
    [
        ((), ()),
        ((GATED, HALF_FENCED, FENCED), (SHUT_OUT, UNCOMMITTED)),
        ((DRAINED, LIVE, SLOT_DROPPED), (COMMITTED,)),
    ],
)
def test_there_and_back(source, target, urls, in_cutover, in_rollback):
    with Ledger(source.url, target) as ledger:
        with following(source.url, target, urls[1]) as follower:
            ledger.start_on_mongodb()
            ledger.wait_for_work_in("sql")
            for step in in_cutover:
                killed_after(step, "cutover", *urls)
            run("cutover", *urls)
            finish(follower)
        assert (
            source.rows("SELECT FROM pg_replication_slots WHERE database = current_database()")
            == []
        )
        ledger.wait_for_work_in("mongodb")
        for step in in_rollback:
            killed_after(step, "rollback", *urls, "--write-back")
        if COMMITTED in in_rollback:
            ledger.wait_for_work_in("sql")  # which the rerun must not write over
        run("rollback", *urls, "--write-back")
        ledger.wait_for_work_in("sql")
        ledger.check()
    assert leftovers(source) == []


def test_a_killed_cutover_is_undone_by_rollback(either, target, target_url):
    source, urls = either, (either.url, target_url)
    steps, options = (GATED, FENCED, DRAINED, LIVE), ["--write-back"]
    if source.engine == "mysql":  # with no --write-back, there is no way back from a live ledger
        steps, options = MYSQL_STEPS, []
    source.execute(MYSQL_SCHEMA if source.engine == "mysql" else SCHEMA)
    with Ledger(source.url, target) as ledger:
        run("copy", *urls)
        ledger.start_on_mongodb()
        for step in steps:
            killed_after(step, "cutover", *urls)
            run("rollback", *urls, *options)
            assert leftovers(source) == []
            ledger.wait_for_work_in("sql")
        killed_after(LIVE, "cutover", *urls)
        run("cutover", *urls)
        ledger.wait_for_work_in("mongodb")
        ledger.check()
