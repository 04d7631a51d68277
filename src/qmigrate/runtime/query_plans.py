"""Which indexes the server would use for a command."""

from collections.abc import Iterator
from typing import Any

from qmigrate.runtime.client import Database, Document


def indexes_used(db: Database, command: Document) -> list[str]:
    """Empty if any part reads the whole collection. Nothing is run or written."""
    bare = {name: value for name, value in command.items() if name != "writeConcern"}
    explained = db.command(
        "explain", bare, verbosity="queryPlanner", codec_options=db.codec_options
    )
    plans = list(values_under(explained, "winningPlan"))
    stages = set(values_under(plans, "stage"))
    if "COLLSCAN" in stages:
        return []
    by_key = (
        ["_id_"] if any(str(stage).startswith(("IDHACK", "EXPRESS")) for stage in stages) else []
    )
    return sorted(set(values_under(plans, "indexName"))) or by_key


def values_under(tree: Any, key: str) -> Iterator[Any]:
    if isinstance(tree, list):
        for item in tree:
            yield from values_under(item, key)
    elif isinstance(tree, dict):
        for name, value in tree.items():
            if name == key:
                yield value
            # The first three hold the user's fields. mongos nests each shard's rejected plans.
            elif name not in ("filter", "parsedQuery", "command", "rejectedPlans"):
                yield from values_under(value, key)
