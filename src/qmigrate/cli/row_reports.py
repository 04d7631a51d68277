"""What copy and compare report, as text and as JSON."""

from dataclasses import asdict
from itertools import groupby

from qmigrate.cli.output import print_table, say
from qmigrate.codec.encoder import key_text
from qmigrate.transfer.results import MAX_NAMED, TableResult

COPY_COUNTS = ("read", "written", "removed", "refused")
COMPARE_COUNTS = ("read", "missing", "extra", "different", "expired", "in_motion", "refused")

_DIFFERENCES_SHOWN = 10  # for each collection; --json has more


def tables_json(tables: list[TableResult], counts: tuple[str, ...]) -> dict[str, object]:
    return {
        "collections": [
            {"name": table.collection} | {count: getattr(table, count) for count in counts}
            for table in tables
        ],
        **{count: sum(getattr(table, count) for table in tables) for count in counts},
        "refusals": [asdict(refusal) for table in tables for refusal in table.refusals],
        "differences": [
            {
                "collection": table.collection,
                "kind": each.kind,
                "key": key_text(each.id),
                "fields": each.fields,
            }
            for table in tables
            for each in table.differences[:MAX_NAMED]
        ],
    }


def show_tables(tables: list[TableResult], counts: tuple[str, ...]) -> None:
    totals = {count: sum(getattr(table, count) for table in tables) for count in counts}
    rare = {"removed", "expired", "in_motion"} | (
        {"refused"} if counts == COMPARE_COUNTS else set()
    )
    shown = [count for count in counts if totals[count] or count not in rare]
    rows = [[table.collection, *(getattr(table, count) for count in shown)] for table in tables]
    if len(tables) > 1:
        rows.append(["total", *(totals[count] for count in shown)])
    print_table(["collection", *shown], rows)
    for table in tables:
        _show_refusals(table)
        _show_differences(table)


def _show_refusals(table: TableResult) -> None:
    ordered = sorted(table.refusals, key=lambda each: (each.column or "", each.reason))
    for _, alike in groupby(ordered, lambda each: (each.column, each.reason)):
        for each in alike:
            say(f"Refused: {each}", "red")
        say(f"  Remedy: {each.remedy}.")
    if unnamed := table.refused - len(table.refusals):
        say(f"Refused: {unnamed:,} more rows for {table.collection}.", "red")


def _show_differences(table: TableResult) -> None:
    shown = [each for each in table.differences if each.kind != "expired"][:_DIFFERENCES_SHOWN]
    for each in shown:
        fields = f": {', '.join(each.fields)}" if each.fields else ""
        say(f"{each.kind}: {table.collection}, key {key_text(each.id)}{fields}", "red")
    if shown and (more := table.missing + table.extra + table.different - len(shown)):
        say(f"and {more:,} more in {table.collection}", "red")
