"""What a shard key means for a table's rules, and where one is suggested."""

from collections.abc import Iterator

from qmigrate.plan.model import Plan
from qmigrate.plan.queue_indexes import GROUP_INDEX
from qmigrate.plan.sharding import HASHED_ID, shard_obstacles
from qmigrate.plan.writer import toml_line
from qmigrate.translate.finding import Finding, Verdict

SHARD_KEY_LINE = toml_line("shard_key", HASHED_ID)


def shard_findings(plan: Plan) -> Iterator[Finding]:
    for name, collection in plan.collections.items():
        if not collection.shard_key:
            continue
        label = ".".join(filter(None, (collection.schema, collection.table))) or name
        obstacles = shard_obstacles(plan, name)
        for rule, remedy in obstacles.items():
            detail = f"{remedy} Until then `copy` and `bootstrap` refuse, even if this is accepted."
            subject = "group" if rule == GROUP_INDEX else rule
            yield Finding("shard-key", label, subject, Verdict.NEEDS_YOU, detail)
        if not obstacles:
            detail = "On a sharded cluster it is spread by a hash of _id, which stays unique."
            yield Finding("shard-key", label, "", Verdict.MONGODB, detail)


def suggest_shard_keys(plan: Plan) -> list[str]:
    """The collections that have no shard key, and would keep every rule with one."""
    return [
        name
        for name, collection in plan.collections.items()
        if not collection.shard_key and not shard_obstacles(plan, name)
    ]
